"""Prepares windows for the `torch` emitter, whose tiles are fast only as slices of a tensor.

Y[i] = sum[k](where(0 <= i + k - 1 < n, X[i + k - 1], 0) * W[k])

P[j] = where(0 <= j - 1 < n, X[j - 1], 0)
Y[i] = P[i] * W[0] + P[i + 1] * W[1] + P[i + 2] * W[2]
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr, Tensor, find
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.window_unroll import unroll_short_sums
from warpsmith.compiler.schedule.windows import taken_apart


def padded_ahead(fused: Fused, sizes: Sizes, scratch: Callable[[str], str]) -> list[Fused]:
    """A padded copy of each tensor that is read past its ends, and last the work itself."""
    values = unroll_short_sums(build.rewrite(fused.values, _nested), sizes)
    reads = defaultdict(list)
    for load in find(values, "load"):
        reads[load.value].append(load)
    copies: list[Fused] = []
    table: dict[Expr, Expr] = {}
    for tensor, loads in reads.items():
        if all(all(map(sizes.within, load.args, tensor.shape)) for load in loads):
            continue
        dims = zip(tensor.shape, *(load.args for load in loads), strict=True)
        reaches = [reach for n, *at in dims if (reach := _reach(at, n, sizes))]
        count = sizes.count(extent for _, extent in reaches)
        if len(reaches) < len(tensor.shape) or count > 4 * sizes.count(tensor.shape) + 2**16:
            table |= {load: _or_zero(load) for load in loads}
            continue
        firsts, shape = zip(*reaches, strict=True)
        copy = Tensor(scratch("padded"), shape, loads[0].dtype)
        axes = tuple(build.axis(f"i{n}", extent) for n, extent in enumerate(shape))
        element = _or_zero(build.load(tensor, [*map(build.add, axes, firsts)]))
        copies.append(Fused(axes, (build.load(copy, axes),), (element,), fused.sources))
        table |= {load: build.load(copy, [*map(build.sub, load.args, firsts)]) for load in loads}
    return [*copies, dataclasses.replace(fused, values=tuple(build.replace(values, table)))]


def _nested(expr: Expr) -> Expr | None:
    """A sum over several dimensions at once, as a sum for each."""
    if expr.op != "reduce" or expr.value[0] != "sum":
        return None
    axes, term = taken_apart([expr.args[0]], expr.args[1])
    if len(axes) == 1:
        return None
    ordered = sorted(axes, key=lambda axis: axis.value, reverse=True)
    return functools.reduce(lambda inner, axis: build.reduce("sum", axis, inner), ordered, term)


def _or_zero(load: Expr) -> Expr:
    return build.where(build.every(map(build.in_range, load.args, load.value.shape)), load, 0)


def _reach(indices: Sequence[Expr], extent: Expr, sizes: Sizes) -> tuple[Expr, Expr] | None:
    """The first position and the length of a range that holds a dimension and these indices."""
    first, last = build.ZERO, build.sub(extent, 1)
    for at in dict.fromkeys(indices):
        low, high = index.bounds(index.poly(at)) if index.is_index(at) else (None, None)
        if low is None or high is None:
            return None
        first, last = _outer("le", first, low, sizes), _outer("ge", last, high, sizes)
    return first, build.add(build.sub(last, first), 1)


def _outer(beyond: str, end: Expr, bound: index.Poly, sizes: Sizes) -> Expr:
    rival = index.from_poly(bound)
    if sizes.holds(build.apply(beyond, end, rival)):
        return end
    sizes.holds(build.apply(beyond, rival, end))
    return rival
