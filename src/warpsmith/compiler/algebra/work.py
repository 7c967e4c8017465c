"""A rough count of what definitions cost, in elements moved to or from a GPU's memory."""

from collections.abc import Iterable

from warpsmith.compiler.ir.nodes import HALVES
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes

# By an H100's rates: the terms that are summed, and the launches, while one element moves.
PLAIN_TERMS, FLOAT32_TERMS, HALF_TERMS = 8, 64, 512
LAUNCH = 2**21


def work(definitions: Iterable[Definition], sizes: Sizes) -> float:
    """Elementwise work that is not stored is taken to be fused, and free."""
    return sum(_work(d, sizes) for d in definitions if d.body.op == "reduce" or d.role == "stored")


def _work(definition: Definition, sizes: Sizes) -> float:
    loads, product = definition.loads, as_product(definition.body)
    read = {x.value: min(sizes.count(x.value.shape), sizes.count(x.axes)) for x in loads}
    rate = PLAIN_TERMS
    if product is not None:
        rate = HALF_TERMS if all(x.value.dtype in HALVES for x in loads) else FLOAT32_TERMS
    launch = LAUNCH * (product is not None or definition.role == "stored")
    moved = sum(read.values()) + sizes.count(definition.axes)
    return launch + moved + sizes.count(definition.scope) / rate
