"""Cuts a nest's axes into runs, and unrolls the runs and the windows into one thread's work.

Nodes are interned, so the loads that neighbouring windows share coincide by themselves, and so
does whatever was computed from them. Here a load out of bounds gives zero.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.draft import conjuncts
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import WINDOW, Expr, find, node
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.window_nest import Nest, is_mask, is_short
from warpsmith.compiler.schedule.windows import is_window, slides_in, unrolls

MOST_TERMS = 6000  # in one thread; more would not fit the instruction cache
Rank = tuple[int, ...]


@dataclass
class Unrolled:
    """`kept` and `walked` count runs. Each of `sums` takes a variable to its next value."""

    kept: tuple[Expr, ...]
    walked: tuple[Expr, ...]
    stores: dict[Expr, Expr]
    sums: dict[Expr, Expr]
    ranks: "Ranks"


class Ranks:
    """Orders work by the last element in memory that it needs, so that few are live at once."""

    def __init__(self, walked: Sequence[Expr], sizes: Sizes) -> None:
        self.walked, self.sizes = frozenset(walked), sizes
        self.known: dict[Expr, Rank] = {}

    def __call__(self, expr: Expr) -> Rank:
        if expr not in self.known:
            if not expr.reads or self.walked.isdisjoint(expr.axes):
                self.known[expr] = ()
            elif expr.op == "load":
                strides = map(self.sizes, self.sizes.strides_of(expr.value))
                pairs = sorted(zip(strides, expr.args, strict=True), key=lambda pair: -pair[0])
                self.known[expr] = tuple(index.poly(at).get((), 0) for _, at in pairs)
            else:
                self.known[expr] = max(map(self, expr.args), default=())
        return self.known[expr]


def unroll(nest: Nest, runs: Sequence[int], sizes: Sizes) -> Unrolled:
    """`runs` has a length for each of the nest's axes."""
    lengths = dict(zip(nest.axes, runs, strict=True))
    names = [f"c{n}" for n in range(len(nest.kept))] + [f"i{n}" for n in range(len(nest.walked))]
    outer = {
        axis: build.axis(name, build.ceil_div(axis.extent, lengths[axis]))
        for axis, name in zip(nest.axes, names, strict=True)
    }
    kept, walked = (tuple(outer[axis] for axis in axes) for axes in (nest.kept, nest.walked))

    def places(axes: Sequence[Expr]) -> Iterator[dict[Expr, Expr]]:
        starts = [
            build.ZERO if outer[a].extent is build.ONE else build.mul(outer[a], lengths[a])
            for a in axes
        ]
        for steps in itertools.product(*(range(lengths[axis]) for axis in axes)):
            yield {a: build.add(at, n) for a, at, n in zip(axes, starts, steps, strict=True)}

    work = _Unroller(Ranks(walked, sizes), sizes)
    stores: dict[Expr, Expr] = {}
    for target, value in nest.stores:
        _check_overhang(target, lengths, sizes)
        value = work.prepared(value)
        for place in places(nest.axes):
            if (at := work.at(target, place)).op == "load":
                stores[at] = work.at(value, place)
    sums: dict[Expr, Expr] = {}
    for total in nest.totals:
        term = work.prepared(_masks_inward(total.term, sizes))
        steps = [
            (place, build.every(map(work.below, place.values(), total.extents)))
            for place in places(nest.walked)
        ]
        taps = [[(tap, build.const(n)) for n in range(sizes(tap))] for tap in total.taps]
        for own, *tap in itertools.product(list(places(nest.kept)), *taps):
            var = node("var", walked, torch.float32, len(sums))
            terms = (
                build.where(inside, work.at(term, {**own, **dict(tap), **place}), 0)  # type: ignore[dict-item, arg-type]
                for place, inside in steps
            )
            sums[var] = work.chain([*terms], var)
    return Unrolled(kept, walked, stores, sums, work.ranks)


def unroll_short_sums(values: Sequence[Expr], sizes: Sizes) -> list[Expr]:
    work = _Unroller(Ranks((), sizes), sizes)
    return [work.at(work.prepared(value), {axis: axis for axis in value.axes}) for value in values]


def _check_overhang(target: Expr, lengths: Mapping[Expr, int], sizes: Sizes) -> None:
    """What hangs over an axis's end must fall outside the tensor, where it is not stored."""
    for axis, run in lengths.items():
        divides = build.apply("eq", build.apply("mod", axis.extent, run), 0)
        if axis not in target.axes or not (axis in target.args or sizes.holds(divides)):
            raise Unsupported("a run would store an element twice")


def _masks_inward(term: Expr, sizes: Sizes) -> Expr:
    """`where(i + k < n, x[i + k] * w[k], 0)` becomes `where(i + k < n, x[i + k], 0) * w[k]`.

    The mask is then applied once to each element, and not to each term. Like any padding, it no
    longer hides a weight that is infinite or NaN.
    """
    conditions: list[Expr] = []
    while is_mask(term):
        conditions += conjuncts(term.args[0])
        term = term.args[1]
    pairs = [slide.tap.axes | slide.place.axes for slide in slides_in([term], sizes)]
    moved = [c for c in conditions if any(axes <= c.axes for axes in pairs)]
    needed = frozenset().union(*(c.axes for c in moved))

    def is_weight(factor: Expr) -> bool:
        """What slides is read in the padding too, where a logarithm of it, say, is infinite."""
        return not any(axes <= factor.axes for axes in pairs)

    def masked(factor: Expr) -> Expr:
        if moved and factor.op == "mul":
            a, b = factor.args
            if needed <= a.axes and is_weight(b):
                return build.rebuild(factor, (masked(a), b))
            if needed <= b.axes and is_weight(a):
                return build.rebuild(factor, (a, masked(b)))
        return build.where(build.every(moved), factor, 0)

    return build.where(build.every(c for c in conditions if c not in moved), masked(term), 0)


