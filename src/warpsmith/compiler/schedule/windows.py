"""Recognises sums over sliding windows, and decides what is stored around them.

An index *slides* if it adds two axes whose steps overlap, as `2 * i + k` does and the `h * D + d`
of a reshape does not. A *window* sums over one of the two. The same elements then serve many
terms, which is what the `cuda` emitter's schedules build on.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import WINDOW, Expr, Tensor, find, postorder
from warpsmith.compiler.ir.program import Definition, Program
from warpsmith.compiler.schedule.axes import cut_axis
from warpsmith.compiler.schedule.convolutions import convolutions_in
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes, dense_strides
from warpsmith.compiler.schedule.stages import Stage, Use

if TYPE_CHECKING:
    from warpsmith.compiler.schedule.traits import Traits

FEW_TAPS = 8  # a window this short is computed again rather than read back
MOST_TAPS = 64  # a window this short is unrolled whole
NARROW = 8  # a product with a side this short is no work for tensor cores
# Operations an element that a thread may repeat for its neighbours' part of a window.
REPEATED_WORK = {True: 64, False: 12}  # by whether the window is short
WORTH_FIXING = 2**20  # elements of a tensor that repay a kernel for its lengths
TOTAL = 256  # a sum of this many elements is shared among threads


class Slide(NamedTuple):
    """Two parts of one index. `tap` takes no more values than `place` does."""

    tap: Expr
    place: Expr


def span(part: Expr, sizes: Sizes) -> int:
    """How many values an index takes, as far as its bounds tell."""
    low, high = index.bounds(index.poly(part))
    if low is None or high is None:
        return sizes.count(part.axes)
    return sizes(index.from_poly(index.plus(high, low, -1))) + 1


def slides(at: Expr, sizes: Sizes) -> Iterator[Slide]:
    if at.op in ("axis", "const") or not index.is_index(at) or len(at.axes) < 2:
        return
    steps = {part: abs(sizes(step)) for part, step in index.linear(at).items() if part is not None}
    for part in steps:
        if part.op == "floordiv":
            yield from slides(part.args[0], sizes)
    for fine, coarse in itertools.combinations(sorted(steps, key=steps.__getitem__), 2):
        if fine.axes.isdisjoint(coarse.axes) and steps[fine] * span(fine, sizes) > steps[coarse]:
            yield Slide(*sorted((fine, coarse), key=lambda part: span(part, sizes)))


def slides_in(exprs: Iterable[Expr], sizes: Sizes) -> list[Slide]:
    indices = dict.fromkeys(at for load in find(exprs, "load") for at in load.args)
    return [slide for at in indices for slide in slides(at, sizes)]


def sliding_axes(exprs: Iterable[Expr], sizes: Sizes) -> set[Expr]:
    """The axes along which some window in them moves, its own included."""
    windows = [expr for expr in find(exprs, "reduce") if is_window(expr, sizes)]
    return {axis for slide in slides_in(windows, sizes) for part in slide for axis in part.axes}


def unrolls(reduction: Expr) -> bool:
    """True for the kinds of reduction that a window can be: a sum, or pooling's maximum."""
    return reduction.value[0] == "sum" or reduction.value[1] == WINDOW


def is_window(expr: Expr, sizes: Sizes) -> bool:
    if convolutions_in([expr]):
        return False
    if expr.op != "reduce" or not unrolls(expr) or expr.dtype != torch.float32:
        return False
    axis, term = expr.args
    found = slides_in([term], sizes)
    if not any((axis in a.axes) != (axis in b.axes) for a, b in found):
        return False
    # Adaptive windows start at uneven steps, and a run would have to take all of them.
    starts = (part for slide in found for part in slide if axis not in part.axes)
    if expr.value[1] == WINDOW and any(part.op == "floordiv" for part in starts):
        return False
    product = as_product(expr)
    return product is None or min(map(sizes.count, product.sides)) <= NARROW


