"""The synchronous part of the language: arithmetic, reductions and global memory."""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from warpsmith.compiler.emit.simulator import dtypes
from warpsmith.compiler.emit.simulator.dtypes import DType, PointerType, float32, int32
from warpsmith.compiler.emit.simulator.scheduler import current, require
from warpsmith.compiler.emit.simulator.tensors import Tensor, binary, to_tensor, unify

PropagateNan = enum.Enum("PropagateNan", "NONE ALL")
_HINTS = {"cache_modifier", "eviction_policy", "volatile", "sem", "scope"}


def storage_of(tensor: torch.Tensor) -> np.ndarray:
    require(tensor.device.type == "cpu", f"the simulator takes CPU tensors, not {tensor.device}")
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def pointer_to(tensor: torch.Tensor) -> Tensor:
    offset = np.int64(int(tensor.storage_offset()) * tensor.itemsize)
    return Tensor(offset, PointerType(dtypes.FROM_TORCH[tensor.dtype]), storage_of(tensor))


def locate(pointer: Tensor, mask: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The storage as elements, the positions in it of the lanes that are on, and those lanes."""
    require(pointer.memory is not None, f"expected a pointer, not {pointer.dtype}")
    dtype, mask = pointer.dtype.element_ty, to_tensor(True if mask is None else mask)
    require(mask.dtype is dtypes.int1, f"a mask must be boolean, not {mask.dtype}")
    offsets, on = np.broadcast_arrays(pointer.data, mask.data)
    at, rest = np.divmod(offsets[on], dtype.itemsize)
    count = len(pointer.memory) // dtype.itemsize
    require(not rest.any(), f"misaligned access to {dtype}")
    outside = at[(at < 0) | (at >= count)]
    require(not outside.size, f"out of bounds: element {outside[:1].sum()} of a storage of {count}")
    return pointer.memory[: count * dtype.itemsize].view(dtype.bits), at, on


def _ignore(hints: dict[str, Any]) -> None:
    require(hints.keys() <= _HINTS, f"unknown keywords: {sorted(hints.keys() - _HINTS)}")


def _lanes(value: Any, dtype: DType, shape: Sequence[int]) -> np.ndarray:
    return np.broadcast_to(to_tensor(value).to(dtype).data, shape)


def load(pointer: Tensor, mask: Any = None, other: Any = None, **hints: Any) -> Tensor:
    _ignore(hints)
    cells, at, on = locate(pointer, mask)
    dtype = pointer.dtype.element_ty
    undefined = dtype.decode(np.full(on.shape, np.iinfo(dtype.bits).max, dtype.bits))
    values = np.array(undefined if other is None else _lanes(other, dtype, on.shape))
    values[on] = dtype.decode(cells[at])
    return Tensor(values, dtype)


def store(pointer: Tensor, value: Any, mask: Any = None, **hints: Any) -> None:
    _ignore(hints)
    cells, at, on = locate(pointer, mask)
    dtype = pointer.dtype.element_ty
    cells[at] = dtype.encode(_lanes(value, dtype, on.shape)[on])


def _atomic(op: Callable[..., Any]) -> Callable[..., Tensor]:
    def atomic(pointer: Tensor, val: Any, mask: Any = None, **hints: Any) -> Tensor:
        _ignore(hints)
        current().pause()
        current().program.atomics += 1
        cells, at, on = locate(pointer, mask)
        dtype = pointer.dtype.element_ty
        before, olds = np.zeros(on.shape, dtype.held), []
        for i, value in zip(at, _lanes(val, dtype, on.shape)[on]):
            olds.append(dtype.decode(cells[i]))
            cells[i] = dtype.encode(dtype.convert(op(olds[-1], value)))
        before[on] = olds
        return Tensor(before, dtype)

    return atomic


def _block(shape: Sequence[int]) -> list[int]:
    sizes = [int(n) for n in shape]
    require(all(n.bit_count() == 1 for n in sizes), f"{sizes} are not all powers of two")
    return sizes


def arange(start: int, end: int, layout: object = None) -> Tensor:
    _block([end - start])
    return Tensor(np.arange(int(start), int(end), dtype=np.int32), int32)


def full(shape: Sequence[int], value: Any, dtype: DType, layout: object = None) -> Tensor:
    data = value.data if isinstance(value, Tensor) else value
    return Tensor(np.broadcast_to(dtype.convert(data), _block(shape)), dtype)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    x, y, dtype = unify(x, y)
    return Tensor(np.where(to_tensor(condition).data, x, y), dtype)


def _extreme(propagating: np.ufunc, ignoring: np.ufunc) -> Callable[..., Tensor]:
    def extreme(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> Tensor:
        x, y = (v.to(float32) if v.dtype is dtypes.bfloat16 else v for v in map(to_tensor, (x, y)))
        return binary(propagating if propagate_nan is PropagateNan.ALL else ignoring, x, y)

    return extreme


def fma(x: Any, y: Any, z: Any) -> Tensor:
    x, y, z = map(to_tensor, (x, y, z))
    dtype = functools.reduce(dtypes.promote, (x.dtype, y.dtype, z.dtype))
    require(dtype.is_floating() and dtype.itemsize <= 4, f"fma of {dtype} is not simulated")
    a, b, c = (v.to(dtype).data.astype(np.float64) for v in (x, y, z))
    product = a * b  # exact
    total = np.asarray(product + c)
    # Rounding the sum to odd keeps the second rounding from adding an error of its own.
    lost = (product - (total - (total - product))) + (c - (total - product))
    nudge = (np.abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    return Tensor(dtype.convert(np.where(nudge, np.nextafter(total, lost * np.inf), total)), dtype)


def through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Tensor]:
    def call(*args: Any) -> Tensor:
        tensors = [to_tensor(arg) for arg in args]
        found = {t.dtype for t in tensors}
        require(found in ({float32}, {dtypes.float64}), f"expected float32 or float64, not {found}")
        return Tensor(function(*(torch.tensor(t.data) for t in tensors)).numpy(), found.pop())

    return call


def reduce(input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
    if isinstance(input, Tensor):
        return reduce((input,), axis, lambda a, b: (combine_fn(a, b),), keep_dims)[0]
    axes = tuple(range(len(input[0].shape))) if axis is None else int(axis)
    parts = [
        t._moved(t.data.ravel() if axis is None else np.moveaxis(t.data, axes, 0)) for t in input
    ]
    while parts[0].shape[0] > 1:
        parts = combine_fn(*(t._moved(t.data[i::2]) for i in (0, 1) for t in parts))
    return tuple(
        t._moved(np.expand_dims(t.data[0], axes) if keep_dims else t.data[0]) for t in parts
    )


def _reduction(op: np.ufunc) -> Callable[..., Tensor]:
    def reduction(input: Tensor, axis: int | None = None, *, keep_dims: bool = False) -> Tensor:
        if input.dtype.itemsize < 4 and input.dtype.is_int():
            signed = input.dtype.native.is_signed or op is not np.add
            input = input.to(int32 if signed else dtypes.uint32)
        elif input.dtype.itemsize < 4 and op is not np.add:
            input = input.to(float32)
        return reduce(input, axis, functools.partial(binary, op), keep_dims)

    return reduction


def loop(*bounds: Any, **hints: Any) -> Iterator[Tensor]:
    """The counter of a loop at run time is a tensor, so its division truncates."""
    dtype = functools.reduce(dtypes.promote, (to_tensor(b).dtype for b in bounds), int32)
    return (Tensor(dtype.convert(i), dtype) for i in range(*bounds))


def _assert(cond: Any, msg: str = "") -> None:
    require(to_tensor(cond).data.all(), f"an assertion failed: {msg}")


def _method(name: str) -> Callable[..., Tensor]:
    return lambda x, *args, **keywords: getattr(to_tensor(x), name)(*args, **keywords)


_MATH = "exp exp2 log log2 sqrt rsqrt sin cos erf floor ceil"
LIBDEVICE = {
    name: through_torch(getattr(torch, "round" if name == "rint" else name))
    for name in f"{_MATH} expm1 log1p tan tanh atan erfc trunc rint pow fmod".split()
}
NAMES: dict[str, Any] = {
    **dtypes.DTYPES,
    **{name: LIBDEVICE[name] for name in _MATH.split()},
    **{n: _method(n) for n in ("cast", "reshape", "permute", "broadcast_to")},
    **{f.__name__: f for f in (load, store, arange, full, where, fma, reduce)},
    "tensor": Tensor, "dtype": DType, "pointer_type": PointerType, "PropagateNan": PropagateNan,
    "sqrt_rn": LIBDEVICE["sqrt"], "div_rn": through_torch(torch.div),
    "maximum": _extreme(np.maximum, np.fmax), "minimum": _extreme(np.minimum, np.fmin),
    "sum": _reduction(np.add), "max": _reduction(np.fmax), "min": _reduction(np.fmin),
    "split": lambda a: (a._moved(a.data[..., 0]), a._moved(a.data[..., 1])),
    "atomic_add": _atomic(np.add), "atomic_or": _atomic(np.bitwise_or),
    "range": loop, "static_range": range, "static_assert": _assert,
    "thread_barrier": lambda: None, "barrier": lambda: None,
    "abs": lambda x: to_tensor(x)._moved(np.abs(to_tensor(x).data)),
    "trans": lambda input, *dims: input.permute(*dims),
    "cdiv": lambda x, div: (x + div - 1) // div,
    "zeros": lambda shape, dtype, layout=None: full(shape, 0, dtype),
    "convert_layout": lambda value, layout, assert_trivial=False: value,
    "program_id": lambda axis: to_tensor(0 if axis else current().program.index),
    "num_programs": lambda axis: to_tensor(1 if axis else current().program.count),
    "num_warps": lambda: current().warps,
}  # fmt: skip
