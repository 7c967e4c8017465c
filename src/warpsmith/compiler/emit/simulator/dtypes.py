"""Triton's element types, their promotion, and their bits in memory."""

import dataclasses
from typing import Any

import numpy as np
import torch

from warpsmith.compiler.emit.simulator.scheduler import SimulationError, require


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    native: torch.dtype
    held: Any  # NumPy's type for its values: float32 for the floats that NumPy lacks

    def __repr__(self) -> str:
        return self.name

    @property
    def primitive_bitwidth(self) -> int:
        return 1 if self is int1 else 8 * self.itemsize

    @property
    def itemsize(self) -> int:
        return self.native.itemsize

    @property
    def bits(self) -> str:
        return f"u{self.itemsize}"

    def is_floating(self) -> bool:
        return self.native.is_floating_point

    def is_int(self) -> bool:
        return not self.is_floating()

    def is_fp8(self) -> bool:
        return self.is_floating() and self.itemsize == 1

    def encode(self, values: np.ndarray) -> np.ndarray:
        if self is bfloat16:
            wide = values.view(np.uint32)
            nearest = (wide + (wide >> 16 & 1) + 0x7FFF) >> 16
            return np.where(np.isnan(values), 0x7FFF, nearest).astype(np.uint16)
        if self.is_fp8():
            most = torch.finfo(self.native).max  # the GPU's conversion saturates
            return torch.tensor(values).clamp(-most, most).to(self.native).view(torch.uint8).numpy()
        return values.view(self.bits)

    def decode(self, bits: np.ndarray) -> np.ndarray:
        if self is bfloat16:
            return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
        if self.is_fp8():
            return torch.tensor(bits).view(self.native).float().numpy()
        return np.asarray(bits != 0 if self is int1 else bits.view(self.held))

    def convert(self, values: Any) -> np.ndarray:
        values = np.asarray(values)
        if values.dtype.kind == "f" and self.is_int() and self is not int1:
            limits = np.iinfo(self.held)
            values = np.clip(np.nan_to_num(values.astype(np.longdouble)), limits.min, limits.max)
        values = np.asarray(values, self.held)
        return values if values.itemsize == self.itemsize else self.decode(self.encode(values))


@dataclasses.dataclass(frozen=True)
class PointerType:
    element_ty: DType


_PLAIN = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
DTYPES = {
    dtype.name: dtype
    for dtype in (
        *(DType(name, getattr(torch, name), np.dtype(name)) for name in _PLAIN.split()),
        DType("int1", torch.bool, np.bool_),
        DType("bfloat16", torch.bfloat16, np.float32),
        DType("float8e4nv", torch.float8_e4m3fn, np.float32),
        DType("float8e5", torch.float8_e5m2, np.float32),
    )
}
FROM_TORCH = {dtype.native: dtype for dtype in DTYPES.values()}
int1, int32, int64 = (DTYPES[f"int{n}"] for n in (1, 32, 64))
uint32, uint64, bfloat16 = DTYPES["uint32"], DTYPES["uint64"], DTYPES["bfloat16"]
float16, float32, float64 = (DTYPES[f"float{n}"] for n in (16, 32, 64))


def of_number(x: object) -> DType:
    if isinstance(x, bool):
        return int1
    if isinstance(x, float):
        return float64 if 0 < abs(x) < 2.0**-126 or 2.0**128 <= abs(x) < np.inf else float32
    if not isinstance(x, int):
        raise SimulationError(f"expected a tensor or a number, not {type(x).__name__}")
    if -(2**31) <= x < 2**32:
        return int32 if x < 2**31 else uint32
    return int64 if x < 2**63 else uint64


def kind(dtype: DType) -> int:
    return 2 if dtype.is_floating() else int(dtype is not int1)


def promote(a: DType, b: DType) -> DType:
    if a is b:
        return a
    for dtype in float64, float32, float16:
        if dtype in (a, b):
            return dtype
    if bfloat16 in (a, b):
        return float32
    if a.is_fp8() or b.is_fp8():
        require(a.is_fp8() and b.is_fp8(), f"{a} and {b} have no common type")
        return float16
    return max(a, b, key=lambda dtype: (dtype.primitive_bitwidth, not dtype.native.is_signed))
