"""Measuring the memory that a call needs, and recognising that it ran out."""

import gc
import itertools
from collections.abc import Callable

import torch

_EXHAUSTED = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this error, or one that it wraps, is a failed allocation on any device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, RuntimeError) and any(words in str(error) for words in _EXHAUSTED):
        return True
    inner = error.__cause__ or getattr(error, "inner_exception", None)
    return inner is not None and is_out_of_memory(inner)


def release() -> None:
    """Give back what a failed call held. Call it after the `except` block, which keeps frames."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """Run `call` once: the most that PyTorch's allocator held beyond what was live before.

    None where that cannot be measured: on other devices, or on a CPU under another profiler.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu" or torch.autograd._profiler_enabled():
        call()
        return None
    # The CPU allocator keeps no statistics, but it tells the profiler of every block.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    blocks = [
        event
        for event in profile.kineto_results.events()
        if event.name() == "[memory]" and event.device_type() == torch.autograd.DeviceType.CPU
    ]
    blocks.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in blocks), initial=0))
