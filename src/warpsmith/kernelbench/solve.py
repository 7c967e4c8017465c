"""Filling a run folder with the compiler's solutions.

Each problem gets a few plans. On a GPU they race, and the fastest that the judge accepts stays.
`solved/` holds them all, so a second run does only the rest.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from warpsmith.base import cache
from warpsmith.base.errors import InputError
from warpsmith.compiler.version import compiler_version
from warpsmith.kernelbench import evaluate, judge, runs
from warpsmith.kernelbench.problems import Problem
from warpsmith.kernelbench.solver import PYTORCH, UNTRACED, Candidate, How
from warpsmith.kernelbench.verdict import Rules, Verdict
from warpsmith.report.record import from_data, to_data


@dataclass
class Rejection:
    rules: Rules
    verdict: Verdict


@dataclass
class Solved:
    problem: int
    name: str
    terms: str  # a digest of all that the plans depend on
    device: str
    plans: list[Candidate]  # the best first
    failure: str = ""  # why there are none
    verdict: str | None = None  # the judge's reason, for the chosen one
    rejected: dict[str, Rejection] = field(default_factory=dict)  # by the plan's name

    @property
    def chosen(self) -> Candidate | None:
        return next((plan for plan in self.plans if not plan.failure), None)


@dataclass(frozen=True)
class Solver:
    run: runs.Run
    rules: Rules
    how: How
    sample: int = 0
    jobs: int | None = None
    progress: Callable[[str], None] = lambda line: None

    def solve(
        self, problems: Sequence[Problem], judged: bool, again: bool, deadline: float | None = None
    ) -> list[Solved]:
        """At `deadline` it ends the work in hand, and leaves that and the rest to a later call."""
        device = judge.device_of(self.rules)
        found = {p.id: old for p in problems if (old := self._earlier(p.id))}
        for problem in problems:
            self._refuse_to_replace(problem, found.get(problem.id))
        self.run.add_problems(problems)
        for old in found.values():
            if again:
                self._outdate(old, device)
            if judged:
                self._reprieve(old, device)
        todo = [p for p in problems if not self._stands(p, found.get(p.id), device)]
        self.progress(f"{len(todo)} of {len(problems)} problems to compile")
        jobs = self.jobs or evaluate.usual_jobs(device != "cpu")
        at_once = judged and min(jobs, len(todo)) > 1

        def one(problem: Problem) -> Solved:
            old = found.get(problem.id)
            solved = _unless_a_loss(self._compile(problem), old)
            self._save(solved, old)
            if old and old.plans and not solved.plans:
                self.progress(f"{problem.name} could not be compiled, and keeps its old solution")
            found[problem.id] = solved
            if at_once:  # the GPU judges this one while the cores compile others
                self._judge_beside_others(problem, solved)
            return solved

        try:
            for count, (problem, solved) in enumerate(evaluate.each(one, todo, jobs, deadline), 1):
                outcome = solved.chosen.name if solved.chosen else "no solution"
                said = f", {solved.verdict}" if solved.verdict else ""
                self.progress(f"{count}/{len(todo)} {problem.name}: {outcome}{said}")
        except TimeoutError:
            self.progress(evaluate.stopped(again))
            if at_once:
                self.run.export(self.rules.protocol)
        listed = [found[problem.id] for problem in problems if problem.id in found]
        for solved in listed:
            self._save(solved, solved)  # a kill may have come between its two files
        if judged:
            self._judge(listed, deadline or math.inf)
        return listed

    def _terms(self, problem: Problem) -> str:
        sizes = self.rules.precision, self.rules.budget_gb
        lines = "\n".join(problem.code.splitlines())
        return cache.digest(lines, compiler_version(), repr(self.how), repr(sizes))

    def _stands(self, problem: Problem, old: Solved | None, device: str) -> bool:
        """What a GPU chose is never replaced by a guess."""
        if old is None or not old.plans:
            return False
        if (old.device == "cpu") != (device == "cpu"):
            return device == "cpu"
        return old.terms == self._terms(problem)

    def _outdate(self, old: Solved, device: str) -> None:
        """Saved at once, so that a run which is cut short goes on without `again`."""
        if device == "cpu" and old.device != "cpu" and old.plans:
            self.progress(f"{old.name} was solved on a GPU, and stays: this is a CPU")
        else:
            old.terms = ""
            self._save(old, old)

    def _reprieve(self, old: Solved, device: str) -> None:
        """A plan that was rejected under other rules or limits gets another try."""
        for plan in old.plans:
            why = old.rejected.get(plan.name)
            if why and not evaluate.stands(why.rules, why.verdict, self.rules, device != "cpu"):
                del old.rejected[plan.name]
                plan.failure, old.verdict = "", None

    def _compile(self, problem: Problem) -> Solved:
        device = judge.device_of(self.rules)
        solved = Solved(problem.id, problem.name, self._terms(problem), device, [])
        answer = judge.compile_plans("solve", problem, self.rules, to_data(self.how))
        if "candidates" not in answer:
            return dataclasses.replace(solved, failure=answer["detail"])
        if device != "cpu":
            # If a kernel breaks the process, the plans keep their order and the judge finds it.
            raced = judge.compile_plans("race", problem, self.rules, answer["candidates"])
            answer = raced if "candidates" in raced else answer
        plans = from_data(list[Candidate], answer["candidates"])
        solved.plans = sorted(plans, key=lambda plan: (plan.ms is None, plan.ms or 0))
        return solved

    def _judge(self, listed: Sequence[Solved], deadline: float) -> None:
        pending = {solved.problem: solved for solved in listed if solved.chosen}
        while pending and (left := deadline - time.monotonic()) > 0:
            seconds = left if left < math.inf else None
            verdicts = evaluate.evaluate(
                self.run, self.rules, list(pending), self.jobs, None, False, self.progress, seconds
            )
            for number, solved in list(pending.items()):
                verdict = verdicts.get((number, self.sample))  # the time may have run out
                if verdict is not None and self._settles(solved, verdict):
                    del pending[number]

    def _judge_beside_others(self, problem: Problem, solved: Solved) -> None:
        while solved.chosen and solved.verdict is None:
            source = self.run.solution(problem.id, self.sample)
            if (verdict := evaluate.beside_others(problem, source, self.rules)) is None:
                return
            self.run.save_verdict(problem, self.sample, source, self.rules, verdict)
            self._settles(solved, verdict)

    def _settles(self, solved: Solved, verdict: Verdict) -> bool:
        """Unless it does, the next plan takes the place of the one that was judged."""
        before = dataclasses.replace(solved)
        chosen, solved.verdict = solved.chosen, verdict.reason
        others = [plan for plan in solved.plans if plan is not chosen and not plan.failure]
        fit = solved.device == "cpu" or verdict.from_gpu  # a CPU does not overrule a GPU's choice
        if chosen and others and fit and verdict.judged and not verdict:
            chosen.failure = f"rejected as {verdict.reason}: {verdict.detail}"
            solved.rejected[chosen.name] = Rejection(self.rules, verdict)
            solved.verdict = None
        self._save(solved, before)
        return solved.verdict is not None

    def _path(self, problem: int) -> Path:
        name = self.run.solution_path(problem, self.sample).with_suffix(".json").name
        return self.run.path / "solved" / name

    def _earlier(self, problem: int) -> Solved | None:
        path = self._path(problem)
        return from_data(Solved, runs.read_json(path), str(path)) if path.exists() else None

    def _refuse_to_replace(self, problem: Problem, old: Solved | None) -> None:
        path = self.run.solution_path(problem.id, self.sample)
        if path.exists() and _lines(self.run.solution(problem.id, self.sample)) not in [
            _lines(plan.source) for plan in (old.plans if old else ())
        ]:
            raise InputError(
                f"{path} is not as `solve` wrote it: move it, or choose another --sample"
            )

    def _save(self, solved: Solved, old: Solved | None) -> None:
        """At every moment the solution is one of the record's, so it is known to be ours."""
        if not solved.plans and (saved := self._earlier(solved.problem)) and saved.plans:
            return  # a failure to compile again must not cost the solution
        path = self.run.solution_path(solved.problem, self.sample)
        if old is None or old.plans is not solved.plans:
            path.unlink(missing_ok=True)
        record: dict[str, Any] = {"format": runs.FORMAT, **to_data(solved)}
        runs.write_json(self._path(solved.problem), record)
        if solved.chosen:
            self.run.save_solution(solved.problem, self.sample, solved.chosen.source)


def _unless_a_loss(solved: Solved, old: Solved | None) -> Solved:
    """Where there were kernels and now only PyTorch is left, that is a failure to compile."""
    failures = [plan.failure for plan in solved.plans if plan.name != PYTORCH]
    failures += (plan.left[UNTRACED] for plan in solved.plans if UNTRACED in plan.left)
    had = old and old.chosen and old.chosen.kernels and old.device == solved.device
    if had and failures and all(failures):
        return dataclasses.replace(solved, plans=[], failure=failures[0])
    return solved


def _lines(text: str) -> list[str]:
    return text.removeprefix("\ufeff").splitlines()
