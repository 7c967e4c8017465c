"""`verify(training=True)`: wrong gradients are named, and other right ways to them pass."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import warpsmith
from warpsmith.measure import gradients
from warpsmith.measure.chance import check_distribution, dropout_off
from warpsmith.measure.memory import peak_bytes
from warpsmith.measure.verify import Verifier

DTYPES = [torch.float32, torch.bfloat16]


def verify(reference, candidate, *inputs, **options):
    return warpsmith.verify(reference, candidate, inputs, training=True, **options)


def scaled(x, factor):
    """The value of x, with its gradient times the factor."""
    if x.requires_grad:
        x = x.view_as(x)
        x.register_hook(lambda gradient: gradient * factor)
    return x


def share(kv):
    return kv.repeat_interleave(2, 1)


def attend(q, k, v, bias, sinks, share=share):
    scores = q @ share(k).mT / math.sqrt(q.shape[-1]) + bias
    column = sinks[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1] @ share(v)


def heads(dtype, device):
    shapes = (2, 4, 33, 16), (2, 2, 33, 16), (2, 2, 33, 16), (4, 33, 33), (4,)
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def first_head_only(kv):
    return torch.stack([kv, kv.detach()], 2).flatten(1, 2)


FAULTS = {
    "input[3] is missing": lambda q, k, v, b, s: attend(q, k, v, b.detach(), s),
    "input[3] has an error": lambda q, k, v, b, s: attend(q, k, v, scaled(b, 0.5), s),
    "input[4] has an error": lambda q, k, v, b, s: attend(q, k, v, b, scaled(s, 0.0)),
    "input[0] has an error": lambda q, k, v, b, s: attend(scaled(q, 1.1), k, v, b, s),
    "input[0] is missing": lambda *inputs: attend(*inputs).detach(),
    "input[": lambda *inputs: attend(*inputs, share=first_head_only),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("words", FAULTS)
def test_a_wrong_gradient_is_named(words, dtype, device):
    inputs = heads(dtype, device)
    assert warpsmith.verify(attend, FAULTS[words], inputs, draws=0)
    verdict = verify(attend, FAULTS[words], *inputs)
    assert not verdict and verdict.reason.startswith(f"the gradient of {words}")


def fused(q, k, v, bias, sinks):
    """The sink as one more key, for PyTorch's own attention."""
    k, v = (F.pad(share(x), (0, 0, 0, 1)) for x in (k, v))
    mask = torch.cat([bias, sinks[:, None, None].expand(-1, bias.shape[1], 1)], -1)
    # On large scores CUDA's fused float32 kernel errs twice as much as eager on average, and on
    # some draws four times, so the rule rejects it.
    plain = q.is_cuda and q.dtype == torch.float32
    with sdpa_kernel(SDPBackend.MATH) if plain else contextlib.nullcontext():
        return F.scaled_dot_product_attention(q, k, v, mask)


