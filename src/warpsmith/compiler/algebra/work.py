"""A rough count of what definitions cost, in elements moved to or from a GPU's memory."""

from collections.abc import Container, Sequence

from warpsmith.compiler.ir import index
from warpsmith.compiler.ir.nodes import HALVES, Expr, Tensor
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.schedule.convolutions import is_convolution
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes

# By an H100's rates: the terms that are summed, and the launches, while one element moves.
PLAIN_TERMS, FLOAT32_TERMS, HALF_TERMS = 8, 64, 512
LAUNCH = 2**21


def is_gathered(load: Expr, axis: Expr, sizes: Sizes) -> bool:
    """Whether the axis moves through memory by anything but even steps."""
    return any(p and p is not axis and axis in p.axes for p in index.linear(sizes.address(load)))


def work(definitions: Sequence[Definition], sizes: Sizes) -> float:
    """Those that are not marked as stored are taken to be fused: only their sums count."""
    fused = {d.tensor for d in definitions if d.role != "stored"}
    counted = (d for d in definitions if d.body.op == "reduce" or d.role == "stored")
    return sum(_work(definition, fused, sizes) for definition in counted)


def _work(definition: Definition, fused: Container[Tensor], sizes: Sizes) -> float:
    loads, product = definition.loads, as_product(definition.body)
    read = {x.value: min(sizes.count(x.value.shape), sizes.count(x.axes)) for x in loads}
    total: float = sum(count for tensor, count in read.items() if tensor not in fused)
    if definition.role == "stored":
        total += LAUNCH + sizes.count(definition.axes)
    gathers = product and any(is_gathered(x, definition.body.args[0], sizes) for x in loads)
    if product is None or (gathers and not is_convolution(definition.body)):
        return total + sizes.count(definition.scope) / PLAIN_TERMS
    rate = HALF_TERMS if all(x.value.dtype in HALVES for x in loads) else FLOAT32_TERMS
    return total + sizes.count(definition.scope) / rate
