"""Proving, for given sizes, that a computed subscript stays inside its tensor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from warpsmith.compiler.frontend.math_tree import Term
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.evaluate import evaluate_expr
from warpsmith.compiler.ir.nodes import Expr

MOST_ENUMERATED = 1 << 24


@dataclass(frozen=True)
class Access:
    """`0 <= position < extent` has to hold wherever all of `guards` do."""

    read: Term
    dim: int
    position: Expr
    extent: Expr
    guards: tuple[Expr, ...]

    def check(self, sizes: Mapping[str, int]) -> None:
        constants = {build.size(name): build.const(n) for name, n in sizes.items()}
        position, extent, *guards = build.replace(
            [self.position, self.extent, *self.guards], constants
        )
        if _is_inside(position, extent, guards):
            return
        where = f"dimension {self.dim} of {self.read.value}, whose size is {extent.value}"
        guards = [guard for guard in guards if not guard.axes.isdisjoint(position.axes)]
        axes = list(position.axes.union(*(guard.axes for guard in guards)))
        if math.prod(axis.extent.value for axis in axes) > MOST_ENUMERATED:
            cause = f"this subscript may fall outside {where}"
        else:
            for guard in guards:
                position = build.where(guard, position, 0)
            reached = evaluate_expr(position, axes, {}, {})
            outside = reached[(reached < 0) | (reached >= extent.value)]
            if not outside.numel():
                return
            cause = (
                f"this subscript reaches {int(outside[outside.abs().argmax()])}, outside {where}"
            )
        name = self.read.value
        raise self.read.args[self.dim].place.error(
            cause,
            f"guard the read, as in where(0 <= p < size({name}, {self.dim}), {name}[p], 0), "
            "or shorten an index with a line size(i) = ...",
        )


def _is_inside(position: Expr, extent: Expr, guards: Sequence[Expr]) -> bool:
    """True if intervals show it, helped by one comparison at each end."""
    if build.FALSE in guards:
        return True
    slacks = [build.ZERO]  # each is at least 0
    for guard in guards:
        if guard.op in ("lt", "le") and all(index.is_index(arg) for arg in guard.args):
            slacks.append(build.sub(build.sub(guard.args[1], guard.args[0]), int(guard.op == "lt")))
    return all(
        any(index.nonnegative(index.poly(build.sub(room, slack))) for slack in slacks)
        for room in (position, build.sub(build.sub(extent, position), 1))
    )
