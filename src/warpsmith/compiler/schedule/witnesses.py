"""Shows that an operand is finite with no pass over it, from the totals that a fold makes anyway.

A NaN or an infinity that enters a sum of products never leaves it. So if every position is visible
to some row, and all rows' totals end up finite, the operand is finite where it was skipped too.
"""

from collections.abc import Sequence

from warpsmith.compiler.algebra.fold import Fold, previous
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr
from warpsmith.compiler.schedule.sizes import Sizes


def witness(fold: Fold, load: Expr, masks: Sequence[Expr], sizes: Sizes) -> Expr | None:
    """A state that is not finite in some row, if the load is not finite anywhere."""
    visible = build.every(masks)
    for state in fold.states:
        old, carried = previous(state.var), state.carried
        keeps = carried is old or (carried.op == "mul" and old in carried.args)
        if (
            state.kind != "sum"
            or not keeps
            or state.term.op != "mul"
            or load not in state.term.args
        ):
            continue
        rows = sorted((visible.axes & state.var.axes) - load.axes, key=lambda axis: axis.value)
        if any(_all_are_seen(visible, row, fold.axis, sizes) for row in rows):
            return state.var
    return None


def _all_are_seen(visible: Expr, row: Expr, axis: Expr, sizes: Sizes) -> bool:
    """Tries the last row, the diagonal and the first row."""
    return any(
        _is_true(build.substitute(visible, {row: at}), sizes) and sizes.within(at, row.extent)
        for at in (build.sub(row.extent, 1), axis, build.ZERO)
    )


def _is_true(test: Expr, sizes: Sizes) -> bool:
    if test.op == "not" and test.args[0].op == "or":
        return all(_is_true(build.apply("not", arg), sizes) for arg in test.args[0].args)
    if test.op in ("and", "or"):
        return (all if test.op == "and" else any)(_is_true(arg, sizes) for arg in test.args)
    if test.op == "eq":
        return test.args[0] is test.args[1] and not test.args[0].dtype.is_floating_point
    if test.op in ("lt", "le") and all(map(index.is_index, test.args)):
        return sizes.nonnegative(build.sub(build.sub(*test.args[::-1]), int(test.op == "lt")))
    return test is build.TRUE
