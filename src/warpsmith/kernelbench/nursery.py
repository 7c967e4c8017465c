"""A process that has imported PyTorch, knows none of the user's keys, and forks referees.

It takes one job at a time, as a line of JSON, and answers with a line. When its input closes,
because the caller ended or was killed, it ends the job in hand and exits.
"""

import functools
import gc
import json
import os
import select
import sys
import tempfile
from pathlib import Path
from typing import Any

from warpsmith.kernelbench import processes, referee, solver
from warpsmith.kernelbench.verdict import Failed, Rules, Verdict
from warpsmith.report.record import from_data, to_data

_SPARE_SECONDS = 600


def _caller_is_there() -> None:
    if select.select([0], [], [], 0)[0]:
        raise SystemExit


def _serve(job: dict[str, Any], scratch: Path) -> Any:
    rules = from_data(Rules, job["rules"])
    main = functools.partial(
        solver.main if job["task"] in solver.TASKS else referee.main, job, scratch
    )
    memory = max(processes.half_of_memory(), (rules.memory_gb or 0) * 2**30)
    seconds = 3 * rules.timeout + _SPARE_SECONDS
    process = processes.Process(main, scratch / "referee.log", seconds, memory)
    process.also = _caller_is_there
    solution = None
    try:
        solution = process.ask(None)[0]["solution"]
        return process.ask(None)[0]
    except Failed as failure:
        hint = "; a memory budget would shrink it" if failure.reason == "out_of_memory" else ""
        detail = f"the reference could not be run: {failure.detail}{hint}"
        return to_data(Verdict(rules.protocol, "bad_problem", detail, compiled=False))
    finally:
        process.end()
        if solution:
            processes.end_session(solution)


def main() -> None:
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
