"""Giving a solution the reference's weights, whatever it calls them and whenever it built them."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, permutations, product

import torch

from warpsmith.kernelbench.guards import fingerprint
from warpsmith.kernelbench.wire import Tensors
from warpsmith.measure.compare import rms

_CHANGE = 0.25  # of a weight's size
_MOST_SWAPS = 36  # each costs a draw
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


_EVIDENCE: dict[str, _Test] = {
    "name": lambda a, x, b, y: a == b and _squeezed(x) == _squeezed(y),
    "name and values": lambda a, x, b, y: a == b and _same(x, y),
    "word and values": lambda a, x, b, y: _last_word(a) == _last_word(b) and _same(x, y),
    "values": lambda a, x, b, y: _same(x, y) or _transposed(x, y),
    "word": lambda a, x, b, y: _last_word(a) == _last_word(b) and _squeezed(x) == _squeezed(y),
    "shape": lambda a, x, b, y: _squeezed(x) == _squeezed(y) and x.dtype == y.dtype,
}
# Each way takes its best evidence first. Among equals, tensors pair in the order of definition.
_WAYS = (
    ("name", "word and values", "values", "word", "shape"),
    # A name of the reference's may have gone to another tensor.
    ("name and values", "word and values", "values", "name", "word", "shape"),
    # Values may be equal by chance, as zeros are.
    ("name", "word", "shape"),
    ("word", "shape"),
    ("shape",),
)


class Pairing:
    """Which of a model's tensors stands for each of the reference's, both as they were built."""

    def __init__(self, model: torch.nn.Module, reference: Tensors, way: Sequence[str]) -> None:
        self._model, self._shapes = model, {name: t.shape for name, t in reference.items()}
        self.names: dict[str, str] = {}
        self._turned: set[str] = set()
        free = state(model)
        for test in map(_EVIDENCE.__getitem__, way):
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


class Pairings:
    """Where a model's names are not the reference's, only a run can tell which tensor is which."""

    def __init__(self, model: torch.nn.Module, reference: Tensors) -> None:
        self.ways = [first := Pairing(model, reference, _WAYS[0])]  # the likeliest first
        self._parameters = dict(model.named_parameters()).keys()
        self._values: dict[str, object] = {}
        if any(first.names.get(name) != name for name in reference):
            for pairing in (Pairing(model, reference, way) for way in _WAYS[1:]):
                if all(pairing.names != known.names for known in self.ways):
                    self.ways.append(pairing)
            self._values = {n: (t.numel(), t.dtype, fingerprint(t)) for n, t in reference.items()}

    def swaps(self, pairing: Pairing) -> list[Pairing]:
        """The others that are as good until the weights change: equal tensors change places."""
        equal = defaultdict(list)
        for name, own in pairing.names.items():
            equal[self._values.get(name, name), own in self._parameters].append(name)
        groups = [names for names in equal.values() if any(pairing.names[n] != n for n in names)]
        found = []
        for choice in islice(product(*(_exchanges(pairing, it) for it in groups)), 1, _MOST_SWAPS):
            found.append(other := copy.copy(pairing))
            other.names = pairing.names | dict(chain(*choice))
        return found


def _exchanges(pairing: Pairing, names: list[str]) -> Iterator[list[tuple[str, str]]]:
    """Ways to pair some equal tensors, the present one first. The renamed ones move soonest."""
    alike = {name for name in names if pairing.names[name] == name}
    names = sorted(names, key=lambda name: name not in alike)
    for order in islice(permutations(pairing.names[name] for name in names), _MOST_SWAPS):
        pairs = list(zip(names, order, strict=True))
        # To confuse two tensors that both kept their names is a mistake.
        if not any(name != own and {name, own} <= alike for name, own in pairs):
            yield pairs
