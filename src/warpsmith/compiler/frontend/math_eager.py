"""The math as the plain PyTorch that one would write by hand, sharing no arithmetic with the IR."""

import math
import operator
import string
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from warpsmith.base.errors import InputError
from warpsmith.compiler.frontend.math_lower import UNNAMED, kind, lower
from warpsmith.compiler.frontend.math_ranges import measure, parse
from warpsmith.compiler.frontend.math_tree import COMPARISONS, REAL, REDUCTIONS, Formula, Term
from warpsmith.compiler.frontend.math_values import is_small_power
from warpsmith.compiler.ir.nodes import FP8

Dims = tuple[int, ...]
Named = tuple[Any, Dims]  # a tensor or a Python number, and the index of each dimension

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        op: getattr(operator, op) for op in (*COMPARISONS, "add", "sub", "mul", "mod", "neg", "xor")
    },
    "div": operator.truediv,
    "floordiv": operator.floordiv,
    "pow": operator.pow,
    "bitand": operator.and_,
    "bitor": operator.or_,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **_OPERATORS,
    **{op: getattr(math, op) for op in REAL if hasattr(math, op)},
    "pow": math.pow,
    "abs": abs,
    "maximum": lambda a, b: max(a, b) * type(a + b)(1),
    "minimum": lambda a, b: min(a, b) * type(a + b)(1),
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "where": lambda condition, a, b: (a if condition else b) * type(a + b)(1),
}
_ON_TENSORS: dict[str, Callable[..., Any]] = {
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "invert": torch.bitwise_not,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus": lambda x: -F.logsigmoid(-x),
    "logsigmoid": F.logsigmoid,
}


class _Frame:
    """Stack traces show `call` as a line of the math, and so reports cite that line."""

    def __init__(self, file: str, number: int) -> None:
        self.where = file, number
        code = (lambda run, term: run.value(term)).__code__
        code = code.replace(co_filename=file, co_firstlineno=number)
        # With this module's globals, a traceback would quote it for a file that is not there.
        self.call = types.FunctionType(code, {"__builtins__": {}})

    def __reduce__(self) -> tuple[Any, ...]:
        return _Frame, self.where


class Reference(torch.nn.Module):
    """Takes the kernel's arguments by name, or by position in the order of their first use."""

    def __init__(self, formula: Formula) -> None:
        super().__init__()
        self.formula = formula
        self.frames = [_Frame(formula.file or UNNAMED, line.place.number) for line in formula.lines]
        self.computes_positions = any(not found.dims for found in formula.ranges) or any(
            not formula.is_whole(read, dim)
            for read in formula.reads
            for dim in range(len(read.args))
        )

    def forward(self, *positional: Any, **named: Any) -> Any:
        formula = self.formula
        if len(positional) > len(formula.inputs):
            raise InputError(f"too many arguments: this kernel takes {', '.join(formula.inputs)}")
        arguments = {**dict(zip(formula.inputs, positional)), **named}
        lengths = measure(formula, arguments)
        values = [arguments[name] for name in formula.inputs]
        if self.computes_positions:
            given = tuple(operator.index(length) for length in lengths)
            kinds = tuple(v.dtype if isinstance(v, torch.Tensor) else v for v in values)
            lengths, problem = _all_lengths(formula.text, formula.file, given, kinds)
            if problem:
                raise InputError(problem)
        devices = [value.device for value in values if isinstance(value, torch.Tensor)]
        run = _Run(formula, arguments, lengths, devices[0] if devices else None)
        for line, frame in zip(formula.lines, self.frames):
            arguments[line.name] = run.spread(frame.call(run, line.term), line.indices)
        results = [arguments[name] for name in formula.outputs]
        copies = [line.name for line in formula.lines if line.term.op == "read"]
        results = [
            result.clone(memory_format=torch.contiguous_format)
            if name in copies
            else result.contiguous()
            for name, result in zip(formula.outputs, results)
        ]
        return results[0] if len(results) == 1 else tuple(results)


@torch.compiler.assume_constant_result
def _all_lengths(
    text: str, file: str, lengths: tuple[int, ...], arguments: tuple[Any, ...]
) -> tuple[list[int], str]:
    """Derived lengths, or why these are invalid. Dynamo runs this once, and does not trace it."""
    return torch.compiler.disable(_derive)(text, file, lengths, arguments)


