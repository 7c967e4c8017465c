"""The returned module is the model in all but speed, and never serves a stale answer."""

import copy
import inspect
import pickle
import runpy

import pytest
import torch
from planner.models import Attention, example, optimized, region_calls
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import warpsmith
from warpsmith.planner import dynamo

GAIN = 1.0


@pytest.fixture
def pair():
    model = Attention().eval()
    return model, optimized(model, example())


def test_it_is_a_normal_module(pair):
    model, fast = pair
    x = example()
    assert isinstance(fast, Attention) and type(model) is Attention
    assert list(fast.state_dict()) == list(model.state_dict())
    assert [id(p) for p in fast.parameters()] == [id(p) for p in model.parameters()]
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert not hasattr(model, "report") and region_calls(lambda: model(x))[1] == 0
    once = region_calls(lambda: fast(x))[1]
    result, count = region_calls(lambda: fast.twice(x))
    assert count == 2 * once > 0
    torch.testing.assert_close(result, model.twice(x))


def test_it_can_be_copied_pickled_and_compiled(pair):
    model, fast = pair
    x = example()
    expected = model(x)
    torch.testing.assert_close(torch.compile(fast, backend="eager", fullgraph=True)(x), expected)
    twin, plain = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
    model.offset.add_(1)
    result, count = region_calls(lambda: twin(x))
    assert count > 0 and type(plain) is Attention
    torch.testing.assert_close([result, plain(x)], [expected, expected])


def test_a_forward_set_on_the_instance_is_the_one_compiled():
    model, x = Attention().eval(), example()
    model.forward = lambda x: Attention.forward(model, x) * 3
    fast = optimized(model, x)
    result, count = region_calls(lambda: fast(x))
    assert count > 0
    torch.testing.assert_close(result, Attention.forward(model, x) * 3)


def test_a_model_from_a_file_that_cannot_be_imported(tmp_path):
    lines = ["import torch", "SHIFT = torch.ones(16)", "def shifted(x):", "    return x + SHIFT"]
    (tmp_path / "program.py").write_text("\n".join(lines))
    shifted, x = runpy.run_path(str(tmp_path / "program.py"))["shifted"], example()
    fast = optimized(shifted, x)
    assert fast.report.plans[0].direct
    shifted.__globals__["SHIFT"] = torch.full((16,), 3.0)
    torch.testing.assert_close(fast(x), x + 3)


def test_only_calls_like_the_example_skip_dynamo(pair, monkeypatch):
    model, fast = pair
    entered, original = [], dynamo.Compiled._apply_settings
    monkeypatch.setattr(
        dynamo.Compiled, "_apply_settings", lambda self: entered.append(1) or original(self)
    )
    assert fast.report.plans[0].direct
    for x, times in ((example(), 0), (torch.randn(3, 37, 16), 1), (example(), 1)):
        torch.testing.assert_close(fast(x), model(x))
        assert len(entered) == times
    torch.compiler.reset()
    torch.testing.assert_close(fast(x), model(x))
    assert len(entered) == 2


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
        self.register_buffer("offset", torch.zeros(16))
        self.options = {"scale": 2.0}

    def forward(self, x, flip=False):
        self.last = out = self.layers(x) * self.options["scale"] * GAIN + self.offset
        out = out + 1 if self.layers.training else out
        return {"out": -out if flip else out, "rank": x.ndim}


def doubled(module, inputs, output):
    return output * 2 if isinstance(output, torch.Tensor) else {**output, "rank": 0}


CHANGES = {
    "parameter replaced": lambda m: setattr(m.layers[0], "bias", nn.Parameter(torch.ones(16))),
    "parameter removed": lambda m: setattr(m.layers[0], "bias", None),
    "parameter's data": lambda m: setattr(m.layers[0].weight, "data", torch.randn(16, 16).T),
    "buffer replaced": lambda m: setattr(m, "offset", torch.ones(16)),
    "buffer's shape": lambda m: setattr(m.offset, "data", torch.ones(3, 1, 1, 16)),
    "weights loaded": lambda m: m.load_state_dict(Layered().state_dict()),
    "layer replaced": lambda m: m.layers.__setitem__(1, nn.ReLU()),
    "layer added": lambda m: m.layers.append(nn.ReLU()),
    "layer's forward": lambda m: setattr(m.layers[1], "forward", torch.sin),
    "hook": lambda m: m.register_forward_hook(doubled),
    "inner hook": lambda m: m.layers[0].register_forward_hook(doubled),
    "inner pre-hook": lambda m: m.layers[1].register_forward_pre_hook(lambda _, a: (-a[0],)),
    "attribute": lambda m: m.options.update(scale=3.0),
    "mode": lambda m: m.layers.train(),
}


