"""The loop that runs a stage with scans, and the schedules worth trying for it.

Each block takes some rows and walks along them. A tile is scanned by itself and combined with the
*carry*, which is the last result of the tile before. Rows too few to fill a GPU are cut into
pieces: one kernel totals each piece, a second scans the totals, and those start the carries.
"""

import dataclasses
from collections.abc import Callable, Iterator

from warpsmith.compiler.algebra.fold import variable
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find, node
from warpsmith.compiler.ir.ops import COMBINE, identity
from warpsmith.compiler.schedule.axes import temporary
from warpsmith.compiler.schedule.fuse import Fused, flatten
from warpsmith.compiler.schedule.lower import Lowered
from warpsmith.compiler.schedule.scans import has_scan, scan
from warpsmith.compiler.schedule.scope import Scope
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.space import Candidates, Schedule
from warpsmith.compiler.schedule.tiles import PIECE, Assign, Kernel, Loop, Store, Tile
from warpsmith.compiler.schedule.tiling import SCALAR, Shape, power_of_two
from warpsmith.compiler.schedule.windows import stride_along
from warpsmith.measure.devices import Device

ALIGNMENT = 64  # a piece's length is a multiple of this, so that its loads can be wide
FEWEST_PIECES = 4  # pieces are read twice, which fewer would not repay
ENOUGH, PLENTY = 6, 32  # warps on each processor, to keep its share of memory busy
# (elements, warps, stages), for rows that are contiguous.
_ALONG = ((2048, 4, 1), (4096, 8, 1), (512, 1, 1), (1024, 4, 1), (2048, 4, 3), (16384, 16, 1))
# (rows, steps, warps, stages), for rows that lie side by side. No two warps share a row: Triton
# would pass every element through shared memory many times.
_ACROSS = ((32, 32, 1, 1), (32, 32, 1, 3), (128, 8, 1, 1), (128, 8, 1, 4), (512, 8, 4, 1))


def _scanned(fused: Fused) -> Expr:
    return find(fused.values, "scan")[0].args[0]


def _largest(fused: Fused, sizes: Sizes) -> Expr:
    """The access whose order in memory counts most."""
    accesses = [*fused.targets, *find(fused.values, "load")]
    return max(accesses, key=lambda access: sizes.count(access.axes))


def _start(found: Expr) -> Expr:
    return build.const(identity(found.value[0], found.dtype), found.dtype)


def lower_scans(
    fused: Fused, sizes: Sizes, shape: Shape, scratch: Callable[[str], str], on_gpu: bool
) -> Lowered:
    """A target that lacks the scanned axis gets its scan's last value."""
    axis, largest = _scanned(fused), _largest(fused, sizes)
    rows = [other for other in fused.axes if other is not axis]
    rows.sort(key=lambda row: -stride_along(row, largest, sizes))
    if on_gpu and len(rows) > 1:
        fused, flat = flatten(fused, rows, "flat_rows")
        rows = [flat]
    names = {row: build.axis(f"i{n}", row.extent) for n, row in enumerate(rows)}
    rows, step = [*names.values()], build.axis("j0", axis.extent)
    fused = fused.substitute({**names, axis: step}, [*rows, step])
    tiles = dict.fromkeys(rows, Tile("grid", "rows", on_gpu))
    starts = {found: _start(found) for found in find(fused.values, "scan")}
    totals: list[Fused] = []
    if shape.splits > 1:
        fused = _in_pieces(fused, shape.splits)
        piece, step = fused.axes[0], fused.axes[-1]
        tiles, starts = {piece: SCALAR, **tiles}, {}
        for found in find(fused.values, "scan"):
            kernels, starts[found] = _offsets(found, fused, scratch)
            totals += kernels
    kernel = Kernel({**tiles, step: Tile("loop", "fold", on_gpu)}, [*tiles], [], fused.sources)
    kernel.mention("scans fused with their neighbours")
    if shape.splits > 1:
        kernel.mention(f"split {shape.splits} ways")
    _loop(fused, kernel, starts, shape.stages)
    return Lowered(totals, kernel, [])


