"""Recognises scans, decides what is stored around them, and fuses them with their neighbours.

As a definition, a scan reduces a whole row for each element. In a fused stage it is the node
`scan(axis, term)`, the reduction of `term` up to the present value of one of the stage's own axes:

    C[i] = sum[k](where(k <= i, X[k], 0)),  Y[i] = C[n - 1 - i]   ->   Y[n - 1 - i] = scan(i, X[i])
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import PREFIX, Expr, Tensor, find, node
from warpsmith.compiler.ir.ops import identity
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.stages import Stage, Use

MOST_PLACES = 2  # at which one kernel reads a scan; each has a carry of its own


class Walk(NamedTuple):
    """The axis along which a stage meets a scan's elements in their order."""

    axis: Expr
    backward: bool


def scanned_dim(definition: Definition) -> int | None:
    body = definition.body
    if body.op != "reduce" or body.value[1] != PREFIX or body.args[1].op != "where":
        return None
    test, _, fill = body.args[1].args
    if not build.is_const(fill, identity(body.value[0], body.dtype)):
        return None
    tests = (build.apply("le", body.args[0], axis) for axis in definition.axes)
    dim = next((dim for dim, own in enumerate(tests) if own is test), None)
    return None if dim is None or definition.axes[dim] in body.args[1].args[1].axes else dim


def has_scan(exprs: Iterable[Expr]) -> bool:
    return bool(find(exprs, "scan"))


def scan(kind: str, axis: Expr, term: Expr) -> Expr:
    return node("scan", (axis, term), term.dtype, (kind,))


def _walk(indices: Sequence[Expr], dim: int, sizes: Sizes) -> Walk | None:
    """None unless one axis steps through a row, element by element and from its start or before."""
    steps = index.linear(indices[dim]) if index.is_index(indices[dim]) else {}
    first = steps.pop(None, build.ZERO)
    if len(steps) != 1:
        return None
    ((axis, step),) = steps.items()
    if axis is None or axis.op != "axis" or step not in (build.ONE, build.const(-1)):
        return None
    if any(axis in at.axes for other, at in enumerate(indices) if other != dim):
        return None
    walk = Walk(axis, step is not build.ONE)
    if walk.backward:
        first = build.sub(first, build.sub(axis.extent, 1))
    return walk if sizes.holds(build.apply("le", first, 0)) else None


class ScanStorage:
    """Keeps scans in kernels of their own kind, with their elementwise neighbours."""

    def __init__(self, definitions: Sequence[Definition], sizes: Sizes) -> None:
        self.sizes = sizes
        self.dims = {d.tensor: dim for d in definitions if (dim := scanned_dim(d)) is not None}
        self.reductions = {d.tensor for d in definitions if d.body.op == "reduce"} - set(self.dims)
        self.walks: dict[Tensor, Walk | None] = {}  # by the root of each stage that scans

    def must_store(
        self, tensor: Tensor, uses: Sequence[Use], stages: Mapping[Tensor, Stage]
    ) -> bool | None:
        """None where no scan is concerned."""
        if tensor in self.reductions and any(use.root in self.walks for use in uses):
            return True
        if tensor not in self.dims:
            return None
        root, places = uses[0].root, {use.indices for use in uses}
        if len(places) > MOST_PLACES or not self.reductions.isdisjoint(stages[root].inlined):
            return True
        most = 2 * self.sizes.count(tensor.shape)
        if any(u.root != root or u.missing or self.sizes.count(u.axes) > most for u in uses):
            return True
        walk, *others = {_walk(indices, self.dims[tensor], self.sizes) for indices in places}
        if others or walk is None or walk.axis not in stages[root].axes:
            return True
        return self.walks.get(root, walk) != walk

    def enter(self, tensor: Tensor, use: Use) -> Expr:
        """Note that a stage computes the scan. Returns the position at which it reads the term."""
        self.walks[use.root] = _walk(use.indices, self.dims[tensor], self.sizes)
        return use.indices[self.dims[tensor]]


def scan_at(definition: Definition, indices: Sequence[Expr], sizes: Sizes) -> Expr:
    """An element of a scan. One that is walked backward runs along the axis's mirror image."""
    dim, (bound, masked) = scanned_dim(definition), definition.body.args
    assert dim is not None
    walk = _walk(indices, dim, sizes)
    assert walk is not None, "the partition inlined a scan that no axis walks"
    table = {**dict(zip(definition.axes, indices, strict=True)), bound: indices[dim]}
    term = build.substitute(masked.args[1], table)
    term = build.where(build.in_range(indices[dim], bound.extent), term, masked.args[2])
    return scan(definition.body.value[0], mirror(walk.axis) if walk.backward else walk.axis, term)


def mirror(axis: Expr) -> Expr:
    return build.sub(build.sub(axis.extent, 1), axis)
