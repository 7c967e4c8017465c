"""Cuts a float32 product's operands into float16 pieces ahead, so that its loop only multiplies.

    a[i, k] = (high[i, k] + low[i, k] / 2**11) * unit[i]       a power of two for each row

    for j: y += dot(a, b)   ->   for j: y += dot(a_high, b_high) * 2**11
                                        small += dot(a_high, b_low) + dot(a_low, b_high)
                                 y = (y + small) / 2**11 * a_unit * b_unit
                                 if the pieces may not do: y = 0; for e: y += a[i, e] * b[n, e]

The pieces hold 22 bits (Ootomo and Yokota, arXiv 2203.03341). Tensor cores truncate as they add,
which biases a long sum, so the large term leaves them after each tile. The factor on it is what
keeps an emitter, and Triton, from adding it in place.

Counted in units, an element is at most 2**15. It is *faint* below 2**-13, where the pieces lose
bits, and its term may then err by 2**-20. It is *solid* from 4 on, and a term of two solid elements
is at least 16, so float32 itself errs by as much on that one. The pieces therefore do for a row and
a column if their solid terms outnumber their faint elements. To show that without pairing them,
each counts its *holes*: the elements that are not solid, and the faint ones again. Both counts
together must not exceed the sum's length. What no unit can hold counts as infinitely many holes.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.fold import variable
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, find, node
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.loops import TILE_NUMBER
from warpsmith.compiler.schedule.lower import Lowered
from warpsmith.compiler.schedule.scope import Scope
from warpsmith.compiler.schedule.sizes import Sizes, dense_strides
from warpsmith.compiler.schedule.tiles import Assign, Kernel, Loop, Statement, Tile, block, length

TOP, SOLID, FAINT = 2.0**15, 4.0, 2.0**-13  # in units
LOW = 2.0**11  # lifts the low piece out of float16's subnormals
REACH = 2.0**60  # of the rows' largest elements, either way: undoing two units cannot overflow
LONGEST = 2**22  # holes are counted in float32
WHOLE_ROW = 2**14  # a contiguous row up to this long is measured and cut in one reading
LINE = 64  # each row of a piece starts a line of the cache


class Pieces(NamedTuple):
    """What is made of one operand."""

    high: Expr
    low: Expr
    unit: Expr
    holes: Expr


def plain_products(kernel: Kernel, sizes: Sizes) -> list[Expr]:
    """The kernel's products, if each is a loop's sum over two float32 matrices in memory."""
    found = [
        dot
        for loop in kernel.body
        if isinstance(loop, Loop)
        for dot in _sums(loop, kernel, sizes).values()
    ]
    return found if set(found) == set(find(kernel.exprs(), "dot")) else []


def _sums(loop: Loop, kernel: Kernel, sizes: Sizes) -> dict[Expr, Expr]:
    """Each total with its product; nothing if the loop does anything else."""
    step, sums = loop.body[0] if len(loop.body) == 1 else None, {}
    if not isinstance(step, Assign) or kernel.tiles[loop.axis].knob != "depth":
        return {}
    for total, value in step.values.items():
        if value.op != "add" or value.args[0] is not total or value.args[1].op != "dot":
            return {}
        dot = sums[total] = value.args[1]
        if dot.value[1] is not None or not all(_is_matrix(x, sizes) for x in dot.args[1:]):
            return {}
    return sums


def _is_matrix(operand: Expr, sizes: Sizes) -> bool:
    """Windows that overlap are none: their pieces would dwarf the tensor."""
    return (
        operand.op == "load"
        and operand.value.dtype == torch.float32
        and not any(at.reads for at in operand.args)
        and sizes.count(operand.axes) <= sizes.count(operand.value.shape)
    )


def cut_at_once(operand: Expr, axis: Expr, sizes: Sizes) -> bool:
    return axis in sizes.contiguous_axes(operand)[:1] and sizes(axis) <= WHOLE_ROW


class Cutter:
    """Rewrites a kernel, and adds the kernels that cut its operands to the `copies`."""

    def __init__(self, lowered: Lowered, sizes: Sizes, scratch: Callable[[str], str]) -> None:
        self.lowered, self.old, self.sizes, self.scratch = lowered, lowered.kernel, sizes, scratch
        self.dots = plain_products(self.old, sizes)
        if not self.dots:
            raise Unsupported("it is no plain product of float32 matrices")
        if not all(sizes.holds(build.apply("le", d.args[0].extent, LONGEST)) for d in self.dots):
            raise Unsupported("its sum is too long for pieces")
        self.kernel = dataclasses.replace(
            self.old, tiles=dict(self.old.tiles), body=[], features=[*self.old.features]
        )
        self.kernel.mention("float32 as float16 pieces")
        self.scope = Scope.outermost(self.kernel)
        self.copies: list[Fused] = []
        self.pieces: dict[Expr, Pieces] = {}

    def run(self) -> Lowered:
        for statement in self.old.body:
            if isinstance(statement, Loop) and (sums := _sums(statement, self.old, self.sizes)):
                for total, dot in sums.items():
                    self.kernel.body += self._product(statement, total, *dot.args[1:])
            else:
                self.kernel.body.append(statement)
        return dataclasses.replace(self.lowered, kernel=self.kernel, copies=self.copies)

    def _product(self, loop: Loop, total: Expr, left: Expr, right: Expr) -> Iterator[Statement]:
        axis, zero = loop.axis, build.const(0.0)
        a, b = self.operands(left, right, axis)
        small = variable(f"{total.value}_small", total.axes, total.dtype)

        def dot(x: Expr, y: Expr) -> Expr:
            return node("dot", (axis, x, y), total.dtype, ("dot", torch.float16))

        large = build.add(total, build.mul(dot(a.high, b.high), LOW))
        steps = (
            Assign({small: build.add(small, dot(a.low, b.high))}),
            Assign({total: large, small: build.add(small, dot(a.high, b.low))}),
        )
        yield Assign({small: zero})
        yield dataclasses.replace(loop, body=steps)
        value = build.mul(build.add(total, small), build.mul(a.unit, 1 / LOW))
        doubtful = self.doubtful(a.holes, b.holes, small, axis)
        yield Assign({total: build.where(doubtful, zero, build.mul(value, b.unit))})
        yield self._exactly(loop, total, build.mul(left, right), doubtful)

    def operands(self, left: Expr, right: Expr, axis: Expr) -> tuple[Pieces, Pieces]:
        return self.cut(left, axis, _holes), self.cut(right, axis, _holes)

    def most(self, value: Expr) -> Expr:
        return self.scope.across_all("max", value)

    def doubtful(self, rows: Expr, columns: Expr, small: Expr, axis: Expr) -> Expr:
        """True if some row and column of the block may have too many holes."""

        def with_faint(own: Expr, other: Expr) -> Expr:
            return build.add(self.most(own), self.most(build.apply("abs", other)))

        worst = build.apply("maximum", with_faint(rows, columns), with_faint(columns, rows))
        return build.apply("gt", worst, build.cast(length(axis), torch.float32))

    def _exactly(self, loop: Loop, total: Expr, term: Expr, wanted: Expr) -> Loop:
        """The same terms one by one, in float32. It needs no more registers than the total."""
        each = build.axis(f"e{len(self.kernel.tiles)}", loop.axis.extent)
        self.kernel.tiles[each] = Tile("loop", "one", padded=False)
        start, stop = build.const(0, TILE_NUMBER), build.cast(length(each), TILE_NUMBER)
        if loop.spans:
            size = build.cast(block(loop.axis), TILE_NUMBER)
            start, stop = (build.apply("minimum", build.mul(n, size), stop) for n in loop.spans[0])
        step = Assign({total: build.add(total, build.substitute(term, {loop.axis: each}))})
        spans = ((start, build.where(wanted, stop, start)),)
        note = "in float32, if the pieces cannot hold some row or column"
        return Loop(each, spans, (step,), padded=False, note=note, rare=True)

    def rows_of(self, operand: Expr, axis: Expr) -> tuple[Expr, ...]:
        return tuple(a for a in self.old.tiles if a in operand.axes and a is not axis)

    def cut(self, operand: Expr, axis: Expr, holes: Callable[[Expr, Expr, Expr], Expr]) -> Pieces:
        """`holes` counts them, from the operand, its unit and the axis."""
        if operand in self.pieces:
            return self.pieces[operand]
        rows = self.rows_of(operand, axis)
        # Tensor cores read halves in either order, so the pieces lie as their operand does.
        along = next(iter(self.sizes.contiguous_axes(operand)), None)
        last = along if along and along in self.old.dims(frozenset(rows)) else axis
        axes = (*(a for a in (*rows, axis) if a is not last), last)
        made = self.pieces[operand] = Pieces(
            *(self.new(name, axes, torch.float16) for name in ("high", "low")),
            *(self.new(name, rows, torch.float32) for name in ("unit", "holes")),
        )
        unit = unit_for(build.reduce("max", axis, build.apply("abs", operand)))
        sources = self.old.sources
        if cut_at_once(operand, axis, self.sizes):
            values = (*halves(operand, unit), unit, holes(operand, unit, axis))
            self.copies.append(Fused(axes, tuple(made), values, sources))
        else:
            self.copies += [
                Fused(rows, (made.unit,), (unit,), sources),
                Fused(rows, (made.holes,), (holes(operand, made.unit, axis),), sources),
                Fused(axes, (made.high, made.low), halves(operand, made.unit), sources),
            ]
        return made

    def new(self, name: str, axes: tuple[Expr, ...], dtype: torch.dtype) -> Expr:
        tensor = Tensor(self.scratch(name), tuple(axis.extent for axis in axes), dtype)
        if dtype == torch.float16:
            lines = build.ceil_div(tensor.shape[-1], LINE)
            pitch = build.mul(lines if lines.op == "const" else build.opaque(lines), LINE)
            self.sizes.strides[tensor] = dense_strides((*tensor.shape[:-1], pitch))
        return build.load(tensor, axes)


def unit_for(largest: Expr) -> Expr:
    largest = build.apply("minimum", build.apply("maximum", largest, 1 / REACH), REACH)
    # The sum rounds up by its last place, which is the next power of two; or it ties, at one.
    far = build.mul(largest, 2.0**24)
    power = build.sub(build.add(far, largest), far)
    return build.mul(build.apply("maximum", power, largest), 1 / TOP)


def in_units(value: Expr, unit: Expr) -> Expr:
    return build.mul(value, build.div(1.0, unit))


def halves(value: Expr, unit: Expr) -> tuple[Expr, Expr]:
    """Whatever stores or multiplies them rounds them."""
    scaled = in_units(value, unit)
    return scaled, build.mul(build.sub(scaled, build.rounded(scaled, torch.float16)), LOW)


def _holes(value: Expr, unit: Expr, axis: Expr) -> Expr:
    """Their number, negated if no element is faint."""
    size = build.apply("abs", in_units(value, unit))
    zero, one, two = (build.const(float(n)) for n in range(3))
    kind = build.where(build.apply("lt", size, FAINT), two, one)
    kind = build.where(build.apply("eq", value, 0), zero, kind)
    held = build.where(build.apply("le", size, TOP), zero, math.inf)
    each = build.where(build.apply("lt", size, SOLID), build.apply("maximum", kind, one), held)
    holes, worst = build.reduce("sum", axis, each), build.reduce("max", axis, kind)
    risky = build.apply("or", build.apply("eq", worst, two), build.apply("eq", holes, math.inf))
    # A row of zeros gives zeros with any column that is finite, so it has none.
    return build.where(risky, holes, build.mul(holes, build.sub(zero, worst)))
