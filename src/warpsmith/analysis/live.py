"""Recording a program that runs here: its trace, its counted work and the device's ceilings."""

import contextlib
import functools
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.profiler import ProfilerActivity

from warpsmith.analysis import ceilings, cores, counted, operands, roofline, survey
from warpsmith.analysis.diagnose import diagnose
from warpsmith.analysis.operations import Tree
from warpsmith.analysis.trace import files
from warpsmith.analysis.trace.events import DEVICE, Trace
from warpsmith.analysis.trace.stream import NotATrace
from warpsmith.base import settings
from warpsmith.base.errors import InputError, WarpsmithError
from warpsmith.measure import gradients, memory, state, timing, trees
from warpsmith.measure.reference import summary
from warpsmith.report.profile import ProfileReport

Step = Callable[[], object]

_SECONDS = 0.25  # of steps, where their number is not given
_MOST_STEPS = 10
_MOST_EVENTS = 100_000  # in those steps
_STEPS_IN_A_GROUP = 3  # every rank must make the same calls, so no clock may decide
_MARGIN_SECONDS = 0.01  # the GPU's clock is a little off, and events outside the window are lost


def profile(
    program: Callable[..., Any],
    inputs: Any = (),
    training: bool = False,
    steps: int | None = None,
    save: str | os.PathLike[str] | None = None,
    tracing: bool = True,
) -> ProfileReport:
    """Without `tracing`, a GPU is timed by CUDA events, as it is where tracing sees nothing."""
    inputs, path = trees.as_arguments(inputs), checked_options(steps, save)
    _check(program, inputs)
    if not torch.cuda.is_available():  # which the profiler would log as an error
        settings.quieten_profiler()
    report = ProfileReport(getattr(program, "__name__", None) or type(program).__name__)
    with tempfile.TemporaryDirectory(prefix="warpsmith-") as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\.(autograd\.)?profiler")
        exported = Path(folder, "trace.json")
        with state.preserved(program, inputs), _optimizers_kept():
            step = step_of(program, inputs, training, report.program)
            given = (program, inputs)
            trace, tallied, device = _record(report, given, step, steps, exported, tracing)
        report.ceilings = ceilings.under(device, tallied)
        report.device = report.ceilings.device
        roofline.attach(report, tallied)
        if path:
            counted.save(exported, report, path)
    trace.source = str(path or report.program)
    return diagnose(report, [trace])


def checked_options(steps: int | None, save: str | os.PathLike[str] | None) -> Path | None:
    """Refuse them before a long run. Returns where to save."""
    if steps is not None and (type(steps) is not int or steps < 1):
        raise InputError(f"steps must be a whole number from 1 up, got {steps!r}")
    if path := None if save is None else Path(save).expanduser():
        counted.require(path)
    return path


def usual_steps(seconds: float) -> int:
    """How many to record, of steps that take so long."""
    return max(int(min(_SECONDS / max(seconds, 1e-9), _MOST_STEPS)), 1)


def _check(program: Any, inputs: trees.Arguments) -> None:
    if isinstance(program, type) or not callable(program):
        raise InputError(f"expected a torch.nn.Module instance or a function, got {program!r:.80}")
    if torch.autograd._profiler_enabled():
        raise InputError("PyTorch's profiler is running already: call this outside its block")
    for tensor in _tensors(program, inputs):
        if tensor.device.type not in ("cpu", "cuda"):
            raise InputError(f"a tensor is on {tensor.device}: profile runs on a CPU or with CUDA")


def _tensors(program: Any, inputs: trees.Arguments) -> list[torch.Tensor]:
    return [*trees.tensors(inputs, "").values(), *state.owned_tensors(program).values()]


def step_of(program: Callable[..., Any], inputs: Any, training: bool, name: str) -> Step:
    """A function keeps the caller's grad mode, since it may hold a training loop of its own."""
    call: Step = functools.partial(trees.call, program, inputs)
    if training:
        parameters = gradients.parameters(program)
        if not parameters and not gradients.marked_inputs(inputs):
            inputs = gradients.marked(inputs, gradients.float_inputs(inputs))
        call = gradients.step(program, inputs, parameters)
    elif isinstance(program, torch.nn.Module):
        call = torch.no_grad()(call)

    def step() -> None:
        try:
            call()
        except gradients.NoGradient:
            raise InputError(f"training=True, but no result of {name} has a gradient") from None
        except WarpsmithError:
            raise
        except Exception as error:
            raise InputError(f"{name} fails: {summary(error)}") from error

    return step


