"""Stand-alone source for a program on a target, with every stage on the way. It needs no GPU."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.compiler.backend import Backend
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.emit.standalone import standalone
from warpsmith.compiler.frontend.fx_tools import compile_afresh, errors_not_logged, is_whole_program
from warpsmith.compiler.ir.printer import show_program
from warpsmith.compiler.ir.program import Program
from warpsmith.compiler.options import Options
from warpsmith.compiler.planning import deep_recursion, make_plan
from warpsmith.compiler.steps import KernelInfo
from warpsmith.measure.devices import Device

STAGES = ("ir", "fused", "derivation", "tiles", "code")


@dataclass(frozen=True)
class Listing:
    name: str
    kernels: list[KernelInfo]
    module: str  # one file with all the kernels, and `run`, which launches them
    stages: dict[str, str]


def list_program(program: Program, tensors: Sequence[Any], target: Device) -> Listing:
    """`tensors` give shapes and strides only; meta tensors will do."""
    return _listing("kernel", Compiled(program), tensors, target, range(len(program.inputs)))


def list_model(
    model: Any, inputs: Sequence[Any] | Mapping[str, Any], target: Device
) -> list[Listing]:
    """One listing for each distinct region, in running order.

    The model is traced, not run, except for the parts before a graph break. Each `run` takes the
    model's own arguments first, in their order, then weights and results of other regions.
    """
    listings: dict[str, Listing] = {}
    given = list(inputs.values() if isinstance(inputs, Mapping) else inputs)

    def plan_regions(module: torch.fx.GraphModule, arguments: Sequence[Any]) -> Any:
        nodes = module.graph.find_nodes(op="placeholder")
        pairs = zip(nodes, arguments, strict=True)
        places = {node.name: n for node, x in pairs for n, y in enumerate(given) if x is y}
        backend = Backend(Options(rest="aten"), for_gpu=target.is_gpu)
        compiled = backend(module, arguments)
        for region in backend.regions:
            if region.name not in listings:
                ranks = [places.get(origin, len(given)) for origin in region.origins]
                order = sorted(range(len(ranks)), key=ranks.__getitem__)
                listings[region.name] = _listing(
                    region.name, region.compiled, region.examples, target, order
                )
        return _stop if is_whole_program(module) else compiled

    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    with torch.no_grad(), errors_not_logged(), contextlib.suppress(_Traced):
        compile_afresh(model, plan_regions)(*args, **kwargs)
    return list(listings.values())


class _Traced(Exception):
    """There is nothing more to trace."""


def _stop(*_: object) -> None:
    raise _Traced


def _listing(
    name: str, compiled: Compiled, args: Sequence[Any], target: Device, order: Sequence[int]
) -> Listing:
    values, layouts = compiled.describe(args)
    plan = make_plan(compiled.program, values, layouts, target, Options(tune_seconds=0))
    with deep_recursion():
        parameters = [*(plan.program.inputs[n].name for n in order), *compiled.extra_sizes]
        module = standalone(
            plan.steps, plan.program, plan.sizes, compiled.shaped, parameters, plan.fixed
        )
        derivations = [text for step in plan.steps for text in step.kernel.derivations]
        stages = (
            show_program(plan.program),
            "\n\n".join(map(str, plan.fused)),
            "\n\n".join(dict.fromkeys(derivations))
            or "No reduction here depends on another over a loop.",
            "\n\n".join(f"{step.source.name}: {step.why}\n{step.kernel}" for step in plan.steps),
            module,
        )
    return Listing(
        name, [step.info() for step in plan.steps], module, dict(zip(STAGES, stages, strict=True))
    )
