"""Rules for reductions, and for the normalisations and losses that are made of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.frontend.aten_elementwise import mapped
from warpsmith.compiler.frontend.rules import (
    Call,
    Number,
    WrongShape,
    exactly,
    number,
    read,
    rule,
    wrap,
)
from warpsmith.compiler.frontend.runs import is_wide, runs_of
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import FIRST, FLAT, INDEX, POOLED, Expr, Tensor, compute_dtype
from warpsmith.compiler.ir.shapes import unflatten

Element = Callable[[Sequence[Expr]], Expr]
Dims = int | Sequence[int] | None


class Over:
    """Reductions along some dimensions of one shape. Each result broadcasts back over them.

    Reductions that need each other's results share a pass only if all their dimensions share one
    loop, which `together` asks for.
    """

    def __init__(
        self, call: Call, shape: Sequence[Expr], dims: Dims, together: bool = False
    ) -> None:
        self.call, self.shape = call, tuple(shape)
        self.together = together and "statistics" not in call.left
        self.order = call.order if len(call.order) == len(shape) else range(len(shape))
        given = [dims] if isinstance(dims, int) else dims or range(len(shape))
        self.dims = sorted({wrap(dim, len(shape)) for dim in given}) if shape else []

    def count(self, dtype: torch.dtype) -> Expr:
        return build.cast(build.product(self.shape[dim] for dim in self.dims), dtype)

    def reduce(self, kind: str, element: Element, mark: str | None = None) -> Element:
        shape = self.shape
        if kind.startswith("arg"):
            runs = [self.dims]
        elif self.together:
            runs = [[dim for dim in self.order if dim in self.dims]]
        else:
            term = element([build.axis(f"i{dim}", n) for dim, n in enumerate(shape)])
            runs = runs_of(self.call, shape, self.dims, term, self.order)
        for run in runs or [[]]:
            shape = tuple(build.ONE if dim in run else n for dim, n in enumerate(shape))
            element = self._reduce_run(kind, element, run, shape, mark)
            mark = POOLED
        return element

    def _reduce_run(
        self, kind: str, element: Element, run: list[int], shape: tuple[Expr, ...], mark: str | None
    ) -> Element:
        extents = [self.shape[dim] for dim in run]
        axis = build.axis("over", build.product(extents))
        moving = dict(zip(run, unflatten(axis, extents), strict=True))

        def body(*at: Expr) -> Expr:
            term = element([moving.get(dim, i) for dim, i in enumerate(at)])
            if kind.startswith("arg") and term.dtype == torch.bool:
                term = build.cast(term, torch.int32)
            return build.reduce(kind, axis, term, None if kind.startswith("arg") else mark)

        dtype = INDEX if kind.startswith("arg") else element([build.ZERO] * len(shape)).dtype
        tensor = self.call.builder.define(shape, dtype, body)
        return lambda at: read(tensor, at)

    def mean(self, element: Element, dtype: torch.dtype) -> Element:
        total = self.reduce("sum", element)
        return lambda at: build.div(total(at), self.count(dtype))

    def moments(self, x: Tensor) -> tuple[Element, Element]:
        """The variance and the mean."""
        mean = self.mean(lambda at: read(x, at), x.dtype)
        variance = self.mean(lambda at: square(build.sub(read(x, at), mean(at))), x.dtype)
        if not self.together:
            return variance, mean
        drift = self.reduce("sum", lambda at: build.sub(read(x, at), mean(at)))
        return variance, self.refined(mean, drift, x.dtype)

    def refined(self, mean: Element, drift: Element, dtype: torch.dtype) -> Element:
        """A mean less its sum's rounding errors, which the sum of the differences from it shows."""

        def element(at: Sequence[Expr]) -> Expr:
            error = build.div(drift(at), self.count(dtype))
            finite = build.apply("lt", build.apply("abs", error), math.inf)
            return build.add(mean(at), build.where(finite, error, 0))

        return element

    def softmax_parts(self, element: Element) -> tuple[Element, Element]:
        """The maximum, and the sum of exponentials about it."""
        peak = self.reduce("max", element)
        return peak, self.reduce(
            "sum", lambda at: build.apply("exp", build.sub(element(at), peak(at)))
        )

    def result(self, element: Element, which: int = 0) -> Tensor:
        """Define a result of the call, whether or not it keeps the reduced dimensions."""

        def body(*at: Expr) -> Expr:
            kept = iter(at)
            spread = (
                build.ZERO if dim in self.dims else next(kept) for dim in range(len(self.shape))
            )
            return element(at if len(at) == len(self.shape) else list(spread))

        return self.call.define(body, which)


def square(value: Expr) -> Expr:
    return build.mul(value, value)


def converted(x: Tensor, dtype: torch.dtype) -> Element:
    return lambda at: read(x, at) if x.dtype == dtype else exactly(read(x, at), dtype)


