"""Takes the running maximum out of a fold's loop, where it only keeps exponentials in range.

    peak' = max(peak, max[j](x))
    total = total * exp(peak - peak') + sum[j](exp(x - peak'))  ->  total += sum[j](exp(x - peak))

A float has as many digits at any scale, so any reference will do under which the sums stay in
range. That is checked after the loop, and the rows that fail are done again with their maximum.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.scaling import reference_of, scaled_gap
from warpsmith.compiler.derivative.responses import responds
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, find, postorder
from warpsmith.compiler.schedule.tiles import (
    Assign,
    Kernel,
    Let,
    Loop,
    Statement,
    exprs_in,
    exprs_of,
    walk,
)

# From a total of about 1 on, a weight that underflows would do so in a normalised softmax too.
LEAST_TOTAL, MOST_TOTAL = 0.5, 2.0**120
MOST_EXPONENT = 2.0**20  # beyond it `shortcuts` counts on no score being above the reference
BLIND_EXPONENT = -48.0  # it serves rows whose log-sum-exp is from -33 to 50


@dataclass(frozen=True)
class Settled:
    """`sums` are taken about `peak`, of `exp2((x - peak) * scale)`. `total` sums nothing else."""

    loop: Loop  # with the peak left as it is
    peak: Expr
    scale: float
    total: Expr
    sums: tuple[Expr, ...]
    averages: bool = False  # the others are products with the weights, and only ratios are used

    @property
    def guess(self) -> float:
        return _guess(self.scale)

    @property
    def in_range(self) -> Expr:
        tests = (
            build.apply("le", LEAST_TOTAL, self.total),
            build.apply("lt", self.total, MOST_TOTAL),
            build.apply("lt", build.apply("abs", self.peak), MOST_EXPONENT / self.scale),
        )
        return build.every(tests)

    @property
    def _log_sum(self) -> Expr:
        return build.add(self.peak, build.mul(build.apply("log2", self.total), 1 / self.scale))

    @property
    def rebased(self) -> Assign:
        """About their log-sum-exp, the sums have the sizes that what follows was written for."""
        peak = build.where(self.in_range, self._log_sum, self.peak)
        factor = build.where(self.in_range, _weight(build.sub(self.peak, peak), self.scale), 1.0)
        return Assign({self.peak: peak, **{var: build.mul(var, factor) for var in self.sums}})

    @property
    def once_checked(self) -> dict[Expr, Expr]:
        """The same for rows that are in range, as replacements that fold most of what follows."""
        reference, share = reference_of(self.peak), build.div(1.0, self.total, coarse=True)
        return {
            **{var: build.mul(var, share) for var in self.sums},
            **dict.fromkeys((self.peak, reference), self._log_sum),
            self.total: build.const(1.0),
            build.sub(reference, self.peak): build.const(0.0),
        }


def settle(kernel: Kernel, loop: Loop, after: Sequence[Statement], blind: bool) -> Settled:
    """Raises Unsupported, unless the loop has this form and what comes `after` allows it."""
    *before, last = loop.body
    values = last.values if isinstance(last, Assign) else {}
    floats = {var: value for var, value in values.items() if var.dtype.is_floating_point}
    peaks = [var for var, value in floats.items() if value.op == "maximum" and var in value.args]
    repairs = {peak: found for peak in peaks if (found := _repairs(peak, values[peak], last))}
    if [len(found) for found in repairs.values()] != [1]:
        raise Unsupported("its sums are not taken about one maximum")
    ((peak, (repair,)),) = repairs.items()
    rows = kernel.dims(frozenset(kernel.grid))[:1]
    if kernel.dims(peak.axes) != rows or any(var.dtype == torch.float64 for var in values):
        raise Unsupported("its maximum is not one float32 for each row")
    scale = repair.args[0].args[1].value
    sums = {var: v for var, v in values.items() if var is not peak and peak in postorder([v])}
    terms = {var: t for var, v in sums.items() if (t := _term(v, build.mul(var, repair)))}
    if len(terms) < len(sums) or peak in postorder(exprs_in(_computing(before))):
        raise Unsupported("its loop needs the maximum for more than a scale")
    if any(dot.value[1] != torch.bfloat16 for dot in find(exprs_in(loop.body), "dot")):
        raise Unsupported("only bfloat16 has the range for weights above one")
    reference = reference_of(values[peak])
    total = next((var for var, term in terms.items() if _is_total(term, reference, scale)), None)
    if total is None:
        raise Unsupported("no sum of weights would show their size")
    kept = {var: value for var, value in values.items() if var is not peak}
    still = build.const(_guess(scale)) if blind else peak
    steps = build.replace(list(kept.values()), {repair: build.const(1.0), values[peak]: still})
    loop = dataclasses.replace(loop, body=(*before, Assign(dict(zip(kept, steps, strict=True)))))
    settled = Settled(loop, peak, scale, total, tuple(sums))
    results = [e for statement in _computing(after) for e in exprs_of(statement)]
    if _shows(settled, results, scale):
        raise Unsupported("a result depends on the maximum itself")
    others = [term for var, term in terms.items() if var is not total]
    weighted = all(term.op == "dot" and terms[total].args[1] in term.args for term in others)
    averages = bool(others) and weighted and not _shows(settled, results, 0.0)
    return dataclasses.replace(settled, averages=averages)


def _guess(scale: float) -> float:
    """A reference for which no score has been looked at."""
    return BLIND_EXPONENT / scale


def _computing(body: Sequence[Statement]) -> list[Statement]:
    return [statement for statement in walk(body) if not isinstance(statement, Let)]


def _weight(gap: Expr, scale: float) -> Expr:
    return build.apply("exp2", build.mul(gap, scale))


def _repairs(peak: Expr, risen: Expr, step: Statement) -> list[Expr]:
    moved = build.sub(reference_of(peak), reference_of(risen))
    weights = find(exprs_of(step), "exp2")
    return [e for e in weights if (parts := scaled_gap(e)) and parts[0] is moved]


def _term(value: Expr, carried: Expr) -> Expr | None:
    """What a step adds to `carried`."""
    if value.op != "add" or carried not in value.args:
        return None
    return value.args[value.args[0] is carried]


def _is_total(term: Expr, reference: Expr, scale: float) -> bool:
    if term.op != "across" or term.value != ("sum",):
        return False
    parts = scaled_gap(term.args[1])
    return parts is not None and (parts[0].args[1], parts[1].value) == (reference, scale)


def _shows(settled: Settled, results: Sequence[Expr], scale: float) -> bool:
    """Whether the results change when the reference moves, and the sums with it by this scale.

    A maximum of the peak and something else, such as a sink, is a reference too if it cancels.
    """
    references: list[Expr] = []

    def named(name: str) -> Expr:
        return build.load(Tensor(f"settled {name}", (), torch.float32), ())

    def reference() -> Expr:
        references.append(named(str(len(references))))
        return references[-1]

    def another(expr: Expr) -> Expr | None:
        moves = expr.op == "maximum" and not set(references).isdisjoint(postorder([expr]))
        return reference() if moves else None

    peak = reference()
    shrink = _weight(peak, -scale) if scale else 1.0
    table = {reference_of(settled.peak): peak, settled.peak: peak}
    table |= {var: build.mul(named(var.value), shrink) for var in settled.sums}
    results = build.rewrite(build.replace(results, table), another)
    return any(responds(result, each.value) for result in results for each in references)
