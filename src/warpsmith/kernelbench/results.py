"""What a score is made of: a run's verdicts, or KernelBench's own result files."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from warpsmith.base.errors import InputError
from warpsmith.kernelbench import problems as problem_files
from warpsmith.kernelbench.runs import BASELINES, RESULTS, Run
from warpsmith.kernelbench.verdict import PROTOCOLS, Protocol, Verdict, describe
from warpsmith.report.record import from_data

UPSTREAM = "upstream"  # the protocol of results that name none: KernelBench's own evaluator
_NUMBER = re.compile(r"[0-9]{1,9}")


@dataclass
class Outcome:
    compiled: bool
    correct: bool
    reason: str
    ms: float | None = None
    device: str | None = None
    peers: dict[str, float] = field(default_factory=dict)  # milliseconds, by BASELINES' names
    own_share: float | None = None
    shrunk: bool = False

    def speedup(self, peer: str) -> float | None:
        if self.correct and self.ms and peer in self.peers:
            return self.peers[peer] / self.ms
        return None


@dataclass
class Entry:
    """One problem. A sample that is None has a solution and no verdict."""

    samples: dict[int, Outcome | None] = field(default_factory=dict)
    defects: set[str] = field(default_factory=set)


@dataclass
class Results:
    protocol: str
    problems: dict[tuple[int, int], Entry] = field(default_factory=dict)  # by level and id
    notes: list[str] = field(default_factory=list)

    def entry(self, level: int, problem: int) -> Entry:
        return self.problems.setdefault((level, problem), Entry())


def read(
    paths: Sequence[Path],
    *,
    protocol: str | None = None,
    level: int | None = None,
    source: str | None = None,
    baselines: Mapping[str, Path] | None = None,
) -> Results:
    """Merge run folders and result files: shards of one level, or several levels.

    `source` holds the problems that a score is a share of. The times in `baselines` replace those
    that were taken beside the solutions.
    """
    if protocol not in (None, *PROTOCOLS):
        raise InputError(f"the protocol is one of {', '.join(PROTOCOLS)}, not {protocol!r}")
    parts = [_read_one(path, protocol, level, source, baselines or {}) for path in paths]
    whole = Results(parts[0].protocol)
    for path, part in zip(paths, parts):
        if part.protocol != whole.protocol:
            raise InputError(
                f"{paths[0]} was judged under the protocol '{whole.protocol}' and {path} under "
                f"'{part.protocol}': one score cannot hold both"
            )
        whole.notes += [note for note in part.notes if note not in whole.notes]
        for key, entry in part.problems.items():
            _merge(whole.entry(*key), entry, f"{path}: problem {key[1]} of level {key[0]}")
    return whole


def _merge(into: Entry, entry: Entry, where: str) -> None:
    into.defects |= entry.defects
    for sample, outcome in entry.samples.items():
        known = into.samples.get(sample)
        if known and outcome and known != outcome:
            raise InputError(
                f"{where} has another result for sample {sample} in an earlier folder: "
                "score different runs one at a time"
            )
        into.samples[sample] = known or outcome


def _read_one(
    path: Path,
    protocol: str | None,
    level: int | None,
    source: str | None,
    baselines: Mapping[str, Path],
) -> Results:
    if not path.exists():
        raise InputError(f"there is no {path}")
    folder = path if path.is_dir() else path.parent
    file = path / RESULTS if path.is_dir() else path
    ours = path.is_dir() and (path / "verdicts").is_dir()
    if not ours and not file.is_file():
        raise InputError(f"{path} has no verdicts and no {RESULTS}: run `kernelbench eval` on it")
    try:
        run = Run.open(folder, level)
    except InputError:
        if level is None and not any(folder.glob("level_*.py")) and not ours:
            raise InputError(f"{file} does not say which level it is of: give --level") from None
        raise
    results = _from_verdicts(run, protocol) if ours else _from_file(file, run.level, protocol)
    beside = {peer: folder / name for peer, name in BASELINES.items() if not ours}
    files = {**{peer: it for peer, it in beside.items() if it.is_file()}, **baselines}
    for file in baselines.values():
        _refuse_shrunken(results, file)
    timed = {
        number for peer, it in files.items() for number in _apply(results, run.level, peer, it)
    }
    listed = problem_files.load(source, run.level) if source else run.problems()
    known = {problem.id for problem in listed}
    if listed and (stray := [number for _, number in results.problems if number not in known]):
        raise InputError(f"{path} has a result for problem {stray[0]}, which is not in the suite")
    if not listed:
        which = "the results and the baselines" if timed else "the results"
        results.notes.append(f"The problems counted are those in {which}; --problems names all.")
    for number in known or timed:
        results.entry(run.level, number)
    return results


def _from_verdicts(run: Run, asked: str | None) -> Results:
    protocols: list[Protocol] = [name for name in PROTOCOLS if asked in (None, name)]
    judged = next(filter(None, map(run.judged, protocols)), None)
    if judged is None:
        raise InputError(
            f"{run.path} has no {' or '.join(protocols)} verdict on its present solutions: "
            "run `kernelbench eval` on it"
        )
    names = sorted({describe(rules) for rules, _ in judged.values()})
    if len(names) > 1:
        raise InputError(
            f"{run.path} was judged partly as '{names[0]}' and partly as '{names[1]}': "
            "run `kernelbench eval` on all of it"
        )
    results = Results(names[0])
    kept = {problem.id for problem in run.problems()}
    for problem, sample in run.solutions():
        if problem in kept:
            results.entry(run.level, problem).samples[sample] = None
    for (problem, sample), (_, verdict) in judged.items():
        entry = results.entry(run.level, problem)
        entry.samples[sample] = _outcome(verdict) if verdict.judged else None
        entry.defects.update(verdict.defects)
    return results


def _outcome(verdict: Verdict) -> Outcome:
    return Outcome(
        verdict.compiled,
        verdict.correct,
        verdict.reason,
        verdict.runtime.mean if verdict.runtime else None,
        verdict.device,
        {peer: stats.mean for peer in BASELINES if (stats := getattr(verdict, peer))},
        verdict.own_share,
        bool(verdict.sizes),
    )


@dataclass
class _Row:
    """Of KernelBench's eval_results.json."""

    sample_id: int
    compiled: bool
    correctness: bool
    runtime: float | None = None
    metadata: dict[str, Any] | None = None
    runtime_stats: dict[str, Any] | None = None


