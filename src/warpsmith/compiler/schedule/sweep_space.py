"""The schedules worth trying for a sweep, best guess first.

A block that loops has only its own rows' loads in flight. So each processor either holds several
blocks, or its block fetches rows ahead through shared memory.
"""

import math
from collections.abc import Iterator

from warpsmith.compiler.ir.nodes import find
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.space import Candidates, Schedule, gpu_blocks, warps_for
from warpsmith.compiler.schedule.tiles import Kernel
from warpsmith.compiler.schedule.tiling import Shape, power_of_two
from warpsmith.measure.devices import Device

APART = Schedule()  # with no `Shape.sweep`, the stages run as kernels of their own
# Narrow tiles, so that a few thousand totals make many blocks, each with one round of loads.
MERGE = Schedule(16, fold=512, warps=8, shape=Shape(whole=1))
FEWEST_EACH = 4  # rows a block
REGISTERS = 2**16  # of one processor

# (elements of a tile, elements a thread, stages, threads on a processor)
_VECTOR_TILES = (
    (4096, 16, 3, 512), (4096, 8, 3, 1024), (4096, 8, 4, 512), (4096, 16, 1, 512),
    (4096, 8, 1, 1024), (8192, 16, 3, 512), (2048, 16, 3, 512), (2048, 8, 2, 1024),
    (4096, 32, 2, 256),
)  # fmt: skip
# (rows, warps, stages, blocks on a processor)
_PRODUCT_TILES = (
    (64, 8, 3, 1), (32, 4, 3, 2), (32, 8, 3, 2), (64, 4, 3, 2), (64, 16, 3, 1), (128, 8, 3, 1),
    (16, 4, 3, 3), (16, 4, 1, 2),
)  # fmt: skip
# (rows, depth, warps, stages, blocks on a processor), where a product has a loop of its own
_DEEP_TILES = (
    (128, 64, 8, 4, 1), (128, 64, 8, 3, 1), (128, 32, 8, 6, 1), (64, 64, 4, 2, 2),
    (64, 32, 4, 4, 2), (64, 32, 8, 3, 1), (32, 32, 4, 2, 2),
)  # fmt: skip


def sweep_candidates(kernel: Kernel, sizes: Sizes, device: Device) -> Candidates:
    row = next(axis for axis, tile in kernel.tiles.items() if tile.knob == "rows")
    options = _product_options if find(kernel.exprs(), "dot") else _vector_options
    found = []
    for schedule, residents in options(kernel, sizes, device):
        blocks = gpu_blocks(kernel, schedule, sizes)
        beside = math.prod(-(-sizes(a) // blocks[a]) for a in kernel.grid if a in blocks)
        most = -(-sizes(row) // max(blocks[row], FEWEST_EACH))
        shares = max(min(device.processors * residents // beside, most), 2)
        found.append(schedule.reshaped(sweep=shares))
    return Candidates([*dict.fromkeys(found), APART], APART)


def _vector_options(kernel: Kernel, sizes: Sizes, device: Device) -> Iterator[tuple[Schedule, int]]:
    widths = {tile.knob: 1 for tile in kernel.tiles.values()}
    for axis, tile in kernel.tiles.items():
        widths[tile.knob] = max(widths[tile.knob], power_of_two(sizes(axis)))
    for elements, each, stages, threads in _VECTOR_TILES:
        width = widths.get("whole") or min(widths.get("cols", 1), 32 * 4 * each)
        rows = max(elements // width, 1) if width > 1 else elements // 8
        warps = warps_for(rows * width, each)
        residents = max(threads // (32 * warps), 1)
        shape, registers = Shape(stages=stages), _registers(warps, residents)
        yield Schedule(rows, width, warps=warps, shape=shape, registers=registers), residents


def _registers(warps: int, residents: int) -> int:
    """All blocks must be resident at once, or the last ones would run by themselves."""
    return min(REGISTERS // (32 * warps * residents), 255)


def _product_options(
    kernel: Kernel, sizes: Sizes, device: Device
) -> Iterator[tuple[Schedule, int]]:
    if any(tile.knob == "depth" for tile in kernel.tiles.values()):
        copies = device.capability >= 90
        for rows, depth, warps, stages, residents in _DEEP_TILES:
            yield (
                Schedule(rows, depth=depth, warps=warps, stages=stages, descriptors=copies),
                residents,
            )
        yield Schedule(128, depth=64, warps=8, stages=4), 1
        return
    for rows, warps, stages, residents in _PRODUCT_TILES:
        shape, registers = Shape(stages=stages), _registers(warps, residents)
        yield Schedule(rows, warps=warps, shape=shape, registers=registers), residents
