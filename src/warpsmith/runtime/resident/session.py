"""What `warpsmith.resident()` returns."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from warpsmith.base.errors import InputError, Unsupported, WarpsmithError
from warpsmith.measure import devices
from warpsmith.runtime.resident import layout, native
from warpsmith.runtime.resident.custom import Operator
from warpsmith.runtime.resident.machines import Gpu, Host
from warpsmith.runtime.resident.mode import Submitting
from warpsmith.runtime.resident.replay import Recording
from warpsmith.runtime.resident.watch import watch
from warpsmith.runtime.resident.worker import Worker

_INTERCEPTORS = "auto", "native", "python"
# Kept for good: a ring's memory must outlive its bursts, and operators are costly.
_workers: dict[tuple[torch.device, int], Worker] = {}
_inherited: list[Worker] = []
_finding = threading.Lock()


class _Blocks(threading.local):
    def __init__(self) -> None:
        self.open: list[contextlib.ExitStack] = []


_blocks = _Blocks()


def _after_fork() -> None:
    _inherited.extend(_workers.values())  # a child cannot free pinned memory
    _workers.clear()


os.register_at_fork(after_in_child=_after_fork)


def _worker_for(given: torch.device | str | None) -> Worker:
    device = devices.parse(given)
    if device.type == "cpu":
        key = Host.device, 0
    elif device.type == "cuda" and torch.cuda.is_available():
        stream = torch.cuda.current_stream(device)
        key = stream.device, stream.cuda_stream
    else:
        raise Unsupported(f"resident() needs a CPU or an NVIDIA GPU that is present, not {device}")
    with _finding:
        if key not in _workers:
            _workers[key] = Worker(Host() if device.type == "cpu" else Gpu(key[0]))
        return _workers[key]


class Stats(NamedTuple):
    tasks: int  # that the worker has run
    bursts: int  # each is one launch
    operators: int  # in the table, whichever object compiled them
    busy: float  # the share of the bursts' time that went on fetching and running tasks


class Resident:
    """A context manager, which may be entered any number of times and from several threads."""

    def __init__(self, device: torch.device | str | None, interceptor: str) -> None:
        if interceptor not in _INTERCEPTORS:
            raise InputError(f"interceptor is one of {_INTERCEPTORS}, and got {interceptor!r}")
        self._worker = _worker_for(device)
        self._before = self._totals()
        self._native = None
        try:
            self._native = None if interceptor == "python" else native.interceptor(self._worker)
        except WarpsmithError as why:
            if interceptor == "native":
                raise
            warnings.warn(
                f"resident() intercepts in Python, which is slower than eager: {why}", stacklevel=3
            )

    def __enter__(self) -> "Resident":
        worker = self._worker
        if worker.machine.in_stream and torch.cuda.is_current_stream_capturing():
            raise InputError("resident() cannot be entered while a CUDA graph is captured")
        with contextlib.ExitStack() as stack:
            watch.open(worker)
            stack.callback(watch.close)
            stack.callback(self.flush)
            if not _blocks.open:  # otherwise the outer block intercepts
                stack.enter_context(self._native() if self._native else Submitting(worker, watch))
            _blocks.open.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        _blocks.open.pop().close()

    def flush(self) -> None:
        """Call it before work that reaches the tensors or the stream from outside PyTorch."""
        if self._worker not in _inherited:
            self._worker.ring.settle()

    def operator(
        self, expression: str, inputs: Sequence[str] = "x", dtype: torch.dtype = torch.float32
    ) -> Operator:
        """An elementwise operator from a CUDA C++ expression of `inputs`, such as "x y"."""
        return Operator(self._worker, self._submitted, expression, inputs, dtype)

    def _submitted(self) -> None:
        if not _blocks.open or watch.worker is not self._worker:  # nothing else would end the burst
            self.flush()

    def record(self, function: Callable[..., Any], *args: Any, fuse: bool = True) -> Recording:
        """Run `function(*args)` once, and return a callable that repeats its operations."""
        return Recording(self._worker, function, args, fuse)

    def stats(self) -> Stats:
        """Wait for the worker, and say what it has done since this object was made."""
        self._worker.ring.wait()
        bursts, tasks, busy, alive = (now - then for now, then in zip(self._totals(), self._before))
        return Stats(tasks, bursts, self._worker.operators, busy / alive if alive else 0.0)

    def _totals(self) -> list[int]:
        control = self._worker.ring.control
        return [control[layout.BURST], *control[layout.TOTALS : layout.TOTALS + 3]]
