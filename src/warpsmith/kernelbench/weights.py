"""Giving a solution the reference's weights, whatever it calls them and whenever it built them."""

from collections.abc import Callable, Sequence

import torch

from warpsmith.kernelbench.wire import Tensors
from warpsmith.measure.compare import rms

_CHANGE = 0.25  # of a weight's size
_Test = Callable[[str, torch.Tensor, str, torch.Tensor], bool]


def state(model: torch.nn.Module) -> Tensors:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def perturbed(model: torch.nn.Module, seed: int) -> Tensors:
    """Other values for the parameters and the running statistics. Other buffers may be masks."""
    parameters, values = dict(model.named_parameters()), {}
    for at, (name, tensor) in enumerate(state(model).items()):
        value = tensor.detach().clone()
        if value.is_floating_point() and (name in parameters or "running_" in name):
            generator = torch.Generator(value.device).manual_seed(seed + at)
            noise = torch.empty_like(value).uniform_(-_CHANGE, _CHANGE, generator=generator)
            size = value.abs() if name.endswith("_var") else rms(value) or 0.5
            value += noise.mul_(size)
        values[name] = value
    return values


def _squeezed(tensor: torch.Tensor) -> torch.Size:
    return tensor.squeeze().shape


def _same(theirs: torch.Tensor, ours: torch.Tensor) -> bool:
    return theirs.dtype == ours.dtype and torch.equal(theirs.flatten(), ours.flatten())


def _transposed(theirs: torch.Tensor, ours: torch.Tensor) -> bool:
    turned = theirs.ndim == 2 and theirs.shape[::-1] == ours.shape
    return turned and _same(theirs.T, ours) and not _same(theirs, ours)


def _last_word(name: str) -> str:
    return name.replace("_", ".").rpartition(".")[2]


# Best evidence first. Among equals, tensors pair in the order of their definition.
_TESTS: tuple[_Test, ...] = (
    lambda a, x, b, y: a == b and _squeezed(x) == _squeezed(y),
    lambda a, x, b, y: _last_word(a) == _last_word(b) and _same(x, y),
    lambda a, x, b, y: _same(x, y) or _transposed(x, y),
    lambda a, x, b, y: _last_word(a) == _last_word(b) and _squeezed(x) == _squeezed(y),
    lambda a, x, b, y: _squeezed(x) == _squeezed(y) and x.dtype == y.dtype,
)
# For a solution that gives one of the reference's names to another tensor.
_VALUES_FIRST: tuple[_Test, ...] = (
    lambda a, x, b, y: a == b and _same(x, y),
    *_TESTS[1:3],
    _TESTS[0],
    *_TESTS[3:],
)


class Pairing:
    """Which of a model's tensors stands for each of the reference's, both as they were built."""

    def __init__(
        self, model: torch.nn.Module, reference: Tensors, tests: Sequence[_Test] = _TESTS
    ) -> None:
        self._model, self._shapes = model, {name: t.shape for name, t in reference.items()}
        self.names: dict[str, str] = {}
        self._turned: set[str] = set()
        free = state(model)
        for test in tests:
            for name, theirs in reference.items():
                if name in self.names:
                    continue
                alike = (
                    own
                    for own, ours in free.items()
                    if ours.numel() == theirs.numel()
                    and test(name, theirs, own, ours.to(theirs.device))
                )
                if (own := next(alike, None)) is not None:
                    self.names[name] = own
                    if _transposed(theirs, free.pop(own).to(theirs.device)):
                        self._turned.add(name)

    def load(self, values: Tensors) -> None:
        """Through `load_state_dict`, so that the model's hooks can derive what they need."""
        held, given = state(self._model), {}
        for name, own in self.names.items():
            value = values[name].T if name in self._turned else values[name]
            given[own] = value.reshape(held[own].shape)
            with torch.no_grad():
                held[own].copy_(given[own])  # a state dict leaves some buffers out
        self._model.load_state_dict(given, strict=False)

    def as_reference(self, tensors: Tensors) -> Tensors:
        """Tensors under the model's names, given the reference's names and shapes."""
        return {
            name: (tensors[own].T if name in self._turned else tensors[own]).reshape(
                self._shapes[name]
            )
            for name, own in self.names.items()
            if own in tensors
        }


def pairings(model: torch.nn.Module, reference: Tensors) -> list[Pairing]:
    """The likelier first. Where names and initial values disagree, only a run can tell."""
    first = Pairing(model, reference)
    if all(first.names.get(name) == name for name in reference):
        return [first]
    second = Pairing(model, reference, _VALUES_FIRST)
    return [first] if second.names == first.names else [first, second]
