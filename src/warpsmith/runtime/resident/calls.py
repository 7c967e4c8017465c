"""Which of PyTorch's calls may become tasks, and what about a call decides its operator.

A call's *signature* leaves out all that a task carries: addresses, sizes, the strides of tensors
with gaps, and numbers such as a factor. It keeps which sizes are equal, which are one, and the
order of each tensor's strides. Calls of one signature are therefore alike in whether PyTorch
accepts them, and in the dtypes and layouts of their results. `interceptor.cpp` does the same.
"""

import bisect
import enum
import functools
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from warpsmith.compiler.frontend import aten_elementwise, aten_reductions
from warpsmith.compiler.frontend.rules import RULES, Rule
from warpsmith.compiler.ir.nodes import DTYPES, FP8
from warpsmith.measure import trees
from warpsmith.runtime.resident.layout import MOST_DIMS, MOST_ELEMENTS
from warpsmith.runtime.resident.ring import address_of


class Kind(enum.IntEnum):
    OTHER = 0  # PyTorch runs it, after the tasks so far
    VIEW = 1  # it touches no element
    FRESH = 2
    IN_PLACE = 3


class Role(enum.IntEnum):
    FIXED = 0  # unless it is a tensor, its value is part of the signature
    NUMBER = 1  # if it is a number, the task carries it
    SIZES = 2


PLAIN_DTYPES = DTYPES - set(FP8)
# Whether a number overflows a type may depend on which of these it exceeds.
MAGNITUDES = 127, 255, 32767, 65504, 2**31 - 1, 9e18, 3.38e38, 3.4028234663852886e38, 1.797e308
MOST_SPAN = 2**31 - 1  # offsets have 32 bits

