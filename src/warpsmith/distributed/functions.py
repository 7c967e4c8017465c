"""The collectives as functions. A group and device get their communicator at the first call."""

from typing import Any

import torch
import torch.distributed as dist

from warpsmith.base.errors import InputError
from warpsmith.distributed.communicator import Communicator
from warpsmith.distributed.copies import is_alive
from warpsmith.distributed.lookout import lookouts_of
from warpsmith.distributed.matmuls import check_products
from warpsmith.distributed.watch import usual_device

_made: dict[tuple[Any, torch.device], Communicator] = {}


def all_reduce(
    tensor: torch.Tensor, group: Any = None, *, op: Any = "sum", algorithm: str | None = None
) -> None:
    _for(tensor, group).all_reduce(tensor, op, algorithm=algorithm)


def all_gather(out: torch.Tensor, tensor: torch.Tensor, group: Any = None) -> None:
    _for(tensor, group).all_gather(out, tensor)


def reduce_scatter(
    out: torch.Tensor, tensor: torch.Tensor, group: Any = None, *, op: Any = "sum"
) -> None:
    _for(tensor, group).reduce_scatter(out, tensor, op)


def all_reduce_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, group: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    return _for(x, group).all_reduce_rms_norm(x, residual, weight, eps)


def barrier(group: Any = None) -> None:
    _on(None, group).barrier()


@torch._disable_dynamo
def check(group: Any = None) -> None:
    """`Communicator.check` for each that these functions have made, and the same for the
    pipelined products and the models that `overlap` was given: those of `group`, or of any."""

    def counts(its: Any) -> bool:
        return is_alive(its) if group is None else its is group

    # A communicator waits for the whole stream. So whatever else may be stuck on it, in a graph's
    # replay, must first be under its own limit.
    lookouts = lookouts_of(counts)
    for lookout in lookouts:
        lookout.mark()
    check_products(counts)
    for (its, _), communicator in list(_made.items()):
        if counts(its):
            communicator.check()
    for lookout in lookouts:
        lookout.check()


def _for(tensor: Any, group: Any) -> Communicator:
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"a collective takes a tensor, not {type(tensor).__name__}")
    return _on(tensor.device, group)


@torch._disable_dynamo
def _on(device: torch.device | None, group: Any) -> Communicator:
    group = dist.group.WORLD if group is None else group
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InputError(f"group is a process group that this rank is in, not {group!r:.40}")
    key = group, device or usual_device(group)
    if key not in _made:
        for gone in [made for made in _made if not is_alive(made[0])]:
            del _made[gone]  # or it would keep a destroyed group's threads and connections
        _made[key] = Communicator(group, device=key[1])
    return _made[key]
