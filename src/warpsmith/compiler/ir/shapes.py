"""Between an element's indices and its position in row-major order."""

from collections.abc import Iterable, Sequence

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr


def indices_of(axes: Iterable[Expr]) -> list[Expr]:
    """Along an axis of one element the index is zero."""
    return [build.ZERO if axis.extent is build.ONE else axis for axis in axes]


def flat_position(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    position = build.ZERO
    for at, extent in zip(indices, shape, strict=True):
        position = build.add(build.mul(position, extent), at)
    return position


def unflatten(position: Expr, shape: Sequence[Expr]) -> list[Expr]:
    if build.ZERO in shape:
        return [build.ZERO] * len(shape)
    indices = []
    for extent in reversed(shape[1:]):
        indices.append(build.apply("mod", position, extent))
        position = build.apply("floordiv", position, extent)
    return [position, *reversed(indices)] if shape else []


def joined(name: str, axes: Sequence[Expr]) -> tuple[Expr, dict[Expr, Expr]]:
    """One axis that runs over several, outermost first, and each of those in terms of it."""
    extents = [axis.extent for axis in axes]
    flat = build.axis(name, build.product(extents))
    return flat, dict(zip(axes, unflatten(flat, extents), strict=True))
