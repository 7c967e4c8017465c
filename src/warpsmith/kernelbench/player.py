"""Calling a model under the strict protocol. The reference and the solution each get a Player.

Both make their inputs from a seed, on the device, so only results cross between the processes.
"""

import dataclasses
from typing import Any

import torch

from warpsmith.kernelbench import clock, guards, sources, weights
from warpsmith.kernelbench.verdict import Failed, Reason
from warpsmith.kernelbench.wire import Tensors
from warpsmith.measure import trees
from warpsmith.measure.draws import Draws

_SAMPLE = 2**14  # elements of each output of a timed call


@dataclasses.dataclass(frozen=True)
class Draw:
    seed: int
    signed: bool = False  # normal values in place of the problem's own
    scale: float | None = None  # their deviation; None keeps each input's magnitude


def _placed(tree: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Integers stay integers."""
    return trees.replaced(tree, lambda t: t.to(device, dtype if t.is_floating_point() else None))


class Player:
    def __init__(self, problem: Any, kind: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.problem, self.device, self.dtype = problem, device, dtype
        sources.seed_all(sources.SEED)
        arguments = _placed(getattr(problem, "get_init_inputs", list)() or [], device, dtype)
        sources.seed_all(sources.SEED)
        with torch.no_grad():
            self.model = kind(*arguments).to(device=device, dtype=dtype)
        self.inputs: list[Any] = []
        self.faults: dict[Reason, str] = {}  # of the last call; the reference's own are excused
        self._buffers: Tensors = {}
        self._earlier: list[tuple[torch.Tensor, int]] = []
        self._timed: Tensors = {}

    def pair(self, reference: Tensors) -> None:
        self.pairing = weights.Pairing(self.model, reference)
        self.load(reference)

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

    def prepare(self, draw: Draw) -> None:
        """Fresh values at the old addresses, which is what a cache by pointer cannot survive."""
        sources.seed_all(draw.seed)
        try:
            with self.device:
                fresh = self.problem.get_inputs()
        except (RuntimeError, TypeError):  # it is written for the CPU
            sources.seed_all(draw.seed)
            fresh = self.problem.get_inputs()
        fresh = _placed([fresh] if torch.is_tensor(fresh) else list(fresh), self.device, self.dtype)
        if draw.signed:
            fresh = list(Draws(fresh).draw(draw.scale, draw.seed))
        for at, (old, new) in enumerate(zip(self.inputs, fresh)):
            if torch.is_tensor(new) and _form(old) == _form(new) and new.is_contiguous():
                fresh[at] = old.requires_grad_(False).copy_(new)
        self.inputs = fresh
        self.reset()
        sources.seed_all(draw.seed + 1)  # for dropout
        clock.wait(self.device)

    def check(self) -> Tensors:
        """One watched call: its outputs and float buffers. What it did wrong is in `faults`."""
        watched: dict[Reason, Tensors] = {
            "changed_inputs": trees.tensors(self.inputs, "inputs"),
            "changed_weights": dict(self.model.named_parameters()),
        }
        before = {n: guards.fingerprint(t) for held in watched.values() for n, t in held.items()}
        with torch.no_grad():
            result = self.model(*self.inputs)
        outputs = self._outputs(result, guards.other_threads())
        # These copies are queued behind the call on its stream, and wait for no other.
        copies = {name: tensor.clone() for name, tensor in outputs.items()}
        clock.wait(self.device)
        marks = {name: guards.fingerprint(tensor) for name, tensor in outputs.items()}
        for name, copy in copies.items():
            if guards.fingerprint(copy) != marks[name]:
                self.faults["side_stream"] = f"{name} was still being written after it returned"
        for reason, held in watched.items():
            for name, tensor in held.items():
                if guards.fingerprint(tensor) != before[name]:
                    self.faults.setdefault(reason, f"it wrote to {name}")
        self._find_sharing(outputs)
        self._earlier = [(outputs[name], mark) for name, mark in marks.items()]
        buffers = self.pairing.as_reference(dict(self.model.named_buffers()))
        floats = {f"buffer {n}": b.clone() for n, b in buffers.items() if b.is_floating_point()}
        return {**copies, **floats}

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

    def timed(self) -> float:
        self._earlier, self._timed = [], {}

        def call() -> tuple[Any, int]:
            return self.model(*self.inputs), guards.other_threads()

        with torch.no_grad():
            (result, threads), ms = clock.idle_to_idle(call, self.device)
        self._timed = self._outputs(result, threads)
        return ms

    def sample(self, seed: int) -> Tensors:
        """Elements of the last timed call's outputs, at places that it could not know."""
        generator, found = torch.Generator().manual_seed(seed), {}
        for name, tensor in self._timed.items():
            flat = tensor.detach().flatten()
            if len(flat) > _SAMPLE:
                flat = flat[
                    torch.randint(len(flat), (_SAMPLE,), generator=generator).to(flat.device)
                ]
            found[name] = flat.cpu().clone()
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

    def _find_sharing(self, outputs: Tensors) -> None:
        given = {**trees.tensors(self.inputs, "inputs"), **weights.state(self.model)}
        owners = {trees.storage_key(t): n for n, t in given.items() if trees.is_plain(t)}
        for name, tensor in outputs.items():
            if tensor.numel() and (owner := owners.get(trees.storage_key(tensor))):
                self.faults["aliased_output"] = f"{name} shares its memory with {owner}"
        if any(guards.fingerprint(tensor) != mark for tensor, mark in self._earlier):
            self.faults["reused_output"] = "it overwrote the output of the call before"


_METHODS = frozenset(dir(torch.Tensor))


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
