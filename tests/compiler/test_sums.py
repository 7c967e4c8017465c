"""Sums that are exchanged or collapsed: their values, and where the rules fire."""

import contextlib
import random
import re

import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import assert_like_eager, compiled, faults_of, from_source, reroute
from compiler.test_targets import binaries, spilled_bytes  # noqa: F401

from warpsmith.compiler.algebra import simplify
from warpsmith.compiler.backend import Backend, Options, watch_regions
from warpsmith.compiler.ir.program import closure
from warpsmith.compiler.listing import list_model
from warpsmith.measure.devices import named

slow = pytest.mark.slow
ROUTES = ("triton", "torch", "evaluator")  # the first decides which families are read
HOW = ("sums an operand before its product", "takes the one term that an operand selects")
SMALL = {"x": (37, 19), "w": (50, 19), "b": (50,), "v": (50, 3), "d": (19,), "t": (37, 50)}
SMALL |= {"s": (5, 37, 19), "m": (37, 1), "p": (3, 5, 13, 18), "k": (9, 5, 3, 3), "c": (9,)}
SMALL |= {"q": (5, 9, 3, 3), "g": (5, 1, 3, 3)}
LONGER = {37: 4096, 19: 4096, 50: 6000, 13: 520, 18: 512, 5: 32, 9: 64}
LARGE = {name: tuple(LONGER.get(n, n) for n in shape) for name, shape in SMALL.items()}

PRODUCTS = [
    "(x @ w.T / 2).sum(1, keepdim=True) * 1.5",
    "(F.linear(x, w, b) - b * 3).mean(1).tanh()",
    "(1 - F.linear(x, w, b)).mean(0)",
    "(-(x @ w.T) * b / 3).sum(1)",
    "((x @ w.T) * m).sum()",
    "F.linear(s, w, b).mean(1)",
    "F.linear(s, w, b).flatten(1).sum(1)",
    "F.linear(x, w, b).view(len(x), -1, 10).mean(2)",
    "F.linear(x, w, b)[:, 3::2].flip(1).sum(1)",
    "F.avg_pool1d(F.linear(x, w, b), 8)",
    "F.avg_pool1d(F.linear(x, w, b), 12, 8, 5, True, False)",
    "F.adaptive_avg_pool1d(F.linear(x, w, b), 7)",
    "F.avg_pool1d(F.pad(x @ w.T, (17, 2)), 8)",
    "torch.where(b > 0, x @ w.T, 2.0).sum(1)",
    "(x @ w.T).masked_fill(m > 0, 0).sum(0)",
    "F.linear(x, w, b) @ v",
    "v.T @ (w @ x.T)",
    "x @ w.T @ w @ d",
    "torch.diag(d) @ w.T",
    "x @ torch.diag(d[2:], -2)",
    "x @ torch.eye(len(d), len(b), dtype=x.dtype, device=x.device)",
]
CONVOLUTIONS = [
    "F.conv2d(p, k, c, padding=1).mean((2, 3))",
    "F.conv2d(p, k, c, 2, 2, 2).sum((0, 2, 3))",
    "F.conv2d(p, k, c, padding=1).mean(2).softmax(1)",
    "F.conv2d(p, k, c).sum(1)",
    "F.conv_transpose2d(p, q, c).mean((2, 3), keepdim=True)",
    "F.adaptive_avg_pool2d(F.conv_transpose2d(p, q, c, 2, 1, (1, 0)) * 0.5, 1)",
    "F.avg_pool2d(F.conv2d(p, k, c, padding=1), 4).sigmoid()",
    "F.avg_pool2d(F.conv_transpose2d(p, q, c, 2, 1) * 3, 2)",
]
KEPT = [
    "(x @ w.T).relu().sum(1)",
    "(x @ w.T).square().sum(1)",
    "(x @ w.T).amax(1)",
    "(x @ w.T).var(1)",
    "((y := x @ w.T) - y.mean(1, keepdim=True)).sum(1)",
    "((y := x @ w.T).sum(1), y)",
    "(x @ w.T - t).sum(1)",
    "(x @ w.T - x.sin() @ w.T).sum(1)",
    "(x @ w.T * t).sum(1)",
    "(x @ w.T / b).sum(1)",
    "(b / (x @ w.T)).sum(1)",
    "(x @ w.T).half().sum(1)",
    "(x @ w.T).sum(1, dtype=torch.bfloat16)",
    "(x.double() @ w.T.double()).float().sum(1)",
    "(x @ w.T).int().sum(1)",
    "(x.int()[:, None] * w.int()).sum(2).sum(1)",
    "(x[:1] @ w.T).sum(1)",
    "(x[:64, :64] @ w[:64, :64].T).sum(1)",
    "(x @ w.T).triu().sum(1)",
    "x @ (w.T @ v)",
    "(x[:, :64] @ w[:, :64].T).cumsum(1)",
    "F.batch_norm(F.conv2d(p, k), None, None, training=True).mean((2, 3))",
]


