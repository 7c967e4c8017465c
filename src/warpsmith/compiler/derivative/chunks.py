"""Runs a program on a few rows of its matrices at a time, where those have to be stored.

A product with a long sum is too dear to redo for each of its uses, and its gradient is the
operand of two more products. So the program is cut in three: what comes `before` the matrices,
what is done for `each` chunk of their rows, and what comes `after`.
"""

import dataclasses
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.derivative.reshaping import pad_columns
from warpsmith.compiler.derivative.sheet import (
    Sheet,
    is_permutation,
    is_view,
    read_from_outside,
    readers_of,
)
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, compute_dtype, find, postorder
from warpsmith.compiler.ir.program import Definition, Program
from warpsmith.compiler.schedule.fuse import inline
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes

LARGE = 2**24  # elements: a smaller matrix is not worth the launches
CHUNK_BYTES = 2**29
ROWS = build.size("rows")


class Slice(NamedTuple):
    """A chunk's share of a tensor: some places along `dim`, or all of it for None."""

    whole: Tensor
    dim: int | None


class Total(NamedTuple):
    """A sum over all rows. Each chunk adds its `parts`: one tensor, or the product of two."""

    tensor: Tensor
    parts: tuple[Tensor, ...]
    turned: tuple[bool, ...] = ()


@dataclass(frozen=True)
class Chunks:
    """`each` takes its `slices`, and the size `rows`. Its `gathered` results are put together."""

    whole: Program
    before: Program
    each: Program
    after: Program
    length: Expr
    row_bytes: Expr  # of the largest matrix
    chunk_bytes: Expr
    slices: dict[Tensor, Slice]
    gathered: dict[Tensor, Slice]
    totals: tuple[Total, ...]


def is_large(tensor: Tensor, sizes: Sizes) -> bool:
    return sizes.count(tensor.shape) >= LARGE


