"""The expression IR: immutable, interned nodes, so equal structure means the same object.

| op        | args               | value                                   |
|-----------|--------------------|-----------------------------------------|
| const     |                    | a Python number                         |
| size      |                    | the name of a run-time integer          |
| opaque    | a size             | (hides it from simplification)          |
| axis      | extent             | a name; ranges over `0 .. extent - 1`   |
| load      | indices            | a `Tensor`                              |
| reduce    | axis, term         | (kind, operands' rounding or a mark)    |
| the rest  | operands (`ops.py`)| a dtype for `round`, else a mark or None |

Floats are float32 or float64: a load widens a narrower element, a store narrows it, and only
`round` rounds in between. A load out of bounds gives zero or some element, and never faults.
Build nodes through `build.py`, which keeps them in normal form.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

INDEX = torch.int64
HALVES = (torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)  # read and copied, never rounded to
DTYPES = {
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    *HALVES, torch.float32, torch.float64, *FP8,
}  # fmt: skip
# Marks an operation whose result eager rounds to bfloat16, so a faster, looser form will do.
COARSE = "coarse"
# These marks say what the derivative is where there is none, and leave the value alone.
PASSES = "passes"  # on `maximum` or `minimum`: a tie is the first operand's, as in `clamp`
BLOCKS = "blocks"  # it is the second's, as in `relu`; unmarked, each gets half
FLAT = "flat"  # on `sqrt` or `pow`: no slope where the result is zero, as in a norm
FIRST = "first"  # on a reduction: ties are the first one's; unmarked, they share
POOLED = "pooled"  # it continues the reduction that it reads, so all their ties share alike
# These say what a reduction is for, which its schedules build on. They too leave the value alone.
WINDOW = "window"  # it pools a window, whose dimensions its axis runs over in row-major order
CONVOLUTION = "convolution"  # a dense one: its term is an input's element times a packed weight's
CONVOLUTION_TF32 = "convolution in TF32"  # the same, of operands that TF32 holds exactly
CONVOLUTION_EXACT = "convolution without TF32"  # the same, whatever the setting allows
CONVOLUTIONS = (CONVOLUTION, CONVOLUTION_TF32, CONVOLUTION_EXACT)
PREFIX = "prefix"  # its term is `where(axis <= i, x, identity)` for an axis `i` of the result


@dataclass(frozen=True)
class Tensor:
    """A named array: an input, or the result of a definition."""

    name: str
    shape: tuple[Expr, ...]
    dtype: torch.dtype


class Expr:
    """One node. `axes` are its free axes; `reads` says whether it depends on any tensor."""

    __slots__ = ("__weakref__", "args", "axes", "dtype", "op", "reads", "serial", "value")
    op: str
    args: tuple[Expr, ...]
    dtype: torch.dtype
    value: Any
    axes: frozenset[Expr]
    reads: bool
    serial: int

    def __hash__(self) -> int:
        return self.serial

    def __deepcopy__(self, memo: object) -> Expr:
        return self

    def __repr__(self) -> str:
        return f"{self.op}<{self.value}>" if self.value is not None else self.op

    @property
    def on_host(self) -> bool:
        """True if the value follows from sizes alone."""
        return not self.axes and not self.reads

    @property
    def extent(self) -> Expr:
        assert self.op == "axis"
        return self.args[0]


_interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()
_serials = itertools.count()
BINDERS = ("reduce", "across", "dot")  # their first argument is the axis that they sum away


def node(op: str, args: tuple[Expr, ...], dtype: torch.dtype, value: Any = None) -> Expr:
    # Constants go by their text, which tells 0.0 from -0.0 and makes NaN equal itself.
    key = (op, args, dtype, repr(value) if op == "const" else value)
    found = _interned.get(key)
    if found is not None:
        return found
    made = Expr()
    made.op, made.args, made.dtype, made.value = op, args, dtype, value
    made.serial = next(_serials)
    made.axes = frozenset().union(*(arg.axes for arg in args))
    if op == "axis":
        made.axes = frozenset((made,))
    elif op in BINDERS:
        made.axes -= {args[0]}
    made.reads = op in ("load", "var", *BINDERS) or any(arg.reads for arg in args)
    return _interned.setdefault(key, made)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES or dtype in FP8 else dtype


def postorder(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each node once, operands first. A node that `enter` refuses is listed without operands."""
    seen: set[Expr] = set()
    order: list[Expr] = []
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            order.append(expr)
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            if enter is None or enter(expr):
                stack.extend((arg, False) for arg in reversed(expr.args))
    return order


def find(roots: Iterable[Expr], *ops: str) -> list[Expr]:
    return [expr for expr in postorder(roots) if expr.op in ops]
