"""Groups the dimensions of a reduction into runs. Each run is one loop, and one pass."""

from collections.abc import Sequence

from warpsmith.compiler.frontend.rules import Call
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, find

LONG = 32  # a side of a product this long is reduced by itself, so that tiles can follow it
ROW = 4096  # a run this long repays a pass of its own, which keeps long sums accurate too


def runs_of(
    call: Call, shape: Sequence[Expr], dims: Sequence[int], term: Expr, order: Sequence[int] = ()
) -> list[list[int]]:
    """Innermost first. `order` has the dimensions as they lie in memory, outermost first."""
    longest, sources = ROW, [load.value for load in find([term], "load")]
    if "statistics" in call.left or len(dims) < 2 or is_wide(call, shape, sources):
        longest, order = LONG, range(len(shape))
    else:
        order = [dim for dim in order if dim in dims or shape[dim] is not build.ONE]
    runs: list[list[int]] = []
    inner = None
    for dim in reversed(order):
        if dim in dims:
            if inner in dims and _count(call, [shape[d] for d in runs[-1]]) < longest:
                runs[-1].insert(0, dim)
            else:
                runs.append([dim])
        inner = dim
    return runs


def _count(call: Call, shape: Sequence[Expr]) -> int:
    return call.example(build.product(shape))


def is_wide(call: Call, shape: Sequence[Expr], sources: Sequence[Tensor]) -> bool:
    """True for what is made from much smaller tensors, and so may be reduced as it is made."""
    definitions, count = call.builder.definitions, _count(call, shape)
    seen: set[Tensor] = set()
    pending = [sources]
    while pending:
        large = {t for t in pending.pop() if 2 * _count(call, t.shape) > count}
        if not large:
            return True
        pending += [
            [e.value for e in definitions[t].loads] for t in large - seen if t in definitions
        ]
        seen |= large
    return False
