"""The elementwise operations. A new one has a row here, in each GPU emitter and in `SLOPES`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Op:
    """`torch` is the meaning: the evaluator runs it and the `torch` emitter prints it."""

    arity: int
    torch: str
    predicate: bool = False


def _named(arity: int, names: str) -> dict[str, Op]:
    slots = ", ".join(f"{{{n}}}" for n in range(arity))
    return {name: Op(arity, f"torch.{name}({slots})") for name in names.split()}


OPS: dict[str, Op] = {
    "add": Op(2, "{0} + {1}"),
    "sub": Op(2, "{0} - {1}"),
    "mul": Op(2, "{0} * {1}"),
    "div": Op(2, "{0} / {1}"),
    "neg": Op(1, "-{0}"),
    "floordiv": Op(2, "{0} // {1}"),
    "mod": Op(2, "{0} % {1}"),
    "truncdiv": Op(2, "torch.div({0}, {1}, rounding_mode='trunc')"),
    "nearest": Op(1, "torch.round({0})"),
    "and": Op(2, "{0} & {1}"),
    "or": Op(2, "{0} | {1}"),
    "xor": Op(2, "{0} ^ {1}"),
    "not": Op(1, "~{0}"),
    # The two steps of a hash, on int32. Sums and products wrap around.
    "muladd": Op(3, "{0} * {1} + {2}"),
    "xorshift": Op(1, "{0} ^ ({0} >> 16 & 65535)"),
    # To the nearest number with ten bits of fraction. A NaN's bits could carry over into its sign.
    "tf32": Op(
        1,
        "({0}.float().view(torch.int32) + 4096 & -8192).view(torch.float32)"
        ".where({0} == {0}, torch.nan)",
    ),
    "lt": Op(2, "{0} < {1}", predicate=True),
    "le": Op(2, "{0} <= {1}", predicate=True),
    "eq": Op(2, "{0} == {1}", predicate=True),
    "ne": Op(2, "{0} != {1}", predicate=True),
    **_named(1, "abs exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan tanh atan erf erfc"),
    **_named(1, "floor ceil trunc"),
    **_named(2, "maximum minimum pow fmod"),
    **_named(3, "where"),
}

DIVISIONS = ("floordiv", "mod", "truncdiv", "fmod")
COMBINE = {"sum": "add", "max": "maximum", "min": "minimum", "prod": "mul"}  # only scans multiply


@functools.cache
def meaning(op: str) -> Callable[..., torch.Tensor]:
    names = "abc"[: OPS[op].arity]
    # The text comes from the table above, never from a user.
    return eval(f"lambda {', '.join(names)}: {OPS[op].torch.format(*names)}", {"torch": torch})


def identity(kind: str, dtype: torch.dtype) -> bool | int | float:
    """The value that a reduction of this kind ignores."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype == torch.bool:
        return kind == "min"
    if dtype.is_floating_point:
        return float("inf") if kind == "min" else float("-inf")
    return torch.iinfo(dtype).max if kind == "min" else torch.iinfo(dtype).min
