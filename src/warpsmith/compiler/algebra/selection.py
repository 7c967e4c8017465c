"""Collapses a sum of products in which one operand is zero but for one place.

    sum[k] where(k == i, a[k], 0) * b[k, j]   ->   a[i] * b[i, j] + sum[k] 0 * b[k, j]

The last sum is zero, or NaN where eager would have multiplied a zero by an infinity or a NaN.
"""

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.contraction import factors_of
from warpsmith.compiler.algebra.draft import Draft, conjuncts
from warpsmith.compiler.algebra.operand_sums import summed
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr
from warpsmith.compiler.ir.program import Definition


def collapse(draft: Draft, root: Definition, opened: Expr) -> Expr:
    """`opened` is the root's term, with the definitions of its operands written out."""
    axis, factors = root.body.args[0], factors_of(opened)
    for n, factor in enumerate(factors):
        if (place := _only_place(factor, axis)) is not None:
            others = build.product([*factors[:n], *factors[n + 1 :]], opened.dtype)
            spoilt = summed(draft, axis, [], build.mul(others, 0))
            term = build.substitute(opened, {axis: place})
            return build.add(build.where(build.in_range(place, axis.extent), term, 0), spoilt)
    raise Unsupported("no operand selects one term")


def _only_place(factor: Expr, axis: Expr) -> Expr | None:
    if factor.op != "cast" and not (factor.op == "where" and build.is_const(factor.args[2], 0)):
        return None
    for test in conjuncts(factor.args[0]):
        if test.op == "eq" and all(map(index.is_index, test.args)):
            gap = build.sub(*test.args)
            for place in (build.sub(axis, gap), build.add(axis, gap)):
                if axis not in place.axes:
                    return place
    return None
