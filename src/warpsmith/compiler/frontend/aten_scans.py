"""Rules for scans: each result is a reduction of the elements up to its own."""

from collections.abc import Sequence

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.frontend.aten_reductions import Element, converted
from warpsmith.compiler.frontend.rules import Call, put, read, rule, wrap
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import PREFIX, Expr, Tensor
from warpsmith.compiler.ir.ops import identity


def _scan(call: Call, kind: str, dim: int, element: Element, which: int = 0) -> Tensor:
    call.belongs_to("scans")
    if call.dtype in (torch.bool, torch.float64):  # no GPU emitter takes float64
        raise Unsupported(f"a scan into {call.dtype}")
    if not call.shape:
        return call.define(lambda: element([]), which)
    axis = build.axis("earlier", call.shape[dim])

    def body(*at: Expr) -> Expr:
        value = element(put(at, dim, axis))
        term = build.where(build.apply("le", axis, at[dim]), value, identity(kind, value.dtype))
        return build.reduce(kind, axis, term, PREFIX)

    return call.define(body, which)


@rule("cumsum.default cumprod.default")
def _accumulate(call: Call, x: Tensor, dim: int, _: object) -> Tensor:
    kind = call.name.removeprefix("cum")
    return _scan(call, kind, wrap(dim, len(x.shape)), converted(x, call.dtype))


@rule("cummax.default cummin.default")
def _running_extreme(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    dim = wrap(dim, len(x.shape))
    # One result of a call cannot be an input of the other's region, so places get a twin.
    values, twin = (
        _scan(call, call.name.removeprefix("cum"), dim, lambda at: read(x, at)) for _ in range(2)
    )

    def place(at: Sequence[Expr]) -> Expr:
        """Eager takes the last of equals, and the last NaN."""
        own = read(x, at)
        leads = build.add(build.apply("eq", own, read(twin, at)), build.apply("ne", own, own))
        return build.where(leads, at[dim] if at else build.ZERO, 0)

    return [values, _scan(call, "max", dim, place, 1)]
