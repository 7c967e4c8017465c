"""Finds the matrix that a kernel may write its result over, as a gradient does its logits."""

from collections.abc import Container, Sequence

from warpsmith.compiler.ir.nodes import Expr, Tensor, find, postorder
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes


def picking(stages: Sequence[Fused], spare: Container[Tensor]) -> int:
    """How many stages it takes to pick the labels' elements. Put off, they keep a matrix alive."""

    def picks(stage: Fused) -> bool:
        loads = (load for load in find(stage.values, "load") if load.value in spare)
        by_label = any(at.reads for load in loads for at in load.args)
        return by_label and all(tensor in spare for tensor in stage.written())

    return max((n + 1 for n, stage in enumerate(stages) if picks(stage)), default=0)


def overwritable(
    fused: Fused, spare: Container[Tensor], sizes: Sizes
) -> tuple[Tensor, Tensor] | None:
    """The result, and one of `spare` that it reads only element for element and along its own row.

    A row's reductions are done, by the one block that has the row, before any of it is stored.
    """
    if fused.columns or len(fused.axes) != 2 or fused.targets[0].args != fused.axes:
        return None
    result, reductions = fused.targets[0].value, find(fused.values, "reduce")
    row, column = fused.axes
    if any(column in other.axes for other in fused.targets[1:]):
        return None
    if any(as_product(r) or r.axes != {row} for r in reductions):
        return None
    direct = set(postorder(fused.values, lambda e: e.op != "reduce"))

    def is_harmless(load: Expr) -> bool:
        return load.args == fused.axes if load in direct else load.args[0] is row

    loads = find(fused.values, "load")
    for tensor in dict.fromkeys(load.value for load in loads if load.value in spare):
        alike = (tensor.shape, tensor.dtype) == (result.shape, result.dtype)
        alike = alike and sizes.strides_of(tensor) == sizes.strides_of(result)
        if alike and all(is_harmless(load) for load in loads if load.value == tensor):
            return result, tensor
    return None
