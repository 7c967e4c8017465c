"""Constructors for IR nodes. They check types, fold constants and apply exact simplifications."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from warpsmith.compiler.ir import index
from warpsmith.compiler.ir.nodes import (
    COARSE,
    CONVOLUTIONS,
    FIRST,
    FP8,
    HALVES,
    INDEX,
    POOLED,
    PREFIX,
    WINDOW,
    Expr,
    Tensor,
    compute_dtype,
    find,
    node,
    postorder,
)
from warpsmith.compiler.ir.ops import DIVISIONS, OPS, identity, meaning

Operand = Expr | int | float | bool


def const(value: float, dtype: torch.dtype | None = None) -> Expr:
    if dtype is None:
        dtype = {bool: torch.bool, int: INDEX}.get(type(value), torch.float32)
    dtype = compute_dtype(dtype)
    if dtype == torch.bool:
        return node("const", (), dtype, bool(value))
    if dtype.is_floating_point:
        return node("const", (), dtype, float(value))
    info = torch.iinfo(dtype)
    return node("const", (), dtype, (int(value) - info.min) % 2**info.bits + info.min)


ZERO, ONE, TRUE, FALSE = const(0), const(1), const(True), const(False)


def is_const(expr: Expr, value: float) -> bool:
    return expr.op == "const" and expr.value == value


def representable(constant: Expr) -> float:
    """A float constant as its type holds it: rounded, and infinite if too large."""
    with _disable_current_modes():
        wide = torch.tensor(constant.value, dtype=torch.float64, device="cpu")
        return float(wide.to(constant.dtype))


def size(name: str) -> Expr:
    return node("size", (), INDEX, name)


def opaque(value: Expr) -> Expr:
    """A size that nothing may simplify around, so that it stays a parameter of the kernel."""
    return node("opaque", (value,), INDEX)


def axis(name: str, extent: Expr) -> Expr:
    return node("axis", (extent,), INDEX, name)


def load(tensor: Tensor, indices: Sequence[Expr]) -> Expr:
    assert len(indices) == len(tensor.shape), (tensor, indices)
    return node("load", tuple(indices), compute_dtype(tensor.dtype), tensor)


def checked(position: Expr, extent: Expr) -> Expr:
    """An index taken from data. Out of range it is an error, or NaN where none can be raised."""
    position = cast(position, INDEX)
    return (
        position if index.within(position, extent) else node("checked", (position, extent), INDEX)
    )


def cast(expr: Expr, dtype: torch.dtype) -> Expr:
    """Change the type. To a 16-bit float this gives float32 and does not round: see `rounded`."""
    dtype = compute_dtype(dtype)
    if expr.dtype == dtype:
        return expr
    if expr.op == "const" and (dtype.is_floating_point or abs(expr.value) < 2**63):
        return const(expr.value, dtype)
    if dtype == torch.bool:
        if expr.op == "cast" and expr.args[0].dtype == torch.bool:
            return expr.args[0]
        return apply("ne", expr, 0)
    return node("cast", (expr,), dtype)


def rounded(expr: Expr, dtype: torch.dtype) -> Expr:
    """Round to a 16-bit float type, keeping the value in float32."""
    expr = cast(expr, dtype)
    # A load may yet be replaced by its tensor's definition, which does not round.
    # That of an FP8 tensor is a copy, and has nothing to round.
    copied = expr.op == "load" and expr.value.dtype in FP8
    if exact_in(expr, dtype) and (copied or not find([expr], "load")):
        return expr
    if expr.op == "round" and expr.value == dtype:
        return expr
    if expr.op == "const":
        with _disable_current_modes():
            return const(torch.tensor(expr.value, device="cpu").to(dtype).item())
    if expr.op == "where" and any(arg.op == "const" for arg in expr.args[1:]):
        return where(expr.args[0], *(rounded(arg, dtype) for arg in expr.args[1:]))
    return node("round", (expr,), torch.float32, dtype)


def exact_in(expr: Expr, dtype: torch.dtype) -> bool:
    """True if the value is known to be representable in a float type of 16 or 8 bits."""
    if expr.op == "load":
        return expr.value.dtype == dtype or (expr.value.dtype in FP8 and dtype in HALVES)
    if expr.op == "cast":
        return dtype in HALVES and expr.args[0].dtype in (torch.bool, torch.uint8, torch.int8)
    if expr.op in ("neg", "abs"):
        return exact_in(expr.args[0], dtype)
    return expr.op == "round" and expr.value == dtype


def apply(op: str, *operands: Operand, coarse: bool = False, mark: str | None = None) -> Expr:
    """An elementwise operation. Operands share one dtype; plain numbers take it on."""
    if op in ("gt", "ge"):
        op, operands = "l" + op[1], operands[::-1]
    first = 1 if op == "where" else 0
    dtype = next((x.dtype for x in operands[first:] if isinstance(x, Expr)), None)
    args = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
    dtype = args[-1].dtype
    assert len(args) == OPS[op].arity and all(x.dtype == dtype for x in args[first:]), (op, args)
    if dtype == torch.bool:
        op = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}.get(op, op)
    if all(arg.op == "const" for arg in args) and (folded := _fold(op, args)) is not None:
        return folded
    if op != "where" and all(index.is_index(arg) for arg in args):
        simpler = index.simplify(op, args)
    else:
        simpler = _simplify(op, args, coarse)
    if simpler is not None:
        return simpler
    if OPS[op].predicate:
        return node(op, args, torch.bool)
    return node(op, args, dtype, COARSE if coarse and op in _HAS_COARSE_FORM else mark)


_HAS_COARSE_FORM = ("mul", "div", "exp", "tanh", "log", "sqrt")


@functools.lru_cache(maxsize=1 << 14)
def _fold(op: str, args: tuple[Expr, ...]) -> Expr | None:
    dtype = args[-1].dtype
    if op in DIVISIONS and not dtype.is_floating_point and args[1].value == 0:
        return None
    if dtype == INDEX and op in ("add", "sub", "mul", "floordiv", "mod"):
        return const(meaning(op)(*(arg.value for arg in args)), INDEX)  # type: ignore[arg-type]
    with _disable_current_modes():
        result = meaning(op)(*(torch.tensor(x.value, dtype=x.dtype, device="cpu") for x in args))
        return const(result.item(), result.dtype)


def _simplify(op: str, args: tuple[Expr, ...], coarse: bool) -> Expr | None:
    a, b = args[0], args[-1]
    if op == "where":
        return _select(*args)
    if op in ("and", "or") and a.dtype == torch.bool:
        for known, other in ((a, b), (b, a)):
            if known.op == "const":
                return other if known.value == (op == "and") else known
    if op in ("and", "or", "maximum", "minimum") and a is b:
        return a
    if op in ("not", "neg") and a.op == op:
        return a.args[0]
    if op == "not" and a.op in ("lt", "le") and not a.args[0].dtype.is_floating_point:
        return apply("le" if a.op == "lt" else "lt", *a.args[::-1])
    if op in ("mul", "add") and a.op == "const" and b.op != "const":
        return apply(op, b, a, coarse=coarse)
    if (op in ("mul", "div") and is_const(b, 1)) or (op in ("add", "sub") and is_const(b, 0)):
        return a
    if op == "mul" and coarse and b.on_host and a.op == "mul" and a.value and a.args[1].on_host:
        return apply("mul", a.args[0], apply("mul", a.args[1], b), coarse=True)
    return None


def _select(condition: Expr, a: Expr, b: Expr) -> Expr | None:
    if condition.op == "const":
        return a if condition.value else b
    if condition.op == "not":
        return where(condition.args[0], b, a)
    if a is TRUE and b is FALSE:
        return condition
    if a.op == "where" and a.args[0] is condition:
        return where(condition, a.args[1], b)
    if b.op == "where" and b.args[0] is condition:
        return where(condition, a, b.args[2])
    return a if a is b else None


add, sub, mul, div, where = (
    functools.partial(apply, op) for op in ("add", "sub", "mul", "div", "where")
)


def product(factors: Iterable[Expr], dtype: torch.dtype = INDEX) -> Expr:
    return functools.reduce(mul, factors, const(1, dtype))


def total(terms: Iterable[Expr], dtype: torch.dtype = INDEX) -> Expr:
    return functools.reduce(add, terms, const(0, dtype))


def every(conditions: Iterable[Expr]) -> Expr:
    return product(conditions, torch.bool)


def in_range(position: Expr, extent: Expr) -> Expr:
    return mul(apply("ge", position, 0), apply("lt", position, extent))


def ceil_div(number: Operand, divisor: Operand) -> Expr:
    return apply("floordiv", add(number, sub(divisor, 1)), divisor)


def reduce(kind: str, over: Expr, term: Expr, operands: torch.dtype | str | None = None) -> Expr:
    """Reduce `term` over an axis. `operands` is the dtype that a product's factors may round to.

    A mark, if any, stands there too. The bound axis gets the first standard name that is not
    free in the term. Equal reductions are therefore one node, and reductions that could share a
    loop bind the same axis.
    """
    dtype = INDEX if kind.startswith("arg") else term.dtype
    if over.extent is ZERO:
        return const(identity(kind.removeprefix("arg"), dtype), dtype)
    if over.extent is ONE:
        return ZERO if kind.startswith("arg") else substitute(term, {over: ZERO})
    bound = binder(over.extent, term.axes - {over})
    if bound is not over:
        term = substitute(term, {over: bound})
    sums = (*HALVES, *CONVOLUTIONS)
    known = (WINDOW, PREFIX, *(sums if kind == "sum" else (FIRST, POOLED)))
    operands = operands if operands in known else None
    return node("reduce", (bound, term), dtype, (kind, operands))


def binder(extent: Expr, taken: Iterable[Expr] = ()) -> Expr:
    taken = set(taken)
    return next(a for n in itertools.count() if (a := axis(f"r{n}", extent)) not in taken)


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other operands."""
    args = tuple(args)
    if args == expr.args:
        return expr
    if expr.op in OPS:
        coarse = expr.value == COARSE
        return apply(expr.op, *args, coarse=coarse, mark=None if coarse else expr.value)
    special: dict[str, Callable[[], Expr]] = {
        "cast": lambda: cast(args[0], expr.dtype),
        "round": lambda: rounded(args[0], expr.value),
        "checked": lambda: checked(*args),
        "reduce": lambda: reduce(expr.value[0], args[0], args[1], expr.value[1]),
    }
    if expr.op in special:
        return special[expr.op]()
    return node(expr.op, args, expr.dtype, expr.value)


