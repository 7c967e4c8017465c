"""Copies into and out of a graph's memory, many tensors to a launch.

The host takes longer over a few of PyTorch's copies than over the replay of a whole graph.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from warpsmith.base import driver, nvrtc
from warpsmith.base.errors import Unsupported
from warpsmith.compiler.bound import allocator
from warpsmith.measure import trees

SOURCE = Path(__file__).with_name("copies.cu")
SPANS = 16  # in one launch
DEFINES = {"THREADS": 256, "SHARE": 2**14}

Span = tuple[Any, Any, int]  # from where, to where, and how many bytes


def copies_as_bytes(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or trees.is_dense(tensor.shape, tensor.stride())


class Inward:
    """Fills each room from the argument of its number, which has the room's strides and dtype."""

    def __init__(self, rooms: Mapping[int, torch.Tensor], device: torch.device) -> None:
        self._rooms = {n: (_thinned(room), 0 in room.stride()) for n, room in rooms.items()}
        dense = {n: room for n, (room, _) in self._rooms.items() if copies_as_bytes(room)}
        self._rest = [n for n in rooms if n not in dense]
        spans = [(driver.Address(n), room, room.nbytes) for n, room in dense.items()]
        self._launches, self._index = _prepared(spans, device), device.index

    def __call__(self, args: Sequence[Any]) -> None:
        direct = self._launches and torch._C._cuda_getDevice() == self._index
        for launch in self._launches if direct else ():
            launch(args)
        for n in self._rest if direct else self._rooms:
            room, expanded = self._rooms[n]
            room.copy_(_thinned(args[n]) if expanded else args[n])


class Outward:
    """Each call returns new copies of these dense tensors."""

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        self._tensors, self._allocate = tensors, allocator(device)
        self._layouts = [((*x.shape,), x.stride(), x.dtype) for x in tensors]
        spans = [(x, driver.Address(n), x.nbytes) for n, x in enumerate(tensors)]
        self._launches, self._index = _prepared(spans, device), device.index

    def __call__(self) -> list[torch.Tensor]:
        if not self._launches or torch._C._cuda_getDevice() != self._index:
            return [tensor.clone() for tensor in self._tensors]
        made = [self._allocate(*layout) for layout in self._layouts]
        for launch in self._launches:
            launch(made)
        return made


def _thinned(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repeats of an `expand`, which cannot be written to."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def launches_of(spans: Sequence[Span]) -> list[tuple[int, list[Any]]]:
    """The blocks and the arguments of each."""
    spans, found = [span for span in spans if span[2]], []
    for start in range(0, len(spans), SPANS):
        own = spans[start : start + SPANS]
        blocks = sum(-(-size // DEFINES["SHARE"]) for *_, size in own)
        own += [(None, None, 0)] * (SPANS - len(own))
        found.append((blocks, [part for span in own for part in span]))
    return found


def _prepared(spans: Sequence[Span], device: torch.device) -> list[driver.Prepared]:
    """Empty where PyTorch has to copy."""
    if not spans or device.type != "cuda" or not (kernel := _kernel(device.index)):
        return []
    return [
        driver.Prepared(kernel, device.index, blocks, DEFINES["THREADS"], arguments)
        for blocks, arguments in launches_of(spans)
    ]


def build(arch: str) -> nvrtc.Binary:
    return nvrtc.build(SOURCE.read_text(), arch, name=SOURCE.name, defines=DEFINES)


@functools.cache
def _kernel(index: int) -> driver.Kernel | None:
    try:
        kernel = build(nvrtc.architecture(index)).kernel("copy_spans")
        kernel.function(index)
    except (Unsupported, nvrtc.CompileError, driver.DriverError):
        return None
    return kernel
