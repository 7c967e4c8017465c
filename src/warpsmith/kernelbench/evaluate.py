"""Judging a run folder. Each verdict is saved as it arrives, so a second run does only the rest."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from warpsmith.base.errors import InputError
from warpsmith.kernelbench import judge
from warpsmith.kernelbench.problems import Problem
from warpsmith.kernelbench.runs import Key, Run
from warpsmith.kernelbench.verdict import Rules, Verdict

Job = tuple[Problem, int, str]  # with the sample's id and its source
Result = TypeVar("Result")


def evaluate(
    run: Run,
    rules: Rules,
    ids: Collection[int] = (),
    jobs: int | None = None,
    ray: str | None = None,
    again: bool = False,
    progress: Callable[[str], None] = lambda line: None,
) -> dict[Key, Verdict]:
    """The verdicts of all solutions, or of those to the problems in `ids`."""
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
    kept = {} if again else run.judged(rules.protocol)
    todo = [key for key in keys if key not in kept or not _stands(*kept[key], rules, gpu)]
    work = [(problems[problem], sample, run.solution(problem, sample)) for problem, sample in todo]
    progress(f"{len(todo)} of {len(keys)} solutions to judge, under the {rules.protocol} protocol")
    results = cluster.judged(work, rules, gpu) if ray else _judged(work, rules, jobs, progress)
    try:
        for count, ((problem, sample, code), verdict) in enumerate(results, 1):
            run.save_verdict(problem, sample, code, rules, verdict)
            progress(f"{count}/{len(todo)} {problem.name}, sample {sample}: {verdict.reason}")
    finally:
        run.export(rules.protocol)
    return {key: verdict for key, verdict in run.verdicts(rules.protocol).items() if key in keys}


def _stands(old: Rules, verdict: Verdict, new: Rules, gpu: bool) -> bool:
    """Whether judging again could say no more. A GPU's verdict is never replaced by a CPU's."""
    if verdict.reason == "bad_problem" or (gpu and verdict.device == "cpu"):
        return False
    if not gpu and verdict.device != "cpu":
        return True
    if verdict.reason not in ("timeout", "out_of_memory"):
        old = dataclasses.replace(old, timeout=new.timeout, memory_gb=new.memory_gb)
    return dataclasses.replace(old, device=new.device) == new


def _judged(
    work: Sequence[Job], rules: Rules, jobs: int | None, progress: Callable[[str], None]
) -> Iterator[tuple[Job, Verdict]]:
    """On a GPU, all are compiled in parallel and then judged alone. A CPU times nothing."""
    device = judge.device_of(rules)
    jobs = jobs or min(8, max(1, len(os.sched_getaffinity(0)) // 2))
    if device != "cpu" and jobs > 1 and len(work) > 1:
        progress(f"compiling, {jobs} at a time")
        with judge.turn(device):
            list(_each(lambda job: judge.build(job[0], job[2], rules), work, jobs))
    at_once = jobs if device == "cpu" else 1
    yield from _each(lambda job: judge.judge(job[0], job[2], rules), work, at_once)


def _each(
    task: Callable[[Job], Result], work: Sequence[Job], at_once: int
) -> Iterator[tuple[Job, Result]]:
    pool = ThreadPoolExecutor(at_once)
    try:
        futures = {pool.submit(task, job): job for job in work}
        for future in as_completed(futures):
            yield futures[future], future.result()
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        judge.stop()
        raise
    finally:
        pool.shutdown()
