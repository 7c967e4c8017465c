"""Joins elementwise kernels to one that sums the same short rows, so that these are read once.

    u[i, d] = f(x[i, d], g[i, d])
    v[i, d] = h(x[i, d], y[i, d])
    s[i]    = sum[d](u[i, d] * y[i, d])      one block of rows serves all three

A gradient starts this way where something follows a fold, as a gate does attention.
"""

from collections.abc import Sequence

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find
from warpsmith.compiler.schedule.fuse import Fused, join_all, nests, read_back
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.traits import TILE
from warpsmith.compiler.schedule.windows import has_window


def join_row_work(stages: Sequence[Fused], sizes: Sizes) -> list[Fused]:
    def joined(first: Fused, second: Fused) -> Fused | None:
        if first.feeds(second):
            return _joined(first, second, sizes)
        return _joined(first, second, sizes) or _joined(second, first, sizes)

    return join_all(stages, joined)


def _summed_axis(stage: Fused, sizes: Sizes) -> Expr | None:
    """The one axis that the stage reduces, if that is short and there is no product."""
    reductions = find(stage.values, "reduce")
    axes = {reduction.args[0] for reduction in reductions}
    if len(axes) != 1 or any(as_product(r) or nests(r) for r in reductions):
        return None
    (axis,) = axes
    rows = {reduction.axes for reduction in reductions}
    others = set(stage.axes).difference(*rows)
    alike = len(rows) == 1 and all(other.extent is axis.extent for other in others)
    return axis if alike and sizes(axis) <= TILE else None


def _joined(elements: Fused, rows: Fused, sizes: Sizes) -> Fused | None:
    """`rows` may read what `elements` writes, but not the other way round."""
    summed = _summed_axis(rows, sizes)
    if summed is None or find(elements.values, "reduce") or elements.columns or rows.columns:
        return None
    if has_window([*elements.values, *rows.values], sizes):
        return None
    own = [axis for axis in rows.axes if axis in find(rows.values, "reduce")[0].axes]
    column = next((a for a in rows.axes if a not in own), build.axis("column", summed.extent))
    table = _matched(elements, find(rows.values, "load"), {*own, summed})
    if table is None or len(rows.axes) > len(own) + 1:
        return None
    moved = elements.substitute({a: column if b is summed else b for a, b in table.items()}, ())
    accesses = [*moved.targets, *find(moved.values, "load")]
    steps = (sizes.steps(x).get(column, build.ONE) for x in accesses)
    if any(step is not build.ONE for step in steps):
        return None  # a block of rows would not read whole lines of memory
    stored = {}
    for target, value in zip(moved.targets, moved.values, strict=True):
        if (kept := read_back(target, value)) is not None:
            stored[target] = kept
            along = build.substitute_all([target, kept], {column: summed})
            stored[along[0]] = along[1]
    values = (*moved.values, *build.replace(rows.values, stored))
    sources = tuple(dict.fromkeys(elements.sources + rows.sources))
    both = Fused((*own, column), moved.targets + rows.targets, values, sources)
    return None if moved.feeds(both) else both


def _matched(elements: Fused, loads: Sequence[Expr], axes: set[Expr]) -> dict[Expr, Expr] | None:
    """The renaming to `axes` under which `elements` touches the same as one of `loads`."""
    for access in (*elements.targets, *find(elements.values, "load")):
        for load in (load for load in loads if load.value == access.value):
            pairs = zip(access.args, load.args, strict=True)
            table = {a: b for a, b in pairs if a in elements.axes and b in axes}
            onto = len(table) == len(elements.axes) == len(axes) and set(table.values()) == axes
            alike = all(a.extent is b.extent for a, b in table.items())
            if onto and alike and build.substitute(access, table) is load:
                return table
    return None
