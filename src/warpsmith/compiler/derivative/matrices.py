"""Which tensors the derivative computes again, tile by tile, and never saves."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from warpsmith.compiler.ir.nodes import Tensor
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.schedule.partition import reduced_as_made
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.traits import TILE, traits_of


@dataclass
class Matrices:
    """`every` has the products that are reduced as they are made, and all that is as large.

    Some products have no batch: they are `plain`. Of these, the `deep` cost too much to compute for
    each use: see `chunks.py`.
    """

    every: set[Tensor]
    plain: list[Tensor]
    deep: list[Tensor]


def find_matrices(
    definitions: Sequence[Definition], outputs: Container[Tensor], sizes: Sizes
) -> Matrices:
    traits = traits_of(definitions, sizes)
    reduced = {f for t in reduced_as_made(definitions, traits) for f in traits[t].feeders}
    largest = max(traits[d.tensor].count for d in definitions if d.tensor in outputs)
    found = Matrices(set(), [], [])
    for definition in definitions:
        tensor, own = definition.tensor, traits[definition.tensor]
        read = [traits[x.value].count for x in definition.loads if x.value in found.every]
        if definition.body.op == "reduce":
            made = tensor in reduced and not read
            # Beside a result as large, saving a product costs less than redoing it.
            wide = own.wide and bool(own.sources) and not (own.product and own.count < 2 * largest)
            is_matrix = tensor not in outputs and (made or wide)
        else:
            spread = own.wide and not own.view and own.count >= TILE and own.feeders <= found.every
            is_matrix = spread or own.count * 2 > max(read, default=2 * own.count)
        if is_matrix:
            found.every.add(tensor)
        if is_matrix and own.product and all(own.product.sides):
            left, right = own.product[:2]
            if left.axes & right.axes == {definition.body.args[0]}:
                found.plain.append(tensor)
                found.deep += [tensor] * (own.contraction > TILE)
    return found
