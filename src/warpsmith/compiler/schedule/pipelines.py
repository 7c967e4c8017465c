"""The schedules worth trying in the `hopper` emitter, best guess first."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.ir.nodes import Expr, find
from warpsmith.compiler.schedule.operands import page_steps
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.space import SPLITS, Lowerer, Pipeline, Schedule, gpu_blocks
from warpsmith.compiler.schedule.tiles import Kernel, Knob, Loop, exprs_in, walk
from warpsmith.compiler.schedule.tiling import Shape
from warpsmith.measure.devices import Device

GROUP_ROWS = 64
MOST_CANDIDATES = 4
BLIND_TILES = 8  # in a loop this short, the tiles that would find a reference are much of it
ITEM_TILES = 1.5  # what starting and finishing an item costs, in tiles

_FREE = functools.partial(Pipeline, alternate=False)
_PLAIN = functools.partial(Pipeline, overlap=False, alternate=False)

# (columns of a tile, stages, pipeline). What does not fit registers or shared memory drops out.
Table = tuple[tuple[int, int, Pipeline], ...]
_NARROW_FOLDS: Table = (
    (128, 3, _FREE(3)), (128, 2, _PLAIN(3, keep=True)), (128, 2, _PLAIN(3)), (128, 3, Pipeline(2)),
    (64, 2, _PLAIN(2, residents=2)), (128, 2, Pipeline(2)), (64, 3, Pipeline(2)),
    (32, 2, _PLAIN(2)),
)  # fmt: skip
_WIDE_FOLDS: Table = (
    (128, 2, Pipeline(2)), (128, 2, _FREE(2)), (64, 2, Pipeline(2)), (64, 2, _FREE(2)),
    (128, 1, Pipeline(2, overlap=False)), (64, 2, _PLAIN(2)), (32, 2, _PLAIN(2)),
)  # fmt: skip
# Two products make a tile, as in a gradient. The operands serve again in those that follow.
_BOTH = functools.partial(_PLAIN, vectors=True)
_DOUBLE_FOLDS: Table = (
    (128, 2, _BOTH(2)), (64, 3, _BOTH(3)), (64, 3, _BOTH(2)), (64, 2, _BOTH(2)), (32, 3, _BOTH(2)),
    (32, 2, _BOTH(2)), (64, 2, _BOTH(1)), (32, 2, _BOTH(1)),
)  # fmt: skip
# With short products, a step's time goes on barriers and on waiting for what an item starts with.
# Keeping a bias leaves no room to fetch that ahead.
_JOINED = functools.partial(_BOTH, joined=True)
_THIN_DOUBLE_FOLDS: Table = (
    (64, 4, _JOINED(3)), (64, 2, _JOINED(1, residents=3)), *_DOUBLE_FOLDS,
)  # fmt: skip
_THIN_FOLDS: Table = (
    _NARROW_FOLDS[0], (128, 2, _PLAIN(3, keep=True, joined=True)),
    (64, 3, _PLAIN(2, residents=2, joined=True)), *_NARROW_FOLDS[2:],
)  # fmt: skip
# A tile is summed over a batch, as a shared bias's gradient is. Each step fetches all it uses.
_SUMS_OF_TILES: Table = (
    (64, 4, _JOINED(3)), (64, 4, _JOINED(2)), (64, 2, _JOINED(2)), (64, 2, _PLAIN(2)),
    (32, 2, _PLAIN(2)), (64, 2, _JOINED(1)),
)  # fmt: skip
_SINGLE_FOLDS: Table = (
    (128, 4, _PLAIN(3)), (256, 2, Pipeline(2, overlap=False)), (128, 2, _PLAIN(2)),
    (64, 2, _PLAIN(2)),
)  # fmt: skip
_DEEP_PRODUCTS: Table = (
    (256, 4, _PLAIN(2)), (256, 4, Pipeline(2, overlap=False)), (128, 4, _PLAIN(2)),
    (128, 4, _PLAIN(3)), (128, 3, _PLAIN(2)), (64, 4, _PLAIN(2)), (64, 2, _PLAIN(2)),
)  # fmt: skip
_DEEP_WITH_STATISTICS: Table = (
    (128, 4, _BOTH(2)), (128, 4, _BOTH(3)), (256, 3, _BOTH(2)), (128, 4, _BOTH(2, alternate=True)),
    (64, 2, _BOTH(2)),
)  # fmt: skip


def pipeline_candidates(
    lowered: Lowerer,
    two_way: bool,
    sizes: Sizes,
    device: Device,
    check: Callable[[Schedule], object],
) -> list[Schedule]:
    """`check` raises `Unsupported` for a schedule. If it refuses all, so does this."""
    base = lowered(Shape())
    assert base is not None
    apart = _fitting(base, Shape(watch=True), lowered, sizes, device, check)
    both = lowered(Shape(band=GROUP_ROWS)) if two_way else None
    if both is not None and both.bands:
        with contextlib.suppress(Unsupported):
            shared = _fitting(both, Shape(band=GROUP_ROWS), lowered, sizes, device, check)
            return [*apart, *shared[:2]] if base.surely_skips else [*shared, *apart[:1]]
    return apart


def _fitting(
    base: Kernel,
    shape: Shape,
    lowered: Lowerer,
    sizes: Sizes,
    device: Device,
    check: Callable[[Schedule], object],
) -> list[Schedule]:
    fitting: dict[object, list[Schedule]] = {}
    reason = Unsupported("it has no product of tiles")
    for option in _options(base, shape, sizes):
        key = (*gpu_blocks(base, option, sizes).values(), option.stages, option.pipeline)
        if key in fitting or len(fitting) == MOST_CANDIDATES:
            continue
        try:
            variants = _with_splits(option, base, lowered, sizes, device)
            check(variants[0])
            fitting[key] = variants
        except Unsupported as why:
            reason = why
    if not fitting:
        raise reason
    chosen = [variants[0] for variants in fitting.values()]
    chosen += next(iter(fitting.values()))[1:]
    if any(map(page_steps, find(base.exprs(), "load"))):
        # A copy engine that is handed short pages one by one cannot keep up with many rows.
        pipeline = dataclasses.replace(chosen[0].pipeline or Pipeline(), gather=True)
        chosen.insert(1, dataclasses.replace(chosen[0], pipeline=pipeline))
    settled = [s for option in chosen[:2] for s in _settled(option, base, sizes, check)]
    if not base.summarises:
        return [*chosen, *settled]
    # Data that looks like a mask may hide nothing.
    shape = dataclasses.replace(shape, skip=False)
    whole = _fitting(lowered(shape) or base, shape, lowered, sizes, device, check)
    return list(dict.fromkeys([*chosen[:3], *settled[:1], *whole]))


def _settled(
    option: Schedule, kernel: Kernel, sizes: Sizes, check: Callable[[Schedule], object]
) -> list[Schedule]:
    """The option with no running maximum. It is never first: only timing shows that data suit."""
    assert option.pipeline is not None
    folds = (axis for axis, tile in kernel.tiles.items() if tile.knob == "fold")
    short = all(sizes(axis) <= BLIND_TILES * option.fold for axis in folds)
    spare = not option.pipeline.overlap and _widest(kernel, sizes) <= 64  # of the tensor cores
    found = []
    for summed in (False, True) if spare else (False,):
        for blind in (True, False) if short else (False,):
            way = dataclasses.replace(option.pipeline, settled=True, blind=blind, summed=summed)
            with contextlib.suppress(Unsupported):
                check(schedule := dataclasses.replace(option, pipeline=way))
                found.append(schedule)
                break
    return found


def _widest(kernel: Kernel, sizes: Sizes) -> int:
    """Of the products' sides that are held whole, such as a head's size."""
    sides = (axis for dot in find(kernel.exprs(), "dot") for axis in dot.axes)
    return max((sizes(axis) for axis in sides if kernel.tiles[axis].knob == "whole"), default=0)


def _options(kernel: Kernel, shape: Shape, sizes: Sizes) -> Iterator[Schedule]:
    dots = find(kernel.exprs(), "dot")
    tiled = kernel.dims(frozenset(kernel.grid))
    if not dots or not tiled:
        return
    knobs = {kernel.tiles[dot.args[0]].knob for dot in dots}
    widest = _widest(kernel, sizes)
    if "depth" in knobs:
        table = _DEEP_WITH_STATISTICS if _vectors(kernel, "cols") > 1 else _DEEP_PRODUCTS
    elif "fold" not in knobs:
        table = _SUMS_OF_TILES if _sums_weighted_tiles(kernel) else _SINGLE_FOLDS
    elif _products_of_a_tile(kernel) > 1 or _has_column_statistics(kernel):
        table = _THIN_DOUBLE_FOLDS if 0 < widest <= 32 else _DOUBLE_FOLDS
    elif 0 < widest <= 32:
        table = _THIN_FOLDS
    else:
        table = _NARROW_FOLDS if 0 < widest <= 64 else _WIDE_FOLDS
    depth = 128 // min((dot.value[1].itemsize for dot in dots if dot.value[1]), default=2)
    most = math.ceil(sizes(tiled[0]) / GROUP_ROWS)
    for width, stages, pipeline in table:
        pipeline = dataclasses.replace(pipeline, groups=min(pipeline.groups, most))
        cols = 256 if "fold" in knobs and width > 32 else width
        yield Schedule(GROUP_ROWS, cols, width, depth, 4, stages, True, shape, pipeline)


def _products_of_a_tile(kernel: Kernel) -> int:
    loop = next(s for s in walk(kernel.body) if isinstance(s, Loop) and s.body)
    dots = find(exprs_in(loop.body), "dot")
    return sum(loop.axis in dot.axes for dot in dots) * any(loop.axis is d.args[0] for d in dots)


def _sums_weighted_tiles(kernel: Kernel) -> bool:
    """True for a loop over a batch that makes each tile from products and its rows' statistics."""
    batched = any(tile.place == "loop" and tile.knob == "one" for tile in kernel.tiles.values())
    return batched and len(_in_loops(kernel, "dot")) > 1 and _vectors(kernel, "rows") > 0


