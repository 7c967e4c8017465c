"""A rough count of what definitions cost, in elements moved to or from a GPU's memory."""

from collections.abc import Sequence

from warpsmith.compiler.ir import index
from warpsmith.compiler.ir.nodes import HALVES, Expr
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
    """Those that are not marked as stored are taken to be fused, and to share what they read."""
    fused = {d.tensor for d in definitions if d.role != "stored"}
    counted = [d for d in definitions if d.body.op == "reduce" or d.role == "stored"]
    read = {
        load.value: min(sizes.count(load.value.shape), sizes.count(load.axes))
        for definition in counted
        for load in definition.loads
        if load.value not in fused
    }
    written = (LAUNCH + sizes.count(d.axes) for d in counted if d.role == "stored")
    terms = (sizes.count(d.scope) / _rate(d, sizes) for d in counted)
    return sum(read.values()) + sum(written) + sum(terms)


def _rate(definition: Definition, sizes: Sizes) -> int:
    body, loads = definition.body, definition.loads
    if as_product(body) is None:
        return PLAIN_TERMS
    if not is_convolution(body) and any(is_gathered(load, body.args[0], sizes) for load in loads):
        return PLAIN_TERMS
    return HALF_TERMS if all(load.value.dtype in HALVES for load in loads) else FLOAT32_TERMS
