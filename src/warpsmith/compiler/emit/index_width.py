"""Decides whether a kernel's positions and offsets fit 32 bits, which GPUs handle twice as fast."""

import functools

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import INDEX, Expr, find, postorder
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import Kernel

LIMIT = 2**31 - 2**20  # leaves room for a tile that overhangs


@functools.lru_cache(maxsize=1 << 14)
def magnitude(expr: Expr) -> Expr | None:
    """A bound on an integer made of positions and sizes; None for any other value."""
    if expr.dtype != INDEX or expr.reads:
        return None
    if expr.op == "param":
        return build.ZERO  # a length or block size: covered by its axis, and by LIMIT
    if expr.op == "axis":
        return expr.extent
    if expr.on_host and not find([expr], "param"):
        return build.apply("abs", expr)
    parts = [magnitude(arg) for arg in (expr.args[1:] if expr.op == "where" else expr.args)]
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    if expr.op == "mul":
        return build.product(known)
    if expr.op == "mod":
        return known[1]
    if expr.op in ("floordiv", "truncdiv"):
        positive = expr.args[1].on_host and index.less(build.ZERO, expr.args[1])
        return build.add(build.apply("floordiv", *known), 1) if positive else known[0]
    if expr.op in ("abs", "minimum", "maximum", "where"):
        return build.apply("maximum", known[0], known[-1])
    return build.total(known) if expr.op in ("add", "sub") else None


def fits_32_bits(kernel: Kernel, sizes: Sizes) -> bool:
    """If so for the example, that becomes a condition of the plan."""
    exprs = kernel.exprs()
    roots = [*exprs, *kernel.tiles, *(sizes.address(load) for load in find(exprs, "load"))]
    bounds = dict.fromkeys(map(magnitude, postorder(roots)))  # guards are printed in this order
    known = [bound for bound in bounds if bound is not None]
    if any(sizes(bound) >= LIMIT for bound in known):
        return False
    return all(sizes.holds(build.apply("lt", bound, LIMIT)) for bound in known)
