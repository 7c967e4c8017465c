"""Which rank the others waited for.

A collective ends on all ranks at about the same moment, so the rank on which it is shortest joined
it last, and any other's wait is its own duration less that one. This needs no common clock.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from warpsmith.analysis import activities
from warpsmith.analysis.trace.events import Trace
from warpsmith.report.profile import RankRecord

_LEAST_CONSISTENT = 0.8  # of collectives matched by order
_CLOCK_SLACK_US = 200.0


@dataclass
class Series:
    """One rank's collectives in one process group, in order."""

    start: np.ndarray  # after the trace's origin
    end: np.ndarray
    numbers: list[Hashable] | None  # sequence numbers, where the trace has them
    origin_ns: int


def collectives(trace: Trace) -> dict[str, Series]:
    """By process group; by name where groups are not recorded, as for those on the host."""
    members: dict[str, list[int]] = defaultdict(list)
    for row, (group, _) in trace.groups.items():
        if group is not None:
            members[f"group {group}" if group else trace.names[trace.name[row]]].append(row)
    on_host = activities.host_collectives(trace)
    for row in np.flatnonzero(on_host & ~trace.named(activities.HOST_MESSAGE)).tolist():
        members[trace.names[trace.name[row]]].append(row)
    return {
        key: Series(trace.start[rows], trace.end[rows], _numbers(trace, rows), trace.origin_ns)
        for key, rows in members.items()
    }


def _numbers(trace: Trace, rows: list[int]) -> list[Hashable] | None:
    """A coalesced collective has several kernels under one number."""
    seen: Counter[int] = Counter()
    numbers: list[Hashable] = []
    for row in rows:
        number = trace.groups.get(row, (None, None))[1]
        if number is None:
            return None
        seen[number] += 1
        numbers.append((number, seen[number]))
    return numbers


def compare(records: list[RankRecord], series: list[dict[str, Series]]) -> list[str]:
    """Fill in each record's waiting and lateness. Returns notes on what could not be compared."""
    if len(records) < 2 or not any(series):
        return []
    if len({record.rank for record in records}) < len(records):
        return ["Some traces are of the same rank, so ranks were not compared: give one a rank."]
    groups: dict[str, list[tuple[RankRecord, Series]]] = defaultdict(list)
    for record, own in zip(records, series):
        for key, one in own.items():
            groups[key].append((record, one))
    unmatched = 0
    for members in (members for members in groups.values() if len(members) > 1):
        durations = _matched([one for _, one in members])
        if durations is None:
            unmatched += len(members[0][1].start)
        else:
            _charge([record for record, _ in members], durations)
    if unmatched:
        return [
            f"{unmatched:,} collectives do not line up across these traces, which may cover "
            "different steps or leave events out. They say nothing of which rank was late."
        ]
    return []


def _charge(records: list[RankRecord], durations: np.ndarray) -> None:
    waits = durations - durations.min(0)
    longest, last = waits.max(0), durations.argmin(0)
    for at, record in enumerate(records):
        own = (last == at) & (longest > 0)
        record.wait_us = (record.wait_us or 0.0) + float(waits[at].sum())
        record.late_us = (record.late_us or 0.0) + float(longest[own].sum())
        record.late_count = (record.late_count or 0) + int(own.sum())


def _matched(series: list[Series]) -> np.ndarray | None:
    """Durations, a row a rank, of the collectives that all of them have."""
    numbered = [one.numbers for one in series if one.numbers is not None]
    if len(numbered) == len(series):
        places = [{number: at for at, number in enumerate(numbers)} for numbers in numbered]
        common = [number for number in numbered[0] if all(number in place for place in places)]
        picks = [np.array([place[number] for number in common], int) for place in places]
    else:
        picks = _by_order(series)
    if not picks or not len(picks[0]):
        return None
    return np.stack([(one.end - one.start)[pick] for one, pick in zip(series, picks)])


def _by_order(series: list[Series]) -> list[np.ndarray]:
    """Recordings may start or stop a few collectives apart, which the clocks show if they agree."""
    shifts = [_shift(series[0], one) for one in series]
    if None in shifts:
        return []
    known = [shift or 0 for shift in shifts]
    low = max(-shift for shift in known)
    high = min(len(one.start) - shift for one, shift in zip(series, known))
    return [np.arange(low, high) + shift for shift in known]


def _shift(first: Series, other: Series) -> int | None:
    """What to add to a collective's place in `first` to get its place in `other`."""
    apart = (other.origin_ns - first.origin_ns) / 1000
    nearest = np.searchsorted(other.start + apart, first.end) - 1
    overlaps = (nearest >= 0) & (other.end[nearest] + apart >= first.start)
    by_clock = Counter((nearest - np.arange(len(nearest)))[overlaps].tolist()).most_common(1)
    shifts = [shift for shift, count in by_clock if 2 * count > len(nearest)]
    # With equal counts, trust the order first: clocks on two machines can differ by anything.
    surplus = len(other.start) - len(first.start)
    shifts = [*shifts, 0, surplus] if surplus else [0, *shifts]
    return next((shift for shift in shifts if _consistent(first, other, shift)), None)


def _consistent(first: Series, other: Series, shift: int) -> bool:
    """Whether, with one offset between the clocks, matched collectives run at the same time."""
    mine = np.arange(max(0, -shift), min(len(first.start), len(other.start) - shift))
    theirs = mine + shift
    offset = np.median(first.end[mine] - other.end[theirs])
    begun = np.maximum(first.start[mine], other.start[theirs] + offset)
    ended = np.minimum(first.end[mine], other.end[theirs] + offset)
    return bool(np.mean(begun <= ended + _CLOCK_SLACK_US) >= _LEAST_CONSISTENT)
