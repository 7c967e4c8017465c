"""Joins kernels that sum one matrix the same way, so that its tiles are computed once.

A[j, d] = sum[i](f(S[i, j]) * X[i, d])
B[j, e] = sum[i](g(S[i, j]) * Y[i, e])      one loop over i serves both
"""

from collections.abc import Sequence

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find
from warpsmith.compiler.schedule.axes import renamings
from warpsmith.compiler.schedule.fuse import Fused, join_where, nests
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.traits import TILE


def join_siblings(stages: Sequence[Fused], sizes: Sizes) -> list[Fused]:
    return join_where(stages, lambda first, second: _joined(first, second, sizes))


def _folds(stage: Fused) -> list[Expr]:
    """Its products of products, if it has nothing else to sum."""
    outermost = [r for r in find(stage.values, "reduce") if r.axes <= set(stage.axes)]
    plain = all(as_product(r) and r.axes == set(stage.axes) for r in outermost)
    return outermost if plain and not stage.columns else []


def _matrices(folds: Sequence[Expr]) -> set[Expr]:
    return {inner for fold in folds for inner in nests(fold) if as_product(inner)}


def _joined(first: Fused, second: Fused, sizes: Sizes) -> Fused | None:
    folds, others = _folds(first), _folds(second)
    matrices = _matrices(folds)
    if not matrices or not others or len(first.axes) != len(second.axes) or first.feeds(second):
        return None
    width = sizes.count(set(first.axes).difference(*(matrix.axes for matrix in matrices)))
    if width * (len(folds) + len(others)) > TILE:
        return None  # their totals would not fit in registers
    for table in renamings(second.axes, first.axes):
        if matrices & _matrices(build.substitute_all(others, table)):
            moved = second.substitute(table, first.axes)
            sources = tuple(dict.fromkeys(first.sources + second.sources))
            return Fused(
                first.axes, first.targets + moved.targets, first.values + moved.values, sources
            )
    return None
