"""Rewrites that leave fewer instructions for each element of a tile. They add two kinds of node.

| op     | args    | meaning                                        |
|--------|---------|------------------------------------------------|
| fused  | a, b, c | `a * b + c`, rounded once                      |
| above  | x       | the next float: see `just_above` in the library |
"""

import math

import torch

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr, node, postorder


def shortcut(rows: Expr, expr: Expr) -> Expr | None:
    return _fused_exponent(expr) or _row_against_column(expr, rows) or _one_test_for_ties(expr)


def _row_against_column(expr: Expr, rows: Expr) -> Expr | None:
    """`i - j < c` becomes `i < j + c`, which leaves one instruction for each element."""
    if expr.op not in ("lt", "le", "eq", "ne") or not all(map(index.is_index, expr.args)):
        return None
    sides: dict[bool, list[Expr]] = {True: [], False: []}
    for part, step in index.linear(build.sub(*expr.args)).items():
        sides[part is not None and rows in part.axes].append(build.mul(part or build.ONE, step))
    left, right = build.total(sides[True]), build.sub(0, build.total(sides[False]))
    if left.axes >= expr.axes or not left.axes:
        return None
    return node(expr.op, (left, right), torch.bool)


def _fused_exponent(expr: Expr) -> Expr | None:
    """`exp2((x - top) * c)` becomes `exp2(fma(x, c, -top * c))`, where `x` comes from a product.

    Rounding `top * c` errs as much as the rounding of `x` did. For a huge `top` that could
    overflow, so there `c` gives way to a power of two, which multiplies exactly.
    """
    if expr.op != "exp2" or expr.args[0].op != "mul":
        return None
    difference, scale = expr.args[0].args
    if difference.op != "sub" or scale.op != "const" or not 2**-20 < scale.value < 2**20:
        return None
    x, top = difference.args
    summed = any(e.op == "dot" or e.op == "var" and e.axes == x.axes for e in postorder([x]))
    if not top.axes < x.axes or not summed:
        return None
    size = build.apply("abs", top)
    exact = build.where(
        build.apply("lt", size, 2.0**100),
        build.const(2.0 ** math.ceil(math.log2(scale.value))),
        1.0,
    )
    factor = build.where(build.apply("lt", size, 2**20 / scale.value), scale, exact)
    shift = build.apply("neg", build.mul(top, factor))
    return build.rebuild(expr, [node("fused", (x, factor, shift), x.dtype)])


def _one_test_for_ties(expr: Expr) -> Expr | None:
    """`(x == least) | (x != x)` becomes `~(above(least) <= x)`, where no `x` is under `least`."""
    if expr.op != "or" or expr.args[0].op != "eq" or expr.args[0].args[0].dtype != torch.float32:
        return None
    x, best = expr.args[0].args
    if expr.args[1] is not build.apply("ne", x, x):
        return None
    for kind in ("min", "max"):
        parts = best.args if best.op == f"{kind}imum" else (best,)
        if any(p.op == "across" and p.value[0] == kind and p.args[1] is x for p in parts):
            if kind == "max":
                x, best = build.apply("neg", x), build.apply("neg", best)
            return build.apply("not", build.apply("le", node("above", (best,), best.dtype), x))
    return None
