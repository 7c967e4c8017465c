"""Lowers fused expressions to tile loops.

Each reduction is placed in the outermost scope that binds its axes. Those that loop over the
same extent there become one fold, as far as the algebra can derive one.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.derive import arg_term, derive, short_axis
from warpsmith.compiler.algebra.fold import Fold
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import INDEX, Expr, find, postorder
from warpsmith.compiler.schedule.axes import temporary
from warpsmith.compiler.schedule.crossing import fold_columns
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.long_rows import apart_from_rows
from warpsmith.compiler.schedule.loops import FoldLoops
from warpsmith.compiler.schedule.rereads import arrange_passes, label_in_32_bits
from warpsmith.compiler.schedule.scope import Scope
from warpsmith.compiler.schedule.summaries import Summaries
from warpsmith.compiler.schedule.sweep_loop import SweepTiling, sweep_rows
from warpsmith.compiler.schedule.tiles import PIECE, Kernel, Loop, Store, Tile
from warpsmith.compiler.schedule.tiling import SCALAR, Tiling


@dataclass
class Lowered:
    """A kernel with the work that must come `before` and `after` it."""

    before: list[Fused]
    kernel: Kernel
    after: list[Fused]
    apart: Fused | None = None  # the columns' work, if it is left to a kernel of its own
    copies: Sequence[Fused] = ()  # operands that are laid out for it first


def lower(tiling: Tiling, scratch: Callable[[str], str]) -> Lowered:
    """`scratch` turns a wish into a name for a temporary tensor."""
    return _Lowering(tiling, scratch).run()


def _peers(reduction: Expr, others: Iterable[Expr]) -> list[Expr]:
    return [other for other in others if other.args[0].extent is reduction.args[0].extent]


class _Lowering:
    def __init__(self, tiling: Tiling, scratch: Callable[[str], str]) -> None:
        self.tiling, self.scratch = tiling, scratch
        self.tiles = dict(tiling.tiles)
        grid = [axis for axis, tile in self.tiles.items() if tile.place == "grid"]
        self.kernel = Kernel(self.tiles, grid, [], tiling.fused.sources)
        self.summaries = Summaries(tiling.sizes, tiling.on_gpu, scratch)
        self.numbers = itertools.count()
        self.after: list[Fused] = []

    def run(self) -> Lowered:
        fused, kernel, shape = self.tiling.fused, self.kernel, self.tiling.shape
        if isinstance(self.tiling, SweepTiling):
            sweep_rows(self.tiling, Scope.outermost(kernel), self._resolve)
            self.after.append(self.tiling.merge)
        elif shape.splits > 1:
            self.after[:0] = self._split()
        else:
            looped = [axis for axis in fused.axes if self.tiles[axis].place == "loop"]
            self._stores(fused.targets, fused.values, looped, Scope.outermost(kernel))
        if shape.band and not kernel.bands:
            raise Unsupported("no other fold crosses its tiles")
        if shape.reread:
            arrange_passes(kernel, shape)
        places = ("grid", "loop", "whole")
        kernel.tiles = {a: t for place in places for a, t in self.tiles.items() if t.place == place}
        ranks = (len(kernel.dims(expr.axes)) for expr in postorder(kernel.exprs()))
        if self.tiling.on_gpu and max(ranks) > 2:
            raise Unsupported("a value spans three tiled axes")
        apart = None if shape.band else fused.columns
        return Lowered(self.summaries.kernels, kernel, self.after, apart)

    def _stores(
        self, targets: Sequence[Expr], values: Sequence[Expr], looped: Sequence[Expr], scope: Scope
    ) -> None:
        pairs = list(zip(targets, self._resolve(values, scope), strict=True))
        scope.body += [Store(t, v) for t, v in pairs if t.axes.isdisjoint(looped)]
        if later := [(t, v) for t, v in pairs if not t.axes.isdisjoint(looped)]:
            padded = self.tiles[looped[0]].padded
            inner = scope.enter(looped[0], padded)
            values = self._cheaper([v for _, v in later], looped[0])
            self._stores([t for t, _ in later], values, looped[1:], inner)
            scope.add_loop(Loop(looped[0], None, tuple(inner.body), padded))

    def _cheaper(self, values: list[Expr], axis: Expr) -> list[Expr]:
        """With its row in the cache, a pass is bound by its instructions."""
        tiling, rule = self.tiling, functools.partial(label_in_32_bits, axis)
        labelled = tiling.shape.reread and (found := build.rewrite(values, rule)) != values
        short = labelled and tiling.sizes.holds(build.apply("lt", axis.extent, 2**30))
        return found if short else values

    def _ready(self, exprs: Sequence[Expr], scope: Scope) -> dict[Expr, Tile]:
        ready = list(filter(scope.binds, find(exprs, "reduce")))
        return {r: self.tiling.place(r, _peers(r, ready), self.tiles, scope.nested) for r in ready}

    def _resolve(self, exprs: Sequence[Expr], scope: Scope) -> list[Expr]:
        """Compute every reduction that can be computed in this scope."""
        exprs = list(exprs)
        while ready := self._ready(exprs, scope):
            whole = next((r for r, tile in ready.items() if tile.place == "whole"), None)
            if whole is not None:
                results = {whole: self._in_tile(whole, ready[whole], scope)}
            else:
                fold = self._derive(ready)
                self._run_fold(fold, scope)
                results = fold.results
            exprs = build.replace(exprs, results)
        return exprs

    def _derive(self, ready: dict[Expr, Tile]) -> Fold:
        """Fold the first group of loops that waits for no other, or else the first."""

        def waits(members: list[Expr]) -> bool:
            return any(r in ready and r not in members for r in find(members, "reduce"))

        groups = [_peers(reduction, ready) for reduction in ready]
        members = next((group for group in groups if not waits(group)), groups[0])
        axis = build.axis(f"j{next(self.numbers)}", members[0].args[0].extent)
        self.tiles[axis] = ready[members[0]]
        fold = derive(members, axis, self.numbers, deferred=waits(members))
        if fold.reasons and (text := fold.explain()) not in self.kernel.derivations:
            self.kernel.derivations.append(text)
        if fold.reasons and len(fold.results) > 1:
            self.kernel.mention(f"{len(fold.results)} reductions in one pass")
        return fold

    def _in_tile(self, reduction: Expr, tile: Tile, scope: Scope) -> Expr:
        bound, term = reduction.args
        kind, operands = reduction.value
        # Sharing the axis with other reductions and with the stores lets them share their loads.
        shared = (a for a, t in self.tiles.items() if t == tile and a.extent is bound.extent)
        axis = next((a for a in shared if a not in reduction.axes), None)
        if axis is None:
            axis = build.axis(f"k{next(self.numbers)}", bound.extent)
            self.tiles[axis] = tile
        term = build.substitute(term, {bound: axis})
        if not kind.startswith("arg"):
            return scope.across(kind, axis, term, operands)
        best = scope.across(kind.removeprefix("arg"), axis, term)
        places = arg_term(term, best, axis, short_axis(axis))
        return build.cast(scope.across("min", axis, places), INDEX)

    def _main_fold(self) -> Fold:
        """The loop that does the most work, among those that wait for no other."""
        fused = self.tiling.fused
        ready = self._ready(fused.values, Scope.outermost(self.kernel))
        looped = {r for r, tile in ready.items() if tile.place == "loop"}
        first = [r for r in ready if r in looped and looped.isdisjoint(find(r.args, "reduce"))]
        main = max(first, key=lambda r: self.tiling.sizes.count(find([r], "axis")), default=None)
        if main is None:
            raise Unsupported("there is no loop to split")
        return self._derive({r: ready[r] for r in _peers(main, ready)})

    def _run_fold(self, fold: Fold, scope: Scope, pieces: Expr | None = None) -> None:
        beside: list[Store] = []
        may_cross = self.tiling.shape.band and not (self.kernel.bands or scope.nested)
        if may_cross and (
            found := fold_columns(fold, scope, self.tiling, self.numbers, self.scratch)
        ):
            beside = found.stores
            self.after.append(found.merge)
        FoldLoops(fold, scope, self._resolve, pieces, beside).emit(self.tiling, self.summaries)

    def _split(self) -> list[Fused]:
        """Fold pieces of the axis in separate blocks; return their merge, for later kernels."""
        fused, kernel, fold = self.tiling.fused, self.kernel, self._main_fold()
        pieces = build.axis(PIECE, build.const(self.tiling.shape.splits))
        self.tiles[pieces] = SCALAR

        def with_pieces(axes: Iterable[Expr], used: frozenset[Expr]) -> list[Expr]:
            kept, tiled = [axis for axis in axes if axis in used], kernel.dims(used)
            return [*(a for a in kept if a not in tiled), pieces, *(a for a in kept if a in tiled)]

        used = frozenset().union(*(state.var.axes for state in fold.states))
        kernel.grid = with_pieces(kernel.grid, used)
        scope = Scope.outermost(kernel)
        self._run_fold(fold, scope, pieces)
        partial = {}
        for var in (state.var for state in fold.states):
            axes = with_pieces(fused.axes, var.axes)
            partial[var] = temporary(self.scratch(var.value), axes, var.dtype)
            scope.body.append(Store(partial[var], var))
        kernel.mention(f"split {self.tiling.shape.splits} ways")
        finished = build.replace(list(fold.results.values()), fold.merge(pieces, partial))
        values = build.replace(fused.values, dict(zip(fold.results, finished, strict=True)))
        merge = dataclasses.replace(fused, values=tuple(values), columns=None)
        return apart_from_rows(merge, used, self.tiling.sizes, self.scratch)
