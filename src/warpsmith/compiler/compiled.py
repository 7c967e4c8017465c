"""A program that can be called: it plans for each class of sizes, and binds each exact one."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from warpsmith.base.errors import InputError
from warpsmith.compiler.ir.nodes import Tensor
from warpsmith.compiler.ir.program import Program, check, transform
from warpsmith.compiler.options import Options
from warpsmith.compiler.planning import Plan, make_plan
from warpsmith.compiler.schedule.sizes import Layout, layout_of, stride_name
from warpsmith.compiler.steps import Bound, KernelInfo
from warpsmith.measure import turns
from warpsmith.measure.devices import describe

__all__ = ["Compiled", "Options"]

MOST_BINDINGS = 4096
_planning = threading.RLock()


class Compiled:
    """Call it with the program's inputs, then an integer for each of `extra_sizes`.

    `device` is needed only by a program with no inputs.
    """

    def __init__(
        self, program: Program, options: Options | None = None, device: torch.device | None = None
    ):
        check(program)
        # Names end up in generated code, so none of the user's is kept.
        self.program = transform(
            program, {}, {t: f"in{n}" for n, t in enumerate(program.inputs)} | _inner_names(program)
        )
        self.options = options or Options()
        self.device = device
        self.shaped = {
            extent.value: (n, dim)
            for n, tensor in enumerate(program.inputs)
            for dim, extent in enumerate(tensor.shape)
            if extent.op == "size"
        }
        self.names = program.sizes()
        self.extra_sizes = [name for name in self.names if name not in self.shaped]
        self.plans: list[tuple[object, Plan]] = []
        self.bindings: dict[object, Bound] = {}

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        count = len(self.program.inputs)
        tensors = args[:count]
        device = tensors[0].device if tensors else self.device
        assert device is not None
        on_gpu = device.type == "cuda"
        if on_gpu and device.index not in (None, torch.cuda.current_device()):
            with torch.cuda.device(device):
                return self(*args)
        setting = device, on_gpu and torch.backends.cuda.matmul.fp32_precision == "tf32"
        key = (
            setting,
            args[count:],
            *[(t.shape, t.stride(), t.data_ptr() & 15, t.device) for t in tensors],
        )
        bound = self.bindings.get(key)
        if bound is None:
            with _planning, torch.no_grad():
                bound = self._bind(args, *setting)
            if len(self.bindings) >= MOST_BINDINGS:
                self.bindings.clear()
            self.bindings[key] = bound
        if torch.is_grad_enabled():
            with torch.no_grad():
                return bound(tensors)
        return bound(tensors)

    def describe(self, args: Sequence[Any]) -> tuple[dict[str, int], tuple[Layout, ...]]:
        """The value of every size and free stride, and the inputs' layouts."""
        inputs = self.program.inputs
        values = dict(zip(self.extra_sizes, args[len(inputs) :], strict=True))
        values |= {name: args[n].shape[dim] for name, (n, dim) in self.shaped.items()}
        layouts = []
        for tensor, given in zip(inputs, args, strict=False):
            values |= {
                stride_name(tensor, dim): stride for dim, stride in enumerate(given.stride())
            }
            layouts.append(
                layout_of(given.shape, given.stride(), given.data_ptr(), given.element_size())
            )
        return values, tuple(layouts)

    def _bind(self, args: Sequence[Any], device: torch.device, tf32: bool) -> Bound:
        tensors = args[: len(self.program.inputs)]
        if other := next((t.device for t in tensors if t.device != device), None):
            raise InputError(
                f"the inputs are on different devices, {device} and {other}: move them to one"
            )
        values, layouts = self.describe(args)
        for setting, plan in self.plans:
            if setting == (device, tf32) and plan.serves(values, layouts, self.names):
                return plan.bind(values, device)
        with turns.held(False):
            plan = make_plan(
                self.program, values, layouts, describe(device), self.options, tensors, tf32
            )
        self.plans.append(((device, tf32), plan))
        return plan.bind(values, device)

    def kernels(self) -> list[KernelInfo]:
        """The kernels of the plans made so far."""
        return list(dict.fromkeys(step.info() for _, plan in self.plans for step in plan.steps))

    def choices(self) -> dict[str, Any]:
        return {key: choice for _, plan in self.plans for key, choice in plan.choices.items()}


def _inner_names(program: Program) -> dict[Tensor, str]:
    names = {d.tensor: f"t{n}" for n, d in enumerate(program.definitions)}
    return names | {tensor: f"out{n}" for n, tensor in enumerate(program.outputs)}
