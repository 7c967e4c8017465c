"""Recognises dense convolutions, and decides how much of what follows one joins its kernel.

That is its *tail*. It ends in one stored tensor, and needs each of the convolution's results
exactly once: a convolution is never computed twice, nor inside another product.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import (
    CONVOLUTION,
    CONVOLUTION_TF32,
    CONVOLUTIONS,
    Expr,
    Tensor,
    find,
)
from warpsmith.compiler.ir.ops import COMBINE
from warpsmith.compiler.ir.program import Definition, Program, closure
from warpsmith.compiler.ir.shapes import indices_of
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.stages import Use

MOST_CHANNELS = 256  # that one tile holds, for a reduction over them
SHORT_LOOP = 9  # a block may always take this many positions one after another
ROWS_TO_FILL = 2**14  # and more of them if this many rows are left for the grid
MOST_READINGS = 256
LONGEST_TAIL = 200  # definitions


def is_convolution(expr: Expr) -> bool:
    return expr.op == "reduce" and expr.value[1] in CONVOLUTIONS


def convolutions_in(exprs: Iterable[Expr]) -> list[Expr]:
    return [*filter(is_convolution, find(exprs, "reduce"))]


def packs_of(convolution: Definition) -> set[Tensor]:
    """The operands that were laid out for it. A packed input has one more dimension, for groups."""
    signal, weight = (find([side], "load")[0] for side in convolution.body.args[1].args)
    return {weight.value, *[signal.value] * (len(signal.args) > len(convolution.axes))}


def allows_tf32() -> bool:
    """PyTorch's setting for float32 convolutions on a GPU, which is not that for products."""
    return bool(torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32")


def in_tf32(program: Program) -> Program:
    """Its float32 convolutions in one pass, on operands that are rounded to the nearest TF32.

    Tensor cores would cut the last bits off, which doubles the error and gives it one sign.
    """
    definitions = {definition.tensor: definition for definition in program.definitions}

    for own in (d for d in program.definitions if is_convolution(d.body)):
        may = own.body.value[1] == CONVOLUTION
        if may and all(load.value.dtype == torch.float32 for load in own.loads):
            (axis, term), packs = own.body.args, packs_of(own)
            for pack in map(definitions.__getitem__, packs):
                rounded = build.apply("tf32", pack.body)
                definitions[pack.tensor] = dataclasses.replace(pack, body=rounded)
            others = (load for load in own.loads if load.value not in packs)
            (term,) = build.replace([term], {load: build.apply("tf32", load) for load in others})
            body = build.reduce("sum", axis, term, CONVOLUTION_TF32)
            definitions[own.tensor] = dataclasses.replace(own, body=body)
    return dataclasses.replace(program, definitions=tuple(definitions.values()))


class _Reading(NamedTuple):
    """The convolution's element at `indices`, inside reductions over `loops`, outermost first."""

    indices: tuple[Expr, ...]
    loops: tuple[Expr, ...]


class Tails:
    """`ends` are stored, each by a kernel of its own that computes the rest of its `members`.

    Where `homes` are given, only they can be ends.
    """

    def __init__(
        self,
        definitions: Sequence[Definition],
        required: Container[Tensor],
        sizes: Sizes,
        homes: Container[Tensor] = (),
    ) -> None:
        self.definitions = {definition.tensor: definition for definition in definitions}
        self.required, self.sizes, self.homes = required, sizes, homes
        self.ends: set[Tensor] = set()
        self.members: set[Tensor] = set()
        self.packs: set[Tensor] = set()
        convolutions = [d for d in definitions if is_convolution(d.body)]
        self.readers: dict[Tensor, set[Tensor]] = defaultdict(set)
        for definition in definitions if convolutions else ():
            for load in definition.loads:
                self.readers[load.value].add(definition.tensor)
        # Where two meet, as in a residual block, the later one takes the sum.
        for convolution in reversed(convolutions):
            tail = self._longest(convolution)
            self.ends.add(next(reversed(tail)))
            self.members.update(tail)
            self.packs.update(packs_of(convolution))

    def marked(self) -> list[Definition]:
        """The definitions, with the ends and the packed operands marked as stored."""
        stored = self.ends | self.packs
        return [
            dataclasses.replace(d, role="stored") if tensor in stored else d
            for tensor, d in self.definitions.items()
        ]

    def must_store(self, tensor: Tensor, uses: Sequence[Use]) -> bool | None:
        """None where no convolution is concerned."""
        if tensor in self.members:
            return tensor in self.ends
        definition = self.definitions[tensor]
        if tensor in self.packs:
            return True
        inside = [use for use in uses if use.root in self.ends]
        if any(at.reads for load in definition.loads for at in load.args):
            return True if inside else None
        # A tile has no room for another reduction, nor the product's loop for any arithmetic.
        summed = any(not use.axes.isdisjoint(use.loops[-1:]) for use in inside)
        # Nor is it a product of tiles if an operand is the same for all terms.
        body, moving = definition.body, indices_of(definition.axes)
        plain = body.op == "load" and all(at.axes <= body.axes for at in moving)
        return True if inside and (body.op == "reduce" or (summed and not plain)) else None

    def _longest(self, convolution: Definition) -> dict[Tensor, Definition]:
        best, after = {convolution.tensor: convolution}, {convolution.tensor: convolution}
        pending = set(self.readers[convolution.tensor])
        for tensor, definition in self.definitions.items():
            if tensor not in pending:
                continue
            if tensor in self.members or tensor in self.packs or len(after) > LONGEST_TAIL:
                break
            if tensor.dtype == torch.float64 or any(earlier in self.required for earlier in after):
                break  # a kernel with float64 in it is the `torch` emitter's
            if as_product(definition.body):
                break  # its second side is an axis that the tile lacks
            after[tensor] = definition
            pending = (pending - {tensor}) | self.readers[tensor]
            closed = all(self.readers[t] <= after.keys() for t in after if t != tensor)
            if not closed or not self._may_end(definition):
                continue
            if (readings := _readings(convolution, after, definition)) is None:
                break
            if self._fits(convolution, after, readings):
                best = {d.tensor: d for d in closure(after, [tensor])}
        return best

    def _may_end(self, definition: Definition) -> bool:
        if self.homes:
            return definition.tensor in self.homes
        return definition.body.op != "load" or definition.tensor in self.required

    def _fits(
        self, convolution: Definition, tail: Mapping[Tensor, Definition], readings: list[_Reading]
    ) -> bool:
        """Whether one tile of positions by channels can compute the last of `tail`."""
        *_, end = tail.values()
        if len({(r.indices[0], *r.indices[2:]) for r in readings}) != 1:
            return False
        free = {axis for axis in end.axes if axis.extent is not build.ONE}
        (batch, _, *places), shape = readings[0].indices, convolution.tensor.shape
        channels = {reading.indices[1] for reading in readings}
        moving = frozenset().union(*(at.axes for at in places))
        if not all(c.op == "axis" and c.extent is shape[1] for c in channels):
            return False
        if len(channels & free) > 1 or free - channels - moving != batch.axes:
            return False
        if not (batch.op == "axis" or batch is build.ZERO) or not channels.isdisjoint(moving):
            return False
        # A tile's channels must share their input, so they cannot span groups.
        grouped = sum(convolution.axes[1] in load.axes for load in convolution.loads) > 1
        if channels - free and (grouped or self.sizes(shape[1]) > MOST_CHANNELS):
            return False
        if not all(map(self._is_even, places, shape[2:], [free] * len(places))):
            return False
        if len(find([convolution.at(readings[0].indices)], "load")) < 2:
            return False  # it reads only a phase that has no taps
        if self.sizes.count(moving) > self.sizes.count(shape[2:]):
            return False
        return all(self._fills(r, channels, free, tail) for r in readings)

    def _is_even(self, at: Expr, extent: Expr, free: Collection[Expr]) -> bool:
        """In bounds, and moved in even steps by the stored tensor's axes."""
        if not index.is_index(at) or not self.sizes.within(at, extent):
            return False
        return all(p.op == "axis" or p.axes.isdisjoint(free) for p in index.linear(at) if p)

    def _fills(
        self,
        reading: _Reading,
        channels: Container[Expr],
        free: set[Expr],
        tail: Mapping[Tensor, Definition],
    ) -> bool:
        """Whether its reductions over positions leave enough rows for the GPU's blocks."""
        batch, _, *places = reading.indices
        moving = frozenset().union(*(at.axes for at in places))
        loops = [loop for loop in reading.loops if loop not in channels]
        if not moving.issuperset(loops):
            return False
        rows = [*batch.axes, *(moving & free)]
        # The positions of a total over the image are its rows.
        if loops and moving.isdisjoint(free):
            if reading.loops[0] is not loops[0]:
                return False
            count = _total_depth(tail, loops)
            rows, loops = [*rows, *loops[:count]], loops[count:]
            if not count:
                return False
        return self.sizes.count(loops) <= SHORT_LOOP or self.sizes.count(rows) >= ROWS_TO_FILL


def _readings(
    convolution: Definition, tail: Mapping[Tensor, Definition], end: Definition
) -> list[_Reading] | None:
    """None if there are too many: each norm in a tail multiplies them.

    A reduction's axis is named after its definition, so that two of them never look alike.
    """
    asked = {end.tensor: {_Reading(tuple(indices_of(end.axes)), ()): None}}
    for tensor, definition in reversed([*tail.items()][1:]):
        if len(asked.get(tensor, ())) > MOST_READINGS:
            return None
        for indices, loops in asked.get(tensor, ()):
            table = dict(zip(definition.axes, indices, strict=True))
            if definition.body.op == "reduce":
                bound = definition.body.args[0]
                table[bound] = build.axis(f"over {tensor.name}", bound.extent)
                loops = (*loops, table[bound])
            for load in (load for load in definition.loads if load.value in tail):
                at = tuple(build.substitute_all(load.args, table))
                asked.setdefault(load.value, {})[_Reading(at, loops)] = None
    return list(asked[convolution.tensor])


def _total_depth(tail: Mapping[Tensor, Definition], loops: Sequence[Expr]) -> int:
    """How many of the outermost loops are one reduction, with nothing computed between them."""
    names = {f"over {tensor.name}": definition for tensor, definition in tail.items()}
    chain = [*_chain(tail, names[loops[0].value])]
    return len(chain) if chain[0].body.value[0] in COMBINE else 0


def _chain(tail: Mapping[Tensor, Definition], outer: Definition) -> Iterator[Definition]:
    yield outer
    term = outer.body.args[1]
    inner = tail.get(term.value) if term.op == "load" else None
    alike = inner and inner.body.op == "reduce" and inner.body.value[0] == outer.body.value[0]
    if inner and alike and not is_convolution(inner.body):
        yield from _chain(tail, inner)
