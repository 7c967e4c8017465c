"""Float32 products whose operands are cut into float16 pieces ahead."""

import contextlib
import itertools
import math
import re
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import assert_agree
from compiler.pipelined import FEW

from warpsmith.compiler import generate, planning
from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.emit import triton_runtime
from warpsmith.compiler.listing import list_model
from warpsmith.compiler.schedule.pieces import plain_products
from warpsmith.compiler.schedule.product_costs import DEPTH
from warpsmith.compiler.schedule.space import Candidates, Pipeline, Schedule
from warpsmith.compiler.schedule.tiling import Shape
from warpsmith.measure.devices import named

PIECES = Shape(pieces=True)
PLAIN = Pipeline(2, overlap=False, alternate=False)
SCHEDULES = {
    "triton": Schedule(32, 32, 32, 32, descriptors=True, shape=PIECES),
    "pointers": Schedule(32, 32, 32, 32, shape=PIECES),
    "split": Schedule(32, 32, 32, 32, descriptors=True, shape=PIECES).reshaped(splits=2),
    "hopper": Schedule(64, 32, 32, 32, 4, 2, True, PIECES, PLAIN),
    "turns": Schedule(64, 32, 32, 32, 4, 2, True, PIECES, Pipeline(2, overlap=False)),
    "hopper split": Schedule(64, 32, 32, 32, 4, 2, True, PIECES, PLAIN).reshaped(splits=2),
}
SCHEDULES |= {
    f"streamed {route}": SCHEDULES[route].reshaped(stream=True)
    for route in ("triton", "hopper", "hopper split")
}
LABELS = itertools.count()


@contextlib.contextmanager
def always(schedule):
    """Every plain product takes the schedule, however small it is."""
    original = generate.Generator.candidates

    def candidates(self, fused, may_split=True):
        if may_split and plain_products(self.lowered(fused, Shape()).kernel, self.sizes):
            return Candidates([schedule], schedule)
        return original(self, fused, may_split)

    with (
        mock.patch.object(generate.Generator, "candidates", candidates),
        mock.patch.dict(planning.CATALOGUE, h100=FEW),
    ):
        yield


def in_pieces(function, route, dynamic=False):
    schedule = SCHEDULES[route]
    emitter = "hopper" if schedule.pipeline else "triton"
    backend = Backend(Options(rest="aten", emitter=emitter, choices={"label": next(LABELS)}))
    fast = torch.compile(function, backend=backend, dynamic=dynamic)

    def run(*inputs):
        with always(schedule), torch.no_grad():
            result = fast(*inputs)
        kernels = [kernel for region in backend.regions for kernel in region.kernels()]
        assert {k.emitter for k in kernels if "float16 pieces" in k.why} == {emitter}
        return result

    return run


def negated(a, b):
    """An epilogue that loses nothing, so that the product is claimed at any size."""
    return -(a @ b)


def assert_accurate(got, a, b, tolerance=2**-21):
    """Each result within a few roundings of its own terms, and no others' size hides an error."""
    truth, terms = -(a.double() @ b.double()), a.double().abs() @ b.double().abs()
    finite = terms.isfinite()
    assert torch.equal(got[~finite].nan_to_num(7), truth[~finite].float().nan_to_num(7))
    assert ((got - truth).abs() <= tolerance * terms + 2**-146)[finite].all()


def layer(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


def gated(x, up, gate):
    return F.linear(x, up) * F.linear(x, gate).sigmoid()


def heads(x, weight):
    return torch.einsum("bhik,kn->bhin", x, weight).relu()


CASES = {
    "layer": (layer, lambda r: (r(37, 76), r(70, 76), r(70))),
    "transposed": (negated, lambda r: (r(75, 70).T, r(75, 67))),
    "strided": (negated, lambda r: (r(40, 151)[:, 1::2], r(77, 45)[2:, 3:])),
    "batched": (negated, lambda r: (r(2, 35, 70), r(2, 70, 33))),
    "packed rows": (heads, lambda r: (r(2, 3, 7, 70), r(70, 40))),
    "two products": (gated, lambda r: (r(40, 70), r(36, 70), r(36, 70))),
}


@pytest.mark.parametrize(
    ("case", "route"),
    [
        *(("layer", route) for route in SCHEDULES),
        *((case, "triton") for case in ("transposed", "two products")),
        *(pytest.param(case, "hopper", marks=pytest.mark.slow) for case in list(CASES)[1:]),
        *(
            pytest.param(case, "streamed hopper", marks=pytest.mark.slow)
            for case in ("transposed", "strided", "batched")
        ),
    ],
)
def test_pieces_agree_with_eager(case, route):
    function, make = CASES[case]
    inputs = make(torch.randn)
    truth = function(*(x.double() for x in inputs))
    assert_agree(in_pieces(function, route)(*inputs), function(*inputs), truth)


def hostile(name):
    a, b = torch.randn(36, 40), torch.randn(40, 34)
    if name == "scales":
        a, b = a * torch.logspace(-17, 17, 36)[:, None], b * torch.logspace(17, -17, 34)
    elif name == "spread in a row":
        a[33, 0], b[0] = 1e15, 0
    elif name == "spread in a column":
        b[39, 1], a[:, 39] = 1e10, 0
    elif name == "huge and tiny":
        a[0], b[:, 33] = a[0] * 1e-40, b[:, 33] * 1e36
    elif name == "not finite":
        a[0, 3], a[34, 5], b[3, 0], b[7, 33], a[2] = math.inf, math.nan, 0, -math.inf, 0
    elif name == "zeros":
        a[1], b[:, 2], a[35, 3] = 0, 0, 1e-30
    elif name == "spread everywhere":
        a, b = (
            x * 2.0 ** torch.randint(-40, 1, x.shape) * (torch.rand(x.shape) < 0.2) for x in (a, b)
        )
    return a, b


HOSTILE = (
    "scales", "spread in a row", "spread in a column", "huge and tiny", "not finite", "zeros",
    "spread everywhere",
)  # fmt: skip


@pytest.mark.parametrize(
    "route",
    [
        "triton",
        "streamed triton",
        pytest.param("hopper split", marks=pytest.mark.slow),
        pytest.param("streamed hopper", marks=pytest.mark.slow),
    ],
)
def test_every_result_keeps_float32_accuracy(route):
    run = in_pieces(negated, route)
    for name in HOSTILE:
        a, b = hostile(name)
        assert_accurate(run(a, b), a, b)


@pytest.mark.parametrize("route", ["triton", "streamed triton"])
@pytest.mark.parametrize("columns", [16, 32])
def test_only_faint_elements_that_may_matter_take_the_slow_way(route, columns):
    """Where the solid terms cancel, the result shows whether the faint one was kept."""
    a, b = torch.zeros(16, 40), torch.ones(40, columns)
    a[:, 0], a[:, 1], a[:, 2] = 1, -1, 1e-20
    a[5], b[:, 7] = 0, 0
    run = in_pieces(negated, route)
    assert not run(a, b).any()
    b[:2] = 0
    assert torch.equal(run(a, b), -a[:, 2:3] * b[2])


@pytest.mark.slow
def test_a_sample_that_misleads_costs_no_accuracy():
    run = in_pieces(negated, "streamed triton")
    for later, start in ((20, 1), (1e3, 1), (1e-12, 1), (1e-30, 0)):
        a, b = torch.randn(16, 300), torch.randn(300, 17)
        b[256:, 3] *= later
        b[:256, 3] *= start
        a[:, :256] *= later != 1e-12
        assert_accurate(run(a, b), a, b)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["hopper", "streamed triton"])
