"""Which plans are tried, what is said of each, and what is left untouched."""

import contextlib
import json
import random
import subprocess
import sys
import types

import pytest
import torch
from planner.models import Attention, example, optimized
from torch import nn

import warpsmith
from warpsmith.compiler.backend import Region
from warpsmith.planner import dynamo, search


@pytest.fixture
def inductor(monkeypatch):
    """Stand a function of (graph, arguments) in for Inductor, which takes long to start."""

    def install(run):
        monkeypatch.setattr(dynamo, "inductor", lambda graph, _: lambda *args: run(graph, args))

    return install


def statuses(report):
    return {plan.name: plan.status for plan in report.plans}


def test_every_plan_is_verified_and_the_fastest_is_chosen(device):
    model, x, lines = Attention().eval().to(device), example().to(device), []
    fast = warpsmith.optimize(model, (x,), progress=lines.append)
    data = json.loads(fast.report.to_json())
    plans = {plan["name"]: plan for plan in data["plans"]}
    on_gpu = {"warpsmith+inductor"} if device == "cuda" else set()
    assert {name for name in plans if not name.endswith(("+graph", "+streams"))} == {
        "eager",
        "torch.compile",
        "warpsmith",
    } | on_gpu
    if "Compiler" in (plans["torch.compile"]["reason"] or ""):  # Inductor needs C++ on a CPU
        del plans["torch.compile"]
    plans = {k: plan for k, plan in plans.items() if "+graph again" not in (plan["reason"] or "")}
    for plan in plans.values():
        assert plan["verified"] and plan["ms"] > 0 and plan["peak_bytes"] > 0, plan
        assert any(plan["name"] in line for line in lines)
    assert data["chosen"] == min(plans, key=lambda name: plans[name]["ms"])
    regions = plans["warpsmith"]["regions"]
    assert regions and all(region["verified"] and region["kernels"] for region in regions)
    torch.testing.assert_close(fast(x), model(x))


def test_the_time_is_split_by_who_wrote_the_code(device, monkeypatch):
    monkeypatch.setattr(search.Example, "host_share", lambda *_: 0.0)  # as for a large model
    model, x = Attention().eval().to(device), example().to(device)
    ours = optimized(model, x).report.split
    eager = warpsmith.optimize(model, (x,), plans=["eager"]).report.split
    assert ours.warpsmith_ms > 0 and ours.inductor_ms == 0
    assert eager.vendor_ms > 0 and eager.warpsmith_ms == eager.inductor_ms == 0


def test_a_wrong_plan_is_rejected(inductor):
    inductor(lambda graph, args: [out * 1.01 for out in graph(*args)])
    fast = warpsmith.optimize(Attention().eval(), (example(),), plans=["torch.compile", "eager"])
    wrong = fast.report.plan("torch.compile")
    assert (wrong.status, wrong.verified, wrong.ms) == ("rejected", False, None)
    assert wrong.error == pytest.approx(0.01, rel=0.01)
    assert fast.report.chosen == "eager"


def test_a_plan_that_cannot_be_compiled_does_not_stop_the_others(monkeypatch):
    def no_compiler(graph, inputs):
        raise RuntimeError("no C++ compiler found")

    monkeypatch.setattr(dynamo, "inductor", no_compiler)
    plans = ["torch.compile", "warpsmith"]
    report = warpsmith.optimize(Attention().eval(), (example(),), plans=plans).report
    assert statuses(report) == {"torch.compile": "failed", "warpsmith": "ok"}
    assert report.plan("torch.compile").reason == "RuntimeError: no C++ compiler found"


def test_a_plan_that_runs_out_of_memory_does_not_stop_the_others(inductor):
    inductor(lambda graph, args: [torch.empty(2**60, dtype=torch.uint8)])
    plans = ["eager", "torch.compile"]
    report = warpsmith.optimize(Attention().eval(), (example(),), plans=plans).report
    assert statuses(report) == {"eager": "ok", "torch.compile": "out of memory"}


def test_a_plan_that_fails_only_when_timed_is_dropped(inductor):
    lines = []

    def run(graph, args):
        if lines[-1].startswith("timing"):
            raise RuntimeError("worn out")
        return graph(*args)

    inductor(run)
    report = warpsmith.optimize(
        torch.sin, (example(),), plans=["eager", "torch.compile"], progress=lines.append
    ).report
    assert statuses(report) == {"eager": "ok", "torch.compile": "failed"}
    assert report.plan("eager").ms > 0


def limited(rows, mix):
    """A program whose eager form runs out of memory above so many rows."""

    def program(x):
        if not torch.compiler.is_compiling() and len(x) > rows:
            raise torch.OutOfMemoryError("out of memory")
        return x.softmax(0 if mix else 1)

    return program


def test_where_eager_does_not_fit_the_reference_runs_in_slices():
    x = torch.randn(512, 8)
    fast = warpsmith.optimize(limited(128, mix=False), (x,), plans=["eager", "warpsmith"])
    assert statuses(fast.report) == {"eager": "out of memory", "warpsmith": "ok"}
    torch.testing.assert_close(fast(x), x.softmax(1))


def test_without_any_reference_nothing_is_called_verified():
    with pytest.raises(warpsmith.VerificationError, match="does not fit in memory") as caught:
        warpsmith.optimize(
            limited(128, mix=True), (torch.randn(512, 8),), plans=["eager", "warpsmith"]
        )
    report = caught.value.report
    assert statuses(report) == {"eager": "out of memory", "warpsmith": "unverified"}
    assert report.chosen is None and not any(plan.verified for plan in report.plans)


