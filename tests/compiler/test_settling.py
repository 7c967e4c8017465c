"""A fold with no running maximum gives eager's results, whatever its scores."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiler.pipelined import PROGRAMS, assert_right, biased, heads, piped, with_pipeline
from compiler.test_hopper import assert_repeats, assert_sanitized, hopper, require_hopper  # noqa: F401

from warpsmith.compiler.emit.simulator import hopper as simulated
from warpsmith.programs import workloads

SERIAL = {"overlap": False, "stages": 2}
WAYS = {
    "overlapped": {},
    "serial": SERIAL,
    "blind": SERIAL | {"blind": True},
    "pinned": SERIAL | {"blind": True, "keep": True, "joined": True, "summed": True},
    "summed": SERIAL | {"summed": True},
}


def settled(function, inputs, **changes):
    choose = with_pipeline(**{"settled": True, "fold": 32} | changes)
    run, kernels = piped(function, inputs, choose)
    assert any("no running maximum" in kernel.why for kernel in kernels)
    return run


def offered(function, inputs, **how):
    found = []
    piped(function, inputs, lambda schedules: found.extend(schedules) or schedules[0], **how)
    return [schedule for schedule in found if schedule.pipeline.settled]


@pytest.mark.parametrize(
    "name",
    ["plain", "causal", "softcap", "alibi", "window", "odd_bias", "mask", "statistics", "paged"],
)
def test_a_program_is_right(name, hopper):  # noqa: F811
    function, make = PROGRAMS[name]
    inputs = make(hopper)
    assert_right(function, settled(function, inputs, fold=64), inputs, draws=hopper == "cuda")


def biases(rows, keys):
    """Each is exact in bfloat16, and only some rows have it."""
    middle, ends = torch.arange(keys) == 70, (torch.arange(keys) - 80).abs() > 32
    least = torch.finfo(torch.bfloat16).min
    kinds = {
        "a spike that just fits": middle * 48.0,
        "a spike past the limit": middle * 88.0,
        "a spike that overflows": middle * 1024.0,
        "low scores": torch.full([keys], -96.0),
        "high scores": torch.full([keys], 96.0),
        "padding at both ends": ends * least,
        "infinite padding": torch.where(ends, -math.inf, 0),
        "nothing but padding": torch.full([keys], least),
        "nothing visible": torch.full([keys], -math.inf),
        "an infinite score": torch.where(middle, math.inf, 0),
        "a NaN": torch.where(middle, math.nan, 0),
    }
    for name, row in kinds.items():
        bias = torch.zeros(rows, keys)
        bias[[3, rows - 1]] = row
        yield name, bias.bfloat16()


def assert_close(function, run, inputs, name=""):
    expected = function(*(x.double() for x in inputs))
    close = {"rtol": 0.02, "atol": 0.01 * float(inputs[2].float().std()), "equal_nan": True}
    torch.testing.assert_close(run(*inputs).double(), expected, **close, msg=lambda m: name + m)


@pytest.mark.parametrize("way", WAYS)
def test_scores_far_from_the_reference_are_done_again(way, hopper):  # noqa: F811
    q, k, v = heads(hopper, 70, 160, 32, count=3)
    bias = torch.zeros(70, 160, device=hopper).bfloat16()
    run = settled(biased, (q, k, v, bias), skip=False, **WAYS[way])
    for name, bias in biases(70, 160):
        assert_close(biased, run, (q, k, v, bias.to(hopper)), name)


@pytest.mark.parametrize("size", [2.0**-100, 2.0**60])
@pytest.mark.parametrize("way", ["overlapped", "blind"])
def test_the_values_keep_their_range(way, size, hopper):  # noqa: F811
    q, k, v = heads(hopper, 70, 160, 32, count=1)
    bias = torch.zeros(70, 160, device=hopper).bfloat16()
    run = settled(biased, (q, k, v, bias), skip=False, **WAYS[way])
    for top in (-64, -32, 40, 54, 70, 89):
        bias[:] = min(top, 0)
        bias[:, 70] = top
        got = run(q, k, v * size, bias).double() / size
        expected = biased(*(x.double() for x in (q, k, v, bias)))
        torch.testing.assert_close(got, expected, rtol=0.02, atol=0.01)


def test_the_least_float_counts_beside_infinite_padding(hopper):  # noqa: F811
    def function(q, k, v, bias):
        return (q @ k.mT * 0.125 + bias).softmax(-1).to(v.dtype) @ v

    q, k, v = heads(hopper, 70, 160, 32, count=1)
    bias = torch.full([70, 160], -math.inf, device=hopper)
    bias[:, 40:100] = torch.finfo(torch.float32).min
    assert_close(function, settled(function, (q, k, v, bias), skip=False), (q, k, v, bias))


@pytest.mark.parametrize("watch", [True, False])
def test_a_spike_under_a_mask_is_done_again(watch, hopper):  # noqa: F811
    q, k, v = heads(hopper, 200, 200, 32, count=1)
    run = settled(workloads.causal, (q, k, v), watch=watch, groups=1)
    q[..., 0], k[..., 0], k[..., 5, 0] = 8, 0, 128
    assert_close(workloads.causal, run, (q, k, v))


@pytest.mark.parametrize("name", ["head_32", "mask", "gated"])
def test_short_items_are_right_in_both_launches(name, hopper):  # noqa: F811
    function, make = PROGRAMS[name]
    inputs = make(hopper)
    run = settled(function, inputs, joined=True, summed=True, **SERIAL)
    assert_right(function, run, inputs)
    inputs[1][..., 40, :] *= 512
    assert_right(function, run, inputs)


def test_what_follows_the_loop_sees_sums_of_their_usual_size(hopper):  # noqa: F811
    def function(q, k, v, bias):
        scores = (q @ k.mT * 0.125 + bias).float()
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        total, mixed = weights.sum(-1, keepdim=True), (weights.to(v.dtype) @ v).float()
        return (mixed * mixed / (total * total)).to(v.dtype)

    inputs = *heads(hopper, 70, 160, 32, count=1), torch.zeros(70, 160, device=hopper).bfloat16()
    run = settled(function, inputs, skip=False)
    inputs[3][:, 70] = 64
    assert_close(function, run, inputs)


def test_only_the_items_that_need_it_are_done_again(monkeypatch):
    q, k, v = heads("cpu", 64, 160, 32, count=4)
    bias = torch.zeros(4, 64, 160).bfloat16()
    run = settled(biased, (q, k, v, bias), skip=False)
    operands, factor = [], simulated._factor
    monkeypatch.setattr(simulated, "_factor", lambda x: operands.append(x) or factor(x))

    def products():
        operands.clear()
        run(q, k, v, bias)
        return len(operands)

    usual = products()
    bias[0, :, :128], bias[1, :, 32:] = -math.inf, -1e9  # padding at one end needs no second go
    assert products() == usual
    bias[2, 0, 70] = 200
    assert products() == usual * 5 // 4


def parts(q, k, v):
    scores = (q @ k.mT * 0.125).float()
    top = scores.amax(-1, keepdim=True)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True)
    return top, total, (weights.to(v.dtype) @ v).float() / total


SHOWING = {
    "the maximum": lambda top, total, mean: mean * top,
    "a test of it": lambda top, total, mean: torch.where(top > 1000, 0, mean),
    "its overflow": lambda top, total, mean: torch.where(top.exp().isinf(), 0, mean),
    "a bound on it": lambda top, total, mean: mean * top.clamp(min=-1000),
    "the largest weight": lambda top, total, mean: mean / total,
    "a guarded total": lambda top, total, mean: mean * total / (total + 1e-30),
}


@pytest.mark.parametrize("name", SHOWING)
def test_a_result_that_shows_the_maximum_keeps_it(name):
    assert not offered(lambda *x: SHOWING[name](*parts(*x)), heads("cpu", 64, 160, count=1))


def test_a_maximum_of_integers_is_no_peak():
    def function(q, k, v):
        return (q @ k.mT).float().int().amax(-1)

    assert not offered(function, heads("cpu", 64, 160, count=1))


def test_rounded_weights_are_summed_only_for_an_average(hopper):  # noqa: F811
    inputs = heads(hopper, 64, 150, 32, count=1)
    for function, summed in (
        (workloads.attention, True),
        (PROGRAMS["statistics"][0], False),
        (lambda q, k, v: parts(q, k, v)[1].log() + parts(q, k, v)[0], False),
    ):
        pipelines = [schedule.pipeline for schedule in offered(function, inputs)]
        assert pipelines and any(pipeline.summed for pipeline in pipelines) == summed
    run = settled(workloads.attention, inputs, summed=True, **SERIAL)
    assert_right(workloads.attention, run, inputs)


@pytest.mark.parametrize("way", ["serial", "summed"])
def test_each_of_two_loops_settles_and_is_done_again(way, hopper):  # noqa: F811
    def function(q, k, v, bias):
        return biased(q, k, v, bias) - biased(q, v[..., :96, :], k[..., :96, :], -bias[:, :96])

    inputs = *heads(hopper, 70, 160, 32, count=1), torch.zeros(70, 160, device=hopper).bfloat16()
    run = settled(function, inputs, skip=False, **WAYS[way])
    for spike in (0, 48, 1024, -48, -1024):
        inputs[3][:, 40] = spike
        expected = function(*(x.double() for x in inputs))
        torch.testing.assert_close(run(*inputs).double(), expected, rtol=0.02, atol=0.03)


def test_it_is_offered_for_inference_in_bfloat16():
    inputs = heads("cpu", 64, 160, count=1)
    assert offered(lambda *x: parts(*x)[2], inputs)
    assert offered(F.scaled_dot_product_attention, inputs)
    assert not offered(workloads.attention, [x.half() for x in inputs])
    assert not offered(workloads.attention, inputs, training=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attention", "causal", "window_sinks", "gated_pair_bias"])
def test_a_thousand_repeats_give_the_same_bits(name):
    """One head's scores are so large that it is done again."""
    require_hopper()
    function, make = workloads.WORKLOADS[name]
    inputs = make("cuda")
    inputs[0][1, 1] *= 128
    run, _ = piped(function, inputs, lambda found: [s for s in found if s.pipeline.settled][-1])
    assert_repeats(run, inputs)
    exact = piped(function, inputs)[0](*inputs)
    torch.testing.assert_close(run(*inputs), exact, rtol=0.02, atol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_nothing(tool):
    code = """from compiler import test_settling as it
for way in "overlapped", "pinned":
    it.test_scores_far_from_the_reference_are_done_again(way, "cuda")"""
    assert_sanitized(tool, code)
