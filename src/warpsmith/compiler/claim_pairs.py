"""Joins two claims that reduce the same product, so that one kernel can serve both."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from warpsmith.compiler.ir.nodes import Tensor
from warpsmith.compiler.schedule.traits import Traits

if TYPE_CHECKING:
    from warpsmith.compiler.claims import Claim


def join_pairs(
    claims: Sequence["Claim"],
    traits: Mapping[Tensor, Traits],
    ranks: Mapping[Tensor, int],
    required: Mapping[Tensor, float],
) -> list["Claim"]:
    """`ranks` orders the definitions; the rest of the graph reads a tensor at rank `required`."""

    def products(claim: "Claim") -> set[frozenset[Tensor]]:
        """Each goes by its operands, as `a @ b.T` and `b @ a.T` are the same work."""
        own = {d.tensor for d in claim.definitions if traits[d.tensor].product}
        reduced = {matrix for d in claim.definitions for matrix in traits[d.tensor].reduced}
        return {traits[product].sources for product in own & reduced}

    def end(claim: "Claim") -> int:
        return max(ranks[tensor] for tensor in claim.outputs)

    def can_wait(claim: "Claim", partner: "Claim") -> bool:
        """A region runs where its last result stood, so nothing may need one before that."""
        last = max(end(claim), end(partner))
        earlier = (c for c in joined if c is not claim and c is not partner and end(c) < last)
        read = {load.value for c in earlier for d in c.definitions for load in d.loads}
        return all(t not in read and required.get(t, math.inf) > last for t in claim.outputs)

    joined = list(claims)
    waiting: list[tuple[Claim, set[frozenset[Tensor]]]] = []
    for second in claims:
        reduced = products(second)
        partners = (c for c, theirs in waiting if theirs & reduced)
        first = next((c for c in partners if can_wait(c, second) and can_wait(second, c)), None)
        if first is None:
            waiting += [(second, reduced)] if reduced else []
            continue
        definitions = {d.tensor: d for d in (*first.definitions, *second.definitions)}
        both = dataclasses.replace(
            first,
            outputs=[*first.outputs, *second.outputs],
            definitions=sorted(definitions.values(), key=lambda d: ranks[d.tensor]),
            stages=list(dict.fromkeys([*first.stages, *second.stages])),
        )
        waiting = [entry for entry in waiting if entry[0] is not first]
        joined = [both if c is second else c for c in joined if c is not first]
    return joined
