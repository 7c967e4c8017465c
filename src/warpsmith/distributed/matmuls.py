"""Products for tensor parallelism, each joined to its collective, tuned and differentiable."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from warpsmith.base.errors import InputError
from warpsmith.distributed import product
from warpsmith.distributed.capturing import is_capturing, refuse_capture
from warpsmith.distributed.copies import Copies, Kind, is_alive, kind_of
from warpsmith.distributed.pipeline import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    TILE_ROWS,
    Exchange,
    Pipeline,
)
from warpsmith.distributed.search import Tuning, check_budget, search
from warpsmith.distributed.setting import NCCL_BLOCKS, Setting, Space, check_setting
from warpsmith.distributed.team import TIMEOUT, Team
from warpsmith.distributed.team import seconds as check_timeout
from warpsmith.distributed.watch import Watch
from warpsmith.measure import trees

SECONDS = 2.0
_CHUNKS = (4, 2, 8)


class _Operation(NamedTuple):
    name: str
    exchange: Exchange
    adjoint: Exchange | None  # None where the gradient needs no collective

    @property
    def gathers(self) -> bool:
        return self.exchange is ALL_GATHER


def matmul_all_reduce(
    x: Tensor,
    w: Tensor,
    group: Any = None,
    *,
    replicated: bool = False,
    setting: Setting | None = None,
    seconds: float = SECONDS,
    timeout: float = TIMEOUT,
) -> Tensor:
    """The sum over the ranks of `x @ w`.

    The result's gradients are summed over the ranks too. `replicated` says that every rank goes on
    to the same loss, which counts once: each then uses its own gradient, and sends nothing.
    """
    operation = _Operation("matmul_all_reduce", ALL_REDUCE, None if replicated else ALL_REDUCE)
    return _call(operation, x, w, group, setting, seconds, timeout)  # type: ignore[no-any-return]


def matmul_all_to_all(
    x: Tensor,
    w: Tensor,
    group: Any = None,
    *,
    setting: Setting | None = None,
    seconds: float = SECONDS,
    timeout: float = TIMEOUT,
) -> Tensor:
    """`x @ w` is cut evenly along its first dimension. Rank r gets part r of each, in order."""
    operation = _Operation("matmul_all_to_all", ALL_TO_ALL, ALL_TO_ALL)
    return _call(operation, x, w, group, setting, seconds, timeout)  # type: ignore[no-any-return]


def all_gather_matmul(
    x: Tensor,
    w: Tensor,
    group: Any = None,
    *,
    setting: Setting | None = None,
    seconds: float = SECONDS,
    timeout: float = TIMEOUT,
) -> Tensor:
    """Every rank's `x`, joined along the first dimension, times this rank's `w`."""
    operation = _Operation("all_gather_matmul", ALL_GATHER, REDUCE_SCATTER)
    return _call(operation, x, w, group, setting, seconds, timeout)  # type: ignore[no-any-return]


def tunings() -> list[Tuning]:
    """What the searches for this process's pipelined products have found, for live groups."""
    live = (shop for (group, _), shop in _shops.items() if is_alive(group))
    return [tuning for shop in live for tuning in shop.tunings.values()]


def check_products(counts: Callable[[Any], bool]) -> None:
    for (its, device), shop in list(_shops.items()):
        if counts(its):
            refuse_capture("check()", device)
            shop.watch.check()


