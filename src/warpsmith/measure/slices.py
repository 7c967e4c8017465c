"""Running a program a slice at a time, where that is shown to give the same result."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from warpsmith.measure import gradients, trees
from warpsmith.measure.compare import Pool, mismatch
from warpsmith.measure.gradients import Tensors
from warpsmith.measure.memory import release
from warpsmith.measure.outcome import Outcome

Run = Callable[[trees.Arguments, Tensors | None], Outcome]  # takes inputs and cotangents
_MOST_TRIALS = 24


@dataclass(frozen=True)
class Slicing:
    """Some inputs are cut along one axis. So is every output, unless all are losses."""

    paths: frozenset[str]
    axis: int
    length: int
    step: int
    losses: Literal["mean", "sum"] | None = None  # how those of the slices make the whole's

    def run(self, run: Run, inputs: trees.Arguments, cotangents: Tensors | None = None) -> Outcome:
        named = trees.tensors(inputs, "input")
        chosen = {id(named[path]) for path in self.paths}
        cut = {gradients.label(path) for path, tensor in named.items() if id(tensor) in chosen}
        outputs, drawn, found = (_Merged(self.axis) for _ in range(3))
        for start in range(0, self.length, self.step):
            size, given = min(self.step, self.length - start), cotangents
            if cotangents and not self.losses:
                given = {p: t.narrow(self.axis, start, size) for p, t in cotangents.items()}
            part = run(self.cut(inputs, start, size), given)
            weight = size / self.length if self.losses == "mean" else 1.0
            outputs.add(part.outputs, () if self.losses else part.outputs, weight)
            found.add(part.gradients, cut, weight)
            part.gradients = {}  # those of the weights are as large in a slice as in the whole
            if not self.losses and not cotangents:
                drawn.add(part.cotangents, part.cotangents)
        part.outputs, part.gradients = outputs.result(), found.result()
        part.cotangents = cotangents or drawn.result() or part.cotangents
        return part

    def cut(self, inputs: trees.Arguments, start: int, size: int) -> trees.Arguments:
        named = trees.tensors(inputs, "input")
        chosen = {id(named[path]) for path in self.paths}
        size = min(size, self.length - start)
        return trees.replaced(
            inputs, lambda t: t.narrow(self.axis, start, size).clone() if id(t) in chosen else t
        )


class _Merged:
    """Tensors of successive slices: joined along the axis if they were cut, and else summed."""

    def __init__(self, axis: int) -> None:
        self.axis = axis
        self.pieces: dict[str, list[torch.Tensor]] = {}
        self.dtypes: dict[str, torch.dtype] = {}

    def add(self, tensors: Tensors, cut: Collection[str], weight: float = 1.0) -> None:
        for path, tensor in tensors.items():
            self.dtypes[path] = tensor.dtype
            pieces = self.pieces.setdefault(path, [])
            if path in cut:
                pieces.append(tensor if weight == 1 else tensor * weight)
            elif pieces:
                pieces[0].add_(tensor, alpha=weight)
            else:
                pieces.append(tensor.to(torch.promote_types(tensor.dtype, torch.float32)) * weight)

    def result(self) -> Tensors:
        return {
            path: (torch.cat(each, self.axis) if len(each) > 1 else each[0]).to(self.dtypes[path])
            for path, each in self.pieces.items()
        }


def find_slicing(
    eager: Run, inputs: trees.Arguments, pieces: int, slack: float, whole: Outcome | None = None
) -> Slicing | None:
    """A way to cut the program into at least so many pieces, if there is one.

    The evidence: two slices run together give the same results as the two run apart. The slices
    of a loss must give its gradients too, and those of `whole`, where eager's whole run fits.
    """
    # A loss may make its own class indices, which cutting one side alone would put out of range.
    singly = whole is None or not _is_loss(whole)
    for slicing in itertools.islice(_guesses(inputs, pieces, singly), _MOST_TRIALS):
        if not _is_safe(slicing, inputs):
            continue
        try:
            if found := _confirmed(slicing, eager, inputs, slack, whole):
                return found
        except Exception:  # the cut made shapes that do not go together, or still does not fit
            pass
        release()
    return None


def _guesses(inputs: trees.Arguments, pieces: int, singly: bool) -> Iterator[Slicing]:
    named = trees.tensors(inputs, "input")
    for axis in range(3):
        sizes = {path: tensor.shape[axis] for path, tensor in named.items() if tensor.ndim > axis}
        for length in dict.fromkeys(size for size in sizes.values() if size >= pieces):
            paths = [path for path, size in sizes.items() if size == length]
            # Sizes can coincide, as those of queries and keys do.
            singles = [frozenset([path]) for path in paths if singly]
            for chosen in dict.fromkeys([frozenset(paths), *singles]):
                yield Slicing(chosen, axis, length, length // pieces)


def _is_safe(slicing: Slicing, inputs: trees.Arguments) -> bool:
    """A wrong cut can leave an index out of range, which a GPU does not survive."""
    floats_cut = any(trees.tensors(inputs, "input")[p].is_floating_point() for p in slicing.paths)
    for path, tensor in trees.tensors(inputs, "input").items():
        is_index = tensor.dtype in (torch.int32, torch.int64) and not tensor.is_cpu
        if floats_cut and is_index and path not in slicing.paths:
            return False
    return True


def _confirmed(
    slicing: Slicing, eager: Run, inputs: trees.Arguments, slack: float, whole: Outcome | None
) -> Slicing | None:
    step, length = slicing.step, slicing.length
    if whole is None or not _is_loss(whole):
        inputs, length = slicing.cut(inputs, 0, 2 * step), 2 * step
        whole = eager(inputs, None)
    if whole.written or whole.aliases or whole.random or not whole.outputs:
        return None
    if not _is_loss(whole):
        apart = [eager(slicing.cut(inputs, start, step), None) for start in (0, step)]
        return slicing if _joins(slicing, whole, apart, slack) else None
    for losses in ("mean", "sum"):
        merged = dataclasses.replace(slicing, length=length, losses=losses)
        if _adds_up(whole, merged.run(eager, inputs, whole.cotangents), slack):
            return dataclasses.replace(slicing, losses=losses)
    return None


def _is_loss(outcome: Outcome) -> bool:
    """Without gradients there would be no evidence: untrained, most cuts give the same loss."""
    scalars = all(t.ndim == 0 and t.is_floating_point() for t in outcome.outputs.values())
    return scalars and bool(outcome.gradients)


def _adds_up(whole: Outcome, merged: Outcome, slack: float) -> bool:
    pairs = (whole.outputs, merged.outputs), (whole.gradients, merged.gradients)
    return all(gradients.distance(*pair) <= max(2 * slack, 1e-5) for pair in pairs)


def _joins(slicing: Slicing, together: Outcome, apart: list[Outcome], slack: float) -> bool:
    step, axis = slicing.step, slicing.axis
    for path, whole in together.outputs.items():
        if whole.ndim <= axis or whole.shape[axis] != 2 * step:
            return False
        for half, part in zip(whole.split(step, axis), apart):
            if path not in part.outputs or mismatch(half, part.outputs[path]):
                return False
            pool = Pool(path, slack)
            pool.add(half, half, part.outputs[path])
            # Libraries pick kernels by size, which can turn a near tie.
            if not (pool.errors("candidate")[0] < 0.01 if pool.exact else pool.verdict()):
                return False
    return True
