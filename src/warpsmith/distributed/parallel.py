"""Puts a setting into effect on a DDP or an FSDP2 model, through their private parts."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from warpsmith.base.errors import InputError
from warpsmith.distributed.copies import Copies, Kind, kind_of
from warpsmith.distributed.leftovers import settle, units_of
from warpsmith.distributed.lookout import Lookout
from warpsmith.distributed.setting import Setting
from warpsmith.distributed.team import Team
from warpsmith.measure import trees
from warpsmith.measure.timing import wait

_GROUPS = "shard_process_group", "reduce_scatter_process_group", "replicate_process_group"
_STREAMS = "all_gather_copy_in", "all_gather", "reduce_scatter", "all_reduce"
_PLAIN_COMMS = "DefaultAllGather", "DefaultReduceScatter"


class Parallel:
    """It lives as long as its model. With no setting, the model does what PyTorch would."""

    name: str

    def __init__(self, device: torch.device, groups: list[Any]) -> None:
        self.device = device
        self.setting: Setting | None = None
        self.copies = {group: Copies(Team.of(group), device) for group in dict.fromkeys(groups)}
        self._holding: weakref.ref[contextlib.ExitStack] | None = None
        self.lookout = Lookout(self.name, device, list(self.copies.values()))
        weakref.finalize(self, self.lookout.close)  # which also runs when the program ends

    def use(self, setting: Setting | None, failed: bool = False) -> None:
        """After a failure, kernels may still wait for other ranks, in the copies that it drops."""
        if setting != self.setting:
            if not failed:
                wait(self.device)
            groups = self.groups(setting)
            self.setting = setting
            self._switch(groups)
        if failed:
            self.drop_others(failed)

    def groups(self, setting: Setting | None) -> dict[Any, Any]:
        """What stands in for each of the model's. Every step asks, so that a capture is seen."""
        return {own: each.get(self.kind(setting)) for own, each in self.copies.items()}

    def kind(self, setting: Setting | None) -> Kind:
        return kind_of(setting or Setting())

    def drop_others(self, failed: bool = False) -> None:
        for copies in self.copies.values():
            copies.keep([self.kind(self.setting)], failed)
        if self.device.type == "cuda" and not failed:
            torch.cuda.empty_cache()  # what the losers' streams have cached serves no other

    def hold_for_backward(self) -> None:
        """The footprint holds until this backward pass ends, or fails and drops its callbacks."""
        if not (self.setting and self.setting.footprint) or torch._C._current_graph_task_id() < 0:
            return
        if self._holding is None or self._holding() is None:
            stack = contextlib.ExitStack()
            stack.enter_context(self.setting.footprint.applied())
            self._holding = weakref.ref(stack)

            def release() -> None:
                self._holding = None
                stack.close()

            torch.autograd.Variable._execution_engine.queue_callback(release)

    def _switch(self, groups: dict[Any, Any]) -> None:
        """For a model that keeps references to its groups."""

    def tuning(self) -> contextlib.AbstractContextManager[None]:
        """Around a search."""
        return contextlib.nullcontext()

    def end_step(self) -> bool:
        """Leaves no gradient half reduced. False unless the step had reduced them all itself."""
        raise NotImplementedError

    def recover(self) -> None:
        """After a step that ended halfway: waits for whatever still writes to the model."""


