"""What a cause declares, and what its words are made from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from warpsmith.analysis import stakes
from warpsmith.analysis.idle import Ledger
from warpsmith.analysis.operations import OVERHEAD
from warpsmith.analysis.trace.events import Trace
from warpsmith.report.profile import OperationRecord, ProfileReport, Share
from warpsmith.report.terminal import duration, short

LEAST_SHARE = 0.03  # of the time, for a cause to be worth a finding


@dataclass
class Case:
    report: ProfileReport
    cause: str
    stake: stakes.Stake
    share: float

    @property
    def on_device(self) -> bool:
        return self.report.has_device

    @property
    def who(self) -> str:
        return "The GPU" if self.on_device else "The program"

    @property
    def unit(self) -> str:
        return "kernel" if self.on_device else "operator"

    @property
    def part(self) -> str:
        each = " a step" if self.report.steps else ""
        return f"{self.share:.0%} of the time ({duration(self.stake.time_us)}{each})"

    @property
    def rows(self) -> list[OperationRecord]:
        judged = self.report.operations if self.report.ceilings else []
        rows = (row for row in judged if stakes.BOUNDS[row.bound] == self.cause)
        return sorted(rows, key=lambda row: -row.time_us)


class Words(NamedTuple):
    summary: str
    evidence: str
    remedy: str
    feature: str | None = None
    rank: int | None = None


@dataclass(frozen=True)
class Cause:
    """All that `profile` knows of one. No time is charged to two: causes claim theirs by `turn`."""

    name: str
    turn: float = 0
    idle: Callable[[Ledger], None] | None = None  # charges it with parts of a trace's gaps
    needs_device: bool = False  # then `idle` is not asked of a trace of the host alone
    # A mask of its device events. Those that no cause claims count under their bound.
    busy: Callable[[Trace], np.ndarray] | None = None
    # Moves time to it from other causes, by what one trace does not show.
    reassign: Callable[[stakes.Stakes, ProfileReport], None] | None = None
    paced_by_host: bool = False  # its idle time grows when the profiler slows the host
    late: tuple[str, str] | None = None  # if it makes a rank late: what that does, and the remedy
    words: Callable[[Case], Words] | None = None  # without them, its time is left out


CAUSES: dict[str, Cause] = {}


def finding(cause: Cause) -> Callable[[Callable[[Case], Words]], None]:
    """Add a cause, with the decorated function as its words."""

    def add(words: Callable[[Case], Words]) -> None:
        CAUSES[cause.name] = replace(cause, words=words)

    return add


def in_turn() -> list[Cause]:
    return sorted(CAUSES.values(), key=lambda cause: cause.turn)


def many(count: float, noun: str) -> str:
    whole = math.ceil(round(count, 1))
    return f"{whole:,} {noun}" + "s" * (whole != 1)


def listed(shares: list[Share], most: int = 2) -> str:
    """Counts and times are of the whole recording, all ranks together."""
    return "; ".join(
        f"{short(it.name)} ({many(it.count, 'time')}, {duration(it.time_us)} in all)"
        for it in shares[:most]
    )


def timed(row: OperationRecord) -> str:
    where = ", ".join(filter(None, [row.path * (row.path != "forward"), row.module, row.source]))
    if row.name == OVERHEAD:
        return f"{OVERHEAD.capitalize()} take {duration(row.time_us)}"
    return f"{short(row.name)}{f' ({where})' * bool(where)} takes {duration(row.time_us)}"