@pytest.fixture
def strict(monkeypatch):
    """A plan whose graph refuses tensors other than those it was compiled for, as kernels may."""

    def compiler(graph, inputs):
        def layout(values):
            return [(v.shape, v.stride(), v.dtype) for v in values if isinstance(v, nn.Parameter)]

        expected = layout(inputs)

        def run(*args):
            assert layout(args) == expected
            return graph(*args)

        return run

    model, x = Layered().eval(), example()
    monkeypatch.setattr(dynamo, "inductor", compiler)
    monkeypatch.setattr("warpsmith.planner.search._TIMING_SECONDS", 0.01)
    fast = warpsmith.optimize(model, (x,), plans=["torch.compile"])
    assert fast.report.plans[0].direct
    return model, fast, x


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_noticed(strict, change):
    model, fast, x = strict
    before = fast(x)
    CHANGES[change](model)
    after = fast(x)
    torch.testing.assert_close(after, model(x))
    assert after["rank"] != before["rank"] or not torch.equal(after["out"], before["out"])


def test_a_change_to_the_call_or_its_setting_is_noticed(strict, monkeypatch):
    model, fast, x = strict
    torch.testing.assert_close(fast(x, True), model(x, True))
    torch.testing.assert_close(fast(x=x.mT.contiguous().mT), model(x))
    with torch.autocast("cpu"):
        torch.testing.assert_close(fast(x), model(x))
    with torch.inference_mode():
        torch.testing.assert_close(fast(x), model(x))
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "GAIN", 5.0)
        torch.testing.assert_close(fast(x), model(x))
    with nn.modules.module.register_module_forward_hook(doubled):
        torch.testing.assert_close(fast(x), model(x))
    fast.double()
    torch.testing.assert_close(fast(x.double()), model(x.double()))


def test_a_call_under_a_dispatch_mode_is_seen_and_does_no_harm(pair):
    model, fast = pair
    x, counts = torch.randn(3, 9, 16), []
    for module in (model, fast):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            module(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
    assert region_calls(lambda: fast(x))[1] > 0


def test_side_effects_happen_in_a_direct_call(strict):
    model, fast, x = strict
    assert fast(x)["out"] is model.last
    assert fast(-x)["out"] is model.last


def test_an_eval_model_takes_the_plan_even_in_grad_mode(pair):
    _, fast = pair
    result, count = region_calls(lambda: fast(example()))
    assert count > 0 and not result.requires_grad and torch.is_grad_enabled()


@pytest.mark.parametrize("wanted_by", ["an input requires grad", "train mode"])
def test_gradients_are_right_where_they_are_wanted(pair, wanted_by):
    model, fast = pair
    fast.train(wanted_by == "train mode")
    x = example().requires_grad_(not model.training)
    leaves = [*model.parameters(), *([] if model.training else [x])]
    with pytest.warns(UserWarning, match=wanted_by):
        got = torch.autograd.grad(fast(x).square().sum(), leaves)
    torch.testing.assert_close(got, torch.autograd.grad(model(x).square().sum(), leaves))


def test_a_nested_input_that_requires_grad_is_found():
    fast = optimized(lambda batch: batch["x"][0].square().sum(), {"x": [example()]})
    x = example().requires_grad_()
    with pytest.warns(UserWarning, match="requires grad"):
        fast({"x": [x]}).backward()
    torch.testing.assert_close(x.grad, 2 * x)


class Saving(nn.Module):
    def forward(self, x):
        return x.exp()

    def save(self, path):
        path.write_text("weights")


@pytest.mark.parametrize("own", ["mine", nn.Identity()])
def test_the_models_own_save_and_report_are_kept(own, tmp_path):
    model, x = Saving().eval(), example()
    model.report = own
    with pytest.warns(UserWarning, match="`warpsmith_report` and `warpsmith_save`") as caught:
        fast = warpsmith.optimize(model, (x,), plans=["eager"], budget=1)
    assert sum("has its own" in str(each.message) for each in caught) == 1
    fast.save(tmp_path / "weights")
    assert (tmp_path / "weights").read_text() == "weights"
    assert fast.report is own and fast.warpsmith_report.chosen == "eager"
    fast.warpsmith_save(tmp_path / "plan")
    with pytest.warns(UserWarning, match="has its own"):
        loaded = warpsmith.load(tmp_path / "plan", model)
    torch.testing.assert_close(loaded(x), x.exp())


def test_a_report_that_the_model_sets_later_is_its_own():
    model = nn.ReLU().eval()
    fast = warpsmith.optimize(model, (example(),), plans=["eager"], budget=1)
    assert fast.report is fast.warpsmith_report
    fast.report = "mine"
    assert fast.report == model.report == "mine"
