"""From traces, and whatever was measured beside them, to a finished report."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from warpsmith.analysis import counted, findings, ranks, stakes
from warpsmith.analysis.summary import summarise
from warpsmith.analysis.trace import files
from warpsmith.analysis.trace.events import DEVICE, Trace
from warpsmith.report.profile import ProfileReport
from warpsmith.report.terminal import duration

MOST_TIMELINES = 16
_SLOWED = 1.2  # times the untraced step


def diagnose(report: ProfileReport, traces: Iterable[Trace]) -> ProfileReport:
    """Add the ranks and the findings. Only one trace is held at a time."""
    collectives, expected = [], 0
    for trace in traces:
        at = len(report.ranks)
        rank = at if trace.rank is None else trace.rank
        report.ranks.append(summarise(trace, rank, with_timeline=at < MOST_TIMELINES))
        collectives.append(ranks.collectives(trace))
        report.notes += trace.notes + _remarks(trace)
        expected = max(expected, trace.world_size or 0)
        del trace
    report.notes += ranks.compare(report.ranks, collectives)
    report.ranks.sort(key=lambda record: record.rank)
    given = len({record.rank for record in report.ranks})
    if any(collectives) and given < expected:
        report.notes.append(
            f"This is {given:,} of {expected:,} ranks. Time spent waiting for the others counts as "
            "communication; give every rank's trace to see which was late."
        )
    if report.steps is None and any(not record.has_device for record in report.ranks):
        without = [record.source for record in report.ranks if not record.has_device]
        which = without[0] + f" and {len(without) - 1:,} more" * (len(without) > 1)
        report.notes.append(
            f"There are no device events in {which}, so the report is on the host alone. If the "
            "program uses a GPU, record with ProfilerActivity.CUDA."
        )
    report.notes += _slowing(report)
    report.device = report.device or next((it.device for it in report.ranks if it.device), None)
    report.findings = findings.rank(report)
    return report


def diagnose_files(paths: Sequence[Path], progress: files.Progress | None = None) -> ProfileReport:
    """Each path is one rank's trace, or a folder of them."""
    name = str(paths[0]) + f" and {len(paths) - 1:,} more" * (len(paths) > 1)
    report = ProfileReport(name)
    return diagnose(report, counted.attach(report, files.read_all(paths, report.notes, progress)))


def _slowing(report: ProfileReport) -> list[str]:
    if not report.step_us or not report.steps:
        return []
    ranks = stakes.compared_ranks(report)
    recorded = stakes.whole(stakes.of_ranks(ranks, report.steps))
    if recorded < _SLOWED * report.step_us:
        return []
    return [
        f"Under the profiler a step took {duration(recorded)}, and without it "
        f"{duration(report.step_us)}. The findings allow for that; idle times and the timeline "
        "are as recorded."
    ]


def _remarks(trace: Trace) -> list[str]:
    lanes = np.unique(trace.lane[trace.of(*DEVICE)])
    devices = {trace.lanes[lane].partition("/")[0] for lane in lanes}
    if len(devices) > 1:
        return [f"{trace.source} has {len(devices)} devices: idle means that none of them worked."]
    return []
