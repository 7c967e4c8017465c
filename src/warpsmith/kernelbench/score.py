"""Scores: `fast_p`, pass@k and geometric means, for each level and for all of them."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.console import Group, RenderableType

from warpsmith.base.errors import InputError
from warpsmith.kernelbench.results import Entry, Outcome, Results
from warpsmith.report import record, terminal

PEERS = {"eager": "eager", "torch_compile": "torch.compile"}
THRESHOLDS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)  # those that KernelBench prints
_DRAWS = (1, 5, 10, 100)


@dataclass
class Speed:
    """Against one peer."""

    fast_p: dict[str, float]
    fast_1_at_k: dict[str, float]
    geometric_mean: float | None  # of `speedups`
    speedups: list[float]  # of the problems that are correct and timed, in rising order


@dataclass
class Score:
    """Of a group of problems. All but the figures at k are of each problem's first sample."""

    name: str
    protocol: str
    without_defective: bool
    problems: int
    samples: int
    compiled: int
    correct: int
    reasons: dict[str, int]
    pass_at_k: dict[str, float]
    speed: dict[str, Speed]  # a peer that was never timed is left out
    own_share: float | None  # the mean, over correct solutions


@dataclass
class ScoreReport:
    protocol: str
    devices: list[str]
    scores: list[Score]
    defective: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        return record.to_json(self)

    def __rich__(self) -> RenderableType:
        return _render(self)


@dataclass
class _Problem:
    level: int
    defective: bool
    samples: list[Outcome | None]  # as many as its level has


def at_least_one(n: int, good: int, k: int) -> float:
    """The chance that k of n samples, drawn without replacement, hold a good one."""
    return 1 - math.comb(n - good, k) / math.comb(n, k)


def fast_p(speedups: Sequence[float], problems: int, p: float) -> float:
    return sum(speedup > p for speedup in speedups) / problems


def score(
    results: Results, thresholds: Sequence[float] = THRESHOLDS, draws: Sequence[int] = ()
) -> ScoreReport:
    """`draws` are the values of k. A missing result is a failure."""
    problems = _aligned(results)
    fewest = min(len(problem.samples) for problem in problems)
    if wrong := [k for k in draws if not 1 <= k <= fewest]:
        raise InputError(f"k is from 1 to the number of samples, {fewest}, not {wrong[0]}")
    if bad := [p for p in thresholds if not 0 <= p < math.inf]:
        raise InputError(f"p is a finite number, 0 or more, not {bad[0]}")
    levels = sorted({problem.level for problem in problems})
    groups = {f"level {level}": [it for it in problems if it.level == level] for level in levels}
    if len(levels) > 1:
        groups["all"] = problems
    outcomes = [it for problem in problems for it in problem.samples if it]
    peers = [peer for peer in PEERS if any(it.speedup(peer) for it in outcomes)]
    scores = []
    for name, group in groups.items():
        sound = [problem for problem in group if not problem.defective]
        for part in [group] + [sound] * (0 < len(sound) < len(group)):
            label = name, results.protocol, part is sound
            scores.append(_score(label, part, peers, sorted(set(thresholds)), draws))
    defective = {
        f"{level}/{number}": sorted(entry.defects)
        for (level, number), entry in sorted(results.problems.items())
        if entry.defects
    }
    devices = sorted({it.device for it in outcomes if it.device})
    notes = results.notes + _notes(list(results.problems.values()), outcomes, peers)
    return ScoreReport(results.protocol, devices, scores, defective, notes)


def _aligned(results: Results) -> list[_Problem]:
    ids: dict[int, set[int]] = {}
    for (level, _), entry in results.problems.items():
        ids.setdefault(level, set()).update(entry.samples)
    return [
        _Problem(level, bool(entry.defects), [entry.samples.get(at) for at in sorted(ids[level])])
        for (level, _), entry in results.problems.items()
    ]


