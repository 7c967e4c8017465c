"""Elementwise math on IR nodes, with PyTorch's rules for the type of a result."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from warpsmith.compiler.frontend.math_tree import COMPARISONS, REAL, Term
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import BLOCKS, HALVES, Expr
from warpsmith.compiler.ir.printer import dtype_name

# In a mixed operation, the highest of these within a category decides the dtype.
NUMBER, SCALAR, ARRAY = range(3)
MOST_SQUARINGS = 16

Apply = Callable[..., Expr]


class Value(NamedTuple):
    expr: Expr
    dtype: torch.dtype  # what eager PyTorch would give; `expr` may be wider
    rank: int


def promote(values: Sequence[Value]) -> torch.dtype:
    def category(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype != torch.bool)

    highest = max((category(value.dtype), value.rank) for value in values)
    deciding = [value.dtype for value in values if (category(value.dtype), value.rank) == highest]
    return functools.reduce(torch.promote_types, deciding)


def _sigmoid(f: Apply, x: Expr) -> Expr:
    return f("div", 1, f("add", f("exp", f("neg", x)), 1))


def _softplus(f: Apply, x: Expr) -> Expr:
    return f("add", f("maximum", x, 0), f("log1p", f("exp", f("neg", f("abs", x)))))


def _gelu(f: Apply, x: Expr) -> Expr:
    return f("mul", f("mul", x, 0.5), f("add", f("erf", f("mul", x, math.sqrt(0.5))), 1))


def _gelu_tanh(f: Apply, x: Expr) -> Expr:
    cubic = f("add", x, f("mul", f("mul", f("mul", x, x), x), 0.044715))
    step = f("add", f("tanh", f("mul", cubic, math.sqrt(2 / math.pi))), 1)
    return f("mul", f("mul", x, 0.5), step)


def _sign(f: Apply, x: Expr) -> Expr:
    return f("sub", build.cast(f("gt", x, 0), x.dtype), build.cast(f("lt", x, 0), x.dtype))


_COMPOSED: dict[str, Callable[..., Expr]] = {
    "sigmoid": _sigmoid,
    "silu": lambda f, x: f("mul", x, _sigmoid(f, x)),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "softplus": _softplus,
    "logsigmoid": lambda f, x: f("neg", _softplus(f, f("neg", x))),
    "relu": lambda f, x: f("maximum", x, 0, mark=BLOCKS),
    "square": lambda f, x: f("mul", x, x),
    "sign": _sign,
    "isnan": lambda f, x: f("ne", x, x),
    "clamp": lambda f, x, low, high: f("minimum", f("maximum", x, low), high),
}
_RENAMED = {"bitand": "and", "bitor": "or", "invert": "not", "round": "nearest"}
_BITWISE = ("bitand", "bitor", "invert", "xor")
_FOR_BOOLEANS = (*_BITWISE, *COMPARISONS, "add", "mul", "maximum", "minimum", "where", "isnan")


def is_small_power(term: Term) -> bool:
    """Whether this `**` has a written exponent for which it is a few multiplications."""
    exponent = term.args[1].value if term.args[1].op == "number" else None
    return isinstance(exponent, int) and exponent <= MOST_SQUARINGS


def elementwise(term: Term, values: Sequence[Value], real: torch.dtype) -> Value:
    """`real` is the precision for arithmetic on Python floats that the device reads."""
    op, rank = term.op, max(value.rank for value in values)
    if op == "cast":
        convert = build.rounded if term.value in HALVES else build.cast
        return Value(convert(values[0].expr, term.value), term.value, max(rank, SCALAR))
    if op in ("and", "or", "not"):
        truths = [build.cast(value.expr, torch.bool) for value in values]
        return Value(build.apply(op, *truths), torch.bool, rank)
    condition = []
    if op == "where":
        if values[0].dtype != torch.bool:
            raise term.args[0].place.error(
                f"the condition is {dtype_name(values[0].dtype)}, not bool",
                "compare it with something, as in X[i] != 0",
            )
        condition, values = [values[0].expr], values[1:]
    dtype = _dtype(term, values)
    wide = dtype
    if rank == NUMBER and dtype.is_floating_point:
        # As in Python. The host evaluates these, so the kernel itself needs no float64.
        operands = [*condition, *(value.expr for value in values)]
        wide = torch.float64 if all(operand.on_host for operand in operands) else real
    args = [build.cast(value.expr, wide) for value in values]
    if op in COMPARISONS and dtype in HALVES:  # eager narrows a number before comparing with it
        args = [build.rounded(a, dtype) if v.rank == NUMBER else a for a, v in zip(args, values)]
    apply = functools.partial(build.apply, coarse=dtype == torch.bfloat16)
    if op in _COMPOSED:
        expr = _COMPOSED[op](apply, *args)
    elif op == "pow":
        expr = _power(apply, *args)
    elif op == "div" and dtype in HALVES and args[1].on_host:
        expr = apply("mul", args[0], build.div(1, args[1]))
    elif op in ("floor", "ceil", "trunc", "round") and not dtype.is_floating_point:
        expr = args[0]
    else:
        expr = apply(_RENAMED.get(op, op), *condition, *args)
    return Value(expr, torch.bool if op in (*COMPARISONS, "isnan") else dtype, rank)


def _dtype(term: Term, values: Sequence[Value]) -> torch.dtype:
    """The dtype that the operands are converted to."""
    op, dtype = term.op, promote(values)
    if dtype.is_floating_point:
        if op in _BITWISE:
            raise term.place.error(
                f"&, |, ~ and xor need booleans or integers, not {dtype_name(dtype)}",
                "compare first, as in (X[i] > 0) & M[i]",
            )
        return dtype
    numbers = all(value.rank == NUMBER for value in values)
    if op in (*REAL, "div") or (op == "pow" and numbers and not is_small_power(term)):
        return torch.float32
    if dtype == torch.bool and op not in _FOR_BOOLEANS:
        raise term.place.error(
            "this arithmetic is not defined on booleans", "use 'not', or convert with int(...)"
        )
    if op == "pow" and values[1].expr.op == "const" and values[1].expr.value < 0:
        raise term.place.error("an integer to a negative power", "convert it with float(...)")
    return dtype


def _power(apply: Apply, base: Expr, exponent: Expr) -> Expr:
    power = exponent.value if exponent.op == "const" else None
    if power in (0.5, -0.5):
        return apply("sqrt" if power == 0.5 else "rsqrt", base)
    if power is None or power not in range(-2, MOST_SQUARINGS + 1):
        return apply("pow", base, exponent)
    result = build.const(1, base.dtype)
    for bit in f"{abs(int(power)):b}":
        result = apply("mul", result, result)
        if bit == "1":
            result = apply("mul", result, base)
    return apply("div", 1, result) if power < 0 else result
