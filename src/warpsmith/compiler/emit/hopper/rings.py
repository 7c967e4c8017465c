"""Shares out shared memory: rings of tiles on their way in, and buffers for those going out."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.emit.hopper.boxes import Box
from warpsmith.compiler.emit.hopper.operands import Operands
from warpsmith.compiler.emit.hopper.sweeps import Sweep, Unit, exprs_in, flatten
from warpsmith.compiler.ir.nodes import Expr, postorder
from warpsmith.compiler.schedule.space import Pipeline
from warpsmith.compiler.schedule.tiles import PIECE, Let, Store

AFTER_ALL = 99  # the last wave of a ring that its statement needs to the end
SPARE_BYTES = 2048  # for barriers, mail, and the arguments of each partition
ONES_BYTES = 16  # for each weight of a row that the tensor cores add up
REDUCTION_BYTES = 16  # for each column of a tile that is reduced across a group's four warps


@dataclass(eq=False)
class Buffer:
    """`each` tiles make a slot: one, or one for every warpgroup."""

    name: str
    box: Box
    each: int

    @property
    def bytes(self) -> int:
        return self.box.bytes * self.each


@dataclass(eq=False)
class Ring:
    """Feeds that are filled and freed together, once for each tile of `level`, or each item.

    A feed is a `shared` operand, or a load that goes on into registers, whose `wave` is None.
    Operands are needed from `wave` to `last_wave`, and loads that are read between may join them.
    """

    name: str
    level: Expr | None
    wave: int | None
    buffers: dict[Expr, Buffer]
    slots: int = 1
    kept: bool = False  # it has a slot for every tile, filled again only when the tile is another
    last_wave: int | None = None
    pinned: bool = False  # kept, and the same for all of a block's items: it is filled once

    @property
    def distinct(self) -> list[Buffer]:
        """An operand of two products has one buffer."""
        return list(dict.fromkeys(self.buffers.values()))

    @property
    def has_loads(self) -> bool:
        return any(feed.op == "load" for feed in self.buffers)

    @property
    def bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.distinct)


class Memory:
    def __init__(self, units: Sequence[Unit], operands: Operands, pipeline: Pipeline) -> None:
        self.units, self.operands = units, operands
        self.groups, self.keep, self.pipeline = pipeline.groups, pipeline.keep, pipeline
        self.written = operands.kernel.written()
        self.rings: dict[Expr, Ring] = {}
        self.staged: dict[Expr, Buffer] = {}
        # ptxas before 13.3 may overwrite an operand that is to stay in registers through a loop.
        hoisted = (e for unit in flatten(units) if isinstance(unit, Let) for e in unit.exprs)
        held = dict.fromkeys(expr for expr in hoisted if expr.op == "held")
        self.parked = {expr: f"parked{n}" for n, expr in enumerate(held)}
        self._find_rings(units, [])
        if pipeline.joined:
            self._add_first_vectors(units)

    def all_rings(self) -> list[Ring]:
        return list(dict.fromkeys(self.rings.values()))

    def rings_in(self, units: Sequence[Unit]) -> list[Ring]:
        return list(dict.fromkeys(self.rings[f] for f in self._feeds(units) if f in self.rings))

    def _feeds(self, units: Sequence[Unit]) -> Iterator[Expr]:
        for expr in postorder(exprs_in(units), lambda e: e.op != "shared"):
            read = expr.op == "load" and expr.value not in self.written
            if expr.op == "shared" or expr in self.rings or (read and self.operands.box(expr)):
                yield expr

    def _new_name(self) -> str:
        taken = {ring.name for ring in self.rings.values()}
        return next(name for n in itertools.count() if (name := f"ring{n}") not in taken)

    def _buffer(self, name: str, access: Expr) -> Buffer:
        box = self.operands.operand_box(access)
        assert box is not None
        return Buffer(name, box, self.groups if self.operands.rows in access.axes else 1)

    def _is_kept(self, feed: Expr, around: Sequence[Sweep]) -> bool:
        """True for the rows' own tiles in a loop of known length, if its next pass reads them."""
        if not self.keep or not around or self.operands.rows not in feed.axes:
            return False
        sweep, grid = around[-1], self.operands.kernel.grid
        split = bool(sweep.span or sweep.sorting) and any(axis.value == PIECE for axis in grid)
        outer = {outer.axis for outer in around[:-1]} or set(grid)
        steady = sweep.axis.extent.op == "const" and not sweep.skips and not split
        return steady and not outer <= feed.axes

    def _is_pinned(self, feed: Expr, around: Sequence[Sweep]) -> bool:
        """Items that are dealt out in order give a block one place along a kept tile's axes."""
        skipping = any(isinstance(unit, Sweep) and unit.skips for unit in self.units)
        return feed.op == "load" and len(around) == 1 and not skipping

    def _find_rings(self, units: Sequence[Unit], around: Sequence[Sweep]) -> None:
        level = around[-1].axis if around else None
        inner = {unit.axis for unit in flatten(units) if isinstance(unit, Sweep)}
        users: dict[Expr, list[int]] = {}
        for n, unit in enumerate(units):
            for feed in self._feeds([unit]):
                if inner.isdisjoint(feed.axes) and feed not in self.rings:
                    users.setdefault(feed, []).append(n)
        together: dict[object, Ring] = {}
        for feed, places in users.items():
            operand = feed.op == "shared"
            twins = [other for other in users if other.op == "shared" and other.args == feed.args]
            if self.pipeline.overlap or not operand or any(users[x] != places for x in twins):
                twins = [feed]
            waves = sorted(twin.value for twin in twins) if operand else [None]
            fresh = Ring(self._new_name(), level, waves[0], {}, last_wave=waves[-1])
            fresh.kept = self._is_kept(feed, around)
            fresh.pinned = fresh.kept and self._is_pinned(feed, around)
            joins = operand and not fresh.kept
            ring = together.setdefault((waves[0], waves[-1], *places) if joins else twins[0], fresh)
            name = f"tiles{len(self.rings)}"
            own = self._buffer(name, feed.args[0] if operand else feed)
            ring.buffers[feed] = ring.buffers.get(twins[0], own)
            self.rings[feed] = ring
        plain = not self.pipeline.overlap and len(units) == 1 and not inner
        if self.pipeline.vectors and not around and isinstance(units[-1], Store):
            self._add_last_vectors(units)
        elif self.pipeline.joined and plain and around:
            self._join(around[-1], [ring for ring in together.values() if not ring.kept])
        elif self.pipeline.vectors and plain:
            self._add_vectors(units, [ring for ring in together.values() if not ring.kept])
        for unit in units:
            if isinstance(unit, Sweep):
                self._find_rings(unit.body, [*around, unit])

    def _join(self, sweep: Sweep, rings: Sequence[Ring]) -> None:
        """Make one ring of a loop's. With short products, each barrier costs as much as one."""
        always = self.rings_in(sweep.variants[-1])
        rings = [ring for ring in rings if ring in always]
        whole = next((ring for ring in rings if ring.wave == 0), None)
        if whole is None:
            return
        whole.last_wave = max(ring.last_wave or 0 for ring in rings)
        for ring in rings:
            whole.buffers |= ring.buffers
            self.rings |= dict.fromkeys(ring.buffers, whole)
        for load in self._unplaced(sweep.body):
            if sweep.axis in load.axes:
                self._add_vector(whole, load, of_rows=True)

    def _unplaced(self, units: Sequence[Unit]) -> list[Expr]:
        loads = (
            e for e in postorder(exprs_in(units), lambda e: e.op != "shared") if e.op == "load"
        )
        return [load for load in loads if load.value not in self.written and load not in self.rings]

    def _add_vector(self, ring: Ring, load: Expr, of_rows: bool = False) -> None:
        if box := self.operands.vector_box(load, of_rows):
            ring.buffers[load] = Buffer(f"tiles{len(self.rings)}", box, 1)
            self.rings[load] = ring

    def _add_first_vectors(self, units: Sequence[Unit]) -> None:
        """The rows' values come an item ahead, or a short item would start by waiting for them."""
        ring = Ring(self._new_name(), None, 0, {}, 2, last_wave=AFTER_ALL)
        for load in self._unplaced([unit for unit in units if isinstance(unit, Let)]):
            self._add_vector(ring, load, of_rows=True)

    def _add_vectors(self, units: Sequence[Unit], rings: Sequence[Ring]) -> None:
        """They join a ring that is held across the arithmetic, and are read as they are needed.

        From memory they would have to be asked for early, and wait in registers.
        """
        spanning = [ring for ring in rings if (ring.wave, ring.last_wave) == (0, 1)]
        for load in self._unplaced(units) if spanning else ():
            if self.operands.kernel.dims(load.axes) == (spanning[0].level,):
                self._add_vector(spanning[0], load)

    def _add_last_vectors(self, units: Sequence[Unit]) -> None:
        """Those that only an item's last store reads have a ring of their own."""
        ring = Ring(self._new_name(), None, 0, {}, last_wave=AFTER_ALL)
        earlier = set(postorder(exprs_in(units[:-1])))
        for load in self._unplaced(units[-1:]):
            if load not in earlier:
                self._add_vector(ring, load)

    def allot(self, stages: int, limit: int) -> None:
        """Loops come first, then results, then a second slot for what each item starts with."""
        rings = self.all_rings()
        for ring in rings:
            if ring.level is not None and ring.kept:
                ring.slots = -(-ring.level.extent.value // self.operands.blocks.get(ring.level, 1))
            elif ring.level is not None:
                ring.slots = min(stages, 2) if ring.wave is None else stages
        # Half of the spare bytes will do for a pipeline that sums, and the rest goes to its ones.
        spare = max(SPARE_BYTES, SPARE_BYTES // 2 + self.summed_depth * ONES_BYTES)
        left = limit - spare - self._scratch() - sum(r.bytes * r.slots for r in rings)
        for held in self.parked:
            left -= math.prod(self.tile_of(held)) * held.value[0].itemsize * self.groups
        for ring in sorted(rings, key=lambda ring: ring.bytes):
            if left < 0 and ring.level is None and ring.wave is None:
                # What an item reads once, into registers, can do without a ring.
                del self.rings[next(iter(ring.buffers))]
                rings.remove(ring)
                left += ring.bytes
        if left < 0:
            raise Unsupported("its tiles do not fit in shared memory")
        for target in dict.fromkeys(u.target for u in flatten(self.units) if isinstance(u, Store)):
            if self.operands.rows in target.axes and self.operands.box(target):
                buffer = self._buffer(f"result{len(self.staged)}", target)
                if buffer.bytes > left and buffer.box.dims[0] is self.operands.rows:
                    buffer.box = buffer.box.half()
                if buffer.bytes <= left:
                    self.staged[target], left = buffer, left - buffer.bytes
        for ring in rings:
            if ring.level is None and ring.slots == 1 and ring.bytes <= left:
                ring.slots, left = 2, left - ring.bytes

    @property
    def summed_depth(self) -> int:
        """How many weights of a row the tensor cores add up at a time."""
        settled = (unit for unit in self.units if isinstance(unit, Sweep) and unit.settled)
        depths = {self.operands.blocks[sweep.axis] for sweep in settled if self.pipeline.summed}
        if len(depths) > 1:
            raise Unsupported("its loops would each need ones of their own")
        return max(depths, default=0)

    def tile_of(self, held: Expr) -> list[int]:
        return [self.operands.blocks[axis] for axis in held.args[1:]]

    def _scratch(self) -> int:
        operands = self.operands
        widths = [
            operands.blocks[axis]
            for expr in postorder(exprs_in(self.units))
            if expr.op == "across" and expr.args[0] is operands.rows
            for axis in operands.kernel.dims(expr.axes)
        ]
        return max(widths, default=0) * REDUCTION_BYTES * self.groups
