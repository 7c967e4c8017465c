"""The schedules worth trying for a nest of windows, and the cost model that ranks them."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warpsmith.compiler.ir import index
from warpsmith.compiler.ir.nodes import Expr, find, postorder
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.traits import operation_cost
from warpsmith.compiler.schedule.window_nest import Nest
from warpsmith.compiler.schedule.windows import MOST_TAPS, slides, slides_in, span, stride_along
from warpsmith.measure.devices import Device

MOST_CANDIDATES = 8
THREADS = 128
MOST_WORK = 3600  # instructions in one step of a walk
CACHED_WORK = 2048  # and how many the nearest instruction cache is taken to hold
REGISTERS = (40, 48, 64, 80, 96, 128, 168, 255)  # each is the most for some number of warps
CHAIN = 512  # a float32 total has chains no longer than this, or as many chains
IN_FLIGHT = 48 * 1024  # bytes that a processor must be waiting for, to use its share of memory


@dataclass(frozen=True)
class Sliding:
    """How the `cuda` emitter runs a nest."""

    runs: tuple[int, ...]  # how many neighbours along each axis one thread takes at a step
    lanes: int = 1  # how many of a warp's threads lie along the kept axes
    threads: int = THREADS
    residents: int = 1  # blocks on each processor, which share its registers
    prefetch: bool = False  # each step asks the cache for what the next one reads


class _Estimate(NamedTuple):
    """A projection, good for ranking and for nothing else."""

    seconds: float
    work: float  # instructions in one step
    registers: int
    staged: bool  # rows go through shared memory


class Stream(NamedTuple):
    """A large tensor that the nest reads or writes."""

    order: tuple[Expr, ...]  # the axes that it moves along, fastest first
    vector: int  # how many neighbours one instruction can move
    itemsize: int
    bytes: int
    slides: bool
    stored: bool


class Traffic(NamedTuple):
    """Of one stream, in one step."""

    elements: float
    moves: float  # instructions
    lines: float  # of the first cache, that a warp's instruction touches
    waste: float  # how many times its bytes the second cache has to handle
    staged: bool


class WindowSpace:
    most_work = MOST_WORK

    def __init__(self, nest: Nest, sizes: Sizes, device: Device) -> None:
        self.nest, self.sizes, self.device = nest, sizes, device
        self.extents = {axis: sizes(axis) for axis in nest.axes}
        exprs = nest.exprs()
        accesses = defaultdict(list)
        for load in find(exprs, "load"):
            accesses[load.value].append(load)
        self.widths: dict[Expr, int] = {}  # how far the window reaches along each axis that slides
        self.periods: dict[Expr, int] = {}  # after how many steps a strided index repeats itself
        for at in dict.fromkeys(at for load in find(exprs, "load") for at in load.args):
            self._measure(at)
        largest = max(sizes.count(tensor.shape) for tensor in accesses)
        large = (own for t, own in accesses.items() if sizes.count(t.shape) * 8 > largest)
        self.streams = [self._stream(own) for own in large]
        self.held = sum(sizes.count(total.taps) for total in nest.totals)
        self.taps = self.held + sum(sizes(r.args[0]) for r in find(exprs, "reduce"))
        nodes = postorder(exprs, lambda e: e.op != "load")
        self.other = sum(operation_cost(e) for e in nodes if e.reads and e.op != "where")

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

    def _stream(self, accesses: Sequence[Expr]) -> Stream:
        sizes, first, tensor = self.sizes, accesses[0], accesses[0].value
        moving = [axis for axis in self.nest.axes if axis in first.axes]
        order = tuple(sorted(moving, key=lambda axis: stride_along(axis, first, sizes)))
        pairs = zip(sizes.strides_of(tensor), tensor.shape, strict=True)
        rows = [sizes(n) for stride, n in pairs if sizes(stride) == 1 and sizes(n) > 1]
        itemsize = tensor.dtype.itemsize
        aligned = rows and tensor not in sizes.unaligned
        return Stream(
            order,
            math.gcd(16 // itemsize, *rows) if aligned else 1,
            itemsize,
            sizes.count(tensor.shape) * itemsize,
            bool(slides_in(accesses, sizes)),
            any(target.value == tensor for target, _ in self.nest.stores),
        )

    def _run_options(self, axis: Expr) -> list[int]:
        extent = self.extents[axis]
        vector = max((s.vector for s in self.streams if s.order[:1] == (axis,)), default=1)
        if axis in self.widths:
            whole = [extent] if axis.extent.op == "const" and extent <= MOST_TAPS else []
            lengths = [1, 2, 4, 8, 16, *(n for n in (3, 5, 6, 7, 12, 14) if extent % n == 0)]
            period = self.periods.get(axis, 1)
            found = [n for n in (*lengths, period, 8 * period) if n % period == 0 and n < extent]
            return list(dict.fromkeys([*found, *whole])) or [period]
        batches = [other for other in self.nest.walked if other not in self.widths]
        most = 8 if axis in batches[-1:] else vector
        return [n for n in (1, 2, 4, 8) if n <= most and extent % n == 0]

    def _counts(self, runs: Mapping[Expr, int], axes: Sequence[Expr]) -> int:
        return math.prod(-(-self.extents[axis] // runs[axis]) for axis in axes)

    def _traffic(self, stream: Stream, runs: Mapping[Expr, int], lanes: int) -> Traffic:
        reach = {axis: runs[axis] for axis in stream.order}
        for axis in self.widths.keys() & reach.keys() if stream.slides else ():
            reach[axis] = min(runs[axis] + self.widths[axis] - 1, self.extents[axis])
        elements = math.prod(reach.values())
        if not stream.order:
            return Traffic(1, 1, 1, 1, False)
        unit, vector = stream.order[0], math.gcd(runs[stream.order[0]], stream.vector)
        moves = elements / reach[unit] * math.ceil(reach[unit] / vector)
        own = stream.itemsize  # the bytes of a thread that lie side by side
        for across in stream.order:
            own *= runs[across]
            if runs[across] < self.extents[across]:
                break
        walked = [axis for axis in self.nest.walked if runs[axis] < self.extents[axis]]
        by_lanes = across in self.nest.kept[-1:]
        beside = lanes if by_lanes else 32 // lanes if across in walked[-1:] else 1
        rows = by_lanes and across is not unit and own > 16
        if rows and lanes == 32 and self.extents[across] % (32 * runs[across]) == 0:
            return Traffic(elements, moves + own / 8, 1, 1, True)
        chunk = own * min(beside, -(-self.extents[across] // runs[across]))
        lines = min(32 * own / chunk * math.ceil(chunk / 128), 32)
        # Stores go straight to the second cache, which takes 32 bytes as fast as fewer.
        moved = vector * stream.itemsize
        useful = moved * max(32 / own, 1) if stream.stored and moved < own else chunk
        return Traffic(elements, moves, lines, max(32 / min(useful, chunk), 1) + 8 / chunk, False)

    def _unpacking(self, stream: Stream) -> float:
        """Instructions for each element that is loaded."""
        return stream.itemsize < 4

    def _estimate(self, runs: Mapping[Expr, int], lanes: int) -> _Estimate:
        device, outputs = self.device, math.prod(runs.values())
        traffic = [self._traffic(stream, runs, lanes) for stream in self.streams]
        pairs = list(zip(self.streams, traffic, strict=True))
        density = math.prod(  # in a whole row, the padding's terms are left out
            max(1 - width / (4 * runs[axis]), 0.3)
            for axis, width in self.widths.items()
            if runs[axis] >= self.extents[axis]
        )
        work = outputs * (self.taps * density + self.other) + 40
        work += sum(own.elements * self._unpacking(s) + 1.5 * own.moves for s, own in pairs)
        registers = self._registers(runs)
        kept, steps = (self._counts(runs, axes) for axes in (self.nest.kept, self.nest.walked))
        started = (kept + -kept % lanes) * (steps + -steps % (THREADS // lanes))
        threads = min(2**16 // registers, 2048, kept * steps / device.processors)
        read = sum(outputs * stream.itemsize for stream in self.streams if not stream.stored)
        starved = max(IN_FLIGHT / (threads * min(max(read, 1), 128)), 1) ** 0.5
        times = (
            started * work / device.vector_ops * max(384 / threads, 1),
            started * sum(own.moves * own.lines for own in traffic) * 2 / device.vector_ops,
            sum(stream.bytes * own.waste for stream, own in pairs) / device.bandwidth / 1.5,
            sum(stream.bytes for stream in self.streams) / device.bandwidth * starved,
        )
        seconds = (max(times) + sum(times) / 4) * (1.1 if work > CACHED_WORK else 1)
        return _Estimate(seconds, work, registers, any(own.staged for own in traffic))

    def _registers(self, runs: Mapping[Expr, int]) -> int:
        """Weights and totals stay for the whole walk; a result, until its window has passed."""
        outputs = math.prod(runs.values())
        slowest = [axis for axis in self.nest.axes if axis in self.widths][:1]
        live = outputs * math.prod(min(self.widths[axis] / runs[axis], 1) for axis in slowest)
        if len({stream.order[:1] for stream in self.streams}) > 1:
            live = outputs  # it is turned round in registers
        held = self.taps * math.prod(runs[axis] for axis in self.nest.kept)
        unpacked = any(axis in self.widths for s in self.streams for axis in s.order[:1])
        return round(held + live + 8 * len(self.streams) + (26 if unpacked else 13))

    def candidates(self) -> list[Sliding]:
        """Best guess first, and last one that is small enough for any nest."""
        scored: list[tuple[_Estimate, Sliding]] = []
        for lengths in itertools.product(*map(self._run_options, self.nest.axes)):
            runs = dict(zip(self.nest.axes, lengths, strict=True))
            kept = self._counts(runs, self.nest.kept)
            if scored and math.prod(lengths) * self.taps > 2 * MOST_WORK:
                continue
            options = ((self._estimate(runs, n), n) for n in (1, 2, 4, 8, 16, 32) if n < 2 * kept)
            estimate, lanes = min(options)
            scored.append((estimate, _schedule(estimate, lengths, lanes)))
        scored.sort(key=lambda pair: pair[0])
        fitting = [(e, s) for e, s in scored if e.work <= self.most_work and e.registers <= 200]
        kinds: dict[object, Sliding] = {}  # the best of each
        for estimate, schedule in fitting:
            if estimate.seconds < 1.5 * fitting[0][0].seconds:
                kinds.setdefault(self._kind(estimate.work, schedule), schedule)
        ranked = list(kinds.values())[: MOST_CANDIDATES - 2]
        twins = [dataclasses.replace(s, prefetch=not s.prefetch) for s in ranked[:2]]
        return [*ranked, *twins, min(scored, key=lambda pair: pair[0].work)[1]]

    def _kind(self, work: float, schedule: Sliding) -> object:
        """Its size of code and its share of registers."""
        return round(math.log2(work)), schedule.residents

    def pieces(self, schedule: Sliding) -> int:
        """How many blocks share a walk: enough to fill the GPU evenly, and no more."""
        runs = dict(zip(self.nest.axes, schedule.runs, strict=True))
        tiles = -(-self._counts(runs, self.nest.kept) // schedule.lanes)
        steps = -(-self._counts(runs, self.nest.walked) // (schedule.threads // schedule.lanes))
        work = self._estimate(runs, schedule.lanes).work
        channels = math.prod(runs[axis] for axis in self.nest.kept)
        # A block's totals are written and read again.
        passed = 8 * self.held * schedule.lanes / schedule.threads / self.device.bandwidth
        setup = 60 + channels * (3 * self.taps + 16 * self.held + passed * self.device.vector_ops)

        def cost(pieces: int) -> float:
            blocks = max(-(-tiles * pieces // self.device.processors), schedule.residents)
            # The last blocks of a processor run alone, and cannot hide their latency.
            tail = schedule.residents / 8 * (blocks > schedule.residents)
            return (blocks + tail) * (-(-steps // pieces) * work + setup)

        most = min(steps, max(16 * self.device.processors * schedule.residents // tiles, 1))
        return min(range(min(self._least_pieces(schedule), most), most + 1), key=cost)

    def _least_pieces(self, schedule: Sliding) -> int:
        """Where float32's last bits count, no thread adds up too long a chain of terms."""
        if not self.held or all(stream.itemsize < 4 for stream in self.streams):
            return 1
        chains = min(-(-self.sizes.count(self.nest.walked) // CHAIN), CHAIN)
        return -(-chains // (schedule.threads // schedule.lanes))


def _schedule(estimate: _Estimate, runs: tuple[int, ...], lanes: int) -> Sliding:
    # Staged rows take room in shared memory, and a warp waits for all before it starts on any.
    threads = THREADS // 2 if estimate.staged else THREADS
    registers = next((n for n in REGISTERS if n >= estimate.registers), REGISTERS[-1])
    return Sliding(runs, lanes, threads, 2**16 // (registers * threads), prefetch=estimate.staged)
