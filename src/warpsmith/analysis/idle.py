"""Why the device had nothing to do: every gap between its events, split by cause.

A gap ends when some event starts. If that event's launch had returned before the gap began, the
host is not to blame. Otherwise the gap is shared out by what the host did meanwhile.
"""

import typing
from dataclasses import dataclass

import numpy as np

from warpsmith.analysis import activities
from warpsmith.analysis.spans import MOST_SHARES, Nest, Spans, shares
from warpsmith.analysis.trace.events import DEVICE, HOST, Kind, Trace
from warpsmith.report.profile import Cause, Share, Stall

CAUSES: tuple[Cause, ...] = typing.get_args(Cause)
_LONGEST_LATENCY_US = 50.0  # between two kernels that are both queued
_LONGEST_LAUNCH_US = 300.0  # for the host to get from one launch to the next
_FEWEST_FOR_A_QUEUE = 8  # gaps between two waits, below which the waits set the pace
_TIME_SLICE_US = 1000.0  # the least that a thread loses when another takes its core
_FEWEST_PAUSES = 5
_PAUSE_FACTOR = 10  # times an operation's usual duration


@dataclass
class Idle:
    gaps: Spans
    causes: np.ndarray  # of each gap, the main one: an index into CAUSES
    stalls: list[Stall]  # their times add up to the gaps'


class _Ledger:
    """The time in each gap that has no cause yet."""

    def __init__(self, trace: Trace, gaps: Spans) -> None:
        self.trace, self.gaps = trace, gaps
        self.left = gaps.end - gaps.start
        self._largest = np.zeros(len(gaps), np.float32)
        self._causes = np.zeros(len(gaps), np.uint8)
        self._stalls: dict[Cause, Stall] = {}

    def charge(self, cause: Cause, times: np.ndarray, culprits: list[Share]) -> None:
        times = np.minimum(times, self.left)
        if times.any():
            self.left -= times
            larger = times > self._largest
            self._largest[larger], self._causes[larger] = times[larger], CAUSES.index(cause)
            stall = self._stalls.setdefault(cause, Stall(cause, 0.0, 0))
            stall.time_us += float(times.sum())
            stall.gaps += int(np.count_nonzero(times))
            stall.culprits = sorted(stall.culprits + culprits, key=lambda it: -it.time_us)
            del stall.culprits[MOST_SHARES:]

    def charge_whole(self, cause: Cause, where: np.ndarray, rows: np.ndarray) -> None:
        """All that is left of some gaps. `rows` has the culprit of each of those."""
        self.charge(cause, self.left * where, shares(self.trace, rows, self.left[where]))

    def charge_during(self, cause: Cause, events: np.ndarray, where: np.ndarray) -> None:
        """The time that some gaps share with the events of a mask."""
        trace, gaps, rows = self.trace, self.gaps, np.flatnonzero(events)
        if len(rows):
            where = where & (self.left > 0)
            chosen, times = Spans(gaps.start[where], gaps.end[where]), np.zeros(len(gaps))
            times[where] = Spans.of(trace, rows).within(chosen.start, chosen.end)
            each = chosen.within(trace.start[rows], trace.end[rows])
            self.charge(cause, times, shares(trace, rows, each))

    def close(self) -> Idle:
        stalls = sorted(self._stalls.values(), key=lambda stall: -stall.time_us)
        return Idle(self.gaps, self._causes, stalls)


