"""From one call that PyTorch has run to a plan for every call of its signature.

The arithmetic comes from the compiler's ATen rules, and the results' dtypes and layouts from what
PyTorch returned. Indices become offsets in the IR, where those of dense tensors cancel.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.frontend.aten_reductions import Over, square
from warpsmith.compiler.frontend.rules import RULES, Call, number, read
from warpsmith.compiler.frontend.symbols import Symbols
from warpsmith.compiler.frontend.tracing import Tracer
from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import INDEX, Expr, Tensor, compute_dtype, find
from warpsmith.compiler.ir.ops import DIVISIONS
from warpsmith.compiler.ir.program import Builder, Definition, closure
from warpsmith.compiler.ir.shapes import flat_position, unflatten
from warpsmith.measure import trees
from warpsmith.runtime.resident import calls, layout
from warpsmith.runtime.resident.calls import Kind, Operation, Role
from warpsmith.runtime.resident.work import Loop, Reduction, Store, Work, element, memory


class Result(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[int, ...]  # places among the call's sizes; -1 for one
    order: tuple[int, ...]  # its dimensions, from the innermost in memory

    def allocate(self, sizes: Sequence[int], device: torch.device) -> torch.Tensor:
        shape = [sizes[n] if n >= 0 else 1 for n in self.sizes]
        strides, step = [0] * len(shape), 1
        for dim in self.order:
            strides[dim], step = step, step * shape[dim]
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=device)


@dataclass
class Plan:
    work: Work
    results: tuple[Result, ...]  # none if the call writes its first operand
    bounds: tuple[tuple[int, tuple[int, ...]], ...]  # limits on products of the call's sizes

    def fits(self, sizes: Sequence[int]) -> bool:
        return all(math.prod([sizes[n] for n in factors]) <= most for most, factors in self.bounds)


def _order(x: torch.Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(x.dim()), key=lambda d: (x.stride(d), x.shape[d] > 1, -d)))


class _Sizes(Symbols):
    """Equal sizes share a symbol."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        self.examples = {f"n{n}": size for n, size in enumerate(sizes)}

    def place(self, value: int) -> int:
        if value != 1 and value not in self.sizes:
            raise Unsupported("a size that no operand has")
        return -1 if value == 1 else self.sizes.index(value)

    def size(self, value: Any) -> Expr:
        return build.ONE if value == 1 else build.size(f"n{self.place(value)}")


class _Placed(NamedTuple):
    memory: Tensor
    strides: Sequence[Expr]
    order: Sequence[int]

    def offset(self, indices: Sequence[Expr]) -> Expr:
        return build.total(map(build.mul, indices, self.strides))


def plan(op: Operation, values: Sequence[Any], results: Sequence[Any], on: torch.device) -> Plan:
    """Raises Unsupported where such calls are left to PyTorch."""
    found = calls.describe(op, values, on)
    if found is None or not all(x is not None and calls.is_plain(x, on) for x in results):
        raise Unsupported("its tensors are too large, empty, overlapping or of another kind")
    named = dict(zip((a.name for a in op.func._schema.arguments), values, strict=True))
    if named.get("pin_memory"):
        raise Unsupported("it pins memory")
    lowering = _Lowering(found.sizes)
    operands = [lowering.operand(*pair) for pair in zip(op.roles, values, strict=True)]
    lowering.parameters += [build.size(name) for name in lowering.sizes.examples]
    if op.kind == Kind.IN_PLACE:
        _check_in_place(op, found.tensors)
        targets, fresh = [lowering.places[operands[0]]], []
    else:
        targets = [lowering.place(f"y{n}", x) for n, x in enumerate(results)]
        fresh = [
            Result(x.dtype, (*map(lowering.sizes.place, x.shape),), _order(x)) for x in results
        ]
        if not all(trees.is_dense(x.shape, x.stride()) for x in results):
            raise Unsupported("a result with gaps")
    made = _define(op, lowering, operands, values, [*map(lowering.describe, results)])
    work = lowering.work(made, targets)
    return Plan(work, tuple(fresh), tuple(dict.fromkeys(_bounds(work))))


