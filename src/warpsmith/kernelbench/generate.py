"""The loop: ask for a solution, judge it, profile it, ask again, and keep the best.

Every step is saved before the next, and what to do is read from the transcripts alone. So a run
resumes after a kill, and asking and judging can take turns on different machines.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import filelock
from rich.console import Group, RenderableType

from warpsmith.base import cache
from warpsmith.base.errors import InputError, WarpsmithError
from warpsmith.kernelbench import judge, prompts, transcript
from warpsmith.kernelbench.endpoint import Budget, Endpoint, OutOfTokens, Refused
from warpsmith.kernelbench.evaluate import stands
from warpsmith.kernelbench.problems import Problem, read_source
from warpsmith.kernelbench.runs import Key, Run
from warpsmith.kernelbench.transcript import Profile, Transcript, Turn
from warpsmith.kernelbench.verdict import PROTOCOLS, Rules, Verdict, describe
from warpsmith.report import record, terminal

Status = Literal["done", "to_ask", "to_judge", "out_of_tokens", "refused", "bad_problem"]
_ADVICE: dict[Status, str] = {
    "to_ask": "run this command again where the endpoint is",
    "to_judge": "run `kernelbench generate --only judge` on this folder where there is a GPU",
    "out_of_tokens": "run this command again with a larger --token-budget",
}


@dataclass(frozen=True)
class Judging:
    """The judging half of the loop."""

    on_gpu: bool
    judge: Callable[[Problem, str, Rules], Verdict]
    profile: Callable[[Problem, str, Rules], Profile] | None

    @classmethod
    def here(cls, rules: Rules, profiled: bool = True) -> "Judging":
        return cls(judge.device_of(rules) != "cpu", judge.judge, _profile if profiled else None)


def _profile(problem: Problem, code: str, rules: Rules) -> Profile:
    if "triton" in code and judge.device_of(rules) == "cpu":
        return Profile(failure="a profile of Triton's interpreter says nothing of the kernel")
    found = judge.profile(problem, code, rules)
    try:
        return record.from_data(Profile, found, "the profile")
    except InputError as error:  # it comes from the solution's process
        return Profile(failure=str(error))


@dataclass(frozen=True)
class Plan:
    rules: Rules = field(default_factory=Rules)
    task: prompts.Task = field(default_factory=prompts.Task)
    samples: int = 1
    turns: int = 3  # replies for each sample
    token_budget: int | None = None
    parallel: int = 1  # requests at a time


@dataclass
class SampleRecord:
    problem: int
    sample: int
    status: Status
    turns: list[str]  # each one's reason, or "pending"
    best: int | None  # its place in `turns`
    correct: bool
    summary: str
    tokens: int
    error: str | None


@dataclass
class GenerateReport:
    run: str
    protocol: str
    tokens: int  # of the whole folder
    samples: list[SampleRecord]
    stopped: WarpsmithError | None = field(default=None, metadata=record.NOT_STORED)

    def to_json(self) -> str:
        return record.to_json(self)

    def __rich__(self) -> RenderableType:
        rows = (
            (it.problem, it.sample, " > ".join(it.turns), it.summary, f"{it.tokens:,}", it.status)
            for it in self.samples
        )
        headings = ("problem", "sample", "turns", "kept", "tokens", "status")
        correct, statuses = sum(it.correct for it in self.samples), [x.status for x in self.samples]
        lines = [
            f"Protocol: {self.protocol}. {correct} of {len(self.samples)} samples are correct. "
            f"The run has used {self.tokens:,} tokens.",
            *(f"{it.problem}/{it.sample}: {it.error}" for it in self.samples if it.error),
            *(f"{status}: {advice}." for status, advice in _ADVICE.items() if status in statuses),
        ]
        table = terminal.table(headings, rows, right=("problem", "sample", "tokens"))
        return Group(table, "", *map(terminal.text, lines))


class _Sample:
    """A transcript, and the solution file and verdict that follow from it."""

    def __init__(self, run: Run, problem: Problem, number: int) -> None:
        self.run, self.problem, self.number = run, problem, number
        self.file = transcript.path(run, problem.id, number)
        digest = cache.digest(*problem.code.splitlines())
        self.log = transcript.read(self.file) if self.file.exists() else Transcript(digest)
        if self.log.problem != digest:
            raise InputError(f"{self.file} is about another problem: use another run folder")
        self.halt: Status | None = None
        self.error: str | None = None
        self.tried: set[int] = set()  # the turns that went to the judge in this process
        self._has_verdict = False  # on what the solution file holds

    def adopt(self, start: str | None, known: tuple[Rules, Verdict] | None) -> None:
        """Take in a solution that someone else put in the file, and `eval`'s verdict on it."""
        turns, key = self.log.turns, (self.problem.id, self.number)
        if self.run.solution_path(*key).exists():
            code = self.run.solution(*key)
            if not any(turn.holds(code) for turn in turns):
                turns.append(Turn(code))
            for turn in turns:
                if known and turn.holds(code) and _gives_way(turn, *known):
                    turn.rules, turn.verdict = known
            self._has_verdict = known is not None and known[1].judged
        if start is not None and not any(turn.holds(start) for turn in turns):
            turns.append(Turn(start))

    def save(self, changed: Turn | None = None) -> None:
        """The transcript goes first, so the solution file never holds what it lacks."""
        if (best := self.log.best()) is None:
            return
        transcript.write(self.file, self.log)
        key = self.problem.id, self.number
        if not self.run.solution_path(*key).exists() or not best.holds(self.run.solution(*key)):
            self.run.save_solution(*key, best.code)
            self._has_verdict = False
        if best.rules and best.verdict is not None and (best is changed or not self._has_verdict):
            self.run.save_verdict(self.problem, self.number, best.code, best.rules, best.verdict)
            self._has_verdict = True

    def status(self, turns: int) -> Status:
        if pending := [turn for turn in self.log.turns if not turn.judged]:
            verdict = pending[-1].verdict
            return (
                "bad_problem"
                if verdict is not None and verdict.reason == "bad_problem"
                else "to_judge"
            )
        return "done" if len(self.log.replies) >= turns else self.halt or "to_ask"

    def record(self, turns: int) -> SampleRecord:
        best, log = self.log.best(), self.log
        return SampleRecord(
            self.problem.id,
            self.number,
            self.status(turns),
            ["pending" if turn.verdict is None else turn.verdict.reason for turn in log.turns],
            next((at for at, turn in enumerate(log.turns) if turn is best), None),
            best is not None and best.correct,
            prompts.summary(best) if best else "nothing",
            sum(reply.tokens for reply in log.replies),
            self.error,
        )


