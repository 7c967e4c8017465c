"""The oracle: evaluates the IR in float64, element by element, with nothing clever in it."""

from collections.abc import Mapping, Sequence

import torch

from warpsmith.compiler.ir.build import host_value
from warpsmith.compiler.ir.nodes import Expr, Tensor, postorder
from warpsmith.compiler.ir.ops import meaning
from warpsmith.compiler.ir.program import Program

REDUCERS = {
    "sum": lambda x, dim: x.sum(dim, keepdim=True, dtype=x.dtype),
    "prod": lambda x, dim: x.prod(dim, keepdim=True, dtype=x.dtype),
    "max": lambda x, dim: x.amax(dim, keepdim=True),
    "min": lambda x, dim: x.amin(dim, keepdim=True),
    "argmax": lambda x, dim: x.argmax(dim, keepdim=True),
    "argmin": lambda x, dim: x.argmin(dim, keepdim=True),
}


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


def evaluate(
    program: Program, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int] | None = None
) -> list[torch.Tensor]:
    """Run a program on the CPU. Sizes not given are read from the inputs' shapes."""
    known = dict(sizes or {})
    values: dict[Tensor, torch.Tensor] = {}
    for tensor, value in zip(program.inputs, inputs, strict=True):
        values[tensor] = value.detach().cpu()
        pairs = zip(tensor.shape, value.shape, strict=True)
        known |= {extent.value: n for extent, n in pairs if extent.op == "size"}
    for definition in program.definitions:
        values[definition.tensor] = evaluate_expr(definition.body, definition.axes, values, known)
    return [values[tensor] for tensor in program.outputs]


def evaluate_expr(
    root: Expr,
    axes: Sequence[Expr],
    tensors: Mapping[Tensor, torch.Tensor],
    sizes: Mapping[str, int],
) -> torch.Tensor:
    """The values of `root` over `axes`."""
    values: dict[Expr, torch.Tensor] = {}
    nodes = postorder([root])
    dims = list(dict.fromkeys([*axes, *(e for e in nodes if e.op == "axis")]))
    extents = [host_value(axis.extent, sizes) for axis in dims]
    for expr in nodes:
        args = [values[arg] for arg in expr.args]
        if expr.op == "axis":
            shape = [n if axis is expr else 1 for axis, n in zip(dims, extents, strict=True)]
            value = torch.arange(extents[dims.index(expr)], device="cpu").reshape(shape)
        elif expr.op in ("const", "size"):
            value = torch.tensor(host_value(expr, sizes), dtype=_wide(expr.dtype), device="cpu")
        elif expr.op == "load":
            value = _load(tensors[expr.value].to(_wide(expr.dtype)), args)
        elif expr.op == "reduce":
            term = torch.broadcast_tensors(*args)[1]
            value = REDUCERS[expr.value[0]](term, dims.index(expr.args[0]))
        else:
            value = elementwise(expr, args)
        values[expr] = value
    shape = extents[: len(axes)]
    return values[root].expand(shape + [1] * (len(dims) - len(axes))).reshape(shape).clone()


def _load(tensor: torch.Tensor, indices: list[torch.Tensor]) -> torch.Tensor:
    if tensor.numel() == 0:
        return tensor.new_zeros(())
    return tensor[tuple(i.clamp(0, n - 1) for i, n in zip(indices, tensor.shape, strict=True))]


def elementwise(expr: Expr, args: list[torch.Tensor]) -> torch.Tensor:
    if expr.op == "cast":
        return args[0].to(_wide(expr.dtype))
    if expr.op == "round":
        return args[0].to(expr.value).double()
    if expr.op == "checked":
        if ((args[0] < 0) | (args[0] >= args[1])).any():
            raise IndexError(f"an index is out of range for size {int(args[1])}")
        return args[0]
    return meaning(expr.op)(*args)