def terms(definitions, sizes):
    return sum(sizes.count(d.scope) for d in definitions if d.body.op == "reduce")


@pytest.fixture
def at_any_size(monkeypatch):
    """Counts terms alone, so that the rules fire on tensors that an interpreter can take."""
    monkeypatch.setattr(simplify, "work", terms)
    monkeypatch.setattr(simplify, "GAIN", 1)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def function_of(*texts):
    return from_source(SMALL, [], texts)


def drawn(dtype=torch.float32, device="cpu"):
    return [torch.randn(shape, device=device).to(dtype) for shape in SMALL.values()]


def rewritten(backend):
    return [region for region in backend.regions if region.why in HOW]


class Drawn(BaseException):
    pass


def planned(text, grad=False, **options):
    """The backend once it has drawn the regions of a large call. No memory is touched."""
    backend = Backend(Options(**{"rest": "aten", **options}), for_gpu=True)

    def stop(module, inputs):
        backend(module, inputs)
        raise Drawn

    torch.compiler.reset()
    inputs = [torch.empty(()).expand(shape).requires_grad_(grad) for shape in LARGE.values()]
    with contextlib.suppress(Drawn):
        torch.compile(function_of(text), backend=stop, dynamic=False)(*inputs)
    return backend


def some_slow(texts, every):
    return [pytest.param(text, marks=[slow] * (n % every > 0)) for n, text in enumerate(texts)]


@pytest.mark.parametrize("text", some_slow([*PRODUCTS, *CONVOLUTIONS], 2))
def test_a_large_call_sums_far_fewer_terms(text, monkeypatch):
    counts, run = [], simplify.Simplifier.run

    def counted(self):
        required = list(self._readers)
        counts.append(terms(closure(self.definitions, required), self.sizes))
        why = run(self)
        counts.append(terms(closure(self.definitions, required), self.sizes))
        return why

    monkeypatch.setattr(simplify.Simplifier, "run", counted)
    assert rewritten(planned(text))
    before, after = counts
    assert 3 * after < before


@pytest.mark.parametrize("text", KEPT)
def test_what_would_not_pay_or_would_change_the_numbers_is_kept(text):
    assert not rewritten(planned(text))


@pytest.mark.parametrize("how", [{"grad": True}, {"emitter": "torch"}, {"leave": ["sums"]}])
def test_the_family_is_gated(how):
    assert not rewritten(planned(PRODUCTS[0], **how))


