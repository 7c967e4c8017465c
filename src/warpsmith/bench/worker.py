"""A process to measure in. A kernel that faults or hangs costs one row, and the rest go on."""

import importlib
import multiprocessing
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from warpsmith.base.errors import WarpsmithError


class WorkerError(WarpsmithError):
    """The job raised, hung or took its process down. The next job gets a new process."""


class Turn:
    """A lock on the device among workers. Of those that wait, the lowest rank goes first."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.holder: int | None = None
        self.waiting: set[int] = set()

    def take(self, rank: int) -> None:
        with self.changed:
            self.waiting.add(rank)
            self.changed.wait_for(lambda: self.holder is None and rank == min(self.waiting))
            self.waiting.remove(rank)
            self.holder = rank

    def release(self, rank: int) -> None:
        with self.changed:
            if self.holder == rank:
                self.holder = None
                self.changed.notify_all()


class Link:
    """A job's way back to the process that gave it out."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe

    def say(self, line: str) -> None:
        self.pipe.send(("step", line))

    def switch(self, wanted: bool) -> None:
        """Wait for the turn at the device, or pass it on."""
        self.pipe.send(("take" if wanted else "release", None))
        if wanted:
            self.pipe.recv()


class Worker:
    def __init__(self, timeout: float, turn: Turn | None = None, rank: int = 0) -> None:
        self.timeout, self.turn, self.rank = timeout, turn or Turn(), rank
        self.process: Any = None

    def start(self, *modules: str) -> None:
        """Optional: lets it import these while something else is going on."""
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, modules))
            process.start()
            self.process = process
            theirs.close()

    def call(self, job: Callable[..., Any], *args: Any, say: Callable[[str], None]) -> Any:
        """Run `job(*args, link)` there. Waiting for the turn does not count as hanging."""
        self.start()
        try:
            return self._follow((job, args), say)
        except WorkerError:
            self.close(patience=0)
            raise
        finally:
            self.turn.release(self.rank)  # only now, when a kernel that hung is off the device

    def _follow(self, message: object, say: Callable[[str], None]) -> Any:
        deadline, step = time.monotonic() + self.timeout, "starting"
        try:
            self.pipe.send(message)
            while self.pipe.poll(max(deadline - time.monotonic(), 0)):
                kind, value = self.pipe.recv()
                if kind == "result":
                    return value
                if kind == "error":
                    problem = value
                    break
                if kind == "take":
                    left = deadline - time.monotonic()
                    self.turn.take(self.rank)
                    deadline = time.monotonic() + left
                    self.pipe.send(None)
                elif kind == "release":
                    self.turn.release(self.rank)
                else:
                    say(step := value)
            else:
                problem = f"it was stopped after {self.timeout:g} s"
        except (EOFError, OSError):
            self.process.join(5)
            problem = f"its process ended with code {self.process.exitcode}"
        raise WorkerError(f"{problem} (last step: {step})")

    def kill(self) -> None:
        """From any thread. A call that is under way then fails."""
        if process := self.process:
            process.kill()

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
            pipe.send(("result", job(*args, Link(pipe))))
        except KeyboardInterrupt:
            return
        except Exception as error:
            if not isinstance(error, WarpsmithError):
                traceback.print_exc()
            pipe.send(("error", f"{type(error).__name__}: {error}".partition("\n")[0]))
