"""Scans: every route against PyTorch in float64, and the kernels that they become."""

import random

import pytest
import torch
from compiler.agreement import assert_agree, compiled, faults_of, from_source, kernels_of

from warpsmith.compiler import generate
from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.emit.loading import execute
from warpsmith.compiler.listing import list_model
from warpsmith.compiler.schedule.space import Candidates, Schedule
from warpsmith.measure.devices import CATALOGUE

slow = pytest.mark.slow
ROUTES = ("triton", "evaluator", "torch")  # families are read only for a GPU emitter
# Each of these is one kernel.
FUSED = [
    "x.cumsum(-1)",
    "(x * m).cumsum(1).tanh() + x",
    "(1 + x / 8).cumprod(0)",
    "x.flip(2).cumsum(2).flip(2)",
    "x.flip(1).cumsum(1) * m",
    "torch.cat([torch.zeros_like(x[..., :1]), x[..., :-1].cumsum(2)], 2)",
    "F.pad(x.cumsum(1), (0, 0, 3, 2), value=7)",
    "torch.cat([x, m], 2).cumsum(2)[1:, :, :30]",
    "x.cumsum(2).cumsum(2) / 16",
    "x.cumsum(2) - x.cummax(2).values",
    "x.transpose(0, 2).cummin(0).values",
    "m.cumsum(2)",
    "x.flatten().cumsum(0)",
]
OTHERS = [
    "x.cumsum(2)[..., 2:]",
    "x.cumsum(2)[..., ::2] + x.cumsum(2)[..., -1:]",
    "x.cumsum(2).cumsum(1)",
    "x.cumsum(2) + x.flip(2).cumsum(2).flip(2)",
    "x.softmax(2).cumsum(2).amax(1)",
    "x.cumsum(2) / x.abs().sum(2, keepdim=True)",
    "(c := x[0].cumsum(1))[:, None] - c[..., None]",
    "x.cumsum(2) @ x.cumsum(1).mT",
    "x.gather(2, m.cumsum(2) // 2)",
    "x.round().cummax(2)",
    "(x * 2).cumsum_(1)",
    "x[:, :1].cumsum(1), x[:, :0].cumprod(1), x[0, 0, 0].cummin(0)",
    "torch.ones_like(x).cumprod(2), torch.arange(21, device=x.device).cumsum(0)",
    "(m * 100).cumsum(2, dtype=torch.int8), (m + 2).cumprod(2)",
    "x.bfloat16().cumsum(2, dtype=torch.float32)",
]


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def forced(monkeypatch, fold=8, **shape):
    """Tiles so small that a test's rows span several."""
    schedule = Schedule(8, fold=fold)

    def candidates(fused, sizes, device, may_split):
        own = schedule.reshaped(**shape) if may_split else schedule
        return Candidates([own], own)

    monkeypatch.setattr(generate, "scan_candidates", candidates)


def inputs(device, shape=(3, 5, 21)):
    return [torch.randn(shape, device=device), torch.rand(shape, device=device) < 0.5]


def check(texts, calls, routes=ROUTES, **how):
    function = from_source("xm", [], [f"({text})" for text in texts])
    faults, backend = faults_of(function, calls, texts, routes, **how)
    assert not faults
    assert not [left for left in backend.left if "cum" in left.operation]
    return backend


def test_a_scan_and_its_neighbours_are_one_kernel(device, monkeypatch):
    forced(monkeypatch)
    odd = inputs(device)
    odd[0][0, 1, 9], odd[0][1, 2, 3], odd[0][1, 2, 17] = torch.nan, torch.inf, -torch.inf
    backend = check(FUSED, [odd])
    assert [kernel.name[:7] for kernel in kernels_of(backend)] == ["ws_scan"] * len(FUSED)


def test_scans_agree_with_eager_wherever_they_stand(device, monkeypatch):
    forced(monkeypatch)
    check(OTHERS, [inputs(device)])


