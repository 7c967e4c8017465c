"""The kernel of a sweep: each block loops over its share of the rows, with totals in registers.

Each block's totals have one writer, and are merged in a fixed order, so results repeat bit for bit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.fold import variable
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find
from warpsmith.compiler.ir.shapes import unflatten
from warpsmith.compiler.schedule.axes import temporary
from warpsmith.compiler.schedule.fuse import Fused, nests, outermost_reductions
from warpsmith.compiler.schedule.loops import TILE_NUMBER, Resolve, ceiling
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.scope import Scope
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import Assign, Let, Loop, Store, Tile, block, length
from warpsmith.compiler.schedule.tiling import SCALAR, GpuTiling, Shape, power_of_two
from warpsmith.compiler.schedule.traits import TILE

WIDEST = 2**14  # columns of a row that a block holds
MOST_TOTALS = 2**15  # elements that a block keeps through its loop
ONE_ROW_A_BLOCK = 2048  # from this width on, every thread has columns of its own


@dataclass(frozen=True)
class Sweep(Fused):
    """Its first axis is the row, and its `columns` are the stages that sum over all rows."""

    stages: tuple[Fused, ...] = ()  # the same work as separate kernels


class SweepTiling(GpuTiling):
    """In `fused`, a target along the first axis holds each block's total of its value."""

    def __init__(
        self, sweep: Sweep, sizes: Sizes, shape: Shape, scratch: Callable[[str], str]
    ) -> None:
        row, *columns = sweep.axes
        columns.sort(key=lambda axis: -sizes(axis))
        piece = build.axis("share", build.const(shape.sweep))
        stages = sweep.parts()[1:]
        partials, self.roundings = {}, {}
        terms: list[Expr] = []
        for total in dict.fromkeys(
            r for stage in stages for r in outermost_reductions(stage.values)
        ):
            axes = [piece, *(axis for axis in sweep.axes if axis in total.axes)]
            partials[total] = temporary(scratch(f"totals{len(terms)}"), axes, total.dtype)
            self.roundings[partials[total].value] = total.value[1]
            terms.append(build.substitute(total.args[1], {total.args[0]: row}))
        merged = {r: build.reduce("sum", piece, load) for r, load in partials.items()}
        self.merge = _side_by_side(stages, merged, sizes)
        self.totals = list(partials)
        targets, values = (*sweep.targets, *partials.values()), (*sweep.values, *terms)
        super().__init__(
            Fused((piece, row, *columns), targets, values, sweep.sources), sizes, shape
        )

    def _arrange(self) -> dict[Expr, Tile]:
        piece, row, *columns = self.fused.axes
        self.has_product |= any(map(as_product, self.totals))
        held = sum(self._elements(total.axes) for total in self.totals)
        for load in find([*self.fused.values, *self.fused.targets], "load"):
            if self.unit_axis(load) is row and len(load.axes) > 1:
                raise Unsupported("the rows lie side by side in memory")
        places = {piece: SCALAR, row: Tile("loop", "rows")}
        if len(columns) == 1 and not (self.has_product or self._reductions()):
            return places | {columns[0]: Tile("grid", "cols")}
        if held > MOST_TOTALS:
            raise Unsupported("the totals do not fit a block")
        return places | {axis: self._held(axis) for axis in columns}

    def _elements(self, axes: frozenset[Expr]) -> int:
        return math.prod(power_of_two(self.sizes(axis)) for axis in axes)

    def _held(self, axis: Expr) -> Tile:
        if self.sizes(axis) > (TILE if self.has_product else WIDEST):
            raise Unsupported("a row does not fit a block")
        return self._whole(axis)

    def place(
        self, reduction: Expr, peers: Sequence[Expr], tiles: dict[Expr, Tile], nested: bool
    ) -> Tile:
        if self.sizes(reduction.args[0]) > TILE and as_product(reduction) and not nests(reduction):
            return Tile("loop", "depth")
        return self._held(reduction.args[0])


def _side_by_side(stages: Sequence[Fused], merged: dict[Expr, Expr], sizes: Sizes) -> Fused:
    """One kernel for all the stages. A smaller one's stores fall out of bounds, and are masked."""
    counts = [build.product(axis.extent for axis in stage.axes) for stage in stages]
    most = max(counts, key=sizes)
    for count in counts:
        sizes.holds(build.apply("le", count, most))
    flat = build.axis("flat", most)
    targets, values = [], []
    for stage in stages:
        places = unflatten(flat, [axis.extent for axis in stage.axes])
        table = dict(zip(stage.axes, places, strict=True))
        targets += build.substitute_all(stage.targets, table)
        values += build.substitute_all(build.replace(stage.values, merged), table)
    return Fused(() if most is build.ONE else (flat,), tuple(targets), tuple(values))


def sweep_rows(tiling: SweepTiling, scope: Scope, resolve: Resolve) -> None:
    fused, kernel = tiling.fused, scope.kernel
    piece, row, *columns = fused.axes
    inner = scope.enter(row, padded=True)
    # Where a tile's rows belong to different threads, these meet only after the loop.
    in_lanes = not tiling.has_product and tiling.sizes.count(columns) < ONE_ROW_A_BLOCK
    stores, results = [], []
    steps: dict[Expr, Expr] = {}
    for target, value in zip(fused.targets, fused.values, strict=True):
        if piece not in target.axes:
            stores.append(Store(target, value))
            continue
        axes = target.axes - {piece} | ({row} if in_lanes else set())
        var = variable(f"so_far{len(steps)}", axes, value.dtype)
        if in_lanes:
            steps[var] = inner.accumulate(row, var, "sum", value)
        else:
            rounding = tiling.roundings[target.value]
            steps[var] = build.add(var, inner.across("sum", row, value, rounding))
        results.append(Store(target, scope.across("sum", row, var) if in_lanes else var))
    found = resolve([*(store.value for store in stores), *steps.values()], inner)
    # Every load comes before the first store, past which the assembler would not move it.
    totals = Assign(dict(zip(steps, found[len(stores) :], strict=True)))
    inner.body += [Let(tuple(found[: len(stores)])), totals]
    inner.body += [Store(s.target, value) for s, value in zip(stores, found, strict=False)]
    scope.body.append(Assign({var: build.const(0, var.dtype) for var in steps}))
    scope.add_loop(Loop(row, (_share(row, piece),), tuple(inner.body), stages=tiling.shape.stages))
    scope.body += results
    kernel.mention("rows and their totals in one pass")


def _share(row: Expr, piece: Expr) -> tuple[Expr, Expr]:
    """A block's range of tiles. No two ranges differ by more than one."""
    tiles = ceiling(length(row), block(row))
    each = build.apply("truncdiv", tiles, length(piece))
    spare = build.sub(tiles, build.mul(each, length(piece)))
    start, stop = (
        build.cast(build.add(build.mul(n, each), build.apply("minimum", n, spare)), TILE_NUMBER)
        for n in (piece, build.add(piece, 1))
    )
    return start, stop
