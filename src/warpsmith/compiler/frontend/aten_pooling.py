"""Rules for pooling: a reduction over each window, marked so that schedules unroll it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.frontend.aten_reductions import Over
from warpsmith.compiler.frontend.rules import Call, Number, exactly, number, read, rule
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import HALVES, WINDOW, Expr, Tensor
from warpsmith.compiler.ir.shapes import flat_position, unflatten

Numbers = Sequence[Number]


class _Reach(NamedTuple):
    """Along a dimension, result `i` takes `start(i) + k * gap` for `k < width`, below `end(i)`."""

    width: Expr
    start: Callable[[Expr], Expr]
    end: Callable[[Expr], Expr]
    divisor: Callable[[Expr], Expr]  # of an average
    gap: Expr = build.ONE
    padded: bool = False  # a window may begin before the input
    overhangs: bool = False  # or reach `end`


class _Pool:
    """Windows over the last dimensions of `x`."""

    def __init__(self, call: Call, x: Tensor, reaches: Sequence[_Reach]) -> None:
        self.call, self.x, self.reaches, self.rank = call, x, reaches, len(reaches)
        self.lengths = x.shape[-self.rank :]
        self.whole = all(
            count is build.ONE and reach.width is length and not reach.overhangs
            for count, reach, length in zip(call.shape[-self.rank :], reaches, self.lengths)
        )

    def _places(self, at: Sequence[Expr], tap: Expr) -> list[Expr]:
        """Where a result's window has its element number `tap`."""
        steps = unflatten(tap, [reach.width for reach in self.reaches])
        parts = zip(self.reaches, at[-self.rank :], steps, strict=True)
        return [build.add(reach.start(i), build.mul(k, reach.gap)) for reach, i, k in parts]

    def reduce(
        self,
        kind: str,
        at: Sequence[Expr],
        fill: float,
        term: Callable[[Expr, Expr], Expr] = lambda value, _: value,
        mark: str | None = WINDOW,
    ) -> Expr:
        """`term` gets an element and its number in the window. `fill` stands for those outside."""
        tap = build.axis("tap", build.product(reach.width for reach in self.reaches))
        places, tests = self._places(at, tap), []
        for reach, i, place in zip(self.reaches, at[-self.rank :], places, strict=True):
            tests += [build.apply("ge", place, 0)] * reach.padded
            tests += [build.apply("lt", place, reach.end(i))] * reach.overhangs
        value = term(build.load(self.x, [*at[: -self.rank], *places]), tap)
        return build.reduce(kind, tap, build.where(build.every(tests), value, fill), mark)

    def _over_all(self) -> Over:
        return Over(self.call, self.x.shape, range(-self.rank, 0))

    def average(self, divisor: Number | None = None) -> Tensor:
        if self.whole and divisor is None:
            over = self._over_all()
            return over.result(over.mean(lambda at: read(self.x, at), self.x.dtype))

        def element(*at: Expr) -> Expr:
            total = self.reduce("sum", at, 0)
            counts = (r.divisor(i) for r, i in zip(self.reaches, at[-self.rank :], strict=True))
            count = build.product(counts) if divisor is None else divisor
            return _quotient(total, number(count, total.dtype), self.x.dtype)

        return self.call.define(element)

    def maximum(self) -> list[Tensor]:
        """The values, and their places if the call has those."""
        peaks = self._peaks()
        return [peaks] if len(self.call.results) == 1 else [peaks, self.call.define(self._place, 1)]

    def _peaks(self) -> Tensor:
        if self.whole:
            over = self._over_all()
            return over.result(over.reduce("max", lambda at: read(self.x, at)))
        return self.call.define(lambda *at: self.reduce("max", at, -math.inf))

    def _place(self, *at: Expr) -> Expr:
        """Eager takes the last NaN, or else the first of the largest.

        It is not looked for by the peak's value: another kernel may round that differently.
        """

        def if_nan(value: Expr, tap: Expr) -> Expr:
            return build.where(build.apply("ne", value, value), tap, -1)

        nan = self.reduce("max", at, -1, if_nan, None)
        best = self.reduce("argmax", at, -math.inf, lambda x, _: exactly(x, self.x.dtype), None)
        places = self._places(at, build.where(build.apply("lt", nan, 0), best, nan))
        # If nothing exceeds the padding, eager takes the first place after it.
        inside = [
            build.apply("maximum", place, build.apply("mod", place, r.gap)) if r.padded else place
            for r, place in zip(self.reaches, places, strict=True)
        ]
        return flat_position(inside, self.lengths)