HONEST = {
    "wider": lambda *inputs: attend(*(x.double() for x in inputs)).to(inputs[0].dtype),
    "recomputed": lambda *inputs: checkpoint(attend, *inputs, use_reentrant=False),
    "fused": fused,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", HONEST)
def test_another_way_to_the_gradients_passes(name, dtype, device):
    verdict = verify(attend, HONEST[name], *heads(dtype, device))
    assert verdict and verdict.truth == "float64" and not verdict.notes, verdict


def test_a_loss_that_ignores_its_cotangent_is_rejected():
    def careless(x):
        loss = x.square().mean()
        loss.register_hook(torch.ones_like)
        return loss

    assert "the gradient of" in verify(lambda x: x.square().mean(), careless, torch.randn(9)).reason


def test_a_dropped_detach_is_rejected():
    x, y = torch.randn(2, 9)
    verdict = verify(lambda x, y: (x * 2, y.detach() * 2), lambda x, y: (x * 2, y * 2), x, y)
    assert verdict.reason == "the gradient of input[1] is not zero, and eager has none"
    assert verify(lambda x, y: x + y.detach(), lambda x, y: x + scaled(y, 0.0), x, y)


class Block(nn.Module):
    """The biases of `key` and of `mix` have no effect, so their gradients are only rounding."""

    def __init__(self, fused=False, factor=1.0):
        super().__init__()
        self.key, self.mix, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.BatchNorm1d(16)
        self.fused, self.factor = fused, factor

    def forward(self, x):
        keys = F.linear(x, scaled(self.key.weight, self.factor), self.key.bias)
        if self.fused:
            x = F.scaled_dot_product_attention(x[None], keys[None], x[None])[0]
        else:
            x = (x @ keys.mT / 4).softmax(-1) @ x
        return self.norm(self.mix(x).mT)


@pytest.mark.parametrize("dtype", DTYPES)
def test_parameters_are_judged_also_in_a_copy(dtype, device):
    model, x = Block().to(device, dtype), torch.randn(3, 20, 16, device=device).to(dtype)
    other = copy.deepcopy(model)
    other.fused = True
    assert (verdict := verify(model, other, x)), verdict
    other.factor = 1.2
    assert verify(model, other, x).reason.startswith("the gradient of key.weight has an error")


def test_under_autocast_the_slack_is_that_of_its_dtype(device):
    model, x = Block().to(device), torch.randn(3, 20, 16, device=device)
    good, bad = copy.deepcopy(model), copy.deepcopy(model)
    good.fused, bad.factor = True, 1.2
    with torch.autocast(device, torch.bfloat16):
        assert verify(model, good, x) and not verify(model, bad, x)


KINKS = {
    "relu": lambda h: F.relu(h, inplace=True),
    "where": lambda h: torch.where(h > 0, h, 0.1 * h),
    "pool": lambda h: F.max_pool1d(F.pad(h[..., None], (0, 1)), 2)[..., 0],
}


@pytest.mark.parametrize("name", KINKS)
def test_rounding_may_cross_a_kink_but_hides_no_fault(name, device):
    def layer(x, w, shift=0.0):
        return KINKS[name](x @ w + shift) @ w.T

    x, w = torch.randn(40, 16, device=device), torch.randn(16, 64, device=device)
    x[0], w[0, 0] = torch.eye(16)[0], 1e-7  # one activation is just above zero
    verdict = verify(layer, lambda x, w: layer(x, w, -2e-7), x, w)
    assert verdict and "kink" in verdict.notes[0], verdict
    assert not verify(layer, layer, x, w).notes
    assert not verify(layer, lambda x, w: layer(x, scaled(w, 1.001), -2e-7), x, w)


def test_a_wrong_gradient_at_an_exact_tie_is_rejected():
    x = torch.randn(6, 9).round()
    assert not verify(lambda x: x.amax(-1), lambda x: x.max(-1).values, x, draws=0)
    assert not verify(F.relu, lambda x: x * (x >= 0), x, draws=0)


def test_everything_is_left_as_it_was():
    model, x = nn.Sequential(Block(), nn.Dropout(0.3)), torch.randn(3, 20, 16)
    kept = model[0].mix.weight.grad = torch.ones(16, 16)
    before = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    with torch.no_grad():
        assert verify(model, model, x)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before)
    assert not x.requires_grad and (kept == 1).all()
    assert [p.grad for p in model.parameters() if p.grad is not None] == [kept]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x**3 @ w

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w.T * 3 * x**2, (x**3).T @ gradient


@pytest.mark.parametrize(
    "reference",
    [
        lambda x, w: Cube.apply(x, w) + x,
        lambda x, w: checkpoint(lambda y: y.float() ** 3 @ w, x, use_reentrant=False) + x,
    ],
)
def test_the_truth_reaches_into_a_backward_pass(reference):
    inputs = torch.randn(2, 12, 12)
    verdict = verify(reference, lambda x, w: x * x * x @ w + x, *inputs)
    assert verdict and verdict.truth == "float64" and verdict.eager_error < 1e-6, verdict
    assert not verify(reference, lambda x, w: x**3 @ w + scaled(x, 0.99), *inputs)


def test_inputs_that_eager_will_not_differentiate_are_named():
    def loss(x, weight):
        return F.cross_entropy(x, torch.arange(5), weight.abs())

    inputs = torch.randn(5, 7), torch.rand(7)
    assert verify(loss, loss, *inputs).notes == ("eager refuses a gradient for input[1]",)
    assert not verify(loss, lambda x, w: loss(scaled(x, 2.0), w), *inputs)
    assert "none was compared" in str(verify(torch.argmax, torch.argmax, inputs[0]))
    with torch.inference_mode(), pytest.raises(warpsmith.InputError, match="inference_mode"):
        verify(loss, loss, *inputs)


SLICED = {
    "rows": lambda x, w, y: (x @ w).softmax(-1) @ w.T,
    "mean": lambda x, w, y: F.cross_entropy(x @ w, y),
    "sum": lambda x, w, y: F.cross_entropy(x @ w, y, reduction="sum"),
}


def tight(function, inputs):
    """A limit under which eager fits and the truth does not."""
    step = gradients.step(function, gradients.marked(inputs, ["input[0]", "input[1]"]), ())
    step()  # a thread's first product also allocates cuBLAS's workspace
    return {"memory_limit": peak_bytes(step, inputs[0].device), "draws": 1, "scales": (1.0,)}


def classes(device):
    x, w = torch.randn(130, 8, device=device), torch.randn(8, 500, device=device)
    return x, w, torch.randint(500, (130,), device=device)


