"""A kernel's statements as the Hopper emitter runs them: the loops of one fold become one sweep."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.emit.hopper.operands import Operands, wave
from warpsmith.compiler.emit.hopper.settling import Settled, settle
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find, node, postorder
from warpsmith.compiler.schedule.tiles import (
    PIECE,
    Assign,
    Let,
    Loop,
    Sorting,
    Statement,
    Store,
    exprs_of,
    walk,
)


@dataclass(frozen=True, eq=False)
class Sweep:
    """`body` is right for any tile. `plain`, if there is one, serves the `sorting`'s sure tiles."""

    axis: Expr
    body: tuple["Unit", ...]
    padded: bool
    span: tuple[Expr, Expr] | None = None
    sorting: Sorting | None = None
    plain: tuple["Unit", ...] | None = None
    settled: Settled | None = None  # `plain` leaves its peak alone, and serves no second launch

    @property
    def skips(self) -> bool:
        return self.sorting is not None and self.sorting.proof is not None

    @property
    def variants(self) -> list[tuple["Unit", ...]]:
        return [self.body] if self.plain is None else [self.body, self.plain]


@dataclass(frozen=True)
class Check:
    """Asks for this item, or all, to be done again in full, unless `proof` holds in each row."""

    proof: Expr
    for_all: bool = False
    skipping: Sweep | None = None  # the proof is needed only if this has left tiles out


Unit = Let | Assign | Store | Check | Sweep


class Ending(NamedTuple):
    """What the first launch of a settled fold does in place of an item's units from `start` on."""

    start: int
    units: tuple[Unit, ...]


def flatten(units: Sequence[Unit]) -> Iterator[Unit]:
    for unit in units:
        yield unit
        if isinstance(unit, Sweep):
            yield from flatten([inner for body in unit.variants for inner in body])


def exprs_in(units: Sequence[Unit]) -> list[Expr]:
    """All that the units compute, loop bounds aside."""
    leaves = (unit for unit in flatten(units) if not isinstance(unit, Sweep))
    return [e for u in leaves for e in ([u.proof] if isinstance(u, Check) else exprs_of(u))]


def assigned_in(units: Sequence[Unit]) -> set[Expr]:
    return {var for unit in flatten(units) if isinstance(unit, Assign) for var in unit.values}


def accumulation(value: Expr) -> tuple[Expr, Expr] | None:
    """`carried + dot`, where the tensor cores can add to `carried` in place."""
    if value.op != "add":
        return None
    for carried, dot in (value.args, value.args[::-1]):
        # Products of 8-bit floats are summed with too few bits to take in a long total.
        adds = dot.op == "dot" and dot.value[1].itemsize > 1 and carried.axes == dot.axes
        if adds and all(wave(other) < wave(dot) for other in find([carried], "dot")):
            return carried, dot
    return None


def _only_assignment(body: Sequence[Unit]) -> Mapping[Expr, Expr]:
    return body[0].values if len(body) == 1 and isinstance(body[0], Assign) else {}


def trailing(axis: Expr, body: Sequence[Unit]) -> dict[Expr, tuple[Expr, Expr]]:
    """The totals whose product can run a tile late, each as `carried` and that product.

    These products must be the second of two waves, and nothing else may need their totals.
    """
    values = _only_assignment(body)
    moving = postorder(values.values(), lambda e: axis in e.axes or bool(find([e], "var")))
    dots = [e for e in moving if e.op == "dot" and axis in e.args[2].axes]
    waves = sorted({wave(dot) for dot in dots})
    if len(waves) != 2:
        return {}
    sums = {var: parts for var, value in values.items() if (parts := accumulation(value))}
    late = {var: parts for var, parts in sums.items() if wave(parts[1]) == waves[1]}
    others = [value for var, value in values.items() if var not in late]
    others += [dot.args[1] for _, dot in late.values()]
    needs = find(others, "var", "dot")
    if any(e in late or (e.op == "dot" and wave(e) == waves[1]) for e in needs):
        return {}
    return late if len({dot for _, dot in late.values()}) == len(late) else {}


