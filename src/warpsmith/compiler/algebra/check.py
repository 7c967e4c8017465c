"""Tries a derivation on numbers before any kernel relies on it."""

from collections.abc import Callable, Iterable

import torch
from torch.utils._python_dispatch import _disable_current_modes

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.fold import Fold, State, previous
from warpsmith.compiler.ir.evaluate import REDUCERS, elementwise
from warpsmith.compiler.ir.nodes import Expr, postorder
from warpsmith.compiler.ir.ops import COMBINE, DIVISIONS, OPS, meaning

Values = dict[Expr, torch.Tensor]
LENGTH = 12
PIECES = (slice(0, 5), slice(5, 6), slice(6, LENGTH))


def _is_leaf(expr: Expr) -> bool:
    return expr.op not in OPS and expr.op not in ("cast", "round", "const")


def sample(root: Expr, known: Values, leaf: Callable[[Expr], torch.Tensor]) -> torch.Tensor:
    """Evaluate elementwise arithmetic in float64, with no rounding; `leaf` supplies the rest."""
    values = dict(known)
    for expr in postorder([root], lambda e: e not in known and not _is_leaf(e)):
        if expr in values:
            continue
        if expr.op == "const":
            dtype = torch.float64 if expr.dtype.is_floating_point else expr.dtype
            values[expr] = torch.tensor(expr.value, dtype=dtype)
        elif _is_leaf(expr):
            values[expr] = leaf(expr)
        else:
            args = [values[arg] for arg in expr.args]
            if expr.op in DIVISIONS:
                args[1] = torch.where(args[1] == 0, 1, args[1])
            values[expr] = args[0] if expr.op == "round" else elementwise(expr, args)
    return values[root]


def check_fold(fold: Fold) -> None:
    """Run the fold on random data, rolling and split, beside the reductions as written."""
    with _disable_current_modes(), torch.device("cpu"):
        _Trial(fold).run()


class _Trial:
    def __init__(self, fold: Fold) -> None:
        self.fold = fold
        self.random = torch.Generator().manual_seed(0)
        self.leaves: Values = {fold.axis: torch.arange(LENGTH)}

    def _leaf(self, expr: Expr) -> torch.Tensor:
        if expr not in self.leaves:
            shape = (LENGTH,) if self.fold.axis in expr.axes else ()
            draw = torch.rand(shape, generator=self.random, dtype=torch.float64)
            if expr.dtype.is_floating_point:
                self.leaves[expr] = 0.25 + draw * 2
            else:
                self.leaves[expr] = (
                    draw > 0.3 if expr.dtype == torch.bool else (draw * 4 + 5).to(expr.dtype)
                )
        return self.leaves[expr]

    def _reduce(self, kind: str, term: Expr, known: Values, piece: slice) -> torch.Tensor:
        values = sample(term, known, self._leaf).expand(LENGTH)
        return REDUCERS[kind](values[piece], 0)[0]

    def _starts(self) -> Values:
        return {state.var: sample(state.start, {}, self._leaf) for state in self.fold.states}

    def _roll(self, pieces: Iterable[slice]) -> Values:
        states = self._starts()
        for piece in pieces:
            known = {previous(var): value for var, value in states.items()}
            for state in self.fold.states:
                carried = sample(state.carried, known, self._leaf)
                fresh = self._reduce(state.kind, state.term, known, piece)
                states[state.var] = known[state.var] = meaning(COMBINE[state.kind])(carried, fresh)
        return states

    def _merge(self, parts: list[Values]) -> Values:
        merged: Values = {}

        def carried(state: State, part: Values) -> torch.Tensor:
            before = {previous(var): value for var, value in part.items()}
            return sample(state.carried, merged | before, self._leaf)

        for state in self.fold.states:
            stacked = torch.stack([carried(state, part) for part in parts])
            merged[state.var] = REDUCERS[state.kind](stacked, 0)[0]
        return merged

    def run(self) -> None:
        split = self._merge([self._roll([piece]) for piece in PIECES] + [self._starts()])
        for states in (self._roll(PIECES), split):
            # Each is recomputed as written, from the earlier results, which have just been checked.
            for reduction, result in self.fold.results.items():
                term = self.fold.term_of(reduction)
                expected = self._reduce(reduction.value[0], term, states, slice(None)).double()
                got = sample(result, states, self._leaf).double()
                if not torch.allclose(got, expected, 1e-5, 1e-7, equal_nan=True):
                    raise Unsupported("the derived fold failed its numerical check")
