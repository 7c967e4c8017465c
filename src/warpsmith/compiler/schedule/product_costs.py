"""Projects the time of a float32 product by each way to run it. Good for choosing, and no more."""

import math
from typing import NamedTuple

from warpsmith.compiler.ir.nodes import Expr
from warpsmith.compiler.schedule.pieces import cut_at_once
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.space import SPLITS
from warpsmith.compiler.schedule.streamed import LEAST_SAMPLE, SAMPLED
from warpsmith.measure.devices import Device

FIRST_WITH_TF32 = 80
SIDE, DEPTH = 128, 64  # of a tile
VENDOR_SHARE = 0.9  # of the float32 units' rate
IN_LOOP_PASSES = 9  # what `tf32x3` was measured to cost, in 16-bit products
PIECE_PASSES = 3.75  # three, at four fifths of the rate
STREAMED_PASSES = 5  # the same three, with one operand cut on its way to them
BLOCK_START = 2e-6  # seconds


class Work(NamedTuple):
    """`batch` products of `rows` by `depth` by `columns`."""

    batch: int
    rows: int
    columns: int
    depth: int
    operands: int  # their elements
    cutting: int  # the elements that cutting them into pieces reads and writes
    cuts: int  # and its launches

    @property
    def results(self) -> int:
        return self.batch * self.rows * self.columns

    @property
    def multiplications(self) -> int:
        return self.results * self.depth


def work_of(left: Expr, right: Expr, axis: Expr, sizes: Sizes) -> Work:
    counts = [sizes.count(x.axes) for x in (left, right)]
    at_once = [x.op == "load" and cut_at_once(x, axis, sizes) for x in (left, right)]
    return Work(
        sizes.count(left.axes & right.axes - {axis}),
        sizes.count(left.axes - right.axes),
        sizes.count(right.axes - left.axes),
        sizes(axis),
        sum(counts),
        sum(count * (2 if once else 4) for count, once in zip(counts, at_once, strict=True)),
        sum(1 if once else 4 for once in at_once),
    )


def vendor_seconds(work: Work, device: Device) -> float:
    """Without tensor cores. Its kernels store their results after their arithmetic, not beside."""
    arithmetic = work.multiplications / (device.vector_ops * VENDOR_SHARE)
    reading, writing = (4 * n / device.bandwidth for n in (work.operands, work.results))
    return max(arithmetic, reading) + writing + device.launch_seconds


def in_loop_seconds(work: Work, device: Device) -> float:
    return min(_tiled(work, device, IN_LOOP_PASSES, splits) for splits in (1, *SPLITS))


def pieces_seconds(work: Work, device: Device) -> float:
    cutting = 4 * work.cutting / device.bandwidth + work.cuts * device.launch_seconds
    return cutting + _tiled(work, device, PIECE_PASSES, best_splits(work, device))


def streamed_seconds(work: Work, device: Device) -> float:
    smaller = work.batch * work.depth * min(work.rows, work.columns)
    share = min(max(1 / SAMPLED, LEAST_SAMPLE / work.depth), 1)
    cutting = 4 * (4 * smaller + share * (work.operands - smaller)) / device.bandwidth
    tiled = _tiled(work, device, STREAMED_PASSES, best_splits(work, device))
    return cutting + 4 * device.launch_seconds + tiled


def our_seconds(work: Work, device: Device) -> float:
    return min(way(work, device) for way in (in_loop_seconds, pieces_seconds, streamed_seconds))


def best_splits(work: Work, device: Device) -> int:
    return min((1, *SPLITS), key=lambda splits: _tiled(work, device, PIECE_PASSES, splits))


def _tiled(work: Work, device: Device, passes: float, splits: int) -> float:
    # A tile is never lower than a warpgroup's 64 rows.
    height, width = min(SIDE, max(work.rows, 64)), min(SIDE, max(work.columns, 32))
    depth = min(DEPTH, max(work.depth, 16))
    blocks = work.batch * math.ceil(work.rows / height) * math.ceil(work.columns / width) * splits
    steps = math.ceil(work.depth / depth / splits)
    step = 2 * height * width * depth * passes * device.processors / device.matrix_flops
    arithmetic = math.ceil(blocks / device.processors) * (steps * step + BLOCK_START)
    memory = 4 * (work.operands + work.results) / device.bandwidth
    merge = 8 * splits * work.results / device.bandwidth + device.launch_seconds
    return max(arithmetic, memory) + device.launch_seconds + merge * (splits > 1)
