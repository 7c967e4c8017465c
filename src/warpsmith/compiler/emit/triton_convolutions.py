"""Prints a dense convolution's tile loops, so that Triton can see which loads are whole vectors.

Triton knows of a parameter only whether 16 divides it, which says nothing of 4 or 24 channels. So
the numbers that follow from the weight's shape are part of the text here.
"""

import math
from collections import defaultdict

from warpsmith.compiler.emit import triton_emitter
from warpsmith.compiler.emit.index_width import LIMIT, magnitude
from warpsmith.compiler.emit.source import Source, Value
from warpsmith.compiler.emit.triton_emitter import TritonEmitter
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import CONVOLUTION_TF32, Expr, postorder
from warpsmith.compiler.schedule.convolution_tiling import PAIR
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import Kernel
from warpsmith.measure.devices import Device


def emit_triton(
    kernel: Kernel, sizes: Sizes, name: str, device: Device, descriptors: bool, tf32: bool
) -> Source:
    """Any kernel. `tf32` is the setting for products, which convolutions do not follow."""
    if not kernel.convolution:
        return triton_emitter.emit_triton(kernel, sizes, name, device, descriptors, tf32)
    tf32 = kernel.convolution == CONVOLUTION_TF32
    return ConvolutionEmitter(kernel, sizes, name, device, descriptors, tf32).emit()


class ConvolutionEmitter(TritonEmitter):
    """It also prints the nodes `masked` and `pair` of `schedule/convolution_tiling.py`."""

    leaves = (*TritonEmitter.leaves, "masked")
    condition: Value | None = None

    def emit(self) -> Source:
        # Only offsets outgrow 32 bits. Positions are divided, which is slow in 64.
        nodes = postorder([*self.kernel.exprs(), *self.kernel.tiles])
        self.narrow = all(self._is_small(expr) for expr in nodes)
        return super().emit()

    def _is_small(self, expr: Expr) -> bool:
        bound = magnitude(expr)
        return bound is None or self.sizes.holds(build.apply("lt", bound, LIMIT))

    def length(self, axis: Expr) -> str:
        if axis.extent.op == "const" and axis.extent.value < LIMIT:
            return str(axis.extent.value)
        return super().length(axis)

    def elementwise(self, expr: Expr) -> Value:
        if expr.op == "pair":
            dims = self.kernel.dims(expr.axes)
            both = (self._spread(self.value(arg), dims, expr.dtype) for arg in expr.args)
            return self.fresh(f"tl.join({', '.join(both)})", dims)
        if expr.op != "masked":
            return super().elementwise(expr)
        self.condition = self.value(expr.args[0])
        return self.load(expr.args[1])

    def store(self, target: Expr, value: Value) -> None:
        """A pair's store is the last statement, so it may give the rows another meaning."""
        if PAIR in target.axes:
            rows = next(axis for axis in value.dims if self.kernel.tiles[axis].knob == "rows")
            name, size = rows.value, self.block(rows)
            shape = [f"2 * {size}" if axis is rows else self.block(axis) for axis in value.dims]
            turned = ".permute(0, 2, 1)" if rows is value.dims[0] else ""
            value = self.fresh(f"{value.text}{turned}.reshape({', '.join(shape)})", value.dims)
            self.line(f"{name} = {name}_start + tl.arange(0, 2 * {size}) // 2")
            self.line(f"{name}_inside = {name} < {self.length(rows)}")
            self.values = {PAIR: self.fresh(f"tl.arange(0, 2 * {size}) % 2", (rows,))}
        super().store(target, value)

    def _pointer(self, access: Expr) -> tuple[Value, str]:
        condition, self.condition = self.condition, None
        pointer, mask = super()._pointer(access)
        if condition:
            mask = f"{f'{mask} & ' if mask else ', mask='}{self.align(condition, pointer.dims)}"
        return pointer, mask

    def _sum(self, position: Expr) -> list[Value]:
        """One term for each of a tile's dimensions, with the one that the loop changes last."""
        wide = not self._is_small(position)
        groups: dict[tuple[Expr, ...], list[str]] = defaultdict(list)
        for part, step in index.linear(position).items():
            value = self.value(build.ONE if part is None else part)
            text = f"tl.cast({value.text}, tl.int64)" if wide else value.text
            groups[value.dims].append(" * ".join([text, *self._factors(step)]))

        def rank(dims: tuple[Expr, ...]) -> tuple[int, bool]:
            return len(dims), any(self.kernel.tiles[axis].knob == "depth" for axis in dims)

        return [self.fresh(" + ".join(groups[dims]), dims) for dims in sorted(groups, key=rank)]

    def _factors(self, step: Expr) -> list[str]:
        common = step.value if step.op == "const" else math.gcd(*index.poly(step).values())
        rest = build.apply("floordiv", step, common) if step.op != "const" else build.ONE
        return [self.value(n).text for n in (rest, build.const(common)) if n is not build.ONE]
