"""Running the ladders: each is prepared in a process of its own, and then timed alone."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch

from warpsmith.bench.ladders import depthwise, shallow
from warpsmith.bench.ladders.contest import Contest, Problem
from warpsmith.bench.ladders.records import PARTS, SHALLOW, STEP, Ladder, Study
from warpsmith.bench.records import Settings
from warpsmith.bench.studies import Asked, Running
from warpsmith.bench.worker import Link, Turn, Worker, WorkerError
from warpsmith.measure import memory, turns

_CPU_BATCH = 64
_contests: dict[str, Contest] = {}  # in a worker: prepared, and not yet timed


def problem(name: str, settings: Settings) -> Problem:
    device = torch.device(settings.device)
    if name == SHALLOW:
        return shallow.epoch(
            shallow.Shape(5, 40, 12, 3) if settings.small else shallow.Shape(), device
        )
    shape = depthwise.Shape(_CPU_BATCH) if device.type == "cpu" else depthwise.Shape()
    if settings.small:
        shape = depthwise.Shape(9, 5, 12, 6)
    return depthwise.step(shape, device) if name == STEP else depthwise.path(name, shape, device)


def plan(settings: Settings, asked: Asked) -> Study:
    names = (ladder for name in asked.names for ladder in PARTS.get(name, ()))
    return Study.of(Ladder(name, failure="the run ended before it") for name in names)


def run(study: Study, settings: Settings, running: Running) -> None:
    """As many ladders as there are workers are prepared side by side."""
    turn, ladders, say = Turn(), [], running.say
    names = [ladder.name for ladder in study.ladders]
    names.sort(key=lambda name: name != SHALLOW)  # it compiles most, so it goes first
    count = min(running.workers, len(names))
    workers = [Worker(running.timeout, turn, rank) for rank in range(count)]

    def ask(job: Callable[..., Any], worker: Worker, name: str, *args: object) -> Ladder | None:
        try:
            return worker.call(job, name, *args, say=lambda line: say(f"{name}: {line}"))
        except WorkerError as error:
            return Ladder(name, failure=str(error))

    with futures.ThreadPoolExecutor(len(workers)) as pool:
        tasks: list[futures.Future[Ladder | None]] = []
        try:
            for start in range(0, len(names), len(workers)):
                shares = list(zip(workers, names[start:]))
                tasks = [pool.submit(ask, _prepare, *s, settings, len(shares) > 1) for s in shares]
                failures = [task.result() for task in tasks]
                ladders += [failed or ask(_measure, *s) for failed, s in zip(failures, shares)]
        finally:
            while futures.wait(tasks, timeout=0.1).not_done:  # the run was interrupted
                for worker in workers:
                    worker.kill()
            list(pool.map(Worker.close, workers))
    vars(study).update(vars(Study.of(filter(None, ladders))))


def _prepare(name: str, settings: Settings, shared: bool, link: Link) -> None:
    device = torch.device(settings.device)
    if device.type == "cuda":
        _start_up(device)
    inductor: Any = importlib.import_module("torch._inductor.config")
    with contextlib.ExitStack() as stack:
        # A few kernels do not repay a pool of processes.
        stack.enter_context(inductor.patch(compile_threads=1))
        if shared:
            stack.enter_context(turns.sharing(link.switch, device))
        _contests[name] = Contest(name, problem(name, settings), settings, link.say)
        _contests[name].prepare()
    memory.release()


@functools.cache
def _start_up(device: torch.device) -> None:
    """Pay for imports and the libraries' handles now, and not while others wait for the turn."""
    importlib.import_module("torch._inductor.compile_fx")
    if device.index is not None:
        torch.cuda.set_device(device)
    for dtype in (torch.float32, torch.float64):
        x = torch.ones(2, 4, 4, device=device, dtype=dtype, requires_grad=True)
        y = depthwise.convolve(x @ x, x[0, :, None])
        torch.autograd.grad(y, x, torch.ones_like(y))


def _measure(name: str, link: Link) -> Ladder:
    contest = _contests.pop(name)
    contest.say = link.say
    ladder = contest.measure()
    del contest
    torch.compiler.reset()
    memory.release()
    return ladder
