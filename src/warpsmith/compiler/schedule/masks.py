"""Finds a fold's masks, and with them the tiles that can be skipped or run unmasked.

A mask made of indices and each row's bounds is solved. Other data is summarised at run time, by
small kernels that find each row's first and last visible position. Either way the skipped tiles
are run after all unless the kernel can prove that they change nothing (`algebra/ranges.py`).
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import _disable_current_modes

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.check import sample
from warpsmith.compiler.algebra.fold import Fold
from warpsmith.compiler.algebra.ranges import Range, unchanged
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, find, postorder
from warpsmith.compiler.schedule.operands import pages_of
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.spans import Span, solve
from warpsmith.compiler.schedule.summaries import Summaries
from warpsmith.compiler.schedule.witnesses import witness

HIDDEN = -1000.0  # an added value below this is probably a mask; the proof does not rely on it


@dataclass
class Skipping:
    span: Span
    unmasked: dict[Expr, Expr]  # what is known inside the sure span
    proof: Expr  # true where the elements outside the span change nothing
    from_data: bool
    watched: list[Expr]  # the proof needs these states to end up finite in every block
    rows_lighten: bool
    visible: Expr


@dataclass
class _Mask:
    visible: Expr
    neutral: Expr
    unmasked: dict[Expr, Expr]
    hidden: dict[Expr, Expr] = field(default_factory=dict)
    added: Expr | None = None


def plan_skipping(fold: Fold, summaries: Summaries, watch: bool = False) -> Skipping | None:
    masks = [mask for mask in _conditions(fold) if _hides(fold, mask)]
    added = [mask for mask in _added(fold, masks) if _hides(fold, mask)]
    masks += sorted(added, key=lambda mask: summaries.sizes.count(mask.visible.axes))[:1]
    if not masks:
        return None
    spans, hidden, anywhere, earlier = [], {}, {}, len(summaries.kernels)
    for mask in masks:
        if mask.added:
            span, peaks = summaries.of_mask(fold.axis, mask.visible, mask.neutral, mask.added)
            bottom = build.const(-math.inf, mask.added.dtype)
            hidden[mask.added], anywhere[mask.added] = (Range(bottom, peak) for peak in peaks)
            spans.append(span)
        else:
            spans += _spans(mask.visible, fold.axis, summaries)
    span, from_data = functools.reduce(Span.__and__, spans), len(summaries.kernels) > earlier
    rows = frozenset().union(*(state.var.axes for state in fold.states))
    watched: list[Expr] = []

    @functools.cache
    def largest(load: Expr) -> Expr:
        if watch and not any(mask.added for mask in masks):
            total = witness(fold, load, [mask.visible for mask in masks], summaries.sizes)
            if total is not None and all(_hides(fold, mask, load.value) for mask in masks):
                watched.append(total)
                return _greatest(load.value)
        if (pages := pages_of(load, fold.axis)) and pages.rows <= rows:
            return summaries.largest_outside(pages, span)
        return summaries.largest(load.value)

    proofs = [unchanged(fold, m.hidden, hidden if m.added else anywhere, largest) for m in masks]
    unmasked = {expr: value for mask in masks for expr, value in mask.unmasked.items()}
    lighten = _rows_lighten(span, masks[0].visible, fold.axis, summaries.sizes)
    visible = build.every(mask.visible for mask in masks)
    return Skipping(span, unmasked, build.every(proofs), from_data, watched, lighten, visible)


def _rows_lighten(span: Span, visible: Expr, axis: Expr, sizes: Sizes) -> bool:
    """Whether the last row sees less than the first. A stored mask is taken to be causal."""
    width = build.sub(
        build.apply("minimum", span.high, axis.extent), build.apply("maximum", span.low, 0)
    )
    if width.reads:
        loads = (load for load in find([visible], "load") if len(load.args) > 1)
        return any(axis in load.args[-2].axes for load in loads)
    first, last = (
        sizes(build.substitute(width, {row: place(row) for row in width.axes}))
        for place in (lambda row: build.ZERO, lambda row: build.sub(row.extent, 1))
    )
    return last < first


def reads_pages(fold: Fold) -> bool:
    """Whether it walks through a table of pages, of which it reads rows and not single numbers."""
    loads = (load for load in _along(fold) if load.op == "load")
    return any(
        (p := pages_of(load, fold.axis)) and load.axes - p.rows - {fold.axis} for load in loads
    )


def row_condition(fold: Fold) -> Expr | None:
    """A condition without which a whole row adds nothing to any state."""
    tests = set()
    for state in fold.states:
        if state.term.op != "where" or state.term.args[2] is not state.start:
            return None
        tests.add(state.term.args[0])
    return tests.pop() if len(tests) == 1 and all(fold.axis not in t.axes for t in tests) else None


def _spans(visible: Expr, axis: Expr, summaries: Summaries) -> list[Span]:
    """The mask's span is what these have in common. Only what cannot be solved is summarised."""
    parts = {part: solve(part, axis) for part in _conjuncts(visible)}
    solved = [span for span in parts.values() if span]
    rest = build.every(part for part, span in parts.items() if span is None)
    if rest is build.TRUE:
        return solved
    if span := summaries.of_runs(axis, rest):
        return [*solved, span]
    if rest.axes == visible.axes:  # the whole mask costs no more, and gives tighter spans
        rest, solved = visible, []
    return [*solved, summaries.of_mask(axis, rest, rest, None)[0]]


def _conjuncts(mask: Expr) -> list[Expr]:
    if mask.op == "not" and mask.args[0].op == "or":
        return [c for arg in mask.args[0].args for c in _conjuncts(build.apply("not", arg))]
    return [c for arg in mask.args for c in _conjuncts(arg)] if mask.op == "and" else [mask]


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
        scattered = find([test], "xorshift")  # dropout hides no whole tile
        if test.dtype == torch.bool and fold.axis in test.axes and _is_data(test) and not scattered:
            for shows in (True, False):
                visible = test if shows else build.apply("not", test)
                yield _Mask(
                    visible, visible, {test: build.const(shows)}, {test: build.const(not shows)}
                )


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
            yield _Mask(
                visible, build.apply("eq", expr, 0), {expr: build.const(0, expr.dtype)}, added=expr
            )


def _greatest(tensor: Tensor) -> Expr:
    return build.const(torch.finfo(tensor.dtype).max, tensor.dtype)


def _hides(fold: Fold, mask: _Mask, extreme: Tensor | None = None) -> bool:
    """Whether the proof would go through on ordinary data, and any finite `extreme` tensor."""

    def largest(load: Expr) -> Expr:
        return _greatest(load.value) if load.value == extreme else build.const(0.01, load.dtype)

    ranges = {}
    if mask.added:
        ranges[mask.added] = Range(*(build.const(x, mask.added.dtype) for x in (-math.inf, -1e9)))
    try:
        proof = unchanged(fold, mask.hidden, ranges, largest)
    except Unsupported:
        return False

    def ordinary(leaf: Expr) -> torch.Tensor:
        return torch.ones((), dtype=torch.float64 if leaf.dtype.is_floating_point else leaf.dtype)

    with _disable_current_modes(), torch.device("cpu"):
        return bool(sample(proof, {}, ordinary))
