"""The Hopper emitter at its edges: unusual programs, and what happens when it cannot serve."""

import sys

import pytest
import torch
from compiler.pipelined import FEW, heads

from warpsmith.compiler import generate
from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.emit.triton_runtime import Binaries
from warpsmith.compiler.listing import list_model
from warpsmith.programs import workloads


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

    monkeypatch.setattr(generate, part, faulty)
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
