"""Writes a reduction's term as a sum of products that keep earlier results apart from data.

With `r` for anything computed from earlier results, and `x` for anything that varies along the
axis without them, each product has the form

    A(r) * B(x) * exp(u(x) - r) * ... * (v(x) - r) * ...
"""

import dataclasses
import math
from dataclasses import dataclass

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.scaling import unscale
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, postorder

MOST_PRODUCTS = 8
MOST_VISITS = 512  # a node counts each time that it is used, which can double with every step


@dataclass(frozen=True)
class Gap:
    """`(data - offsets[0] - offsets[1] ...) * scale`, the argument of an exponential."""

    data: Expr
    offsets: tuple[Expr, ...]
    scale: Expr

    def at(self, value: Expr) -> Expr:
        """The gap with `value` for the data. The order keeps large offsets cancelling exactly."""
        for offset in self.offsets:
            value = build.sub(value, offset)
        return value


@dataclass(frozen=True)
class Difference:
    """A factor that is data less `offsets`, and zero outside `mask`.

    It keeps the user's `expr`, whose order of operations may be what makes it accurate.
    `results` are the parts of it that come from earlier results.
    """

    expr: Expr
    offsets: tuple[Expr, ...]
    results: tuple[Expr, ...]
    mask: Expr = build.TRUE


@dataclass(frozen=True)
class Product:
    outer: tuple[Expr, ...] = ()
    divisors: tuple[Expr, ...] = ()
    data: tuple[Expr, ...] = ()
    exponents: tuple[Gap, ...] = ()
    centred: tuple[Difference, ...] = ()
    selects: tuple[Expr, ...] = ()  # the product counts only if these hold; they are not data
    masks: tuple[Expr, ...] = ()  # data that decides which elements the outer factors reach

    def __mul__(self, other: "Product") -> "Product":
        names = (field.name for field in dataclasses.fields(self))
        return Product(*(getattr(self, name) + getattr(other, name) for name in names))


class Expander:
    def __init__(self, axis: Expr, earlier: set[Expr], term: Expr, operands: torch.dtype | None):
        self.axis = axis
        self.operands = operands
        self.visits = 0
        self.dependent = set(earlier)
        for expr in postorder([term]):
            if not self.dependent.isdisjoint(expr.args):
                self.dependent.add(expr)

    def expand(self, expr: Expr) -> list[Product]:
        products = self._expand(expr)
        if len(products) > MOST_PRODUCTS:
            raise Unsupported(f"the term has more than {MOST_PRODUCTS} products")
        return products

    def _visit(self) -> None:
        self.visits += 1
        if self.visits > MOST_VISITS:
            raise Unsupported("too many operations follow an earlier result")

    def _expand(self, expr: Expr) -> list[Product]:
        self._visit()
        if self.axis not in expr.axes:
            return [Product(outer=(expr,))]
        if expr not in self.dependent:
            return [Product(data=(expr,))]
        op, a, b = expr.op, expr.args[0], expr.args[-1]
        minus = Product(outer=(build.const(-1, expr.dtype),))
        if op == "mul":
            return [x * y for x in self.expand(a) for y in self.expand(b)]
        if op == "div" and self.axis not in b.axes:
            return [x * Product(divisors=(b,)) for x in self.expand(a)]
        if op == "div" and b not in self.dependent:
            return [x * Product(data=(build.div(1.0, b),)) for x in self.expand(a)]
        if op == "neg":
            return [x * minus for x in self.expand(a)]
        if op in ("add", "sub"):
            if parts := self._affine(expr):
                nodes = postorder([expr], lambda e: self.axis in e.axes)
                results = tuple(e for e in nodes if e in self.dependent and self.axis not in e.axes)
                offsets = tuple(
                    offset
                    for offset in parts[1]
                    if not set(results).isdisjoint(postorder([offset]))
                )
                return [Product(centred=(Difference(expr, offsets, results),))]
            return self.expand(a) + [x * minus if op == "sub" else x for x in self.expand(b)]
        if op in ("exp", "exp2") and (gap := self._exponent(a, 1 if op == "exp" else math.log(2))):
            return [Product(exponents=(gap,))]
        if op == "where":
            return self._branch(a, expr.args[1]) + self._branch(build.apply("not", a), b, a)
        if op == "round" and expr.value == self.operands:
            # The product rounds its operand to this type anyway, only before the rescaling.
            return self.expand(a)
        raise Unsupported(f"an earlier result is inside `{op}`, from where no factor comes out")

    def _branch(self, holds: Expr, value: Expr, condition: Expr | None = None) -> list[Product]:
        if build.is_const(value, 0):
            return []
        if self.axis not in holds.axes:
            return [x * Product(selects=(holds,)) for x in self.expand(value)]
        if (condition or holds) in self.dependent:
            raise Unsupported("a mask depends on an earlier result")
        return [_masked(product, holds) for product in self.expand(value)]

    def _exponent(self, expr: Expr, factor: float) -> Gap | None:
        expr, scale = unscale(expr)
        parts = self._affine(expr)
        return None if parts is None else Gap(*parts, build.mul(scale, factor))

    def _affine(self, expr: Expr) -> tuple[Expr, tuple[Expr, ...]] | None:
        """Split into data and offsets with `expr == data - sum(offsets)`."""
        self._visit()
        zero = build.const(0, expr.dtype)
        if self.axis not in expr.axes:
            return zero, (build.apply("neg", expr),)
        if expr not in self.dependent:
            return expr, ()
        a, b = expr.args[0], expr.args[-1]
        if expr.op == "neg" and (parts := self._affine(a)):
            return build.apply("neg", parts[0]), tuple(build.apply("neg", x) for x in parts[1])
        if expr.op in ("add", "sub") and (left := self._affine(a)) and (right := self._affine(b)):
            flipped = tuple(build.apply("neg", x) for x in right[1])
            offsets = left[1] + (flipped if expr.op == "sub" else right[1])
            return build.apply(expr.op, left[0], right[0]), offsets
        fixed = self.axis not in b.axes and b not in self.dependent
        if expr.op in ("mul", "div") and fixed and (parts := self._affine(a)):
            scaled = [build.rebuild(expr, (x, b)) for x in (parts[0], *parts[1])]
            return scaled[0], tuple(scaled[1:])
        return None


def _masked(product: Product, mask: Expr) -> Product:
    """Push a mask into every factor, so that what it hides cannot leak as NaN or as a maximum."""
    data = tuple(build.where(mask, factor, 0) for factor in product.data)
    if not data and not product.exponents:
        dtype = (*product.outer, *(factor.expr for factor in product.centred))[0].dtype
        data = (build.cast(mask, dtype),)
    return dataclasses.replace(
        product,
        data=data,
        exponents=tuple(
            dataclasses.replace(gap, data=build.where(mask, gap.data, -math.inf))
            for gap in product.exponents
        ),
        centred=tuple(
            dataclasses.replace(x, mask=build.mul(x.mask, mask)) for x in product.centred
        ),
        masks=(*product.masks, mask),
    )
