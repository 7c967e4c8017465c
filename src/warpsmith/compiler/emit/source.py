"""What the printers share: walking the tile IR, naming values, and never computing one twice."""

import abc
import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warpsmith.compiler.emit.tidy import tidy
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr, Tensor, find, postorder
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import (
    Assign,
    Kernel,
    Let,
    Loop,
    Statement,
    Store,
    assigned,
    block,
    length,
)


class Value(NamedTuple):
    text: str
    dims: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Window:
    """A tensor seen as a box with one dimension for each of `axes`."""

    tensor: Tensor
    axes: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr

    def in_copy_order(self, dims: Sequence[Expr]) -> "Window":
        """With a tile's `dims` last, and of those the contiguous one, as the copy engine wants."""
        steps = dict(zip(self.axes, self.strides, strict=True))
        axes = tuple(sorted(steps, key=lambda a: (a in dims, steps[a] is build.ONE, a.value)))
        return Window(self.tensor, axes, tuple(steps[axis] for axis in axes), self.offset)

    def alignments(self) -> list[Expr]:
        """The conditions under which every row starts at a multiple of 16 bytes."""
        unit, starts = 16 // self.tensor.dtype.itemsize, (self.offset, *self.strides[:-1])
        return [build.apply("eq", build.apply("mod", start, unit), 0) for start in starts]


@dataclass
class Source:
    """A function's text, and what to pass for each parameter, in order."""

    name: str
    text: str
    tensors: dict[str, Tensor | Window] = field(default_factory=dict)
    scalars: dict[str, Expr] = field(default_factory=dict)
    blocks: dict[str, Expr] = field(default_factory=dict)  # the axis whose block size it is
    general: list[str] = field(default_factory=list)  # scalars whose divisibility is of no use
    boxes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Gluon's: a window's copies


def comment(text: str) -> str:
    """Users' text on one line, where it can only ever be a comment."""
    return "# " + re.sub(r"[^\x20-\x7e]|\\", "?", text).replace("coding", "c?ding")


def number(value: float) -> str:
    text = repr(value)
    if text in ("inf", "-inf", "nan"):
        return f'float("{text}")'
    return f"({text})" if text.startswith("-") else text


@functools.lru_cache(maxsize=1 << 14)
def _variables(expr: Expr) -> frozenset[Expr]:
    return frozenset(find([expr], "var"))


def unproven(load: Expr, sizes: Sizes) -> list[tuple[Expr, Expr]]:
    """The indices of a load that may be out of bounds, each with its bound."""
    pairs = zip(load.args, load.value.shape, strict=True)
    return [(at, extent) for at, extent in pairs if not sizes.within(at, extent)]


def window(load: Expr, sizes: Sizes) -> Window | None:
    """The load as a box, if it is in bounds and steps evenly along each axis."""
    if unproven(load, sizes):
        return None
    parts = index.linear(sizes.address(load))
    offset = parts.pop(None, build.ZERO)
    axes = tuple(part for part in parts if part is not None and part.op == "axis")
    if set(axes) != load.axes or len(axes) != len(parts):
        return None
    if not all(map(sizes.nonnegative, parts.values())):
        return None
    return Window(load.value, axes, tuple(parts[axis] for axis in axes), offset)


