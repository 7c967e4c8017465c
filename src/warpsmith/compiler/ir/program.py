"""Programs: tensors defined one after another, element by element."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import INDEX, Expr, Tensor, compute_dtype, find, postorder
from warpsmith.compiler.ir.shapes import indices_of


@dataclass(frozen=True)
class Definition:
    """`tensor[axes] = body`. A reduction, if there is one, is the whole body."""

    tensor: Tensor
    axes: tuple[Expr, ...]
    body: Expr
    source: str = ""  # the user's file and line
    # No gradient passes a detached tensor. The other two overrule the choice of what to store.
    role: Literal["", "detached", "stored", "recomputed"] = ""

    def at(self, indices: Sequence[Expr]) -> Expr:
        return build.substitute(self.body, dict(zip(self.axes, indices, strict=True)))

    @property
    def scope(self) -> tuple[Expr, ...]:
        """Its axes, and that of its reduction."""
        return (*self.axes, self.body.args[0]) if self.body.op == "reduce" else self.axes

    @property
    def term(self) -> Expr:
        """Its body, or what that reduces."""
        return self.body.args[1] if self.body.op == "reduce" else self.body

    @functools.cached_property
    def loads(self) -> tuple[Expr, ...]:
        return tuple(find([self.body], "load"))


@dataclass(frozen=True)
class Program:
    inputs: tuple[Tensor, ...]
    definitions: tuple[Definition, ...]
    outputs: tuple[Tensor, ...]
    # For each output, its dimensions from outermost in memory to innermost. Empty: row-major.
    orders: tuple[tuple[int, ...], ...] = ()
    exact: bool = False  # it and another program compute the same terms, and must agree

    def sizes(self) -> list[str]:
        """The names of its run-time integers, in order of appearance."""
        exprs = [extent for tensor in self.inputs for extent in tensor.shape]
        for definition in self.definitions:
            exprs += [*definition.tensor.shape, definition.body]
        return [expr.value for expr in find(exprs, "size")]


@dataclass
class Builder:
    """Collects definitions. Front ends set `source` as they go."""

    definitions: dict[Tensor, Definition] = field(default_factory=dict)
    source: str = ""

    def define(
        self,
        shape: Sequence[Expr],
        dtype: torch.dtype,
        body: Callable[..., Expr],
        name: str = "",
    ) -> Tensor:
        """Define a tensor by a function of its indices. Reductions may stand anywhere in it."""
        axes = tuple(build.axis(f"i{n}", extent) for n, extent in enumerate(shape))
        value = body(*indices_of(axes))
        return self._add(axes, dtype, build.cast(value, dtype), name)

    def tabulate(
        self, axes: Sequence[Expr], value: Expr, dtype: torch.dtype, name: str = ""
    ) -> Tensor:
        """Define a tensor that holds an expression for all values of these axes."""
        return self.define(
            [axis.extent for axis in axes],
            dtype,
            lambda *at: build.substitute(value, dict(zip(axes, at, strict=True))),
            name,
        )

    def _add(self, axes: tuple[Expr, ...], dtype: torch.dtype, body: Expr, name: str) -> Tensor:
        scope = (*axes, body.args[0]) if body.op == "reduce" else axes
        top = body.args[1] if body.op == "reduce" else body
        inner = [e for e in postorder([top], lambda e: e.op != "reduce") if e.op == "reduce"]
        top = build.replace([top], {expr: self._outline(expr, scope) for expr in inner})[0]
        body = build.rebuild(body, (body.args[0], top)) if body.op == "reduce" else top
        shape = tuple(axis.extent for axis in axes)
        tensor = Tensor(name or f"t{len(self.definitions)}", shape, dtype)
        self.definitions[tensor] = Definition(tensor, axes, body, self.source)
        return tensor

    def _outline(self, reduction: Expr, scope: Sequence[Expr]) -> Expr:
        used = [axis for axis in scope if axis in reduction.axes]
        return build.load(self.tabulate(used, reduction, reduction.dtype), used)

    def since(self, first: int) -> list[Definition]:
        """All but the `first` definitions, without walking through those."""
        count = len(self.definitions) - first
        return list(itertools.islice(reversed(self.definitions.values()), count))[::-1]

    def merge_since(self, first: int) -> None:
        """Spell out each later definition in terms of those before `first`, sums apart.

        A gradient then skips a branch that was not taken, even if that overflowed on the way.
        """
        merged: dict[Tensor, Definition] = {}

        def expand(e: Expr) -> Expr | None:
            return merged[e.value].at(e.args) if e.op == "load" and e.value in merged else None

        for old in self.since(first):
            if old.body.op != "reduce":
                new = replace(old, body=build.rewrite([old.body], expand)[0])
                self.definitions[old.tensor] = merged[old.tensor] = new

    def program(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Program:
        needed = closure(self.definitions, outputs, stop=inputs)
        return Program(tuple(inputs), tuple(needed), tuple(outputs))


def closure(
    definitions: dict[Tensor, Definition], roots: Iterable[Tensor], stop: Iterable[Tensor] = ()
) -> list[Definition]:
    """The definitions that `roots` need, in order, not looking behind `stop`."""
    needed, stop = set(roots), set(stop)
    found = []
    for tensor, definition in reversed(definitions.items()):
        if tensor in needed and tensor not in stop:
            found.append(definition)
            needed.update(load.value for load in definition.loads)
    return found[::-1]


def transform(
    program: Program, sizes: dict[Expr, Expr], names: dict[Tensor, str] | None = None
) -> Program:
    """Replace run-time sizes, by constants or by other sizes, and rename tensors."""
    tensors: dict[Tensor, Tensor] = {}

    def convert(tensor: Tensor) -> Tensor:
        shape = tuple(build.replace(tensor.shape, sizes))
        tensors[tensor] = Tensor((names or {}).get(tensor, tensor.name), shape, tensor.dtype)
        return tensors[tensor]

    inputs = tuple(convert(tensor) for tensor in program.inputs)
    definitions = []
    for old in program.definitions:
        tensor = convert(old.tensor)
        axes = tuple(build.replace(old.axes, sizes))
        body = build.rewrite(
            build.replace([old.body], sizes),
            lambda e: build.load(tensors[e.value], e.args) if e.op == "load" else None,
        )[0]
        body = build.substitute(body, {a: build.ZERO for a in axes if a.extent is build.ONE})
        definitions.append(Definition(tensor, axes, body, old.source, old.role))
    outputs = tuple(tensors[tensor] for tensor in program.outputs)
    return Program(inputs, tuple(definitions), outputs, program.orders, program.exact)


def check(program: Program) -> None:
    """The IR's verifier. A failure is a bug in a front end or a pass, never the user's."""
    known = set(program.inputs)
    for definition in program.definitions:
        tensor, body = definition.tensor, definition.body
        rules = {
            "is defined twice": tensor not in known,
            "has axes unlike its shape": tuple(a.extent for a in definition.axes) == tensor.shape,
            "has a size that is not known on the host": all(e.on_host for e in tensor.shape),
            "has an unbound axis": body.axes <= set(definition.axes),
            "has a body of another type": body.dtype == compute_dtype(tensor.dtype),
            "has a nested reduction": set(find([body], "reduce")) <= {body},
            "reads an undefined tensor": all(e.value in known for e in definition.loads),
            "has an index that is no integer": all(
                arg.dtype == INDEX for e in definition.loads for arg in e.args
            ),
        }
        for fault, holds in rules.items():
            if not holds:
                raise AssertionError(f"malformed program: {tensor.name} {fault}")
        known.add(tensor)
    if not {definition.tensor for definition in program.definitions} >= set(program.outputs):
        raise AssertionError("malformed program: an output has no definition")
