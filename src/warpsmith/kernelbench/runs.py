"""The run folder: the only link between generating, judging and scoring.

    run.json                                        the format and the level
    problems/level<L>/<id>_<Name>.py                the problems of this run
    level_<L>_problem_<P>_sample_<S>_kernel.py      solutions, as in KernelBench
    verdicts/<protocol>/<that name>.json            one for each judged solution
    eval_results.json, baseline_time_*.json         KernelBench's files, made from the verdicts

As in KernelBench, a folder holds one level. Each file is written aside and renamed, so a kill
loses only the work in hand, and shards merge by copying their folders over one another.
"""

import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from warpsmith.base import cache, files
from warpsmith.base.errors import InputError
from warpsmith.kernelbench import problems as problem_files
from warpsmith.kernelbench.problems import Problem
from warpsmith.kernelbench.verdict import Protocol, Rules, Stats, Verdict, describe
from warpsmith.report.record import from_data, to_data

FORMAT = 1
RESULTS = "eval_results.json"
BASELINES = {
    "eager": "baseline_time_torch.json",
    "torch_compile": "baseline_time_torch_compile_inductor_default.json",
}
_SOLUTION = re.compile(r"level_(\d+)_problem_(0|[1-9]\d*)_sample_(0|[1-9]\d*)_kernel\.py")
Key = tuple[int, int]  # a problem's id and a sample's


