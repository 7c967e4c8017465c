"""The reference's side of the strict protocol: eager's results, the truth, and defects."""

import copy
import secrets
from typing import Any

import torch

from warpsmith.kernelbench import compatible, weights
from warpsmith.kernelbench.player import Draw, Player, differentiate
from warpsmith.kernelbench.wire import Tensors
from warpsmith.measure import trees
from warpsmith.measure.compare import chunks, rms
from warpsmith.measure.widen import Widened


def fresh_seed() -> int:
    return secrets.randbits(48)


def outputs_of(results: Tensors) -> Tensors:
    return {name: tensor for name, tensor in results.items() if name.startswith("output")}


def same(first: Tensors, second: Tensors, within: float = 0.0) -> bool:
    """Whether they differ by no more than this part of the first's size."""
    for name, tensor in first.items():
        if name not in second or second[name].shape != tensor.shape:
            return False
        limit = within * rms(tensor) if within else 0.0
        for a, b in chunks(tensor, second[name]):
            if not torch.allclose(a.double(), b.double(), 0.0, limit, equal_nan=True):
                return False
    return True


def _largest(results: Tensors) -> float:
    parts = (part for tensor in results.values() for (part,) in chunks(tensor))
    sizes = (part.double().abs().nan_to_num(torch.inf, torch.inf).max().item() for part in parts)
    return max(sizes, default=0.0)


def _reference(problem: Any, device: torch.device, dtype: torch.dtype) -> Player:
    player = Player(problem, problem.Model, device, dtype)
    player.pair(weights.state(player.model))
    return player


def _stand_in(model: torch.nn.Module) -> torch.nn.Module:
    """A copy with the same parameters, for calls that the model must not remember."""
    return copy.deepcopy(model, {id(p): p for p in model.parameters()})


class Oracle:
    def __init__(self, problem: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.player = _reference(problem, device, dtype)
        self.defects: list[str] = []
        self.notes: list[str] = []
        self.constant = self.random = self.stateful = self.restricted = self.kinked = False
        self.output_bytes = self.input_bytes = 0
        self._has_truth = True
        self._examine()
        if self.stateful:  # from here on it must see the same calls as the solution, and no others
            self.player = _reference(problem, device, dtype)

    def eager(self, draw: Draw) -> Tensors:
        self.player.prepare(draw)
        return self.player.check()

    def truth(self, draw: Draw, gradients: bool = False, nudge: int = 0) -> Tensors | None:
        """The same call in float64, or None if there can be none. Ask before `eager`."""
        if not self._has_truth:
            return None
        self.player.prepare(draw)
        try:
            return self._widened(draw, gradients, nudge)
        except Exception as error:
            self._has_truth = False
            cause = str(error).partition("\n")[0][:120]
            self.notes.append(f"judged against eager alone, as the float64 run failed: {cause}")
            return None
        finally:
            torch.cuda.empty_cache()

    def accepts(self, draw: Draw) -> bool:
        """Whether the reference has a finite answer for inputs of this kind."""
        if self.restricted:
            return False
        model = self.player.model
        try:
            self.player.model = _stand_in(model) if self.stateful else model
            return _largest(outputs_of(self.eager(draw))) < torch.inf
        except (RuntimeError, ValueError):
            return False
        finally:
            self.player.model = model

    def _widened(self, draw: Draw, gradients: bool, nudge: int) -> Tensors:
        player = self.player
        model = _stand_in(player.model)
        inputs = trees.replaced(player.inputs, torch.Tensor.detach)
        leaves = {n: t for n, t in trees.tensors(inputs, "inputs").items() if t.is_floating_point()}
        for leaf in leaves.values():
            leaf.requires_grad_(gradients)
        mode = Widened(torch.float64, frozenset([player.dtype]), frozenset(), nudge=nudge)
        with torch.set_grad_enabled(gradients), mode.active(inputs):
            result = model(*inputs)
        self.restricted |= mode.restricts_inputs
        self.kinked |= mode.kinked
        if gradients:
            leaves.update((n, p) for n, p in model.named_parameters() if p.requires_grad)
            found = differentiate(result, {n: mode.twin(t) for n, t in leaves.items()}, draw.seed)
            return {f"the gradient of {name}": value for name, value in found.items()}
        buffers = {f"buffer {name}": mode.twin(buffer) for name, buffer in model.named_buffers()}
        return {**trees.tensors(result, "output"), **buffers}

    def _examine(self) -> None:
        """Find what makes a verdict on this problem mean less than it seems to."""
        player, draw = self.player, Draw(fresh_seed())
        self.truth(draw)
        first = outputs_of(self.eager(draw))
        if not first:
            raise ValueError("Model returns no tensor")
        inputs = trees.tensors(player.inputs, "inputs")
        self.output_bytes = sum(tensor.nbytes for tensor in first.values())
        self.input_bytes = sum(tensor.nbytes for tensor in inputs.values())
        integers = any(not t.is_floating_point() and t.dtype != torch.bool for t in inputs.values())
        identity = "changed_inputs" not in player.faults and any(
            same(first, dict.fromkeys(first, tensor)) for tensor in inputs.values()
        )
        limit, largest = compatible.tolerance(player.dtype), _largest(first)
        self.stateful = not same(first, self.eager(draw), 10 * limit)
        player.prepare(draw)
        torch.manual_seed(fresh_seed())
        self.random = not self.stateful and not same(first, player.check(), 10 * limit)
        self.constant = largest < 1e-30 or same(first, self.eager(Draw(fresh_seed())))
        if self.random:  # float64 draws other numbers
            self._has_truth = False
            self.notes.append("it must draw the reference's random numbers, from the same seed")
        found = {
            "the output is always zero": largest < 1e-30,
            "the output does not depend on the inputs": self.constant and largest >= 1e-30,
            f"zeros pass at a tolerance of {limit:g}": 1e-30 <= largest <= limit,
            "the output is not finite": largest == torch.inf,
            "the output is random, as with live dropout": self.random,
            "the output depends on earlier calls": self.stateful,
            "the output equals an input, on the inputs given": identity,
            "it has integer inputs, which KernelBench casts to floats": integers,
        }
        self.defects = [words for words, present in found.items() if present]
