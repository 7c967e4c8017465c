"""The schedules worth timing for a dense convolution, best guess first."""

import dataclasses
import math
from collections import Counter
from typing import NamedTuple

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.ir.nodes import CONVOLUTION_TF32, Expr, find
from warpsmith.compiler.schedule.convolution_tiling import ONE_BY_ONE
from warpsmith.compiler.schedule.pipelines import GROUP_ROWS
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.space import Candidates, Schedule, gpu_blocks
from warpsmith.compiler.schedule.tiles import Kernel
from warpsmith.compiler.schedule.tiling import Shape, power_of_two
from warpsmith.measure.devices import Device

MOST_CANDIDATES = 14
SHORT_SUM = 256  # terms; with fewer, storing the results takes longer than computing them
MOST_HELD = 128  # accumulators for each thread
TALLEST = 256  # rows of one warpgroup


class _Tile(NamedTuple):
    results: int  # in each 128 threads' registers; the channels decide how many rows that makes
    channels: int
    step: int  # bytes along the sum
    warps: int
    stages: int  # with one, loads pass through L1, where neighbouring taps find them again
    flip: bool = False  # see `Shape`
    direct: bool = False


# Most leave room for several blocks on a processor, so that one stores while another multiplies.
_LONG = (
    _Tile(2**14, 128, 128, 4, 3), _Tile(2**14, 128, 128, 8, 3), _Tile(2**14, 64, 64, 4, 4, True),
    _Tile(2**13, 128, 128, 8, 3), _Tile(2**13, 64, 128, 4, 3), _Tile(2**14, 128, 128, 8, 4, True),
    _Tile(2**14, 128, 64, 4, 4), _Tile(2**13, 64, 128, 4, 1), _Tile(2**13, 128, 64, 4, 3),
    _Tile(2**12, 64, 128, 4, 4), _Tile(2**11, 32, 128, 4, 4),
)  # fmt: skip
_SHORT = (
    _Tile(2**13, 64, 64, 4, 3), _Tile(2**13, 64, 128, 4, 1), _Tile(2**12, 64, 64, 4, 3),
    _Tile(2**13, 128, 64, 8, 3), _Tile(2**13, 64, 64, 4, 3, True), _Tile(2**13, 64, 128, 4, 2),
    _Tile(2**12, 64, 64, 8, 1), _Tile(2**14, 128, 64, 4, 3), _Tile(2**11, 32, 128, 4, 2),
    _Tile(2**11, 64, 64, 4, 1),
)  # fmt: skip
# Each element is fetched and rounded for every tile that needs it, so these are as wide as can be.
_DIRECT = tuple(
    _Tile(results, 128, step, warps, stages, direct=True)
    for results, step, warps, stages in (
        (2**13, 64, 4, 3), (2**13, 64, 8, 1), (2**14, 64, 4, 3),
        (2**12, 128, 4, 1), (2**13, 128, 8, 3),
    )
)  # fmt: skip
LAST_RESORT = Schedule(32, 32, 32, 16, 4, 1)


def convolution_candidates(
    kernel: Kernel, sizes: Sizes, device: Device, copies: bool
) -> Candidates:
    """`copies` says that the input's packed copy may be skipped."""
    dots = find(kernel.exprs(), "dot")
    if not dots:
        raise Unsupported("the convolution has no tile of positions by channels")
    longest = max(sizes(dot.args[0]) for dot in dots)
    found: dict[object, tuple[bool, Schedule]] = {}
    first, *others = _SHORT if longest < SHORT_SUM else _LONG
    for tile in (first, *others[:2], *_DIRECT * copies, *others[2:]):
        if (schedule := _fitted(tile, kernel, dots, sizes, device)) is None:
            continue
        blocks = gpu_blocks(kernel, schedule, sizes)
        count = math.prod(-(-sizes(a) // blocks.get(a, 1)) for a in kernel.grid)
        splits = 1
        for axis in (a for a, own in kernel.tiles.items() if own.knob == "fold"):
            steps = -(-sizes(axis) // blocks[axis])  # of a total over the image
            splits = min(power_of_two(32 * device.processors // count), steps)
        schedule = dataclasses.replace(
            schedule, shape=Shape(splits=splits, flip=tile.flip, direct=tile.direct)
        )
        starved = count * splits < device.processors and schedule.rows > GROUP_ROWS
        found.setdefault((*blocks.values(), *tile[3:]), (starved, schedule))
    ranked = [schedule for _, schedule in sorted(found.values(), key=lambda pair: pair[0])]
    return Candidates(ranked[:MOST_CANDIDATES] or [LAST_RESORT], LAST_RESORT)


def _fitted(
    tile: _Tile, kernel: Kernel, dots: list[Expr], sizes: Sizes, device: Device
) -> Schedule | None:
    """The tile with as many rows as its registers allow, or None if it does not fit."""
    dot, groups = dots[0], tile.warps // 4
    itemsize = find([dot], "load")[0].value.dtype.itemsize
    three_passes = not dot.value[1] and kernel.convolution != CONVOLUTION_TF32
    schedule = Schedule(1, tile.channels, 1, tile.step // itemsize, tile.warps, tile.stages)
    width = gpu_blocks(kernel, schedule, sizes)[kernel.dims(dot.axes)[-1]]
    # A window's loop carries a tile of its own, as do a second phase and three passes.
    windows = sum(own == ONE_BY_ONE for own in kernel.tiles.values())
    pairs = 1 + bool(find(kernel.exprs(), "pair"))
    held = width * power_of_two(pairs * (1 + min(windows, 3)) + three_passes)
    # A tall tile that fills the registers is left none for its tail, unless it is flipped.
    tallest = TALLEST if tile.flip or (held < GROUP_ROWS and not tile.direct) else TALLEST // 2
    rows = min(max(tile.results // held, GROUP_ROWS), tallest) * groups
    if tile.flip:
        rows = min(rows, TALLEST)
        if width < GROUP_ROWS * groups or rows < 2 * GROUP_ROWS:
            return None
    together = max(Counter(dot.args[0] for dot in dots).values())
    shared = together * (rows + width) * tile.step * (tile.stages + 2 * three_passes)
    if rows * held > MOST_HELD * 32 * tile.warps or shared > device.shared_bytes:
        return None
    return dataclasses.replace(schedule, rows=rows, fold=rows)
