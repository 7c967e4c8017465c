"""Joins stages that work row by row with stages that sum the same tensors over all rows.

    dx[i, k] = f(dy[i, :], x[i, :])         for each row i of a block's share:
    dw[k]    = sum[i](dy[i, k] * x[i, k])  ->   dx[i, k] = ..., total[k] += dy[i, k] * x[i, k]
                                            dw[k] = sum[block](total[block, k])    in another kernel

What one stage stores for another is handed over in registers, and is not stored if nothing else
reads it. `sweep_loop.py` makes the kernel.
"""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, find, postorder
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.ir.shapes import unflatten
from warpsmith.compiler.schedule.convolutions import convolutions_in
from warpsmith.compiler.schedule.fuse import (
    Fused,
    inline,
    nests,
    outermost_reductions,
    read_back,
    unroll,
)
from warpsmith.compiler.schedule.lower import lower
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.scans import has_scan
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.sweep_loop import Sweep, SweepTiling
from warpsmith.compiler.schedule.tiling import Shape
from warpsmith.compiler.schedule.traits import TILE
from warpsmith.compiler.schedule.window_nest import has_windows

FEWEST_ROWS = 256  # with fewer, the blocks' totals are hardly smaller than the rows
Place = tuple[Tensor, tuple[Expr | None, ...]]  # a tensor, and those indices that pick its row


@dataclass(frozen=True)
class _Member:
    """A stage in the sweep's own axes. It stands for `stages`, the last of which it completes."""

    work: Fused
    stages: tuple[Fused, ...]
    by_row: bool


class _Order(NamedTuple):
    before: list[Fused]
    members: list[Fused]
    after: list[Fused]


def join_sweeps(stages: Sequence[Fused], outputs: Collection[Tensor], sizes: Sizes) -> list[Fused]:
    done = [part for stage in stages for part in _product_apart(stage)]
    for stage in done[::-1]:
        if stage in done and _is_plain(stage, sizes):
            work, _ = _with_partial_sums(stage, done, outputs)
            if (count := _row_count(work)) is not None and sizes(count) >= FEWEST_ROWS:
                done = _Joining(done, outputs, sizes, build.axis("row", count)).around(stage)
    return done


def _product_apart(stage: Fused) -> list[Fused]:
    """A weight's gradient is a plain product, which the bias's gradient must not hold back."""
    product, *sums = stage.values
    plain = as_product(product) and not nests(product) and not stage.columns
    smaller = all(target.axes < product.axes for target in stage.targets[1:])
    if not (sums and plain and smaller and all(_is_sum(s) and not as_product(s) for s in sums)):
        return [stage]
    axes = tuple(a for a in stage.axes if any(a in target.axes for target in stage.targets[1:]))
    return [
        Fused(axes, stage.targets[1:], tuple(sums), stage.sources),
        Fused(stage.axes, stage.targets[:1], (product,), stage.sources),
    ]


def _is_plain(stage: Fused, sizes: Sizes) -> bool:
    if convolutions_in(stage.values):
        return False
    wide = any(target.dtype == torch.float64 for target in stage.targets)
    return not (stage.columns or wide or has_windows(stage, sizes) or has_scan(stage.values))


def _is_sum(expr: Expr) -> bool:
    return expr.op == "reduce" and expr.value[0] == "sum"


def _peeled(total: Expr) -> tuple[list[Expr], Expr]:
    """The axes of sums that stand directly inside each other, and the innermost of those sums."""
    axes = [total.args[0]]
    while _is_sum(inner := total.args[1]) and inner.axes >= total.axes | set(axes):
        total = inner
        axes.append(total.args[0])
    return axes, total


def _row_count(stage: Fused) -> Expr | None:
    """How many rows the stage sums over, if all its reductions are sums over as many."""
    totals = outermost_reductions(stage.values)
    if not all(_is_sum(total) and total.dtype == torch.float32 for total in totals):
        return None
    counts = {build.product(axis.extent for axis in _peeled(total)[0]) for total in totals}
    return counts.pop() if len(counts) == 1 else None


def _definition(target: Expr, value: Expr, row: Expr | None = None) -> Definition:
    """A store as what a later load gives. Indices that pick the row are taken to be the same."""
    if not all(at.op == "axis" or at is build.ZERO or at.axes == {row} for at in target.args):
        raise Unsupported("a tensor is stored in another shape than it is read")
    if (kept := read_back(target, value)) is None:
        raise Unsupported("a tensor is stored in a type that nothing rounds to")
    axes = tuple(
        at if at.op == "axis" and at is not row else build.axis(f"unused{n}", build.ONE)
        for n, at in enumerate(target.args)
    )
    return Definition(target.value, axes, kept)