def parallel_of(model: object) -> Callable[[], Parallel]:
    """Checks the model. What it returns makes teams, so all ranks call that or none does."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    if not isinstance(model, nn.Module):
        raise InputError(f"overlap takes a DDP or an FSDP2 model, not {type(model).__name__}")
    replicas, shards, flat = (
        [module for module in model.modules() if isinstance(module, kind)]
        for kind in (DistributedDataParallel, FSDPModule, FullyShardedDataParallel)
    )
    if flat:
        raise InputError("overlap does not take FullyShardedDataParallel: use fully_shard")
    if len(replicas) + bool(shards) > 1:
        raise InputError("the model holds several DDP modules, or DDP and FSDP2: pass one of them")
    if replicas:
        return Replicated.of(replicas[0])
    if shards:
        return Sharded.of(shards)
    raise InputError(
        f"{type(model).__name__} has no collectives to overlap: "
        "wrap it in DistributedDataParallel or apply fully_shard first"
    )


class Replicated(Parallel):
    """DDP's buckets are reduced by a hook. Only the backward pass has anything to make room for."""

    name = "DDP"

    def __init__(self, model: Any) -> None:
        super().__init__(model.device, [model.process_group])
        self.model = weakref.ref(model)
        self.started: list[Any] | None = None  # the step's collectives, during a search
        self.reducing: dict[int, Any] = {}  # gloo's, by bucket
        model.register_comm_hook(self, _reduce_bucket)
        self.lookout.wrap(model, "_pre_forward", lambda m: [None] * m.will_sync_module_buffers())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a DDP model has a new reducer, with no hook

    @classmethod
    def of(cls, model: Any) -> Callable[[], Parallel]:
        refused = {
            "mixed_precision, which is a hook of its own: use autocast": model.mixed_precision,
            "its Python reducer": model._use_python_reducer,
            "delay_all_reduce_named_params": model._delay_all_reduce_params,
            "optimizers that run in the backward pass": any(
                hasattr(parameter, "_in_backward_optimizers") for parameter in model.parameters()
            ),
        }
        if reason := next((reason for reason, found in refused.items() if found), None):
            raise InputError(f"overlap does not take DDP with {reason}")
        if not model.require_backward_grad_sync:
            raise InputError("overlap was called inside no_sync(), where nothing is reduced")
        if ours := [state for _, state in model._comm_hooks if isinstance(state, cls)]:
            return lambda: ours[0]
        if hook := model._get_ddp_logging_data().get("comm_hook"):
            raise InputError(f"DDP allows one communication hook, and this model has {hook}")
        return lambda: cls(model)

    @contextlib.contextmanager
    def tuning(self) -> Iterator[None]:
        self.started = []
        try:
            yield
        finally:
            self.started = None

    def end_step(self) -> bool:
        started, self.started = self.started, []
        return bool(started)

    def recover(self) -> None:
        for work in self.started or ():  # gloo's threads may still be writing to the buckets
            with contextlib.suppress(RuntimeError):
                work.wait()

    def await_buckets(self) -> None:
        """Just before the reducer would, since it turns any error into a plain RuntimeError."""
        works, self.reducing = self.reducing, {}
        with self.lookout.waiting():
            for work in works.values():
                work.wait()


