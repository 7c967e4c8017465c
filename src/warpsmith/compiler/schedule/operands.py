"""Operands that a product can read as they lie: FP8 under a scale, and pages named by a table."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import FP8, HALVES, Expr, find
from warpsmith.compiler.schedule.sizes import Specialise


class Scaled(NamedTuple):
    """`core` times all of `scales`."""

    core: Expr
    scales: tuple[Expr, ...] = ()


def is_fp8(expr: Expr) -> bool:
    return expr.op == "load" and expr.value.dtype in FP8


def as_scaled(
    expr: Expr, rounding: torch.dtype | None, is_core: Callable[[Expr], bool] = is_fp8
) -> Scaled | None:
    """Take the scales off a quantised value, looking through a cast to `rounding`."""
    if is_core(expr):
        return Scaled(expr)
    if expr.op == "round" and expr.value == rounding:
        return as_scaled(expr.args[0], rounding, is_core)
    if expr.op not in ("mul", "div"):
        return None
    a, b = expr.args
    for value, scale in ((a, b), (b, a)) if expr.op == "mul" else ((a, build.div(1.0, b)),):
        if scale.axes < value.axes and (inner := as_scaled(value, rounding, is_core)):
            return Scaled(inner.core, (*inner.scales, scale))
    return None


def pull_scales(expr: Expr) -> Expr | None:
    """Leave a product's FP8 operands bare.

    sum[d]((q[i, d] * a[i]) * (k[j, d] * b[j]))  ->  sum[d](q[i, d] * k[j, d]) * (a[i] * b[j])
    sum[j](p[i, j] * (v[j, e] * c[j]))           ->  sum[j]((p[i, j] * c[j]) * v[j, e])
    """
    if expr.op != "reduce" or expr.value[0] != "sum" or expr.args[1].op != "mul":
        return None
    (axis, term), rounding = expr.args, expr.value[1]
    sides = [as_scaled(arg, rounding) or Scaled(arg) for arg in term.args]
    if not any(side.scales for side in sides):
        return None
    operands, outside = [side.core for side in sides], []
    for n, side in enumerate(sides):
        other = sides[1 - n].core
        for scale in side.scales:
            if axis not in scale.axes:
                outside.append(scale)
                continue
            # A weight times a small scale would underflow float16.
            moves = scale.axes <= other.axes and other.op != "load" and rounding != torch.float16
            taker = 1 - n if moves else n
            operands[taker] = build.mul(operands[taker], scale)
    total = build.reduce("sum", axis, build.mul(*operands), rounding)
    return build.mul(total, build.product(outside, expr.dtype))


def precision(operands: Sequence[Expr], allowed: torch.dtype | str | None) -> torch.dtype | None:
    """The type in which tensor cores take a product whose operands may round to `allowed`.

    FP8 products are summed with about 14 bits, which only a 16-bit result hides.
    """
    allowed = None if isinstance(allowed, str) else allowed  # a mark allows nothing
    exact = (d for d in (FP8 if allowed else HALVES) if all(build.exact_in(x, d) for x in operands))
    return next(exact, allowed)


def page_steps(load: Expr) -> list[Expr]:
    """Each `position // page` at which the load reads a table for its own indices."""
    tables = find(load.args, "load")
    return [at for table in tables for at in table.args if at.op == "floordiv" and at.axes]


class Pages(NamedTuple):
    """A load that finds each `size` positions of the axis `keys` in one page.

    `picks` has the indices that are data, by dimension, in terms of the page's `number`.
    """

    load: Expr
    keys: Expr
    number: Expr
    size: Expr
    picks: dict[int, Expr]

    @property
    def rows(self) -> frozenset[Expr]:
        """The axes that have tables of their own."""
        return frozenset().union(*(at.axes for at in self.picks.values())) - {self.number}


def pages_of(load: Expr, axis: Expr) -> Pages | None:
    """None unless a table is read at `axis // size`, or at `axis` itself for pages of one."""
    size = next((step.args[1] for step in page_steps(load) if step.args[0] is axis), build.ONE)
    if size.op != "const" or size.value < 1:
        return None
    number, slot = build.axis("page", build.ceil_div(axis.extent, size)), build.axis("slot", size)
    position = {axis: build.add(build.mul(number, size), build.ZERO if size is build.ONE else slot)}
    picks = {dim: build.substitute(at, position) for dim, at in enumerate(load.args) if at.reads}
    used = frozenset().union(*(at.axes for at in picks.values()))
    if number not in used or slot in used or find(picks.values(), "reduce", "var", "across", "dot"):
        return None
    return Pages(load, axis, number, size, picks)


def fix_page_sizes(values: Sequence[Expr]) -> None:
    """A kernel is made for one size of page: it decides how tiles are fetched."""
    pages = [step.args[1] for load in find(values, "load") for step in page_steps(load)]
    if unknown := [page for page in pages if page.on_host and page.op != "const"]:
        raise Specialise(unknown)
