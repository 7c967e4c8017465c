"""Adds up the terms of a sum that meet one element of its largest operand, before multiplying.

    sum[t, k] x[4 * i + t + k] * w[k]
        ->  sum[u] x[4 * i + u] * (sum[t, k] where(t + k == u, w[k], 0))

So an average over a convolution's results is one convolution, with a wider weight and stride.
"""

from collections.abc import Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.draft import Draft, axes_in, part_with, span_of, unmasked
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.evaluate import evaluate_expr
from warpsmith.compiler.ir.nodes import Expr, find

MOST_PAIRS = 2**20  # of a bin and a term; they are enumerated here


def in_bins(
    draft: Draft, axes: Sequence[Expr], factors: Sequence[Expr], tests: Sequence[Expr]
) -> tuple[list[Expr], list[Expr]]:
    """The axes and the two factors of an equal sum, given one over `axes` where `tests` hold."""
    sizes = draft.sizes
    n = max(range(len(factors)), key=lambda n: sizes.count(factors[n].axes))
    own, load = unmasked(factors[n])
    if load.op != "load" or any(e.reads for e in (*load.args, *own, *tests)):
        raise Unsupported("its largest operand is computed")
    bins, hits = [], []
    for dim in range(len(load.args)):
        at = load.args[dim]
        offset = part_with(at, axes)
        if offset.op in ("axis", "const"):
            continue
        if (span := span_of(offset)) is None or not offset.axes <= set(axes):
            raise Unsupported("an index is no sum of a place and an offset")
        bins.append(draft.axis(span[1]))
        same = build.add(bins[-1], span[0])
        hits.append(build.apply("eq", offset, same))
        load, *own = build.replace([load, *own], {at: build.add(build.sub(at, offset), same)})
    gone = [axis for axis in axes if axis not in load.axes]
    hit = build.every([*hits, *tests, *(test for test in own if not test.axes.isdisjoint(gone))])
    if not bins or not _fills(hit, bins, gone):
        raise Unsupported("an element that no term meets would be multiplied by zero")
    others = build.product([*factors[:n], *factors[n + 1 :]], load.dtype)
    total = draft.sum(gone, build.where(hit, others, 0))
    kept = [*bins, *(axis for axis in axes if axis in load.axes)]
    order = [*(a for a in axes_in([total]) if a not in kept), *(a for a in kept if a in total.axes)]
    operand = build.where(build.every(test for test in own if test.axes.isdisjoint(gone)), load, 0)
    return kept, [operand, build.load(draft.store(total, order), order)]


def _fills(hit: Expr, bins: Sequence[Expr], terms: Sequence[Expr]) -> bool:
    """Whether each bin gets a term, wherever the other axes are."""
    axes = [*bins, *(axis for axis in axes_in([hit]) if axis not in (*bins, *terms))]
    pairs = build.product(axis.extent for axis in (*axes, *terms))
    if pairs.op != "const" or pairs.value > MOST_PAIRS or find([hit], "size"):
        return False
    with _disable_current_modes(), torch.device("cpu"):
        hits = evaluate_expr(hit, [*axes, *terms], {}, {})
        return bool(hits.reshape(*hits.shape[: len(axes)], -1).any(-1).all())
