"""Where a rewrite writes its new definitions, before it is known whether they pay."""

import dataclasses
import itertools
from collections.abc import Collection, Container, Iterable, Sequence

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr, Tensor, find
from warpsmith.compiler.ir.program import Builder, Definition, closure
from warpsmith.compiler.ir.shapes import joined
from warpsmith.compiler.schedule.sizes import Sizes


def conjuncts(test: Expr) -> list[Expr]:
    if test.op == "and":
        return [part for arg in test.args for part in conjuncts(arg)]
    return [] if test is build.TRUE else [test]


def unmasked(value: Expr) -> tuple[list[Expr], Expr]:
    """The tests without which it is zero, and what it is where they hold."""
    tests: list[Expr] = []
    while value.op == "where" and build.is_const(value.args[2], 0):
        tests, value = tests + conjuncts(value.args[0]), value.args[1]
    return tests, value


def part_with(at: Expr, axes: Collection[Expr]) -> Expr:
    """The terms of an index that have some of these axes."""
    terms = index.linear(at).items()
    return build.total(build.mul(p, step) for p, step in terms if p and not p.axes.isdisjoint(axes))


def span_of(at: Expr) -> tuple[Expr, Expr] | None:
    """An index's least value, and how many follow from there to its greatest."""
    low, high = index.bounds(index.poly(at)) if index.is_index(at) else (None, None)
    if low is None or high is None:
        return None
    return index.from_poly(low), build.add(index.from_poly(index.plus(high, low, -1)), 1)


def axes_in(exprs: Iterable[Expr]) -> list[Expr]:
    """The free axes, in the order of the dimensions that they index."""
    exprs = list(exprs)
    return [axis for axis in find(exprs, "axis") if any(axis in e.axes for e in exprs)]


class Draft:
    """New definitions go at the end of `builder`. Nothing looks behind one of the `results`."""

    def __init__(self, builder: Builder, sizes: Sizes, results: Container[Tensor]) -> None:
        self.builder, self.sizes, self.results = builder, sizes, results
        self.definitions = builder.definitions
        self.first = len(self.definitions)
        self._numbers = itertools.count()

    def axis(self, extent: Expr) -> Expr:
        return build.axis(f"s{next(self._numbers)}", extent)

    def without_copies(self, expr: Expr) -> Expr:
        """Read through views, and through the padded copies that a rule makes of its operands."""

        def look(load: Expr) -> Expr | None:
            found = self.definitions.get(load.value) if load.op == "load" else None
            if found is None or load.value in self.results or any(at.reads for at in load.args):
                return None
            tests, value = unmasked(found.body)
            if value.op != "load" or any(part.reads for part in (*tests, *value.args)):
                return None
            return found.at(load.args)

        return build.expand([expr], look)[0]

    def define(self, value: Expr, axes: Sequence[Expr]) -> Tensor:
        return self.builder.tabulate(axes, value, value.dtype)

    def sum(self, axes: Sequence[Expr], term: Expr, mark: str | None = None) -> Expr:
        """Over several axes as one, outermost first."""
        flat, table = self.flat(axes)
        return build.reduce("sum", flat, build.substitute(term, table), mark)

    def flat(self, axes: Sequence[Expr]) -> tuple[Expr, dict[Expr, Expr]]:
        return joined(f"s{next(self._numbers)}", axes)

    def store(self, value: Expr, axes: Sequence[Expr]) -> Tensor:
        tensor = self.define(value, axes)
        self.definitions[tensor] = dataclasses.replace(self.definitions[tensor], role="stored")
        return tensor

    def finish(self, old: Definition, value: Expr) -> list[Definition]:
        """The new definitions that `value` needs, and last `old` with that value."""
        result = self.define(value, old.axes)
        *needed, last = closure({d.tensor: d for d in self.builder.since(self.first)}, [result])
        return [*needed, dataclasses.replace(old, body=last.body)]

    def discard(self) -> None:
        while len(self.definitions) > self.first:
            self.definitions.popitem()
