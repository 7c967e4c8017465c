"""One sample's turns: all that was asked, answered and judged, and all that resuming needs."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from warpsmith.kernelbench import runs
from warpsmith.kernelbench.endpoint import Reply
from warpsmith.kernelbench.runs import Run
from warpsmith.kernelbench.verdict import Rules, Verdict
from warpsmith.report.record import from_data

FOLDER = "transcripts"


@dataclass(frozen=True)
class Profile:
    """What `profile` found in a correct solution."""

    findings: tuple[str, ...] = ()
    step_ms: float | None = None
    failure: str | None = None


@dataclass
class Turn:
    code: str  # empty if the reply held none
    # A solution that was given, and not asked for, has none of these four.
    endpoint: str | None = None
    model: str | None = None
    prompt: list[dict[str, str]] = field(default_factory=list)
    reply: Reply | None = None
    rules: Rules | None = None
    verdict: Verdict | None = None
    profile: Profile | None = None

    @property
    def judged(self) -> bool:
        return self.verdict is not None and self.verdict.judged

    @property
    def correct(self) -> bool:
        return bool(self.verdict)

    def holds(self, code: str) -> bool:
        """Copying a folder between systems can change its line endings."""
        return self.code.splitlines() == code.splitlines()


@dataclass
class Transcript:
    problem: str  # a digest of its code
    turns: list[Turn] = field(default_factory=list)

    @property
    def replies(self) -> list[Reply]:
        return [turn.reply for turn in self.turns if turn.reply]

    def best(self) -> Turn | None:
        """The fastest correct turn. Failing that, the one most likely to be of use."""
        if correct := [turn for turn in self.turns if turn.correct]:
            return min(correct, key=_cost)
        return max(reversed(self.turns), key=_promise, default=None)


def _cost(turn: Turn) -> tuple[float, float]:
    """The judge times on a GPU only. Elsewhere the profile's time decides."""
    runtime = None if turn.verdict is None else turn.verdict.runtime
    step_ms = turn.profile.step_ms if turn.profile else None
    return runtime.mean if runtime else math.inf, step_ms or math.inf


def _promise(turn: Turn) -> tuple[bool, bool, bool]:
    return bool(turn.code), not turn.judged, turn.verdict is not None and turn.verdict.compiled


def path(run: Run, problem: int, sample: int) -> Path:
    name = run.solution_path(problem, sample).name.removesuffix("_kernel.py")
    return run.path / FOLDER / f"{name}.json"


def read(file: Path) -> Transcript:
    return from_data(Transcript, runs.read_json(file), str(file))


def write(file: Path, transcript: Transcript) -> None:
    runs.write_json(file, {"format": runs.FORMAT, **vars(transcript)})


def tokens(run: Run) -> int:
    """All that the folder's replies have cost."""
    files = (run.path / FOLDER).glob("level_*.json")
    return sum(reply.tokens for file in files for reply in read(file).replies)
