"""One real run of a call, which shows its steps and what it writes, and is then undone."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.measure import state, trees
from warpsmith.runtime import capture, streams
from warpsmith.runtime.steps import Step
from warpsmith.runtime.tracing import Launch, Tracer


class Passes:
    """A call on aliases of its arguments: their gradients, hooks and versions stay untouched."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], wanted: Sequence[int]):
        self._function, self._wanted = function, wanted
        self.args = [x.data if isinstance(x, torch.Tensor) else x for x in args]
        for at in wanted:
            self.args[at].requires_grad_()
        self.results: list[Any] = []
        self.ends: list[int] = []  # the results that have gradients, each tensor once

    def forward(self) -> None:
        self.results = results = list(self._function(*self.args))
        if sum(getattr(x, "requires_grad", False) for x in self.args) != len(self._wanted):
            raise Unsupported("it gives an argument a gradient, or takes one away")
        moving = [at for at, x in enumerate(results) if getattr(x, "requires_grad", False)]
        self.ends = sorted({id(results[at]): at for at in reversed(moving)}.values())

    def reaches(self) -> dict[tuple[int, ...], list[int]]:
        """For some of the ends, the gradients that only those give."""
        leaves = {id(self.args[n]): at for at, n in enumerate(self._wanted)}
        sources, found = collections.defaultdict(list), collections.defaultdict(list)
        for end in self.ends:
            seen, todo = {None}, [self.results[end].grad_fn]
            while todo:
                if (node := todo.pop()) not in seen:
                    seen.add(node)
                    todo += [earlier for earlier, _ in node.next_functions]
                    if (leaf := id(getattr(node, "variable", None))) in leaves:
                        sources[leaves[leaf]].append(end)
        for at, ends in sources.items():
            if len(ends) < len(self.ends):
                found[tuple(ends)].append(at)
        return found

    def seeds(self) -> list[torch.Tensor]:
        return [torch.zeros_like(self.results[at]) for at in self.ends]

    def backward(self, seeds: Sequence[torch.Tensor]) -> Sequence[torch.Tensor | None]:
        ends, leaves = [self.results[at] for at in self.ends], [self.args[n] for n in self._wanted]
        with torch._C._DisableAutocast():
            return torch.autograd.grad(ends, leaves, seeds, allow_unused=True)


@dataclass
class Rehearsal:
    steps: list[list[Step]] = field(default_factory=list)  # of forward, and perhaps backward
    seconds: list[list[float]] = field(default_factory=list)  # of each step, if they were timed
    seeds: list[torch.Tensor] = field(default_factory=list)  # like the results' gradients
    written: list[int] = field(default_factory=list)  # arguments, as are the next
    counted: list[int] = field(default_factory=list)  # the written ones whose versions go up


class _Undoing(Tracer):
    """Copies each argument's storage before the first write to it."""

    def __init__(self, device: torch.device, copies: dict[Any, Any], timed: bool) -> None:
        super().__init__(device)
        self._copies = copies
        self.stopwatch = streams.Stopwatch() if timed else None

    def around(self, launch: Launch) -> contextlib.AbstractContextManager[object]:
        for tensor in itertools.chain(launch.written, launch.filled):
            if self._copies.get(storage := tensor.untyped_storage(), True) is None:
                self._copies[storage] = storage.clone()
        return self.stopwatch.timing() if self.stopwatch else contextlib.nullcontext()


class _UndoingBackward(_Undoing):
    """A checkpoint rewinds the generator to draw forward's numbers again. A replay cannot."""

    @contextlib.contextmanager
    def around(self, launch: Launch) -> Iterator[None]:
        before = state.random_state()
        with super().around(launch):
            yield
        if state.random_state() != before:
            raise Unsupported("its backward draws random numbers, as a checkpointed dropout does")


def rehearse(passes: Passes, device: torch.device, timed: bool) -> Rehearsal:
    """Raises Unsupported if the call does something that a replay would not."""
    tensors = {at: x for at, x in enumerate(passes.args) if isinstance(x, torch.Tensor)}
    copies: dict[Any, Any] = {
        x.untyped_storage(): None if x.device == device else x.untyped_storage().clone()
        for x in tensors.values()
    }
    found, versions = Rehearsal(), {at: _version(x) for at, x in tensors.items()}

    def run(work: Callable[[], object], tracer: _Undoing) -> None:
        tracer.trace(work)
        found.steps.append(tracer.steps)
        found.seconds += [tracer.stopwatch.seconds()] if tracer.stopwatch else []

    with _undone(copies), _host_unchanged(list(tensors.values()), copies, device):
        run(passes.forward, _Undoing(device, copies, timed))
        if passes.ends:
            found.seeds = passes.seeds()
            run(lambda: passes.backward(found.seeds), _UndoingBackward(device, copies, timed))
    for at, tensor in tensors.items():
        if tensor.device == device and copies[tensor.untyped_storage()] is not None:
            found.written.append(at)
            found.counted += [at] * (_version(tensor) != versions[at])
    return found


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def _undone(copies: dict[Any, Any]) -> Iterator[None]:
    with state.random_state_kept(), torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            yield
        finally:
            for storage, copy in copies.items():
                if copy is not None:
                    if storage.nbytes() != copy.nbytes():
                        storage.resize_(copy.nbytes())
                    storage.copy_(copy)


@contextlib.contextmanager
def _host_unchanged(
    tensors: list[torch.Tensor], copies: dict[Any, Any], device: torch.device
) -> Iterator[None]:
    def survey() -> dict[str, Any]:
        return {
            "a mode of PyTorch": capture.modes(device),
            "the layout of an argument": [(x.data_ptr(), x.shape, x.stride()) for x in tensors],
            "the CPU's random state": device.type == "cpu" or torch.get_rng_state().tolist(),
        }

    before = survey()
    yield
    changed = [name for name, now in survey().items() if now != before[name]]
    others = (storage for storage in copies if storage.device != device)
    if not all(trees.same_bytes(storage, copies[storage]) for storage in others):
        changed.append("a tensor on the CPU")
    if changed:
        raise Unsupported(f"it changes {changed[0]}, which a graph would not do")
