"""Derives one fold for reductions that depend on each other.

A term that needs an earlier result cannot wait for it, so it is taken about a *reference* that
is known while the loop runs: the running maximum inside an exponential, a running estimate of
the result inside a difference. When a reference moves from `c` to `c'`, the sums so far follow
exactly:

    sum exp(u - c')   =  exp(c - c') * sum exp(u - c)
    sum (v - c') ** p =  sum over q of  binomial(p, q) * (c - c') ** (p - q) * sum (v - c) ** q

The same move, from the last reference to the true result, finishes the fold. The references
change only the rounding, never the value.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.check import check_fold
from warpsmith.compiler.algebra.fold import Fold, State, previous, variable
from warpsmith.compiler.algebra.scaling import exp_scaled, reference_of, rescale, unscale
from warpsmith.compiler.algebra.terms import Expander, Gap, Product
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import INDEX, Expr, find

MOST_DEGREE = 4
Powers = tuple[int, ...]


def derive(
    reductions: Sequence[Expr], axis: Expr, numbers: Iterator[int], deferred: bool = False
) -> Fold:
    """Fold as many of `reductions` as one pass allows; the first always fits.

    They come in dependency order and all run over the extent of `axis`. Other reductions that
    they use are computed before the fold or, if `deferred`, after it: then the fold needs them
    only to finish, which is how the parts of a concatenation each take one pass.
    """
    fold = Fold(axis)
    for reduction in reductions:
        waits = [
            r for r in find(reduction.args, "reduce") if r in reductions and r not in fold.results
        ]
        if waits:
            continue
        trial = Fold(axis, list(fold.states), dict(fold.results), list(fold.reasons))
        try:
            _Deriver(trial, numbers, deferred).add(reduction)
            if not all(state.is_plain for state in trial.states) or len(trial.reasons) > len(
                fold.reasons
            ):
                check_fold(trial)
        except Unsupported as why:
            if not fold.results:
                raise
            fold.reasons.append(f"A later {reduction.value[0]} takes another pass: {why}.")
        else:
            fold = trial
    return fold


def arg_term(value: Expr, best: Expr, axis: Expr, narrow: bool) -> Expr:
    """The position if `value` is the best (NaN wins, as in PyTorch), else the largest integer."""
    position = build.cast(axis, torch.int32 if narrow else INDEX)
    return build.where(_ties(value, best), position, torch.iinfo(position.dtype).max)


def _ties(value: Expr, best: Expr) -> Expr:
    equal = build.apply("eq", value, best)
    if not value.dtype.is_floating_point:
        return equal
    return build.apply("or", equal, build.apply("ne", value, value))


def short_axis(axis: Expr) -> bool:
    """True if positions along it fit 32 bits. Plans for longer run-time extents fix them."""
    return axis.extent.op != "const" or bool(axis.extent.value < 2**31)


class _Deriver:
    def __init__(self, fold: Fold, numbers: Iterator[int], deferred: bool) -> None:
        self.deferred = deferred
        self.fold = fold
        self.axis = fold.axis
        self.numbers = numbers

    def add(self, reduction: Expr) -> None:
        kind, operands = reduction.value
        term = self.fold.term_of(reduction)
        later = [r for r in find([term], "reduce") if self.deferred and r.axes <= reduction.axes]
        expander = Expander(
            self.axis, {*later, *(state.var for state in self.fold.states)}, term, operands
        )
        if term not in expander.dependent:
            result = self._independent(kind, term, operands)
        elif kind == "sum" and term.dtype.is_floating_point:
            products = expander.expand(term)
            result = build.total(
                (self._product(p, term.dtype, operands) for p in products), term.dtype
            )
        else:
            raise Unsupported("it depends on an earlier result, and only sums can be repaired")
        self.fold.results[reduction] = result

    def _state(
        self, kind: str, term: Expr, operands: torch.dtype | None = None, name: str = ""
    ) -> Expr:
        """The variable that accumulates a term; new states start out with no repair."""
        for state in self.fold.states:
            if state.kind == kind and state.term is term:
                return state.var
        name = name or {"sum": "total", "max": "peak", "min": "least"}[kind]
        var = variable(f"{name}{next(self.numbers)}", term.axes - {self.axis}, term.dtype)
        self.fold.states.append(State(var, kind, term, previous(var), operands))
        return var

    def _repair(self, var: Expr, carried: Expr) -> None:
        self.fold.states = [
            dataclasses.replace(state, carried=carried) if state.var is var else state
            for state in self.fold.states
        ]

    def _before(self, expr: Expr) -> Expr:
        return build.replace([expr], {s.var: previous(s.var) for s in self.fold.states})[0]

    def _say(self, reason: str) -> None:
        if reason not in self.fold.reasons:
            self.fold.reasons.append(reason)

    def _independent(self, kind: str, term: Expr, operands: torch.dtype | None) -> Expr:
        if kind == "sum":
            return self._state(kind, term, operands)
        if not kind.startswith("arg"):
            return rescale(term, self._state(kind, unscale(term)[0]))
        best = self._state(kind.removeprefix("arg"), term)
        positions = arg_term(term, best, self.axis, short_axis(self.axis))
        place = self._state("min", positions, name="place")
        self._repair(
            place, build.where(_ties(previous(best), best), previous(place), positions.args[2])
        )
        self._say(
            f"{place.value} is the first position of {best.value}, forgotten when that improves."
        )
        return build.cast(place, INDEX)

    def _product(self, product: Product, dtype: torch.dtype, operands: torch.dtype | None) -> Expr:
        self._check_range(product)
        if operands == torch.float16 and not product.exponents:
            operands = None  # without its rescaling the operand could leave float16's range
        weight = step = last = build.const(1, dtype)
        for gap in product.exponents:
            inside, moved, finish = self._exponential(gap)
            weight, step, last = (
                build.mul(weight, inside),
                build.mul(step, moved),
                build.mul(last, finish),
            )
        last = build.product([last, *product.outer], dtype)
        for divisor in product.divisors:
            last = build.div(last, divisor)
        degrees = Counter(product.centred)
        estimates = {
            result: self._estimate(result) for factor in degrees for result in factor.results
        }
        centred = [build.where(x.mask, build.replace([x.expr], estimates)[0], 0) for x in degrees]
        moments = self._moments(
            weight, product.data, [*zip(centred, degrees.values(), strict=True)], operands
        )
        references = [build.replace(factor.offsets, estimates) for factor in degrees]
        if product.exponents or degrees:
            before = {powers: previous(var) for powers, var in moments.items()}
            moves = [_move([*map(self._before, offsets)], offsets, dtype) for offsets in references]
            for powers, var in moments.items():
                self._repair(var, _shift(before, powers, step, moves))
        top = tuple(degrees.values())
        moves = [
            _move(offsets, x.offsets, dtype) for x, offsets in zip(degrees, references, strict=True)
        ]
        result = _shift(moments, top, last, moves)
        if product.outer or product.divisors:
            self._say(
                "Factors that do not vary along the axis leave the loop and scale "
                f"{moments[top].value} once."
            )
        if product.masks:
            # Where the mask hides everything the factors were never applied, and may be NaN.
            reached = self._state("max", build.every(product.masks), name="reached")
            result = build.where(reached, result, moments[top])
        return build.where(build.every(product.selects), result, 0)

    def _check_range(self, product: Product) -> None:
        if len(product.centred) > MOST_DEGREE:
            raise Unsupported(f"its degree is above {MOST_DEGREE}")
        if len({gap.data for gap in product.exponents}) > 1:
            raise Unsupported("its exponentials peak apart, and their product could underflow")
        peaks = {state.var for state in self.fold.states if state.kind != "sum"}
        scales = [x for x in (*product.outer, *product.divisors) if find([x], "var")]
        # Without its scale, a power of normalised data needs a multiple of their range.
        is_power = len(product.data) + len(product.centred) > 1 and len(scales) > 1
        if not product.exponents and (is_power or not peaks.isdisjoint(find(scales, "var"))):
            raise Unsupported("it could overflow without its normaliser")

    def _exponential(self, gap: Gap) -> tuple[Expr, Expr, Expr]:
        """An exponential about its running maximum, the repair, and the finishing factor."""
        core, inner = unscale(gap.data)
        peak = self._state("max", core)
        reference = reference_of(peak)
        scale = build.mul(inner, gap.scale)
        first, first_scale = unscale(gap.offsets[0]) if gap.offsets else (core, None)
        if first_scale is inner:
            remaining = dataclasses.replace(gap, offsets=gap.offsets[1:])
            distance = remaining.at(build.mul(build.sub(reference, first), inner))
        else:
            distance = gap.at(build.mul(reference, inner))
        self._say(
            f"Exponentials are taken about the running maximum {peak.value}; when it rises, "
            "their sums are repaired by exp(old - new)."
        )
        return (
            exp_scaled(build.sub(core, reference), scale),
            exp_scaled(build.sub(self._before(reference), reference), scale),
            build.apply("exp", build.mul(distance, gap.scale)),
        )

    def _estimate(self, offset: Expr) -> Expr:
        """What a result would be if the rest of the axis resembled the part seen so far."""
        dtype = offset.dtype
        if self.deferred and find([offset], "reduce"):
            raise Unsupported("it is centred on a result that comes later")
        used = set(find([offset], "var"))
        sums = [s.var for s in self.fold.states if s.var in used and s.kind == "sum" and s.is_plain]
        if sums := [var for var in sums if var.dtype == dtype]:
            seen = self._state("sum", build.const(1, dtype), name="seen")
            stretch = build.div(build.cast(self.axis.extent, dtype), seen)
            offset = build.replace([offset], {var: build.mul(var, stretch) for var in sums})[0]
        self._say(
            "Differences from an earlier result are taken about its running estimate, so they "
            "stay centred; when that moves, the binomial theorem repairs their sums."
        )
        return build.where(build.apply("lt", build.apply("abs", offset), math.inf), offset, 0)

    def _moments(
        self,
        weight: Expr,
        data: Sequence[Expr],
        degrees: Sequence[tuple[Expr, int]],
        operands: torch.dtype | None,
    ) -> dict[Powers, Expr]:
        moments = {}
        for powers in itertools.product(*(range(degree + 1) for _, degree in degrees)):
            factors = [
                d for (d, _), power in zip(degrees, powers, strict=True) for _ in range(power)
            ]
            term = build.product([weight, *factors, *data], weight.dtype)
            moments[powers] = self._state("sum", term, operands)
        return moments


def _move(old: Sequence[Expr], new: Sequence[Expr], dtype: torch.dtype) -> Expr:
    return build.total((build.sub(a, b) for a, b in zip(old, new, strict=True)), dtype)


def _shift(
    moments: dict[Powers, Expr], powers: Powers, factor: Expr, moves: Sequence[Expr]
) -> Expr:
    """One moment about references that have moved by `-moves`, times `factor`."""
    parts = []
    for lower in itertools.product(*(range(power, -1, -1) for power in powers)):
        # The factor goes first: it is zero where a move is large enough to overflow.
        part = build.mul(moments[lower], factor)
        for move, power, kept in zip(moves, powers, lower, strict=True):
            part = build.product([part, *[move] * (power - kept)], part.dtype)
            part = build.mul(part, math.comb(power, kept))
        parts.append(part)
    return build.total(parts, factor.dtype)
