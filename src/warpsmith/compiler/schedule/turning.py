"""Transposes a product's operand ahead, where tensor cores cannot read it as it lies.

    y[i, n] = sum[k](x[i, k] * w[k, n])   ->   t[n, k] = w[k, n]
                                               y[i, n] = sum[k](x[i, k] * t[n, k])

Hopper reads 16-bit operands in either order, but float32 and FP8 only with the summed axis
contiguous. The copy is made inside each call, so it cannot outlive an update of the weights.
"""

import dataclasses
from collections.abc import Callable

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import HALVES, Expr, find
from warpsmith.compiler.schedule.axes import temporary
from warpsmith.compiler.schedule.fuse import Fused, nests
from warpsmith.compiler.schedule.operands import precision
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes

LEAST_REUSE = 1024  # rows that read each element: several tiles, each of which would turn it
LEAST_WORK = 2**29  # multiplications; a smaller product takes no longer than one more launch


def turned_ahead(
    fused: Fused, sizes: Sizes, scratch: Callable[[str], str]
) -> tuple[list[Fused], Fused]:
    """The copies that may pay, and the stage that reads them."""
    copies: list[Fused] = []
    table = {}
    for total in find(fused.values, "reduce") if not fused.columns else ():
        product, axis = as_product(total), total.args[0]
        if product is None or nests(total) or total.axes != set(fused.axes):
            continue
        halves = precision(product[:2], total.value[1]) in HALVES
        if halves or sizes.count({*total.axes, axis}) < LEAST_WORK:
            continue
        loads = {}
        for operand, others in zip(product[:2], reversed(product.sides), strict=True):
            if _strides_over(operand, axis, sizes) and sizes.count(others) >= LEAST_REUSE:
                axes = (*(at for at in operand.args if at.axes and at is not axis), axis)
                loads[operand] = temporary(scratch("turned"), axes, operand.value.dtype)
                copies.append(Fused(axes, (loads[operand],), (operand,), fused.sources))
        table[total] = build.rebuild(total, (axis, *build.replace([total.args[1]], loads)))
    return copies, dataclasses.replace(fused, values=tuple(build.replace(fused.values, table)))


def _strides_over(operand: Expr, axis: Expr, sizes: Sizes) -> bool:
    """True for a plain matrix, or batch of them, that is not contiguous along the axis."""
    if operand.op != "load":
        return False
    moving = [at for at in operand.args if at.axes]
    plain = len(moving) == len(operand.axes) and all(at.op == "axis" for at in moving)
    return plain and sizes.steps(operand).get(axis) is not build.ONE
