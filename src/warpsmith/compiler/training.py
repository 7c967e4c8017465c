"""Makes a compiled program differentiable, for autograd."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from warpsmith.base.errors import InputError
from warpsmith.compiler.chunked import Chunked
from warpsmith.compiler.compiled import Compiled, shared
from warpsmith.compiler.derivative.chunks import Chunks
from warpsmith.compiler.derivative.pair import Order, differentiate
from warpsmith.compiler.ir.program import Program
from warpsmith.compiler.planning import deep_recursion
from warpsmith.compiler.schedule.sizes import Sizes, order_of

Results = tuple[torch.Tensor, ...]
MOST_SIGNATURES = 1024
_SETTINGS = (None,) * 5  # the gradients of what `_Differentiated` takes before its tensors
_deriving = threading.RLock()
_trainables: weakref.WeakValueDictionary[int, "Trainable"] = weakref.WeakValueDictionary()


class Passes:
    """The forward and backward programs for one choice of inputs that need gradients."""

    def __init__(
        self,
        source: Compiled,
        wanted: Mapping[int, Order],
        sizes: Mapping[str, int],
        device: torch.device,
    ) -> None:
        with _deriving, deep_recursion():
            self.pair = differentiate(source.program, wanted, Sizes(sizes))
            self.source = source
            self.forward, self.backward = (
                self._compile(program, device)
                for program in (self.pair.forward, self.pair.backward)
            )

    def _compile(self, program: Program | Chunks, device: torch.device) -> Compiled | Chunked:
        if isinstance(program, Chunks):
            return Chunked(program, self.source.options, device)
        return shared(program, self.source.options, device)

    def programs(self) -> list[Compiled]:
        return [*self.forward.programs(), *self.backward.programs()]

    def gradients(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        """One for each input, from the results of `backward`."""
        numbers, count = self.pair.gradients, len(self.source.program.inputs)
        return [results[numbers[n]] if n in numbers else None for n in range(count)]


class Trainable:
    """Calls a program so that autograd can differentiate it.

    `reference` takes the same arguments and is plain PyTorch. It serves second derivatives,
    forward mode and `torch.func`. The `attached` outputs require grad even where it is zero.
    """

    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled
        self.passes: dict[object, Passes] = {}
        self._by_call: dict[object, tuple[Passes, dict[str, int]]] = {}

    def __call__(
        self, args: Sequence[Any], reference: Callable[..., Results], attached: Collection[int] = ()
    ) -> Results:
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return reference(*args)
        count = len(self.compiled.program.inputs)
        tensors = args[:count]
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            return self.compiled(*args)
        key = (*args[count:], *[(t.shape, t.stride(), t.requires_grad, t.device) for t in tensors])
        if (found := self._by_call.get(key)) is None:
            if len(self._by_call) >= MOST_SIGNATURES:
                self._by_call.clear()
            sizes = self.compiled.sizes(args)
            wanted = {
                n: order_of(t.shape, t.stride()) for n, t in enumerate(tensors) if t.requires_grad
            }
            found = self._by_call[key] = self.derived(wanted, sizes, tensors[0].device), sizes
        if not found[0].pair.differentiable and not attached:
            return self.compiled(*args)
        # An input that backward does not read may be written to before then. A view of this kind
        # has its own count of writes, so autograd does not object.
        reads = found[0].pair.reads
        unread = [t for n, t in enumerate(tensors) if n not in reads and not t.is_inference()]
        given = [t if n in reads else _uncounted(t) for n, t in enumerate(tensors)]
        return _Differentiated.apply(*found, reference, attached, _Writes(unread), *given)  # type: ignore[no-any-return,no-untyped-call]

    def derived(
        self, wanted: Mapping[int, Order], sizes: Mapping[str, int], device: torch.device
    ) -> Passes:
        """What to save is decided for each class of sizes. Equal outcomes share their plans."""
        key = (device, *wanted.items(), *(size.bit_length() for size in sizes.values()))
        if key not in self.passes:
            self.passes[key] = Passes(self.compiled, wanted, sizes, device)
        return self.passes[key]

    def programs(self) -> list[Compiled]:
        parts = (part for passes in self.passes.values() for part in passes.programs())
        return list(dict.fromkeys([self.compiled, *parts]))


def trainable(compiled: Compiled) -> Trainable:
    """Regions that share a program share its derivatives."""
    return _trainables.setdefault(id(compiled), Trainable(compiled))


def labelled(name: str) -> contextlib.AbstractContextManager[object]:
    """Lets a profile tell warpsmith's kernels from the rest."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"warpsmith::{name}")
    return contextlib.nullcontext()


