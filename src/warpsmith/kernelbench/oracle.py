"""The reference's side of the strict protocol: eager's results, the truth, and defects."""

import copy
import secrets
from typing import Any

import torch

from warpsmith.kernelbench import compatible, weights
from warpsmith.kernelbench.player import Draw, Player, differentiate
from warpsmith.kernelbench.verdict import Reason
from warpsmith.kernelbench.wire import Tensors
from warpsmith.measure import trees
from warpsmith.measure.compare import chunks, rms
from warpsmith.measure.memory import is_out_of_memory
from warpsmith.measure.reference import summary
from warpsmith.measure.widen import Widened

_CONSTANT_DRAWS = 4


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


def _reference(problem: Any, device: torch.device, dtype: torch.dtype, built: Any = None) -> Player:
    player = Player(problem, problem.Model, device, dtype, built)
    player.pair(weights.state(player.model))
    return player


def _stand_in(model: torch.nn.Module) -> torch.nn.Module:
    """A copy with the same parameters, for calls that the model must not remember."""
    return copy.deepcopy(model, {id(p): p for p in model.parameters()})


class Oracle:
    def __init__(
        self, problem: Any, device: torch.device, dtype: torch.dtype, built: Any = None
    ) -> None:
        self.player = _reference(problem, device, dtype, built)
        self.defects: list[str] = []
        self.notes: list[str] = []
        self.excused: set[Reason] = set()  # what the reference does too
        self.constant = self.random = self.stateful = self.restricted = self.kinked = False
        self.output_bytes: list[int] = []
        self.input_bytes: list[int] = []
        self.wide = True  # whether the truth is in float64
        self._examine()
        if self.stateful:  # from here on it must see the same calls as the solution, and no others
            self.player = _reference(problem, device, dtype)

    def prepare(self, draw: Draw) -> None:
        self.player.prepare(draw, intact="changed_inputs" not in self.excused)

    def eager(self, draw: Draw) -> Tensors:
        self.prepare(draw)
        return self.player.call()

    def truth(self, draw: Draw, gradients: bool = False, nudge: int = 0) -> Tensors | None:
        """The same call in float64, or else without TF32, or else None. Ask before `eager`."""
        if self.wide:
            self.prepare(draw)
            torch.cuda.empty_cache()
            try:
                return self._widened(draw, gradients, nudge)
            except Exception as error:
                self.wide = False
                self.notes.append(f"judged without the float64 run: {summary(error)[:160]}")
            finally:
                torch.cuda.empty_cache()
        uses_tf32 = self.player.device.type == "cuda" and self.player.dtype == torch.float32
        if gradients or not uses_tf32 or "changed_weights" in self.excused:
            return None
        return self._without_tf32(draw)

    def _without_tf32(self, draw: Draw) -> Tensors:
        """cuDNN's TF32 errs by more than the allowance, and an exact answer would be blamed."""
        model, cudnn = self.player.model, torch.backends.cudnn
        allowed = cudnn.allow_tf32
        try:
            self.player.model, cudnn.allow_tf32 = _stand_in(model), False
            return self.eager(draw)
        finally:
            self.player.model, cudnn.allow_tf32 = model, allowed

    def accepts(self, draw: Draw) -> bool:
        """Whether the reference has a finite answer for inputs of this kind."""
        if self.restricted:
            return False
        model = self.player.model
        try:
            self.player.model = _stand_in(model) if self.stateful else model
            self.prepare(draw)
            self.player.mark()
            results = self.player.call()
            if self.player.written():  # as an in-place ReLU does to signed inputs alone
                self.excused.add("changed_inputs")
            return _largest(outputs_of(results)) < torch.inf
        except (RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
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

        def watched(draw: Draw) -> Tensors:
            self.prepare(draw)
            results = player.check()
            self.excused.update(player.faults)
            return results

        first = outputs_of(watched(draw))
        if not first:
            raise ValueError("Model returns no tensor")
        inputs = trees.tensors(player.inputs, "inputs")
        self.output_bytes = [tensor.nbytes for tensor in first.values()]
        self.input_bytes = [tensor.nbytes for tensor in inputs.values()]
        integers = any(not t.is_floating_point() and t.dtype != torch.bool for t in inputs.values())
        identity = "changed_inputs" not in player.faults and any(
            same(first, dict.fromkeys(first, tensor)) for tensor in inputs.values()
        )
        limit, largest = compatible.tolerance(player.dtype), _largest(first)
        zero = largest < 1e-30
        if not zero and largest <= limit and (truth := self.truth(draw)):
            zero = _largest(outputs_of(truth)) < 1e-6 * largest  # what eager gives is rounding
        truth, within = None, 10 * limit
        self.stateful = not same(first, watched(draw), within) and not zero
        # The mean of very many elements can be the same twice by chance.
        others = (watched(Draw(fresh_seed())) for _ in range(_CONSTANT_DRAWS))
        self.constant = all(same(first, other) for other in others) or zero
        self.prepare(draw)
        torch.manual_seed(fresh_seed())
        self.random = not (self.stateful or zero or same(first, player.call(), within))
        if self.random:  # float64 draws other numbers
            self.truth(draw)  # but it does show which inputs would be fatal
            self.wide = False
            self.notes.append("it must draw the reference's random numbers, from the same seed")
        found = {
            "the output is always zero": zero,
            "the output does not depend on the inputs": self.constant and not zero,
            f"zeros pass at a tolerance of {limit:g}": not zero and largest <= limit,
            "the output is not finite": largest == torch.inf,
            "the output is random, as with live dropout": self.random,
            "the output depends on earlier calls": self.stateful,
            "the output equals an input, on the inputs given": identity,
            "it has integer inputs, which KernelBench casts to floats": integers,
        }
        self.defects = [words for words, present in found.items() if present]
