"""A block of statements under construction, and what can be computed inside it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, node, postorder
from warpsmith.compiler.ir.ops import COMBINE, identity
from warpsmith.compiler.schedule.operands import precision
from warpsmith.compiler.schedule.products import factor
from warpsmith.compiler.schedule.tiles import (
    Kernel,
    Let,
    Loop,
    Statement,
    Store,
    assigned,
    exprs_in,
    walk,
)


@dataclass
class Scope:
    kernel: Kernel
    axes: frozenset[Expr]  # the grid and the loops around it; whole axes are bound everywhere
    padded: frozenset[Expr]
    nested: bool = False
    body: list[Statement] = field(default_factory=list)

    @classmethod
    def outermost(cls, kernel: Kernel) -> "Scope":
        padded = frozenset(axis for axis in kernel.grid if kernel.tiles[axis].padded)
        return cls(kernel, frozenset(kernel.grid), padded, body=kernel.body)

    def enter(self, axis: Expr, padded: bool) -> "Scope":
        overhanging = self.padded | {axis} if padded else self.padded
        return Scope(self.kernel, self.axes | {axis}, overhanging, nested=True)

    def binds(self, expr: Expr) -> bool:
        tiles = self.kernel.tiles
        return all(a in self.axes or (a in tiles and tiles[a].place == "whole") for a in expr.axes)

    def pad(self, axis: Expr, term: Expr, fill: float) -> Expr:
        """The term with `fill` where its tile overhangs the axis."""
        tile = self.kernel.tiles[axis]
        padded = tile.padded if tile.place == "whole" else axis in self.padded
        if not padded or (fill == 0 and term.op == "load" and axis in term.axes):
            return term  # a load already gives zero there
        return build.where(node("inside", (axis,), torch.bool), term, fill)

    def accumulate(self, axis: Expr, lanes: Expr, kind: str, term: Expr) -> Expr:
        """Add a term to each lane. Leaving out the padding last lets a product and its sum fuse."""
        step = build.apply(COMBINE[kind], lanes, term)
        if self.pad(axis, term, identity(kind, term.dtype)) is term:
            return step
        return build.where(node("inside", (axis,), torch.bool), step, lanes)

    def across(
        self, kind: str, axis: Expr, term: Expr, operands: torch.dtype | None = None
    ) -> Expr:
        """Reduce over the current tile of an axis, as a matrix product where it is one."""
        if self.kernel.tiles[axis].knob == "one":
            return term
        dims = frozenset(self.kernel.dims(term.axes))
        product = factor(term, axis, dims) if kind == "sum" and axis in dims else None
        if product is None:
            term = self.pad(axis, term, identity(kind, term.dtype))
            return node("across", (axis, term), term.dtype, (kind,))
        left, right = (self.pad(axis, operand, 0) for operand in product[:2])
        self.kernel.mention("matrix products")
        dot = node(
            "dot", (axis, left, right), term.dtype, ("dot", precision(product[:2], operands))
        )
        return build.mul(dot, product.outside)

    def across_all(self, kind: str, value: Expr) -> Expr:
        """One value for the whole block."""
        for axis in reversed(self.kernel.dims(value.axes)):
            value = self.across(kind, axis, value)
        return value

    def add_loop(self, loop: Loop) -> None:
        targets = {s.target for s in walk(loop.body) if isinstance(s, Store)}
        self.hoist(exprs_in(loop.body), assigned(loop.body) | targets)
        self.body.append(loop)

    def hoist(self, exprs: Sequence[Expr], changing: set[Expr]) -> None:
        """Compute here those parts of `exprs` that neither `changing` nor a loop affects."""
        moving = set(changing)
        for expr in postorder(exprs):
            if not self.binds(expr) or not moving.isdisjoint(expr.args):
                moving.add(expr)
        fixed = (e for e in postorder(exprs, moving.__contains__) if e not in moving and e.reads)
        if hoisted := tuple(expr for expr in fixed if expr.op != "var"):
            self.body.append(Let(hoisted))
