"""Rules for sums of products, and for the operations built around them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.frontend.aten_reductions import Element, Over, norm, square
from warpsmith.compiler.frontend.dropout import dropped, scale_of
from warpsmith.compiler.frontend.rules import Call, Number, number, put, read, rule
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import FLAT, FP8, Expr, Tensor, compute_dtype
from warpsmith.compiler.ir.shapes import unflatten


def _contract(extent: Expr, dtype: torch.dtype, operands: Callable[[Expr], Sequence[Expr]]) -> Expr:
    if not dtype.is_floating_point:
        raise Unsupported("a product of integers")
    axis = build.axis("over", extent)
    return build.reduce("sum", axis, build.product(operands(axis), dtype), dtype)


def _matmul_at(a: Tensor, b: Tensor, at: Sequence[Expr]) -> Expr:
    rest = list(at)
    column = [rest.pop()] if len(b.shape) > 1 else []
    row = [rest.pop()] if len(a.shape) > 1 else []
    return _contract(
        a.shape[-1], a.dtype, lambda k: (read(a, [*rest, *row, k]), read(b, [*rest, k, *column]))
    )


@rule("matmul mm.default bmm.default mv dot")
def _matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return call.define(lambda *at: _matmul_at(a, b, at))


@rule("addmm.default baddbmm.default")
def _addmm(call: Call, c: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    if alpha == 0:  # whether a NaN in the factors then shows depends on the library
        raise Unsupported("its product is scaled by zero")

    def body(*at: Expr) -> Expr:
        value = call.apply("mul", _matmul_at(a, b, at), number(alpha, a.dtype))
        # With beta = 0 the added tensor is not read: it may be uninitialised.
        return (
            value if beta == 0 else build.add(value, build.mul(read(c, at), number(beta, a.dtype)))
        )

    return call.define(body)


@rule("_scaled_mm.default")
def _scaled_mm(
    call: Call,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    scale_result: Tensor | None,
    *_: object,
) -> Tensor:
    rows, columns = call.shape
    per_row = (scale_a.shape, scale_b.shape) == ((rows, build.ONE), (build.ONE, columns))
    per_tensor = all(extent is build.ONE for extent in (*scale_a.shape, *scale_b.shape))
    if not (per_row or per_tensor) or {scale_a.dtype, scale_b.dtype} != {torch.float32}:
        raise Unsupported("scales other than float32 for each tensor or row")
    if scale_result is not None or not {a.dtype, b.dtype} <= set(FP8):
        raise Unsupported("a scaled result, or operands that are not FP8")

    def body(i: Expr, j: Expr) -> Expr:
        total = _contract(a.shape[1], call.dtype, lambda k: (read(a, [i, k]), read(b, [k, j])))
        scales = (read(s, [i, j] if per_row else [i] * len(s.shape)) for s in (scale_a, scale_b))
        value = build.mul(total, build.mul(*scales))
        if bias is None:
            return value
        return build.add(value, build.load(bias, unflatten(j, bias.shape)))

    return call.define(body)


@rule("linear")
def _linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(weight.shape) != 2:
        raise Unsupported("a weight that is no matrix")

    def body(*at: Expr) -> Expr:
        value = _contract(
            x.shape[-1], x.dtype, lambda k: (read(x, [*at[:-1], k]), read(weight, [at[-1], k]))
        )
        return value if bias is None else build.add(value, read(bias, at, x.dtype))

    return call.define(body)


Labelled = tuple[Tensor, list[str]]


def _labels(text: str, rank: int) -> list[str]:
    before, dots, after = text.partition("...")
    hidden = rank - len(before) - len(after) if dots else 0
    return [*before, *(str(n) for n in range(hidden, 0, -1)), *after]


@rule("einsum")
def _einsum(
    call: Call, equation: str, tensors: Sequence[Tensor], path: Sequence[int] | None
) -> Tensor:
    if any(x.dtype != call.dtype for x in tensors):
        raise Unsupported("operands of mixed types")
    left, arrow, right = equation.replace(" ", "").partition("->")
    operands = [
        (x, _labels(text, len(x.shape))) for x, text in zip(tensors, left.split(","), strict=True)
    ]
    if not arrow:
        right = "..." + "".join(sorted(c for c in set(left) if c.isalpha() and left.count(c) == 1))
    output = _labels(right, len(call.shape))
    order = list(path or ())
    while len(operands) > 2:
        pair = sorted(order[:2] or (0, 1), reverse=True)
        chosen = [operands.pop(n) for n in pair][::-1]
        needed = {*output, *(label for _, labels in operands for label in labels)}
        kept = list(
            dict.fromkeys(label for _, labels in chosen for label in labels if label in needed)
        )
        operands.insert(
            len(operands) if order else 0, (_contract_labelled(call, chosen, kept), kept)
        )
        order = order[2:]
    return _contract_labelled(call, operands, output)


def _contract_labelled(call: Call, operands: Sequence[Labelled], kept: Sequence[str]) -> Tensor:
    extents: dict[str, Expr] = {}
    for x, labels in operands:
        for label, extent in zip(labels, x.shape, strict=True):
            if extents.get(label, build.ONE) is build.ONE:
                extents[label] = extent
    summed = {label: extent for label, extent in extents.items() if label not in kept}

    def body(*at: Expr) -> Expr:
        def factors(k: Expr) -> list[Expr]:
            indices = dict(
                zip([*kept, *summed], [*at, *unflatten(k, [*summed.values()])], strict=True)
            )
            return [read(x, [indices[label] for label in labels]) for x, labels in operands]

        return _contract(build.product(summed.values()), call.dtype, factors)

    return call.builder.define([extents[label] for label in kept], call.dtype, body)


def _squared_lengths(call: Call, x: Tensor) -> Element:
    return Over(call, x.shape, -1).reduce("sum", lambda at: square(read(x, at)))


@rule("cdist")
def _cdist(call: Call, a: Tensor, b: Tensor, order: float, mode: int | None) -> Tensor:
    width = a.shape[-1]
    if width is build.ZERO:
        return call.define(lambda *_: build.const(0, a.dtype))

    def points(at: Sequence[Expr], k: Expr) -> tuple[Expr, Expr]:
        return read(a, [*at[:-1], k]), read(b, [*at[:-2], at[-1], k])

    many = max(call.example(a.shape[-2]), call.example(b.shape[-2])) > 25
    if order == 2 and call.example(width) > 4 and (mode == 1 or (many and not mode)):
        # Eager takes this faster and less exact way under the same conditions.
        lengths = _squared_lengths(call, a), _squared_lengths(call, b)

        def body(*at: Expr) -> Expr:
            both = build.add(
                lengths[0]([*at[:-1], build.ZERO]), lengths[1]([*at[:-2], at[-1], build.ZERO])
            )
            cross = _contract(width, a.dtype, lambda k: points(at, k))
            squares = build.apply("maximum", build.sub(both, build.mul(cross, 2)), 0)
            return build.apply("sqrt", squares, mark=FLAT)

        return call.define(body)
    over = Over(call, [*call.shape, width], -1)
    return over.result(norm(over, lambda at: build.sub(*points(at[:-1], at[-1])), order))


@rule("scaled_dot_product_attention")
def _attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: Number | None,
    grouped: bool,
    seed: Tensor | None = None,
) -> Tensor:
    if dropout and seed is None:
        raise Unsupported("it drops out at random")
    define, wide = call.builder.define, compute_dtype(q.dtype)
    shape = (*call.shape[:-1], k.shape[-2])
    factor = (
        build.div(1.0, build.apply("sqrt", build.cast(q.shape[-1], wide)))
        if scale is None
        else number(scale, wide)
    )

    def shared(x: Tensor, at: Sequence[Expr]) -> Expr:
        if grouped:
            at = put(
                at,
                len(at) - 3,
                build.apply("floordiv", at[-3], build.apply("floordiv", shape[-3], x.shape[-3])),
            )
        return read(x, at)

    def score(*at: Expr) -> Expr:
        value = _contract(
            q.shape[-1],
            q.dtype,
            lambda d: (read(q, [*at[:-1], d]), shared(k, [*at[:-2], at[-1], d])),
        )
        value = build.mul(value, factor)
        if mask is not None and mask.dtype == torch.bool:
            value = build.where(read(mask, at), value, -math.inf)
        elif mask is not None:
            value = build.add(value, read(mask, at, wide))
        return build.where(build.apply("le", at[-1], at[-2]), value, -math.inf) if causal else value

    scores = define(shape, wide, score)
    over = Over(call, shape, -1)
    peak = over.reduce("max", lambda at: read(scores, at))

    def if_seeing(at: Sequence[Expr], value: Expr) -> Expr:
        """A row that sees nothing gives zeros."""
        return build.where(build.apply("eq", peak(at), -math.inf), 0, value)

    def raised(at: Sequence[Expr]) -> Expr:
        return build.apply("exp", build.sub(read(scores, at), if_seeing(at, peak(at))))

    total = over.reduce("sum", raised)

    def weight(*at: Expr) -> Expr:
        value = build.mul(raised(at), if_seeing(at, build.div(1.0, total(at))))
        return dropped(value, seed, at, shape, dropout, 1.0) if seed else value

    weights = define(shape, q.dtype, weight)

    def mixed(*at: Expr) -> Expr:
        return _contract(
            k.shape[-2],
            q.dtype,
            lambda j: (read(weights, [*at[:-1], j]), shared(v, [*at[:-2], j, at[-1]])),
        )

    if not seed:
        return call.define(mixed)
    # Backward subtracts `sum(dO * O)` from terms that nearly equal it. So the scale comes last, to
    # keep a weight near 1 exact; O is saved wide; and dO, scaled, is rounded once for both sides.
    summed = define((*shape[:-1], v.shape[-1]), wide, mixed)
    unscaled = define(summed.shape, q.dtype, lambda *at: read(summed, at))
    return call.define(lambda *at: build.mul(read(unscaled, at), scale_of(dropout)))


@rule("seeded_attention")
def _seeded_attention(call: Call, seed: Tensor, *operands: Any) -> Tensor:
    arguments: tuple[Any, ...] = (*operands[:-1], seed)  # the last operand is the result's layout
    return _attention(call, *arguments)
