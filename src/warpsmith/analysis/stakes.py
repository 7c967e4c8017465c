"""How much of the time each cause accounts for. No microsecond is counted twice."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from warpsmith.report.profile import Bound, ProfileReport, RankRecord, Share

BOUNDS: dict[Bound, str] = {  # and the cause that each is
    "memory": "memory",
    "compute": "compute",
    "unknown": "kernels",
    "launch": "launches",
}


@dataclass
class Stake:
    """For one step, on the average rank."""

    idle_us: float = 0.0
    busy_us: float = 0.0
    gaps: float = 0.0
    events: float = 0.0
    culprits: list[Share] = field(default_factory=list)  # of the idle time
    top: list[Share] = field(default_factory=list)  # of the busy time

    @property
    def time_us(self) -> float:
        return self.idle_us + self.busy_us


Stakes = dict[str, Stake]


def of(report: ProfileReport) -> Stakes:
    """As recorded: before the causes move any of it."""
    stakes = of_ranks(compared_ranks(report), report.steps or 1)
    if report.operations and report.ceilings:
        _use_counted_work(stakes, report)
    return stakes


def whole(stakes: Stakes) -> float:
    return sum(stake.time_us for stake in stakes.values())


def compared_ranks(report: ProfileReport) -> list[RankRecord]:
    """Where some traces have device events, one without is of a helper process."""
    return [rank for rank in report.ranks if rank.has_device] or report.ranks


def of_ranks(ranks: list[RankRecord], steps: int = 1) -> Stakes:
    stakes: Stakes = defaultdict(Stake)
    scale = 1 / (steps * max(len(ranks), 1))
    for rank in ranks:
        for stall in rank.stalls:
            stake = stakes[stall.cause]
            stake.idle_us += (stall.time_us + stall.before_us) * scale
            stake.gaps += stall.gaps * scale
            stake.culprits = _pooled(stake.culprits, stall.culprits)
        for load in rank.loads:
            stake = stakes[load.cause]
            stake.busy_us += load.time_us * scale
            stake.events += load.count * scale
            stake.top = _pooled(stake.top, load.top)
    return stakes


def take(stakes: Stakes, causes: Iterable[str], time: float, busy: bool = False) -> float:
    """Remove up to so much idle (and busy) time from these, in proportion. Returns how much."""
    chosen = [stakes[cause] for cause in causes]
    there = sum(stake.time_us if busy else stake.idle_us for stake in chosen)
    taken = max(min(time, there), 0.0)
    for stake in chosen if taken else []:
        stake.idle_us *= 1 - taken / there
        stake.busy_us *= 1 - busy * taken / there
    return taken


def scale(stakes: Stakes, total: float) -> None:
    """Make them add up to `total`, in proportion."""
    factor = total / (whole(stakes) or total)
    for stake in stakes.values():
        stake.idle_us *= factor
        stake.busy_us *= factor


def _use_counted_work(stakes: Stakes, report: ProfileReport) -> None:
    """Bounds that rest on counted work take the place of those guessed from names."""
    traced = sum(stakes[cause].busy_us for cause in BOUNDS.values())
    for cause in BOUNDS.values():
        stakes[cause].busy_us = stakes[cause].events = 0.0
    # Rows also hold copies to and from the host, and operators that a loader ran.
    counted = sum(row.time_us for row in report.operations)
    scale = min(traced / counted, 1.0) if counted and report.has_device else 1.0
    for row in report.operations:
        stakes[BOUNDS[row.bound]].busy_us += row.time_us * scale
        stakes[BOUNDS[row.bound]].events += row.calls
    if report.has_device:
        stakes["kernels"].busy_us += max(traced - counted, 0.0)


def _pooled(*lists: list[Share]) -> list[Share]:
    pool: dict[str, Share] = {}
    for share in (share for shares in lists for share in shares):
        pooled = pool.setdefault(share.name, Share(share.name, 0, 0.0))
        pooled.count += share.count
        pooled.time_us += share.time_us
    return sorted(pool.values(), key=lambda share: -share.time_us)
