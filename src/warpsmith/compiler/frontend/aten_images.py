"""Rules that move the pixels and channels of images: shuffles, upsampling and mirrored borders."""

from collections.abc import Sequence

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.frontend.aten_views import reshape
from warpsmith.compiler.frontend.rules import Call, Number, number, read, rule
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor
from warpsmith.compiler.ir.shapes import flat_position, unflatten


@rule("channel_shuffle")
def _channel_shuffle(call: Call, x: Tensor, groups: Number) -> Tensor:
    if build.ZERO in x.shape:
        return reshape(call, x)
    width = build.apply("floordiv", x.shape[1], groups)

    def element(batch: Expr, channel: Expr, *space: Expr) -> Expr:
        within, group = unflatten(channel, [width, number(groups)])
        return read(x, [batch, build.add(build.mul(group, width), within), *space])

    return call.define(element)


@rule("pixel_shuffle")
def _pixel_shuffle(call: Call, x: Tensor, factor: Number) -> Tensor:
    side = number(factor)

    def element(*at: Expr) -> Expr:
        row, column = (build.apply("floordiv", i, side) for i in at[-2:])
        within = (build.apply("mod", i, side) for i in at[-2:])
        channel = flat_position([at[-3], *within], [call.shape[-3], side, side])
        return read(x, [*at[:-3], channel, row, column])

    return call.define(element)


@rule("pixel_unshuffle")
def _pixel_unshuffle(call: Call, x: Tensor, factor: Number) -> Tensor:
    side = number(factor)

    def element(*at: Expr) -> Expr:
        channel, *within = unflatten(at[-3], [x.shape[-3], side, side])
        space = (build.add(build.mul(i, side), j) for i, j in zip(at[-2:], within, strict=True))
        return read(x, [*at[:-3], channel, *space])

    return call.define(element)


@rule(" ".join(f"upsample_nearest{n}d.vec _upsample_nearest_exact{n}d.vec" for n in (1, 2, 3)))
def _upsample(call: Call, x: Tensor, _: object, scales: Sequence[Number] | None) -> Tensor:
    factors = []
    for n, (old, new) in enumerate(zip(x.shape[2:], call.shape[2:], strict=True)):
        factor = call.example(new) // max(call.example(old), 1)
        even = new is build.mul(old, factor) and (scales is None or scales[n] == factor)
        if not even or factor.bit_count() != 1:
            raise Unsupported("unless its scale is a power of two, rounding picks the pixels")
        factors.append(factor)

    def element(*at: Expr) -> Expr:
        space = (build.apply("floordiv", i, k) for i, k in zip(at[2:], factors, strict=True))
        return read(x, [*at[:2], *space])

    return call.define(element)


@rule(" ".join(f"{kind}_pad{n}d.default" for kind in ("reflection", "replication") for n in "123"))
def _border(call: Call, x: Tensor, pads: Sequence[Number]) -> Tensor:
    before = {len(x.shape) - 1 - n: pad for n, pad in enumerate(pads[::2])}

    def source(dim: int, position: Expr) -> Expr:
        last, at = build.sub(x.shape[dim], 1), build.sub(position, before[dim])
        if call.name.startswith("reflection"):
            at = build.apply("maximum", at, build.apply("neg", at))
            at = build.apply("minimum", at, build.sub(build.mul(last, 2), at))
        return build.apply("minimum", build.apply("maximum", at, 0), last)

    return call.define(
        lambda *at: read(x, [source(dim, i) if dim in before else i for dim, i in enumerate(at)])
    )
