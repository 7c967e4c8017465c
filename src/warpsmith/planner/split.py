"""Whose code the time of one call goes to, according to PyTorch's profiler."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import DeviceType, profiler, profiler_legacy
from torch.profiler import ProfilerActivity

from warpsmith.report.optimize import TimeSplit

_REGION = "warpsmith::"
_INDUCTOR_GRAPH = "## Call CompiledFxGraph"


def split_time(call: Callable[[], object], device: torch.device) -> TimeSplit | None:
    """Profile one call. None where the profiler is in use already or sees nothing."""
    if torch.autograd._profiler_enabled() or device.type not in ("cpu", "cuda"):
        return None
    split = TimeSplit(0.0, 0.0, 0.0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the profilers' advice is for those who chose them
        if device.type == "cuda":
            activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
            with torch.profiler.profile(activities=activities) as profile:
                call()
                torch.cuda.synchronize(device)
            _add_kernels(split, profile.events() or ())
        else:
            # The newer profiler looks for a GPU, and prints an error where there is none.
            with profiler_legacy.profile() as host:
                # Unlike the newer one, it does not raise the flag that makes code label itself.
                profiler._set_is_profiler_enabled(True)
                try:
                    call()
                finally:
                    profiler._set_is_profiler_enabled(False)
            events: Any = host.function_events
            _add_host_events(split, (event for event in events if event.cpu_parent is None))
    return split if split.warpsmith_ms + split.inductor_ms + split.vendor_ms > 0 else None


def _add_kernels(split: TimeSplit, events: Iterable[Any]) -> None:
    for event in events:
        # Annotations are mirrored on the GPU's timeline, where they span the kernels inside them.
        if event.device_type != DeviceType.CUDA or event.is_user_annotation:
            continue
        ms = event.time_range.elapsed_us() / 1e3
        if event.name.startswith("ws_"):
            split.warpsmith_ms += ms
        elif event.name.startswith("triton_"):
            split.inductor_ms += ms
        elif not event.name.startswith((_REGION, _INDUCTOR_GRAPH)):
            split.vendor_ms += ms


def _add_host_events(split: TimeSplit, events: Iterable[Any]) -> None:
    for event in events:
        if event.name.startswith(_REGION):
            split.warpsmith_ms += event.cpu_time_total / 1e3
        elif event.name.startswith(("aten::", "mkldnn::", "mkl::")):
            split.vendor_ms += event.cpu_time_total / 1e3
        else:
            if event.name.startswith(_INDUCTOR_GRAPH):  # its C++ loops leave no events
                split.inductor_ms += event.self_cpu_time_total / 1e3
            _add_host_events(split, event.cpu_children)
