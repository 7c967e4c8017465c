"""Measuring the memory that a call needs, and recognising that it ran out."""

import contextlib
import gc
import itertools
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler_legacy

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
    # The CPU allocator keeps no statistics, but it tells a profiler of every block. This is the
    # older of PyTorch's two profilers: the newer one loads GPU libraries and writes to stderr.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        config = profiler_legacy.profile(profile_memory=True).config()
    torch.autograd._enable_profiler_legacy(config)
    try:
        call()
    finally:
        threads: Any = torch.autograd._disable_profiler_legacy()
    events = list(itertools.chain(*threads))
    blocks = [event for event in events if event.kind() == "memory_alloc"]
    blocks.sort(key=events[0].cpu_elapsed_us)
    return max(itertools.accumulate((block.cpu_memory_usage() for block in blocks), initial=0))


def available_bytes(device: torch.device) -> float:
    """How much more could be allocated now; infinite if that is unknown."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [math.inf]
    with contextlib.suppress(OSError, IndexError, ValueError):
        limits.append(1024 * int(_read("/proc/meminfo").split("MemAvailable:")[1].split()[0]))
    with contextlib.suppress(OSError, IndexError, ValueError):  # a container's own limit
        used = int(_read("/sys/fs/cgroup/memory.stat").split("anon ")[1].split()[0])
        limits.append(int(_read("/sys/fs/cgroup/memory.max")) - used)
    return min(limits)


def _read(path: str) -> str:
    return Path(path).read_text()
