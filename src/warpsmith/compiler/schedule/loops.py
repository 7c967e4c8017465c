"""The loops that run one fold: over all tiles, or sorted into unmasked, edge and skipped ones."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.fold import Fold, State, previous, variable
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find
from warpsmith.compiler.schedule.masks import Skipping, plan_skipping, reads_pages, row_condition
from warpsmith.compiler.schedule.scope import Scope
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.spans import END
from warpsmith.compiler.schedule.summaries import Summaries
from warpsmith.compiler.schedule.tiles import Assign, Loop, Sorting, Store, Tile, block, length
from warpsmith.compiler.schedule.tiling import Tiling

TILE_NUMBER = torch.int32
Range = tuple[Expr, Expr]
# Computes the reductions in some expressions that can be computed in a scope.
Resolve = Callable[[Sequence[Expr], Scope], list[Expr]]


class FoldLoops:
    """`pieces`, if given, is a grid axis whose blocks share the tiles between them.

    Every tile also runs the stores `beside`, with which it shares its products.
    """

    def __init__(
        self,
        fold: Fold,
        scope: Scope,
        resolve: Resolve,
        pieces: Expr | None = None,
        beside: Sequence[Store] = (),
    ):
        self.scope, self.resolve, self.axis = scope, resolve, fold.axis
        self.tile = scope.kernel.tiles[fold.axis]
        # Whatever the terms need that does not vary along the fold comes first.
        self.beside = list(beside)
        parts = [e for state in fold.states for e in (state.term, state.carried)]
        parts, self.beside = self._with_stores(parts, scope)
        settled = zip(fold.states, parts[::2], parts[1::2], strict=True)
        states = [dataclasses.replace(s, term=term, carried=old) for s, term, old in settled]
        self.fold = dataclasses.replace(fold, states=states)
        count = _number(length(self.axis))
        if self.tile.knob != "one":
            count = _number(ceiling(length(self.axis), block(self.axis)))
        self.start, self.stop = _number(build.ZERO), count
        if pieces is not None:
            each = ceiling(count, _number(length(pieces)))
            self.start = build.apply("minimum", build.mul(_number(pieces), each), count)
            self.stop = build.apply("minimum", build.add(self.start, each), count)
        self.spans = None if pieces is None else ((self.start, self.stop),)
        self.sorting: Sorting | None = None

    def _with_stores(self, exprs: list[Expr], scope: Scope) -> tuple[list[Expr], list[Store]]:
        """Resolve `exprs` and the stores' values together, so that nothing is computed twice."""
        found = self.resolve([*exprs, *(store.value for store in self.beside)], scope)
        pairs = zip(self.beside, found[len(exprs) :], strict=True)
        return found[: len(exprs)], [Store(store.target, value) for store, value in pairs]

    def emit(self, tiling: Tiling, summaries: Summaries) -> None:
        if tiling.shape.run and not self.scope.nested:
            self._in_runs(tiling.shape.run, tiling.sizes)
            return
        if tiling.on_gpu and not tiling.has_product and self._fits_lanes():
            self._in_lanes()
            return
        self.scope.body.append(Assign({state.var: state.start for state in self.fold.states}))
        costly = self.tile.knob == "fold" and tiling.has_product
        paged = self.tile.knob == "fold" and reads_pages(self.fold)
        may_skip = (
            (costly or paged) and tiling.shape.skip and not (self.scope.nested or self.beside)
        )
        may_skip = may_skip and tiling.sizes.holds(build.apply("lt", self.axis.extent, END))
        if skipping := may_skip and plan_skipping(self.fold, summaries, tiling.shape.watch):
            self._skipping(skipping)
        elif costly and self.tile.padded:
            full = build.apply("truncdiv", length(self.axis), block(self.axis))
            full = _clamp(_number(full), self.start, self.stop)
            self.sorting = Sorting(self.start, self.start, self.start, full, self.stop, self.stop)
            self._loop(((self.start, full),), padded=False)
            self._loop(((full, self.stop),), "the last tile, if it overhangs", rare=True)
        else:
            self._loop(self.spans)

    def _fits_lanes(self) -> bool:
        states = self.fold.states
        used = set(find([state.term for state in states], "var"))
        return self.tile.knob != "one" and all(s.is_plain and s.var not in used for s in states)

    def _in_lanes(self) -> None:
        """Independent reductions keep a value in each lane, and cross lanes only at the end."""
        axis, scope, states = self.axis, self.scope, self.fold.states
        lanes = [variable(f"{s.var.value}_lanes", s.var.axes | {axis}, s.var.dtype) for s in states]
        pairs = list(zip(states, lanes, strict=True))
        scope.body.append(Assign({var: state.start for state, var in pairs}))
        inner = scope.enter(axis, self.tile.padded)
        steps = [inner.accumulate(axis, var, state.kind, state.term) for state, var in pairs]
        inner.body.append(Assign(dict(zip(lanes, self.resolve(steps, inner), strict=True))))
        spans = self.spans
        if (needed := row_condition(self.fold)) is not None:
            needed = scope.across_all("max", needed)
            spans = ((self.start, build.where(needed, self.stop, self.start)),)
        scope.add_loop(Loop(axis, spans, tuple(inner.body), self.tile.padded))
        scope.body.append(Assign({s.var: scope.across(s.kind, axis, var) for s, var in pairs}))

    def _in_runs(self, run: int, sizes: Sizes) -> None:
        """Each lane is a piece of the fold, and takes `run` neighbours a step.

        No thread then waits for another until the pieces are merged, so loads overlap arithmetic.
        """
        scope, states, extent = self.scope, self.fold.states, self.axis.extent
        terms = [state.term for state in states]
        simple = not (self.spans or find(terms, "reduce")) and self.tile.knob == "fold"
        if not simple or not sizes.holds(build.apply("eq", build.apply("mod", extent, run), 0)):
            raise Unsupported("its fold cannot be cut into runs")
        lanes = build.axis(f"{self.axis.value}_lane", build.apply("floordiv", extent, run))
        within = build.axis(f"{self.axis.value}_run", build.const(run))
        del scope.kernel.tiles[self.axis]
        scope.kernel.tiles |= {lanes: Tile("loop", "lanes"), within: Tile("whole", "whole", False)}
        own = {
            s.var: variable(f"{s.var.value}_lanes", s.var.axes | {lanes}, s.var.dtype)
            for s in states
        }
        scope.body.append(Assign({own[state.var]: state.start for state in states}))
        inner = scope.enter(lanes, padded=True)

        def across(state: State, term: Expr) -> Expr:
            term = build.substitute(term, {self.axis: build.add(build.mul(lanes, run), within)})
            return inner.pad(lanes, inner.across(state.kind, within, term), state.start.value)

        steps = build.replace(list(self.fold.update(across).values()), own)
        inner.body.append(Assign(dict(zip(own.values(), steps, strict=True))))
        scope.add_loop(Loop(lanes, None, tuple(inner.body)))
        table = {previous(var): lane for var, lane in own.items()}
        for state in states:
            carried = build.replace([state.carried], table)[0]
            table[state.var] = scope.across(state.kind, lanes, carried)
        scope.body.append(Assign({var: table[var] for var in own}))

    def _loop(
        self,
        spans: tuple[Range, ...] | None,
        note: str = "",
        padded: bool = True,
        facts: dict[Expr, Expr] | None = None,
        rare: bool = False,
    ) -> None:
        padded = padded and self.tile.padded
        inner = self.scope.enter(self.axis, padded)

        def across(state: State, term: Expr) -> Expr:
            term = build.replace([term], facts or {})[0]
            return inner.across(state.kind, self.axis, term, state.operands)

        update = self.fold.update(across)
        values, stores = self._with_stores(list(update.values()), inner)
        inner.body += [*stores, Assign(dict(zip(update, values, strict=True)))]
        body = tuple(inner.body)
        self.scope.add_loop(Loop(self.axis, spans, body, padded, note, rare, self.sorting))

    def _edge(self, kind: str, position: Expr, round_up: bool) -> Expr:
        """The tile at which the least or greatest of the rows' positions falls."""
        position = _number(_clamp(position, build.ZERO, length(self.axis)))
        position, size = self.scope.across_all(kind, position), _number(block(self.axis))
        return ceiling(position, size) if round_up else build.apply("truncdiv", position, size)

    def _skipping(self, skipping: Skipping) -> None:
        scope, span, kernel = self.scope, skipping.span, self.scope.kernel
        kernel.skips, kernel.rows_lighten = True, skipping.rows_lighten
        kernel.masks.append(skipping.visible)
        kernel.watched += [t for t in skipping.watched if t not in kernel.watched]
        kernel.summarises |= skipping.from_data
        kernel.mention("masked tiles skipped" + " by a run-time summary" * skipping.from_data)
        first = _clamp(self._edge("min", span.low, False), self.start, self.stop)
        last = _clamp(self._edge("max", span.high, True), first, self.stop)
        sure_first = _clamp(self._edge("max", span.sure_low, True), first, last)
        sure_last = _clamp(self._edge("min", span.sure_high, False), sure_first, last)
        (proof,) = self.resolve([skipping.proof], scope)
        scope.hoist([proof], {state.var for state in self.fold.states})
        self.sorting = Sorting(self.start, first, sure_first, sure_last, last, self.stop, proof)
        inside = ((sure_first, sure_last),)
        self._loop(inside, "tiles that no mask touches", padded=False, facts=skipping.unmasked)
        self._loop(((first, sure_first), (sure_last, last)), "tiles on the mask's edge")
        proven = scope.across_all("min", proof)
        before, after = build.where(proven, first, self.start), build.where(proven, last, self.stop)
        note = "masked tiles, unless they provably change nothing"
        self._loop(((before, first), (last, after)), note, rare=True)


def _number(value: Expr) -> Expr:
    return build.cast(value, TILE_NUMBER)


def ceiling(count: Expr, size: Expr) -> Expr:
    return build.apply("truncdiv", build.add(count, build.sub(size, 1)), size)


def _clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    return build.apply("minimum", build.apply("maximum", value, low), high)
