"""Definitions under revision: what the passes of the derivative add to and rewrite."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, compute_dtype
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.ir.shapes import indices_of


def own_load(definition: Definition) -> Expr:
    return build.load(definition.tensor, indices_of(definition.axes))


def is_view(definition: Definition) -> bool:
    return definition.body.op == "load" and len(definition.loads) == 1


def is_permutation(definition: Definition) -> bool:
    """True for a view that has each element of its base once."""
    if not is_view(definition):
        return False
    pairs = zip(definition.body.args, definition.body.value.shape, strict=True)
    moving = [(at, extent) for at, extent in pairs if extent is not build.ONE]
    plain = all(at.op == "axis" and at.extent is extent for at, extent in moving)
    axes = [at for at in indices_of(definition.axes) if at is not build.ZERO]
    return plain and len(moving) == len(axes) == len(definition.body.axes)


class Sheet:
    """They may stand in any order; `needed` sorts them."""

    def __init__(self, definitions: Iterable[Definition], names: Iterator[int] | None = None):
        self.definitions = {definition.tensor: definition for definition in definitions}
        self.names = names or itertools.count()

    def copy(self) -> "Sheet":
        return Sheet(self.definitions.values(), self.names)

    def __contains__(self, tensor: object) -> bool:
        return tensor in self.definitions

    def __getitem__(self, tensor: Tensor) -> Definition:
        return self.definitions[tensor]

    def define(
        self, axes: Sequence[Expr], body: Expr, source: str, dtype: torch.dtype | None = None
    ) -> Expr:
        """A new tensor over these axes, as a load of it."""
        own = tuple(build.axis(f"i{n}", axis.extent) for n, axis in enumerate(axes))
        shape = tuple(axis.extent for axis in axes)
        tensor = Tensor(f"d{next(self.names)}", shape, dtype or body.dtype)
        body = build.substitute(body, dict(zip(axes, indices_of(own), strict=True)))
        assert body.dtype == compute_dtype(tensor.dtype)
        self.definitions[tensor] = Definition(tensor, own, body, source)
        return build.load(tensor, indices_of(axes))

    def outline(self, expr: Expr, within: Definition, dtype: torch.dtype | None = None) -> Expr:
        """A part of a definition as a tensor of its own, which equal parts share."""
        axes = [axis for axis in within.scope if axis in expr.axes]
        load = self.define(axes, expr, within.source, dtype)
        new = self[load.value]
        for old in self.definitions.values():
            same = old.body is new.body and old.axes == new.axes and not old.role
            other = old.tensor not in (new.tensor, within.tensor)
            if same and other and old.tensor.dtype == new.tensor.dtype:
                del self.definitions[new.tensor]
                return build.load(old.tensor, load.args)
        return load

    def change(self, tensor: Tensor, **fields: object) -> None:
        self.definitions[tensor] = dataclasses.replace(self[tensor], **fields)  # type: ignore[arg-type]

    def rewrite(self, rule: Callable[[Expr], Expr | None]) -> None:
        for tensor, definition in list(self.definitions.items()):
            self.change(tensor, body=build.rewrite([definition.body], rule)[0])

    def rename(self, table: Mapping[Tensor, Tensor]) -> None:
        """Put other tensors, of the same shapes and types of arithmetic, in the place of some."""
        self.rewrite(
            lambda e: (
                build.load(table[e.value], e.args) if e.op == "load" and e.value in table else None
            )
        )
        self.definitions = {
            table.get(tensor, tensor): dataclasses.replace(d, tensor=table.get(tensor, tensor))
            for tensor, d in self.definitions.items()
        }

    def needed(self, roots: Iterable[Tensor], stop: Iterable[Tensor] = ()) -> list[Definition]:
        """What `roots` need, not looking behind `stop`; in their own order, where that runs."""
        seen, order = set(stop), []
        ranks = {tensor: n for n, tensor in enumerate(self.definitions)}

        def last_first(tensors: Iterable[Tensor]) -> list[Tensor]:
            return sorted((t for t in tensors if t in self), key=ranks.__getitem__, reverse=True)

        pending: list[Tensor | Definition] = [*last_first(roots)]
        while pending:
            top = pending.pop()
            if isinstance(top, Definition):
                order.append(top)
            elif top not in seen:
                seen.add(top)
                pending += [self[top], *last_first(load.value for load in self[top].loads)]
        return order


def readers_of(definitions: Iterable[Definition]) -> dict[Tensor, list[Definition]]:
    readers: dict[Tensor, list[Definition]] = defaultdict(list)
    for definition in definitions:
        for tensor in dict.fromkeys(load.value for load in definition.loads):
            readers[tensor].append(definition)
    return readers


def read_from_outside(definitions: Sequence[Definition]) -> list[Tensor]:
    own = {definition.tensor for definition in definitions}
    read = (load.value for definition in definitions for load in definition.loads)
    return list(dict.fromkeys(tensor for tensor in read if tensor not in own))
