"""Ranks that die, stay away or differ, and input that is refused."""

import contextlib
import os
import time
from unittest import mock

import peers_on_cpu
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from queue_on_cpu import Queue
from ranks import DIED, on_ranks, outcome

import warpsmith.distributed as wd
from warpsmith import InputError
from warpsmith.distributed import calls, routes, watch
from warpsmith.distributed.routes import Place
from warpsmith.distributed.team import Team

LIMIT = 1.0


def finished(comm, call, *arguments, **keywords):
    return outcome(lambda: (call(*arguments, **keywords), comm.check())[1])


def differences(rank, library, device, path):
    """Rank 1 is the odd one. Its larger tensor also has a larger grid, and two shots."""
    if library:
        peers_on_cpu.install(library)
    odd, said = rank == 1, []

    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=device)

    width = 4 + 4 * odd
    for differs in [
        lambda comm: comm.all_reduce(ones(150_000 if odd else 5)),
        lambda comm: comm.all_reduce(ones(0 if odd else 5)),
        lambda comm: comm.all_reduce(ones(5, dtype=torch.int32 if odd else torch.float32)),
        lambda comm: comm.all_reduce(ones(5), "max" if odd else "sum"),
        lambda comm: comm.all_gather(ones(15), ones(5)) if odd else comm.all_reduce(ones(5)),
        lambda comm: comm.all_reduce_rms_norm(*[ones(16 // width, width)] * 2, ones(width), 1),
    ]:
        comm = wd.Communicator(path=path, buffer_bytes=2**16)
        comm.all_reduce(ones(3))
        kind, words, _ = finished(comm, differs, comm)
        again = finished(comm, comm.barrier)
        assert kind == "InputError" and again == ((kind, words, None) if path == "peers" else None)
        comm.close()
        said.append(words)
    return said


DIFFERENCES = [
    "all_reduce: number of elements differs between ranks: 5 on ranks 0 and 2; 150000 on rank 1",
    "all_reduce: number of elements differs between ranks: 5 on ranks 0 and 2; 0 on rank 1",
    'all_reduce: dtype differs between ranks: "float32" on ranks 0 and 2; "int32" on rank 1',
    'all_reduce: op differs between ranks: "sum" on ranks 0 and 2; "max" on rank 1',
    "the ranks make different calls: all_reduce on ranks 0 and 2; all_gather on rank 1",
    "all_reduce_rms_norm: width differs between ranks: 4 on ranks 0 and 2; 8 on rank 1",
]


@pytest.mark.parametrize("path", ["peers", "backend"])
def test_calls_that_differ_give_every_rank_the_same_error(path):
    library = path == "peers" and peers_on_cpu.built()
    assert on_ranks(3, differences, library, "cpu", path) == [DIFFERENCES] * 3


def one_dies(rank, library, stores):
    """In a group without rank 0. With `stores`, it dies in mid-call, having told only some."""
    machine = library and peers_on_cpu.install(library)
    group = dist.new_group([1, 2, 3])
    if rank == 0:
        return None
    comm, x = wd.Communicator(group, buffer_bytes=2**16), torch.ones(300)
    comm.barrier()
    comm.timeout = LIMIT
    if rank == 2 and stores:
        machine.gpus[0].library.chaos.stores_left = stores
    elif rank == 2:
        time.sleep(0.1)
        os._exit(1)
    failure = outcome(lambda: [comm.all_reduce(x, algorithm="two-shot") for _ in range(3)])
    assert outcome(comm.check) == failure
    comm.close()
    return failure, bool(x.isnan().any())


@pytest.mark.parametrize(
    ("path", "stores"), [("backend", 0), ("peers", 0), ("peers", 2), ("peers", 17)]
)
def test_a_dead_rank_is_named_by_all(path, stores):
    words = "rank 2 did not reach all_reduce within 1 s: dead, stuck, or in another call"
    found = ("RankError", words, (2,)), path == "peers"
    library = path == "peers" and peers_on_cpu.built()
    assert on_ranks(4, one_dies, library, stores) == [None, found, DIED, found]


def too_late(rank, library):
    machine = peers_on_cpu.install(library)
    comm, x, team = wd.Communicator(buffer_bytes=2**16), torch.ones(99), Team.of()
    comm.timeout = 0.3
    with peers_on_cpu.capture(machine) as graph:
        comm.all_reduce(x)
    if rank == 0:
        team.share("the others have given up")
    values = []
    for _ in range(500):  # they could not each wait out the limit within the test's time
        x.fill_(1)
        graph[0]()
        values.append(str(x.unique()[-1].item()))
    if rank:
        team.share("the others have given up")
    return values[0], set(values[1:]), outcome(comm.check)[2]


def test_after_a_failure_replays_leave_at_once_with_nan_and_a_late_rank_learns_why():
    late, early = ("3.0", {"nan"}, (0,)), ("nan", {"nan"}, (0,))
    assert on_ranks(3, too_late, peers_on_cpu.built()) == [late, early, early]


def closes_behind_nccl(rank, library, replayed):
    """A kernel reports before the watch: rank 1's tensor is too small, or it misses a replay."""
    machine = peers_on_cpu.install(library)
    watch.queued_on, routes.MOST_BYTES = Queue, 1000
    comm, team = wd.Communicator(buffer_bytes=2**16), Team.of()
    comm.all_reduce(torch.ones(251))
    comm.barrier()
    team.share("both have met it")
    comm.timeout = LIMIT

    def drain():
        assert rank or Queue.aborted.wait(20), "nothing ends NCCL's kernel"

    machine.gpus[0].drain, Queue.stuck = drain, rank == 0 and not replayed
    with peers_on_cpu.capture(machine) as later, mock.patch.object(dist, "all_reduce"):
        comm.all_reduce(torch.ones(251 - (rank and not replayed)))
    if replayed:
        time.sleep(0.4)  # the watch has done with the capture, and knows of no replay
        team.share("it is captured")
        if rank:
            return team.share("rank 0 has closed")[1]
        Queue.stuck = True
    later[0]()
    kind = outcome(comm.check)[0]
    comm.close()
    if replayed:
        team.share("rank 0 has closed")
    return kind


@pytest.mark.parametrize(
    ("replayed", "kinds"), [(False, ["InputError"] * 2), (True, ["RankError", None])]
)
def test_closing_after_a_failure_does_not_wait_for_a_kernel_that_nobody_matches(replayed, kinds):
    assert on_ranks(2, closes_behind_nccl, peers_on_cpu.built(), replayed) == kinds


def cannot_map(rank, library):
    machine, said = peers_on_cpu.install(library), []
    for place, fault in [
        (Place("elsewhere", "b"), None),
        (Place("host", "b", ("gpu",)), None),
        (Place("host", "b"), "refuses"),
        (Place("host", "b"), "loses writes"),
    ]:
        if rank == 1:
            machine.place, machine.driver.fault = place, fault
        with wd.Communicator(timeout=2, buffer_bytes=2**16) as comm:
            comm.all_reduce(x := torch.ones(3))
        assert (comm.path, x.tolist(), machine.driver.live) == ("backend", [2] * 3, {})
        said.append(comm.reason)
    machine.driver.fault = "refuses"
    return [*said, outcome(wd.Communicator, path="peers", buffer_bytes=2**16)[1]]


def test_if_one_rank_cannot_map_all_use_the_backend_and_say_why():
    refused = "mapping a peer's buffer failed with CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"
    said = [
        "ranks 0 and 1 cannot map each other's memory: they are on different hosts",
        "ranks 0 and 1 cannot map each other's memory: their GPUs have no peer access",
        f"rank 1: {refused}",
        "ranks 0 and 1: a test pattern from the other ranks did not arrive",
        f"peers cannot be used: ranks 0 and 1: {refused}",
    ]
    for found in on_ranks(2, cannot_map, peers_on_cpu.built()):
        assert found == said


def bad_input(rank):
    comm, x, long = wd.Communicator(), torch.ones(4), torch.ones(8)
    weight = torch.nn.Parameter(torch.ones(4))
    for words, call in {
        "path is": lambda: wd.Communicator(path="nvlink"),
        "buffer_bytes is from": lambda: wd.Communicator(buffer_bytes=10),
        "is not a device": lambda: wd.Communicator(device="gpu"),
        "not on meta": lambda: wd.Communicator(device="meta"),
        "buffer_bytes differs": lambda: wd.Communicator(buffer_bytes=2**16 + rank),
        "peers cannot be used": lambda: wd.Communicator(path="peers"),
        "size is from 1 to 8": lambda: wd.Communicator.local(9, "cpu"),
        "local ranks need an NVIDIA GPU": lambda: wd.Communicator.local(2, "cpu"),
        "timeout is a": lambda: setattr(comm, "timeout", 0),
        "peers are not mapped": comm.peers,
        "plain tensor, not list": lambda: comm.all_reduce([1]),
        "takes a tensor, not list": lambda: wd.all_reduce([1]),
        "group is a process group": lambda: wd.all_reduce(x, "sum"),
        "must be dense": lambda: comm.all_reduce(x.to_sparse()),
        "is on meta": lambda: comm.all_reduce(x.to("meta")),
        "expanded tensor": lambda: comm.all_reduce(x.expand(2, 4)),
        "op is one of": lambda: comm.all_reduce(x, "mean"),
        "op is one of .*BAND": lambda: comm.all_reduce(x, dist.ReduceOp.BAND),
        "no avg of torch.int32": lambda: comm.all_reduce(x.int(), "avg"),
        "no sum of torch.float8": lambda: comm.all_reduce(x.to(torch.float8_e5m2)),
        "algorithm is": lambda: comm.all_reduce(x, algorithm="ring"),
        "make 8, and the whole has 4": lambda: comm.all_gather(x, x),
        "differ in dtype": lambda: comm.reduce_scatter(x, long.double()),
        "one floating dtype": lambda: comm.all_reduce_rms_norm(x, x, x.half(), 1),
        r"not \[4\], \[4\], \[8\]": lambda: comm.all_reduce_rms_norm(x, x, long, 1),
        "eps is": lambda: comm.all_reduce_rms_norm(x, x, x, None),
        "no derivative": lambda: comm.all_reduce_rms_norm(x, x, weight, 1),
    }.items():
        with pytest.raises(InputError, match=words):
            call()
    comm.all_reduce(x)
    comm.close()
    comm.close()
    return x.tolist(), outcome(comm.barrier)[1]


def test_bad_input_is_named_and_spoils_nothing():
    assert on_ranks(2, bad_input) == [([2] * 4, "this communicator is closed")] * 2


def in_a_capture(rank):
    comm, said = wd.Communicator(), []
    comm.device = torch.device("cuda", 0)
    with pytest.MonkeyPatch.context() as patch:
        for name in "is_initialized", "is_current_stream_capturing":
            patch.setattr(torch.cuda, name, lambda: True)
        patch.setattr(torch.cuda, "device", contextlib.nullcontext)
        for call in wd.Communicator, comm.check, comm.close:
            said.append(outcome(call)[1].partition(" waits for the GPU, so it cannot be")[0])
    return said, comm.closed


def test_what_would_spoil_a_capture_is_refused():
    making = "making a communicator, as the first call of a function does,"
    assert on_ranks(1, in_a_capture) == [([making, "check()", "close()"], False)]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.sampled_from(routes.CALLS),
    st.sampled_from([*calls.NUMBERS, torch.bool, torch.float8_e5m2, torch.uint64]),
    st.integers(0, 2**26 - 1),
    st.integers(1, 2**20 - 1),
    st.sampled_from(calls.OPS),
    st.sampled_from([None, "one-shot", "two-shot"]),
)
def test_a_signature_loses_nothing(name, dtype, rows, width, op, algorithm):
    call = calls.Call(name, dtype, rows * width, op, algorithm, width * name.endswith("norm"))
    assert call.signature() < 2**60 and calls.read(call.signature()) == (name, call.facts())


@pytest.mark.parametrize(
    ("question", "way"),
    [
        (("all_reduce", 2**16, 8, True, "cuda"), "peers one-shot"),
        (("all_reduce", 2**19, 4, True, "cuda"), "peers one-shot"),
        (("all_reduce_rms_norm", 2**19, 8, True, "cuda"), "peers two-shot"),
        (("all_reduce", 2**24, 2, True, "cuda"), "peers one-shot"),
        (("all_gather", 2**24, 8, True, "cuda"), "peers one-shot"),
        (("all_reduce", 2**24 + 1, 8, True, "cuda"), "nccl"),
        (("barrier", 0, 8, False, "cuda"), "nccl"),
        (("reduce_scatter", 8, 2, False, "cpu"), "gloo"),
    ],
)
def test_routes(question, way):
    assert routes.route(*question) == way


def failures_on_a_gpu(rank):
    said = [differences(rank, None, "cuda", path) for path in ("peers", "backend")]
    comms = [wd.Communicator(path=path) for path in ("peers", "backend")]
    x, found = torch.ones(999, device="cuda"), []
    for comm in comms:
        comm.all_reduce(x)
        comm.barrier()
    Team.of().share("all have finished")
    if rank == 1:
        time.sleep(0.5)
        os._exit(1)
    for comm in comms:
        comm.timeout = 2
        found.append(finished(comm, comm.all_reduce, x.fill_(1))[2])
        torch.cuda.synchronize()  # no kernel is left waiting
        assert comm.path == "backend" or x.isnan().all()
    return said, found


@pytest.mark.gpu
def test_on_a_gpu_differences_and_a_dead_rank_are_named_on_both_paths():
    found = [DIFFERENCES] * 2, [(1,)] * 2
    assert on_ranks(3, failures_on_a_gpu, device="cuda") == [found, DIED, found]


def closes_behind_real_nccl(rank):
    """Rank 0's tensor is for NCCL, whose kernel is queued at once and never matched."""
    comm, most = wd.Communicator(), routes.MOST_BYTES // 4
    assert comm.path == "peers"
    comm.all_reduce(torch.ones(most + 1, device="cuda"))
    comm.barrier()
    Team.of().share("both have met it")
    comm.timeout = 10
    kind = finished(comm, comm.all_reduce, torch.ones(most + 1 - rank, device="cuda"))[0]
    comm.close()
    torch.cuda.synchronize()  # no kernel is left waiting
    return kind


@pytest.mark.gpu
def test_on_a_gpu_a_difference_across_the_two_paths_ends_both():
    assert on_ranks(2, closes_behind_real_nccl, device="cuda") == ["InputError"] * 2
