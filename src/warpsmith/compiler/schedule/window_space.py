"""The schedules worth trying for a nest of windows, and the cost model that ranks them."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warpsmith.compiler.ir import index
from warpsmith.compiler.ir.nodes import Expr, find, postorder
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.traits import operation_cost
from warpsmith.compiler.schedule.window_nest import Nest
from warpsmith.compiler.schedule.windows import MOST_TAPS, slides, span, stride_along
from warpsmith.measure.devices import Device

MOST_CANDIDATES = 8
MOST_WORK = 3600  # instructions in one step of a walk
CACHED_WORK = 2048  # and how many the nearest instruction cache is taken to hold
REGISTERS = (40, 48, 64, 80, 96, 128, 168, 255)  # each is the most for some number of warps
IN_FLIGHT = 48 * 1024  # bytes that a processor must be waiting for, to use its share of memory


@dataclass(frozen=True)
class Sliding:
    """How the `cuda` emitter runs a nest."""

    runs: tuple[int, ...]  # how many neighbours along each axis one thread takes at a step
    lanes: int = 1  # how many of a warp's threads lie along the kept axes
    threads: int = 128
    residents: int = 1  # blocks on each processor, which share its registers
    prefetch: bool = False  # each step asks the cache for what the next one reads


class _Estimate(NamedTuple):
    """A projection, good for ranking and for nothing else."""

    seconds: float
    work: float  # instructions in one step
    registers: int


class WindowSpace:
    def __init__(self, nest: Nest, sizes: Sizes, device: Device) -> None:
        self.nest, self.sizes, self.device = nest, sizes, device
        exprs = nest.exprs()
        loads = find(exprs, "load")
        tensors = {load.value: load for load in loads}
        self.bytes = sum(sizes.count(t.shape) * t.dtype.itemsize for t in tensors)
        self.main = max(loads, key=lambda load: sizes.count(load.axes & set(nest.axes)))
        self.itemsize = self.main.value.dtype.itemsize
        largest = max(sizes.count(tensor.shape) for tensor in tensors)
        self.streams = sum(sizes.count(tensor.shape) * 8 > largest for tensor in tensors)
        self.widths: dict[Expr, int] = {}  # how far the window reaches along each axis that slides
        self.periods: dict[Expr, int] = {}  # after how many steps a strided index repeats itself
        for at in dict.fromkeys(at for load in loads for at in load.args):
            self._measure(at)
        sums = [sizes(r.args[0]) for r in find(exprs, "reduce")]
        self.held = sum(sizes.count(total.taps) for total in nest.totals)
        self.taps = self.held + sum(sums)
        self.other = sum(operation_cost(e) for e in postorder(exprs, lambda e: e.op != "load")
                         if e.reads and e.dtype.is_floating_point)  # fmt: skip
        strides = {a: stride_along(a, self.main, sizes) for a in nest.axes}
        self.order = sorted(nest.axes, key=strides.__getitem__)  # fastest first

    def _measure(self, at: Expr) -> None:
        for slide in slides(at, self.sizes):
            for part, other in (slide, slide[::-1]):
                for axis in part.axes.intersection(self.nest.axes):
                    alone = other.axes.isdisjoint(self.nest.axes)
                    reach = span(other, self.sizes) if alone else 1
                    self.widths[axis] = max(self.widths.get(axis, 1), reach)
                    for division in (e for e in index.linear(at) if e and e.op == "floordiv"):
                        if axis in division.axes:
                            self.periods[axis] = self.sizes(division.args[1])

    def _vector(self, axis: Expr) -> int:
        """How many neighbours along the axis one instruction can load."""
        loads = [self.main, *(target for target, _ in self.nest.stores)]
        if axis is not self.order[0]:
            return 1
        lengths = [
            self.sizes(n)
            for load in loads
            for at, n in zip(load.args, load.value.shape, strict=True)
            if axis in at.axes
        ]
        return math.gcd(16 // self.itemsize, *lengths)

    def _run_options(self, axis: Expr) -> list[int]:
        extent, vector = self.sizes(axis), self._vector(axis)
        whole = [extent] if axis.extent.op == "const" and extent <= MOST_TAPS else []
        if axis in self.widths:
            lengths = [1, 2, 4, 8, 16, *(n for n in (3, 5, 6, 7, 12, 14) if extent % n == 0)]
            unit = math.lcm(vector, self.periods.get(axis, 1))
            found = [n for n in (*lengths, unit, 2 * unit) if n % unit == 0 and n < extent]
            return list(dict.fromkeys([*found, *whole])) or [unit]
        if axis is self.order[0]:
            return [n for n in (1, 2, 4, 8) if n <= vector]
        batches = [a for a in self.order if a in self.nest.walked and a not in self.widths]
        return [n for n in (1, 2, 4, 8) if extent % n == 0] if axis in batches[:1] else [1]

    def _counts(self, runs: Mapping[Expr, int], axes: Sequence[Expr]) -> int:
        return math.prod(-(-self.sizes(axis) // runs[axis]) for axis in axes)

    def _lanes(self, runs: Mapping[Expr, int]) -> int:
        kept, steps = (self._counts(runs, axes) for axes in (self.nest.kept, self.nest.walked))
        fastest = next((a for a in self.order if runs[a] < self.sizes(a)), None)
        wanted = 32 if fastest in self.nest.kept else max(128 >> (steps - 1).bit_length(), 1)
        lanes = min(wanted, 32, 1 << (kept - 1).bit_length())
        while lanes > 8 and -kept % lanes > kept / 8:  # too many of them would be idle
            lanes //= 2
        return lanes

    def _estimate(self, runs: Mapping[Expr, int]) -> _Estimate:
        sizes, device, unit = self.sizes, self.device, self.order[0]
        outputs = math.prod(runs.values())
        reach, density = dict(runs), 1.0
        for axis, width in self.widths.items():
            reach[axis] = runs[axis] + width - 1
            if runs[axis] >= sizes(axis):  # the padding's terms are left out
                reach[axis] = runs[axis]
                density *= max(1 - width / (4 * runs[axis]), 0.3)
        elements = math.prod(reach.values())
        vector = math.gcd(runs[unit], self._vector(unit))
        rows = elements / reach[unit]
        moves = rows * (runs[unit] / vector + math.ceil((reach[unit] - runs[unit]) / vector))
        moves += (self.streams - 1) * outputs / vector
        work = outputs * (self.taps * density + self.other) + elements + 2 * moves + 40
        # Lanes that are far apart touch a line of the cache each, unless their rows are staged.
        staged = runs[unit] >= sizes(unit) and self._lanes(runs) == 32
        lines = max(min(runs[unit] * self.itemsize, 128) / 4, 1)
        lines = 1 if staged else lines * (1.5 if runs[unit] > vector else 1)
        channels = math.prod(runs[axis] for axis in self.nest.kept)
        slowest = [a for a in self.order if a in self.widths][-1:]
        depth = math.prod(min(self.widths[a] / runs[a], 1) for a in slowest)
        live = outputs * depth * (2 if self.held and len(self.widths) < 2 else 1)
        live = min(live, outputs * 1.2)
        registers = round(
            self.taps * channels + live + min(reach[unit], 16) + 8 * self.streams + 12
        )
        kept = self._counts(runs, self.nest.kept)
        warps = (kept + -kept % self._lanes(runs)) * self._counts(runs, self.nest.walked) / 32
        # Stores go straight to the second cache, which takes 32 bytes as fast as fewer.
        parts = 1 if staged else max(min(runs[unit], 32 / self.itemsize) / vector, 1)
        threads = min(2**16 // registers, 2048, warps * 32 / device.processors)
        waiting = threads * min(outputs * self.itemsize, 128) * max(self.streams - 1, 1)
        times = (
            warps * 32 * work / device.vector_ops * max(384 / threads, 1),
            warps * moves * lines * 128 / device.vector_ops / 2,
            self.bytes / self.streams * parts * bool(self.nest.stores) / device.bandwidth / 1.5,
            self.bytes / device.bandwidth * max(IN_FLIGHT / waiting, 1) ** 0.5,
        )
        seconds = (max(times) + sum(times) / 4) * (1.1 if work > CACHED_WORK else 1)
        return _Estimate(seconds, work, registers)

    def candidates(self) -> list[Sliding]:
        """Best guess first, and last one that is small enough for any nest."""
        axes = self.nest.axes
        options = [dict(zip(axes, r)) for r in itertools.product(*map(self._run_options, axes))]
        scored = sorted(((self._estimate(runs), runs) for runs in options), key=lambda p: p[0])
        fitting = [(e, runs) for e, runs in scored if e.work <= MOST_WORK and e.registers <= 200]
        chosen = [p for p in fitting if p[0].seconds < 1.5 * fitting[0][0].seconds]
        smallest = min(scored, key=lambda pair: pair[0].work)
        # Of each size of code and share of registers, the best is enough.
        kinds = {
            (round(math.log2(e.work)), self._schedule(e, r).residents): self._schedule(e, r)
            for e, r in reversed(chosen)
        }
        ranked = [s for e, r in chosen if (s := self._schedule(e, r)) in kinds.values()]
        twins = [dataclasses.replace(s, prefetch=not s.prefetch) for s in ranked[:2]]
        return [*ranked[: MOST_CANDIDATES - 2], *twins, self._schedule(*smallest)]

    def _schedule(self, estimate: _Estimate, runs: Mapping[Expr, int]) -> Sliding:
        lanes = self._lanes(runs)
        # Staged rows take room in shared memory for each warp.
        staged = lanes == 32 and runs[self.order[0]] * self.itemsize > 64
        threads = 64 if staged else 128
        registers = next((n for n in REGISTERS if n >= estimate.registers), REGISTERS[-1])
        residents = 2**16 // (registers * threads)
        # A warp waits for all its staged rows before it starts on any.
        return Sliding(tuple(runs.values()), lanes, threads, residents, prefetch=staged)

    def pieces(self, schedule: Sliding) -> int:
        """How many blocks share a walk: enough to fill the GPU evenly, and no more."""
        runs = dict(zip(self.nest.axes, schedule.runs, strict=True))
        tiles = -(-self._counts(runs, self.nest.kept) // schedule.lanes)
        steps = -(-self._counts(runs, self.nest.walked) // (schedule.threads // schedule.lanes))
        work = self._estimate(runs).work
        channels = math.prod(runs[axis] for axis in self.nest.kept)
        setup = 60 + channels * (3 * self.taps + 16 * self.held)

        def cost(pieces: int) -> float:
            blocks = max(-(-tiles * pieces // self.device.processors), schedule.residents)
            # The last blocks of a processor run alone, and cannot hide their latency.
            tail = schedule.residents / 8 * (blocks > schedule.residents)
            return (blocks + tail) * (-(-steps // pieces) * work + setup)

        most = min(steps, max(16 * self.device.processors * schedule.residents // tiles, 1))
        return min(range(1, most + 1), key=cost)
