"""Dense convolutions with their tails, against PyTorch in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import assert_agree, compiled, copied, fallbacks, layout, reroute
from torch import nn

from warpsmith.compiler.schedule.convolutions import convolutions_in

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _inference(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


class Model(nn.Module):
    def __init__(self, layer, tail=lambda y: y):
        super().__init__()
        self.layer, self.tail = layer, tail

    def forward(self, x):
        return self.tail(self.layer(x))


def stages_of(backend):
    plans = [plan for region in backend.regions for _, plan in region.compiled.plans]
    return [stage for plan in plans for stage in plan.fused]


def check(model, *inputs, routes=("triton",), convolutions=1, **how):
    """Returns the stages that follow the last convolution's."""
    fast, backend = compiled(model, "triton", fullgraph=True, **how)
    wide = copy.deepcopy(model).double()
    for route in routes:
        reroute(backend, route)
        for x in inputs:
            got, eager = fast(x), model(x)
            assert_agree(got, eager, wide(copied(x, dtype=torch.float64)), x.dtype)
            assert layout([got]) == layout([eager])
        assert not fallbacks(backend)
        if route == "triton":
            stages = stages_of(backend)
    places = [n for n, stage in enumerate(stages) if convolutions_in(stage.values)]
    assert len(places) == convolutions, backend.left
    return stages[places[-1] + 1 :]


LAYERS = {
    "1-D": (lambda: nn.Conv1d(5, 9, 3, stride=3, dilation=4), (2, 5, 500)),
    "2-D": (lambda: nn.Conv2d(3, 20, (3, 5), (1, 2), (1, 3), (2, 1)), (2, 3, 13, 21)),
    "3-D": (lambda: nn.Conv3d(6, 8, (2, 3, 1), padding=1, bias=False), (2, 6, 4, 5, 6)),
    "groups": (lambda: nn.Conv2d(6, 27, 3, groups=3), (2, 6, 9, 8)),
    "pointwise": (lambda: nn.Conv2d(19, 70, 1, stride=(2, 1)), (3, 19, 9, 11)),
    "one image": (lambda: nn.Conv2d(1, 8, 3, padding="same"), (1, 50, 47)),
    "one position": (lambda: nn.Conv2d(4, 8, 3), (9, 4, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 10, (3, 2), padding=(3, 0)), (2, 4, 9, 8)),
    "phases": (lambda: nn.ConvTranspose2d(7, 8, 3, 2, 1, (0, 1)), (2, 7, 9, 8)),
    "phases 3-D": (lambda: nn.ConvTranspose3d(3, 8, (3, 4, 5), 2, 1), (2, 3, 3, 4, 3)),
    "empty phases": (lambda: nn.ConvTranspose1d(8, 16, 3, 4, 1, 3, 2, True, 2), (2, 8, 30)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_eager(name, device):
    layer, shape = LAYERS[name]
    x = torch.randn(shape, device=device)
    assert not check(Model(layer()).to(device), x, routes=("triton", "torch"))


def plain():
    return nn.Conv2d(3, 12, 3)


def phased():
    return nn.ConvTranspose2d(5, 12, 3, 2, 1)


FUSED = {
    "elementwise": lambda y: F.gelu(y * 2) + y,
    "softmax": lambda y: y.softmax(1).sigmoid(),
    "least": lambda y: y.min(1, keepdim=True)[0].tanh(),
    "logsumexp": lambda y: y.logsumexp(1),
    "pooling": lambda y: F.max_pool2d(y.tanh(), 2) + 1,
    "odd pooling": lambda y: F.avg_pool2d(y, 3).softmax(1),
    "pooled softmax": lambda y: F.max_pool2d(y.softmax(1), 2),
    "mean": lambda y: y.relu().mean((2, 3)),
    "mean of pooled": lambda y: F.max_pool2d(y, 2).mean((2, 3), keepdim=True).tanh(),
    "greatest of least": lambda y: y.amin(1).amax((1, 2)),
}
APART = {
    "overlapping": lambda y: F.max_pool2d(y.relu(), 3, 2, 1),
    "norm": lambda y: F.group_norm(y.tanh(), 3),
    "rows": lambda y: y.softmax(-1),
    "batch": lambda y: y.tanh().sum(0),
    "shifted": lambda y: y[..., 1:] * y[..., :-1],
    "product": lambda y: (y.flatten(2) @ y.flatten(2).mT).tanh(),
}


@pytest.mark.parametrize("layer", [plain, phased])
@pytest.mark.parametrize("name", [*FUSED, *APART])
def test_a_tail_joins_the_kernel_unless_that_would_repeat_it(name, layer, device):
    model = Model(layer(), (FUSED | APART)[name]).to(device)
    later = check(model, torch.randn(2, model.layer.in_channels, 9, 10, device=device))
    assert bool(later) == (name in APART)
