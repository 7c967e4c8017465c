"""What the study of the ladders found. Reading these needs no PyTorch."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

NAME = "ladders"
PATHS = ("forward", "input gradient", "weight gradient")
STEP, SHALLOW = "training step", "shallow network"
# What `warpsmith bench` takes, and the ladders that each name stands for.
PARTS = {
    NAME: (*PATHS, STEP, SHALLOW),
    "depthwise_ladder": (*PATHS, STEP),
    "shallow_ladder": (SHALLOW,),
}
NAIVE = "naive"
Kind = Literal["rung", "peer", "generated"]  # hand-written here, PyTorch's, or warpsmith's

# What is compared, the ladders whose times add up to it, their last rung, and the paper's figure.
_CLAIMS = (
    ("depthwise convolution, all three paths", PATHS, "warp-tiled", 3.26, "arXiv 2604.25422"),
    ("training step with that layer", (STEP,), "warp-tiled", 1.29, "arXiv 2604.25422"),
    ("shallow network, one epoch", (SHALLOW,), "fused", 1.41, "arXiv 2606.30497"),
)


@dataclass
class Rung:
    """One contender on one ladder."""

    name: str
    kind: Kind = "rung"
    failure: str | None = None
    skipped: str | None = None  # why it was not measured
    verified: bool | None = None  # None if it was not checked
    verdict: str | None = None
    note: str | None = None
    kernels: list[str] | None = None  # for warpsmith: the emitter of each kernel that ran
    ms: float | None = None
    spread: float | None = None  # the interquartile range, as a fraction of `ms`
    gigabytes_a_second: float | None = None  # counting each operand and result once
    speedup: float | None = None  # over the naive rung

    @property
    def status(self) -> str:
        checked = {True: "verified", False: "disagrees", None: "not checked"}[self.verified]
        return "failed" if self.failure else "not measured" if self.skipped else checked


@dataclass
class Ladder:
    name: str
    title: str = ""
    rungs: list[Rung] = field(default_factory=list)
    failure: str | None = None

    @property
    def passed(self) -> bool:
        ours = [rung for rung in self.rungs if rung.kind != "peer"]
        return not self.failure and all(not r.failure and r.verified is not False for r in ours)

    def ms(self, name: str) -> float | None:
        return next((rung.ms for rung in self.rungs if rung.name == name), None)


@dataclass
class Ratio:
    """The naive rung's time over the last rung's, here and as a paper reports it."""

    what: str
    rung: str
    measured: float | None
    paper: float
    source: str


@dataclass
class Study:
    ladders: list[Ladder] = field(default_factory=list)
    ratios: list[Ratio] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(ladder.passed for ladder in self.ladders)

    @staticmethod
    def of(ladders: Iterable[Ladder]) -> "Study":
        """A later ladder replaces an earlier one of its name."""
        found = {ladder.name: ladder for ladder in ladders}

        def total(names: Iterable[str], rung: str) -> float | None:
            times = [found[name].ms(rung) if name in found else None for name in names]
            return sum(filter(None, times)) if all(times) else None

        ratios = []
        for what, names, rung, paper, source in _CLAIMS:
            if found.keys() & names:
                slow, fast = total(names, NAIVE), total(names, rung)
                ratios.append(
                    Ratio(what, rung, slow / fast if slow and fast else None, paper, source)
                )
        return Study([found[name] for name in PARTS[NAME] if name in found], ratios)
