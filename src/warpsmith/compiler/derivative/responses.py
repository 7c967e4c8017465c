"""How results respond when a row's statistic is shifted, or scaled: known in closed form, often.

That spares the derivative a pass over the matrix that the statistic is applied to.

- Nothing that follows a softmax responds to a shift of its maximum, so that needs no gradient.
- If a sum `O` over the matrix goes with `Z ** k`, then by Euler's identity the gradient of `Z`
  is `k * sum(dO * O) / Z`, which needs only `O`.
"""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, find, postorder
from warpsmith.compiler.ir.program import Definition

Kind = Literal["shift", "scale"]


@dataclass(frozen=True)
class Response:
    """A value gains `t`, or a factor `exp(t)`: `number * rate` times the change at `place`."""

    kind: Kind
    place: Expr  # a load of the statistic
    rate: Expr
    number: float = 1.0

    def by(self, number: float) -> "Response":
        return replace(self, number=self.number * number)

    def turned(self, kind: Kind, number: float = 1.0) -> "Response":
        return replace(self.by(number), kind=kind)

    @property
    def amount(self) -> Expr:
        return build.mul(self.rate, self.number)


UNKNOWN = Response("shift", build.ZERO, build.ZERO)
Found = Response | None  # None for no response at all


class _Analysis:
    def __init__(self, statistic: Tensor, kind: Kind, matrices: Container[Tensor]) -> None:
        self.statistic, self.kind, self.matrices = statistic, kind, matrices
        self.known: dict[Tensor, tuple[Definition, Response]] = {}

    def of(self, root: Expr) -> Found:
        found: dict[Expr, Found] = {}
        for expr in postorder([root]):
            operands = [found[arg] for arg in expr.args]
            if UNKNOWN in operands:
                found[expr] = UNKNOWN
            elif expr.op == "load":
                found[expr] = UNKNOWN if any(operands) else self._load(expr)
            else:
                found[expr] = self._rule(expr, *operands) if any(operands) else None
        return found[root]

    def _load(self, load: Expr) -> Found:
        if load.value == self.statistic:
            return Response(self.kind, load, build.const(1, load.dtype))
        if load.value not in self.known:
            return None
        definition, response = self.known[load.value]
        if response is UNKNOWN:
            return UNKNOWN
        table = dict(zip(definition.axes, load.args, strict=True))
        place, rate = build.substitute_all([response.place, response.rate], table)
        return replace(response, place=place, rate=rate)

    def _rule(self, e: Expr, a: Found, b: Found = None, c: Found = None) -> Found:
        kinds = {x.kind for x in (a, b) if x}
        if e.op == "where":
            return _choice(e, b, c)
        if _ignores_finite_moves(e):
            return None
        if e.op == "reduce":
            return _reduced(e, b)
        if e.op in ("mul", "div") and kinds == {"scale"}:
            return _sum(a, b and b.by(1 if e.op == "mul" else -1))
        if e.op in ("add", "sub") and kinds == {"shift"}:
            return _sum(a, b and b.by(1 if e.op == "add" else -1))
        if e.op in ("mul", "div") and not (a and b) and (a or e.op == "mul"):
            return self._weighted(a or b, e.args[1 if a else 0], e.op)
        if e.op in ("add", "sub", "maximum", "minimum"):
            return a if a and b and _alike(a, b) else UNKNOWN
        if a is None or b is not None:
            return UNKNOWN
        return _of_one(e, a)

    def _weighted(self, response: Found, weight: Expr, op: str) -> Found:
        assert response is not None
        if weight.op == "const" and math.isfinite(weight.value) and weight.value:
            return response.by(weight.value if op == "mul" else 1 / weight.value)
        if any(load.value in self.matrices for load in find([weight], "load")):
            return UNKNOWN
        return replace(response, rate=build.apply(op, response.rate, weight))


def _of_one(e: Expr, a: Response) -> Response:
    if e.op == "round":
        return a
    if e.op == "cast" and e.dtype.is_floating_point:
        return replace(a, rate=build.cast(a.rate, e.dtype))
    table: dict[str, tuple[Kind, float]]
    if a.kind == "shift":
        table = {"neg": ("shift", -1), "exp": ("scale", 1), "exp2": ("scale", math.log(2))}
    else:
        table = {
            "neg": ("scale", 1), "abs": ("scale", 1), "sqrt": ("scale", 0.5),
            "rsqrt": ("scale", -0.5), "log": ("shift", 1), "log2": ("shift", 1 / math.log(2)),
        }  # fmt: skip
    if e.op == "abs" and a.kind == "shift":
        return replace(a, place=build.ZERO)  # of use to a test for infinity, and to nothing else
    return a.turned(*table[e.op]) if e.op in table else UNKNOWN


def _alike(a: Response, b: Response, sign: int = 1) -> bool:
    same = (a.kind, a.place, a.rate) == (b.kind, b.place, b.rate) and a.place.op == "load"
    return same and math.isclose(a.number, sign * b.number, rel_tol=1e-6)


def _sum(a: Found, b: Found) -> Found:
    if a is None or b is None:
        return a or b
    if _alike(a, b, -1):
        return None
    if a.place is not b.place:
        return UNKNOWN
    if a.rate is b.rate:
        return replace(a, number=a.number + b.number)
    return Response(a.kind, a.place, build.add(a.amount, b.amount))


def _is_infinite(expr: Expr) -> bool:
    return expr.op == "const" and math.isinf(expr.value)


