"""Gives each dimension of a pooling window its own reduction, or unrolls it.

Windows that overlap stay reductions, one inside another, so that neighbours share the results of
their rows (`window_unroll.py`). Others become elementwise work. Where they are a kernel's only
reductions, their contiguous dimension stays one: a tile's loads then lie side by side.
"""

import functools
from collections.abc import Sequence

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import WINDOW, Expr, find
from warpsmith.compiler.schedule.axes import written_out
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.windows import MOST_TAPS, has_window, stride_along, taken_apart


def arrange_windows(values: Sequence[Expr], sizes: Sizes) -> list[Expr]:
    reductions = find(values, "reduce")
    if all(reduction.value[1] != WINDOW for reduction in reductions):
        return list(values)
    overlap = has_window(values, sizes)

    def arranged(expr: Expr) -> Expr | None:
        if expr.op != "reduce" or expr.value[1] != WINDOW:
            return None
        kind, (axes, term) = expr.value[0], taken_apart([expr.args[0]], expr.args[1])
        largest = sizes.largest(find([term], "load"))
        steps = {axis: stride_along(axis, largest, sizes) if largest else 0 for axis in axes}
        kept, copies = [], 1
        for axis in sorted(axes, key=steps.__getitem__):
            short = axis.extent.op == "const" and copies * sizes(axis) <= MOST_TAPS
            if overlap or not short or (len(reductions) == 1 and steps[axis] == 1):
                kept.append(axis)
                continue
            term = written_out(kind, axis, term)
            copies *= sizes(axis)
        return functools.reduce(lambda t, axis: build.reduce(kind, axis, t, WINDOW), kept, term)

    return build.rewrite(values, arranged)