class Sweeps:
    """Converts statements. Axes that their blocks are known to fill lose their padding."""

    def __init__(self, operands: Operands) -> None:
        self.operands, self.kernel = operands, operands.kernel
        self.ending: Ending | None = None

    def units(self, body: Sequence[Statement], table: Mapping[Expr, Expr]) -> tuple[Unit, ...]:
        def group(statement: Statement) -> object:
            return statement.axis if isinstance(statement, Loop) and statement.sorting else object()

        units: list[Unit] = []
        statements = [s for s in body if not isinstance(s, Let)]
        runs = [list(run) for _, run in itertools.groupby(statements, group)]
        for n, (first, *rest) in enumerate(runs):
            if isinstance(first, Assign):
                units.append(self._assign(first, table))
            elif isinstance(first, Store):
                units.append(Store(*self._rewrite([first.target, first.value], table)))
            elif isinstance(first, Loop):
                settled, pipeline = None, self.operands.pipeline
                after = [statement for run in runs[n + 1 :] for statement in run]
                if pipeline.settled and first.sorting and body is self.kernel.body:
                    settled = settle(self.kernel, first, after, pipeline.blind)
                loops = [first, *(s for s in rest if isinstance(s, Loop))]
                sweep = self._sweep(loops, table, settled)
                invariants = _invariants(sweep)
                units += [invariants] * bool(invariants.exprs)
                units += [sweep, *self._checks(sweep, table)]
                if sweep.settled:
                    units += self._after_settling(sweep.settled, after, len(units))
        return tuple(units)

    def _assign(self, statement: Assign, table: Mapping[Expr, Expr]) -> Assign:
        values = self._rewrite(list(statement.values.values()), table)
        return Assign(dict(zip(statement.values, values, strict=True)))

    def _checks(self, sweep: Sweep, table: Mapping[Expr, Expr]) -> Iterator[Unit]:
        if sweep.sorting and sweep.sorting.proof:
            yield Check(self._rewrite([sweep.sorting.proof], table)[0], skipping=sweep)
            watched = (var for var in self.kernel.watched if var in assigned_in([sweep]))
            yield from (Check(self._is_finite(var), for_all=True) for var in watched)

    def _after_settling(
        self, settled: Settled, after: Sequence[Statement], start: int
    ) -> list[Unit]:
        """The first launch may take its sums to be in range, since the second mends the others."""
        finite = (self._is_finite(var) for var in settled.sums if var is not settled.total)
        check = Check(build.every([settled.in_range, *finite]))
        stores = [statement for statement in after if isinstance(statement, Store)]
        if len(stores) == len(after) and not find([store.value for store in stores], "dot"):
            usual, short = (self.units(stores, table) for table in ({}, settled.once_checked))
            # Both must take the same tiles from their rings.
            if _loads_of_each(usual) == _loads_of_each(short):
                self.ending = Ending(start, (check, *short))
                return []
        return [check, self._assign(settled.rebased, {})]

    def _is_finite(self, total: Expr) -> Expr:
        for axis in self.kernel.dims(total.axes - {self.operands.rows}):
            total = node("across", (axis, total), total.dtype, ("sum",))
        return build.apply("lt", build.apply("abs", total), math.inf)

    def _rewrite(self, exprs: Sequence[Expr], table: Mapping[Expr, Expr]) -> list[Expr]:
        def unpadded(expr: Expr) -> Expr | None:
            looped = expr.op == "inside" and self.kernel.tiles[expr.args[0]].place == "loop"
            return build.TRUE if looped and self._is_filled(expr.args[0]) else None

        return self.operands.rewrite(build.rewrite(build.replace(exprs, table), unpadded))

    def _is_filled(self, axis: Expr) -> bool:
        """True if no tile overhangs, and no piece of a split is left without a tile."""
        if axis.extent.op != "const":
            return False
        count, rest = divmod(axis.extent.value, self.operands.blocks.get(axis, 1))
        pieces = next((a.extent.value for a in self.kernel.grid if a.value == PIECE), 1)
        return rest == 0 and (pieces - 1) * -(-count // pieces) < count

    def _sweep(
        self, loops: Sequence[Loop], table: Mapping[Expr, Expr], settled: Settled | None
    ) -> Sweep:
        first, sorting = settled.loop if settled else loops[0], loops[0].sorting
        axis = table.get(first.axis, first.axis)
        bounds = [end for span in first.spans or () for end in span]
        # The producer needs the bounds of any loop that may have tiles to fetch.
        alone = first.rare and self.kernel.tiles[first.axis].knob == "one"
        if not alone and find([*bounds, *(sorting[:-1] if sorting else ())], "var", "dot"):
            raise Unsupported("a loop's bounds depend on what the kernel computes")
        padded = not self._is_filled(axis) and loops[-1].padded
        if sorting is None:
            if len(bounds) > 2:
                raise Unsupported("a loop runs over two ranges")
            span = (bounds[0], bounds[1]) if bounds else None
            return Sweep(axis, self.units(first.body, table), padded, span)
        body = self.units(loops[1].body, table)
        if sorting.proof is None and not padded and not settled:
            return Sweep(axis, body, padded, (sorting.start, sorting.stop))
        # Each variant got loops of its own, which must share their rings.
        inner = [[s.axis for s in walk(loop.body) if isinstance(s, Loop)] for loop in loops[:2]]
        sweep = Sweep(axis, body, padded, sorting=sorting)
        if [a.extent for a in inner[0]] != [a.extent for a in inner[1]]:
            return sweep
        plain = self.units(first.body, {**table, **dict(zip(*inner, strict=True))})
        fits = self._fits(axis, plain, body, bool(settled) and self.operands.pipeline.blind)
        return dataclasses.replace(sweep, plain=plain, settled=settled) if fits else sweep

    def _fits(self, axis: Expr, plain: Sequence[Unit], body: Sequence[Unit], blind: bool) -> bool:
        """True if the plain variant fetches what the other does, but for tiles of masks."""

        def fetched(units: Sequence[Unit]) -> set[Expr]:
            return {
                e
                for e in find(exprs_in(units), "shared", "load")
                if self.operands.box(e) or e.op == "shared"
            }

        own, general = fetched(plain), fetched(body)
        inner = {unit.axis for unit in flatten(body) if isinstance(unit, Sweep)}
        spare = all(e.op == "load" and inner.isdisjoint(e.axes) for e in general - own)
        late = [{v: d.args[2] for v, (_, d) in trailing(axis, b).items()} for b in (plain, body)]
        return own <= general and spare and (blind or late[0] == late[1])  # blind is never late


def _loads_of_each(units: Sequence[Unit]) -> list[set[Expr]]:
    return [set(find(exprs_in([unit]), "load")) for unit in units]


def _invariants(sweep: Sweep) -> Let:
    """What a sweep reads or computes that it does not change."""
    units = list(flatten([sweep]))
    exprs, axes = exprs_in([sweep]), {unit.axis for unit in units if isinstance(unit, Sweep)}
    moving = assigned_in([sweep]) | {unit.target for unit in units if isinstance(unit, Store)}
    for expr in postorder(exprs):
        if not axes.isdisjoint(expr.axes) or not moving.isdisjoint(expr.args):
            moving.add(expr)
    fixed = postorder(exprs, lambda e: e in moving and e.op != "shared")
    direct = {arg for e in fixed if e in moving and e.op != "shared" for arg in e.args} | {*exprs}
    return Let(
        tuple(
            e
            for e in fixed
            if e in direct and e not in moving and e.reads and e.op not in ("var", "shared")
        )
    )
