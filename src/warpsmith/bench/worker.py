"""A process to measure in. A kernel that faults or hangs costs one row, and the rest go on."""

import importlib
import multiprocessing
import time
import traceback
from collections.abc import Callable
from typing import Any

from warpsmith.base.errors import WarpsmithError


class WorkerError(WarpsmithError):
    """The job raised, hung or took its process down. The next job gets a new process."""


class Worker:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.process: Any = None

    def start(self, *modules: str) -> None:
        """Optional: lets it import these while something else is going on."""
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, modules))
            self.process.start()
            theirs.close()

    def call(self, job: Callable[..., Any], *args: Any, say: Callable[[str], None]) -> Any:
        """Run `job(*args, say)` there."""
        self.start()
        deadline, step = time.monotonic() + self.timeout, "starting"
        try:
            self.pipe.send((job, args))
            while self.pipe.poll(max(deadline - time.monotonic(), 0)):
                kind, value = self.pipe.recv()
                if kind == "result":
                    return value
                if kind == "error":
                    problem = value
                    break
                say(step := value)
            else:
                problem = f"it was stopped after {self.timeout:g} s"
        except (EOFError, OSError):
            self.process.join(5)
            problem = f"its process ended with code {self.process.exitcode}"
        self.close(patience=0)
        raise WorkerError(f"{problem} (last step: {step})")

    def close(self, patience: float = 5.0) -> None:
        if self.process is not None:
            self.pipe.close()
            self.process.join(patience)
            self.process.kill()
            self.process.join()
            self.process = None


def _serve(pipe: Any, modules: tuple[str, ...]) -> None:
    for module in modules:
        importlib.import_module(module)
    while True:
        try:
            job, args = pipe.recv()
        except (EOFError, KeyboardInterrupt):
            return
        try:
            pipe.send(("result", job(*args, lambda line: pipe.send(("step", line)))))
        except KeyboardInterrupt:
            return
        except Exception as error:
            if not isinstance(error, WarpsmithError):
                traceback.print_exc()
            pipe.send(("error", f"{type(error).__name__}: {error}".partition("\n")[0]))