def rows_of_chunk(length: int, row_bytes: int, chunk_bytes: int) -> int:
    count = max(math.ceil(length * row_bytes / chunk_bytes), 2)
    rows = math.ceil(length / count)
    return -(-rows // 128) * 128 if rows > 128 else max(rows, 1)


def cut(
    program: Program, deep: Sequence[Tensor], sizes: Sizes, once: bool, wide: Container[Tensor] = ()
) -> Program | Chunks:
    """With `once`, the products are stored too, since their statistics are still to be found.

    Those `wide` results that are summed over the chunks stay in float32.
    """
    sheet = Sheet(program.definitions, iter(range(10**6, 10**7)))
    deep = [tensor for tensor in deep if tensor in sheet]
    large = [tensor for tensor in deep if is_large(tensor, sizes)]
    _narrow_operands(sheet, _following(sheet, deep))
    large += _beside(sheet, large)
    matrices = _following(sheet, large)
    _store_operands(sheet, deep, once)
    if once:
        _coarsen_exponentials(sheet, matrices)
    reason = Unsupported("its matrices are small")
    for seed in large[:1]:
        for dim in (dim for dim, extent in enumerate(seed.shape) if sizes(extent) > 1):
            try:
                return _Cut(program, sheet.copy(), large, set(matrices), dim, sizes).chunks(wide)
            except Unsupported as why:
                reason = why
    if once:
        raise reason
    return dataclasses.replace(program, definitions=tuple(sheet.definitions.values()))


def _following(sheet: Sheet, products: Sequence[Tensor]) -> set[Tensor]:
    """The products, and the matrices that are made from them."""
    found = set(products)
    for tensor, definition in sheet.definitions.items():
        read = any(load.value in found for load in definition.loads)
        if read and (definition.role == "recomputed" or is_view(definition)):
            found.add(tensor)
    return found


def _beside(sheet: Sheet, large: Sequence[Tensor]) -> list[Tensor]:
    """Short sums of the same shape: a low-rank update of the logits, or a gather's gradient."""
    made, shapes = _following(sheet, large), {tensor.shape for tensor in large}
    redone = (d for d in sheet.definitions.values() if d.role == "recomputed")
    sums = (d.tensor for d in redone if d.body.op == "reduce")
    return [tensor for tensor in sums if tensor.shape in shapes and tensor not in made]


def _narrow_operands(sheet: Sheet, matrices: set[Tensor]) -> None:
    """A product reads the 16-bit matrix itself where it was given a float32 view of that."""
    for definition in [d for d in sheet.definitions.values() if as_product(d.body)]:
        rounding, table = definition.body.value[1], {}
        for load in definition.loads:
            base = load
            while base.value in matrices and base.value.dtype == torch.float32:
                if not is_permutation(sheet[base.value]):
                    break
                base = sheet[base.value].at(base.args)
            if base.value.dtype == rounding != load.value.dtype:
                table[load] = base
        sheet.change(definition.tensor, body=build.replace([definition.body], table)[0])


def _store_operands(sheet: Sheet, deep: Sequence[Tensor], once: bool) -> None:
    matrices = _following(sheet, deep)
    for definition in list(sheet.definitions.values()):
        for load in definition.loads if as_product(definition.body) else ():
            tensor = load.value
            while tensor in matrices and is_permutation(sheet[tensor]):
                base = sheet[tensor].body.value
                if base.dtype != tensor.dtype:
                    break
                tensor = base
            if tensor in matrices:
                sheet.change(tensor, role="stored")
    readers = readers_of(sheet.definitions.values())
    for tensor in deep if once else ():
        # A product is kept in float32 until its bias is added, and is half the size after that.
        after = [reader.tensor for reader in readers[tensor]]
        narrows = len(after) == 1 and after[0].dtype.itemsize < tensor.dtype.itemsize
        later = narrows and after[0].shape == tensor.shape and sheet[after[0]].role == "recomputed"
        sheet.change(after[0] if later else tensor, role="stored")


def _coarsen_exponentials(sheet: Sheet, matrices: set[Tensor]) -> None:
    """Of a product that was stored in 16 bits, the last bits of an exponential are noise."""

    def coarse(expr: Expr) -> Expr | None:
        of_matrix = expr.op == "exp" and any(x.value in matrices for x in find([expr], "load"))
        return build.apply("exp", *expr.args, coarse=True) if of_matrix else None

    if all(t.dtype.itemsize == 2 for t in matrices if sheet[t].role == "stored"):
        for tensor in matrices:
            sheet.change(tensor, body=build.rewrite([sheet[tensor].body], coarse)[0])


class _Cut:
    def __init__(
        self,
        program: Program,
        sheet: Sheet,
        seeds: Sequence[Tensor],
        matrices: set[Tensor],
        dim: int,
        sizes: Sizes,
    ) -> None:
        self.program, self.sheet, self.matrices, self.sizes = program, sheet, matrices, sizes
        self.length = length = seeds[0].shape[dim]
        self._inline_unstored()
        seeds = self._aligned(seeds, dim)
        # Of the tensors that are made chunk by chunk.
        self.dims = {t: t.shape.index(length) for t in seeds if length in t.shape}
        self.dims |= {t: dim for t in seeds if t.shape == seeds[0].shape}
        self.axes = {tensor: sheet[tensor].axes[dim] for tensor, dim in self.dims.items()}
        self.late: set[Tensor] = set()  # the sums over all rows, and what follows them
        for definition in sheet.needed(program.outputs):
            self._place(definition)
        self.positions = sheet.define([rows := build.axis("at", length)], rows, "").value
        self.slices: dict[Tensor, Slice] = {}

    def _aligned(self, seeds: Sequence[Tensor], dim: int) -> list[Tensor]:
        sheet, shape = self.sheet, seeds[0].shape
        width = shape[-1 - dim] if len(shape) == 2 else build.ZERO
        involved = [d for d in sheet.definitions.values() if self._touches_a_matrix(d)]
        unique = all([a.extent for a in d.scope].count(width) <= 1 for d in involved)
        plain = all(
            at.reads or at.op == "axis" or extent is not width
            for load in (x for d in involved for x in d.loads if x.value in self.matrices)
            for at, extent in zip(load.args, load.value.shape, strict=True)
        )
        alike = all(seed.shape == shape for seed in seeds)
        if self.sizes(width) % 8 == 0 or not (unique and plain and alike):
            return list(seeds)
        pad_columns(sheet, self.matrices, width, self.program.outputs)
        return [sheet[seed].body.value for seed in seeds]

    def _touches_a_matrix(self, definition: Definition) -> bool:
        read = (load.value for load in definition.loads)
        return definition.tensor in self.matrices or not self.matrices.isdisjoint(read)

    def _inline_unstored(self) -> None:
        """Other matrices, such as a label's one-hot row, and turned views, exist in no chunk."""
        sheet = self.sheet

        def is_inlined(tensor: Tensor) -> bool:
            if tensor not in sheet or sheet[tensor].role == "stored":
                return False
            definition = sheet[tensor]
            if is_permutation(definition) and definition.body.value.dtype == tensor.dtype:
                return True
            made = definition.role == "recomputed" or self._is_spread(definition)
            return made and tensor not in self.matrices and definition.body.op != "reduce"

        def rule(expr: Expr) -> Expr | None:
            opens = expr.op == "load" and is_inlined(expr.value)
            return sheet[expr.value].at(expr.args) if opens else None

        for definition in list(sheet.definitions.values()):
            sheet.change(definition.tensor, body=build.expand([definition.body], rule)[0])

    def _is_spread(self, definition: Definition) -> bool:
        count = self.sizes.count
        read = sum(count(load.value.shape) for load in definition.loads)
        return count(definition.axes) > 2 * read and len(definition.axes) > 1

    def _place(self, definition: Definition) -> None:
        tensor, body = definition.tensor, definition.body
        chunked = [load for load in definition.loads if load.value in self.dims]
        of_matrix = tensor in self.matrices or any(x.value in self.matrices for x in chunked)
        along = {load.args[self.dims[load.value]] for load in chunked}
        axis = along.pop() if len(along) == 1 else None
        plain = axis is not None and axis.op == "axis" and axis.extent is self.length
        waits = any(load.value in self.late for load in definition.loads)
        if tensor in self.dims or not (chunked or waits):
            return
        if plain and not waits and axis in definition.axes:
            self.dims[tensor], self.axes[tensor] = definition.axes.index(axis), axis  # type: ignore[assignment]
            return
        if of_matrix and (waits or tensor in self.matrices or not plain or body.value[0] != "sum"):
            raise Unsupported("its rows depend on each other")
        self.late.add(tensor)
        if of_matrix:
            self.axes[tensor] = axis  # type: ignore[assignment]

    def _part(self, tensor: Tensor, dim: int | None) -> Tensor:
        shape = tuple(ROWS if n == dim else extent for n, extent in enumerate(tensor.shape))
        part = Tensor(f"{tensor.name}_{'all' if dim is None else dim}", shape, tensor.dtype)
        if tensor not in self.dims:
            self.slices[part] = Slice(tensor, dim)
        return part

    def _of_chunk(self, expr: Expr, axis: Expr, rows: Expr) -> Expr:
        """The expression for one chunk, whose `rows` take the place of `axis`."""
        done = {axis: build.load(self._part(self.positions, 0), [rows])}
        for e in postorder([expr]):
            if e.op == "load":
                dim = e.args.index(axis) if axis in e.args else None
                if e.value in self.dims:
                    dim = self.dims[e.value]
                elif dim is not None and e.value.shape[dim] is not self.length:
                    dim = None
                at = [rows if n == dim else done[arg] for n, arg in enumerate(e.args)]
                done[e] = build.load(self._part(e.value, dim), at)
            elif e.op == "axis":
                done.setdefault(e, e)
            else:
                done[e] = build.rebuild(e, [done[arg] for arg in e.args])
        return done[expr]

    def _each(self) -> tuple[Sheet, list[Total]]:
        each, totals = Sheet((), self.sheet.names), []
        # The totals come last, so that a row's statistics are found in the pass that uses them.
        for tensor, axis in sorted(self.axes.items(), key=lambda item: item[0] in self.late):
            old = self.sheet[tensor]
            rows = build.axis(axis.value if tensor in self.dims else "row", ROWS)
            if tensor in self.dims:
                axes = tuple(rows if a is axis else a for a in old.axes)
                part, body = (
                    self._part(tensor, self.dims[tensor]),
                    self._of_chunk(old.body, axis, rows),
                )
                each.definitions[part] = Definition(part, axes, body, old.source, old.role)
                continue
            term = self._of_chunk(old.body.args[1], axis, rows)
            total = _as_matrix_product(old, term, rows)
            if total is None:
                body = build.reduce("sum", rows, term, old.body.value[1])
                total = Total(tensor, (each.define(old.axes, body, old.source).value,))
            totals.append(total)
        return each, totals

    def _widen_totals(self, wide: Container[Tensor]) -> None:
        """Chunks can cancel, so a total that was rounded on the way could lose all its digits."""
        outputs = self.program.outputs
        halves = (t for t in self.late if t not in outputs or t in wide)
        wider = {t: Tensor(t.name, t.shape, compute_dtype(t.dtype)) for t in halves}
        self.sheet.rename(wider)
        self.late = {wider.get(tensor, tensor) for tensor in self.late}
        self.axes = {wider.get(tensor, tensor): axis for tensor, axis in self.axes.items()}
        outputs = tuple(wider.get(tensor, tensor) for tensor in outputs)
        definitions = tuple(self.sheet.needed(outputs, self.program.inputs))
        self.program = dataclasses.replace(self.program, definitions=definitions, outputs=outputs)

    def chunks(self, wide: Container[Tensor]) -> Chunks:
        self._widen_totals(wide)
        program, sheet = self.program, self.sheet
        each, totals = self._each()
        picks = _pick_first(each, self.sizes)
        stop = [*program.inputs, *self.axes]
        later = [d for d in sheet.needed(program.outputs, stop) if d.tensor in self.late]
        wanted = [*program.outputs, *read_from_outside(later)]
        gathered = {
            self._part(t, self.dims[t]): Slice(t, self.dims[t]) for t in wanted if t in self.dims
        }
        parts = [part for total in totals for part in total.parts]
        results = list(dict.fromkeys([*gathered, *(part for part in parts if part in each)]))
        inside = each.needed([*picks, *results])
        given = list(
            dict.fromkeys([*read_from_outside(inside), *(p for p in parts if p not in each)])
        )
        slices = {part: self.slices[part] for part in given}
        early = [*(share.whole for share in slices.values()), *wanted]
        early = [
            t for t in dict.fromkeys(early) if t in sheet and t not in {*self.axes, *self.late}
        ]
        last = [t for t in program.outputs if t in self.late and t not in self.axes]
        later = sheet.needed(last, [*stop, *early])

        largest = max(self.matrices & self.dims.keys(), key=lambda t: self.sizes.count(t.shape))
        width = build.product(n for k, n in enumerate(largest.shape) if k != self.dims[largest])
        itemsize = min(t.dtype.itemsize for t in self.matrices)
        # Each chunk reads and writes the totals, so its matrix should be about as large.
        totals_bytes = build.total(_half_bytes(total.tensor) for total in totals)
        return Chunks(
            program,
            self._program(sheet.needed(early, program.inputs), early),
            Program(tuple(given), tuple(inside), tuple(results), exact=program.exact),
            self._program(later, last),
            self.length,
            build.mul(width, itemsize),
            build.apply("maximum", totals_bytes, CHUNK_BYTES),
            slices,
            gathered,
            tuple(totals),
        )

    def _program(self, definitions: Sequence[Definition], outputs: Sequence[Tensor]) -> Program:
        orders = dict(zip(self.program.outputs, self.program.orders, strict=False))
        inputs = tuple(read_from_outside(definitions))
        own = tuple(orders.get(tensor, ()) for tensor in outputs)
        return Program(inputs, tuple(definitions), tuple(outputs), own)


def _half_bytes(tensor: Tensor) -> Expr:
    return build.mul(build.product(tensor.shape), 2)


def _pick_first(each: Sheet, sizes: Sizes) -> list[Tensor]:
    """Take the elements that labels pick from a stored matrix before anything else is done.

    The matrix is then free after one pass, and its gradient can take its place.
    """
    old = dict(each.definitions)
    redone = {t: d for t, d in old.items() if d.role != "stored" and d.body.op != "reduce"}
    redone = {t: d for t, d in redone.items() if d.role == "recomputed" or is_view(d)}

    def picks(load: Expr) -> bool:
        return load.value in old and len(load.args) > 1 and any(at.reads for at in load.args)

    for definition in old.values():
        loads = [load for load in definition.loads if picks(load) and load.value in redone]
        opened = dict(zip(loads, inline(loads, redone, sizes), strict=True))
        (body,) = build.replace([definition.body], opened)
        stored = [x for x in find([body], "load") if picks(x) and old[x.value].role == "stored"]
        taken = {x: each.outline(x, dataclasses.replace(definition, body=body)) for x in stored}
        for load in taken.values():
            each.change(load.value, role="stored")
        each.change(definition.tensor, body=build.replace([body], taken)[0])
    new = {t: d for t, d in each.definitions.items() if t not in old}
    each.definitions = new | each.definitions
    return list(new)


def _as_matrix_product(definition: Definition, term: Expr, rows: Expr) -> Total | None:
    """The sum as `a @ b` of two whole matrices, which the vendor's library can add in place."""
    if term.op != "mul" or len(definition.axes) != 2 or any(x.op != "load" for x in term.args):
        return None
    first, second = definition.axes
    left, right = term.args if first in term.args[0].axes else term.args[::-1]
    for load, axis in ((left, first), (right, second)):
        whole = tuple(at.extent if at.op == "axis" else None for at in load.args)
        if set(load.args) != {axis, rows} or whole != load.value.shape:
            return None
    if left.value.dtype != right.value.dtype:
        return None
    turned = (left.args[0] is rows, right.args[1] is rows)
    return Total(definition.tensor, (left.value, right.value), turned)
