"""Rewrites that leave a program's values alone, and give its derivative a shape that runs well."""

from collections.abc import Container, Iterable, Sequence

import torch

from warpsmith.compiler.algebra.scaling import exp_scaled, rescale, unscale
from warpsmith.compiler.derivative.inverse import invert
from warpsmith.compiler.derivative.sheet import (
    Sheet,
    is_permutation,
    is_view,
    readers_of,
)
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import HALVES, Expr, Tensor, find, postorder
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.ir.shapes import indices_of
from warpsmith.compiler.schedule.fuse import inline
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.traits import operation_cost


def statistics_of(definitions: Sequence[Definition], matrices: Container[Tensor]) -> set[Tensor]:
    """What is computed from a matrix, and is none itself."""
    found: set[Tensor] = set()
    for definition in definitions:
        follows = any(x.value in matrices or x.value in found for x in definition.loads)
        if follows and definition.tensor not in matrices:
            found.add(definition.tensor)
    return found


def name_row_values(
    sheet: Sheet,
    definitions: Sequence[Definition],
    matrices: Container[Tensor],
    statistics: Container[Tensor],
    sizes: Sizes,
    least_cost: int = 1,
) -> set[Tensor]:
    """Name what a matrix computes from its rows' statistics alone, such as a reciprocal.

    A kernel that walks along the rows would work it out again in every tile.
    """
    named = set()
    for definition in definitions:
        if definition.tensor in matrices or any(x.value in matrices for x in definition.loads):
            whole = sizes.count(find([definition.body], "axis"))

            def is_row_value(expr: Expr, whole: int = whole) -> bool:
                loads = find([expr], "load")
                few = sizes.count(expr.axes) * 2 <= whole and expr.dtype.is_floating_point
                return few and bool(loads) and all(x.value in statistics for x in loads)

            def by_reciprocal(e: Expr) -> Expr | None:
                if e.op == "div" and is_row_value(e.args[1]) and e.args[0].axes > e.args[1].axes:
                    return build.mul(e.args[0], build.div(1.0, e.args[1]))
                return None

            (body,) = build.rewrite([definition.body], by_reciprocal)
            term = body.args[1] if body.op == "reduce" else body
            rows = filter(is_row_value, postorder([term], lambda e: not is_row_value(e)))
            dear = (e for e in rows if max(map(operation_cost, postorder([e]))) >= least_cost)
            table = {e: sheet.outline(e, definition) for e in dear if e.op != "load"}
            sheet.change(definition.tensor, body=build.replace([body], table)[0])
            named |= {load.value for load in table.values()}
    return named


def name_operands(sheet: Sheet, definitions: Sequence[Definition]) -> None:
    """With both operands named, the gradient of each is a product too."""
    for definition in definitions:
        product = as_product(sheet[definition.tensor].body)
        if product is None or all(x.op == "load" for x in product[:2]):
            continue
        own = sheet[definition.tensor]
        axis, rounding = own.body.args[0], own.body.value[1]
        left, right = (
            x if x.op == "load" else sheet.outline(x, own, rounding) for x in product[:2]
        )
        term = build.mul(build.mul(left, right), product.outside)
        sheet.change(own.tensor, body=build.reduce("sum", axis, term, rounding))


def _elementwise(definitions: Iterable[Definition]) -> dict[Tensor, Definition]:
    return {d.tensor: d for d in definitions if d.body.op != "reduce"}


def unscale_peaks(
    sheet: Sheet, peaks: Iterable[Tensor], matrices: Container[Tensor], sizes: Sizes
) -> None:
    """`max(s * c)` becomes `max(s) * c`, so that `s - max(s)` can be redone with no rounding."""
    inside = _elementwise(d for d in sheet.definitions.values() if d.tensor in matrices)
    for peak in peaks:
        definition = sheet[peak]
        axis, term = definition.body.args
        (term,) = inline([term], inside, sizes)
        core = unscale(term)[0]
        if core is not term and definition.body.value[0] in ("max", "min"):  # a place has no scale
            top = build.reduce(definition.body.value[0], axis, core)
            bare = sheet.define(definition.axes, top, definition.source)
            sheet.change(peak, body=rescale(term, bare))


