"""Is this solution right, and how fast? The caller runs neither it nor the problem.

    caller -> nursery -> referee (the reference, the comparison) -> the solution

This contains accidents and the usual cheats. It is no security sandbox: a solution runs as the
user, with the user's files and network.
"""

import atexit
import contextlib
import json
import os
import queue
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from warpsmith.base import settings
from warpsmith.base.errors import InputError, WarpsmithError
from warpsmith.kernelbench.problems import Problem
from warpsmith.kernelbench.verdict import Rules, Verdict
from warpsmith.report.record import from_data, to_data

# Triton decides when it is imported whether to interpret, so a CPU's judge keeps apart.
_idle: "dict[str, queue.SimpleQueue[subprocess.Popen[str]]]" = {
    kind: queue.SimpleQueue() for kind in ("cpu", "cuda", "plans")
}
_busy: "set[subprocess.Popen[str]]" = set()
# Asking the driver itself whether there is a GPU would make CUDA unusable after a fork.
_NURSERY = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def judge(problem: Problem, solution: str, rules: Rules | None = None) -> Verdict:
    """`solution` is the source of a file that defines ModelNew. Whatever it does is a verdict.

    Several threads may call this at once. On one GPU they take turns, as do other processes.
    """
    rules = rules or Rules()
    return from_data(Verdict, _submit("judge", problem, solution, rules, device_of(rules)))


def build(problem: Problem, solution: str, rules: Rules) -> None:
    """Compile a solution's kernels, for `judge` to find, without a turn at the GPU.

    Failures are left for `judge` to report.
    """
    _submit("build", problem, solution, rules, device_of(rules))


def profile(problem: Problem, solution: str, rules: Rules) -> dict[str, Any]:
    """What `profiling.observe` finds in a solution, under the limits of judging, or a `failure`."""
    found = _submit("profile", problem, solution, rules, device_of(rules))
    return {"failure": found["detail"]} if "reason" in found else found


def compile_plans(task: str, problem: Problem, rules: Rules, given: Any) -> dict[str, Any]:
    """One of `solver.TASKS`. The answer has its `candidates`, or else a `detail`."""
    return _submit(task, problem, json.dumps(given), rules, device_of(rules), plans=True)  # type: ignore[no-any-return]


def device_of(rules: Rules) -> str:
    from warpsmith.programs.request import device_named

    if sys.platform != "linux":
        raise InputError("the judge needs Linux, to limit and to end a solution's processes")
    device = device_named(rules.device)
    if device.type == "cuda":
        return f"cuda:{device.index or 0}"
    if device.type != "cpu":
        raise InputError(f"the judge runs on cpu or cuda, not on {device}")
    if rules.min_own_share:
        raise InputError("min_own_share is a share of GPU time, and needs a GPU")
    return "cpu"


@atexit.register
def stop() -> None:
    """End the processes kept for the next call, and any judgement in hand."""
    nurseries = list(_busy)
    for waiting in _idle.values():
        with contextlib.suppress(queue.Empty):
            while True:
                nurseries.append(waiting.get_nowait())
    _dismiss(*nurseries)


def _submit(
    task: str, problem: Problem, solution: str, rules: Rules, device: str, plans: bool = False
) -> Any:
    job = {
        "task": task,
        "problem": problem.code,
        "solution": solution,
        "rules": to_data(rules),
        "device": device,
        "environment": _environment(),
    }
    kind = "cuda" if device != "cpu" else "plans" if plans else "cpu"
    with _nursery(kind) as nursery:
        assert nursery.stdin and nursery.stdout
        answer = ""
        with contextlib.suppress(BrokenPipeError, ValueError):  # `stop` may have closed it
            print(json.dumps(job), file=nursery.stdin, flush=True)
            answer = nursery.stdout.readline()
        if not answer:
            raise WarpsmithError("the judge's own process was ended from outside: run it again")
    return json.loads(answer)


def _environment() -> dict[str, str]:
    kept = settings.toolchain_environment()
    return {
        **kept,
        # For ninja, in a virtual environment that is not activated.
        "PATH": os.pathsep.join([kept.get("PATH", os.defpath), os.path.dirname(sys.executable)]),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "WARPSMITH_CACHE_DIR": str(settings.cache_dir()),
    }


@contextlib.contextmanager
def _nursery(kind: str) -> Iterator["subprocess.Popen[str]"]:
    nursery = None
    with contextlib.suppress(queue.Empty):
        while (nursery := _idle[kind].get_nowait()).poll() is not None:
            nursery = None
    nursery = nursery or subprocess.Popen(
        [sys.executable, "-P", "-m", "warpsmith.kernelbench.nursery", kind],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**_environment(), **_NURSERY},
        start_new_session=True,
    )
    _busy.add(nursery)
    try:
        yield nursery
    except BaseException:
        _dismiss(nursery)
        raise
    finally:
        _busy.discard(nursery)
    _idle[kind].put(nursery)


def _dismiss(*nurseries: "subprocess.Popen[str]") -> None:
    for nursery in nurseries:
        assert nursery.stdin
        with contextlib.suppress(OSError):
            nursery.stdin.close()
    for nursery in nurseries:
        with contextlib.suppress(subprocess.TimeoutExpired):
            nursery.wait(10)
