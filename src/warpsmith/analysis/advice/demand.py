"""What one step of a program asks of any device. Every framework's counts take this form."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

Kind = Literal["product", "convolution", "attention", "other"]


@dataclass(frozen=True)
class Step:
    """An operation, or a fused kernel. Equal ones may share an entry."""

    name: str  # without a framework's prefix, as in "addmm"
    kind: Kind
    dtype: str  # of its arithmetic, as in "bfloat16" or "tf32"
    operations: float  # a multiply-add counts as two
    bytes: float  # the least that it reads and writes
    launches: int = 1
    count: int = 1
    style: str = ""  # its row in costs.json; by default that of its kind
    elements: float = 0  # of a product's result, or else of its largest tensor; 0 if not known
    tensors: int = 0  # that the host handles one by one, as in an optimiser's lists
    autograd: str = ""  # "forward" where it is recorded for a gradient, or "backward"


def merged(steps: Iterable[Step]) -> tuple[Step, ...]:
    """With one entry for those that differ only in their counts."""
    counts = Counter[Step]()
    for step in steps:
        counts[step if step.count == 1 else replace(step, count=1)] += step.count
    return tuple(replace(step, count=count) for step, count in counts.items())


@dataclass(frozen=True)
class Memory:
    """Bytes held at the step's peak, by what they hold."""

    weights: int
    inputs: int = 0
    activations: int = 0
    gradients: int = 0
    optimizer: int = 0
    workspace: int = 0  # what the scratch memory of cuBLAS and cuDNN adds to the peak

    @property
    def peak(self) -> int:
        held = self.weights + self.inputs + self.activations + self.gradients + self.optimizer
        return held + self.workspace


@dataclass(frozen=True)
class Demand:
    steps: tuple[Step, ...]
    memory: Memory


@dataclass
class Workload:
    """A program as it is written, and as it would run once fused."""

    name: str
    training: bool
    batch: int | None  # of the example; None where it has no batch to vary
    plain: Demand
    fused: Demand
    # The same two for another batch, or None if the program refuses that size.
    at_batch: Callable[[int], "tuple[Demand, Demand] | None"] = lambda batch: None
    notes: list[str] = field(default_factory=list)
    plain_at: Callable[[int], Demand | None] | None = None  # where the first alone is cheaper
    given: str = ""  # the dtypes and shapes that were counted, in words
