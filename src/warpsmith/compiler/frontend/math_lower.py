"""Parsed math to the IR. Every length is a run-time size, so one program serves all shapes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.compiler.frontend.math_bounds import Access
from warpsmith.compiler.frontend.math_ranges import unknown_range
from warpsmith.compiler.frontend.math_tree import REDUCTIONS, Formula, Line, Term
from warpsmith.compiler.frontend.math_values import ARRAY, NUMBER, SCALAR, Value, elementwise
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import (
    FP8,
    HALVES,
    INDEX,
    POOLED,
    Expr,
    Tensor,
    compute_dtype,
    find,
)
from warpsmith.compiler.ir.printer import dtype_name
from warpsmith.compiler.ir.program import Builder, Program, check
from warpsmith.compiler.ir.shapes import joined

# What a program depends on, of each argument: a tensor's dtype; "+" or "-" for an integer, whose
# magnitude is a run-time size; "float" or "double" for a float passed in such a tensor; or the
# constant.
Kind = torch.dtype | str | float | bool
FLOATS = {"float": torch.float32, "double": torch.float64}
UNNAMED = "<math>"  # how math that is in no file is cited


def kind(argument: Any) -> Kind:
    if isinstance(argument, torch.Tensor):
        return argument.dtype
    if isinstance(argument, bool | float):
        return argument
    return "-" if argument < 0 else "+"


@dataclass(frozen=True)
class Lowered:
    formula: Formula
    program: Program
    extents: tuple[Expr, ...]  # of each range
    declared: tuple[tuple[int, Term, Expr], ...]  # a range, and a length that it has to have
    divisors: tuple[tuple[Term, Expr], ...]
    accesses: tuple[Access, ...]
    choices: tuple[Term, ...]  # reductions that need at least one element

    def sizes(self, lengths: Sequence[int], arguments: Mapping[str, Any]) -> dict[str, int]:
        """The program's run-time integers, once they are shown to be valid for it."""
        sizes = {f"n{n}": length for n, length in enumerate(lengths) if length >= 0}
        for n, name in enumerate(self.formula.inputs):
            if type(arguments.get(name)) is int:
                sizes[f"p{n}"] = abs(arguments[name])
        for term, divisor in self.divisors:
            if build.host_value(divisor, sizes) == 0:
                raise term.place.error("this divisor is 0", "pass sizes for which it is not")
        lengths = self.lengths(sizes)
        for n, term, expr in self.declared:
            if (declared := build.host_value(expr, sizes)) != lengths[n]:
                name = self.formula.indices[self.formula.ranges[n].indices[0]].name
                raise term.place.error(
                    f"index {name} has size {declared} here but {lengths[n]} elsewhere",
                    "pass tensors that agree with this line",
                )
        for found, length in zip(self.formula.ranges, lengths, strict=True):
            if length < 0:
                first = self.formula.indices[found.indices[0]]
                raise first.place.error(
                    f"index {first.name} would have size {length}", "pass longer tensors"
                )
        for term in self.choices:
            if any(lengths[self.formula.range_of[bound]] == 0 for bound in term.value):
                raise term.place.error(f"{term.op} over no elements", "pass tensors that have some")
        for access in self.accesses:
            if all(lengths[self.formula.range_of[free]] for free in access.read.free):
                access.check(sizes)
        return sizes

    def lengths(self, sizes: Mapping[str, int]) -> list[int]:
        return [build.host_value(extent, sizes) for extent in self.extents]


def lower(formula: Formula, kinds: Sequence[Kind]) -> Lowered:
    # 1.0 and True are equal, but do not give the same program.
    return _lower(formula, tuple(kinds), repr(kinds))


@functools.lru_cache(maxsize=256)
def _lower(formula: Formula, kinds: tuple[Kind, ...], _: str) -> Lowered:
    return _Lowering(formula, dict(zip(formula.inputs, kinds, strict=True))).run()


