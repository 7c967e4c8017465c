"""What the comparison with hardware counters found, and its tables. None of it needs PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from warpsmith.bench.sections import Section
from warpsmith.report.profile import Ceilings

NAME = "counters"
WORK_TOLERANCE = 0.15
TIME_TOLERANCE = 0.05


@dataclass
class Case:
    """One operation, as `profile` counts it and as Nsight Compute reads it."""

    name: str
    shapes: str = ""
    time_us: float | None = None
    bound: str = "unknown"
    counted_bytes: float | None = None
    counted_flops: float | None = None
    read_bytes: float | None = None
    read_flops: float | None = None  # None where counters have no like measure, as for `exp`
    kernels: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def ratios(self) -> list[float | None]:
        """Counted over read: of bytes, and of operations."""
        pairs = (self.counted_bytes, self.read_bytes), (self.counted_flops, self.read_flops)
        return [counted / read if counted and read else None for counted, read in pairs]

    @property
    def agreeing(self) -> list[str]:
        near = [it is not None and abs(it - 1) <= WORK_TOLERANCE for it in self.ratios]
        return [what for what, holds in zip(("bytes", "operations"), near) if holds]


@dataclass
class StepSum:
    name: str
    rows: int
    operations_us: float
    step_us: float  # between CUDA events, or on a CPU by the clock

    @property
    def ratio(self) -> float:
        return self.operations_us / self.step_us


@dataclass
class Counters:
    on_gpu: bool
    cases: list[Case] = field(default_factory=list)
    steps: list[StepSum] = field(default_factory=list)
    ceilings: Ceilings | None = None
    unread: str | None = None  # why there are no readings

    @property
    def passed(self) -> bool:
        """On a CPU the time between operations is part of a step, so the sums are not judged."""
        adds_up = all(abs(step.ratio - 1) <= TIME_TOLERANCE for step in self.steps)
        agrees = bool(self.unread) or all(case.agreeing for case in self.cases)
        return agrees and (adds_up or not self.on_gpu)


def sections(study: Counters) -> Iterator[Section]:
    table = [["", "ms", "MB", "ncu's", "ratio", "GFLOP", "ncu's", "ratio", "within 15%"]]
    for case in study.cases:
        of_bytes, of_flops = (_number(ratio, 1, 3) for ratio in case.ratios)
        moved = [_number(it, 1e6, 1) for it in (case.counted_bytes, case.read_bytes)]
        done = [_number(it, 1e9, 2) for it in (case.counted_flops, case.read_flops)]
        verdict = "-" if study.unread else ", ".join(case.agreeing) or "NEITHER"
        time = _number(case.time_us, 1e3, 3)
        table.append([case.name, time, *moved, of_bytes, *done, of_flops, verdict])
    unread = [f"No counters were read: {study.unread}"] if study.unread else []
    yield Section("Counted work beside Nsight Compute's readings", table, table[0][1:], unread)
    table = [["", "rows", "their ms", "step's ms", "ratio"]]
    for step in study.steps:
        times = [_number(it, 1e3, 3) for it in (step.operations_us, step.step_us)]
        table.append([step.name, str(step.rows), *times, f"{step.ratio:.3f}"])
    yield Section("The sum of the operations' times beside the step's", table, table[0][1:])


def _number(value: float | None, unit: float, digits: int) -> str:
    return "-" if value is None else f"{value / unit:,.{digits}f}"
