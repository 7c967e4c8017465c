"""The small kernels that run before one that skips tiles, to tell it what it may skip."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import INDEX, Expr, Tensor
from warpsmith.compiler.ir.shapes import unflatten
from warpsmith.compiler.schedule.axes import temporary
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.operands import Pages
from warpsmith.compiler.schedule.runs import Runs
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.spans import Span

PARTS = 512  # enough blocks to fill a GPU, and few enough for every reader to finish the job
MANY_ROWS = 16  # with fewer to each key, looking at every element of a mask is as cheap


@dataclass
class Summaries:
    sizes: Sizes
    in_parts: bool  # spread the search for a largest magnitude over many blocks
    scratch: Callable[[str], str]
    kernels: list[Fused] = field(default_factory=list)
    magnitudes: dict[Tensor, Expr] = field(default_factory=dict)

    def _store(self, axes: Sequence[Expr], values: Mapping[str, Expr]) -> list[Expr]:
        targets = [temporary(self.scratch(name), axes, v.dtype) for name, v in values.items()]
        self.kernels.append(Fused(tuple(axes), tuple(targets), tuple(values.values())))
        return targets

    def of_mask(
        self, axis: Expr, visible: Expr, neutral: Expr, added: Expr | None
    ) -> tuple[Span, list[Expr]]:
        """Each row's span; for an added mask also its largest hidden value, and its largest."""
        values = dict(
            zip(("first", "end", "solid_end"), _ends(axis, visible, neutral), strict=True)
        )
        if added is not None:
            values["hidden_top"] = build.reduce("max", axis, build.where(visible, -math.inf, added))
            values["top"] = build.reduce("max", axis, added)
        low, high, solid_end, *peaks = self._store(_ordered(visible.axes - {axis}), values)
        return Span(*(build.cast(end, INDEX) for end in (low, high, low, solid_end))), peaks

    def of_runs(self, axis: Expr, visible: Expr) -> Span | None:
        """Each row's span in whole runs of keys, if the mask compares ids; see `runs.py`."""
        count = self.sizes.count
        runs = Runs(axis, lambda expr: count(expr.axes) * MANY_ROWS <= count(visible.axes))
        try:
            verdict = runs.judge(visible)
        except Unsupported:
            return None
        stored: dict[Expr, Expr] = {}
        for axes in dict.fromkeys(fact.axes for fact in runs.facts):
            facts = {f"ids{n}": fact for n, fact in enumerate(runs.facts) if fact.axes == axes}
            stored |= zip(facts.values(), self._store(_ordered(axes), facts), strict=True)
        maybe, surely = build.replace(verdict, stored)
        low, high, _ = _ends(runs.axis, maybe, maybe)
        sure_low, _, sure_high = _ends(runs.axis, surely, surely)
        ends = {"first": low, "end": high, "solid_first": sure_low, "solid_end": sure_high}
        scaled = {name: build.mul(end, runs.size) for name, end in ends.items()}
        rows = _ordered(visible.axes - {axis})
        return Span(*(build.cast(end, INDEX) for end in self._store(rows, scaled)))

    def largest(self, tensor: Tensor) -> Expr:
        """The largest magnitude in a tensor; NaN if it holds one."""
        if tensor not in self.magnitudes:
            self.magnitudes[tensor] = self._largest(tensor)
        return self.magnitudes[tensor]

    def largest_outside(self, pages: Pages, span: Span) -> Expr:
        """The largest magnitude in those pages of a table that reach outside a row's span.

        The rest of the pool is not read, nor a page that repeats the one before, as padding does.
        """
        number, tensor, rows = pages.number, pages.load.value, _ordered(pages.rows)
        before = {number: build.apply("maximum", build.sub(number, 1), 0)}
        outside = build.apply("not", self._inside_all(pages, span))
        same = (build.apply("eq", at, build.substitute(at, before)) for at in pages.picks.values())
        repeats = build.every(
            [build.apply("gt", number, 0), build.substitute(outside, before), *same]
        )
        needed = build.mul(outside, build.apply("not", repeats))
        # An index out of range keeps the memory from being read.
        placed = {dim: build.where(needed, at, -1) for dim, at in pages.picks.items()}
        fixed = {dim: at for dim, at in enumerate(pages.load.args) if at.axes <= pages.rows}
        placed = fixed | placed
        dims = [dim for dim in self._outermost_first(tensor) if dim not in placed]
        shape = [tensor.shape[dim] for dim in dims]
        at = build.axis("at", build.opaque(build.product(shape)))
        placed |= zip(dims, unflatten(at, shape), strict=True)
        element = build.load(tensor, [placed.get(d, build.ZERO) for d in range(len(tensor.shape))])
        top = build.where(needed, build.apply("abs", element), -math.inf)
        top = build.apply("maximum", build.reduce("max", at, top) if dims else top, 0)
        (stored,) = self._store([*rows, number], {f"{tensor.name}_tops": top})
        top = build.reduce("max", number, stored)
        if self.sizes(number) > PARTS:
            (top,) = self._store(rows, {f"{tensor.name}_top": top})
        return top

    def _inside_all(self, pages: Pages, span: Span) -> Expr:
        """Whether a page lies inside the span of every row that shares its table."""
        low, high = span[:2]
        if not (low.axes | high.axes) <= pages.rows:
            if self.sizes.count((low.axes | high.axes) - pages.rows) * 2 > self.sizes(pages.keys):
                return build.FALSE  # as in a prefill: most pages are hidden from some row
            for axis in _ordered((low.axes | high.axes) - pages.rows):
                low = build.reduce("max", axis, low) if axis in low.axes else low
                high = build.reduce("min", axis, high) if axis in high.axes else high
            low, high = self._store(_ordered(low.axes | high.axes), {"first": low, "end": high})
        start = build.mul(pages.number, pages.size)
        inside = build.apply("le", build.add(start, pages.size), high)
        return build.mul(build.apply("le", low, start), inside)

    def _outermost_first(self, tensor: Tensor) -> list[int]:
        """The dimensions along which its elements differ."""
        strides = self.sizes.strides_of(tensor)
        dims = [dim for dim, stride in enumerate(strides) if stride is not build.ZERO]
        return sorted(dims, key=lambda dim: -self.sizes(strides[dim]))

    def _largest(self, tensor: Tensor) -> Expr:
        dims = self._outermost_first(tensor)
        shape = [tensor.shape[dim] for dim in dims]
        parts = [build.axis("part", build.const(PARTS))] if self.in_parts else []
        if parts:
            chunk = build.opaque(build.mul(build.ceil_div(build.product(shape), PARTS * 16), 16))
            loops = [build.axis("at", chunk)]
            indices = unflatten(build.add(build.mul(parts[0], chunk), loops[0]), shape)
        else:
            indices = loops = [build.axis(f"at{n}", extent) for n, extent in enumerate(shape)]
        placed = dict(zip(dims, indices, strict=True))
        element = build.load(
            tensor, [placed.get(dim, build.ZERO) for dim in range(len(tensor.shape))]
        )
        value = build.apply("abs", element)
        for loop in reversed(loops):
            value = build.reduce("max", loop, value)
        (stored,) = self._store(parts, {f"{tensor.name}_top": value})
        return build.reduce("max", parts[0], stored) if parts else stored


def _ordered(axes: Iterable[Expr]) -> list[Expr]:
    return sorted(axes, key=lambda axis: axis.value)


def _ends(axis: Expr, visible: Expr, neutral: Expr) -> tuple[Expr, Expr, Expr]:
    """Where the visible positions start and end; and the end if all are neutral, else 0."""
    position, extent, counted = (build.cast(x, torch.int32) for x in (axis, axis.extent, neutral))
    low = build.reduce("min", axis, build.where(visible, position, extent))
    high = build.reduce("max", axis, build.where(visible, build.add(position, 1), 0))
    solid = build.apply("eq", build.reduce("sum", axis, counted), build.sub(high, low))
    return low, high, build.where(solid, high, 0)