def has_window(exprs: Iterable[Expr], sizes: Sizes) -> bool:
    return any(is_window(expr, sizes) for expr in find(exprs, "reduce"))


def _is_total(body: Expr) -> bool:
    """True for the plain sum of another tensor's elements."""
    return body.op == "reduce" and body.value[0] == "sum" and body.args[1].op == "load"


def defines_window(definition: Definition, table: Mapping[Tensor, "Traits"], sizes: Sizes) -> bool:
    """Scores with a bias that slides are not, nor is a sum over a matrix that was never stored.

    A filter over a layer's result is: it shrinks it little, and would redo it for each tap.
    """
    if _is_total(definition.body) and table[definition.loads[0].value].window:
        return True  # the outer part of a sum over several axes
    room = FEW_TAPS * sizes.count(definition.tensor.shape)
    for load in definition.loads:
        operand = table[load.value]
        if (
            operand.wide
            and operand.feeders
            and not (operand.count < room and slides_in([load], sizes))
        ):
            return False
    return is_window(definition.body, sizes)


class WindowStorage:
    """Keeps windows in kernels of their own kind, with their elementwise neighbours."""

    def __init__(
        self, definitions: Sequence[Definition], traits: Mapping[Tensor, "Traits"], sizes: Sizes
    ) -> None:
        self.traits, self.sizes = traits, sizes
        self.bodies = {definition.tensor: definition.body for definition in definitions}
        self.windows = {tensor for tensor in self.bodies if traits[tensor].window}
        reductions = ((t, body) for t, body in self.bodies.items() if body.op == "reduce")
        self.pools = {tensor for tensor, body in reductions if body.value[1] == WINDOW}

    def must_store(
        self, tensor: Tensor, uses: Sequence[Use], stages: Mapping[Tensor, Stage]
    ) -> bool | None:
        """None where no window is concerned."""
        # Pooling is unrolled, and with it would be a reduction that it reads.
        pooled = (use.loops and self.pools & stages[use.root].inlined for use in uses)
        if self.traits[tensor].reduces and any(pooled):
            return True
        if not self.windows:
            return None
        readers = [stages[root] for root in dict.fromkeys(use.root for use in uses)]
        suits = all(map(self._suits, readers))
        if tensor in self.windows:
            return not suits or not (self._read_once(uses) or self._recomputable(tensor, uses))
        sliding = [stage for stage in readers if not self.windows.isdisjoint(stage.inlined)]
        if not sliding:
            return None
        body = self.bodies[tensor]
        if body.op == "reduce" or any(at.reads for e in find([body], "load") for at in e.args):
            return True
        if not any(use.scope for use in uses if stages[use.root] in sliding):
            return None
        traits = self.traits[tensor]
        # Pooling does little for each element, and has time to normalise it too.
        pools = all(self.windows & stage.inlined <= self.pools for stage in sliding)
        short = pools or all(self._taps(use) <= FEW_TAPS for use in uses)
        elsewhere = any(stage not in sliding and not self._totals(stage) for stage in readers)
        # It is then written by the kernel that makes its operands, or is wanted anyway.
        if (traits.normalised and not pools) or traits.feeders or (elsewhere and traits.cost):
            return True
        return not suits or traits.cost > REPEATED_WORK[short]

    def _totals(self, stage: Stage) -> list[Tensor]:
        return [tensor for tensor in stage.inlined if _is_total(self.bodies[tensor])]

    def _suits(self, stage: Stage) -> bool:
        others = {t for t in stage.inlined - self.windows if self.bodies[t].op == "reduce"}
        if not others:
            return True
        summed = math.prod(self.sizes(self.bodies[t].args[0]) for t in others)
        alone = all(not use.missing for t in others for use in stage.reads.get(t, ()))
        return others <= set(self._totals(stage)) and summed >= TOTAL and alone

    def _read_once(self, uses: Sequence[Use]) -> bool:
        use = uses[0]
        slid = any(True for at in use.indices for _ in slides(at, self.sizes))
        return len({(u.root, u.indices) for u in uses}) == 1 and not (use.missing or slid)

    def _taps(self, use: Use) -> int:
        """How many terms of the window around it read one element."""
        taps = {slide.tap for at in use.indices for slide in slides(at, self.sizes)}
        return math.prod(span(tap, self.sizes) for tap in taps)

    def _recomputable(self, tensor: Tensor, uses: Sequence[Use]) -> bool:
        def cheap(use: Use) -> bool:
            # A chain of windows would widen what each thread repeats.
            chained = sum(self.sizes(loop) <= FEW_TAPS for loop in use.scope[1:])
            slid = self._taps(use) > 1
            repeats = self._taps(use) * self.sizes.count(use.missing)
            return repeats <= FEW_TAPS and not (slid and chained)

        body = self.bodies[tensor]
        return self.sizes(body.args[0]) <= FEW_TAPS and all(map(cheap, uses))


