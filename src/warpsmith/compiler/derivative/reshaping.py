"""Gives a deep product, and all that is made from it, plain rows and aligned columns.

Only then can it be cut into chunks, and its products be handed to the vendor's library.
"""

from collections.abc import Sequence

from warpsmith.compiler.derivative.matrices import find_matrices
from warpsmith.compiler.derivative.sheet import Sheet, is_permutation, is_view, own_load, readers_of
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, find
from warpsmith.compiler.ir.ops import identity
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.ir.shapes import flat_position, indices_of, joined
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes

ALIGNMENT = 64  # columns


def straighten(sheet: Sheet, outputs: Sequence[Tensor], sizes: Sizes) -> None:
    while _sink_a_view(sheet, outputs, sizes):
        pass
    for product in find_matrices(sheet.needed(outputs), outputs, sizes).plain:
        _Flattening(sheet, product).run(sheet.needed(outputs))


def _sink_a_view(sheet: Sheet, outputs: Sequence[Tensor], sizes: Sizes) -> bool:
    """Move a reshape or a slice one step from after the product towards its operands.

    L[b, s, v] = sum[k](H[b, s, k] * W[v, k])       G[r, k] = H[r // n, r % n, k]
    F[r, v]    = L[r // n, r % n, v]            ->  F[r, v] = sum[k](G[r, k] * W[v, k])
    """
    definitions = sheet.needed(outputs)
    matrices, readers = find_matrices(definitions, outputs, sizes), readers_of(definitions)
    deep = set(matrices.deep)
    for view in definitions:
        if view.tensor not in matrices.every or deep.isdisjoint(x.value for x in view.loads):
            continue
        deep.add(view.tensor)
        if not is_view(view) or is_permutation(view) or view.role:
            continue
        base = sheet[view.body.value]
        alone = len(readers[base.tensor]) == 1 and base.tensor not in outputs
        if alone and not base.role and sizes.count(view.axes) <= sizes.count(base.axes):
            body = base.at(view.body.args)
            body = body if is_view(base) else _unbent(sheet, body, view)
            if base.tensor.dtype != view.tensor.dtype:
                body = sheet.define(view.axes, body, base.source, base.tensor.dtype)
            sheet.change(view.tensor, body=body, source=base.source)
            return True
    return False


def _unbent(sheet: Sheet, body: Expr, within: Definition) -> Expr:
    """Each load at a computed place becomes a view of its own."""
    within = Definition(within.tensor, within.axes, body, within.source)

    def is_bent(load: Expr) -> bool:
        pairs = zip(load.args, load.value.shape, strict=True)
        computed = any(at.axes and (at.op != "axis" or at.extent is not n) for at, n in pairs)
        return computed and not any(at.reads for at in load.args)

    bent = filter(is_bent, find([body], "load"))
    return build.replace([body], {x: sheet.outline(x, within, x.value.dtype) for x in bent})[0]


