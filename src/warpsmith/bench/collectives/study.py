"""Joins the ranks that torchrun has started, and takes them through every case."""

import datetime
import gc
import itertools
import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from warpsmith.base import files
from warpsmith.base.errors import InputError, WarpsmithError, first_line
from warpsmith.bench import suite
from warpsmith.bench.collectives import overlapped, plain
from warpsmith.bench.collectives.records import ALONE, NAME, OVERLAP, START, Collectives
from warpsmith.bench.collectives.trials import Rank
from warpsmith.bench.records import BenchReport, Settings
from warpsmith.distributed import Communicator, gpu, projection
from warpsmith.distributed.team import Team
from warpsmith.measure import devices
from warpsmith.programs.request import one_line

_HALVES = {NAME: (plain, overlapped), ALONE: (plain,), OVERLAP: (overlapped,)}


def run(
    name: str, settings: Settings, say: Callable[[str], None], output: Path | None, timeout: float
) -> BenchReport | None:
    """Rank 0 alone writes and gets the report. The others speak only of a failure."""
    device = _own_device(settings)
    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
    except (ValueError, dist.DistError) as error:
        raise WarpsmithError(f"the ranks could not meet: {first_line(error):.300}") from None
    if dist.get_world_size() < 2:
        dist.destroy_process_group()
        raise InputError(f"{NAME} needs two ranks or more, which may share a GPU: {START}")
    report, number = measure(name, settings, device, say, output, timeout), dist.get_rank()
    if not (failure := report.studies[NAME].failure):
        gc.collect()  # NCCL does not end while a graph holds its kernels
        dist.destroy_process_group()  # which after a failure could wait for a missing rank
    elif number:
        raise WarpsmithError(f"on rank {number}: {failure}")
    return None if number else report


def measure(
    name: str,
    settings: Settings,
    device: torch.device,
    say: Callable[[str], None],
    output: Path | None,
    timeout: float,
) -> BenchReport:
    """In a process group that has made no collective yet."""
    start, team = time.monotonic(), Team.of(None, timeout)
    flags = {it: getattr(settings, it) for it in ("small", "verify", "seconds", "tune_seconds")}
    team.agree(f"bench {name}", device=device.type, **flags)
    own = gpu.place(device.index).gpu if device.type == "cuda" else None
    hosts, gpus = (set(each) - {None} for each in zip(*team.share(NAME, [gpu.host(), own])))
    if 0 < len(gpus) < team.size:
        _pose_as_own_host(team.rank, len(hosts))
    rank = Rank(team, Communicator(device=device, timeout=timeout), settings, len(hosts))
    dtype = str(rank.dtype).removeprefix("torch.")
    study = Collectives(team.size, len(hosts), len(gpus), rank.backend, dtype, projection.MACHINE)
    study.reason, versions = rank.communicator.reason, suite.versions(device)
    if rank.on_gpu:
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    report = BenchReport(devices.describe(device).name, versions, settings, studies={NAME: study})

    def save() -> None:
        report.seconds = time.monotonic() - start
        if output and team.rank == 0:
            files.write_text(output, report.to_json() + "\n")

    save()
    try:
        for trial in itertools.chain(*(half.trials(rank) for half in _HALVES[name])):
            if team.rank == 0:
                say(f"{trial.case.call}, {trial.case.shape}")
            study.cases.append(trial.measure(rank))
            del trial  # and its tensors, before the next has its own
            save()
        rank.communicator.close()
        study.failure = None
    except WarpsmithError as error:
        study.failure = str(error)
    except RuntimeError as error:  # the backend's, or too little memory
        traceback.print_exc()
        study.failure = one_line(error)
    save()
    return report


def _own_device(settings: Settings) -> torch.device:
    if not dist.is_available() or (local := dist.get_node_local_rank(-1)) < 0:
        raise InputError(f"{NAME} needs a process for each GPU. Start it as: {START}")
    if (device := torch.device(settings.device)).index is not None:
        raise InputError("each rank takes its own GPU: give --device cuda or --device cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", local % torch.cuda.device_count()))
    return device


def _pose_as_own_host(rank: int, hosts: int) -> None:
    """NCCL refuses two ranks of one host on one GPU. It reads these in its first collective."""
    os.environ["NCCL_HOSTID"] = f"warpsmith-rank-{rank}"
    if hosts == 1:
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