def subtract_first(sheet: Sheet, definitions: Sequence[Definition], sizes: Sizes) -> None:
    """`exp(s * c - top * c)` becomes `exp2((s - top) * c')`, as in the fold that found `top`."""
    inside = {t: d for t, d in _elementwise(definitions).items() if d.role != "stored"}

    def rule(expr: Expr) -> Expr | None:
        if expr.op != "exp":
            return None
        gap, outer = unscale(inline([expr.args[0]], inside, sizes)[0])
        if gap.op != "sub" or not gap.args[1].axes < gap.args[0].axes:
            return None
        (a, scale), (b, other) = map(unscale, gap.args)
        if scale is other:
            return exp_scaled(build.sub(a, b), build.mul(scale, outer))
        return exp_scaled(gap, outer)

    for definition in definitions:
        if definition.role == "recomputed" or definition.body.op == "reduce":
            sheet.change(definition.tensor, body=build.rewrite([definition.body], rule)[0])


def round_alike(
    sheets: Sequence[Sheet], definitions: Sequence[Definition], stored: Container[Tensor]
) -> dict[Tensor, Tensor]:
    """Make the terms of an extreme the same in every program, whatever each one stores.

    What is `stored` in 16 bits is read as rounded everywhere. The rest is to be renamed to the
    float32 tensors that this returns.
    """
    rounded, widened, feeding = set(), {}, set()
    for definition in reversed(definitions):
        tensor, body = definition.tensor, definition.body
        if tensor in feeding and tensor.dtype in HALVES and body.op != "load":
            if tensor in stored:
                rounded.add(tensor)
            else:
                widened[tensor] = Tensor(tensor.name, tensor.shape, torch.float32)
        if body.value[0] != "sum" if body.op == "reduce" else tensor in feeding:
            feeding |= {load.value for load in definition.loads}
    for definition in definitions:
        if definition.body.op == "load" and definition.tensor not in stored:
            tensor = definition.tensor
            if definition.body.value in widened and tensor in feeding and tensor.dtype in HALVES:
                widened[tensor] = Tensor(tensor.name, tensor.shape, torch.float32)
    for sheet in sheets:
        sheet.rewrite(
            lambda e: (
                build.rounded(e, e.value.dtype) if e.op == "load" and e.value in rounded else None
            )
        )
    return widened


def read_outputs_instead(
    sheet: Sheet, saved: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes
) -> list[Tensor]:
    """What is saved, where a tensor that an output copies has become a view of that output."""
    kept = dict.fromkeys(saved)
    views = {t: d for t, d in sheet.definitions.items() if is_view(d) and t not in kept}
    for output in (sheet[tensor] for tensor in outputs if tensor in views):
        (load,) = inline([output.body], views, sizes)
        if load.op != "load" or load.value not in kept or load.value in outputs:
            continue
        target = indices_of(sheet[load.value].axes)
        inverse = invert(load, output.axes, target, sizes)
        whole = not inverse.summed and build.every(inverse.masks) is build.TRUE
        copies = {
            output.tensor.dtype,
            *(d.tensor.dtype for d in sheet.needed([output.tensor], kept)),
        }
        if whole and copies == {load.value.dtype}:
            at = [inverse.table.get(axis, build.ZERO) for axis in output.axes]
            sheet.change(load.value, body=build.load(output.tensor, at))
            del kept[load.value]
            kept[output.tensor] = None
    return list(kept)


def merge_permutations(sheet: Sheet, roots: Sequence[Tensor], stop: Iterable[Tensor]) -> None:
    """A tensor that is only read turned round is defined turned round."""
    definitions = sheet.needed(roots, stop)
    readers, own = readers_of(definitions), {d.tensor for d in definitions}
    for view in filter(is_permutation, definitions):
        base = view.body.value
        alone = base in own and base not in roots and len(readers[base]) == 1
        if alone and base.dtype.itemsize >= view.tensor.dtype.itemsize:
            role = "stored" if sheet[base].role == "stored" else view.role
            sheet.change(view.tensor, body=sheet[base].at(view.body.args), role=role)
