"""Shares a GPU's memory among processes that compile side by side."""

import contextlib
import fcntl
import math
import random
import time
from collections.abc import Iterator

import torch

from warpsmith.base import settings
from warpsmith.measure import memory

_SHARES = 32
_USABLE = 0.75  # the rest is for each process's context and binaries


@contextlib.contextmanager
def reserved(need: float, device: torch.device) -> Iterator[None]:
    """Waits until `need` bytes are nobody else's. One that needs more than all gets all."""
    if device.type != "cuda":
        yield
        return
    total = _USABLE * torch.cuda.get_device_properties(device).total_memory
    with shares(str(device), min(math.ceil(need / total * _SHARES), _SHARES)):
        try:
            yield
        finally:
            memory.release()


@contextlib.contextmanager
def shares(name: str, count: int) -> Iterator[None]:
    """Each share is a locked file, so a process that dies gives its shares back."""
    folder = settings.cache_dir() / "room" / name
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        with contextlib.ExitStack() as files:
            held = 0
            for number in range(_SHARES):
                if held < count:
                    file = files.enter_context((folder / str(number)).open("w"))
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        held += 1
            if held == count:
                yield
                return
        time.sleep(random.SystemRandom().uniform(0.05, 0.25))
