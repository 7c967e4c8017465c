"""Sets of time, and how events nest, as whole-array operations."""

from dataclasses import dataclass

import numpy as np

from warpsmith.analysis.trace.events import Trace
from warpsmith.report.profile import Share

MOST_SHARES = 5


@dataclass(frozen=True)
class Spans:
    """Disjoint intervals, in order."""

    start: np.ndarray
    end: np.ndarray

    @staticmethod
    def union(start: np.ndarray, end: np.ndarray) -> "Spans":
        """Of intervals that are in order of start."""
        if not len(start):
            return Spans(start, end)
        reach = np.maximum.accumulate(end)
        breaks = start[1:] > reach[:-1]
        return Spans(start[np.append(True, breaks)], reach[np.append(breaks, True)])

    @staticmethod
    def of(trace: Trace, rows: np.ndarray) -> "Spans":
        """The union of some events, given as a mask or as rows in order."""
        return Spans.union(trace.start[rows], trace.end[rows])

    def __len__(self) -> int:
        return len(self.start)

    @property
    def total(self) -> float:
        return float((self.end - self.start).sum())

    def between(self) -> "Spans":
        return Spans(self.end[:-1], self.start[1:])

    def within(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """How much of this set lies in each of those intervals."""
        if not len(self):
            return np.zeros(len(start))
        through = np.cumsum(self.end - self.start)

        def until(time: np.ndarray) -> np.ndarray:
            at = np.searchsorted(self.end, time).clip(max=len(self) - 1)
            return through[at] - (self.end[at] - np.maximum(time, self.start[at])).clip(min=0)

        return (until(end) - until(start)).clip(min=0)

    def shared(self, other: "Spans") -> float:
        return float(self.within(other.start, other.end).sum())


class Nest:
    """Some events of a trace, to be asked which of them enclose a time on a thread."""

    def __init__(self, trace: Trace, mask: np.ndarray) -> None:
        rows = np.flatnonzero(mask)
        self._trace = trace
        self.rows = rows[np.argsort(trace.lane[rows], kind="stable")]
        # Threads are laid end to end on one axis, so that one search serves them all.
        self._width = float(trace.end.max()) + 1
        offset = trace.lane[self.rows] * self._width
        self._start, self._end = trace.start[self.rows] + offset, trace.end[self.rows] + offset

    def outermost(self) -> np.ndarray:
        """The rows, in order, that no other encloses."""
        reach = np.maximum.accumulate(np.append(-1.0, self._end))[:-1]
        return np.sort(self.rows[self._end > reach])

    def around(self, lane: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """For each interval, the row of the innermost event that encloses it, or -1."""
        if not len(self.rows):
            return np.full(len(lane), -1)
        offset = lane * self._width
        begun = np.searchsorted(self._start, start + offset, side="right")
        found = _last_reaching(self._end, begun, end + offset)
        return np.where(found >= 0, self.rows[found], -1)

    def enclosing(self, rows: np.ndarray) -> np.ndarray:
        """The same for some of the trace's events."""
        return self.around(self._trace.lane[rows], self._trace.start[rows], self._trace.end[rows])


def outermost(trace: Trace, mask: np.ndarray) -> np.ndarray:
    """The mask without the events that another of it encloses."""
    return trace.mask(Nest(trace, mask).outermost())


def with_enclosing(trace: Trace, mask: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The mask, and the innermost event of `among` around each of its own."""
    return mask | trace.mask(Nest(trace, among).enclosing(np.flatnonzero(mask)))


def _last_reaching(values: np.ndarray, before: np.ndarray, least: np.ndarray) -> np.ndarray:
    """The last index under `before` whose value is `least` or more, or -1: a search up and then
    down a tree of maxima, whose cost does not depend on how deeply events nest."""
    tree = [values]
    while len(tree[-1]) > 1:
        tree.append(np.maximum(tree[-1][:-1:2], tree[-1][1::2]))
    node, height = np.full(len(before), -1), np.full(len(before), -1, np.int8)
    for level, maxima in enumerate(tree):  # each set bit of `before` is one whole subtree
        asked = np.flatnonzero((before >> level & 1).astype(bool) & (height < 0))
        last = (before[asked] >> level) - 1
        reaches = maxima[last] >= least[asked]
        node[asked[reaches]], height[asked[reaches]] = last[reaches], level
    for level in reversed(range(len(tree) - 1)):
        asked = np.flatnonzero(height > level)
        left = 2 * node[asked]
        node[asked] = left + (tree[level][left + 1] >= least[asked])
    return node


def shares(
    trace: Trace, rows: np.ndarray, times: np.ndarray | None = None, most: int = MOST_SHARES
) -> list[Share]:
    """Times, by default the events' own, summed by name. The largest come first; -1 is no row."""
    if times is None:
        times = trace.end[rows] - trace.start[rows]
    counted = (rows >= 0) & (times > 0)
    names = trace.name[rows[counted]]
    counts, sums = np.bincount(names), np.bincount(names, times[counted])
    return [
        Share(trace.names[name], int(counts[name]), float(sums[name]))
        for name in np.argsort(-sums, kind="stable")[:most]
        if counts[name]
    ]
