"""What a plan knows about the call that it is made for, and what it demands of later calls."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import Expr, Tensor, find

# How a dimension is laid out: stride 0, stride 1, some other stride, or ("after", k): just
# outside dimension k.
Stride = str | tuple[str, int]


@dataclass(frozen=True)
class Layout:
    strides: tuple[Stride, ...]
    aligned: bool  # its address and its free strides are multiples of 16 bytes


class Specialise(Exception):
    """Planning must start again with these sizes as constants."""

    def __init__(self, exprs: Iterable[Expr]) -> None:
        self.names = [size.value for size in find(exprs, "size")]


def layout_of(shape: Sequence[int], strides: Sequence[int], address: int, itemsize: int) -> Layout:
    kinds: list[Stride] = []
    for extent, stride in zip(shape, strides, strict=True):
        inner = [k for k, n in enumerate(shape) if n > 1 and n * strides[k] == stride]
        if extent <= 1 or stride == 0:
            kinds.append("zero")
        else:
            kinds.append("one" if stride == 1 else ("after", inner[0]) if inner else "free")
    free = [
        stride * itemsize for stride, kind in zip(strides, kinds, strict=True) if kind == "free"
    ]
    return Layout(tuple(kinds), all(n % 16 == 0 for n in (address, *free)))


def order_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The dimensions from outermost in memory to innermost; row-major if some are broadcast."""
    if any(stride == 0 and extent > 1 for extent, stride in zip(shape, strides, strict=True)):
        return tuple(range(len(shape)))
    return tuple(sorted(range(len(shape)), key=lambda dim: (-strides[dim], -shape[dim])))


def stride_name(tensor: Tensor, dim: int) -> str:
    return f"{tensor.name}_stride{dim}"


def dense_strides(shape: Sequence[Expr], order: Sequence[int] = ()) -> tuple[Expr, ...]:
    strides = [build.ONE] * len(shape)
    step = build.ONE
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, build.mul(step, shape[dim])
    return tuple(strides)


@dataclass
class Sizes:
    """Example values guide choices freely. What correctness rests on is recorded as a guard."""

    values: Mapping[str, int]
    strides: dict[Tensor, tuple[Expr, ...]] = field(default_factory=dict)
    unaligned: set[Tensor] = field(default_factory=set)
    guards: dict[Expr, None] = field(default_factory=dict)
    exact: bool = False  # see `Program`

    def __call__(self, expr: Expr) -> int:
        """The example value of a size, or the extent of an axis."""
        return int(build.host_value(expr.extent if expr.op == "axis" else expr, self.values))

    def count(self, exprs: Iterable[Expr]) -> int:
        return math.prod(self(expr) for expr in exprs)

    def holds(self, condition: Expr) -> bool:
        """Test a condition on the example; if it is true, later calls must meet it too."""
        true = bool(build.host_value(condition, self.values))
        if true and condition is not build.TRUE:
            self.guards[condition] = None
        return true

    def nonnegative(self, value: Expr) -> bool:
        """True if an index is at least zero for all values of its axes, at these sizes."""
        low = index.bounds(index.poly(value))[0] if index.is_index(value) else None
        return low is not None and self.holds(build.apply("ge", index.from_poly(low), 0))

    def within(self, position: Expr, extent: Expr) -> bool:
        return self.nonnegative(position) and self.nonnegative(
            build.sub(build.sub(extent, position), 1)
        )

    def add_input(self, tensor: Tensor, layout: Layout) -> None:
        def stride(dim: int) -> Expr:
            kind = layout.strides[dim]
            if isinstance(kind, tuple):
                return build.mul(stride(kind[1]), tensor.shape[kind[1]])
            return {"zero": build.ZERO, "one": build.ONE}.get(kind) or build.size(
                stride_name(tensor, dim)
            )

        self.strides[tensor] = tuple(stride(dim) for dim in range(len(tensor.shape)))
        if not layout.aligned:
            self.unaligned.add(tensor)

    def strides_of(self, tensor: Tensor) -> tuple[Expr, ...]:
        """Tensors that nobody laid out are row-major."""
        return self.strides[tensor] if tensor in self.strides else dense_strides(tensor.shape)

    def address(self, load: Expr) -> Expr:
        """The offset in elements. Indices read from data are left out."""
        pairs = zip(load.args, self.strides_of(load.value), strict=True)
        offset = build.total(build.mul(at, stride) for at, stride in pairs if not at.reads)
        return offset if self.exact else index.join_digits(offset)

    def steps(self, load: Expr) -> dict[Expr | None, Expr]:
        """How far each part of its indices moves it in memory; see `index.linear`."""
        return index.linear(self.address(load))

    def contiguous_axes(self, load: Expr) -> list[Expr]:
        """Those along which neighbours lie side by side, even if merged from several."""
        units = (part for part, step in self.steps(load).items() if part and step is build.ONE)
        return [part.args[0] if part.op == "mod" else part for part in units]

    def largest(self, exprs: Iterable[Expr]) -> Expr | None:
        """The first of those with the most elements."""
        return max(exprs, key=lambda expr: self.count(expr.axes), default=None)