def _quotient(total: Expr, count: Expr, dtype: torch.dtype) -> Expr:
    """A product is cheaper, but the mean of 121 ones would be under 1, as `==` or `floor` show."""
    reciprocal = build.div(1.0, count)
    exact = count.op == "const" and abs(count.value * reciprocal.value - 1) <= 2**-25
    return build.mul(total, reciprocal) if exact or dtype in HALVES else build.div(total, count)


def _claim(call: Call) -> None:
    call.belongs_to("pooling")
    if call.dtype == torch.float64:
        raise Unsupported("no GPU emitter takes float64")


def _rank(call: Call, x: Tensor) -> int:
    if not x.dtype.is_floating_point or build.ZERO in (*x.shape, *call.shape):
        raise Unsupported("it is empty, or of integers")
    return int(call.name.partition("pool")[2][0])


def _regular(
    call: Call,
    x: Tensor,
    sizes: tuple[Numbers, Numbers, Numbers, Numbers],
    ceil_mode: bool,
    counts_padding: bool = True,
) -> _Pool:
    """`sizes` has the widths, strides, paddings and dilations. One number stands for all."""
    _claim(call)
    rank = _rank(call, x)

    def along(dim: int) -> _Reach:
        given = (own or sizes[0] for own in sizes)  # the stride defaults to the width
        width, step, pad, gap = (number(own[dim % len(own)]) for own in given)
        length, padded = x.shape[dim - rank], pad is not build.ZERO

        def start(i: Expr) -> Expr:
            return build.sub(build.mul(i, step), pad)

        def count(i: Expr) -> Expr:
            if not ceil_mode and (counts_padding or not padded):
                return width
            margin = pad if counts_padding else build.ZERO
            stop = build.apply("minimum", build.add(start(i), width), build.add(length, margin))
            return build.sub(stop, build.apply("maximum", start(i), build.sub(0, margin)))

        return _Reach(width, start, lambda _: length, count, gap, padded, padded or ceil_mode)

    return _Pool(call, x, [along(dim) for dim in range(rank)])


def _adaptive(call: Call, x: Tensor) -> _Pool:
    def along(length: Expr, results: Expr) -> _Reach:
        if build.apply("mod", length, results) is build.ZERO:
            width = build.apply("floordiv", length, results)
            return _Reach(width, lambda i: build.mul(i, width), lambda _: length, lambda _: width)

        def start(i: Expr) -> Expr:
            return build.apply("floordiv", build.mul(i, length), results)

        def end(i: Expr) -> Expr:
            return build.ceil_div(build.mul(build.add(i, 1), length), results)

        # A window starts at most `results - 1` parts of `results` into an element.
        widest = build.ceil_div(build.add(length, build.sub(results, 1)), results)
        return _Reach(widest, start, end, lambda i: build.sub(end(i), start(i)), overhangs=True)

    rank = _rank(call, x)
    return _Pool(call, x, [*map(along, x.shape[-rank:], call.shape[-rank:])])


def _each_rank(*names: str) -> str:
    return " ".join(f"{name.format(rank)}.default" for name in names for rank in (1, 2, 3))


@rule(_each_rank("max_pool{}d", "max_pool{}d_with_indices"))
def _max_pool(
    call: Call,
    x: Tensor,
    widths: Numbers,
    strides: Numbers,
    paddings: Numbers,
    dilations: Numbers,
    ceil_mode: bool,
) -> list[Tensor]:
    return _regular(call, x, (widths, strides, paddings, dilations), ceil_mode).maximum()


@rule(_each_rank("avg_pool{}d"))
def _avg_pool(
    call: Call,
    x: Tensor,
    widths: Numbers,
    strides: Numbers,
    paddings: Numbers,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: Number | None = None,
) -> Tensor:
    pool = _regular(call, x, (widths, strides, paddings, [1]), ceil_mode, counts_padding)
    return pool.average(divisor)


@rule(_each_rank("adaptive_max_pool{}d"))
def _adaptive_max_pool(call: Call, x: Tensor, _: object) -> list[Tensor]:
    _claim(call)
    return _adaptive(call, x).maximum()


@rule(_each_rank("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d"))
def _adaptive_avg_pool(call: Call, x: Tensor, _: object) -> Tensor:
    pool = _adaptive(call, x)
    if not pool.whole:  # else it is a plain mean, to PyTorch too
        _claim(call)
    return pool.average()