# Their results' sizes are among their operands', and their rules read nothing out of bounds.
_PRODUCTS = {"matmul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "linear"}
_NOT_TAKEN = {
    "arange", "eye", "fill_diagonal", "group_norm", "batch_norm", "nll_loss_forward",
    "nll_loss2d_forward", "lift_fresh_copy",
}  # fmt: skip
# PyTorch's decompositions of these have rules for every step, and build in no size.
DECOMPOSED = {
    "addcdiv", "addcmul", "elu", "elu_backward", "gelu_backward", "hardtanh_backward",
    "leaky_relu", "leaky_relu_backward", "lerp", "mish", "nan_to_num", "sigmoid_backward",
    "silu_backward", "softplus", "tanh_backward", "threshold", "threshold_backward",
    "_softmax_backward_data", "_log_softmax_backward_data",
}  # fmt: skip
NORMS = {"native_layer_norm", "_fused_rms_norm"}
_NUMBERS = {"self", "other", "alpha", "value", "min", "max", "fill_value", "s"}


@dataclass(frozen=True)
class Operation:
    func: Any
    name: str
    kind: Kind
    rule: Rule | None = None
    roles: tuple[Role, ...] = ()

    def values(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """In schema order, with defaults filled in."""
        rest = self._defaults[len(args) :]
        return [*args, *(kwargs.get(name, default) for name, default in rest)]

    @functools.cached_property
    def _defaults(self) -> list[tuple[str, Any]]:
        return [(a.name, a.default_value) for a in self.func._schema.arguments]


@functools.cache
def operation(func: Any) -> Operation:
    name, _, overload = func.__name__.partition(".")
    schema = func._schema
    if func.namespace != "aten" or any(a.is_out for a in schema.arguments):
        return Operation(func, name, Kind.OTHER)
    if func.is_view or name == "_unsafe_view":
        # One that is made of others, as `reshape` is, may copy.
        may_copy = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        return Operation(func, name, Kind.OTHER if may_copy else Kind.VIEW)
    name = name.removesuffix("_") if schema.is_mutable else name
    rule = RULES.get(f"{name}.{overload}") or RULES.get(name)
    module = rule.__module__ if rule and name not in _NOT_TAKEN else None
    if module == aten_elementwise.__name__:
        kind = Kind.IN_PLACE if schema.is_mutable else Kind.FRESH
    elif module == aten_reductions.__name__ or name in _PRODUCTS | DECOMPOSED | NORMS:
        kind = Kind.OTHER if schema.is_mutable else Kind.FRESH
    else:
        kind = Kind.OTHER
    return Operation(func, name, kind, rule, tuple(_role(name, a) for a in schema.arguments))


def _role(name: str, argument: Any) -> Role:
    if argument.name in ("size", "normalized_shape"):
        return Role.SIZES
    return Role.NUMBER if argument.name in _NUMBERS and name not in DECOMPOSED else Role.FIXED


def is_plain(x: object, device: torch.device) -> bool:
    if not isinstance(x, torch.Tensor) or not trees.is_plain(x):
        return False
    return x.device == device and x.dtype in PLAIN_DTYPES and not x._is_zerotensor()


def is_carried(role: Role, value: Any) -> bool:
    return role == Role.NUMBER and type(value) in (int, float)


def overlaps_unsafely(written: torch.Tensor, other: torch.Tensor) -> bool:
    """The very same view is safe: a thread reads an element before it writes it."""
    a, b = address_of(written), address_of(other)
    if (
        a >= b + trees.span(other) * other.itemsize
        or b >= a + trees.span(written) * written.itemsize
    ):
        return False
    if written.dtype != other.dtype:
        return True
    steps = (stride for x in (written, other) for n, stride in zip(x.shape, x.stride()) if n > 1)
    if (step := math.gcd(*steps) * written.itemsize) and (a - b) % step:
        return False  # they interleave, as two columns do
    return not (a == b and written.shape == other.shape and written.stride() == other.stride())


@dataclass
class Described:
    """A task's words are `words`, then `sizes`, then the addresses of its fresh results."""

    signature: list[Any] = field(default_factory=list)
    words: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # those above one, each once
    tensors: list[torch.Tensor] = field(default_factory=list)

    def size_number(self, size: int) -> int:
        """Its place in `sizes`, or -1 for a size of one."""
        if size == 1:
            return -1
        if size not in self.sizes:
            self.sizes.append(size)
        return self.sizes.index(size)

    def add_tensor(self, x: torch.Tensor) -> None:
        shape, strides = x.shape, x.stride()
        dense, rising = trees.is_dense(shape, strides), sorted(strides)
        order = (rising.index(stride) if stride else -1 for stride in strides)
        self.signature.append((x.dtype, dense, *map(self.size_number, shape), *order))
        self.words += [address_of(x), *(() if dense else strides)]
        self.tensors.append(x)

    def add_number(self, value: float) -> None:
        magnitude = bisect.bisect_left(MAGNITUDES, abs(value)) if value == value else -1
        self.signature.append((type(value), value < 0, magnitude))
        bits = struct.unpack("q", struct.pack("d", value))[0] if type(value) is float else value
        self.words.append(int(bits))


def describe(op: Operation, values: Sequence[Any], device: torch.device) -> Described | None:
    """None if the call is PyTorch's, whatever its operation."""
    found = Described([op.func, torch.get_default_dtype()])
    for role, value in zip(op.roles, values, strict=True):
        if isinstance(value, torch.Tensor):
            if not is_plain(value, device) or not 0 < value.numel() <= MOST_ELEMENTS:
                return None
            if value.dim() > MOST_DIMS or trees.span(value) > MOST_SPAN or not address_of(value):
                return None
            found.add_tensor(value)
        elif is_carried(role, value):
            if type(value) is int and not -(2**63) <= value < 2**63:
                return None
            found.add_number(value)
        elif role == Role.SIZES:
            if len(value) > MOST_DIMS or not all(0 < n <= MOST_ELEMENTS for n in value):
                return None
            found.signature.append(tuple(map(found.size_number, value)))
        else:
            found.signature.append(repr(value))  # it tells 1 from 1.0 and True
    if op.kind == Kind.IN_PLACE and (
        not isinstance(values[0], torch.Tensor)
        or any(overlaps_unsafely(values[0], x) for x in found.tensors[1:])
    ):
        return None
    return found