def write_json(path: Path, data: Any) -> None:
    files.write_text(path, json.dumps(to_data(data), indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """One of the project's own files, in this version's format."""
    try:
        data = json.loads(problem_files.read_source(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON ({error}): delete it to have it made again") from None
    if (found := data.get("format") if isinstance(data, dict) else None) != FORMAT:
        raise InputError(f"{path} has format {found}, and this warpsmith reads format {FORMAT}")
    return data


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    level: int

    @classmethod
    def open(cls, path: Path, level: int | None = None) -> "Run":
        """Without `level`, it is read from run.json or the solutions' names. Writes nothing."""
        levels = {int(m[1]) for m in _solutions(path)}
        if (path / "run.json").exists():
            levels = {from_data(int, read_json(path / "run.json").get("level"), "run.json's level")}
        if level is not None and levels and level not in levels:
            raise InputError(f"{path} holds level {min(levels)}: give level {level} its own folder")
        if level is None and not levels:
            raise InputError(f"{path} is not a run folder: it has no run.json and no solutions")
        if level is None and len(levels) > 1:
            raise InputError(f"{path} has solutions of several levels: choose one with --level")
        return cls(path, min(levels) if level is None else level)

    def add_problems(self, problems: Iterable[Problem]) -> None:
        """Make the folder if need be, and keep a copy of each problem in it."""
        if not (self.path / "run.json").exists():  # `export` would replace another tool's results
            for name in (RESULTS, *BASELINES.values()):
                if (file := self.path / name).is_file():
                    files.write_text(self.path / "earlier" / name, problem_files.read_source(file))
        write_json(self.path / "run.json", {"format": FORMAT, "level": self.level})
        kept = {problem.id: problem for problem in self.problems()}
        for problem in problems:
            if (old := kept.get(problem.id)) is None:
                files.write_text(self._problems / problem.name, problem.code)
            elif old.code.splitlines() != problem.code.splitlines():
                raise InputError(
                    f"{self._problems / old.name} differs from the problem given now: "
                    "delete it, or use another run folder"
                )

    def problems(self) -> list[Problem]:
        """Those that a score is a share of."""
        held = any(self._problems.glob("*.py"))
        return problem_files.load(self._problems, self.level) if held else []

    def solution_path(self, problem: int, sample: int) -> Path:
        return self.path / f"level_{self.level}_problem_{problem}_sample_{sample}_kernel.py"

    def solutions(self) -> list[Key]:
        found = _solutions(self.path)
        return sorted((int(m[2]), int(m[3])) for m in found if int(m[1]) == self.level)

    def solution(self, problem: int, sample: int) -> str:
        return self.solution_path(problem, sample).read_text("utf-8", errors="replace")

    def save_solution(self, problem: int, sample: int, code: str) -> None:
        files.write_text(self.solution_path(problem, sample), code)

    def save_verdict(
        self, problem: Problem, sample: int, code: str, rules: Rules, verdict: Verdict
    ) -> None:
        """`code` is the solution that was judged. The verdict counts while the file holds it.

        A GPU's verdict on the same code gives way only to another GPU's.
        """
        path = self._verdict_path(problem.id, sample, rules.protocol)
        old = _read_verdict(path, problem, code) if verdict.device == "cpu" else None
        if old and old[1].from_gpu:
            return
        record = {"format": FORMAT, "judged": _digest(problem, code), "rules": rules}
        write_json(path, {**record, "verdict": verdict})

    def drop_verdict(self, problem: int, sample: int, protocol: Protocol) -> None:
        self._verdict_path(problem, sample, protocol).unlink(missing_ok=True)

    def judged(self, protocol: Protocol) -> dict[Key, tuple[Rules, Verdict]]:
        """Each verdict that is about the present files, with the rules that it was given under."""
        problems, found = {problem.id: problem for problem in self.problems()}, {}
        for key in self.solutions():
            path = self._verdict_path(*key, protocol)
            if key[0] in problems and (
                known := _read_verdict(path, problems[key[0]], self.solution(*key))
            ):
                found[key] = known
        return found

    def verdicts(self, protocol: Protocol) -> dict[Key, Verdict]:
        return {key: verdict for key, (_, verdict) in self.judged(protocol).items()}

    def export(self, protocol: Protocol) -> None:
        """Write KernelBench's own files from this protocol's verdicts."""
        names = {problem.id: problem.name for problem in self.problems()}
        judged = self.judged(protocol)
        results: dict[str, list[dict[str, Any]]] = {}
        for (problem, sample), (rules, verdict) in judged.items():
            results.setdefault(str(problem), []).append(_entry(sample, rules, verdict))
        write_json(self.path / RESULTS, results)
        for peer, file in BASELINES.items():
            times = {
                names[problem]: _stats(getattr(verdict, peer), verdict)
                for (problem, _), (_, verdict) in reversed(judged.items())
                if getattr(verdict, peer)
            }
            if times:
                write_json(self.path / file, {f"level{self.level}": dict(sorted(times.items()))})
            else:
                (self.path / file).unlink(missing_ok=True)

    @property
    def _problems(self) -> Path:
        return self.path / "problems" / f"level{self.level}"

    def _verdict_path(self, problem: int, sample: int, protocol: Protocol) -> Path:
        name = self.solution_path(problem, sample).with_suffix(".json").name
        return self.path / "verdicts" / protocol / name


def _solutions(folder: Path) -> list[re.Match[str]]:
    files = (path for path in folder.glob("level_*.py") if path.is_file())
    return [match for path in files if (match := _SOLUTION.fullmatch(path.name))]


def _digest(problem: Problem, code: str) -> str:
    return cache.digest(*("\n".join(text.splitlines()) for text in (problem.code, code)))


def _read_verdict(path: Path, problem: Problem, code: str) -> tuple[Rules, Verdict] | None:
    """None unless there is one on this code."""
    if not path.exists() or (data := read_json(path)).get("judged") != _digest(problem, code):
        return None
    rules = from_data(Rules, data.get("rules"), f"{path}: rules")
    return rules, from_data(Verdict, data.get("verdict"), f"{path}: verdict")


def _entry(sample: int, rules: Rules, verdict: Verdict) -> dict[str, Any]:
    stats = _stats(verdict.runtime, verdict)
    ours = {"protocol": describe(rules), "reason": verdict.reason, "hardware": verdict.device}
    sizes = {"sizes": verdict.sizes} if verdict.sizes else {}
    return {
        "sample_id": sample,
        "compiled": verdict.compiled,
        "correctness": verdict.correct,
        "metadata": {**verdict.metadata, **ours, **sizes},
        "runtime": stats.get("mean", -1.0),
        "runtime_stats": stats,
    }


def _stats(stats: Stats | None, verdict: Verdict) -> dict[str, Any]:
    """KernelBench keeps three digits."""
    if stats is None:
        return {}
    times = {name: float(f"{getattr(stats, name):.3g}") for name in ("mean", "std", "min", "max")}
    return {**times, "num_trials": stats.num_trials, "hardware": verdict.device}