def _from_file(file: Path, level: int, asked: str | None) -> Results:
    results, protocols = Results(UPSTREAM), set()
    for key, rows in _load(file).items():
        if not _NUMBER.fullmatch(key):
            raise InputError(f"{file} is not KernelBench's results: {key!r:.60} is no problem's id")
        samples = results.entry(level, int(key)).samples
        listed = [rows] if isinstance(rows, dict) else rows  # early versions kept one sample
        for row in from_data(list[_Row], listed, f"{file}: problem {key}"):
            if row.sample_id in samples:
                raise InputError(f"{file}: problem {key} has sample {row.sample_id} twice")
            said = {**(row.runtime_stats or {}), **(row.metadata or {})}
            protocols.add(str(said.get("protocol", UPSTREAM)))
            correct = row.compiled and row.correctness
            reason = "correct" if correct else "incorrect" if row.compiled else "compile_error"
            device = str(said["hardware"]) if said.get("hardware") else None
            reason, shrunk = str(said.get("reason", reason)), bool(said.get("sizes"))
            samples[row.sample_id] = Outcome(
                row.compiled, correct, reason, _time(row.runtime), device, shrunk=shrunk
            )
    if not protocols:
        raise InputError(f"{file} holds no results")
    if len(protocols) > 1:
        raise InputError(f"{file} mixes the protocols {' and '.join(sorted(protocols))}")
    if asked and min(protocols).partition(",")[0] != asked:
        raise InputError(f"{file} was judged under the protocol '{min(protocols)}', not '{asked}'")
    return dataclasses.replace(results, protocol=min(protocols))


@dataclass
class _Baseline:
    mean: float | None
    hardware: str | None = None


def _refuse_shrunken(results: Results, baseline: Path) -> None:
    for (_, problem), entry in results.problems.items():
        if any(outcome and outcome.shrunk for outcome in entry.samples.values()):
            raise InputError(f"problem {problem} was shrunk, so the times in {baseline} do not fit")


def _apply(results: Results, level: int, peer: str, file: Path) -> list[int]:
    """Take a peer's times from a file. Returns the ids of the problems that it lists."""
    data, name = _load(file), f"level{level}"
    if name not in data:
        raise InputError(f"{file} has no {name!r}, so it is not a baseline for this level")
    times: dict[int, _Baseline] = {}
    for key, row in from_data(dict[str, _Baseline | None], data[name], f"{file}: {name}").items():
        number = key.partition("_")[0]
        if not _NUMBER.fullmatch(number) or int(number) in times:
            raise InputError(f"{file}: {key!r:.60} does not start with an id of its own, as in 1_")
        times[int(number)] = row or _Baseline(None)
    others = set()
    for (_, problem), entry in results.problems.items():
        baseline = times.get(problem, _Baseline(None))
        for outcome in filter(None, entry.samples.values()):
            outcome.peers.pop(peer, None)
            if (ms := _time(baseline.mean)) and outcome.ms:
                outcome.peers[peer] = ms
                if baseline.hardware and outcome.device not in (None, baseline.hardware):
                    others.add(baseline.hardware)
    if others:
        results.notes.append(
            f"The times in {file.name} are of another GPU ({', '.join(sorted(others))}), "
            "so speed-ups over them compare machines too."
        )
    return list(times)


def _time(ms: float | None) -> float | None:
    return ms if ms is not None and 0 < ms < math.inf else None


def _load(file: Path) -> dict[str, Any]:
    def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise ValueError(f"it gives {key!r:.60} two values")
            found[key] = value
        return found

    try:
        data = json.loads(file.read_bytes(), object_pairs_hook=once)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {file} as JSON: {error}") from None
    if not isinstance(data, dict):
        raise InputError(f"{file} is not one of KernelBench's files: it holds no JSON object")
    return data
