"""Puts a kernel with windows into one loop nest, and joins kernels that walk the same tensors.

    dX[b,c,i] = sum[k](dY[b,c,i-k] * W[c,k])        kept: c   walked: b, i   a store
    dW[c,k]   = sum[b,i](dY[b,c,i] * X[b,c,i+k])    kept: c   walked: b, i   a total for each k

A thread stays at one value of the *kept* axes, so that it holds their weights and totals in
registers, and visits many values of the *walked* ones.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find, postorder
from warpsmith.compiler.schedule.axes import temporary
from warpsmith.compiler.schedule.fuse import Fused, join_all, outermost_reductions
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.scans import has_scan
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.windows import (
    FEW_TAPS,
    MOST_TAPS,
    NARROW,
    has_window,
    is_window,
    slides_in,
    sliding_axes,
    stride_along,
    taken_apart,
    unrolls,
)


@dataclass(frozen=True)
class Total:
    """A long sum, which threads share. `term` has the nest's axes, and `taps` of its own."""

    reduction: Expr
    term: Expr
    taps: tuple[Expr, ...]
    kept: tuple[Expr, ...]  # what the reduction calls the nest's kept axes
    extents: tuple[Expr, ...]  # its own, of the nest's walked axes


@dataclass(frozen=True)
class Nest:
    """Axes are listed slowest in memory first. `finishing` is the work that reads the totals."""

    kept: tuple[Expr, ...]
    walked: tuple[Expr, ...]
    stores: tuple[tuple[Expr, Expr], ...] = ()
    totals: tuple[Total, ...] = ()
    finishing: tuple[Fused, ...] = ()

    @property
    def axes(self) -> tuple[Expr, ...]:
        return (*self.kept, *self.walked)

    def exprs(self) -> list[Expr]:
        return [*itertools.chain(*self.stores), *(total.term for total in self.totals)]


def has_windows(fused: Fused, sizes: Sizes) -> bool:
    return any(has_window(part.values, sizes) for part in fused.parts())


def nest_of(fused: Fused, sizes: Sizes) -> Nest:
    """Raises Unsupported, with the reason, for a kernel of another kind."""
    first, *others = (nest for part in fused.parts() for nest in _nests(part, sizes))
    for other in others:
        first = _joined(first, other, sizes)
    return first


def _nests(fused: Fused, sizes: Sizes) -> Iterator[Nest]:
    if has_scan(fused.values):
        raise Unsupported("it has a scan")
    outermost = outermost_reductions(fused.values)
    long = [reduction for reduction in outermost if not is_short(reduction)]
    for reduction in long:
        total = _total(reduction, fused, sizes)
        yield dataclasses.replace(total, finishing=(dataclasses.replace(fused, columns=None),))
    if long:
        return
    _check_sums(fused.values, sizes)
    places = sliding_axes(fused.values, sizes) & set(fused.axes)
    inside = [load for reduction in outermost for load in find([reduction], "load")]
    kept = {axis for load in inside if load.axes.isdisjoint(places) for axis in load.axes}
    axes = _in_memory_order(fused.axes, fused.targets[0], sizes)
    yield Nest(
        tuple(axis for axis in axes if axis in kept),
        tuple(axis for axis in axes if axis not in kept),
        tuple(zip(fused.targets, fused.values, strict=True)),
    )


def is_short(reduction: Expr) -> bool:
    count = 1
    while reduction.op == "reduce":
        axis, reduction = reduction.args
        count *= axis.extent.value if axis.extent.op == "const" else MOST_TAPS + 1
    return count <= MOST_TAPS


def _check_sums(exprs: Iterable[Expr], sizes: Sizes) -> None:
    for reduction in find(exprs, "reduce"):
        product = as_product(reduction)
        matrix = product and min(map(sizes.count, product.sides)) > NARROW
        if not unrolls(reduction) or matrix or not is_short(reduction):
            raise Unsupported("a reduction beside its windows is no short sum")


def _total(reduction: Expr, fused: Fused, sizes: Sizes) -> Nest:
    summed: list[Expr] = []
    term = reduction
    while term.op == "reduce" and (not summed or not is_short(term) or _walks(term, summed, sizes)):
        if term.value[0] != "sum" or not term.dtype.is_floating_point:
            raise Unsupported("a reduction beside its windows is no sum")
        summed.append(build.axis(f"s{len(summed)}", term.args[0].extent))
        term = build.substitute(term.args[1], {term.args[0]: summed[-1]})
    summed, term = _trimmed(*taken_apart(summed, term), sizes)
    _check_sums([term], sizes)
    free = [axis for axis in fused.axes if axis in reduction.axes]
    slid = {a for slide in slides_in([term], sizes) for part in slide for a in part.axes}
    taps = [axis for axis in free if axis in slid]
    if any(axis.extent.op != "const" for axis in taps) or sizes.count(taps) > MOST_TAPS:
        taps = []  # too many for one thread, so they are kept like any other axis
    if (largest := sizes.largest(find([term], "load"))) is None:
        raise Unsupported("it sums no tensor")
    kept = _in_memory_order([axis for axis in free if axis not in taps], largest, sizes)
    walked = _in_memory_order(summed, largest, sizes)
    total = Total(reduction, term, tuple(taps), kept, tuple(axis.extent for axis in walked))
    return Nest(kept, walked, totals=(total,))


def _walks(reduction: Expr, summed: Sequence[Expr], sizes: Sizes) -> bool:
    """True for an inner sum that walks: it slides against no axis of the sums around it."""
    axis, term = reduction.args
    pairs = (slide.tap.axes | slide.place.axes for slide in slides_in([term], sizes))
    return all(axes.isdisjoint(summed) for axes in pairs if axis in axes)


