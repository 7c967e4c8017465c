"""Judging a run folder. Each verdict is saved as it arrives, so a second run does only the rest."""

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from warpsmith.base import affinity
from warpsmith.base.errors import InputError
from warpsmith.kernelbench import judge
from warpsmith.kernelbench.problems import Problem
from warpsmith.kernelbench.runs import Key, Run
from warpsmith.kernelbench.verdict import Protocol, Rules, Verdict

Job = tuple[Problem, int, str]  # with the sample's id and its source
Item = TypeVar("Item")
Result = TypeVar("Result")


def evaluate(
    run: Run,
    rules: Rules,
    ids: Collection[int] = (),
    jobs: int | None = None,
    ray: str | None = None,
    again: bool = False,
    progress: Callable[[str], None] = lambda line: None,
    seconds: float | None = None,
) -> dict[Key, Verdict]:
    """The verdicts of all solutions, or of those to the problems in `ids`.

    After `seconds` it ends the judgements in hand, and leaves them and the rest to a later call.
    """
    if seconds is not None and ray:
        raise InputError("a time limit is not for --ray")
    deadline = deadline_in(seconds)
    problems = {problem.id: problem for problem in run.problems()}
    keys = [key for key in run.solutions() if not ids or key[0] in ids]
    if not keys:
        raise InputError(f"{run.path} has no solutions, such as {run.solution_path(1, 0).name}")
    if unknown := [problem for problem, _ in keys if problem not in problems]:
        raise InputError(f"{run.path} lacks problem {unknown[0]}: give its source with --problems")
    if ray:
        from warpsmith.kernelbench import cluster

        gpu = cluster.connect(ray, rules)
    else:
        gpu = judge.device_of(rules) != "cpu"
    if again:
        _discard(run, keys, rules.protocol, gpu, progress)
    kept = run.judged(rules.protocol)
    todo = [key for key in keys if key not in kept or not stands(*kept[key], rules, gpu)]
    work = [(problems[problem], sample, run.solution(problem, sample)) for problem, sample in todo]
    progress(f"{len(todo)} of {len(keys)} solutions to judge, under the {rules.protocol} protocol")
    results = cluster.judged(work, rules, gpu) if ray else _judged(work, rules, jobs, deadline)
    try:
        for count, ((problem, sample, code), verdict) in enumerate(results, 1):
            run.save_verdict(problem, sample, code, rules, verdict)
            progress(f"{count}/{len(todo)} {problem.name}, sample {sample}: {verdict.reason}")
    except TimeoutError:
        progress(stopped(again))
    finally:
        run.export(rules.protocol)
    return {key: verdict for key, verdict in run.verdicts(rules.protocol).items() if key in keys}


def deadline_in(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise InputError("a time limit is a finite number of seconds above 0")
    return seconds and time.monotonic() + seconds


def stopped(again: bool) -> str:
    how = ", without --again," if again else ""
    return f"stopped at the time limit: the same command{how} does the rest"


def _discard(
    run: Run, keys: Collection[Key], protocol: Protocol, gpu: bool, say: Callable[[str], None]
) -> None:
    """All at once, so that a run which is cut short leaves none to pass for a new one."""
    old = {} if gpu else run.verdicts(protocol)
    stay = {key for key in keys if key in old and old[key].from_gpu}
    for key in set(keys) - stay:
        run.drop_verdict(*key, protocol)
    if stay:
        say(f"{len(stay)} of the verdicts are a GPU's, and stay: this is a CPU")


def stands(old: Rules, verdict: Verdict, new: Rules, gpu: bool) -> bool:
    """Whether judging again could say no more. A GPU's verdict is never replaced by a CPU's."""
    if verdict.reason == "bad_problem" or (gpu and verdict.device == "cpu"):
        return False
    if not gpu and verdict.device != "cpu":
        return True
    if verdict.reason not in ("timeout", "out_of_memory"):
        old = dataclasses.replace(old, timeout=new.timeout, memory_gb=new.memory_gb)
    return dataclasses.replace(old, device=new.device) == new


def _judged(
    work: Sequence[Job], rules: Rules, jobs: int | None, deadline: float | None
) -> Iterator[tuple[Job, Verdict]]:
    """On a GPU the judgements take turns, and load and compile while they wait."""
    gpu = judge.device_of(rules) != "cpu"
    at_once = min(jobs or usual_jobs(gpu), len(work))
    shared, crowded = gpu and at_once > 1, []

    def alone(job: Job) -> Verdict:
        return judge.judge(job[0], job[2], rules)

    def one(job: Job) -> Verdict | None:
        return beside_others(job[0], job[2], rules) if shared else alone(job)

    for job, verdict in each(one, work, max(at_once, 1), deadline):
        if verdict is None:
            crowded.append(job)
        else:
            yield job, verdict
    yield from each(alone, crowded, 1, deadline)


def beside_others(problem: Problem, solution: str, rules: Rules) -> Verdict | None:
    """None if memory ran out, which may be the fault of the judgements that wait beside it."""
    judge.build(problem, solution, rules)
    verdict = judge.judge(problem, solution, rules)
    words = " ".join((verdict.detail, *verdict.notes))
    lacked = (
        verdict.reason == "out_of_memory" or "out of memory" in words or "ALLOC_FAILED" in words
    )
    return None if lacked else verdict


def usual_jobs(gpu: bool = False) -> int:
    """A judgement on a GPU mostly waits, but holds two CUDA contexts of about half a GiB each."""
    cores = len(affinity.allowed())
    return max(1, min(12, 3 * cores // 4) if gpu else min(8, cores // 2))


def each(
    task: Callable[[Item], Result],
    work: Sequence[Item],
    at_once: int,
    deadline: float | None = None,
) -> Iterator[tuple[Item, Result]]:
    """Calls of the judge, as they finish. At `deadline` it ends them and raises TimeoutError."""
    pool = ThreadPoolExecutor(at_once)
    futures = {pool.submit(task, job): job for job in work}
    try:
        for future in as_completed(futures, deadline and deadline - time.monotonic()):
            yield futures[future], future.result()
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        judge.stop()
        while any(future.running() for future in futures):  # one may have begun its next step
            time.sleep(0.05)
            judge.stop()
        raise
    finally:
        pool.shutdown()
