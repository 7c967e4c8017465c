"""How Triton spells each operation and type."""

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.emit.libraries import parts_of
from warpsmith.compiler.ir import index
from warpsmith.compiler.ir.nodes import COARSE, FP8, Expr
from warpsmith.measure.devices import Device

FIRST_WITH_FP8 = 89
_TYPES = {
    torch.bool: "int1", torch.uint8: "uint8", torch.int8: "int8", torch.int16: "int16",
    torch.int32: "int32", torch.int64: "int64",
    torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32",
    torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5",
}  # fmt: skip

_COMMON = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}",
    "lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}", "ne": "{0} != {1}",
    "abs": "tl.abs({0})", "where": "tl.where({0}, {1}, {2})",
}  # fmt: skip
_INTEGER = {
    "neg": "-{0}", "maximum": "tl.maximum({0}, {1})", "minimum": "tl.minimum({0}, {1})",
    "truncdiv": "{0} // {1}", "fmod": "{0} % {1}",
    "floordiv": "floor_divide({0}, {1})", "mod": "remainder({0}, {1})",
    "muladd": "{0} * {1} + {2}", "xorshift": "{0} ^ ({0} >> 16 & 65535)",
}  # fmt: skip
_LIBDEVICE = "exp expm1 log log2 log1p rsqrt sin cos tan tanh atan erf erfc floor ceil trunc"
_FLOAT = {
    **{name: f"libdevice.{name}({{0}})" for name in _LIBDEVICE.split()},
    "neg": "negate({0})", "div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})",
    "maximum": "maximum({0}, {1})", "minimum": "minimum({0}, {1})",
    "exp2": "tl.exp2({0})", "nearest": "libdevice.rint({0})",
    "pow": "libdevice.pow({0}, {1})", "fmod": "libdevice.fmod({0}, {1})",
    "floordiv": "float_floor_divide({0}, {1})", "mod": "float_remainder({0}, {1})",
    "truncdiv": "libdevice.trunc(tl.div_rn({0}, {1}))", "tf32": "nearest_tf32({0})",
}  # fmt: skip
_COARSE = {"div": "{0} / {1}", "exp": "fast_exp({0})", "sqrt": "tl.sqrt({0})"}


def type_name(dtype: torch.dtype) -> str:
    if dtype not in _TYPES:
        raise Unsupported(f"Triton kernels are not generated for {dtype}")
    return f"tl.{_TYPES[dtype]}"


def check_readable(dtype: torch.dtype, device: Device) -> None:
    type_name(dtype)
    if dtype in FP8 and device.capability < FIRST_WITH_FP8:
        raise Unsupported(f"Triton kernels read {dtype} only on NVIDIA GPUs from sm_89 on")


def narrowed(tile: str, dtype: torch.dtype) -> str:
    """A tile in the type that it is stored in."""
    if dtype == torch.float8_e5m2:
        return f"to_e5m2({tile})"
    return f"tl.cast({tile}, {type_name(dtype)})"


def template(expr: Expr, device: Device) -> str:
    op, first = expr.op, expr.args[0]
    if op == "not" and expr.dtype == torch.uint8:
        return "{0} ^ 255"  # Triton's interpreter cannot invert an unsigned integer
    if expr.args[-1].dtype.is_floating_point:
        if op == "tanh" and expr.value == COARSE and device.capability >= 75:
            return "coarse_tanh({0})"
        if op == "div" and expr.value == COARSE and is_positive(expr.args[1]):
            return "over_positive({0}, {1})"
        # The fast exponential's error is that of rounding its argument once more.
        rounded = op == "exp" and _is_rounded(first)
        found = _COARSE.get(op) if expr.value == COARSE or rounded else None
        found = found or _FLOAT.get(op)
    else:
        found = _INTEGER.get(integer_op(expr))
    if found is None and op not in _COMMON:
        raise Unsupported(f"Triton has no `{op}` for {expr.dtype}")
    return found or _COMMON[op]


def integer_op(expr: Expr) -> str:
    """Where no operand is negative, the hardware's truncating division will do."""
    signless = all(index.is_index(x) and index.nonnegative(index.poly(x)) for x in expr.args)
    return {"floordiv": "truncdiv", "mod": "fmod"}.get(expr.op, expr.op) if signless else expr.op


def is_positive(expr: Expr) -> bool:
    """True for a sigmoid's denominator, which is one or more."""
    terms = expr.args if expr.op == "add" else (expr, expr)
    return terms[0].op == "exp" and terms[1].op == "const" and terms[1].value >= 1


def _is_rounded(expr: Expr) -> bool:
    if expr.op == "neg":
        return _is_rounded(expr.args[0])
    return expr.op in ("add", "across", "dot") and not any(arg.op == "const" for arg in expr.args)


def helpers_for(body: str) -> list[str]:
    """The text of the library functions that `body` mentions."""
    return parts_of(f"{__package__}.triton_library", body)
