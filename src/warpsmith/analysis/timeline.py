"""A picture of one rank, with a bounded number of bars however long the trace."""

from collections.abc import Sequence

import numpy as np

from warpsmith.analysis.idle import Ledger
from warpsmith.analysis.spans import Nest
from warpsmith.analysis.trace.events import DEVICE, Kind, Trace
from warpsmith.report.profile import Bar, Lane, Timeline

SLOTS = 400  # a lane has one bar at most for each of so many equal parts of the time
MOST_STREAMS, MOST_THREADS = 6, 3
_LONGEST_NAME = 200
_CATEGORIES = {
    Kind.KERNEL: "kernel",
    Kind.COLLECTIVE: "collective",
    Kind.COPY: "copy",
    Kind.MEMSET: "copy",
}


def picture(trace: Trace, idle: Ledger) -> Timeline:
    # The profiler waits for the device when it stops, which may be long after the program did.
    work = ~trace.of(Kind.CALL, Kind.OVERHEAD)
    shown = trace.start <= (trace.end[work] if work.any() else trace.end).max()
    duration = float(trace.end[shown].max())
    slot = duration / SLOTS or 1.0
    on_device = trace.of(*DEVICE)
    lanes = _lanes(trace, np.flatnonzero(on_device), "stream", MOST_STREAMS, slot)
    bars = [
        Bar(idle.main_cause(at), start, length, idle.main_cause(at), count)
        for at, start, length, count in _merged(idle.gaps.start, idle.gaps.end, slot)
    ]
    lanes.append(Lane("idle" if on_device.any() else "between operators", bars))
    host = trace.of(Kind.OPERATOR, Kind.CALL)
    rows = Nest(trace, shown & (host if host.any() else ~on_device)).outermost()
    return Timeline(duration, lanes + _lanes(trace, rows, "thread", MOST_THREADS, slot))


def _lanes(trace: Trace, rows: np.ndarray, word: str, most: int, slot: float) -> list[Lane]:
    """The busiest few."""
    times = np.bincount(trace.lane[rows], trace.end[rows] - trace.start[rows])
    lanes = []
    for lane in np.argsort(-times, kind="stable")[: min(most, np.count_nonzero(times))]:
        own = rows[trace.lane[rows] == lane]
        bars = [
            Bar(
                trace.names[trace.name[own[at]]][:_LONGEST_NAME],
                start,
                length,
                _CATEGORIES.get(trace.kind[own[at]], "host"),
                count,
            )
            for at, start, length, count in _merged(trace.start[own], trace.end[own], slot)
        ]
        name = trace.lanes[lane].partition("/")[2].removeprefix(word).strip()
        lanes.append(Lane(f"{word} {name[:_LONGEST_NAME]}", bars))
    return lanes


def _merged(
    start: np.ndarray, end: np.ndarray, slot: float
) -> Sequence[tuple[int, float, float, int]]:
    """One bar for the events that start in a slot: the longest of them, a start, a length and a
    count. Its length is the sum of theirs, so that a sparse stretch still looks sparse."""
    edges = np.unique(np.append(np.searchsorted(start, np.arange(SLOTS) * slot), len(start)))
    bars = []
    for low, high in zip(edges.tolist(), edges[1:].tolist()):
        lengths = end[low:high] - start[low:high]
        last = float(end[low:high].max())
        length = min(float(lengths.sum()), last - float(start[low]))
        if length > 0:
            longest = low + int(lengths.argmax())
            bars.append((longest, min(float(start[longest]), last - length), length, high - low))
    return bars
