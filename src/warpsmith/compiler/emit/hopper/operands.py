"""Rewrites tile expressions for the tensor cores, which want a right operand in shared memory.

It adds three kinds of node:

| op     | args              | value          | meaning                                     |
|--------|-------------------|----------------|---------------------------------------------|
| shared | a load            | its wave       | an operand that stays in shared memory      |
| held   | tile, rows, axis  | dtype, columns | a left operand in registers                 |
| fused  | a, b, c           |                | `a * b + c`, rounded once                   |

A product's wave is the number of products that it waits for, one after another.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.emit.hopper.boxes import Box, box_of, paged_box
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr, Tensor, find, node, postorder
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.sizes import Sizes, dense_strides
from warpsmith.compiler.schedule.tiles import Kernel

WIDEST = 256  # columns of one product


def wave(dot: Expr) -> int:
    return int(dot.args[2].value)


class Operands:
    """`before` collects kernels that lay out what the copy engine cannot fetch as it is."""

    def __init__(
        self,
        kernel: Kernel,
        blocks: Mapping[Expr, int],
        sizes: Sizes,
        hold: bool,
        scratch: Callable[[str], str],
    ) -> None:
        self.kernel, self.blocks, self.sizes = kernel, blocks, sizes
        self.hold, self.scratch = hold, scratch
        self.rows = kernel.dims(frozenset(kernel.grid))[0]
        self.before: list[Fused] = []
        self.laid_out: dict[tuple[Expr, tuple[Expr, ...], torch.dtype], Expr] = {}

    def box(self, access: Expr) -> Box | None:
        return box_of(access, self.kernel.dims(access.axes), self.blocks, self.sizes)

    def operand_box(self, operand: Expr) -> Box | None:
        dims = self.kernel.dims(operand.axes)
        if self.rows in dims:
            return self.box(operand)
        return self.box(operand) or paged_box(operand, dims, self.blocks, self.sizes)

    def rewrite(self, exprs: Sequence[Expr]) -> list[Expr]:
        exprs = build.rewrite(build.rewrite(exprs, self._rule), self._cheaper)
        for expr in postorder(exprs, lambda e: e.op != "shared"):
            dims = self.kernel.dims(expr.axes)
            if len(dims) == 2 and dims[0] is not self.rows and expr.op != "shared":
                raise Unsupported("a tile that lacks the block's rows is computed in a loop")
        return exprs

    def _rule(self, expr: Expr) -> Expr | None:
        if expr.op == "dot":
            return self._product(expr)
        if expr.op == "across" and len(self.kernel.dims(expr.args[1].axes)) == 2:
            if self._stands_alone(expr):  # such as the keys' norms
                return self._lay_out(expr, self.kernel.dims(expr.axes), expr.dtype)
        return None

    def _cheaper(self, expr: Expr) -> Expr | None:
        return _fused_exponent(expr) or _row_against_column(expr, self.rows)

    def _product(self, dot: Expr) -> Expr:
        axis, left, right = dot.args
        dtype, dims = dot.value[1], self.kernel.dims(dot.axes)
        if dtype is None:
            raise Unsupported("its products are in float32")
        if len(dims) != 2 or dims[0] is not self.rows:
            raise Unsupported("a product does not run along the block's rows")
        if self.rows not in left.axes:
            left, right = right, left
        width = self.blocks[dims[1]]
        if width > WIDEST or self.blocks[axis] * dtype.itemsize < 32:
            raise Unsupported("a product's tile does not suit the tensor cores")
        number = 1 + max(map(wave, find([left], "dot")), default=-1)
        if not self._is_ready(right, axis, dims[1], dtype):
            if not self._stands_alone(right):
                raise Unsupported("both operands of a product depend on the block's rows")
            order = (dims[1], axis)
            if dtype.itemsize > 1:  # the copy is quickest in the order that tiles are read in
                order = self.kernel.dims(frozenset(order))
            right = self._lay_out(right, order, dtype)
            if not self._is_ready(right, axis, dims[1], dtype):
                raise Unsupported("an operand has more axes than the copy engine takes")
        stays = all(self.kernel.tiles[a].place != "loop" for a in left.axes)
        if self._is_ready(left, axis, self.rows, dtype) and not (self.hold and stays):
            left = node("shared", (left,), left.dtype, number)
        else:
            left = node("held", (left, self.rows, axis), left.dtype, (dtype, width))
        right = node("shared", (right,), right.dtype, number)
        return node("dot", (axis, left, right), dot.dtype, dot.value)

    def _is_ready(self, operand: Expr, axis: Expr, side: Expr, dtype: torch.dtype) -> bool:
        box = self.operand_box(operand)
        if box is None or operand.value.dtype != dtype or set(box.dims) != {axis, side}:
            return False
        return dtype.itemsize > 1 or box.dims[1] is axis  # only halves can be transposed

    def _stands_alone(self, expr: Expr) -> bool:
        """True if another kernel can compute it: it needs nothing that this one carries."""
        return not any(
            self.rows in e.axes
            or e.op in ("var", "dot", "param")
            or (e.op == "across" and self.kernel.tiles[e.args[0]].place != "whole")
            for e in postorder([expr])
        )

    def _lay_out(self, expr: Expr, dims: tuple[Expr, ...], dtype: torch.dtype) -> Expr:
        """A load of the value from a tensor of its own, whose padding reads as zero."""
        value = build.rewrite([expr], _untiled)[0]
        if (value, dims, dtype) not in self.laid_out:
            axes = (*(a for a in self.kernel.tiles if a in value.axes and a not in dims), *dims)
            shape = tuple(axis.extent for axis in axes)
            tensor = Tensor(self.scratch("operand"), shape, dtype)
            if len(dims) == 2:
                pitch = build.mul(build.opaque(build.ceil_div(shape[-1], 16)), 16)
                self.sizes.strides[tensor] = dense_strides((*shape[:-1], pitch))
            target = self.laid_out[value, dims, dtype] = build.load(tensor, axes)
            self.before.append(Fused(axes, (target,), (value,), self.kernel.sources))
        return self.laid_out[value, dims, dtype]


def _untiled(expr: Expr) -> Expr | None:
    if expr.op == "across":
        return build.reduce(expr.value[0], *expr.args)
    return build.TRUE if expr.op == "inside" else None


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