class _Shop:
    """What the products of one group and device share."""

    def __init__(self, team: Team, device: torch.device) -> None:
        self.team, self.device, self.copies = team, device, Copies(team, device)
        self.watch = Watch(team, device, [self.copies])
        self.tunings: dict[object, Tuning] = {}
        self.kept: set[Kind] = set()

    @contextlib.contextmanager
    def pipeline(self, what: str, setting: Setting, **facts: Any) -> Iterator[Pipeline]:
        with (
            self.watch.call(what, **facts, setting=str(setting)),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield Pipeline(setting, self.copies.get(kind_of(setting)), self.watch.wait)

    def tuned(self, operation: _Operation, x: Tensor, w: Tensor, seconds: float) -> Setting:
        """Numbers of rows within a factor of two share a search."""
        rows = math.prod(x.shape[:-1])
        key = operation.name, (rows - 1).bit_length(), w.shape, w.stride(0) == 1, x.dtype
        if key in self.tunings:
            return self.tunings[key].chosen
        if is_capturing(x.device):
            raise InputError(
                f"{operation.name} tunes itself first: call it once before the capture"
            )
        facts = _facts(operation, x, w) | {"search": f"number {len(self.tunings) + 1}"}
        with self.watch.call(operation.name, **facts):
            pass
        what = f"{operation.name} of {list(x.shape)} by {list(w.shape)}"
        x, w = x.detach(), w.detach()

        def work(setting: Setting) -> None:
            _forward(self, operation, setting, x, w, (False, False))

        space, groups = self._space(operation, rows, x.dtype), [self.team.group, self.copies]
        try:
            found = search(operation.name, work, space, self.team, self.device, seconds, groups)
        except BaseException:
            self.copies.keep(self.kept, failed=True)
            raise
        self.tunings[key] = dataclasses.replace(found, what=what)
        self.copies.keep({*self.kept, kind_of(found.chosen)})
        return found.chosen

    def _space(self, operation: _Operation, rows: int, dtype: torch.dtype) -> Space:
        size, exchange = self.team.size, operation.exchange
        each = rows // size if exchange.sends_each else rows
        multiplied = each * size if exchange.gets_each else each
        least = TILE_ROWS if self.device.type == "cuda" else 1
        chunks = tuple(n for n in _CHUNKS if n <= min(each, multiplied // least))
        if not chunks or self.copies.name != "NCCL":
            return Space(chunks=chunks or (1,))
        everywhere = self.team.share(operation.name, product.is_persistent(self.device, dtype))
        return Space(NCCL_BLOCKS, chunks, generated=all(everywhere))


_shops: dict[tuple[Any, torch.device], _Shop] = {}


def _shop(group: Any, device: torch.device, timeout: float) -> _Shop:
    if group is None and dist.is_available():
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup) or (group, device) not in _shops:
        for key in [key for key in _shops if not is_alive(key[0])]:
            _shops[key].watch.close()
            _shops.pop(key).copies.keep()
        team = Team.of(group, timeout)
        _shops[group, device] = _Shop(team, device)
    shop = _shops[group, device]
    shop.team.timeout = check_timeout(timeout)
    return shop


@torch._disable_dynamo
def _call(
    operation: _Operation,
    x: Tensor,
    w: Tensor,
    group: Any,
    setting: Setting | None,
    seconds: float,
    timeout: float,
) -> Tensor:
    if not (isinstance(x, Tensor) and isinstance(w, Tensor)):
        kinds = f"{type(x).__name__} and {type(w).__name__}"
        raise InputError(f"{operation.name} takes two tensors, not {kinds}")
    shop = _shop(group, x.device, timeout)
    # What PyTorch's own tensor parallelism returns. A copy waits for it, and keeps its history.
    x = x.clone() if isinstance(x, AsyncCollectiveTensor) else x
    if torch.is_autocast_enabled(x.device.type):
        narrow = torch.get_autocast_dtype(x.device.type)
        x, w = (t.to(narrow) if t.is_floating_point() and t.itemsize < 8 else t for t in (x, w))
    try:
        _check(operation, x, w, shop.team.size)
        check_setting(setting)
        check_budget(seconds)
    except InputError as error:
        with shop.watch.call(operation.name, fault=str(error)):  # so that the others learn of it
            raise
    setting = setting or shop.tuned(operation, x, w, seconds)
    shop.kept.add(kind_of(setting))
    if torch.is_grad_enabled() and (x.requires_grad or w.requires_grad):
        return _Product.apply(x, w, shop, operation, setting)  # type: ignore[no-any-return]
    return _forward(shop, operation, setting, x, w, (False, False))[0]


def _check(operation: _Operation, x: Tensor, w: Tensor, size: int) -> None:
    name, shapes = operation.name, f"{list(x.shape)} and {list(w.shape)}"
    if not (trees.is_plain(x) and trees.is_plain(w)):
        raise InputError(f"{name} takes dense local tensors: for a DTensor, pass to_local()")
    if x.ndim < 1 + operation.exchange.gets_each or w.ndim != 2 or x.shape[-1] != w.shape[0]:
        raise InputError(f"{name} multiplies [rows, ..., k] by [k, n], and got {shapes}")
    if x.dtype != w.dtype or not x.is_floating_point() or x.itemsize < 2:
        raise InputError(f"{name} takes floats of one dtype, and got {x.dtype} and {w.dtype}")
    if x.device != w.device:
        raise InputError(f"{name} takes tensors on one device, and got {x.device} and {w.device}")
    if operation.exchange.sends_each and len(x) % size:
        raise InputError(f"{name} cannot deal {len(x)} rows evenly to {size} ranks")


def _facts(operation: _Operation, x: Tensor, w: Tensor) -> dict[str, Any]:
    """What is sent. The product's other size may differ between ranks."""
    width = x.shape[-1] if operation.gathers else w.shape[1]
    return {"shape": [*x.shape[:-1], width], "dtype": x.dtype}


def _stack(tensor: Tensor, count: int) -> Tensor:
    return tensor.reshape(count, math.prod(tensor.shape[:-1]) // count, tensor.shape[-1])


def _forward(
    shop: _Shop,
    operation: _Operation,
    setting: Setting,
    x: Tensor,
    w: Tensor,
    needs: tuple[bool, ...],
) -> tuple[Tensor, Tensor | None]:
    """The result, and the product's left operand if the gradient of `w` needs it."""
    exchange, size, shape = operation.exchange, shop.team.size, [*x.shape[:-1], w.shape[1]]
    sends_back = operation.adjoint is not None and (needs[0] if operation.gathers else any(needs))
    facts = _facts(operation, x, w) | {"gradient": sends_back}
    shape[0] *= size if operation.gathers else 1
    with shop.pipeline(operation.name, setting, **facts) as pipeline, torch.no_grad():
        out, a = x.new_empty(shape), _stack(x, size if exchange.sends_each else 1)
        stacked = _stack(out, size if exchange.gets_each else 1)
        if operation.gathers:
            return out, pipeline.collective_first(exchange, a, w, stacked, keep=needs[1])
        pipeline.product_first(exchange, a, w, stacked)
        return out, x if needs[1] else None


class _Product(torch.autograd.Function):
    """The backward pass is the mirror image, under the same setting."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, shop: _Shop, operation: _Operation, setting: Setting
    ) -> Tensor:
        needs = ctx.needs_input_grad[:2]
        out, left = _forward(shop, operation, setting, x, w, needs)
        ctx.save_for_backward(left, w if needs[0] else None)
        ctx.call = shop, operation, setting, x.shape, _facts(operation, x, w)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (left, w), (shop, operation, setting, shape, facts) = ctx.saved_tensors, ctx.call
        adjoint, size, found = operation.adjoint, shop.team.size, []

        def of_w(whole: Tensor | None) -> None:
            if left is not None and whole is not None:
                out = left.new_empty(left.shape[-1], whole.shape[-1])
                found.append(torch.mm(_stack(left, 1)[0].T, _stack(whole, 1)[0], out=out))

        of_x = gradient.new_empty(shape if w is not None else (*shape[:-1], 0))
        if adjoint is None or (operation.gathers and w is None):
            of_w(gradient)
            if w is not None:
                product.multiply(_stack(gradient, 1), w.T, False, _stack(of_x, 1))
        else:
            a = _stack(gradient, size if adjoint.sends_each else 1)
            out = _stack(of_x, size if adjoint.gets_each else 1)
            with shop.pipeline(f"the gradient of {operation.name}", setting, **facts) as pipeline:
                if operation.gathers:
                    pipeline.product_first(adjoint, a, w.T, out, lambda: of_w(a))
                else:
                    turned = None if w is None else w.T
                    of_w(pipeline.collective_first(adjoint, a, turned, out, left is not None))
        return None if w is None else of_x, next(iter(found), None), None, None, None
