"""One call as CUDA graphs, forward and perhaps backward, that can be replayed on new arguments."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from warpsmith.base import footprint
from warpsmith.base.errors import InputError, Unsupported
from warpsmith.base.modes import vendor_modes
from warpsmith.measure import trees
from warpsmith.runtime import capture, lanes, streams
from warpsmith.runtime.copies import Inward, copies_as_bytes
from warpsmith.runtime.rehearsal import Passes, Rehearsal, rehearse
from warpsmith.runtime.results import Results
from warpsmith.runtime.tracing import Tracer


class Replay:
    """Arguments in `resting`, and any that the call writes, are used where they lie; the others
    are copied in. Raises Unsupported, with the arguments as they were, if it cannot be captured.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        device: torch.device,
        resting: Collection[int],
        branch: bool,
    ) -> None:
        here = {n: x for n, x in enumerate(args) if torch.is_tensor(x) and x.device == device}
        self.wanted = [n for n, x in here.items() if x.requires_grad and torch.is_grad_enabled()]
        self.device, self.lock = device, threading.Lock()
        self.streams, self.one_stream_reason = 1, None
        self._claim: Callable[[], object] = lambda: None
        self._footprint, self._numerics = footprint.current, vendor_modes()[0]
        with torch.inference_mode(False):
            rooms = {n: _room(x) for n, x in here.items() if n not in resting}
        while True:
            self._copy_in = Inward(rooms, device)
            with torch.no_grad():
                self._copy_in(args)
            static = [rooms.get(n, x) for n, x in enumerate(args)]
            rehearsal = rehearse(Passes(function, static, self.wanted), device, timed=branch)
            # A copy would not take a write back to the caller, nor see one through another view.
            self._written = {trees.storage_key(args[n]) for n in rehearsal.written}
            if not (pinned := [n for n in rooms if trees.storage_key(args[n]) in self._written]):
                break
            rooms = {n: room for n, room in rooms.items() if n not in pinned}
        self.resting, self.copied = [n for n in here if n not in rooms], list(rooms)
        self._places: list[Any] = [x.data_ptr() if n in here else None for n, x in enumerate(args)]
        self.steps = sum(bool(step.storages) for steps in rehearsal.steps for step in steps)
        self._counted, self._seeds = rehearsal.counted, rehearsal.seeds
        self.bytes = sum(x.untyped_storage().nbytes() for x in (*rooms.values(), *self._seeds))
        try:
            self._capture(Passes(function, static, self.wanted), rehearsal)
        except Unsupported as why:
            if not rehearsal.seconds:
                raise
            self.streams, self.one_stream_reason, rehearsal.seconds = 1, str(why), []
            self._capture(Passes(function, static, self.wanted), rehearsal)

    def _capture(self, passes: Passes, rehearsal: Rehearsal) -> None:
        tracers = self._tracers(rehearsal)
        first = capture.capture(lambda: tracers[0].trace(passes.forward), self.device)
        self._results = Results(passes.results, passes.args, self.device)
        self._ends, captures = passes.ends, [first]
        if passes.ends:
            if self._results.aliased.intersection(passes.ends):
                raise Unsupported("a result that has a gradient shares memory with another tensor")
            self._reaches = passes.reaches()
            backward = lambda: tracers[1].trace(lambda: self._backward(passes))  # noqa: E731
            captures.append(capture.capture(backward, self.device, beside=first))
            self._gradients = Results(captures[1].result, (), self.device)
            self._note_saved(passes, *tracers)
        self._graphs = [capture.executable(each) for each in captures]
        self.bytes += sum(each.bytes for each in captures)

    def _backward(self, passes: Passes) -> list[torch.Tensor | None]:
        """Each gradient gets memory of its own, as autograd may keep it and add to it."""
        seen = set()
        found = list(passes.backward(self._seeds))
        for at, gradient in enumerate(found):
            if gradient is not None and trees.is_plain(gradient):
                if trees.storage_key(gradient) in seen or not copies_as_bytes(gradient):
                    found[at] = gradient.clone()
                seen.add(trees.storage_key(gradient))
        return found

    def _tracers(self, rehearsal: Rehearsal) -> list[Tracer]:
        found = [Tracer(self.device) for _ in rehearsal.steps]
        if not rehearsal.seconds:
            return found
        pool = streams.new_streams(self.device)
        for at, (steps, seconds) in enumerate(zip(rehearsal.steps, rehearsal.seconds, strict=True)):
            plan = lanes.schedule(steps, seconds)
            if plan.width > 1:
                found[at] = streams.Branched(self.device, steps, plan, pool)
                self.streams = max(self.streams, plan.width)
        if self.streams == 1:
            self.one_stream_reason = "its launches form one chain"
        return found

    def _note_saved(self, passes: Passes, forward: Tracer, backward: Tracer) -> None:
        """What backward reads of the arguments, and of the memory that forward filled."""
        used = set().union(*(step.storages for step in backward.steps))
        made = {number for step in backward.steps for number in step.makes}
        read = {backward.places[number] for number in used - made}
        places = {n: _place(passes.args[n]) for n in self.resting}
        self._checked = [n for n in self.resting if places[n] in read]
        self._saved = read.intersection(forward.places) - set(places.values())

    @property
    def busy(self) -> bool:
        """Whether it holds the activations of a call whose backward may still come."""
        return self._claim() is not None

    def fits(self, args: Sequence[Any]) -> bool:
        if not _lie_at([*args], self._places, self.resting):
            return False
        copied = (trees.storage_key(args[n]) for n in self.copied)
        return not self._written or self._written.isdisjoint(copied)

    def moved(self, args: Sequence[Any]) -> list[int]:
        return [n for n in self.resting if args[n].data_ptr() != self._places[n]]

    def __call__(self, args: Sequence[Any]) -> Sequence[Any]:
        """The caller holds `lock`, and has seen that it `fits` and is not `busy`."""
        if self._ends:
            results = _apply(self, args, *map(args.__getitem__, self.wanted))
        else:
            with torch.no_grad() if self.wanted else _AS_IT_IS:
                results = self._forward(args)
        return self._results.with_repeats(results)

    def _forward(self, args: Sequence[Any]) -> list[Any]:
        self._copy_in(args)
        self._graphs[0]()
        if self._counted:
            torch.autograd.graph.increment_version([args[n] for n in self._counted])
        return self._results.copies(args)

    def _gradients_of(self, seeds: Sequence[torch.Tensor | None], keep: bool) -> list[Any]:
        for room, at in zip(self._seeds, self._ends, strict=True):
            room.zero_() if (seed := seeds[at]) is None else room.copy_(seed)
        # Backward reuses the activations' memory, and a retained graph needs them again.
        make: Any = torch._C._construct_storage_from_data_pointer
        saved = [make(start, self.device, size) for start, size in self._saved] if keep else []
        copies = [storage.clone() for storage in saved]
        self._graphs[1]()
        found = self._gradients.copies()
        for storage, copy in zip(saved, copies, strict=True):
            storage.copy_(copy)
        for ends, reached in self._reaches.items():  # an optimiser tells None from zeros
            for end in ends:
                if seeds[end] is not None:
                    break
            else:
                for at in reached:
                    found[at] = None
        return found