def run_with(
    program: Compiled | Chunked, tensors: Sequence[Any], sizes: Mapping[str, int]
) -> Results:
    return program(*tensors, *(sizes[name] for name in program.extra_sizes))


def _uncounted(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_inference():  # autograd saves none of those
        return tensor.clone()
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)  # type: ignore[no-any-return]


class _Writes:
    """Tells whether tensors have been written to since, and keeps none of their memory alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.watches = [tensor.detach() for tensor in tensors]
        for watch in self.watches:
            watch.data = watch.new_empty(0)
        self.counts = [watch._version for watch in self.watches]

    def __bool__(self) -> bool:
        return self.counts != [watch._version for watch in self.watches]


class _Differentiated(torch.autograd.Function):
    """Eager's user may write to a result that backward reads here. Forward is then run again."""

    @staticmethod
    def forward(
        ctx: Any,
        passes: Passes,
        sizes: dict[str, int],
        reference: Callable[..., Results],
        attached: Collection[int],
        inputs_written: _Writes,
        *tensors: torch.Tensor,
    ) -> Results:
        pair, results = passes.pair, run_with(passes.forward, tensors, sizes)
        outputs = results[: len(passes.source.program.outputs)]
        ctx.passes, ctx.sizes, ctx.reference = passes, sizes, reference
        ctx.inputs_written = inputs_written
        ctx.results_written = _Writes([outputs[n] for n in pair.keeps if n < len(outputs)])
        ctx.save_for_backward(*tensors, *(results[n].data for n in pair.keeps))
        moving = {*pair.differentiable, *attached}
        ctx.mark_non_differentiable(*(x for n, x in enumerate(outputs) if n not in moving))
        return outputs

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        passes, pair, saved = ctx.passes, ctx.passes.pair, ctx.saved_tensors
        count = len(passes.source.program.inputs)
        tensors, kept = saved[:count], saved[count:]
        seeds = tuple(seeds[n] for n in pair.differentiable)
        plainly = torch.is_grad_enabled() or any(map(_is_batched, seeds))
        if (plainly or ctx.results_written) and ctx.inputs_written:
            raise InputError(
                "an input of a fused region was changed in place, so the region cannot be run "
                "again for its gradient: write to a copy instead"
            )
        if plainly and seeds:
            return *_SETTINGS, *_by_reference(ctx, tensors, seeds)
        if ctx.results_written:
            results = run_with(passes.forward, tensors, ctx.sizes)
            kept = [results[n] for n in pair.keeps]
        given = [*(tensors[n] for n in pair.reads), *kept, *seeds]
        with labelled("backward"):
            results = run_with(passes.backward, given, ctx.sizes)
        return *_SETTINGS, *passes.gradients(results)


def _is_batched(seed: torch.Tensor) -> bool:
    """True under `vmap`, as for a Jacobian: no kernel can read such a tensor."""
    return not torch._C._has_storage(seed)


def _by_reference(
    ctx: Any, tensors: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor]
) -> list[torch.Tensor | None]:
    """Gradients that can be differentiated again, at eager's cost in time and memory."""
    pair, source = ctx.passes.pair, ctx.passes.source
    # Views keep apart two inputs that are one tensor, or of which one was made from the other.
    with torch.enable_grad():
        tensors = [tensor.view_as(tensor) for tensor in tensors]
        results = ctx.reference(*tensors, *(ctx.sizes[name] for name in source.extra_sizes))
    outputs, wanted = (
        [results[n] for n in pair.differentiable],
        [tensors[n] for n in pair.gradients],
    )
    found = torch.autograd.grad(
        outputs, wanted, seeds, create_graph=torch.is_grad_enabled(), allow_unused=True
    )
    gradients = dict(zip(pair.gradients, found, strict=True))
    return [gradients.get(n) for n in range(len(tensors))]
