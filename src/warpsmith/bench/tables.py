"""A benchmark's records as terminal text."""

import collections
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from warpsmith.bench.records import BenchReport, Entry, Lengths, MemoryTarget, Row
from warpsmith.bench.studies import STUDIES
from warpsmith.report import terminal
from warpsmith.report.terminal import milliseconds, size, text

REACHED = {"goal": "goal met", "floor": "met", "missed": "MISSED", "not judged": "not judged"}


def of_row(row: Row) -> RenderableType:
    """What is shown as soon as a row has been measured."""
    if not row.point:
        return Group(*_row(row))
    rates = [f"{entry.name} {rate(entry.tflops)}" for entry in row.entries if entry.tflops]
    status = "" if row.passed else f" ({status_of(row)})"
    return text(f"{row.name}{status}: {', '.join(rates) or 'no'} TFLOP/s", "dim")


def of_report(report: BenchReport) -> RenderableType:
    return Group(*_summary(report))


def rate(tflops: float | None) -> str:
    return "-" if tflops is None else f"{tflops:.0f}" if tflops >= 100 else f"{tflops:.3g}"


def remarks(rows: Sequence[Row]) -> list[str]:
    """Why figures are missing or in doubt. A reason that several rows share is given once."""
    places = collections.defaultdict(list)
    for row in rows:
        for remark in dict.fromkeys(_remarks(row)):
            places[remark].append(row.name)
    return [
        remark if len(names) == len(rows) else f"{remark} ({_some(names)})"
        for remark, names in places.items()
    ]


def _some(names: list[str]) -> str:
    return ", ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more"


def _remarks(row: Row) -> Iterator[str]:
    for entry in row.entries:
        if why := entry.failure or entry.skipped or (not entry.verified and entry.verdict):
            # What follows is a list of the processes that hold memory.
            yield f"{entry.name}: {why.partition('. Tried to allocate')[0]}"
    if row.failure:
        yield row.failure
    for kernel in row.kernels:
        if kernel.fallback:
            yield f"{kernel.name} fell back to {kernel.emitter}: {kernel.fallback}"
    if row.target and row.target.reason:
        yield f"not judged: {row.target.reason}"


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _status(entry: Entry) -> str:
    checked = {True: "verified", False: "disagrees", None: "not checked"}
    return "failed" if entry.failure else "skipped" if entry.skipped else checked[entry.verified]


def busy_shares(row: Row) -> str:
    return ", ".join(f"{entry.name} {entry.busy:.0%}" for entry in row.entries if entry.busy)


def status_of(row: Row) -> str:
    return "failed" if row.failure else _status(row.ours)


def _row(row: Row) -> Iterator[RenderableType]:
    yield text(f"{row.name}, with the plan {row.plan}" if row.plan else row.name, "bold")
    headings = ("", "status", "ms", "spread", "peak", "first call", "speed-up")
    cells = [
        (
            entry.name,
            _status(entry),
            milliseconds(entry.ms),
            "-" if entry.spread is None else f"{entry.spread:.0%}",
            size(entry.peak_bytes),
            "-" if entry.first_call_seconds is None else f"{entry.first_call_seconds:.1f} s",
            _ratio(entry.speedup),
        )
        for entry in row.entries
    ]
    if cells:
        yield terminal.table(headings, cells, right=headings[2:])
    yield from (text(remark, "yellow") for remark in _remarks(row))
    if shares := busy_shares(row):
        yield text(f"GPU busy: {shares}", "dim")
    if row.left:
        yield text("left: " + ", ".join(dict.fromkeys(item.operation for item in row.left)), "dim")
    yield text("")


def _summary(report: BenchReport) -> Iterator[RenderableType]:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    yield text(f"{report.device}; {versions}{'; small sizes' * report.settings.small}", "bold")
    if report.rows:
        yield _workloads(report.rows)
        yield from (text(f"{row.name}: {_memory(row.memory)}") for row in report.rows if row.memory)
    if report.lengths:
        yield text(f"\n{report.lengths.convention}. TFLOP/s:", "bold")
        yield _lengths(report.lengths)
        yield from (text(remark, "yellow") for remark in remarks(report.lengths.rows))
    yield from (STUDIES[name].render(study) for name, study in report.studies.items())
    if (figure := report.compile_time) and figure.failure:
        yield text(f"\nFirst call of {figure.name}: {figure.failure}", "yellow")
    elif figure:
        yield text(
            f"\nFirst call of {figure.name}: {figure.cold_seconds:.1f} s cold, "
            f"{figure.cached_seconds:.1f} s from the cache"
        )


def _memory(target: MemoryTarget) -> str:
    share = "an unknown share" if target.ratio is None else f"{target.ratio:.0%}"
    status = target.status.replace("missed", REACHED["missed"])
    return f"{share} of Inductor's memory, at most {target.limit:.0%}: {status}"


def _workloads(rows: Sequence[Row]) -> RenderableType:
    judged = any(row.target for row in rows)
    headings = ["workload", "status", "emitter", "ms", "fastest peer", "speed-up"]
    cells = []
    for row in rows:
        line = [row.name, status_of(row), "+".join(row.emitters) or "-"]
        line += [milliseconds(row.ours.ms), row.fastest_peer or "-", _ratio(row.speedup)]
        if target := row.target:
            goal = f"/{target.goal:g}" if target.goal else ""
            line += [f"{target.floor:g}{goal}", REACHED[target.status]]
            if target.peer != row.fastest_peer and (peer := row.entry(target.peer)):
                line[-1] += f": {_ratio(peer.speedup)} over {peer.name}"
        cells.append(line)
    headings += ["floor/goal", ""] * judged
    return terminal.table(headings, cells, right=("ms", "speed-up", "floor/goal"))


def _lengths(study: Lengths) -> RenderableType:
    """Whether a row is verified is left to the remarks, to keep the table narrow."""
    names, judged = study.contenders, any(row.target for row in study.rows)
    cells = []
    for point, row in study.points.items():
        entries = [row.entry(name) for name in names]
        mask = "causal" if point.workload == "causal" else "none"
        line = [mask, str(point.head_size), str(point.length), "+".join(row.emitters) or "-"]
        line += [rate(entry.tflops if entry else None) for entry in entries]
        if cudnn := row.entry("cudnn"):
            line.append(_ratio(cudnn.speedup))
        if cudnn and (target := row.target):
            line.append(f"{target.floor:g} {REACHED[target.status]}")
        cells.append(line)
    headings = ["mask", "head", "length", "emitter", *names]
    if any(row.entry("cudnn") for row in study.rows):
        headings += ["of cudnn", *["floor"] * judged]
    return terminal.table(headings, cells, right=("head", "length", *names, "of cudnn"))