def _check_in_place(op: Operation, tensors: Sequence[torch.Tensor]) -> None:
    dtype = tensors[0].dtype
    if op.name != "copy" and any(torch.result_type(tensors[0], x) != dtype for x in tensors[1:]):
        raise Unsupported("in place, PyTorch computes in the wider type")


def _bounds(work: Work) -> Iterator[tuple[int, tuple[int, ...]]]:
    def factors(count: Expr) -> tuple[int, ...]:
        (monomial,) = index.poly(count)
        return tuple(int(size.value[1:]) for size in monomial)

    for loop in work.loops:
        yield layout.MOST_ELEMENTS, factors(loop.count)
    for reduction in work.reductions:
        yield layout.MOST_ELEMENTS, factors(reduction.count)
        yield layout.MOST_TERMS, factors(build.mul(reduction.count, reduction.value.args[0].extent))


def _define(
    op: Operation,
    lowering: "_Lowering",
    operands: Sequence[Any],
    values: Sequence[Any],
    results: list[Tensor],
) -> list[Tensor]:
    call = Call(lowering.builder, op.name, results, lowering.sizes.example)
    if op.name in calls.DECOMPOSED:
        made: Any = _decomposed(op, lowering, operands, values)
    elif op.name in calls.NORMS:
        made = _norm_with_statistics(call, *operands)
    else:
        assert op.rule is not None
        made = op.rule(call, *operands)
    made = [made] if isinstance(made, Tensor) else list(made)
    if [(t.shape, t.dtype) for t in made] != [(t.shape, t.dtype) for t in results]:
        raise Unsupported("the rule's results are unlike PyTorch's")
    return made


def _norm_with_statistics(call: Call, x: Tensor, shape: Sequence[Expr], *rest: Any) -> list[Any]:
    """The forms below autograd, which also return what the backward pass needs."""
    over = Over(call, x.shape, range(-len(shape), 0))
    if call.name == "native_layer_norm":
        variance, mean = over.moments(x)
        made = [RULES["layer_norm"](call, x, shape, *rest, False), over.result(mean, 1)]
    else:
        variance = over.mean(lambda at: square(read(x, at)), x.dtype)
        made = [RULES["rms_norm"](call, x, shape, *rest)]
    eps = torch.finfo(compute_dtype(x.dtype)).eps if rest[-1] is None else rest[-1]

    def scale(at: Sequence[Expr]) -> Expr:
        return build.apply("rsqrt", build.add(variance(at), number(eps, x.dtype)))

    return [*made, over.result(scale, len(made))]


def _decomposed(
    op: Operation, lowering: "_Lowering", operands: Sequence[Any], values: Sequence[Any]
) -> Tensor:
    if op.func not in decomposition_table:
        raise Unsupported("PyTorch has no decomposition of it")
    tracer = Tracer(lowering.builder, lowering.sizes)
    args, kwargs = [], {}
    with torch.inference_mode():
        for argument, operand, value in zip(op.func._schema.arguments, operands, values):
            if isinstance(value, torch.Tensor):
                value = tracer.stand_in(torch.empty_like(value, device="meta"), operand)
            if argument.kwarg_only:
                kwargs[argument.name] = value
            else:
                args.append(value)
        with tracer:
            result = decomposition_table[op.func](*args, **kwargs)
    if tracer.failure:
        raise tracer.failure
    made: Tensor = tracer.lowered(result)
    return made


