"""The one timer.

A GPU slows down under sustained load and a shared CPU drifts, so contenders take turns over
several rounds, in rotating order, and each is summed up by its median.
"""

import contextlib
import functools
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from warpsmith.base.errors import InputError
from warpsmith.measure import turns
from warpsmith.measure.memory import is_out_of_memory, peak_bytes, release

Result = TypeVar("Result")
_MOST_CALLS = 10_000
# A device-only batch is short: it has to fit in the driver's queue, and a tuner times many.
_QUEUED_CALLS = 32
_QUEUED_SECONDS = 2e-3
_CYCLES_A_SECOND = 2e9


@dataclass(frozen=True)
class Timing:
    ms: float  # the median over rounds of the time of one call; infinite if out of memory
    spread: float = 0.0  # the interquartile range of the rounds, as a fraction of the median
    peak_bytes: int | None = None  # beyond what was live before; None if not measured
    samples: tuple[float, ...] = ()  # ms a call, one for each round
    calls: int = 0  # in each round
    out_of_memory: bool = False


@turns.held()
def time_interleaved(
    contenders: Mapping[str, Callable[[], object]],
    device: torch.device | str,
    *,
    seconds: float = 1.0,
    rounds: int = 7,
    device_only: bool = False,
    memory: bool = True,
    slowest: Callable[[float], float] | None = None,
    calls: int | None = None,
) -> dict[str, Timing]:
    """Time batches of back-to-back calls, host time included, waiting for every stream.

    `seconds` is the budget for all rounds together. Each contender is called twice before them,
    to warm up and to size its batch. A slow one gets one call a round and then fewer rounds.
    One that runs out of memory is marked and the others go on; any other error is raised.

    `device_only` leaves out the host's time, and counts only work that the current stream runs
    or waits for. Its batches are at most 2 ms long, whatever the budget, on a CPU too.

    For ranks that time collectives together, `slowest` turns this rank's time into the largest of
    all. Every decision follows from those, so the ranks make the same calls. Any error is raised.

    With `calls` the caller has warmed the contenders up, and each gets just `rounds` batches of
    that many calls. Memory is not measured.
    """
    if not 0 < seconds < math.inf or rounds < 1:
        raise InputError(
            f"timing needs a positive budget and at least one round, got {seconds=} and {rounds=}"
        )
    if slowest and device_only:
        raise InputError("ranks cannot time the device alone: one might repeat a batch")
    if calls is not None and (calls < 1 or device_only):
        raise InputError(f"a given batch has at least one call and host time too, got {calls=}")
    device = torch.device(device)
    entries = {
        name: _Entry(call, device, device_only, slowest) for name, call in contenders.items()
    }
    order = list(entries.values())
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        for entry in order:
            if calls:
                entry.calls, entry.rounds = calls, rounds
            else:
                entry.attempt(functools.partial(entry.prepare, seconds, len(order), rounds, memory))
        for turn in range(rounds):
            for entry in order:
                # A contender with fewer rounds has them spread evenly over the run.
                if (turn + 1) * entry.rounds // rounds > turn * entry.rounds // rounds:
                    entry.attempt(entry.sample)
            order = order[1:] + order[:1]
    return {name: entry.timing() for name, entry in entries.items()}


def time_once(call: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    """The result, and the milliseconds from an idle device to an idle one, on every stream."""
    wait(device)
    with no_collection():
        start = time.perf_counter()
        result = call()
        wait(device)
        return result, 1e3 * (time.perf_counter() - start)


@dataclass
class _Entry:
    call: Callable[[], object]
    device: torch.device
    device_only: bool
    slowest: Callable[[float], float] | None
    calls: int = 1
    rounds: int = 0
    host_seconds: float = 0.0  # to issue one call
    peak: int | None = None
    out_of_memory: bool = False
    samples: list[float] = field(default_factory=list)

    def attempt(self, step: Callable[[], None]) -> None:
        if self.out_of_memory:
            return
        try:
            step()
        except Exception as error:
            if self.slowest or not is_out_of_memory(error):
                raise
            self.out_of_memory = True
        if self.out_of_memory:
            release()

    def prepare(self, budget: float, contenders: int, rounds: int, memory: bool) -> None:
        """Warm up, measure memory, and choose the size and number of batches."""
        share = budget / contenders
        batch, most = share / (rounds + 1), _MOST_CALLS
        if self.device_only:
            batch, most = min(batch, _QUEUED_SECONDS), _QUEUED_CALLS

        def probe() -> None:
            self.peak = peak_bytes(self.call, self.device)

        self.call()
        cost = self._wall(probe if memory else self.call, 1)
        if memory and cost < budget:  # measuring memory took time of its own
            cost = self._wall(self.call, 1)
        if cost < batch / 2:  # a lone call pays for waking the device; a batch does not
            cost = self._wall(self.call, min(int(batch / cost), most))
        self.calls = max(1, min(int(batch / cost), most))
        self.rounds = min(rounds, max(1, int(share / cost), min(3, int(budget / cost))))

    def sample(self) -> None:
        queued = self.device_only and self.device.type == "cuda"
        self.samples.append(1e3 * (self._queued() if queued else self._wall(self.call, self.calls)))

    def timing(self) -> Timing:
        if self.out_of_memory:
            return Timing(math.inf, out_of_memory=True)
        median, spread = statistics.median(self.samples), 0.0
        if len(self.samples) > 1 and median > 0:
            low, _, high = statistics.quantiles(self.samples, method="inclusive")
            spread = (high - low) / median
        return Timing(median, spread, self.peak, tuple(self.samples), self.calls)

    def _wall(self, call: Callable[[], object], calls: int) -> float:
        """Seconds a call, from an idle device to an idle device."""

        def batch() -> None:
            start = time.perf_counter()
            for _ in range(calls):
                call()
            self.host_seconds = (time.perf_counter() - start) / calls

        own = max(time_once(batch, self.device)[1] / 1e3 / calls, 1e-9)
        return self.slowest(own) if self.slowest else own

    def _queued(self) -> float:
        """Seconds a call on the GPU, which is kept asleep until the whole batch is queued."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        pause = min(1.5 * self.host_seconds * self.calls + 2e-4, 0.02)
        # The second try is for a host that stalled. A call that synchronises is late on both.
        for patience in (1, 3):
            wait(self.device)
            with no_collection():
                stall(patience * pause)
                start.record()
                for _ in range(self.calls):
                    self.call()
                end.record()
                late = start.query()
            if not late:
                break
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / self.calls


def stall(seconds: float) -> None:
    """Keep the current CUDA stream busy for about this long, so that work queues up behind it."""
    torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """A garbage collection would be charged to whichever contender happened to be running."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
