"""Positive factors, which pass through `max` and can be folded into an exponential."""

import math

import torch

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr

LOG2_E = math.log2(math.e)


def is_positive(expr: Expr) -> bool:
    """True for a value known on the host to be finite and above zero."""
    if not expr.on_host:
        return False
    if expr.op == "const":
        return bool(1e-30 < expr.value < 1e30)
    if index.is_index(expr):
        return index.less(build.ZERO, expr) is True
    if expr.op == "pow":
        return (
            is_positive(expr.args[0])
            and expr.args[1].op == "const"
            and abs(expr.args[1].value) <= 2
        )
    return expr.op in ("mul", "div", "add", "sqrt", "rsqrt", "cast") and (
        expr.dtype.is_floating_point and all(is_positive(arg) for arg in expr.args)
    )


def unscale(expr: Expr) -> tuple[Expr, Expr]:
    """Write a float as `core * scale` with a positive scale, looking through masks.

    where(m, x * 0.125, -inf)  ->  where(m, x, -inf), 0.125
    """
    one = build.const(1, expr.dtype)
    if not expr.dtype.is_floating_point or expr.on_host:
        return expr, one
    if expr.op in ("mul", "div") and is_positive(expr.args[1]):
        core, scale = unscale(expr.args[0])
        return core, build.apply(expr.op, scale, expr.args[1])
    if expr.op == "mul" and is_positive(expr.args[0]):
        core, scale = unscale(expr.args[1])
        return core, build.mul(scale, expr.args[0])
    if expr.op == "where":
        condition, a, b = expr.args
        if _scale_free(b):
            core, scale = unscale(a)
            return build.where(condition, core, b), scale
        if _scale_free(a):
            core, scale = unscale(b)
            return build.where(condition, a, core), scale
    return expr, one


def rescale(expr: Expr, core: Expr) -> Expr:
    """Undo `unscale(expr)` on one value of its core, step by step, so that it rounds alike."""
    if unscale(expr)[0] is expr:
        return core
    a, b = expr.args[-2:]
    if expr.op == "where":
        return rescale(a if _scale_free(b) else b, core)
    return build.rebuild(expr, (rescale(a, core), b) if is_positive(b) else (a, rescale(b, core)))


def _scale_free(expr: Expr) -> bool:
    return expr.op == "const" and (expr.value == 0 or math.isinf(expr.value))


def reference_of(peak: Expr) -> Expr:
    """A finite reference keeps -inf - -inf out of rows that have seen nothing yet."""
    limit = torch.finfo(peak.dtype).max
    return build.apply("minimum", build.apply("maximum", peak, -limit), limit)


def exp_scaled(gap: Expr, scale: Expr) -> Expr:
    """`exp(gap * scale)` with one multiplication.

    The caller subtracts first: scaling the operands would overflow a mask of `finfo.min`.
    """
    return build.apply("exp2", build.mul(gap, build.mul(scale, LOG2_E)))


def scaled_gap(weight: Expr) -> tuple[Expr, Expr] | None:
    """`x - top` and `c` of `exp2((x - top) * c)`, if `c` is a moderate, positive constant."""
    if weight.op != "exp2" or weight.args[0].op != "mul":
        return None
    gap, scale = weight.args[0].args
    known = gap.op == "sub" and scale.op == "const" and 2**-20 < scale.value < 2**20
    return (gap, scale) if known else None
