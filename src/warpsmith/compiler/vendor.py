"""Hands a large product with nothing fused into it to the vendor's library."""

from warpsmith.base import cache
from warpsmith.compiler.emit.source import Source, Window, comment, window
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import HALVES
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import Kernel, Store
from warpsmith.compiler.steps import Step

LARGE = 2**33  # multiplications


def vendor_step(fused: Fused, sizes: Sizes) -> Step | None:
    """None unless the stage is `c = a @ b`, perhaps times a constant, in 16 bits."""
    if len(fused.values) != 1 or len(fused.axes) != 2 or fused.columns:
        return None
    (value,), (target,), scale = fused.values, fused.targets, 1.0
    if value.op == "mul" and value.args[1].op == "const":
        value, scale = value.args[0], value.args[1].value
    product = as_product(value)
    if product is None or not build.is_const(product.outside, 1) or not 0 < abs(scale) < 1e30:
        return None
    (rows, columns), depth, dtype = fused.axes, value.args[0], target.value.dtype
    left, right = product[:2] if rows in product.left.axes else (product.right, product.left)
    wanted = {"a": (left, rows, depth), "b": (right, depth, columns), "c": (target, rows, columns)}
    windows = {}
    for name, (load, *axes) in wanted.items():
        box = window(load, sizes) if load.op == "load" and load.value.dtype == dtype else None
        if box is None or set(box.axes) != set(axes) or build.ONE not in box.strides:
            return None
        strides = tuple(box.strides[box.axes.index(axis)] for axis in axes)
        windows[name] = Window(box.tensor, tuple(axes), strides, box.offset)
    if dtype not in HALVES or sizes.count((rows, columns, depth)) < LARGE:
        return None
    body = f"    c.addmm_(a, b, beta=0, alpha={scale!r})\n"
    name = f"ws_vendor_{cache.digest(body)[:6]}"
    lines = ["import torch\n\n", *(comment(f"from {line}") for line in fused.sources)]
    source = Source(name, "\n".join([*lines, f"def {name}(a, b, c):", body]), {**windows})
    kernel = Kernel({}, [], [Store(target, fused.values[0])], fused.sources)
    return Step(kernel, source, {}, "a plain product: the vendor library's")
