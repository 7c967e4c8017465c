"""Running a program a slice at a time, where that is shown to give the same result."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from warpsmith.measure import trees
from warpsmith.measure.compare import Pool, mismatch
from warpsmith.measure.memory import release
from warpsmith.measure.outcome import Outcome

Run = Callable[[trees.Arguments], Outcome]
_MOST_TRIALS = 24


@dataclass(frozen=True)
class Slicing:
    """Some inputs and every output are cut along one axis."""

    paths: frozenset[str]
    axis: int
    length: int
    step: int

    def run(self, run: Run, inputs: trees.Arguments) -> Outcome:
        starts = range(0, self.length, self.step)
        parts = [run(self.cut(inputs, start, self.step)) for start in starts]
        whole = parts[0]
        whole.outputs = {
            path: torch.cat([part.outputs[path] for part in parts], self.axis)
            for path in whole.outputs
        }
        return whole

    def cut(self, inputs: trees.Arguments, start: int, size: int) -> trees.Arguments:
        named = trees.tensors(inputs, "input")
        chosen = {id(named[path]) for path in self.paths}
        size = min(size, self.length - start)
        return trees.replaced(
            inputs, lambda t: t.narrow(self.axis, start, size).clone() if id(t) in chosen else t
        )


def find_slicing(eager: Run, inputs: trees.Arguments, pieces: int, slack: float) -> Slicing | None:
    """A way to cut the program into at least so many pieces, if there is one.

    The evidence: two slices run together give the same results as the two run apart.
    """
    for slicing in itertools.islice(_guesses(inputs, pieces), _MOST_TRIALS):
        if _holds(slicing, eager, inputs, slack):
            return slicing
        release()
    return None


def _guesses(inputs: trees.Arguments, pieces: int) -> Iterator[Slicing]:
    named = trees.tensors(inputs, "input")
    for axis in range(3):
        sizes = {path: tensor.shape[axis] for path, tensor in named.items() if tensor.ndim > axis}
        for length in dict.fromkeys(size for size in sizes.values() if size >= pieces):
            paths = [path for path, size in sizes.items() if size == length]
            # Sizes can coincide, as those of queries and keys do.
            for chosen in dict.fromkeys([frozenset(paths), *(frozenset([p]) for p in paths)]):
                yield Slicing(chosen, axis, length, length // pieces)


def _holds(slicing: Slicing, eager: Run, inputs: trees.Arguments, slack: float) -> bool:
    step, axis = slicing.step, slicing.axis
    cuts = [slicing.cut(inputs, *span) for span in ((0, 2 * step), (0, step), (step, step))]
    # A wrong cut can leave an index out of range, which a GPU does not survive.
    floats_cut = any(trees.tensors(inputs, "input")[p].is_floating_point() for p in slicing.paths)
    for path, tensor in trees.tensors(inputs, "input").items():
        is_index = tensor.dtype in (torch.int32, torch.int64) and not tensor.is_cpu
        if floats_cut and is_index and path not in slicing.paths:
            return False
    try:
        together, *apart = map(eager, cuts)
    except Exception:  # the cut made shapes that do not go together, or still does not fit
        return False
    if together.written or together.aliases or together.random or not together.outputs:
        return False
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
