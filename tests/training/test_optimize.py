"""`optimize(training=True)`: the search, and its result in a training loop."""

import copy
import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from planner.models import region_calls
from torch import nn
from training.networks import Transformer, gradients_of
from typer.testing import CliRunner

import warpsmith
from warpsmith.cli import app
from warpsmith.compiler.backend import Backend, Region


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(24)

    def forward(self, x):
        return self.norm((self.project(x) @ x.mT / 4).softmax(-1) @ x)


def batch(size=4):
    return torch.randn(size, 24, 16)


def optimized(model, *inputs, plans=("warpsmith",)):
    return warpsmith.optimize(model, inputs, training=True, plans=plans, budget=60)


def caveats(report):
    """Without those about the machine: a GPU that waits for launches, or crowded cores."""
    machine = "The time is not split", "Other work held the cores"
    return [note for note in report.notes if not note.startswith(machine)]


def assert_same(model, twin, tolerance=1e-4):
    for part in (gradients_of, nn.Module.state_dict):
        torch.testing.assert_close(part(model), part(twin), rtol=tolerance, atol=tolerance)


def test_the_search_times_both_passes_and_leaves_no_trace(device):
    model, x, passes = Net().to(device), batch().to(device), []
    twin, random = copy.deepcopy(model), torch.get_rng_state()
    model.project.weight.register_hook(lambda gradient: passes.append(1))
    report = optimized(model, x, plans=["eager", "warpsmith"]).report
    assert report.training and "in training" in str(report) and not caveats(report)
    assert all(region.verified for region in report.plan("warpsmith").regions)
    assert all(plan.verified and plan.ms and plan.peak_bytes for plan in report.plans)
    assert len(passes) > 14  # two plans, seven rounds
    assert_same(model, twin, 0)
    assert torch.equal(random, torch.get_rng_state()) and not x.requires_grad


def test_the_result_is_a_normal_module_in_a_training_loop(tmp_path):
    model = Net()
    twin, fast = copy.deepcopy(model), optimized(model, batch())
    fast.save(tmp_path / "plan")
    loaded, seen = warpsmith.load(tmp_path / "plan", model), []
    fast.register_forward_hook(lambda *_: seen.append(1))
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (fast, twin)]

    def both(runner, x):
        target = torch.randn_like(x)
        with warnings.catch_warnings(action="error", category=UserWarning):
            result, regions = region_calls(lambda: runner(x))
        for each in (result, twin(x)):
            F.mse_loss(each, target).backward()
        assert regions
        assert_same(fast, twin)

    for step, runner in enumerate([fast, fast, loaded, fast]):
        both(runner, batch())
        if step % 2:  # the gradients of two calls accumulate
            for optimiser in optimisers:
                optimiser.step()
                optimiser.zero_grad()
    assert model.norm.num_batches_tracked == len(seen) == 4
    assert loaded.report.training

    x = batch(3)
    fast.eval(), twin.eval()
    both(fast, x)
    with torch.no_grad():
        result, regions = region_calls(lambda: fast(x))
    torch.testing.assert_close(result, twin(x))
    assert regions and not result.requires_grad and model.norm.num_batches_tracked == 4
    fast.train(), twin.train()
    both(fast, batch())


def test_a_plan_follows_autocast(device):
    model, x = Net().to(device), batch().to(device)
    with torch.autocast(device, torch.bfloat16):
        fast = optimized(model, x)
        assert fast(x).dtype == model(x).dtype == torch.bfloat16
    assert warpsmith.verify(model, fast, (x,), training=True, draws=0)


def test_a_function_without_parameters_is_differentiated_by_its_floats():
    fast = optimized(lambda x, y: (x * y).softmax(-1), batch(), batch())
    x, y = batch().requires_grad_(), batch()
    got, expected = (f(x, y)[..., 0].sum() for f in (fast, lambda x, y: (x * y).softmax(-1)))
    torch.testing.assert_close(torch.autograd.grad(got, x), torch.autograd.grad(expected, x))
    with pytest.raises(warpsmith.InputError, match="no result of argmax has a gradient"):
        optimized(torch.argmax, batch())


