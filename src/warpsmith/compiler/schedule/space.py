"""The schedules worth trying for a kernel, best guess first, and their block sizes."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from warpsmith.compiler.ir.nodes import FP8, Expr, find, postorder
from warpsmith.compiler.schedule.costs import Costs
from warpsmith.compiler.schedule.rereads import read_again
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import Kernel, Store, walk
from warpsmith.compiler.schedule.tiling import LEAST_DOT, GpuTiling, Shape, power_of_two
from warpsmith.compiler.schedule.window_space import Sliding
from warpsmith.measure.devices import Device

MOST_CANDIDATES = 7
MARGIN = 1.8
SHARED_DEPTH = 128  # from this length of its sum, a product is dearer than a fold across rows
MOST_PER_THREAD = 32  # elements of a tile, outside products
THIN = 16  # warps for each processor, below which too few loads are in flight
MANY_ROWS = 4096  # enough to fill a GPU, at 32 to a block
SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 33, 48, 66, 132, 264, 528)


@dataclass(frozen=True)
class Pipeline:
    """How the `hopper` emitter runs a kernel. Each warpgroup takes one block of rows."""

    groups: int = 2
    overlap: bool = True  # a tile's second product runs beside the next tile's arithmetic
    alternate: bool = True  # the warpgroups take turns at the tensor cores
    keep: bool = False  # tiles that the next pass of a loop reads again stay in shared memory
    gather: bool = False  # pages are copied side by side first, and not fetched one by one
    vectors: bool = False  # a value for each column comes with its tile, and not from memory
    residents: int = 1  # blocks on each processor, which share its registers and memory
    joined: bool = False  # all that a step reads comes behind one barrier, the rows' values too
    settled: bool = False  # the maximum of the first tiles is the reference for all the others
    blind: bool = False  # or, with `settled`, a constant is
    summed: bool = False  # with `settled`, the tensor cores add up the weights too


@dataclass(frozen=True)
class Schedule:
    """Block sizes by knob (`tiles.Tile`), and how the blocks are run."""

    rows: int = 128
    cols: int = 128
    fold: int = 128
    depth: int = 64
    warps: int = 4
    stages: int = 1
    descriptors: bool = False
    shape: Shape = dataclasses.field(default_factory=Shape)
    pipeline: Pipeline | None = None  # None for the `triton` emitter
    # The most for a thread. Told nothing, the assembler makes room for more blocks by issuing
    # loads one at a time.
    registers: int | None = None
    sliding: Sliding | None = None  # for the `cuda` emitter, which uses nothing else here
    early: bool = False  # loads are issued as soon as they can be (`early.py`)

    @property
    def lanes(self) -> int:
        return self.fold // max(self.shape.run, 1)

    def reshaped(self, **changes: int) -> "Schedule":
        return dataclasses.replace(self, shape=dataclasses.replace(self.shape, **changes))  # type: ignore[arg-type]


# (rows, cols or fold, depth, warps, stages), each list ending in one that fits anywhere.
_FOLD_TILES = (
    (64, 64, 64, 4, 3), (128, 64, 64, 4, 2), (128, 128, 64, 8, 3), (128, 64, 64, 8, 3),
    (64, 128, 64, 4, 3), (128, 64, 64, 4, 3), (64, 64, 64, 4, 2), (128, 64, 64, 8, 2),
    (64, 64, 32, 4, 2), (128, 32, 32, 8, 3), (64, 32, 32, 4, 2), (32, 32, 32, 4, 2),
    (16, 16, 16, 4, 1),
)  # fmt: skip
_PRODUCT_TILES = (
    (128, 256, 64, 8, 3), (128, 128, 64, 8, 4), (128, 128, 64, 4, 4), (128, 128, 32, 8, 3),
    (128, 64, 64, 4, 4), (64, 64, 64, 4, 4), (128, 64, 32, 4, 3), (64, 64, 32, 4, 3),
    (32, 32, 32, 4, 2), (16, 16, 16, 4, 1),
)  # fmt: skip
# For a product too small to fill the GPU, whose time is the latency of its loads: many small blocks
# that each ask for all that they need at once, and fetch no descriptors first.
_SMALL_TILES = (
    (16, 32, 128, 4, 3), (16, 32, 128, 8, 3), (16, 16, 128, 4, 3), (16, 16, 256, 4, 2),
    (32, 32, 64, 4, 5), (64, 32, 128, 4, 3),
)  # fmt: skip
# Tall tiles, since a thread then holds several rows of a column, and shuffles less for it.
_TWO_WAY_TILES = (
    (128, 128, 64, 4, 3), (256, 128, 64, 8, 3), (256, 128, 64, 8, 4), (128, 128, 64, 8, 3),
    (256, 64, 64, 4, 2), (128, 64, 64, 4, 3), (128, 64, 32, 8, 3), (64, 64, 32, 4, 2),
)  # fmt: skip
# (rows, cols, warps), for elementwise work in memory order, and for work that transposes.
_FLAT_TILES = ((1024, 1, 4), (4096, 1, 8), (256, 1, 4))
_TURNED_TILES = ((64, 64, 8), (32, 32, 4))
# (rows, fold, warps), for rows that lie side by side in memory, or share what they read.
_TALL_TILES = ((128, 32, 4), (64, 64, 4), (32, 128, 4), (128, 8, 4), (64, 16, 2), (256, 32, 8))
# (fold, warps, in runs, pin, stages). Large blocks leave few rows in flight, which the cache holds.
_REREAD_TILES = (
    (32768, 32, True, True, 1), (32768, 32, True, False, 1), (16384, 32, True, True, 1),
    (16384, 16, True, True, 1), (16384, 16, True, False, 1), (16384, 32, True, False, 4),
    (16384, 16, True, False, 5), (32768, 32, False, True, 1), (16384, 32, False, False, 4),
    (8192, 8, True, True, 1),
)  # fmt: skip


def gpu_blocks(kernel: Kernel, schedule: Schedule, sizes: Sizes) -> dict[Expr, int]:
    in_dots = {axis for dot in find(kernel.exprs(), "dot") for arg in dot.args for axis in arg.axes}
    blocks = {}
    for axis, tile in kernel.tiles.items():
        if tile.knob != "one":
            least = LEAST_DOT if axis in in_dots else 1
            most = max(power_of_two(sizes(axis)), least)
            wanted = most if tile.knob == "whole" else getattr(schedule, tile.knob)
            blocks[axis] = min(max(wanted, least), most)
    # The knobs were set one by one; together they must still fit the registers.
    for dims in dict.fromkeys(kernel.dims(expr.axes) for expr in postorder(kernel.exprs())):
        free = [axis for axis in dims if axis not in in_dots and kernel.tiles[axis].knob != "whole"]
        while math.prod(blocks[axis] for axis in dims) > schedule.warps * 32 * MOST_PER_THREAD:
            if not free or blocks[largest := max(free, key=blocks.__getitem__)] == 1:
                break
            blocks[largest] //= 2
    return blocks | _band_blocks(kernel)


def _band_blocks(kernel: Kernel) -> dict[Expr, int]:
    return {kernel.bands.rows: kernel.bands.height} if kernel.bands else {}


def torch_blocks(kernel: Kernel, sizes: Sizes, budget: int) -> dict[Expr, int]:
    """The largest blocks that keep each temporary within `budget` elements, and so in the cache."""
    fixed = _band_blocks(kernel) | ({kernel.bands.axis: 1} if kernel.bands else {})
    blocks = {axis: power_of_two(sizes(axis)) for axis in kernel.tiles} | fixed
    nodes = postorder(kernel.exprs())
    operands = {arg for expr in nodes if expr.op == "dot" for arg in expr.args if arg.op == "load"}
    shapes = {kernel.dims(expr.axes) for expr in nodes if expr not in operands}
    # Halving an axis of a product lowers its reuse, so batch axes go first.
    sides = {a for dot in nodes if dot.op == "dot" for a in dot.args[1].axes ^ dot.args[2].axes}
    summed = {expr.args[0] for expr in nodes if expr.op in ("dot", "across")}
    side = math.isqrt(budget)

    def elements(dims: tuple[Expr, ...]) -> int:
        return math.prod(min(blocks[axis], max(sizes(axis), 1)) for axis in dims)

    def urgency(axis: Expr) -> tuple[bool, int]:
        if axis in sides or (sides and axis in summed):
            return blocks[axis] > side, blocks[axis] - side
        return axis not in summed, -list(blocks).index(axis)

    for dims in sorted(shapes, key=lambda dims: (-elements(dims), [a.value for a in dims])):
        while elements(dims) > budget:
            free = [a for a in dims if kernel.tiles[a].place != "whole" and blocks[a] > 1]
            if not (free := [axis for axis in free if axis not in fixed]):
                break
            blocks[max(free, key=urgency)] //= 2
    return {axis: size for axis, size in blocks.items() if kernel.tiles[axis].place != "whole"}


def _costs(kernel: Kernel, schedule: Schedule, sizes: Sizes, device: Device) -> Costs:
    return Costs(kernel, gpu_blocks(kernel, schedule, sizes), schedule.shape.splits, sizes, device)


class Candidates(NamedTuple):
    promising: list[Schedule]
    last_resort: Schedule  # slow, but it compiles where the others do not


Lowerer = Callable[[Shape], Kernel | None]


def gpu_candidates(tiling: GpuTiling, lowered: Lowerer, device: Device) -> Candidates:
    """`lowered` gives the kernel for a shape, whatever its number of splits, or None if none."""
    sizes = tiling.sizes
    base = lowered(Shape())
    assert base is not None
    options = (
        _product_options(base, device)
        if find(base.exprs(), "dot")
        else _vector_options(base, sizes)
    )
    chosen, last = _ranked(options, lowered, sizes, device)
    assert last is not None
    if base.summarises:  # data that looks like a mask may hide nothing
        chosen = [*chosen[:4], *(schedule.reshaped(skip=False) for schedule in chosen)]
        # Such data is one more operand, and a short loop may not repay setting up its copies.
        chosen += [dataclasses.replace(s, descriptors=False) for s in chosen[4:6] if s.descriptors]
    elif base.skips:
        chosen.append(chosen[0].reshaped(skip=False))
    if is_starved(base, chosen[0], sizes, device):
        chosen[3:3] = _small_options(base, sizes, device)
    options = _reread_options(base, tiling, device)
    if rereads := [schedule for schedule in dict.fromkeys(options) if lowered(schedule.shape)]:
        fills = sizes.count(base.grid) >= device.processors
        chosen = [*rereads, *chosen[:2]] if fills else [*chosen, *rereads[:4]]
    if tiling.fused.columns:
        shared, _ = _ranked(_two_way_options(base, sizes, device), lowered, sizes, device)
        # Sharing costs shuffles and skips nothing, which a short product may not repay.
        depth = max((sizes(dot.args[0]) for dot in find(base.exprs(), "dot")[:1]), default=0)
        repays = shared and depth >= SHARED_DEPTH and not base.surely_skips
        chosen = [*shared, *chosen[:2]] if repays else [*chosen, *shared[:3]]
    return Candidates(chosen, dataclasses.replace(last, descriptors=False))


def is_starved(kernel: Kernel, schedule: Schedule, sizes: Sizes, device: Device) -> bool:
    """Whether it is a long product that leaves most processors without a block."""
    summed = [dot.args[0] for dot in find(kernel.exprs(), "dot")]
    long = all(kernel.tiles[axis].knob == "depth" and sizes(axis) >= 128 for axis in summed)
    if not summed or not long or any(tile.knob == "fold" for tile in kernel.tiles.values()):
        return False
    return 2 * _costs(kernel, schedule, sizes, device).count() <= device.processors


def _ranked(
    options: Iterable[Schedule], lowered: Lowerer, sizes: Sizes, device: Device
) -> tuple[list[Schedule], Schedule | None]:
    """The options that are worth timing, and the last one that fits."""
    found: dict[object, tuple[Schedule, Costs]] = {}
    for option in options:
        for schedule in _with_splits(option, lowered, sizes, device):
            kernel = lowered(schedule.shape)
            assert kernel is not None
            costs = _costs(kernel, schedule, sizes, device)
            key = (*costs.blocks.values(), schedule.warps, schedule.stages, schedule.shape)
            found.setdefault(key, (schedule, costs))
    if not found:
        return [], None
    pairs = list(found.values())
    fitting = [(s, costs) for s, costs in pairs if costs.fits(s.warps, s.stages)] or pairs[-1:]
    seconds = {s: costs.seconds() for s, costs in fitting}
    best = max(min(seconds.values()), 1e-9)
    # The lists are in the order that experience suggests; the model overrules only by a margin.
    grades = {s: int(math.log(max(own / best, 1), MARGIN)) for s, own in seconds.items()}
    chosen = [s for s in sorted(grades, key=grades.__getitem__) if grades[s] < 2][:MOST_CANDIDATES]
    return chosen, fitting[-1][0]


def _with_splits(
    option: Schedule, lowered: Lowerer, sizes: Sizes, device: Device
) -> list[Schedule]:
    kernel = lowered(option.shape)
    if kernel is None:
        return []
    costs = _costs(kernel, option, sizes, device)
    count, seconds = costs.count(), costs.seconds()
    has_dots = bool(find(kernel.exprs(), "dot"))
    wanted = device.processors * (2 if has_dots else 4)
    if count >= wanted or seconds < 4 * device.launch_seconds:
        return [option]
    streams = any(load.axes > set(kernel.grid) for load in find(kernel.exprs(), "load"))
    ranked = []
    for splits in SPLITS:
        split = option.reshaped(splits=splits)
        if count * splits <= 8 * wanted and (kernel := lowered(split.shape)) is not None:
            ranked.append((_costs(kernel, split, sizes, device).seconds(), splits, split))
    faster = [entry for entry in sorted(ranked) if entry[0] < seconds]
    # One block for each processor cannot hide the memory's latency; offer a fuller choice too.
    thin = not has_dots and count * option.warps < THIN * device.processors
    offered = sorted(ranked) if thin and streams else faster
    fuller = [split for _, splits, split in offered if count * splits >= 0.9 * wanted]
    return list(dict.fromkeys([*fuller[:1], faster[0][2] if faster else option]))


def _product_options(kernel: Kernel, device: Device) -> Iterator[Schedule]:
    knobs = {tile.knob for tile in kernel.tiles.values()}
    inner_loop = any(
        kernel.tiles[dot.args[0]].knob == "depth" for dot in find(kernel.exprs(), "dot")
    )
    descriptors = device.capability >= 90
    deeper = 1 + all(dot.value[1] in FP8 for dot in find(kernel.exprs(), "dot"))
    for rows, other, depth, warps, stages in _PRODUCT_TILES if inner_loop else _FOLD_TILES:
        cols = 256 if "fold" in knobs and other > 32 else other
        yield Schedule(rows, cols, other, depth * deeper, warps, stages, descriptors)


def _small_options(kernel: Kernel, sizes: Sizes, device: Device) -> Iterator[Schedule]:
    small = (Schedule(m, n, n, k, w, stages, early=True) for m, n, k, w, stages in _SMALL_TILES)
    distinct = {(*gpu_blocks(kernel, s, sizes).values(), s.warps, s.stages): s for s in small}
    for schedule in distinct.values():
        if _costs(kernel, schedule, sizes, device).fits(schedule.warps, schedule.stages):
            yield schedule


def _two_way_options(kernel: Kernel, sizes: Sizes, device: Device) -> Iterator[Schedule]:
    count = sizes.count(axis for axis, tile in kernel.tiles.items() if tile.knob == "rows")
    for rows, fold, depth, warps, stages in _TWO_WAY_TILES:
        if rows <= max(power_of_two(count), 64):
            descriptors = device.capability >= 90
            yield Schedule(rows, fold, fold, depth, warps, stages, descriptors, Shape(band=rows))


def _reread_options(kernel: Kernel, tiling: GpuTiling, device: Device) -> Iterator[Schedule]:
    """For contiguous rows that are too long for the registers, and are read more than once."""
    along = {tiling.unit_axis(load): load for load in read_again(kernel)}
    axis = next((a for a in along if a and kernel.tiles[a].knob == "fold"), None)
    if axis is None or tiling.has_product or device.backend != "cuda":
        return
    length, itemsize = power_of_two(tiling.sizes(axis)), along[axis].value.dtype.itemsize
    if length <= 32 * 32 * MOST_PER_THREAD:  # the largest block can hold it after all
        yield Schedule(1, warps=32, shape=Shape(whole=length))
    for fold, warps, in_runs, pin, stages in _REREAD_TILES:
        run = 16 // itemsize if in_runs else 0  # what a thread loads at once
        shape = Shape(run=run, reread=True, pin=pin, stages=stages)
        fold = min(fold * 2 // max(itemsize, 2), length)
        option = Schedule(1, fold=fold, warps=warps, shape=shape, registers=min(2048 // warps, 128))
        yield option
        if itemsize == 2 and pin and warps < 32:  # twice the work for each byte wants more warps
            yield dataclasses.replace(option, registers=64)


def _vector_options(kernel: Kernel, sizes: Sizes) -> Iterator[Schedule]:
    by_knob = {tile.knob: axis for axis, tile in kernel.tiles.items()}
    if not find(kernel.exprs(), "across") and "fold" not in by_knob:
        shapes = _TURNED_TILES if "cols" in by_knob else _FLAT_TILES
        yield from (Schedule(rows, cols, warps=warps) for rows, cols, warps in shapes)
        return
    rows = by_knob.get("rows")
    loads = [load for load in find(kernel.exprs(), "load") if load.value not in kernel.written()]
    largest = sizes.largest(loads)
    wholes = [axis for axis, tile in kernel.tiles.items() if tile.place == "whole"]
    held = max((power_of_two(sizes(axis)) for axis in wholes), default=1)
    across = largest is not None and rows in sizes.contiguous_axes(largest)
    if across and not sizes.exact:
        yield from _held_columns(kernel, sizes)
    elif rows and "fold" not in by_knob and 256 <= held <= 2048 and not sizes.exact:
        targets = (s.target for s in walk(kernel.body) if isinstance(s, Store))
        if any(len(kernel.dims(t.axes)) == 2 and rows in sizes.contiguous_axes(t) for t in targets):
            # The rows are written transposed, so it takes eight to fill a sector.
            yield from (Schedule(n, warps=warps_for(n * held, 32)) for n in (16, 8))
    if rows is not None and (largest is None or across or len(kernel.dims(largest.axes)) < 2):
        for count, fold, warps in _TALL_TILES:
            yield Schedule(count, fold=fold, warps=warps, shape=Shape(whole=64))
    if across and sizes.count(kernel.grid) >= MANY_ROWS:
        return  # one row to a block would use a few bytes of each sector that it fetches
    if "fold" not in by_knob and held <= 2**14:
        for least, each in ((2048, 16), (1024, 8), (4096, 32)):
            size = max(least, held)
            yield Schedule(size // held, 64, warps=warps_for(size, each))
        if held <= 1024:
            return
    beside = held if "fold" in by_knob and rows is None else 1
    folds = [power_of_two(sizes(a)) for a, tile in kernel.tiles.items() if tile.knob == "fold"]
    for size, each in ((4096, 16), (8192, 16), (2048, 16), (16384, 32)):
        fold = max(size // beside, 1) if "cols" not in by_knob else size // 64
        count = max(fold // max(folds, default=fold), 1)
        yield Schedule(count, 64, fold, warps=warps_for(size, each), shape=Shape(whole=1024))


def _held_columns(kernel: Kernel, sizes: Sizes) -> Iterator[Schedule]:
    """Rows that lie side by side and are normalised stay in registers, to be read only once."""
    written = {a for s in walk(kernel.body) if isinstance(s, Store) for a in s.target.axes}
    lengths = [sizes(axis) for axis in written if axis not in kernel.grid]
    if len(lengths) == 1 and 64 < lengths[0] <= 2048:
        length = power_of_two(lengths[0])
        for count in (max(4096 // length, 16), max(8192 // length, 32)):
            if count * length <= 32 * 32 * MOST_PER_THREAD:
                warps = warps_for(count * length, 32)
                yield Schedule(count, warps=warps, shape=Shape(whole=length))


def warps_for(elements: int, each: int) -> int:
    return min(max(elements // (32 * each), 1), 32)
