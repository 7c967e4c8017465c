"""Turns a stage into closed expressions over its axes, and puts them in shape for tiling."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from warpsmith.compiler.algebra.identities import tanh_of_softplus
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import HALVES, WINDOW, Expr, Tensor, find, node, postorder
from warpsmith.compiler.ir.ops import COMBINE
from warpsmith.compiler.ir.printer import Printer
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.ir.shapes import joined
from warpsmith.compiler.schedule.axes import written_out
from warpsmith.compiler.schedule.convolutions import convolutions_in
from warpsmith.compiler.schedule.operands import fix_page_sizes, pull_scales
from warpsmith.compiler.schedule.pooling import arrange_windows
from warpsmith.compiler.schedule.scans import mirror, scan_at, scanned_dim
from warpsmith.compiler.schedule.sizes import Sizes, Specialise
from warpsmith.compiler.schedule.stages import Stage
from warpsmith.compiler.schedule.windows import has_window, sizes_to_fix, sliding_axes

UNROLL = 4


@dataclass(frozen=True)
class Fused:
    """One kernel's work: `targets[n] = values[n]` for all values of `axes`. Targets are loads."""

    axes: tuple[Expr, ...]
    targets: tuple[Expr, ...]
    values: tuple[Expr, ...]
    sources: tuple[str, ...] = ()
    # Work with its own axes that reads the same: a product's other side, or a window's totals.
    columns: "Fused | None" = None

    def parts(self) -> list["Fused"]:
        return [self, *self.columns.parts()] if self.columns else [self]

    def written(self) -> list[Tensor]:
        return [target.value for part in self.parts() for target in part.targets]

    def read(self) -> set[Tensor]:
        return tensors_in(value for part in self.parts() for value in part.values)

    def feeds(self, later: "Fused") -> bool:
        return not later.read().isdisjoint(self.written())

    def substitute(self, table: Mapping[Expr, Expr], axes: Iterable[Expr]) -> "Fused":
        exprs = build.substitute_all([*self.targets, *self.values], table)
        targets, values = tuple(exprs[: len(self.targets)]), tuple(exprs[len(self.targets) :])
        return Fused(tuple(axes), targets, values, self.sources, self.columns)

    def __str__(self) -> str:
        show = Printer(self.values)
        lines = []
        for target, value in zip(self.targets, self.values, strict=True):
            line = f"{show(target)} = {show(value)}"
            lines += [*show.take(), line]
        if self.columns:
            lines += ["# along the other side of the same product:", str(self.columns)]
        return "\n".join(lines)


def tensors_in(exprs: Iterable[Expr]) -> set[Tensor]:
    return {load.value for load in find(exprs, "load")}


def fuse(stage: Stage, definitions: Mapping[Tensor, Definition], sizes: Sizes) -> Fused:
    stores = sorted(stage.stores.items(), key=lambda store: -sizes.count(store[0].shape))
    targets = tuple(build.load(tensor, indices) for tensor, indices in stores)
    inlined = {tensor: d for tensor, d in definitions.items() if tensor in stage.inlined}
    sources = tuple(dict.fromkeys(d.source for d in inlined.values() if d.source))
    values = build.rewrite(inline(targets, inlined, sizes), tanh_of_softplus)
    if convolutions_in(values):  # nothing around one is unrolled: see `convolution_tiling.py`
        return split_axes(Fused(stage.axes, targets, tuple(values), sources), sizes)
    # An index that slides is worth keeping, even along a stride of zero.
    kept = sliding_axes(values, sizes)
    values = build.rewrite(values, functools.partial(_simplify_reading, sizes, kept))
    fused = Fused(stage.axes, targets, tuple(values), sources)
    if scans := find(values, "scan"):
        (axis,) = (along := scans[0].args[0]).axes
        return fused if along is axis else fused.substitute({axis: mirror(axis)}, fused.axes)
    fused = split_axes(fused, sizes)
    values = arrange_windows(fused.values, sizes)
    values = build.rewrite(build.rewrite(values, _split_range), pull_scales)
    fix_page_sizes(values)
    if has_window(values, sizes):  # its schedules unroll it in their own way
        if open_sizes := sizes_to_fix(values, sizes):
            raise Specialise(open_sizes)
        return dataclasses.replace(fused, values=tuple(values))
    _fix_short_sums(values, sizes)
    return dataclasses.replace(fused, values=tuple(build.rewrite(values, unroll)))


def join_where(
    stages: Iterable[Fused], join: Callable[[Fused, Fused], Fused | None]
) -> list[Fused]:
    """Join each stage to an earlier one, if nothing has to run between them."""
    done: list[Fused] = []
    for stage in stages:
        for n, earlier in enumerate(done):
            between = done[n + 1 :]
            rises = not any(other.feeds(stage) for other in between)
            sinks = not any(earlier.feeds(other) for other in between)
            if (rises or sinks) and (both := join(earlier, stage)):
                done[n:] = [both, *between] if rises else [*between, both]
                break
        else:
            done.append(stage)
    return done


def join_all(stages: Sequence[Fused], join: Callable[[Fused, Fused], Fused | None]) -> list[Fused]:
    """`join_where`, again and again: one join may clear the way for another."""
    while len(fewer := join_where(stages, join)) < len(stages):
        stages = fewer
    return fewer


