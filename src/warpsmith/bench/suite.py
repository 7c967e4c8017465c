"""The whole run: peers compiled in parallel, then one row at a time, then the compile time."""

import concurrent.futures
import contextlib
import importlib.metadata
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import warpsmith
from warpsmith.base.errors import InputError
from warpsmith.bench import peers, rows
from warpsmith.bench.records import BenchReport, CompileTime, Row, Settings
from warpsmith.bench.worker import Worker, WorkerError
from warpsmith.measure import devices
from warpsmith.programs import examples
from warpsmith.programs.models import MODELS

GPU_ROWS = (
    "attention", "causal", examples.MATH, "softcap_gqa", "alibi", "window_sinks", "decode_gqa",
    "gated_pair_bias", "linear_cross_entropy", "contrastive", "nearest_centroid",
    "gaussian_matvec", "residual_rmsnorm", "wide_softmax", "swiglu",
    "t5_enc_b8_s2048", "gemma2_4l_b2_s4096",
)  # fmt: skip
CPU_ROWS = ("causal_f32", examples.MATH)
PLANS = ("warpsmith+inductor", "warpsmith")
_WORKER_BYTES = 5 * 2**30  # of a GPU, for one row's inputs and a context


def choose(kind: str, names: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """Names from the command line, where commas may join several."""
    chosen = [part.strip() for name in names for part in name.split(",")]
    for name in chosen:
        if name not in known:
            raise InputError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
    return tuple(dict.fromkeys(chosen))


def run(
    names: Sequence[str],
    settings: Settings,
    *,
    say: Callable[[str], None],
    show: Callable[[Row], None],
    output: Path | None = None,
    compile_time: bool = True,
    jobs: int | None = None,
    timeout: float = 600.0,
) -> BenchReport:
    start, device = time.monotonic(), torch.device(settings.device)
    names = names or (GPU_ROWS if device.type == "cuda" or settings.small else CPU_ROWS)
    versions = {"warpsmith": warpsmith.__version__, "torch": str(torch.__version__)}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["triton"] = importlib.metadata.version("triton")
    report = BenchReport(devices.describe(device).name, versions, settings)

    def save() -> None:
        report.seconds = time.monotonic() - start
        if output:
            _write(output, report.to_json())

    save()
    with contextlib.closing(Worker(timeout)) as worker:
        worker.start(rows.__name__)
        _precompile(names, settings, jobs, say)
        for number, name in enumerate(names, 1):
            prefix = f"{name} ({number} of {len(names)})"
            try:
                row = worker.call(rows.run, name, settings, say=_prefixed(prefix, say))
            except WorkerError as error:
                row = Row(name, failure=str(error))
            report.rows.append(row)
            save()
            show(row)
    if compile_time and (single := [name for name in names if name not in MODELS]):
        name = "causal" if "causal" in single else single[0]
        report.compile_time = _compile_time(name, settings, timeout, say)
    save()
    return report


def _prefixed(prefix: str, say: Callable[[str], None]) -> Callable[[str], None]:
    return lambda line: say(f"{prefix}: {line}")


def _write(path: Path, text: str) -> None:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {path}: it is not a plain file")
        path.parent.mkdir(parents=True, exist_ok=True)
        aside = path.with_name(f"{path.name}.partial")
        aside.write_text(text + "\n")
        aside.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _precompile(
    names: Sequence[str], settings: Settings, jobs: int | None, say: Callable[[str], None]
) -> None:
    tasks = [
        (name, peer)
        for name in sorted(names, key=lambda name: name not in MODELS)  # the slowest first
        for peer in settings.peers
        if peer in peers.COMPILED and peers.applies(peer, rows.workload_of(name))
        if name != examples.MATH or {"causal", "causal_f32"}.isdisjoint(names)
    ]
    if jobs is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
        jobs = 0  # on a CPU, the inputs of many rows at once might not fit
        if (device := torch.device(settings.device)).type == "cuda":
            fitting = torch.cuda.get_device_properties(device).total_memory // _WORKER_BYTES
            jobs = min(cores - 1, fitting)
    if (jobs := min(jobs, len(tasks))) < 2:
        return
    say(f"compiling {len(tasks)} peers in {jobs} processes")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(jobs, context) as pool:
        concurrent.futures.wait([pool.submit(rows.precompile, *task, settings) for task in tasks])


def _compile_time(
    name: str, settings: Settings, timeout: float, say: Callable[[str], None]
) -> CompileTime:
    seconds = []
    with tempfile.TemporaryDirectory(prefix="warpsmith-bench-") as caches:
        for state in ("cold", "from the cache"):
            say(f"first call of {name} in a fresh process, {state}")
            with contextlib.closing(Worker(timeout)) as worker:
                try:
                    seconds.append(worker.call(rows.first_call, name, settings, caches, say=say))
                except WorkerError as error:
                    return CompileTime(name, failure=str(error))
    return CompileTime(name, seconds[0], seconds[1])
