"""The reverse pass: defines the gradient of each tensor, from the last definition to the first."""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence

import torch

from warpsmith.compiler.derivative import responses
from warpsmith.compiler.derivative.inverse import invert
from warpsmith.compiler.derivative.prepare import statistics_of
from warpsmith.compiler.derivative.sheet import Sheet, own_load
from warpsmith.compiler.derivative.slopes import Part, only, pull_back, summed, times
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import FIRST, POOLED, Expr, Tensor, compute_dtype, find
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.ir.shapes import indices_of, joined
from warpsmith.compiler.schedule.products import factor
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.windows import has_window


def active_tensors(definitions: Sequence[Definition], wanted: Collection[Tensor]) -> set[Tensor]:
    """Those through which a gradient can reach a wanted input."""
    active = set(wanted)
    for definition in definitions:
        if definition.role != "detached" and definition.tensor.dtype.is_floating_point:
            loads = {x for x in definition.loads if x.value in active}
            if pull_back(definition.term, times(), loads):
                active.add(definition.tensor)
    return active


def _axes_of(tensor: Tensor) -> list[Expr]:
    return [build.axis(f"p{n}", extent) for n, extent in enumerate(tensor.shape)]


class Reverse:
    """`matrices` gains the gradients that are as large. `places` are for forward to find."""

    def __init__(
        self,
        sheet: Sheet,
        definitions: Sequence[Definition],
        active: Container[Tensor],
        matrices: set[Tensor],
        sizes: Sizes,
    ) -> None:
        self.sheet, self.definitions, self.active = sheet, definitions, active
        self.matrices, self.sizes = matrices, sizes
        self.arriving: dict[Tensor, list[Part]] = defaultdict(list)  # each over `_axes_of`
        self.places: list[Tensor] = []
        self.ties: dict[Tensor, tuple[Expr, Expr]] = {}
        self.source = ""
        self.slides = has_window((definition.body for definition in definitions), sizes)

    def run(self, seeds: Mapping[Tensor, Tensor], wanted: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of `wanted`, given `seeds`, those of the outputs."""
        for output, seed in seeds.items():
            self.arriving[output].append(times(build.load(seed, indices_of(_axes_of(seed)))))
        shortcuts = {
            tensor: found
            for tensor in sorted(statistics_of(self.definitions, self.matrices), key=str)
            if tensor in self.active
            and (found := responses.shortcut(tensor, self.definitions, self.matrices, seeds))
        }
        for definition in reversed(self.definitions):
            tensor, self.source = definition.tensor, definition.source
            if tensor not in self.active or not self.arriving[tensor]:
                continue
            gradient = self._gathered(definition)
            spared = {t for t, found in shortcuts.items() if tensor in found.bypassed}
            self._through(definition, gradient, spared)
            for found in (found for found in shortcuts.values() if tensor in found.sums):
                self._by_response(definition, gradient, *found.sums[tensor], found.kind)
        return [self._define(tensor, self._total(tensor)) for tensor in wanted]

    def _total(self, tensor: Tensor) -> Part:
        parts = self.arriving[tensor] or [times(0)]
        return summed(parts, compute_dtype(tensor.dtype))

    def _define(self, tensor: Tensor, part: Part) -> Tensor:
        value = part.value(compute_dtype(tensor.dtype))
        return self._new(_axes_of(tensor), value, tensor.dtype, tensor in self.matrices).value  # type: ignore[no-any-return]

    def _new(self, axes: Sequence[Expr], body: Expr, dtype: torch.dtype, matrix: bool) -> Expr:
        load = self.sheet.define(axes, body, self.source, dtype)
        self.matrices |= {load.value} if matrix else set()
        return load

    def _gathered(self, definition: Definition) -> Part:
        """A tensor's whole gradient.

        A matrix passes its scale on, to something smaller, unless its range is as short as
        float16's. It passes its masks on as far as a product, whose skipped tiles are then zeros.
        """
        tensor, at = definition.tensor, indices_of(definition.axes)
        total, later = self._total(tensor), Part()
        if tensor in self.matrices and tensor.dtype != torch.float16:
            total, later = Part(total.factors, total.masks), Part(scales=total.scales)
        if tensor in self.matrices and definition.body.op != "reduce":
            masks = build.substitute_all(total.masks, dict(zip(_axes_of(tensor), at, strict=True)))
            total, later = Part(total.factors, (), total.scales), later * only(*masks)
        return times(build.load(self._define(tensor, total), at)) * later

    def _through(self, definition: Definition, gradient: Part, spared: Container[Tensor]) -> None:
        body, rounding = definition.body, None
        if body.op == "reduce" and body.value[0] == "sum":
            rounding = body.value[1]
        elif body.op == "reduce":
            gradient *= self._share(definition)
        loads = {x for x in definition.loads if x.value in self.active and x.value not in spared}
        for load, part in pull_back(definition.term, gradient, loads).items():
            self._spread(load, definition.scope, _from_result(part, definition), rounding)

    def _by_response(
        self,
        definition: Definition,
        gradient: Part,
        response: responses.Response,
        of_term: bool,
        kind: responses.Kind,
    ) -> None:
        part = gradient * _opened(response.rate) * times(response.number)
        if response.kind == "scale":
            part *= times(own_load(definition))
        if kind == "scale":
            part *= times(build.div(1.0, response.place))
        dtype = response.place.dtype
        part = part.mapped(
            lambda xs: [x if x.dtype == torch.bool else build.cast(x, dtype) for x in xs]
        )
        self._spread(response.place, definition.scope if of_term else definition.axes, part, None)

    def _share(self, definition: Definition) -> Part:
        """How much of an extreme's gradient each term gets."""
        axis, mark = definition.body.args[0], definition.body.value[1]
        redone = any(self._is_redone_sum(load.value) for load in definition.loads)
        if mark == FIRST or redone:
            # A product that is computed again may round differently, so ties cannot be told.
            place = self._place(definition)
            self.places += [place.value] if redone else []
            return only(build.apply("eq", axis, place))
        weight, ties = self._ties(definition)
        return times(weight, build.div(1.0, ties))

    def _is_redone_sum(self, tensor: Tensor) -> bool:
        """True for a matrix that is a sum, or is made from one by way of matrices."""
        stop = self.sheet.definitions.keys() - self.matrices
        return any(d.body.op == "reduce" for d in self.sheet.needed([tensor], stop))

    def _place(self, definition: Definition) -> Expr:
        axis, term = definition.body.args
        place = build.reduce(f"arg{definition.body.value[0]}", axis, term)
        return self.sheet.define(definition.axes, place, self.source)

    def _ties(self, definition: Definition) -> tuple[Expr, Expr]:
        """For each term, how many elements behind it tie with the extreme; and their total."""
        if definition.tensor not in self.ties:
            (axis, term), (kind, mark) = definition.body.args, definition.body.value
            count = build.const(1, term.dtype)
            if mark == POOLED and term.op == "load" and term.value in self.sheet:
                inner = self.sheet[term.value]
                if inner.body.op == "reduce" and not self._is_redone_sum(inner.loads[0].value):
                    count = build.load(self._ties(inner)[1].value, term.args)
            # The result may be stored rounded. The place makes sure of one tie at least.
            best = self.sheet.define(definition.axes, build.reduce(kind, axis, term), self.source)
            first = build.mul(build.apply("eq", axis, self._place(definition)), _is_number(best))
            weight = build.where(build.add(build.apply("eq", term, best), first), count, 0)
            ties = self.sheet.define(
                definition.axes, build.reduce("sum", axis, weight), self.source
            )
            self.ties[definition.tensor] = weight, ties
        return self.ties[definition.tensor]

    def _spread(
        self, load: Expr, scope: Sequence[Expr], part: Part, rounding: torch.dtype | None
    ) -> None:
        """Add `part`, for all values of `scope`, to the gradient of what `load` reads."""
        tensor, axes = load.value, _axes_of(load.value)
        inverse = invert(load, scope, indices_of(axes), self.sizes)
        part = part.at(inverse.table) * only(*inverse.masks)
        if build.FALSE in part.masks:
            return
        summing = [axis for axis in inverse.summed if axis.extent is not build.ONE]
        single = dict.fromkeys(set(inverse.summed) - set(summing), build.ZERO)
        part, summing = self._flattened(part.at(single), summing, load.dtype)
        while summing:
            part = self._sum(part, summing.pop(), [*summing, *axes], tensor, rounding)
        self.arriving[tensor].append(part)

    def _flattened(
        self, part: Part, axes: list[Expr], dtype: torch.dtype
    ) -> tuple[Part, list[Expr]]:
        """A plain product sums over all its axes at once, as a weight's over batch and length.

        So do the sums around a window, whose schedules take them apart in their own way.
        """
        of_matrix = any(x.value in self.matrices for x in find(part.exprs(), "load"))
        if len(axes) < 2 or of_matrix:
            return part, axes
        product = None if part.masks else factor(part.value(dtype), axes[-1])
        plain = product is not None and set(axes) <= product.left.axes & product.right.axes
        if not (plain or self.slides):
            return part, axes
        flat, table = joined("flat", axes)
        return part.at(table), [flat]

    def _sum(
        self,
        part: Part,
        axis: Expr,
        others: Sequence[Expr],
        tensor: Tensor,
        rounding: torch.dtype | None,
    ) -> Part:
        dtype = compute_dtype(tensor.dtype)
        inside, outside = (
            Part(
                *(
                    tuple(x for x in xs if (axis in x.axes) == moves)
                    for xs in (part.factors, part.masks)
                )
            )
            for moves in (True, False)
        )
        outside *= times(*part.scales)
        if not inside.exprs():
            return outside * times(build.cast(axis.extent, dtype))
        term = _as_product(inside, axis, dtype)
        # A matrix's own axes go first, as a kernel that walks it has them.
        swept = {a for x in find([term], "load") if x.value in self.matrices for a in x.axes}
        kept = [other for other in others if other in term.axes]
        if swept and tensor not in self.matrices:
            kept.sort(key=lambda other: other not in swept)
        # A product's result is rounded as eager's is, unless more is to be done to it in the sum.
        narrow = rounding == tensor.dtype and not outside.factors and factor(term, axis) is not None
        narrow = narrow and not (tensor.dtype == torch.float16 and outside.scales)
        total = build.reduce("sum", axis, term, rounding)
        as_large = self.sizes.count(kept) * 2 > self.sizes.count(tensor.shape)
        matrix = as_large and tensor in self.matrices
        load = self._new(kept, total, tensor.dtype if narrow else dtype, matrix)
        return outside * times(load)


def _opened(rate: Expr) -> Part:
    """With its masks as masks, which hold back the infinite gradient of a mean of nothing."""
    if rate.op == "mul":
        return _opened(rate.args[0]) * _opened(rate.args[1])
    if rate.op == "where" and not rate.on_host:
        test, chosen, other = rate.args
        if build.is_const(other, 0):
            return only(test) * _opened(chosen)
        if build.is_const(chosen, 0):
            return only(build.apply("not", test)) * _opened(other)
    return times(rate)


def _is_number(value: Expr) -> Expr:
    """Nothing ties with a NaN, so that its row's gradient is NaN, as `amax`'s is."""
    return build.apply("eq", value, value)


def _as_product(part: Part, axis: Expr, dtype: torch.dtype) -> Expr:
    """Its value, with the masks inside one operand if that leaves a matrix product."""
    mask = build.every(part.masks)
    for n, operand in enumerate(part.factors if part.masks else ()):
        factors = (*part.factors[:n], build.where(mask, operand, 0), *part.factors[n + 1 :])
        if mask.axes <= operand.axes and factor(term := Part(factors).value(dtype), axis):
            return term
    return part.value(dtype)


def _from_result(part: Part, definition: Definition) -> Part:
    """Read the result instead of the operands, if that is enough: it may be stored anyway."""
    if definition.body.op in ("load", "reduce") or not definition.body.axes:
        return part
    shorter = part.mapped(lambda xs: build.replace(xs, {definition.body: own_load(definition)}))
    floats = {load for load in definition.loads if load.dtype.is_floating_point}
    return shorter if floats.isdisjoint(find(shorter.exprs(), "load")) else part
