"""The whole run: the workloads, the study of lengths, and then the compile time."""

import contextlib
import dataclasses
import importlib.metadata
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import warpsmith
from warpsmith.base import affinity, files
from warpsmith.base.errors import InputError
from warpsmith.bench import generating, jobs, lengths, rows, studies, targets
from warpsmith.bench.contests import COMMUNICATION, CONTESTS, NEED_NVIDIA, RUNTIME
from warpsmith.bench.crew import Crew
from warpsmith.bench.ladders.records import NAME as LADDERS
from warpsmith.bench.records import BenchReport, CompileTime, Lengths, Point, Row, Settings
from warpsmith.bench.serving.records import NAME as SERVING
from warpsmith.bench.studies import STUDIES
from warpsmith.bench.worker import Worker, WorkerError
from warpsmith.measure import devices
from warpsmith.programs import examples
from warpsmith.programs.models import ARCHITECTURES, HELD_OUT

GROUPS = {
    "forward": (
        "attention", "causal", examples.MATH, "softcap_gqa", "alibi", "window_sinks", "decode_gqa",
        "gated_pair_bias", "linear_cross_entropy", "contrastive", "nearest_centroid",
        "gaussian_matvec", "residual_rmsnorm", "wide_softmax", "swiglu",
    ),
    "models": ("t5_enc_b8_s2048", "gemma2_4l_b2_s4096"),
    "training": (
        "attention_train", "causal_train", "softcap_gqa_train", "gated_pair_bias_train",
        "linear_cross_entropy_train", "contrastive_train", "residual_rmsnorm_train",
    ),
    "depthwise": (
        "depthwise_long", "depthwise_long_train", "depthwise_causal", "depthwise_causal_train",
        "depthwise_2d", "depthwise_2d_train", "shallow_net",
    ),
    "train_models": ("gemma2_4l_b2_s4096_train", "gpt2_b16_s1024_train", "convnext_t_b128_train"),
    "launches": rows.LAUNCH_BOUND,
    "runtime": tuple(RUNTIME),
    "communication": tuple(COMMUNICATION),
    "held_out": tuple(HELD_OUT),
    "architectures": (
        *generating.ROWS, *(name for name in ARCHITECTURES if name not in generating.ROWS.values()),
    ),
}  # fmt: skip
CPU_ROWS = ("causal_f32", examples.MATH)
PLANS = ("warpsmith+inductor", "warpsmith")
_WORKER_BYTES = 5 * 2**30  # of a GPU, so that most is left beside the inputs and contexts


@dataclass(frozen=True)
class Selection:
    names: tuple[str, ...]
    study: Lengths | None = None
    points: Sequence[Point] = ()
    studies: dict[str, Any] = field(default_factory=dict)  # by name, the records to fill