@rule("sum.default sum.dim_IntList mean.default mean.dim")
def _sum(call: Call, x: Tensor, *args: Any) -> Tensor:
    over = Over(call, x.shape, args[0] if len(args) > 1 else None)
    if call.dtype == torch.bool:
        raise Unsupported("a sum into booleans")
    element = converted(x, call.dtype)
    return over.result(
        over.reduce("sum", element) if call.name == "sum" else over.mean(element, call.dtype)
    )


@rule("amax amin max.default min.default any all argmax argmin")
def _extreme(call: Call, x: Tensor, dims: Dims = None, *_: object) -> Tensor:
    if call.name in ("any", "all") and dims == []:
        raise Unsupported("a reduction over no dimensions")
    over = Over(call, x.shape, dims)
    kind = {"amax": "max", "amin": "min", "any": "max", "all": "min"}.get(call.name, call.name)
    dtype = torch.bool if call.name in ("any", "all") else x.dtype
    return over.result(over.reduce(kind, lambda at: read(x, at, dtype)))


@rule("max.dim min.dim")
def _extreme_and_place(call: Call, x: Tensor, dim: int, _: bool) -> list[Tensor]:
    over = Over(call, x.shape, dim)
    kinds = call.name, f"arg{call.name}"
    found = (over.reduce(kind, lambda at: read(x, at), FIRST) for kind in kinds)
    return [over.result(element, n) for n, element in enumerate(found)]


