"""A linear layer with its loss trains a few rows at a time, and never holds all the logits."""

import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import compiled
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import warpsmith
from warpsmith.compiler import bound, chunked
from warpsmith.compiler.backend import watch_regions
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.derivative import chunks
from warpsmith.compiler.ir.build import host_value
from warpsmith.compiler.options import Options
from warpsmith.compiler.planning import make_plan
from warpsmith.measure.devices import describe
from warpsmith.programs import workloads

BATCH, LENGTH, WIDTH, CLASSES = 3, 301, 264, 1001


def plain(x, w, b, labels, **how):
    return F.cross_entropy(F.linear(x, w).float().view(-1, CLASSES), labels.view(-1), **how)


def shifted(x, w, b, labels):
    logits = F.linear(x, w, b)[:, :-1].contiguous()
    return F.cross_entropy(logits.view(-1, CLASSES), labels[:, 1:].reshape(-1))


def capped(x, w, b, labels):
    logits = (F.linear(x, w) / 3).tanh() * 3
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def by_hand(x, w, b, labels):
    logits = (x.flatten(0, 1) @ w.T).float()
    rows = torch.arange(len(logits), device=x.device)
    return (logits.logsumexp(-1) - logits[rows, labels.flatten().abs()]).mean()


def with_z_loss(x, w, b, labels):
    logits = (x.flatten(0, 1) @ w.T).float()
    return F.cross_entropy(logits, labels.flatten()) + 0.1 * logits.logsumexp(-1).square().mean()


def adapted(x, w, b, labels):
    x = x.flatten(0, 1)
    return F.cross_entropy(x @ w.T + x[:, :8].tanh() @ w[:, :8].tanh().T, labels.flatten())


def distilled(x, w, b, labels):
    x = x.flatten(0, 1)
    return F.kl_div((x @ w.T).log_softmax(-1), (x.sin() @ w.sin().T).softmax(-1), reduction="sum")


