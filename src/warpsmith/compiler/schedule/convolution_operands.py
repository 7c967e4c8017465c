"""Leaves a convolution's loop nothing but loads, which Triton copies ahead, and a product.

It adds one kind of node to the tile IR: `masked(condition, load)`, which is zero, and reads
nothing, where the condition is false.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, find, node
from warpsmith.compiler.schedule.convolutions import convolutions_in
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.operands import precision
from warpsmith.compiler.schedule.tiles import Assign, Kernel, Loop, Statement, block, exprs_of


@dataclass(frozen=True)
class Convolved(Fused):
    """A convolution's stage with the `copy` that packs its input, which a schedule may skip."""

    copy: Fused | None = None

    def __str__(self) -> str:
        return f"{self.copy}\n\n{super().__str__()}"


def join_copies(stages: Sequence[Fused]) -> list[Fused]:
    """Give each convolution the stage that packs its input, if that computes nothing."""
    done: list[Fused] = []
    for stage in stages:
        inputs = {find([c], "load")[0].value for c in convolutions_in(stage.values)}
        copy = next((s for s in done if set(s.written()) == inputs and _only_copies(s)), None)
        if copy is None or any(copy.feeds(other) for other in stages if other is not stage):
            done.append(stage)
        else:
            done.remove(copy)
            done.append(
                Convolved(stage.axes, stage.targets, stage.values, stage.sources, copy=copy)
            )
    return done


def _only_copies(stage: Fused) -> bool:
    plain = all(at.op == "axis" or at is build.ZERO for at in stage.targets[0].args)
    conditions, load, _ = _peeled(stage.values[0])
    if type(stage) is not Fused or not plain or load.op != "load":
        return False
    moves = not any(expr.reads for expr in (*conditions, *load.args))
    return moves and load.axes == set(stage.axes) and load.value.dtype == stage.written()[0].dtype


def _peeled(operand: Expr) -> tuple[list[Expr], Expr, bool]:
    """Where it is not zero, what it is there, and whether that is rounded to TF32."""
    conditions: list[Expr] = []
    rounded = False
    while operand.op == "tf32" or (operand.op == "where" and build.is_const(operand.args[2], 0)):
        rounded |= operand.op == "tf32"
        conditions += operand.args[:-2]
        operand = operand.args[operand.op == "where"]
    return conditions, operand, rounded


def tightened(
    kernel: Kernel, body: Sequence[Statement], skipped: Fused | None
) -> Iterator[Statement]:
    """With a copy that is `skipped`, its elements are read from where it would take them."""
    rule = functools.partial(_rule, kernel, skipped)
    for statement in body:
        if isinstance(statement, Loop):
            inner = tuple(tightened(kernel, statement.body, skipped))
            yield _shortened(dataclasses.replace(statement, body=inner))
        elif isinstance(statement, Assign):
            values = build.rewrite([*statement.values.values()], rule)
            yield Assign(dict(zip(statement.values, values, strict=True)))
        else:
            yield statement


def _rule(kernel: Kernel, skipped: Fused | None, expr: Expr) -> Expr | None:
    if skipped and expr.op == "load" and expr.value == skipped.targets[0].value:
        pairs = zip(skipped.targets[0].args, expr.args, strict=True)
        return build.substitute(skipped.values[0], {a: at for a, at in pairs if a.op == "axis"})
    if expr.op != "dot":
        return None
    axis, *operands = expr.args
    exact = precision([_peeled(operand)[1] for operand in operands], None)
    masked = (_masked(kernel, operand) for operand in operands)
    return node("dot", (axis, *masked), expr.dtype, ("dot", exact))


def _masked(kernel: Kernel, operand: Expr) -> Expr:
    conditions, value, rounded = _peeled(operand)
    if value.op != "load" or kernel.dims(value.axes) != kernel.dims(operand.axes):
        return operand
    # A load gives zero anyway where its tile overhangs.
    if tests := [condition for condition in conditions if condition.op != "inside"]:
        value = node("masked", (build.every(tests), value), value.dtype, value.value)
    return build.apply("tf32", value) if rounded else value


def _shortened(loop: Loop) -> Loop:
    """End the product's loop at the last term that its phase has."""
    exprs = [e for s in loop.body if isinstance(s, Assign) for e in exprs_of(s)]
    if len(find(exprs, "dot")) != 1 or loop.spans:
        return loop
    for test in (masked.args[0] for masked in find(exprs, "masked")):
        while test.op == "and":
            test = test.args[0]
        if test.op == "lt" and test.args[0] is loop.axis:
            size = block(loop.axis)
            stop = node("truncdiv", (build.add(test.args[1], build.sub(size, 1)), size), size.dtype)
            return dataclasses.replace(loop, spans=((build.ZERO, stop),))
    return loop
