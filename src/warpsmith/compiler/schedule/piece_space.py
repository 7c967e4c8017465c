"""The schedules worth trying for a float32 product in pieces (`pieces.py`), best guess first."""

import contextlib
from collections.abc import Callable, Iterator

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.schedule import product_costs as costs
from warpsmith.compiler.schedule.pieces import plain_products
from warpsmith.compiler.schedule.pipelines import GROUP_ROWS
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.space import Pipeline, Schedule
from warpsmith.compiler.schedule.tiles import Kernel
from warpsmith.compiler.schedule.tiling import Shape
from warpsmith.measure.devices import Device

WORTH_TIMING = 1.5  # times the best way's projected time
LEAST_WORK = 2**29  # multiplications
RIVALS = 4  # schedules of a way that is projected to lose

# A thread holds three values for each result, so no tile is larger than 128 by 128. The large
# term stays in the tensor cores for one tile's depth, so that is never more than 64.
# (columns, pipeline)
_PIPELINED = (
    (128, Pipeline(2, overlap=False, alternate=False)), (128, Pipeline(2, overlap=False)),
    (64, Pipeline(3, overlap=False, alternate=False)),
)  # fmt: skip
# (rows, columns, depth, warps, stages)
_TILES = ((128, 128, 64, 8, 3), (128, 64, 64, 8, 4), (64, 128, 64, 4, 2), (64, 64, 32, 4, 3))


def with_pieces(
    others: list[Schedule],
    kernel: Kernel,
    sizes: Sizes,
    device: Device,
    check: Callable[[Schedule], object],
) -> list[Schedule]:
    """`others` split their operands in the loop. `check` raises `Unsupported` for a schedule."""
    dots = plain_products(kernel, sizes)
    # Two programs that must agree cannot each choose their own rounding.
    if not dots or sizes.exact or device.capability < costs.FIRST_WITH_TF32:
        return others
    works = [costs.work_of(dot.args[1], dot.args[2], dot.args[0], sizes) for dot in dots]
    largest = max(works, key=lambda work: work.multiplications)
    if largest.multiplications < LEAST_WORK:
        return others
    # Each finished total takes registers from the next, as do operands before Hopper.
    widest = costs.SIDE if len(dots) == 1 and device.capability >= 90 else costs.SIDE // 2

    def fitting(stream: bool) -> Iterator[Schedule]:
        shape = Shape(pieces=True, stream=stream, splits=costs.best_splits(largest, device))
        for schedule in (s for s in _options(shape, largest.depth, device) if s.cols <= widest):
            with contextlib.suppress(Unsupported):
                check(schedule)
                yield schedule

    ways = [
        (sum(seconds(work, device) for work in works), found)
        for seconds, schedules in (
            (costs.in_loop_seconds, others),
            (costs.pieces_seconds, fitting(False)),
            (costs.streamed_seconds, fitting(True)),
        )
        if (found := list(schedules))
    ]
    (least, best), *rivals = sorted(ways, key=lambda way: way[0])
    for seconds, found in rivals:
        # One schedule that splits in the loop always stays: pieces are slow on some inputs.
        best = [*best, *found[: RIVALS if seconds < WORTH_TIMING * least else found == others]]
    return best


def _options(shape: Shape, length: int, device: Device) -> Iterator[Schedule]:
    # A short sum is bound by its results, which then get the room to leave in one copy.
    slots = 2 if length <= 2 * costs.DEPTH else 3
    for columns, pipeline in _PIPELINED:
        yield Schedule(GROUP_ROWS, columns, columns, costs.DEPTH, 4, slots, True, shape, pipeline)
    for rows, columns, depth, warps, stages in _TILES:
        yield Schedule(rows, columns, columns, depth, warps, stages, device.capability >= 90, shape)