LOSSES = {
    "mean": plain,
    "sum": lambda *xs: plain(*xs, reduction="sum"),
    "none": lambda *xs: plain(*xs, reduction="none"),
    "weights": lambda *xs: plain(*xs, weight=xs[2].detach().abs().float(), label_smoothing=0.2),
    "shifted": shifted,
    "classes_second": lambda x, w, b, labels: F.cross_entropy(F.linear(x, w).mT, labels),
    "capped": capped,
    "by_hand": by_hand,
    "picked": lambda x, w, b, y: F.linear(x, w).log_softmax(-1).gather(-1, y.abs()[..., None]),
    "several_picked": lambda x, w, b, y: (
        F.linear(x, w).log_softmax(-1).gather(-1, torch.stack([y, y // 2, y // 3], -1).abs())
    ),
    "z_loss": with_z_loss,
    "adapted": adapted,
    "distilled": distilled,
    "two_sided": lambda x, w, b, labels: workloads.contrastive(
        x.flatten(0, 1), w[: BATCH * LENGTH]
    ),
}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "LARGE", 2**16)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**10)


def inputs(device, dtype, length=LENGTH):
    labels = torch.randint(CLASSES, (BATCH, length), device=device)
    labels[0, 5:9] = -100
    shapes = ((BATCH, length, WIDTH), (CLASSES, WIDTH), (CLASSES,))
    return (*(torch.randn(s, device=device).mul(0.3).to(dtype) for s in shapes), labels)


class Largest(TorchDispatchMode):
    """Of the tensors that are no weight, activation, or piece of a gradient of those."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = (
            x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and WIDTH not in x.shape
        )
        self.elements = max([self.elements, *(x.numel() for x in tensors)])
        return result


def step(function, given):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in given]
    if (loss := function(*leaves).sum()).requires_grad:
        loss.backward()


QUICK = ("mean", "none", "shifted", "adapted")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in LOSSES]
)
def test_a_loss_trains_without_its_logits(name, device, monkeypatch):
    def allocate(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    monkeypatch.setattr(bound, "allocator", lambda _: allocate)  # no mode sees a GPU's own
    given = inputs(device, torch.bfloat16)
    fast, _ = compiled(LOSSES[name], "torch" if device == "cpu" else None)
    verdict = warpsmith.verify(LOSSES[name], fast, given, training=True, draws=0)
    assert verdict, verdict.reason

    seen = []
    with watch_regions(lambda region, args: seen.append((region, args))):
        step(fast, given)
    with Largest() as largest:
        for region, args in seen:
            step(lambda *xs, run=region: run(*xs)[0], args)
    assert 100 * CLASSES <= largest.elements < 0.7 * BATCH * LENGTH * CLASSES


@pytest.mark.parametrize(
    ("dtype", "reduction", "ahead"),
    [(torch.bfloat16, "mean", True), (torch.float16, "sum", False), (torch.float32, "none", False)],
)
def test_only_a_scalar_with_range_to_spare_is_differentiated_ahead(dtype, reduction, ahead):
    def loss(*xs):
        return plain(*xs, reduction=reduction) * 3

    fast, backend = compiled(loss)
    verdict = warpsmith.verify(loss, fast, inputs("cpu", dtype), training=True, draws=0)
    assert verdict, verdict.reason
    (passes,) = backend.regions[0].trainable.passes.values()
    parts = (passes.forward, passes.backward)
    assert [isinstance(part, chunked.Chunked) for part in parts] == [ahead, not ahead]


def test_a_loss_scale_reaches_float16_weights_through_a_float32_product():
    def loss(x, w, b, labels):
        return plain(x.float(), w.float(), b, labels) / 256

    x, w, b, labels = inputs("cpu", torch.float16)
    found, wanted = (
        torch.autograd.grad(f(x, w.requires_grad_(), b, labels) * 2**16, w)
        for f in (compiled(loss)[0], loss)
    )
    torch.testing.assert_close(found, wanted)


def test_a_statistic_beside_the_loss_keeps_its_type():
    def both(x, w, b, labels):
        logits = x.flatten(0, 1) @ w.T
        return F.cross_entropy(logits, labels.flatten()), logits.detach().mean(0)

    x, *others = inputs("cpu", torch.bfloat16)
    found = compiled(both)[0](x.requires_grad_(), *others)
    torch.testing.assert_close(found, both(x, *others), rtol=0.02, atol=0.01)


@pytest.mark.parametrize("loss", [shifted, distilled])
def test_a_chunk_stores_aligned_matrices_in_16_bits(loss):
    fast, backend = compiled(loss)
    step(fast, inputs("cpu", torch.bfloat16))
    (passes,) = backend.regions[-1].trainable.passes.values()
    cut = passes.pair.forward
    stored = [d.tensor for d in cut.each.definitions if d.role == "stored" and d.axes[1:]]
    assert {(tensor.shape[1].value, tensor.dtype) for tensor in stored} == {(1024, torch.bfloat16)}
    assert any(len(total.parts) == 2 for total in cut.totals)  # the weight's, added in place


def test_chunks_that_cancel_lose_no_digits(device):
    x, w, b, labels = inputs(device, torch.bfloat16, 341)
    # As in an untrained model with few labels in use, a few rows of the gradient dwarf the rest.
    w, labels = w / 100, labels.abs() % 4
    fast, _ = compiled(plain, "torch" if device == "cpu" else None)
    verdict = warpsmith.verify(plain, fast, (x, w, b, labels), training=True, draws=0)
    assert verdict, verdict.reason


def test_the_logits_gradient_takes_their_place():
    fast, backend = compiled(plain)
    step(fast, inputs("cpu", torch.bfloat16))
    (passes,) = backend.regions[0].trainable.passes.values()
    bounds = [each for part in passes.programs() for each in part.bindings.values()]
    assert any(moves for each in bounds for _, moves, *_ in each.actions)


@pytest.mark.parametrize("rest", ["aten", pytest.param("inductor", marks=pytest.mark.slow)])
def test_other_lengths_take_the_same_graph(rest):
    fast, backend = compiled(shifted, rest=rest, dynamic=True)
    for length in (301, 170):
        given = inputs("cpu", torch.float32, length)
        verdict = warpsmith.verify(shifted, fast, given, training=True, draws=0)
        assert verdict, verdict.reason
    assert backend.graphs == 1


@pytest.mark.parametrize("length", [12, LENGTH])
def test_a_batch_with_every_label_ignored_has_zero_gradients(length):
    x, w, b, labels = inputs("cpu", torch.float32, length)
    loss = compiled(plain)[0](x.requires_grad_(), w.requires_grad_(), b, labels.fill_(-100))
    assert loss.isnan()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, [x, w]))


def test_in_triton_a_chunks_gradient_takes_the_place_of_its_logits():
    fast, backend = compiled(lambda x, w, y: F.cross_entropy(F.linear(x, w).float(), y))
    x, w = (torch.randn(rows, WIDTH).bfloat16() for rows in (300, 20480))
    step(fast, (x, w, torch.arange(300)))
    (passes,) = backend.regions[0].trainable.passes.values()
    each = passes.forward.parts[id(passes.pair.forward.each)]
    shapes = (([host_value(n, {"rows": 2048}) for n in t.shape], t) for t in each.program.inputs)
    given = [torch.empty(shape, dtype=tensor.dtype) for shape, tensor in shapes]
    cpu, options = describe(torch.device("cpu")), Options(emitter="triton")
    steps = make_plan(each.program, *each.describe(given), cpu, options).steps
    (writer,) = (s for s in steps if s.overwrites)
    assert [s for s in steps if writer.overwrites[1] in s.tensors()][-1] is writer


@pytest.mark.slow
def test_inductor_scales_the_gradient_of_a_tied_weight(device, monkeypatch):
    def tied(x, w, b, labels):
        return plain(x + F.embedding(labels.abs(), w), w, b, labels) * 3

    # Plans would not tell what ran: an equal program of another test shares them.
    ran, call = [], Compiled.__call__
    monkeypatch.setattr(Compiled, "__call__", lambda self, *xs: ran.append(self) or call(self, *xs))
    fast, backend = compiled(tied, "torch" if device == "cpu" else None, rest="inductor")
    verdict = warpsmith.verify(tied, fast, inputs(device, torch.bfloat16), training=True, draws=0)
    assert verdict, verdict.reason
    (passes,) = backend.regions[0].trainable.passes.values()
    assert passes.pair.scales and ran and passes.backward not in ran
