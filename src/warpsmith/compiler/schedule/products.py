"""Recognises sums that are matrix products."""

from typing import NamedTuple

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr


class Factored(NamedTuple):
    """`term == left * right * outside`, where `outside` does not vary along the summed axis."""

    left: Expr
    right: Expr
    outside: Expr

    @property
    def sides(self) -> tuple[frozenset[Expr], frozenset[Expr]]:
        return self.left.axes - self.right.axes, self.right.axes - self.left.axes


def factor(term: Expr, axis: Expr, among: frozenset[Expr] | None = None) -> Factored | None:
    """Split a term into two operands that each have an axis of their own (from `among`)."""
    if not term.dtype.is_floating_point:
        return None
    counted = term.axes if among is None else among
    outside: list[Expr] = []
    factors = [term]
    # Open only products that span all the axes, so that operands keep their own rounding.
    while wide := [f for f in factors if f.axes & counted >= term.axes & counted]:
        if wide[0].op not in ("mul", "div") or (
            wide[0].op == "div" and axis in wide[0].args[1].axes
        ):
            return None
        factors.remove(wide[0])
        a, b = wide[0].args
        for part in (a, build.div(1.0, b) if wide[0].op == "div" else b):
            (factors if axis in part.axes else outside).append(part)
    if len(factors) < 2:
        return None
    widest = max(factors, key=lambda f: len(f.axes & counted))
    groups: tuple[list[Expr], list[Expr]] = [], []
    for part in factors:
        groups[not part.axes & counted <= widest.axes].append(part)
    found = Factored(*(build.product(group, term.dtype) for group in (*groups, outside)))
    return found if all(side & counted for side in found.sides) else None


def as_product(expr: Expr) -> Factored | None:
    if expr.op != "reduce" or expr.value[0] != "sum":
        return None
    return factor(expr.args[1], expr.args[0])


def as_vector_product(expr: Expr) -> Factored | None:
    """A matrix times a vector: only one operand has an axis of its own."""
    if expr.op != "reduce" or expr.value[0] != "sum" or expr.args[1].op != "mul":
        return None
    axis, term = expr.args
    left, right = term.args
    found = Factored(left, right, build.const(1, term.dtype))
    return (
        found
        if axis in left.axes & right.axes and left.reads and right.reads and any(found.sides)
        else None
    )
