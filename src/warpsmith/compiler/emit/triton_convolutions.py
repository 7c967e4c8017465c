"""Prints a dense convolution's tile loops, so that Triton can see which loads are whole vectors.

Triton knows of a parameter only whether 16 divides it, which says nothing of 4 or 24 channels. So
the numbers that follow from the weight's shape are part of the text here.
"""

import math
from collections import defaultdict

from warpsmith.compiler.emit.index_width import LIMIT, magnitude
from warpsmith.compiler.emit.source import Source, Value
from warpsmith.compiler.emit.triton_emitter import TritonPrinter
from warpsmith.compiler.emit.triton_ops import narrowed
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
        return TritonPrinter(kernel, sizes, name, device, descriptors, tf32).emit()
    tf32 = kernel.convolution == CONVOLUTION_TF32
    return ConvolutionPrinter(kernel, sizes, name, device, descriptors, tf32).emit()


class ConvolutionPrinter(TritonPrinter):
    """It also prints the nodes `masked` and `pair` of `schedule/convolution_*.py`."""

    leaves = (*TritonPrinter.leaves, "masked")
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
        if PAIR in target.axes:
            super().store(target, self._interleaved(value))
        elif self._hides_order(target):
            self._store_flat(target, value)
        else:
            super().store(target, value)

    def _interleaved(self, pair: Value) -> Value:
        """A pair's store is the last statement, so it may give the rows another meaning."""
        rows = next(filter(self._is_rows, pair.dims))
        name, size = rows.value, self.block(rows)
        self.line(f"{name} = {name}_start + tl.arange(0, 2 * {size}) // 2")
        self.line(f"{name}_inside = {name} < {self.length(rows)}")
        self.values = {PAIR: self.fresh(f"tl.arange(0, 2 * {size}) % 2", (rows,))}
        shape = [f"2 * {size}" if axis is rows else self.block(axis) for axis in pair.dims]
        turned = ".permute(0, 2, 1)" if rows is pair.dims[0] else ""
        return self.fresh(f"{pair.text}{turned}.reshape({', '.join(shape)})", pair.dims)

    def _store_flat(self, target: Expr, value: Value) -> None:
        """Positions run fastest. In two dimensions, Triton's releases would differ on that."""
        pointer, mask = self._pointer(target)
        shape, turned = self._shape(pointer.dims), self._is_rows(pointer.dims[0])
        tiles = pointer.text, narrowed(self.align(value, pointer.dims), target.value.dtype)
        count = " * ".join(map(self.block, pointer.dims))
        flat = (
            f"tl.broadcast_to({tile}, {shape}){'.trans()' * turned}.reshape({count})"
            for tile in (*tiles, *mask.split("mask=")[1:])
        )
        self.line(f"tl.store({', '.join(self.fresh(tile).text for tile in flat)})")

    def _is_rows(self, axis: Expr) -> bool:
        return self.kernel.tiles[axis].knob == "rows"

    def _hides_order(self, target: Expr) -> bool:
        """Whether positions lie closest in memory, though no two are certain to be neighbours."""
        dims = self.kernel.dims(target.axes)
        steps = index.linear(self.sizes.address(target))
        tiled = [part for part in steps if part and not part.axes.isdisjoint(dims)]
        if len(dims) < 2 or not tiled:
            return False
        part = min(tiled, key=lambda part: abs(self.sizes(steps[part])))
        even = part.op == "mod" and part.args[1].op == "const" and part.args[1].value % 2 == 0
        plain = steps[part] is build.ONE and (part.op == "axis" or even)
        return not plain and any(map(self._is_rows, self.kernel.dims(part.axes)))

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
