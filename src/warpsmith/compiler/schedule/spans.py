"""Solves a mask for the range of positions that it lets through.

It may be made of indices, and of data that does not vary along the axis, such as a row's length.
"""

from typing import NamedTuple

import torch

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import INDEX, Expr, node, postorder

# Stands for the end of the axis, so that a kernel's text does not depend on its length.
END = build.const(2**29)
TAME = 2**40  # data below this can be moved across a comparison without overflow


class Span(NamedTuple):
    """The mask is false outside `low .. high` and true all over `sure_low .. sure_high`."""

    low: Expr
    high: Expr
    sure_low: Expr
    sure_high: Expr

    def __and__(self, other: "Span") -> "Span":
        ops = ("maximum", "minimum") * 2
        return Span(*(build.apply(*parts) for parts in zip(ops, self, other, strict=True)))

    def __or__(self, other: "Span") -> "Span":
        ops = ("minimum", "maximum") * 2
        hull = Span(*(build.apply(*parts) for parts in zip(ops, self, other, strict=True)))
        common = self & other
        touch = build.apply("le", common.sure_low, common.sure_high)
        longer = build.apply("ge", *(build.sub(s.sure_high, s.sure_low) for s in (self, other)))
        sure = (build.where(touch, hull[n], build.where(longer, self[n], other[n])) for n in (2, 3))
        return Span(hull.low, hull.high, *sure)


def _exactly(low: Expr, high: Expr) -> Span:
    return Span(low, high, low, high)


def solve(mask: Expr, axis: Expr, wanted: bool = True) -> Span | None:
    """Where along `axis` the mask equals `wanted`; None if that takes looking at every position."""
    if axis not in mask.axes:
        holds = mask if wanted else build.apply("not", mask)
        return _exactly(build.ZERO, build.where(holds, END, 0))
    if mask.op == "not":
        return solve(mask.args[0], axis, not wanted)
    if mask.op in ("and", "or"):
        a, b = (solve(arg, axis, wanted) for arg in mask.args)
        if a is None or b is None:
            return None
        return a & b if (mask.op == "and") == wanted else a | b
    if mask.op not in ("lt", "le", "eq", "ne"):
        return None
    if not all(map(index.is_index, mask.args)):
        return _solve_with_data(mask, axis, wanted)
    left, right = mask.args
    if mask.op in ("eq", "ne"):
        both = build.mul(build.apply("le", left, right), build.apply("le", right, left))
        return solve(both, axis, wanted == (mask.op == "eq"))
    slack = build.sub(build.sub(right, left), int(mask.op == "lt"))
    return _nonnegative(slack if wanted else build.sub(-1, slack), axis)


def _solve_with_data(test: Expr, axis: Expr, wanted: bool) -> Span | None:
    """Solve with an unknown integer in the place of each piece of data."""
    sides = test.args
    if (narrow := build.cast(axis, torch.int32)) in sides:
        sides = tuple(axis if side is narrow else build.cast(side, INDEX) for side in sides)
    parts = postorder(sides, lambda e: axis in e.axes and e.op != "load")
    data = [e for e in parts if e.reads and axis not in e.axes]
    if any(e.dtype != INDEX for e in (*sides, *data)):
        return None
    unknowns = {e: node("unknown", (), INDEX, n) for n, e in enumerate(data)}
    left, right = build.replace(sides, unknowns)
    if left.reads or right.reads:
        return None
    if (span := solve(build.apply(test.op, left, right), axis, wanted)) is None:
        return None
    ends = build.replace(span, {unknown: e for e, unknown in unknowns.items()})
    wide = [e for e in data if e.op != "cast" or e.args[0].dtype.is_floating_point]
    tame = build.every(
        build.mul(build.apply("lt", -TAME, e), build.apply("lt", e, TAME)) for e in wide
    )
    anywhere = (build.ZERO, END, build.ZERO, build.ZERO)
    return Span(*(build.where(tame, *pair) for pair in zip(ends, anywhere, strict=True)))


def _nonnegative(value: Expr, axis: Expr) -> Span | None:
    moving = [(part, c) for part, c in index.linear(value).items() if part and axis in part.axes]
    if not moving:
        return solve(build.apply("ge", value, 0), axis)
    if len(moving) > 1 or moving[0][1].op != "const":
        return None
    part, slope = moving[0][0], moving[0][1].value
    rest = build.sub(value, build.mul(part, slope))
    edge = build.apply("floordiv", rest, abs(slope))  # part >= -edge, or part <= edge
    if part is axis:
        if slope > 0:
            return _exactly(build.apply("neg", edge), END)
        return _exactly(build.ZERO, build.add(edge, 1))
    inner = part.args[0]
    if part.op == "abs" and slope < 0:
        below, above = (_nonnegative(op(edge, inner), axis) for op in (build.sub, build.add))
        return None if below is None or above is None else below & above
    if part.op == "floordiv" and part.args[1].on_host and index.less(build.ZERO, part.args[1]):
        step = part.args[1]
        if slope > 0:
            return _nonnegative(build.add(inner, build.mul(edge, step)), axis)
        return _nonnegative(
            build.sub(build.mul(build.add(edge, 1), step), build.add(inner, 1)), axis
        )
    return None