def substitute(expr: Expr, axes: Mapping[Expr, Expr]) -> Expr:
    return substitute_all([expr], axes)[0]


def substitute_all(exprs: Sequence[Expr], axes: Mapping[Expr, Expr]) -> list[Expr]:
    """Replace free axes by index expressions, all at once and without capture."""
    keys = {old for old, new in axes.items() if old is not new}
    done: dict[Expr, Expr] = {}
    for expr in postorder(exprs, lambda e: e.op != "reduce" and not keys.isdisjoint(e.axes)):
        if keys.isdisjoint(expr.axes):
            done[expr] = expr
        elif expr.op == "axis":
            done[expr] = axes[expr]
        elif expr.op == "reduce":
            inner = {old: axes[old] for old in expr.axes & keys}
            taken = (expr.axes - keys).union(*(new.axes for new in inner.values()))
            bound = binder(expr.args[0].extent, taken)
            done[expr] = rebuild(
                expr, (bound, substitute(expr.args[1], {**inner, expr.args[0]: bound}))
            )
        else:
            done[expr] = rebuild(expr, [done[arg] for arg in expr.args])
    return [done[expr] for expr in exprs]


def rewrite(exprs: Sequence[Expr], rule: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Apply a rule to every node, operands first. None leaves the node as it is."""
    done: dict[Expr, Expr] = {}
    for expr in postorder(exprs):
        rebuilt = rebuild(expr, [done[arg] for arg in expr.args])
        done[expr] = rule(rebuilt) or rebuilt
    return [done[expr] for expr in exprs]


def expand(exprs: Sequence[Expr], rule: Callable[[Expr], Expr | None]) -> list[Expr]:
    """`rewrite`, of what the rule gives too: it follows a chain of definitions of any length."""
    done: dict[Expr, Expr] = {}
    given: dict[Expr, Expr] = {}
    pending = list(reversed(exprs))
    while pending:
        expr = pending.pop()
        if expr in done:
            continue
        if expr in given:
            done[expr] = done[given[expr]]
        elif waiting := [arg for arg in expr.args if arg not in done]:
            pending += [expr, *reversed(waiting)]
        elif new := rule(rebuilt := rebuild(expr, [done[arg] for arg in expr.args])):
            given[expr] = new
            pending += [expr, new]
        else:
            done[expr] = rebuilt
    return [done[expr] for expr in exprs]


def replace(exprs: Sequence[Expr], table: Mapping[Expr, Expr]) -> list[Expr]:
    """Replace whole subexpressions. The caller sees to it that no bound axis is among them."""
    done = dict(table)
    for expr in postorder(exprs, lambda e: e not in table):
        if expr not in table:
            done[expr] = rebuild(expr, [done[arg] for arg in expr.args])
    return [done[expr] for expr in exprs]


def host_value(expr: Expr, sizes: Mapping[str, int]) -> Any:
    """Evaluate an expression of sizes."""
    if expr.op == "const":
        return expr.value
    if expr.op == "size":
        return sizes[expr.value]
    values = [host_value(arg, sizes) for arg in expr.args]
    if expr.op == "opaque":
        return values[0]
    if expr.dtype == INDEX and expr.op in ("add", "sub", "mul", "floordiv", "mod"):
        return meaning(expr.op)(*values)
    result = rebuild(expr, [const(v, arg.dtype) for v, arg in zip(values, expr.args, strict=True)])
    assert result.op == "const", result
    return result.value