class _Claim:
    """Lives as long as a call's backward can come. It keeps that call's arguments in place."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.args = args


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, args: Sequence[Any], *_: torch.Tensor) -> tuple[Any, ...]:
        results = replay._forward(args)
        ctx.replay, ctx.claim = replay, _Claim(args)
        replay._claim = weakref.ref(ctx.claim)
        ctx.save_for_backward(*map(args.__getitem__, replay._checked))
        ctx.set_materialize_grads(False)
        if len(results) > len(replay._ends):
            moving = {id(results[at]) for at in replay._ends}
            still = (x for x in results if torch.is_tensor(x) and id(x) not in moving)
            ctx.mark_non_differentiable(*still)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled() or not all(x is None or torch._C._has_storage(x) for x in seeds):
            raise InputError(
                "a CUDA graph gives no second derivatives and no batched gradients: "
                "optimize with plans=['warpsmith']"
            )
        ctx.saved_tensors  # noqa: B018  # raises if a weight has changed since, or on a second pass
        if ctx.claim is None:
            raise InputError("backward ran twice through one call: pass retain_graph=True at first")
        if not _lie_at([*ctx.claim.args], ctx.replay._places, ctx.replay._checked):
            raise InputError(
                "a weight has moved in memory between forward and backward, and a CUDA graph "
                "reads it where it was: optimize with plans=['warpsmith']"
            )
        if footprint.current != ctx.replay._footprint:
            _warn_that_backward_keeps("footprint")
        if vendor_modes()[0] != ctx.replay._numerics:
            _warn_that_backward_keeps("precision and determinism")
        keep = torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]
        gradients = ctx.replay._gradients_of(seeds, keep)
        if not keep:
            ctx.replay = ctx.claim = None
        return None, None, *gradients


def _warn_that_backward_keeps(setting: str) -> None:
    warnings.warn(
        f"a CUDA graph's backward pass keeps the {setting} that its forward pass had: "
        "optimize with plans=['warpsmith'] to give them different ones",
        stacklevel=1,
    )


# `Function.apply` adds only what `torch.func` needs, and no graph is replayed under that.
_apply = super(torch.autograd.Function, _Replayed).apply  # type: ignore[attr-defined]
_AS_IT_IS = contextlib.nullcontext()


def _lie_at_slowly(tensors: list[Any], places: list[Any], chosen: list[int]) -> bool:
    return all(tensors[n].data_ptr() == places[n] for n in chosen)


# PyTorch has the quick form only where it was built for a GPU.
_lie_at = getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", _lie_at_slowly)


def _room(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)


def _place(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()
