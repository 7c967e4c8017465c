"""Finds the contiguous planes of a tensor, such as an image of NCHW, for blocks to stay inside.

Tiles that run on from one plane into the next find each element's place by division, and read a
channel's values again for each element. A plane that is long enough is tiled by itself instead.
"""

from collections.abc import Sequence

from warpsmith.compiler.ir.nodes import Expr, find
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.sizes import Sizes

LONG_PLANE = 768  # below this, too much of a tile would overhang
WARP = 32


def rows_of_plane(fused: Fused, rows: Sequence[Expr], sizes: Sizes) -> Sequence[Expr]:
    """Those of a reduction's `rows` that share a tile."""
    largest = sizes.largest(find(fused.values, "load"))
    if largest is None or sizes.exact:
        return rows
    plane = _contiguous(largest, rows, sizes)
    count = sizes.count(plane)
    # After a division by an odd number, Triton cannot tell which way the elements lie.
    return plane if count >= (WARP if count % 2 else LONG_PLANE) else rows


def elements_of_plane(fused: Fused, sizes: Sizes) -> Sequence[Expr]:
    """Those axes of elementwise work that share a tile: the ones that its small operands lack."""
    target = fused.targets[0]
    if sizes.exact or target.value.dtype.itemsize < 4:
        return fused.axes
    small = (e for e in find(fused.values, "load") if not e.axes >= set(fused.axes))
    varying = frozenset().union(*(load.axes for load in small))
    plane = _contiguous(target, [axis for axis in fused.axes if axis not in varying], sizes)
    count = sizes.count(plane)
    return plane if varying and count >= LONG_PLANE and count % 4 == 0 else fused.axes


def _contiguous(access: Expr, among: Sequence[Expr], sizes: Sizes) -> list[Expr]:
    """The axes along which an access moves without a gap."""
    steps = sizes.steps(access)
    plane: list[Expr] = []
    for axis in sorted((a for a in among if a in steps), key=lambda a: sizes(steps[a])):
        if sizes(steps[axis]) == sizes.count(plane):
            plane.insert(0, axis)
    return plane
