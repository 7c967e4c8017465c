"""The pipelined products against float64 on one process, and against torch.distributed."""

import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as plain
from ranks import DIED, on_ranks
from torch.testing import assert_close

from warpsmith import InputError
from warpsmith import distributed as wd
from warpsmith.compiler.options import Options
from warpsmith.distributed import Footprint, RankError, Setting, matmuls, product
from warpsmith.distributed.pipeline import spans

SETTINGS = [
    Setting(overlapped=False),
    Setting(overlapped=False, chunks=2),
    Setting(chunks=3),
    Setting(priority=True, blocks=2, chunks=64, footprint=Footprint(resident=1)),
]
GENERATED = Setting(priority=True, blocks=2, chunks=2, generated=True, footprint=Footprint(0, 0, 2))
# What each rank gets, from every rank's operands.
TRUTHS = {
    wd.matmul_all_reduce: lambda xs, ws, r: sum(x @ w for x, w in zip(xs, ws)),
    wd.all_gather_matmul: lambda xs, ws, r: torch.cat(xs) @ ws[r],
    wd.matmul_all_to_all: lambda xs, ws, r: torch.cat(
        [(x @ w).tensor_split(len(xs))[r] for x, w in zip(xs, ws)]
    ),
}


def check(function, lead, dtype, device, needs=(True, True), group=None, sizes=(5, 3), **how):
    """Small whole numbers, which every dtype multiplies and sums exactly."""
    rank, size, draw = dist.get_rank(group), dist.get_world_size(group), torch.Generator()

    def numbers(*shape):
        return torch.randint(-1, 2, shape, generator=draw, dtype=torch.float64)

    # Ranks differ in the size that is not sent.
    uneven = [n % 2 * ("setting" in how) for n in range(size)]
    gathers = function is wd.all_gather_matmul
    shapes = [(sizes[0] + n * (not gathers), sizes[1] + n * gathers) for n in uneven]
    xs = [numbers(*lead, k).requires_grad_() for k, _ in shapes]
    ws = [numbers(n, k).T.requires_grad_() for k, n in shapes]
    truths = [TRUTHS[function](xs, ws, r) for r in range(size)]
    seeds = [numbers(*truth.shape) for truth in truths]
    counted = 1 if how.get("replicated") else size
    torch.autograd.backward(truths[:counted], seeds[:counted])
    x, w = (
        t[rank].detach().to(device, dtype).requires_grad_(need) for t, need in zip((xs, ws), needs)
    )
    y = function(x, w, group, **how)
    assert y.dtype == dtype
    assert_close(y.double().cpu(), truths[rank], atol=0, rtol=0)
    if any(needs):
        seed = seeds[rank % counted].to(device, dtype)
        y.add_(1).backward(seed)
        assert torch.equal(seed.double().cpu(), seeds[rank % counted])
    for got, truth in ((x, xs[rank]), (w, ws[rank])):
        if got.requires_grad:
            assert_close(got.grad.double().cpu(), truth.grad, atol=0, rtol=0)


def every_case(rank, device):
    size = dist.get_world_size()
    for function in TRUTHS:
        for setting, lead in itertools.product(SETTINGS, [(size * 7,), (size, 3, 1), (0,)]):
            check(function, lead, torch.float32, device, setting=setting)
        for dtype in (torch.bfloat16, torch.float16, torch.float64):
            check(function, (size * 3,), dtype, device, setting=SETTINGS[2])
        for needs in ((True, False), (False, True), (False, False)):
            check(function, (size * 3,), torch.float32, device, needs, setting=SETTINGS[2])
        for sizes in ((0, 3), (3, 0)):
            check(function, (size * 3,), torch.float32, device, sizes=sizes, setting=SETTINGS[2])
    check(wd.matmul_all_reduce, (), torch.float32, device, setting=SETTINGS[2])
    check(wd.matmul_all_reduce, (9,), torch.float32, device, replicated=True, setting=SETTINGS[2])
    as_composed(device)
    if size == 4:  # each half makes its own communicators, and only one of them searches
        half = dist.new_subgroups(2)[0]
        how = {"setting": SETTINGS[3]} if rank < 2 else {"seconds": 0}
        check(wd.all_gather_matmul, (5,), torch.float32, device, group=half, **how)
        dist.destroy_process_group(half)
        dist.barrier(dist.new_group())
    elif device == "cpu":
        for function in TRUTHS:
            check(function, (8,), torch.float32, device, setting=GENERATED)
    return searched(device)


