"""Partitions as threads that move one at a time, in a seeded random order.

Each keeps a vector clock of what it has synchronised with. So a race is an error even under a
schedule in which the two accesses happened to come in the right order.
"""

import dataclasses
import inspect
import random
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from warpsmith.base.errors import WarpsmithError

FILENAME = "<kernel>"
Stamp = tuple[object, int]  # a partition or a barrier, and a time on its own count
_running = threading.local()


class SimulationError(WarpsmithError):
    """On a GPU the kernel would race, hang, fault or not compile."""


class _Stopped(BaseException):
    """Unwinds a partition after another has failed."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise SimulationError(message)


def current() -> "Partition":
    return _running.partition


def _kernel_lines(frames: Iterable[tuple[FrameType, int]]) -> list[int]:
    return [line for frame, line in frames if frame.f_code.co_filename == FILENAME]


class Clock(dict[object, int]):
    def join(self, other: "Clock") -> None:
        self.update({who: time for who, time in other.items() if time > self.get(who, 0)})

    def knows(self, stamp: Stamp | None) -> bool:
        return stamp is not None and self.get(stamp[0], 0) >= stamp[1]


@dataclasses.dataclass(eq=False)
class Partition:
    program: "Program"
    name: str
    warps: int
    clock: Clock = dataclasses.field(default_factory=Clock)
    products: list[Any] = dataclasses.field(default_factory=list)  # not waited for, oldest first
    stores: list[Any] = dataclasses.field(default_factory=list)  # likewise
    turn: threading.Semaphore = dataclasses.field(default_factory=lambda: threading.Semaphore(0))
    ready: Callable[[], bool] = lambda: True
    waits_for: Callable[[], str] = str

    def stamp(self) -> Stamp:
        self.clock[self] = self.clock.get(self, 0) + 1
        return self, self.clock[self]

    def place(self, lines: Sequence[int] | None = None) -> str:
        """The partition and its lines, innermost first. By default, where it stands now."""
        lines = lines or _kernel_lines(traceback.walk_stack(inspect.currentframe()))
        return f"{self.name}, line {' from '.join(map(str, lines))}"

    def pause(
        self, ready: Callable[[], bool] = lambda: True, what: Callable[[], str] = str
    ) -> None:
        """Lets others move, and returns at a moment when `ready` holds."""
        frame = inspect.currentframe()
        self.ready = ready
        self.waits_for = lambda: (
            f"{self.place(_kernel_lines(traceback.walk_stack(frame)))} waits for {what()}"
        )
        self.program.hand_over()
        self._await_turn()

    def _await_turn(self) -> None:
        self.turn.acquire()
        if self.program.error:
            raise _Stopped

    def run(self, function: Callable[..., Any], args: Sequence[object]) -> None:
        _running.partition = self
        try:
            self._await_turn()
            with np.errstate(all="ignore"):
                function(*args)
            require(not self.products, "it ends with a wgmma that no wait covers")
            self.program.live.remove(self)
            if self.program.live:
                self.program.hand_over()
        except _Stopped:
            pass
        except BaseException as error:
            self.program.fail(self, error)


class Program:
    """One block of the grid."""

    def __init__(self, text: str, index: int, count: int, rng: random.Random):
        self.text, self.index, self.count, self.rng = text, index, count, rng
        self.live: list[Partition] = []
        self.pending: list[Callable[[], None]] = []  # each completes an asynchronous copy
        self.allocations: list[Any] = []
        self.named_barriers: dict[int, Any] = {}
        self.reserved_barriers = {0}
        self.atomics = 0
        self.error: BaseException | None = None
        self._speeds: dict[Partition | None, float] = {}

    def hand_over(self) -> None:
        while True:
            able: list[Partition | None] = [p for p in self.live if p.ready()]
            able += [None] * bool(self.pending)
            if not able:
                waits = "".join(f"\n  {p.waits_for()}" for p in self.live)
                raise SimulationError(f"deadlock:{waits}")
            # Uneven speeds that last a while let one party run far ahead of the others.
            if self.rng.random() < 0.02:
                self._speeds.clear()
            speeds = [self._speeds.setdefault(p, 100 ** self.rng.random()) for p in able]
            (chosen,) = self.rng.choices(able, speeds)
            if chosen is not None:
                return chosen.turn.release()
            self.pending.pop(self.rng.randrange(len(self.pending)))()

    def fail(self, partition: Partition, error: BaseException) -> None:
        if self.error is None and isinstance(error, Exception):
            lines = _kernel_lines(traceback.walk_tb(error.__traceback__))[::-1]
            cause = str(error) if isinstance(error, SimulationError) else repr(error)
            place = partition.place(lines) if lines else partition.name
            quoted = "".join(f"\n  {n}: {self.text.splitlines()[n - 1].strip()}" for n in lines)
            self.error = SimulationError(f"program {self.index}, {place}: {cause}{quoted}")
            self.error.__cause__ = error
        self.error = self.error or error
        for other in list(self.live):
            other.turn.release()

    def run(self, function: Callable[..., Any], args: Sequence[object]) -> None:
        default = Partition(self, "default partition", 4)
        self.live.append(default)
        default.turn.release()
        default.run(function, args)
        if self.error:
            raise self.error


def nap() -> None:
    """A partition that polls sleeps until an atomic runs, so a deadlock is still one."""
    me = current()
    seen = me.program.atomics
    me.pause(lambda: me.program.atomics > seen, lambda: "an atomic operation")


def warp_specialize(
    functions_and_args: Sequence[tuple[Callable[..., Any], Sequence[object]]],
    worker_num_warps: Sequence[int],
    worker_num_regs: Sequence[int],
) -> Any:
    default, program = current(), current().program
    (function, args), *rest = functions_and_args
    require(len(program.live) == 1, "warp_specialize cannot be nested")
    require(
        len(rest) == len(worker_num_warps) == len(worker_num_regs),
        "warp_specialize needs a count of warps and of registers for each worker",
    )
    workers = []
    for i, (job, warps) in enumerate(zip(rest, map(int, worker_num_warps))):
        name = f"partition {i + 1} ({job[0].__name__})"
        workers.append(Partition(program, name, warps, Clock(default.clock)))
        # Triton's own: one to start the workers, and one for each worker of several warps.
        program.reserved_barriers |= {1, i + 2} if warps > 1 else {1}
        program.live.append(workers[-1])
        threading.Thread(target=workers[-1].run, args=job, daemon=True).start()
    result = function(*args)
    default.pause(lambda: len(program.live) == 1, lambda: "the workers to end")
    for worker in workers:
        default.clock.join(worker.clock)
    return result
