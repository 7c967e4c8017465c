"""Tiles a dense convolution with its tail: positions along the rows, channels along the columns.

| Axis                            | Place                                                      |
|---------------------------------|------------------------------------------------------------|
| A phase or a group              | Across blocks: both operands vary with it                  |
| Two phases that are neighbours  | A product for each, and one store of the two interleaved   |
| Channels that the tail reduces  | Whole in the tile                                          |
| A pooling window                | A loop around the product, one position at a time          |
| A total over the image          | A loop over tiles of rows, which several blocks may share  |
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Sequence

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr, find, node
from warpsmith.compiler.ir.ops import identity
from warpsmith.compiler.ir.shapes import indices_of, unflatten
from warpsmith.compiler.schedule.axes import cut_axis
from warpsmith.compiler.schedule.convolution_operands import Convolved, tightened
from warpsmith.compiler.schedule.convolutions import convolutions_in, is_convolution
from warpsmith.compiler.schedule.fuse import Fused, flatten
from warpsmith.compiler.schedule.lower import Lowered, lower
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import PIECE, Kernel, Store, Tile
from warpsmith.compiler.schedule.tiling import SCALAR, GpuTiling, Shape

LARGE_IMAGE = 2048  # positions; rows of smaller images run on into the next image
PAIR = build.axis("pair", build.const(2))
ONE_BY_ONE = Tile("loop", "one", padded=False)


def _operands(convolution: Expr) -> tuple[Expr, Expr]:
    """The input's term and the packed weight's load."""
    signal, weight = convolution.args[1].args
    return signal, weight


def _channel(convolution: Expr) -> Expr:
    return _operands(convolution)[1].args[1]


def _shared_split(
    convolution: Expr, axes: Collection[Expr], sizes: Sizes
) -> tuple[Expr, Expr] | None:
    """One of `axes` that both operands vary with, and the divisor that takes it apart."""
    signal, weight = _operands(convolution)
    for expr in find([weight, signal], "floordiv", "mod"):
        number, divisor = expr.args
        for axis in filter(None, index.linear(number)):
            shared = axis in axes and axis in signal.axes & weight.axes
            if shared and divisor.on_host and sizes(axis) > sizes(divisor):
                return axis, divisor
    return None


def _trimmed(expr: Expr) -> Expr | None:
    """A convolution without the terms that none of its phases has."""
    if not is_convolution(expr):
        return None
    (axis, term), signal = expr.args, _operands(expr)[0]
    if len(find([term], "load")) < 2:
        return build.const(0, expr.dtype)
    if signal.op != "where":
        return None
    bound = signal.args[0].args[1]
    axes = [*bound.axes]
    if any(a.extent.op != "const" for a in axes) or math.prod(a.extent.value for a in axes) > 256:
        return None
    places = itertools.product(*(map(build.const, range(a.extent.value)) for a in axes))
    most = max(build.substitute(bound, dict(zip(axes, at, strict=True))).value for at in places)
    short = build.axis("term", build.const(most))
    return build.reduce("sum", short, build.substitute(term, {axis: short}), expr.value[1])


class ConvolutionTiling(GpuTiling):
    def __init__(self, fused: Fused, sizes: Sizes, shape: Shape) -> None:
        super().__init__(fused, sizes, dataclasses.replace(shape, skip=False))

    def _convolution(self) -> Expr:
        return convolutions_in(self.fused.values)[0]

    def _arrange(self) -> dict[Expr, Tile]:
        self.has_product = True
        while found := _shared_split(self._convolution(), self.fused.axes, self.sizes):
            parts, whole = cut_axis(*found)  # stores are masked where it overhangs
            axes = [a for old in self.fused.axes for a in (parts if old is found[0] else [old])]
            self.fused = self.fused.substitute({found[0]: whole}, axes)
        convolutions = convolutions_in(self.fused.values)
        signal, weight = _operands(convolutions[0])
        load = find([signal], "load")[0]
        rows = [a for a in self.fused.axes if a in signal.axes - weight.axes]
        columns = [a for a in self.fused.axes if a not in signal.axes | weight.args[0].axes]
        image = [axis for axis in rows if axis not in load.args[0].axes]
        tiled: dict[Expr, Tile] = {}
        total = None if image else self._outermost_total(signal)
        if total and (flat := self._flat_total(total)):
            values = build.replace(self.fused.values, {total: flat})
            self.fused = dataclasses.replace(self.fused, values=tuple(values))
        elif rows:
            own = image if self.sizes.count(image) >= LARGE_IMAGE else rows
            # In the input's order, whatever the result's.
            own.sort(key=lambda a: next(n for n, at in enumerate(load.args) if a in at.axes))
            self.fused, flat = flatten(self.fused, own, "flat_rows")
            tiled[flat] = Tile("grid", "rows")
        if columns:
            reduced = any(not _channel(c).axes <= {*columns, *signal.axes} for c in convolutions)
            axis = self._merge(columns, "flat_cols")
            tiled[axis] = self._whole(axis) if reduced else Tile("grid", "cols")
        if len(tiled) == 2:
            self._unroll_pair(weight.args[0].axes)
        return dict.fromkeys((a for a in self.fused.axes if a not in tiled), SCALAR) | tiled

    def _unroll_pair(self, phases: Collection[Expr]) -> None:
        """A block that stored every other element would fill half of each sector that it writes."""
        steps = self.sizes.steps(self.fused.targets[0])
        pair = next((a for a in phases if steps.get(a) is build.ONE), None)
        if pair is None or not build.is_const(pair.extent, 2) or len(self.fused.targets) > 1:
            return
        axes = tuple(axis for axis in self.fused.axes if axis is not pair)
        both = [self.fused.substitute({pair: build.const(n)}, axes) for n in range(2)]
        values = build.rewrite([part.values[0] for part in both], _trimmed)
        reductions = find(values, "reduce")  # a phase that has no taps leaves none
        if reductions and all(convolutions_in([reduction]) for reduction in reductions):
            targets = tuple(part.targets[0] for part in both)
            self.fused = Fused(axes, targets, tuple(values), self.fused.sources)

    def _outermost_total(self, signal: Expr) -> Expr | None:
        around = (r for r in reversed(self._reductions()) if convolutions_in(r.args))
        return next((r for r in around if r.args[0] in signal.axes), None)

    def _flat_total(self, total: Expr) -> Expr | None:
        """One reduction over the image, around one over the phases. None if it has only phases."""
        kind, term = total.value[0], total
        axes: list[Expr] = []
        while term.op == "reduce" and term.value[0] == kind and not is_convolution(term):
            if _channel(convolutions_in([term])[0]) is term.args[0]:
                break
            axes.append(build.axis(f"total{len(axes)}", term.args[0].extent))
            term = build.substitute(term.args[1], {term.args[0]: axes[-1]})
        while found := _shared_split(convolutions_in([term])[0], axes, self.sizes):
            (axis, _), (parts, whole) = found, cut_axis(*found)
            inside = build.apply("lt", whole, axis.extent)
            term = build.substitute(term, {axis: whole})
            term = build.where(inside, term, identity(kind, term.dtype))
            axes = [a for old in axes for a in (parts if old is axis else [old])]
        weight = _operands(convolutions_in([term])[0])[1]
        if weight.axes.issuperset(axes):
            return None
        for phases in (True, False):
            own = [axis for axis in axes if (axis in weight.axes) == phases]
            extents = [axis.extent for axis in own]
            flat = build.axis("flat", build.product(extents))
            table = dict(zip(own, unflatten(indices_of([flat])[0], extents), strict=True))
            term = build.reduce(kind, flat, build.substitute(term, table))
        return term

    def place(
        self, reduction: Expr, peers: Sequence[Expr], tiles: dict[Expr, Tile], nested: bool
    ) -> Tile:
        axis = reduction.args[0]
        if is_convolution(reduction):
            return Tile("loop", "depth")
        inside = convolutions_in(reduction.args)
        if not inside:
            raise Unsupported("a reduction beside a convolution does not read it")
        if any(_channel(convolution) is axis for convolution in inside):
            return self._whole(axis)
        has_rows = any(tile.knob in ("rows", "fold") for tile in tiles.values())
        return ONE_BY_ONE if has_rows else Tile("loop", "fold")


def lower_convolution(
    fused: Fused, sizes: Sizes, shape: Shape, scratch: Callable[[str], str]
) -> Lowered:
    copy = fused.copy if isinstance(fused, Convolved) else None
    if shape.direct and not copy:
        raise Unsupported("the convolution has no copy to skip")
    lowered = lower(ConvolutionTiling(fused, sizes, shape), scratch)
    lowered.copies = [copy] if copy and not shape.direct else []
    lowered.kernel.convolution = mark = convolutions_in(fused.values)[0].value[1]
    lowered.kernel.features.insert(0, f"a {mark}")
    _finish(lowered.kernel, shape, copy if shape.direct else None)
    return lowered


def _finish(kernel: Kernel, shape: Shape, skipped: Fused | None) -> None:
    """Order the tile's dimensions and the grid, and leave the loop only loads and a product."""

    def rank(axis: Expr) -> int:
        knob = kernel.tiles[axis].knob
        order = ("one", "cols", "rows", "depth") if shape.flip else ("one", "rows", "cols", "depth")
        return order.index({"whole": "cols", "fold": "rows"}.get(knob, knob))

    kernel.tiles = {axis: kernel.tiles[axis] for axis in sorted(kernel.tiles, key=rank)}
    # Blocks that read the same positions, or fill the same cache lines, run side by side.
    weights = [dot.args[1:] for dot in find(kernel.exprs(), "dot")]
    shared = frozenset().union(*(min(pair, key=_rank_of).axes for pair in weights))
    kernel.grid.sort(key=lambda a: (a in shared, a.value == PIECE or kernel.tiles[a].knob != "one"))
    kernel.grouped = False
    kernel.body[:] = tightened(kernel, kernel.body, skipped)
    if len(stores := [s for s in kernel.body if isinstance(s, Store)]) == 2:
        first, second = stores
        if first.target.value == second.target.value:
            kernel.body[-2:] = [_interleaved(first, second)]


def _interleaved(first: Store, second: Store) -> Store:
    """One store along `PAIR`, of a `pair(a, b)`: `a` at zero, and `b` at one."""
    places = zip(first.target.args, second.target.args, strict=True)
    at = [a if a is b else build.add(a, PAIR) for a, b in places]
    pair = node("pair", (first.value, second.value), first.value.dtype)
    return Store(build.load(first.target.value, at), pair)


def _rank_of(operand: Expr) -> int:
    """The packed weight has fewer dimensions than the input, or as many and no mask."""
    load = find([operand], "load")[0]
    return 2 * len(load.args) + (load.args[-1].op != "axis")