def test_a_plan_serves_other_sizes(route):
    run = in_pieces(negated, route, dynamic=True)
    for rows, depth, columns in ((70, 50, 40), (33, 64, 65), (130, 37, 21)):
        a, b = torch.rand(rows, depth), torch.rand(depth, columns)
        assert_accurate(run(a, b), a, b)


def chopped(values, largest, bits):
    place = np.ldexp(1.0, np.frexp(largest)[1] - bits)
    return np.trunc(values / place) * place


def on_tensor_cores(terms):
    """A model: 16 terms and the total are cut to 26 bits of the largest, and their sum to 24."""
    total = np.zeros(terms.shape[:-1])
    for start in range(0, terms.shape[-1], 16):
        parts = np.concatenate([total[..., None], terms[..., start : start + 16]], -1)
        total = chopped(parts, abs(parts).max(-1, keepdims=True), 26).sum(-1)
        total = chopped(total, total, 24)
    return total


def test_the_large_term_leaves_the_tensor_cores_before_truncation_shows():
    """Interpreters round to nearest, so only a model can show the bias of positive terms."""
    a, b = np.random.default_rng(0).random((2, 64, 4096)).astype(np.float16).astype(float)
    terms = a * b

    def error(parts):
        total = np.cumsum(parts, -1, np.float32)[:, -1]
        return np.sqrt(np.mean((total / terms.sum(-1) - 1) ** 2))

    def every(depth):
        return error(on_tensor_cores(terms.reshape(64, -1, depth)))

    assert every(DEPTH) < error(terms) / 2
    assert every(4096) > error(terms) * 10


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "streams"), [(2048, False), (128, True)])
def test_large_layers_compile_to_16_bit_pipelines(rows, streams, monkeypatch):
    monkeypatch.setattr(triton_runtime, "_binaries", binaries := {})
    inputs = [torch.empty(shape) for shape in ((rows, 8192), (8192, 8192), (8192,))]
    (listing,) = list_model(torch.nn.functional.linear, inputs, named("h100"))
    (main,) = (kernel for kernel in listing.kernels if "float16 pieces" in kernel.why)
    assert (main.emitter, "as it is read" in main.why) == ("hopper", streams)
    (ptx,) = (binary.asm["ptx"] for binary in binaries.values() if binary.name == main.name)
    assert set(re.findall(r"wgmma\.mma_async\S*\.(m64\S+)", ptx)) == {"m64n128k16.f32.f16.f16"}
    assert "cp.async.bulk.tensor" in ptx


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [130, 1030])
def test_every_schedule_on_offer_is_accurate_on_a_gpu(rows):
    """Positive terms show truncation. Other blocks meet infinities and a wide spread."""
    a, b = torch.rand(rows, 4100, device="cuda"), torch.rand(4100, 4100, device="cuda").T
    a[-1, 0], b[0, :-1], b[4000, -1], a[0, 4000] = 1e15, 0, math.inf, 0
    original, offered = generate.Generator.candidates, []

    def noting(self, fused, may_split=True):
        found = original(self, fused, may_split)
        offered.extend(found.promising * any(s.shape.pieces for s in found.promising))
        return found

    def result():
        backend = Backend(Options(rest="aten", choices={"label": next(LABELS)}))
        torch.compiler.reset()
        with torch.no_grad():
            return torch.compile(negated, backend=backend)(a, b)

    with mock.patch.object(generate.Generator, "candidates", noting):
        result()
    # The first of each way and emitter, `tf32x3` among them.
    kinds = {(s.shape.pieces, s.shape.stream, s.pipeline is None): s for s in reversed(offered)}
    assert len(kinds) > 1
    for schedule in kinds.values():
        with always(schedule):
            assert_accurate(result(), a, b, 2**-17)