def sabotage(monkeypatch, spoil):
    """Every graph that warpsmith compiles gets this done to its first result."""
    compile_graph = Backend.__call__

    def faulty(self, graph, inputs):
        run = compile_graph(self, graph, inputs)

        def call(*args):
            first, *others = run(*args)
            return spoil(first), *others

        return call

    monkeypatch.setattr(Backend, "__call__", faulty)


def steeper(factor):
    return lambda x: x.detach() + factor * (x - x.detach())


def test_a_plan_with_wrong_gradients_is_rejected(monkeypatch):
    sabotage(monkeypatch, steeper(1.01))
    report = optimized(Net(), batch(), plans=["eager", "warpsmith"]).report
    assert report.chosen == "eager" and "the gradient of" in report.plan("warpsmith").reason


@pytest.mark.parametrize(
    "plan", ["warpsmith", pytest.param("warpsmith+inductor", marks=pytest.mark.slow)]
)
def test_a_region_is_verified_with_the_gradients_that_it_computes(plan, monkeypatch):
    def attend(q, k, bias):
        return (q @ k.mT / 4 + bias).softmax(-1) @ k

    q, k = (torch.randn(2, 600, 16, requires_grad=True) for _ in "qk")
    asked, call = set(), Region.__call__

    def faulty(region, *args):
        """Right on the example, as a dropped cap is on small scores."""
        if torch.is_grad_enabled():
            asked.add(sum(getattr(x, "requires_grad", False) for x in args))
        factor = 1.01 if args[0].std() > 4 else 1.0
        return tuple(map(steeper(factor), call(region, *args)))

    monkeypatch.setattr(Region, "__call__", faulty)
    report = optimized(attend, q, k, torch.randn(600, 600), plans=["eager", plan]).report
    reason = report.plan(plan).reason
    assert reason.startswith("region ") and "the gradient of" in reason and "scale 8" in reason
    assert asked == {2}


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.drop = nn.Linear(16, 16), nn.Dropout(0.25)

    def forward(self, x):
        return self.drop(self.project(x))


@pytest.mark.parametrize(
    ("training", "evaluating", "words"),
    [
        (1.0, 1.0, None),
        (1.5, 1.0, "differs in distribution"),
        (1.001, 1.001, "with dropout off, the gradient of"),
    ],
)
def test_a_plan_with_masks_of_its_own(training, evaluating, words, monkeypatch):
    model = Dropping()
    sabotage(monkeypatch, lambda x: steeper(training if model.training else evaluating)(x))
    compile_graph = Backend.__call__

    def out_of_step(self, graph, inputs):
        run = compile_graph(self, graph, inputs)
        return lambda *args: (torch.rand(5), run(*args))[1]

    monkeypatch.setattr(Backend, "__call__", out_of_step)
    report = optimized(model, batch(), plans=["eager", "warpsmith"]).report
    plan = report.plan("warpsmith")
    assert model.training and model.drop.training
    if words:
        assert plan.status == "rejected" and words in plan.reason
    else:
        assert plan.verified and "value by value with dropout off" in report.notes[0]


@pytest.mark.slow
def test_a_transformer_with_dropout_is_verified_under_every_plan(device):
    model = Transformer(1, dropout=0.1).to(device)
    plans = ["warpsmith", "warpsmith+inductor", "torch.compile"]
    report = warpsmith.optimize(model, model.batch(0, device), training=True, plans=plans).report
    assert all(plan.verified for plan in report.plans), str(report)
    assert any("in distribution" in note for note in report.notes)


@pytest.mark.slow
def test_stochastic_depth_is_verified_under_eagers_own_draws(device):
    class Skipping(Net):
        def forward(self, x):
            return x + super().forward(x) * x.new_empty(len(x), 1, 1).bernoulli_(0.7)

    fast = optimized(Skipping().to(device), batch().to(device), plans=["warpsmith+inductor"])
    assert not caveats(fast.report)


def test_the_command():
    line = (
        "optimize residual_rmsnorm --small --training --device cpu --json --plans eager,warpsmith"
    )
    report = json.loads(CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout)
    assert report["training"] and all(plan["verified"] for plan in report["plans"])