def inline(
    exprs: Sequence[Expr], definitions: Mapping[Tensor, Definition], sizes: Sizes
) -> list[Expr]:
    """Replace each load of one of `definitions` by its body."""

    def rule(expr: Expr) -> Expr | None:
        if expr.op == "checked" and sizes.within(*expr.args):
            return expr.args[0]
        if expr.op == "picked":
            return _still_checked(*expr.args)
        if expr.op != "load" or expr.value not in definitions:
            return None
        own = definitions[expr.value]
        body = own.at(expr.args) if scanned_dim(own) is None else scan_at(own, expr.args, sizes)
        checks = [at for at in expr.args if at.op == "checked"]
        # This node only holds the checks until the body is inlined too.
        return node("picked", (body, *checks), body.dtype) if checks else body

    return build.expand(exprs, rule)


def _still_checked(value: Expr, *checks: Expr) -> Expr:
    """NaN at a bad index: the loads that would have noticed one may all be gone."""
    if not value.dtype.is_floating_point or value.op == "load":
        return value
    fine = build.every(build.in_range(*check.args) for check in checks)
    return build.where(fine, value, float("nan"))


def read_back(target: Expr, value: Expr) -> Expr | None:
    """What a load gives after this store. None for a type that nothing rounds to."""
    dtype = target.value.dtype
    if dtype in HALVES:
        return build.rounded(value, dtype)
    return value if dtype == value.dtype else None


def _simplify_reading(sizes: Sizes, kept: set[Expr], expr: Expr) -> Expr | None:
    """What is in memory is rounded already, and an index along a stride of zero does nothing."""
    if expr.op == "round" and build.exact_in(expr.args[0], expr.value):
        return expr.args[0]
    if expr.op != "load" or not kept.isdisjoint(expr.axes):
        return None
    pairs = zip(expr.args, sizes.strides_of(expr.value), strict=True)
    return build.load(
        expr.value,
        [stride if stride is build.ZERO and not at.reads else at for at, stride in pairs],
    )


def split_axes(fused: Fused, sizes: Sizes) -> Fused:
    """Split an axis that is only taken apart again: `h // 4` and `h % 4` become two axes.

    This undoes reshapes, and shows which heads share an operand.
    """
    for expr in find([*fused.targets, *fused.values], "floordiv", "mod"):
        axis, divisor = expr.args
        if (
            axis not in fused.axes
            or axis in sliding_axes(fused.values, sizes)
            or not divisor.on_host
        ):
            continue
        if sizes(divisor) < 1 or sizes(axis) % sizes(divisor) or divisor is axis.extent:
            continue
        quotient, rest = index.divide(index.poly(axis.extent), divisor)
        if rest:
            raise Specialise([axis.extent, divisor])
        outer = build.axis(f"{axis.value}a", index.from_poly(quotient))
        inner = build.axis(f"{axis.value}b", divisor)
        parts = [part for part in (outer, inner) if part.extent is not build.ONE]
        at = fused.axes.index(axis)
        whole = build.total(build.mul(p, divisor if p is outer else build.ONE) for p in parts)
        fused = fused.substitute({axis: whole}, [*fused.axes[:at], *parts, *fused.axes[at + 1 :]])
        return split_axes(fused, sizes)
    return fused


def _split_range(expr: Expr) -> Expr | None:
    """A reduction over a concatenation is the combination of its parts' reductions."""
    if expr.op != "reduce" or expr.value[0] not in COMBINE:
        return None
    axis, term = expr.args
    kind, operands = expr.value
    for choice in postorder([term], lambda e: axis in e.axes):
        if choice.op != "where" or not all(part.reads for part in choice.args[1:]):
            continue
        test = choice.args[0]
        if test.op != "lt" or test.args[0] is not axis or not test.args[1].on_host:
            continue
        cut = test.args[1]
        if index.less(build.ZERO, cut) and index.less(cut, axis.extent):
            parts = []
            for start, extent in ((build.ZERO, cut), (cut, build.sub(axis.extent, cut))):
                part = build.axis("part", extent)
                shifted = build.substitute(term, {axis: build.add(part, start)})
                reduction = build.reduce(kind, part, shifted, operands)
                parts.append(_split_range(reduction) or reduction)
            return build.apply(COMBINE[kind], *parts)
    return None


def outermost_reductions(exprs: Iterable[Expr]) -> list[Expr]:
    return [e for e in postorder(exprs, lambda e: e.op != "reduce") if e.op == "reduce"]


def nests(reduction: Expr) -> list[Expr]:
    """The reductions that run once for each element of this one."""
    axis, term = reduction.args
    inside = postorder([term], lambda e: axis in e.axes)
    return [expr for expr in inside if expr.op == "reduce" and axis in expr.axes]


def _fix_short_sums(values: Sequence[Expr], sizes: Sizes) -> None:
    """A tiny inner sum, as over the coordinates of a point, is worth a kernel for its size."""
    for outer in find(values, "reduce"):
        for inner in nests(outer):
            extent = inner.args[0].extent
            if extent.op != "const" and sizes(extent) <= UNROLL:
                raise Specialise([extent])


def unroll(expr: Expr) -> Expr | None:
    if expr.op != "reduce" or expr.value[0] not in COMBINE:
        return None
    axis, term = expr.args
    if axis.extent.op != "const" or axis.extent.value > UNROLL or nests(expr):
        return None
    if expr.value[1] == WINDOW:  # `arrange_windows` has kept it for a reason
        return None
    return written_out(expr.value[0], axis, term)


def flatten(fused: Fused, axes: Sequence[Expr], name: str) -> tuple[Fused, Expr]:
    """Run several axes, outermost first, as one."""
    flat, table = joined(name, axes)
    return fused.substitute(table, [*(a for a in fused.axes if a not in table), flat]), flat