@rule("max.other min.other")
def _pairwise_extreme(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return mapped(call, lambda x, y: build.apply(f"{call.name}imum", x, y), a, b)


@rule("var.correction std.correction var_mean.correction std_mean.correction")
def _variance(
    call: Call, x: Tensor, dims: Dims, correction: Number | None, _: bool
) -> list[Tensor]:
    # Over all of a matrix, a loop for each side lets it be reduced as it is made.
    over = Over(call, x.shape, dims, together=len(x.shape) > 2 or not is_wide(call, x.shape, [x]))
    mean = over.mean(lambda at: read(x, at), x.dtype)
    squares = over.reduce("sum", lambda at: square(build.sub(read(x, at), mean(at))))
    drift = over.reduce("sum", lambda at: build.sub(read(x, at), mean(at)))
    count = over.count(x.dtype)
    lost = number(1 if correction is None else correction, x.dtype)

    def spread(at: Sequence[Expr]) -> Expr:
        # The mean is rounded. Taking that out gives constant data a variance of exactly zero.
        excess = build.mul(drift(at), build.div(drift(at), count))
        total = build.apply("maximum", build.sub(squares(at), excess), 0)
        variance = build.div(total, build.apply("maximum", build.sub(count, lost), 0))
        return variance if call.name.startswith("var") else build.apply("sqrt", variance, mark=FLAT)

    centre = over.refined(mean, drift, x.dtype) if over.together else mean
    elements = (spread, centre)[: len(call.results)]
    return [over.result(element, n) for n, element in enumerate(elements)]


def norm(over: Over, element: Element, order: float) -> Element:
    def size(at: Sequence[Expr]) -> Expr:
        return build.apply("abs", element(at))

    if isinstance(order, Expr):
        raise Unsupported("a norm whose order changes")
    if math.isinf(order):
        return over.reduce("max" if order > 0 else "min", size)
    if order == 1:
        return over.reduce("sum", size)
    if order == 2:
        squares = over.reduce("sum", lambda at: square(element(at)))
        return lambda at: build.apply("sqrt", squares(at), mark=FLAT)
    if order <= 0:
        raise Unsupported(f"a norm of order {order}")
    powers = over.reduce("sum", lambda at: build.apply("pow", size(at), order))
    return lambda at: build.apply("pow", powers(at), 1 / order, mark=FLAT)


@rule("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim")
def _norm(
    call: Call, x: Tensor, order: float | None, dims: Dims = None, keep: bool = False, *_: object
) -> Tensor:
    over = Over(call, x.shape, dims)
    if not keep and len(call.shape) != len(x.shape) - len(over.dims):
        raise WrongShape("PyTorch's fake keeps a dimension of one that is counted from the end")
    return over.result(norm(over, converted(x, call.dtype), 2 if order is None else order))


@rule("softmax.int _softmax log_softmax.int _log_softmax")
def _softmax(call: Call, x: Tensor, dim: int, _: object) -> Tensor:
    element = converted(x, call.dtype)
    peak, total = Over(call, x.shape, dim).softmax_parts(element)

    def body(*at: Expr) -> Expr:
        shifted = build.sub(element(at), peak(at))
        if "log" in call.name:
            return build.sub(shifted, build.apply("log", total(at)))
        return build.mul(call.apply("exp", shifted), build.div(1.0, total(at)))

    return call.define(body)


@rule("logsumexp.default")
def _logsumexp(call: Call, x: Tensor, dims: Dims, _: bool) -> Tensor:
    over = Over(call, x.shape, dims, together=not is_wide(call, x.shape, [x]))
    peak = over.reduce("max", lambda at: read(x, at, call.dtype))

    def shift(at: Sequence[Expr]) -> Expr:
        return build.where(build.apply("eq", build.apply("abs", peak(at)), math.inf), 0, peak(at))

    total = over.reduce(
        "sum", lambda at: build.apply("exp", build.sub(read(x, at, call.dtype), shift(at)))
    )
    return over.result(lambda at: build.add(build.apply("log", total(at)), shift(at)))


def _normalised(
    centred: Expr,
    variance: Expr,
    eps: Number,
    weight: Tensor | None,
    bias: Tensor | None,
    at: Sequence[Expr],
) -> Expr:
    """`at` is where the weight and the bias are read."""
    dtype = centred.dtype
    value = build.mul(centred, build.apply("rsqrt", build.add(variance, number(eps, dtype))))
    value = value if weight is None else build.mul(value, read(weight, at, dtype))
    return value if bias is None else build.add(value, read(bias, at, dtype))


@rule("layer_norm")
def _layer_norm(
    call: Call,
    x: Tensor,
    shape: Sequence[Number],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Number,
    _: bool,
) -> Tensor:
    variance, mean = Over(call, x.shape, range(-len(shape), 0), together=True).moments(x)

    def body(*at: Expr) -> Expr:
        return _normalised(build.sub(read(x, at), mean(at)), variance(at), eps, weight, bias, at)

    return call.define(body)


@rule("rms_norm")
def _rms_norm(
    call: Call, x: Tensor, shape: Sequence[Number], weight: Tensor | None, eps: Number | None
) -> Tensor:
    power = Over(call, x.shape, range(-len(shape), 0)).mean(lambda at: square(read(x, at)), x.dtype)
    eps = torch.finfo(compute_dtype(x.dtype)).eps if eps is None else eps
    return call.define(lambda *at: _normalised(read(x, at), power(at), eps, weight, None, at))


@rule("group_norm")
def _group_norm(
    call: Call,
    x: Tensor,
    groups: Number,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Number,
    _: bool,
) -> Tensor:
    batch, channels, *space = x.shape
    if build.ZERO in x.shape:
        return call.define(lambda *_: build.const(0, x.dtype))
    width = build.apply("floordiv", channels, groups)
    grouped = call.builder.define(
        [batch, number(groups), width, *space],
        x.dtype,
        lambda n, g, c, *rest: read(x, [n, build.add(build.mul(g, width), c), *rest]),
    )
    over = Over(call, grouped.shape, range(2, len(grouped.shape)), together=True)
    if call.order and over.together:
        over.order = [d for dim in call.order for d in {0: [0], 1: [1, 2]}.get(dim, [dim + 1])]
    variance, mean = over.moments(grouped)

    def body(*at: Expr) -> Expr:
        group = [at[0], build.apply("floordiv", at[1], width), *at[1:]]
        centred = build.sub(read(x, at), mean(group))
        return _normalised(centred, variance(group), eps, weight, bias, at[1:2])

    return call.define(body)


@rule("batch_norm")
def _batch_norm(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    _: float,
    eps: Number,
    __: bool,
) -> Tensor:
    """`batch_statistics.py` takes the updates out of those that have any."""

    def stored(tensor: Tensor | None) -> Element:
        if tensor is None:
            raise Unsupported("it has no statistics")
        return lambda at: read(tensor, at[1:2], x.dtype)

    if not training:
        variance, mean = stored(running_variance), stored(running_mean)
    elif running_mean or running_variance:
        raise Unsupported("it updates running statistics")
    else:
        call.belongs_to("statistics")
        variance, mean = Over(call, x.shape, [0, *range(2, len(x.shape))], together=True).moments(x)

    def body(*at: Expr) -> Expr:
        centred = build.sub(read(x, at), mean(at))
        return _normalised(centred, variance(at), eps, weight, bias, at[1:2])

    return call.define(body)


# Not `nll_loss` itself: with symbolic sizes its fake ignores the reduction.
@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(
    call: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Number
) -> list[Tensor]:
    """The loss and the total weight."""
    if len(x.shape) < 2:
        raise Unsupported("a single sample")

    def weighted(at: Sequence[Expr], value: Callable[[Expr], Expr]) -> Expr:
        counts = build.apply("ne", read(target, at, INDEX), ignored)
        label = build.checked(build.where(counts, read(target, at, INDEX), 0), x.shape[1])
        scaled = (
            value(label) if weight is None else build.mul(value(label), build.load(weight, [label]))
        )
        return build.where(counts, scaled, 0)

    def loss(at: Sequence[Expr]) -> Expr:
        return weighted(
            at, lambda label: build.apply("neg", build.load(x, [at[0], label, *at[1:]]))
        )

    if reduction == 0:
        return [call.define(lambda *at: loss(at)), call.define(lambda: build.ZERO, 1)]
    over = Over(call, target.shape, None)
    total = over.reduce("sum", loss)
    weights = over.reduce("sum", lambda at: weighted(at, lambda _: build.const(1, x.dtype)))
    mean = reduction == 1
    result = over.result(lambda at: build.div(total(at), weights(at)) if mean else total(at))
    return [result, over.result(weights, 1)]