class _Lowering:
    def __init__(self, formula: Formula, kinds: dict[str, Kind]) -> None:
        self.formula, self.kinds = formula, kinds
        self.real = torch.float64 if torch.float64 in kinds.values() else torch.float32
        self.builder = Builder()
        self.tensors: dict[str, tuple[Tensor, torch.dtype]] = {}  # with the logical dtype
        self.extents: dict[int, Expr] = {}
        self.pending: set[int] = set()
        self.values: dict[Term, Value] = {}
        self.divisors: list[tuple[Term, Expr]] = []
        self.accesses: list[Access] = []
        self.choices: list[Term] = []

    def run(self) -> Lowered:
        formula = self.formula
        for name, found in self.kinds.items():
            if isinstance(found, torch.dtype) or found in FLOATS:
                dtype = found if isinstance(found, torch.dtype) else FLOATS[str(found)]
                shape = tuple(self.extent(n) for n in formula.shapes[name])
                # FP8 has no arithmetic of its own, and bfloat16 holds it exactly.
                logical = torch.bfloat16 if dtype in FP8 else dtype
                self.tensors[name] = Tensor(name, shape, dtype), logical
        inputs = [tensor for tensor, _ in self.tensors.values()]
        extents = tuple(self.extent(n) for n in range(len(formula.ranges)))
        declared = tuple(
            (n, term, self.length(term))
            for n, found in enumerate(formula.ranges)
            for term in found.declared
        )
        for line in formula.lines:
            self.define(line)
        program = self.builder.program(inputs, [self.tensors[name][0] for name in formula.outputs])
        check(program)
        return Lowered(
            formula,
            program,
            extents,
            declared,
            tuple(self.divisors),
            tuple(self.accesses),
            tuple(self.choices),
        )

    def define(self, line: Line) -> None:
        self.builder.source = f"{line.place.file or UNNAMED}:{line.place.number}"
        value = self.value(line.term)
        axes = [self.axis(n) for n in line.indices]
        widest = max(len(other.indices) for other in self.formula.lines)
        # Statistics are small, and rounding them would cost accuracy for nothing.
        statistic = line.term.op in REDUCTIONS or len(axes) < widest
        keep_wide = statistic and line.name not in self.formula.outputs
        dtype = compute_dtype(value.dtype) if keep_wide else value.dtype
        tensor = self.builder.tabulate(axes, value.expr, dtype, line.name)
        self.tensors[line.name] = tensor, value.dtype

    def axis(self, number: int) -> Expr:
        return build.axis(f"k{number}", self.extent(self.formula.range_of[number]))

    def extent(self, number: int) -> Expr:
        if number not in self.extents:
            found = self.formula.ranges[number]
            if number in self.pending:
                raise unknown_range(self.formula.indices[found.indices[0]])
            self.pending.add(number)
            if found.dims:
                self.extents[number] = build.size(f"n{number}")
            elif found.declared:
                self.extents[number] = self.length(found.declared[0])
            else:
                self.extents[number] = self.longest(number)
        return self.extents[number]

    def length(self, term: Term) -> Expr:
        if self.is_static(term) and (value := self.value(term)).dtype == INDEX:
            return value.expr
        raise term.place.error(
            "a size has to be an integer that no tensor's values affect",
            "use sizes, Python integers and //",
        )

    def is_static(self, term: Term) -> bool:
        """Whether it reads Python numbers at most, and reduces nothing."""
        if term.op == "read":
            return term.value in self.kinds and not isinstance(self.kinds[term.value], torch.dtype)
        return term.op not in REDUCTIONS and all(self.is_static(arg) for arg in term.args)

    def longest(self, number: int) -> Expr:
        """The longest range for which every unguarded `X[c * i + rest]` stays inside X."""
        formula, limits = self.formula, []
        members = formula.ranges[number].indices
        for read in formula.reads:
            for dim, subscript in enumerate(read.args):
                own = [n for n in subscript.free if n in members]
                target = formula.shapes[read.value][dim]
                if (
                    len(own) != 1
                    or target == number
                    or read.guards
                    or not self.is_static(subscript)
                ):
                    continue
                if any(self.is_open(formula.range_of[n]) for n in subscript.free if n not in own):
                    continue
                if target in self.pending - self.extents.keys():
                    continue
                if (limit := self.limit(subscript, own[0], self.extent(target))) is not None:
                    limits.append(limit)
        if not limits:
            raise unknown_range(formula.indices[members[0]])
        return functools.reduce(functools.partial(build.apply, "minimum"), limits)

    def is_open(self, number: int) -> bool:
        found = self.formula.ranges[number]
        return not (found.dims or found.declared)

    def limit(self, subscript: Term, own: int, size: Expr) -> Expr | None:
        trial = _Lowering(self.formula, self.kinds)
        trial.extents = {**self.extents, self.formula.range_of[own]: build.size("unknown")}
        trial.pending = set(self.pending)
        position, axis = trial.value(subscript).expr, trial.axis(own)
        if not index.is_index(position) or (step := index.linear(position).get(axis)) is None:
            return None
        rest = build.sub(position, build.mul(axis, step))
        high = index.bounds(index.poly(rest))[1]
        unknown = build.replace([position], {axis: build.ZERO, axis.extent: build.ONE})[0]
        if high is None or axis in rest.axes or unknown is not rest:
            return None
        if not index.nonnegative(index.poly(build.sub(step, 1))):
            return None
        self.divisors += [*trial.divisors, (subscript, step)]
        room = build.sub(build.sub(size, index.from_poly(high)), 1)
        return build.add(build.apply("floordiv", room, step), 1)

    def value(self, term: Term) -> Value:
        if term not in self.values:
            self.values[term] = self.compute(term)
        return self.values[term]

    def compute(self, term: Term) -> Value:
        if term.op == "number":
            return _number(term.value)
        if term.op == "index":
            return Value(self.axis(term.value), INDEX, ARRAY)
        if term.op == "size":
            return Value(self.extent(self.formula.range_of[term.value]), INDEX, NUMBER)
        if term.op == "read":
            return self.read(term)
        if term.op in REDUCTIONS:
            return self.reduction(term)
        values = [self.value(arg) for arg in term.args]
        value = elementwise(term, values, self.real)
        divides = term.op in ("floordiv", "mod", "fmod") and not value.dtype.is_floating_point
        if divides and values[1].expr.on_host:
            self.divisors.append((term.args[1], values[1].expr))
        return value

    def read(self, term: Term) -> Value:
        found = self.kinds.get(term.value)
        if found in ("+", "-"):
            magnitude = build.size(f"p{list(self.kinds).index(term.value)}")
            return Value(build.mul(magnitude, -1 if found == "-" else 1), INDEX, NUMBER)
        if isinstance(found, bool | float):
            return _number(found)
        tensor, dtype = self.tensors[term.value]
        at = [self.position(term, dim, extent) for dim, extent in enumerate(tensor.shape)]
        if found in FLOATS:
            return Value(build.load(tensor, at), torch.float32, NUMBER)
        return Value(build.load(tensor, at), dtype, ARRAY if term.free else SCALAR)

    def position(self, read: Term, dim: int, extent: Expr) -> Expr:
        subscript = read.args[dim]
        value = self.value(subscript)
        if value.dtype.is_floating_point or value.dtype == torch.bool:
            raise subscript.place.error(
                f"this subscript is {dtype_name(value.dtype)}, not an integer",
                "divide with //, or convert with int(...)",
            )
        position = build.cast(value.expr, INDEX)
        guards = {guard: build.cast(self.value(guard).expr, torch.bool) for guard in read.guards}
        if position.reads:
            for guard, holds in guards.items():
                if set(guard.free) <= set(subscript.free):
                    position = build.where(holds, position, 0)
            return build.checked(position, extent)
        if not self.formula.is_whole(read, dim):
            known = tuple(holds for holds in guards.values() if not holds.reads)
            self.accesses.append(Access(read, dim, position, extent, known))
        return position

    def operand(self, factor: Expr, product: Expr, dtype: torch.dtype) -> Expr:
        """Name a matrix operand that is computed from earlier results, as in `(E / Z) @ V`.

        Otherwise the scheduler takes each of those results for an operand, and stores it.
        """
        earlier = any(
            part.op == "reduce" or part.value in self.builder.definitions
            for part in find([factor], "load", "reduce")
        )
        if factor.op == "load" or not earlier or not factor.axes or factor.axes == product.axes:
            return factor
        axes = [axis for axis in find([factor], "axis") if axis in factor.axes]
        return build.load(self.builder.tabulate(axes, factor, dtype), axes)

    def reduction(self, term: Term) -> Value:
        op, inner = term.op, self.value(term.args[0])
        axes = [self.axis(n) for n in term.value]
        rank, dtype = ARRAY if term.free else SCALAR, inner.dtype
        if op not in ("sum", "mean"):
            self.choices.append(term)
        if not dtype.is_floating_point and op not in ("max", "min"):
            dtype = torch.float32 if op == "mean" else INDEX
        expr = build.cast(inner.expr, dtype)
        if op in ("sum", "mean") and expr.op == "mul" and dtype.is_floating_point:
            expr = build.rebuild(expr, [self.operand(arg, expr, dtype) for arg in expr.args])
        count = build.product(axis.extent for axis in axes)
        # One flat axis numbers an arg-reduction's elements, and makes a sum one matrix product.
        contracts = expr.op == "mul" and all(arg.axes >= set(axes) for arg in expr.args)
        if len(axes) > 1 and (op.startswith("arg") or contracts):
            flat, table = joined(f"f{term.serial}", axes)
            expr, axes = build.substitute(expr, table), [flat]
        for axis in reversed(axes):
            operands = dtype if axis is axes[-1] else POOLED
            expr = build.reduce("sum" if op == "mean" else op, axis, expr, operands)
        if op == "mean":
            divisor = build.cast(count, dtype)
            if dtype in HALVES:
                expr = build.mul(expr, build.div(1, divisor), coarse=dtype == torch.bfloat16)
            else:
                expr = build.div(expr, divisor)
        return Value(expr, INDEX if op.startswith("arg") else dtype, rank)


def _number(number: float) -> Value:
    if isinstance(number, float):
        return Value(build.const(number, torch.float64), torch.float32, NUMBER)
    return Value(build.const(number), torch.bool if isinstance(number, bool) else INDEX, NUMBER)
