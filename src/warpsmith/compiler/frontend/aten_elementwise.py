"""Rules for elementwise operations, conversions and constant tensors."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.frontend.rules import Call, Number, exactly, number, read, rule
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import BLOCKS, PASSES, Expr, Tensor

Operand = Tensor | Number


def mapped(call: Call, function: Callable[..., Expr], *operands: Operand) -> Tensor:
    return call.define(lambda *at: function(*(read(x, at, call.dtype) for x in operands)))


def _decisive(
    call: Call, function: Callable[..., Expr], dtype: torch.dtype, *operands: Operand
) -> Tensor:
    """For operations with jumps: their operands are rounded as eager would have stored them."""
    return call.define(
        lambda *at: function(*(exactly(read(x, at, dtype), dtype) for x in operands))
    )


def _promoted(*operands: Operand) -> torch.dtype:
    def stand_in(x: Operand) -> Any:
        if isinstance(x, Tensor):
            return torch.empty((1,) * bool(x.shape), dtype=x.dtype, device="meta")
        return x if not isinstance(x, Expr) else 1.0 if x.dtype.is_floating_point else 1

    return torch.result_type(*map(stand_in, operands))


@rule("abs neg exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan tanh atan erf erfc")
@rule("mul maximum minimum")
def _direct(call: Call, *operands: Operand) -> Tensor:
    return mapped(call, functools.partial(call.apply, call.name), *operands)


@rule("add sub rsub")
def _add(call: Call, a: Operand, b: Operand, alpha: Number = 1) -> Tensor:
    def combine(x: Expr, y: Expr, scale: Expr) -> Expr:
        total = build.apply("add" if call.name == "add" else "sub", x, build.mul(y, scale))
        # Adding float16's `finfo.min` must absorb a score, as it does in eager.
        return (
            exactly(total, call.dtype)
            if call.name == "add" and call.dtype == torch.float16
            else total
        )

    return mapped(call, combine, *((b, a) if call.name == "rsub" else (a, b)), alpha)


@rule("fma")  # what Dynamo makes of `addcmul_` in newer releases
def _multiply_add(call: Call, *operands: Operand) -> Tensor:
    return mapped(call, lambda a, b, c: build.add(build.mul(a, b), c), *operands)


@rule("div")
def _divide(call: Call, a: Operand, b: Operand, mode: str | None = None) -> Tensor:
    if mode is not None:
        op = {"floor": "floordiv", "trunc": "truncdiv"}[mode]
        return _quotient(call, op, a, b)
    if call.coarse and not isinstance(b, Tensor):
        return mapped(call, lambda x, y: call.apply("mul", x, build.div(1.0, y)), a, b)
    return mapped(call, functools.partial(call.apply, "div"), a, b)


def _quotient(call: Call, op: str, a: Operand, b: Operand) -> Tensor:
    if call.dtype.itemsize == 2 and call.dtype.is_floating_point:
        raise Unsupported("its rounding in 16 bits differs between devices")
    return mapped(call, functools.partial(build.apply, op), a, b)


@rule("floor_divide remainder fmod")
def _remainder(call: Call, a: Operand, b: Operand) -> Tensor:
    return _quotient(
        call, {"floor_divide": "floordiv", "remainder": "mod"}.get(call.name, "fmod"), a, b
    )


@rule("floor ceil trunc round.default")
def _to_integer(call: Call, x: Tensor) -> Tensor:
    if not x.dtype.is_floating_point:
        return mapped(call, lambda value: value, x)
    return _decisive(
        call,
        functools.partial(build.apply, {"round": "nearest"}.get(call.name, call.name)),
        x.dtype,
        x,
    )


@rule("lt le gt ge eq ne")
def _compare(call: Call, a: Operand, b: Operand) -> Tensor:
    dtype = _promoted(a, b)
    narrow = not dtype.is_floating_point and dtype != torch.int64
    if (
        narrow
        and not isinstance(b, Tensor)
        and (isinstance(b, Expr) or number(b, dtype).value != b)
    ):
        raise Unsupported("the number does not fit the tensor's type")
    return _decisive(call, functools.partial(build.apply, call.name), dtype, a, b)


@rule("bitwise_and bitwise_or bitwise_xor bitwise_not")
def _bitwise(call: Call, *operands: Operand) -> Tensor:
    return mapped(
        call, functools.partial(build.apply, call.name.removeprefix("bitwise_")), *operands
    )


@rule("logical_and logical_or logical_xor logical_not")
def _logical(call: Call, *operands: Operand) -> Tensor:
    return _decisive(
        call,
        functools.partial(build.apply, call.name.removeprefix("logical_")),
        torch.bool,
        *operands,
    )


@rule("sign sgn")
def _sign(call: Call, x: Tensor) -> Tensor:
    def sign(value: Expr) -> Expr:
        above, below = (build.cast(build.apply(op, value, 0), x.dtype) for op in ("gt", "lt"))
        return above if x.dtype == torch.bool else build.sub(above, below)

    return _decisive(call, sign, x.dtype, x)


@rule("isnan isinf isposinf isneginf")
def _classify(call: Call, x: Tensor) -> Tensor:
    if not x.dtype.is_floating_point:
        return call.define(lambda *_: build.FALSE)
    if call.name == "isnan":
        return call.define(lambda *at: build.apply("ne", read(x, at), read(x, at)))

    def infinite(value: Expr) -> Expr:
        value = build.apply("abs", value) if call.name == "isinf" else value
        return build.apply("eq", value, -math.inf if call.name == "isneginf" else math.inf)

    return _decisive(call, infinite, x.dtype, x)


@rule("pow")
def _power(call: Call, base: Operand, exponent: Operand) -> Tensor:
    def power(x: Expr, y: Expr) -> Expr:
        known = y.value if y.op == "const" else None
        if known in (0, 1, 2, 3, 4):
            return build.product([x] * int(known), x.dtype)
        if not x.dtype.is_floating_point:
            raise Unsupported("a general power of integers")
        if known in (-1, -2):
            return call.apply("div", 1.0, build.product([x] * int(-known), x.dtype))
        return (
            call.apply({0.5: "sqrt", -0.5: "rsqrt"}[known], x)
            if known in (0.5, -0.5)
            else build.apply("pow", x, y)
        )

    return mapped(call, power, base, exponent)


def _logistic(call: Call, numerator: Number, x: Expr) -> Expr:
    return call.apply("div", numerator, build.add(call.apply("exp", build.apply("neg", x)), 1))


def _ramp(x: Expr) -> Expr:
    raised = build.apply("maximum", build.add(x, 3), 0, mark=BLOCKS)
    return build.apply("minimum", raised, 6, mark=BLOCKS)


_UNARY: dict[str, Callable[[Call, Expr], Expr]] = {
    "reciprocal": lambda call, x: call.apply("div", 1.0, x),
    "relu": lambda call, x: build.apply("maximum", x, 0, mark=BLOCKS),
    "sigmoid": lambda call, x: _logistic(call, 1.0, x),
    "silu": lambda call, x: _logistic(call, x, x),
    "hardsigmoid": lambda call, x: call.apply("div", _ramp(x), 6),
    "hardswish": lambda call, x: call.apply("div", build.mul(x, _ramp(x)), 6),
    "log10": lambda call, x: build.mul(build.apply("log2", x), math.log10(2)),
}


@rule(" ".join(_UNARY))
def _unary(call: Call, x: Tensor) -> Tensor:
    return mapped(call, functools.partial(_UNARY[call.name], call), x)


@rule("xlogy")
def _xlogy(call: Call, a: Operand, b: Operand) -> Tensor:
    def xlogy(x: Expr, y: Expr) -> Expr:
        # A zero is special only where the logarithm is not finite: elsewhere it has a slope.
        wild = build.add(build.apply("le", y, 0), build.apply("eq", y, math.inf))
        zero = build.mul(build.apply("eq", x, 0), wild)
        return build.where(zero, 0, build.mul(x, build.apply("log", y)))

    return mapped(call, xlogy, a, b)


@rule("gelu")
def _gelu(call: Call, x: Tensor, approximate: str) -> Tensor:
    def gelu(v: Expr) -> Expr:
        if approximate == "tanh":
            cubic = build.add(v, build.product([v, v, v, number(0.044715, v.dtype)], v.dtype))
            # No coarse tanh: 1 + tanh cancels for negative inputs.
            step = build.apply("tanh", build.mul(cubic, math.sqrt(2 / math.pi)))
        else:
            step = build.apply("erf", build.mul(v, math.sqrt(0.5)))
        return build.mul(build.mul(v, 0.5), build.add(step, 1))

    return mapped(call, gelu, x)


@functools.cache
def _tie_mark(name: str, by_tensor: bool) -> str | None:
    """Who gets the gradient at a limit differs between releases, so PyTorch is asked."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        limit = x.detach() if by_tensor else 0.0
        (share,) = torch.autograd.grad(getattr(torch.ops.aten, name)(x, limit), x)
    return {0.0: BLOCKS, 1.0: PASSES}.get(share.item())