def _with_partial_sums(
    stage: Fused, stages: Sequence[Fused], outputs: Collection[Tensor]
) -> tuple[Fused, tuple[Fused, ...]]:
    """A sum over batch and length comes as two stages: this is the second with the first in it."""
    absorbed = [stage]
    for other in reversed(stages[: stages.index(stage)]):
        stores = list(zip(other.targets, other.values, strict=True))
        partial = all(
            _is_sum(value)
            and target.value.dtype == torch.float32
            and target.value not in outputs
            and all(at.op == "axis" or at is build.ZERO for at in target.args)
            for target, value in stores
        )
        if other.columns or not partial:
            continue
        definitions = {target.value: _definition(target, value) for target, value in stores}
        table = {}
        for spelt, total in _sums_of(stage, definitions).items():
            axis, load = total.args
            if not any(at.reads for at in load.args):
                table[spelt] = build.reduce("sum", axis, definitions[load.value].at(load.args))
        whole = dataclasses.replace(stage, values=tuple(build.replace(stage.values, table)))
        if table and whole.read().isdisjoint(definitions):
            stage = whole
            absorbed.insert(0, other)
    return stage, tuple(absorbed)


def _sums_of(stage: Fused, tensors: Collection[Tensor]) -> dict[Expr, Expr]:
    """The plain sums of those tensors, by how the stage spells them: short ones are unrolled."""
    nodes = postorder(stage.values)
    found = {e: e for e in nodes if _is_sum(e) and e.args[1].value in tensors}
    for load in (e for e in nodes if e.op == "load" and e.value in tensors):
        for dim, extent in enumerate(load.value.shape):
            if load.args[dim] is build.ZERO:
                axis = build.axis("rolled", extent)
                term = build.load(load.value, (*load.args[:dim], axis, *load.args[dim + 1 :]))
                total = build.reduce("sum", axis, term)
                if (spelt := unroll(total)) in nodes:
                    found[spelt] = total
    return found


