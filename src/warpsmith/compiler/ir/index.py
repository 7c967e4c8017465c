"""Integer arithmetic on axes and sizes, kept as polynomials so that views cancel.

    (h * D + d) // D   ->  h         (h * D + d) % D  ->  d        given 0 <= d < D
    (r // W) * W + r % W  ->  r      j < N            ->  true     given 0 <= j < N

Sizes are taken to be at least 1: a program is specialised on any size that is 0.
"""

import functools
import hashlib
from collections.abc import Iterable

import torch

from warpsmith.compiler.ir.nodes import INDEX, Expr, node

Monomial = tuple[Expr, ...]
Poly = dict[Monomial, int]
Bounds = tuple[Poly | None, Poly | None]
# Characters. Written out, an index that uses its parts twice doubles with each step.
_LONGEST_RANK = 2048


def is_index(expr: Expr) -> bool:
    return expr.dtype == INDEX and not expr.reads


@functools.lru_cache(maxsize=1 << 16)
def _rank(atom: Expr) -> str:
    """An order that depends on structure alone, so that generated code is reproducible."""
    text = f"{atom.op}:{atom.value}({','.join(_rank(arg) for arg in atom.args)})"
    if len(text) <= _LONGEST_RANK:
        return text
    return text[:_LONGEST_RANK] + hashlib.sha256(text.encode()).hexdigest()


@functools.lru_cache(maxsize=1 << 16)
def poly(expr: Expr) -> Poly:
    """The result is shared: do not change it."""
    if expr.op == "const":
        return {(): expr.value} if expr.value else {}
    if expr.op in ("add", "sub"):
        return plus(poly(expr.args[0]), poly(expr.args[1]), 1 if expr.op == "add" else -1)
    if expr.op == "mul":
        return times(poly(expr.args[0]), poly(expr.args[1]))
    return {(expr,): 1}


def plus(a: Poly, b: Poly, factor: int = 1) -> Poly:
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
    return {monomial: c for monomial, c in total.items() if c}


def times(a: Poly, b: Poly) -> Poly:
    total: Poly = {}
    for left, c in a.items():
        total = plus(
            total, {tuple(sorted(left + right, key=_rank)): d for right, d in b.items()}, c
        )
    return total


def constant(value: int) -> Expr:
    return node("const", (), INDEX, (value + 2**63) % 2**64 - 2**63)


def from_poly(terms: Poly) -> Expr:
    terms = _rejoin(terms)
    total = None
    for monomial in sorted(terms, key=lambda m: (terms[m] < 0, not m, [_rank(a) for a in m])):
        coefficient = terms[monomial]
        op = "add"
        if total is not None and coefficient < 0:
            op, coefficient = "sub", -coefficient
        factors = [*monomial, constant(coefficient)] if coefficient != 1 else list(monomial)
        term = functools.reduce(lambda a, b: node("mul", (a, b), INDEX), factors or [constant(1)])
        total = term if total is None else node(op, (total, term), INDEX)
    return constant(0) if total is None else total


def _rejoin(terms: Poly) -> Poly:
    """Replace `c * x % d` by `c * (x - x // d * d)` where that cancels the quotient."""
    for monomial, coefficient in terms.items():
        for position, atom in enumerate(monomial):
            if atom.op != "mod":
                continue
            number, divisor = atom.args
            rest = {monomial[:position] + monomial[position + 1 :]: coefficient}
            whole = times(times(poly(floordiv(number, divisor)), poly(divisor)), rest)
            if whole and all(terms.get(m) == c for m, c in whole.items()):
                terms = plus(plus(terms, whole, -1), {monomial: coefficient}, -1)
                return _rejoin(plus(terms, times(poly(number), rest)))
    return terms


@functools.lru_cache(maxsize=1 << 14)
def join_digits(expr: Expr) -> Expr:
    """Replace `x // d % e * d + x % d` by `x % (d * e)`, in which contiguous runs show."""
    terms = poly(expr)
    remainders = [(m, atom) for m in terms for atom in m if atom.op == "mod" and not atom.on_host]
    for monomial, low in remainders:
        number, divisor = low.args
        rest = {_without(monomial, (low,)) or (): terms[monomial]}
        for _, high in remainders:
            sizes = divisor, high.args[1]
            if not all(n.on_host and _positive(n) for n in sizes):
                continue
            digits = times(plus(times(poly(high), poly(divisor)), poly(low)), rest)
            present = all(terms.get(m) == c for m, c in digits.items())
            if present and high is not low and high.args[0] is floordiv(number, divisor):
                both = _raw("mod", number, from_poly(times(*map(poly, sizes))))
                return join_digits(
                    from_poly(plus(plus(terms, digits, -1), times(poly(both), rest)))
                )
    return expr


