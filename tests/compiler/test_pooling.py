"""Pooling: every route against PyTorch in float64, and the kernels that it becomes."""

import random
import shutil

import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import assert_agree, faults_of, from_source
from compiler.windowed import forced

from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.emit.loading import execute
from warpsmith.compiler.listing import list_model
from warpsmith.measure.devices import CATALOGUE

slow = pytest.mark.slow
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
    x = (torch.randn(shape, device=device) * 4).round()
    x.view(-1)[5:40] = -torch.inf
    x.view(-1)[[50, 51, 97]], x.view(-1)[120] = torch.nan, torch.inf
    return x


def check(texts, inputs, routes=ROUTES, **how):
    """Returns the last route's kernels."""
    calls = [[x] for x in inputs]
    faults, backend = faults_of(from_source("x", [], texts), calls, texts, routes, **how)
    assert not faults
    assert not [left for left in backend.left if "_pool" in left.operation]
    return [kernel for region in backend.regions for kernel in region.kernels()]


@pytest.mark.parametrize("rank", POOLS)
def test_pools_agree_with_eager(rank, device):
    check(POOLS[rank], [awkward(SHAPES[rank], device)])


def test_indices_of_values_that_are_rounded_as_they_are_made(device):
    texts = [
        "F.max_pool2d(x * 1.1, 3, 2, 1, return_indices=True)[1]",
        "F.max_unpool2d(*F.max_pool2d(x * 1.1, 2, return_indices=True), 2) != 0",
        "F.max_pool2d(x[..., :1], 2, 1, 1, 2, return_indices=True)[1]",  # windows of padding alone
    ]
    check(texts, [torch.randn(1, 2, 6, 8, device=device).bfloat16()], ("triton",))


@pytest.mark.parametrize(
    "layout", [torch.contiguous_format, pytest.param(torch.channels_last, marks=slow)]
)
def test_windows_that_overlap_are_held_in_registers(layout, device):
    if device == "cpu" and shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler")
    texts = [
        "F.max_pool2d(x * 2, (3, 4), (2, 1), 1, (1, 2), ceil_mode=True).relu()",
        "F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)",
    ]
    x = awkward((2, 4, 9, 20), device).contiguous(memory_format=layout)
    with forced((), (2, 4), 1):
        kernels = check(texts, [x], ("cuda",))
    assert [kernel.emitter for kernel in kernels] == ["cuda"] * len(texts)


def test_padding_hides_a_factor_that_is_infinite_there(device):
    texts = ["F.avg_pool2d(x * x[..., :1].abs().rsqrt(), 3, 1, 1)"]
    check(texts, [torch.randn(1, 2, 5, 6, device=device)], ROUTES[:2])


def test_the_average_of_equal_integers_is_exact(device):
    texts = [f"F.avg_pool1d(x, {n}).long()" for n in (9, 41)]
    texts += ["F.adaptive_avg_pool1d(x, 2).long()"]
    x = torch.arange(40.0, device=device)[:, None].repeat(1, 93)
    check(texts, [x], ROUTES[:2])


def test_neighbours_fuse_and_a_norm_stores_only_its_statistics(device):
    texts = ["F.max_pool2d(F.group_norm(x, 2).relu(), (2, 3)).tanh()"]
    *statistics, pool = check(texts, [torch.randn(2, 4, 8, 13, device=device)], ("triton",))
    assert len(statistics) == 1 and "rsqrt" in pool.source and "tanh" in pool.source


@slow
def test_sizes_types_and_strides_may_change(device):
    texts = ["F.max_pool2d(x, 2, ceil_mode=True)", "F.adaptive_avg_pool2d(x, (2, 3))"]
    x = torch.randn(3, 5, 14, 23, device=device)
    inputs = [x, x[:2, :, :9, 1::2], x[:, :, :1], x.bfloat16()]
    check(texts, inputs, ("triton",), dynamic=True)


def random_pool(rng, rank):
    widths, strides = ([rng.randint(1, 4) for _ in range(rank)] for _ in range(2))
    common = f"x, {widths}, {strides}, {[rng.randint(0, width // 2) for width in widths]}"
    ceil, other = (rng.random() < 0.5 for _ in range(2))
    return rng.choice(
        [
            f"F.max_pool{rank}d({common}, {rng.randint(1, 2)}, {ceil}, {other})",
            f"F.avg_pool{rank}d({common}, {ceil}, {other})",
            f"F.adaptive_avg_pool{rank}d(x, {strides})",
            f"F.adaptive_max_pool{rank}d(x, {strides}, {other})",
        ]
    )


@slow
@pytest.mark.parametrize("rank", POOLS)
def test_random_pools(rank):
    rng = random.Random(rank)
    shape = (2, 2, *(rng.randint(7, 10) for _ in range(rank)))
    check([random_pool(rng, rank) for _ in range(5)], [torch.randn(shape)], ("triton",))


def test_pooling_can_be_left_to_pytorch_but_a_mean_is_a_mean():
    def function(x):
        return F.max_pool2d(x, 2), F.adaptive_avg_pool2d(x, 1)

    backend = Backend(Options("aten", "triton", leave=["pooling"]))
    torch.compile(function, backend=backend)(torch.randn(2, 3, 4, 4))
    assert [left.operation for left in backend.left] == ["max_pool2d"]
    assert len(backend.regions) == 1


@slow
@pytest.mark.parametrize(("stride", "emitter"), [(2, "cuda"), (3, "triton")])
def test_stand_alone_pools_compile(stride, emitter, device, needs_nvrtc):
    def function(x):
        return F.max_pool2d(x.relu(), 3, stride, 1)

    x = torch.empty(8, 16, 112, 112, device=device)
    (listing,) = list_model(function, [x], CATALOGUE["h100"])
    assert [kernel.emitter for kernel in listing.kernels] == [emitter]
    if device == "cuda":
        assert_agree(execute(listing.module).run(x.normal_()), function(x), function(x.double()))
