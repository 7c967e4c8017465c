"""Derived folds give the two-pass answer in one pass, rolled or split, on hard data."""

import dataclasses
import itertools
import math

import pytest
import torch
from compiler.agreement import assert_agree
from compiler.schedules import ROUTES, tiled

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.check import check_fold
from warpsmith.compiler.algebra.derive import derive
from warpsmith.compiler.algebra.fold import previous
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Tensor


def rows(device):
    """Four tiles, the last ragged and holding the maximum; then rows that break naive folds."""
    x = (torch.randn(9, 53) * 3).clamp(max=7)
    x[:, -1] = 8
    x[1] += 1e4
    x[2, :40] = -math.inf
    x[3] = -math.inf
    x[4, :35] = torch.finfo(x.dtype).min
    x[5, 20] = math.nan
    x[6, 33] = math.inf
    x[7] = -x[7].abs() * 100
    return x.to(device)


def entropy(x, y):
    logp = x.log_softmax(-1)
    return -(logp.exp() * logp).sum(-1)


def divergence(x, y):
    return (x.softmax(-1) * (x.log_softmax(-1) - y.log_softmax(-1))).sum(-1)


def covariance(x, y):
    return ((x - x.mean(-1, keepdim=True)) * (y - y.mean(-1, keepdim=True))).mean(-1)


def weighted_spread(x, y):
    p = y.softmax(-1)
    return (p * (x - (p * x).sum(-1, keepdim=True)).square()).sum(-1)


def masked_average(x, y):
    return torch.where(x > 2, x.softmax(-1) * y, 0).sum(-1)


FOLDS = {
    "softmax": lambda x, y: x.softmax(-1),
    "cold": lambda x, y: ((x - x.amax(-1, keepdim=True)) / 0.5).exp().sum(-1),
    "logsumexp": lambda x, y: x.logsumexp(-1),
    "average": lambda x, y: (x.softmax(-1) * y).sum(-1),
    "argmax": lambda x, y: x.argmax(-1),
    "argmin": lambda x, y: x.argmin(-1),
    **{f.__name__: f for f in (entropy, divergence, masked_average)},
}
MOMENTS = {
    "variance": lambda x, y: x.var(-1),
    "third": lambda x, y: (x - x.mean(-1, keepdim=True)).pow(3).mean(-1),
    **{f.__name__: f for f in (covariance, weighted_spread)},
}


def check_one_pass(function, inputs, route):
    fast, kernels = tiled(function, inputs, route)
    assert_agree(fast(*inputs), function(*inputs), function(*(x.double() for x in inputs)))
    assert sum(kernel.source.count("    for j") for kernel in kernels) == 1
    assert ("split" in kernels[0].why) == (route == "split")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", FOLDS)
def test_dependent_reductions_take_one_pass(name, route, device):
    check_one_pass(FOLDS[name], (rows(device), torch.randn(9, 53, device=device)), route)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", MOMENTS)
def test_moments_stay_centred(name, route, device):
    function = MOMENTS[name]
    x, y = torch.randn(2, 7, 53, device=device)
    check_one_pass(function, (x, y), route)
    # Raw moments would lose every digit here; centred ones lose what the mean's rounding costs.
    fast, _ = tiled(function, (x, y), route)
    far = x + 4096
    got, truth = fast(far, y).double(), function(far.double(), y.double())
    torch.testing.assert_close(got, truth, rtol=0, atol=5e-3)


@pytest.mark.parametrize("route", ROUTES)
def test_ties_go_to_the_first_position(route, device):
    x = torch.randint(3, (12, 53), device=device)
    fast, _ = tiled(lambda x: (x.argmax(-1), x.float().argmin(-1)), (x,), route)
    assert torch.equal(torch.stack(fast(x)), torch.stack([x.argmax(-1), x.argmin(-1)]))


def test_a_norm_scaled_against_overflow_keeps_its_scaling(device):
    def norm(x):
        peak = x.abs().amax(-1, keepdim=True)
        return (x / peak).square().sum(-1).sqrt()

    x = torch.randn(5, 53, device=device) * 1e30
    fast, _ = tiled(norm, (x,), "torch")
    torch.testing.assert_close(fast(x), norm(x))