def test_long_rows_are_cut_into_pieces(device, monkeypatch):
    forced(monkeypatch, fold=32, splits=4)  # the third piece is ragged, and the fourth empty
    texts = [
        "(x * m).flip(1).cumsum(1).flip(1)",
        "F.pad((1 + x.T / 8).cumprod(0), (0, 0, 1, 0))",
        "x.cummin(1).values",
    ]
    backend = check(texts, [inputs(device, (3, 149))], ("triton",))
    names = [kernel.name[:7] for kernel in kernels_of(backend)]
    assert names == ["ws_offs", "ws_offs", "ws_scan"] * len(texts)


def test_sizes_and_strides_may_change(device):
    texts = ["x.flip(1).cumsum(1).flip(1)", "F.pad((x * m).cumsum(0)[:-1], (0, 0, 1, 0))"]
    calls = [inputs(device, shape) for shape in ((5, 33), (7, 70), (1, 9), (4, 1))]
    calls.append([x[1:, ::2].T for x in inputs(device, (34, 10))])
    check(texts, calls, ("triton",), dynamic=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_are_summed_in_float32(dtype, device):
    x = torch.rand(2, 5000, device=device).to(dtype)
    fast, backend = compiled(lambda x: x.cumsum(1), "triton")
    torch.testing.assert_close(fast(x), x.double().cumsum(1).to(dtype))
    assert backend.regions


@pytest.mark.parametrize(
    "options", [Options("aten", "torch"), Options("aten", "triton", leave=["scans"])]
)
def test_scans_can_be_left_to_pytorch(options):
    backend = Backend(options)
    torch.compile(lambda x: x.cumsum(0), backend=backend)(torch.randn(5))
    assert [left.reason for left in backend.left] == ["cumsum: scans are left to the rest here"]


def test_float64_scans_and_pools_stay_with_pytorch():
    fast, backend = compiled(lambda x: torch.max_pool1d(x.cumsum(1), 2), "triton")
    fast(torch.randn(2, 6, dtype=torch.float64))
    assert [left.operation for left in backend.left] == ["cumsum", "max_pool1d"]


def chain(rng):
    """Scans and the views that they fuse with, in any order."""
    steps = [
        *("{x}.cumsum({d})", "{x}.cumsum({d})", "{x}.cummax({d}).values", "{x}.flip({d})"),
        *("{x}.narrow({d}, 1, {x}.shape[{d}] - 1)", "{x}.narrow({d}, 0, {x}.shape[{d}] - 1)"),
        *("torch.cat([{x}, {x} * 2], {d})", "F.pad({x}, (2, 1))", "{x}.roll(2, {d})", "{x}.T"),
        *(
            "{x} + {x}.sum({d}, keepdim=True)",
            "{x} + {x}.flip({d})",
            "{x}.reshape({x}.shape[::-1])",
        ),
    ]
    return [f"x = {rng.choice(steps).format(x='x', d=rng.randrange(2))}" for _ in range(6)]


@slow
@pytest.mark.parametrize("seed", range(4))
def test_random_chains_of_scans_are_exact_in_integers(seed, monkeypatch):
    forced(monkeypatch)
    lines = [
        *chain(rng := random.Random(seed)),
        f"x = x.cumsum({rng.randrange(2)})",
        *chain(rng)[:2],
    ]
    function = from_source("x", lines, ["x + 0"])
    faults, _ = faults_of(function, [[torch.randint(-9, 9, (10, 13))]], [lines], ROUTES[::2])
    assert not faults


@slow
@pytest.mark.parametrize(
    ("shape", "dim", "kernels"), [((4096, 4100), 1, 1), ((500, 2**17), 0, 1), ((2**22 + 5,), 0, 3)]
)
def test_stand_alone_scans_compile_and_are_as_accurate_as_eager(shape, dim, kernels, device):
    def function(x):
        return x.abs().cumsum(dim)

    x = torch.empty(shape, device=device)
    (listing,) = list_model(function, [x], CATALOGUE["h100"])
    assert [kernel.emitter for kernel in listing.kernels] == ["triton"] * kernels
    if device == "cuda":
        assert_agree(execute(listing.module).run(x.normal_()), function(x), function(x.double()))
