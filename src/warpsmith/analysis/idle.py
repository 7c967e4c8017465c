"""The gaps in which the device had nothing to do, and the account of what each was lost to.

A gap ends when some event starts. If that event's launch had returned before the gap began, the
host is not to blame. Otherwise the gap is shared out by what the host did meanwhile.
"""

from collections.abc import Callable

import numpy as np

from warpsmith.analysis import activities
from warpsmith.analysis.spans import MOST_SHARES, Nest, Spans, shares
from warpsmith.analysis.trace.events import DEVICE, HOST, Trace
from warpsmith.report.profile import Share, Stall

LONGEST_LAUNCH_US = 300.0  # for the host to get from one launch to the next
TIME_SLICE_US = 1000.0  # the least that a thread loses when another takes its core
_LONGEST_LATENCY_US = 50.0  # between two kernels that are both queued


class Ledger:
    """The time in each gap that has no cause yet. It is charged to the cause whose turn it is.

    Without device events, the gaps are those between the operators.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        if len(device := np.flatnonzero(trace.of(*DEVICE))):
            self.work = activities.kernel_launches(trace)  # a mask of the events that issue it
            self.gaps, self._begin = Spans.of(trace, device).between(), trace.start[device[0]]
            # For each gap, the row of the event that ends it, or -1.
            self.after = device[np.searchsorted(trace.start[device], self.gaps.end)]
            calls = trace.launches(self.after)
        else:
            self.work, host = activities.working_operators(trace), trace.of(*HOST)
            self._begin, last = (
                (trace.start[host].min(), trace.end[host].max()) if host.any() else (0.0, 0.0)
            )
            busy = Spans.of(trace, self.work)
            self.gaps = Spans(np.append(self._begin, busy.end), np.append(busy.start, last))
            self.after = calls = np.full(len(self.gaps), -1)
        self.late = (calls < 0) | (trace.end[calls] > self.gaps.start)  # the host was
        # Where no launch was recorded, ask the thread that made most of the others.
        main = np.bincount(
            trace.lane[self.work if self.work.any() else trace.of(*HOST)], minlength=1
        )
        self.threads = np.where(calls >= 0, trace.lane[calls], main.argmax())
        self.left = self.gaps.end - self.gaps.start
        self._largest = np.zeros(len(self.gaps), np.float32)
        self._mains = np.zeros(len(self.gaps), np.uint8)  # whose charge that is, as a turn
        self._turns: list[str] = []
        self._stalls: dict[str, Stall] = {}

    def long(self) -> np.ndarray:
        """The gaps of a late host of which more is left than a launch takes."""
        return self.late & (self.left > LONGEST_LAUNCH_US)

    def held(self) -> np.ndarray:
        """The gaps before work that was queued, and did not start at once."""
        return ~self.late & (self.left > _LONGEST_LATENCY_US)

    def occupying(self, nest: Nest, where: np.ndarray) -> np.ndarray:
        """The innermost event that spans the middle half of each of some gaps."""
        start, end = self.gaps.start[where], self.gaps.end[where]
        return nest.around(self.threads[where], (3 * start + end) / 4, (start + 3 * end) / 4)

    def give_turn(self, cause: str, claim: "Callable[[Ledger], None]") -> None:
        self._turns.append(cause)
        claim(self)

    def charge(self, times: np.ndarray, culprits: list[Share]) -> None:
        times = np.minimum(times, self.left)
        if times.any():
            self.left -= times
            larger, cause = times > self._largest, self._turns[-1]
            self._largest[larger], self._mains[larger] = times[larger], len(self._turns) - 1
            stall = self._stalls.setdefault(cause, Stall(cause, 0.0, 0))
            stall.time_us += float(times.sum())
            stall.gaps += int(np.count_nonzero(times))
            stall.culprits = sorted(stall.culprits + culprits, key=lambda it: -it.time_us)
            del stall.culprits[MOST_SHARES:]

    def charge_whole(self, where: np.ndarray, rows: np.ndarray) -> None:
        """All that is left of some gaps. `rows` has the culprit of each of those."""
        self.charge(self.left * where, shares(self.trace, rows, self.left[where]))

    def charge_during(self, events: np.ndarray, where: np.ndarray) -> None:
        """The time that some gaps share with the events of a mask."""
        trace, gaps, rows = self.trace, self.gaps, np.flatnonzero(events)
        if len(rows):
            where = where & (self.left > 0)
            chosen, times = Spans(gaps.start[where], gaps.end[where]), np.zeros(len(gaps))
            times[where] = Spans.of(trace, rows).within(chosen.start, chosen.end)
            each = chosen.within(trace.start[rows], trace.end[rows])
            self.charge(times, shares(trace, rows, each))

    def charge_before(self, events: np.ndarray) -> None:
        """The time in the events of a mask before the span begins, which is in no gap."""
        trace, cause = self.trace, self._turns[-1]
        rows = np.flatnonzero(events & (trace.start < self._begin))
        if before := Spans.union(trace.start[rows], trace.end[rows].clip(max=self._begin)).total:
            blank = Stall(cause, 0.0, 0, shares(trace, rows))
            self._stalls.setdefault(cause, blank).before_us = before

    def close(self) -> list[Stall]:
        """What no cause took is the short way to the next launch. The times add up to the gaps'."""
        self.give_turn("launches", lambda ledger: ledger.charge(ledger.left, []))
        return sorted(self._stalls.values(), key=lambda stall: -stall.time_us)

    def main_cause(self, gap: int) -> str:
        return self._turns[self._mains[gap]]
