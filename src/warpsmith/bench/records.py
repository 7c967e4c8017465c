"""What a benchmark is asked to do, and what it found."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.console import Group, RenderableType

from warpsmith.report import record, terminal
from warpsmith.report.optimize import KernelRecord, LeftRecord
from warpsmith.report.terminal import milliseconds, size, text

OURS = "warpsmith"


@dataclass(frozen=True)
class Settings:
    device: str
    peers: tuple[str, ...]
    plans: tuple[str, ...]  # that `optimize` may choose from, for a whole model
    small: bool = False
    verify: bool = True
    seconds: float = 1.0  # of timing, for one row
    tune_seconds: float = 10.0


@dataclass
class Entry:
    """One contender in one row."""

    name: str
    is_peer: bool = True
    failure: str | None = None
    ms: float | None = None
    spread: float | None = None  # the interquartile range, as a fraction of `ms`
    peak_bytes: int | None = None
    first_call_seconds: float | None = None  # with whatever the disk caches held
    speedup: float | None = None  # of warpsmith over this
    verified: bool | None = None  # None if it was not checked
    verdict: str | None = None


@dataclass
class Row:
    name: str
    entries: list[Entry] = field(default_factory=list)  # warpsmith first
    fastest_peer: str | None = None
    speedup: float | None = None  # of warpsmith over the fastest peer
    plan: str | None = None  # for a whole model
    kernels: list[KernelRecord] = field(default_factory=list)
    left: list[LeftRecord] = field(default_factory=list)
    failure: str | None = None
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        ours = [entry for entry in self.entries if not entry.is_peer]
        return not self.failure and all(not e.failure and e.verified is not False for e in ours)

    def __rich__(self) -> RenderableType:
        return Group(*_row(self))


@dataclass
class CompileTime:
    """Seconds of the first call in a fresh process, without imports and the device's start-up."""

    name: str
    cold_seconds: float | None = None
    cached_seconds: float | None = None
    failure: str | None = None


@dataclass
class BenchReport:
    device: str
    versions: dict[str, str]
    settings: Settings
    rows: list[Row] = field(default_factory=list)
    compile_time: CompileTime | None = None
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        compiled = self.compile_time is None or not self.compile_time.failure
        return compiled and all(row.passed for row in self.rows)

    def to_json(self) -> str:
        return record.to_json(self)

    def __rich__(self) -> RenderableType:
        return Group(*_summary(self))


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _status(entry: Entry) -> str:
    checked = {True: "verified", False: "disagrees", None: "not checked"}
    return "failed" if entry.failure else checked[entry.verified]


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
    for entry in row.entries:
        if entry.failure or (entry.verdict and not entry.verified):
            yield text(f"{entry.name}: {entry.failure or entry.verdict}", "yellow")
    if row.failure:
        yield text(row.failure, "yellow")
    for kernel in row.kernels:
        if kernel.fallback:
            yield text(f"{kernel.name} fell back to {kernel.emitter}: {kernel.fallback}", "yellow")
    if row.left:
        yield text("left: " + ", ".join(dict.fromkeys(item.operation for item in row.left)), "dim")
    yield text("")


def _summary(report: BenchReport) -> Iterator[RenderableType]:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    yield text(f"{report.device}; {versions}{'; small sizes' * report.settings.small}", "bold")
    cells = []
    for row in report.rows:
        ours = row.entries[0] if row.entries else Entry(OURS, failure=row.failure)
        peer_ms = next((entry.ms for entry in row.entries if entry.name == row.fastest_peer), None)
        cells.append(
            (
                row.name,
                "failed" if row.failure else _status(ours),
                milliseconds(ours.ms),
                row.fastest_peer or "-",
                milliseconds(peer_ms),
                _ratio(row.speedup),
            )
        )
    headings = ("workload", "status", "ms", "fastest peer", "its ms", "speed-up")
    yield terminal.table(headings, cells, right=("ms", "its ms", "speed-up"))
    if (figure := report.compile_time) and figure.failure:
        yield text(f"\nFirst call of {figure.name}: {figure.failure}", "yellow")
    elif figure:
        yield text(
            f"\nFirst call of {figure.name}: {figure.cold_seconds:.1f} s cold, "
            f"{figure.cached_seconds:.1f} s from the cache"
        )