def _derive(
    text: str, file: str, lengths: tuple[int, ...], arguments: tuple[Any, ...]
) -> tuple[list[int], str]:
    formula = parse(text, file)
    try:
        lowered = lower(formula, [a if isinstance(a, torch.dtype) else kind(a) for a in arguments])
        return lowered.lengths(lowered.sizes(lengths, dict(zip(formula.inputs, arguments)))), ""
    except InputError as error:
        return [], str(error)


def _union(values: Sequence[Named]) -> Dims:
    dims: list[int] = []
    for _, own in sorted(values, key=lambda value: -len(value[1])):
        dims += [dim for dim in own if dim not in dims]
    return tuple(dims)


def _align(value: Named, dims: Dims) -> Any:
    """A view that broadcasts over `dims`."""
    tensor, own = value
    if not own or own == dims:
        return tensor
    order = [own.index(dim) for dim in dims if dim in own]
    if order != sorted(order):
        tensor = tensor.permute(order)
    for position, dim in enumerate(dims):
        if dim not in own:
            tensor = tensor.unsqueeze(position)
    return tensor


def _is_boolean(value: Any) -> bool:
    return value.dtype == torch.bool if isinstance(value, torch.Tensor) else isinstance(value, bool)


def _is_float_array(value: Named) -> bool:
    return len(value[1]) > 0 and value[0].is_floating_point()