def _host_nonnegative(terms: Poly) -> bool:
    """Write each size as 1 + t with t >= 0; then no coefficient may be negative."""
    shifted: Poly = {}
    for monomial, coefficient in terms.items():
        product: Poly = {(): coefficient}
        for atom in monomial:
            least = _least(atom)
            if least is None:
                return False
            product = times(product, {(atom,): 1, (): least})
        shifted = plus(shifted, product)
    return all(coefficient >= 0 for coefficient in shifted.values())


def _least(atom: Expr) -> int | None:
    if atom.op == "size":
        return 1
    if atom.op in ("floordiv", "mod", "minimum", "maximum"):
        signs = [_host_nonnegative(poly(arg)) for arg in atom.args]
        if all(signs) or (atom.op == "maximum" and any(signs)):
            return 0
    return None


@functools.lru_cache(maxsize=1 << 14)
def _atom_bounds(atom: Expr) -> Bounds:
    if atom.on_host:
        return {(atom,): 1}, {(atom,): 1}
    if atom.op == "axis":
        return {}, plus(poly(atom.extent), {(): -1})
    if atom.op in ("floordiv", "mod") and atom.args[1].on_host and _positive(atom.args[1]):
        divisor = atom.args[1]
        if atom.op == "mod":
            return {}, plus(poly(divisor), {(): -1})
        low, high = (
            None if end is None else poly(floordiv(from_poly(end), divisor))
            for end in bounds(poly(atom.args[0]))
        )
        return low, high
    if atom.op in ("minimum", "maximum"):
        (a_low, a_high), (b_low, b_high) = (bounds(poly(arg)) for arg in atom.args)
        if atom.op == "minimum":
            return _lesser(a_low, b_low), b_high if b_high is not None else a_high
        high = _lesser(a_high, b_high)
        high = None if high is None else (b_high if high is a_high else a_high)
        return b_low if b_low is not None else a_low, high
    return None, None


def _lesser(a: Poly | None, b: Poly | None) -> Poly | None:
    if a is None or b is None:
        return None
    if _host_nonnegative(plus(b, a, -1)):
        return a
    return b if _host_nonnegative(plus(a, b, -1)) else None


def bounds(terms: Poly) -> Bounds:
    """The least and greatest values, in terms of sizes; None where unknown."""
    low: Poly | None = {}
    high: Poly | None = {}
    for monomial, coefficient in terms.items():
        ends = [_atom_bounds(atom) for atom in monomial]
        fixed = all(atom.on_host for atom in monomial)
        signed = any(least is None or not _host_nonnegative(least) for least, _ in ends)
        if len(ends) > 1 and signed and not fixed:
            return None, None
        least, most = _product(end[0] for end in ends), _product(end[1] for end in ends)
        if coefficient < 0:
            least, most = most, least
        low = None if low is None or least is None else plus(low, least, coefficient)
        high = None if high is None or most is None else plus(high, most, coefficient)
    return low, high


def _product(factors: Iterable[Poly | None]) -> Poly | None:
    total: Poly = {(): 1}
    for factor in factors:
        if factor is None:
            return None
        total = times(total, factor)
    return total


def nonnegative(terms: Poly) -> bool:
    low = bounds(terms)[0]
    return low is not None and _host_nonnegative(low)


def _positive(expr: Expr) -> bool:
    return nonnegative(plus(poly(expr), {(): -1}))


def within(index: Expr, extent: Expr) -> bool:
    """True if `0 <= index < extent` is certain."""
    return is_index(index) and _within(poly(index), extent)


def _within(terms: Poly, extent: Expr) -> bool:
    return nonnegative(terms) and nonnegative(plus(plus(poly(extent), terms, -1), {(): -1}))


