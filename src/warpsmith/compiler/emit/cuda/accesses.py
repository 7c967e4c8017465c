"""Gathers a thread's loads and stores into aligned vectors, and into rows that a warp moves."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr, Tensor
from warpsmith.compiler.schedule.sizes import Sizes

WIDEST = 16  # bytes that one instruction moves
WARP = 32


@dataclass(frozen=True)
class Pointer:
    """An address in a tensor, from which accesses are a constant away."""

    tensor: Tensor
    base: Expr


@dataclass(frozen=True)
class Vector:
    """`width` neighbours, which are in bounds together. `members` has those in use, by place."""

    pointer: Pointer
    offset: int
    width: int
    inside: Expr
    members: tuple[tuple[int, Expr], ...]


@dataclass(frozen=True)
class Rows:
    """Each lane's elements lie end to end with the next lane's. All sizes are in bytes."""

    length: int

    @property
    def pitch(self) -> int:
        """An odd number of the widest unit that divides it reaches every bank."""
        return self.length + WIDEST * (self.length % (2 * WIDEST) == 0)

    @property
    def room(self) -> int:
        return WARP * self.pitch


def _parted(position: Expr) -> tuple[Expr, int]:
    constant = index.poly(position).get((), 0)
    return build.sub(position, constant), constant


class Accesses:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.tests = functools.cache(self._tests)
        self.widest = functools.cache(self._widest)

    def _divides(self, width: int, value: Expr) -> bool:
        return self.sizes.holds(build.apply("eq", build.apply("mod", value, width), 0))

    def _tests(self, at: Expr, extent: Expr) -> Expr:
        ends = (
            (at, build.apply("ge", at, 0)),
            (build.sub(build.sub(extent, at), 1), build.apply("lt", at, extent)),
        )
        return build.every(test for slack, test in ends if not self.sizes.nonnegative(slack))

    def _unit_dim(self, tensor: Tensor) -> int | None:
        pairs = enumerate(zip(self.sizes.strides_of(tensor), tensor.shape, strict=True))
        return next((d for d, (step, n) in pairs if step is build.ONE and n is not build.ONE), None)

    def _widest(self, tensor: Tensor, dim: int, base: Expr) -> int:
        """The most elements that are aligned, and all in bounds or all out."""
        if tensor in self.sizes.unaligned:
            return 1
        pairs = enumerate(zip(self.sizes.strides_of(tensor), tensor.shape, strict=True))
        steps = [step for d, (step, n) in pairs if d != dim and n is not build.ONE]
        steps += [tensor.shape[dim], *index.linear(base).values()]
        width = WIDEST // tensor.dtype.itemsize
        while width > 1 and not all(self._divides(width, step) for step in steps):
            width //= 2
        return width

    def vectors(self, accesses: Iterable[Expr], whole: bool) -> list[Vector]:
        """With `whole`, as for stores, a vector covers nothing but its members."""
        groups: dict[tuple[Expr, int | None, int], dict[int, Expr]] = defaultdict(dict)
        for access in accesses:
            if (dim := self._unit_dim(access.value)) is None:
                groups[access, None, 1][0] = access
                continue
            base, step = _parted(access.args[dim])
            width = self.widest(access.value, dim, base)
            first = [*access.args]
            first[dim] = build.add(base, step - step % width)
            groups[build.load(access.value, first), dim, width][step % width] = access
        found = []
        for (first_access, _, width), members in groups.items():
            base, offset = _parted(self.sizes.address(first_access))
            tensor = first_access.value
            inside = build.every(map(self.tests, first_access.args, tensor.shape))
            for start, count in _cover(sorted(members), 0, width, whole):
                own = tuple(
                    (n - start, members[n]) for n in sorted(members) if 0 <= n - start < count
                )
                found.append(Vector(Pointer(tensor, base), offset + start, count, inside, own))
        return found

    def rows(self, vectors: Sequence[Vector], lane: Expr, whole: bool) -> Rows | None:
        """`vectors` share a pointer, and `lane` is the axis along which a warp's lanes lie."""
        tensor, steps = vectors[0].pointer.tensor, index.linear(vectors[0].pointer.base)
        step = steps.pop(lane, build.ZERO)
        offsets = {v.offset + place for v in vectors for place, _ in v.members}
        if step.op != "const" or any(part and lane in part.axes for part in steps):
            return None
        unit, length = WIDEST // tensor.dtype.itemsize, step.value
        spanned = (min(offsets), max(offsets)) == (0, length - 1)
        if not spanned or length <= unit or len(offsets) < (length if whole else length / 2):
            return None
        if tensor in self.sizes.unaligned or any(v.inside is not build.TRUE for v in vectors):
            return None
        aligned = self._divides(WARP, lane.extent) and all(
            self._divides(unit, other) for other in steps.values()
        )
        return Rows(length * tensor.dtype.itemsize) if aligned else None


def _cover(used: list[int], start: int, width: int, whole: bool) -> Iterator[tuple[int, int]]:
    """Aligned blocks that hold the places in use."""
    middle = start + width // 2
    halves = [n for n in used if n < middle], [n for n in used if n >= middle]
    if len(used) == width or (all(halves) and not whole):
        yield start, width
    elif used:
        yield from _cover(halves[0], start, width // 2, whole)
        yield from _cover(halves[1], middle, width // 2, whole)
