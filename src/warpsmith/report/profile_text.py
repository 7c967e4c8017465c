"""The terminal form of a `ProfileReport`. Findings come first."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.padding import Padding

from warpsmith.report import terminal
from warpsmith.report.terminal import duration, milliseconds, short, text

if TYPE_CHECKING:
    from warpsmith.report.profile import OperationRecord, ProfileReport, RankRecord

_MOST_ROWS = 12
_MOST_NAMES = 6
_Parts = Iterator[RenderableType]


def render(report: ProfileReport) -> RenderableType:
    sections = (_findings, _operations, _ranks, _idle, _top, _cores)
    return Group(*(part for section in sections for part in section(report)))


def _findings(report: ProfileReport) -> _Parts:
    device = f" on {short(report.device)}" if report.device else ""
    step = f": {duration(report.step_us)} a step" if report.step_us else ""
    yield text(f"{report.program}{device}{step}", "bold")
    for number, finding in enumerate(report.findings, 1):
        yield text(f"\n{number}. {finding.summary}", "bold")
        for line in (text(finding.evidence), text(finding.remedy, "green")):
            yield Padding(line, (0, 0, 0, 3), expand=False)
    if not report.findings:
        yield text("\nNothing that was recorded took any time.")
    for at, note in enumerate(report.notes[:_MOST_ROWS]):
        yield text("\n" * (at == 0) + note, "yellow")
    yield from _more(len(report.notes), "notes")


def _operations(report: ProfileReport) -> _Parts:
    if not report.operations:
        return
    yield text("\nOperations" + ", in one step" * bool(report.steps), "bold")
    headings = ("operation", "where", "calls", "time", "GB/s", "GFLOP/s", "bound", "distance")
    rows = sorted(report.operations, key=lambda row: -row.time_us)[:_MOST_ROWS]
    yield terminal.table(headings, map(_operation, rows), right=(*headings[2:6], "distance"))
    yield from _more(len(report.operations), "operations")
    if ceilings := report.ceilings:
        rates = (
            f"{rate / 1e9:,.0f} in {dtype}" for dtype, rate in ceilings.flops_per_second.items()
        )
        yield text(
            f"Measured ceilings: {ceilings.bytes_per_second / 1e9:,.0f} GB/s; GFLOP/s "
            f"{', '.join(rates)}; {duration(ceilings.launch_us)} a launch. "
            "Distance is the time over what the bound allows.",
            "dim",
        )


def _operation(row: OperationRecord) -> list[object]:
    rates = (row.bytes_per_second, row.flops_per_second)
    return [
        short(row.name, 40) + f" ({row.path})" * (row.path != "forward"),
        " ".join(filter(None, [row.module, row.source])),
        f"{row.calls:,}",
        duration(row.time_us),
        *(milliseconds(rate / 1e9) if rate else "-" for rate in rates),
        row.bound,
        "-" if row.distance is None else f"{row.distance:.1f}x",
    ]


def _shown(report: ProfileReport) -> list[RankRecord]:
    """Of many ranks, those that were waited for most."""
    ranks = sorted(report.ranks, key=lambda rank: -(rank.late_us or 0.0))[:_MOST_ROWS]
    return sorted(ranks, key=lambda rank: rank.rank)


def _over(report: ProfileReport) -> str:
    return f", over {report.steps} recorded steps" if (report.steps or 0) > 1 else ""


def _ranks(report: ProfileReport) -> _Parts:
    ranks = _shown(report)
    columns: dict[str, list[object]] = {"rank": [it.rank for it in ranks]}
    if any(rank.has_device for rank in ranks):
        columns["kernels"] = [f"{it.kernels:,}" for it in ranks]
        columns["launches"] = [f"{sum(it.launches.values()):,}" for it in ranks]
        columns["span"] = [duration(it.span_us) for it in ranks]
        columns["idle"] = [duration(it.idle_us) for it in ranks]
        columns["compute"] = [duration(it.compute_us) for it in ranks]
    if any(rank.collectives for rank in ranks):
        columns["communication"] = [duration(it.communication_us) for it in ranks]
        overlaps = (it.overlap_percent for it in ranks)
        columns["overlap"] = ["-" if it is None else f"{it:.0f}%" for it in overlaps]
    if any(rank.wait_us is not None for rank in ranks):
        columns["waited"] = [duration(it.wait_us) for it in ranks]
        columns["waited for"] = [duration(it.late_us) for it in ranks]
    if len(columns) > 1:
        yield text(f"\nRanks{_over(report)}", "bold")
        yield terminal.table(list(columns), zip(*columns.values()), right=list(columns))
        yield from _more(len(report.ranks), "ranks")


def _idle(report: ProfileReport) -> _Parts:
    ranks = _shown(report)
    times = [{it.cause: it.time_us for it in rank.stalls if it.time_us} for rank in ranks]
    causes = list(dict.fromkeys(cause for own in times for cause in own))
    if causes:
        what = "Idle time" if any(it.has_device for it in ranks) else "Time between operators"
        yield text(f"\n{what} by cause{_over(report)}", "bold")
        rows = ([it.rank, *(duration(own.get(c)) for c in causes)] for it, own in zip(ranks, times))
        yield terminal.table(["rank", *causes], rows, right=["rank", *causes])


def _top(report: ProfileReport) -> _Parts:
    rank = next((rank for rank in report.ranks if rank.top), None)
    if rank and not report.operations:
        what = "kernel" if rank.has_device else "operator"
        yield text(f"\nLongest {what}s of rank {rank.rank}", "bold")
        rows = ([short(it.name, 75), f"{it.count:,}", duration(it.time_us)] for it in rank.top)
        yield terminal.table(
            (what, "calls", "time"), list(rows)[:_MOST_NAMES], right=("calls", "time")
        )


def _cores(report: ProfileReport) -> _Parts:
    if cores := report.cores:
        quota = f", quota {cores.quota:g}" if cores.quota else ""
        line = f"{cores.available:g} of {cores.machine} (affinity {cores.affinity}{quota})"
        line += "" if cores.used is None else f", {cores.used:.1f} used"
        line += (
            f", throttled {cores.throttled_share:.0%} of the time" if cores.throttled_share else ""
        )
        yield text(f"\nCores: {line}")
    if sweep := report.sweep:
        yield text("\nCore sweep", "bold")
        rows = (
            [
                point.cores,
                milliseconds(point.ms),
                "-" if point.spread is None else f"{point.spread:.0%}",
                point.reason or "recommended" * (point.cores == sweep.recommended),
            ]
            for point in sweep.points
        )
        yield terminal.table(("cores", "ms", "spread", ""), rows, right=("cores", "ms", "spread"))


def _more(count: int, what: str) -> _Parts:
    if count > _MOST_ROWS:
        yield text(f"and {count - _MOST_ROWS:,} more {what}, which --json lists", "dim")
