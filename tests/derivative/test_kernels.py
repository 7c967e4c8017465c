"""Backward kernels in each emitter, at sizes that fill no tile."""

import pytest
from compiler.agreement import compiled
from compiler.pipelined import PROGRAMS, assert_right, heads, piped, with_pipeline
from compiler.test_hopper import hopper  # noqa: F401

import warpsmith
from warpsmith.programs import workloads

PIPELINED = [
    "plain", "filled", "causal", "head_32", "head_80", "head_256", "softcap", "alibi", "gated",
    "odd_bias", "key_bias", "mask", "rotated", "tokens_first", "latent", "statistics", "packed",
]  # fmt: skip


@pytest.mark.parametrize("name", PIPELINED)
def test_a_pipelined_gradient_is_right(name, hopper):  # noqa: F811
    function, make = PROGRAMS[name]
    inputs = make(hopper)
    run, kernels = piped(function, inputs, training=True)
    assert sum(kernel.emitter == "hopper" for kernel in kernels) >= 3
    assert_right(function, run, inputs, training=True, draws=2 * (hopper == "cuda"))


@pytest.mark.parametrize(
    "changes",
    [{"vectors": False}, {"alternate": True, "groups": 2}, {"overlap": True, "fold": 32}],
    ids=str,
)
def test_another_pipeline_gives_the_same_gradient(changes, hopper):  # noqa: F811
    inputs = heads(hopper, 200, 200)
    run, _ = piped(workloads.causal, inputs, with_pipeline(**changes), training=True)
    assert_right(workloads.causal, run, inputs, training=True)


@pytest.mark.parametrize("name", ["causal", "softcap", "gated", "window", "distances"])
def test_a_triton_gradient_is_right(name, device):
    function, make = PROGRAMS[name]
    fast, backend = compiled(function, "triton")
    verdict = warpsmith.verify(function, fast, tuple(make(device)), training=True, draws=0)
    assert verdict, verdict.reason
    assert {k.emitter for region in backend.regions for k in region.kernels()} == {"triton"}