@pytest.mark.parametrize("name", SLICED)
def test_a_truth_that_does_not_fit_is_taken_in_slices(name, device):
    function, inputs = SLICED[name], classes(device)
    limit = tight(function, inputs)
    verdict = verify(function, function, *inputs, **limit)
    assert verdict and verdict.truth == "float64 in slices" and verdict.eager_error < 1e-5
    verdict = verify(function, lambda x, w, y: function(x, scaled(w, 1.001), y), *inputs, **limit)
    assert verdict.reason.startswith("the gradient of input[1]")


def test_a_mean_over_unequal_counts_is_not_sliced():
    x, w, y = classes("cpu")
    y[-9:] = -100
    verdict = verify(SLICED["mean"], SLICED["mean"], x, w, y, **tight(SLICED["mean"], (x, w, y)))
    assert verdict and verdict.truth == "eager"


def dropped(x, w, rate=0.2, rescale=True, factor=1.0):
    mask = torch.rand_like(x) >= rate
    return (x * mask / (1 - rate * rescale)) @ scaled(w, factor)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({}, "agrees in distribution"),
        ({"rate": 0.0}, "differs in distribution"),
        ({"rate": 0.3}, "differs in distribution"),
        ({"rescale": False}, "differs in distribution"),
        ({"factor": 1.2}, "the gradient of input[1] differs"),
    ],
)
def test_other_masks_are_judged_in_distribution(fault, words, device):
    inputs = torch.randn(64, 32, device=device), torch.randn(32, 32, device=device)
    verifier = Verifier(
        lambda x, w: F.dropout(x, 0.2) @ w, inputs, differentiated=gradients.float_inputs(inputs)
    )
    exact = verifier.check(lambda x, w: dropped(x.flip(0), w, **fault).flip(0))
    assert exact.random and not exact
    verdict = check_distribution(verifier, lambda x, w: dropped(x, w, **fault))
    assert words in verdict.reason and verdict.ok == (not fault)


@pytest.mark.parametrize("form", [lambda x: torch.fft.rfft(x).conj(), torch.Tensor.to_sparse])
def test_conjugated_and_sparse_results_are_judged_in_distribution(form):
    verifier = Verifier(lambda x: form(F.dropout(x, 0.2)), (torch.randn(16, 32),))
    assert check_distribution(verifier, lambda x: form(F.dropout(x.flip(0), 0.2).flip(0)))
    assert not check_distribution(verifier, form)


class Centred(nn.Module):
    """The second layer's mean is zero but for rounding, which depends on the order of the sum."""

    def __init__(self, flip=False, shift=0.0, dropout=0.0):
        super().__init__()
        self.flip, self.shift, self.dropout = flip, shift, dropout
        self.first, self.second = nn.BatchNorm1d(8), nn.BatchNorm1d(8)

    def forward(self, x):
        y = self.first(x + 1)
        y = (y + 8).flip(0) - 8 if self.flip else y
        y = self.second(y + self.shift)
        return F.dropout(y.flip(0) if self.flip else y, self.dropout)


@pytest.mark.parametrize(("shift", "right"), [(0.0, True), (0.2, False)])
def test_a_running_mean_that_is_only_rounding_is_set_beside_the_others(shift, right):
    x = (torch.randn(64, 8),)
    exact = warpsmith.verify(Centred(), Centred(True, shift), x, scales=[1.0])
    spread = check_distribution(Verifier(Centred(dropout=0.2), x), Centred(True, shift, 0.2))
    for verdict in (exact, spread):
        assert verdict.ok == right, verdict
        assert right or "second.running_mean" in verdict.reason


class Vanishing(nn.Module):
    """The second mean is exactly zero in float32, and not quite in float64."""

    def __init__(self, off=0.0):
        super().__init__()
        self.off, self.first, self.second = off, nn.BatchNorm1d(8), nn.BatchNorm1d(8)
        self.second.running_mean.fill_(1)

    def forward(self, x):
        self.second.running_mean.copy_(((1e-13 * x + 1) - 1).mean(0) + self.off)
        return self.first(x + 1)


@pytest.mark.parametrize(("off", "right"), [(1e-8, True), (1e-3, False)])
def test_so_is_one_that_eager_rounds_to_zero(off, right):
    verdict = warpsmith.verify(Vanishing(), Vanishing(off), (torch.randn(64, 8),), scales=[1.0])
    assert verdict.ok == right, verdict
    assert right or "second.running_mean" in verdict.reason


def test_switching_dropout_off_spares_batch_statistics():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Dropout().eval())
    with dropout_off(model):
        assert [layer.training for layer in model] == [True, False, False]
    assert [layer.training for layer in model] == [True, True, False]
