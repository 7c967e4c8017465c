"""Judges a mask for a whole run of keys at once, from the least and greatest of their ids.

`doc[i] == doc[j]` can hold in a run only if `doc[i]` lies among its ids, and holds all over it
only if they are one id. That is so for ids in any order.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr
from warpsmith.compiler.schedule.spans import solve

RUN = 64  # keys; it divides the usual tiles, so nothing is lost at their edges


class Verdict(NamedTuple):
    """The mask may hold somewhere in a run, and surely holds all over it."""

    maybe: Expr
    surely: Expr

    def __invert__(self) -> "Verdict":
        return Verdict(build.apply("not", self.surely), build.apply("not", self.maybe))


class Runs:
    """`facts` collects the reductions over one run that the verdicts use; no row is in them.

    `of_keys` says whether an expression has few enough axes to be summarised so.
    """

    def __init__(self, keys: Expr, of_keys: Callable[[Expr], bool]) -> None:
        self.keys, self.of_keys, self.size = keys, of_keys, RUN
        self.axis = build.axis("run", build.ceil_div(keys.extent, RUN))
        self.place = build.axis("place", build.const(RUN))
        self.start = build.mul(self.axis, RUN)
        self.facts: dict[Expr, None] = {}

    def judge(self, mask: Expr) -> Verdict:
        if span := solve(mask, self.keys):
            start, stop = self.start, build.add(self.start, self.size)
            meets = build.apply("lt", span.low, stop), build.apply("lt", start, span.high)
            fills = build.apply("le", span.sure_low, start), build.apply("le", stop, span.sure_high)
            return Verdict(build.every(meets), build.every(fills))
        if self.of_keys(mask):
            values = self._in_run(mask)
            return Verdict(self._fact("max", values), self._fact("min", values))
        if mask.op == "not":
            return ~self.judge(mask.args[0])
        if mask.op in ("and", "or"):
            pairs = zip(*map(self.judge, mask.args), strict=True)
            return Verdict(*(build.apply(mask.op, *pair) for pair in pairs))
        if mask.op in ("lt", "le", "eq", "ne"):
            return self._compare(mask.op, *mask.args)
        raise Unsupported(f"`{mask.op}` mixes rows and keys")

    def _in_run(self, expr: Expr) -> Expr:
        """The last run is filled up with its last key."""
        last = build.sub(self.keys.extent, 1)
        position = build.apply("minimum", build.add(self.start, self.place), last)
        return build.substitute(expr, {self.keys: position})

    def _fact(self, kind: str, values: Expr) -> Expr:
        fact = build.reduce(kind, self.place, values)
        self.facts[fact] = None
        return fact

    def _compare(self, op: str, left: Expr, right: Expr) -> Verdict:
        key, row = (left, right) if self.keys in left.axes else (right, left)
        whole = not key.dtype.is_floating_point and key.dtype != torch.bool
        if not whole or self.keys in row.axes or not self.of_keys(key):
            raise Unsupported("it is no comparison of a key's integer with a row's")
        ids = self._in_run(key)
        low, high = self._fact("min", ids), self._fact("max", ids)
        if op in ("lt", "le"):
            if key is left:
                return Verdict(build.apply(op, low, row), build.apply(op, high, row))
            return Verdict(build.apply(op, row, high), build.apply(op, row, low))
        # With the next ids inward too, a run in which up to four documents meet is known exactly.
        second = self._fact("min", build.where(build.apply("eq", ids, low), high, ids))
        last_but_one = self._fact("max", build.where(build.apply("eq", ids, high), low, ids))
        is_low, is_high = (build.apply("eq", row, end) for end in (low, high))
        between = build.mul(build.apply("le", second, row), build.apply("le", row, last_but_one))
        equal = Verdict(
            build.total([is_low, is_high, between], torch.bool), build.mul(is_low, is_high)
        )
        return equal if op == "eq" else ~equal
