"""Waiting on other ranks: for all of them alike, or for one that is late."""

from warpsmith.analysis import activities, stakes
from warpsmith.analysis.causes.table import CAUSES, Case, Cause, Words, finding, listed, many
from warpsmith.analysis.idle import Ledger
from warpsmith.analysis.trace.events import Kind
from warpsmith.report.profile import ProfileReport, RankRecord
from warpsmith.report.terminal import duration


def _charge_collectives(ledger: Ledger) -> None:
    for_peers = ledger.held() & (ledger.trace.kind[ledger.after] == Kind.COLLECTIVE)
    ledger.charge_whole(for_peers, ledger.after[for_peers])
    # A collective on the host runs in the background, so short gaps beside it are not its fault.
    ledger.charge_during(activities.host_collectives(ledger.trace), ledger.long())


@finding(
    Cause(
        "communication",
        turn=4,
        idle=_charge_collectives,
        busy=lambda trace: trace.of(Kind.COLLECTIVE),
    )
)
def _communication(case: Case) -> Words:
    evidence = f"The longest: {listed(case.stake.top or case.stake.culprits)}."
    overlaps = [it.overlap_percent for it in case.report.ranks if it.overlap_percent is not None]
    if overlaps:
        evidence += f" {sum(overlaps) / len(overlaps):.0f}% of communication runs beside compute."
    remedy = (
        "Start collectives sooner (async_op=True, smaller buckets) so that they run beside "
        "compute, or send less: a narrower dtype, or gradients accumulated over several batches."
    )
    return Words(f"{case.who} waits on collectives for {case.part}.", evidence, remedy)


def _blame_late_rank(at_stake: stakes.Stakes, report: ProfileReport) -> None:
    """The others' waiting and the late rank's own delay are the same time, seen from two sides."""
    if late := _latest(report):
        excess, ranks = _waiting_caused(report, late) / (report.steps or 1), len(report.ranks)
        moved = stakes.take(at_stake, ["communication"], excess * (1 - 1 / ranks), busy=True)
        own = stakes.take(at_stake, [_reason(report, late).name], moved / (ranks - 1), busy=True)
        at_stake["late rank"] = stakes.Stake(busy_us=moved + own)


@finding(Cause("late rank", turn=10, reassign=_blame_late_rank))
def _late_rank(case: Case) -> Words:
    late = _latest(case.report)
    assert late and late.late_us
    cause = _reason(case.report, late)
    doing, remedy = cause.late or (cause.name, "Profile that rank's trace alone.")
    others = [rank for rank in case.report.ranks if rank is not late]
    joined = sum(rank.late_count or 0 for rank in case.report.ranks)
    evidence = (
        f"It joined {late.late_count:,} of {many(joined, 'collective')} last, and was waited for "
        f"{duration(late.late_us)} in all. It exceeds the other ranks most in {doing}"
    )
    culprits = stakes.of_ranks([late])[cause.name].culprits
    evidence += f": {listed(culprits, 1)}." if culprits else "."
    if also := [str(it.rank) for it in others if 2 * (it.late_us or 0.0) >= late.late_us]:
        evidence += f" Also often late: rank {', '.join(also[:8])}."
    summary = f"Rank {late.rank} is late to collectives, and the others wait for {case.part}."
    return Words(summary, evidence, remedy, rank=late.rank)


def _latest(report: ProfileReport) -> RankRecord | None:
    """The rank that was waited for most, if it was waited for more than it waited itself."""
    late = max(report.ranks, key=lambda rank: rank.late_us or 0.0, default=None)
    return late if late and late.late_us and _waiting_caused(report, late) > 0 else None


def _reason(report: ProfileReport, late: RankRecord) -> Cause:
    """The cause on which this rank spends most beyond what the others do."""
    own = stakes.of_ranks([late])
    others = stakes.of_ranks([rank for rank in report.ranks if rank is not late])
    names = [it for it in own if it != "communication" and it in CAUSES and CAUSES[it].words]
    return CAUSES[max(names, key=lambda it: own[it].time_us - others[it].time_us, default="host")]


def _waiting_caused(report: ProfileReport, late: RankRecord) -> float:
    waits = [it.wait_us for it in report.ranks if it is not late and it.wait_us is not None]
    return sum(waits) / max(len(waits), 1) - (late.wait_us or 0.0)
