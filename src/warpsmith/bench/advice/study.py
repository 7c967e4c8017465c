"""Measures the held-out models in eager, and then projects them as `advise` does.

`python -m warpsmith.bench.advice.study FILE` projects a saved run again, with no GPU.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from warpsmith.analysis.advice import catalogue, pytorch, rank, tracing
from warpsmith.base import files
from warpsmith.base.errors import InputError
from warpsmith.bench.advice.records import NAME, Advice, Case, of_study
from warpsmith.bench.records import TRAIN, BenchReport, Settings
from warpsmith.bench.studies import Asked, Running
from warpsmith.bench.worker import Link, Worker, WorkerError
from warpsmith.measure import memory, trees
from warpsmith.measure.timing import time_interleaved
from warpsmith.programs import hollow, loader
from warpsmith.programs.models import HELD_OUT
from warpsmith.programs.request import Request
from warpsmith.report import terminal


def plan(settings: Settings, asked: Asked) -> Advice:
    if settings.device == "cpu":
        raise InputError(f"{NAME} compares projections with a GPU, and needs one")
    known = catalogue.find(catalogue.load(), torch.cuda.get_device_name(settings.device))
    return Advice(known.name, settings.small, [Case(name) for name in HELD_OUT])


def run(study: Advice, settings: Settings, running: Running) -> None:
    with contextlib.closing(Worker(running.timeout)) as worker:
        for case in study.cases:
            try:
                found = worker.call(measure, case.name, settings, say=running.say)
                case.measured_ms, case.measured_bytes = found
            except WorkerError as error:
                case.failure = str(error)
            running.save()
    project(study, running.say)


def step_of(
    model: Callable[..., object], inputs: trees.Arguments, mode: tracing.Mode, device: torch.device
) -> Callable[[], object]:
    """The step that `advise` projects."""
    weights = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
    optimizer = mode.optimizer([*weights]) if mode.optimizer and weights else None

    def forward() -> object:
        if mode.autocast is None:
            return trees.call(model, inputs)
        with torch.autocast(device.type, mode.autocast):
            return trees.call(model, inputs)

    def train() -> None:
        results = trees.tensors(tracing.loss_of(forward()), "").values()
        ends = [it for it in results if it.requires_grad]
        torch.autograd.backward(ends, [*map(torch.ones_like, ends)])
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return train if mode.training else torch.no_grad()(forward)


def measure(name: str, settings: Settings, link: Link) -> tuple[float, int]:
    """In a worker. The peak is all that a process with this model alone would have allocated."""
    link.say(f"{name}: timing eager")
    device, training = torch.device(settings.device), name.endswith(TRAIN)
    torch._C._cuda_clearCublasWorkspaces()
    memory.release()
    before = torch.cuda.memory_allocated(device)
    loaded = loader.load(name, Request(device, small=settings.small))
    mode = tracing.Mode(training, torch.optim.AdamW if training else None)
    step = step_of(loaded.model, loaded.inputs, mode, device)
    step()  # which makes the optimiser's state
    timing = time_interleaved({"": step}, device, seconds=settings.seconds)[""]
    if timing.out_of_memory or timing.peak_bytes is None:
        raise MemoryError("it ran out of memory")
    return timing.ms, torch.cuda.memory_allocated(device) - before + timing.peak_bytes


def project(study: Advice, say: Callable[[str], None]) -> None:
    for case in study.cases:
        say(f"{case.name}: projecting")
        loaded = loader.load(case.name, Request(hollow.META, small=study.small, for_gpu=True))
        training = case.name.endswith(TRAIN)
        workload = pytorch.workload(loaded.model, loaded.inputs, training, fusion="estimate")
        unvaried = dataclasses.replace(workload, batch=None)  # the largest batch takes long to find
        (found,) = rank.advise(unvaried, devices=study.device).devices
        case.projected_ms, case.projected_bytes = found.projected_ms, found.peak_bytes


def project_again(path: Path) -> None:
    report = BenchReport.read(path)
    if NAME not in report.studies:
        raise InputError(f"{path} does not hold the study {NAME!r}")
    project(report.studies[NAME], print)
    files.write_text(path, report.to_json() + "\n")
    print(terminal.plain(of_study(report.studies[NAME])))


if __name__ == "__main__":
    try:
        project_again(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
    except InputError as problem:
        sys.exit(f"error: {problem}")
