"""Keeps the GPU full while a few long rows are normalised by statistics that were split.

A kernel that merges a row's pieces has one block for the row. Were it to go over the row too, the
split would be undone there, so that is left to a kernel after it.
"""

from collections.abc import Callable

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find, postorder
from warpsmith.compiler.schedule.axes import temporary
from warpsmith.compiler.schedule.fuse import Fused, split_axes
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes

LONG_ROW = 256
LEAST_WORK = 2**17  # elements; fewer are not worth a launch


def apart_from_rows(
    merge: Fused, rows: frozenset[Expr], sizes: Sizes, scratch: Callable[[str], str]
) -> list[Fused]:
    """The merge as it is, or the statistics of the `rows` and then all that is longer."""
    first: dict[Expr, Expr] = {}
    second: dict[Expr, Expr] = {}
    for target, value in zip(merge.targets, merge.values, strict=True):
        (first if target.axes <= rows else second)[target] = value
    exprs = postorder(list(second.values()), lambda e: not e.axes <= rows)
    statistics = [e for e in exprs if e.axes <= rows and find([e], "reduce")]
    later = [e for e in exprs if e.op == "reduce" and not e.axes <= rows]
    work = sizes.count(merge.axes) * max((sizes(r.args[0]) for r in later), default=1)
    small = work < max(LEAST_WORK, LONG_ROW * sizes.count(rows))
    if small or sizes.exact or not statistics or any(map(as_product, later)):
        return [merge]
    table = {}
    for expr in statistics:
        axes = [axis for axis in merge.axes if axis in expr.axes]
        table[expr] = temporary(scratch("statistic"), axes, expr.dtype)
    first |= {load: expr for expr, load in table.items()}
    values = build.replace(list(second.values()), table)
    kept = tuple(axis for axis in merge.axes if axis in rows)
    return [
        Fused(kept, tuple(first), tuple(first.values()), merge.sources),
        split_axes(Fused(merge.axes, tuple(second), tuple(values), merge.sources), sizes),
    ]
