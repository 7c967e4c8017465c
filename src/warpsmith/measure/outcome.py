"""Everything that can be observed of one call: results, writes, aliasing and gradients."""

import contextlib
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from warpsmith.measure import gradients, state, trees
from warpsmith.measure.compare import mismatch
from warpsmith.measure.gradients import Backward, Tensors
from warpsmith.measure.widen import Choice, Widened


@dataclass
class Outcome:
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    constants: dict[str, object] = field(default_factory=dict)  # results that are not tensors
    written: dict[str, torch.Tensor] = field(default_factory=dict)  # changed inputs and state
    aliases: dict[str, str] = field(default_factory=dict)  # from an output to what it is a view of
    choices: dict[str, Choice] = field(default_factory=dict)  # outputs that are arg-reductions
    random: bool = False
    gradients: Tensors = field(default_factory=dict)
    cotangents: Tensors = field(default_factory=dict)  # that the gradients were taken with

    @property
    def values(self) -> dict[str, torch.Tensor]:
        return self.outputs | self.written | self.gradients

    def addresses(self) -> set[Hashable]:
        """Where the outputs that should be fresh memory lie."""
        fresh = (tensor for path, tensor in self.outputs.items() if path not in self.aliases)
        return {(tensor.device, tensor.data_ptr()) for tensor in fresh if _has_memory(tensor)}


def observe(
    program: Callable[..., Any],
    inputs: trees.Arguments,
    seed: int,
    snapshot: state.Snapshot,
    find_state: Callable[[], dict[str, torch.Tensor]],
    mode: Widened | None = None,
    watched: Collection[str] = (),
    backward: Backward | None = None,
) -> Outcome:
    """Call the program on a copy of the inputs, and restore the snapshot afterwards.

    Under `mode` the call is the truth, and `watched` names the inputs and state to read back.
    """
    arguments = gradients.marked(inputs, backward.leaves if backward else ())
    sources = trees.tensors(arguments, "input") | find_state() if backward else {}
    before = trees.tensors(inputs, "input") | {
        name: original
        for name, tensor in find_state().items()
        if (original := snapshot.original(tensor)) is not None
    }
    state.seed_all(seed)
    generators = state.random_state()
    try:
        torch.clear_autocast_cache()  # a weight that was cast without autograd has no history
        with (
            torch.set_grad_enabled(backward is not None),
            mode.active(arguments) if mode else contextlib.nullcontext(),
        ):
            result = trees.call(program, arguments)
        outcome = Outcome(random=state.random_state() != generators)
        _note_results(outcome, result, mode)
        if backward:
            _differentiate(outcome, sources, backward, seed, mode)
        after = trees.tensors(arguments, "input") | find_state()
        if mode:
            outcome.written = {n: mode.twin(after[n]).clone() for n in watched if n in after}
            _note_choices(outcome, mode.choices)
        else:
            _note_aliases(outcome, after)
            for name, tensor in after.items():
                new = name not in before and name.startswith("input")
                if new or (name in before and not trees.same_bits(before[name], tensor)):
                    outcome.written[name] = tensor.detach().clone()
        # Restoring the state must not reach into results that are views of it.
        shared = {trees.storage_key(tensor) for tensor in after.values() if _has_memory(tensor)}
        for path, tensor in outcome.outputs.items():
            if _has_memory(tensor) and trees.storage_key(tensor) in shared:
                outcome.outputs[path] = tensor.detach().clone()
        return outcome
    finally:
        snapshot.restore()


def _note_results(outcome: Outcome, result: Any, mode: Widened | None) -> None:
    for path, node in trees.walk(result, "output"):
        if isinstance(node, torch.Tensor):
            outcome.outputs[path] = mode.twin(node) if mode else node
        elif isinstance(node, float):
            outcome.outputs[path] = torch.tensor(node, dtype=torch.float64, device="cpu")
        elif isinstance(node, int | str):
            outcome.constants[path] = node


def _differentiate(
    outcome: Outcome, sources: Tensors, backward: Backward, seed: int, mode: Widened | None
) -> None:
    leaves = {name: sources[name] for name in backward.leaves if name in sources}
    outcome.cotangents = backward.cotangents or gradients.draw_cotangents(outcome.outputs, seed)
    outcome.gradients = gradients.differentiate(outcome.outputs, leaves, outcome.cotangents, mode)
    outcome.outputs = {path: tensor.detach() for path, tensor in outcome.outputs.items()}


def difference(eager: Outcome, candidate: Outcome) -> str:
    """The first difference in anything but the values of tensors; empty if there is none."""
    for path in eager.outputs | candidate.outputs:
        if path not in candidate.outputs:
            return f"eager returns a tensor as {path}, and the candidate does not"
        if path not in eager.outputs:
            return f"the candidate returns a tensor as {path}, and eager does not"
    for path, value in eager.constants.items():
        if (other := candidate.constants.get(path)) != value:
            return f"{path} is {other!r} where eager gives {value!r}"
    for name in eager.written | candidate.written:
        if name not in candidate.written:
            return f"eager writes to {name}, and the candidate does not"
        if name not in eager.written:
            return f"the candidate writes to {name}, and eager does not"
    found_values = candidate.values
    for path, tensor in eager.values.items():
        if path in found_values and (reason := mismatch(tensor, found_values[path])):
            return f"{path} {reason}"
    # Compiled code gives zeros where eager gives None, and the other way round.
    for path, tensor in eager.gradients.items():
        if path not in candidate.gradients and tensor.any():
            return f"{path} is missing"
    for path, tensor in candidate.gradients.items():
        if path not in eager.gradients and tensor.any():
            return f"{path} is not zero, and eager has none"
    for path in eager.outputs:
        expected, found = (side.aliases.get(path, "nothing") for side in (eager, candidate))
        if found != expected:
            return f"{path} shares memory with {found}, but in eager with {expected}"
    return ""


def _has_memory(tensor: torch.Tensor) -> bool:
    return trees.is_plain(tensor) and tensor.numel() > 0


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    starts, ends = zip(trees.bounds(first), trees.bounds(second))
    return max(starts) < min(ends)


def _note_aliases(outcome: Outcome, sources: dict[str, torch.Tensor]) -> None:
    by_storage: dict[Hashable, list[str]] = {}
    for name, tensor in sources.items():
        if _has_memory(tensor):
            by_storage.setdefault(trees.storage_key(tensor), []).append(name)
    starts: dict[Hashable, str] = {}
    for path, tensor in outcome.outputs.items():
        if not _has_memory(tensor):
            continue
        names = by_storage.get(trees.storage_key(tensor), [])
        # Outputs may be disjoint pieces of one buffer, so among them only a shared start counts.
        first = starts.setdefault((tensor.device, tensor.data_ptr()), path)
        source = next((name for name in names if _overlap(tensor, sources[name])), first)
        if source != path:
            outcome.aliases[path] = source


def _note_choices(outcome: Outcome, choices: list[Choice]) -> None:
    """Indices are recognised by value, which sees through casts and reshapes."""
    for path, tensor in outcome.outputs.items():
        if tensor.dtype not in (torch.int64, torch.int32, torch.int16, torch.uint8):
            continue
        for choice in reversed(choices):
            alike = choice.indices.numel() == tensor.numel() > 0
            if alike and trees.same_bits(choice.indices.flatten(), tensor.flatten().long()):
                outcome.choices[path] = choice
                break
