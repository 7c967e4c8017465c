"""Barriers in shared memory, and the numbered ones of `bar.sync`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from warpsmith.compiler.emit.simulator.scheduler import Clock, Stamp, current, require
from warpsmith.compiler.emit.simulator.shared import Shared


class MBarrier:
    def __init__(self, count: int):
        self.count = self.missing = count
        self.bytes = self.phases = 0
        self.gathered, self.released = Clock(), Clock()

    def update(self, clock: Clock, arrivals: int, nbytes: int) -> Stamp:
        """Returns the stamp that a waiter learns once the present phase is over."""
        require(
            arrivals <= self.missing,
            f"over-arrival: {arrivals} at an mbarrier that lacks {self.missing} of {self.count}",
        )
        self.missing -= arrivals
        self.bytes += nbytes
        self.gathered.join(clock)
        stamp = self, self.phases + 1
        if self.missing == 0 and self.bytes == 0:
            self.missing = self.count
            self.phases = self.gathered[self] = self.phases + 1
            self.released = Clock(self.gathered)
        return stamp


def barrier_in(memory: Shared) -> MBarrier:
    require(memory.start in memory.allocation.barriers, "the mbarrier is not initialised")
    return memory.allocation.barriers[memory.start]


def init(mbarrier: Shared, count: int) -> None:
    require(mbarrier.numel == 1 and mbarrier.dtype.itemsize == 8, "an mbarrier is one int64")
    require(count > 0, "an mbarrier's count must be positive")
    mbarrier.allocation.barriers[mbarrier.start] = MBarrier(int(count))


def invalidate(mbarrier: Shared) -> None:
    require(barrier_in(mbarrier).bytes == 0, "the mbarrier still expects a copy")
    del mbarrier.allocation.barriers[mbarrier.start]


def _arrive(mbarrier: Shared, count: int, nbytes: int, pred: Any) -> None:
    if pred:
        current().pause()
        barrier_in(mbarrier).update(current().clock, int(count), int(nbytes))


def expect(mbarrier: Shared, bytes: int, pred: Any = True) -> None:
    _arrive(mbarrier, 1, bytes, pred)


def arrive(mbarrier: Shared, *, count: int = 1, pred: Any = True) -> None:
    _arrive(mbarrier, count, 0, pred)


def wait(mbarrier: Shared, phase: Any, pred: Any = True, deps: Sequence[object] = ()) -> None:
    if not pred:
        return
    barrier, parity = barrier_in(mbarrier), int(phase)
    require(parity in (0, 1), f"a phase is 0 or 1, not {parity}")
    current().pause(
        lambda: barrier.phases % 2 != parity,
        lambda: (
            f"parity {parity} of mbarrier {mbarrier.start // 8}, whose phase {barrier.phases} "
            f"lacks {barrier.missing} of {barrier.count} arrivals and {barrier.bytes} bytes"
        ),
    )
    current().clock.join(barrier.released)


@dataclasses.dataclass
class _Meeting:
    threads: int
    place: str
    arrived: int = 0
    clock: Clock = dataclasses.field(default_factory=Clock)


def named_barrier(number: int, threads: int, waits: bool) -> None:
    me, program = current(), current().program
    require(0 <= number < 16, f"named barriers are 0 to 15, not {number}")
    require(number not in program.reserved_barriers, f"Triton itself uses named barrier {number}")
    me.pause()
    meeting = program.named_barriers.setdefault(number, _Meeting(threads, me.place()))
    meeting.arrived += 32 * me.warps
    meeting.clock.join(me.clock)
    require(threads == meeting.threads, f"{meeting.place} counts {meeting.threads} threads here")
    require(meeting.arrived <= threads, f"over-arrival: {meeting.arrived} of {threads} threads")
    if meeting.arrived == threads:
        del program.named_barriers[number]
    if waits:
        me.pause(
            lambda: meeting.arrived == threads,
            lambda: f"named barrier {number}, which has {meeting.arrived} of {threads} threads",
        )
        me.clock.join(meeting.clock)
