import pytest
import torch

from warpsmith.measure.compare import compare


def noisy(truth, error):
    return (truth + error * torch.randn_like(truth)).float()


@pytest.mark.parametrize(("ratio", "agrees"), [(0.1, True), (1.5, True), (2.5, False)])
def test_the_limit_is_twice_the_error_of_eager(ratio, agrees, device):
    truth = torch.randn(300, 300, dtype=torch.float64, device=device)
    verdict = compare(truth, noisy(truth, 1e-3), noisy(truth, ratio * 1e-3))
    assert bool(verdict) == agrees
    assert (verdict.error, verdict.eager_error) == pytest.approx((ratio * 1e-3, 1e-3), rel=0.02)


@pytest.mark.parametrize("place", [(0, 0), (1024, 700), (2048, 1024)])
def test_one_wrong_element_in_millions_is_found(place, device):
    truth = torch.randn(1025, 2049, device=device).t()
    eager = truth.bfloat16()
    candidate = eager.contiguous()
    assert compare(truth, eager, candidate)
    candidate[place] += 0.5
    verdict = compare(truth, eager, candidate)
    assert not verdict and "worst element" in verdict.reason


@pytest.mark.parametrize("masked", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_masked_entries_do_not_hide_errors_in_the_rest(masked, device):
    scores = torch.randn(40, 40, dtype=torch.float64, device=device)
    hidden = torch.ones_like(scores, dtype=torch.bool).triu(1)
    truth = scores.masked_fill(hidden, masked)
    assert compare(truth, truth.float(), truth.float())
    assert not compare(truth, truth.float(), (scores * 1.001).masked_fill(hidden, masked).float())
    assert not compare(truth, truth.float(), scores.float())


@pytest.mark.parametrize(
    ("given", "got"),
    [(torch.nan, 0.0), (0.0, torch.nan), (torch.inf, -torch.inf), (-torch.inf, -3e38)],
)
def test_nan_and_infinity_must_be_where_eager_has_them(given, got):
    eager, candidate = torch.tensor([1.0, given]), torch.tensor([1.0, got])
    assert compare(eager.double(), eager, eager)
    assert "NaN or infinity" in compare(eager.double(), eager, candidate).reason


def test_the_reason_says_when_the_nans_are_eagers():
    eager, candidate = torch.tensor([torch.nan, torch.nan, 1]), torch.tensor([torch.nan, 0, 1])
    reason = compare(eager.double(), eager, candidate).reason
    assert "eager itself gives 2 NaNs, and the candidate 1" in reason
    assert "itself" not in compare(torch.ones(3).double(), torch.ones(3), candidate).reason


def test_shapes_dtypes_and_integers_must_match():
    x = torch.arange(6) + 2**60
    assert compare(x, x, x.clone())
    assert "wrong in 1 of 6" in compare(x, x, x + (x == x[3])).reason
    assert "shape (2, 3)" in compare(x, x, x.view(2, 3)).reason
    assert "dtype torch.int32" in compare(x, x, x.int()).reason


def test_a_narrower_dtype_inside_the_program_widens_the_slack():
    truth = torch.randn(1000, dtype=torch.float64)
    rounded = truth.bfloat16().float()
    assert not compare(truth, truth.float(), rounded)
    assert compare(truth, truth.float(), rounded, narrowest=torch.bfloat16)


def test_complex_results_are_compared_in_both_parts():
    truth = torch.randn(50, dtype=torch.complex128)
    eager = truth.to(torch.complex64)
    assert compare(truth, eager, eager)
    assert not compare(truth, eager, eager.conj())