def _slack(condition: Expr) -> index.Poly | None:
    """What is at least zero exactly where a comparison of indices holds."""
    if condition.op not in ("lt", "le") or not index.is_index(condition.args[0]):
        return None
    gap = index.plus(index.poly(condition.args[1]), index.poly(condition.args[0]), -1)
    return index.plus(gap, {(): -1}) if condition.op == "lt" else gap


class _Unroller:
    def __init__(self, ranks: Ranks, sizes: Sizes) -> None:
        self.ranks, self.sizes = ranks, sizes
        self.done: dict[tuple[object, ...], Expr] = {}
        self.terms = 0
        self.below = functools.cache(self._below)
        self.bounds = functools.cache(build.in_range)
        self.mask = functools.cache(self._mask)

    def prepared(self, value: Expr) -> Expr:
        def rule(expr: Expr) -> Expr | None:
            if not is_window(expr, self.sizes):
                return None
            return build.rebuild(expr, (expr.args[0], _masks_inward(expr.args[1], self.sizes)))

        if any(at.reads for load in find([value], "load") for at in load.args):
            raise Unsupported("it reads at indices that are data")
        return build.rewrite([value], rule)[0]

    def _below(self, position: Expr, extent: Expr) -> Expr:
        sure = self.sizes.nonnegative(build.sub(build.sub(extent, position), 1))
        return build.TRUE if sure else build.apply("lt", position, extent)

    def at(self, expr: Expr, place: Mapping[Expr, Expr]) -> Expr:
        if expr.op == "axis":
            return place[expr]
        if expr.on_host:
            return expr
        key = (expr, *[place[axis] for axis in expr.axes])
        if key not in self.done:
            self.done[key] = self._compute(expr, place)
        return self.done[key]

    def _compute(self, expr: Expr, place: Mapping[Expr, Expr]) -> Expr:
        if expr.op == "reduce":
            axis, term = expr.args
            if not unrolls(expr) or not is_short(expr):
                taken = frozenset().union(*(place[free].axes for free in expr.axes))
                bound = build.binder(axis.extent, taken)
                return build.rebuild(expr, (bound, self.at(term, {**place, axis: bound})))
            steps = ({**place, axis: build.const(n)} for n in range(axis.extent.value))
            terms = [self.at(term, step) for step in steps]
            if expr.value[0] == "sum":
                return self.chain(terms, build.const(0, expr.dtype))
            return self._greatest(terms)
        if expr.op == "where" and (condition := self.at(expr.args[0], place)).op == "const":
            return self.at(expr.args[1 if condition.value else 2], place)
        args = [self.at(arg, place) for arg in expr.args]
        if expr.op == "load" and build.FALSE in map(self.bounds, args, expr.value.shape):
            return build.const(0, expr.dtype)
        result = build.rebuild(expr, args)
        return self.mask(result) if is_mask(result) else result

    def _mask(self, choice: Expr) -> Expr:
        """Drop the conditions that hold anyway, or fail only where the load gives zero."""
        condition, value, zero = choice.args
        load = value.args[0] if value.op == "round" else value
        pairs = zip(load.args, load.value.shape, strict=True) if load.op == "load" else ()
        edges = [_slack(c) for at, n in pairs for c in conjuncts(self.bounds(at, n))]

        def needless(test: Expr) -> bool:
            if (slack := _slack(test)) is None:
                return False
            gaps = (index.plus(slack, edge, -1) for edge in edges if edge is not None)
            return any(map(index.nonnegative, gaps)) or self.sizes.nonnegative(
                index.from_poly(slack)
            )

        rest = build.every(test for test in conjuncts(condition) if not needless(test))
        return build.where(rest, value, zero)

    def chain(self, terms: list[Expr], total: Expr) -> Expr:
        """Add terms in the order of their loads. One that is all padding is left out."""
        for term in sorted((t for t in terms if not _is_padding(t)), key=self.ranks):
            self.terms += 1
            if build.is_const(total, 0):
                total = term
            elif is_mask(term):
                total = build.where(term.args[0], build.add(total, term.args[1]), total)
            else:
                total = build.add(total, term)
            self.ranks(total)  # now, while its operands' are known, so that none recurses far
        self._check_length()
        return total

    def _greatest(self, terms: list[Expr]) -> Expr:
        real = [term for term in terms if not build.is_const(term, -math.inf)] or terms[:1]
        self.terms += len(real)
        self._check_length()
        peak = functools.partial(build.apply, "maximum", mark=WINDOW)
        return functools.reduce(peak, sorted(real, key=self.ranks))

    def _check_length(self) -> None:
        if self.terms > MOST_TERMS:
            raise Unsupported("a thread's code would be too long")


def _is_padding(term: Expr) -> bool:
    if is_mask(term):
        return _is_padding(term.args[1])
    return build.is_const(term, 0) or (term.op == "mul" and any(map(_is_padding, term.args)))