class _Flattening:
    """Batch and length become one axis, in the product and in whatever keeps them both."""

    def __init__(self, sheet: Sheet, product: Tensor) -> None:
        self.sheet, self.product = sheet, product
        self.flat: dict[Tensor, tuple[Tensor, list[int]]] = {}  # with the dimensions that it joins

    def run(self, definitions: Sequence[Definition]) -> None:
        own = self.sheet[self.product]
        side = max(as_product(own.body).sides, key=len)  # type: ignore[union-attr]
        if len(side) > 1:
            self._flatten(own, [axis for axis in own.axes if axis in side])
            for definition in definitions:
                self._follow(definition)

    def _follow(self, definition: Definition) -> None:
        loads = [load for load in definition.loads if load.value in self.flat]
        places = {tuple(x.args[dim] for dim in self.flat[x.value][1]) for x in loads}
        if len(places) != 1:
            return
        (rows,) = places
        shape = [loads[0].value.shape[dim] for dim in self.flat[loads[0].value][1]]
        plain = [at.extent if at.op == "axis" else None for at in rows] == shape
        if not plain or len(set(rows)) < len(rows):
            return
        if set(rows) <= set(definition.axes):
            self._flatten(definition, rows)
        else:  # it sums over one of them
            axis, term = definition.body.args
            scope = [a for a in definition.scope if a in term.axes]
            load = self.sheet.define(scope, term, definition.source)
            self.sheet.change(definition.tensor, body=build.rebuild(definition.body, (axis, load)))
            self._follow(self.sheet[load.value])

    def _read_flat(self, load: Expr) -> Expr | None:
        if load.op != "load" or load.value not in self.flat:
            return None
        tensor, dims = self.flat[load.value]
        row = flat_position(*([xs[dim] for dim in dims] for xs in (load.args, load.value.shape)))
        return build.load(tensor, [row, *(at for n, at in enumerate(load.args) if n not in dims)])

    def _flatten(self, old: Definition, rows: Sequence[Expr]) -> None:
        sheet, (row, table) = self.sheet, joined("row", rows)
        body = build.substitute(old.body, table)
        axes = [row, *(axis for axis in old.axes if axis not in rows)]
        (body,) = build.rewrite([body], self._read_flat)
        tensor = sheet.define(axes, body, old.source, old.tensor.dtype).value
        sheet.change(tensor, body=_unbent(sheet, sheet[tensor].body, sheet[tensor]), role=old.role)
        self.flat[old.tensor] = tensor, [old.axes.index(axis) for axis in rows]
        sheet.change(old.tensor, body=self._read_flat(own_load(old)))


def pad_columns(
    sheet: Sheet, matrices: set[Tensor], width: Expr, outputs: Sequence[Tensor]
) -> None:
    """Widen the matrices to a multiple of `ALIGNMENT`, which is added to `matrices` as it goes.

    Rows of an odd length, as a vocabulary's often is, are read an element at a time and keep
    the vendor's library from its fast kernels. No other axis may have the same extent.
    """
    padded = build.mul(build.opaque(build.ceil_div(width, ALIGNMENT)), ALIGNMENT)
    if width.op == "const":
        padded = build.const(-(-width.value // ALIGNMENT) * ALIGNMENT)
    wider: dict[Tensor, Tensor] = {}

    def zeros_beyond(load: Expr, column: Expr, old: Definition) -> Expr:
        value = build.where(build.apply("lt", column, width), load, 0)
        within = Definition(old.tensor, tuple(find(load.args, "axis")), value, old.source)
        return sheet.outline(value, within, load.value.dtype)

    def read(e: Expr) -> Expr | None:
        return build.load(wider[e.value], e.args) if e.op == "load" and e.value in wider else None

    for old in sheet.needed(outputs):
        if old.tensor not in matrices and matrices.isdisjoint(x.value for x in old.loads):
            continue
        axis = next((axis for axis in old.scope if axis.extent is width), None)
        (body,) = build.rewrite([old.body], read)
        if axis is None:
            sheet.change(old.tensor, body=body)
            continue
        column, is_sum = build.axis("column", padded), body.op == "reduce"
        axis = axis if axis in old.axes else body.args[0]
        inside = build.apply("lt", column, width)
        term = build.substitute(body.args[1] if is_sum else body, {axis: column})
        axes = tuple(column if a is axis else a for a in old.axes)
        bound = body.args[0] if axis in old.axes and is_sum else column
        if as_product(body):
            loads = (
                x for x in find([term], "load") if column in x.args and x.value not in matrices
            )
            term = build.replace([term], {x: zeros_beyond(x, column, old) for x in loads})[0]
        elif is_sum and axis not in old.axes:
            kind = body.value[0].removeprefix("arg")
            term = build.where(inside, term, identity(kind, term.dtype))
        elif old.role == "stored":
            term = build.where(inside, term, 0)
        body = build.reduce(body.value[0], bound, term, body.value[1]) if is_sum else term
        if axis in old.axes:
            wider[old.tensor] = sheet.define(axes, body, old.source, old.tensor.dtype).value
            sheet.change(wider[old.tensor], role=old.role)
            matrices |= {wider[old.tensor]} if old.tensor in matrices else set()
            body = build.load(wider[old.tensor], indices_of(old.axes))
        sheet.change(old.tensor, body=body, role="")
    matrices -= set(wider)