class _Run:
    def __init__(
        self,
        formula: Formula,
        tensors: dict[str, Any],
        lengths: Sequence[int],
        device: torch.device | None,
    ) -> None:
        self.formula, self.tensors, self.lengths, self.device = formula, tensors, lengths, device
        self.guards: dict[int, Named] = {}

    def length(self, index: int) -> int:
        return self.lengths[self.formula.range_of[index]]

    def tensor(self, value: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value
        return torch.full((), value, dtype=dtype, device=self.device)

    def spread(self, value: Named, dims: Dims) -> torch.Tensor:
        tensor = self.tensor(_align(value, dims))
        if len(value[1]) == len(dims):
            return tensor
        return tensor.expand([self.length(dim) for dim in dims])

    def value(self, term: Term) -> Named:
        if term.op == "number":
            return term.value, ()
        if term.op == "size":
            return self.length(term.value), ()
        if term.op == "index":
            return torch.arange(self.length(term.value), device=self.device), (term.value,)
        if term.op == "read":
            value, dims = self.read(term)
            is_fp8 = isinstance(value, torch.Tensor) and value.dtype in FP8
            return (value.bfloat16() if is_fp8 else value), dims
        if term.op in REDUCTIONS:
            return self.reduce(term)
        values = [self.value(arg) for arg in term.args]
        if term.op == "cast":
            return self.tensor(values[0][0], _exact(values[0][0])).to(term.value), values[0][1]
        if term.op == "pow" and is_small_power(term):
            return values[0][0] ** values[1][0], values[0][1]
        return self.apply(term.op, values)

    def apply(self, op: str, values: Sequence[Named]) -> Named:
        dims = _union(values)
        args = [_align(value, dims) for value in values]
        if any(isinstance(arg, torch.Tensor) for arg in args):
            return self.call(op, args), dims
        if op in _ON_NUMBERS:
            try:
                return _ON_NUMBERS[op](*args), ()
            except (ArithmeticError, ValueError):
                pass  # Python raises where floats give an infinity or NaN
        real = op in REAL or op in ("div", "pow")
        wide = [self.tensor(arg, torch.float64 if real else _exact(arg)) for arg in args]
        return self.call(op, wide).item(), ()

    def call(self, op: str, args: list[Any]) -> torch.Tensor:
        if op == "sub" and any(map(_is_boolean, args)):  # PyTorch refuses `1 - mask`
            dtype = torch.result_type(args[0], args[1])
            args = [self.tensor(arg).to(dtype) if _is_boolean(arg) else arg for arg in args]
        if op in _OPERATORS:
            return _OPERATORS[op](*args)
        if op == "where":
            return torch.where(self.tensor(args[0]), args[1], args[2])
        if op == "clamp":
            return self.call("minimum", [self.call("maximum", args[:2]), args[2]])
        if op in REAL and not args[0].is_floating_point():
            args = [args[0].float()]
        if len(args) == 2 and op not in ("and", "or"):
            dtype = torch.result_type(args[0], args[1])
            args = [self.tensor(arg, dtype) for arg in args]
        function = _ON_TENSORS[op] if op in _ON_TENSORS else getattr(torch, op)
        return function(*[self.tensor(arg) for arg in args])

    def read(self, term: Term) -> Named:
        tensor = self.tensors[term.value]
        whole = [
            dim
            for dim, subscript in enumerate(term.args)
            if self.formula.is_whole(term, dim)
            and sum([subscript.value in other.free for other in term.args]) == 1
        ]
        kept = tuple(term.args[dim].value for dim in whole)
        computed = [dim for dim in range(len(term.args)) if dim not in whole]
        if not computed:
            return tensor, kept
        positions = [self.position(term, dim, tensor.shape[dim]) for dim in computed]
        dims = _union(positions)
        picked = tuple(_align(position, dims) for position in positions)
        return tensor.permute(computed + whole)[picked], dims + kept

    def position(self, read: Term, dim: int, size: int) -> Named:
        subscript = read.args[dim]
        value, dims = self.value(subscript)
        position = self.tensor(value).long()
        if not any(isinstance(self.tensors[name], torch.Tensor) for name in subscript.names):
            # It was shown to be inside wherever its guards hold.
            return (position.clamp(0, size - 1) if read.guards else position), dims
        for guard in read.guards:
            if all(index in subscript.free for index in guard.free):
                if guard.serial not in self.guards:
                    self.guards[guard.serial] = self.value(guard)
                holds = self.tensor(_align(self.guards[guard.serial], dims)).bool()
                position = torch.where(holds, position, 0)
        return torch.where(position < 0, size, position), dims  # to raise, not to wrap around

    def reduce(self, term: Term) -> Named:
        op, bound = term.op, term.value
        if op in ("sum", "mean"):
            factors = self.simplified(self.factors(term.args[0]))
            if len(factors) > 1 and all(index in term.args[0].free for index in bound):
                total, dims = _contract(factors, bound)
                return (
                    total / math.prod([self.length(i) for i in bound]) if op == "mean" else total
                ), dims
            value = factors[0]
            for factor in factors[1:]:
                value = self.apply("mul", [value, factor])
        else:
            value = self.value(term.args[0])
        dims = tuple(dim for dim in value[1] if dim not in bound)
        tensor = self.spread(value, dims + bound)
        if op in ("argmax", "argmin"):
            flat = (tensor.long() if tensor.dtype == torch.bool else tensor).flatten(len(dims))
            return getattr(flat, op)(-1), dims
        if op == "mean" and not tensor.is_floating_point():
            tensor = tensor.float()
        method = getattr(tensor, f"a{op}" if op in ("max", "min") else op)
        return method(list(range(len(dims), tensor.dim()))), dims

    def factors(self, term: Term) -> list[tuple[str, Named]]:
        """A product of floats as its parts, each with "mul" or "div"."""
        if term.op not in ("mul", "div"):
            return [("mul", self.value(term))]
        left = self.factors(term.args[0])
        right = (
            self.factors(term.args[1]) if term.op == "mul" else [("div", self.value(term.args[1]))]
        )
        if any(_is_float_array(value) for _, value in left + right):
            return left + right
        return [("mul", self.apply(term.op, [left[0][1], right[0][1]]))]

    def simplified(self, factors: list[tuple[str, Named]]) -> list[Named]:
        """Fold divisors and small factors into others, as in `(E / Z) @ V`, leaving two or more."""
        kept: list[Named] = []
        waiting = sorted(factors, key=lambda factor: (factor[0] == "div", -len(factor[1][1])))
        for op, value in waiting:
            hosts = [n for n, host in enumerate(kept) if all(dim in host[1] for dim in value[1])]
            if hosts and (op == "div" or len(kept) > 1 or not value[1]):
                kept[hosts[0]] = self.apply(op, [kept[hosts[0]], value])
            elif op == "div":
                kept[0] = self.apply(op, [kept[0], value])
            else:
                kept.append(value)
        return kept


def _exact(number: Any) -> torch.dtype | None:
    return torch.float64 if isinstance(number, float) else None


def _contract(factors: Sequence[Named], bound: Dims) -> Named:
    every = _union(factors)
    dims = tuple(sorted([dim for dim in every if dim not in bound]))
    dtype = factors[0][0].dtype
    for tensor, _ in factors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    words = [
        "".join([string.ascii_letters[every.index(dim)] for dim in own])
        for own in [*(own for _, own in factors), dims]
    ]
    tensors = [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor, _ in factors]
    return torch.einsum(f"{','.join(words[:-1])}->{words[-1]}", *tensors), dims
