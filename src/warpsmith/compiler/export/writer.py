"""Compiles a captured model, and writes it as a subclass beside the model's own source."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch
from torch import fx

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.backend import Backend
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.emit.standalone import Launcher, Parts
from warpsmith.compiler.emitters import EMITTERS
from warpsmith.compiler.export import recurrent, support
from warpsmith.compiler.export.capture import Captured
from warpsmith.compiler.export.names import apart
from warpsmith.compiler.export.printing import Printer
from warpsmith.compiler.frontend.fx_tools import operation_name
from warpsmith.compiler.frontend.seeding import rate_of
from warpsmith.compiler.ir.nodes import CONVOLUTION_TF32
from warpsmith.compiler.options import Options
from warpsmith.compiler.planning import Plan, deep_recursion
from warpsmith.compiler.region import Region
from warpsmith.compiler.schedule.convolutions import convolutions_in
from warpsmith.compiler.steps import KernelInfo
from warpsmith.measure import trees
from warpsmith.measure.devices import Device

# Makes the plan of a program, for arguments like these meta tensors and integers.
Planner = Callable[[Compiled, Sequence[Any]], Plan]
_CLASS = '''
class {name}({base}):
    """For inference, at the sizes and in the training modes that it was compiled for."""

    def __init__(self, *args, **kwargs):
        if arguments_digest(args, kwargs) != {digest!r}:
            raise ValueError("its kernels were compiled for a model built with other arguments")
        super().__init__(*args, **kwargs)

    @torch.no_grad()
    def forward(self, *inputs):
        {modules}check_call(self, inputs, INPUT_FORMS, TRAINING_MODES, tf32={tf32})
        device = {device}
        check_device(device, capability={capability}, interpretable={interpretable})
        with torch.cuda.device(-1 if device.index is None else device.index):
            return {call}
'''


class _Asked(frozenset[str]):
    """Remembers which names were looked for in it."""

    def __init__(self, _: Collection[str]) -> None:
        self.asked: set[object] = set()

    def __contains__(self, name: object) -> bool:
        self.asked.add(name)
        return super().__contains__(name)


@dataclass
class Forward:
    """A forward pass as text: `fused_forward(self, inputs, device)`, with its kernels."""

    parts: Parts
    kernels: list[KernelInfo]
    left: dict[str, str]  # PyTorch's operations, with a reason
    met: set[object]  # the families of operations that the model has
    tf32: bool  # whether a convolution takes it


def compile_forward(
    captured: Captured, families: Collection[str], planner: Planner, gpu: torch.device | None = None
) -> Forward:
    """The `families` named are left to PyTorch. `gpu` is the target, if it is at hand."""
    module = fx.GraphModule(captured.module, copy.deepcopy(captured.module.graph))
    leave = _Asked(families)
    backend = Backend(Options(rest="aten", leave=leave), for_gpu=True, gpu=gpu)
    with torch.no_grad(), _unread(module.graph) as reasons:
        backend(module, [])
    parts, functions, plans = Parts(), {}, {}  # type: ignore[var-annotated]
    calls = [node for node in module.graph.nodes if isinstance(node.target, Region)]
    names: dict[fx.Node, str] = {}
    for node in calls:
        region = node.target
        key = region.compiled, repr([_layout(x) for x in region.examples])
        if key not in plans:
            plans[key], functions[key] = (
                planner(region.compiled, region.examples),
                f"region_{len(plans)}",
            )
            parts.add_kernels(plans[key].steps)
            with deep_recursion():
                parts.add("\n".join(_function(functions[key], region, plans[key])))
        names[node] = functions[key]
    printer = Printer(names)
    body = [f"    {line}" for line in printer.lines(module.graph, captured)]
    parts.add("\n".join([*printer.imports, "def fused_forward(self, inputs, device):", *body]))
    kernels = [step.info() for plan in plans.values() for step in plan.steps]
    left = {entry.operation: entry.reason for entry in backend.left} | reasons
    bodies = (each.body for plan in plans.values() for each in plan.program.definitions)
    tf32 = any(each.value[1] == CONVOLUTION_TF32 for each in convolutions_in(bodies))
    return Forward(parts, list(dict.fromkeys(kernels)), left, leave.asked, tf32)


@contextlib.contextmanager
def _unread(graph: fx.Graph) -> Iterator[dict[str, str]]:
    """Hides from the compiler what PyTorch must run. Gives the reason for each operation."""
    targets, reasons = {}, {}
    for node in graph.nodes:
        if rate_of(node):
            reason = "a kernel would draw another mask than PyTorch does from the same seed"
        elif node.target in recurrent.REAL:
            reason = "a recurrent layer: the vendor library's"
        else:
            continue

        def refuse(*_: object, **__: object) -> None:
            raise Unsupported("it is hidden")

        refuse.__name__ = operation_name(node)
        reasons[refuse.__name__] = reason
        targets[node], node.target = recurrent.REAL.get(node.target, node.target), refuse
    yield reasons
    for node, target in targets.items():
        node.target = target


def _layout(example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return example
    return example.dtype, tuple(example.shape), example.stride()


def _function(name: str, region: Region, plan: Plan) -> Iterator[str]:
    inputs = [tensor.name for tensor in plan.program.inputs]
    yield f"def {name}({', '.join(['device', *inputs, *region.compiled.extra_sizes])}):"
    yield f"    {region.why.capitalize() + '.'!r}"
    for each, example in zip(inputs, region.examples, strict=False):
        yield f"    {each} = laid_out({each}, device, {', '.join(map(str, _layout(example)))})"
    yield from Launcher(plan.program, plan.sizes, static=True).body(plan.steps)


@dataclass(frozen=True)
class Original:
    """A model with the text that defines its class, and what it was built and traced with."""

    source: str
    model: torch.nn.Module
    arguments: Sequence[Any]
    inputs: Sequence[Any]


def subclass(
    original: Original, forward: Forward, target: Device, name: str, base: str, replay: bool
) -> str:
    """The original's source, then the class `name`. With `replay`, calls run as a CUDA graph."""
    parts = copy.deepcopy(forward.parts)
    helpers = resources.files(__package__).joinpath("support.py").read_text("utf-8")
    parts.add(helpers if replay else helpers.partition("class Replay")[0])
    if replay:
        parts.add(resources.files("warpsmith.base").joinpath("modes.py").read_text("utf-8"))
    modes = support.modes_of(support.modules_of(original.model))
    parts.add(f"INPUT_FORMS = {Printer({}).value(support.form_of(original.inputs))}")
    parts.add(f"TRAINING_MODES = {f'[True] * {len(modes)}' if all(modes) else modes}")
    first = next(iter(trees.tensors(list(original.inputs), "inputs")), "next(self.parameters())")
    on_cpu = [row.name for row in EMITTERS if row.runs_on_cpu]
    text = _CLASS.format(
        name=name,
        base=base,
        digest=support.arguments_digest(original.arguments, {}),
        modules="modules = " * replay,
        tf32=forward.tf32,
        device=f"{first}.device",
        capability=target.capability,
        interpretable=not replay and all(k.emitter in on_cpu for k in forward.kernels),
        call="replayed(fused_forward, self, inputs, device, modules, vendor_modes())"
        if replay
        else "fused_forward(self, inputs, device)",
    )
    parts.add(text)
    theirs = original.source.removeprefix("\ufeff").rstrip()
    return f"{theirs}\n\n\n# Compiled for {target.name!r}.\n{apart(str(parts), theirs, name)}"
