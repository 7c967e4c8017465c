"""The report's figures as a few sentences, ranked by the time at stake."""

from collections.abc import Collection

from warpsmith.analysis import causes, stakes
from warpsmith.analysis.causes.table import LEAST_SHARE, Case
from warpsmith.report.profile import Finding, ProfileReport

MOST_FINDINGS = 5


def rank(report: ProfileReport) -> list[Finding]:
    words = {cause.name: cause.words for cause in causes.in_turn() if cause.words}
    at_stake = _at_stake(report, words)
    whole, found = stakes.whole(at_stake), list[Finding]()
    for name, stake in sorted(at_stake.items(), key=lambda item: -item[1].time_us)[:MOST_FINDINGS]:
        if stake.time_us <= 0 or stake.time_us < LEAST_SHARE * whole:
            break
        case = Case(report, name, stake, stake.time_us / whole)
        said = words[name](case)
        found.append(Finding(name, *said[:3], stake.time_us, case.share, said.feature, said.rank))
    return found


def _at_stake(report: ProfileReport, reported: Collection[str]) -> stakes.Stakes:
    at_stake = stakes.of(report)
    for name in at_stake.keys() - reported:
        del at_stake[name]
    if report.step_us:
        slowed = [cause.name for cause in causes.in_turn() if cause.paced_by_host]
        stakes.take(at_stake, slowed, stakes.whole(at_stake) - report.step_us)
        if not report.has_device:  # the recorded steps ran at another pace than the timed ones
            stakes.scale(at_stake, report.step_us)
    for cause in causes.in_turn():
        if cause.reassign:
            cause.reassign(at_stake, report)
    return at_stake