def of_device(trace: Trace) -> Idle:
    device = np.flatnonzero(trace.of(*DEVICE))
    gaps = Spans.of(trace, device).between()
    after = device[np.searchsorted(trace.start[device], gaps.end)]
    calls, launches = trace.launches(after), activities.kernel_launches(trace)
    late = (calls < 0) | (trace.end[calls] > gaps.start)
    ledger = _Ledger(trace, gaps)

    held = ~late & (ledger.left > _LONGEST_LATENCY_US)
    for_peers = held & (trace.kind[after] == Kind.COLLECTIVE)
    ledger.charge_whole("communication", for_peers, after[for_peers])
    ledger.charge_whole("held", held, after[held])

    loading = activities.loading(trace, launches)
    ledger.charge_during("data", loading, late)
    ledger.charge_during(
        "profiler", trace.of(Kind.OVERHEAD) & trace.named(activities.PROFILER), late
    )
    ledger.charge_during("copies", _copy_calls(trace, activities.UPLOAD), late)
    # A collective on the host runs in the background, so short gaps beside it are not its fault.
    long = late & (ledger.left > _LONGEST_LAUNCH_US)
    ledger.charge_during("communication", _host_collectives(trace), long)

    # Where no launch was recorded, ask the thread that made most of the others.
    main = np.bincount(trace.lane[launches if launches.any() else trace.of(*HOST)], minlength=1)
    threads = np.where(calls >= 0, trace.lane[calls], main.argmax())
    aten = trace.of(Kind.OPERATOR) & trace.named(activities.ATEN)
    _charge_pauses(ledger, late, after, threads, _with_their_operators(trace, launches, aten))
    _charge_waits(ledger, late, launches)
    _charge_slow_launches(ledger, late, threads, launches)
    _charge_the_rest(ledger, late, threads)

    idle = ledger.close()
    _add_loading_outside(trace, idle, loading, device)
    return idle


def of_host(trace: Trace) -> Idle:
    """Without device events: the time in which no operator ran."""
    operators = working_operators(trace)
    busy, host = Spans.of(trace, operators), trace.of(*HOST)
    first, last = (trace.start[host].min(), trace.end[host].max()) if host.any() else (0.0, 0.0)
    ledger = _Ledger(trace, Spans(np.append(first, busy.end), np.append(busy.start, last)))
    every = np.ones(len(ledger.gaps), bool)
    ledger.charge_during("data", activities.loading(trace, operators), every)
    long = ledger.left > _LONGEST_LAUNCH_US
    ledger.charge_during("communication", _host_collectives(trace), long)
    main = np.bincount(trace.lane[operators if operators.any() else host], minlength=1).argmax()
    _charge_the_rest(ledger, every, np.full(len(every), main))
    return ledger.close()


def working_operators(trace: Trace) -> np.ndarray:
    """A mask of the outermost operators, but for those that load data or communicate."""
    mask = trace.of(Kind.OPERATOR) & ~trace.named(activities.is_data) & ~_host_collectives(trace)
    if (work := mask & trace.named(activities.WORK)).any():
        mask = work
    outermost = np.zeros(len(trace), bool)
    outermost[Nest(trace, mask).outermost()] = True
    loading = Nest(trace, activities.loading(trace, outermost))
    rows = np.flatnonzero(outermost)
    outermost[rows[_around(trace, loading, rows) >= 0]] = False
    return outermost


def _host_collectives(trace: Trace) -> np.ndarray:
    return trace.of(Kind.ANNOTATION, Kind.OPERATOR) & trace.named(activities.HOST_COLLECTIVE)


def _copy_calls(trace: Trace, test: typing.Callable[[str], object]) -> np.ndarray:
    """A mask of the calls that made such copies. One from pageable memory holds the host up."""
    copies = trace.of(Kind.COPY) & trace.named(lambda name: test(name) and "Pinned" not in name)
    calls, mask = trace.launches(np.flatnonzero(copies)), np.zeros(len(trace), bool)
    mask[calls[calls >= 0]] = True
    return mask


def _with_their_operators(trace: Trace, launches: np.ndarray, among: np.ndarray) -> np.ndarray:
    operators, mask = _around(trace, Nest(trace, among), np.flatnonzero(launches)), launches.copy()
    mask[operators[operators >= 0]] = True
    return mask


def _around(trace: Trace, nest: Nest, rows: np.ndarray) -> np.ndarray:
    return nest.around(trace.lane[rows], trace.start[rows], trace.end[rows])


