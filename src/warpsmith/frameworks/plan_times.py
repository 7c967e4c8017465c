"""Timing the verified plans of a model whose memory PyTorch's allocator does not see."""

from collections.abc import Callable, Mapping

import torch

from warpsmith.measure.timing import time_interleaved
from warpsmith.report.optimize import OptimizeReport

_SECONDS = 0.3  # for one plan, unless its calls are slow


def fill_in(
    report: OptimizeReport,
    calls: Mapping[str, Callable[[], object]],
    device: torch.device,
    usual_seconds: float,
) -> None:
    """`usual_seconds` is what one call takes without us. A plan out of memory gets no time."""
    slow = min(7 * len(calls) * usual_seconds, report.budget / 10)
    seconds = max(_SECONDS * len(calls), slow)
    for name, timing in time_interleaved(calls, device, seconds=seconds, memory=False).items():
        record = report.plan(name)
        if timing.out_of_memory:
            record.status, record.reason = "out of memory", "it ran out of memory when timed"
        else:
            record.ms = timing.ms
            record.spread = timing.spread if len(timing.samples) > 1 else None
