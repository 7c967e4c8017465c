"""What a worker is asked to do. It keeps each row that it has prepared until that is measured."""

import contextlib
import dataclasses
import functools
import gc
import importlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from warpsmith.bench import rows
from warpsmith.bench.records import Row, Settings
from warpsmith.bench.worker import Link
from warpsmith.measure import memory, turns

_matches: dict[rows.Case, rows.Match] = {}


@dataclass
class Order:
    case: rows.Case
    settings: Settings
    workers: int = 1  # that share the machine
    dropped: dict[str, str] = field(default_factory=dict)  # peers that took a process down


def prepare(order: Order, part: str, link: Link) -> None:
    with _match(order, link) as match:
        match.prepare(part)


def measure(order: Order, link: Link) -> Row:
    with _match(order, link) as match:
        row = match.measure(crowded=order.workers > 1)
    del _matches[order.case], match
    if not _matches:
        torch.compiler.reset()
    memory.release()
    if order.workers > 1:  # it would be mostly waiting
        for entry in row.entries:
            entry.first_call_seconds = None
    return row


@contextlib.contextmanager
def _match(order: Order, link: Link) -> Iterator[rows.Match]:
    settings, device = order.settings, torch.device(order.settings.device)
    _start_up(device)
    if order.case not in _matches:
        # The budget for compiling is meant for one who has every core.
        settings = dataclasses.replace(settings, tune_seconds=settings.tune_seconds * order.workers)
        _matches[order.case] = rows.Match(order.case, settings, link.say, order.dropped)
    dynamo: Any = importlib.import_module("torch._dynamo.config")
    inductor: Any = importlib.import_module("torch._inductor.config")
    autograd: Any = importlib.import_module("torch._functorch.config")
    with contextlib.ExitStack() as stack:
        # Rows share functions, and past this limit a compiled one would quietly run in eager.
        stack.enter_context(dynamo.patch(recompile_limit=dynamo.accumulated_recompile_limit))
        if order.workers > 1:
            stack.enter_context(turns.sharing(link.switch, device))
            # Or a backward graph would be compiled in mid-step, while its process has the turn.
            stack.enter_context(autograd.patch(force_non_lazy_backward_lowering=True))
            if not _matches[order.case].problem.is_model:
                _give_way()
                # A few kernels do not repay a pool of processes.
                stack.enter_context(inductor.patch(compile_threads=1))
        yield _matches[order.case]


@functools.cache
def _start_up(device: torch.device) -> None:
    """Pay for imports and the libraries' handles now, and not while others wait for the turn."""
    if device.type == "cuda":
        importlib.import_module("torch._inductor.compile_fx")
        if device.index is not None:
            torch.cuda.set_device(device)
        for dtype in (torch.bfloat16, torch.float32, torch.float64):
            x = torch.ones(2, 64, 64, device=device, dtype=dtype)
            (x @ x).softmax(-1).sum().item()
    gc.freeze()  # or every collection walks through all of PyTorch's modules


@functools.cache
def _give_way() -> None:
    """Whole models take the longest, so their workers get the cores first."""
    if hasattr(os, "nice"):
        os.nice(5)


def first_call(name: str, settings: Settings, caches: str, link: Link) -> float:
    """For a fresh process: the seconds of warpsmith's first call, with its caches in a folder."""
    for variable in ("WARPSMITH_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[variable] = os.path.join(caches, variable.lower())
    problem = rows.Problem.load(name, settings)
    if problem.device.type == "cuda":
        importlib.import_module("triton")
    build = rows.from_math if problem.kernel else rows.from_pytorch
    with torch.no_grad():
        return problem.seconds(build(problem, settings)[0])
