"""Products too small to fill a GPU have schedules of their own, which load all they can at once."""

import pytest
import torch
from compiler.agreement import assert_agree
from compiler.schedules import tiled

from warpsmith.compiler import generate
from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.listing import list_model
from warpsmith.compiler.schedule.space import Candidates
from warpsmith.measure.devices import named
from warpsmith.programs.workloads import lstm_steps


def gathered(xs, h, c, w):
    """A load whose index comes from memory has to stay behind that one."""
    return (h @ w[:, : c.shape[1]]).tanh() + c[xs[0, :, 0].abs().long() % len(c)]


def arguments(device, rows, width, dtype=torch.float32):
    shapes = (2, rows, 4 * width), (rows, width), (rows, width), (width, 4 * width)
    return [(torch.randn(shape, device=device) / 4).to(dtype) for shape in shapes]


def assert_right(fast, function, inputs):
    assert_agree(fast(*inputs), function(*inputs), function(*(x.double() for x in inputs)))


@pytest.mark.parametrize("function", [lstm_steps, gathered])
def test_early_loads_change_no_result(function, device):
    inputs = arguments(device, 19, 37)
    fast, kernels = tiled(function, inputs, "early")
    assert_right(fast, function, inputs)
    _, _, after = kernels[0].source.rpartition("tl.dot(")
    assert ("tl.load(" in after) == (function is gathered)


@pytest.fixture
def offered(monkeypatch):
    """The schedules that load early. With a number in `pick`, that one is the only candidate."""
    real, found, pick = generate.Generator.candidates, [], []

    def candidates(self, fused, may_split=True):
        usual = real(self, fused, may_split)
        found[:] = [schedule for schedule in usual.promising if schedule.early]
        return Candidates([found[pick[0]]], found[pick[0]]) if pick else usual

    monkeypatch.setattr(generate.Generator, "candidates", candidates)
    return found, pick


@pytest.mark.parametrize(("rows", "early"), [(16, True), (8192, False)])
def test_they_are_offered_where_processors_would_idle(offered, rows, early):
    inputs = arguments("cpu", rows, 256, torch.bfloat16)
    list_model(lambda xs, *rest: lstm_steps(xs[:1], *rest), inputs, named("h100"))
    assert bool(offered[0]) == early


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(6))
def test_every_one_is_right(offered, number):
    offered[1].append(number)
    inputs = arguments("cuda", 50, 264, torch.bfloat16)
    backend = Backend(Options(rest="aten", choices={"label": number}))
    with torch.no_grad():
        assert_right(torch.compile(lstm_steps, backend=backend), lstm_steps, inputs)
    assert len(offered[0]) == 6
