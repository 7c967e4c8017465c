"""A stage, which is one kernel's share of a program, and the readings inside it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from warpsmith.compiler.ir.nodes import Expr, Tensor


@dataclass(eq=False)
class Stage:
    """The tensors that one kernel stores, each at indices made of `axes`. The first is its root."""

    axes: tuple[Expr, ...]
    position: int
    stores: dict[Tensor, tuple[Expr, ...]]
    inlined: set[Tensor] = field(default_factory=set)
    reads: dict[Tensor, list["Use"]] = field(default_factory=lambda: defaultdict(list))
    inner: frozenset[Expr] | None = None  # the root's axes that its row statistics lack


class Use(NamedTuple):
    """One reading of a tensor, inside a stage's axes (`around`) and reductions (`loops`)."""

    root: Tensor
    indices: tuple[Expr, ...]
    around: tuple[Expr, ...]
    loops: tuple[Expr, ...] = ()
    as_operand: bool = False
    in_fold: bool = False  # it is, or scales, a plain operand of a product inside a fold

    @property
    def axes(self) -> frozenset[Expr]:
        return frozenset().union(*(index.axes for index in self.indices))

    @property
    def scope(self) -> tuple[Expr, ...]:
        """The loops that it cannot be hoisted out of."""
        depth = max((n + 1 for n, loop in enumerate(self.loops) if loop in self.axes), default=0)
        return self.loops[:depth]

    @property
    def missing(self) -> frozenset[Expr]:
        """The axes along which it is the same element that is read."""
        return frozenset((*self.around, *self.scope)) - self.axes
