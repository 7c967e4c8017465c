"""Scans: every route against PyTorch in float64, and the kernels that they become."""

import pytest
import torch
from compiler.agreement import faults_of, from_source

from warpsmith.compiler import generate
from warpsmith.compiler.schedule.space import Candidates, Schedule

ROUTES = ("triton", "torch", "evaluator")  # families are read only for a GPU emitter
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
    "torch.ones_like(x).cumprod(2), torch.arange(21, device=x.device).cumsum(0) << 0",
    "(m * 100).cumsum(2, dtype=torch.int8), (m + 2).cumprod(2)",
    "x.bfloat16().cumsum(2, dtype=torch.float32)",
]


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def forced(monkeypatch, **shape):
    """Tiles so small that a test's rows span several."""
    schedule = Schedule(8, fold=8)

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


def kernels_of(backend):
    return [kernel for region in backend.regions for kernel in region.kernels()]


def test_a_scan_and_its_neighbours_are_one_kernel(device, monkeypatch):
    forced(monkeypatch)
    odd = inputs(device)
    odd[0][0, 1, 9], odd[0][1, 2, 3], odd[0][1, 2, 17] = torch.nan, torch.inf, -torch.inf
    backend = check(FUSED, [inputs(device), odd], (*ROUTES, "triton"))
    assert [kernel.name[:7] for kernel in kernels_of(backend)] == ["ws_scan"] * len(FUSED)


def test_scans_agree_with_eager_wherever_they_stand(device, monkeypatch):
    forced(monkeypatch)
    check(OTHERS, [inputs(device)])
