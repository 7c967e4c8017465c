"""One program under several budgets of cores, each in a process of its own.

Thread pools are sized when they start, so narrowing a running process would measure a pool that is
too large, and not a smaller machine.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from warpsmith.analysis import cores, findings, live
from warpsmith.base import affinity
from warpsmith.base.errors import InputError
from warpsmith.measure.timing import time_interleaved
from warpsmith.programs import loader
from warpsmith.programs.request import Request
from warpsmith.report.profile import ProfileReport, Sweep, SweepPoint

CLOSE_ENOUGH = 0.05  # of the fastest time
_SECONDS = 2.0  # of timing under each budget


def sweep(
    program: str, request: Request, budgets: Sequence[int], say: Callable[[str], None]
) -> Sweep:
    """A budget that this machine cannot give, or under which the program dies, gets a reason."""
    budgets = sorted(set(budgets))
    cores.pick(budgets[0])
    points = []
    for count in budgets:
        if count > cores.most():
            points.append(SweepPoint(count, reason=f"not measured: {cores.most()} are available"))
        else:
            say(f"running {program} on {count} core{'s' * (count > 1)}")
            points.append(_in_new_process(program, request, count))
    return Sweep(points, recommend(points))


def recommend(points: Sequence[SweepPoint]) -> int | None:
    """The fewest cores that are not clearly slower than the fastest budget."""
    timed = [(point.ms, point.spread or 0.0, point.cores) for point in points if point.ms]
    if not timed:
        return None
    best, noise, _ = min(timed)
    # A starved run is slow and erratic too, so only the fastest one's spread widens the margin.
    return min(count for ms, _, count in timed if ms <= best * (1 + max(CLOSE_ENOUGH, noise)))


def attach(result: Sweep, report: ProfileReport) -> None:
    """The findings are worded again, since a remedy may quote the recommendation."""
    report.sweep = result
    report.findings = findings.rank(report)
    timed = [point.cores for point in result.points if point.ms]
    if len(timed) == 1:
        report.notes.append("The sweep measured one budget only, so it compares nothing.")
    elif timed and result.recommended == timed[-1]:
        report.notes.append(f"The step still got faster at {timed[-1]} cores: more may help.")


def _in_new_process(program: str, request: Request, count: int) -> SweepPoint:
    with tempfile.TemporaryDirectory(prefix="warpsmith-cores-") as folder:
        job, answer = Path(folder, "job"), Path(folder, "answer")
        job.write_bytes(pickle.dumps((program, request, count)))
        command = [sys.executable, "-P", "-m", __name__, str(job), str(answer)]
        before = affinity.allowed()
        os.sched_setaffinity(0, cores.pick(count))  # of this thread, which the child inherits
        try:
            code = subprocess.run(command, stdin=subprocess.DEVNULL).returncode
        finally:
            os.sched_setaffinity(0, before)
        if not answer.exists():
            return SweepPoint(count, reason=f"its process ended with code {code}")
        found = pickle.loads(answer.read_bytes())
    if isinstance(found, InputError):  # the program is wrong, whatever the budget
        raise found
    return found


def _measure(program: str, request: Request, count: int) -> SweepPoint:
    # Not every build of PyTorch looks at the affinity.
    torch.set_num_threads(min(torch.get_num_threads(), count))
    loaded = loader.load(program, request)
    step = live.step_of(loaded.model, loaded.inputs, request.training, loaded.name)
    timings = time_interleaved({"": step}, request.device, seconds=_SECONDS, memory=False)
    if timings[""].out_of_memory:
        return SweepPoint(count, reason="out of memory")
    return SweepPoint(count, timings[""].ms, timings[""].spread)


def _main(job: str, answer: str) -> None:
    found: SweepPoint | InputError
    try:
        found = _measure(*pickle.loads(Path(job).read_bytes()))
    except InputError as error:
        found = InputError(str(error))
    Path(answer).write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    _main(*sys.argv[1:])