def test_a_spent_budget_skips_all_but_one_plan_beside_eager():
    report = warpsmith.optimize(Attention().eval(), (example(),), budget=1e-6).report
    assert statuses(report) == {"eager": "ok", "warpsmith": "ok", "torch.compile": "skipped"}
    assert report.plan("warpsmith").ms and "budget" in report.plan("torch.compile").reason
    assert all(region.verified for region in report.plan("warpsmith").regions)
    assert "example alone" in report.notes[0]


@pytest.mark.parametrize("waiting", [None, 0.1, 0.6])
def test_a_choice_made_on_crowded_cores_says_so(waiting, inductor, monkeypatch):
    inductor(lambda graph, args: graph(*args))
    use = types.SimpleNamespace(waiting_share=waiting)
    monkeypatch.setattr(search.cores, "watch", lambda: contextlib.nullcontext(use))
    monkeypatch.setattr(search, "_TIMING_SECONDS", 0.01)
    report = warpsmith.optimize(torch.sin, (example(),), plans=["eager", "torch.compile"]).report
    assert any("held the cores" in note for note in report.notes) == (waiting == 0.6)


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_a_short_budget_checks_a_region_that_is_the_whole_program_once(factor, monkeypatch):
    honest, lines = Region.__call__, []
    monkeypatch.setattr(Region, "__call__", lambda *args: [honest(*args)[0] * factor])
    options = {"plans": ["warpsmith"], "budget": 1e-6, "progress": lines.append}
    try:
        report = warpsmith.optimize(lambda x: x.softmax(-1), (example(),), **options).report
    except warpsmith.VerificationError as error:
        report = error.report
    (plan,) = report.plans
    assert plan.verified == plan.regions[0].verified == (factor == 1)
    assert sum("verifying" in line for line in lines) == 1


def test_a_plan_that_never_stops_compiling_is_dropped(inductor):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * len(str(self.calls))

    inductor(lambda graph, args: graph(*args))
    model = Counting()
    report = warpsmith.optimize(model, (example(),), plans=["eager", "torch.compile"]).report
    assert "every call" in report.plan("torch.compile").reason
    assert model.calls == 0


def test_state_inputs_gradients_and_random_state_are_left_alone():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(8))
            self.register_buffer("total", torch.zeros(8))

        def forward(self, x):
            x.mul_(0.5)
            self.total.add_(x.sum(0))
            return (x * self.weight).softmax(-1) + self.total

    model, x = Stateful().eval(), torch.randn(5, 8)
    model.weight.grad = torch.ones(8)
    before, attributes = x.clone(), dict(vars(model))
    generators = torch.get_rng_state(), random.getstate()
    fast = optimized(model, x)
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert torch.equal(x, before) and not model.total.any() and (model.weight.grad == 1).all()
    assert type(model) is Stateful and vars(model) == attributes
    fast(x)
    assert torch.equal(x, before / 2)
    torch.testing.assert_close(model.total, before.sum(0) / 2)


def test_an_example_that_a_call_uses_up_is_renewed():
    def append(x, history):
        history.append(x)
        return torch.cat(history).softmax(0)

    history = [torch.randn(3, 4)]
    fast = optimized(append, torch.randn(3, 4), history)
    assert len(history) == 1
    assert fast(torch.randn(3, 4), history).shape == (6, 4) and len(history) == 2


def test_searches_neither_exhaust_each_other_nor_reset_the_users_dynamo(inductor, monkeypatch):
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    compiles, runs = [], []
    users = torch.compile(lambda x: x + 1, backend=lambda graph, _: compiles.append(1) or graph)
    users(torch.ones(2))
    inductor(lambda graph, args: runs.append(1) or graph(*args))
    monkeypatch.setattr(search, "_TIMING_SECONDS", 0.01)
    monkeypatch.setattr(dynamo, "_RECOMPILES", 2)
    x = example()
    with torch._dynamo.config.patch(recompile_limit=2):
        for program, graphs in ((torch.sin, 1), (broken, 2)):
            results = [warpsmith.optimize(program, (x,), plans=["torch.compile"]) for _ in range(5)]
            runs.clear()
            for fast in results:
                assert torch.equal(fast(x), program(x))
            assert len(runs) == 5 * graphs
        assert torch._dynamo.config.recompile_limit == 2
    users(torch.ones(2))
    assert len(compiles) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": 3}, "Module instance or a function"),
        ({"model": Attention}, "Module instance or a function"),
        ({"inputs": torch.ones(2)}, r"write \(x,\)"),
        ({"inputs": (torch.ones(2, 3),)}, "Attention fails on the example inputs.*shapes"),
        ({"inputs": (torch.ones(2, 16, device="meta"),)}, "meta device"),
        ({"model": torch.nn.LazyLinear(3)}, "^a lazy module has no weights yet: call it once"),
        ({"budget": 0}, "budget"),
        ({"budget": float("nan")}, "budget"),
        ({"plans": ["fastest"]}, "unknown plan 'fastest': choose from eager"),
        ({"plans": "eager"}, "list of names"),
        ({"progress": True}, "progress"),
        ({"training": "yes"}, "True or False"),
    ],
)
def test_bad_input_is_named(arguments, words):
    with pytest.raises(warpsmith.InputError, match=words):
        warpsmith.optimize(**{"model": Attention(), "inputs": (example(),), **arguments})


def test_the_package_and_its_reports_import_without_torch():
    code = "import sys, warpsmith.report.optimize; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