def _ignores_finite_moves(test: Expr) -> bool:
    if test.op not in ("eq", "ne", "lt", "le"):
        return False
    return test.args[0] is test.args[1] or any(map(_is_infinite, test.args))


def _choice(e: Expr, a: Found, b: Found) -> Found:
    test = e.args[0]
    if a and b:
        return a if _alike(a, b) else UNKNOWN
    response, other = (a, e.args[2]) if a else (b, e.args[1])
    if response is None:
        return UNKNOWN
    # A guard for a statistic that is infinite itself takes over only where nothing can move.
    guards = not a and test.op == "eq" and _ignores_finite_moves(test)
    guards = guards and response.place in find([test], "load")
    if guards or _is_infinite(other) or (response.kind == "scale" and build.is_const(other, 0)):
        return response
    arms = (response.rate, 0) if a else (0, response.rate)
    return replace(response, rate=build.where(test, *arms))


def _reduced(e: Expr, term: Found) -> Found:
    assert term is not None
    axis, kind = e.args[0], e.value[0]
    if kind == "sum" and term.kind == "shift" and axis not in term.place.axes | term.rate.axes:
        return replace(term, rate=build.mul(term.rate, build.cast(axis.extent, e.dtype)))
    if axis in term.place.axes | term.rate.axes or term.place.op != "load":
        return UNKNOWN
    return None if kind.startswith("arg") else term


def _after(statistic: Tensor, definitions: Sequence[Definition]) -> Sequence[Definition]:
    at = next(n for n, definition in enumerate(definitions) if definition.tensor == statistic)
    return definitions[at + 1 :]


def responds(expr: Expr, statistic: Tensor) -> bool:
    """False only if a shift of the statistic leaves the value as it is."""
    analysis = _Analysis(statistic, "shift", ())
    # A slope is blind to where something overflows, but a finite shift can move that.
    tested = (arg for e in postorder([expr]) if _ignores_finite_moves(e) for arg in e.args)
    return any(analysis.of(e) for e in (expr, *(e for e in tested if not _is_scaled_load(e))))


def _is_scaled_load(expr: Expr) -> bool:
    if expr.op == "mul" and expr.args[1].op == "const" and abs(expr.args[1].value) < 2**20:
        return expr.args[0].op == "load"
    return _is_scaled_load(expr.args[0]) if expr.op == "abs" else expr.op == "load"


def changes_nothing(
    statistic: Tensor, definitions: Sequence[Definition], outputs: Iterable[Tensor]
) -> bool:
    """True if no output responds to a shift of the statistic."""
    analysis = _Analysis(statistic, "shift", ())
    for definition in _after(statistic, definitions):
        if response := analysis.of(definition.body):
            # The gradient of what follows a detached copy is not that of its value.
            blocked = definition.role == "detached"
            analysis.known[definition.tensor] = definition, UNKNOWN if blocked else response
    return not any(t == statistic or t in analysis.known for t in outputs)


@dataclass
class Shortcut:
    """What `bypassed` would add to the statistic's gradient follows from `sums` alone.

    A response of a sum's term is given where the sum's own is not known.
    """

    kind: Kind
    bypassed: set[Tensor]
    sums: dict[Tensor, tuple[Response, bool]]  # and whether it is the term's


def shortcut(
    statistic: Tensor,
    definitions: Sequence[Definition],
    matrices: Container[Tensor],
    outputs: Container[Tensor],
) -> Shortcut | None:
    body = next(d.body for d in definitions if d.tensor == statistic)
    kinds: list[Kind] = ["scale", "shift"] if _can_divide_by(body) else ["shift"]
    found = (_shortcut(statistic, kind, definitions, matrices, outputs) for kind in kinds)
    return next(filter(None, found), None)


def _can_divide_by(expr: Expr) -> bool:
    """True if it is zero only where no gradient passes."""
    if expr.op == "where":
        return all(build.is_const(arm, 0) or _can_divide_by(arm) for arm in expr.args[1:])
    if expr.op == "div":
        return expr.args[0].op == "const" and expr.args[0].value != 0
    return expr.op == "rsqrt"


def _shortcut(
    statistic: Tensor,
    kind: Kind,
    definitions: Sequence[Definition],
    matrices: Container[Tensor],
    outputs: Container[Tensor],
) -> Shortcut | None:
    analysis, found = _Analysis(statistic, kind, matrices), Shortcut(kind, set(), {})
    for definition in _after(statistic, definitions):
        tensor, body = definition.tensor, definition.body
        read = {load.value for load in definition.loads}
        touches = tensor in matrices or any(t in matrices for t in read)
        if not touches or definition.role == "detached" or not body.dtype.is_floating_point:
            if tensor in matrices and (statistic in read or not read.isdisjoint(analysis.known)):
                analysis.known[tensor] = definition, UNKNOWN
            continue
        found.bypassed.add(tensor)
        of_term = False
        response = analysis.of(body)
        if response is UNKNOWN and body.op == "reduce" and body.value[0] == "sum":
            response, of_term = analysis.of(body.args[1]), True
            if response and (response.kind == "scale" or tensor in matrices):
                return None
        if response is None:
            continue
        if response.place.op != "load" or (tensor in matrices and tensor in outputs):
            return None
        if tensor in matrices:
            analysis.known[tensor] = definition, response
        else:
            found.sums[tensor] = response, of_term
    return found
