"""What each launch of a call reads and writes, and so which launches must wait for which."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from warpsmith.measure import trees

# PyTorch's operators that take memory and launch nothing.
ALLOCATING = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class Part(NamedTuple):
    """Bytes of a storage. For each (period, width), they lie within `width` of a period's start."""

    start: int
    end: int
    stripes: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def of(tensor: torch.Tensor) -> "Part":
        size, start = tensor.itemsize, int(tensor.storage_offset()) * tensor.itemsize
        dims = sorted((step * size, n) for step, n in zip(tensor.stride(), tensor.shape) if n > 1)
        stripes, width = [], size
        for at, (step, count) in enumerate(dims):
            if (period := math.gcd(*(outer for outer, _ in dims[at:]))) > width:
                stripes.append((period, width))
            width += (count - 1) * step
        return Part(start, start + trees.span(tensor) * size, tuple(stripes))

    def meets(self, other: "Part") -> bool:
        """False only if no byte is in both. Branches that fill one `cat` interleave that way."""
        if self.end <= other.start or other.end <= self.start:
            return False
        for period, width in self.stripes:
            for other_period, other_width in other.stripes:
                common = math.gcd(period, other_period)
                if width <= (other.start - self.start) % common <= common - other_width:
                    return False
        return True


class Step(NamedTuple):
    """One operation. Storages are numbered in the order in which the call meets them."""

    name: str
    reads: tuple[int, ...] = ()
    writes: tuple[tuple[int, Part | None], ...] = ()  # None stands for all of the storage
    makes: tuple[int, ...] = ()  # allocated and written by the step itself
    barrier: bool = False  # it may have effects that its arguments do not show

    @property
    def storages(self) -> set[int]:
        """Empty for a step that launches nothing, such as a view."""
        return {*self.reads, *(storage for storage, _ in self.writes), *self.makes}


def dependencies(steps: Sequence[Step]) -> dict[int, set[int]]:
    """For each step that launches something, in order, the earlier ones that it must follow."""
    writers: dict[int, list[tuple[int, Part | None]]] = collections.defaultdict(list)
    readers: dict[int, list[int]] = collections.defaultdict(list)
    found: dict[int, set[int]] = {}
    barrier: set[int] = set()
    since: list[int] = []
    for at, step in enumerate(steps):
        if not (step.storages or step.barrier):
            continue
        before = barrier | {earlier for storage in step.reads for earlier, _ in writers[storage]}
        writes = [*step.writes, *((storage, None) for storage in step.makes)]
        for storage, part in writes:
            before.update(readers[storage])
            before.update(
                earlier
                for earlier, other in writers[storage]
                if part is None or other is None or part.meets(other)
            )
        for storage in step.reads:
            readers[storage].append(at)
        for storage, part in writes:
            if part is None:
                readers[storage], writers[storage] = [], []
            writers[storage].append((at, part))
        if step.barrier:
            before.update(since)
            barrier, since = {at}, []
        else:
            since.append(at)
        found[at] = before
    return found