def taken_apart(axes: list[Expr], term: Expr) -> tuple[list[Expr], Expr]:
    """Split each axis that runs over several dimensions at once."""
    for expr in find([term], "floordiv", "mod"):
        axis, divisor = expr.args
        if axis not in axes or not divisor.on_host:
            continue
        quotient, rest = index.divide(index.poly(axis.extent), divisor)
        if not rest:
            parts, whole = cut_axis(axis, divisor, index.from_poly(quotient))
            others = (a for a in axes if a is not axis)
            return taken_apart([*others, *parts], build.substitute(term, {axis: whole}))
    return axes, term


def lay_out_temporaries(program: Program, sizes: Sizes) -> None:
    """Around windows, a tensor lies in memory as its operand does, so channels stay innermost."""
    if not has_window((definition.body for definition in program.definitions), sizes):
        return
    for definition in (d for d in program.definitions if d.tensor not in program.outputs):
        axes, shape = definition.axes, definition.tensor.shape
        moving = {axis for axis in axes if axis.extent is not build.ONE}
        alike = (e for e in definition.loads if len(e.args) == len(axes) and e.axes >= moving)
        if (load := next(alike, None)) and not as_product(definition.body):
            steps = [stride_along(axis, load, sizes) for axis in axes]
            order = sorted(range(len(axes)), key=steps.__getitem__, reverse=True)
            sizes.strides[definition.tensor] = dense_strides(shape, order)


def stride_along(axis: Expr, load: Expr, sizes: Sizes) -> int:
    """The least step in memory that the axis causes; a huge one if it causes none."""
    parts = sizes.steps(load).items()
    steps = (abs(sizes(step)) for part, step in parts if part and axis in part.axes)
    return min(steps, default=2**62)


def sizes_to_fix(values: Sequence[Expr], sizes: Sizes) -> list[Expr]:
    """The run-time sizes that unrolling needs to know. Batches and long lengths stay open."""
    wanted: list[Expr] = []
    windows = [expr for expr in find(values, "reduce") if is_window(expr, sizes)]
    for load in find(windows, "load"):
        found = {dim: own for dim, at in enumerate(load.args) if (own := [*slides(at, sizes)])}
        taps = [slide.tap for own in found.values() for slide in own]
        near = postorder((load.args[dim] for dim in found), lambda e: bool(e.axes - {e}))
        numbers = [expr for expr in near if expr.on_host]  # steps and offsets, but no extents
        numbers += [axis.extent for tap in taps for axis in tap.axes]
        # Where much of a wide window hangs over a short row, known ends save work.
        wide = math.prod(span(tap, sizes) for tap in taps) > FEW_TAPS
        if wide and sizes.count(load.value.shape) >= WORTH_FIXING:
            numbers += [load.value.shape[dim] for dim in found]
        wanted += [number for number in numbers if abs(sizes(number)) <= MOST_TAPS]
        # With channels innermost, their number is the distance between neighbours.
        wanted += sorted((sizes.strides_of(load.value)[dim] for dim in found), key=sizes)[:1]
    return find(wanted, "size")
