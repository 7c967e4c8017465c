"""An operation's arguments as shapes and numbers, from tensors or from a trace's text."""

import json
import math
from dataclasses import dataclass
from typing import Any

# Each dtype's size, and what the profiler calls it. The order is that of promotion.
DTYPES = {
    "bool": (1, "bool"),
    "uint8": (1, "unsigned char"),
    "int8": (1, "signed char"),
    "int16": (2, "short int", "short"),
    "int32": (4, "int"),
    "int64": (8, "long int", "long"),
    "float8_e4m3fn": (1, "c10::Float8_e4m3fn"),
    "float8_e5m2": (1, "c10::Float8_e5m2"),
    "float16": (2, "c10::Half"),
    "bfloat16": (2, "c10::BFloat16"),
    "float32": (4, "float"),
    "float64": (8, "double"),
    "complex64": (8, "c10::complex<float>"),
    "complex128": (16, "c10::complex<double>"),
}
_RECORDED = {name: dtype for dtype, (_, *names) in DTYPES.items() for name in names}
_MOST_ELEMENTS = 2**63


def itemsize(dtype: str) -> int:
    return int(DTYPES[dtype][0])


@dataclass(frozen=True)
class Operand:
    """A tensor without its values. Two with the same `identity` are one tensor."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None
    identity: int | None = None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @property
    def full_bytes(self) -> int:
        """Of a new tensor of this shape."""
        return self.elements * self.itemsize

    @property
    def bytes(self) -> int:
        """Of its distinct elements: a broadcast, or windows that overlap, repeat some."""
        if self.strides is None or not self.elements:
            return self.full_bytes
        steps = list(zip(self.shape, self.strides))
        reached = math.prod(size for size, step in steps if step)
        return min(reached, 1 + sum((size - 1) * abs(step) for size, step in steps)) * self.itemsize

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) or "1"


def of_value(value: Any) -> Any:
    """A real, fake or meta tensor as an operand, lists likewise, and anything else as it is."""
    if isinstance(value, list | tuple):
        return [of_value(item) for item in value]
    if not hasattr(value, "is_sparse"):
        return value
    strides = tuple(value.stride()) if str(value.layout) == "torch.strided" else None
    return Operand(tuple(value.shape), str(value.dtype).removeprefix("torch."), strides, id(value))


def of_recorded(dims: Any, types: Any, strides: Any, values: Any) -> list[Any]:
    """From the lists that `record_shapes` writes. What they leave out or garble is None."""
    if not isinstance(dims, list) or not isinstance(types, list):
        return []
    strides, values = (
        given if isinstance(given, list) and len(given) == len(dims) else [None] * len(dims)
        for given in (strides, values)
    )
    return [_argument(*each) for each in zip(dims, types, strides, values)]


def tensors(arguments: Any) -> list[Operand]:
    if isinstance(arguments, Operand):
        return [arguments]
    nested = arguments if isinstance(arguments, list | tuple) else ()
    return [found for argument in nested for found in tensors(argument)]


def _argument(shape: Any, kind: Any, strides: Any, value: Any) -> Any:
    if isinstance(kind, str) and kind in _RECORDED:
        if not _integers(shape) or min(shape, default=0) < 0 or math.prod(shape) > _MOST_ELEMENTS:
            return None
        known = _integers(strides) and len(strides) == len(shape)
        return Operand(tuple(shape), _RECORDED[kind], tuple(strides) if known else None)
    try:
        parsed = json.loads(value.lower().rstrip("."))
    except (AttributeError, ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, int | float) or _integers(parsed) else None


def _integers(value: Any) -> bool:
    return isinstance(value, list) and len(value) <= 64 and all(isinstance(n, int) for n in value)
