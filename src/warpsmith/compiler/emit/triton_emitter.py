"""Prints tile loops as a Triton kernel."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.emit.index_width import fits_32_bits, magnitude
from warpsmith.compiler.emit.source import (
    Source,
    TilePrinter,
    Value,
    Window,
    number,
    unproven,
    window,
)
from warpsmith.compiler.emit.triton_ops import (
    check_readable,
    helpers_for,
    narrowed,
    template,
    type_name,
)
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import FP8, INDEX, Expr, find, postorder
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.tiles import Kernel, Loop, fetched
from warpsmith.measure.devices import Device

IMPORTS = (
    "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
)
LARGE = 2**20  # elements
GROUP = 8  # rows of blocks that run together, so that both operands of a product stay cached


class TritonPrinter(TilePrinter):
    leaves: tuple[str, ...] = (*TilePrinter.leaves, "fetch")

    def __init__(
        self, kernel: Kernel, sizes: Sizes, name: str, device: Device, descriptors: bool, tf32: bool
    ):
        super().__init__(kernel, sizes, name)
        self.device, self.descriptors, self.tf32 = device, descriptors, tf32
        self.narrow = fits_32_bits(kernel, sizes)
        # Only a kernel that is bound by memory gains from wider loads.
        large = any(sizes.count(tensor.shape) >= LARGE for tensor in kernel.tensors())
        self.streams = large and not sizes.exact and not find(kernel.exprs(), "dot")
        self.padded: set[Expr] = set()
        self.raw: dict[str, str] = {}  # by a widened load's name: the tile as it was read
        self.checks: dict[str, Value | None] = {}  # and where its indices were in range
        self.vectorised: set[str] = set()  # lengths whose divisibility lets loads be wide
        self.literals = {
            a.extent
            for a, t in kernel.tiles.items()
            if t.place == "whole" and a.extent.op == "const"
        }

    def emit(self) -> Source:
        self._open_grid()
        self.open_whole_axes()
        self.statements(self.kernel.body)
        source = self.source
        parameters = [
            *source.tensors,
            *source.scalars,
            *(f"{name}: tl.constexpr" for name in source.blocks),
        ]
        source.general = [
            name for name in source.scalars if name.startswith("n_") and name not in self.vectorised
        ]
        body = self.body()
        head = [
            *self.header(),
            f"@triton.jit(do_not_specialize={source.general})",
            f"def {source.name}({', '.join(parameters)}):",
        ]
        source.text = "\n\n".join([IMPORTS, *helpers_for(body), "\n".join([*head, body, ""])])
        return source

    def _count(self, axis: Expr) -> str:
        if self.kernel.tiles[axis].knob == "one":
            return self.length(axis)
        return f"tl.cdiv({self.length(axis)}, {self.block(axis)})"

    def _open_grid(self) -> None:
        """One grid dimension serves all axes: the others are limited to 65,535 blocks."""
        grid = list(self.kernel.grid)
        self.line("block = tl.program_id(0)")
        tiled = self.kernel.dims(frozenset(grid))
        if self.kernel.grouped and len(tiled) == 2 and find(self.kernel.exprs(), "dot"):
            rows, cols = tiled
            self.line(f"tall, wide = {self._count(rows)}, {self._count(cols)}")
            self.line(f"first_row = block % (tall * wide) // ({GROUP} * wide) * {GROUP}")
            self.line(f"rank = block % (tall * wide) % ({GROUP} * wide)")
            self.line(f"height = tl.minimum(tall - first_row, {GROUP})")
            self._open(rows, "(first_row + rank % height)", True)
            self._open(cols, "(rank // height)", True)
            grid = [axis for axis in grid if axis not in tiled]
            self.line("block = block // (tall * wide)")
        for axis in reversed(grid):
            count = self._count(axis)
            place = "block" if axis is grid[0] else f"(block % {count})"
            if self.kernel.skips and not self.kernel.rows_lighten and axis in tiled:
                # The rows that see the most tiles should start first.
                place = f"({count} - 1 - {place})"
            self._open(axis, place, self.kernel.tiles[axis].padded)
            if axis is not grid[0]:
                self.line(f"block = block // {count}")

    def open_whole_axes(self) -> None:
        for axis, tile in self.kernel.tiles.items():
            if tile.place == "whole":
                self._open(axis, None, tile.padded)

    def _lanes(self, axis: Expr) -> str:
        return f"tl.arange(0, {self.block(axis)})"

    def _stride(self, axis: Expr) -> str:
        """How far one tile's start is from the next one's."""
        return self.block(axis)

    def _open(self, axis: Expr, tile: str | None, padded: bool) -> None:
        name = axis.value
        if tile is not None and not self.narrow:
            tile = f"tl.cast({tile}, tl.int64)"
        if self.kernel.tiles[axis].knob == "one":
            self.line(f"{name} = {tile}")
            return
        lanes = self._lanes(axis)
        if tile is None:
            self.line(f"{name} = {lanes}" + ("" if self.narrow else ".to(tl.int64)"))
        else:
            self.line(f"{name}_start = {tile} * {self._stride(axis)}")
            self.line(f"{name} = {name}_start + {lanes}")
        if (bands := self.kernel.bands) and axis is bands.rows:
            self.line(f"{bands.axis.value} = {tile}")
        self.padded.discard(axis)
        if padded:
            self.padded.add(axis)
            end = self.length(axis)
            if self.streams and self._is_contiguous(axis):
                end = self._even(end, axis.extent)
            self.line(f"{name}_inside = {name} < {end}")

    def _is_contiguous(self, axis: Expr) -> bool:
        addresses = map(self.sizes.address, find(self.kernel.exprs(), "load"))
        parts = (pair for address in addresses for pair in index.linear(address).items())
        return any(part and axis in part.axes and step is build.ONE for part, step in parts)

    def _even(self, name: str, value: Expr) -> str:
        """A scalar with its factors of two on show. Triton itself tells only 16 from 1."""
        factor = math.gcd(16, *index.poly(value).values())
        hidden = factor in (2, 4, 8) and self.sizes(value) % 16 != 0
        return f"({name} // {factor} * {factor})" if hidden and self.streams else name

    @contextlib.contextmanager
    def loop(self, loop: Loop, spans: list[tuple[str, str]]) -> Iterator[None]:
        step = f"{loop.axis.value}_tile"
        start, stop = spans[0] if spans else ("0", self._count(loop.axis))
        tile = step
        if len(spans) == 2:
            # One loop serves both ranges, so that the body is compiled once.
            jump = self.fresh(f"{spans[1][0]} - {stop}").text
            tile, stop = (
                f"({step} + tl.where({step} < {stop}, 0, {jump}))",
                f"{spans[1][1]} - {jump}",
            )
        if loop.backward and not spans:
            tile = f"({stop} - 1 - {step})"
        iterator = f"range({start}, {stop})"
        if loop.rare or loop.stages > 1:
            iterator = f"tl.range({start}, {stop}, num_stages={loop.stages})"
        self.line(f"for {step} in {iterator}:")
        with self.indented():
            self._open(loop.axis, tile, loop.padded)
            yield

    def constant(self, expr: Expr) -> Value:
        value = build.representable(expr) if expr.dtype.is_floating_point else expr.value
        ordinary = (
            expr.dtype == torch.float32 and not 0 < abs(value) < 2e-38 and repr(value) != "-0.0"
        )
        if ordinary or expr.dtype == torch.int32 or (expr.dtype == INDEX and self.narrow):
            return Value(number(value))
        return self.fresh(f"tl.full((), {number(value)}, {type_name(expr.dtype)})")

    def host_value(self, name: str, expr: Expr) -> Value:
        if expr.dtype == torch.float32 or (expr.dtype == INDEX and self.narrow):
            return Value(name)
        return self.fresh(f"tl.cast({name}, {type_name(expr.dtype)})")

    def positions(self, axis: Expr) -> Value:
        return Value(axis.value, self.kernel.dims(axis.axes))

    def _full_width(self, expr: Expr) -> Value:
        """An int64 value in 64 bits, though positions are otherwise held in 32."""
        value = self.value(expr)
        if self.narrow and magnitude(expr) is not None:
            return self.fresh(f"tl.cast({value.text}, tl.int64)", value.dims)
        return value

    def elementwise(self, expr: Expr) -> Value:
        first = expr.args[0]
        if expr.op == "fetch":
            return self.fresh(self._read(first), self.kernel.dims(first.axes))
        if expr.op == "inside":
            return Value(f"{first.value}_inside", (first,))
        if expr.op == "along":
            return self._along(expr)
        if expr.op == "checked":
            return self._full_width(first)
        if expr.op in ("cast", "round"):
            value = self.value(first)
            text = f"tl.cast({value.text}, {type_name(expr.value or expr.dtype)})"
            return self.fresh(text + (".to(tl.float32)" if expr.op == "round" else ""), value.dims)
        widen = expr.dtype == INDEX and magnitude(expr) is None
        args = [self._full_width(arg) if widen else self.value(arg) for arg in expr.args]
        pattern = template(expr, self.device)
        if "libdevice" in pattern or "_rn" in pattern or pattern.startswith("float_"):
            # These take tensors only, and none of them broadcasts.
            dims = self.join(args)
            return self.fresh(
                pattern.format(*(self._spread(arg, dims, expr.dtype) for arg in args)), dims
            )
        if first.dtype == torch.bool and expr.op in ("lt", "le"):
            args = [self.fresh(f"{arg.text}.to(tl.int8)", arg.dims) for arg in args]
        dims = self.join(args)
        text = pattern.format(*(self.align(arg, dims) for arg in args))
        if expr.dtype in (torch.uint8, torch.int8, torch.int16):
            text = f"({text}).to({type_name(expr.dtype)})"
        return self.fresh(text, dims)

    def _shape(self, dims: Sequence[Expr]) -> str:
        return f"[{', '.join(self.block(axis) for axis in dims)}]"

    def _spread(self, value: Value, dims: Sequence[Expr], dtype: torch.dtype) -> str:
        if not value.dims:
            return f"tl.full({self._shape(dims)}, {value.text}, {type_name(dtype)})"
        if tuple(dims) == value.dims:
            return value.text
        return f"tl.broadcast_to({self.align(value, dims)}, {self._shape(dims)})"

    def initial(self, var: Expr, value: Value) -> str:
        return self._spread(value, self.kernel.dims(var.axes), var.dtype)

    def across(self, expr: Expr, term: Value) -> Value:
        axis = expr.args[0]
        term = self._full_width(expr.args[1])
        dims = self.join([term, Value("", (axis,))])
        tile, dim = self._spread(term, dims, expr.dtype), dims.index(axis)
        if expr.value[0] == "last":
            end = Value(f"({self._lanes(axis)} == {self.block(axis)} - 1)", (axis,))
            tile = f"tl.where({self.align(end, dims)}, {tile}, 0)"
        bare = expr.args[1].op == "load" and expr.args[1].value.dtype == torch.float32
        if bare and expr.value[0] == "sum" and self.depth > 1:
            # Triton rewrites a loop that sums a load, and fails if the total is used twice.
            tile = f"{tile} + 0.0"
        return self.fresh(self._reduced(expr, tile, dim), tuple(a for a in dims if a is not axis))

    def _along(self, expr: Expr) -> Value:
        (axis, term), kind, dims = expr.args, expr.value[0], self.kernel.dims(expr.axes)
        operands = f"{self._spread(self._full_width(term), dims, expr.dtype)}, {dims.index(axis)}"
        if kind in ("max", "min"):
            return self.fresh(f"tl.associative_scan({operands}, {kind}imum)", dims)
        return self.fresh(f"tl.cum{kind}({operands}).to({type_name(expr.dtype)})", dims)

    def _reduced(self, expr: Expr, tile: str, dim: int) -> str:
        kind = "sum" if expr.value[0] == "last" else expr.value[0]
        if expr.dtype == torch.bool:
            return f"tl.{kind}({tile}.to(tl.int32), {dim}) != 0"
        if not expr.dtype.is_floating_point:
            return f"tl.{kind}({tile}, {dim}).to({type_name(expr.dtype)})"
        return (
            f"tl.sum({tile}, {dim})" if kind == "sum" else f"tl.reduce({tile}, {dim}, {kind}imum)"
        )

    def dot(self, expr: Expr, left: Value, right: Value) -> Value:
        axis, precision = expr.args[0], expr.value[1]
        dims = self.kernel.dims(expr.axes)
        operands = list(zip(expr.args[1:], (left, right), strict=True))
        if dims[0] not in operands[0][0].axes:
            operands.reverse()
        # Operands go in as they were loaded, which lets Triton copy them ahead of time. The NaN
        # for a bad index then goes into the other operand, or else into the result.
        checks = [self.checks.get(value.text) if precision else None for _, value in operands]
        texts = []
        for n, wanted in enumerate(((dims[0], axis), (axis, dims[1]))):
            (operand, value), theirs = operands[n], checks[1 - n]
            own = self.kernel.dims(frozenset(wanted))
            text = self._spread(value, own, expr.dtype)
            loaded = precision and value.dims == own and self.raw.get(value.text)
            if theirs and axis in theirs.dims:
                text, loaded = self._or_nan(theirs, Value(text, own)).text, None
            if precision is not None and not (loaded and operand.value.dtype == precision):
                text = f"{loaded or text}.to({type_name(precision)})"
            else:
                text = loaded or text
            texts.append(text if own == wanted else f"tl.trans({text})")
        if precision is None:
            split = "tf32" if self.tf32 else "tf32x3"
            texts.append(f'input_precision="{split if self.device.capability >= 80 else "ieee"}"')
        function = "fp8_dot" if precision in FP8 else "tl.dot"
        result = self.fresh(f"{function}({', '.join(texts)})", dims)
        for fine in checks:
            result = self._or_nan(fine, result) if fine and axis not in fine.dims else result
        return result

    def _sum(self, position: Expr) -> list[Value]:
        """The terms of an index. Steps that depend on sizes are parameters, not text."""
        terms = []
        for part, step in index.linear(position).items():
            literal = step in self.literals or step is build.ONE
            factor = (
                self.value(step)
                if literal
                else self.host_value(self._even(self.scalar(step), step), step)
            )
            value = factor if part is None else self.value(part)
            scaled = part is not None and step is not build.ONE
            terms.append(
                Value(f"{self.align(value, value.dims)}{f' * {factor.text}' * scaled}", value.dims)
            )
        return sorted(terms, key=lambda term: len(term.dims))

    def _added(self, terms: Sequence[Value], dims: Sequence[Expr]) -> list[str]:
        wrapped = (
            Value(
                f"({t.text})" if " " in t.text and t.dims and len(t.dims) < len(dims) else t.text,
                t.dims,
            )
            for t in terms
        )
        return [self.align(term, dims) for term in wrapped]

    def _in_bounds(self, at: Expr, extent: Expr) -> list[Value]:
        if at.op == "floordiv" and at.args[1].on_host and index.less(build.ZERO, at.args[1]):
            return self._in_bounds(at.args[0], build.mul(extent, at.args[1]))
        if at.reads:
            value = self.value(at)
        else:
            terms = self._sum(at)
            value = self.fresh(
                " + ".join(self._added(terms, self.join(terms))) or "0", self.join(terms)
            )
        tests = [f"({value.text} < {self.scalar(extent)})"]
        if not self.sizes.nonnegative(at):
            tests.append(f"({value.text} >= 0)")
        return [Value(test, value.dims) for test in tests]

    def _pointer(self, access: Expr) -> tuple[Value, str]:
        """The addresses of a tile, and the keyword argument that masks them."""
        address = self.sizes.address(access)
        terms = self._sum(address)
        for at, stride in zip(access.args, self.sizes.strides_of(access.value), strict=True):
            if at.reads:
                value = self.value(at)
                scaled = "" if stride is build.ONE else f" * {self.scalar(stride)}"
                terms.append(Value(value.text + scaled, value.dims))
        dims = self.kernel.dims(access.axes)
        padded = (axis for axis in self.kernel.tiles if axis in access.axes & self.padded)
        masks = [Value(f"{axis.value}_inside", self.kernel.dims(axis.axes)) for axis in padded]
        masks += [
            test
            for at, extent in unproven(access, self.sizes)
            for test in self._in_bounds(at, extent)
        ]
        for part, step in index.linear(address).items():
            if part is not None and step is build.ONE:
                self.vectorised.update(f"n_{axis.value}" for axis in part.axes)
        text = " + ".join([self.tensor(access.value), *self._added(terms, dims)])
        if self.join(terms) != dims:
            text += f" + {self._spread(Value('0'), dims, torch.int32)}"
        mask = " & ".join(self.align(mask, dims) for mask in masks)
        return Value(text, dims), f", mask={mask}" if mask else ""

    def _eviction(self, access: Expr) -> str:
        when = self.kernel.evictions.get(access)
        return f', eviction_policy="evict_{when}"' if when else ""

    def _described(self, load: Expr) -> Window | None:
        """The load as a box that the copy engine can fetch, contiguous axis last."""
        box = window(load, self.sizes) if self.descriptors else None
        dims = self.kernel.dims(load.axes)
        if box is None or len(dims) != 2 or len(box.axes) > 5 or load.value in self.sizes.unaligned:
            return None
        box = box.in_copy_order(dims)
        if box.strides[-1] is not build.ONE or not load.value.dtype.is_floating_point:
            return None
        in_products = {
            a for dot in find(self.kernel.exprs(), "dot") for x in dot.args for a in x.axes
        }
        if not in_products >= set(dims):
            return None  # other blocks may be under 16 bytes or over 256 elements
        needs = [*box.alignments(), *(build.apply("gt", axis.extent, 0) for axis in box.axes)]
        return box if self.sizes.holds(build.every(needs)) else None

    def _read(self, expr: Expr) -> str:
        """A load's tile as it is stored. Widening one that was fetched ahead would wait for it."""
        if ahead := self.values.get(fetched(expr)):
            return ahead.text
        dtype = expr.value.dtype
        check_readable(dtype, self.device)
        dims = self.kernel.dims(expr.axes)
        if box := self._described(expr):
            tiles = self.kernel.tiles
            starts = [
                "0" if tiles[a].place == "whole" else a.value + "_start" * (a in dims)
                for a in box.axes
            ]
            starts = starts if self.narrow else [f"tl.cast({start}, tl.int32)" for start in starts]
            text = f"{self.windowed(box)}.load([{', '.join(starts)}])"
            text += f".reshape({self._shape(box.axes[-2:])})" if len(box.axes) > 2 else ""
            text = text if box.axes[-2:] == dims else f"tl.trans({text})"
        else:
            pointer, mask = self._pointer(expr)
            other = ", other=0.0" if dtype in FP8 else ", other=0"
            text = f"tl.load({pointer.text}{mask}{other * bool(mask)}{self._eviction(expr)})"
        return text

    def load(self, expr: Expr) -> Value:
        dtype, dims = expr.value.dtype, self.kernel.dims(expr.axes)
        text, raw = self._read(expr), None
        if dtype == expr.dtype:
            value = self.fresh(f"{text} != 0" if dtype == torch.bool else text, dims)
        else:
            raw = f"t{self.temporaries + 1}_raw"
            self.line(f"{raw} = {text}")
            value = self.fresh(f"{raw}.to(tl.float32)", dims)
        # A kernel cannot raise, so an index from data that is out of range reads NaN.
        fine = self._checked(expr) if dtype.is_floating_point else None
        value = self._or_nan(fine, value) if fine else value
        if raw and not (fine and len(fine.dims) > 1):
            self.raw[value.text], self.checks[value.text] = raw, fine
        return value

    def _checked(self, load: Expr) -> Value | None:
        """Where its indices from data are in range, or it is padding, which must stay zero."""
        checks = [e for e in postorder(load.args, lambda e: e.op != "load") if e.op == "checked"]
        tests = [test for check in checks for test in self._in_bounds(*check.args)]
        if not tests:
            return None
        dims = self.join(tests)
        fine = " & ".join(self.align(test, dims) for test in tests)
        outside = [Value(f"(~{a.value}_inside)", (a,)) for a in dims if a in self.padded]
        return self.fresh(" | ".join([f"({fine})", *(self.align(x, dims) for x in outside)]), dims)

    def _or_nan(self, fine: Value, value: Value) -> Value:
        test = self.align(fine, value.dims)
        return self.fresh(f'tl.where({test}, {value.text}, float("nan"))', value.dims)

    def store(self, target: Expr, value: Value) -> None:
        if not set(value.dims) <= target.axes:
            raise Unsupported("a stored value varies along an axis that its tensor lacks")
        pointer, mask = self._pointer(target)
        tile = self.align(value, pointer.dims)
        options = mask + self._eviction(target)
        self.line(f"tl.store({pointer.text}, {narrowed(tile, target.value.dtype)}{options})")
