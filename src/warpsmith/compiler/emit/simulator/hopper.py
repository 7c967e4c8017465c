"""Hopper's asynchronous units: the copy engine (TMA) and the tensor cores (wgmma)."""

import dataclasses
import math
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from warpsmith.compiler.emit.simulator import dtypes, shared
from warpsmith.compiler.emit.simulator.barriers import barrier_in
from warpsmith.compiler.emit.simulator.language import locate, pointer_to
from warpsmith.compiler.emit.simulator.scheduler import Clock, current, require
from warpsmith.compiler.emit.simulator.shared import Access, NVMMASharedLayout, Shared
from warpsmith.compiler.emit.simulator.tensors import Tensor, to_tensor


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """A tensor as the copy engine sees it. Strides count elements; the layout is the default."""

    base: torch.Tensor
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]


class TensorMap:
    """A descriptor inside a kernel."""

    def __init__(self, host: Descriptor):
        self.host, self.pointer = host, pointer_to(host.base)
        self.dtype, self.block_shape = self.pointer.dtype.element_ty, list(host.block_shape)
        size, block = self.dtype.itemsize, self.block_shape
        aligned = [int(self.pointer.data), *(n * size for n in (*host.strides[:-1], block[-1]))]
        for holds, need in (
            (1 <= len(block) == len(host.shape) == len(host.strides) <= 5, "one rank, from 1 to 5"),
            (host.strides[-1] == 1 and min(host.shape) > 0, "a last stride of 1, no empty axis"),
            (all(n % 16 == 0 for n in aligned), "its base, strides and rows aligned to 16 bytes"),
            (all(n.bit_count() == 1 for n in block), "a block of powers of two"),
        ):
            require(holds, f"a descriptor needs {need}: {host.shape}, {host.strides}, {block}")
        self.shape = tuple(map(to_tensor, host.shape))
        self.strides = tuple(to_tensor(n).to(dtypes.int64) for n in host.strides)
        self.layout = NVMMASharedLayout.get_default_for(block, self.dtype)
        self.order = shared.storage_order(block, self.layout)
        self.block_type = types.SimpleNamespace(
            shape=block, element_ty=self.dtype, nbytes=math.prod(block) * size
        )

    def box(self, coord: Sequence[Any], memory: Shared) -> tuple[np.ndarray, ...]:
        """As `locate`, for the block at `coord` on its way to or from `memory`."""
        size = self.dtype.itemsize
        require(len(coord) == len(self.shape), f"expected {len(self.shape)} coordinates")
        require(all(to_tensor(c).dtype is dtypes.int32 for c in coord), "coordinates must be int32")
        require(int(coord[-1]) * size % 16 == 0, "a block's rows must start at 16-byte boundaries")
        require(memory.start % 128 == 0, "a copy's shared memory must be aligned to 128 bytes")
        require(
            memory.dtype is self.dtype
            and getattr(memory.layout, "swizzle_byte_width", 0) == self.layout.swizzle_byte_width
            and np.array_equal(memory.at.ravel() - memory.start // size, self.order.ravel()),
            f"shared {memory.dtype}{memory.shape} is not stored like a block "
            f"{self.dtype}{self.block_shape} with {self.layout}",
        )
        axes = np.ix_(*(int(c) + np.arange(n) for c, n in zip(coord, self.block_shape)))
        offsets, inside = self.pointer.data, np.array(True)
        for at, length, stride in zip(axes, self.host.shape, self.host.strides):
            offsets, inside = offsets + at * stride * size, inside & (at >= 0) & (at < length)
        return locate(self.pointer._moved(offsets), Tensor(inside, dtypes.int1))


def async_copy_global_to_shared(
    tensor_desc: TensorMap, coord: Sequence[Any], barrier: Shared, result: Shared, pred: Any = True
) -> None:
    if not pred:
        return
    me = current()
    me.pause()
    cells, at, inside = tensor_desc.box(coord, result)
    signal, access, clock = barrier_in(barrier), result.begin(shared.COPY_IN), Clock(me.clock)

    def complete() -> None:
        block = np.zeros(inside.shape, cells.dtype)
        block[inside] = cells[at]
        result.cells[result.at] = block.reshape(result.shape)
        access.end = signal.update(clock, 0, -block.nbytes)

    me.program.pending.append(complete)


def async_copy_shared_to_global(tensor_desc: TensorMap, coord: Sequence[Any], src: Shared) -> None:
    me = current()
    me.pause()
    require(min(map(int, coord)) >= 0, "a TMA store cannot start at a negative coordinate")
    cells, at, inside = tensor_desc.box(coord, src)

    def complete() -> None:
        cells[at] = src.cells[src.at].reshape(inside.shape)[inside]

    me.stores.append((src.begin(shared.COPY_OUT), complete))
    me.program.pending.append(complete)


def _take_older(queue: list[Any], newest: int) -> list[Any]:
    return [queue.pop(0) for _ in range(len(queue) - int(newest))]


def store_wait(pendings: int) -> None:
    me = current()
    older = _take_older(me.stores, pendings)
    me.pause(lambda: not any(complete in me.program.pending for _, complete in older))
    for access, _ in older:
        access.end = me.stamp()


@dataclasses.dataclass(eq=False)
class UnfinishedProduct:
    """Stands for an asynchronous result. It has no operators, so only a wait can open it."""

    _value: Tensor
    _reads: Sequence[Access] = ()


def _factor(operand: Tensor | Shared) -> np.ndarray:
    data = (operand.values() if isinstance(operand, Shared) else operand).data
    if operand.dtype is dtypes.float32:
        return (data.view(np.int32) & -(2**13)).view(np.float32)  # tf32
    return data.astype(np.float32 if operand.dtype.is_floating() else np.int32, copy=False)


def warpgroup_mma(
    a: Tensor | Shared,
    b: Shared,
    acc: Tensor | UnfinishedProduct,
    *,
    use_acc: Any = True,
    precision: str | None = None,
    max_num_imprecise_acc: int | None = None,
    is_async: bool = False,
) -> Tensor | UnfinishedProduct:
    me = current()
    start = acc._value if isinstance(acc, UnfinishedProduct) else acc
    require(me.warps % 4 == 0, f"wgmma needs whole warpgroups, not {me.warps} warps")
    require(isinstance(a, Tensor | Shared), "wgmma's first operand is an unfinished product")
    require(isinstance(b, Shared), "wgmma's second operand must be in shared memory")
    require(
        (a.dtype is b.dtype or (a.dtype.is_fp8() and b.dtype.is_fp8()))
        and (a.shape[1], a.shape[0], b.shape[1]) == (b.shape[0], *start.shape),
        f"wgmma cannot add {a.dtype}{a.shape} times {b.dtype}{b.shape} to {start.shape}",
    )
    me.pause()
    reads = [x.begin(shared.WGMMA) for x in (a, b) if isinstance(x, Shared)]
    # Computing it now is sound: any write to an operand before the wait is an error.
    # Thin strips keep BLAS on one thread; its pool crawls on a busy machine.
    strips = _factor(a).reshape(-1, 4, a.shape[1]) @ _factor(b)
    total = strips.reshape(start.shape) + (start.data if use_acc else 0)
    me.products.append(UnfinishedProduct(Tensor(start.dtype.convert(total), start.dtype), reads))
    return me.products[-1] if is_async else warpgroup_mma_wait(0, me.products[-1:])


def warpgroup_mma_wait(num_outstanding: int = 0, deps: Sequence[Any] = ()) -> Any:
    me = current()
    require(len(deps), "warpgroup_mma_wait needs deps")
    me.pause()
    for product in _take_older(me.products, num_outstanding):
        for access in product._reads:
            access.end = me.stamp()
    require(
        not any(dep is product for dep in deps for product in me.products),
        f"the wait hands back a product that is among the {num_outstanding} still outstanding",
    )
    results = tuple(d._value if isinstance(d, UnfinishedProduct) else d for d in deps)
    return results[0] if len(results) == 1 else results
