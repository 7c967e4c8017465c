"""Steps at fixed sizes, with their memory planned, so that little is left to do for each call."""

from collections.abc import Callable, Container, Sequence

import torch

from warpsmith.compiler.emit.arguments import arguments
from warpsmith.compiler.ir.nodes import Tensor
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.steps import Buffers, Step

Allocation = tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]


class Bound:
    """Temporaries live from their first writer to their last reader."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        sizes: Sizes,
        device: torch.device,
    ) -> None:
        self.allocate = allocator(device)
        written = [tensor for step in steps for tensor in step.kernel.written()]
        slots = {tensor: n for n, tensor in enumerate(dict.fromkeys([*inputs, *written, *outputs]))}
        self.spare: Buffers = [None] * (len(slots) - len(inputs))
        self.results = [slots[tensor] for tensor in outputs]
        shared = {*outputs, *(tensor for step in steps for tensor in step.overwrites or ())}
        steps = _without_repeats(steps, slots, shared, sizes)
        last_use = {slots[tensor]: step for step in steps for tensor in step.tensors()}

        def allocations(tensors: Sequence[Tensor]) -> list[Allocation]:
            return [(slots[tensor], *_layout(tensor, sizes)) for tensor in tensors]

        taken: dict[Tensor, Tensor] = {}
        for step in steps:
            if step.overwrites:
                result, spent = step.overwrites
                free = spent in written and spent not in outputs and last_use[slots[spent]] is step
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
                [n for n, last in last_use.items() if last is step and n not in self.results],
            )
            for step in steps
        ]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        buffers = [*tensors, *self.spare]
        for allocations, moves, launch, finished in ((self.empties, (), None, ()), *self.actions):
            for slot, shape, strides, dtype in allocations:
                buffers[slot] = self.allocate(shape, strides, dtype)
            for slot, source in moves:
                buffers[slot] = buffers[source]
            if launch is not None:
                launch(buffers)
            for slot in finished:
                buffers[slot] = None
        return tuple([buffers[slot] for slot in self.results])


def _layout(tensor: Tensor, sizes: Sizes) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return (*map(sizes, tensor.shape),), (*map(sizes, sizes.strides_of(tensor)),), tensor.dtype


def _without_repeats(
    steps: Sequence[Step], slots: dict[Tensor, int], shared: Container[Tensor], sizes: Sizes
) -> list[Step]:
    """Drop each step that does what an earlier one did, and give its results that one's slots.

    Kernels that skip under the same mask each ask for its summary. What is `shared` with the
    caller or with another tensor needs memory of its own.
    """
    firsts: dict[object, Step] = {}
    for step in steps:
        key: object = step
        results = step.kernel.written()
        if step.shareable and not any(tensor in shared for tensor in results):
            own = slots | {tensor: -1 - n for n, tensor in enumerate(results)}
            given = arguments(step.source, step.blocks, sizes.values, own)
            layouts = [_layout(tensor, sizes) for tensor in results]
            grid = [sizes(axis) for axis in step.kernel.grid]
            call = given, step.scalars(sizes.values), step.settings(), layouts, grid
            key = step.source.text, repr(call)
        first = firsts.setdefault(key, step)
        slots.update(zip(results, map(slots.__getitem__, first.kernel.written()), strict=True))
    return list(firsts.values())


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """On a GPU it is Inductor's, which skips the dispatcher and uses the current device."""
    if device.type == "cuda":
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined,no-any-return]
    return lambda shape, steps, dtype: torch.empty_strided(shape, steps, dtype=dtype, device=device)
