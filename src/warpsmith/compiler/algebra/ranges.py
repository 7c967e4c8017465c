"""Interval arithmetic that is carried out at run time, to prove that tiles change nothing.

A masked score is not harmless by itself: `0 * v` is NaN if `v` is, and `s + finfo.min` counts
in a row that sees nothing else. So a kernel skips tiles only after bounding their terms from
the largest magnitude in each tensor and from its own accumulators.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.fold import Fold
from warpsmith.compiler.algebra.scaling import is_positive
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr

SLACK = 1.02  # covers the rounding of operands and sums, which the bounds do not model


class Range(NamedTuple):
    """Where the value may be NaN or +inf, so is `high`."""

    low: Expr
    high: Expr

    @property
    def magnitude(self) -> Expr:
        if self.low is build.apply("neg", self.high) or build.is_const(self.low, 0):
            return self.high
        return build.apply("maximum", build.apply("abs", self.low), build.apply("abs", self.high))


def _around_zero(magnitude: Expr) -> Range:
    return Range(build.apply("neg", magnitude), magnitude)


def unchanged(
    fold: Fold,
    facts: Mapping[Expr, Expr],
    ranges: Mapping[Expr, Range],
    largest: Callable[[Expr], Expr],
) -> Expr:
    """A condition under which elements leave every state as it is.

    For those elements, `facts` gives the values of some conditions and `ranges` bounds on data.
    `largest` bounds the magnitude of a load.
    """
    terms = build.replace([state.term for state in fold.states], facts)
    prover = _Prover(fold.axis, ranges, largest)
    for state, term in zip(fold.states, terms, strict=True):
        if term is state.start:
            continue
        if state.kind == "min" or not term.dtype.is_floating_point:
            raise Unsupported("only float sums and maxima are bounded")
        bound = prover.range(term)
        if state.kind == "max":
            prover.needs.append(build.apply("le", bound.high, state.var))
        else:
            prover.needs.append(build.apply("eq", bound.magnitude, 0))
    return build.every(dict.fromkeys(prover.needs))


class _Prover:
    def __init__(self, axis: Expr, ranges: Mapping[Expr, Range], largest: Callable[[Expr], Expr]):
        self.unknown = {axis}
        self.known = dict(ranges)
        self.largest = largest
        self.needs: list[Expr] = []

    def range(self, expr: Expr) -> Range:
        if expr not in self.known:
            self.known[expr] = self._range(expr)
        return self.known[expr]

    def _number(self, expr: Expr) -> Range:
        """The range of an operand whose NaN or +inf would not show in the result's `high`."""
        bound = self.range(expr)
        self.needs.append(build.apply("lt", bound.high, math.inf))
        return bound

    def _range(self, expr: Expr) -> Range:
        if self.unknown.isdisjoint(expr.axes):
            return Range(expr, expr)
        op, first, last = expr.op, expr.args[0], expr.args[-1]
        zero, one = build.const(0, expr.dtype), build.const(1, expr.dtype)
        if op == "load":
            return _around_zero(self.largest(expr))
        if op == "reduce" and expr.value[0] == "sum":
            self.unknown.add(first)
            count = build.mul(build.cast(first.extent, expr.dtype), SLACK)
            return _around_zero(build.mul(self.range(last).magnitude, count))
        if op == "cast":
            return self._converted(first, expr)
        if op in ("add", "maximum", "minimum", "round") or (
            op in ("mul", "div") and is_positive(last)
        ):
            bounds = [(self._number if op == "minimum" else self.range)(arg) for arg in expr.args]
            low, high = (build.rebuild(expr, ends) for ends in zip(*bounds, strict=True))
            symmetric = all(b.low is build.apply("neg", b.high) or b.low is b.high for b in bounds)
            return (
                _around_zero(high)
                if symmetric and op in ("mul", "div", "round")
                else Range(low, high)
            )
        if op == "sub":
            a, b = self.range(first), self._number(last)
            return Range(build.sub(a.low, b.high), build.sub(a.high, b.low))
        if op == "neg":
            return Range(*(build.apply("neg", end) for end in reversed(self._number(first))))
        if op == "mul":
            return _around_zero(build.mul(self.range(first).magnitude, self.range(last).magnitude))
        if op == "div":
            least = self._number(last).low
            self.needs.append(build.apply("gt", least, 0))
            return _around_zero(build.div(self.range(first).magnitude, least))
        if op == "where":
            lows, highs = zip(self.range(expr.args[1]), self.range(last), strict=True)
            return Range(build.apply("minimum", *lows), build.apply("maximum", *highs))
        if op in ("exp", "exp2"):
            return Range(zero, build.apply(op, self.range(first).high))
        if op == "abs":
            return Range(zero, self.range(first).magnitude)
        if op in ("tanh", "erf"):
            self._number(first)
            return _around_zero(one)
        raise Unsupported(f"no bound is known for `{op}`")

    def _converted(self, source: Expr, expr: Expr) -> Range:
        convert = functools.partial(build.cast, dtype=expr.dtype)
        if source.dtype.is_floating_point:
            return Range(*map(convert, self.range(source)))
        low, high = index.bounds(index.poly(source)) if index.is_index(source) else (None, None)
        if low is None or high is None:
            return _around_zero(build.const(2.0**63, expr.dtype))
        return Range(convert(index.from_poly(low)), convert(index.from_poly(high)))
