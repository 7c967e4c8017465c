"""Shared memory: its order of storage, and the record of accesses that finds races."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from warpsmith.compiler.emit.simulator.dtypes import DType, int32
from warpsmith.compiler.emit.simulator.scheduler import SimulationError, Stamp, current, require
from warpsmith.compiler.emit.simulator.tensors import Tensor, to_tensor

STORE, LOAD, COPY_IN, COPY_OUT, WGMMA = "store", "load", "TMA load", "TMA store", "wgmma"
_WRITES = STORE, COPY_IN


@dataclasses.dataclass(frozen=True)
class NVMMASharedLayout:
    swizzle_byte_width: int
    element_bitwidth: int
    rank: int = 2
    transposed: bool = False

    @staticmethod
    def get_default_for(
        block_shape: Sequence[int], dtype: DType, transposed: bool = False
    ) -> "NVMMASharedLayout":
        shape = [int(n) for n in block_shape]
        *outer, inner = shape[1:] + shape[:1] if transposed else shape
        widths = [w for w in (128, 64, 32) if inner * dtype.itemsize % w == 0]
        width = widths[0] if widths and math.prod(outer) >= 8 else 0
        return NVMMASharedLayout(width, dtype.primitive_bitwidth, len(shape), transposed)


def storage_order(shape: Sequence[int], layout: object) -> np.ndarray:
    """Each element's position. A tile is a run of column blocks, each one swizzle wide."""
    shape = [int(n) for n in shape]
    order: np.ndarray = np.arange(math.prod(shape))
    if not isinstance(layout, NVMMASharedLayout):
        return order.reshape(shape)
    require(len(shape) >= layout.rank, f"a layout of rank {layout.rank} does not fit {shape}")
    buffers, tile = shape[: -layout.rank], shape[-layout.rank :]
    *outer, cols = tile[1:] + tile[:1] if layout.transposed else tile
    width = 8 * layout.swizzle_byte_width // layout.element_bitwidth or min(cols, 256)
    require(cols % width == 0, f"rows of {cols} do not fill a swizzle of {width} elements")
    order = order.reshape(-1, cols // width, math.prod(outer), width).swapaxes(1, 2)
    order = order.reshape(*buffers, *outer, cols)
    return np.moveaxis(order, -1, len(buffers)) if layout.transposed else order


@dataclasses.dataclass(eq=False)
class Access:
    kind: str
    footprint: int  # a bit for each byte
    by: object
    place: str
    end: Stamp | None = None  # whoever knows this stamp knows that the access is over
    fences: list[Stamp] = dataclasses.field(default_factory=list)


class Allocation:
    def __init__(self, nbytes: int):
        self.bytes = np.full(-(-nbytes // 8) * 8, 0xFF, np.uint8)  # NaN in every float type
        self.accesses: list[Access] = []
        self.barriers: dict[int, Any] = {}

    def begin(self, kind: str, footprint: int) -> Access:
        me = current()
        for old in self.accesses:
            if not old.footprint & footprint:
                continue
            if (kind in _WRITES or old.kind in _WRITES) and not me.clock.knows(old.end):
                raise SimulationError(
                    f"race: this {kind} may overlap the {old.kind} of {old.place}; "
                    "no wait orders them"
                )
            crosses = (old.kind, kind) in ((STORE, WGMMA), (STORE, COPY_OUT), (LOAD, COPY_IN))
            if crosses and not any(map(me.clock.knows, old.fences)):
                raise SimulationError(
                    f"no fence_async_shared() between this {kind} and the {old.kind} of {old.place}"
                )
            # Whatever is ordered after the new access is then ordered after the old one.
            if kind in _WRITES or (old.kind == kind and old.by is me and old.end):
                old.footprint &= ~footprint
        self.accesses = [old for old in self.accesses if old.footprint]
        self.accesses.append(Access(kind, footprint, me, me.place()))
        return self.accesses[-1]


class Shared:
    """A view of an allocation. `at` holds each element's position, counted in elements."""

    def __init__(self, allocation: Allocation, dtype: DType, at: np.ndarray, layout: Any):
        self.allocation, self.dtype, self.at, self.layout = allocation, dtype, at, layout
        self.shape, self.rank, self.numel = list(at.shape), at.ndim, at.size
        self._items: dict[int, Shared] = {}

    @property
    def type(self) -> "Shared":
        return self

    @functools.cached_property
    def start(self) -> int:
        return int(self.at.min()) * self.dtype.itemsize

    @functools.cached_property
    def footprint(self) -> int:
        used = np.zeros(len(self.allocation.bytes) // self.dtype.itemsize, self.dtype.bits)
        used[self.at] = np.iinfo(used.dtype).max
        return int.from_bytes(np.packbits(used.view(np.uint8), bitorder="little"), "little")

    @property
    def cells(self) -> np.ndarray:
        return self.allocation.bytes.view(self.dtype.bits)

    def begin(self, kind: str) -> Access:
        return self.allocation.begin(kind, self.footprint)

    def values(self) -> Tensor:
        return Tensor(self.dtype.decode(self.cells[self.at]), self.dtype)

    def _view(self, at: np.ndarray, **changes: Any) -> "Shared":
        tiled = isinstance(self.layout, NVMMASharedLayout)
        layout = dataclasses.replace(self.layout, **changes) if tiled else self.layout
        return Shared(self.allocation, self.dtype, at, layout)

    def index(self, index: Any) -> "Shared":
        require(to_tensor(index).dtype is int32, "an index into shared memory must be int32")
        i = int(index)
        require(0 <= i < self.shape[0], f"index {i} is out of bounds for shared {self.shape}")
        if i not in self._items:
            self._items[i] = self._view(self.at[i, ...])
        return self._items[i]

    def slice(self, start: int, length: int, dim: int = 0) -> "Shared":
        inside = 0 <= start < start + length <= self.shape[dim]
        require(inside, f"{length} from {start} is out of bounds for shared {self.shape}")
        return self._view(self.at.take(range(start, start + length), dim))

    def permute(self, order: Sequence[int]) -> "Shared":
        flipped = getattr(self.layout, "transposed", False) != (order[-1] != self.rank - 1)
        return self._view(self.at.transpose(order), transposed=bool(flipped))

    def reshape(self, shape: Sequence[int]) -> "Shared":
        return self._view(self.at.reshape(shape), rank=len(shape))

    def _reinterpret(self, dtype: DType, shape: Sequence[int], layout: object) -> "Shared":
        at = storage_order(shape, layout) + self.start // dtype.itemsize
        fits = self.start + at.size * dtype.itemsize <= len(self.allocation.bytes)
        require(fits, f"{dtype}{list(at.shape)} is out of bounds for its allocation")
        return Shared(self.allocation, dtype, at, layout)

    reinterpret = _reinterpret  # its name in later versions of Triton

    def load(self, layout: object) -> Tensor:
        self.begin(LOAD).end = current().stamp()
        return self.values()

    def store(self, value: Tensor) -> None:
        require(
            value.shape == self.shape and value.dtype is self.dtype,
            f"cannot store {value.dtype}{value.shape} in shared {self.dtype}{self.shape}",
        )
        self.begin(STORE).end = current().stamp()
        self.cells[self.at] = self.dtype.encode(value.data)


def allocate_shared_memory(
    element_ty: DType, shape: Sequence[int], layout: object, value: Tensor | None = None
) -> Shared:
    at = storage_order(shape, layout)
    memory = Shared(Allocation(at.size * element_ty.itemsize), element_ty, at, layout)
    current().program.allocations.append(memory.allocation)
    if value is not None:
        memory.store(value)
    return memory


def accesses() -> list[Access]:
    return [a for allocation in current().program.allocations for a in allocation.accesses]


def fence_async_shared(cluster: bool = False) -> None:
    me = current()
    for access in accesses():
        seen = access.kind in (STORE, LOAD) and me.clock.knows(access.end)
        if seen and not any(map(me.clock.knows, access.fences)):
            access.fences.append(me.stamp())