class _Joining:
    def __init__(
        self, stages: Sequence[Fused], outputs: Collection[Tensor], sizes: Sizes, row: Expr
    ) -> None:
        self.stages, self.outputs, self.sizes, self.row = stages, outputs, sizes, row

    def around(self, seed: Fused) -> list[Fused]:
        """The stages, with as many as can join the seed's sweep in it."""
        at, result = self.stages.index, list(self.stages)
        plain = (stage for stage in self.stages if _is_plain(stage, self.sizes))
        nearest = sorted(plain, key=lambda stage: abs(at(stage) - at(seed)))
        first, *others = (member for stage in nearest for member in self._members(stage))
        places = {member: self._places(member.work) for member in (first, *others)}
        group, grown = [first], True
        while grown:  # a stage that is refused may join once those in between have
            grown = False
            for member in others:
                taken = any(member.stages[-1] in other.stages for other in group)
                if not taken and any(places[member] & places[other] for other in group):
                    with contextlib.suppress(Unsupported):
                        result = self._joined([*group, member])
                        group, grown = [*group, member], True
        return result

    def _members(self, stage: Fused) -> Iterator[_Member]:
        """The ways to read a stage. With a square matrix there are two."""
        work, stages = _with_partial_sums(stage, self.stages, self.outputs)
        if _row_count(work) is self.row.extent:
            work = self._renamed(work, {})
            totals = {total: self._over_rows(total) for total in outermost_reductions(work.values)}
            values = tuple(build.replace(work.values, totals))
            yield _Member(dataclasses.replace(work, values=values), stages, by_row=False)
        if rows := self._row_axes(stage):
            table = dict(zip(rows, unflatten(self.row, [a.extent for a in rows]), strict=True))
            yield _Member(self._renamed(stage, table), (stage,), by_row=True)

    def _row_axes(self, stage: Fused) -> list[Expr]:
        """The axes that make up its rows: all, or all but the one that is contiguous in memory."""
        steps = self.sizes.steps(stage.targets[0])
        for rows in ([a for a in stage.axes if steps.get(a) is not build.ONE], list(stage.axes)):
            if build.product(axis.extent for axis in rows) is self.row.extent:
                return rows
        return []

    def _renamed(self, stage: Fused, rows: dict[Expr, Expr]) -> Fused:
        """Axes of one extent become one axis in all members, so that these share their loads."""
        seen: Counter[Expr] = Counter()
        inner = {}
        for axis in (a for a in stage.axes if a not in rows):
            inner[axis] = build.axis(f"column{seen[axis.extent]}", axis.extent)
            seen[axis.extent] += 1
        return stage.substitute(rows | inner, inner.values())

    def _over_rows(self, total: Expr) -> Expr:
        axes, last = _peeled(total)
        term = last.args[1]
        for load in find([term], "load"):
            if set(axes) <= set(load.args):
                axes.sort(key=load.args.index)
                break
        table = dict(zip(axes, unflatten(self.row, [axis.extent for axis in axes]), strict=True))
        return build.reduce("sum", self.row, build.substitute(term, table), last.value[1])

    def _terms(self, work: Fused) -> list[Expr]:
        """What is computed for each row."""
        if self.row in work.targets[0].axes:
            return [*work.targets, *work.values]
        totals = outermost_reductions(work.values)
        return [build.substitute(r.args[1], {r.args[0]: self.row}) for r in totals]

    def _place(self, load: Expr) -> Place:
        own = (at if at.axes == {self.row} and not at.reads else None for at in load.args)
        return load.value, tuple(own)

    def _places(self, work: Fused) -> set[Place]:
        """The rows that it reads or writes."""
        return {self._place(x) for x in find(self._terms(work), "load") if self.row in x.axes}

    def _joined(self, members: Sequence[_Member]) -> list[Fused]:
        order = self._order({stage for member in members for stage in member.stages})
        members = sorted(members, key=lambda member: self.stages.index(member.stages[-1]))
        wanted = set(self.outputs).union(*(stage.read() for stage in order.after))
        complete = {t for member in members for t in member.work.written()}
        written = {t for stage in order.members for t in stage.written()}
        if wanted & written - complete:
            raise Unsupported("a partial sum is read elsewhere")
        stores: dict[Expr, Expr] = {}
        totals = None
        for member in members:
            work = self._handed_over(member, stores, written)
            if member.by_row:
                stores |= zip(work.targets, work.values, strict=True)
            else:
                totals = dataclasses.replace(work, columns=totals)
        stores = {target: value for target, value in stores.items() if target.value in wanted}
        columns = dict.fromkeys(axis for member in members for axis in member.work.axes)
        sources = tuple(dict.fromkeys(line for stage in order.members for line in stage.sources))
        sweep = Sweep(
            (self.row, *columns),
            tuple(stores),
            tuple(stores.values()),
            sources,
            totals,
            tuple(order.members),
        )
        lower(SweepTiling(sweep, self.sizes, Shape(sweep=2), str), str)  # it must fit a block
        return [*order.before, sweep, *order.after]

    def _order(self, inside: Collection[Fused]) -> _Order:
        """What depends on a member runs after the sweep, so no other member may need it."""
        order = _Order([], [], [])
        for stage in self.stages:
            read = stage.read()
            late = any(read.intersection(other.written()) for other in order.after)
            own = any(read.intersection(other.written()) for other in order.members)
            if stage in inside and late:
                raise Unsupported("another stage must run in between")
            if stage in inside:
                order.members.append(stage)
            elif late or own or len(order.members) == len(inside):
                order.after.append(stage)
            else:
                order.before.append(stage)
        return order

    def _handed_over(
        self, member: _Member, stores: dict[Expr, Expr], written: set[Tensor]
    ) -> Fused:
        """The member, with the values of earlier `stores` where it would load them."""
        work, own = member.work, {self._place(target) for target in stores}
        terms = list(work.values) if member.by_row else self._terms(work)
        loads = [load for load in find(terms, "load") if load.value in written]
        if not all(self._place(load) in own for load in loads):
            raise Unsupported("a stage needs a total, or a row other than its own")
        needed = {load.value for load in loads}
        known = {
            t.value: _definition(t, v, self.row) for t, v in stores.items() if t.value in needed
        }
        terms = build.rewrite(inline(terms, known, self.sizes), self._picked)
        if not member.by_row:
            pairs = zip(outermost_reductions(work.values), terms, strict=True)
            table = {r: build.reduce("sum", self.row, term, r.value[1]) for r, term in pairs}
            terms = build.replace(work.values, table)
        work = dataclasses.replace(work, values=tuple(terms))
        if not work.read().isdisjoint(written):
            raise Unsupported("a total needs another")
        return work

    def _picked(self, expr: Expr) -> Expr | None:
        """A product's element at a label is picked from the row, which is computed anyway."""
        for label in find([expr], "checked") if _is_sum(expr) else ():
            position, count = label.args
            if label.axes == expr.axes == {self.row} and self.sizes(count) <= TILE:
                axis = build.axis("picked", count)
                if as_product(whole := build.replace([expr], {label: axis})[0]):
                    term = build.where(build.apply("eq", axis, position), whole, 0.0)
                    total = build.reduce("sum", axis, term)
                    return build.where(build.in_range(position, count), total, float("nan"))
        return None
