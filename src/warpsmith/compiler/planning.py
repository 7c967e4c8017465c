"""The pipeline for one program and one class of sizes: partition, fuse, schedule, emit."""

import contextlib
import importlib.util
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.bound import Bound
from warpsmith.compiler.emitters import EMITTERS
from warpsmith.compiler.generate import Generator
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Tensor
from warpsmith.compiler.ir.program import Program, transform
from warpsmith.compiler.options import Options
from warpsmith.compiler.schedule.convolutions import allows_tf32, in_tf32
from warpsmith.compiler.schedule.crossing import pair_crossings
from warpsmith.compiler.schedule.fuse import Fused, fuse
from warpsmith.compiler.schedule.in_place import overwritable
from warpsmith.compiler.schedule.partition import partition
from warpsmith.compiler.schedule.row_work import join_row_work
from warpsmith.compiler.schedule.siblings import join_siblings
from warpsmith.compiler.schedule.sizes import Layout, Sizes, Specialise, dense_strides
from warpsmith.compiler.schedule.windows import lay_out_temporaries
from warpsmith.compiler.search import Search
from warpsmith.compiler.steps import Step
from warpsmith.compiler.vendor import vendor_step
from warpsmith.measure.devices import CATALOGUE, Device

REACH = 4  # a plan serves sizes up to this many times larger or smaller than its example's


@dataclass
class Plan:
    program: Program
    sizes: Sizes
    layouts: tuple[Layout, ...]
    fixed: dict[str, int]
    fused: list[Fused] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    choices: dict[str, Any] = field(default_factory=dict)
    untimed: Search | None = None  # made ahead, with schedules that are still to be timed

    def serves(
        self, values: Mapping[str, int], layouts: tuple[Layout, ...], names: Sequence[str]
    ) -> bool:
        if layouts != self.layouts or any(
            values[name] != value for name, value in self.fixed.items()
        ):
            return False
        for name in names:
            example, value = self.sizes.values[name], values[name]
            if name not in self.fixed and not (
                1 < value < 2**31 and example / REACH <= value <= example * REACH
            ):
                return False
        return all(build.host_value(guard, values) for guard in self.sizes.guards)

    def bind(self, values: Mapping[str, int], device: torch.device) -> Bound:
        sizes = Sizes(values, self.sizes.strides)
        return Bound(self.steps, self.program.inputs, self.program.outputs, sizes, device)


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """Long chains of operations make deep expressions."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 20_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def make_plan(
    program: Program,
    values: Mapping[str, int],
    layouts: tuple[Layout, ...],
    device: Device,
    options: Options,
    tensors: Sequence[torch.Tensor] | None = None,
    tf32: bool = False,
    ahead: bool = False,
    search: type[Search] = Search,
) -> Plan:
    """Schedules are timed on `tensors`, which are only read; with None the cost model decides.

    `ahead`, with no tensors, takes the schedules that were timed before. It compiles the others'
    candidates, so that `time_schedules` keeps the GPU only briefly.
    """
    fixed = {name: values[name] for name in program.sizes() if not 1 < values[name] < 2**31}
    with deep_recursion():
        program = in_tf32(program) if device.capability >= 80 and allows_tf32() else program
        while True:
            special = transform(
                program, {build.size(name): build.const(n) for name, n in fixed.items()}
            )
            plan = Plan(special, Sizes(values, exact=program.exact), layouts, fixed)
            try:
                _fuse(plan)
            except Specialise as request:
                if not request.names or not set(request.names).isdisjoint(fixed):
                    raise AssertionError("a size was fixed and is still not known") from None
                fixed |= {name: values[name] for name in request.names}
            else:
                _schedule(plan, device, options, tensors, tf32, ahead, search)
                return plan


def _fuse(plan: Plan) -> None:
    program, sizes = plan.program, plan.sizes
    fixed = {build.size(name): build.const(n) for name, n in plan.fixed.items()}
    for tensor, layout in zip(program.inputs, plan.layouts, strict=True):
        sizes.add_input(tensor, layout)
        sizes.strides[tensor] = tuple(build.replace(sizes.strides[tensor], fixed))
    for tensor, order in zip(program.outputs, program.orders, strict=False):
        sizes.strides[tensor] = dense_strides(tensor.shape, order)
    lay_out_temporaries(program, sizes)
    definitions = {definition.tensor: definition for definition in program.definitions}
    for stage in partition(program.definitions, dict.fromkeys(program.outputs, math.inf), sizes):
        if sizes.count(stage.axes):
            plan.fused.append(fuse(stage, definitions, sizes))
    if program.exact:
        plan.fused = join_row_work(plan.fused, sizes)
    plan.fused = pair_crossings(join_siblings(plan.fused, sizes), sizes)


def _schedule(
    plan: Plan,
    device: Device,
    options: Options,
    tensors: Sequence[torch.Tensor] | None,
    tf32: bool,
    ahead: bool,
    search: type[Search],
) -> None:
    name = options.emitter or (None if device.is_gpu else "torch")
    interpreted = name != "torch" and not device.is_gpu
    at_hand = tensors is not None or (ahead and torch.cuda.is_initialized())
    index = torch.cuda.current_device() if device.is_gpu and at_hand else None
    target = CATALOGUE["h100"] if interpreted else device
    generator = Generator(EMITTERS, name, plan.sizes, target, tf32, interpreted, index)
    known: dict[Tensor, torch.Tensor] | None = None
    if tensors and device.is_gpu and name != "torch":
        known = dict(zip(plan.program.inputs, tensors, strict=True))
    kept = _stored_anyway(plan)
    for emitter in generator.offered:
        plan.fused = emitter.join(plan.fused, plan.program.outputs, kept)
    _choose(plan, search(generator, options, known, ahead))


def time_schedules(plan: Plan, tensors: Sequence[torch.Tensor]) -> None:
    """Finishes a plan that was made ahead. It then holds none of the tensors."""
    if search := plan.untimed:
        search.tensors = dict(zip(plan.program.inputs, tensors, strict=True)) or None
        search.ahead = search.untimed = False
        plan.untimed = None
        with deep_recursion():
            _choose(plan, search)


def _stored_anyway(plan: Plan) -> set[Tensor]:
    return {d.tensor for d in plan.program.definitions if d.role == "stored"}


def _choose(plan: Plan, search: Search) -> None:
    generator, known, stored_anyway = search.generator, search.tensors, _stored_anyway(plan)
    on_gpu = generator.device.is_gpu and not generator.interpreted
    plan.steps = []
    for fused in plan.fused:
        plain = on_gpu and search.options.emitter is None and vendor_step(fused, plan.sizes)
        steps = [plain] if plain else _steps(fused, search)
        steps[-1].overwrites = overwritable(fused, stored_anyway, plan.sizes)
        plan.steps += steps
        if known and fused is not plan.fused[-1]:
            stored = fused.written()
            run = Bound(steps, list(known), stored, plan.sizes, search.device())
            known.update(zip(stored, run(list(known.values())), strict=True))
    plan.choices, plan.untimed = search.choices, search if search.untimed else None


def _steps(fused: Fused, search: Search) -> list[Step]:
    """A failing emitter falls to the next, and each step says so."""
    fallback = None
    if search.generator.triton.offered:
        try:
            if importlib.util.find_spec("triton") is None:
                raise Unsupported("Triton is not installed")
            return search.best(fused)
        except Unsupported as why:
            fallback = str(why)
    steps = search.generator.torch.only_steps(fused)
    for step in steps:
        step.fallback = fallback
    return steps