def _occupying(ledger: _Ledger, nest: Nest, where: np.ndarray, threads: np.ndarray) -> np.ndarray:
    """The innermost event that spans the middle half of each of some gaps."""
    start, end = ledger.gaps.start[where], ledger.gaps.end[where]
    return nest.around(threads[where], (3 * start + end) / 4, (start + 3 * end) / 4)


def _charge_pauses(
    ledger: _Ledger, late: np.ndarray, after: np.ndarray, threads: np.ndarray, quick: np.ndarray
) -> None:
    """A thread that loses its core stops anywhere, even in launches that take microseconds.

    A first launch loads code and one operation may be slow for its own reasons, so it takes several
    pauses, in different places, before kernels that have run before.
    """
    trace, kernels = ledger.trace, np.flatnonzero(ledger.trace.of(Kind.KERNEL))
    long = late & (ledger.left >= _TIME_SLICE_US)
    long &= ~np.isin(after, kernels[np.unique(trace.name[kernels], return_index=True)[1]])
    if np.count_nonzero(long) < _FEWEST_PAUSES or not quick.any():
        return
    others = trace.of(Kind.CALL, Kind.OVERHEAD)
    rows = _occupying(ledger, Nest(trace, quick | others), long, threads)
    lengths = ledger.left[long]
    paused = (rows >= 0) & quick[rows]
    paused &= lengths >= _PAUSE_FACTOR * _medians(trace, quick)[trace.name[rows]]
    if paused.sum() >= _FEWEST_PAUSES and len(np.unique(trace.name[rows[paused]])) > 1:
        # Then stops of the same length between operations are taken for the same thing.
        paused |= (rows < 0) & (lengths <= lengths[paused].max())
        long[long] = paused
        ledger.charge_whole("cores", long, rows[paused])