def divide(terms: Poly, divisor: Expr) -> tuple[Poly, Poly]:
    """Split into quotient and rest with `terms == quotient * divisor + rest`."""
    if len(poly(divisor)) != 1:
        return _divide_by_sum(terms, poly(divisor))
    ((factors, scale),) = poly(divisor).items()
    quotient: Poly = {}
    rest: Poly = {}
    for monomial, coefficient in terms.items():
        left = _without(monomial, factors)
        if left is not None and (coefficient % scale == 0 or not monomial):
            quotient = plus(quotient, {left: coefficient // scale})
            coefficient %= scale
        rest = plus(rest, {monomial: coefficient})
    return quotient, rest


def _divide_by_sum(terms: Poly, divisor: Poly) -> tuple[Poly, Poly]:
    quotient: Poly = {}
    lead = max(divisor, key=len, default=None)
    for monomial, coefficient in list(terms.items()) if lead is not None else ():
        assert lead is not None
        left = _without(monomial, lead)
        if left is not None and coefficient % divisor[lead] == 0:
            part = {left: coefficient // divisor[lead]}
            whole = times(part, divisor)
            if all(not m or terms.get(m) == c for m, c in whole.items()):
                quotient, terms = plus(quotient, part), plus(terms, whole, -1)
    return quotient, terms


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def _divmod(number: Expr, divisor: Expr) -> tuple[Poly, Expr, bool]:
    """The quotient that is certain, what remains, and whether that lies in [0, divisor)."""
    quotient, rest = divide(poly(number), divisor)
    if _within(rest, divisor):
        return quotient, from_poly(rest), True
    if _within(plus(rest, poly(divisor)), divisor):
        return plus(quotient, {(): -1}), from_poly(plus(rest, poly(divisor))), True
    return quotient, from_poly(rest), False


@functools.lru_cache(maxsize=1 << 14)
def floordiv(number: Expr, divisor: Expr) -> Expr:
    if not (divisor.on_host and _positive(divisor)):
        return (
            constant(1)
            if number is divisor and number.on_host
            else _raw("floordiv", number, divisor)
        )
    quotient, rest, small = _divmod(number, divisor)
    if small:
        return from_poly(quotient)
    if rest.op == "floordiv" and rest.args[1].on_host and _positive(rest.args[1]):
        part = floordiv(rest.args[0], from_poly(times(poly(rest.args[1]), poly(divisor))))
    elif (step := _step(rest, divisor)) is not None:
        part = floordiv(floordiv(rest, step), from_poly(divide(poly(divisor), step)[0]))
    else:
        part = _raw("floordiv", rest, divisor)
    return from_poly(plus(quotient, poly(part)))


def _step(number: Expr, divisor: Expr) -> Expr | None:
    """A factor `s` of the divisor with `number == s * q + r` and `0 <= r < s`."""
    for monomial, coefficient in poly(number).items():
        step = from_poly({tuple(atom for atom in monomial if atom.on_host): abs(coefficient)})
        if step in (constant(1), divisor) or number.on_host or not _positive(step):
            continue
        if not divide(poly(divisor), step)[1] and _divmod(number, step)[2]:
            return step
    return None


def mod(number: Expr, divisor: Expr) -> Expr:
    if not (divisor.on_host and _positive(divisor)):
        return _raw("mod", number, divisor)
    _, rest, small = _divmod(number, divisor)
    if small:
        return rest
    if rest.op == "mod" and not divide(poly(rest.args[1]), divisor)[1]:
        return mod(rest.args[0], divisor)
    if (step := _step(rest, divisor)) is not None:
        steps = mod(floordiv(rest, step), from_poly(divide(poly(divisor), step)[0]))
        return from_poly(plus(times(poly(steps), poly(step)), poly(mod(rest, step))))
    return _raw("mod", rest, divisor)


def _raw(op: str, a: Expr, b: Expr) -> Expr:
    return node(op, (a, b), INDEX)


def less(a: Expr, b: Expr) -> bool | None:
    """Decide `a < b` for all values of the axes, if that can be done."""
    gap = plus(poly(b), poly(a), -1)
    if nonnegative(plus(gap, {(): -1})):
        return True
    return False if nonnegative(plus({}, gap, -1)) else None


def simplify(op: str, args: tuple[Expr, ...]) -> Expr | None:
    """The normal form of an operation on indices, or None if it has no special one."""
    a, b = args[0], args[-1]
    if op in ("add", "sub"):
        return from_poly(plus(poly(a), poly(b), 1 if op == "add" else -1))
    if op == "neg":
        return from_poly(plus({}, poly(a), -1))
    if op == "mul":
        return from_poly(times(poly(a), poly(b)))
    if op == "floordiv" or (op == "truncdiv" and nonnegative(poly(a)) and _positive(b)):
        return floordiv(a, b)
    if op == "mod":
        return mod(a, b)
    if op in ("minimum", "maximum"):
        for small, large in ((a, b), (b, a)):
            if less(large, small) is False:
                return small if op == "minimum" else large
    if op == "abs" and nonnegative(poly(a)):
        return a
    decided = _decide(op, a, b)
    return None if decided is None else node("const", (), torch.bool, decided)


def _decide(op: str, a: Expr, b: Expr) -> bool | None:
    if op == "lt":
        return less(a, b)
    if op == "le":
        above = less(b, a)
        return None if above is None else not above
    if op in ("eq", "ne") and (a is b or less(a, b) or less(b, a)):
        return (a is b) == (op == "eq")
    return None


def linear(expr: Expr) -> dict[Expr | None, Expr]:
    """Write an index as a sum of `part * coefficient` with coefficients known on the host.

    The key None holds what depends on no axis.
    """
    groups: dict[Monomial, Poly] = {}
    for monomial, coefficient in poly(expr).items():
        moving = tuple(atom for atom in monomial if not atom.on_host)
        fixed = tuple(atom for atom in monomial if atom.on_host)
        groups[moving] = plus(groups.get(moving, {}), {fixed: coefficient})
    return {from_poly({m: 1}) if m else None: from_poly(c) for m, c in groups.items()}
