"""How much of the time each cause accounts for. No microsecond is counted twice."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from warpsmith.report.profile import Cause, ProfileReport, RankRecord, Share

BOUNDS: dict[str, Cause] = {
    "memory": "memory",
    "compute": "compute",
    "launch": "launches",
    "unknown": "kernels",
}
# Idle time that grows when the host's thread is slowed, by the profiler or by a lack of cores.
_PACED_BY_HOST: tuple[Cause, ...] = ("launches", "synchronisation", "host", "cores")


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


Stakes = dict[Cause, Stake]


def of(report: ProfileReport) -> Stakes:
    stakes = of_ranks(compared_ranks(report), report.steps or 1)
    if report.operations and report.ceilings:
        _use_counted_work(stakes, report)
    stakes.pop("profiler", None)
    if report.step_us:
        _take(stakes, _PACED_BY_HOST, whole(stakes) - report.step_us)
    _blame_cores(stakes, report)
    if late := late_rank(report):
        excess = _waiting_caused(report, late) / (report.steps or 1)
        waiting = stakes["communication"]
        # The others' waiting and the late rank's own delay are the same time, seen from two sides.
        moved = _take(stakes, ["communication"], excess * (1 - 1 / len(report.ranks)), busy=True)
        own = _take(stakes, [reason(report, late)], moved / (len(report.ranks) - 1), busy=True)
        stakes["late rank"] = Stake(busy_us=moved + own, top=waiting.top)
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


def late_rank(report: ProfileReport) -> RankRecord | None:
    """The rank that was waited for most, if it was waited for more than it waited itself."""
    late = max(report.ranks, key=lambda rank: rank.late_us or 0.0, default=None)
    return late if late and late.late_us and _waiting_caused(report, late) > 0 else None


def reason(report: ProfileReport, late: RankRecord) -> Cause:
    """The cause on which this rank spends most beyond what the others do."""
    own, others = of_ranks([late]), of_ranks([rank for rank in report.ranks if rank is not late])
    causes = [cause for cause in own if cause not in ("communication", "profiler")]
    return max(causes, key=lambda it: own[it].time_us - others[it].time_us, default="host")


def _waiting_caused(report: ProfileReport, late: RankRecord) -> float:
    waits = [it.wait_us for it in report.ranks if it is not late and it.wait_us is not None]
    return sum(waits) / max(len(waits), 1) - (late.wait_us or 0.0)


def _use_counted_work(stakes: Stakes, report: ProfileReport) -> None:
    """Bounds that rest on counted work take the place of those guessed from names."""
    traced = sum(stakes[cause].busy_us for cause in BOUNDS.values())
    for cause in BOUNDS.values():
        stakes[cause].busy_us = stakes[cause].events = 0.0
    # Rows also hold copies to and from the host, and operators that a loader ran.
    counted = sum(row.time_us for row in report.operations)
    on_device = any(rank.has_device for rank in report.ranks)
    scale = min(traced / counted, 1.0) if counted and on_device else 1.0
    for row in report.operations:
        stakes[BOUNDS[row.bound]].busy_us += row.time_us * scale
        stakes[BOUNDS[row.bound]].events += row.calls
    if on_device:
        stakes["kernels"].busy_us += max(traced - counted, 0.0)


def lost_to_scheduling(report: ProfileReport) -> float:
    """The share of wall time in which the launching thread was ready and not running."""
    cores = report.cores
    return max(cores.waiting_share or 0.0, cores.throttled_share or 0.0) if cores else 0.0


def _blame_cores(stakes: Stakes, report: ProfileReport) -> None:
    """That time costs only as far as the device, or on a CPU the program, stood still for it."""
    lost = lost_to_scheduling(report) * whole(stakes) - stakes["cores"].idle_us
    # A pause is a long gap, so it was first taken for work on the host.
    causes: list[list[Cause]] = [["host"], ["launches", "synchronisation", "data", "held"]]
    for group in causes:
        taken = _take(stakes, group, lost)
        stakes["cores"].idle_us += taken
        lost -= taken
    if not any(rank.has_device for rank in report.ranks):
        stakes["cores"].idle_us += _take(stakes, BOUNDS.values(), lost, busy=True)


def _take(stakes: Stakes, causes: Iterable[Cause], time: float, busy: bool = False) -> float:
    """Remove up to so much idle (and busy) time from these, in proportion. Returns how much."""
    chosen = [stakes[cause] for cause in causes]
    there = sum(stake.time_us if busy else stake.idle_us for stake in chosen)
    taken = max(min(time, there), 0.0)
    for stake in chosen if taken else []:
        stake.idle_us *= 1 - taken / there
        stake.busy_us *= 1 - busy * taken / there
    return taken


def _pooled(*lists: list[Share]) -> list[Share]:
    pool: dict[str, Share] = {}
    for share in (share for shares in lists for share in shares):
        pooled = pool.setdefault(share.name, Share(share.name, 0, 0.0))
        pooled.count += share.count
        pooled.time_us += share.time_us
    return sorted(pool.values(), key=lambda share: -share.time_us)
