"""Programs for the Hopper emitter at sizes that fill no tile, and a way to run each schedule."""

import dataclasses
import itertools
import math
from unittest import mock

import operand_programs as operands
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import warpsmith
from warpsmith.compiler import generate, planning
from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.schedule import summaries
from warpsmith.compiler.schedule.space import Candidates
from warpsmith.compiler.schedule.tiling import Shape
from warpsmith.programs import workloads as w

BF16, F16 = torch.bfloat16, torch.float16
LABELS = itertools.count()

FEW = dataclasses.replace(planning.CATALOGUE["h100"], processors=2)  # so that items take turns


def with_pipeline(**changes):
    """Picks the first schedule, with other values for its own fields, its shape's or pipeline's."""

    def changed(record):
        names = {field.name for field in dataclasses.fields(record)}
        own = {name: value for name, value in changes.items() if name in names}
        if isinstance(record, Shape):
            own.pop("stages", None)
        return dataclasses.replace(record, **own)

    def choose(found):
        parts = {"shape": changed(found[0].shape), "pipeline": changed(found[0].pipeline)}
        return dataclasses.replace(changed(found[0]), **parts)

    return choose


def piped(function, inputs, choose=lambda found: found[0], dynamic=False, training=False):
    """The function compiled under one of the Hopper emitter's schedules, and its kernels."""
    original = generate.Generator.candidates

    def candidates(self, fused, may_split=True):
        found = original(self, fused, may_split)
        if found.promising[0].pipeline is None:
            return found
        return Candidates([choose(found.promising)], found.last_resort)

    # Regions with equal options share their plans; the label keeps the schedules apart.
    options = Options(rest="aten", emitter="hopper", choices={"label": next(LABELS)})
    backend = Backend(options)
    fast = torch.compile(function, backend=backend, dynamic=dynamic)

    def run(*args, then=lambda results: results):
        with (
            torch.set_grad_enabled(training and torch.is_grad_enabled()),
            mock.patch.object(generate.Generator, "candidates", candidates),
            mock.patch.dict(planning.CATALOGUE, h100=FEW),
            mock.patch.object(summaries, "PARTS", 4),
        ):
            return then(fast(*args))

    def backward(results):
        results = [y for y in pytree.tree_leaves(results) if y.requires_grad]
        if results:
            torch.autograd.backward(results, [torch.ones_like(y) for y in results])

    run(
        *(x.detach().requires_grad_(training and x.is_floating_point()) for x in inputs),
        then=backward,
    )
    kernels = [kernel for region in backend.regions for kernel in region.kernels()]
    reasons = [kernel.fallback for kernel in kernels if kernel.fallback]
    assert not reasons, reasons
    assert "hopper" in [kernel.emitter for kernel in kernels]
    return run, kernels


def assert_right(function, run, inputs, **how):
    verdict = warpsmith.verify(function, run, tuple(inputs), **{"draws": 0} | how)
    assert verdict, verdict.reason


