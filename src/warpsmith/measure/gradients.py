"""Differentiating a call: what has a gradient, random cotangents, and a step to time."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from warpsmith.measure import state, trees
from warpsmith.measure.compare import rms
from warpsmith.measure.widen import Widened

Tensors = dict[str, torch.Tensor]
_AUTOCAST_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Backward:
    """The inputs and state to differentiate by, and the cotangent of each output."""

    leaves: tuple[str, ...]
    cotangents: Tensors | None = None  # None: draw them


def label(leaf: str) -> str:
    return f"the gradient of {leaf}"


def float_inputs(inputs: trees.Arguments) -> list[str]:
    """Paths, one for each distinct tensor. A Python float that Dynamo wrapped is no input."""
    return _distinct(
        trees.tensors(inputs, "input"),
        lambda t: t.requires_grad or (_differentiable(t) and not trees.is_wrapped_float(t)),
    )


def marked_inputs(inputs: trees.Arguments) -> list[str]:
    return _distinct(trees.tensors(inputs, "input"), lambda tensor: tensor.requires_grad)


def trainable(program: Any) -> list[str]:
    return _distinct(state.owned_tensors(program), lambda t: t.requires_grad and t.is_leaf)


def marked(inputs: trees.Arguments, paths: Collection[str]) -> Any:
    """A copy of the inputs, in which these require grad."""
    copies = trees.cloned(inputs)
    for path, tensor in trees.tensors(copies, "input").items():
        if path in paths:
            tensor.requires_grad_()
    return copies


def draw_cotangents(outputs: Tensors, seed: int) -> Tensors:
    """Also for outputs with no history, so that a candidate that gives them one is found out."""
    generators = {
        device: torch.Generator(device).manual_seed(seed ^ 0x2545F491)
        for device in {tensor.device for tensor in outputs.values()}
    }
    return {
        path: torch.empty_like(tensor).normal_(generator=generators[tensor.device])
        for path, tensor in outputs.items()
        if _differentiable(tensor)
    }


def differentiate(
    outputs: Tensors, leaves: Tensors, cotangents: Tensors, mode: Widened | None = None
) -> Tensors:
    """The gradients that exist, by label. No `.grad` is written."""
    paths = [
        path
        for path, tensor in outputs.items()
        if tensor.requires_grad and path in cotangents and tensor.shape == cotangents[path].shape
    ]
    pairs = [(name, leaf) for name, leaf in leaves.items() if leaf.requires_grad]
    if not paths or not pairs:
        return {}
    # The next contender gets the same cotangents, whatever this one does to its copy.
    given = [cotangents[path].to(outputs[path], copy=True) for path in paths]
    ends: list[Any] = [outputs[path] for path in paths]
    if mode:
        # A user's autograd.Function is handed the leaf itself, and every other operation its twin.
        pairs = [(name, mode.twin(t)) for name, t in pairs if mode.twin(t) is not t] + pairs
    starts: list[Any] = [leaf for _, leaf in pairs]
    if mode:
        # Given tensors, `grad` would suspend the mode, which recomputed forward code needs.
        ends, starts = (list(map(get_gradient_edge, side)) for side in (ends, starts))
    with _without_autocast(), mode.active(()) if mode else contextlib.nullcontext():
        parts = torch.autograd.grad(ends, starts, given, allow_unused=True)
    found: Tensors = {}
    for (name, _), part in zip(pairs, parts):
        if part is not None:
            key, part = label(name), part.detach().to_dense()
            found[key] = found[key] + part if key in found else part
    return found


def distance(truth: Tensors, other: Tensors) -> float:
    """The relative error of all the tensors together, in which those that are noise drown."""
    errors = [rms(other[path] - tensor) for path, tensor in truth.items() if path in other]
    return math.hypot(*errors) / (math.hypot(*map(rms, truth.values())) or 1.0)


def noise_floors(truth: Tensors, eager: Tensors, slack: float) -> dict[str, float]:
    """For each gradient that is zero but for rounding, the size to measure its errors against.

    The gradient of a bias on keys, or of one before a normalisation, is a sum that cancels. What
    is left has no relative accuracy, and only has to be small beside the largest gradient.
    """
    sizes = {path: rms(truth[path]) for path in eager if path in truth}
    largest = max(filter(math.isfinite, sizes.values()), default=0.0)
    if truth is eager:
        return {path: largest for path, size in sizes.items() if size <= slack * largest}

    def is_noise(true: float, given: float) -> bool:
        lost = true <= slack * largest and 1.5 * given <= true  # eager's sum may cancel exactly
        return lost or (true <= largest / 8 and 1.5 * true <= given)

    return {path: largest for path, size in sizes.items() if is_noise(size, rms(eager[path]))}


def state_floors(truth: Tensors, eager: Tensors, slack: float) -> dict[str, float]:
    """The same for written state, such as the running mean of what was just normalised.

    Each is set beside its namesakes in other layers, since a variance is no measure of a mean.
    """
    kinds: dict[str, Tensors] = {}
    for path, tensor in eager.items():
        if tensor.is_floating_point():
            kinds.setdefault(path.rpartition(".")[2], {})[path] = tensor
    floors: dict[str, float] = {}
    for kind in kinds.values():
        floors |= noise_floors(kind if truth is eager else truth, kind, slack)
    return floors


def step(
    function: Callable[..., Any], inputs: trees.Arguments, parameters: Collection[torch.Tensor]
) -> Callable[[], object]:
    """One forward and backward pass, to be timed. It returns the gradients and stores none.

    The pass starts from the result's `loss` if it has one, and else from all of its tensors.
    """
    given = [tensor for tensor in trees.tensors(inputs, "").values() if tensor.requires_grad]
    leaves = list({id(tensor): tensor for tensor in (*given, *parameters)}.values())
    cotangents: list[torch.Tensor] = []
    autocast = any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))
    torch.clear_autocast_cache()

    def run() -> object:
        with torch.enable_grad():
            ends = _ends(trees.call(function, inputs))
        if autocast:  # a real step finds new weights, and casts them again
            torch.clear_autocast_cache()
        if not ends:
            raise NoGradient("no result requires grad")
        if [end.shape for end in ends] != [cotangent.shape for cotangent in cotangents]:
            cotangents[:] = draw_cotangents(trees.tensors(ends, ""), 0).values()
        with _without_autocast() if autocast else contextlib.nullcontext():
            return torch.autograd.grad(ends, leaves, cotangents, allow_unused=True)

    return run


def parameters(program: Any) -> list[torch.Tensor]:
    tensors = state.owned_tensors(program)
    return [tensors[name] for name in trainable(program)]


class NoGradient(RuntimeError):
    """There is no backward pass to run."""


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    """As in a training loop, where the backward pass stands outside the autocast block."""
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _ends(result: Any) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result] if result.requires_grad else []
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    found = trees.tensors(result if loss is None else loss, "").values()
    return [tensor for tensor in found if tensor.requires_grad]


def _differentiable(tensor: torch.Tensor) -> bool:
    return tensor.dtype in trees.FLOATS or tensor.is_complex()


def _distinct(tensors: Tensors, wanted: Callable[[torch.Tensor], bool]) -> list[str]:
    names: dict[int, str] = {}
    for name, tensor in tensors.items():
        if wanted(tensor):
            names.setdefault(id(tensor), name)
    return list(names.values())