def _has_column_statistics(kernel: Kernel) -> bool:
    """True for a sum of products that needs no repairs, since its weights come from memory."""
    return _vectors(kernel, "fold") > 0 and not _in_loops(kernel, "across")


def _in_loops(kernel: Kernel, op: str) -> list[Expr]:
    return find([e for s in kernel.body if isinstance(s, Loop) for e in exprs_in(s.body)], op)


def _vectors(kernel: Kernel, knob: Knob) -> int:
    loads = [x for x in find(kernel.exprs(), "load") if x.value.dtype == torch.float32]
    return [[kernel.tiles[a].knob for a in kernel.dims(x.axes)] for x in loads].count([knob])


def _with_splits(
    option: Schedule, kernel: Kernel, lowered: Lowerer, sizes: Sizes, device: Device
) -> list[Schedule]:
    """Splits even out the last round of items, and let fewer blocks of rows share the cache."""
    assert option.pipeline is not None
    blocks = gpu_blocks(kernel, option, sizes)
    rows = kernel.dims(frozenset(kernel.grid))[0]
    blocks[rows] = GROUP_ROWS * option.pipeline.groups
    counts = {axis: math.ceil(sizes(axis) / blocks.get(axis, 1)) for axis in kernel.tiles}
    items = math.prod(counts[axis] for axis in kernel.grid)
    loops = [a for a, t in kernel.tiles.items() if t.place == "loop" and t.knob in ("fold", "one")]
    tiles = max((counts[axis] for axis in loops), default=1)
    if (
        items >= 4 * device.processors
        or tiles < 8
        or lowered(option.reshaped(splits=2).shape) is None
    ):
        return [option]

    def cost(splits: int) -> float:
        rounds = math.ceil(items * splits / device.processors)
        return rounds * (math.ceil(tiles / splits) + ITEM_TILES) + 4 * (splits > 1)

    ways = [n for n in (1, *SPLITS) if n <= tiles // 2]
    good = [n for n in ways if cost(n) <= 1.04 * min(map(cost, ways))]
    deep = any(tile.knob == "depth" for tile in kernel.tiles.values())
    several = [n for n in good if n >= 4][:1] if deep else []
    return [option.reshaped(splits=n) for n in dict.fromkeys([*several, good[0]])]
