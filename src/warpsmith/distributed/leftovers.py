"""What DDP and FSDP2 keep of a step, in their private parts, and how that is undone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from warpsmith.base.errors import InputError
from warpsmith.measure.state import Snapshot, owned, random_state_kept

ACCUMULATING = "some gradients are not yet reduced: call overlap between two optimizer steps"
_STATE_HOOKS = "_state_dict_pre_hooks", "_load_state_dict_pre_hooks"


@contextlib.contextmanager
def unchanged(model: nn.Module, step: Callable[[], object]) -> Iterator[None]:
    """Puts back all that the step reaches, which may be other parallel models too.

    DDP's own attributes are left: they must stay true to its reducer, which has moved on.
    """
    from torch.distributed.fsdp import FSDPModule

    reached = owned([model, step]).values()
    replicas = [node for node in reached if isinstance(node, DistributedDataParallel)]
    shards: list[Any] = [node for node in reached if isinstance(node, FSDPModule)]
    if any(_pending(shards)):
        raise InputError(ACCUMULATING)
    settle(shards)
    nodes = owned([model, step]).values()  # now with the sharded parameters
    local = (getattr(node, "_local_tensor", node) for node in nodes)
    snapshot = Snapshot(x for x in local if not isinstance(x, DistributedDataParallel))
    gradients = [(x, x.grad) for x in nodes if isinstance(x, torch.Tensor) and x.is_leaf]
    for leaf, _ in gradients:
        leaf.grad = None  # or the step would add to a DTensor's in place
    with random_state_kept():
        try:
            yield
        except BaseException:
            for each in replicas:
                _forget_buckets(each)
            for root in (module for module in shards if module._get_fsdp_state()._is_root):
                getattr(type(root), "reset_iter_state", _forget_step)(root)
            raise
        finally:
            settle(shards)
            with _hooks_kept(shards):
                snapshot.restore()
            for leaf, gradient in gradients:
                leaf.grad = gradient


def settle(modules: list[Any]) -> bool:
    """Reshards FSDP2's modules, and drops gradients that are half reduced. True if none was."""
    pending = list(_pending(modules))
    for owner, name in pending:
        setattr(owner, name, None)
    for module in modules:
        module.reshard()
    return not pending


def _pending(modules: list[Any]) -> Iterator[tuple[Any, str]]:
    """Where gradients lie that have not yet reached the shards."""
    units = units_of(modules)
    places = [(unit, "_partial_reduce_output") for unit in units]
    for each in (each for unit in units for each in unit.fsdp_params):
        whole = getattr(each, "_unsharded_param", None)
        places += (each, "unsharded_accumulated_grad"), (whole, "grad")
    return (place for place in places if getattr(*place, None) is not None)


@contextlib.contextmanager
def _hooks_kept(modules: list[Any]) -> Iterator[None]:
    """FSDP2 registers these in a model's first pass, and never again."""
    parts = {part for module in modules for part in module.modules()}
    tables = [getattr(part, name) for part in parts for name in _STATE_HOOKS]
    copies = [table.copy() for table in tables]
    yield
    for table, hooks in zip(tables, copies, strict=True):
        table.update(hooks)


def _forget_buckets(model: Any) -> None:
    try:
        if hasattr(model, "reducer"):  # one that delays all its reductions has none
            model._check_reducer_finalized()
    except RuntimeError:
        model._has_rebuilt_buckets = False
        model.reducer._reset_state()


def _forget_step(root: Any) -> None:
    """For a PyTorch that has no way of its own. Left alone, FSDP2 would skip later reductions."""
    top = root._get_fsdp_state()
    shared, streams = top._state_ctx, top._comm_ctx
    shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False
    streams.all_gather_state = streams.reduce_scatter_state = None
    streams.post_forward_order.clear()
    for state in shared.all_states:
        state._training_state = idle = type(state._training_state).IDLE
        state._modules_to_run_forward.clear()
        for unit in units_of(state._modules):
            unit._training_state = idle
            unit.finalize_backward()


def units_of(modules: list[Any]) -> list[Any]:
    """The groups of parameters that are gathered together. Newer PyTorch has several a module."""
    units: list[Any] = []
    for state in (module._get_fsdp_state() for module in modules):
        several = hasattr(state, "_fsdp_param_groups")
        units += state._fsdp_param_groups if several else [state._fsdp_param_group]
    return list(dict.fromkeys(filter(None, units)))
