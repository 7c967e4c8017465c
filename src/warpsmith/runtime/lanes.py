"""Assigns a call's steps to streams, here called lanes, by their critical path.

Steps are issued in the program's order, so a lane keeps that order too. The longest chain of
dependent steps takes lane 0, and each other step takes the lane where it would start first.
"""

import bisect
import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from warpsmith.runtime.steps import Step, dependencies

MOST_LANES = 4  # Inception, with up to six branches, is slower on more
CROSSING = 1e-6  # seconds that a step loses by waiting for another lane

Clock = tuple[int, ...]  # for each lane, its last step that is known to have finished


@dataclass
class Schedule:
    """Steps that launch nothing are in none of these."""

    lanes: dict[int, int] = field(default_factory=dict)
    waits: dict[int, list[int]] = field(default_factory=dict)  # for steps of other lanes
    releases: dict[int, list[int]] = field(default_factory=dict)  # storages, after each step

    @property
    def width(self) -> int:
        return len(set(self.lanes.values()))


def schedule(steps: Sequence[Step], seconds: Sequence[float], most: int = MOST_LANES) -> Schedule:
    before = dependencies(steps)
    critical = _critical_path(before, seconds)
    found = Schedule()
    lanes, last, ends = found.lanes, [-1] * most, {-1: 0.0}
    clocks: dict[int, Clock] = {-1: (-1,) * most}

    def cost(lane: int, needed: set[int]) -> tuple[float, bool, bool]:
        ready = [ends[other] + CROSSING * (lanes[other] != lane) for other in needed]
        start = max([ends[last[lane]], *ready])
        return start, last[lane] not in needed, last[lane] < 0

    for at, needed in before.items():
        choices = (0,) if at in critical else range(min(1, most - 1), most)
        lanes[at] = lane = min(choices, key=lambda lane: cost(lane, needed))
        ends[at] = cost(lane, needed)[0] + seconds[at]
        clock, found.waits[at] = clocks[last[lane]], []
        for other in sorted(needed, reverse=True):  # a later one often implies an earlier one
            if clock[lanes[other]] < other:
                found.waits[at].append(other)
                clock = tuple(map(max, clock, clocks[other]))
        clocks[at], last[lane] = (*clock[:lane], at, *clock[lane + 1 :]), at
    found.releases = _releases(steps, lanes, clocks)
    return found


def _critical_path(before: Mapping[int, set[int]], seconds: Sequence[float]) -> set[int]:
    ends: dict[int, float] = {}
    for at, needed in before.items():
        ends[at] = seconds[at] + max((ends[other] for other in needed), default=0.0)
    path, options = set(), set(before)
    while options:
        path.add(at := max(options, key=lambda each: (ends[each], each)))
        options = before[at]
    return path


def _releases(
    steps: Sequence[Step], lanes: Mapping[int, int], clocks: Mapping[int, Clock]
) -> dict[int, list[int]]:
    """A storage may be freed once every later step that could get its memory follows all its users.

    PyTorch gives a block only to the stream that it came from. What a step allocated therefore
    stays on that step's lane; what was allocated between steps can go to any.
    """
    order: dict[int, list[int]] = collections.defaultdict(list)
    users: dict[int, dict[int, int]] = collections.defaultdict(dict)  # the last on each lane
    homes: dict[int, list[int]] = {}
    for at, lane in lanes.items():
        order[lane].append(at)
        homes |= {storage: [lane] for storage in steps[at].makes}
        for storage in steps[at].storages:
            users[storage][lane] = at
    releases = collections.defaultdict(list)
    for storage, used in users.items():

        def follows(at: int, used: dict[int, int] = used) -> bool:
            return all(clocks[at][lane] >= user for lane, user in used.items())

        last = max(used.values())
        for lane in homes.get(storage, order):
            if unordered := bisect.bisect_left(order[lane], True, key=follows):
                last = max(last, order[lane][unordered - 1])
        releases[last].append(storage)
    return dict(releases)
