"""Gives each axis its place: across blocks, in a loop, or whole inside a tile."""

import abc
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find
from warpsmith.compiler.schedule.fuse import Fused, flatten, nests
from warpsmith.compiler.schedule.planes import elements_of_plane, rows_of_plane
from warpsmith.compiler.schedule.products import as_product, factor
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import Knob, Tile
from warpsmith.compiler.schedule.traits import TILE

LEAST_DOT = 16  # the shortest side of a tensor-core tile
LONG_FOLD = 1024
SCALAR = Tile("grid", "one", padded=False)


@dataclass(frozen=True)
class Shape:
    """The choices that change a kernel's text. Block sizes come later."""

    whole: int = 2**14  # rows up to this length are held in registers
    splits: int = 1  # how many blocks share the main fold
    skip: bool = True
    watch: bool = False  # a proof may rest on all blocks' totals: see `witnesses`
    band: int = 0  # rows a block, if the kernel is to fold `Fused.columns` too
    sweep: int = 0  # how many blocks share the rows of a `Sweep`
    turn: bool = False  # operands are transposed ahead (`turning.py`)
    pieces: bool = False  # float32 operands are cut into float16 pieces ahead (`pieces.py`)
    stream: bool = False  # but the larger one only as it is read (`streamed.py`)
    flip: bool = False  # a convolution's channels are its tile's rows, its positions the columns
    direct: bool = False  # it gathers from its input as that lies, with no packed copy
    # For a long row that is read more than once:
    run: int = 0  # each lane folds this many neighbours by itself; lanes meet only at the end
    reread: bool = False  # the passes are arranged for the cache (`rereads.py`)
    pin: bool = False  # and ask it to keep the row
    stages: int = 1  # and fetch tiles ahead


def power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


class Tiling(abc.ABC):
    """`fused` has its axes renamed to those in `tiles`."""

    on_gpu: bool

    def __init__(self, fused: Fused, sizes: Sizes, shape: Shape) -> None:
        self.fused, self.sizes, self.shape = fused, sizes, shape
        self.has_product = any(map(as_product, self._reductions()))
        places = self._arrange()
        counters = {prefix: itertools.count() for prefix in "biwo"}
        renamed = {}
        for axis, tile in places.items():
            prefix = (
                "b" if tile.knob == "one" else {"grid": "i", "whole": "w", "loop": "o"}[tile.place]
            )
            renamed[axis] = build.axis(f"{prefix}{next(counters[prefix])}", axis.extent)
        self.fused = self.fused.substitute(renamed, renamed.values())
        self.tiles = {renamed[axis]: tile for axis, tile in places.items()}

    def _reductions(self) -> list[Expr]:
        return find(self.fused.values, "reduce")

    def _inner(self) -> list[Expr]:
        """The axes that a block must cover itself, or else repeat a reduction for each part."""
        axes = frozenset(self.fused.axes)
        outermost = [r for r in self._reductions() if r.axes <= axes]
        # Beside reductions for each row, a plain one for all rows is cheap to repeat.
        costly = [r for r in outermost if r.axes or nests(r)] or outermost
        if all(r.axes == axes and as_product(r) for r in costly):
            # A product of products has no statistics, but its inner ones are as dear to repeat.
            inner = [n for r in costly for n in nests(r) if as_product(n)]
            shared = frozenset().union(*(n.axes for n in inner))
            if inner and self.sizes.count(axes - shared) <= TILE:
                return [axis for axis in self.fused.axes if axis not in shared]
        kept = max((r.axes for r in costly if r.axes < axes), key=self.sizes.count, default=axes)
        return [axis for axis in self.fused.axes if axis not in kept]

    @abc.abstractmethod
    def _arrange(self) -> dict[Expr, Tile]:
        """Place the stored tensors' axes, slowest first."""

    @abc.abstractmethod
    def place(
        self, reduction: Expr, peers: Sequence[Expr], tiles: dict[Expr, Tile], nested: bool
    ) -> Tile:
        """Place a reduction's axis. `peers` have the same extent and could share its loop."""


