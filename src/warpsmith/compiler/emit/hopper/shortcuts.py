"""Rewrites that leave fewer instructions for each element of a tile. They add these nodes:

| op    | args    | meaning                                                    |
|-------|---------|------------------------------------------------------------|
| fused | a, b, c | `a * b + c`, rounded once                                  |
| above | x       | the next float: see `just_above` in the library            |
| start | axis    | of a column's position, the part that a thread's all share |
| lane  | axis    | the rest, which is a constant for each of its registers    |
"""

import math

import torch

from warpsmith.compiler.algebra.scaling import scaled_gap
from warpsmith.compiler.emit.index_width import LIMIT, magnitude
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import INDEX, Expr, node, postorder
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import Kernel


def shortcut(rows: Expr, kernel: Kernel, sizes: Sizes, expr: Expr) -> Expr | None:
    return (
        (None if sizes.exact else _fused_exponent(expr))
        or _one_test_for_ties(expr)
        or _against_lanes(expr, rows, kernel, sizes)
        or _label_against_lanes(expr, rows, kernel, sizes)
    )


def _against_lanes(expr: Expr, rows: Expr, kernel: Kernel, sizes: Sizes) -> Expr | None:
    """`i - j < c` becomes `i - c - start(j) < lane(j)`, whose right side is a constant.

    That leaves one instruction for each element, and no registers that hold positions.
    """
    if expr.op not in ("lt", "le", "eq", "ne") or not all(map(index.is_index, expr.args)):
        return None
    dims, parts = kernel.dims(expr.axes), index.linear(build.sub(*expr.args))
    step = parts.pop(dims[-1], None) if len(dims) == 2 and dims[0] is rows else None
    rest = build.total(build.mul(part or build.ONE, factor) for part, factor in parts.items())
    if step is None or step.op != "const" or dims[1] in rest.axes:
        return None
    bound = magnitude(node("add", (rest, build.mul(dims[1], step)), INDEX))
    if bound is None or abs(step.value) > 2**10 or not sizes.holds(build.apply("lt", bound, LIMIT)):
        return None
    start, lane = (node(part, (dims[1],), torch.int32) for part in ("start", "lane"))
    left = build.add(build.cast(rest, torch.int32), build.mul(start, step.value))
    return build.apply(expr.op, left, build.mul(lane, -step.value))


def _label_against_lanes(expr: Expr, rows: Expr, kernel: Kernel, sizes: Sizes) -> Expr | None:
    """The same for `j == label[i]`, which would otherwise compare 64 bits."""
    dims = kernel.dims(expr.axes)
    if expr.op != "eq" or len(dims) != 2 or dims[0] is not rows or dims[1] not in expr.args:
        return None
    label = expr.args[expr.args[0] is dims[1]]
    if dims[1] in label.axes or not sizes.holds(build.apply("lt", dims[1].extent, 2**30)):
        return None
    label = build.apply("minimum", build.apply("maximum", label, -1), 2**30 + 2**20)
    start, lane = (node(part, (dims[1],), torch.int32) for part in ("start", "lane"))
    return build.apply("eq", build.sub(build.cast(label, torch.int32), start), lane)


def _fused_exponent(expr: Expr) -> Expr | None:
    """`exp2((x - top) * c)` becomes `exp2(fma(x, c, -top * c))`, where `x` comes from a product.

    Rounding `top * c` errs as much as the rounding of `x` did. For a huge `top` that could
    overflow, so there `c` gives way to a power of two, which multiplies exactly. From 2**27 on
    that changes nothing, since the float under `top` has next to no weight either way.
    """
    if (parts := scaled_gap(expr)) is None:
        return None
    difference, scale = parts
    x, top = difference.args
    summed = any(e.op == "dot" or (e.op == "var" and e.axes == x.axes) for e in postorder([x]))
    if not top.axes < x.axes or not summed:
        return None
    if any(2**20 <= abs(fill) * scale.value <= 2**27 for fill in _fills(x)):
        return None  # a fill was not rounded, so a row that holds nothing else must be exact
    size = build.apply("abs", top)
    exact = build.where(
        build.apply("lt", size, 2.0**100),
        build.const(2.0 ** math.ceil(math.log2(scale.value))),
        1.0,
    )
    factor = build.where(build.apply("lt", size, 2**27 / scale.value), scale, exact)
    shift = build.apply("neg", build.mul(top, factor))
    return build.rebuild(expr, [node("fused", (x, factor, shift), x.dtype)])


def _fills(x: Expr) -> list[float]:
    """The constants that masks can turn `x` into."""
    masks = (e for e in postorder([x], lambda e: e.op != "dot") if e.op == "where")
    arms = ({mask: arm} for mask in masks for arm in mask.args[1:] if arm.op == "const")
    filled = (build.replace([x], table)[0] for table in arms)
    return [value.value for value in filled if value.op == "const"]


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
