"""The measured search: compile a kernel's candidate schedules side by side, and time them."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warpsmith.base import affinity, cache
from warpsmith.base.errors import Unsupported
from warpsmith.compiler.bound import Bound
from warpsmith.compiler.generate import Emitter, Generator
from warpsmith.compiler.ir.nodes import Tensor
from warpsmith.compiler.options import Options
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.space import Candidates, Schedule, is_starved
from warpsmith.compiler.schedule.window_nest import windows_apart
from warpsmith.compiler.steps import Step
from warpsmith.compiler.version import compiler_version
from warpsmith.compiler.window_steps import Cuda, Windows
from warpsmith.measure.timing import time_interleaved

log = logging.getLogger(__name__)
SAMPLE = 2**20  # elements of a result that are compared
SMALL_BYTES = 2**20  # a kernel that touches less than this is bound by its launch


class Search:
    """`tensors` holds what the stages so far have read and written; without it nothing is run.

    With `ahead`, it compiles all that it would time, and notes in `untimed` that there was some.
    """

    def __init__(
        self,
        generator: Generator,
        options: Options,
        tensors: dict[Tensor, torch.Tensor] | None,
        ahead: bool = False,
    ):
        self.generator, self.options, self.tensors = generator, options, tensors
        self.ahead, self.untimed = ahead, False
        self.choices: dict[str, Any] = {}
        self.failures: dict[tuple[Fused, Emitter], str] = {}
        self._generated: dict[tuple[Fused, Schedule], list[Step]] = {}

    def best(self, fused: Fused) -> list[Step]:
        if self.generator.emitter(Cuda).windows(fused) is not None:
            return self._best_of_windows(fused)
        steps = self._chosen(fused)
        for emitter in reversed(self.generator.offered):
            if not emitter.general and all(step.emitter != emitter.name for step in steps):
                emitter.excuse(fused, steps, self.failures.get((fused, emitter)))
        return steps

    def _best_of_windows(self, fused: Fused) -> list[Step]:
        """What the `cuda` emitter leaves is taken apart for the others."""
        cuda = self.generator.emitter(Cuda)
        if isinstance(cuda.windows(fused), Windows):
            try:
                return self._chosen(fused)
            except Unsupported as why:
                cuda.leave(fused, why)
        if fused.columns:
            parts = (dataclasses.replace(part, columns=None) for part in fused.parts())
            return [step for part in parts for step in self.best(part)]
        *windows, rest = windows_apart(fused, self.generator.sizes, self.generator.scratch)
        steps = [step for part in windows for step in self.best(part)]
        # What the windows write does not exist yet, so the rest cannot be timed.
        last = self._first(rest, self.generator.key(rest)) if windows else self._chosen(rest)
        for step in last:
            step.fallback = str(cuda.windows(fused))
        return [*steps, *last]

    def _drop(self, fused: Fused, schedule: Schedule, error: object) -> None:
        log.info("dropped %s: %s", schedule, error)
        owner = self.generator.owner(schedule)
        self.failures.setdefault((fused, owner), f"{owner.name}: {_last_line(error)}")

    def _is_plain(self, schedule: Schedule) -> bool:
        return self.generator.owner(schedule) is self.generator.triton

    def _chosen(self, fused: Fused) -> list[Step]:
        key = self.generator.key(fused)
        given = self.options.choices
        timed = self.options.tune_seconds and (self.ahead or self.tensors is not None)
        if given is not None or not timed:
            return self._replay(fused, key, (given or {}).get(key)) or self._first(fused, key)
        from warpsmith.compiler.emit.triton_runtime import VERSION

        entry = cache.digest(key, compiler_version(), VERSION, str(self.options.emitter))
        if steps := self._replay(fused, key, cache.read("schedules", entry)):
            return steps
        if self.ahead:
            candidates = self.generator.candidates(fused)
            self.untimed |= bool(self._contenders(fused, candidates))
            return self._first(fused, key, candidates)
        with cache.lock("schedules", entry):
            steps = self._replay(fused, key, cache.read("schedules", entry)) or self._tune(
                fused, key
            )
            cache.write("schedules", entry, self.choices[key])
        return steps

    def _replay(self, fused: Fused, key: str, stored: Any) -> list[Step] | None:
        if stored is None:
            return None
        try:
            steps = self.generator.gpu_steps(fused, self.generator.restored(stored))
            self._compile(steps)
        except Exception as error:  # an entry that no longer works is searched for again
            log.info("a stored schedule is of no use: %s", error)
            return None
        self.choices[key] = stored
        return steps

    def _first(self, fused: Fused, key: str, candidates: Candidates | None = None) -> list[Step]:
        failure: Exception | None = None
        promising, last_resort = candidates or self.generator.candidates(fused)
        if self._is_plain(last_resort) and not any(map(self._is_plain, promising)):
            promising = [*promising, *self.generator.triton.plain(fused, True).promising]
        # With no timing to go by, a schedule that spills gives way to the next, if that does not.
        pair = [schedule for schedule in promising[:2] if not self._is_plain(schedule)]
        if len(pair) == 2 and self._spills(fused, pair[0]) and not self._spills(fused, pair[1]):
            promising = promising[1:]
        for schedule in (*promising, last_resort):
            try:
                steps = self.generator.gpu_steps(fused, schedule)
                self._compile(steps)
            except Exception as error:  # Triton fails in many ways; the next schedule may not
                self._drop(fused, schedule, error)
                failure = error
            else:
                self.choices[key] = dataclasses.asdict(schedule)
                return steps
        raise Unsupported(f"no schedule compiled: {_last_line(failure)}") from failure

    def _spills(self, fused: Fused, schedule: Schedule) -> bool:
        values = self.generator.sizes.values
        with contextlib.suppress(Exception):  # a failure is reported when it is compiled for use
            return any(step.spills(values) for step in self.generator.gpu_steps(fused, schedule))
        return True

    def _try(self, fused: Fused, schedule: Schedule) -> list[Step] | None:
        try:
            if (fused, schedule) not in self._generated:
                self._generated[fused, schedule] = self.generator.gpu_steps(fused, schedule)
            return self._generated[fused, schedule]
        except Exception as error:
            self._drop(fused, schedule, error)
            return None

    def _compile(self, steps: Sequence[Step]) -> None:
        for step in steps:
            step.compile(self.generator.sizes.values, load=self.tensors is not None)

    def device(self) -> torch.device:
        assert self.tensors is not None
        return next((t.device for t in self.tensors.values()), torch.device("cuda"))

    def _contenders(self, fused: Fused, candidates: Candidates) -> dict[Schedule, list[Step]]:
        """The schedules to time, compiled. There are none where the choice cannot matter."""
        plans = {s: steps for s in candidates.promising if (steps := self._try(fused, s))}
        sizes = self.generator.sizes
        touched = [
            t for steps in list(plans.values())[:1] for step in steps for t in step.kernel.tensors()
        ]
        small = sum(sizes.count(t.shape) * t.dtype.itemsize for t in touched) < SMALL_BYTES
        if len(plans) < 2 or (small and not self._is_starved(plans)):
            return {}
        return {schedule: plans[schedule] for schedule in self._compile_all(fused, plans)}

    def _tune(self, fused: Fused, key: str) -> list[Step]:
        assert self.tensors is not None
        candidates = self.generator.candidates(fused)
        if not (plans := self._contenders(fused, candidates)):
            return self._first(fused, key, candidates)
        ready, sizes = list(plans), self.generator.sizes
        inputs, values = list(self.tensors), list(self.tensors.values())
        runs = {
            str(n): Bound(plans[s], inputs, (), sizes, self.device()) for n, s in enumerate(ready)
        }
        times = time_interleaved(
            {name: lambda run=run: run(values) for name, run in runs.items()},  # type: ignore[misc]
            self.device(),
            seconds=min(self.options.tune_seconds / 4, 0.5),
            rounds=5,
            device_only=True,
            memory=False,
        )
        for name, timing in times.items():
            log.info("%.4f ms: %s %s", timing.ms, key[:6], dataclasses.astuple(ready[int(name)]))
        ranked = [ready[int(name)] for name in sorted(times, key=lambda name: times[name].ms)]
        winner = self._first_to_agree(fused, {schedule: plans[schedule] for schedule in ranked})
        self.choices[key] = dataclasses.asdict(winner)
        return plans[winner]

    def _is_starved(self, plans: Mapping[Schedule, list[Step]]) -> bool:
        """Under a CUDA graph, such a kernel takes several times as long as its launch."""
        sizes, device = self.generator.sizes, self.generator.device
        first = next(filter(self._is_plain, plans), None)
        return first is not None and is_starved(plans[first][0].kernel, first, sizes, device)

    def _first_to_agree(self, fused: Fused, plans: Mapping[Schedule, list[Step]]) -> Schedule:
        """Assemblers have miscompiled Hopper's products, so others must agree with Triton."""
        known, sizes = self.tensors or {}, self.generator.sizes

        @functools.cache
        def results(schedule: Schedule) -> tuple[torch.Tensor, ...]:
            run = Bound(plans[schedule], list(known), fused.written(), sizes, self.device())
            return run(list(known.values()))

        plain = next(filter(self._is_plain, plans), None)
        for schedule in plans:
            if plain in (None, schedule) or all(map(_alike, results(schedule), results(plain))):
                return schedule
            self._drop(fused, schedule, "its results differed from the triton emitter's")
        raise AssertionError("the reference is among the plans")

    def _compile_all(self, fused: Fused, plans: Mapping[Schedule, list[Step]]) -> list[Schedule]:
        """The schedules that compile within the time allowed, in their order."""
        seconds = min(self.options.tune_seconds, threading.TIMEOUT_MAX)
        cores = len(affinity.allowed())
        start = _give_way if self.ahead else None
        with concurrent.futures.ThreadPoolExecutor(cores, initializer=start) as pool:
            jobs = {
                s: [pool.submit(self._compile, [step]) for step in steps]
                for s, steps in plans.items()
            }
            concurrent.futures.wait([job for group in jobs.values() for job in group], seconds)
            pool.shutdown(cancel_futures=True)
        ready = []
        for schedule, group in jobs.items():
            errors = ("no time was left" if job.cancelled() else job.exception() for job in group)
            if error := next(filter(None, errors), None):
                self._drop(fused, schedule, error)
            else:
                ready.append(schedule)
        for schedule in ready:
            self.failures.pop((fused, self.generator.owner(schedule)), None)
        return ready


class Unbuilt(Search):
    """Takes the cost model's first schedule on trust, since building it would take seconds."""

    def _compile(self, steps: Sequence[Step]) -> None:
        pass

    def _spills(self, fused: Fused, schedule: Schedule) -> bool:
        return False


def _give_way() -> None:
    """Another process may be timing calls, and must find a core. Linux does this to one thread."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(19)


def _alike(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    """A test for gross errors only: two orders of summing differ, and may break ties otherwise."""
    got, wanted = (x.flatten()[:: x.numel() // SAMPLE | 1].float() for x in (got, wanted))
    typical = wanted.nan_to_num(0, 0, 0).abs().mean().nan_to_num(0, 0).item()
    close = torch.isclose(got, wanted, rtol=2**-4, atol=typical / 16, equal_nan=True)
    return bool((~close).sum() <= close.numel() // 100)


def _last_line(error: object) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
