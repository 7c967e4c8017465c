"""What DDP and FSDP2 keep of a step, in their private parts, and how that is undone."""

import contextlib
import datetime
import gc
from collections.abc import Callable, Collection, Iterator
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from warpsmith.base.errors import InputError
from warpsmith.distributed.copies import backend_of
from warpsmith.measure.state import Snapshot, owned, random_state_kept

_ACCUMULATING = (
    "some gradients are not yet reduced, or may not be: call overlap between two optimizer steps, "
    "after zero_grad() on every model that the step runs"
)
_REPLICA_SWITCHES = "require_forward_param_sync", "require_backward_grad_sync"
_UNIT_SWITCHES = "reduce_grads", "all_reduce_grads", "reshard_after_backward"
_STATE_HOOKS = "_state_dict_pre_hooks", "_load_state_dict_pre_hooks"


class Reached:
    """All that a step is seen to reach, which may be other parallel models too."""

    def __init__(self, model: nn.Module, step: Callable[[], object]) -> None:
        from torch.distributed.fsdp import FSDPModule

        self._roots = [model, step]
        nodes = owned(self._roots).values()
        self._shards: list[Any] = [x for x in nodes if isinstance(x, FSDPModule)]
        self._replicas: list[Any] = [x for x in nodes if isinstance(x, DistributedDataParallel)]
        self._known: set[int] = set()
        self._snapshot = Snapshot(())
        self._strangers: list[tuple[nn.Module, object]] = []

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """DDP's other attributes are left: they must stay true to its reducer, which moves on."""
        shards, replicas = self._shards, self._replicas
        if any(_pending(shards)) or any(map(_accumulates, replicas)):
            raise InputError(_ACCUMULATING)
        settle(shards)
        nodes = owned(self._roots).values()  # now with the sharded parameters
        local = (getattr(node, "_local_tensor", node) for node in nodes)
        snapshot = Snapshot(x for x in local if not isinstance(x, DistributedDataParallel))
        self._snapshot = snapshot
        self._known = {id(node) for node in nodes}
        modules = (x for x in gc.get_objects() if issubclass(type(x), nn.Module))
        self._strangers = [(x, self._versions(x)) for x in modules if id(x) not in self._known]
        switches = [(owner, name, getattr(owner, name)) for owner, name in self._switches()]
        unlearnt = [x for x in replicas if _learns_its_graph(x)]
        gradients = [(x, x.grad) for x in nodes if isinstance(x, torch.Tensor) and x.is_leaf]
        for leaf, gradient in gradients:
            if gradient is not None and not snapshot.covers(gradient):  # a DTensor's, or sparse
                leaf.grad = gradient.clone()
        with random_state_kept():
            try:
                yield
            except BaseException:
                for each in replicas:
                    mend = _rebuild_reducer if each in unlearnt else _forget_buckets
                    mend(each)
                for root in (module for module in shards if module._get_fsdp_state()._is_root):
                    getattr(type(root), "reset_iter_state", _forget_step)(root)
                raise
            finally:
                settle(shards)
                with _hooks_kept(shards):
                    snapshot.restore()
                for switch in switches:
                    setattr(*switch)
                for leaf, gradient in gradients:
                    leaf.grad = gradient

    def refuse_strangers(self) -> None:
        """After the first step: it must have left every other module of the process alone."""
        strangers, self._strangers = self._strangers, []
        for module, before in strangers:
            if self._versions(module) != before:
                raise InputError(
                    f"the step changed a {type(module).__name__} that overlap could not find, and "
                    "so cannot put back: name its model in the step's own function"
                )

    def await_reductions(self, ranks: Collection[int], seconds: float) -> None:
        """After a step that `ranks` left halfway. gloo's threads may still write to buckets."""
        places = ((each.process_group, each.device_type) for each in self._replicas)
        for group, device in dict.fromkeys(places):
            name, backend = backend_of(group, torch.device(device))
            # A rank outside would meet the barrier in another call, which breaks the group.
            if name == "Gloo" and set(dist.get_process_group_ranks(group)) <= set(ranks):
                with contextlib.suppress(RuntimeError):
                    backend.barrier(dist.BarrierOptions()).wait(datetime.timedelta(seconds=seconds))

    def _switches(self) -> Iterator[tuple[Any, str]]:
        """What a step that accumulates turns off and on, and what a pass sets for the next."""
        contexts = [module._get_fsdp_state()._state_ctx for module in self._shards]
        yield from product(self._replicas, _REPLICA_SWITCHES)
        yield from product(units_of(self._shards), _UNIT_SWITCHES)
        yield from product(contexts, ["is_last_backward"])

    def _versions(self, module: nn.Module) -> list[tuple[int, int]]:
        """Changes with its own gradients and buffers, other than those that are put back."""
        parameters, buffers = (
            [x for x in vars(module).get(name, {}).values() if id(x) not in self._known]
            for name in ("_parameters", "_buffers")  # a module that is half built has neither
        )
        tensors = [*(x.grad for x in parameters if x is not None and x.is_leaf), *buffers]
        real = (x for x in tensors if type(getattr(x, "_local_tensor", x)) is torch.Tensor)
        kept = (x for x in real if not x.is_inference() and not self._snapshot.covers(x))
        return [(id(x), x._version) for x in kept]


def _accumulates(model: Any) -> bool:
    """The reducer's record of which parameters those passes used could not be put back."""
    unsynced = not model.require_forward_param_sync
    some = any(parameter.grad is not None for parameter in model.parameters())
    return unsynced and some and model.find_unused_parameters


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


def _learns_its_graph(model: Any) -> bool:
    return bool(model.static_graph and not model._static_graph_delay_allreduce_enqueued)


def _rebuild_reducer(model: Any) -> None:
    """One that was stopped while it learnt a static graph would never reduce again."""
    hooks, model._comm_hooks = model._comm_hooks, []
    model._remove_autograd_hooks()
    parameters, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, sparse, names, static_graph=True)
    model.reducer._set_static_graph()
    model.logger._set_static_graph()
    model._static_graph_delay_allreduce_enqueued = model._has_rebuilt_buckets = False
    for hook, state in hooks:
        model.register_comm_hook(state, hook)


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
