"""Runs a call's steps on several streams, while they are being captured as one CUDA graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from warpsmith.base.driver import bindings, checked
from warpsmith.base.errors import Unsupported
from warpsmith.measure.timing import stall
from warpsmith.runtime.lanes import MOST_LANES, Schedule
from warpsmith.runtime.steps import Step
from warpsmith.runtime.tracing import Launch, Tracer

_OTHER_STEPS = "its launches differ from one call to the next"
_PAUSE_SECONDS = 2e-4  # in which the host can issue a step
_EVENT_SECONDS = 2e-6  # what a pair of events adds to a step
_LEAST_SECONDS = 1e-6


def new_streams(device: torch.device) -> list[Any]:
    """The critical path's has the higher priority."""
    return [torch.cuda.Stream(device, priority=-(lane == 0)) for lane in range(MOST_LANES)]


def launches_on(stream: Any) -> bool:
    """Whether anything has been captured on this stream itself."""
    asked = bindings("driver").cuStreamGetCaptureInfo(stream.cuda_stream)
    return bool(checked(asked, "asking about a capture"))


class Stopwatch:
    """Times each step of a run alone. The GPU pauses before each, to hide the host's time."""

    def __init__(self) -> None:
        self._events: list[list[Any]] = []

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        start, end = pair = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self._events.append(pair)
        stall(_PAUSE_SECONDS)
        start.record()
        yield
        end.record()

    def seconds(self) -> list[float]:
        torch.cuda.synchronize()
        taken = (start.elapsed_time(end) / 1e3 for start, end in self._events)
        return [max(each - _EVENT_SECONDS, _LEAST_SECONDS) for each in taken]


class Branched(Tracer):
    """Follows a schedule that was made for `expected`, and raises Unsupported if the steps differ.

    The current stream only forks and joins the lanes, and owns what is allocated between steps.
    """

    def __init__(
        self, device: torch.device, expected: Sequence[Step], plan: Schedule, streams: Sequence[Any]
    ) -> None:
        super().__init__(device)
        self._expected, self._plan, self._streams = expected, plan, streams
        self._awaited = {other for others in plan.waits.values() for other in others}
        self._events: dict[int, Any] = {}
        self._held: dict[int, torch.UntypedStorage] = {}

    def trace(self, work: Callable[[], Any]) -> Any:
        origin = torch.cuda.current_stream()
        used = [self._streams[lane] for lane in sorted(set(self._plan.lanes.values()))]
        for stream in used:
            stream.wait_stream(origin)
        try:
            result = super().trace(work)
            if len(self.steps) != len(self._expected):
                raise Unsupported(_OTHER_STEPS)
            if launches_on(origin):
                raise Unsupported("it launches a kernel whose arguments cannot be seen")
            return result
        finally:
            for stream in used:
                origin.wait_stream(stream)
            self._held.clear()

    @contextlib.contextmanager
    def around(self, launch: Launch) -> Iterator[None]:
        if (at := len(self.steps)) not in self._plan.lanes:
            yield
            return
        stream = self._streams[self._plan.lanes[at]]
        for other in self._plan.waits[at]:
            stream.wait_event(self._events[other])
        with torch.cuda.stream(stream):
            yield
        if at in self._awaited:
            self._events[at] = stream.record_event()

    def after(self, tensors: list[torch.Tensor]) -> None:
        at = len(self.steps) - 1
        if at >= len(self._expected) or self.steps[at] != self._expected[at]:
            raise Unsupported(_OTHER_STEPS)
        if at in self._plan.lanes:
            storages = (tensor.untyped_storage() for tensor in tensors)
            self._held |= {self.numbers[storage]: storage for storage in storages}
            for number in self._plan.releases.get(at, ()):
                del self._held[number]