def _medians(trace: Trace, mask: np.ndarray) -> np.ndarray:
    """The median duration of these events, by name."""
    names, durations = trace.name[mask], trace.end[mask] - trace.start[mask]
    counts = np.bincount(names, minlength=len(trace.names))
    middles = (np.cumsum(counts) - counts // 2 - 1).clip(min=0)
    return durations[np.lexsort((durations, names))[middles]]


def _charge_waits(ledger: _Ledger, late: np.ndarray, launches: np.ndarray) -> None:
    """Waiting for the device empties its queue. That costs the short gaps around the wait, and as
    much of the following ones as the host could have run ahead had it not waited."""
    trace, gaps = ledger.trace, ledger.gaps
    blocking = trace.of(Kind.CALL) & trace.named(activities.BLOCKING)
    blocking |= _copy_calls(trace, activities.DOWNLOAD)
    blocking &= trace.end >= trace.start[trace.of(*DEVICE)].min(initial=np.inf)  # or no queue
    if launches.any():  # a watchdog's waits hold nothing up
        blocking &= np.isin(trace.lane, np.unique(trace.lane[launches]))
    calls = np.flatnonzero(blocking)
    if not len(calls):
        return
    reads = _around(
        trace, Nest(trace, trace.of(Kind.OPERATOR) & trace.named(activities.READ_BACK)), calls
    )
    rows = np.unique(np.where(reads >= 0, reads, calls))
    waits = Spans.of(trace, rows)
    last = np.searchsorted(waits.start, gaps.end) - 1  # the wait that began last before each gap
    open_time = ledger.left * (late & (last >= 0))
    last = last.clip(min=0)

    gaps_after = np.bincount(last[open_time > 0], minlength=len(waits))
    paced = np.append(gaps_after[:-1] < _FEWEST_FOR_A_QUEUE, False)
    beside = (waits.end[last] >= gaps.start) | paced[last]
    during = np.minimum(waits.within(gaps.start, gaps.end), open_time)
    times = np.where(beside & (open_time - during <= _LONGEST_LAUNCH_US), open_time, during)

    lead = (waits.end - waits.start - gaps.within(waits.start, waits.end)).clip(min=0)
    open_time -= times
    earlier = np.cumsum(open_time) - open_time
    earlier -= earlier[np.searchsorted(last, last)]
    times += (lead[last] - earlier).clip(0, open_time)

    first_rows = rows[np.searchsorted(trace.start[rows], waits.start)]
    each = np.bincount(last, times, len(waits))
    ledger.charge("synchronisation", times, _waiters(trace, first_rows, each))


def _waiters(trace: Trace, rows: np.ndarray, times: np.ndarray) -> list[Share]:
    """Waits, named by the operator that the user called and, if recorded, the user's function."""
    aten = np.zeros(len(trace), bool)
    aten[Nest(trace, trace.of(Kind.OPERATOR) & trace.named(activities.ATEN)).outermost()] = True
    callers = _around(trace, Nest(trace, aten), rows)
    callers = np.where(callers >= 0, callers, rows)
    users = trace.of(Kind.PYTHON) & trace.named(activities.is_users_frame)
    frames = _around(trace, Nest(trace, users), rows)
    result = shares(trace, callers, times)
    for share in result:
        own = trace.name[callers] == trace.names.index(share.name)
        places = shares(trace, frames[own], times[own])
        if places:
            share.name += f" in {places[0].name}" + " and elsewhere" * (len(places) > 1)
    return result


def _charge_slow_launches(
    ledger: _Ledger, late: np.ndarray, threads: np.ndarray, launches: np.ndarray
) -> None:
    """On a slow host, PyTorch itself can take most of a millisecond to get to the next kernel: in
    an operator that launches, or in handing over to autograd's thread and back."""
    trace, gaps = ledger.trace, ledger.gaps
    slow = late & (ledger.left > _LONGEST_LAUNCH_US)
    if not slow.any() or not launches.any():
        return
    operators = trace.of(Kind.OPERATOR) & trace.named(activities.DISPATCH)
    outermost = np.zeros(len(trace), bool)
    outermost[Nest(trace, operators).outermost()] = True
    launching = _with_their_operators(trace, launches, outermost)
    inside = np.zeros(len(gaps))
    inside[slow] = Spans.of(trace, launching).within(gaps.start[slow], gaps.end[slow])
    ledger.charge("launches", inside * (inside < _TIME_SLICE_US), [])

    handed = slow & (ledger.left < _TIME_SLICE_US)
    starts, start, end = trace.start[launches], gaps.start[handed], gaps.end[handed]
    earlier = trace.lane[launches][(np.searchsorted(starts, start) - 1).clip(min=0)]
    # A range with no launch inside it is the user's own work.
    ranges = np.flatnonzero(trace.of(Kind.ANNOTATION))
    first, last = (np.searchsorted(starts, at[ranges]) for at in (trace.start, trace.end))
    own = Spans.of(trace, ranges[first == last]).within(start, end)
    handed[handed] = (threads[handed] != earlier) & (own <= _LONGEST_LAUNCH_US)
    ledger.charge("launches", ledger.left * handed, [])


def _charge_the_rest(ledger: _Ledger, late: np.ndarray, threads: np.ndarray) -> None:
    trace = ledger.trace
    long = late & (ledger.left > _LONGEST_LAUNCH_US)
    if long.any():
        nest = Nest(trace, trace.of(*HOST, Kind.OVERHEAD) & ~trace.named(activities.STEP))
        ledger.charge_whole("host", long, _occupying(ledger, nest, long, threads))
    ledger.charge("launches", ledger.left, [])


def _add_loading_outside(trace: Trace, idle: Idle, loading: np.ndarray, device: np.ndarray) -> None:
    """The first batch is loaded before the span begins. In a trace of one step, that is all."""
    rows, first = np.flatnonzero(loading), trace.start[device[:1]]
    if before := float(Spans.of(trace, rows).within(np.zeros(1), first)[0]):
        stall = next((stall for stall in idle.stalls if stall.cause == "data"), None)
        if stall is None:
            stall = Stall("data", 0.0, 0, shares(trace, rows[trace.start[rows] < first]))
            idle.stalls.append(stall)
        stall.before_us = before
