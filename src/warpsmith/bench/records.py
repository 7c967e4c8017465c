"""What a benchmark is asked to do, and what it found. Reading these needs no PyTorch."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from warpsmith.base.errors import InputError
from warpsmith.bench.studies import STUDIES
from warpsmith.report import record
from warpsmith.report.optimize import KernelRecord, LeftRecord

FORMAT = 2
# The studies that format 1 had there.
_AT_THE_TOP = ("ladders", "counters", "serving", "collectives")
OURS = "warpsmith"
TRAIN = "_train"  # ends the name of a row that times forward plus backward
TITLES = {
    "inductor": "Inductor",
    "reduce-overhead": "reduce-overhead",
    "graph": "CUDA graph",
    "cudnn": "cuDNN",
    "sdpa": "SDPA",
    "flash": "FlashAttention-2",
    "flash3": "FlashAttention-3",
    "flash4": "FlashAttention-4",
    "flex": "FlexAttention",
}


@dataclass(frozen=True)
class Settings:
    device: str
    peers: tuple[str, ...]  # if empty, each row has the usual ones
    plans: tuple[str, ...]  # that `optimize` may choose from, for a whole model
    small: bool = False
    verify: bool = True
    seconds: float = 1.0  # of timing, for one row; a point of the study of lengths gets half
    tune_seconds: float = 10.0


@dataclass(frozen=True)
class Point:
    """One shape of attention in the study of lengths."""

    workload: str  # "attention" or "causal"
    batch: int
    heads: int
    length: int
    head_size: int

    @property
    def name(self) -> str:
        return f"{self.workload}_d{self.head_size}_n{self.length}"

    @property
    def panel(self) -> tuple[str, int]:
        """What the points of one curve have in common."""
        return self.workload, self.head_size

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.length**2

    @property
    def flops(self) -> int:
        """Of the two products. Causal attention counts half."""
        return (2 if self.workload == "causal" else 4) * self.scores * self.head_size


@dataclass
class Entry:
    """One contender in one row."""

    name: str
    is_peer: bool = True
    failure: str | None = None
    skipped: str | None = None  # why it was not tried
    ms: float | None = None
    tflops: float | None = None  # in the study of lengths
    spread: float | None = None  # the interquartile range, as a fraction of `ms`
    peak_bytes: int | None = None
    first_call_seconds: float | None = None  # with the disk caches; None if others were compiling
    speedup: float | None = None  # of warpsmith over this
    verified: bool | None = None  # None if it was not checked
    verdict: str | None = None
    busy: float | None = None  # the share of a call for which the GPU works, where launches count


@dataclass
class Target:
    """Speed-ups over a peer: the floor has to hold, and tuning aims at the goal."""

    floor: float
    goal: float | None
    peer: str
    status: Literal["goal", "floor", "missed", "not judged"] = "not judged"  # the best reached
    reason: str | None = None  # why it was not judged


@dataclass
class MemoryTarget:
    """warpsmith's peak over Inductor's. For a whole model, both include the weights."""

    limit: float
    ratio: float | None = None  # None if one of them was not measured

    @property
    def status(self) -> str:
        return "not judged" if self.ratio is None else ("missed", "met")[self.ratio <= self.limit]


@dataclass
class Row:
    name: str
    point: Point | None = None
    entries: list[Entry] = field(default_factory=list)  # warpsmith first
    fastest_peer: str | None = None
    speedup: float | None = None  # of warpsmith over the fastest peer
    target: Target | None = None
    plan: str | None = None  # for a whole model
    kernels: list[KernelRecord] = field(default_factory=list)
    left: list[LeftRecord] = field(default_factory=list)
    failure: str | None = None
    seconds: float = 0.0
    weight_bytes: int = 0  # of a whole model
    memory: MemoryTarget | None = None

    @property
    def passed(self) -> bool:
        ours = [entry for entry in self.entries if not entry.is_peer]
        return not self.failure and all(not e.failure and e.verified is not False for e in ours)

    @property
    def ours(self) -> Entry:
        return self.entry(OURS) or Entry(OURS, is_peer=False, failure=self.failure)

    @property
    def emitters(self) -> list[str]:
        return sorted({kernel.emitter for kernel in self.kernels})

    def memory_ratio(self, peer: str) -> float | None:
        """warpsmith's peak over a peer's, weights included."""
        ours, theirs = self.ours.peak_bytes, (self.entry(peer) or Entry(peer)).peak_bytes
        if ours is None or not theirs or not self.passed:
            return None
        return (ours + self.weight_bytes) / (theirs + self.weight_bytes)

    def entry(self, name: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.name == name), None)


@dataclass
class CompileTime:
    """Seconds of the first call in a fresh process, without imports and the device's start-up."""

    name: str
    cold_seconds: float | None = None
    cached_seconds: float | None = None
    failure: str | None = None


@dataclass
class Lengths:
    """Throughput against length. Batch times length is `tokens`; heads times size is `width`."""

    tokens: int
    width: int
    dtype: str = "bfloat16"
    rows: list[Row] = field(default_factory=list)

    @property
    def convention(self) -> str:
        return (
            f"Forward attention in {self.dtype}, {self.tokens:,} tokens a batch, "
            f"model width {self.width:,}; causal counts half"
        )

    @property
    def points(self) -> dict[Point, Row]:
        """In order of mask, head size and length."""
        found = {row.point: row for row in self.rows if row.point}
        return {p: found[p] for p in sorted(found, key=lambda p: (p.panel, p.length))}

    @property
    def contenders(self) -> list[str]:
        """Those that were timed somewhere."""
        entries = [entry for row in self.rows for entry in row.entries]
        timed = {entry.name for entry in entries if entry.tflops}
        return [name for name in dict.fromkeys(entry.name for entry in entries) if name in timed]


@dataclass
class BenchReport:
    device: str
    versions: dict[str, str]
    settings: Settings
    rows: list[Row] = field(default_factory=list)
    lengths: Lengths | None = None
    compile_time: CompileTime | None = None
    seconds: float = 0.0
    studies: dict[str, Any] = field(default_factory=dict)  # the records of those in STUDIES

    @property
    def passed(self) -> bool:
        compiled = self.compile_time is None or not self.compile_time.failure
        studied = self.lengths.rows if self.lengths else []
        return compiled and all(it.passed for it in (*self.rows, *studied, *self.studies.values()))

    def to_json(self) -> str:
        return record.to_json({"format": FORMAT, **record.to_data(self)})

    @staticmethod
    def read(path: Path) -> "BenchReport":
        try:
            data = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except ValueError as error:
            raise InputError(f"{path} is not JSON: {error}") from None
        if not isinstance(data, dict) or not {"format", "rows"} <= data.keys():
            raise InputError(f"{path} was not written by `warpsmith bench`")
        if data["format"] not in (1, FORMAT):
            raise InputError(
                f"{path} has format {data['format']!r}, and this version reads up to {FORMAT}"
            )
        report = record.from_data(BenchReport, data, str(path))
        if data["format"] == 1:
            report.studies |= {name: data[name] for name in _AT_THE_TOP if data.get(name)}
        for name, stored in report.studies.items():
            if name not in STUDIES:
                raise InputError(f"{path} holds the study {name!r}, which this version lacks")
            report.studies[name] = record.from_data(STUDIES[name].record, stored, f"{path}.{name}")
        return report