def as_composed(device):
    size = dist.get_world_size()
    x, w = (torch.randn(s, device=device, requires_grad=True) for s in ((size * 5, 2, 7), (7, 9)))
    compositions = {
        wd.matmul_all_reduce: lambda: plain.all_reduce(x @ w),
        wd.matmul_all_to_all: lambda: plain.all_to_all_single(x.new_empty(len(x), 2, 9), x @ w),
        wd.all_gather_matmul: lambda: torch.cat(plain.all_gather(x)) @ w,
    }
    for function, composed in compositions.items():
        ys = function(x, w, setting=SETTINGS[2]), composed()
        results = [(y, *torch.autograd.grad(y.sin().sum(), (x, w))) for y in ys]
        assert_close(*results, atol=1e-4, rtol=1e-4)
        with torch.autocast(device, torch.bfloat16):
            narrow = function(x, w, setting=SETTINGS[2])
        assert narrow.dtype == torch.bfloat16
        assert_close(narrow.float(), ys[1], atol=0.3, rtol=0.05)
    awaited = funcol.all_reduce(x, "avg", dist.group.WORLD), plain.all_reduce(x) / size
    assert_close(*(wd.all_gather_matmul(it, w, setting=SETTINGS[2]) for it in awaited))
    compiled = torch.compile(lambda: function(x, w, setting=SETTINGS[2]) + 1, backend="eager")
    assert_close(compiled(), ys[1] + 1)


def searched(device):
    for function, rows in itertools.product(TRUTHS, (12, 16)):
        check(function, (rows,), torch.float32, device, seconds=0.02)
    return [(tuning.what, tuning.chosen, tuning.trials) for tuning in wd.tunings()]


@pytest.mark.parametrize("size", [2, 4])
def test_products_and_their_gradients_are_right_and_all_ranks_choose_alike(size):
    found = on_ranks(size, every_case, "cpu")
    assert found == found[:1] * size
    assert [what for what, *_ in found[0]] == [f"{f.__name__} of [12, 5] by [5, 3]" for f in TRUTHS]
    assert all(Setting(overlapped=False) in [t.setting for t in trials] for *_, trials in found[0])


def order_of_events(rank):
    events, functions = [], {}
    for owner, name in ((dist, "all_reduce"), (torch, "mm"), (matmuls.Watch, "wait")):
        functions[name] = getattr(owner, name)

        def noted(*args, name=name, **named):
            events.append(name)
            return functions[name](*args, **named)

        setattr(owner, name, noted)
    for overlapped in (True, False):
        setting = Setting(overlapped=overlapped, chunks=2)
        wd.matmul_all_reduce(torch.ones(4, 3), torch.ones(3, 2), setting=setting)
    return " ".join(events)


def test_a_chunks_collective_is_under_way_during_the_next_product():
    overlapped, sequential = "mm all_reduce " * 2 + "wait wait ", "mm all_reduce wait " * 2
    assert on_ranks(2, order_of_events) == [(overlapped + sequential).strip()] * 2


