"""A program that can be called: it plans for each class of sizes, and binds each exact one."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warpsmith.base import cache
from warpsmith.base.errors import InputError
from warpsmith.base.footprint import Footprint
from warpsmith.compiler import dry_run
from warpsmith.compiler.bound import Bound
from warpsmith.compiler.ir.printer import fingerprint
from warpsmith.compiler.ir.program import Program, check, transform
from warpsmith.compiler.options import Options
from warpsmith.compiler.planning import Plan, make_plan
from warpsmith.compiler.schedule.convolutions import allows_tf32, is_convolution
from warpsmith.compiler.schedule.sizes import Layout, layout_of, stride_name
from warpsmith.compiler.steps import KernelInfo
from warpsmith.compiler.version import compiler_version
from warpsmith.measure import turns
from warpsmith.measure.devices import describe
from warpsmith.measure.trees import is_wrapper

__all__ = ["Compiled", "Options", "Signature", "key_of", "shared"]

MOST_BINDINGS = 4096
_planning = threading.RLock()
_programs: weakref.WeakValueDictionary[str, "Compiled"] = weakref.WeakValueDictionary()


class Signature:
    """A program is called with its inputs, then an integer for each of `extra_sizes`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.shaped = {
            extent.value: (n, dim)
            for n, tensor in enumerate(program.inputs)
            for dim, extent in enumerate(tensor.shape)
            if extent.op == "size"
        }
        self.names = program.sizes()
        self.extra_sizes = [name for name in self.names if name not in self.shaped]

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        raise NotImplementedError

    def run(self, tensors: Sequence[Any], sizes: Mapping[str, int]) -> tuple[torch.Tensor, ...]:
        return self(*tensors, *[sizes[name] for name in self.extra_sizes])

    def sizes(self, args: Sequence[Any]) -> dict[str, Any]:
        values = dict(zip(self.extra_sizes, args[len(self.program.inputs) :], strict=True))
        return values | {name: args[n].shape[dim] for name, (n, dim) in self.shaped.items()}


class Compiled(Signature):
    """`device` is needed only by a program with no inputs."""

    def __init__(
        self, program: Program, options: Options | None = None, device: torch.device | None = None
    ):
        check(program)
        # Names end up in generated code, so none of the user's is kept.
        super().__init__(_renamed(program))
        self.options = options or Options()
        self.device = device
        self.convolves = any(is_convolution(d.body) for d in program.definitions)
        self.plans: list[tuple[object, Plan]] = []
        self.bindings: dict[object, Bound] = {}

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        count = len(self.program.inputs)
        tensors = args[:count]
        device = tensors[0].device if tensors else self.device
        assert device is not None
        on_gpu = tensors[0].is_cuda if tensors else device.type == "cuda"
        if on_gpu and device.index is not None and device.index != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self(*args)
        if not on_gpu and (stand_in := dry_run.stand_in(device)):
            return stand_in.call(self, args)
        setting = device, on_gpu and torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
        key = (
            setting,
            self.convolves and allows_tf32(),
            args[count:],
            *[(type(t), t.shape, t.stride(), t.data_ptr() & 15, t.device) for t in tensors],
        )
        bound = self.bindings.get(key)
        if bound is None:
            if any(map(is_wrapper, tensors)):
                return self(*map(_unwrapped, tensors), *args[count:])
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
        inputs, values = self.program.inputs, self.sizes(args)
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
        now = device, tf32, self.convolves and allows_tf32()
        for setting, plan in self.plans:
            if setting == now and plan.serves(values, layouts, self.names):
                return plan.bind(values, device)
        # Schedules are kept for later processes, so they are timed on the whole GPU.
        with turns.held(False), Footprint().applied():
            plan = make_plan(
                self.program, values, layouts, describe(device), self.options, tensors, tf32
            )
        self.plans.append((now, plan))
        return plan.bind(values, device)

    def programs(self) -> list["Compiled"]:
        return [self]

    def kernels(self) -> list[KernelInfo]:
        """The kernels of the plans made so far."""
        return list(dict.fromkeys(step.info() for _, plan in self.plans for step in plan.steps))

    def choices(self) -> dict[str, Any]:
        return {key: choice for _, plan in self.plans for key, choice in plan.choices.items()}


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """A kernel reads memory. The result of a collective under way has some once it is copied."""
    if is_wrapper(tensor) and is_wrapper(tensor := tensor.clone()):
        kind = type(tensor).__name__
        raise InputError(f"a generated kernel takes plain tensors, not a {kind}: pass its values")
    return tensor


def _renamed(program: Program) -> Program:
    names = {tensor: f"in{n}" for n, tensor in enumerate(program.inputs)}
    names |= {d.tensor: f"t{n}" for n, d in enumerate(program.definitions)}
    names |= {tensor: f"out{n}" for n, tensor in enumerate(program.outputs)}
    return transform(program, {}, names)


def key_of(program: Program, options: Options, device: torch.device) -> str:
    settings = options.emitter, bool(options.tune_seconds), options.choices, device
    return cache.digest(fingerprint(program), compiler_version(), str(settings))


def shared(program: Program, options: Options, device: torch.device) -> Compiled:
    """Equal programs, as in a model's layers, share their plans."""
    key = key_of(_renamed(program), options, device)
    return _programs.get(key) or _programs.setdefault(key, Compiled(program, options, device))
