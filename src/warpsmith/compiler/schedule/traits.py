"""Facts about each definition that the choice of what to store rests on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from warpsmith.compiler.ir.nodes import FP8, Expr, Tensor, postorder
from warpsmith.compiler.ir.ops import OPS
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.schedule.convolutions import is_convolution
from warpsmith.compiler.schedule.operands import as_scaled
from warpsmith.compiler.schedule.products import Factored, as_product, as_vector_product
from warpsmith.compiler.schedule.scans import scanned_dim
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.windows import defines_window

TILE = 256  # the longest axis that a matrix tile holds whole
SLOW = 4  # the cost of these operations, where an addition's is 1
_SLOW = {"div", "floordiv", "mod", "truncdiv", "fmod", "pow", "sqrt", "rsqrt", "tanh", "erf"}
_SLOW |= {"exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tan", "atan", "erfc"}


@dataclass(frozen=True)
class Traits:
    """Most of these cover the definition together with the operands that are as large as it."""

    count: int
    view: bool = False
    base: Tensor | None = None  # what a view looks at
    sources: frozenset[Tensor] = frozenset()  # what it would be recomputed from
    wide: bool = False  # much larger than its sources
    cost: int = 0
    reads: int = 1
    reduces: bool = False
    product: Factored | None = None
    feeders: frozenset[Tensor] = frozenset()  # the products among them
    contraction: int = 0  # the longest sum of those
    normalised: bool = False  # it uses a reduction of something as large as itself
    reduced: frozenset[Tensor] = frozenset()  # the matrices that it is a reduction of
    gathered: bool = False  # elements picked by indices that are data, or a view of such
    quantised: bool = False  # FP8 elements, perhaps widened and scaled
    window: bool = False  # a sum over a sliding window


def operation_cost(expr: Expr) -> int:
    if expr.op == "load":
        return 16 * any(at.reads for at in expr.args)
    return 0 if expr.op not in OPS else SLOW if expr.op in _SLOW else 1


def traits_of(definitions: Sequence[Definition], sizes: Sizes) -> dict[Tensor, Traits]:
    table: dict[Tensor, Traits] = {}
    stored: dict[Tensor, Traits] = {}  # to their readers, these are as good as inputs
    for definition in definitions:
        for load in definition.loads:
            if load.value not in table:
                table[load.value] = Traits(
                    sizes.count(load.value.shape),
                    sources=frozenset([load.value]),
                    quantised=load.value.dtype in FP8,
                )
        table[tensor := definition.tensor] = own = _traits(definition, table, sizes)
        if definition.role == "stored":
            stored[tensor], table[tensor] = own, Traits(own.count, sources=frozenset([tensor]))
    return table | stored


def _traits(definition: Definition, table: Mapping[Tensor, Traits], sizes: Sizes) -> Traits:
    body = definition.body
    count = sizes.count(definition.tensor.shape)
    # A scan is computed once and `Tails` places a convolution, so both are as good as inputs.
    if scanned_dim(definition) is not None or is_convolution(body):
        return Traits(count, sources=frozenset([definition.tensor]))
    operands = {load.value: table[load.value] for load in definition.loads}
    view = body.op == "load" and len(definition.loads) == 1
    sources = frozenset().union(
        *(t.sources if t.wide or t.view or not t.sources else {x} for x, t in operands.items())
    )
    wide = _is_wide(count, sources, table) or definition.role == "recomputed"
    product = as_product(body) or as_vector_product(body)
    bases = {t.base or x: table[t.base or x] for x, t in operands.items()}
    if body.op == "reduce" and defines_window(definition, table, sizes):
        return Traits(count, sources=sources, cost=sizes(body.args[0]), reduces=True, window=True)
    if body.op == "reduce":
        length = sizes(body.args[0])
        large = {x: t for x, t in bases.items() if t.count > count and (t.wide or not product)}
        return Traits(
            count,
            sources=sources,
            wide=wide,
            cost=length,
            reduces=True,
            product=product,
            feeders=frozenset([definition.tensor] if product else []),
            contraction=length if product else 0,
            reduced=frozenset().union(*(t.feeders or {x} for x, t in large.items())),
        )
    peers = [t for t in bases.values() if t.count * 2 > count]
    smaller = [t for t in bases.values() if t.count * 2 <= count]
    scaled = as_scaled(
        body, definition.tensor.dtype, lambda e: e.op == "load" and table[e.value].quantised
    )
    return Traits(
        count,
        view,
        (operands[body.value].base or body.value) if view else None,
        sources,
        wide,
        cost=sum(map(operation_cost, postorder([body]))) * (not view)
        + max((t.cost for t in peers), default=0),
        reads=len(peers),
        reduces=any(t.reduces for t in peers),
        feeders=frozenset().union(*(t.feeders for t in peers)),
        # A few elements picked from a product, as by labels, are row statistics and no matrix.
        contraction=max((t.contraction for t in peers if t.count < 16 * count), default=0),
        normalised=any(t.normalised for t in peers) or any(t.reduces for t in smaller),
        reduced=frozenset().union(*(t.reduced for t in peers)),
        gathered=body.op == "load" and (not view or table[body.value].gathered),
        quantised=scaled is not None,
    )


def _is_wide(count: int, sources: frozenset[Tensor], table: Mapping[Tensor, Traits]) -> bool:
    return count > 2 * sum(table[source].count for source in sources)


def linked_operands(
    definitions: Sequence[Definition], table: Mapping[Tensor, Traits], sizes: Sizes
) -> set[Tensor]:
    """The operands that are computed inside the product that reads them.

    The largest go first, and a product joins one link at most: a third product in the same loop
    would not fit in registers.
    """
    options = []
    for definition in definitions:
        product = table[definition.tensor].product
        if product is None:
            continue
        length = sizes(definition.body.args[0])
        for operand, other_side in zip(product[:2], reversed(product.sides), strict=True):
            for load in (e for e in postorder([operand]) if e.op == "load" and e.value in table):
                base = table[load.value].base or load.value
                read = _part(table[base], table[load.value].count, table)
                if _worth_linking(read, length, sizes.count(other_side)):
                    options.append((read.count, base, definition.tensor))
    linked: set[Tensor] = set()
    partners: dict[Tensor, frozenset[Tensor]] = {}
    for _, base, consumer in sorted(options, key=lambda option: -option[0]):
        feeders = table[base].feeders
        if not feeders:
            linked.add(base)
            continue
        # Several consumers may share one matrix, and several operands one consumer.
        if consumer not in partners and any(consumer in group for group in partners.values()):
            continue
        if partners.get(consumer, feeders) != feeders or not feeders.isdisjoint(partners):
            continue
        partners[consumer] = feeders
        linked.add(base)
    return linked


def _part(whole: Traits, count: int, table: Mapping[Tensor, Traits]) -> Traits:
    """Linking a slice of a product, as the keys of a joint projection, saves only that slice."""
    if count >= whole.count or not whole.contraction:
        return whole
    return replace(whole, count=count, wide=whole.wide and _is_wide(count, whole.sources, table))


def _worth_linking(operand: Traits, length: int, width: int) -> bool:
    """`length` is summed over; past one tile of `width` the operand is computed again."""
    if width == 1:
        return operand.wide or operand.normalised or not operand.contraction
    if not operand.sources or not (operand.wide or operand.contraction):
        return False
    if width <= TILE:
        return operand.wide or (
            operand.contraction <= TILE and (operand.normalised or length >= operand.contraction)
        )
    return (
        operand.wide
        and width <= 4 * TILE
        and (operand.normalised or length >= 16 * operand.contraction)
    )