def _reduce_bucket(state: Replicated, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    if not getattr(state.model(), "_divide_by_initial_world_size", True):
        raise InputError("overlap does not take DDP's join(divide_by_initial_world_size=False)")
    state.hold_for_backward()
    (group,) = state.groups(state.setting).values()
    lookout = state.lookout
    with lookout.waiting():
        work = dist.all_reduce(bucket.buffer().div_(group.size()), group=group, async_op=True)
        if state.started is not None:
            state.started.append(work)
        if state.setting and not state.setting.overlapped:
            work.wait()
    if lookout.serving and not lookout.queued:
        lookout.follow(work)
        state.reducing[bucket.index()] = work
        if bucket.is_last() and torch._C._current_autograd_node() is None:
            state.await_buckets()  # a joined rank, or a static graph's first step
        elif bucket.is_last():
            torch.autograd.Variable._execution_engine.queue_callback(state.await_buckets)

    def reduced(done: torch.futures.Future[list[Tensor]]) -> Tensor:
        lookout.mark()  # NCCL calls it at once, on a stream that waits for the collective
        return done.value()[0]

    return work.get_future().then(reduced)  # type: ignore[no-any-return]


class Sharded(Parallel):
    """FSDP2 issues its collectives on streams of its own, so those are swapped with its groups."""

    name = "FSDP2"

    def __init__(self, modules: list[Any]) -> None:
        states = [module._get_fsdp_state() for module in modules]
        for state in states:  # outermost first, as the first forward pass would
            state._lazy_init()
        roots = [module for module, state in zip(modules, states) if state._is_root]
        self.modules, self.units = modules, units_of(modules)
        meshes = (mesh for u in self.units for mesh in (u.mesh_info, u.post_forward_mesh_info))
        self.slots = [
            (mesh, name, group)
            for mesh in meshes
            for name in _GROUPS
            if (group := getattr(mesh, name, None)) is not None and group.size() > 1
        ]
        super().__init__(states[0]._device, [group for _, _, group in self.slots])
        self.handle, self.open = torch.get_device_module(self.device), list[contextlib.ExitStack]()
        self.contexts = [root._get_fsdp_state()._comm_ctx for root in roots]
        self.own = [[getattr(c, f"{name}_stream") for name in _STREAMS] for c in self.contexts]
        self.low, self.high = (
            [self.handle.Stream() for _ in _STREAMS],
            self.handle.Stream(priority=-1),
        )
        for root in roots:
            root.register_forward_pre_hook(self._before, prepend=True)
            root.register_forward_hook(self._after, always_call=True)
        for state in states:
            state._warpsmith = self
        for unit in self.units:
            self.lookout.wrap(unit, "unshard", _gathers_on)
            self.lookout.wrap(unit, "wait_for_unshard", _awaits_on)
            self.lookout.wrap(unit, "post_backward", _reduces_on)
            self.lookout.wrap(unit, "finalize_backward", _awaits_on)

    @classmethod
    def of(cls, modules: list[Any]) -> Callable[[], Parallel]:
        for unit in units_of(modules):
            for comm in (unit._all_gather_comm, unit._reduce_scatter_comm):
                if (name := type(comm).__name__) not in _PLAIN_COMMS:
                    raise InputError(
                        f"overlap does not take FSDP2 with custom collectives ({name})"
                    )
        known = {getattr(module._get_fsdp_state(), "_warpsmith", None) for module in modules}
        earlier = known.pop()
        if known or (earlier and earlier.modules != modules):
            raise InputError("overlap was called on another part of this model: pass that again")
        if earlier is None and modules[0]._get_fsdp_state()._is_root is False:
            raise InputError("this is a part of an FSDP2 model: pass the root module")
        return lambda: earlier or cls(modules)

    def kind(self, setting: Setting | None) -> Kind:
        """The communicator's own stream is hardly used, so priority alone needs no copy."""
        blocks = setting.blocks if setting else None
        return bool(blocks), blocks

    def _switch(self, groups: dict[Any, Any]) -> None:
        for mesh, name, own in self.slots:
            setattr(mesh, name, groups[own])
        self._place_streams()

    def _place_streams(self) -> None:
        for context, streams in zip(self.contexts, self.own, strict=True):
            if self.setting and self.setting.overlapped:
                # All of PyTorch's own have the higher priority, but for HSDP's all-reduce.
                streams = [*streams[:-1], self.high] if self.setting.priority else self.low
            elif self.setting:
                streams = [self.handle.current_stream()] * len(_STREAMS)
            for name, stream in zip(_STREAMS, streams, strict=True):
                setattr(context, f"{name}_stream", stream)

    @torch._disable_dynamo
    def _before(self, module: nn.Module, args: Any) -> None:
        self.open.append(stack := contextlib.ExitStack())
        self.groups(self.setting)
        if self.setting and self.setting.footprint:
            stack.enter_context(self.setting.footprint.applied())
        if self.setting and not self.setting.overlapped:
            self._place_streams()  # the caller may have gone to another stream

    @torch._disable_dynamo
    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.open:
            self.open.pop().close()
        if self.setting and self.setting.footprint:
            for tensor in trees.tensors(output, "").values():
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: self.hold_for_backward())

    def end_step(self) -> bool:
        reduced = settle(self.modules)
        shards = (each.sharded_param for unit in self.units for each in unit.fsdp_params)
        return reduced and any(shard.grad is not None for shard in shards)


def _gathers_on(unit: Any) -> list[Any]:
    idle = unit.is_unsharded or unit._all_gather_result is not None
    return [] if idle else [unit.comm_ctx.all_gather_stream]


def _awaits_on(unit: Any) -> list[Any]:
    """An asynchronous all-gather is on NCCL's own stream, until the current one waits for it."""
    return [] if getattr(unit._all_gather_result, "all_gather_work", None) is None else [None]


def _reduces_on(unit: Any) -> list[Any]:
    streams = unit.comm_ctx
    return [streams.reduce_scatter_stream, streams.all_reduce_stream] if unit.reduce_grads else []
