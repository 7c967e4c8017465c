"""Moves loads to the start of their block, for a kernel whose time is the latency of memory.

    for j: total += dot(a[i, j], b[j, k])          t = fetch(c[i, k])
    y[i, k] = total + c[i, k]                ->    for j: total += dot(a[i, j], b[j, k])
                                                   y[i, k] = total + t

They then wait together, at the price of registers, which a kernel of few blocks has to spare.
"""

import dataclasses
from collections.abc import Sequence

from warpsmith.compiler.ir.nodes import Expr, find
from warpsmith.compiler.schedule.tiles import Kernel, Let, Loop, Statement, exprs_of, fetched


def loads_first(kernel: Kernel) -> Kernel:
    written = kernel.written()

    def is_free(load: Expr) -> bool:
        return load.value not in written and not any(at.reads for at in load.args)

    def reordered(body: Sequence[Statement]) -> list[Statement]:
        exprs = [expr for each in body if not isinstance(each, Loop) for expr in exprs_of(each)]
        rest = (
            dataclasses.replace(each, body=tuple(reordered(each.body)))
            if isinstance(each, Loop)
            else each
            for each in body
        )
        return [Let(tuple(map(fetched, filter(is_free, find(exprs, "load"))))), *rest]

    # With the summed axis before the columns, no operand is transposed after its load, and only
    # then does Triton copy it ahead.
    last = kernel.dims(frozenset(kernel.grid))[-1:]
    tiles = dict(sorted(kernel.tiles.items(), key=lambda pair: pair[0] in last))
    return dataclasses.replace(kernel, tiles=tiles, body=reordered(kernel.body), grouped=False)
