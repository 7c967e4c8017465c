"""KernelBench's timing of single calls from a cold cache, and finding whose kernels ran."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from warpsmith.base import settings
from warpsmith.measure import devices
from warpsmith.measure.timing import time_once, wait

WARM_UPS = 3
_FLUSH_BYTES = 2**28
_LIBRARY = re.compile(
    r"at::native|at_cuda_detail|cublas|cudnn|nvjet|xmma|^triton_(poi|red|per|tem|for|spl)_|^Mem(cpy|set)"
)
_FUNCTION = re.compile(r"(\w+)\s*(?:[<(]|$)")


def _flush(device: torch.device) -> None:
    if device.type == "cuda":
        torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device).fill_(255)


def idle_to_idle(call: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    """The result and the milliseconds until every stream is done, the host's time included."""
    _flush(device)
    return time_once(call, device)


def between_events(call: Callable[[], Any], device: torch.device, count: int) -> list[float]:
    """KernelBench's way, which sees the current stream alone."""
    for _ in range(WARM_UPS):
        call()
        wait(device)
    torch.cuda.empty_cache()
    times = []
    for _ in range(count + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        _flush(device)
        start.record()
        call()
        end.record()
        wait(device)
        times.append(start.elapsed_time(end))
    return times[1:]


def floor_ms(written: int, device: devices.Device) -> float:
    """No kernel writes this many bytes sooner. Inputs do not count: some need not be read.

    The catalogue's rates are rough, and a cache can take part of the output, hence the margins.
    """
    return 1e3 * max(written - _FLUSH_BYTES // 2, 0) / (2 * device.bandwidth)


def own_share(
    kernels: Iterable[tuple[str, float]], from_pytorch: Collection[str], source: str | None = None
) -> float | None:
    """Of these kernels' time, the part that is not PyTorch's, Inductor's or a vendor's.

    With `source`, a kernel must also be named in it.
    """
    words, total, own = set(re.findall(r"\w+", source or "")), 0.0, 0.0
    for name, time in kernels:
        function = _FUNCTION.search(name.replace("(anonymous namespace)", ""))
        named = source is None or (function is not None and function[1] in words)
        total += time
        own += time if named and name not in from_pytorch and not _LIBRARY.search(name) else 0.0
    return own / total if total else None


def profiled_share(call: Callable[[], Any], device: torch.device, source: str) -> float | None:
    settings.quieten_profiler()
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
        call()
        wait(device)
    events = list(profile.events() or ())
    theirs = {k.name for event in events if event.name.startswith("aten::") for k in event.kernels}
    on_gpu = [
        (event.name, event.time_range.elapsed_us())
        for event in events
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]
    # Nothing ties the kernels of a replayed graph to the operations that were captured.
    replayed = any("GraphLaunch" in event.name for event in events)
    return own_share(on_gpu, theirs, source if replayed else None)
