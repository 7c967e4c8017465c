"""The work of one of warpsmith's fused regions, read from its definitions."""

import collections
import math
from collections.abc import Sequence
from typing import Any

from warpsmith.analysis import operands, work
from warpsmith.compiler.chunked import Chunked
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.ir.build import host_value
from warpsmith.compiler.ir.nodes import Expr, Tensor, find


def count(region: Compiled | Chunked, args: Sequence[Any], results: Any) -> tuple[work.Work, str]:
    """Its work, and the user's line that has most of it.

    How many masked tiles a kernel skips depends on the data, so its arithmetic is left unknown.
    """
    program, sizes = region.program, region.sizes(args)

    def points(axes: Sequence[Expr] | frozenset[Expr]) -> int:
        return math.prod(int(host_value(axis.extent, sizes)) for axis in axes)

    loaded: collections.Counter[Tensor] = collections.Counter()
    lines: collections.Counter[str] = collections.Counter()
    products = others = 0
    for definition in program.definitions:
        body, size = definition.body, points(definition.scope)
        for load in definition.loads:
            loaded[load.value] += points(load.axes)
        lines[definition.source] += size
        if body.op == "reduce" and body.value[0] == "sum" and find([body.args[1]], "mul"):
            products += 2 * size
        elif body.op == "reduce":
            others += size
    given = operands.of_value(args[: len(program.inputs)])
    moved = sum(min(it.bytes, loaded[t] * it.itemsize) for t, it in zip(program.inputs, given))
    floats = [it for it in given if "float" in it.dtype]
    dtype = max(floats, key=lambda it: it.elements).dtype if floats else "float32"
    steps = [step for part in region.programs() for _, plan in part.plans for step in plan.steps]
    skips = any(getattr(step.kernel, "skips", False) for step in steps)
    done = work.Work(
        None if skips else products + others,
        moved + work.read(operands.of_value(results)),
        dtype,
        matrix=products > others,
    )
    return done, max(lines, key=lines.__getitem__, default="")
