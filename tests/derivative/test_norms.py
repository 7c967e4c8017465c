"""A norm's input gradient and its weights' gradients come from one pass over the rows."""

import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import compiled
from derivative.gradients import assert_trains, drawn, force_sweep, step, sweeps


def residual_rms(x, residual, w):
    h = x + residual
    return F.rms_norm(h.float(), h.shape[-1:], eps=1e-6).to(x.dtype) * w, h


def layer_norm(x, w, b):
    return F.layer_norm(x, x.shape[-1:], w, b)


def biased(x, b):
    return F.gelu(x + b)


@pytest.fixture
def few_blocks(monkeypatch):
    """So that each block loops, and the shares are uneven."""
    force_sweep(monkeypatch, lambda offered: offered[0].reshaped(sweep=3))


CASES = {
    "rms": (residual_rms, (301, 72), (301, 72), (72,)),
    "square": (layer_norm, (256, 256), (256,), (256,)),
    "batch and length": (layer_norm, (7, 37, 96), (96,), (96,)),
    "a batch short enough to unroll": (layer_norm, (2, 130, 48), (48,), (48,)),
    "three axes of rows": (biased, (5, 6, 9, 40), (40,)),
}


@pytest.mark.parametrize("case", CASES)
def test_backward_is_one_pass_and_a_merge(case, few_blocks):
    function, *shapes = CASES[case]
    whys = assert_trains(function, drawn(*shapes))
    assert sweeps(whys) == 1 and len(whys) == 3


@pytest.mark.slow
@pytest.mark.parametrize("case", [(layer_norm, 2050, 2), (biased, 2100, 1)])
def test_wide_rows(case, few_blocks):
    function, width, weights = case
    assert sweeps(assert_trains(function, drawn((257, width), *[(width,)] * weights))) == 1


def test_one_plan_serves_other_lengths(few_blocks):
    calls = [drawn((b, n, 24), (24,), (24,), dtype=torch.float32) for b, n in ((6, 70), (5, 33))]
    assert sweeps(assert_trains(layer_norm, *calls, dynamic=True)) == 1


def test_more_blocks_than_tiles(monkeypatch):
    force_sweep(monkeypatch, lambda offered: offered[0].reshaped(sweep=7))
    assert sweeps(assert_trains(biased, drawn((260, 16), (16,)))) == 1


def test_separate_kernels_are_a_candidate(monkeypatch):
    force_sweep(monkeypatch, lambda offered: offered[-1])
    assert sweeps(assert_trains(layer_norm, drawn((3, 90, 32), (32,), (32,)))) == 0


def test_rows_that_lie_side_by_side_are_left_apart():
    x, w, b = drawn((32, 300), (32,), (32,))
    assert sweeps(assert_trains(layer_norm, [x.T, w, b])) == 0


@pytest.mark.slow
def test_a_stage_that_needs_a_total_waits_for_it(few_blocks):
    def standardised(x, w):
        centred = x - x.mean(0)
        return centred * centred.square().mean(0).rsqrt() * w

    assert_trains(standardised, drawn((300, 24), (24,), dtype=torch.float32))


def test_a_stage_that_reads_other_rows_is_right(few_blocks):
    def shifted(x, w):
        y = x.softmax(-1)
        return y, (y.flip(0) * x * w).sum(0)

    assert_trains(shifted, drawn((300, 24), (24,), dtype=torch.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [96, 768, 4096, 16384, 20000])
def test_on_a_gpu_gradients_are_right_and_repeat(width):
    inputs = drawn((3, 1100, width), (width,), (width,), device="cuda")
    whys = assert_trains(layer_norm, inputs)
    # A row too wide for a block is reduced by a kernel of its own, and the rest still sweeps.
    assert sweeps(whys) == 1 and len(whys) == 3 + (width > 16384)
    fast, _ = compiled(layer_norm, "triton")
    assert all(map(torch.equal, step(fast, inputs), step(fast, inputs)))
