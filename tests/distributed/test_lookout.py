"""Ranks that die, stay away or only pause during ordinary training, after `overlap`."""

import copy
import datetime
import gc
import os
import pickle
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from queue_on_cpu import Queue
from ranks import DIED, on_ranks, outcome
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from warpsmith.distributed import Setting, check, lookout, overlap, watch
from warpsmith.distributed.team import Team

DDP_KINDS = {
    "ddp": {},
    "buffers": {},
    "sequential": {},
    "searched": {},
    "compiled": {"bucket_cap_mb": 25},
    "unused": {"find_unused_parameters": True},
    "static": {"static_graph": True},
}


class Job:
    def __init__(self, kind, device="cpu", timeout=30, **how):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d if kind == "buffers" else nn.LayerNorm
        self.net = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), norm(8)) for _ in "abc"))
        self.net.to(device)
        self.groups = [dist.group.WORLD]
        if kind in DDP_KINDS:
            self.model = DDP(self.net, **{"bucket_cap_mb": 1e-4} | DDP_KINDS[kind] | how)
        else:
            shape = (2, 2) if kind == "hsdp" else (dist.get_world_size(),)
            mesh = init_device_mesh(device, shape, mesh_dim_names=("a", "b")[: len(shape)])
            *_, self.model = (fully_shard(each, mesh=mesh) for each in (*self.net, self.net))
            self.model._set_unshard_async_op(kind == "async")
            self.groups += mesh.get_all_groups()
        self.x = torch.randn(6, 8, device=device) + dist.get_rank()
        if kind == "compiled":
            self.model = torch.compile(self.model, backend="eager")
        if timeout:
            setting = None if kind == "searched" else Setting(overlapped=kind != "sequential")
            overlap(self.model, self.steps, setting=setting, seconds=0, timeout=45)
            self.lookout = [*lookout._serving][-1]
            assert self.lookout._timeout == 45
            self.lookout._timeout = timeout  # short for the roll alone, not for a slow start

    def steps(self, count=1):
        for _ in range(count):
            self.model(self.x).square().mean().backward()

    def limit(self, seconds):
        Team.of().share("all are ready")
        for group in self.groups:
            group._get_backend(self.x.device).set_timeout(datetime.timedelta(seconds=seconds))

    def in_backward(self, call):
        def hook(module, inputs, output):
            output.register_hook(lambda _: call())

        self.net[0].register_forward_hook(hook)


def leave():
    time.sleep(0.1)
    os._exit(1)


def one_dies(rank, kind, warm, midway):
    """A rank that waits for a living one is named by nobody, and learns it all at its own limit."""
    job = Job(kind, timeout=1)
    job.steps(warm)
    job.limit(3)
    if rank == 1:
        job.in_backward(leave) if midway else leave()
    failure = outcome(job.steps)
    assert outcome(job.steps) == outcome(check) == failure
    return failure[0], failure[1].partition(", and then ")[2], failure[2]


@pytest.mark.parametrize(
    ("size", "kind", "warm", "midway"),
    [
        (2, "ddp", 1, False),  # the buckets are rebuilt next
        (2, "buffers", 2, False),
        (2, "sequential", 2, True),
        (2, "searched", 1, False),
        pytest.param(2, "compiled", 2, False, marks=pytest.mark.slow),
        (2, "unused", 2, False),
        (2, "static", 0, False),
        (4, "ddp", 2, True),
        (2, "fsdp", 1, True),
        (2, "async", 1, False),
        pytest.param(4, "fsdp", 1, False, marks=pytest.mark.slow),
        (4, "hsdp", 1, True),
    ],
)
def test_a_dead_rank_is_named(size, kind, warm, midway):
    name = "DDP" if kind in DDP_KINDS else "FSDP2"
    words = f"rank 1 did not reach {name}'s collectives within 1 s: dead, stuck, or in another call"
    wanted = [DIED if rank == 1 else ("RankError", words, (1,)) for rank in range(size)]
    assert on_ranks(size, one_dies, kind, warm, midway) == wanted


def one_stays_away(rank, kind):
    job, team = Job(kind), Team.of()
    job.steps(2)
    job.limit(1)
    if rank == 1:
        team.share("the others have given up")
    failure = outcome(job.steps, 2)
    if rank != 1:
        team.share("the others have given up")
    return failure[2]


@pytest.mark.parametrize(("size", "kind"), [(4, "ddp"), (2, "fsdp")])
def test_a_rank_that_stays_away_is_named_and_learns_so_when_it_comes(size, kind):
    assert on_ranks(size, one_stays_away, kind) == [(1,)] * size


@pytest.mark.parametrize(
    ("message", "broken"),
    [
        ("Application timeout caused pair closure", True),  # after another wait has timed out
        ("Socket unexpectedly closed [127.0.0.1]:1", True),
        ("mat1 and mat2 shapes cannot be multiplied", False),
    ],
)
def test_gloos_errors_are_told_from_the_programs(message, broken):
    assert watch.is_broken(RuntimeError(message)) == broken


def two_models(rank):
    pair, _ = dist.new_subgroups(2)
    job = Job("ddp", timeout=0.5, process_group=pair)
    job.steps(2)
    Team.of().share("all are ready")
    if rank == 3:
        leave()
    failure = outcome(job.steps)
    return failure and failure[2]


def test_ranks_with_a_model_of_their_own_are_not_named():
    assert on_ranks(4, two_models) == [None, None, (3,), DIED]


