"""The quick guards give the verdict of Dynamo's own, whatever happens to the model."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from warpsmith.planner import changes, dynamo, plans


class Block(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.act = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU(0.1)
        self.scale, self.pads, self.terms = 2.0, (0, 0), [1.0]
        self.table = {0: 0.5}

    def forward(self, x):
        y = self.act(self.norm(self.linear(x))) * self.scale + sum(self.terms)
        y = y - self.table[0]
        return nn.functional.pad(y, self.pads)[:, :4] ** self.power


class Other(nn.LeakyReLU):
    def forward(self, x):
        return x.cos()


def swap_data(model):
    model[1].linear.weight.data = model[1].linear.weight.data.t()


CHANGES = {
    "a number": lambda m: setattr(m[1], "scale", 3.0),
    "a tuple": lambda m: setattr(m[2], "pads", (1, 0)),
    "a list": lambda m: m[0].terms.append(2.0),
    "a table": lambda m: m[1].table.update({0: 1.5}),
    "a setting": lambda m: setattr(m[2].act, "negative_slope", 0.5),
    "a class attribute": lambda m: setattr(m[0], "power", 2),
    "the mode": lambda m: m[1].norm.train(),
    "a hook": lambda m: m[2].linear.register_forward_hook(lambda _, __, y: y * 2),
    "a hook before": lambda m: m[0].act.register_forward_pre_hook(lambda _, xs: xs[0] + 1),
    "a submodule": lambda m: setattr(m[1], "act", nn.Tanh()),
    "a class": lambda m: setattr(m[1].act, "__class__", Other),
    "a forward": lambda m: setattr(m[0].act, "forward", torch.sin),
    "a bias": lambda m: setattr(m[0].linear, "bias", None),
    "a buffer": lambda m: setattr(m[2].norm, "running_mean", torch.ones(1).expand(4)),
    "a layout": swap_data,
    "a parametrisation": lambda m: parametrize.register_parametrization(
        m[1].linear, "bias", nn.Tanh()
    ),
    "one more block": lambda m: m.append(Block().eval()),
    "a whole dictionary": lambda m: setattr(m[1], "__dict__", {**vars(m[1]), "scale": 5.0}),
}


@pytest.fixture(params=["gathered", "asked"])
def optimized(request, monkeypatch):
    if request.param == "asked":
        monkeypatch.setattr(changes, "_has_stamps", lambda: False)
    monkeypatch.setattr(dynamo, "inductor", lambda graph, _: graph.forward)
    model = nn.Sequential(*(Block() for _ in range(3))).eval()
    plan = plans.Plan("torch.compile")
    call = plan.caller(0, [])
    with torch.no_grad():
        for _ in range(3):
            call(nn.Sequential.forward, (model, torch.randn(5, 4)), {})
        quick = plan._callers[0]._pinned[0].holds.__self__
        assert quick._snapshot.holds((model,), {})
        yield model, call, quick


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(optimized, change):
    (model, call, quick), x = optimized, torch.randn(5, 4)
    assert quick.check(nn.Sequential.forward, (model, x), {})
    CHANGES[change](model)
    assert not quick._root.check(
        {"function": nn.Sequential.forward, "args": (model, x), "kwargs": {}}
    )
    assert not quick.check(nn.Sequential.forward, (model, x), {})
    if change in ("a number", "a hook"):
        torch.testing.assert_close(call(nn.Sequential.forward, (model, x), {}), model(x))


def test_repeated_calls_of_any_size_skip_dynamo_and_keep_their_guards():
    class Sized(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (2 if len(x) > 9 else 3)

    model = Sized(*(Block() for _ in range(3))).eval()
    compiled = dynamo.Compiled(lambda graph, _: graph.forward, [])
    traced, through_dynamo = compiled._traced, []
    compiled._traced = lambda *call: through_dynamo.append(len(call[1][1])) or traced(*call)
    with torch.no_grad():
        for size in (5, 6, 7, 8, 9, 10, 11, 12, 5, 8, 13):
            x = torch.randn(size, 4)
            torch.testing.assert_close(compiled(Sized.forward, (model, x), {}), model(x))
    assert through_dynamo == [5, 6, 7, 10, 11]
    compiled.close()


def test_a_harmless_change_takes_a_new_snapshot(optimized):
    model, _, quick = optimized
    model[0].note = "unread"
    assert not quick._snapshot.holds((model,), {})
    assert quick.check(nn.Sequential.forward, (model, torch.randn(5, 4)), {})
    assert quick._snapshot.holds((model,), {})
    assert not quick.check(nn.Sequential.forward, (model, torch.randn(6, 4)), {})
    assert not quick._snapshot.holds((model, model[0].norm.running_mean), {})
