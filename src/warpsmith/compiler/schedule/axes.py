"""What several passes do with axes: match, cut and unroll them, and store along them."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor
from warpsmith.compiler.ir.ops import COMBINE


def whole_axes(indices: Sequence[Expr], shape: Sequence[Expr]) -> list[Expr] | None:
    """The axes, if each dimension longer than one is run over whole by an axis of its own."""
    moving = [(at, n) for at, n in zip(indices, shape, strict=True) if n is not build.ONE]
    axes = [at for at, n in moving if at.op == "axis" and at.extent is n]
    return axes if len(set(axes)) == len(moving) else None


def renamings(axes: Sequence[Expr], others: Sequence[Expr]) -> Iterator[dict[Expr, Expr]]:
    """Each way to give every axis a different one of `others`, of the same extent."""
    choices = ([other for other in others if other.extent is axis.extent] for axis in axes)
    for images in itertools.product(*choices):
        if len(set(images)) == len(images):
            yield dict(zip(axes, images, strict=True))


def cut_axis(axis: Expr, length: Expr, count: Expr | None = None) -> tuple[list[Expr], Expr]:
    """An outer axis, an inner one of this length, and the position that they make.

    Without the outer one's exact `count`, that position may overhang.
    """
    outer = build.axis(f"{axis.value}a", count or build.ceil_div(axis.extent, length))
    inner = build.axis(f"{axis.value}b", length)
    return [outer, inner], build.add(build.mul(outer, length), inner)


def written_out(kind: str, axis: Expr, term: Expr) -> Expr:
    """A reduction over an axis of constant extent, term by term."""
    terms = [build.substitute(term, {axis: build.const(n)}) for n in range(axis.extent.value)]
    return functools.reduce(functools.partial(build.apply, COMBINE[kind]), terms)


def temporary(name: str, axes: Sequence[Expr], dtype: torch.dtype) -> Expr:
    """The element of a new tensor that has a dimension for each axis."""
    return build.load(Tensor(name, tuple(axis.extent for axis in axes), dtype), axes)