def mistakes(rank):
    x, w, how, said = torch.ones(4, 3), torch.ones(3, 2), {"setting": Setting(chunks=2)}, []
    calls = [
        lambda: wd.matmul_all_reduce(x[rank:], w, **how),
        lambda: wd.all_gather_matmul(x[rank:], w),
        lambda: wd.matmul_all_reduce(x, w[rank:], **how),
        lambda: wd.matmul_all_reduce(x, w, setting=Setting(chunks=1 + rank)),
        lambda: wd.matmul_all_reduce(x, w.clone().requires_grad_(rank == 0), **how),
        lambda: (wd.matmul_all_reduce, wd.matmul_all_to_all)[rank](x, w, **how),
        lambda: wd.matmul_all_to_all(x[1:], w, **how),
        lambda: wd.matmul_all_to_all(x, w.double(), **how),
        lambda: wd.matmul_all_to_all(x, w, setting=2),
        lambda: wd.matmul_all_to_all(x, w, seconds=-1),
        lambda: wd.matmul_all_to_all(x, [1]),
        lambda: wd.matmul_all_to_all(x, w, "world"),
    ]
    for call in calls:
        with pytest.raises(InputError) as caught:
            call()
        said.append(str(caught.value))
    assert wd.matmul_all_reduce(x, w, **how).eq(6).all()
    if rank == 1:
        time.sleep(0.1)
        os._exit(1)
    with pytest.raises(RankError, match=r"rank 1 did not reach matmul_all_reduce within 0\.5"):
        wd.matmul_all_reduce(x, w, timeout=0.5, **how)
    with pytest.raises(RankError, match="rank 1 did not reach"):
        wd.check()
    return said


def test_mistakes_are_named_on_every_rank_and_so_is_a_dead_rank():
    said, other = on_ranks(2, mistakes)
    wanted = [
        "shape differs between ranks: [4, 2] on rank 0; [3, 2] on rank 1",
        "shape differs between ranks: [4, 3] on rank 0; [3, 3] on rank 1",
        "on rank 1: matmul_all_reduce multiplies [rows, ..., k] by [k, n], "
        "and got [4, 3] and [2, 2]",
        "setting differs",
        "gradient differs",
        "different calls",
        "cannot deal 3 rows evenly to 2 ranks",
        "floats of one dtype",
        "setting is a warpsmith.distributed.Setting",
        "seconds is a finite number",
        "takes two tensors",
        "not in a process group",
    ]
    assert other == DIED
    assert [words for words, text in zip(wanted, said, strict=True) if words not in text] == []


def test_chunks_cover_the_rows_in_whole_tiles():
    for rows, chunks in itertools.product((0, 1, 7, 129, 1000, 8192), (1, 2, 3, 8)):
        parts = [range(rows)[span] for span in spans(rows, chunks)]
        assert [*itertools.chain(*parts)] == [*range(rows)] and len(parts) <= chunks and all(parts)
        assert all(len(part) <= 128 or len(part) % 128 == 0 for part in parts[:-1])


def on_a_gpu(rank):
    every_case(rank, "cuda")
    product.kernel(torch.device("cuda", 0)).options = Options(emitter="hopper", tune_seconds=0)
    dtype, sizes = torch.bfloat16, (64, 128)
    for function in TRUTHS:
        check(function, (512,), dtype, "cuda", (False, False), sizes=sizes, setting=GENERATED)
    check(wd.matmul_all_reduce, (512,), dtype, "cuda", (False, False), sizes=sizes, seconds=0.3)
    x, w = torch.zeros(512, 64, device="cuda"), torch.ones(64, 32, device="cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    for function, setting in itertools.product(
        TRUTHS, (SETTINGS[0], Setting(True, True, 2, chunks=4))
    ):
        with torch.cuda.stream(stream):
            function(x, w, setting=setting)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            y = function(x, w, setting=setting)
        for turn in range(3):
            xs = [torch.full_like(x, turn + r) for r in range(2)]
            x.copy_(xs[rank])
            graph.replay()
            wd.check()
            assert torch.equal(y, TRUTHS[function](xs, [w, w], rank))
    (shop,) = matmuls._shops.values()
    options = shop.copies.made[True, 2]._get_backend(x.device).options
    assert (options.is_high_priority_stream, options.config.max_ctas) == (True, 2)
    assert set(shop.copies.made) <= shop.kept
    shop.copies.keep()  # NCCL would wait for the graph to be freed
    assert list(shop.copies.made) == [(True, 2)]
    graph.replay()
    assert torch.equal(y, TRUTHS[function](xs, [w, w], rank))
    return wd.tunings()[-1].chosen


@pytest.mark.gpu
def test_on_nccl_with_the_generated_product_and_in_graphs():
    first, second = on_ranks(2, on_a_gpu, device="cuda", seconds=300)
    assert first == second != DIED
