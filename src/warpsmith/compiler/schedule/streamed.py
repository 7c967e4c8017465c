"""A float32 product in pieces (`pieces.py`) whose larger operand is cut in registers, as it comes.

Cutting ahead passes over an operand twice more, which a weight that few rows read cannot repay.
Here it is read once, and the unit of each of its rows is guessed from a *sample*, the row's start.
The guess affects speed alone:

- If it is too small, a piece overflows, and the sum of the small terms is not finite.
- If it is too large, any element may be faint. With `m` the mean size of the other operand's
  elements, of which `f` are faint, `n` terms then err by `2**-35 * n * m + 2**-19 * f`. A term is
  solid if its elements are at least 8 and `m / 16`. So `n / 1024 + 64 * f / m` solid terms in the
  sample are enough, and that many are added to the other operand's holes there.
"""

import math
from collections.abc import Callable

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.lower import Lowered
from warpsmith.compiler.schedule.pieces import FAINT, Cutter, Pieces, halves, in_units, unit_for
from warpsmith.compiler.schedule.sizes import Sizes

SAMPLED, LEAST_SAMPLE = 32, 256  # one element in so many, and at least so many
HEADROOM = 16.0  # float16 holds twice as much again


class Streamer(Cutter):
    def __init__(self, lowered: Lowered, sizes: Sizes, scratch: Callable[[str], str]) -> None:
        super().__init__(lowered, sizes, scratch)
        (dot, *others), tiles = self.dots, self.kernel.tiles
        sides = self.old.dims(dot.axes)
        if others or [tiles[axis].knob for axis in sides] != ["rows", "cols"]:
            raise Unsupported("only a single product can stream an operand")
        self.streamed = max(dot.args[1:], key=lambda operand: sizes.count(operand.axes))
        if sides[0] not in self.streamed.axes:
            # Tensor cores take only the rows' operand from registers.
            traded = dict(zip(sides, reversed(sides), strict=True))
            self.kernel.tiles = {traded.get(axis, axis): tile for axis, tile in tiles.items()}
        self.kernel.mention("one operand cut as it is read")

    def operands(self, left: Expr, right: Expr, axis: Expr) -> tuple[Pieces, Pieces]:
        rows = self.rows_of(self.streamed, axis)
        unit, holes = (self.new(name, rows, torch.float32) for name in ("unit", "holes"))
        self.copies.append(
            Fused(rows, (unit, holes), _survey(self.streamed, axis), self.old.sources)
        )
        other = self.cut(right if self.streamed is left else left, axis, _holes)
        return Pieces(*halves(self.streamed, unit), unit, holes), other

    def doubtful(self, rows: Expr, columns: Expr, small: Expr, axis: Expr) -> Expr:
        holes = build.add(self.most(rows), self.most(columns))
        few = build.apply("le", holes, build.cast(_sample(axis), torch.float32))
        finite = build.apply("lt", self.most(build.apply("abs", small)), math.inf)
        return build.apply("not", build.apply("and", few, finite))


def _sample(axis: Expr) -> Expr:
    wanted = build.apply("maximum", build.apply("floordiv", axis.extent, SAMPLED), LEAST_SAMPLE)
    return build.apply("minimum", axis.extent, wanted)


def _survey(operand: Expr, axis: Expr) -> tuple[Expr, Expr]:
    """Each row's unit and holes. A row of zeros has none, so it is read on if it starts as one."""
    sample, whole = (
        build.axis("sample", _sample(axis)),
        build.axis("all", build.opaque(axis.extent)),
    )
    start, row = (build.apply("abs", build.substitute(operand, {axis: a})) for a in (sample, whole))
    largest = build.reduce("max", sample, start)
    unit = build.mul(unit_for(largest), HEADROOM)
    holes = _count(build.apply("lt", in_units(start, unit), 8.0), sample)
    rest = build.reduce("max", whole, build.where(build.apply("eq", largest, 0), row, -math.inf))
    return unit, build.where(build.apply("eq", rest, 0), build.const(0.0), holes)


def _count(test: Expr, axis: Expr) -> Expr:
    return build.reduce("sum", axis, build.cast(test, torch.float32))


def _holes(value: Expr, unit: Expr, axis: Expr) -> Expr:
    size, length = build.apply("abs", in_units(value, unit)), build.cast(axis.extent, torch.float32)
    mean = build.div(build.reduce("sum", axis, size), length)
    faint = build.apply("and", build.apply("lt", size, FAINT), build.apply("ne", value, 0))
    weak = build.apply("lt", size, build.mul(mean, 1 / 16))
    holes = _count(build.apply("and", weak, build.apply("lt", axis, _sample(axis))), axis)
    needed = build.add(build.div(length, 1024), build.div(build.mul(_count(faint, axis), 64), mean))
    # A row of zeros gives zeros with any column that is finite.
    return build.where(build.apply("eq", mean, 0), build.const(0.0), build.add(holes, needed))