class _Lowering:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.builder, self.sizes = Builder(), _Sizes(sizes)
        self.parameters: list[Tensor | Expr] = []  # in the order of `calls.Described`
        self.places: dict[Tensor, _Placed] = {}
        self._inlined: dict[Tensor, Definition] = {}
        self._reductions: dict[tuple[Expr, Expr], Reduction] = {}

    def describe(self, x: torch.Tensor, name: str = "") -> Tensor:
        return Tensor(name, tuple(map(self.sizes.size, x.shape)), x.dtype)

    def operand(self, role: Role, value: Any) -> Any:
        name = f"x{len(self.parameters)}"
        if isinstance(value, torch.Tensor):
            self.places[self.describe(value, name)] = self.place(name, value)
            return self.describe(value, name)
        if calls.is_carried(role, value):
            # A load, since the IR takes a size to be positive.
            dtype = torch.float64 if isinstance(value, float) else INDEX
            self.parameters.append(build.load(Tensor(name, (), dtype), []))
            return self.parameters[-1]
        return [*map(self.sizes.size, value)] if role == Role.SIZES else value

    def place(self, name: str, x: torch.Tensor) -> _Placed:
        address, order = memory(name, x.dtype), _order(x)
        self.parameters.append(address)
        if trees.is_dense(x.shape, x.stride()):
            strides, step = [build.ZERO] * x.dim(), build.ONE
            for dim in order:
                strides[dim], step = step, build.mul(step, self.sizes.size(x.shape[dim]))
        else:
            carried = [build.size(f"{name}_step{dim}") for dim in range(x.dim())]
            self.parameters += carried
            strides = [size if x.stride(dim) else build.ZERO for dim, size in enumerate(carried)]
        return _Placed(address, strides, order)

    def work(self, made: Sequence[Tensor], targets: Sequence[_Placed]) -> Work:
        for definition in closure(self.builder.definitions, made):
            self._inline(definition)
        loops = []
        for tensor, target in zip(made, targets, strict=True):
            count, at = _walk(tensor.shape, target.order[::-1])
            value = self._resolved(build.load(tensor, at))
            loops.append(Loop(count, (Store(target.memory, target.offset(at), value),)))
        if len(self._reductions) > layout.MOST_REDUCTIONS:
            raise Unsupported("too many reductions")
        return Work(tuple(self.parameters), tuple(self._reductions.values()), tuple(loops))

    def _inline(self, definition: Definition) -> None:
        """A reduction is computed ahead, and everything else where it is read."""
        for division in find([definition.body], *DIVISIONS):
            if division.reads and not division.dtype.is_floating_point:
                raise Unsupported("PyTorch reports an integer division by zero")
        new = dataclasses.replace(definition, body=self._resolved(definition.body))
        if new.body.op == "reduce":
            shape = definition.tensor.shape
            count, at = _walk(shape, range(len(shape)))
            value = new.at(at)
            fresh = Reduction(memory(f"t{len(self._reductions)}", value.dtype), count, value)
            target = self._reductions.setdefault((count, value), fresh).target
            at = [build.ZERO if a.extent is build.ONE else a for a in new.axes]
            new = dataclasses.replace(new, body=build.load(target, [flat_position(at, shape)]))
        self._inlined[definition.tensor] = new

    def _resolved(self, expr: Expr) -> Expr:
        def rule(e: Expr) -> Expr | None:
            if e.op == "load" and e.value in self.places:
                placed = self.places[e.value]
                return build.load(placed.memory, [placed.offset(e.args)])
            if e.op == "load" and e.value in self._inlined:
                return self._inlined[e.value].at(e.args)
            return None

        return build.rewrite([expr], rule)[0]


def _walk(shape: Sequence[Expr], order: Sequence[int]) -> tuple[Expr, list[Expr]]:
    """The number of elements, and the indices of element `e`, outermost dimension first."""
    count = build.product(shape)
    moving = [dim for dim in order if shape[dim] is not build.ONE]
    at = dict(zip(moving, unflatten(element(count), [shape[dim] for dim in moving]), strict=True))
    return count, [at.get(dim, build.ZERO) for dim in range(len(shape))]