def _score(
    label: tuple[str, str, bool],
    problems: list[_Problem],
    peers: list[str],
    thresholds: list[float],
    draws: Sequence[int],
) -> Score:
    samples = min(len(problem.samples) for problem in problems)
    ks = sorted(set(draws) or {k for k in (*_DRAWS, samples) if k <= samples})

    def at_k(peer: str | None) -> dict[str, float]:
        counts = [
            (len(problem.samples), sum(_counts(it, peer) for it in problem.samples))
            for problem in problems
        ]
        return {str(k): statistics.fmean(at_least_one(*it, k) for it in counts) for k in ks}

    firsts = [first for problem in problems if (first := problem.samples[0])]
    speed = {}
    for peer in peers:
        ratios = sorted(filter(None, (it.speedup(peer) for it in firsts)))
        shares = {f"{p:g}": fast_p(ratios, len(problems), p) for p in thresholds}
        mean = statistics.geometric_mean(ratios) if ratios else None
        speed[peer] = Speed(shares, at_k(peer), mean, ratios)
    reasons = Counter(it.reason for it in firsts) + Counter(missing=len(problems) - len(firsts))
    own = [it.own_share for it in firsts if it.correct and it.own_share is not None]
    return Score(
        *label,
        problems=len(problems),
        samples=samples,
        compiled=sum(it.compiled for it in firsts),
        correct=sum(it.correct for it in firsts),
        reasons=dict(reasons.most_common()),
        pass_at_k=at_k(None),
        speed=speed,
        own_share=statistics.fmean(own) if own else None,
    )


def _counts(outcome: Outcome | None, peer: str | None) -> bool:
    """Whether it is correct, and faster than the peer if there is one."""
    if outcome is None:
        return False
    return outcome.correct if peer is None else (outcome.speedup(peer) or 0) > 1


def _notes(entries: list[Entry], outcomes: list[Outcome], peers: list[str]) -> list[str]:
    correct = [it for it in outcomes if it.correct]
    timed = [it for it in correct if it.ms]
    counted = {
        "Problems with no solution, which count as failures": sum(not it.samples for it in entries),
        "Solutions that were not or could not be judged, which count as failures": sum(
            outcome is None for entry in entries for outcome in entry.samples.values()
        ),
        "Solutions judged at shrunken sizes, whose times are not KernelBench's": sum(
            it.shrunk for it in outcomes
        ),
    }
    for peer in peers:
        words = f"Correct solutions with no time beside {PEERS[peer]}, which fail its fast_p"
        counted[words] = sum(not it.speedup(peer) for it in correct)
    notes = [f"{words}: {count}." for words, count in counted.items() if count]
    if correct and not timed:
        notes.append("There is no GPU timing, so there is no fast_p and no geometric mean.")
    for peer in PEERS:
        if timed and peer not in peers:
            flag = peer.replace("_", "-")
            notes.append(f"There are no times of {PEERS[peer]}: --{flag} takes a baseline file.")
    if len({it.device for it in timed if it.device}) > 1:
        notes.append("The times are of more than one kind of GPU.")
    return notes


def title(it: Score) -> str:
    return it.name + ", without defective" * it.without_defective


def _render(report: ScoreReport) -> RenderableType:
    heading = f"Protocol: {report.protocol}. Device: {', '.join(report.devices) or 'not named'}."
    parts: list[RenderableType] = [terminal.text(heading, "bold"), ""]
    parts += [_table(report.scores, [_correctness(it) for it in report.scores]), ""]
    for peer in report.scores[0].speed:
        rows = [_speed(it.speed[peer], it.samples) for it in report.scores]
        parts += [terminal.text(f"Against {PEERS[peer]}", "bold"), _table(report.scores, rows), ""]
    whole = [it for it in report.scores if not it.without_defective][-1]
    lines = []
    if failures := [f"{why} {count}" for why, count in whole.reasons.items() if why != "correct"]:
        lines.append(f"Failures: {', '.join(failures)}.")
    lines += [
        f"Problem {name} is defective: {'; '.join(it)}" for name, it in report.defective.items()
    ]
    return Group(*parts, *map(terminal.text, lines + report.notes))


def _correctness(it: Score) -> dict[str, str]:
    row = {name: str(getattr(it, name)) for name in ("problems", "compiled", "correct")}
    row |= {f"pass@{k}": f"{share:.1%}" for k, share in it.pass_at_k.items()}
    return row | ({} if it.own_share is None else {"in own kernels": f"{it.own_share:.0%}"})


def _speed(speed: Speed, samples: int) -> dict[str, str]:
    row = {f"fast_{p}": f"{share:.1%}" for p, share in speed.fast_p.items()}
    if samples > 1:
        k, share = list(speed.fast_1_at_k.items())[-1]
        row[f"fast_1@{k}"] = f"{share:.1%}"
    if speed.geometric_mean:
        row["geometric mean"] = f"{speed.geometric_mean:.2f}x of {len(speed.speedups)}"
    return row


def _table(scores: list[Score], rows: list[dict[str, str]]) -> RenderableType:
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = ([title(it), *(row.get(name, "-") for name in names)] for it, row in zip(scores, rows))
    return terminal.table(["", *names], cells, right=names)
