"""A plan is a list of steps, each one kernel, which can be launched or written out."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from warpsmith.base import cache
from warpsmith.compiler.emit.arguments import arguments, fetcher
from warpsmith.compiler.emit.loading import load_module
from warpsmith.compiler.emit.source import Source, Window
from warpsmith.compiler.emit.standalone import Launcher
from warpsmith.compiler.ir.build import host_value
from warpsmith.compiler.ir.nodes import Expr, Tensor, find
from warpsmith.compiler.schedule.tiles import Kernel

Buffers = list[Any]  # tensors by slot; None while not allocated
Launch = Callable[[Buffers], None]
UNNAMED = "ws_unnamed"  # a kernel is printed under this name, and then named after its text


@dataclass(frozen=True)
class KernelInfo:
    """A kernel as reports show it. `fallback` says why a better emitter was passed over."""

    name: str
    emitter: str
    why: str
    schedule: str
    fallback: str | None
    source: str


@dataclass(eq=False)
class Step:
    """A Python function of tensors. Any other kind of kernel has a subclass."""

    emitter: ClassVar[str] = "torch"
    shareable: ClassVar[bool] = True  # an equal step's results may stand in for its own

    kernel: Kernel
    source: Source
    blocks: dict[Expr, int]
    why: str
    fallback: str | None = None
    overwrites: tuple[Tensor, Tensor] | None = None  # a result that may take a temporary's place

    @property
    def launches(self) -> int:
        return 1

    def tensors(self) -> list[Tensor]:
        return self.kernel.tensors()

    def settings(self) -> dict[str, int]:
        return {name: self.blocks[axis] for name, axis in self.source.blocks.items()}

    def info(self) -> KernelInfo:
        schedule = ", ".join(f"{name}={value}" for name, value in self.settings().items())
        return KernelInfo(
            self.source.name, self.emitter, self.why, schedule, self.fallback, self.source.text
        )

    def scalars(self, values: Mapping[str, int]) -> list[float]:
        found = ((host_value(expr, values), expr) for expr in self.source.scalars.values())
        return [
            float(value) if expr.dtype.is_floating_point else int(value) for value, expr in found
        ]

    def compile(self, values: Mapping[str, int], load: bool = False) -> None:
        """Raises what the compiler raises. With `load` it is put on the GPU too."""

    def spills(self, values: Mapping[str, int]) -> bool:
        """Triton's kernels are not asked: they are the last resort."""
        return False

    def bind(self, values: Mapping[str, int], slots: Mapping[Tensor, int]) -> Launch:
        function = getattr(load_module(self.source.text), self.source.name)
        fetchers = [*map(fetcher, arguments(self.source, self.blocks, values, slots))]
        rest = self._numbers(values)

        def call(buffers: Buffers) -> None:
            with torch._C._DisableAutocast():
                function(*[fetch(buffers) for fetch in fetchers], *rest)

        return call

    def _numbers(self, values: Mapping[str, int]) -> list[float]:
        return [*self.scalars(values), *(self.blocks[a] for a in self.source.blocks.values())]

    def definitions(self) -> Iterator[str]:
        """The Python that a stand-alone file needs for `call`."""
        yield self.source.text

    def call(self, launcher: Launcher) -> Iterator[str]:
        """The lines that launch it in a stand-alone file."""
        return call_lines(self.source.name, self._arguments(launcher), self.settings())

    def _arguments(self, launcher: Launcher) -> list[str]:
        tensors = (self._argument(name, launcher) for name in self.source.tensors)
        return [*tensors, *map(launcher.python, self.source.scalars.values())]

    def _argument(self, name: str, launcher: Launcher) -> str:
        return launcher.tensor(self.source.tensors[name])


@dataclass(eq=False, kw_only=True)
class TritonStep(Step):
    emitter: ClassVar[str] = "triton"

    options: dict[str, int]
    binaries: Any = None  # None where the kernel is interpreted

    def settings(self) -> dict[str, int]:
        return super().settings() | self.options

    def compile(self, values: Mapping[str, int], load: bool = False) -> None:
        if self.binaries is not None:
            (self.binaries.load if load else self.binaries.get)(self.scalars(values))

    def _count(self, values: Mapping[str, int]) -> int:
        return math.prod(
            -(-host_value(a.extent, values) // self.blocks.get(a, 1)) for a in self.kernel.grid
        )

    def bind(self, values: Mapping[str, int], slots: Mapping[Tensor, int]) -> Launch:
        source, count = self.source, self._count(values)
        tensors = arguments(source, self.blocks, values, slots)
        if self.binaries is not None:
            return self.binaries.bind(count, tensors, self.scalars(values))  # type: ignore[no-any-return]
        from warpsmith.compiler.emit.interpreter import describe, interpret

        fetchers, rest = [fetcher(tensor, describe) for tensor in tensors], self._numbers(values)
        return lambda buffers: interpret(source, count, [*(f(buffers) for f in fetchers), *rest])

    def definitions(self) -> Iterator[str]:
        yield self.source.text
        if any(isinstance(tensor, Window) for tensor in self.source.tensors.values()):
            yield "from triton.tools.tensor_descriptor import TensorDescriptor"

    def call(self, launcher: Launcher) -> Iterator[str]:
        counts = (
            f"triton.cdiv({launcher.python(axis.extent)}, {self.blocks[axis]})"
            if axis in self.blocks
            else launcher.python(axis.extent)
            for axis in self.kernel.grid
        )
        count = self._count(launcher.sizes.values) if launcher.static else " * ".join(counts) or 1
        kernel = f"{self.source.name}[({count},)]"
        return call_lines(kernel, self._arguments(launcher), self.settings())

    def _argument(self, name: str, launcher: Launcher) -> str:
        tensor, text = self.source.tensors[name], super()._argument(name, launcher)
        if isinstance(tensor, Tensor):
            return text
        tile = [self.blocks.get(axis, 1) for axis in tensor.axes]
        return f"TensorDescriptor.from_tensor({text}, {tile})"


def call_lines(function: str, given: Iterable[str], keywords: Mapping[str, int]) -> Iterator[str]:
    yield f"{function}("
    yield from (f"    {argument}," for argument in given)
    yield from (f"    {name}={value}," for name, value in keywords.items())
    yield ")"


def kind_of(kernel: Kernel) -> str:
    if find(kernel.exprs(), "along"):
        return "scan"
    if find(kernel.exprs(), "dot"):
        return "fold" if any(tile.knob == "fold" for tile in kernel.tiles.values()) else "product"
    return "reduce" if find(kernel.exprs(), "var", "across") else "map"


def named(source: Source, kernel: Kernel, role: str) -> Source:
    code = "\n".join(line for line in source.text.splitlines() if not line.startswith("#"))
    source.name = f"ws_{role or kind_of(kernel)}_{cache.digest(code)[:6]}"
    source.text = re.sub(rf"(?m)^( *(?:def |\())?{UNNAMED}", rf"\1{source.name}", source.text)
    return source


def why_of(kernel: Kernel, role: str) -> str:
    if role:
        return {
            "summary": "finds what the next kernel may skip",
            "operand": "lays out an operand for the next kernel",
            "offsets": "finds where the pieces of a split scan start",
            "merge": "merges the pieces of a split fold",
        }[role]
    plain = {
        "map": "elementwise operations fused",
        "reduce": "reductions fused with their neighbours",
    }
    return ", ".join(kernel.features) or plain.get(kind_of(kernel), "")
