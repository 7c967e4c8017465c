"""Programs with one planted bottleneck each. `record_planted.py` records them for the tests.

Each is a context manager that gives a function and its arguments, and is named for its cause.
"""

import contextlib
import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist

from warpsmith.analysis import cores as scheduling


@contextlib.contextmanager
def memory(device):
    def step(x, y):
        return ((x + y) * y).relu() - x

    size = 2**26 if device == "cuda" else 2**23
    yield step, (torch.randn(size, device=device), torch.randn(size, device=device))


@contextlib.contextmanager
def compute(device):
    def step(x, weight):
        return (x @ weight).relu() @ weight

    side, dtype = (4096, torch.bfloat16) if device == "cuda" else (768, torch.float32)
    yield step, tuple(torch.randn(2, side, side, device=device, dtype=dtype))


@contextlib.contextmanager
def launches(device):
    def step(x):
        for _ in range(50):
            x = x.sin() * 0.5
        return x

    yield step, (torch.randn(256, device=device),)


@contextlib.contextmanager
def synchronisation(device):
    def step(x):
        total = 0.0
        for _ in range(20):
            x = x.cos()
            total += x.mean().item()
        return x * total

    yield step, (torch.randn(2**12, device=device),)


class _Files(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.002)  # a slow disk
            yield torch.ones(1024)


@contextlib.contextmanager
def data(device):
    batches = iter(torch.utils.data.DataLoader(_Files(), batch_size=8))

    def step(weight):
        return (next(batches).to(device) @ weight).relu()

    yield step, (torch.randn(1024, 1024, device=device),)


@contextlib.contextmanager
def cores(device):
    """Work that needs a whole core to feed the device, on one that four workers share."""

    def step(x, y):
        for _ in range(800):
            x = x + y
        return x

    size = 2**21 if device == "cuda" else 2**16
    inputs = torch.randn(size, device=device), torch.randn(size, device=device)
    before, spin = scheduling.allowed(), "for _ in range(10**10): pass"
    with contextlib.ExitStack() as stack:
        stack.callback(scheduling.confine, os.getpid(), before)
        scheduling.confine(os.getpid(), before[-1:])
        for _ in range(4):
            worker = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", spin]))
            stack.callback(worker.kill)
        yield step, inputs


@contextlib.contextmanager
def late_rank(device):
    """In a process group. Rank 1 does something slow before each collective."""

    def step(x, weight):
        if dist.get_rank() == 1:
            with torch.profiler.record_function("write_log"):
                time.sleep(0.03)
        gradient = x @ weight
        dist.all_reduce(gradient)
        return gradient.sum().item()

    yield step, tuple(torch.randn(2, 256, 256, device=device))
