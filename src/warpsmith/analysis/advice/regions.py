"""Asks warpsmith's compiler what it would claim and launch, for an H100. Nothing is built."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from warpsmith.analysis import region_work
from warpsmith.analysis.advice.demand import Step
from warpsmith.analysis.advice.tape import Recorder
from warpsmith.compiler import dry_run
from warpsmith.compiler.backend import Backend
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.frontend.fx_tools import compile_afresh, errors_not_logged
from warpsmith.compiler.options import Options
from warpsmith.compiler.planning import Plan, make_plan
from warpsmith.compiler.search import Unbuilt
from warpsmith.measure import devices
from warpsmith.programs import hollow


class _Captured(Exception):
    """Its arguments are the graph with its regions, and what to call it with."""


def claimed(function: Callable[[], Any], training: bool) -> tuple[Callable[..., Any], list[Any]]:
    """The function as one graph of regions, with its arguments. Raises whatever Dynamo does."""

    def backend(module: torch.fx.GraphModule, arguments: Sequence[Any]) -> Any:
        compiled = Backend(Options(rest="aten", tune_seconds=0), for_gpu=True)(module, arguments)

        def stop(*given: Any) -> None:
            raise _Captured(compiled, list(given))

        return stop

    try:
        with torch.set_grad_enabled(training), errors_not_logged(), counted(Recorder()):
            compile_afresh(function, backend, fullgraph=True)()
    except _Captured as found:
        return found.args  # type: ignore[return-value]
    raise RuntimeError("it computes nothing")


def counted(recorder: Recorder) -> contextlib.AbstractContextManager[None]:
    """A compiled program that is called on meta tensors is planned and recorded, and not run."""
    return dry_run.served_by(_Counter(recorder))


class _Counter:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.known: dict[Any, tuple[Plan, Step]] = {}

    def call(self, compiled: Compiled, args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        with hollow.unwatched():
            key = compiled, hollow.signature(args)
            plan, step = self.known[key] = self.known.get(key) or _planned(compiled, args)
            given, results = args[: len(compiled.program.inputs)], _results(plan)
            self.recorder.add([step], given, results, workspace=_temporaries(plan))
            return results

    def add_product(self, into: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: int) -> None:
        with hollow.unwatched():
            dtype, work = str(a.dtype).removeprefix("torch."), 2 * into.numel() * len(b)
            moved = a.nbytes + b.nbytes + (1 + beta) * into.nbytes
            self.recorder.add([Step("addmm", "product", dtype, work, moved)], (a, b), [], [into])


def _planned(compiled: Compiled, args: Sequence[Any]) -> tuple[Plan, Step]:
    target, options = devices.named("h100"), Options(tune_seconds=0)
    plan = make_plan(compiled.program, *compiled.describe(args), target, options, search=Unbuilt)
    planned = Compiled(compiled.program)  # the shared one must not get a plan that cannot run
    planned.plans.append((None, plan))
    with hollow.Hollow():  # it reads masks, to count only what they leave visible
        work = region_work.count(planned, args, _results(plan))[0]()
    launches = sum(step.launches for step in plan.steps)
    moved = work.bytes + 2 * sum(_bytes(plan, it) for it in _lives(plan))
    style = "fused_product" if work.matrix else "fused"
    kind: Any = "product" if work.matrix else "other"
    return plan, Step("fused", kind, work.dtype, work.flops or 0, moved, launches, style=style)


def _results(plan: Plan) -> tuple[torch.Tensor, ...]:
    sizes = plan.sizes
    return tuple(
        torch.empty_strided(
            [*map(sizes, it.shape)],
            [*map(sizes, sizes.strides_of(it))],
            dtype=it.dtype,
            device="meta",
        )
        for it in plan.program.outputs
    )


def _lives(plan: Plan) -> dict[Any, range]:
    """The steps during which each temporary is held."""
    own = {it for step in plan.steps for it in step.kernel.written()} - {*plan.program.outputs}
    lives: dict[Any, range] = {}
    for at, step in enumerate(plan.steps):
        for tensor in own.intersection(step.tensors()):
            lives[tensor] = range(lives[tensor].start if tensor in lives else at, at + 1)
    return lives


def _bytes(plan: Plan, tensor: Any) -> int:
    return int(plan.sizes.count(tensor.shape) * tensor.dtype.itemsize)


def _temporaries(plan: Plan) -> int:
    changes = [0] * (len(plan.steps) + 1)
    for tensor, life in _lives(plan).items():
        changes[life.start] += _bytes(plan, tensor)
        changes[life.stop] -= _bytes(plan, tensor)
    return max(itertools.accumulate(changes))
