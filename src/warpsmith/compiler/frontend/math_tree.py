"""Parsed math. It is plain data, with indices as numbers, so that Dynamo can walk it."""

from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.compiler.frontend.math_text import Place

REDUCTIONS = ("sum", "max", "min", "mean", "argmax", "argmin")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# Functions that give a float for an integer.
REAL = (
    "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "tanh",
    "atan", "erf", "erfc", "sigmoid", "silu", "gelu", "gelu_tanh", "softplus", "logsigmoid",
)  # fmt: skip
ARITY = {
    **dict.fromkeys(REAL, 1),
    **dict.fromkeys(("abs", "floor", "ceil", "trunc", "round", "relu", "square", "sign"), 1),
    "isnan": 1,
    **dict.fromkeys(("maximum", "minimum", "pow", "fmod", "xor"), 2),
    "where": 3,
    "clamp": 3,
}
CASTS = {
    "float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32,
    "float64": torch.float64, "int32": torch.int32, "int64": torch.int64, "bool": torch.bool,
    "half": torch.float16, "float": torch.float32, "double": torch.float64,
    "int": torch.int64, "long": torch.int64,
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Term:
    """
    | op                | value             | args       |
    |-------------------|-------------------|------------|
    | number            | the number        |            |
    | index, size       | the index         |            |
    | read              | the name          | subscripts |
    | one of REDUCTIONS | the bound indices | the term   |
    | cast              | the dtype         | the term   |
    | the rest          |                   | operands   |
    """

    op: str
    args: tuple["Term", ...]
    value: Any
    place: Place
    serial: int
    free: tuple[int, ...]  # the indices that it varies with
    names: tuple[str, ...]  # what it reads
    depth: int
    count: int  # of its operations, with shared ones counted each time
    guards: tuple["Term", ...] = ()  # of a read: what the `where`s around it guarantee


@dataclass(frozen=True)
class Index:
    """One binding of a name. The same name on another line is another index."""

    name: str
    place: Place


@dataclass(frozen=True)
class Line:
    name: str
    indices: tuple[int, ...]
    term: Term
    place: Place


@dataclass(frozen=True)
class Range:
    """The indices that the text forces to be equally long, and what gives their length."""

    indices: tuple[int, ...]
    dims: tuple[tuple[str, int], ...]  # dimensions of inputs
    declared: tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Formula:
    text: str
    file: str
    lines: tuple[Line, ...]
    inputs: dict[str, Term]  # the first read of each, in order
    outputs: tuple[str, ...]
    reads: tuple[Term, ...]
    indices: tuple[Index, ...]
    ranges: tuple[Range, ...]
    range_of: tuple[int, ...]  # for each index
    shapes: dict[str, tuple[int, ...]]  # for each input and line, the range of each dimension

    def is_whole(self, read: Term, dim: int) -> bool:
        """Whether this subscript is a bare index that runs over its whole dimension."""
        subscript = read.args[dim]
        if subscript.op != "index":
            return False
        return self.range_of[subscript.value] == self.shapes[read.value][dim]