def starts(source: Path, level: int, problems: Sequence[Problem], samples: int) -> dict[Key, str]:
    """A file is for one problem. From a run folder, a sample takes its own or else the first."""
    if not source.is_dir():
        if len(problems) != 1:
            raise InputError("a file to start from needs one problem: choose it, or give a folder")
        return {(problems[0].id, sample): read_source(source) for sample in range(samples)}
    other, found = Run.open(source, level), {}
    held = other.solutions()
    for problem in problems:
        numbers = [sample for number, sample in held if number == problem.id]
        for sample in range(samples if numbers else 0):
            chosen = sample if sample in numbers else numbers[0]
            found[problem.id, sample] = other.solution(problem.id, chosen)
    if not found:
        raise InputError(f"{source} has no solution to any of these problems")
    return found


def generate(
    run: Run,
    problems: Sequence[Problem],
    plan: Plan,
    endpoint: Endpoint | None,
    judging: Judging | None,
    start: Mapping[Key, str] | None = None,
    progress: Callable[[str], None] = lambda line: None,
) -> GenerateReport:
    """Go as far as this machine can: without an endpoint or a judge, up to their next step."""
    run.add_problems(problems)
    with _alone(run):
        loop = _Loop(
            plan, endpoint, judging, Budget(plan.token_budget, transcript.tokens(run)), progress
        )
        samples = _open(run, problems, plan, judging, start or {})
        for sample in samples:
            sample.save()
            loop.judge(sample)
        # A round gives each sample one turn, so that a budget is spread over all problems.
        while endpoint and not loop.stopped:
            if not (ready := [it for it in samples if it.status(plan.turns) == "to_ask"]):
                break
            fewest = min(len(it.log.replies) for it in ready)
            loop.round([it for it in ready if len(it.log.replies) == fewest])
        rules = plan.rules
        if used := [turn.rules for it in samples for turn in it.log.turns if turn.rules]:
            rules = used[-1]  # which may be another machine's
            run.export(rules.protocol)
    records = sorted((it.record(plan.turns) for it in samples), key=lambda x: (x.problem, x.sample))
    return GenerateReport(str(run.path), describe(rules), loop.budget.spent, records, loop.stopped)


