"""Rules for operations that only move elements. They vanish into indices."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.frontend.rules import Call, Number, exactly, number, put, read, rule, wrap
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import INDEX, Expr, Tensor
from warpsmith.compiler.ir.shapes import flat_position, unflatten


@rule("view.default reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as")
def reshape(call: Call, x: Tensor, *_: object) -> Tensor:
    if build.ZERO in call.shape:
        return call.define(lambda *_: build.const(0, x.dtype))

    def element(*at: Expr) -> Expr:
        # Runs of dimensions with equal products map on their own, which keeps indices simple.
        indices: list[Expr] = []
        start = 0
        for stop in range(1, len(at) + 1):
            total = build.product(call.shape[start:stop])
            taken = len(indices)
            ends = range(taken + 1, len(x.shape) + 1)
            end = next((n for n in ends if build.product(x.shape[taken:n]) is total), None)
            if end is not None:
                indices += unflatten(
                    flat_position(at[start:stop], call.shape[start:stop]), x.shape[taken:end]
                )
                start = stop
        rest = unflatten(flat_position(at[start:], call.shape[start:]), x.shape[len(indices) :])
        return read(x, [*indices, *rest])

    return call.define(element)


@rule("expand expand_as broadcast_to")
def _expand(call: Call, x: Tensor, *_: object) -> Tensor:
    return call.define(lambda *at: read(x, at))


@rule("permute")
def _permute(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [wrap(dim, len(x.shape)) for dim in dims]
    return call.define(lambda *at: read(x, [at[order.index(dim)] for dim in range(len(order))]))


@rule("transpose.int t")
def _transpose(call: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    a, b = wrap(first, len(x.shape)), wrap(second, len(x.shape))
    return _permute(call, x, [{a: b, b: a}.get(dim, dim) for dim in range(len(x.shape))])


def _from_end(position: Number, extent: Expr) -> Expr:
    at = number(position)
    return build.where(build.apply("lt", at, 0), build.add(at, extent), at)


@rule("slice.Tensor")
def _slice(
    call: Call, x: Tensor, dim: int, start: Number | None, _: object, step: Number
) -> Tensor:
    dim = wrap(dim, len(x.shape))
    first = build.apply("maximum", _from_end(start or 0, x.shape[dim]), 0)
    return call.define(
        lambda *at: read(x, put(at, dim, build.add(first, build.mul(at[dim], step))))
    )


@rule("select.int")
def _select(call: Call, x: Tensor, dim: int, position: Number) -> Tensor:
    dim = wrap(dim, len(x.shape))
    return call.define(
        lambda *at: read(x, [*at[:dim], _from_end(position, x.shape[dim]), *at[dim:]])
    )


@rule("split split_with_sizes chunk")
def _split(call: Call, x: Tensor, _: object, dim: int) -> list[Tensor]:
    dim = wrap(dim, len(x.shape))
    lengths = (result.shape[dim] for result in call.results)
    starts = list(itertools.accumulate(lengths, build.add, initial=build.ZERO))

    def piece(n: int) -> Tensor:
        return call.define(lambda *at: read(x, put(at, dim, build.add(at[dim], starts[n]))), n)

    return [piece(n) for n in range(len(call.results))]


@rule("unbind.int")
def _unbind(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return [_select(call, x, dim, n) for n in range(len(call.results))]


@rule("diagonal.default diagonal_copy.default")
def _diagonal(call: Call, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    rank = len(x.shape)
    shifts = {wrap(first, rank): max(-offset, 0), wrap(second, rank): max(offset, 0)}

    def element(*at: Expr) -> Expr:
        others = iter(at)
        return read(
            x, [build.add(at[-1], shifts[d]) if d in shifts else next(others) for d in range(rank)]
        )

    return call.define(element)


@rule("diag_embed")
def _diag_embed(call: Call, x: Tensor, offset: Number, first: int, second: int) -> Tensor:
    call.belongs_to("sums")  # it is read so that a product with it can collapse
    dims = [wrap(dim, len(call.shape)) for dim in (first, second)]
    if build.ZERO in x.shape:
        raise Unsupported("it is empty")

    def element(*at: Expr) -> Expr:
        row, column = (at[dim] for dim in dims)
        others = (i for dim, i in enumerate(at) if dim not in dims)
        value = read(x, [*others, build.apply("minimum", row, column)])
        return build.where(build.apply("eq", build.sub(column, row), offset), value, 0)

    return call.define(element)


@rule("unfold")
def _unfold(call: Call, x: Tensor, dim: int, _: int, step: int) -> Tensor:
    dim = wrap(dim, len(x.shape))
    return call.define(
        lambda *at: read(x, put(at[:-1], dim, build.add(build.mul(at[dim], step), at[-1])))
    )


@rule("flip")
def _flip(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = {wrap(dim, len(x.shape)) for dim in dims}
    return call.define(
        lambda *at: read(
            x,
            [
                build.sub(build.sub(x.shape[d], 1), i) if d in flipped else i
                for d, i in enumerate(at)
            ],
        )
    )


@rule("roll")
def _roll(call: Call, x: Tensor, shifts: Sequence[Number], dims: Sequence[int]) -> Tensor:
    if build.ZERO in x.shape:
        return reshape(call, x)

    def moved(position: Expr, shift: Number, extent: Expr) -> Expr:
        return build.apply("mod", build.sub(position, shift), extent)

    def element(*at: Expr) -> Expr:
        if not dims:
            position = moved(flat_position(at, x.shape), shifts[0], build.product(x.shape))
            return read(x, unflatten(position, x.shape))
        indices = list(at)
        for shift, dim in zip(shifts, dims, strict=True):
            indices[dim] = moved(indices[dim], shift, x.shape[dim])
        return read(x, indices)

    return call.define(element)


@rule("repeat")
def _repeat(call: Call, x: Tensor, _: object) -> Tensor:
    lead = len(call.shape) - len(x.shape)
    return call.define(
        lambda *at: read(
            x, [build.apply("mod", i, n) for i, n in zip(at[lead:], x.shape, strict=True)]
        )
    )


@rule("repeat_interleave.self_int")
def _repeat_interleave(
    call: Call, x: Tensor, repeats: Number, dim: int | None, _: object
) -> Tensor:
    if dim is None:
        return call.define(
            lambda i: read(x, unflatten(build.apply("floordiv", i, repeats), x.shape))
        )
    dim = wrap(dim, len(x.shape))
    return call.define(lambda *at: read(x, put(at, dim, build.apply("floordiv", at[dim], repeats))))


@rule("cat.default")
def _cat(call: Call, tensors: Sequence[Tensor], dim: int) -> Tensor:
    dim = wrap(dim, len(call.shape))
    parts = [x for x in tensors if build.ZERO not in x.shape]
    if len(parts) > 8:
        raise Unsupported("more than eight pieces")

    def element(*at: Expr) -> Expr:
        value = build.const(0, call.dtype)
        for n, x in reversed(list(enumerate(parts))):
            start = build.total(part.shape[dim] for part in parts[:n])
            own = read(x, put(at, dim, build.sub(at[dim], start)), call.dtype)
            value = (
                own
                if n == len(parts) - 1
                else build.where(
                    build.apply("lt", at[dim], build.add(start, x.shape[dim])), own, value
                )
            )
        return value

    return call.define(element)


@rule("constant_pad_nd")
def _pad(call: Call, x: Tensor, pads: Sequence[Number], value: Number) -> Tensor:
    before = {len(x.shape) - 1 - n: pad for n, pad in enumerate(pads[::2])}

    def element(*at: Expr) -> Expr:
        indices = [build.sub(i, before.get(d, 0)) for d, i in enumerate(at)]
        inside = build.every(build.in_range(indices[d], x.shape[d]) for d in before)
        return build.where(inside, read(x, indices), exactly(number(value), x.dtype))

    return call.define(element)


def _picked(x: Tensor, indices: Sequence[Expr]) -> Expr:
    return build.load(x, indices)  # not `read`: an index into a dimension of one is checked too


@rule("embedding")
def _embedding(call: Call, table: Tensor, ids: Tensor, *_: object) -> Tensor:
    return call.define(
        lambda *at: _picked(table, [build.checked(read(ids, at[:-1]), table.shape[0]), at[-1]])
    )


@rule("gather.default index_select.default")
def _gather(call: Call, x: Tensor, dim: int, ids: Tensor, *_: object) -> Tensor:
    if not x.shape or len(call.shape) != len(x.shape):
        raise Unsupported("a gather from or with a scalar")
    dim = wrap(dim, len(x.shape))

    def element(*at: Expr) -> Expr:
        position = read(ids, at if call.name == "gather" else [at[dim]])
        return _picked(x, put(at, dim, build.checked(position, x.shape[dim])))

    return call.define(element)


@rule("index.Tensor")
def _index(call: Call, x: Tensor, selectors: Sequence[Any]) -> Tensor:
    chosen = {dim: ids for dim, ids in enumerate(selectors) if ids is not None}
    if any(ids.dtype not in (INDEX, torch.int32) for ids in chosen.values()):
        raise Unsupported("indexing by a mask")
    count = max(len(ids.shape) for ids in chosen.values())
    # The indexed dimensions give way to the indices' own, in place if adjacent and else in front.
    start = min(chosen) if max(chosen) - min(chosen) + 1 == len(chosen) else 0

    def element(*at: Expr) -> Expr:
        others = iter([*at[:start], *at[start + count :]])
        picks = {
            d: _from_end(read(ids, at[start : start + count], INDEX), x.shape[d])
            for d, ids in chosen.items()
        }
        return _picked(
            x,
            [
                build.checked(picks[d], n) if d in picks else next(others)
                for d, n in enumerate(x.shape)
            ],
        )

    return call.define(element)
