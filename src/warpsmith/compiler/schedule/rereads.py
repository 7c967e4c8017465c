"""Helps a kernel that passes over a long row several times to find it in the cache again."""

import dataclasses

import torch

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find
from warpsmith.compiler.schedule.tiles import Kernel, Loop, exprs_in
from warpsmith.compiler.schedule.tiling import Shape


def _passes(kernel: Kernel) -> dict[int, list[Expr]]:
    """Each outermost loop's place in the body, and its accesses that no other block shares."""
    passes = {}
    for place, loop in enumerate(kernel.body):
        if isinstance(loop, Loop):
            accesses = find(exprs_in(loop.body), "load")
            passes[place] = [a for a in accesses if a.axes >= {loop.axis, *kernel.grid}]
    return passes


def read_again(kernel: Kernel) -> list[Expr]:
    """The loads whose tensor a later pass reads too."""
    passes = list(_passes(kernel).values())
    return [
        load
        for n, loads in enumerate(passes)
        for load in loads
        if any(load.value == other.value for later in passes[n + 1 :] for other in later)
    ]


def label_in_32_bits(axis: Expr, expr: Expr) -> Expr | None:
    """`kept & (label == j)` becomes one comparison for each element, where 64 bits take three."""
    if expr.op == "eq" and axis in expr.args:
        label = expr.args[expr.args[0] is axis]
        if label.reads and axis not in label.axes:
            label = build.where(build.in_range(label, axis.extent), label, -1)
            return build.apply("eq", *(build.cast(x, torch.int32) for x in (label, axis)))
    for kept, test in (expr.args, expr.args[::-1]) if expr.op == "and" else ():
        place = build.cast(axis, torch.int32)
        if test.op == "eq" and test.args[1] is place and axis not in kept.axes:
            return build.apply("eq", build.where(kept, test.args[0], -1), place)
    return None


def arrange_passes(kernel: Kernel, shape: Shape) -> None:
    """Each pass starts where the last one ended, and what is done with leaves the cache first."""
    again = read_again(kernel)
    for n, (place, accesses) in enumerate(_passes(kernel).items()):
        loop = kernel.body[place]
        assert isinstance(loop, Loop)
        backward = n % 2 == 1 and loop.spans is None
        kernel.body[place] = dataclasses.replace(loop, backward=backward, stages=shape.stages)
        for access in accesses:
            if access not in again or shape.pin:
                kernel.evictions[access] = "last" if access in again else "first"
    kernel.mention("rows read again from the cache")
