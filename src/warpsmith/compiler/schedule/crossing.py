"""Two-way folds: one product, reduced along its rows and along its columns, is computed once.

    R[i] = max[j](S[i, j])         R[i]       = max[j](S[i, j])
    C[j] = max[i](S[i, j])   ->    P[band, j] = max[i in band](S[i, j])     from the same tiles
                                   C[j]       = max[band](P[band, j])       in another kernel

A band is one block's rows. Each element of P has one writer, so results repeat bit for bit.
"""

import dataclasses
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.derive import derive
from warpsmith.compiler.algebra.fold import Fold
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find, postorder
from warpsmith.compiler.schedule.axes import renamings, temporary
from warpsmith.compiler.schedule.fuse import Fused, join_where, nests, read_back, tensors_in
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.scope import Scope
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import Bands, Store, Tile
from warpsmith.compiler.schedule.tiling import SCALAR, Tiling

SHORTEST_SIDE = 32  # a thinner product costs no more than reading its operand
MOST_PARTIALS = 4  # times the bytes of the product's operands: memory never follows the matrix


class _Sweep(NamedTuple):
    """A product, and the axis along which it is reduced."""

    product: Expr
    axis: Expr


def _sweeps(fused: Fused) -> dict[_Sweep, list[Expr]]:
    """Each sweep with its reductions, of those that keep just the product's other axes."""
    found: dict[_Sweep, list[Expr]] = {}
    for reduction in find(fused.values, "reduce"):
        axis = reduction.args[0]
        for product in filter(as_product, nests(reduction)):
            if product.axes - {axis} == reduction.axes <= set(fused.axes):
                found.setdefault(_Sweep(product, axis), []).append(reduction)
    return found


def _spellings(product: Expr) -> tuple[Expr, Expr]:
    """`a @ b.T` and `(b @ a.T).T`."""
    axis, term = product.args
    turned = build.rebuild(term, term.args[::-1]) if term.op == "mul" else term
    return product, build.rebuild(product, (axis, turned))


def _crossing(rows: _Sweep, columns: _Sweep) -> dict[Expr, Expr] | None:
    """The renaming of its axes that makes `columns` the other side of `rows`, if there is one."""
    factored = as_product(rows.product)
    own, others = (sorted(s.product.axes, key=lambda a: a.serial) for s in (columns, rows))
    if factored is None or len(own) != len(others):
        return None
    facing = [b for a, b in itertools.permutations(factored.sides) if rows.axis in a]
    for table in renamings(own, others):
        faces = any(table[columns.axis] in side for side in facing)
        if faces and build.substitute(columns.product, table) in _spellings(rows.product):
            return table
    return None


def _unhooked(columns: Fused, rows: Fused) -> Fused:
    """`columns`, with what `rows` stores on the side (a norm, say) computed again and not read."""
    cheap = {
        target.value: (target, kept)
        for target, value in zip(rows.targets, rows.values, strict=True)
        if all(at.op == "axis" or at is build.ZERO for at in target.args)
        and not any(as_product(r) or nests(r) for r in find([value], "reduce"))
        and (kept := read_back(target, value)) is not None
    }

    def expand(load: Expr) -> Expr | None:
        if load.op != "load" or load.value not in cheap or any(at.reads for at in load.args):
            return None
        target, value = cheap[load.value]
        places = zip(target.args, load.args, strict=True)
        return build.substitute(value, {axis: at for axis, at in places if axis.op == "axis"})

    return dataclasses.replace(columns, values=tuple(build.rewrite(columns.values, expand)))


def _settles(columns: Fused, reductions: Container[Expr]) -> bool:
    """True if the columns need no product beyond those inside these reductions."""
    return not any(map(as_product, postorder(columns.values, lambda e: e not in reductions)))


def _worth_sharing(rows: _Sweep, columns: _Sweep, sizes: Sizes) -> bool:
    long = min(sizes(rows.axis), sizes(columns.axis)) >= SHORTEST_SIDE
    return long and _crossing(rows, columns) is not None


def pair_crossings(stages: Sequence[Fused], sizes: Sizes) -> list[Fused]:
    """The stages, with each that reduces the columns of another's product as its `columns`."""
    stages = [_against_itself(stage, sizes) or stage for stage in stages]
    return join_where(stages, lambda first, second: _pair(first, second, sizes))


def _pair(first: Fused, second: Fused, sizes: Sizes) -> Fused | None:
    """The longer side becomes the rows, since it gives more blocks."""
    if first.columns or second.columns:
        return None
    orders = [(first, second), *([] if first.feeds(second) else [(second, first)])]
    for rows, columns in sorted(orders, key=lambda order: -sizes.count(order[0].axes)):
        free = _unhooked(columns, rows)
        for sweep, reductions in _sweeps(free).items():
            ready = tensors_in(reductions).isdisjoint(rows.written()) and _settles(free, reductions)
            if ready and any(_worth_sharing(own, sweep, sizes) for own in _sweeps(rows)):
                return dataclasses.replace(rows, columns=columns)
    return None


