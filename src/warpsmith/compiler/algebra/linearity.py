"""Exchanges a sum with the sum of products that its term is affine in.

    sum[j] (s * (sum[k] x[i, k] * w[j, k]) + b[j])
        ->  s * (sum[k] x[i, k] * (sum[j] w[j, k])) + sum[j] b[j]

The outer sum may be a product itself, which re-associates a chain. The way from one sum to the
other leads through views, scales, small addends, selections and further sums, and never through a
conversion. Nothing else may read a tensor on that way: the product would then be computed anyway,
and a mean would no longer be that of the very numbers that it centres.
"""

import dataclasses
from collections.abc import Callable

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.contraction import Contraction, contract, factors_of
from warpsmith.compiler.algebra.draft import Draft
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import CONVOLUTIONS, PREFIX, Expr, Tensor, find
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.schedule.products import as_product, as_vector_product

# The operands in which each operation is affine.
_AFFINE = {"add": (0, 1), "sub": (0, 1), "mul": (0, 1), "div": (0,), "neg": (0,), "where": (1, 2)}
LONGEST_WAY = 64  # definitions; each takes a few of Python's frames


def is_sum(expr: Expr) -> bool:
    """A scan is none: it is written as a sum for each result, but costs far less."""
    if expr.op != "reduce" or not expr.dtype.is_floating_point:
        return False
    return expr.value[0] == "sum" and expr.value[1] != PREFIX


def is_product(expr: Expr) -> bool:
    return is_sum(expr) and bool(as_product(expr) or as_vector_product(expr))


class Exchange:
    """`private` says whether a tensor has one reader. `passed` lists the definitions undone."""

    def __init__(self, draft: Draft, private: Callable[[Tensor], bool], binned: bool) -> None:
        self.draft, self.private, self.binned = draft, private, binned
        self.passed: list[Definition] = []
        self._terms: dict[Expr, int] = {}

    def rewrite(self, root: Definition) -> Expr:
        if not self._reach(root.body.args[1]):
            raise Unsupported("its term is affine in no product")
        return self._enter(Contraction(root.body.dtype), root.body)

    def _reach(self, expr: Expr, way: int = 0) -> int:
        """The terms of the largest product that an expression is affine in; 0 if there is none."""
        if expr not in self._terms:
            operands = (expr.args[n] for n in _AFFINE.get(expr.op, ()))
            found = max([self._reach(operand, way) for operand in operands], default=0)
            if expr.op == "load" and not any(at.reads for at in expr.args):
                found = self._reach_behind(expr.value, way + 1)
            self._terms[expr] = found
        return self._terms[expr]

    def _reach_behind(self, tensor: Tensor, way: int) -> int:
        definition = self.draft.definitions.get(tensor)
        if definition is None or not self.private(tensor):
            return 0
        if way > LONGEST_WAY:
            raise Unsupported("the way to a product is too long")
        body = definition.body
        if is_product(body):
            return self.draft.sizes.count(definition.scope)
        return self._reach(body.args[1] if is_sum(body) else body, way)

    def _enter(self, around: Contraction, total: Expr) -> Expr:
        axis = self.draft.axis(total.args[0].extent)
        term = build.substitute(total.args[1], {total.args[0]: axis})
        return self._push(dataclasses.replace(around, outer=(*around.outer, axis)), term)

    def _push(self, around: Contraction, expr: Expr) -> Expr:
        """The value of `around` with `expr` as one more factor."""
        if expr.op == "load":
            return self._open(around, expr)
        if expr.op not in _AFFINE:
            raise Unsupported("the product has vanished")
        n = max(_AFFINE[expr.op], key=lambda n: self._reach(expr.args[n]))
        main = expr.args[n]
        if expr.op == "neg":
            return build.apply("neg", self._push(around, main))
        if expr.op == "where":
            test = expr.args[0] if n == 1 else build.apply("not", expr.args[0])
            otherwise = around.given(build.apply("not", test))
            rest = self._addend(otherwise, expr.args[3 - n], main)
            return build.add(self._push(around.given(test), main), rest)
        other = expr.args[1 - n]
        if expr.op in ("add", "sub"):
            parts = [self._push(around, main), self._addend(around, other, main)]
            return build.apply(expr.op, *(parts if n == 0 else parts[::-1]))
        if not around.varies(other) and not around.tests:
            return build.apply(expr.op, self._push(around, main), other)
        if expr.op == "div" and other.reads:
            raise Unsupported("the reciprocal of a divisor could overflow")
        return self._push(around.times(other if expr.op == "mul" else build.div(1.0, other)), main)

    def _open(self, around: Contraction, load: Expr) -> Expr:
        if not self._reach(load):
            raise Unsupported("the product has vanished")
        definition = self.draft.definitions[load.value]
        self.passed.append(definition)
        body = definition.at(load.args)
        if not is_sum(body):
            return self._push(around, body)
        if not is_product(definition.body):
            return self._enter(around, body)
        axis = self.draft.axis(body.args[0].extent)
        factors = factors_of(build.substitute(body.args[1], {body.args[0]: axis}))
        mark = body.value[1] if body.value[1] in CONVOLUTIONS else ""
        whole = dataclasses.replace(around.times(*factors), inner=(axis,), convolution=mark)
        return contract(self.draft, whole, self.binned)

    def _addend(self, around: Contraction, addend: Expr, main: Expr) -> Expr:
        """The part of a bias. What is as large as the product may cancel it term by term."""
        if build.is_const(addend, 0) and not around.factors:
            return addend
        if 2 * self._spread(addend) > self._spread(main):
            raise Unsupported("summed apart, the two sides of a difference would cancel")
        return contract(self.draft, around.times(addend))

    def _spread(self, expr: Expr) -> int:
        """How many different values it can take."""
        sizes, loads = self.draft.sizes, find([self.draft.without_copies(expr)], "load")
        counts = (min(sizes.count(x.value.shape), sizes.count(x.axes)) for x in loads)
        return max(counts, default=sizes.count(expr.axes))
