"""Prints tile loops as PyTorch operations. This is the back end wherever Triton is not."""

import contextlib
import string
from collections.abc import Iterator, Sequence

from warpsmith.compiler.emit.source import Source, TilePrinter, Value, number, unproven, window
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, postorder
from warpsmith.compiler.ir.ops import OPS
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import Kernel, Loop

_DIVISIONS = ("floordiv", "truncdiv", "mod", "fmod")
_CHECKED = """def checked(index, size):
    if ((index < 0) | (index >= size)).any():
        raise IndexError(f"an index is out of range for size {int(size)}")
    return index
"""


def emit_torch(kernel: Kernel, sizes: Sizes, name: str) -> Source:
    return _TorchPrinter(kernel, sizes, name).emit()


def _certainly_used(roots: Sequence[Expr]) -> set[Expr]:
    """The nodes that may raise. The pieces of a `cat` or a padding are also computed outside their
    range and then dropped, and a bad index or divisor there is not the user's."""

    def by_position(expr: Expr) -> bool:
        return expr.op == "where" and not expr.args[0].reads

    return set(postorder(roots, lambda expr: not by_position(expr)))


class _TorchPrinter(TilePrinter):
    def __init__(self, kernel: Kernel, sizes: Sizes, name: str) -> None:
        super().__init__(kernel, sizes, name)
        self.constants: dict[str, str] = {}
        self.checks = False
        self.certain = _certainly_used(kernel.exprs())

    def emit(self) -> Source:
        with contextlib.ExitStack() as loops:
            for axis in self.kernel.grid:
                loops.enter_context(
                    self._tiles(axis, f"range(0, {self.length(axis)}, {self.block(axis)})")
                )
            if bands := self.kernel.bands:
                start, stop = self._ends(bands.axis)
                self.line(f"{start} = {bands.rows.value}_start // {self.block(bands.rows)}")
                self.line(f"{stop} = {start} + 1")
            self.statements(self.kernel.body)
        source = self.source
        parameters = ", ".join([*source.tensors, *source.scalars, *source.blocks])
        lines = ["import torch", "", "", *([_CHECKED, ""] if self.checks else []), *self.header()]
        lines += [
            f"def {source.name}({parameters}):",
            f"    device = {list(source.tensors)[-1]}.device",
        ]
        lines += [f"    {name} = {text}" for text, name in self.constants.items()]
        source.text = "\n".join([*lines, self.body(), ""])
        return source

    @contextlib.contextmanager
    def _tiles(self, axis: Expr, starts: str) -> Iterator[None]:
        name = axis.value
        self.line(f"for {name}_start in {starts}:")
        with self.indented():
            self.line(f"{name}_stop = min({name}_start + {self.block(axis)}, {self.length(axis)})")
            yield

    def _ends(self, axis: Expr) -> tuple[str, str]:
        if self.kernel.tiles[axis].place == "whole":
            return "0", self.length(axis)
        return f"{axis.value}_start", f"{axis.value}_stop"

    def _shape(self, dims: Sequence[Expr]) -> str:
        ends = map(self._ends, dims)
        return (
            f"[{', '.join(stop if start == '0' else f'{stop} - {start}' for start, stop in ends)}]"
        )

    def _spread(self, value: Value, dims: Sequence[Expr]) -> str:
        if tuple(dims) == value.dims:
            return value.text
        return f"{self.align(value, dims)}.expand({self._shape(dims)})"

    def constant(self, expr: Expr) -> Value:
        if expr.dtype.is_floating_point:
            return self.host_value(number(build.representable(expr)), expr)
        return self.host_value(number(expr.value), expr)

    def host_value(self, name: str, expr: Expr) -> Value:
        text = f"torch.full((), {name}, dtype={expr.dtype}, device=device)"
        return Value(self.constants.setdefault(text, f"c{len(self.constants)}"))

    def positions(self, axis: Expr) -> Value:
        return self.fresh(f"torch.arange({', '.join(self._ends(axis))}, device=device)", (axis,))

    def _slice(self, access: Expr) -> Value | None:
        box = window(access, self.sizes)
        if box is None:
            return None
        dims = self.kernel.dims(access.axes)
        strides = tuple(box.strides[box.axes.index(axis)] for axis in dims)
        name = self.windowed(type(box)(box.tensor, dims, strides, box.offset))
        slices = [
            ":" if start == "0" else f"{start}:{stop}" for start, stop in map(self._ends, dims)
        ]
        return Value(f"{name}[{', '.join(slices) or '...'}]", dims)

    def _gather(self, access: Expr) -> Value:
        doubtful = dict(unproven(access, self.sizes))
        indices = []
        for at, extent in zip(access.args, access.value.shape, strict=True):
            checked = at.op == "checked" and at.args[1] is extent and at in self.certain
            if at in doubtful and not checked:
                value = self.value(at)
                indices.append(
                    self.fresh(f"{value.text}.clamp(0, {self.scalar(extent)} - 1)", value.dims)
                )
            else:
                indices.append(self.value(at))
        dims = self.join(indices)
        return Value(
            f"{self.tensor(access.value)}[{', '.join(self.align(i, dims) for i in indices)}]", dims
        )

    def load(self, expr: Expr) -> Value:
        if build.ZERO in expr.value.shape:
            return self.constant(build.const(0, expr.dtype))
        tile = self._slice(expr) or self._gather(expr)
        value = self.fresh(tile.text + ".float()" * (expr.dtype != expr.value.dtype), tile.dims)
        for at in expr.args:
            if at.op == "checked" and at not in self.certain and expr.dtype.is_floating_point:
                fine = self.align(self.value(build.in_range(*at.args)), value.dims)
                value = self.fresh(f"torch.where({fine}, {value.text}, torch.nan)", value.dims)
        return value

    def store(self, target: Expr, value: Value) -> None:
        tile = self._slice(target) or self._gather(target)
        self.line(f"{tile.text} = {self.align(value, tile.dims)}.to({target.value.dtype})")

    def _along(self, expr: Expr) -> Value:
        (axis, term), kind = expr.args, expr.value[0]
        dims = self.kernel.dims(expr.axes)
        text = f"{self._spread(self.value(term), dims)}.cum{kind}({dims.index(axis)}"
        ending = ").values" if kind in ("max", "min") else f", dtype={expr.dtype})"
        return self.fresh(text + ending, dims)

    def elementwise(self, expr: Expr) -> Value:
        if expr.op == "along":
            return self._along(expr)
        args = [self.value(arg) for arg in expr.args]
        dims = self.join(args)
        if expr not in self.certain:
            if expr.op == "checked":
                return args[0]
            divides = expr.op in _DIVISIONS and not expr.dtype.is_floating_point
            if divides and not expr.args[1].on_host:
                args[1] = self.fresh(f"{args[1].text} + ({args[1].text} == 0)", args[1].dims)
        self.checks |= expr.op == "checked"
        special = {"cast": f"{{0}}.to({expr.dtype})", "round": f"{{0}}.to({expr.value}).float()"}
        template = {**special, "checked": "checked({0}, {1})"}.get(expr.op) or OPS[expr.op].torch
        return self.fresh(template.format(*(self.align(arg, dims) for arg in args)), dims)

    def across(self, expr: Expr, term: Value) -> Value:
        axis, kind = expr.args[0], expr.value[0]
        dims = self.join([term, Value("", (axis,))])
        dim = dims.index(axis)
        methods = {"sum": f"sum({dim}, dtype={expr.dtype})", "last": f"select({dim}, -1)"}
        method = methods.get(kind, f"a{kind}({dim})")
        return self.fresh(
            f"{self._spread(term, dims)}.{method}", tuple(a for a in dims if a is not axis)
        )

    def dot(self, expr: Expr, left: Value, right: Value) -> Value:
        axis, precision = expr.args[0], expr.value[1]
        every = self.join([left, right, Value("", (axis,))])
        letters = dict(zip(every, string.ascii_letters, strict=False))
        texts, subscripts = [], []
        for operand, value in zip(expr.args[1:], (left, right), strict=True):
            dims = self.join([value, Value("", (axis,))])
            rounds = precision is not None and not build.exact_in(operand, precision)
            texts.append(
                self._spread(value, dims) + (f".to({precision}).float()" if rounds else "")
            )
            subscripts.append("".join(letters[a] for a in dims))
        dims = tuple(a for a in every if a is not axis)
        equation = f"{','.join(subscripts)}->{''.join(letters[a] for a in dims)}"
        return self.fresh(f'torch.einsum("{equation}", {", ".join(texts)})', dims)

    def initial(self, var: Expr, value: Value) -> str:
        return self._spread(value, self.kernel.dims(var.axes))

    def loop(
        self, loop: Loop, spans: list[tuple[str, str]]
    ) -> contextlib.AbstractContextManager[None]:
        step = self.block(loop.axis)
        ranges = [f"range(int({a}) * {step}, int({b}) * {step}, {step})" for a, b in spans]
        if len(ranges) > 1:
            return self._tiles(loop.axis, f"({', '.join('*' + text for text in ranges)})")
        return self._tiles(
            loop.axis, ranges[0] if ranges else f"range(0, {self.length(loop.axis)}, {step})"
        )
