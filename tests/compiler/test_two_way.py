"""A product that is reduced along both sides is computed once, and gives eager's results."""

import math

import pytest
import torch
from compiler.agreement import assert_agree, compiled
from compiler.schedules import TWO_WAY, small_tiles, tiled

from warpsmith.compiler.emit.triton_runtime import Binaries
from warpsmith.compiler.listing import list_model
from warpsmith.measure.devices import named
from warpsmith.programs.workloads import contrastive

SHARED = "rows and columns reduced from the same tiles"


def shares(kernels):
    return [SHARED in kernel.why for kernel in kernels if "matrix products" in kernel.why]


def check(function, inputs, route, products=(True,)):
    fast, kernels = tiled(function, inputs, route)
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    assert_agree(fast(*inputs), function(*inputs), function(*wide))
    assert shares(kernels) == list(products)
    return fast


def operands(device, rows=53, columns=37, batch=()):
    return (
        torch.randn(*batch, rows, 20, device=device),
        torch.randn(*batch, columns, 20, device=device),
    )


def hard_bias(device):
    """Lines that break naive folds, on both sides; the ragged corner holds the maxima."""
    bias = torch.zeros(53, 37)
    for side in (bias, bias.T):
        side[-1] += 30
        side[1] -= 1e4
        side[2, :33] = -math.inf
        side[3] = -math.inf
        side[4, :20] = torch.finfo(bias.dtype).min
    bias[5, 20] = math.nan
    bias[35, 6] = math.inf
    return bias.to(device)


def entropy(s, dim):
    logp = s.log_softmax(dim)
    return -(logp.exp() * logp).sum(dim)


@pytest.mark.parametrize("route", TWO_WAY)
def test_both_sides_survive_infinities_and_nan(route, device):
    def both(a, b, bias):
        s = a @ b.T - bias
        return s.logsumexp(1), s.logsumexp(0), s.argmax(0), s.amin(0)

    check(both, (*operands(device), -hard_bias(device)), route)


@pytest.mark.parametrize("route", ["torch", "two-way split"])
def test_the_sides_may_differ_in_fold_and_mask(route, device):
    def both(a, b, keep):
        s = a @ b.mT * 0.3
        late = torch.arange(53, device=a.device)[:, None] >= torch.arange(37, device=a.device)
        return entropy(s, -1), s.masked_fill(~(late & keep), -math.inf).logsumexp(-2), s.var(-2)

    keep = torch.rand(2, 53, 1, device=device) > 0.4
    check(both, (*operands(device, batch=(2,)), keep), route)


def test_mutual_nearest_neighbours_take_the_first_of_ties(device):
    def nearest(a, b):
        distance = a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T
        return distance.argmin(1), distance.argmin(0)

    a, b = (x.round().clamp(0, 1) for x in operands(device, 37, 48))
    check(nearest, (a, b), "two-way")


def test_a_square_product_in_two_spellings_meets_itself(device):
    def both(a, b):
        return (a @ b.T).logsumexp(1) - 2 * (b @ a.T).amax(1)

    check(both, operands(device, 37, 37), "two-way")


def test_columns_that_need_the_rows_results_wait_for_them(device):
    def balanced(a, b):
        s = a @ b.T
        return (s - s.logsumexp(1, keepdim=True)).logsumexp(0)

    check(balanced, operands(device), "torch", products=(False, False))


def test_columns_that_compute_the_product_anyway_keep_their_own_kernel(device):
    def both(a, b):
        s = a @ b.T
        return s.amax(1), (s - s.mean(0)).abs().sum(0)

    check(both, operands(device), "torch", products=(False, False))


def test_a_result_that_is_needed_in_between_is_not_put_off(device):
    def both(a, b):
        s = a @ b.T
        ranked = s.amax(1).sort().values
        return s.amax(0) * ranked[:37]

    inputs = operands(device)
    fast, backend = compiled(both, emitter=None)
    assert_agree(fast(*inputs), both(*inputs), both(*(x.double() for x in inputs)))
    assert [left.operation for left in backend.left] == ["sort"]


def test_two_kernels_remain_as_the_fallback(device):
    def both(a, b):
        s = a @ b.T
        return s.logsumexp(1), s.argmax(0)

    check(both, operands(device), "triton", products=(False, False))


def test_one_plan_serves_other_numbers_of_bands(device):
    fast, backend = compiled(contrastive, emitter=None, dynamic=True)
    for length in (600, 500, 1100):
        inputs = operands(device, length, length)
        torch.testing.assert_close(fast(*inputs), contrastive(*inputs))
    (region,) = backend.regions
    assert len(region.compiled.plans) == 1


@pytest.mark.parametrize(("length", "expected"), [(2**14, [True]), (2**19, [False, False])])
@pytest.mark.slow
def test_partial_results_stay_in_proportion_to_the_operands(length, expected, monkeypatch):
    if not any(expected):  # ordinary kernels, which other tests compile
        monkeypatch.setattr(Binaries, "get", lambda self, scalars: None)
    a, b = torch.empty(2, length, 128, dtype=torch.bfloat16)
    (listing,) = list_model(contrastive, (a, b), named("h100"))
    assert shares(listing.kernels) == expected


@pytest.mark.gpu
def test_results_repeat_bit_for_bit():
    def both(a, b):
        s = (a @ b.T).float() * 0.05
        return s.logsumexp(1), s.logsumexp(0)

    a, b = (torch.randn(n, 256, device="cuda", dtype=torch.bfloat16) for n in (5000, 3001))
    fast, backend = compiled(both, "triton")
    first = fast(a, b)
    assert shares(backend.regions[0].kernels()) == [True]
    assert_agree(first, both(a, b), both(a.float(), b.float()), torch.bfloat16)
    assert all(map(torch.equal, first, fast(a, b)))


def test_a_merge_that_sums_what_it_loads_and_uses_it_twice_compiles():
    def both(a, b):
        s = a @ b.mT * 0.3
        return entropy(s, -1), s.logsumexp(-2), s.var(-2)

    with small_tiles(TWO_WAY["two-way split"][1]):
        (listing,) = list_model(both, operands("cpu", batch=(2,)), named("h100"))
    assert shares(listing.kernels) == [True]
