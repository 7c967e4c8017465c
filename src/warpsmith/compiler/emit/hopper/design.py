"""All that is decided about a Hopper kernel before any text is printed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.emit.hopper.operands import Operands
from warpsmith.compiler.emit.hopper.rings import Memory
from warpsmith.compiler.emit.hopper.sweeps import (
    Sweep,
    Sweeps,
    accumulation,
    assigned_in,
    exprs_in,
    flatten,
    trailing,
)
from warpsmith.compiler.emit.index_width import LIMIT
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find, postorder
from warpsmith.compiler.schedule.pipelines import GROUP_ROWS
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.space import Pipeline, Schedule, gpu_blocks
from warpsmith.compiler.schedule.tiles import Kernel, Store
from warpsmith.measure.devices import Device

REGISTER_FILE = 2**16
MOST_REGISTERS = 232  # for a thread, which leaves 40 for the warps that serve two groups
RESERVED_BYTES = 1024  # of shared memory, for each block
WORKING_REGISTERS = 24  # for addresses, counters and a fold's row-wise state
MAIL_WORDS = 32  # for an item's number, its places, and four for each loop that skips
CACHED_BYTES = 24 * 2**20  # how much the items that run together may read and keep in L2


class Registers(NamedTuple):
    """For each thread: as a block starts, and once its warps have traded them."""

    launch: int
    consumer: int
    producer: int


def _share_registers(pipeline: Pipeline) -> Registers:
    groups = pipeline.groups
    launch = min(REGISTER_FILE // (128 * (groups + 1) * pipeline.residents) // 8 * 8, 168)
    consumer = min((launch * (groups + 1) - 24) // groups // 8 * 8, MOST_REGISTERS)
    return Registers(launch, consumer, min(launch * (groups + 1) - consumer * groups, 40))


class Design:
    """An item is one place of the grid, with `groups` blocks of rows side by side."""

    def __init__(
        self,
        kernel: Kernel,
        schedule: Schedule,
        sizes: Sizes,
        device: Device,
        scratch: Callable[[str], str],
    ) -> None:
        assert schedule.pipeline is not None and schedule.rows == GROUP_ROWS
        if not find(kernel.exprs(), "dot") or not kernel.dims(frozenset(kernel.grid)):
            raise Unsupported("it has no product of tiles")
        self.kernel, self.sizes, self.device = kernel, sizes, device
        self.pipeline, self.groups = schedule.pipeline, schedule.pipeline.groups
        self.rows = kernel.dims(frozenset(kernel.grid))[0]
        self.blocks = gpu_blocks(kernel, schedule, sizes) | {self.rows: GROUP_ROWS}
        self.operands = Operands(kernel, self.blocks, sizes, self.pipeline, scratch)
        converter = Sweeps(self.operands)
        self.units, self.ending = converter.units(kernel.body, {}), converter.ending
        self.memory = Memory(self.units, self.operands, self.pipeline)
        room = (device.shared_bytes + RESERVED_BYTES) // self.pipeline.residents - RESERVED_BYTES
        self.memory.allot(schedule.stages, room)
        self.registers = _share_registers(self.pipeline)
        self.most_blocks = device.processors * self.pipeline.residents
        sweeps = [unit for unit in self.units if isinstance(unit, Sweep)]
        self.skipping = [sweep for sweep in sweeps if sweep.skips]
        if self.skipping and 1 + len(kernel.grid) + 4 * len(self.skipping) > MAIL_WORDS:
            raise Unsupported("it has too many axes, or loops that skip tiles")
        settled = [sweep for sweep in sweeps if sweep.settled]
        self.redoes = bool(self.skipping or settled)  # it takes a second launch
        if self.pipeline.settled and not settled:
            raise Unsupported("it has no loop whose maximum can settle")
        if self.pipeline.blind and any(s.skips or s.padded or self.late(s) for s in settled):
            raise Unsupported("it takes the maximum of a first tile anyway")
        self.summed = self._weights(settled) if self.pipeline.summed else set()
        self.alternates = self.pipeline.alternate and self.groups > 1
        self.columns = {
            dims[1]
            for e in postorder(exprs_in(self.units))
            if len(dims := kernel.dims(e.axes)) == 2
        }
        self.items = build.product(map(self.count, kernel.grid))
        self.grid, self.workers, self.together = self._share_items(sweeps)
        if not sizes.holds(build.apply("lt", self.items, LIMIT)):
            raise Unsupported("its grid has more than 2**31 places")
        # ptxas wants room for any one instruction in what a block starts with.
        widest = max(self.blocks[axis] for axis in self.columns)
        fits = widest // 2 + WORKING_REGISTERS + 2 <= self.registers.launch
        if not fits or max(map(self._registers, sweeps), default=0) > self.registers.consumer:
            raise Unsupported("its tiles do not fit in registers")

    def _weights(self, settled: Sequence[Sweep]) -> set[Expr]:
        """The tiles whose rows the tensor cores add up, as they were rounded for their product."""
        if not settled or not all(sweep.settled and sweep.settled.averages for sweep in settled):
            raise Unsupported("a result would show that its weights were rounded")
        if any(map(self.late, settled)):
            raise Unsupported("its weights are summed before their product is due")
        return {held.args[0] for held in find(exprs_in(settled), "held")}

    def _share_items(self, sweeps: Sequence[Sweep]) -> tuple[list[Expr], Expr, Expr]:
        """The grid's axes, slowest first, how many blocks run them, and in sets of how many.

        For tiles that are kept from item to item, a block's items differ along other axes only.
        """
        grid, most, places = self.kernel.grid, build.const(self.most_blocks), build.ONE
        kept = [(feed, ring) for feed, ring in self.memory.rings.items() if ring.kept]
        if self.pipeline.keep and not kept:
            raise Unsupported("no tile is read again")
        outermost = {sweep.axis for sweep in sweeps}
        if fixed := {a for feed, ring in kept if ring.level in outermost for a in feed.axes}:
            grid = sorted(grid, key=fixed.__contains__)
            places = build.product(self.count(axis) for axis in grid if axis in fixed)
            tiled = self.kernel.dims(frozenset(grid))
            if len(tiled) > 1 or not self.sizes.holds(build.apply("le", places, most)):
                raise Unsupported("the blocks are too few to keep a tile each")
            most = build.mul(build.apply("floordiv", most, places), places)
        return grid, build.apply("minimum", self.items, most), places

    def span(self, axis: Expr) -> int:
        """How far an item, or a step of a loop, reaches along an axis."""
        return self.blocks.get(axis, 1) * (self.groups if axis is self.rows else 1)

    def count(self, axis: Expr) -> Expr:
        return build.ceil_div(axis.extent, self.span(axis))

    def late(self, sweep: Sweep) -> dict[Expr, tuple[Expr, Expr]]:
        """The totals that the sweep adds to one tile late; none if it is not overlapped."""
        folds = self.kernel.tiles[sweep.axis].knob == "fold"
        return trailing(sweep.axis, sweep.body) if folds and self.pipeline.overlap else {}

    def copies_between(self) -> int:
        """How many other results leave between two uses of a buffer. They need no waiting for."""
        staged = self.memory.staged
        every, outermost = (
            [u.target for u in units if isinstance(u, Store) and u.target in staged]
            for units in (flatten(self.units), self.units)
        )
        whole = all(b.box.tile[1] == self.blocks[b.box.dims[1]] for b in staged.values())
        return len(staged) - 1 if whole and len(every) == len(outermost) == len(staged) else 0

    def section(self) -> Expr:
        """How many places of the outer axes have operands that fit in the cache together."""
        outer = set(self.kernel.grid) - {self.rows}
        feeds = [feed for feed in self.memory.rings if self.rows not in feed.axes]
        each = build.total(
            build.ceil_div(
                build.mul(
                    _extent(feed.axes - outer), find([feed], "load")[-1].value.dtype.itemsize
                ),
                build.product(self.count(axis) for axis in self._inside(feed.axes)),
            )
            for feed in feeds
        )
        fitting = build.apply("floordiv", CACHED_BYTES, build.add(each, 1))
        most = build.product(self.count(axis) for axis in self.kernel.grid if axis in outer)
        return build.apply("maximum", build.apply("minimum", fitting, most), 1)

    def _inside(self, axes: frozenset[Expr]) -> list[Expr]:
        """The fastest axes of the grid, as far as they share an operand."""
        order = [axis for axis in self.kernel.grid if axis is not self.rows]
        return order[max((n + 1 for n, axis in enumerate(order) if axis in axes), default=0) :]

    def patience(self) -> Expr:
        """Naps of about a microsecond: some seconds, and hundreds of times the products' due."""
        dots = find(exprs_in(self.units), "dot")
        grid = frozenset(self.kernel.grid)
        work = build.total(_extent(grid | dot.axes | {dot.args[0]}) for dot in dots)
        return build.add(build.apply("floordiv", work, 2**19), 2**23)

    def _registers(self, sweep: Sweep) -> int:
        """A lower bound: the tiles that are alive while the sweep's products run."""

        def size(expr: Expr) -> int:
            dims = self.kernel.dims(expr.axes)
            return self.blocks[dims[1]] // 2 if len(dims) == 2 else 0

        exprs = postorder(exprs_in(sweep.body))
        totals = sum(map(size, assigned_in(sweep.body)))
        in_place = {parts[1] for expr in exprs_in(sweep.body) if (parts := accumulation(expr))}
        scores = sum(size(e) for e in exprs if e.op == "dot" and e not in in_place)
        held = [
            e for e in exprs if e.op == "held" and e not in self.memory.parked and self.late(sweep)
        ]
        return WORKING_REGISTERS + totals + scores + sum(map(size, held)) // 2


def _extent(axes: Sequence[Expr] | frozenset[Expr]) -> Expr:
    return build.product(axis.extent for axis in sorted(axes, key=lambda axis: axis.value))
