"""Calling a model under the strict protocol. The reference and the solution each get a Player.

Both make their inputs from a seed, on the device, so only results cross between the processes.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch

from warpsmith.kernelbench import clock, guards, sources, weights
from warpsmith.kernelbench.verdict import Failed, Reason
from warpsmith.kernelbench.wire import Tensors, as_bytes
from warpsmith.measure import trees
from warpsmith.measure.draws import Draws
from warpsmith.measure.memory import is_out_of_memory

_SAMPLE = 2**14  # elements of each output of a timed call
_REUSED = "it overwrote the output of an earlier call"
_LARGE = 2**30  # bytes of inputs that are not kept while the other process works
_Marked = list[tuple[str, torch.Tensor, int]]  # names and tensors, with their fingerprints then


@dataclasses.dataclass(frozen=True)
class Draw:
    seed: int
    signed: bool = False  # normal values in place of the problem's own
    scale: float | None = None  # their deviation; None keeps each input's magnitude


def _placed(tree: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Integers stay integers."""
    return trees.replaced(tree, lambda t: t.to(device, dtype if t.is_floating_point() else None))


def listed(inputs: Any) -> list[Any]:
    return [inputs] if torch.is_tensor(inputs) else list(inputs)


@torch.no_grad()
def construct(problem: Any, kind: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """The model as KernelBench seeds it, still on the CPU. Large weights take seconds to draw."""
    sources.seed_all(sources.SEED)
    arguments = _placed(getattr(problem, "get_init_inputs", list)() or [], device, dtype)
    sources.seed_all(sources.SEED)
    return kind(*arguments)


class Player:
    def __init__(
        self, problem: Any, kind: Any, device: torch.device, dtype: torch.dtype, built: Any = None
    ) -> None:
        """`built` is the model of this kind, if `construct` has made it already."""
        self.problem, self.device, self.dtype = problem, device, dtype
        model = construct(problem, kind, device, dtype) if built is None else built
        with torch.no_grad():
            self.model = model.to(device=device, dtype=dtype)
        self._drawn: Draw | None = None
        self.inputs: list[Any] = []
        self.faults: dict[Reason, str] = {}  # of the last call
        self._buffers: Tensors = {}
        self._marked: _Marked = []  # the inputs, as `mark` found them
        self._kept: list[tuple[str, weakref.ref[torch.UntypedStorage], int]] = []
        self._earlier: _Marked = []
        self._timed: Tensors = {}

    def pair(self, reference: Tensors) -> None:
        self.pairings = weights.Pairings(self.model, reference)
        self.untried = self.pairings.ways
        self.pair_again(reference)

    def pair_again(self, values: Tensors) -> None:
        self.pairing, *self.untried = self.untried
        self.load(values)

    def load(self, values: Tensors) -> None:
        self._earlier = []
        self.pairing.load(values)
        paired = set(self.pairing.names.values())
        self._buffers = {n: b.clone() for n, b in self.model.named_buffers() if n in paired}

    @torch.no_grad()
    def reset(self) -> None:
        """Put the buffers back as they were loaded, so that no call depends on those before."""
        for name, buffer in self.model.named_buffers():
            if name in self._buffers:
                buffer.copy_(self._buffers[name])

    def release(self) -> None:
        """Leave the GPU's memory to the other process."""
        if sum(tensor.nbytes for tensor in trees.tensors(self.inputs, "").values()) > _LARGE:
            self.inputs, self._drawn = [], None
        self._timed, self._marked = {}, []
        torch.cuda.empty_cache()

    def prepare(self, draw: Draw, intact: bool = False) -> None:
        """Fresh values at the old addresses, which is what a cache by pointer cannot survive.

        `intact` says that no call writes to its inputs, so that the same draw need not be redone.
        """
        if not intact or draw != self._drawn:
            self._drawn = None
            self._draw(draw)
            self._drawn = draw
        self.reset()
        sources.seed_all(draw.seed + 1)  # for dropout
        clock.wait(self.device)

    def _draw(self, draw: Draw) -> None:
        sources.seed_all(draw.seed)
        try:
            with self.device:
                fresh = self.problem.get_inputs()
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):  # a CPU would draw other values than the other process
                raise
            sources.seed_all(draw.seed)  # it is written for the CPU
            fresh = self.problem.get_inputs()
        fresh = _placed(listed(fresh), self.device, self.dtype)
        if draw.signed:
            fresh = list(Draws(fresh).draw(draw.scale, draw.seed))
        for at, (old, new) in enumerate(zip(self.inputs, fresh)):
            if torch.is_tensor(new) and _form(old) == _form(new) and new.is_contiguous():
                fresh[at] = old.requires_grad_(False).copy_(new)
        self.inputs = fresh

    @torch.no_grad()
    def call(self) -> Tensors:
        """As `check`, for a model that is trusted. The results hold until the next `prepare`."""
        self._earlier = []
        return {**trees.tensors(self.model(*self.inputs), "output"), **self._float_buffers()}

    def check(self, poison: Callable[[], None] = lambda: None) -> Tensors:
        """One watched call: its outputs and float buffers. What it did wrong is in `faults`."""
        watched: dict[Reason, _Marked] = {
            "changed_inputs": _mark(trees.tensors(self.inputs, "inputs")),
            "changed_weights": _mark(dict(self.model.named_parameters())),
        }
        poison()  # last, since a fingerprint leaves other bytes in the memory that it frees
        with torch.no_grad():
            result = self.model(*self.inputs)
        outputs = self._outputs(result, guards.other_threads())
        # These copies are queued behind the call on its stream, and wait for no other.
        copies = {n: t.clone(memory_format=torch.contiguous_format) for n, t in outputs.items()}
        clock.wait(self.device)
        returned = _mark(outputs)
        for name, _, mark in returned:
            if guards.fingerprint(copies[name]) != mark:
                self.faults["side_stream"] = f"{name} was still being written after it returned"
        for reason, marked in watched.items():
            self._find_writes(reason, marked)
        self._find_sharing(outputs)
        self._earlier = returned
        return {**copies, **self._float_buffers()}

    def _float_buffers(self) -> Tensors:
        buffers = self.pairing.as_reference(dict(self.model.named_buffers()))
        return {f"buffer {n}": b.clone() for n, b in buffers.items() if b.is_floating_point()}

    def gradients(self, seed: int) -> Tensors:
        self._earlier = []
        inputs = trees.cloned(self.inputs)
        leaves = {n: t for n, t in trees.tensors(inputs, "inputs").items() if t.is_floating_point()}
        for leaf in leaves.values():
            leaf.requires_grad_()
        own = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        found = differentiate(self.model(*inputs), {**leaves, **own}, seed)
        named = {**{n: found[n] for n in leaves if n in found}, **self.pairing.as_reference(found)}
        return {f"the gradient of {name}": value for name, value in named.items()}

    def mark(self) -> None:
        """Before a call that `inspect` or `written` follows. None of them is on a clock."""
        self._marked = _mark(trees.tensors(self.inputs, "inputs"))

    def written(self) -> list[str]:
        """The inputs that have changed since `mark`."""
        return _changed(self._marked)

    def timed(self) -> float:
        self._earlier, self._timed = [], {}

        def call() -> tuple[Any, int]:
            return self.model(*self.inputs), guards.other_threads()

        with torch.no_grad():
            (result, threads), ms = clock.idle_to_idle(call, self.device)
        self._timed = self._outputs(result, threads)
        return ms

    def inspect(self) -> None:
        """Adds what the last timed call did wrong to `faults`, as `check` would have."""
        self._find_writes("changed_inputs", self._marked)
        self._find_sharing(self._timed)
        # Held weakly, or the allocator would have to find room for two calls' outputs.
        self._kept = [kept for kept in self._kept if kept[1]() is not None]
        for name, tensor, mark in _mark(self._timed):
            storage = tensor.untyped_storage()
            if any(n == name and held() is storage and m != mark for n, held, m in self._kept):
                self.faults["reused_output"] = _REUSED
            self._kept.append((name, weakref.ref(storage), mark))

    def updated(self) -> list[str]:
        """The float buffers that have changed since `prepare`, by the reference's names."""
        changed = {
            name: buffer
            for name, buffer in self.model.named_buffers()
            if name in self._buffers and buffer.is_floating_point()
            if not torch.equal(as_bytes(buffer), as_bytes(self._buffers[name]))
        }
        return list(self.pairing.as_reference(changed))

    def sample(self, seed: int) -> Tensors:
        """Elements of the last timed call's outputs, at places that it could not know."""
        generator, found = torch.Generator().manual_seed(seed), {}
        for name, tensor in self._timed.items():
            part = tensor.detach()
            if part.numel() > _SAMPLE:
                places = torch.randint(part.numel(), (_SAMPLE,), generator=generator)
                part = part.take(places.to(part.device))
            found[name] = part.flatten().cpu().clone()
        return found

    def _outputs(self, result: Any, threads: int) -> Tensors:
        self.faults = {}
        if threads:
            self.faults["left_thread"] = f"{threads} of its threads were alive after it returned"
        outputs = trees.tensors(result, "output")
        for name, tensor in outputs.items():
            if (
                type(tensor) not in (torch.Tensor, torch.nn.Parameter)
                or vars(tensor).keys() & _METHODS
            ):
                raise Failed(
                    "lazy_output", f"{name} is a {type(tensor).__name__}, not a plain tensor"
                )
            if tensor.device != self.device or tensor.layout != torch.strided:
                raise Failed("wrong_shape", f"{name} is not a dense tensor on {self.device}")
        return outputs

    def _find_writes(self, reason: Reason, marked: _Marked) -> None:
        if changed := _changed(marked):
            self.faults[reason] = f"it wrote to {changed[0]}"

    def _find_sharing(self, outputs: Tensors) -> None:
        given = {**trees.tensors(self.inputs, "inputs"), **weights.state(self.model)}
        owners = {trees.storage_key(t): n for n, t in given.items() if trees.is_plain(t)}
        for name, tensor in outputs.items():
            if tensor.numel() and (owner := owners.get(trees.storage_key(tensor))):
                self.faults["aliased_output"] = f"{name} shares its memory with {owner}"
        if _changed(self._earlier):
            self.faults["reused_output"] = _REUSED


_METHODS = frozenset(dir(torch.Tensor))


def _mark(tensors: Tensors) -> _Marked:
    return [(name, tensor, guards.fingerprint(tensor)) for name, tensor in tensors.items()]


def _changed(marked: _Marked) -> list[str]:
    return [name for name, tensor, mark in marked if guards.fingerprint(tensor) != mark]


def _form(value: Any) -> Any:
    return torch.is_tensor(value) and (value.shape, value.stride(), value.dtype)


def differentiate(result: Any, leaves: Tensors, seed: int) -> Tensors:
    """The gradients of a seeded random sum of the outputs, for the leaves that have one."""
    generator, total = torch.Generator().manual_seed(seed), None
    for output in trees.tensors(result, "output").values():
        # Values that every float type holds exactly, so that the truth gets the same ones.
        factors = torch.randint(-64, 65, output.shape, generator=generator, dtype=torch.int8)
        if output.requires_grad:
            term = (output * (factors.to(output) / 64)).sum()
            total = term if total is None else total + term
    if total is None or not leaves:
        return {}
    found = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)
    return {name: value for name, value in zip(leaves, found) if value is not None}
