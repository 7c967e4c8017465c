"""The Hopper emitter at its edges: unusual programs, and what happens when it cannot serve."""

import sys

import pytest
import torch
from compiler.pipelined import FEW, assert_right, heads, matrices, piped, with_pipeline

from warpsmith.compiler import hopper_steps
from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.emit.triton_runtime import Binaries
from warpsmith.compiler.listing import list_model
from warpsmith.programs import workloads


@pytest.fixture
def hopper(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")
    return device


def served_by(emitter, function, inputs):
    backend = Backend(Options(rest="aten", emitter=emitter, tune_seconds=0))
    with torch.no_grad():
        got = torch.compile(function, backend=backend)(*inputs)
    torch.testing.assert_close(got, function(*inputs), rtol=0.02, atol=0.02)
    (kernel,) = backend.regions[0].kernels()
    return kernel


@pytest.mark.parametrize("part", ["Design", "emit_hopper"])
def test_a_fault_in_the_emitter_leaves_tritons_best_schedule(part, monkeypatch):
    def faulty(*_):
        raise KeyError("a fault")

    monkeypatch.setattr(hopper_steps, part, faulty)
    inputs = heads("cpu", 70 + len(part), 70, 32, torch.float16, count=1)
    kernel = served_by("hopper", workloads.attention, inputs)
    assert kernel.emitter == "triton" and "a fault" in kernel.fallback
    torch.compiler.reset()
    assert kernel.schedule == served_by("triton", workloads.attention, inputs).schedule


def test_a_triton_without_gluon_serves_by_itself(monkeypatch):
    monkeypatch.delitem(sys.modules, "warpsmith.compiler.emit.hopper.runtime", raising=False)
    monkeypatch.setitem(sys.modules, "triton.experimental.gluon._runtime", None)
    monkeypatch.setattr(Binaries, "get", lambda *_: None)
    inputs = heads("cpu", 4096, 4096)
    (listing,) = list_model(workloads.attention, inputs, FEW)
    (kernel,) = listing.kernels
    assert kernel.emitter == "triton" and "lacks the Gluon" in kernel.fallback


def test_a_row_under_a_large_added_mask_keeps_its_weights(hopper):
    def function(q, k, v, mask):
        return ((q @ k.mT).float() * 0.25 + mask).softmax(-1).to(v.dtype) @ v

    inputs = [*heads(hopper, 20, 140, 16, count=1), torch.full((140,), -1e6, device=hopper)]
    assert_right(function, piped(function, inputs, with_pipeline(skip=False))[0], inputs)


@pytest.mark.parametrize("fill", [-1e7, -1e9])
def test_a_row_of_nothing_but_fill_has_equal_shares(fill, hopper):
    def function(x, y, mask):
        scores = (x @ y.T).float().masked_fill(mask, fill)
        return (scores - scores.amax(-1, keepdim=True)).exp().sum(-1)

    inputs = [*matrices(hopper, (20, 16), (300, 16)), torch.ones(300, device=hopper).bool()]
    run, _ = piped(function, inputs, with_pipeline(skip=False))
    assert run(*inputs).tolist() == [300] * 20


def test_an_operand_made_from_vectors_is_never_stored():
    def function(x, y, v):
        return (v.T @ (x - y[:, None]).cos().half()).tanh()

    inputs = [torch.randn(260), torch.randn(270), torch.randn(270, 16).half() / 16]
    kernel = served_by("hopper", function, inputs)
    assert kernel.emitter == "triton" and "would have to be stored" in kernel.fallback
