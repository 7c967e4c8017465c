"""What the producer and the consumers share: arithmetic in Gluon's layouts, and items."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import torch

from warpsmith.compiler.emit.hopper.boxes import Box
from warpsmith.compiler.emit.hopper.design import Design
from warpsmith.compiler.emit.hopper.sweeps import Sweep
from warpsmith.compiler.emit.index_width import magnitude
from warpsmith.compiler.emit.source import Source, Value
from warpsmith.compiler.emit.triton_emitter import GROUP, TritonPrinter
from warpsmith.compiler.emit.triton_ops import type_name
from warpsmith.compiler.ir.nodes import Expr, Tensor

FIRST_ITEM = "if item == gl.program_id(0):"
_POSITIONS = re.compile(r" *([a-z]\d+(?:_start|_inside)?|piece|band|block) = .*")


class Partition(TritonPrinter):
    """Prints one function of a kernel. All of them add their parameters to one `source`."""

    def __init__(self, design: Design, source: Source, names: dict[Tensor, str]) -> None:
        super().__init__(design.kernel, design.sizes, source.name, design.device, False, False)
        self.design, self.source, self.names = design, source, names
        self.rows, self.memory = design.rows, design.memory

    def layout(self, dims: Sequence[Expr]) -> str:
        raise NotImplementedError

    def place_rows(self, tile: str) -> None:
        """Open the rows of an item."""
        raise NotImplementedError

    def text(self) -> str:
        """The body, less the positions that nothing uses."""
        lines = self.body().replace("tl.full(", "gl.full(").splitlines()
        kept: list[str] = []
        for line in reversed(lines):
            name = _POSITIONS.fullmatch(line)
            if not name or any(re.search(rf"\b{name[1]}\b(?! =[^=])", later) for later in kept):
                kept.append(line)
        return "\n".join(reversed(kept))

    def block(self, axis: Expr) -> str:
        return str(self.design.blocks[axis])

    def _count(self, axis: Expr) -> str:
        span, count = self.design.span(axis), self.design.count(axis)
        if self.design.pipeline.joined and axis in self.design.grid and count.op == "const":
            return str(count.value)  # a short item would feel two divisions
        return self.length(axis) if span == 1 else f"tl.cdiv({self.length(axis)}, {span})"

    def _lanes(self, axis: Expr) -> str:
        return f"gl.arange(0, {self.block(axis)}, {self.layout((axis,))})"

    def _spread(self, value: Value, dims: Sequence[Expr], dtype: torch.dtype) -> str:
        if value.dims or not dims:
            return super()._spread(value, dims, dtype)
        return (
            f"gl.full({self._shape(dims)}, {value.text}, {type_name(dtype)}, {self.layout(dims)})"
        )

    def elementwise(self, expr: Expr) -> Value:
        dims = self.kernel.dims(expr.axes)
        if expr.op == "fused":
            args = [self._spread(self.value(arg), dims, expr.dtype) for arg in expr.args]
            return self.fresh(f"tl.fma({', '.join(args)})", dims)
        if expr.op in ("start", "lane"):
            lanes = f"gl.arange(0, {self.block(dims[0])}, COLUMN)"
            start = f"{self.start_of(dims[0])} + ({lanes} & THREAD_BITS)"
            return self.fresh(start if expr.op == "start" else f"{lanes} & ~THREAD_BITS", dims)
        if expr.op == "above":
            return self.fresh(f"just_above({self.value(expr.args[0]).text})", dims)
        tests = expr.op in ("lt", "le", "eq", "ne") and len(dims) == 2
        if tests and all(map(self._has_32_bits, expr.args)):
            a, b = (self.align(self.value(arg), dims) for arg in expr.args)
            return self.fresh(f"compare({a}, {expr.op.upper()}, {b})", dims)
        return super().elementwise(expr)

    def _has_32_bits(self, expr: Expr) -> bool:
        return expr.dtype == torch.int32 or (self.narrow and magnitude(expr) is not None)

    @contextlib.contextmanager
    def each_dealt_item(self) -> Iterator[None]:
        """Items that weigh alike are dealt out in order, and need no mail."""
        wanted = "is_wanted(control, item, redo)"
        if any(ring.pinned for ring in self.memory.all_rings()):
            wanted += " | (item == gl.program_id(0))"  # which fetches what is pinned
        with (
            self.under("for item in range(gl.program_id(0), items, gl.num_programs(0)):"),
            self.under(f"if {wanted}:") if self.design.redoes else contextlib.nullcontext(),
        ):
            self.locate_item()
            yield

    def locate_item(self) -> None:
        """Find the item's place along each axis of the grid."""
        grid = list(self.design.grid)
        tiled = self.kernel.dims(frozenset(grid))
        if self.design.skipping:
            self._heaviest_first()
            grid.remove(self.rows)
        elif len(tiled) == 2:
            self._in_panels(tiled[1])
            grid = [axis for axis in grid if axis not in tiled]
        else:
            self.line("block = item")
        for axis in reversed(grid[1:]):
            self.line(f"{axis.value}_place = block % {self._count(axis)}")
            self.line(f"block = block // {self._count(axis)}")
        for axis in grid[:1]:
            self.line(f"{axis.value}_place = block")

    def open_item(self) -> None:
        for axis in self.design.grid:
            if axis is self.rows:
                self.place_rows(f"{axis.value}_place")
            else:
                self._open(axis, f"{axis.value}_place", self.kernel.tiles[axis].padded)

    def mail_names(self) -> list[str]:
        """What the producer tells the consumers of an item that it has chosen."""
        orders = (name for sweep in self.design.skipping for name in self.order_names(sweep))
        return ["item", *(f"{axis.value}_place" for axis in self.design.grid), *orders]

    def _heaviest_first(self) -> None:
        """The rows that see the most tiles start first, a section at a time."""
        self.source.scalars["section"] = self.design.section()
        self.line(f"tall = {self._count(self.rows)}")
        self.line("first_block = (items - 1 - item) // (section * tall) * section")
        self.line("rank = items - 1 - item - first_block * tall")
        self.line("wide = tl.minimum(items // tall - first_block, section)")
        place = "tall - 1 - rank // wide" if self.kernel.rows_lighten else "rank // wide"
        self.line(f"{self.rows.value}_place = {place}")
        self.line("block = first_block + rank % wide")

    def _in_panels(self, cols: Expr) -> None:
        """Items that run together share both operands of a product."""
        height = 2 * GROUP
        self.line(f"tall, wide = {self._count(self.rows)}, {self._count(cols)}")
        self.line(f"first_row = item % (tall * wide) // ({height} * wide) * {height}")
        self.line("rank = item % (tall * wide) - first_row * wide")
        self.line(f"height = tl.minimum(tall - first_row, {height})")
        self.line(f"{self.rows.value}_place = first_row + rank % height")
        self.line(f"{cols.value}_place = rank // height")
        self.line("block = item // (tall * wide)")

    @contextlib.contextmanager
    def under(self, header: str) -> Iterator[None]:
        self.line(header)
        with self.indented():
            yield

    def order_names(self, sweep: Sweep) -> list[str]:
        return [f"{sweep.axis.value}_{part}" for part in ("origin", "last", "edges", "count")]

    def find_order(self, sweep: Sweep) -> None:
        """Work out how many tiles a sweep takes, and from where."""
        name = sweep.axis.value
        if sweep.sorting is not None:
            ends = ", ".join(self.integer(end) for end in sweep.sorting[:-1] if end is not None)
            self.line(f"{', '.join(self.order_names(sweep))} = rotation({ends})")
            self.settle_edges(sweep)
        elif sweep.span is not None:
            start, stop = map(self.integer, sweep.span)
            self.line(f"{name}_origin, {name}_count = {start}, {stop} - {start}")
        else:
            self.line(f"{name}_count = {self._count(sweep.axis)}")

    def settle_edges(self, sweep: Sweep) -> None:
        """The edges are the tiles that move the peak. In the second launch all do."""
        if not sweep.settled:
            return
        _, _, edges, count = self.order_names(sweep)
        # The last tile and then the first, since a mask that is not known may pad either end.
        leading = edges if sweep.skips else f"tl.minimum({count}, 2)"
        leading = "0" if self.design.pipeline.blind else leading
        self.line(f"{edges} = tl.where(redo == 0, {leading}, {count})")

    def integer(self, expr: Expr) -> str:
        return self.value(expr).text

    def open_step(self, sweep: Sweep, step: str, padded: bool) -> None:
        name = sweep.axis.value
        if sweep.sorting is not None:
            step = f"rotated({name}_origin, {name}_last, {name}_count, {step})"
        elif sweep.span is not None:
            step = f"({name}_origin + {step})"
        else:
            step = f"({step})" if " " in step else step
        self._open(sweep.axis, step, padded)

    def described(self, box: Box) -> str:
        """The name of a box's descriptor."""
        source = self.source
        for name, shape in source.boxes.items():
            if (source.tensors[name], shape) == (box.window, box.shape):
                return name
        name = f"{self.names[box.window.tensor]}_tiles{len(source.boxes)}"
        source.tensors[name], source.boxes[name] = box.window, box.shape
        return name

    def start_of(self, axis: Expr) -> str:
        tile = self.kernel.tiles[axis]
        if tile.place == "whole":
            return "0"
        start = axis.value if tile.knob == "one" else f"{axis.value}_start"
        return str(start) if self.narrow else f"tl.cast({start}, tl.int32)"
