"""`profile`'s counts beside hardware counters, and its times beside the step's.

Run as a module, this is the process that Nsight Compute watches.
"""

import csv
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from warpsmith.analysis import ceilings, live
from warpsmith.base.errors import Unsupported
from warpsmith.bench.counter_records import Case, Counters, StepSum
from warpsmith.bench.records import Settings
from warpsmith.bench.studies import Asked, Running
from warpsmith.measure import gradients, memory
from warpsmith.measure.timing import time_interleaved

Call = Callable[[], object]

_BYTES = ("dram__bytes_read.sum", "dram__bytes_write.sum")
_SCALAR = {  # and the operations in each instruction
    f"smsp__sass_thread_inst_executed_op_{op}_pred_on.sum": flops
    for op, flops in (("fadd", 1), ("fmul", 1), ("ffma", 2))
}
_TENSOR = "sm__ops_path_tensor_src_bf16_dst_fp32.sum"
_TENSOR_ON_HOPPER = [_TENSOR.replace("_src", f"_op_{op}_src") for op in ("hmma", "hgmma")]
_SEPARATOR = "spin_kernel"  # what `torch.cuda._sleep` launches
_NO_ARITHMETIC = ("copy", "softmax")  # an exponential is one operation, and many instructions
_STEPS = 5


def plan(settings: Settings, asked: Asked) -> Counters:
    return Counters(torch.device(settings.device).type == "cuda")


def run(study: Counters, settings: Settings, running: Running) -> None:
    device, say = torch.device(settings.device), running.say
    small = settings.small or not study.on_gpu
    for name, call in _cases(device, small):
        say(f"counters: {name}")
        study.cases.append(_counted(name, call))
    for name, model, x in _networks(device, small):
        say(f"counters: {name}")
        study.steps.append(_summed(name, model, x))
    del call, model, x
    memory.release()
    units = ("float32", "tf32", "bfloat16") if study.on_gpu else ()
    study.ceilings = ceilings.measure(device, units)
    try:
        say("counters: Nsight Compute")
        add_readings(study.cases, _read_counters(device, small, running.timeout))
    except Unsupported as why:
        study.unread = str(why)


def add_readings(cases: list[Case], table: str) -> None:
    """From `ncu --csv --page raw`: headings, units, and then a line for each kernel."""
    lines = [line for line in table.splitlines() if line.startswith('"')]
    groups: list[list[dict[str, str]]] = []
    for kernel in list(csv.DictReader(lines))[1:]:
        if _SEPARATOR in kernel["Kernel Name"]:
            groups.append([])
        elif groups:
            groups[-1].append(kernel)
    if len(groups) != len(cases) or not all(groups):
        raise Unsupported(f"ncu saw kernels of {sum(map(bool, groups))} of {len(cases)} cases")
    for case, kernels in zip(cases, groups):
        names = [it for it in (*_BYTES, *_SCALAR, _TENSOR, *_TENSOR_ON_HOPPER) if it in kernels[0]]
        read = case.metrics = {it: sum(_number(each[it]) for each in kernels) for it in names}
        case.read_bytes = sum(read.get(name, 0) for name in _BYTES)
        tensor = max(read.get(_TENSOR, 0), sum(read.get(name, 0) for name in _TENSOR_ON_HOPPER))
        if case.name not in _NO_ARITHMETIC:
            case.read_flops = tensor + sum(n * read.get(name, 0) for name, n in _SCALAR.items())


def _number(text: str) -> float:
    try:
        return float(text.replace(",", ""))
    except ValueError:  # "n/a"
        return 0.0