def _record(
    report: ProfileReport, given: Any, step: Step, steps: int | None, file: Path, tracing: bool
) -> tuple[Trace, list[roofline.Counted], torch.device]:
    step()  # compiles, and loads libraries
    seconds = _seconds(step, 1)
    seen = survey.take(step, given[0])
    # A graph's replay or a fused region shows the survey no operand.
    device = next((it.device for it in _tensors(*given) if it.is_cuda), seen.device)
    if steps is None and torch.distributed.is_available() and torch.distributed.is_initialized():
        steps = _STEPS_IN_A_GROUP
    elif steps is None:
        events = sum(map(len, seen.notes.values()))
        steps = min(usual_steps(seconds), max(_MOST_EVENTS // (events + 1), 1))
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        report.steps, report.step_us = steps, 1e6 * _seconds(step, steps)
        trace = _traced(report, step, file, device.type == "cuda" and tracing)
        tree = Tree(trace)
        insight = roofline.Insight(survey.match(seen, tree), _InputShares(device))
        if device.type == "cpu":
            insight.untraced_us = report.step_us * steps
        elif not trace.of(*DEVICE).any():
            insight.elapsed = _by_events(step, tree, report.step_us / 1e6)
            report.notes.append(
                "Activity tracing saw no kernels, so operations were timed with CUDA events. That "
                "adds a few microseconds to each, misses kernels that no operator launches, and "
                "says nothing of idle time."
            )
        return trace, roofline.tally(tree, steps, insight), device


def _seconds(step: Step, steps: int) -> float:
    """Of one step, from a fixed number of calls, which collectives depend on."""

    def run() -> None:
        for _ in range(steps):
            step()

    current = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")  # type: ignore[no-untyped-call]
    return max(timing.time_once(run, current)[1] / 1e3 / steps, 1e-9)


def _traced(report: ProfileReport, step: Step, file: Path, kernels: bool) -> Trace:
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * kernels]
    profiler = torch.profiler.profile(activities=activities, record_shapes=True)
    with contextlib.ExitStack() as stack:
        profiler.prepare_trace()
        try:
            if kernels:
                _seconds(step, 1)  # the first launches under CUPTI are slow
                time.sleep(_MARGIN_SECONDS)
        finally:
            profiler.start_trace()
            stack.callback(profiler.stop_trace)
        time.sleep(_MARGIN_SECONDS * kernels)
        with cores.watch() as report.cores:
            _seconds(step, report.steps or 1)
        time.sleep(_MARGIN_SECONDS * kernels)
    profiler.export_chrome_trace(str(file))
    try:
        return files.read(file)
    except NotATrace:
        raise InputError(f"{report.program} ran no operation of PyTorch's") from None


def _by_events(step: Step, tree: Tree, seconds: float) -> Callable[[int], float]:
    """One more step, with an event on each side of every operator.

    The GPU sleeps first, so that it finds work queued and the host's gaps stay out of the times.
    """
    profiler = torch.autograd.profiler.profile(use_device="cuda", use_kineto=True)
    profiler.profiler_kind = torch.autograd.ProfilerState.KINETO_GPU_FALLBACK
    profiler.kineto_activities = {ProfilerActivity.CPU}
    with profiler:
        timing.stall(min(2 * seconds + 50e-6 * len(tree.names), 1.0))
        step()
    results: Any = profiler.kineto_results
    times: dict[str, list[float]] = {}
    for event in sorted(results.events(), key=lambda it: (it.start_ns(), -it.end_ns())):
        times.setdefault(event.name(), []).append(max(float(event.cuda_elapsed_us()), 0.0))
    elapsed, turns = {}, dict.fromkeys(times, 0)
    for row, name in tree.names.items():
        if name in times:
            elapsed[row] = times[name][turns[name] % len(times[name])]
            turns[name] += 1
    return lambda row: elapsed.get(row, 0.0)


class _InputShares:
    """The input gradient's share of `convolution_backward`, from timing each gradient alone."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._known: dict[str, float | None] = {}

    def __call__(self, args: list[Any]) -> float | None:
        key = repr([(it.shape, it.strides, it.dtype) for it in args[:3]] + args[3:])
        if key not in self._known:
            try:
                self._known[key] = self._measure(args)
            except (RuntimeError, TypeError) as error:  # the operation is then left undivided
                self._known[key] = None
                if memory.is_out_of_memory(error):
                    memory.release()
        return self._known[key]

    def _measure(self, args: list[Any]) -> float:
        given = [*map(self._random, args[:3]), *args[3:10]]
        backward = functools.partial(torch.ops.aten.convolution_backward, *given)
        masks = {"input": [True, False, False], "weights": [False, *args[10][1:]]}
        times = timing.time_interleaved(
            {name: functools.partial(backward, mask) for name, mask in masks.items()},
            self.device,
            seconds=0.02,
            rounds=3,
            device_only=self.device.type == "cuda",
            memory=False,
        )
        if any(each.out_of_memory for each in times.values()):
            raise torch.OutOfMemoryError
        return times["input"].ms / (times["input"].ms + times["weights"].ms)

    def _random(self, like: operands.Operand) -> torch.Tensor:
        strides = like.strides or torch.empty(like.shape, device="meta").stride()
        span = 1 + sum((size - 1) * step for size, step in zip(like.shape, strides))
        values = torch.randn(span, dtype=getattr(torch, like.dtype), device=self.device)
        return values.as_strided(like.shape, strides)


@contextlib.contextmanager
def _optimizers_kept() -> Iterator[None]:
    """An optimizer makes its state in its first step, where no snapshot taken before finds it."""
    snapshots: dict[torch.optim.Optimizer, state.Snapshot] = {}

    @torch.compiler.disable
    def remember(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer not in snapshots:
            parts = trees.walk([optimizer.param_groups, list(optimizer.state.values())], "")
            snapshots[optimizer] = state.Snapshot([optimizer.state, *(node for _, node in parts)])

    with register_optimizer_step_pre_hook(remember):
        try:
            yield
        finally:
            for snapshot in snapshots.values():
                snapshot.restore()
