"""The schedules worth trying for pooling: in Triton, and in CUDA C++ where windows overlap.

With no weights and one operation a term, pooling is bound by memory. What counts is how its loads
lie, which its strides and dilations decide.
"""

import math
from collections.abc import Iterable, Mapping

from warpsmith.compiler.ir import index
from warpsmith.compiler.ir.nodes import WINDOW, Expr, find
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.space import Schedule
from warpsmith.compiler.schedule.tiles import Kernel
from warpsmith.compiler.schedule.tiling import power_of_two
from warpsmith.compiler.schedule.window_nest import Nest
from warpsmith.compiler.schedule.window_space import Sliding, Stream, Traffic, WindowSpace
from warpsmith.measure.devices import Device

IN_FLIGHT = 32  # elements that a thread loads at once


def _only_pools(exprs: Iterable[Expr]) -> bool:
    return {reduction.value[1] for reduction in find(exprs, "reduce")} == {WINDOW}


def pool_tiles(fused: Fused, kernel: Kernel, sizes: Sizes) -> list[Schedule]:
    """Tiles that are smaller the more rows of a window are unrolled. Other kernels get none."""
    wholes = [axis for axis, tile in kernel.tiles.items() if tile.place == "whole"]
    if not _only_pools(fused.values) or len(wholes) != 1 or len(kernel.tiles) != 2:
        return []
    loads = sum(len(kernel.dims(load.axes)) == 2 for load in find(kernel.exprs(), "load"))
    each = min(max(IN_FLIGHT // power_of_two(loads), 2), 8)
    counts = (4 * 32 * n // power_of_two(sizes(wholes[0])) for n in (each, each // 2))
    return [Schedule(count, warps=4) for count in counts if count]


def space_of(nest: Nest, sizes: Sizes, device: Device) -> WindowSpace:
    kind = PoolSpace if _only_pools(nest.exprs()) and not nest.totals else WindowSpace
    return kind(nest, sizes, device)


class PoolSpace(WindowSpace):
    most_work = 900

    def __init__(self, nest: Nest, sizes: Sizes, device: Device) -> None:
        super().__init__(nest, sizes, device)
        self.windows: dict[Expr, tuple[int, range]] = {}  # an axis's stride, and its taps' offsets
        for at in (at for load in find(nest.exprs(), "load") for at in load.args):
            steps = {part: sizes(step) for part, step in index.linear(at).items() if part}
            taps = [part for part in steps if part not in nest.axes]
            if len(steps) == 2 and len(taps) == 1 and taps[0].op == "axis":
                gap = abs(steps.pop(taps[0]))
                ((axis, step),) = steps.items()
                self.windows[axis] = abs(step), range(0, gap * sizes(taps[0]), gap)

    def _run_options(self, axis: Expr) -> list[int]:
        options = super()._run_options(axis)
        return [n for n in options if n <= 8] or options[:1]

    def _touched(self, axis: Expr, run: int, vector: int = 1) -> int:
        """How many vectors along the axis hold what a run reads."""
        step, offsets = self.windows.get(axis, (1, range(1)))
        return len({(n * step + offset) // vector for n in range(run) for offset in offsets})

    def _traffic(self, stream: Stream, runs: Mapping[Expr, int], lanes: int) -> Traffic:
        if not stream.slides or not stream.order:
            return super()._traffic(stream, runs, lanes)
        unit, *others = stream.order
        spans = {a: runs[a] * self.windows.get(a, (1,))[0] for a in stream.order}
        rows = math.prod(self._touched(axis, runs[axis]) for axis in others)
        moves = rows * self._touched(unit, runs[unit], math.gcd(spans[unit], stream.vector))
        elements = rows * self._touched(unit, runs[unit])
        # Rows that other blocks read too come from the second cache again.
        again = max(rows / math.prod(spans[axis] for axis in others), 1) ** 0.5
        if unit in self.nest.kept:
            plain = super()._traffic(stream, runs, lanes)
            return Traffic(elements, moves, plain.lines, plain.waste * again, False)
        lines = min(spans[unit] * stream.itemsize / (4 * lanes) + lanes - 0.5, 32)
        return Traffic(elements, moves, max(lines, 1), again * (1 + (lanes - 1) / 16), False)

    def _unpacking(self, stream: Stream) -> float:
        return super()._unpacking(stream) + 2 * stream.slides  # padding's test and its choice

    def _kind(self, work: float, schedule: Sliding) -> object:
        """The run along the contiguous axis matters most, and is hardest to judge."""
        return schedule.runs[-1], round(math.log(work, 3))