@pytest.mark.parametrize("text", some_slow([*PRODUCTS, *CONVOLUTIONS], 2))
def test_values(text, device, at_any_size):
    faults, backend = faults_of(function_of(text), [drawn(device=device)], [text], ROUTES)
    assert not faults and rewritten(backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_of_16_bit_operands_are_kept_in_float32(dtype, device, at_any_size):
    """The summed weights exceed float16's range, though no result does."""
    x, w = (torch.rand(37, 19, device=device) / 1000), torch.rand(150, 19, device=device) * 2000
    backend = assert_like_eager(
        lambda x, w: (x @ w.T).mean(1), x.to(dtype), w.to(dtype), narrowest=dtype, emitter="triton"
    )
    assert rewritten(backend)


def test_new_sizes_strides_and_weights(at_any_size):
    def model(x, w, b):
        return F.avg_pool1d(F.linear(x, w, b), 8), F.linear(x, w, b).mean(0)

    fast, backend = compiled(model, "triton", dynamic=True)
    for rows, depth, columns in [(37, 19, 50), (21, 30, 67), (21, 30, 67), (1, 5, 8), (4, 0, 16)]:
        x, w = torch.randn(depth, rows).T, torch.randn(columns, 2 * depth)[:, ::2]
        assert_like_eager(model, x, w, torch.randn(columns), fast=fast, narrowest=torch.float32)
    assert len(rewritten(backend)) >= 2


def test_a_region_agrees_with_the_nodes_that_it_replaces(at_any_size):
    def model(x, w, b):
        turned = (w * 2).T.contiguous()
        return (x @ turned + b).sum(1), turned

    fast, backend = compiled(model, "triton")
    calls = []
    with watch_regions(lambda region, args: calls.append((region, args))):
        fast(*drawn()[:3])
    assert rewritten(backend)
    for region, args in calls:
        torch.testing.assert_close(region(*args), region.reference(*args), atol=1e-4, rtol=1e-4)


def test_a_weight_that_changes_later_is_read_in_time(at_any_size):
    def model(x, w):
        total = (x @ w.T).sum(1)
        w.mul_(2)
        return total + (x @ w.T).mean(1)

    backend = assert_like_eager(model, *drawn()[:2], narrowest=torch.float32, emitter="triton")
    assert len(rewritten(backend)) == 2


@pytest.mark.parametrize("text", some_slow([*PRODUCTS, *CONVOLUTIONS], 3))
def test_what_is_not_finite_spoils_the_same_results(text, at_any_size):
    text = text.removesuffix(".tanh()").removesuffix(".sigmoid()").removesuffix(".softmax(1)")
    function, rng = function_of(text), random.Random(0)
    fast, backend = compiled(function, "triton")
    for n, name in enumerate(SMALL):
        # PyTorch's own convolutions differ on whether a weight meets the padding.
        used = name not in "kq" and re.search(rf"\b{name}\b", text)
        for value in (torch.nan, torch.inf) if used else ():
            inputs = drawn()
            inputs[n].view(-1)[rng.randrange(inputs[n].numel())] = value
            (got,), (eager,) = fast(*inputs), function(*inputs)
            assert torch.equal(got.isfinite(), eager.isfinite()), (name, value)
            finite = eager.isfinite()
            torch.testing.assert_close(got[finite], eager[finite], atol=2e-3, rtol=1e-3)
            reroute(backend, "torch")


@slow
def test_windows_are_summed_in_one_reading_of_whole_vectors(binaries, tmp_path):  # noqa: F811
    def model(x, w):
        return F.conv3d(x, w, padding=1).mean(2)

    inputs = [torch.empty(8, 16, 32, 64, 64), torch.empty(64, 16, 3, 3, 3)]
    (listing,) = list_model(model, inputs, named("h100"))
    first, *_, last = listing.kernels
    assert first.source.count("tl.load") == 1 and "a convolution" in last.why
    assert "ld.global.v4" in next(iter(binaries)).asm["ptx"]
    assert max(spilled_bytes(binary, tmp_path) for binary in binaries) <= 32


def random_sum(rng):
    """A product, a few steps that are affine or not, and a sum."""
    stride, pad, gap = rng.randint(1, 3), rng.randint(0, 2), rng.randint(1, 2)
    text = rng.choice([
        "F.linear(s, w, b)[:, None]", "(s @ w.T)[None]", "F.conv2d(p, g, None, 1, 1, 1, 5)",
        f"F.conv2d(p, k, c, {stride}, {pad}, {gap})", f"F.conv2d(p, k, None, (1, {stride}), {pad})",
        f"F.conv_transpose2d(p, q, c, {stride}, {pad}, {stride - 1}, 1, {gap})",
    ])  # fmt: skip
    steps = [
        "({} * 0.3)", "(2 - {})", "({} / d[0].exp())", "{}.flip(-1)", "{}[..., 1:, :]", "{}.mT",
        "{}[..., ::2]", "F.pad({}, (1, 3))", "F.pad({}, (0, 1, 2, 0), value=1.5)", "{}.tril(9)",
        "{}.repeat_interleave(2, -1)", "{}.roll(2, -2)", "{}.mean(0, keepdim=True)", "{}.tanh()",
        "F.avg_pool2d({}, 2, ceil_mode=True)", "F.avg_pool2d({}, 3, 2, 1)", "{}.flatten(2)[None]",
    ]  # fmt: skip
    for step in rng.sample(steps, rng.randint(0, 3)):
        text = step.format(text)
    dims = rng.sample(range(4), rng.randint(1, 3))
    return rng.choice([
        f"{text}.sum({dims})", f"{text}.mean({dims}, keepdim=True)",
        f"F.avg_pool2d({text}, 2, 2, 1)", f"F.avg_pool2d({text}, (1, 2))",
        f"F.adaptive_avg_pool2d({text}, (2, 3))",
    ])  # fmt: skip


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=slow)])
def test_random_programs(seed, at_any_size):
    rng = random.Random(seed)
    texts = [random_sum(rng) for _ in range(4)]
    faults, backend = faults_of(function_of(*texts), [drawn()], texts, ROUTES)
    assert not faults and rewritten(backend)