def choose(kind: str, names: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """Names from the command line, where commas may join several."""
    chosen = [part.strip() for name in names for part in name.split(",")]
    for name in chosen:
        if name not in known:
            raise InputError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
    return tuple(dict.fromkeys(chosen))


def select(
    names: Sequence[str],
    settings: Settings,
    head_sizes: Sequence[int] = (),
    chosen_lengths: Sequence[int] = (),
    to_draw: bool = False,
    asked: studies.Asked | None = None,
) -> Selection:
    """With no names: the study if it was narrowed or is to be drawn, or else the device's suite."""
    asked = asked or studies.Asked()
    of_rows = (*examples.NAMES, *rows.TRAINED, *generating.ROWS, *CONTESTS)
    names = choose("workload", names, (*GROUPS, lengths.NAME, *studies.NAMES, *of_rows))
    for name in names:
        if name in studies.NAMES and not STUDIES[studies.NAMES[name]].module:
            raise InputError(f"{name} runs under torchrun, and goes with no other name")
    unfit = NEED_NVIDIA if settings.device == "cpu" or torch.version.hip else ()
    if named := [name for name in names if name in unfit]:
        raise InputError(f"{named[0]} needs an NVIDIA GPU")
    if (asked.model or asked.budgets) and SERVING not in names:
        raise InputError(f"--model and --cores need {SERVING!r} among the names")
    if head_sizes or chosen_lengths or (to_draw and SERVING not in names):
        if names and lengths.NAME not in names:
            raise InputError(f"--heads, --lengths and --plot need {lengths.NAME!r} among the names")
        names = names or (lengths.NAME,)
    elif not names:
        whole = settings.device != "cpu" or settings.small
        names = (*GROUPS, lengths.NAME) if whole else CPU_ROWS
        names += (LADDERS,) * (settings.device != "cpu")
    wanted, asked = set(map(studies.NAMES.get, names)), dataclasses.replace(asked, names=names)
    planned = {
        name: study.runner().plan(settings, asked)
        for name, study in STUDIES.items()
        if name in wanted
    }
    single = (each for name in names for each in GROUPS.get(name, [name]) if each not in unfit)
    chosen = Selection(tuple(dict.fromkeys(it for it in single if it in of_rows)), studies=planned)
    if lengths.NAME not in names:
        return chosen
    study, points = lengths.plan(settings, head_sizes, chosen_lengths)
    return dataclasses.replace(chosen, study=study, points=points)


def run(
    selection: Selection,
    settings: Settings,
    *,
    say: Callable[[str], None],
    show: Callable[[Row], None],
    output: Path | None = None,
    compile_time: bool = True,
    workers: int | None = None,
    timeout: float = 600.0,
) -> BenchReport:
    start, device = time.monotonic(), torch.device(settings.device)
    name = devices.describe(device).name
    report = BenchReport(name, versions(device), settings, lengths=selection.study)

    def save() -> None:
        report.seconds = time.monotonic() - start
        if output:
            files.write_text(output, report.to_json() + "\n")

    save()
    others = (*rows.WHOLE_MODELS, *rows.TRAINED, *rows.LAUNCH_BOUND, *CONTESTS)
    single = [name for name in selection.names if compile_time and name not in others]
    workers = workers or _usual_workers(device)
    size = min(workers, max(len(selection.names), len(selection.points)))
    with contextlib.ExitStack() as stack:
        fresh = [stack.enter_context(contextlib.closing(Worker(timeout))) for _ in range(2)]
        for worker in fresh if single and size > 1 else ():
            worker.start(jobs.__name__)
        with contextlib.closing(Crew(max(size, 1), settings, timeout, say)) as crew:
            for cases in (selection.names, selection.points):
                for row in crew.measure(cases):
                    row.target = targets.judge(row, settings, report.device, _rivals(row, settings))
                    row.memory = targets.judge_memory(row, settings, report.device)
                    (report.lengths if row.point and report.lengths else report).rows.append(row)
                    save()
                    show(row)
        for name, study in selection.studies.items():
            report.studies[name] = study
            running = studies.Running(say, save, timeout, workers)
            STUDIES[name].runner().run(study, settings, running)
            save()
        if single:
            name = "causal" if "causal" in single else single[0]
            report.compile_time = _compile_time(name, settings, fresh, say)
    save()
    return report


def versions(device: torch.device) -> dict[str, str]:
    found = {"warpsmith": warpsmith.__version__, "torch": str(torch.__version__)}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["triton"] = importlib.metadata.version("triton")
    with contextlib.suppress(RuntimeError):  # a cuDNN that does not match fails as a peer too
        if device.type == "cuda" and not torch.version.hip:
            number = torch.backends.cudnn.version() or 0  # type: ignore[no-untyped-call]
            found["cudnn"] = f"{number // 10000}.{number // 100 % 100}.{number % 100}"
    return found


def _usual_workers(device: torch.device) -> int:
    if device.type != "cuda":  # the inputs of many rows at once might not fit
        return 1
    fitting = torch.cuda.get_device_properties(device).total_memory // _WORKER_BYTES
    return max(1, min(len(affinity.allowed()) - 1, fitting))


def _rivals(row: Row, settings: Settings) -> list[str]:
    """The usual peers that can be the fastest."""
    usual = rows.peers_of(row.point or row.name, dataclasses.replace(settings, peers=()))
    return [peer for peer in usual if peer != "eager"]


def _compile_time(
    name: str, settings: Settings, fresh: Sequence[Worker], say: Callable[[str], None]
) -> CompileTime:
    seconds = []
    with tempfile.TemporaryDirectory(prefix="warpsmith-bench-") as caches:
        for state, worker in zip(("cold", "from the cache"), fresh, strict=True):
            say(f"first call of {name} in a fresh process, {state}")
            with contextlib.closing(worker):
                try:
                    seconds.append(worker.call(jobs.first_call, name, settings, caches, say=say))
                except WorkerError as error:
                    return CompileTime(name, failure=str(error))
    return CompileTime(name, seconds[0], seconds[1])
