"""The cost model of a Triton kernel with given block sizes. Good for ranking, and no more."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from warpsmith.compiler.ir.nodes import FP8, Expr, find, postorder
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import (
    PIECE,
    Kernel,
    Loop,
    Statement,
    exprs_in,
    exprs_of,
    walk,
)
from warpsmith.compiler.schedule.traits import operation_cost
from warpsmith.measure.devices import Device


@dataclass
class Costs:
    kernel: Kernel
    blocks: Mapping[Expr, int]
    splits: int  # the kernel may have been lowered for another number
    sizes: Sizes
    device: Device

    def count(self) -> int:
        """How many blocks are launched."""
        grid = (axis for axis in self.kernel.grid if axis.value != PIECE)
        return math.prod(map(self._tiles, grid)) * self.splits

    def seconds(self) -> float:
        device, count = self.device, self.count()
        start = 1e-6 * bool(find(self.kernel.exprs(), "dot"))
        merge = device.launch_seconds * (1 + count / 2000) if self.splits > 1 else 0
        waves = math.ceil(count / device.processors)
        return waves * (self._block_seconds(self.kernel.body, set()) + start) + merge

    def fits(self, warps: int, stages: int) -> bool:
        """Whether its products' operands fit shared memory, and their results the registers."""
        kernel = self.kernel
        if not (dots := find(kernel.exprs(), "dot")):
            return True
        looped = {axis for axis, tile in kernel.tiles.items() if tile.place == "loop"}
        written, staged = kernel.written(), {}
        for load in {e for e in find(kernel.exprs(), "load") if len(kernel.dims(e.axes)) == 2}:
            moves = not looped.isdisjoint(load.axes)
            if load.value not in written and (moves or any(load in dot.args for dot in dots)):
                staged[load.value, moves] = self._bytes(load) * (stages if moves else 1)
        loops = (loop for loop in walk(kernel.body) if isinstance(loop, Loop))
        held = max(map(self._accumulators, loops), default=0)
        if any(dot.value[1] in FP8 and dot.args[0] in looped for dot in dots):
            held *= 2  # an FP8 sum moves to float32 now and then
        elif any(dot.value[1] is None for dot in dots):
            held *= 2  # the three passes of a float32 product keep partial results apart
        return sum(staged.values()) <= self.device.shared_bytes - 2048 and held <= warps * 32 * 200

    def _tiles(self, axis: Expr) -> int:
        return math.ceil(self.sizes(axis) / self.blocks.get(axis, 1))

    def _elements(self, axes: Iterable[Expr]) -> int:
        return math.prod(self.blocks.get(axis, 1) for axis in axes)

    def _bytes(self, load: Expr) -> int:
        return self._elements(load.axes) * load.value.dtype.itemsize

    def _accumulators(self, loop: Loop) -> int:
        return sum(self._elements(dot.axes) for dot in find(exprs_in(loop.body), "dot"))

    def _block_seconds(self, body: Sequence[Statement], done: set[Expr]) -> float:
        """The time of one block that has a processor to itself."""
        device = self.device
        work = moved = loops = 0.0
        seen: set[Expr] = set()
        for statement in body:
            if isinstance(statement, Loop) and statement.axis not in seen:
                seen.add(statement.axis)
                share = self.splits if statement.spans else 1
                steps = math.ceil(self._tiles(statement.axis) / share)
                loops += steps * self._block_seconds(statement.body, set(done))
            for expr in postorder(exprs_of(statement), lambda e: e not in done):
                if expr in done:
                    continue
                done.add(expr)
                if expr.op == "dot":
                    rate = device.matrix_flops / (1 if expr.value[1] else 6)
                    work += 2 * self._elements(expr.axes | {expr.args[0]}) / rate
                elif expr.op == "load":
                    moved += self._bytes(expr)
                else:
                    work += operation_cost(expr) * self._elements(expr.axes) / device.vector_ops / 2
        # Tiles that neighbours share come from the cache, at about twice the memory's rate.
        return (work + moved / device.bandwidth / 2) * device.processors + loops + 5e-8
