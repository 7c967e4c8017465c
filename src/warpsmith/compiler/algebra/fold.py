"""Folds: reductions over one axis that run in a single pass, in any order, in any pieces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, node
from warpsmith.compiler.ir.ops import COMBINE, identity
from warpsmith.compiler.ir.printer import Printer


def variable(name: str, axes: frozenset[Expr], dtype: torch.dtype) -> Expr:
    return node("var", tuple(sorted(axes, key=lambda axis: axis.value)), dtype, name)


def previous(var: Expr) -> Expr:
    """A state's value before the current piece."""
    return node("var", var.args, var.dtype, f"old_{var.value}")


@dataclass(frozen=True)
class State:
    """One accumulator: `var = kind(carried, kind[axis](term))`.

    `term` and `carried` may use the new values of earlier states. `carried` is the previous
    value, repaired for how far those have moved.
    """

    var: Expr
    kind: str
    term: Expr
    carried: Expr
    operands: torch.dtype | None = None

    @property
    def start(self) -> Expr:
        return build.const(identity(self.kind, self.var.dtype), self.var.dtype)

    @property
    def is_plain(self) -> bool:
        return self.carried is previous(self.var)


@dataclass
class Fold:
    """`results` finishes it: each original reduction, in terms of the final states."""

    axis: Expr
    states: list[State] = field(default_factory=list)
    results: dict[Expr, Expr] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)

    def term_of(self, reduction: Expr) -> Expr:
        """A reduction's term along this fold's axis, with the results so far put in."""
        term = build.substitute(reduction.args[1], {reduction.args[0]: self.axis})
        return build.replace([term], self.results)[0]

    def update(self, across: Callable[[State, Expr], Expr]) -> dict[Expr, Expr]:
        """Each state's next value from the present ones. `across` reduces a term over a piece."""
        table = {previous(state.var): state.var for state in self.states}
        for state in self.states:
            term, carried = build.replace([state.term, state.carried], table)
            table[state.var] = build.apply(COMBINE[state.kind], carried, across(state, term))
        return {state.var: table[state.var] for state in self.states}

    def merge(self, pieces: Expr, partial: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
        """Each state's final value, from its `partial` values along the axis `pieces`."""
        table = {previous(var): value for var, value in partial.items()}
        for state in self.states:
            carried = build.replace([state.carried], table)[0]
            table[state.var] = build.reduce(state.kind, pieces, carried)
        return {state.var: table[state.var] for state in self.states}

    def explain(self) -> str:
        """The derivation in words and formulas."""
        roots = [e for state in self.states for e in (state.term, state.carried)]
        show = Printer([*roots, *self.results.values()])
        name = show(self.axis)
        formulas = []
        for state in self.states:
            piece, carried = f"{state.kind}[{name}]({show(state.term)})", show(state.carried)
            step = (
                f"{carried} + {piece}"
                if state.kind == "sum"
                else f"{state.kind}({carried}, {piece})"
            )
            formulas += [*show.take(), f"{show(state.var)} = {step}"]
        finish = []
        for number, result in enumerate(self.results.values(), 1):
            text = show(result)
            finish += [*show.take(), f"reduction {number} = {text}"]
        starts = ", ".join(f"{show(state.var)} = {show(state.start)}" for state in self.states)
        count = len(self.results)
        return "\n".join(
            [
                f"One pass over {name} computes {count} reduction{'s' * (count > 1)}.",
                *(f"  {reason}" for reason in self.reasons),
                f"  Start: {starts}",
                "  For each tile (pieces of a split merge by the same repairs):",
                *(f"    {line}" for line in formulas),
                "  Finish:",
                *(f"    {line}" for line in finish),
            ]
        )