def heads(device, rows=150, keys=150, width=64, dtype=BF16, count=2, shared=1):
    shapes = ((count, rows), (count // shared, keys), (count // shared, keys))
    return [torch.randn(1, *shape, width, device=device).to(dtype) for shape in shapes]


def matrices(device, *shapes, dtype=BF16):
    return [(torch.randn(s, device=device) / math.sqrt(s[-1]) ** 0.5).to(dtype) for s in shapes]


def masked(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


def biased(q, k, v, bias):
    return (q @ k.mT * 0.125 + bias).softmax(-1) @ v


def rotated(q, k, v, angle):
    def turn(x):
        return x * angle.cos() + x.flip(-1) * angle.sin()

    return w.causal(turn(q), turn(k), v)


def tokens_first(q, k, v):
    return w.causal(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2).flatten(2)


def latent(q, kv):
    return (q @ kv.mT * 0.125).softmax(-1) @ kv


def two_values(q, k, v):
    weights = torch.sigmoid(q @ k.mT * 0.125)
    return weights @ v + (weights * weights) @ k


def with_statistics(q, k, v):
    scores = (q @ k.mT * 0.125).float()
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)


def distances(x, y):
    x, y, product = x.float(), y.float(), (x @ y.T).float()
    return (x.square().sum(-1)[:, None] + y.square().sum(-1) - 2 * product).amin(-1)


def dense(x, weight, bias, residual):
    return F.gelu(x @ weight + bias) + residual


def normed_dense(x, weight):
    return torch.relu((x * 2 + 1) @ weight.T).T.contiguous()


def _mask(device, rows, keys):
    return torch.rand(rows, keys, device=device) < torch.linspace(0.9, 0.1, keys, device=device)


def _operand(name, **changes):
    function, make = operands.PROGRAMS[name]
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1, "length": 200, "width": 64, "document": 70}
    return function, lambda d: make(operands.Case(d, **sizes | changes))


PROGRAMS = {
    "plain": (w.attention, lambda d: heads(d, 130, 300)),
    "filled": (w.attention, lambda d: heads(d, 128, 256, 128, F16, count=1)),
    "causal": (w.causal, lambda d: heads(d, 333, 333, 128)),
    "head_32": (w.causal, lambda d: heads(d, 200, 200, 32)),
    "head_80": (w.causal, lambda d: heads(d, width=80, dtype=F16)),
    "head_20": (w.attention, lambda d: heads(d, width=20)),
    "head_256": (w.causal, lambda d: heads(d, width=256, count=1)),
    "head_320": (w.attention, lambda d: heads(d, 70, 130, width=320, count=1)),
    "softcap": (w.softcap_gqa, lambda d: heads(d, count=4, shared=2)),
    "alibi": (w.alibi, heads),
    "window": (w.window_sinks, lambda d: [*heads(d, 700, 700, count=1), *matrices(d, (1,))]),
    "decode": (w.decode_gqa, lambda d: heads(d, 1, 2100, count=8, shared=8)),
    "gated": (
        w.gated_pair_bias,
        lambda d: matrices(d, *[(3, 1, 136, 32)] * 3, (1, 136, 136), (3, 1, 136, 32)),
    ),
    "odd_bias": (biased, lambda d: [*heads(d, 75, 141), *matrices(d, (75, 141))]),
    "turned_bias": (biased, lambda d: [*heads(d, 72, 141), matrices(d, (141, 72))[0].T]),
    "key_bias": (biased, lambda d: [*heads(d), *matrices(d, (150,))]),
    "mask": (masked, lambda d: [*heads(d, 100, 272), _mask(d, 100, 272)]),
    "rotated": (rotated, lambda d: [*heads(d), *matrices(d, (150, 64))]),
    "rotated_256": (rotated, lambda d: [*heads(d, 70, 70, 256, count=1), *matrices(d, (70, 256))]),
    "tokens_first": (tokens_first, lambda d: heads(d, 2, 2, count=150)),
    "latent": (latent, lambda d: heads(d, 70, 200, count=1)[:2]),
    "two_values": (two_values, heads),
    "statistics": (with_statistics, heads),
    "loss": (
        w.linear_cross_entropy,
        lambda d: [*matrices(d, (70, 328), (2100, 328)), torch.randint(2100, (70,), device=d)],
    ),
    "contrastive": (w.contrastive, lambda d: matrices(d, (300, 328), (300, 328))),
    "distances": (distances, lambda d: matrices(d, (200, 40), (300, 40))),
    "swiglu": (w.swiglu, lambda d: matrices(d, (150, 200), (280, 200), (280, 200))),
    "dense": (dense, lambda d: matrices(d, (150, 200), (200, 280), (280,), (150, 280), dtype=F16)),
    "computed_left": (normed_dense, lambda d: matrices(d, (152, 200), (70, 200))),
    "paged": _operand("paged_causal", page=16, width=128),
    "long_pages": _operand("paged_chunk", page=256, length=512),
    "fp8": _operand("fp8_row_scales"),
    "fp8_cache": _operand("fp8_cache_prefill"),
    "fp8_linear": _operand("fp8_linear", heads=5),
    "packed": _operand("packed_causal", length=400),
}
