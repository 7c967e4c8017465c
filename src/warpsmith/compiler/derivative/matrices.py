"""Which tensors the derivative computes again, tile by tile, and never saves."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from warpsmith.compiler.derivative.sheet import Sheet, is_permutation, is_view, readers_of
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, find
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.schedule.partition import reduced_as_made
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.traits import TILE, traits_of


@dataclass
class Matrices:
    """`every` has the products that are reduced as they are made, and all that is as large.

    Those that are `deep` cost too much to compute for each use: see `chunks.py`.
    """

    every: set[Tensor]
    deep: list[Tensor]


def find_matrices(
    definitions: Sequence[Definition], outputs: Container[Tensor], sizes: Sizes
) -> Matrices:
    traits = traits_of(definitions, sizes)
    reduced = {f for t in reduced_as_made(definitions, traits) for f in traits[t].feeders}
    found = Matrices(set(), [])
    for definition in definitions:
        tensor, own = definition.tensor, traits[definition.tensor]
        read = [traits[x.value].count for x in definition.loads if x.value in found.every]
        if definition.body.op == "reduce":
            made = tensor in reduced and not read
            is_matrix = tensor not in outputs and (made or (own.wide and bool(own.sources)))
        else:
            spread = own.wide and not own.view and own.count >= TILE
            is_matrix = spread or own.count * 2 > max(read, default=2 * own.count)
        if is_matrix:
            found.every.add(tensor)
        if is_matrix and own.product and own.contraction > TILE and all(own.product.sides):
            left, right = own.product[:2]
            if left.axes & right.axes == {definition.body.args[0]}:
                found.deep.append(tensor)
    return found


def sink_views(sheet: Sheet, outputs: Sequence[Tensor], sizes: Sizes) -> None:
    """Move reshapes and slices from after a deep product to before it, so that it has plain rows.

    L[b, s, v] = sum[k](H[b, s, k] * W[v, k])       G[r, k] = H[r // n, r % n, k]
    F[r, v]    = L[r // n, r % n, v]            ->  F[r, v] = sum[k](G[r, k] * W[v, k])
    """
    while True:
        definitions = sheet.needed(outputs)
        matrices, readers = find_matrices(definitions, outputs, sizes), readers_of(definitions)
        deep = set(matrices.deep)
        for definition in definitions:
            if definition.tensor in matrices.every and any(
                load.value in deep for load in definition.loads
            ):
                deep.add(definition.tensor)
        views = (d for d in definitions if d.tensor in deep and is_view(d) and not d.role)
        for view in (d for d in views if not is_permutation(d)):
            base = sheet[view.body.value]
            alone = len(readers[base.tensor]) == 1 and base.tensor not in outputs
            small = sizes.count(view.axes) <= sizes.count(base.axes)
            if alone and small and not base.role and _reindex(sheet, view, base):
                break
        else:
            return


def _reindex(sheet: Sheet, view: Definition, base: Definition) -> bool:
    if base.tensor.dtype != view.tensor.dtype:
        return False
    body = base.at(view.body.args)
    sheet.change(view.tensor, body=body, source=base.source)
    if body.op != "load":
        loads = find([body], "load")
        bent = [x for x in loads if any(at.axes and at.op != "axis" for at in x.args)]
        bent += [x for x in loads if x.value in sheet and x not in bent and _is_part(x)]
        plain = {x: sheet.outline(x, sheet[view.tensor], x.value.dtype) for x in bent}
        sheet.change(view.tensor, body=build.replace([body], plain)[0])
    return True


def _is_part(load: Expr) -> bool:
    pairs = zip(load.args, load.value.shape, strict=True)
    return any(at.op == "axis" and at.extent is not extent for at, extent in pairs)
