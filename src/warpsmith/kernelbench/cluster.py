"""Judging on a Ray cluster. A task holds a whole GPU, so each GPU times one solution at a time.

Workers need warpsmith installed, and no shared disk: sources go out and verdicts come back.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from warpsmith.base.errors import InputError, WarpsmithError
from warpsmith.kernelbench.judge import judge
from warpsmith.kernelbench.problems import Problem
from warpsmith.kernelbench.verdict import Rules, Verdict

Job = tuple[Problem, int, str]


def _ray() -> Any:
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray: pip install 'warpsmith[ray]'") from None
    return ray


def connect(address: str, rules: Rules) -> bool:
    """Whether GPUs will judge. The cluster must be running already."""
    ray = _ray()
    if rules.device not in (None, "cpu", "cuda"):
        raise InputError(f"Ray chooses the GPU: the device is cpu or cuda, not {rules.device}")
    if address == "local":  # Ray would start one, with its own defaults for reporting usage
        raise InputError("--ray takes a running cluster: start one with `ray start --head`")
    if not ray.is_initialized():
        try:
            ray.init(address=address, log_to_driver=False, logging_level="error")
        except (ConnectionError, ValueError) as error:
            raise InputError(f"cannot reach a Ray cluster at {address}: {error}") from None
    has_gpus = ray.cluster_resources().get("GPU", 0) >= 1
    if rules.device == "cuda" and not has_gpus:
        raise InputError(f"the Ray cluster at {address} has no GPU")
    return has_gpus and rules.device != "cpu"


def judged(work: Sequence[Job], rules: Rules, gpu: bool) -> Iterator[tuple[Job, Verdict]]:
    """In the order in which they finish. Ray runs a task again if its machine is lost."""
    ray = _ray()
    # A worker is kept between tasks, and with it the process that has PyTorch loaded.
    task = ray.remote(num_cpus=1, num_gpus=int(gpu), max_calls=0)(_judge)
    placed = dataclasses.replace(rules, device="cuda" if gpu else "cpu")
    waiting = {task.remote(job[0], job[2], placed): job for job in work}
    errors = []
    try:
        while waiting:
            (done,), _ = ray.wait(list(waiting))
            job = waiting.pop(done)
            try:
                yield job, ray.get(done)
            except ray.exceptions.RayError as error:
                errors.append(error)
    finally:
        for left in waiting:
            ray.cancel(left, force=True)
    if errors:
        raise WarpsmithError(
            f"Ray lost {len(errors)} verdicts; run it again for those: {errors[0]}"
        )


def _judge(problem: Problem, code: str, rules: Rules) -> Verdict:
    return judge(problem, code, rules)