def _cases(device: torch.device, small: bool) -> Iterator[tuple[str, Call]]:
    """Tensors are many times the size of L2, in which the last writes are still held at the end."""
    random = functools.partial(torch.randn, device=device)
    rows, side, batch, length = (64, 128, 1, 256) if small else (2**16, 8192, 64, 4096)
    x = random(rows, 2048)
    # Into rows with gaps between them: a contiguous copy is a `memcpy`, which ncu does not see.
    gapped = torch.empty(rows, 2048 + 64, device=device)[:, :2048]
    yield "copy", lambda: gapped.copy_(x)
    a, b = random(2, side, side, dtype=torch.bfloat16)
    yield "product", lambda: a @ b
    yield "softmax", lambda: x.view(-1, 1024).softmax(-1)
    channels, taps = 512, 7
    signal_, seed = random(2, batch, channels, length)
    weight = random(channels, 1, taps)
    settings = [1], [taps // 2], [1], False, [0], channels
    backward = functools.partial(
        torch.ops.aten.convolution_backward, seed, signal_, weight, None, *settings
    )
    forward = functools.partial(functional.conv1d, padding=taps // 2, groups=channels)
    yield "depthwise forward", lambda: forward(signal_, weight)
    yield "depthwise input gradient", lambda: backward([True, False, False])
    yield "depthwise weight gradient", lambda: backward([False, True, False])


def _networks(device: torch.device, small: bool) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    batch, length, width = (2, 64, 64) if small else (32, 1024, 1024)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    layer = nn.TransformerEncoderLayer(
        width, 8, 4 * width, 0.0, "gelu", batch_first=True, device=device, dtype=dtype
    )
    x = torch.randn(batch, length, width, device=device, dtype=dtype, requires_grad=True)
    yield "a transformer layer, training", layer, x
    block = nn.Sequential(
        nn.Conv1d(width, width, 7, padding=3, groups=width, device=device),
        nn.GroupNorm(8, width, device=device),
        nn.SiLU(),
        nn.Conv1d(width, width, 1, device=device),
    )
    x = torch.randn(batch, width, length, device=device, requires_grad=True)
    yield "a separable convolution, training", block, x


def _counted(name: str, call: Call) -> Case:
    row = max(live.profile(call, steps=3).operations, key=lambda it: it.bytes or 0)
    return Case(name, row.shapes, row.time_us, row.bound, row.bytes, row.flops, kernels=row.kernels)


def _summed(name: str, model: nn.Module, x: torch.Tensor) -> StepSum:
    """On a GPU the step is timed untraced and queued ahead, since tracing makes the host late.
    A CPU's speed drifts, so there the very steps that are traced are timed."""
    step = gradients.step(model, (x,), gradients.parameters(model))
    spans: list[float] = []

    def clocked() -> None:
        began = time.perf_counter()
        step()
        spans.append(1e6 * (time.perf_counter() - began))

    rows = live.profile(clocked, steps=_STEPS).operations
    total = sum(spans[-_STEPS:]) / _STEPS
    if x.is_cuda:
        total = 1e3 * time_interleaved({name: step}, x.device, device_only=True)[name].ms
    return StepSum(name, len(rows), sum(row.time_us for row in rows), total)


def _read_counters(device: torch.device, small: bool, timeout: float) -> str:
    if device.type != "cuda" or torch.version.hip:
        raise Unsupported("that needs an NVIDIA GPU")
    if not (ncu := shutil.which("ncu") or shutil.which("ncu", path="/usr/local/cuda/bin")):
        raise Unsupported("Nsight Compute's ncu is not on the PATH")
    capability = torch.cuda.get_device_capability(device)
    metrics = [*_BYTES, *_SCALAR, *[_TENSOR] * (capability >= (8, 0))]
    metrics += _TENSOR_ON_HOPPER * (capability == (9, 0))
    with tempfile.TemporaryDirectory(prefix="warpsmith-") as folder:
        log = Path(folder, "counters.csv")
        command = [ncu, "--csv", "--page", "raw", "--print-units", "base", "--log-file", str(log)]
        command += ["--clock-control", "none", "--profile-from-start", "off"]
        command += ["--metrics", ",".join(metrics)]
        command += [sys.executable, "-m", __name__, str(device), str(int(small))]
        status, printed = _finish(command, timeout)
        table = log.read_text(errors="replace") if log.exists() else ""
    if status:
        lines = (table + printed).strip().splitlines() or [f"exit code {status}"]
        causes = [line for line in lines if "==ERROR==" in line and "application" not in line]
        raise Unsupported(f"ncu failed: {(causes or lines[-1:])[0]:.300}")
    return table


def _finish(command: list[str], timeout: float) -> tuple[int, str]:
    """ncu's child would outlive it, so the two get a process group of their own."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    ) as process:
        try:
            printed = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            raise Unsupported(f"ncu did not finish in {timeout:.0f} s") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, printed.decode(errors="replace")


def _watched(device: torch.device, small: bool) -> None:
    if device.index is not None:
        torch.cuda.set_device(device)
    calls = [call for _, call in _cases(device, small)]
    for call in calls:  # libraries load and choose their kernels
        call()
    torch.cuda.synchronize()
    torch.cuda.profiler.start()
    for call in calls:
        torch.cuda._sleep(1)
        call()
    torch.cuda.synchronize()
    torch.cuda.profiler.stop()


if __name__ == "__main__":
    _watched(torch.device(sys.argv[1]), sys.argv[2] == "1")
