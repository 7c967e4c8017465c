"""Who holds the turn at the device, and when."""

import torch

from warpsmith.compiler import compiled
from warpsmith.compiler.kernel import Kernel
from warpsmith.measure import turns
from warpsmith.measure.timing import time_interleaved


def test_the_timer_takes_the_turn(device):
    events = []
    with turns.sharing(events.append, torch.device(device)):
        time_interleaved({"a": lambda: events.append("call")}, device, seconds=1e-3, memory=False)
    assert (events[0], set(events[1:-1]), events[-1]) == (True, {"call"}, False)
    if device == "cuda":
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_compiling_gives_the_turn_up(monkeypatch):
    events, make_plan = [], compiled.make_plan

    def backend(graph, inputs):
        events.append("compile")
        return lambda x: events.append("run") or graph(x)

    monkeypatch.setattr(compiled, "make_plan", lambda *a: events.append("plan") or make_plan(*a))
    with turns.sharing(events.append, torch.device("cpu")), turns.held():
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
        Kernel("Y[i] = exp(X[i])")(X=torch.ones(2))
    assert events == [True, False, "compile", True, "run", False, "plan", True, False]