@contextlib.contextmanager
def _alone(run: Run) -> Iterator[None]:
    try:
        held = filelock.FileLock(run.path / ".generate.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"another `kernelbench generate` is at work in {run.path}") from None
    with held:
        yield


def _open(
    run: Run,
    problems: Sequence[Problem],
    plan: Plan,
    judging: Judging | None,
    start: Mapping[Key, str],
) -> list[_Sample]:
    """The samples asked for, and any others that the folder has for these problems."""
    by_id = {problem.id: problem for problem in problems}
    keys = {(number, sample) for number in by_id for sample in range(plan.samples)}
    keys |= {key for key in run.solutions() if key[0] in by_id}
    known: dict[Key, tuple[Rules, Verdict]] = {}
    for protocol in sorted(PROTOCOLS, key=lambda name: name == plan.rules.protocol):
        judged = run.judged(protocol).items()
        known |= {
            key: it for key, it in judged if not judging or _terms(it[0]) == _terms(plan.rules)
        }
    samples = []
    for key in sorted(keys, key=lambda key: key[::-1]):
        samples.append(sample := _Sample(run, by_id[key[0]], key[1]))
        sample.adopt(start.get(key), known.get(key))
        if judging:
            _check_comparable(sample, plan.rules, judging)
    return samples


def _gives_way(turn: Turn, rules: Rules, verdict: Verdict) -> bool:
    """Whether `eval` has since said more about this turn."""
    if not (turn.judged and turn.rules):
        return True
    return verdict.judged and _terms(rules) == _terms(turn.rules) and bool(verdict) != turn.correct


def _deserves_another_try(turn: Turn, rules: Rules, on_gpu: bool) -> bool:
    """A GPU times what a CPU judged, and other limits may let a solution finish."""
    if turn.verdict is None or turn.rules is None or not turn.judged:
        return True
    if turn.verdict.reason in ("timeout", "out_of_memory"):
        return not stands(turn.rules, turn.verdict, rules, on_gpu)
    return on_gpu and turn.verdict.device == "cpu"


def _terms(rules: Rules) -> str:
    return describe(rules) + (f", within {rules.budget_gb:g} GB" if rules.budget_gb else "")


def _check_comparable(sample: _Sample, rules: Rules, judging: Judging) -> None:
    """The best turn means something only among verdicts given on the same terms."""
    for turn in sample.log.turns:
        if turn.judged and turn.rules and turn.verdict is not None:
            if _terms(turn.rules) != _terms(rules):
                raise InputError(
                    f"{sample.file} was judged as '{_terms(turn.rules)}', not '{_terms(rules)}': "
                    "give the same options, or use another run folder with --start"
                )
            if turn.verdict.device != "cpu" and not judging.on_gpu:
                raise InputError(
                    f"{sample.file} was judged on a GPU, and this would judge on a CPU: "
                    "give --only ask"
                )


@dataclass
class _Loop:
    plan: Plan
    endpoint: Endpoint | None
    judging: Judging | None
    budget: Budget
    progress: Callable[[str], None]
    stopped: WarpsmithError | None = None
    _halted: threading.Event = field(default_factory=threading.Event)

    def round(self, samples: list[_Sample]) -> None:
        """Requests wait in threads. This thread judges, one solution at a time."""
        with ThreadPoolExecutor(self.plan.parallel) as pool:
            try:
                for done in as_completed([pool.submit(self._ask, it) for it in samples]):
                    self.judge(done.result())
            except BaseException:
                self._halted.set()
                self.progress("stopping, once the replies that are on their way are saved")
                raise

    def _ask(self, sample: _Sample) -> _Sample:
        assert self.endpoint
        if self._halted.is_set():
            return sample
        # Where another machine judges, its rules are the ones to tell the model.
        rules = (sample.log.turns and sample.log.turns[-1].rules) or self.plan.rules
        prompt = prompts.prompt(sample.problem, sample.log, self.plan.task, rules)
        prompt = [{**it, "content": self.endpoint.hide(it["content"])} for it in prompt]
        try:
            reply = self.endpoint.ask(prompt, self.budget)
        except OutOfTokens:
            sample.halt = "out_of_tokens"
        except Refused as error:
            sample.halt, sample.error = "refused", str(error)
        except WarpsmithError as error:
            self.stopped = self.stopped or error
            self._halted.set()
        else:
            code = prompts.extract(reply.text)
            sample.log.turns.append(
                Turn(code, self.endpoint.url, self.endpoint.model, prompt, reply)
            )
            sample.save()
            self._say(
                sample, len(sample.log.turns) - 1, f"a reply of {reply.reply_tokens:,} tokens"
            )
        return sample

    def judge(self, sample: _Sample) -> None:
        if not (judging := self.judging):
            return
        turns, rules = sample.log.turns, self.plan.rules
        for at, turn in enumerate(turns):
            if at in sample.tried:
                continue
            sample.tried.add(at)
            if fresh := _deserves_another_try(turn, rules, judging.on_gpu):
                # A repeated solution is not timed again: that would only select for noise.
                twin = next((it for it in turns[:at] if it.holds(turn.code) and it.judged), None)
                if twin:
                    turn.rules, turn.verdict, turn.profile = twin.rules, twin.verdict, twin.profile
                else:
                    verdict = judging.judge(sample.problem, turn.code, rules)
                    turn.rules, turn.verdict, turn.profile = rules, verdict, None
                sample.save(turn)
            if turn.correct and turn.profile is None and judging.profile:
                turn.profile = judging.profile(sample.problem, turn.code, rules)
                sample.save()
            if turn.verdict is not None and not turn.judged:
                sample.error = turn.verdict.detail
            if fresh:
                self._say(sample, at, prompts.summary(turn))

    def _say(self, sample: _Sample, at: int, words: str) -> None:
        self.progress(
            f"problem {sample.problem.id}, sample {sample.number}, turn {at + 1}: {words}"
        )
