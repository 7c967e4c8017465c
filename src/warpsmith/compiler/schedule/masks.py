"""Finds a fold's masks, and with them the tiles that can be skipped or run unmasked.

A mask made of indices is solved. A mask that is data is summarised at run time, by a small
kernel that finds each row's first and last visible position. Either way the skipped tiles are
run after all unless the kernel can prove that they change nothing (`algebra/ranges.py`).
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import _disable_current_modes

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.check import sample
from warpsmith.compiler.algebra.fold import Fold
from warpsmith.compiler.algebra.ranges import Range, unchanged
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import INDEX, Expr, Tensor, find, postorder
from warpsmith.compiler.ir.shapes import unflatten
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.spans import Span, solve

HIDDEN = -1000.0  # an added value below this is probably a mask; the proof does not rely on it
PARTS = 512


@dataclass
class Skipping:
    span: Span
    unmasked: dict[Expr, Expr]  # what is known inside the sure span
    proof: Expr  # true where the elements outside the span change nothing
    summaries: list[Fused]
    from_data: bool


@dataclass
class _Mask:
    visible: Expr
    neutral: Expr
    unmasked: dict[Expr, Expr]
    hidden: dict[Expr, Expr] = field(default_factory=dict)
    added: Expr | None = None


def plan_skipping(
    fold: Fold, sizes: Sizes, in_parts: bool, scratch: Callable[[str], str]
) -> Skipping | None:
    """`in_parts` spreads the search for a tensor's largest magnitude over many blocks."""
    masks = [mask for mask in _conditions(fold) if _hides(fold, mask)]
    added = [mask for mask in _added(fold, masks) if _hides(fold, mask)]
    masks += sorted(added, key=lambda mask: sizes.count(mask.visible.axes))[:1]
    if not masks:
        return None
    summaries: list[Fused] = []
    spans, hidden, anywhere = [], {}, {}
    for mask in masks:
        span = None if mask.added else solve(mask.visible, fold.axis)
        if span is None:
            summaries.append(_summarise(mask, fold.axis, scratch))
            low, high, sure_high, *peaks = summaries[-1].targets
            span = Span(*(build.cast(end, INDEX) for end in (low, high, low, sure_high)))
            if mask.added:
                bottom = build.const(-math.inf, mask.added.dtype)
                hidden[mask.added], anywhere[mask.added] = (Range(bottom, peak) for peak in peaks)
        spans.append(span)
    from_data = bool(summaries)

    @functools.cache
    def largest(tensor: Tensor) -> Expr:
        summaries.append(_magnitudes(tensor, sizes, in_parts, scratch(f"{tensor.name}_top")))
        (target,) = summaries[-1].targets
        return build.reduce("max", target.args[0], target) if in_parts else target

    proofs = [unchanged(fold, m.hidden, hidden if m.added else anywhere, largest) for m in masks]
    unmasked = {expr: value for mask in masks for expr, value in mask.unmasked.items()}
    return Skipping(functools.reduce(Span.__and__, spans), unmasked, build.every(proofs), summaries, from_data)


def _is_data(expr: Expr) -> bool:
    """True if it can be evaluated apart from the fold."""
    return not find([expr], "reduce", "var", "across", "dot")


def _along(fold: Fold) -> list[Expr]:
    terms = [state.term for state in fold.states]
    nodes = postorder(terms, lambda e: fold.axis in e.axes and e.op != "reduce")
    return [expr for expr in nodes if fold.axis in expr.axes]


def _conditions(fold: Fold) -> Iterator[_Mask]:
    users = (e for e in _along(fold) if e.op in ("where", "cast") and e.dtype.is_floating_point)
    for test in dict.fromkeys(user.args[0] for user in users):
        if test.dtype == torch.bool and fold.axis in test.axes and _is_data(test):
            for shows in (True, False):
                visible = test if shows else build.apply("not", test)
                yield _Mask(visible, visible, {test: build.const(shows)}, {test: build.const(not shows)})


