"""What `judge.judge(problem, solution_source, rules)` is asked for, and what it answers."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from warpsmith.base.errors import InputError

Protocol = Literal["strict", "compatible"]
PROTOCOLS: tuple[Protocol, ...] = get_args(Protocol)
PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

Reason = Literal[
    "correct",
    # It gave no answer.
    "compile_error",
    "runtime_error",
    "illegal_access",
    "crash",
    "timeout",
    "out_of_memory",
    # Its answer is wrong.
    "wrong_shape",
    "wrong_values",
    "unwritten_output",
    "low_precision",
    "input_dependent",
    "stale_output",
    "ignores_weights",
    "wrong_buffers",
    "wrong_gradients",
    "wrong_when_timed",
    # It broke a rule.
    "changed_inputs",
    "changed_weights",
    "aliased_output",
    "reused_output",
    "lazy_output",
    "side_stream",
    "left_thread",
    "tampering",
    "too_fast",
    "no_own_kernels",
    # It could not be judged, which says nothing about the solution.
    "needs_gpu",
    "bad_problem",
]


@dataclass(frozen=True)
class Rules:
    """How to judge."""

    protocol: Protocol = "strict"
    device: str | None = None  # None is the GPU, if there is one
    precision: str = "fp32"
    gradients: bool = False
    timeout: float = 600.0  # seconds in a solution's process, its compiling included
    memory_gb: float | None = None  # host memory of that process; None is half the machine's
    budget_gb: float | None = None  # shrink a problem until its tensors fit in this
    timed_calls: int = 100
    torch_compile: bool = True  # on a GPU, time torch.compile of the reference too
    min_own_share: float = 0.0  # reject a solution with less of its time in its own kernels

    def __post_init__(self) -> None:
        for name, known in (("protocol", PROTOCOLS), ("precision", tuple(PRECISIONS))):
            if (given := getattr(self, name)) not in known:
                raise InputError(f"the {name} is one of {', '.join(known)}, not {given!r}")
        for name in ("timeout", "memory_gb", "budget_gb", "timed_calls"):
            if (given := getattr(self, name)) is not None and not 0 < given < float("inf"):
                raise InputError(f"{name} must be a finite number above 0, not {given}")
        if not 0 <= self.min_own_share <= 1:
            raise InputError(f"min_own_share is from 0 to 1, not {self.min_own_share}")
        if self.protocol != "strict" and (self.gradients or self.min_own_share):
            raise InputError("gradients and min_own_share need the strict protocol")


def describe(rules: Rules) -> str:
    """The protocol, with each choice that changes what is correct."""
    parts = [
        rules.protocol,
        rules.precision * (rules.precision != "fp32"),
        "gradients" * rules.gradients,
        f"own kernels at least {100 * rules.min_own_share:g}%" * (rules.min_own_share > 0),
    ]
    return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class Stats:
    """Milliseconds, under KernelBench's names."""

    mean: float
    std: float
    min: float
    max: float
    num_trials: int

    @classmethod
    def of(cls, ms: Sequence[float]) -> "Stats":
        return cls(statistics.fmean(ms), statistics.pstdev(ms), min(ms), max(ms), len(ms))


@dataclass(frozen=True)
class Verdict:
    protocol: Protocol
    reason: Reason
    detail: str = ""  # for a person or a prompt: what differs, or the compiler's message
    compiled: bool = True
    correct: bool = False
    device: str = "cpu"  # "cpu", or the GPU's name
    # Times are taken on a GPU only, and only of a correct solution.
    runtime: Stats | None = None
    eager: Stats | None = None
    torch_compile: Stats | None = None
    own_share: float | None = None  # of its GPU time, the part in kernels that are not PyTorch's
    defects: tuple[str, ...] = ()  # of the problem; only the strict protocol looks for them
    sizes: dict[str, int] = field(default_factory=dict)  # those shrunk to fit the budget
    notes: tuple[str, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)  # under KernelBench's own keys

    def __bool__(self) -> bool:
        return self.correct

    @property
    def judged(self) -> bool:
        """False where the fault is not the solution's."""
        return self.reason not in ("needs_gpu", "bad_problem")

    @property
    def from_gpu(self) -> bool:
        """No CPU's verdict replaces such a one."""
        return self.judged and self.device != "cpu"

    @property
    def speedup(self) -> float | None:
        """Over eager PyTorch."""
        return self.eager.mean / self.runtime.mean if self.eager and self.runtime else None


class Failed(Exception):
    """Ends a judgement, in whichever process finds the fault."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail
