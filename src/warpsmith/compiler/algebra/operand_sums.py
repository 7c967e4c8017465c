"""Sums one operand over one axis, into a stored tensor that is as small as its indices allow.

sum[o] where(0 <= p + q < H, x[p + q, o + k], 0)
    ->  where(0 <= p + q < H, s[p + q, k], 0)    with    s[h, k] = sum[o] x[h, o + k]
"""

from collections.abc import Sequence

from warpsmith.compiler.algebra.draft import Draft, axes_in, conjuncts
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr
from warpsmith.compiler.ir.shapes import flat_position, unflatten

FEW_WINDOWS = 8  # so many long windows of one row are summed in one reading of it


def summed(draft: Draft, axis: Expr, tests: Sequence[Expr], value: Expr) -> Expr:
    """The sum of `value` over the places along `axis` where all the tests hold."""
    tests = list(tests)
    while value.op == "where" and build.is_const(value.args[2], 0):
        tests, value = tests + conjuncts(value.args[0]), value.args[1]
    inner = [test for test in tests if axis in test.axes]
    outer = build.every(test for test in tests if axis not in test.axes)
    if inner or axis in value.axes:
        total = _stored_sum(draft, axis, inner, value)
    else:
        total = build.mul(value, build.cast(axis.extent, value.dtype))
    return build.where(outer, total, 0)


def _stored_sum(draft: Draft, axis: Expr, tests: list[Expr], value: Expr) -> Expr:
    value, places = _with_own_axes(draft, axis, tests, value)
    if copy := draft.copy_behind(value):
        # Sum what was copied, and lay the result out as the copy was.
        total = summed(draft, axis, tests, draft.without_views(copy.at(value.args)))
    else:
        term = build.where(build.every(tests), value, 0)
        total = _windows(draft, axis, tests, value) or build.reduce("sum", axis, term)
    axes = [a for a in axes_in([value, *tests]) if a in total.axes]
    return build.load(draft.store(total, axes), [places.get(a, a) for a in axes])


def _with_own_axes(
    draft: Draft, axis: Expr, tests: list[Expr], value: Expr
) -> tuple[Expr, dict[Expr, Expr]]:
    """Give an index such as `p + q` one axis. Also returns what each new axis stands for."""
    if value.op != "load":
        return value, {}
    indices, places = list(value.args), {}
    for dim, (at, extent) in enumerate(zip(value.args, value.value.shape, strict=True)):
        others = (axis, *tests, *value.args[:dim], *value.args[dim + 1 :])
        alone = not at.reads and all(at.axes.isdisjoint(other.axes) for other in others)
        if alone and draft.sizes(extent) < draft.sizes.count(at.axes):
            indices[dim] = draft.axis(extent)
            places[indices[dim]] = at
    return build.load(value.value, indices), places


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
