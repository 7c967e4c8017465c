"""Where things go in the page's pictures.

A position is a fraction of a picture's width, or of its height from the top, so that a picture
stretches with the window while its text keeps its size.
"""

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warpsmith.report.profile import Ceilings, OperationRecord, ProfileReport, RankRecord
from warpsmith.report.terminal import duration, short

MOST_DOTS = 300
_MOST_TICKS = 6
_MOST_LABELS, _LEAST_LABELLED_SHARE = 5, 0.03


class Tick(NamedTuple):
    at: float
    label: str


class Roof(NamedTuple):
    x: float  # of the ridge, where it meets the slope
    y: float
    label: str


class Dot(NamedTuple):
    x: float
    y: float
    radius: float  # in pixels
    bound: str
    hollow: bool
    tip: str
    label: str


class Slice(NamedTuple):
    start: float
    width: float
    cause: str
    idle: bool
    time_us: float


@dataclass
class Roofline:
    across: list[Tick]
    up: list[Tick]
    foot: tuple[float, float]  # where the slope of the memory's bandwidth enters
    roofs: list[Roof]  # the highest first
    dots: list[Dot]  # the largest first
    undrawn: int


@dataclass(frozen=True)
class _Decades:
    low: int
    high: int

    @staticmethod
    def around(values: Iterable[float]) -> "_Decades":
        powers = [math.log10(value) for value in values]
        return _Decades(math.floor(min(powers) - 0.2), math.ceil(max(powers) + 0.2))

    def at(self, value: float) -> float:
        return (math.log10(value) - self.low) / (self.high - self.low)

    def ticks(self, unit: float = 1.0) -> list[Tick]:
        powers = range(self.low, self.high + 1, math.ceil((self.high - self.low) / _MOST_TICKS))
        return [Tick(self.at(10.0**power), _number(10.0**power / unit)) for power in powers]


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def _drawn(report: ProfileReport) -> list[OperationRecord]:
    """Arithmetic that was not counted is not zero, unless the bytes explain the time."""
    counted = (row for row in report.operations if row.flops is not None or row.bound == "memory")
    rows = [row for row in counted if row.bytes and row.time_us > 0]
    return sorted(rows, key=lambda row: -row.time_us)[:MOST_DOTS]


def _peaks(ceilings: Ceilings, rows: Sequence[OperationRecord]) -> dict[str, float]:
    """The ceilings of the dtypes in use, or else all."""
    rates = {dtype: rate for dtype, rate in ceilings.flops_per_second.items() if rate > 0}
    return {row.dtype: rates[row.dtype] for row in rows if row.dtype in rates} or rates


def roofline(report: ProfileReport, beside: Iterable[ProfileReport] = ()) -> Roofline | None:
    """The scales also hold the reports `beside` it.

    An operation without arithmetic has no place on logarithmic scales. It stands at the left edge,
    as far below the slope as its bandwidth is below the ceiling.
    """
    ceilings, rows = report.ceilings, _drawn(report)
    everything = rows + [row for other in beside for row in _drawn(other)]
    if not ceilings or not rows or not (peaks := _peaks(ceilings, everything)):
        return None
    bandwidth = ceilings.bytes_per_second
    ridges = [peak / bandwidth for peak in peaks.values()]
    intensities = [row.flops / row.bytes for row in everything if row.flops and row.bytes]
    across = _Decades.around([*intensities, min(ridges) / 10, max(ridges) * 3])
    edge = 10.0**across.low

    def place(row: OperationRecord) -> tuple[float, float]:
        moved = row.bytes or 0.0
        intensity = row.flops / moved if row.flops else edge
        return intensity, intensity * moved / row.time_us * 1e6

    up = _Decades.around([*(place(r)[1] for r in everything), *peaks.values(), edge * bandwidth])
    roofs = [
        Roof(across.at(peak / bandwidth), 1 - up.at(peak), f"{dtype}: {_number(peak / 1e9)}")
        for dtype, peak in sorted(peaks.items(), key=lambda item: -item[1])
    ]
    total, dots = sum(row.time_us for row in report.operations), list[Dot]()
    for row in rows:
        x, y = across.at(place(row)[0]), 1 - up.at(place(row)[1])
        named = [dot for dot in dots if dot.label]
        clear = all(abs(dot.y - y) > 0.06 for dot in named) and len(named) < _MOST_LABELS
        radius = round(3.5 + 12 * math.sqrt(row.time_us / total), 1)
        label = short(row.name.removeprefix("aten::"), 22)
        label *= clear and row.time_us >= _LEAST_LABELLED_SHARE * total
        dots.append(Dot(x, y, radius, row.bound, not row.flops, _tip(row), label))
    foot = 0.0, 1 - up.at(edge * bandwidth)
    undrawn = len(report.operations) - len(rows)
    return Roofline(across.ticks(), up.ticks(1e9), foot, roofs, dots, undrawn)


def _tip(row: OperationRecord) -> str:
    distance = f", {row.distance:.1f} times what that allows" if row.distance else ""
    lines = [f"{short(row.name)} ({row.path})", f"{row.module} {row.source}".strip(), row.shapes]
    return "\n".join(
        [*filter(None, lines), f"{duration(row.time_us)}; bound: {row.bound}{distance}"]
    )


def time_ticks(duration_us: float) -> list[Tick]:
    """At round times."""
    if not duration_us > 0:
        return []
    power = 10.0 ** math.floor(math.log10(duration_us / _MOST_TICKS))
    step = next(n * power for n in (1, 2, 5, 10, 20) if duration_us / (n * power) < _MOST_TICKS)
    unit, scale = ("s", 1e6) if step >= 1e6 else ("ms", 1e3) if step >= 1e3 else ("us", 1)
    times = [n * step for n in range(math.ceil(0.92 * duration_us / step))]
    return [Tick(time / duration_us, f"{time / scale:,g} {unit}") for time in times]


def slices(rank: RankRecord, report: ProfileReport) -> list[Slice]:
    """A rank's time by cause: first busy, then idle. Counted work tells more than names do."""
    parts: list[tuple[str, bool, float]] = [(it.cause, False, it.time_us) for it in rank.loads]
    counted = sum(row.time_us for row in report.operations)
    if counted and len(report.ranks) == 1 and not rank.collectives:
        scale = sum(load.time_us for load in rank.loads) / counted
        bounds = collections.defaultdict[str, float](float)
        for row in report.operations:
            bounds[row.bound] += row.time_us
        parts = [(bound, False, time * scale) for bound, time in sorted(bounds.items())]
    parts += [(stall.cause, True, stall.time_us) for stall in rank.stalls]
    total, start, found = sum(time for _, _, time in parts), 0.0, []
    for cause, idle, time in parts:
        if time > 0:
            found.append(Slice(start, time / total, cause, idle, time))
            start += time / total
    return found
