"""The small kernels that run before one that skips tiles, to tell it what it may skip."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import HALVES, INDEX, Expr, Tensor
from warpsmith.compiler.ir.shapes import unflatten
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.spans import Span

PARTS = 512  # enough blocks to fill a GPU, and few enough for every reader to finish the job


@dataclass
class Summaries:
    sizes: Sizes
    in_parts: bool  # spread the search for a largest magnitude over many blocks
    scratch: Callable[[str], str]
    kernels: list[Fused] = field(default_factory=list)
    magnitudes: dict[Tensor, Expr] = field(default_factory=dict)

    def _store(self, axes: Sequence[Expr], values: Mapping[str, Expr]) -> list[Expr]:
        shape = tuple(axis.extent for axis in axes)
        tensors = (Tensor(self.scratch(name), shape, value.dtype) for name, value in values.items())
        targets = [build.load(tensor, axes) for tensor in tensors]
        self.kernels.append(Fused(tuple(axes), tuple(targets), tuple(values.values())))
        return targets

    def of_mask(
        self, axis: Expr, visible: Expr, neutral: Expr, added: Expr | None
    ) -> tuple[Span, list[Expr]]:
        """Each row's span; for an added mask also its largest hidden value, and its largest."""
        position, extent, counted = (
            build.cast(x, torch.int32) for x in (axis, axis.extent, neutral)
        )
        low = build.reduce("min", axis, build.where(visible, position, extent))
        high = build.reduce("max", axis, build.where(visible, build.add(position, 1), 0))
        solid = build.apply("eq", build.reduce("sum", axis, counted), build.sub(high, low))
        values = {"first": low, "end": high, "solid_end": build.where(solid, high, 0)}
        if added is not None:
            values["hidden_top"] = build.reduce("max", axis, build.where(visible, -math.inf, added))
            values["top"] = build.reduce("max", axis, added)
        rows = sorted(visible.axes - {axis}, key=lambda a: a.value)
        low, high, solid_end, *peaks = self._store(rows, values)
        return Span(*(build.cast(end, INDEX) for end in (low, high, low, solid_end))), peaks

    def can_watch(self, tensor: Tensor) -> bool:
        """True for 16-bit floats that fill a stretch of memory, in whole runs of 16 bytes."""
        if tensor.dtype not in HALVES or tensor in self.sizes.unaligned:
            return False
        count = self.sizes.dense_count(tensor)
        return count is not None and self.sizes.holds(
            build.apply("eq", build.apply("mod", count, 8), 0)
        )

    def largest(self, tensor: Tensor) -> Expr:
        """The largest magnitude in a tensor; NaN if it holds one."""
        if tensor not in self.magnitudes:
            self.magnitudes[tensor] = self._largest(tensor)
        return self.magnitudes[tensor]

    def _largest(self, tensor: Tensor) -> Expr:
        strides = self.sizes.strides_of(tensor)
        dims = [dim for dim, stride in enumerate(strides) if stride is not build.ZERO]
        dims.sort(key=lambda dim: -self.sizes(strides[dim]))
        shape = [tensor.shape[dim] for dim in dims]
        parts = [build.axis("part", build.const(PARTS))] if self.in_parts else []
        if parts:
            chunk = build.opaque(build.mul(build.ceil_div(build.product(shape), PARTS * 16), 16))
            loops = [build.axis("at", chunk)]
            indices = unflatten(build.add(build.mul(parts[0], chunk), loops[0]), shape)
        else:
            indices = loops = [build.axis(f"at{n}", extent) for n, extent in enumerate(shape)]
        placed = dict(zip(dims, indices, strict=True))
        element = build.load(tensor, [placed.get(dim, build.ZERO) for dim in range(len(strides))])
        value = build.apply("abs", element)
        for loop in reversed(loops):
            value = build.reduce("max", loop, value)
        (stored,) = self._store(parts, {f"{tensor.name}_top": value})
        return build.reduce("max", parts[0], stored) if parts else stored
