"""How CUDA C++ spells each operation and type."""

import math
import struct

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.emit.triton_ops import integer_op, is_positive
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import COARSE, WINDOW, Expr

FLOATS = {torch.float32: "float", torch.bfloat16: "bf16", torch.float16: "f16"}
_TYPES = {**FLOATS, torch.bool: "bool", torch.int32: "int", torch.int64: "long long"}

_COMMON = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}",
    "lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}", "ne": "{0} != {1}",
    "maximum": "maximum<{type}>({0}, {1})", "minimum": "minimum<{type}>({0}, {1})",
    "where": "{0} ? {1} : {2}", "cast": "({type}){0}",
}  # fmt: skip
_INTEGER = {
    "abs": "{0} < 0 ? -{0} : {0}", "truncdiv": "{0} / {1}", "fmod": "{0} % {1}",
    "floordiv": "floor_divide<{type}>({0}, {1})", "mod": "floor_modulo<{type}>({0}, {1})",
    "muladd": "(int)((unsigned){0} * {1} + {2})", "xorshift": "{0} ^ ({0} >> 16 & 65535)",
}  # fmt: skip
_NAMED = "exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan tanh atan erf erfc floor ceil trunc"
_FLOAT = {
    **{name: f"{name}f({{0}})" for name in _NAMED.split()},
    "abs": "fabsf({0})", "div": "{0} / {1}", "nearest": "rintf({0})",
    "pow": "powf({0}, {1})", "fmod": "fmodf({0}, {1})",
}  # fmt: skip
_COARSE = {"div": "coarse_divide({0}, {1})", "exp": "coarse_exp({0})", "tanh": "coarse_tanh({0})"}


def type_name(dtype: torch.dtype) -> str:
    if dtype not in _TYPES:
        raise Unsupported(f"CUDA kernels are not generated for {dtype}")
    return _TYPES[dtype]


def literal(constant: Expr) -> str:
    if constant.dtype == torch.bool:
        return str(constant.value).lower()
    if not constant.dtype.is_floating_point:
        text = str(constant.value) if constant.value > -(2**63) else "-9223372036854775807 - 1"
    elif math.isfinite(value := build.representable(constant)):
        text = f"{value!r}f"
    else:
        text = f"__uint_as_float({struct.unpack('I', struct.pack('f', value))[0]:#x})"
    return f"({text})" if text.startswith("-") else text


def template(expr: Expr) -> str:
    """With a slot for each operand, and `type` for the result's."""
    op = expr.op
    if op == "round":
        return f"rounded<{type_name(expr.value)}>({{0}})"
    if op == "not":
        return "!{0}" if expr.dtype == torch.bool else "~{0}"
    if expr.args[-1].dtype.is_floating_point:
        if op == "maximum" and expr.value == WINDOW:
            return "peak({0}, {1})"
        if op == "div" and expr.value == COARSE and is_positive(expr.args[1]):
            return "over_positive({0}, {1})"
        found = (_COARSE.get(op) if expr.value == COARSE else None) or _FLOAT.get(op)
    else:
        found = _INTEGER.get(integer_op(expr))
    if found is None and op not in _COMMON:
        raise Unsupported(f"the cuda emitter has no `{op}` for {expr.dtype}")
    return found or _COMMON[op]
