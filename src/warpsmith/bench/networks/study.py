"""Running the study of networks. Each framework gets a process of its own on each device."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
from types import ModuleType
from typing import Any

import torch

from warpsmith.analysis import ceilings, cores
from warpsmith.base.errors import Unsupported
from warpsmith.bench.networks import energy
from warpsmith.bench.networks.records import (
    DEVICES,
    GRAPH,
    NETWORKS,
    OURS,
    PYTORCH,
    XLA,
    Cell,
    Networks,
    Sizes,
)
from warpsmith.bench.records import Settings
from warpsmith.bench.studies import Asked, Running
from warpsmith.bench.worker import Link, Worker, WorkerError
from warpsmith.measure import memory
from warpsmith.measure.timing import time_interleaved, time_once
from warpsmith.programs.request import one_line

# With fewer channels, TensorFlow 2.22's gradient of a strided 1 by 1 convolution corrupts the heap.
_SMALL = Sizes(batch=2, side=32, width=16)
_KITS = {PYTORCH: "in_pytorch", OURS: "in_pytorch", GRAPH: "in_keras", XLA: "in_keras"}
_ROUNDS = 3  # for a step that is too slow for more


def plan(settings: Settings, asked: Asked) -> Networks:
    """Every cell, and for those that cannot be measured here, why."""
    study = Networks(_SMALL if settings.small else Sizes(), settings.plans * asked.plans)
    contenders = [name for name in _KITS if name != OURS or study.plans]
    for network, training, device, contender in itertools.product(
        NETWORKS, (True, False), DEVICES, contenders
    ):
        cell = Cell(network, training, device, contender)
        if device == "cuda" and not torch.cuda.is_available():
            cell.reason = "there is no GPU"
        elif asked.device and not settings.device.startswith(device):
            cell.reason = f"only --device {settings.device} was asked for"
        elif contender in (GRAPH, XLA) and importlib.util.find_spec("tensorflow") is None:
            cell.reason = "TensorFlow is not installed"
        study.cells.append(cell)
    return study


def run(study: Networks, settings: Settings, running: Running) -> None:
    for kind, kit in itertools.product(reversed(DEVICES), dict.fromkeys(_KITS.values())):
        device = settings.device if settings.device.startswith(kind) else kind
        jobs: dict[tuple[str, bool], list[Cell]] = {}
        for cell in study.cells:
            if (cell.device, _KITS[cell.contender], cell.reason) == (kind, kit, Cell.reason):
                jobs.setdefault((cell.network, cell.training), []).append(cell)
        with contextlib.closing(Worker(running.timeout)) as worker:
            for cells in jobs.values():
                try:
                    job = (study, cells, kit, device, settings.seconds)
                    found, machine, versions = worker.call(measure, *job, say=running.say)
                except WorkerError as error:
                    for cell in cells:
                        cell.reason, cell.failed = str(error), True
                else:
                    for cell, measured in zip(cells, found, strict=True):
                        vars(cell).update(vars(measured))
                    study.machines[kind] = machine
                    study.versions |= versions
                running.save()


@functools.cache
def _started(kit: str, device: torch.device) -> tuple[ModuleType, dict[str, str]]:
    module = importlib.import_module(f"{__package__}.{kit}")
    return module, module.start(device)


def measure(
    study: Networks, cells: list[Cell], kit: str, place: str, seconds: float, link: Link
) -> tuple[list[Cell], str, dict[str, str]]:
    """In a worker: one framework's contenders, on one network in one mode."""
    device, first = torch.device(place), cells[0]
    machine = ceilings.device_name(device)
    machine += f", {cores.available().available:g} cores" * (device.type == "cpu")
    link.say(f"{first.network}, {'training' if first.training else 'inference'}, on {place}")
    try:
        module, versions = _started(kit, device)
    except Unsupported as why:
        for cell in cells:
            cell.reason = str(why)
        return cells, machine, {}
    names = [cell.contender for cell in cells]
    steps = module.Steps(study, first.network, first.training, device, names)
    ready = [cell for cell in cells if _warm_up(cell, steps, device)]
    calls = {cell.contender: steps.calls[cell.contender] for cell in ready}
    # A step that takes seconds is warm by now, and gets a few rounds with no further trials.
    slow = any((cell.ms or 0) > 1e3 * seconds / _ROUNDS / len(ready) for cell in ready)
    rounds: dict[str, Any] = {"calls": 1, "rounds": _ROUNDS} if slow else {}
    timings = time_interleaved(calls, device, seconds=seconds, memory=False, **rounds)
    for cell in ready:
        timing = timings[cell.contender]
        if timing.out_of_memory:
            cell.ms, cell.reason = None, "it ran out of memory"
            continue
        cell.ms, cell.reason = timing.ms, None
        cell.spread = timing.spread if len(timing.samples) > 1 else None
        if device.type == "cuda":
            try:
                read = energy.counter(device)
                cell.watts, cell.joules = energy.measure(
                    calls[cell.contender], cell.ms, device, read
                )
            except Unsupported as why:
                cell.reason = str(why)
    del steps, calls
    memory.release()
    return cells, machine, versions


def _warm_up(cell: Cell, steps: Any, device: torch.device) -> bool:
    """One call that compiles and tunes, and one that gives the memory and a rough time."""
    call = steps.calls[cell.contender]
    try:
        cell.first_call_seconds = time_once(call, device)[1] / 1e3

        def timed() -> None:
            cell.ms = time_once(call, device)[1]

        cell.peak_bytes = steps.peak_bytes(timed)
    except Exception as error:
        cell.ms, cell.failed = None, not memory.is_out_of_memory(error)
        cell.reason = one_line(error) if cell.failed else "it ran out of memory"
        return False
    return True