@pytest.mark.parametrize("shift", [50, -60])
def test_a_power_of_normalised_data_stays_in_range(shift, device):
    def collision(x):
        return (x.exp() / x.exp().sum(-1, keepdim=True)).square().sum(-1)

    x = torch.randn(5, 53, device=device) + shift
    torch.testing.assert_close(tiled(collision, (x,), "torch")[0](x), collision(x))


def test_exponentials_that_peak_apart_do_not_underflow(device):
    def opposed(x):
        y = -x
        return ((x - x.mean(-1, True)).exp() * (y - y.mean(-1, True)).exp()).sum(-1)

    x = (torch.randn(5, 53, device=device) * 40).clamp(-60, 60)
    torch.testing.assert_close(tiled(opposed, (x,), "torch")[0](x), opposed(x))


@pytest.mark.parametrize("route", ROUTES)
def test_constant_data_has_no_variance_at_all(route, device):
    x = (torch.randn(30, 1, device=device) * 9).expand(30, 53).contiguous()
    assert not tiled(lambda x: x.var(-1), (x,), route)[0](x).any()


def test_what_cannot_be_derived_takes_a_second_pass(device):
    def deviation(x):
        return (x - x.mean(-1, keepdim=True)).abs().sum(-1)

    x = torch.randn(5, 53, device=device)
    fast, kernels = tiled(deviation, (x,), "torch")
    torch.testing.assert_close(fast(x), deviation(x))
    assert kernels[0].source.count("    for j") == 2


def test_a_term_that_doubles_with_each_step_takes_a_second_pass():
    def function(x):
        y = x - x.mean(-1, keepdim=True)
        for _ in range(40):
            y = (y + y) * 0.5
        return (y * x).sum(-1)

    x = torch.randn(5, 53)
    fast, kernels = tiled(function, (x,), "torch")
    torch.testing.assert_close(fast(x), function(x))
    assert kernels[0].source.count("    for j") == 2


def test_the_numerical_check_rejects_a_fold_without_its_repair():
    size = build.size("n")
    axis, j = build.axis("j", size), build.axis("at", size)
    x = build.load(Tensor("x", (size,), torch.float32), [j])
    peak = build.reduce("max", j, x)
    total = build.reduce("sum", j, build.apply("exp", build.sub(x, peak)))
    fold = derive([peak, total], axis, itertools.count())
    assert set(fold.results) == {peak, total}
    check_fold(fold)
    fold.states[-1] = dataclasses.replace(fold.states[-1], carried=previous(fold.states[-1].var))
    with pytest.raises(Unsupported, match="numerical check"):
        check_fold(fold)


def test_a_second_pass_finds_zero_at_the_peak(device):
    def function(q, k, v):
        return (q @ k.mT / 11).softmax(-1) @ v

    # Heads wider than a tile take two passes. An ulp of these scores would overflow `exp`.
    q, k, v = (torch.randint(-8, 9, (40, 32), device=device).float() for _ in range(3))
    inputs = q * 2**20, k * 2**20, v
    torch.testing.assert_close(tiled(function, inputs, "torch")[0](*inputs), function(*inputs))


def test_the_fast_exponential_reaches_subnormal_results(device):
    def function(a, b):
        return (a + b).exp()

    a = torch.linspace(-55, 46, 2001, device=device)
    got = tiled(function, (a, a.clone()), "triton")[0](a, a.clone())
    torch.testing.assert_close(got, function(a.double(), a).float(), rtol=1e-5, atol=3e-45)


@pytest.mark.parametrize("width", [3, 16])
def test_a_weighted_average_shares_one_split_loop_with_its_weights(device, width):
    def function(labels, points):
        members = (labels == torch.arange(5, device=device)[:, None]).float()
        return members @ points / members.sum(1, keepdim=True)

    inputs = torch.arange(1100, device=device) % 7, torch.randn(1100, width, device=device)
    fast, (pieces, merge) = tiled(function, inputs, "split")
    assert "tl.dot" in pieces.source and "tl.dot" not in merge.source
    truth = torch.stack([inputs[1][n::7].double().mean(0) for n in range(5)])
    torch.testing.assert_close(fast(*inputs), truth.float())