@rule("clamp clamp_min clamp_max hardtanh")
def _clamp(call: Call, x: Tensor, *limits: Operand | None) -> Tensor:
    ops = ("minimum",) if call.name == "clamp_max" else ("maximum", "minimum")
    mark = _tie_mark(call.name, any(isinstance(limit, Tensor) for limit in limits))

    def clamped(*at: Expr) -> Expr:
        value = read(x, at, call.dtype)
        for op, limit in zip(ops, limits, strict=False):
            if limit is not None:
                value = build.apply(op, value, _fill(limit, at, call.dtype), mark=mark)
        return value

    return call.define(clamped)


def _fill(value: Operand, at: tuple[Expr, ...], dtype: torch.dtype) -> Expr:
    """A value that is put into a tensor unchanged."""
    element = read(value, at, dtype)
    return (
        element if isinstance(value, Tensor) and value.dtype == dtype else exactly(element, dtype)
    )


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(call: Call, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return call.define(
        lambda *at: build.where(
            read(condition, at, torch.bool), _fill(a, at, call.dtype), _fill(b, at, call.dtype)
        )
    )


@rule("masked_fill")
def _masked_fill(call: Call, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return _where(call, mask, value, x)


@rule("fill_diagonal")
def _fill_diagonal(call: Call, x: Tensor, value: Number, wraps: bool) -> Tensor:
    if wraps or len(x.shape) != 2:
        raise Unsupported("a diagonal that wraps or is not a matrix's")
    return call.define(
        lambda *at: build.where(build.apply("eq", *at), _fill(value, at, x.dtype), read(x, at))
    )


@rule("tril triu")
def _triangle(call: Call, x: Tensor, diagonal: Number) -> Tensor:
    def masked(*at: Expr) -> Expr:
        keep = build.apply(
            "le" if call.name == "tril" else "ge", build.sub(at[-1], at[-2]), diagonal
        )
        return build.where(keep, read(x, at), 0)

    return call.define(masked)


@rule("_to_copy clone contiguous alias detach lift_fresh lift_fresh_copy")
@rule("convert_element_type copy_strided")
def convert(call: Call, x: Tensor, *_: object) -> Tensor:
    if x.dtype == call.dtype:
        return mapped(call, lambda value: value, x)
    if call.dtype.is_floating_point:
        return call.define(lambda *at: exactly(read(x, at), call.dtype))
    return _decisive(call, lambda value: value, x.dtype, x)


@rule("copy")
def _copy(call: Call, _: Tensor, source: Tensor, *__: object) -> Tensor:
    return convert(call, source)


_FILLED = {
    "zeros": 0,
    "zeros_like": 0,
    "new_zeros": 0,
    "zero": 0,
    "ones": 1,
    "ones_like": 1,
    "new_ones": 1,
}
_FILL_ARGUMENT = {"scalar_tensor": 0, "full": 1, "full_like": 1, "fill": 1, "new_full": 2}


@rule(" ".join([*_FILLED, *_FILL_ARGUMENT]))
def _constant(call: Call, *args: Any) -> Tensor:
    value = _FILLED[call.name] if call.name in _FILLED else args[_FILL_ARGUMENT[call.name]]
    return call.define(lambda *at: _fill(value, at, call.dtype))


@rule("arange")
def _arange(call: Call, *args: Any) -> Tensor:
    ends = args[:-4]  # the rest are the dtype, layout, device and pinning
    start, step = ends[0] if len(ends) > 1 else 0, ends[2] if len(ends) > 2 else 1
    whole = not any(number(x).dtype.is_floating_point for x in (start, step))
    if not whole and not call.dtype.is_floating_point:
        raise Unsupported("fractional steps of integers")
    if not whole and any(
        isinstance(x, Expr) or not float(x * 256).is_integer() for x in (start, step)
    ):
        raise Unsupported("eager computes such steps in float64")
    dtype = torch.int64 if whole else call.dtype
    return call.define(
        lambda i: exactly(
            build.add(build.mul(build.cast(i, dtype), number(step, dtype)), number(start, dtype)),
            call.dtype,
        )
    )


@rule("eye")
def _eye(call: Call, *_: object) -> Tensor:
    return call.define(lambda i, j: build.apply("eq", i, j))
