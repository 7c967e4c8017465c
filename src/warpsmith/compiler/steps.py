"""A plan is a list of steps, each one kernel. Binding it to sizes leaves little to do per call."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from warpsmith.compiler.emit.loading import load_module
from warpsmith.compiler.emit.source import Source, Window
from warpsmith.compiler.ir.build import host_value
from warpsmith.compiler.ir.nodes import Expr, Tensor
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.space import Schedule
from warpsmith.compiler.schedule.tiles import Kernel, block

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
    overwrites: tuple[Tensor, Tensor] | None = None  # a result that may take a temporary's place

    @property
    def emitter(self) -> str:
        return "triton" if self.options else "torch"

    def tensors(self) -> list[Tensor]:
        return self.kernel.tensors()

    def settings(self) -> dict[str, int]:
        return {name: self.blocks[axis] for name, axis in self.source.blocks.items()} | self.options

    def info(self) -> KernelInfo:
        schedule = ", ".join(f"{name}={value}" for name, value in self.settings().items())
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


@dataclass(eq=False, kw_only=True)
class HopperStep(Step):
    """As many blocks as `workers` share the items.

    A kernel that skips tiles is launched twice. The second launch does in full the items whose
    skipped tiles might have mattered, and ends at once if there are none.
    """

    workers: Expr
    schedule: Schedule

    @property
    def emitter(self) -> str:
        return "hopper"

    @property
    def launches(self) -> int:
        return 1 + self.kernel.skips

    def tensors(self) -> list[Tensor]:
        given = (t if isinstance(t, Tensor) else t.tensor for t in self.source.tensors.values())
        return [*self.kernel.tensors(), *(t for t in given if t != self.source.tensors["control"])]

    def settings(self) -> dict[str, int]:
        assert self.schedule.pipeline is not None
        blocks = {block(axis).value: size for axis, size in self.blocks.items()}
        return blocks | {"stages": self.schedule.stages} | asdict(self.schedule.pipeline)

    def bind(self, values: Mapping[str, int], slots: Mapping[Tensor, int]) -> Launch:
        source = self.source
        *names, _ = source.tensors
        fetchers = [self._argument(name, values, slots) for name in names]
        *scalars, _ = every = self.scalars(values)
        count = host_value(self.workers, values)
        words = host_value(source.tensors["control"].shape[0], values)  # type: ignore[union-attr]
        launches, result = range(self.launches), slots[self.kernel.written()[0]]
        allocate = torch.zeros if len(launches) > 1 else torch.empty
        if self.binaries is None:
            from warpsmith.compiler.emit.simulator import simulate

            def call(*args: object) -> None:
                simulate(source.text, source.name, count, args)

        else:
            call = self.binaries.get(every)[(count, 1, 1)]

        def launch(buffers: Buffers) -> None:
            control = allocate(words, dtype=torch.int32, device=buffers[result].device)
            tensors = [fetch(buffers) for fetch in fetchers]
            for redo in launches:
                call(*tensors, control, *scalars, redo)

        return launch

    def _argument(
        self, name: str, values: Mapping[str, int], slots: Mapping[Tensor, int]
    ) -> Callable[[Buffers], Any]:
        window = self.source.tensors[name]
        if isinstance(window, Tensor):
            return self._fetcher(window, values, slots)
        slot, offset = slots[window.tensor], host_value(window.offset, values)
        shape = [host_value(axis.extent, values) for axis in window.axes]
        strides = [host_value(stride, values) for stride in window.strides]
        box, simulated = self.source.boxes[name], self.binaries is None
        describe: Any
        if simulated:
            from warpsmith.compiler.emit.simulator import Descriptor as describe
        else:
            from warpsmith.compiler.emit.hopper.runtime import descriptor as describe

        def fetch(buffers: Buffers) -> Any:
            base = buffers[slot]
            if offset:
                base = base.as_strided(shape, strides, base.storage_offset() + offset)
            if simulated and base.dtype == torch.bool:
                base = base.view(torch.uint8)
            return describe(base, shape, strides, box)

        return fetch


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
        last_use = {tensor: step for step in steps for tensor in step.tensors()}

        def allocations(
            tensors: Sequence[Tensor],
        ) -> list[tuple[int, list[int], list[int], torch.dtype]]:
            return [
                (slots[t], [*map(sizes, t.shape)], [*map(sizes, sizes.strides_of(t))], t.dtype)
                for t in tensors
            ]

        taken: dict[Tensor, Tensor] = {}
        for step in steps:
            if step.overwrites:
                result, spent = step.overwrites
                free = spent in written and spent not in outputs and last_use[spent] is step
                if free and result in step.kernel.written():
                    taken[result] = spent
        self.empties = allocations(
            [tensor for tensor in slots if tensor not in (*inputs, *written)]
        )
        self.actions = [
            (
                allocations([t for t in step.kernel.written() if t not in taken]),
                [(slots[t], slots[taken[t]]) for t in step.kernel.written() if t in taken],
                step.bind(sizes.values, slots)
                if any(sizes.count(t.shape) for t in step.kernel.written())
                else None,
                [slots[t] for t, last in last_use.items() if last is step and t not in outputs],
            )
            for step in steps
        ]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        buffers = [*tensors, *self.spare]
        for allocations, moves, launch, finished in ((self.empties, (), None, ()), *self.actions):
            for slot, shape, strides, dtype in allocations:
                buffers[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            for slot, source in moves:
                buffers[slot] = buffers[source]
            if launch is not None:
                launch(buffers)
            for slot in finished:
                buffers[slot] = None
        return tuple([buffers[slot] for slot in self.results])