class TilePrinter(abc.ABC):
    leaves: tuple[str, ...] = ("load", "var", "axis")  # nodes whose operands are not computed first

    def __init__(self, kernel: Kernel, sizes: Sizes, name: str) -> None:
        self.kernel, self.sizes = kernel, sizes
        self.source = Source(name, "")
        self.lines: list[str] = []
        self.depth = 1
        self.values: dict[Expr, Value] = {}
        self.temporaries = 0
        written = kernel.written()
        read = [tensor for tensor in kernel.tensors() if tensor not in written]
        self.names = {t: f"x{n}" for n, t in enumerate(read)} | {
            t: f"y{n}" for n, t in enumerate(written)
        }

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def fresh(self, text: str, dims: tuple[Expr, ...] = ()) -> Value:
        self.temporaries += 1
        self.line(f"t{self.temporaries} = {text}")
        return Value(f"t{self.temporaries}", dims)

    @contextlib.contextmanager
    def indented(self) -> Iterator[None]:
        """Values computed in a block are forgotten after it."""
        outer = dict(self.values)
        self.depth += 1
        yield
        self.depth -= 1
        self.values = outer

    def tensor(self, tensor: Tensor) -> str:
        self.source.tensors[self.names[tensor]] = tensor
        return self.names[tensor]

    def windowed(self, box: Window) -> str:
        for name, known in self.source.tensors.items():
            if known == box:
                return name
        name = f"{self.names[box.tensor]}_tiles{len(self.source.tensors)}"
        self.source.tensors[name] = box
        return name

    def scalar(self, expr: Expr) -> str:
        """A parameter for a value that follows from sizes, so that the text serves all sizes."""
        for name, known in self.source.scalars.items():
            if known is expr and name.startswith("s"):
                return name
        name = f"s{len(self.source.scalars)}"
        self.source.scalars[name] = expr
        return name

    def length(self, axis: Expr) -> str:
        self.source.scalars[length(axis).value] = axis.extent
        return str(length(axis).value)

    def block(self, axis: Expr) -> str:
        self.source.blocks[block(axis).value] = axis
        return str(block(axis).value)

    def parameter(self, expr: Expr) -> str:
        axis = next(a for a in self.kernel.tiles if expr in (length(a), block(a)))
        return self.length(axis) if expr is length(axis) else self.block(axis)

    def join(self, values: Sequence[Value]) -> tuple[Expr, ...]:
        return self.kernel.dims(frozenset(axis for value in values for axis in value.dims))

    @staticmethod
    def align(value: Value, dims: Sequence[Expr]) -> str:
        """The value with a unit dimension for each of `dims` that it lacks."""
        if not value.dims or len(value.dims) == len(dims):
            return value.text
        return f"{value.text}[{', '.join(':' if axis in value.dims else 'None' for axis in dims)}]"

    def value(self, root: Expr) -> Value:
        def descend(expr: Expr) -> bool:
            return expr not in self.values and expr.op not in self.leaves and not _lifted(expr)

        # A reduced axis is no operand: only its tile's size matters.
        for expr in postorder([root], descend):
            if expr not in self.values and (expr.op != "axis" or expr is root):
                self.values[expr] = self._compute(expr)
        return self.values[root]

    def _compute(self, expr: Expr) -> Value:
        if expr.op == "var":
            return Value(expr.value, self.kernel.dims(expr.axes))
        if expr.op == "const":
            return self.constant(expr)
        if expr.op == "param" or _lifted(expr):
            return self.host_value(
                self.parameter(expr) if expr.op == "param" else self.scalar(expr), expr
            )
        if expr.op == "axis":
            return self.positions(expr)
        if expr.op == "load":
            return self.load(expr)
        if expr.op == "across":
            return self.across(expr, self.value(expr.args[1]))
        if expr.op == "dot":
            return self.dot(expr, self.value(expr.args[1]), self.value(expr.args[2]))
        return self.elementwise(expr)

    def _forget(self, variables: set[Expr]) -> None:
        self.values = {
            e: v
            for e, v in self.values.items()
            if not e.reads or variables.isdisjoint(_variables(e))
        }

    def statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Let(exprs):
                    for expr in exprs:
                        self.value(expr)
                case Assign(values):
                    texts = [self.initial(var, self.value(expr)) for var, expr in values.items()]
                    self.line(f"{', '.join(var.value for var in values)} = {', '.join(texts)}")
                    self._forget(set(values))
                case Store(target, value):
                    self.store(target, self.value(value))
                case Loop():
                    spans = [
                        (self.value(a).text, self.value(b).text) for a, b in statement.spans or ()
                    ]
                    self._forget(assigned(statement.body))
                    if statement.note:
                        self.line(comment(statement.note))
                    with self.loop(statement, spans):
                        self.statements(statement.body)

    def body(self) -> str:
        return "\n".join(tidy(self.lines))

    def header(self) -> list[str]:
        return [comment(f"from {source}") for source in self.kernel.sources]

    @abc.abstractmethod
    def constant(self, expr: Expr) -> Value: ...

    @abc.abstractmethod
    def host_value(self, name: str, expr: Expr) -> Value: ...

    @abc.abstractmethod
    def positions(self, axis: Expr) -> Value: ...

    @abc.abstractmethod
    def load(self, expr: Expr) -> Value: ...

    @abc.abstractmethod
    def elementwise(self, expr: Expr) -> Value: ...

    @abc.abstractmethod
    def across(self, expr: Expr, term: Value) -> Value: ...

    @abc.abstractmethod
    def dot(self, expr: Expr, left: Value, right: Value) -> Value: ...

    @abc.abstractmethod
    def initial(self, var: Expr, value: Value) -> str:
        """The value, broadcast to the variable's shape."""

    @abc.abstractmethod
    def store(self, target: Expr, value: Value) -> None: ...

    @abc.abstractmethod
    def loop(
        self, loop: Loop, spans: list[tuple[str, str]]
    ) -> contextlib.AbstractContextManager[None]: ...


@functools.lru_cache(maxsize=1 << 14)
def _lifted(expr: Expr) -> bool:
    return expr.on_host and expr.op != "const" and not find([expr], "param")
