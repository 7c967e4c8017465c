"""A plan is a list of steps, each one kernel. Binding it to sizes leaves little to do per call."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from warpsmith.compiler.emit.loading import load_module
from warpsmith.compiler.emit.source import Source, Window
from warpsmith.compiler.ir.build import host_value
from warpsmith.compiler.ir.nodes import Expr, Tensor
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import Kernel

Buffers = list[Any]  # tensors by slot; None while not allocated
Launch = Callable[[Buffers], None]


@dataclass(frozen=True)
class KernelInfo:
    """A kernel as reports show it. `fallback` says why a better emitter was passed over."""

    name: str
    emitter: str
    why: str
    schedule: str
    fallback: str | None
    source: str


@dataclass(eq=False)
class Step:
    kernel: Kernel
    source: Source
    blocks: dict[Expr, int]
    why: str
    options: dict[str, int] = field(default_factory=dict)  # Triton's; empty for PyTorch
    binaries: Any = None  # None where the kernel is PyTorch or is interpreted
    fallback: str | None = None

    @property
    def emitter(self) -> str:
        return "triton" if self.options else "torch"

    def info(self) -> KernelInfo:
        settings = {
            name: self.blocks[axis] for name, axis in self.source.blocks.items()
        } | self.options
        schedule = ", ".join(f"{name}={value}" for name, value in settings.items())
        return KernelInfo(
            self.source.name, self.emitter, self.why, schedule, self.fallback, self.source.text
        )

    def scalars(self, values: Mapping[str, int]) -> list[float]:
        found = ((host_value(expr, values), expr) for expr in self.source.scalars.values())
        return [
            float(value) if expr.dtype.is_floating_point else int(value) for value, expr in found
        ]

    def bind(self, values: Mapping[str, int], slots: Mapping[Tensor, int]) -> Launch:
        source = self.source
        fetchers = [self._fetcher(tensor, values, slots) for tensor in source.tensors.values()]
        scalars = self.scalars(values)
        rest = [*scalars, *(self.blocks[axis] for axis in source.blocks.values())]
        count = math.prod(
            -(-host_value(a.extent, values) // self.blocks.get(a, 1)) for a in self.kernel.grid
        )
        if self.emitter == "torch":
            function = getattr(load_module(source.text), source.name)

            def call(*args: object) -> None:
                with torch.autocast(args[0].device.type, enabled=False):  # type: ignore[attr-defined]
                    function(*args)

        elif self.binaries is None:
            from warpsmith.compiler.emit.interpreter import interpret

            def call(*args: object) -> None:
                interpret(source, count, args)

        else:
            call = self.binaries.get(scalars)[(count, 1, 1)]
        return lambda buffers: call(*[fetch(buffers) for fetch in fetchers], *rest)

    def _fetcher(
        self, tensor: Tensor | Window, values: Mapping[str, int], slots: Mapping[Tensor, int]
    ) -> Callable[[Buffers], Any]:
        if isinstance(tensor, Tensor):
            slot = slots[tensor]
            return lambda buffers: buffers[slot]
        slot, offset = slots[tensor.tensor], host_value(tensor.offset, values)
        shape = [host_value(axis.extent, values) for axis in tensor.axes]
        strides = [host_value(stride, values) for stride in tensor.strides]

        def view(buffers: Buffers) -> torch.Tensor:
            base = buffers[slot]
            return base.as_strided(shape, strides, base.storage_offset() + offset)  # type: ignore[no-any-return]

        if self.emitter == "torch":
            return view
        from warpsmith.compiler.emit.triton_runtime import TensorDescriptor

        tile = [self.blocks.get(axis, 1) for axis in tensor.axes]

        def describe(buffers: Buffers) -> TensorDescriptor:
            # The plan's guards have checked what the constructor would check on every call.
            descriptor = object.__new__(TensorDescriptor)
            descriptor.base = view(buffers) if offset else buffers[slot]
            descriptor.shape, descriptor.strides, descriptor.block_shape = shape, strides, tile
            return descriptor

        return describe


class Bound:
    """Steps at fixed sizes. Temporaries live from their first writer to their last reader."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        sizes: Sizes,
        device: torch.device,
    ) -> None:
        self.device = device
        written = [tensor for step in steps for tensor in step.kernel.written()]
        slots = {tensor: n for n, tensor in enumerate(dict.fromkeys([*inputs, *written, *outputs]))}
        self.spare: Buffers = [None] * (len(slots) - len(inputs))
        self.results = [slots[tensor] for tensor in outputs]
        last_use = {tensor: step for step in steps for tensor in step.kernel.tensors()}

        def allocations(
            tensors: Sequence[Tensor],
        ) -> list[tuple[int, list[int], list[int], torch.dtype]]:
            return [
                (slots[t], [*map(sizes, t.shape)], [*map(sizes, sizes.strides_of(t))], t.dtype)
                for t in tensors
            ]

        self.empties = allocations(
            [tensor for tensor in slots if tensor not in (*inputs, *written)]
        )
        self.actions = [
            (
                allocations(step.kernel.written()),
                step.bind(sizes.values, slots)
                if any(sizes.count(t.shape) for t in step.kernel.written())
                else None,
                [slots[t] for t, last in last_use.items() if last is step and t not in outputs],
            )
            for step in steps
        ]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        buffers = [*tensors, *self.spare]
        for allocations, launch, finished in ((self.empties, None, ()), *self.actions):
            for slot, shape, strides, dtype in allocations:
                buffers[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            if launch is not None:
                launch(buffers)
            for slot in finished:
                buffers[slot] = None
        return tuple([buffers[slot] for slot in self.results])
