"""The work of one of warpsmith's fused regions, read from its definitions."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.analysis import operands, work
from warpsmith.compiler.chunked import Chunked
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.evaluate import evaluate_expr
from warpsmith.compiler.ir.nodes import INDEX, Expr, Tensor, find

_SAMPLES = 2**20  # of a mask with more entries than that
_LARGEST_MASK = 2**26  # elements of the tensors that it reads, which are copied to the host


@dataclass
class _Mask:
    visible: Expr
    tensors: dict[Tensor, torch.Tensor]


def count(
    region: Compiled | Chunked, args: Sequence[Any], results: Any
) -> tuple[Callable[[], work.Work], str]:
    """A function that gives its work, and the user's line that has most of it.

    Reading a mask runs operations and waits for the device, so it is left until the step is over.
    """
    program, sizes = region.program, region.sizes(args)
    loaded: collections.Counter[Tensor] = collections.Counter()
    lines: collections.Counter[str] = collections.Counter()
    for definition in program.definitions:
        for load in definition.loads:
            loaded[load.value] += math.prod(_extents(load.axes, sizes))
        lines[definition.source] += math.prod(_extents(definition.scope, sizes))
    given = operands.of_value(args[: len(program.inputs)])
    moved = sum(min(it.bytes, loaded[t] * it.itemsize) for t, it in zip(program.inputs, given))
    moved += work.read(operands.of_value(results))
    floats = [it for it in given if "float" in it.dtype]
    dtype = max(floats, key=lambda it: it.elements).dtype if floats else "float32"
    masks = _masks(region, args)

    def counted() -> work.Work:
        products, others, at_most = _arithmetic(region, sizes, masks)
        return work.Work(products + others, moved, dtype, products > others, at_most)

    return functools.cache(counted), max(lines, key=lines.__getitem__, default="")


def _extents(axes: Iterable[Expr], sizes: Mapping[str, int]) -> list[int]:
    return [int(build.host_value(axis.extent, sizes)) for axis in axes]


def _masks(region: Compiled | Chunked, args: Sequence[Any]) -> list[_Mask | None]:
    """Those by which its kernels skip tiles. None stands for one that the inputs do not give."""
    plans = [plan for part in region.programs() for _, plan in part.plans]
    inputs: dict[Tensor, torch.Tensor] = {}
    if isinstance(region, Compiled):
        plans = [plan for plan in plans if plan.serves(*region.describe(args), region.names)]
        inputs = dict(zip(region.program.inputs, args))
    masks = (
        mask for it in plans for step in it.steps for mask in getattr(step.kernel, "masks", ())
    )
    found: list[_Mask | None] = []
    for visible in dict.fromkeys(masks):
        read = {load.value for load in find([visible], "load")}
        known = inputs and read <= inputs.keys()
        known = known and sum(inputs[tensor].numel() for tensor in read) <= _LARGEST_MASK
        found.append(_Mask(visible, {tensor: inputs[tensor] for tensor in read}) if known else None)
    return found


def _arithmetic(
    region: Compiled | Chunked, sizes: Mapping[str, int], masks: list[_Mask | None]
) -> tuple[float, float, bool]:
    """That of products, that of other reductions, and whether they are only upper bounds.

    A reduction over all of a mask's dimensions needs the visible entries alone.
    """
    shares = [
        (collections.Counter(_extents(mask.visible.axes, sizes)), _share(mask, sizes))
        for mask in masks
        if mask
    ]
    products, others, any_masked = 0.0, 0.0, False
    for definition in region.program.definitions:
        if (body := definition.body).op == "reduce":
            extents = _extents(definition.scope, sizes)
            under = [share for axes, share in shares if axes <= collections.Counter(extents)]
            size, any_masked = math.prod(extents) * max(under, default=1), any_masked or bool(under)
            if body.value[0] == "sum" and find([body.args[1]], "mul"):
                products += 2 * size
            else:
                others += size
    return products, others, bool(masks) and not (any_masked and all(masks))


def _share(mask: _Mask, sizes: Mapping[str, int]) -> float:
    """Of its entries that are visible."""
    axes = sorted(mask.visible.axes, key=lambda axis: axis.serial)
    extents = _extents(axes, sizes)
    if not (entries := math.prod(extents)):
        return 0.0
    places = torch.arange(min(entries, _SAMPLES), device="cpu")
    if entries > _SAMPLES:
        places.random_(entries, generator=torch.Generator().manual_seed(0))
    sample = build.axis("sample", build.const(len(places)))
    tensors, indices = {t: value.detach().cpu() for t, value in mask.tensors.items()}, {}
    for at, (axis, extent) in enumerate(zip(axes, extents)):
        tensor = Tensor(f"sample{at}", (sample.extent,), INDEX)
        tensors[tensor], indices[axis] = places % extent, build.load(tensor, [sample])
        places = places // extent
    visible = evaluate_expr(build.substitute(mask.visible, indices), [sample], tensors, sizes)
    return float(visible.double().mean())
