"""Where a rewrite writes its new definitions, before it is known whether they pay."""

import dataclasses
import itertools
from collections.abc import Container, Iterable, Sequence

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, compute_dtype, find
from warpsmith.compiler.ir.program import Builder, Definition, closure
from warpsmith.compiler.schedule.sizes import Sizes


def conjuncts(test: Expr) -> list[Expr]:
    if test.op == "and":
        return [part for arg in test.args for part in conjuncts(arg)]
    return [] if test is build.TRUE else [test]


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

    def copy_behind(self, expr: Expr) -> Definition | None:
        """The view or the laid-out copy that a load reads."""
        if expr.op != "load" or expr.value in self.results or any(at.reads for at in expr.args):
            return None
        found = self.definitions.get(expr.value)
        if found is None or found.body.op == "reduce":
            return None
        return found if found.role == "stored" or found.body.op == "load" else None

    def without_views(self, expr: Expr) -> Expr:
        def look(load: Expr) -> Expr | None:
            view = self.copy_behind(load)
            if view is None or view.role == "stored":
                return None
            return self.without_views(view.at(load.args))

        return build.rewrite([expr], look)[0]

    def define(self, value: Expr, axes: Sequence[Expr]) -> Tensor:
        return self.builder.define(
            [axis.extent for axis in axes],
            compute_dtype(value.dtype),
            lambda *at: build.substitute(value, dict(zip(axes, at, strict=True))),
        )

    def store(self, value: Expr, axes: Sequence[Expr]) -> Tensor:
        tensor = self.define(value, axes)
        self.definitions[tensor] = dataclasses.replace(self.definitions[tensor], role="stored")
        return tensor

    def finish(self, old: Definition, value: Expr) -> list[Definition]:
        """The new definitions that `value` needs, and last `old` with that value."""
        result = self.define(value, old.axes)
        made = itertools.islice(
            reversed(self.definitions.items()), len(self.definitions) - self.first
        )
        *needed, last = closure(dict(reversed(list(made))), [result])
        return [*needed, dataclasses.replace(old, body=last.body)]

    def discard(self) -> None:
        while len(self.definitions) > self.first:
            self.definitions.popitem()