def _trimmed(axes: list[Expr], term: Expr, sizes: Sizes) -> tuple[list[Expr], Expr]:
    """End a sum where a factor turns to padding, as the gradient of a slice does."""
    for factor in postorder([term], lambda e: e.op == "mul"):
        test = factor.args[0] if is_mask(factor) else build.TRUE
        if test.op == "lt" and test.args[0] in axes and test.args[1].on_host:
            axis, end = test.args
            if sizes.within(build.sub(end, 1), axis.extent):
                short = build.axis(axis.value, end)
                axes = [short if other is axis else other for other in axes]
                return _trimmed(axes, build.substitute(term, {axis: short}), sizes)
    return axes, term


def is_mask(expr: Expr) -> bool:
    return expr.op == "where" and not expr.args[0].reads and build.is_const(expr.args[2], 0)


def _in_memory_order(axes: Iterable[Expr], load: Expr, sizes: Sizes) -> tuple[Expr, ...]:
    return tuple(sorted(axes, key=lambda axis: -stride_along(axis, load, sizes)))


def _matching(ours: Nest, theirs: Nest) -> dict[Expr, Expr]:
    """Pairs their axes with ours, by the dimensions of a tensor that both read."""
    mine, other = set(ours.axes), set(theirs.axes)
    for a, b in itertools.product(find(ours.exprs(), "load"), find(theirs.exprs(), "load")):
        if a.value != b.value or find([*a.args, *b.args], "floordiv"):
            continue
        pairs = [(y.axes & other, x.axes & mine) for x, y in zip(a.args, b.args, strict=True)]
        table = {next(iter(y)): next(iter(x)) for y, x in pairs if len(x) == len(y) == 1}
        whole = set(table) == other and set(table.values()) == mine and len(mine) == len(other)
        if whole and {table[axis] for axis in theirs.kept} == set(ours.kept):
            return table
    raise Unsupported("its sums do not walk the same tensor")


def _joined(ours: Nest, theirs: Nest, sizes: Sizes) -> Nest:
    """One nest over the longer of each two axes. Any pairing is right; this one shares loads."""
    if theirs.stores:
        raise Unsupported("only totals join another kernel")
    names = {mine: other for other, mine in _matching(ours, theirs).items()}
    if any(names[axis].extent is not axis.extent for axis in ours.kept):
        raise Unsupported("its sums keep different axes")
    if any(len(at.axes) > 1 for target, _ in ours.stores for at in target.args):
        raise Unsupported("its results are reshaped")
    axes = {}
    for n, axis in enumerate(ours.axes):
        extent, rival = axis.extent, names[axis].extent
        if not sizes.holds(build.apply("ge", extent, rival)):
            sizes.holds(build.apply("lt", extent, rival))
            extent = rival
        axes[axis] = build.axis(f"j{n}", extent)
    # The order of a total's own lists follows the nest's.
    kept = [theirs.kept.index(names[axis]) for axis in ours.kept]
    walked = [theirs.walked.index(names[axis]) for axis in ours.walked]
    totals = [dataclasses.replace(t, term=build.substitute(t.term, axes)) for t in ours.totals]
    totals += [
        Total(
            total.reduction,
            build.substitute(total.term, {names[axis]: new for axis, new in axes.items()}),
            total.taps,
            tuple(total.kept[n] for n in kept),
            tuple(total.extents[n] for n in walked),
        )
        for total in theirs.totals
    ]
    return Nest(
        tuple(axes[axis] for axis in ours.kept),
        tuple(axes[axis] for axis in ours.walked),
        tuple((build.substitute(t, axes), build.substitute(v, axes)) for t, v in ours.stores),
        tuple(totals),
        tuple(dict.fromkeys([*ours.finishing, *theirs.finishing])),
    )


def windows_apart(fused: Fused, sizes: Sizes, scratch: Callable[[str], str]) -> list[Fused]:
    """A kernel for each window, and last one for the rest, which no nest could hold."""
    axes = _in_memory_order(fused.axes, fused.targets[0], sizes)
    kernels = {}
    for window in (r for r in find(fused.values, "reduce") if r.axes <= set(axes)):
        own = tuple(axis for axis in axes if axis in window.axes)
        if is_window(window, sizes) and (window,) != fused.values:
            target = temporary(scratch("window"), own, window.dtype)
            kernels[window] = Fused(own, (target,), (window,), fused.sources)
    values = build.replace(fused.values, {r: kernel.targets[0] for r, kernel in kernels.items()})
    return [*kernels.values(), dataclasses.replace(fused, values=tuple(values))]


def join_windows(kernels: Sequence[Fused], sizes: Sizes) -> list[Fused]:
    """Let a kernel of totals run inside another that reads the same tensor."""

    def joined(a: Fused, b: Fused) -> Fused | None:
        return None if a.feeds(b) else _chained(a, b, sizes) or _chained(b, a, sizes)

    if not any(has_windows(fused, sizes) for fused in kernels):
        return list(kernels)
    return join_all(kernels, joined)


def _chained(first: Fused, second: Fused, sizes: Sizes) -> Fused | None:
    joined = second
    for part in reversed(first.parts()):
        joined = dataclasses.replace(part, columns=joined)
    if not has_windows(joined, sizes):
        return None
    try:
        nest = nest_of(joined, sizes)
    except Unsupported:
        return None
    # Wide windows are bound by arithmetic, and need the registers for themselves.
    held = sum(sizes.count(total.taps) for total in nest.totals)
    widest = max((sizes(r.args[0]) for r in find(nest.exprs(), "reduce")), default=0)
    fits = max(held - 2, widest) <= FEW_TAPS + 1 if nest.stores else held <= MOST_TAPS + 1
    return joined if fits else None
