"""`check()` finds a rank that was lost in the last call, whoever queued that call."""

import datetime
import sys
import threading
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from queue_on_cpu import Queue
from ranks import on_ranks, outcome
from torch.nn.parallel import DistributedDataParallel as DDP

import warpsmith.distributed as wd
from warpsmith.distributed import watch
from warpsmith.distributed.team import Team


def product(device="cpu", **how):
    x, w = torch.ones(256, 3, device=device), torch.ones(3, 1, device=device)
    return wd.matmul_all_reduce(x, w, setting=wd.Setting(priority=True, chunks=2), **how)


def away_from_the_last_product(rank, subgroup):
    watch.queued_on, team, found = Queue, Team.of(), None
    group = dist.new_group() if subgroup else None
    assert product(group=group).eq(6).all()
    wd.check()
    team.share("all is well")
    if rank == 0:
        with mock.patch.object(dist, "all_reduce"):  # NCCL only queues it
            assert product(group=group, timeout=0.5).eq(3).all()
        found = outcome(wd.check)
    team.share("rank 0 has given up")
    return found


@pytest.mark.parametrize("subgroup", [False, True])
def test_a_void_product_does_not_pass_the_check(subgroup):
    words = "rank 1 did not reach matmul_all_reduce within 0.5 s: dead, stuck, or in another call"
    assert on_ranks(2, away_from_the_last_product, subgroup) == [("RankError", words, (1,)), None]


def a_replay_hangs(rank, whose):
    team, found = Team.of(), None
    wd.barrier()
    watch.queued_on = Queue
    if whose == "product":
        product()
        team.share("both have met it")
        product(timeout=1)
    else:
        model = DDP(torch.nn.Linear(2, 2))
        wd.overlap(model, setting=wd.Setting())
        dist.group.WORLD._get_backend(torch.device("cpu")).set_timeout(
            datetime.timedelta(seconds=2)
        )
    if rank == 0:

        def synchronize(communicator):
            assert Queue.aborted.wait(20), "nothing ends the wait for the stream"

        Queue.stuck = True
        with mock.patch.object(wd.Communicator, "check", synchronize):
            found = outcome(wd.check)[2]
    team.share("rank 0 has given up")
    return found


@pytest.mark.parametrize("whose", ["product", "model"])
def test_a_communicator_does_not_wait_for_ever_behind_anothers_replay(whose):
    assert on_ranks(2, a_replay_hangs, whose) == [(1,), None]


def patient(rank, timeout):
    with wd.Communicator(timeout=timeout) as comm:
        comm.all_reduce(x := torch.ones(1))
    model = DDP(torch.nn.Linear(2, 2))
    wd.overlap(model, lambda: model(torch.ones(2)).sum().backward(), seconds=0, timeout=timeout)
    y = product(timeout=timeout)
    wd.check()
    return x.item(), y.unique().item()


@pytest.mark.parametrize("timeout", [1e10, sys.maxsize])
def test_a_huge_timeout_overflows_no_clock(timeout):
    assert on_ranks(2, patient, timeout) == [(2, 6)] * 2


def test_a_group_whose_abort_waits_for_anothers_does_not_hold_that_up():
    meeting, met = threading.Barrier(3, timeout=10), []
    groups = [types.SimpleNamespace(abort=lambda: met.append(meeting.wait())) for _ in range(3)]
    watch.Queued(torch.device("cpu"), groups).abort()
    assert sorted(met) == [0, 1, 2]


def on_a_gpu(rank, world_used):
    team, found = Team.of(), None
    if world_used:  # so that it has a communicator of its own to abort, which is idle
        dist.all_reduce(torch.ones(1, device="cuda"))
    wd.barrier()
    assert product("cuda").eq(6).all()
    wd.check()
    team.share("all is well")
    if rank == 0:
        found = outcome(lambda: (product("cuda", timeout=2), wd.check()))[2]
        torch.cuda.synchronize()  # no kernel is left waiting
    team.share("rank 0 has given up")
    return found


@pytest.mark.gpu
@pytest.mark.parametrize("world_used", [False, True])
def test_a_void_product_on_nccl(world_used):
    assert on_ranks(2, on_a_gpu, world_used, device="cuda") == [(1,), None]
