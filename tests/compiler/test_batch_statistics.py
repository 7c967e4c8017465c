"""Batch and instance norms in training mode: results and buffers against eager's."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import assert_agree, compiled, fallbacks
from torch import nn

from warpsmith.base.errors import Unsupported
from warpsmith.compiler import search, splice
from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.listing import list_model
from warpsmith.measure.devices import CATALOGUE


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.parts, self.run = nn.ModuleDict(parts), forward
        for name, tensor in self.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(torch.rand_like(tensor) + 0.5 * ("var" in name))

    def forward(self, x):
        return self.run(x, **self.parts)


def assert_trains_like_eager(model, *calls, **how):
    """Results and buffers after each call. Returns the backend."""
    eager, truth = copy.deepcopy(model), copy.deepcopy(model).double()
    fast, backend = compiled(model, "triton", **how)
    for x in calls:
        with torch.no_grad():
            got = [fast(x), *model.buffers()]
            expected = [eager(x), *eager.buffers()]
            assert_agree(got, expected, [truth(x.double()), *truth.buffers()], x.dtype)
        assert got[0].stride() == expected[0].stride()
    assert not fallbacks(backend)
    return backend


def draws(*shape, device="cpu"):
    return [torch.randn(shape, device=device) * 3 + offset for offset in (1, -100)]


def graph_of(model, x, **options):
    backend, graphs = Backend(Options(rest="aten", emitter="triton", **options)), []

    def keep(module, inputs):
        graphs.append(module.graph)
        return backend(module, inputs)

    with torch.no_grad():
        torch.compile(model, backend=keep)(x)
    return [getattr(node.target, "__name__", node.target) for node in graphs[0].nodes]


def residual(x, a, b, c):
    y = b(F.relu(a(x), inplace=True).roll(1, 1))
    y += c(x)
    return y.relu_()


def three(channels):
    return Net(residual, **{name: nn.BatchNorm2d(channels) for name in "abc"})


@pytest.mark.parametrize("channels", [5, 65])
def test_a_residual_block(channels, device):
    calls = draws(3, channels, 7, 6, device=device)
    assert not assert_trains_like_eager(three(channels).to(device), *calls).left


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (lambda: nn.BatchNorm1d(70), (37, 70)),
        (lambda: nn.BatchNorm1d(1, momentum=0.7, affine=False), (2, 1, 9)),
        (lambda: nn.BatchNorm3d(3, track_running_stats=False), (2, 3, 4, 5, 3)),
        (lambda: nn.InstanceNorm2d(3, affine=True), (2, 3, 9, 37)),
    ],
    ids=["features", "plain", "untracked", "instance"],
)
def test_kinds_of_norm(norm, shape):
    model = Net(lambda x, norm: norm(x).tanh(), norm=norm())
    assert not assert_trains_like_eager(model, *draws(*shape)).left


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.BatchNorm2d(3, momentum=None),
        lambda: nn.InstanceNorm2d(3, track_running_stats=True),
    ],
    ids=["cumulative", "instance"],
)
def test_other_updates(norm):
    model = Net(lambda x, norm: norm(x * 2).tanh(), norm=norm())
    assert_trains_like_eager(model, *draws(2, 3, 4, 5), *draws(2, 3, 4, 5))


def test_buffers_are_read_before_and_after_their_updates():
    def forward(x, norm):
        view, before = norm.running_var[:, None], norm.running_mean[:, None] * 2
        y = norm(x) * view + before
        norm(y.sin())  # only for its statistics
        return norm(y) + norm.running_mean[:, None] * norm.num_batches_tracked

    assert_trains_like_eager(Net(forward, norm=nn.BatchNorm1d(4)), *draws(3, 4, 9))


def test_layouts_and_sizes_change():
    last = torch.randn(3, 6, 5, 4).permute(0, 3, 1, 2)
    calls = (
        torch.randn(2, 4, 5, 3),
        torch.randn(5, 4, 9, 7),
        last,
        torch.randn(3, 4, 5, 12)[..., ::2],
    )
    model = Net(lambda x, norm: norm(x).relu(), norm=nn.BatchNorm2d(4))
    assert not assert_trains_like_eager(model, *calls, dynamic=True).left


def test_16_bit_data_has_float32_statistics():
    model = Net(lambda x, norm: norm(x), norm=nn.BatchNorm2d(3))
    assert not assert_trains_like_eager(model, torch.randn(4, 3, 5, 6).bfloat16() + 9).left


def test_what_is_not_finite_stays_in_its_channel():
    model, x = Net(lambda x, norm: norm(x), norm=nn.BatchNorm1d(4)), torch.randn(3, 4, 9)
    x[1, 0, 2], model.parts.norm.running_var[1] = torch.nan, torch.inf
    assert_trains_like_eager(model, x)


def test_a_network_writes_its_buffers_in_three_calls():
    names = graph_of(three(5), torch.randn(2, 5, 3, 3))
    assert names[-4:-1] == ["_foreach_mul_", "_foreach_add_", "_foreach_add_"]
    assert not {"batch_norm", "add_", "var_mean"} & set(names)


def test_statistics_before_a_convolution_are_computed_once():
    parts = {"norm": nn.BatchNorm2d(64), "conv": nn.Conv2d(64, 64, 3, padding=1)}
    model = Net(lambda x, norm, conv: conv(norm(x).relu()).relu(), **parts)
    with mock.patch.object(search.Search, "_compile"):
        listings = list_model(model, [torch.empty(4, 64, 20, 20)], CATALOGUE["h100"])
    assert sum("reduce" in kernel.name for each in listings for kernel in each.kernels) == 1


def test_the_family_can_be_left():
    names = graph_of(three(5), torch.randn(2, 5, 3, 3), leave=["statistics"])
    assert names.count("batch_norm") == names.count("add_") == 3


@pytest.fixture
def refused(monkeypatch):
    """No region takes what ends in `relu_`."""
    prepare = splice._prepare

    def refuse_the_last(graph, claims, claim, options):
        if any(graph.homes[tensor].target == "relu_" for tensor in claim.outputs):
            raise Unsupported("refused")
        return prepare(graph, claims, claim, options)

    monkeypatch.setattr(splice, "_prepare", refuse_the_last)


@pytest.mark.usefixtures("refused")
def test_a_norm_that_no_region_takes_is_put_back():
    norms = {name: nn.BatchNorm2d(5) for name in "ab"}
    model = Net(lambda x, a, b: b(a(x).sort(1).values).relu_(), **norms)
    backend = assert_trains_like_eager(model, *draws(2, 5, 3, 3))
    assert [left.operation for left in backend.left].count("batch_norm") == 1


@pytest.mark.usefixtures("refused")
def test_a_norm_that_is_left_does_not_write_ahead_of_an_earlier_reading():
    def forward(x, norm):
        before = norm.running_mean * 2
        return norm(x).relu_().sort(0).values + before

    assert_trains_like_eager(Net(forward, norm=nn.BatchNorm1d(5)), *draws(4, 5))


def test_a_call_without_gradients_may_come_between_forward_and_backward():
    model, (first, second) = nn.BatchNorm1d(3), draws(5, 3)
    eager, fast = copy.deepcopy(model), compiled(model, "triton")[0]
    for run in (eager, fast):
        loss = run(first).sin().sum()
        with torch.no_grad():
            run(second)
        loss.backward()
    torch.testing.assert_close(model.weight.grad, eager.weight.grad)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_training_keeps_pytorchs_norm():
    fast, backend = compiled(nn.BatchNorm1d(3), "triton")
    fast(torch.randn(5, 3)).sum().backward()
    assert "batch_norm" in [left.operation for left in backend.left]
