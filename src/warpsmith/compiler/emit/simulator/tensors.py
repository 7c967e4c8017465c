"""Values in registers, with Triton's operators."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np

from warpsmith.compiler.emit.simulator import dtypes
from warpsmith.compiler.emit.simulator.dtypes import DType, PointerType, float32, int1
from warpsmith.compiler.emit.simulator.scheduler import require


class Tensor:
    """For pointers, `data` holds offsets in bytes into `memory`, which is a whole storage."""

    def __init__(self, data: Any, dtype: Any, memory: Any = None):
        self.data, self.dtype, self.memory = np.asarray(data), dtype, memory

    def __repr__(self) -> str:
        return f"{self.dtype}({self.data})"

    @property
    def shape(self) -> list[int]:
        return list(self.data.shape)

    @property
    def type(self) -> Any:
        return types.SimpleNamespace(shape=self.shape, element_ty=self.dtype, layout=None)

    def _moved(self, data: Any) -> "Tensor":
        return Tensor(data, self.dtype, self.memory)

    def __bool__(self) -> bool:
        require(self.data.size == 1, f"a condition must be a scalar, not of shape {self.shape}")
        return bool(self.data.item())

    def __index__(self) -> int:
        require(self.data.size == 1 and self.dtype.is_int(), "expected a scalar integer")
        return int(self.data.item())

    def __getitem__(self, key: Any) -> "Tensor":
        parts = key if isinstance(key, tuple) else (key,)
        require(all(p in (None, slice(None)) for p in parts), "a tensor's index is `:` or None")
        return self._moved(self.data[key])

    def __neg__(self) -> "Tensor":
        return binary(np.subtract, 0, self)

    def __invert__(self) -> "Tensor":
        return self._moved(~self.data)

    def to(self, dtype: Any, fp_downcast_rounding: Any = None, bitcast: bool = False) -> "Tensor":
        require(fp_downcast_rounding in (None, "rtne"), "only rounding to nearest is simulated")
        if dtype == self.dtype:
            return self
        if isinstance(dtype, PointerType) or self.memory is not None:
            both = isinstance(dtype, PointerType) and self.memory is not None
            require(both, "casts between pointers and integers are not simulated")
            return Tensor(self.data, dtype, self.memory)
        if not bitcast:
            return Tensor(dtype.convert(self.data), dtype)
        same = dtype.primitive_bitwidth == self.dtype.primitive_bitwidth
        require(same, f"cannot bitcast {self.dtype} to {dtype}")
        return Tensor(dtype.decode(self.dtype.encode(self.data)), dtype)

    cast = to

    def reshape(self, *shape: Any, can_reorder: bool = False) -> "Tensor":
        return self._moved(self.data.reshape(*shape))

    def permute(self, *dims: Any) -> "Tensor":
        return self._moved(self.data.transpose(*dims))

    def broadcast_to(self, *shape: Any) -> "Tensor":
        return self._moved(np.broadcast_to(self.data, np.ravel(shape).astype(int).tolist()))


def to_tensor(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    dtype = dtypes.of_number(x)
    return Tensor(np.asarray(x, dtype.held), dtype)


def unify(a: Any, b: Any, divides: bool = False) -> tuple[np.ndarray, np.ndarray, DType]:
    """Both in their common type. A Python number takes the tensor's, unless of a higher kind."""
    x, y = to_tensor(a), to_tensor(b)
    require(x.memory is None and y.memory is None, "pointers can only be offset")
    weak, strong = (y, x) if x is a else (x, y)
    if (x is a) != (y is b) and dtypes.kind(weak.dtype) <= dtypes.kind(strong.dtype):
        dtype = strong.dtype
    else:
        dtype = dtypes.promote(x.dtype, y.dtype)
    if divides and dtype in (dtypes.float16, dtypes.bfloat16):
        dtype = float32
    first, second = (
        # NumPy refuses a Python integer that is out of range, as Triton does.
        v.to(dtype).data if isinstance(v, Tensor) else dtype.convert(np.asarray(v, dtype.held))
        for v in (a, b)
    )
    return first, second, dtype


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    require(a.dtype.kind in "iu", "// takes integers")
    return (a - np.fmod(a, b)) // b


def binary(op: Callable[..., Any], a: Any, b: Any) -> Tensor:
    if op is np.add and getattr(b, "memory", None) is not None:
        a, b = b, a
    if op in (np.add, np.subtract) and getattr(a, "memory", None) is not None:
        steps = to_tensor(b)
        require(steps.memory is None and steps.dtype.is_int(), "a pointer moves by an integer")
        return a._moved(op(a.data, steps.data.astype(np.int64) * a.dtype.element_ty.itemsize))
    x, y, dtype = unify(a, b, divides=op in (np.divide, np.fmod))
    if op is np.divide and dtype.is_int():
        x, y, dtype = float32.convert(x), float32.convert(y), float32
    if dtype is int1 and op in (np.add, np.subtract):
        op = np.bitwise_xor  # one bit wraps
    return Tensor(dtype.convert(op(x, y)), dtype)


def _comparison(op: Callable[..., Any]) -> Callable[[Tensor, Any], Tensor]:
    return lambda a, b: Tensor(op(*unify(a, to_tensor(b))[:2]), int1)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
    "floordiv": _quotient, "mod": np.fmod, "lshift": np.left_shift, "rshift": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip
for _name, _op in _OPERATORS.items():
    setattr(Tensor, f"__{_name}__", lambda a, b, op=_op: binary(op, a, b))
    setattr(Tensor, f"__r{_name}__", lambda a, b, op=_op: binary(op, b, a))
for _name, _op in _COMPARISONS.items():
    setattr(Tensor, f"__{_name}__", _comparison(_op))
