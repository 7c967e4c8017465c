"""A process that has imported PyTorch, knows none of the user's keys, and forks referees.

It takes one job at a time, as a line of JSON, and answers with a line. When its input closes,
because the caller ended or was killed, it ends the job in hand and exits.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import select
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from warpsmith.kernelbench import processes, referee
from warpsmith.kernelbench.verdict import Failed, Rules, Verdict
from warpsmith.report.record import from_data, to_data

_SPARE_SECONDS = 600
# Seconds of imports, which on a GPU every referee and most solutions would repeat.
_PRELOADED = (
    "triton.language",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch._inductor.codegen.triton",
    "torch._inductor.runtime.triton_heuristics",
    "cuda.bindings.driver",
)


def _caller_is_there() -> None:
    if select.select([0], [], [], 0)[0]:
        raise SystemExit


def _serve(job: dict[str, Any], scratch: Path) -> Any:
    rules = from_data(Rules, job["rules"])
    serve = referee.main
    if job["task"] not in referee.TASKS:
        from warpsmith.kernelbench import solver  # and so Triton, which then cannot interpret

        serve = solver.main
    main = functools.partial(serve, job, scratch)
    memory = max(processes.half_of_memory(), (rules.memory_gb or 0) * 2**30)
    seconds = 3 * rules.timeout + _SPARE_SECONDS
    process = processes.Process(main, scratch / "referee.log", seconds, memory)
    process.also = _caller_is_there
    solution = None
    try:
        solution = process.ask(None)[0]["solution"]
        while "waiting" in (answer := process.ask(None)[0]):
            process.excused = answer["waiting"]
        return answer
    except Failed as failure:
        hint = "; a memory budget would shrink it" if failure.reason == "out_of_memory" else ""
        detail = f"the reference could not be run: {failure.detail}{hint}"
        where = job["device"]  # its name would start CUDA, which no fork survives
        return to_data(Verdict(rules.protocol, "bad_problem", detail, compiled=False, device=where))
    finally:
        process.end()
        if solution:
            processes.end_session(solution)


def _preload() -> None:
    for name in _PRELOADED:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    with contextlib.suppress(ImportError, AttributeError):  # each reads a whole library, once
        importlib.import_module("triton.runtime.cache").triton_key()
        importlib.import_module("torch._inductor.codecache").torch_key()


def _forks_have_cuda() -> bool:
    if not (pid := os.fork()):
        code = 1
        try:
            torch.cuda.init()
            code = 0
        finally:
            os._exit(code)
    return not os.waitpid(pid, 0)[1]


def main() -> None:
    # The only other threads are idle ones of numerical libraries, which expect forks.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    if sys.argv[1:] == ["cuda"]:
        _preload()
        if not _forks_have_cuda():  # some import did start it, so begin again without them
            os.execv(sys.executable, sys.orig_argv[:-1])
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.freeze()  # or each fork's first collection copies the whole heap
    while line := sys.stdin.readline():
        with tempfile.TemporaryDirectory(prefix="warpsmith-", ignore_cleanup_errors=True) as folder:
            answer = _serve(json.loads(line), Path(folder))
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
