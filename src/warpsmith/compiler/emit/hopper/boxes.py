"""Which tiles of a tensor the copy engine can move."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from warpsmith.compiler.emit.index_width import LIMIT
from warpsmith.compiler.emit.source import Window, window
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr
from warpsmith.compiler.schedule.operands import page_steps
from warpsmith.compiler.schedule.sizes import Sizes

MOST_AXES = 5
LONGEST_SIDE = 256
STRIP_BYTES = 128  # shared memory holds a tile as strips of columns, this wide at most


@dataclass(frozen=True)
class Pages:
    """Position `number * size + line` of an axis lies in page `index` of a pool."""

    axis: Expr
    size: int
    number: Expr
    line: Expr
    pool: Expr
    index: Expr


@dataclass(frozen=True)
class Box:
    """A window whose last axes are a tile's `dims`, in the order in which memory has them."""

    window: Window
    shape: tuple[int, ...]  # of one copy
    dims: tuple[Expr, ...]
    tile: tuple[int, ...]
    pages: Pages | None = None

    @property
    def parts(self) -> int:
        """How many pages, or parts of one, make a tile."""
        return self.tile[0] // self.shape[-2]

    def half(self) -> "Box":
        """For moving a tile's left half and then its right, if it has two strips or more."""
        if self.tile[1] * self.window.tensor.dtype.itemsize <= STRIP_BYTES:
            return self
        shape = (*self.shape[:-1], self.shape[-1] // 2)
        return dataclasses.replace(self, shape=shape, tile=shape[-2:])

    @property
    def bytes(self) -> int:
        return math.prod(self.tile) * self.window.tensor.dtype.itemsize


def box_of(
    access: Expr, dims: tuple[Expr, ...], blocks: Mapping[Expr, int], sizes: Sizes
) -> Box | None:
    """`dims` are the axes of the access that tiles have."""
    if access.op != "load" or len(dims) != 2:
        return None
    found = _in_order(access, dims, sizes)
    if found is None:
        return None
    shape = tuple(blocks[a] if a in dims else 1 for a in found.axes)
    return (
        Box(found, shape, found.axes[-2:], shape[-2:]) if _can_copy(found, shape, sizes) else None
    )


def vector_box(load: Expr, axis: Expr, blocks: Mapping[Expr, int], sizes: Sizes) -> Box | None:
    """A load that has one tiled axis."""
    found = _in_order(load, (axis,), sizes)
    if found is None or load.value.dtype != torch.float32 or blocks[axis] < 32:
        return None
    shape = tuple(blocks[a] if a is axis else 1 for a in found.axes)
    return Box(found, shape, (axis,), shape[-1:]) if _can_copy(found, shape, sizes, 1) else None


def paged_box(
    load: Expr, dims: tuple[Expr, ...], blocks: Mapping[Expr, int], sizes: Sizes
) -> Box | None:
    """A load with one index from a table, which is the same along whole pages of a tile's axis."""
    if load.op != "load" or len(dims) != 2 or sum(at.reads for at in load.args) != 1:
        return None
    step = next(
        (s for s in page_steps(load) if s.args[0] in dims and s.args[1].op == "const"), None
    )
    if step is None or step.args[1].value.bit_count() != 1:
        return None
    axis, size = step.args
    if not sizes.holds(build.apply("eq", build.apply("mod", axis.extent, size), 0)):
        return None
    number = build.axis("page_number", build.apply("floordiv", axis.extent, size))
    line = build.axis("page_line", size)
    indices = build.substitute_all(load.args, {axis: build.add(build.mul(number, size), line)})
    dim, index = next((n, at) for n, at in enumerate(indices) if at.reads)
    indices[dim] = pool = build.axis("page", load.value.shape[dim])
    (across,) = (a for a in dims if a is not axis)
    found = _in_order(build.load(load.value, indices), (line, across), sizes)
    if found is None or found.axes[-2:] != (line, across) or number in found.axes:
        return None
    if not index.axes.isdisjoint((line, across)):
        return None
    strip = min(blocks[across], STRIP_BYTES // load.value.dtype.itemsize)
    shape = (*[1] * (len(found.axes) - 2), min(size.value, blocks[axis]), strip)
    if not _can_copy(found, shape, sizes):
        return None
    pages = Pages(axis, size.value, number, line, pool, index)
    return Box(found, shape, (axis, across), (blocks[axis], blocks[across]), pages)


def _in_order(access: Expr, dims: tuple[Expr, ...], sizes: Sizes) -> Window | None:
    found = window(access, sizes)
    return None if found is None else found.in_copy_order(dims)


def _can_copy(box: Window, shape: tuple[int, ...], sizes: Sizes, rank: int = 2) -> bool:
    itemsize = box.tensor.dtype.itemsize
    if itemsize > 4 or box.tensor in sizes.unaligned or box.strides[-1] is not build.ONE:
        return False
    if len(shape) > MOST_AXES or max(shape) > LONGEST_SIDE:
        return False
    if (rank == 2 and shape[-2] < 8) or shape[-1] * itemsize < 32:  # the smallest swizzled tile
        return False
    needs = box.alignments()
    needs += [build.in_range(build.sub(axis.extent, 1), build.const(LIMIT)) for axis in box.axes]
    return sizes.holds(build.every(needs))
