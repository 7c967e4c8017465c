"""Pooling: every route against PyTorch in float64, and the kernels that it becomes."""

import pytest
import torch
from compiler.agreement import faults_of, from_source

POOLS = {
    1: [
        "F.max_pool1d(x, 8, 1, 4, 3)",
        "F.max_pool1d(x[0], 3, 2, 1, ceil_mode=True, return_indices=True)",
        "F.avg_pool1d(x, 8, 1, 4)",
        "F.avg_pool1d(x, 4, 3, 2, True, False)",
        "F.adaptive_avg_pool1d(x, 5)",
        "F.adaptive_max_pool1d(x, 4, True)",
    ],
    2: [
        "F.max_pool2d(x, 2)",
        "F.max_pool2d(x, (3, 2), (2, 1), (1, 0), (1, 2), True, True)",
        "F.max_pool2d(x.relu(), 3, 2, 1) + 1",
        "F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)",
        "F.avg_pool2d(x[0], (2, 9), divisor_override=5)",
        "F.avg_pool2d(x, x.shape[2:])",
        "F.adaptive_avg_pool2d(x, (3, None))",
        "F.adaptive_avg_pool2d(x, (13, 2))",
        "F.adaptive_max_pool2d(x, 1, True)",
    ],
    3: [
        "F.max_pool3d(x, 2).softmax(1)",
        "F.max_pool3d(x, 3, 2, 1, 2, return_indices=True)",
        "F.avg_pool3d(x, 3, 2, 1, count_include_pad=False)",
        "F.adaptive_avg_pool3d(x, (2, 3, 1))",
        "F.adaptive_max_pool3d(x[0], 2)",
    ],
}
SHAPES = {1: (2, 3, 37), 2: (2, 3, 10, 19), 3: (1, 2, 5, 6, 7)}
ROUTES = ("triton", "torch", "evaluator")  # families are read only for a GPU emitter


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def awkward(shape, device):
    """With ties, and with windows that hold several NaNs or nothing but minus infinity."""
    x = torch.randn(shape, device=device).round()
    x.view(-1)[5:40] = -torch.inf
    x.view(-1)[[50, 51, 97]], x.view(-1)[120] = torch.nan, torch.inf
    return x


@pytest.mark.parametrize("rank", POOLS)
def test_pools_agree_with_eager(rank, device):
    calls = [[torch.randn(SHAPES[rank], device=device)], [awkward(SHAPES[rank], device)]]
    faults, backend = faults_of(from_source("x", [], POOLS[rank]), calls, POOLS[rank], ROUTES)
    assert not faults
    assert not [left for left in backend.left if "pool" in left.operation]
