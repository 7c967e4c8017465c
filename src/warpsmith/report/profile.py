"""The record of one `profile` call: findings, then the figures that they rest on."""

import dataclasses
from dataclasses import dataclass, field
from typing import Literal

from rich.console import RenderableType

from warpsmith.report import profile_text, record, terminal

Bound = Literal["compute", "memory", "launch", "unknown"]
Pass = Literal["forward", "input gradient", "weight gradient", "backward", "optimizer"]


@dataclass
class Finding:
    cause: str  # the name of one of analysis/causes/
    summary: str  # one plain sentence
    evidence: str
    remedy: str
    stake_us: float  # the time that the cause accounts for, of one step where steps are counted
    share: float  # that time, as a fraction of the whole
    feature: str | None = None  # the warpsmith feature that the remedy names
    rank: int | None = None


@dataclass
class Ceilings:
    """What this device was measured to reach."""

    device: str
    bytes_per_second: float
    flops_per_second: dict[str, float]  # by dtype
    launch_us: float  # the time of an operation that does next to nothing
    kernel_us: float | None = None  # the part of that which a GPU spends


@dataclass
class OperationRecord:
    """Calls of one operation from one line on equal shapes. Figures are totals for one step."""

    name: str
    path: Pass = "forward"
    module: str = ""
    source: str = ""  # file:line
    shapes: str = ""
    dtype: str = ""
    calls: int = 1
    time_us: float = 0.0
    flops: float | None = None
    flops_at_most: bool = False  # `flops` includes work that a mask may spare
    bytes: float | None = None  # the least that it must move
    bytes_per_second: float | None = None
    flops_per_second: float | None = None
    bound: Bound = "unknown"
    bound_us: float | None = None  # the time that the bound allows
    distance: float | None = None  # `time_us` over `bound_us`
    kernels: list[str] = field(default_factory=list)


@dataclass
class CoresRecord:
    """The cores that the program could really use, and what it got while it was recorded."""

    available: float  # the least of the next three
    machine: int
    affinity: int
    quota: float | None = None  # of the cgroup, in cores
    # Fractions of the recording's wall time; None where the system does not tell.
    throttled_share: float | None = None  # the cgroup was stopped for having used its quota
    waiting_share: float | None = None  # the launching thread could run, but had no core
    used: float | None = None  # cores kept busy, on average, by the process and its children
    wanted: float | None = None  # their threads that were running or ready to, on average
    busy_threads: int | None = None  # that were so for a tenth of the time or more
    physical: int | None = None  # `affinity`, counting the hyperthreads of one core once


@dataclass
class SweepPoint:
    cores: int
    ms: float | None = None
    spread: float | None = None  # the interquartile range, as a fraction of `ms`
    reason: str | None = None  # why there is no time


@dataclass
class Sweep:
    points: list[SweepPoint]
    recommended: int | None = None


@dataclass
class Share:
    """Time under one name."""

    name: str
    count: int
    time_us: float


@dataclass
class Stall:
    """The idle time that one cause accounts for."""

    cause: str
    time_us: float
    gaps: int
    culprits: list[Share] = field(default_factory=list)  # what the host was in, longest first
    before_us: float = 0.0  # more of the same before the span begins, and so not in `time_us`


@dataclass
class Load:
    """The busy time of one sort, judged by names and durations alone."""

    cause: str
    time_us: float
    count: int
    top: list[Share] = field(default_factory=list)


@dataclass
class Bar:
    name: str
    start_us: float
    duration_us: float
    category: str  # "kernel", "collective", "copy", "host", or the cause of an idle stretch
    count: int = 1  # more where events too short to draw were merged


@dataclass
class Lane:
    name: str
    bars: list[Bar]


@dataclass
class Timeline:
    """A picture of one rank, of bounded size however long the trace. Times start at 0."""

    duration_us: float
    lanes: list[Lane]


@dataclass
class RankRecord:
    """Figures over a whole trace."""

    rank: int
    source: str = ""
    device: str | None = None
    kernels: int = 0  # collectives among them
    collectives: int = 0
    span_us: float = 0.0  # from the first device event to the end of the last
    idle_us: float = 0.0  # the span, less the union of device events
    compute_us: float = 0.0
    communication_us: float = 0.0
    overlap_percent: float | None = None  # of communication, beside compute
    copy_us: float = 0.0  # in copies and memsets with no kernel beside them
    host_us: float = 0.0  # from the first host event to the end of the last
    launches: dict[str, int] = field(default_factory=dict)  # calls that launched kernels, by name
    # Together these two make up the span; without device events, the host's time.
    stalls: list[Stall] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    top: list[Share] = field(default_factory=list)  # kernels; without any, operators
    wait_us: float | None = None  # in collectives, for other ranks to arrive
    late_us: float | None = None  # that others waited for this rank
    late_count: int | None = None  # collectives that it was the last to join
    timeline: Timeline | None = None

    @property
    def has_device(self) -> bool:
        return bool(self.kernels or self.span_us)


@dataclass
class ProfileReport:
    """`print` it, give it to a rich console, or call `to_json`."""

    program: str
    device: str | None = None
    findings: list[Finding] = field(default_factory=list)
    ranks: list[RankRecord] = field(default_factory=list)
    operations: list[OperationRecord] = field(default_factory=list)
    ceilings: Ceilings | None = None
    cores: CoresRecord | None = None
    sweep: Sweep | None = None
    steps: int | None = None  # of a program, in the trace that `ranks` describes
    step_us: float | None = None  # one step's wall time without the profiler
    notes: list[str] = field(default_factory=list)

    @property
    def has_device(self) -> bool:
        return any(rank.has_device for rank in self.ranks)

    def to_json(self) -> str:
        """All but the timelines, which are pictures and would be most of the text."""
        ranks = [dataclasses.replace(rank, timeline=None) for rank in self.ranks]
        return record.to_json(dataclasses.replace(self, ranks=ranks))

    def __str__(self) -> str:
        return terminal.plain(self)

    def __rich__(self) -> RenderableType:
        return profile_text.render(self)
