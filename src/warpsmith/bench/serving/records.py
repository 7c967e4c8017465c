"""What the serving study is asked to do, and what it found. Reading these needs no PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

NAME = "serving"
MODEL = "openai-community/gpt2"


@dataclass(frozen=True)
class Plan:
    model: str = MODEL  # a name on the hub, or a folder with config.json and tokenizer.json
    budgets: tuple[int, ...] = (1, 2, 4, 8, 16)
    layers: int | None = None  # if the model is cut down
    window: int = 1024  # the last so many tokens of a prompt go to the model
    batch: int = 16  # the most requests in one step
    # The requests that are timed arrive at random, whatever became of earlier ones.
    requests: int = 400  # at each point, over all rounds
    rounds: int = 2
    rate: float = 100.0  # a second
    tokenisers: int = 4
    timeout: float = 1.0
    # The background: each client sends a long prompt every `interval` seconds, if it can keep up.
    # These have no time-out.
    clients: int = 16
    interval: float = 0.25
    characters: int = 100_000
    # With two ranks.
    rivals: tuple[int, ...] = (0, 1, 2, 4)  # clients that share the core of rank 1
    pair_window: int = 128
    pair_seconds: float = 2.0


@dataclass
class Point:
    """Times to first token. A percentile that falls among the time-outs is None."""

    cores: int
    reserved: bool  # one of the cores is the launching thread's alone
    loaded: bool
    requests: int
    timeouts: int
    median_ms: float | None
    p99_ms: float | None
    tokenising_ms: float | None  # the median from arrival until the tokens were handed on
    waiting_share: float | None  # of the time, the launching thread could run but had no core
    background: float  # long prompts answered a second


@dataclass
class Pair:
    """Two ranks in step. Rank 0 always has a core to itself."""

    rivals: int
    steps: int
    step_ms: float  # the median
    collectives: int
    collective_ms: float  # the median of one, on rank 0
    collective_p99_ms: float
    inside_ms: list[float]  # for each rank: the mean time of a step spent in collectives
    early_ms: list[float]  # and the part of it before the other rank had arrived
    waiting_share: list[float | None]


@dataclass
class Serving:
    plan: Plan
    dtype: str = ""
    long_tokens: int = 0  # of a background prompt
    long_ms: float = 0.0  # to tokenise it, on an idle machine
    points: list[Point] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return not self.failure

    @property
    def load(self) -> float:
        """The cores that tokenising the background would keep busy."""
        return self.plan.clients * self.long_ms / 1e3 / self.plan.interval

    @property
    def ample(self) -> Point | None:
        """The point that the others are compared with: under load, the most cores, all shared."""
        shared = [point for point in self.points if point.loaded and not point.reserved]
        return max(shared, key=lambda point: point.cores, default=None)


def percentile(values: Sequence[float], percent: int) -> float:
    """By nearest rank, so that it is one of the values, which may be infinite."""
    return sorted(values)[max(math.ceil(len(values) * percent / 100) - 1, 0)]
