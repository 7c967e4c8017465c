"""The chain rule inside one expression. A new elementwise operation is one row of `SLOPES`."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

import torch

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import BLOCKS, COARSE, FLAT, PASSES, Expr, postorder


@dataclass(frozen=True)
class Part:
    """A product that is kept open, so that sums can be factored and masks applied last.

    Where a mask is false the product is zero, whatever its factors hold: a branch that was not
    taken cannot turn a gradient into NaN.
    """

    factors: tuple[Expr, ...] = ()
    masks: tuple[Expr, ...] = ()
    scales: tuple[Expr, ...] = ()  # the factors that are known on the host

    def __mul__(self, other: "Part") -> "Part":
        masks = tuple(dict.fromkeys(self.masks + other.masks))
        return Part(self.factors + other.factors, masks, self.scales + other.scales)

    def exprs(self) -> list[Expr]:
        return [*self.factors, *self.masks]

    def mapped(self, change: Callable[[Sequence[Expr]], Sequence[Expr]]) -> "Part":
        new, count = change(self.exprs()), len(self.factors)
        return times(*new[:count], *self.scales) * only(*new[count:])

    def at(self, axes: Mapping[Expr, Expr]) -> "Part":
        return self.mapped(lambda exprs: build.substitute_all(exprs, axes))

    def scale(self, dtype: torch.dtype) -> Expr:
        return build.product((build.cast(scale, dtype) for scale in self.scales), dtype)

    def value(self, dtype: torch.dtype) -> Expr:
        # The narrowest go first, which leaves the fewest multiplications to the widest.
        factors = sorted(self.factors, key=lambda factor: len(factor.axes))
        total = build.product([self.scale(dtype), *factors], dtype)
        return build.where(build.every(self.masks), total, 0)


def times(*factors: Expr | float) -> Part:
    exprs = [x if isinstance(x, Expr) else build.const(x, torch.float64) for x in factors]
    return Part(
        tuple(x for x in exprs if not x.on_host), scales=tuple(x for x in exprs if x.on_host)
    )


def only(*masks: Expr) -> Part:
    return Part(masks=tuple(mask for mask in masks if mask is not build.TRUE))


def _same(a: Expr, b: Expr) -> bool:
    return a is b or (a.op == "exp" and b.op == "exp" and a.args == b.args)


def summed(parts: Sequence[Part], dtype: torch.dtype) -> Part:
    """Their sum, with what they have in common taken out: `e * a + e * b  ->  e * (a + b)`."""
    if len(parts) == 1:
        return parts[0]
    rests, common = [list(part.factors) for part in parts], []
    for factor in parts[0].factors:
        twins = [next((x for x in rest if _same(x, factor)), None) for rest in rests]
        if None not in twins:
            common.append(factor)
            for rest, twin in zip(rests, twins, strict=True):
                rest.remove(twin)  # type: ignore[arg-type]
    masks = tuple(mask for mask in parts[0].masks if all(mask in part.masks for part in parts))
    alike = len({part.scale(dtype) for part in parts}) == 1
    terms = (
        Part(tuple(rest), tuple(m for m in part.masks if m not in masks), part.scales * (not alike))
        for part, rest in zip(parts, rests, strict=True)
    )
    total = build.total((term.value(dtype) for term in terms), dtype)
    return Part(tuple(common), masks, parts[0].scales * alike) * times(total)


def _not(op: str, a: Expr, b: Expr | float) -> Expr:
    """Unlike the opposite comparison, it holds for NaN, which then flows on."""
    return build.apply("not", build.apply(op, a, b))


def _over(e: Expr, divisor: Expr) -> Expr:
    return build.div(1.0, divisor, coarse=e.value == COARSE)


def _extreme(e: Expr, a: Expr, b: Expr) -> list[Part]:
    below, at_most = ("lt", "le") if e.op == "maximum" else ("gt", "ge")
    if e.value == BLOCKS:  # told from the result, which may be all that is saved
        return [only(_not(at_most, e, b)), only(build.apply(at_most, e, b))]
    if e.value == PASSES:
        return [only(build.apply(at_most, b, a)), only(build.apply(below, a, b))]
    share = times(build.where(build.apply("eq", a, b), build.const(0.5, e.dtype), 1))
    return [share * only(_not(below, a, b)), share * only(_not(below, b, a))]


def _power(e: Expr, a: Expr, b: Expr) -> list[Part]:
    at_zero = build.mul(build.apply("eq", a, 0), build.apply("ge", b, 0))
    return [
        times(b, build.apply("pow", a, build.sub(b, 1))) * only(build.apply("ne", b, 0)),
        times(e, build.apply("log", a)) * only(build.apply("not", at_zero)),
    ]


def _bell(a: Expr, sign: int) -> list[Part]:
    height = sign * 2 / math.sqrt(math.pi)
    return [times(build.apply("exp", build.apply("neg", build.mul(a, a))), height)]


def _sign(a: Expr) -> Part:
    sign = build.where(build.apply("lt", a, 0), build.const(-1, a.dtype), 1)
    return times(sign) * only(build.apply("ne", a, 0))


# From a node and its operands, the slope along each operand.
SLOPES: dict[str, Callable[..., Sequence[Part | None]]] = {
    "add": lambda e, a, b: [times(), times()],
    "sub": lambda e, a, b: [times(), times(-1)],
    "mul": lambda e, a, b: [times(b), times(a)],
    "div": lambda e, a, b: [times(_over(e, b)), times(e, _over(e, b), -1)],
    "neg": lambda e, a: [times(-1)],
    "round": lambda e, a: [times()],
    "cast": lambda e, a: [times()],
    "mod": lambda e, a, b: [times(), times(build.apply("floordiv", a, b), -1)],
    "fmod": lambda e, a, b: [times(), times(build.apply("truncdiv", a, b), -1)],
    "abs": lambda e, a: [_sign(a)],
    "exp": lambda e, a: [times(e)],
    "exp2": lambda e, a: [times(e, math.log(2))],
    "expm1": lambda e, a: [times(build.add(e, 1))],
    "log": lambda e, a: [times(_over(e, a))],
    "log2": lambda e, a: [times(_over(e, a), 1 / math.log(2))],
    "log1p": lambda e, a: [times(_over(e, build.add(a, 1)))],
    "sqrt": lambda e, a: [times(_over(e, e), 0.5)],
    "rsqrt": lambda e, a: [times(e, e, e, -0.5)],
    "sin": lambda e, a: [times(build.apply("cos", a))],
    "cos": lambda e, a: [times(build.apply("sin", a), -1)],
    "tan": lambda e, a: [times(build.add(build.mul(e, e), 1))],
    "tanh": lambda e, a: [times(build.sub(1, build.mul(e, e)))],
    "atan": lambda e, a: [times(_over(e, build.add(build.mul(a, a), 1)))],
    "erf": lambda e, a: _bell(a, 1),
    "erfc": lambda e, a: _bell(a, -1),
    "maximum": _extreme,
    "minimum": _extreme,
    "pow": _power,
    "where": lambda e, test, a, b: [None, only(test), only(build.apply("not", test))],
}
# These are flat wherever they are smooth.
STEPS = ("floor", "ceil", "trunc", "nearest", "floordiv", "truncdiv")


def _logistic(e: Expr) -> list[tuple[Expr, Part]] | None:
    """`a / (1 + exp(u))` as one step. Taken apart, it is 0 * inf where `exp` overflows."""
    if e.op != "div" or e.args[1].op != "add":
        return None
    (a, b), (growth, one) = e.args, e.args[1].args
    if growth.op != "exp" or not build.is_const(one, 1):
        return None
    return [(a, times(_over(e, b))), (growth.args[0], times(e, build.sub(_over(e, b), 1)))]


def _slopes(e: Expr) -> list[tuple[Expr, Part]]:
    if e.op in STEPS:
        return []
    if found := _logistic(e):
        return found
    flat = only(build.apply("ne", e, 0)) if e.value == FLAT else times()
    pairs = zip(e.args, SLOPES[e.op](e, *e.args), strict=True)
    return [(arg, slope * flat) for arg, slope in pairs if slope is not None]


def _converted(part: Part, source: torch.dtype, dtype: torch.dtype) -> Part:
    if source == dtype:
        return part
    return times(build.cast(Part(part.factors).value(source), dtype), *part.scales) * only(
        *part.masks
    )


def pull_back(root: Expr, seed: Part, active: Container[Expr]) -> dict[Expr, Part]:
    """What `seed`, the gradient of an elementwise expression, adds to each of its active loads."""
    nodes, moving = postorder([root], lambda e: e.op != "load"), set()
    for expr in nodes:
        computed = expr.op != "load" and expr.dtype.is_floating_point
        if expr in active or (computed and any(arg in moving for arg in expr.args)):
            moving.add(expr)
    arriving: dict[Expr, list[Part]] = {root: [seed]}
    found = {}
    for expr in reversed(nodes):
        if expr not in arriving or expr not in moving:
            continue
        part = summed(arriving[expr], expr.dtype)
        if expr.op == "load":
            found[expr] = part
            continue
        for operand, slope in _slopes(expr):
            if operand in moving:
                converted = _converted(part * slope, expr.dtype, operand.dtype)
                arriving.setdefault(operand, []).append(converted)
    return found