def _against_itself(stage: Fused, sizes: Sizes) -> Fused | None:
    """A square matrix's two sides can meet in one stage. Its rows' results are then stored."""
    sweeps = _sweeps(stage)
    for rows, columns in itertools.permutations(sweeps, 2):
        own = sweeps[rows]
        distinct = set(_spellings(columns.product)).isdisjoint(find(own, "reduce"))
        if not distinct or not _worth_sharing(rows, columns, sizes):
            continue
        axes = tuple(axis for axis in stage.axes if axis in own[0].axes)
        name = stage.written()[0].name
        stored = {r: temporary(f"{name}.rows{n}", axes, r.dtype) for n, r in enumerate(own)}
        rest = dataclasses.replace(stage, values=tuple(build.replace(stage.values, stored)))
        first = Fused(axes, tuple(stored.values()), tuple(stored), stage.sources)
        if pair := _pair(first, rest, sizes):
            return pair
    return None


class Columns(NamedTuple):
    """What each tile of the row fold stores, and the kernel that finishes the columns from it."""

    stores: list[Store]
    merge: Fused


def fold_columns(
    row_fold: Fold,
    scope: Scope,
    tiling: Tiling,
    numbers: Iterator[int],
    scratch: Callable[[str], str],
) -> Columns | None:
    """Reduce each tile of a fold over the block's rows too, if `tiling.fused.columns` wants it."""
    kernel, height = scope.kernel, tiling.shape.band
    products = list(filter(as_product, find([s.term for s in row_fold.states], "reduce")))
    if not (found := _column_fold(tiling, products, row_fold.axis, numbers)):
        return None
    columns, fold = found
    if not _settles(columns, fold.results):
        raise Unsupported("the columns take a second pass over the product")
    rows = fold.axis
    band = build.axis("band", build.opaque(build.ceil_div(rows.extent, height)))
    kernel.tiles[band] = SCALAR if tiling.on_gpu else Tile("grid", "rows", padded=False)
    kernel.bands = Bands(rows, band, height)
    if rows.extent.op == "const" and rows.extent.value % height == 0:
        scope = dataclasses.replace(scope, padded=scope.padded - {rows})
    spellings = {other: product for product in products for other in _spellings(product)[::-1]}
    values: dict[Expr, Expr] = {}
    partial: dict[Expr, Expr] = {}
    for state in fold.states:
        var, term = state.var, build.replace([state.term], spellings | values)[0]
        _check_shared(term, products)
        values[var] = scope.across(state.kind, rows, term, state.operands)
        axes = [axis for axis in (*kernel.grid, band, row_fold.axis) if axis in var.axes | {band}]
        partial[var] = temporary(scratch(var.value), axes, var.dtype)
    _check_memory(partial.values(), products, tiling.sizes)
    kernel.mention("rows and columns reduced from the same tiles")
    if fold.reasons:
        kernel.derivations.append(fold.explain())
    finished = build.replace(list(fold.results.values()), fold.merge(band, partial))
    merged = build.replace(columns.values, dict(zip(fold.results, finished, strict=True)))
    stores = [Store(partial[var], value) for var, value in values.items()]
    return Columns(stores, dataclasses.replace(columns, values=tuple(merged)))


def _column_fold(
    tiling: Tiling, products: Sequence[Expr], along: Expr, numbers: Iterator[int]
) -> tuple[Fused, Fold] | None:
    """The columns' stage in the kernel's own axes, and its fold over the kernel's rows."""
    if tiling.fused.columns is None:
        return None
    columns = _unhooked(tiling.fused.columns, tiling.fused)
    grid = {axis: tile.knob for axis, tile in tiling.tiles.items() if tile.place == "grid"}
    for (sweep, reductions), product in itertools.product(_sweeps(columns).items(), products):
        table = _crossing(_Sweep(product, along), sweep)
        if not table or product.axes != {*grid, along}:
            continue
        rows = table.pop(sweep.axis)
        if grid[rows] != "rows" or not tensors_in(reductions).isdisjoint(tiling.fused.written()):
            continue
        names = {a: table.get(a, build.axis(f"{a.value}_", a.extent)) for a in columns.axes}
        inside = find(build.substitute_all(reductions, names), "reduce")
        kept = set(table.values())
        members = [r for r in inside if r.args[0].extent is rows.extent and r.axes <= kept]
        return columns.substitute(names, names.values()), derive(members, rows, numbers)
    return None


def _check_shared(term: Expr, products: Sequence[Expr]) -> None:
    """Each tile may also find its own operands' norms and the like, but nothing dearer."""
    depths = {product.args[0].extent for product in products}
    shared = set(find(products, "reduce"))
    for other in (r for r in find([term], "reduce") if r not in shared):
        if as_product(other) or nests(other) or other.args[0].extent not in depths:
            raise Unsupported("the columns need a reduction that the rows do not")


def _check_memory(partials: Iterable[Expr], products: Sequence[Expr], sizes: Sizes) -> None:
    def size(loads: Iterable[Expr]) -> Expr:
        return build.total(
            build.mul(build.product(a.extent for a in load.axes), load.value.dtype.itemsize)
            for load in loads
        )

    allowed = build.mul(size(find(products, "load")), MOST_PARTIALS)
    if not sizes.holds(build.apply("le", size(partials), allowed)):
        raise Unsupported("the columns' partial results would dwarf the operands")
