"""Lowers fused expressions to tile loops.

Each reduction is placed in the outermost scope that binds its axes. Those that loop over the
same extent there become one fold, as far as the algebra can derive one.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.derive import arg_term, derive, short_axis
from warpsmith.compiler.algebra.fold import Fold, State, variable
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import HALVES, INDEX, Expr, Tensor, find, node, postorder
from warpsmith.compiler.ir.ops import COMBINE, identity
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.masks import Skipping, plan_skipping
from warpsmith.compiler.schedule.summaries import Summaries
from warpsmith.compiler.schedule.products import factor
from warpsmith.compiler.schedule.tiles import (
    PIECE,
    Assign,
    Kernel,
    Let,
    Loop,
    Statement,
    Store,
    Tile,
    assigned,
    block,
    exprs_of,
    length,
    walk,
)
from warpsmith.compiler.schedule.tiling import SCALAR, Tiling

TILE_NUMBER = torch.int32
Range = tuple[Expr, Expr]


@dataclass
class Lowered:
    """A kernel with the work that must come `before` and `after` it."""

    before: list[Fused]
    kernel: Kernel
    after: list[Fused]


@dataclass
class _Scope:
    axes: frozenset[Expr]
    nested: bool = False
    padded: frozenset[Expr] = frozenset()
    body: list[Statement] = field(default_factory=list)

    def enter(self, axis: Expr, padded: bool) -> "_Scope":
        return _Scope(self.axes | {axis}, True, self.padded | {axis} if padded else self.padded)


def lower(tiling: Tiling, scratch: Callable[[str], str]) -> Lowered:
    """`scratch` turns a wish into a name for a temporary tensor."""
    return _Lowering(tiling, scratch).run()


class _Lowering:
    def __init__(self, tiling: Tiling, scratch: Callable[[str], str]) -> None:
        self.tiling, self.scratch = tiling, scratch
        self.tiles = dict(tiling.tiles)
        grid = [axis for axis, tile in self.tiles.items() if tile.place == "grid"]
        self.kernel = Kernel(self.tiles, grid, [], tiling.fused.sources)
        self.summaries = Summaries(tiling.sizes, tiling.on_gpu, scratch)
        self.lowered = Lowered(self.summaries.kernels, self.kernel, [])
        self.numbers = itertools.count()

    def run(self) -> Lowered:
        fused = self.tiling.fused
        grid = self.kernel.grid
        top = _Scope(frozenset(grid), padded=frozenset(a for a in grid if self.tiles[a].padded))
        if self.tiling.shape.splits > 1:
            self._split(top)
        else:
            looped = [axis for axis in fused.axes if self.tiles[axis].place == "loop"]
            self._stores(fused.targets, fused.values, looped, top)
        self.kernel.body = top.body
        order = ("grid", "loop", "whole")
        self.kernel.tiles = dict(sorted(self.tiles.items(), key=lambda item: order.index(item[1].place)))
        if self.tiling.on_gpu and any(len(self.kernel.dims(e.axes)) > 2 for e in postorder(self.kernel.exprs())):
            raise Unsupported("a value spans three tiled axes")
        return self.lowered

    def _stores(self, targets: Sequence[Expr], values: Sequence[Expr], looped: Sequence[Expr], scope: _Scope) -> None:
        pairs = list(zip(targets, self._resolve(values, scope), strict=True))
        scope.body += [Store(t, v) for t, v in pairs if t.axes.isdisjoint(looped)]
        if later := [(t, v) for t, v in pairs if not t.axes.isdisjoint(looped)]:
            padded = self.tiles[looped[0]].padded
            inner = scope.enter(looped[0], padded)
            self._stores([t for t, _ in later], [v for _, v in later], looped[1:], inner)
            self._add_loop(Loop(looped[0], None, tuple(inner.body), padded), scope)

    def _bound(self, expr: Expr, scope: _Scope) -> bool:
        return all(a in scope.axes or (a in self.tiles and self.tiles[a].place == "whole") for a in expr.axes)

    def _ready(self, exprs: Sequence[Expr], scope: _Scope) -> dict[Expr, Tile]:
        ready = [r for r in find(exprs, "reduce") if self._bound(r, scope)]
        return {
            r: self.tiling.place(r, [p for p in ready if p.args[0].extent is r.args[0].extent], self.tiles, scope.nested)
            for r in ready
        }

    def _resolve(self, exprs: Sequence[Expr], scope: _Scope) -> list[Expr]:
        """Compute every reduction that can be computed in this scope."""
        exprs = list(exprs)
        while ready := self._ready(exprs, scope):
            whole = next((r for r, tile in ready.items() if tile.place == "whole"), None)
            if whole is not None:
                results = {whole: self._in_tile(whole, ready[whole], scope)}
            else:
                fold = self._derive(ready)
                self._run_fold(fold, scope, None)
                results = fold.results
            exprs = build.replace(exprs, results)
        return exprs

    def _derive(self, ready: dict[Expr, Tile]) -> Fold:
        """Fold the first group of loops that waits for no other, or else the first."""

        def group(first: Expr) -> list[Expr]:
            return [r for r in ready if r.args[0].extent is first.args[0].extent]

        def waits(members: list[Expr]) -> bool:
            return any(r in ready and r not in members for r in find(members, "reduce"))

        groups = [group(r) for r in ready]
        members = next((g for g in groups if not waits(g)), groups[0])
        axis = build.axis(f"j{next(self.numbers)}", members[0].args[0].extent)
        self.tiles[axis] = ready[members[0]]
        fold = derive(members, axis, self.numbers, deferred=waits(members))
        if fold.reasons and (text := fold.explain()) not in self.kernel.derivations:
            self.kernel.derivations.append(text)
            self._feature(f"{len(fold.results)} reductions in one pass" if len(fold.results) > 1 else "one pass")
        return fold

    def _feature(self, text: str) -> None:
        if text not in self.kernel.features:
            self.kernel.features.append(text)

    def _in_tile(self, reduction: Expr, tile: Tile, scope: _Scope) -> Expr:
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
            return self._across(kind, axis, term, scope, operands)
        best = self._across(kind.removeprefix("arg"), axis, term, scope)
        return build.cast(self._across("min", axis, arg_term(term, best, axis, short_axis(axis)), scope), INDEX)

    def _pad(self, axis: Expr, term: Expr, fill: float, scope: _Scope) -> Expr:
        tile = self.tiles[axis]
        padded = tile.padded if tile.place == "whole" else axis in scope.padded
        if not padded or (fill == 0 and term.op == "load" and axis in term.axes):
            return term  # a load already gives zero in the padding
        return build.where(node("inside", (axis,), torch.bool), term, fill)

    def _across(self, kind: str, axis: Expr, term: Expr, scope: _Scope, operands: torch.dtype | None = None) -> Expr:
        if self.tiles[axis].knob == "one":
            return term
        dims = frozenset(a for a in term.axes if a in self.tiles and self.tiles[a].knob != "one")
        product = factor(term, axis, dims) if kind == "sum" and axis in dims else None
        if product is None:
            term = self._pad(axis, term, identity(kind, term.dtype), scope)
            return node("across", (axis, term), term.dtype, (kind,))
        operands = operands or next((d for d in HALVES if all(build.exact_in(x, d) for x in product[:2])), None)
        left, right = (self._pad(axis, operand, 0, scope) for operand in product[:2])
        self._feature("matrix products")
        return build.mul(node("dot", (axis, left, right), term.dtype, ("dot", operands)), product.outside)

    def _run_fold(self, fold: Fold, scope: _Scope, part: Range | None) -> None:
        axis, tile = fold.axis, self.tiles[fold.axis]
        self._settle(fold, scope)
        if self._run_in_lanes(fold, scope, part):
            return
        scope.body.append(Assign({state.var: state.start for state in fold.states}))
        skipping = None
        if self.tiling.shape.skip and tile.knob == "fold" and not scope.nested and self.tiling.has_product:
            if self.tiling.sizes.holds(build.apply("lt", axis.extent, 2**30)):
                skipping = plan_skipping(fold, self.summaries)
        if skipping is not None:
            self._run_skipping(fold, skipping, scope, part or (_number(0), _tiles(axis)))
        elif tile.padded and tile.knob == "fold" and self.tiling.has_product:
            start, stop = part or (_number(0), _tiles(axis))
            full = _clamp(_number(build.apply("truncdiv", length(axis), block(axis))), start, stop)
            self._loop(fold, scope, ((start, full),), padded=False)
            self._loop(fold, scope, ((full, stop),), note="the last tile, if it overhangs", rare=True)
        else:
            self._loop(fold, scope, (part,) if part else None)

    def _settle(self, fold: Fold, scope: _Scope) -> None:
        """Compute first whatever the terms need that does not vary along the fold."""
        terms = self._resolve([e for s in fold.states for e in (s.term, s.carried)], scope)
        fold.states = [
            dataclasses.replace(state, term=term, carried=carried)
            for state, term, carried in zip(fold.states, terms[::2], terms[1::2], strict=True)
        ]

    def _run_in_lanes(self, fold: Fold, scope: _Scope, part: Range | None) -> bool:
        """Independent reductions keep a value for each lane, and cross the lanes only at the end."""
        axis, tile = fold.axis, self.tiles[fold.axis]
        states = {state.var for state in fold.states}
        if not self.tiling.on_gpu or tile.knob == "one" or self.tiling.has_product:
            return False
        if not all(s.is_plain and states.isdisjoint(find([s.term], "var")) for s in fold.states):
            return False
        lanes = {s: variable(f"{s.var.value}_lanes", s.var.axes | {axis}, s.var.dtype) for s in fold.states}
        scope.body.append(Assign({var: state.start for state, var in lanes.items()}))
        inner = scope.enter(axis, tile.padded)
        terms = [self._pad(axis, state.term, state.start.value, inner) for state in lanes]
        steps = zip(lanes.items(), self._resolve(terms, inner), strict=True)
        inner.body.append(Assign({var: build.apply(COMBINE[s.kind], var, term) for (s, var), term in steps}))
        self._add_loop(Loop(axis, (part,) if part else None, tuple(inner.body), tile.padded), scope)
        scope.body.append(Assign({s.var: self._across(s.kind, axis, var, scope) for s, var in lanes.items()}))
        return True

    def _loop(
        self,
        fold: Fold,
        scope: _Scope,
        spans: tuple[Range, ...] | None,
        padded: bool = True,
        facts: dict[Expr, Expr] | None = None,
        note: str = "",
        rare: bool = False,
    ) -> None:
        padded = padded and self.tiles[fold.axis].padded
        inner = scope.enter(fold.axis, padded)

        def across(state: State, term: Expr) -> Expr:
            term = build.replace([term], facts or {})[0]
            return self._across(state.kind, fold.axis, term, inner, state.operands)

        update = fold.update(across)
        inner.body.append(Assign(dict(zip(update, self._resolve(list(update.values()), inner), strict=True))))
        self._add_loop(Loop(fold.axis, spans, tuple(inner.body), padded, note, rare), scope)

    def _add_loop(self, loop: Loop, scope: _Scope) -> None:
        exprs = [expr for statement in walk(loop.body) for expr in exprs_of(statement)]
        targets = {s.target for s in walk(loop.body) if isinstance(s, Store)}
        self._hoist(exprs, assigned(loop.body) | targets, scope)
        scope.body.append(loop)

    def _hoist(self, exprs: Sequence[Expr], changing: set[Expr], scope: _Scope) -> None:
        moving = set(changing)
        for expr in postorder(exprs):
            if not self._bound(expr, scope) or not moving.isdisjoint(expr.args):
                moving.add(expr)
        fixed = (e for e in postorder(exprs, moving.__contains__) if e not in moving and e.reads)
        if hoisted := tuple(e for e in fixed if e.op != "var"):
            scope.body.append(Let(hoisted))

    def _over_rows(self, kind: str, value: Expr, scope: _Scope) -> Expr:
        for axis in reversed(self.kernel.dims(value.axes)):
            value = self._across(kind, axis, value, scope)
        return value

    def _run_skipping(self, fold: Fold, skipping: Skipping, scope: _Scope, part: Range) -> None:
        axis, (start, stop) = fold.axis, part
        self.kernel.skips = True
        self.kernel.summarises |= skipping.from_data
        self._feature("masked tiles skipped" + (" by a run-time summary" if skipping.from_data else ""))

        def edge(kind: str, position: Expr, up: bool) -> Expr:
            position = length(axis) if position is axis.extent else position
            position = self._over_rows(kind, _number(_clamp(position, build.ZERO, length(axis))), scope)
            size = _number(block(axis))
            return build.apply("truncdiv", build.add(position, build.sub(size, 1)) if up else position, size)

        first = _clamp(edge("min", skipping.span.low, False), start, stop)
        last = _clamp(edge("max", skipping.span.high, True), first, stop)
        sure_first = _clamp(edge("max", skipping.span.sure_low, True), first, last)
        sure_last = _clamp(edge("min", skipping.span.sure_high, False), sure_first, last)
        (proof,) = self._resolve([skipping.proof], scope)
        self._hoist([proof], {state.var for state in fold.states}, scope)
        self._loop(fold, scope, ((sure_first, sure_last),), False, skipping.unmasked, "tiles that no mask touches")
        self._loop(fold, scope, ((first, sure_first), (sure_last, last)), note="tiles on the mask's edge")
        proven = self._over_rows("min", proof, scope)
        spans = ((build.where(proven, first, start), first), (last, build.where(proven, last, stop)))
        self._loop(fold, scope, spans, note="masked tiles, unless they provably change nothing", rare=True)

    def _split(self, scope: _Scope) -> None:
        """Fold pieces of the axis in separate blocks, and leave their merge to another kernel."""
        fused = self.tiling.fused
        ready = self._ready(fused.values, scope)
        looped = {r: tile for r, tile in ready.items() if tile.place == "loop" and r.axes <= set(fused.axes)}
        if not looped:
            raise Unsupported("there is no loop to split")
        # The loop that does the most work, among those that wait for no other.
        first = [r for r in looped if not any(x in looped for x in find(r.args, "reduce"))]
        main = max(first, key=lambda r: self.tiling.sizes.count(find([r], "axis")))
        fold = self._derive({r: tile for r, tile in ready.items() if r.args[0].extent is main.args[0].extent})
        pieces = build.axis(PIECE, build.const(self.tiling.shape.splits))
        used = frozenset().union(*(state.var.axes for state in fold.states))
        self.tiles[pieces] = SCALAR
        tiled = [axis for axis in self.kernel.grid if axis in used and self.tiles[axis].knob != "one"]
        self.kernel.grid = [*(a for a in self.kernel.grid if a in used and a not in tiled), pieces, *tiled]
        scope.axes = frozenset(self.kernel.grid)
        count = _number(length(fold.axis)) if self.tiles[fold.axis].knob == "one" else _tiles(fold.axis)
        shares = _number(length(pieces))
        each = build.apply("truncdiv", build.add(count, build.sub(shares, 1)), shares)
        start = build.apply("minimum", build.mul(_number(pieces), each), count)
        self._run_fold(fold, scope, (start, build.apply("minimum", build.add(start, each), count)))
        partial = {}
        for state in fold.states:
            axes = [axis for axis in fused.axes if axis in state.var.axes]
            axes.insert(sum(self.tiles[axis].knob == "one" for axis in axes), pieces)
            tensor = Tensor(self.scratch(state.var.value), tuple(a.extent for a in axes), state.var.dtype)
            partial[state.var] = build.load(tensor, axes)
            scope.body.append(Store(partial[state.var], state.var))
        self._feature(f"split {self.tiling.shape.splits} ways")
        finished = build.replace(list(fold.results.values()), fold.merge(pieces, partial))
        values = build.replace(fused.values, dict(zip(fold.results, finished, strict=True)))
        self.lowered.after.append(dataclasses.replace(fused, values=tuple(values)))


def _number(value: Expr | int) -> Expr:
    return build.cast(value, TILE_NUMBER) if isinstance(value, Expr) else build.const(value, TILE_NUMBER)


def _tiles(axis: Expr) -> Expr:
    return _number(build.apply("truncdiv", build.add(length(axis), build.sub(block(axis), 1)), block(axis)))


def _clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    return build.apply("minimum", build.apply("maximum", value, low), high)