def pauses(rank, queued):
    if queued:
        watch.queued_on = Queue
    for kind in ("buffers", "fsdp"):
        gradients = []
        for job in (Job(kind, timeout=None), Job(kind, timeout=0.1)):
            job.steps(2)
            job.limit(5)
            if rank == 0 and hasattr(job, "lookout"):
                time.sleep(1)
            job.steps()
            if kind == "buffers":
                with job.model.no_sync():
                    job.steps(1 + rank)
                job.steps()
                with job.model.join():
                    job.steps(1 + rank)
            gradients.append(
                [getattr(p.grad, "_local_tensor", p.grad) for p in job.net.parameters()]
            )
        check()
        assert_close(*gradients, atol=0, rtol=0)
        assert not job.lookout._team.store.check(["alarm"]) and not Queue.aborted.is_set()


@pytest.mark.parametrize("queued", [False, True])
def test_pauses_and_uneven_steps_within_the_groups_limit_are_harmless(queued):
    assert on_ranks(2, pauses, queued) == [None, None]


def store_is_lost(rank):
    job = Job("ddp", timeout=0.1)
    job.steps(2)
    store = job.lookout._team.store = mock.Mock()
    store.check.side_effect = store.set.side_effect = dist.DistNetworkError("gone")
    time.sleep(0.5 * rank)
    job.steps(2)
    if rank:
        leave()
    return store.check.called, outcome(job.steps)[1].partition(" during")[0]


def test_a_lost_store_counts_only_once_a_collective_fails():
    words = "a collective failed, and then the ranks' store was lost"
    assert on_ranks(2, store_is_lost) == [(True, words), DIED]


def store_freezes(rank):
    """Each step keeps rank 0 waiting for longer than a question to the store is given."""
    job, thawed = Job("ddp", timeout=0.05), threading.Event()
    job.steps(2)
    store = job.lookout._team.store = mock.Mock()
    store.check.side_effect = lambda _: not thawed.wait(60)

    def questions():
        for _ in range(4):
            time.sleep(0.4 * rank)
            job.steps()
        return store.check.call_count

    with mock.patch("warpsmith.distributed.team.STORE_GRACE", 0.01):
        frozen = questions()
        thawed.set()
        return frozen, questions() > frozen


def test_a_frozen_store_holds_one_thread_and_is_asked_again_when_it_wakes():
    assert on_ranks(2, store_freezes)[0] == (1, True)


def hangs(rank, kind, where):
    """The kernels of all but rank 1 hang, while their hosts run on."""
    watch.queued_on = Queue
    job = Job(kind)
    job.steps(2)
    job.limit(3)
    start, Queue.stuck = time.monotonic(), rank != 1 and where != "backward"
    if where != "replay":
        loss = job.model(job.x).sum()
        Queue.stuck = rank != 1 and where == "backward"
        loss.backward()
    if rank == 1:
        leave()
    if where == "replay":
        outcome(check)
    assert Queue.aborted.wait(20) and time.monotonic() - start > 2.4
    failure = outcome(job.model, job.x)
    assert failure == outcome(check)
    return failure[2]


@pytest.mark.parametrize(
    ("size", "kind", "where"),
    [
        (4, "ddp", "backward"),
        pytest.param(2, "fsdp", "backward", marks=pytest.mark.slow),
        pytest.param(2, "ddp", "replay", marks=pytest.mark.slow),
        pytest.param(2, "buffers", "forward", marks=pytest.mark.slow),
        (2, "fsdp", "forward"),
    ],
)
def test_queued_collectives_that_hang_are_aborted_and_the_next_pass_raises(size, kind, where):
    assert on_ranks(size, hangs, kind, where) == [(1,), DIED, (1,), (1,)][:size]


def lifetime(rank):
    job = Job("buffers")
    job.steps(2)
    with mock.patch.object(Team, "ask", side_effect=AssertionError):
        job.lookout.close()  # its thread may ask, but not the step
        job.steps(2)
    job = Job("buffers")
    for twin in (copy.deepcopy(job.model), pickle.loads(pickle.dumps(job.model))):
        with twin.no_sync():  # which its own `_pre_forward` must see, and not the original's
            twin(job.x).sum().backward()
        twin(job.x).sum().backward()
        assert twin._pre_forward.args == (twin,)
    with pytest.raises(RuntimeError, match="size"), job.lookout.waiting():
        torch.ones(2) @ torch.ones(3)
    job.steps()
    thread, model = job.lookout._thread, weakref.ref(job.model)
    del job
    gc.collect()
    return model(), thread.is_alive()


def test_steps_ask_no_store_copies_stand_alone_and_the_thread_ends_with_the_model():
    assert on_ranks(2, lifetime) == [(None, False)] * 2


def on_a_gpu(rank):
    """Rank 1 pauses, and then stays away from each model in turn."""
    team, pair = Team.of(), dist.new_group([0, 1])
    jobs = [Job("buffers", "cuda", process_group=pair), Job("fsdp", "cuda")]
    jobs[0].groups, found = [pair], []
    for job in jobs:
        job.steps(3)
        check()
    for job in jobs:
        job.limit(8)
        time.sleep(2 * rank)
        job.steps()
        job.lookout.check()
        if rank == 0:
            found.append(outcome(lambda job=job: (job.steps(), job.lookout.check()))[2])
            torch.cuda.synchronize()  # no kernel is left waiting
            assert outcome(job.steps)[2] == (1,)
        team.share("rank 0 has given up")
    return found


@pytest.mark.gpu
def test_the_same_on_nccl():
    assert on_ranks(2, on_a_gpu, device="cuda") == [[(1,), (1,)], []]