def _added(fold: Fold, found: list[_Mask]) -> Iterator[_Mask]:
    """Float data that is added to what the fold computes."""
    tests = {test for mask in found for test in mask.hidden}
    pending = [arg for e in _along(fold) if e.op == "add" and not _is_data(e) for arg in e.args]
    while pending:
        expr = pending.pop()
        if fold.axis not in expr.axes or not expr.reads or not _is_data(expr):
            continue
        if expr.op in ("add", "round"):
            pending += expr.args
        elif expr.dtype.is_floating_point and tests.isdisjoint(postorder([expr])):
            visible = build.apply("not", build.apply("lt", expr, HIDDEN))
            yield _Mask(visible, build.apply("eq", expr, 0), {expr: build.const(0, expr.dtype)}, added=expr)


def _hides(fold: Fold, mask: _Mask) -> bool:
    """Whether the proof would go through on ordinary data."""
    ranges = {}
    if mask.added:
        ranges[mask.added] = Range(*(build.const(x, mask.added.dtype) for x in (-math.inf, -1e9)))
    try:
        proof = unchanged(fold, mask.hidden, ranges, lambda tensor: build.const(0.01, tensor.dtype))
    except Unsupported:
        return False

    def ordinary(leaf: Expr) -> torch.Tensor:
        return torch.ones((), dtype=torch.float64 if leaf.dtype.is_floating_point else leaf.dtype)

    with _disable_current_modes(), torch.device("cpu"):
        return bool(sample(proof, {}, ordinary))


def _summarise(mask: _Mask, axis: Expr, scratch: Callable[[str], str]) -> Fused:
    position, extent, neutral = (build.cast(x, torch.int32) for x in (axis, axis.extent, mask.neutral))
    low = build.reduce("min", axis, build.where(mask.visible, position, extent))
    high = build.reduce("max", axis, build.where(mask.visible, build.add(position, 1), 0))
    solid = build.apply("eq", build.reduce("sum", axis, neutral), build.sub(high, low))
    values = {"first": low, "end": high, "solid_end": build.where(solid, high, 0)}
    if mask.added:
        values["hidden_top"] = build.reduce("max", axis, build.where(mask.visible, -math.inf, mask.added))
        values["top"] = build.reduce("max", axis, mask.added)
    axes = tuple(sorted(mask.visible.axes - {axis}, key=lambda a: a.value))
    shape = tuple(a.extent for a in axes)
    targets = (build.load(Tensor(scratch(f"mask_{name}"), shape, v.dtype), axes) for name, v in values.items())
    return Fused(axes, tuple(targets), tuple(values.values()))


def _magnitudes(tensor: Tensor, sizes: Sizes, in_parts: bool, name: str) -> Fused:
    """The largest magnitude in a tensor, or in each of its parts; NaN if it holds one."""
    strides = sizes.strides_of(tensor)
    dims = [d for d, stride in enumerate(strides) if stride is not build.ZERO]
    dims.sort(key=lambda d: -sizes(strides[d]))
    shape = [tensor.shape[d] for d in dims]
    axes: tuple[Expr, ...] = ()
    if in_parts:
        chunk = build.mul(build.ceil_div(build.product(shape), PARTS * 16), 16)
        axes, loops = (build.axis("part", build.const(PARTS)),), [build.axis("at", chunk)]
        indices = unflatten(build.add(build.mul(axes[0], chunk), loops[0]), shape)
    else:
        indices = loops = [build.axis(f"at{d}", extent) for d, extent in enumerate(shape)]
    placed = dict(zip(dims, indices, strict=True))
    value = build.apply("abs", build.load(tensor, [placed.get(d, build.ZERO) for d in range(len(strides))]))
    for loop in reversed(loops):
        value = build.reduce("max", loop, value)
    target = Tensor(name, tuple(axis.extent for axis in axes), value.dtype)
    return Fused(axes, (build.load(target, axes),), (value,))
