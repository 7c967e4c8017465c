"""Reductions along any dimensions: their values, and their kernels at sizes that fill a GPU."""

import dataclasses
import math

import pytest
import torch
from compiler.agreement import assert_agree, assert_like_eager, from_source
from compiler.schedules import tiled
from torch._subclasses.fake_tensor import FakeTensorMode

from warpsmith.compiler import listing, search
from warpsmith.compiler.emit import triton_emitter
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.schedule import long_rows
from warpsmith.measure.devices import CATALOGUE

BATCH_NORM = "F.batch_norm(x, None, None, training=True)"


def function_of(*expressions):
    return from_source(["x"], [], expressions)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["planes", "channels last"])
def test_several_dimensions_in_one_loop(order, device):
    # Flattened, as some releases trace `group_norm` with another layout than they give it.
    function = function_of(
        "x.sum((1, 2, 3))", "x.amax((0, 2, 3))", "x.std()", "x.logsumexp((0, 3))",
        "torch.var_mean(x, (0, 2, 3))", "F.group_norm(x, 2).flatten()",
        "F.layer_norm(x, x.shape[1:])",
    )  # fmt: skip
    x = torch.empty_permuted((3, 6, 5, 37), order, device=device).normal_(30)
    assert not assert_like_eager(function, x, emitter="triton", narrowest=x.dtype).left


@pytest.mark.parametrize("plane", [(28, 37), (5, 7)], ids=["long", "odd"])
def test_planes_are_tiled_by_themselves(plane, device, monkeypatch):
    monkeypatch.setattr(triton_emitter, "LARGE", 0)
    function = function_of("x.softmax(1)", "x.argmax(1)", "x * x[0, :, :1, :1]")
    x = torch.randn(2, 70, *plane, device=device)[:, : 70 if plane == (5, 7) else 6].clone()
    x[1, 2, -1, -1] = torch.nan
    assert_like_eager(function, x, emitter="triton", narrowest=x.dtype)


@pytest.mark.parametrize(
    "expression", [BATCH_NORM, f"{BATCH_NORM}.relu().sum(2)", "x.softmax(-1)", "x / x.norm()"]
)
def test_split_statistics_are_merged_before_the_rows_are_written(expression, monkeypatch):
    monkeypatch.setattr(long_rows, "LEAST_WORK", 0)
    monkeypatch.setattr(long_rows, "LONG_ROW", 2)
    function, x = function_of(expression), torch.randn(2, 3, 53) + 50
    fast, kernels = tiled(function, [x], "split")
    assert len(kernels) >= 3
    assert_agree(fast(x), function(x), function(x.double()))


def test_digits_are_joined():
    r = build.axis("r", build.const(2 * 5 * 7))
    rows, columns = index.floordiv(r, build.const(7)), index.mod(r, build.const(7))
    for step, joins in ((7, True), (8, False)):
        offset = build.add(build.mul(index.mod(rows, build.const(5)), step), columns)
        assert index.join_digits(offset) is (index.mod(r, build.const(35)) if joins else offset)


@dataclasses.dataclass
class Pass:
    """A kernel that reads or writes the large tensor."""

    step: object
    blocks: int
    reads: int
    additions: int  # one after another, into one accumulator


def passes_of(expression, shape, monkeypatch, compiles=False):
    plans, make_plan = [], listing.make_plan
    monkeypatch.setattr(listing, "make_plan", lambda *a: plans.append(make_plan(*a)) or plans[-1])
    if not compiles:
        monkeypatch.setattr(search.Search, "_compile", lambda *_: None)
    with FakeTensorMode():
        x = torch.empty(shape)
    listing.list_model(function_of(expression), [x], CATALOGUE["h100"])
    for plan, step in [(p, s) for p in plans for s in p.steps]:
        kernel, sizes = step.kernel, plan.sizes
        large = [t for t in kernel.tensors() if sizes.count(t.shape) == x.numel()]
        if large:
            tiles = {a: math.ceil(sizes(a) / step.blocks.get(a, 1)) for a in kernel.tiles}
            pieces = math.prod(n for a, n in tiles.items() if a.value == "piece")
            loops = (n for a, n in tiles.items() if kernel.tiles[a].place == "loop")
            names = [name for name, t in step.source.tensors.items() if t in large]
            reads = sum(step.source.text.count(f"tl.load({name} ") for name in names)
            blocks = math.prod(tiles[axis] for axis in kernel.grid)
            yield Pass(step, blocks, reads, max(loops, default=1) // pieces)


@pytest.mark.parametrize(
    ("expression", "shape", "reads"),
    [
        ("x.sum()", (2**31,), 1),
        ("x.std()", (2**14, 2**14), 1),
        ("x.sum(0)", (2**26, 8), 1),
        ("x.logsumexp((1, 2))", (8, 2048, 4096), 1),
        ("torch.var_mean(x, (0, 2, 3))", (32, 128, 100, 100), 1),
        ("x.softmax(1)", (32, 200, 99, 99), 1),
        ("x.softmax(-1)", (4, 2**26), 2),
        ("F.layer_norm(x, x.shape[1:])", (8, 48, 200, 200), 2),
        ("F.group_norm(x, 4)", (16, 32, 300, 300), 2),
        ("F.instance_norm(x)", (32, 64, 100, 100), 1),
        (f"{BATCH_NORM}.relu()", (32, 96, 100, 100), 2),
    ],
)
def test_large_tensors_are_read_least_often_by_a_full_gpu(expression, shape, reads, monkeypatch):
    passes = list(passes_of(expression, shape, monkeypatch))
    assert sum(each.reads for each in passes) == reads
    assert all(each.blocks >= 3 * 132 and each.additions <= 1024 for each in passes)


def test_rows_that_are_written_transposed_fill_their_sectors(monkeypatch):
    expression = "x.softmax(-1).t().contiguous()"
    (only,) = passes_of(expression, (8192, 1024), monkeypatch)
    assert min(only.step.blocks.values()) >= 8


@pytest.mark.slow
@pytest.mark.parametrize("expression", [BATCH_NORM, "x.amax(1)"])
def test_planes_that_only_four_divides_get_wide_loads(expression, monkeypatch):
    for each in passes_of(expression, (32, 96, 126, 126), monkeypatch, compiles=True):
        (binary,) = each.step.binaries.compiled.values()
        assert "ld.global.v4" in binary.asm["ptx"]
