"""The cores that this process may run on."""

import os


def allowed() -> list[int]:
    """The calling thread's logical cores, or all where the system has no affinity masks."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
