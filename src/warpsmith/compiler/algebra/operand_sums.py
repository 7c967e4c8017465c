"""Sums one operand over one axis, into a stored tensor that is as small as its indices allow.

sum[o] where(0 <= p + q < H, x[p + q, o + k], 0)
    ->  where(0 <= p + q < H, s[p + q, k], 0)    with    s[h, k] = sum[o] x[h, o + k]
"""

from collections.abc import Sequence

from warpsmith.compiler.algebra.draft import Draft, axes_in, conjuncts, part_with, span_of, unmasked
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr
from warpsmith.compiler.ir.shapes import flat_position, unflatten

FEW_WINDOWS = 8  # so many long windows of one row are summed in one reading of it


def summed(draft: Draft, axis: Expr, tests: Sequence[Expr], value: Expr) -> Expr:
    """The sum of `value` over the places along `axis` where all the tests hold."""
    own, value = unmasked(value)
    tests = [*tests, *own]
    inner = [test for test in tests if axis in test.axes]
    outer = build.every(test for test in tests if axis not in test.axes)
    if inner or axis in value.axes:
        total = _stored_sum(draft, axis, inner, value)
    else:
        total = build.mul(value, build.cast(axis.extent, value.dtype))
    return build.where(outer, total, 0)


def _stored_sum(draft: Draft, axis: Expr, tests: list[Expr], value: Expr) -> Expr:
    places: dict[Expr, Expr] = {}
    plain = value.op == "load" and not any(at.reads for at in value.args)
    # What is added to the axis in an index, such as `p + q`, gets one axis if that is shorter.
    for dim in range(len(value.args)) if plain else ():
        at = value.args[dim]
        start = build.sub(at, part_with(at, [axis]))
        span = span_of(start)
        if all(at.axes.isdisjoint(e.axes) for e in (axis, *tests)):
            span = build.ZERO, value.value.shape[dim]  # beyond that, it is masked further out
        if span and draft.sizes(span[1]) < draft.sizes.count(start.axes):
            own = draft.axis(span[1])
            places[own] = build.sub(start, span[0])
            value, *tests = build.replace(
                [value, *tests], {at: build.add(build.sub(at, places[own]), own)}
            )
    tests = conjuncts(build.every(tests))
    term = build.where(build.every(tests), value, 0)
    total = _windows(draft, axis, tests, value) or build.reduce("sum", axis, term)
    axes = [a for a in axes_in([value, *tests]) if a in total.axes]
    return build.load(draft.store(total, axes), [places.get(a, a) for a in axes])


def _windows(draft: Draft, axis: Expr, tests: list[Expr], value: Expr) -> Expr | None:
    """A few windows that each cover most of a row: a masked sum of the whole row for each."""
    dims = [n for n, at in enumerate(value.args) if axis in at.axes] if value.op == "load" else []
    if len(dims) != 1 or value.args[dims[0]].reads:
        return None
    sizes, place, length = draft.sizes, value.args[dims[0]], value.value.shape[dims[0]]
    step = index.linear(place).get(axis)
    if step is None or step.op != "const" or step.value < 1:
        return None
    start = build.sub(place, build.mul(axis, step))
    taps = [a for a in axes_in([start, *tests]) if a is not axis]
    widths = [tap.extent for tap in taps]
    count = build.product(widths)
    if axis in start.axes or count.op != "const" or not 1 < count.value <= FEW_WINDOWS:
        return None
    # Only terms that are masked may lie outside the row.
    inside = conjuncts(build.in_range(place, length))
    if 2 * sizes(axis) * step.value < sizes(length) or not set(inside) <= set(tests):
        return None
    along = draft.axis(length)
    ahead = build.sub(along, start)
    back = build.apply("floordiv", ahead, step)
    visited = [
        build.in_range(ahead, build.mul(axis.extent, step)),
        build.apply("eq", build.apply("mod", ahead, step), 0),
        *(build.substitute(test, {axis: back}) for test in tests if test not in inside),
    ]
    element = build.load(value.value, [along if at is place else at for at in value.args])
    term = build.where(build.every(visited), element, 0)
    total = None
    for n in range(count.value):
        known = dict(zip(taps, unflatten(build.const(n), widths), strict=True))
        own = build.reduce("sum", along, build.substitute(term, known))
        chosen = build.apply("eq", flat_position(taps, widths), n)
        total = own if total is None else build.where(chosen, own, total)
    return total
