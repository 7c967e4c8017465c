"""The page's tables. A number is shown rounded, and sorted by its value."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from warpsmith.report.optimize import OptimizeReport, PlanRecord
from warpsmith.report.profile import ProfileReport
from warpsmith.report.terminal import duration, milliseconds, short, size

MOST_ROWS = 2000
_LONGEST_TIP = 1000


class Column(NamedTuple):
    heading: str
    value: Callable[[Any], Any]  # of a record; None or "" where there is none
    shown: Callable[[Any], str] | None = None  # for numbers; a column of text has none
    style: str = ""  # for text: "code", "chip" or "prose"
    tip: Callable[[Any], str] | None = None


class Cell(NamedTuple):
    text: str
    number: float | None = None
    tip: str = ""


@dataclass
class Table:
    columns: list[Column]
    rows: list[list[Cell]]
    more: int  # rows left out


def _table(records: Iterable[Any], columns: Sequence[Column]) -> Table:
    """Without the columns that would be empty."""
    records = list(records)
    shown = records[:MOST_ROWS]
    kept = [c for c in columns if any(c.value(record) not in (None, "") for record in shown)]
    rows = [[_cell(column, record) for column in kept] for record in shown]
    return Table(kept, rows, len(records) - len(shown))


def _cell(column: Column, record: Any) -> Cell:
    value = column.value(record)
    if column.shown:
        known = value is not None and math.isfinite(value)
        return Cell(column.shown(value), value) if known else Cell("-")
    whole = str(value or "")
    text = short(whole, 90) if column.style == "code" else whole
    tip = column.tip(record) if column.tip else whole * (text != whole)
    return Cell(text, tip=tip[:_LONGEST_TIP])


def _times(ratio: float) -> str:
    return f"{ratio:,.1f}×" if ratio >= 10 else f"{ratio:.2f}×"


def _giga(rate: float) -> str:
    return milliseconds(rate / 1e9)  # the same three figures suit a rate


_count, _share = "{:,}".format, "{:.1%}".format


def operations(report: ProfileReport) -> Table:
    total = sum(row.time_us for row in report.operations)
    columns = (
        Column("operation", lambda r: r.name, style="code", tip=_about),
        Column("path", lambda r: r.path if any_backward else ""),
        Column("where", lambda r: f"{r.module} {r.source}".strip(), style="code"),
        Column("calls", lambda r: r.calls, _count),
        Column("time", lambda r: r.time_us, duration),
        Column("share", lambda r: r.time_us / total if total else None, _share),
        Column("least bytes", lambda r: r.bytes, lambda count: size(round(count))),
        Column("GB/s", lambda r: r.bytes_per_second, _giga),
        Column("GFLOP/s", lambda r: r.flops_per_second or None, _giga),
        Column("bound", lambda r: r.bound, style="chip"),
        Column("distance", lambda r: r.distance, _times),
    )
    any_backward = any(row.path != "forward" for row in report.operations)
    return _table(sorted(report.operations, key=lambda row: -row.time_us), columns)


def _about(row: Any) -> str:
    lines = [row.name, f"{row.shapes} {row.dtype}".strip(), *map(short, row.kernels[:4])]
    return "\n".join(filter(None, lines))


def longest(report: ProfileReport) -> Table:
    """Kernels or operators by name, for a trace whose work was not counted."""
    found = [(rank.rank, share) for rank in report.ranks for share in rank.top]
    columns = (
        Column("kernel" if report.has_device else "operator", lambda r: r[1].name, style="code"),
        Column("rank", lambda r: r[0] if len(report.ranks) > 1 else None, str),
        Column("calls", lambda r: r[1].count, _count),
        Column("time", lambda r: r[1].time_us, duration),
        Column("mean", lambda r: r[1].time_us / max(r[1].count, 1), duration),
    )
    return _table(sorted(found, key=lambda pair: -pair[1].time_us), columns)


def ranks(report: ProfileReport) -> Table:
    columns = (
        Column("rank", lambda r: r.rank, str),
        Column("kernels", lambda r: r.kernels, _count),
        Column("launches", lambda r: sum(r.launches.values()), _count),
        Column("span", lambda r: r.span_us, duration),
        Column("idle", lambda r: r.idle_us, duration),
        Column("compute", lambda r: r.compute_us, duration),
        Column("communication", lambda r: r.communication_us if r.collectives else None, duration),
        Column("overlap", lambda r: r.overlap_percent, "{:.1f}%".format),
        Column("waited", lambda r: r.wait_us, duration),
        Column("waited for", lambda r: r.late_us, duration),
    )
    return _table((rank for rank in report.ranks if rank.has_device), columns)


def plans(report: OptimizeReport) -> Table:
    eager = next((plan.ms for plan in report.plans if plan.name == "eager"), None)
    columns = (
        Column("plan", lambda p: p.name),
        Column("status", lambda p: "verified" if p.status == "ok" else p.status, style="chip"),
        Column("ms", lambda p: p.ms, milliseconds),
        Column("spread", lambda p: p.spread, "{:.0%}".format),
        Column("vs eager", lambda p: eager / p.ms if eager and p.ms else None, _times),
        Column("peak", lambda p: p.peak_bytes, size),
        Column("error", lambda p: p.error, "{:.1e}".format),
        Column("compile", lambda p: p.compile_seconds, "{:.1f} s".format),
        Column("remark", lambda p: p.reason, style="prose"),
    )
    return _table(report.plans, columns)


def left(plan: PlanRecord) -> Table:
    columns = (
        Column("operation", lambda it: it.operation, style="code"),
        Column("count", lambda it: it.count, _count),
        Column("why", lambda it: it.reason, style="prose"),
        Column("where", lambda it: it.source, style="code"),
    )
    return _table(plan.left, columns)