def _loop(fused: Fused, kernel: Kernel, starts: dict[Expr, Expr], stages: int) -> None:
    axis, scope = fused.axes[-1], Scope.outermost(kernel)
    padded = kernel.tiles[axis].padded
    inner = scope.enter(axis, padded)
    carries = {
        found: variable(f"carry{n}", found.axes - {axis}, found.dtype)
        for n, found in enumerate(starts)
    }
    pairs = list(zip(fused.targets, fused.values, strict=True))
    last = [(target, value) for target, value in pairs if axis not in target.axes]
    results: dict[Expr, Expr] = {}
    for found, carry in carries.items():
        term = build.replace([found.args[1]], results)[0]
        # What overhangs comes after every result, and could spoil only the last carry.
        if any(value is found for _, value in last):
            term = inner.pad(axis, term, _start(found).value)
        within = node("along", (axis, term), found.dtype, found.value)
        results[found] = build.apply(COMBINE[found.value[0]], carry, within)
    scope.body.append(Assign({carries[found]: start for found, start in starts.items()}))
    inner.body += [Store(t, build.replace([v], results)[0]) for t, v in pairs if axis in t.axes]
    ends = {carries[s]: node("across", (axis, r), s.dtype, ("last",)) for s, r in results.items()}
    inner.body.append(Assign(ends))
    scope.add_loop(Loop(axis, None, tuple(inner.body), padded, stages=stages))
    scope.body += [Store(target, carries.get(value, value)) for target, value in last]


def _in_pieces(fused: Fused, count: int) -> Fused:
    """What the last pieces have beyond the row's end is out of bounds, and so is not stored."""
    *rows, axis = fused.axes
    length = build.mul(build.ceil_div(axis.extent, count * ALIGNMENT), ALIGNMENT)
    piece, step = build.axis(PIECE, build.const(count)), build.axis(axis.value, length)
    position = build.add(build.mul(piece, length), step)
    fused = fused.substitute({axis: position}, [piece, *rows, step])
    values = build.rewrite(
        fused.values, lambda e: scan(e.value[0], step, e.args[1]) if e.op == "scan" else None
    )
    return dataclasses.replace(fused, values=tuple(values))


def _offsets(found: Expr, fused: Fused, scratch: Callable[[str], str]) -> tuple[list[Fused], Expr]:
    """Two kernels, and what they make the start of a piece's carry."""
    piece, *rows, step = fused.axes
    axes = (piece, *(row for row in rows if row in found.axes))
    totals, offsets = (temporary(scratch(n), axes, found.dtype) for n in ("totals", "offsets"))
    before = build.substitute(totals, {piece: build.sub(piece, 1)})
    before = build.where(build.apply("gt", piece, 0), before, _start(found))
    kernels = [
        Fused((*axes, step), (totals,), (found,), fused.sources),
        Fused(axes, (offsets,), (scan(found.value[0], piece, before),), fused.sources),
    ]
    return kernels, offsets


def scan_candidates(fused: Fused, sizes: Sizes, device: Device, may_split: bool) -> Candidates:
    axis = _scanned(fused)
    length, count = sizes(axis), sizes.count(row for row in fused.axes if row is not axis)
    # A piece's total would need the offset of the scan inside it.
    may_split &= not any(has_scan(found.args) for found in find(fused.values, "scan"))

    def warps(schedule: Schedule) -> float:
        """For each processor, if rows stay whole."""
        return -(-count // schedule.rows) * schedule.warps / device.processors

    whole, split = list(dict.fromkeys(_options(fused, sizes, length, count))), []
    for schedule in whole if may_split else ():
        pieces = min(int(PLENTY / warps(schedule)), length // (2 * schedule.fold))
        split += [schedule.reshaped(splits=pieces)] * (pieces >= FEWEST_PIECES)
    if split:
        whole = sorted(whole, key=warps, reverse=True)[:3]
        whole = [*whole, *split[:3]] if warps(whole[0]) >= ENOUGH else [*split[:4], *whole[:2]]
    return Candidates(whole, Schedule(1, fold=128))


def _options(fused: Fused, sizes: Sizes, length: int, count: int) -> Iterator[Schedule]:
    largest = _largest(fused, sizes)
    fastest = min(fused.axes, key=lambda axis: stride_along(axis, largest, sizes))
    if fastest is _scanned(fused):
        for elements, warps, stages in _ALONG:
            fold = min(elements, power_of_two(length))
            shape = Shape(stages=stages if fold < length else 1)
            yield Schedule(elements // fold, fold=fold, warps=warps, shape=shape)
        return
    for rows, steps, warps, stages in _ACROSS:
        fold = min(rows * steps // min(rows, power_of_two(count)), power_of_two(length))
        shape = Shape(stages=stages if fold < length else 1)
        yield Schedule(rows * steps // fold, fold=fold, warps=warps, shape=shape)