class TorchTiling(Tiling):
    """PyTorch tiles have any rank and any size, and are never padded."""

    on_gpu = False
    LONGEST = 2**16

    def _arrange(self) -> dict[Expr, Tile]:
        inner = self._inner()
        places = {a: Tile("grid", "rows", False) for a in self.fused.axes if a not in inner}
        fits = self.sizes.count(inner) <= self.LONGEST
        return places | {
            a: Tile("whole", "whole", False) if fits else Tile("loop", "cols", False) for a in inner
        }

    def place(
        self, reduction: Expr, peers: Sequence[Expr], tiles: dict[Expr, Tile], nested: bool
    ) -> Tile:
        if any(map(self._needs_loop, peers)):
            return Tile("loop", "fold", False)
        return Tile("whole", "whole", False)

    def _needs_loop(self, reduction: Expr) -> bool:
        product = as_product(reduction)
        if product and not nests(reduction):
            # A computed operand that is larger than what it reads must not be formed whole.
            return any(all(load.axes < x.axes for load in find([x], "load")) for x in product[:2])
        return bool(nests(reduction)) or self.sizes(reduction.args[0]) > self.LONGEST


class GpuTiling(Tiling):
    """GPU tiles have at most two dimensions, each a power of two."""

    on_gpu = True

    def _arrange(self) -> dict[Expr, Tile]:
        if self.has_product:
            tiled = self._arrange_products()
        elif self._reductions():
            tiled = self._arrange_rows()
        else:
            tiled = self._arrange_elements()
        rest = [axis for axis in self.fused.axes if axis not in tiled]
        # Neighbouring blocks should share their operands, so that these stay in the cache.
        rest.sort(key=lambda axis: -self._bytes_along(axis))
        return dict.fromkeys(rest, SCALAR) | tiled

    def _bytes_along(self, axis: Expr) -> int:
        loads = [load for load in find(self.fused.values, "load") if axis in load.axes]
        return sum(self.sizes.count(load.axes) for load in set(loads))

    def _merge(self, axes: Sequence[Expr], name: str) -> Expr:
        if len(axes) == 1:
            return axes[0]
        steps = self.sizes.steps(self.fused.targets[0])
        ordered = sorted(axes, key=lambda axis: -self.sizes(steps.get(axis, build.ZERO)))
        self.fused, flat = flatten(self.fused, ordered, name)
        return flat

    def _arrange_products(self) -> dict[Expr, Tile]:
        inner = self._inner()
        products = [p for p in map(as_product, self._reductions()) if p]
        # A side with a reduction's axis in it has its tile dimension already.
        own = [side for p in products for side in p.sides if side <= set(self.fused.axes)]
        # With one of its batch axes in a tile, a product would leave the tensor cores.
        batch = frozenset().union(*(p.left.axes & p.right.axes for p in products))
        own = [side - batch or side for side in own]
        sides = [[axis for axis in self.fused.axes if axis in side] for side in own]
        groups: list[list[Expr]] = []
        for side in sorted(sides, key=lambda side: all(axis in inner for axis in side)):
            side = [axis for axis in side if axis not in inner] or side
            if side and len(groups) < 2 and not any(set(side) & set(group) for group in groups):
                groups.append(side)
        tiled: dict[Expr, Tile] = {}
        knobs: tuple[Knob, Knob] = ("rows", "cols")
        for knob, group in zip(knobs, groups, strict=False):
            is_inner = all(axis in inner for axis in group)
            longest = max(group, key=self.sizes)
            # Short sides are packed, as are the query heads that share their keys.
            axis = self._merge(
                group if is_inner or self.sizes(longest) < TILE else [longest], f"flat_{knob}"
            )
            tiled[axis] = self._inner_of_products(axis) if is_inner else Tile("grid", knob)
        return tiled

    def _inner_of_products(self, axis: Expr) -> Tile:
        reductions, short = self._reductions(), self.sizes(axis) <= TILE
        if any(axis in r.axes and nests(r) for r in reductions):
            return self._whole(axis, exactly=True) if short else Tile("grid", "cols")
        # Then `w @ v` and `w.sum(1)` share one loop, which blocks can split between them.
        along = {r.args[0].extent for r in reductions if axis in r.axes and as_product(r)}
        beside = {r.args[0].extent for r in reductions if r.axes and axis not in r.axes}
        if short and any(self.sizes(extent) > LONG_FOLD for extent in along & beside):
            return self._whole(axis, exactly=True)
        return Tile("loop", "fold")

    def _arrange_rows(self) -> dict[Expr, Tile]:
        inner = self._inner()
        outer = [axis for axis in self.fused.axes if axis not in inner]
        tiled: dict[Expr, Tile] = {}
        two_deep = any(not r.axes.isdisjoint(inner) for r in self._reductions())
        if outer and not two_deep and not self.shape.run:
            outer = list(rows_of_plane(self.fused, outer, self.sizes))
            tiled[self._merge(outer, "flat_rows")] = Tile("grid", "rows")
        if inner:
            axis = self._merge(inner, "flat_cols")
            fits = self.sizes(axis) <= (TILE if two_deep else self.shape.whole)
            tiled[axis] = (
                self._whole(axis) if fits else Tile("loop", "cols" if two_deep else "fold")
            )
        return tiled

    def _arrange_elements(self) -> dict[Expr, Tile]:
        if not self.fused.axes:
            return {}
        along = self.unit_axis(self.fused.targets[0])
        large = [e for e in find(self.fused.values, "load") if e.axes >= set(self.fused.axes)]
        turned = next((a for a in map(self.unit_axis, large) if a not in (None, along)), None)
        if along is None or turned is None or min(self.sizes(turned), self.sizes(along)) < 4:
            axes = elements_of_plane(self.fused, self.sizes)
            return {self._merge(axes, "flat_rows"): Tile("grid", "rows")}
        rest = self._merge([axis for axis in self.fused.axes if axis is not turned], "flat_cols")
        return {turned: Tile("grid", "rows"), rest: Tile("grid", "cols")}

    def unit_axis(self, load: Expr) -> Expr | None:
        """The axis along which a load is contiguous."""
        parts = self.sizes.steps(load).items()
        return next((p for p, step in parts if p and p.op == "axis" and step is build.ONE), None)

    def _whole(self, axis: Expr, exactly: bool = False) -> Tile:
        """One tile over the axis. `exactly` gives up other extents for the chance of no padding."""
        extent = self.sizes(axis)
        size = power_of_two(extent)
        if exactly and extent == size:
            self.sizes.holds(build.apply("eq", axis.extent, size))
        else:
            self.sizes.holds(build.apply("le", axis.extent, size))
        fixed = exactly or axis.extent.op == "const"
        return Tile(
            "whole", "whole", not fixed or extent != size or (self.has_product and size < LEAST_DOT)
        )

    def place(
        self, reduction: Expr, peers: Sequence[Expr], tiles: dict[Expr, Tile], nested: bool
    ) -> Tile:
        def dims(r: Expr) -> frozenset[Expr]:
            return frozenset(axis for axis in r.axes if tiles[axis].knob != "one")

        def is_dot(r: Expr) -> bool:
            among = dims(r) | {r.args[0]}
            return (
                r.value[0] == "sum"
                and len(among) == 3
                and bool(factor(r.args[1], r.args[0], among))
            )

        axis = reduction.args[0]
        extent = self.sizes(axis)
        if any(len(dims(peer)) > 1 and not is_dot(peer) for peer in peers):
            return Tile("loop", "one", padded=False)
        if any(map(nests, peers)) or axis.extent.op == "opaque":
            return Tile("loop", "fold")
        if self.has_product:
            if extent <= TILE and (nested or not any(map(is_dot, peers))):
                return self._whole(axis, exactly=nested)
            if not dims(reduction) and extent <= 4 * TILE:
                return self._whole(axis)
            return Tile("loop", "depth")
        held = self.sizes.count(
            a for peer in peers[:1] for a in dims(peer) if tiles[a].place == "whole"
        )
        if extent * held <= (TILE if nested else self.shape.whole) and self.shape.splits == 1:
            return self._whole(axis)
        return (
            self._whole(axis)
            if nested and extent <= TILE
            else Tile("loop", "depth" if nested else "fold")
        )
