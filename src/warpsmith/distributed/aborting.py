"""Ending the kernels of several process groups, of which any may be the one that is stuck."""

import threading
from collections.abc import Iterable
from typing import Any

from warpsmith.distributed.team import start_or_run


def abort_all(groups: Iterable[Any]) -> None:
    """All at once: NCCL's abort frees memory, and so may wait for another group's kernel."""
    threads = [
        threading.Thread(target=group.abort, name="warpsmith-abort", daemon=True)
        for group in groups
    ]
    for thread in threads:
        start_or_run(thread)
    for thread in threads:
        if thread.is_alive():
            thread.join()
