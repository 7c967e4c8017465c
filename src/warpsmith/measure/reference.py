"""The reference side of a verification: eager's outcome, and the best truth to be had."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from warpsmith.base.errors import InputError, Unsupported
from warpsmith.measure import gradients, memory, state, trees
from warpsmith.measure.compare import Pool, mismatch, slack
from warpsmith.measure.gradients import Backward, Tensors
from warpsmith.measure.outcome import Outcome, observe
from warpsmith.measure.slices import Slicing, find_slicing
from warpsmith.measure.trees import FLOATS
from warpsmith.measure.widen import FP8, Widened

GROSS = 0.25  # an eager result this far from the truth holds little but noise
NO_GRADIENT = "no result of the reference has a gradient, so none was compared"
_FLOAT64_ELEMENTS = 2**22  # past this, a 16-bit program gets a float32 truth
_WITHOUT_TRUTH = 8  # times the usual slack, since eager's own error is then unknown


@dataclass
class Baseline:
    inputs: trees.Arguments
    seed: int
    eager: Outcome
    truth: Outcome
    floors: dict[str, float] = field(default_factory=dict)  # for values that are only noise

    @property
    def nbytes(self) -> int:
        held = [
            *trees.tensors(self.inputs, "").values(),
            *self.eager.values.values(),
            *self.eager.cotangents.values(),
            *self.truth.values.values(),
            *(choice.values for choice in self.truth.choices.values()),
        ]
        return sum(tensor.numel() * tensor.element_size() for tensor in held)


class Reference:
    """Settles on the example how the truth is computed, and then computes it for any inputs.

    With `differentiated`, the paths of some inputs, the gradients of those and of the trainable
    parameters are part of each outcome.
    """

    def __init__(
        self,
        program: Callable[..., Any],
        example: trees.Arguments,
        memory_limit: int | None,
        differentiated: Sequence[str] | None = None,
    ) -> None:
        # A compiled program is never the reference.
        program = getattr(program, "_orig_mod", program)
        self.program = getattr(program, "_torchdynamo_orig_callable", program)
        self.example, self.memory_limit = example, memory_limit
        self.differentiated, self._trainable = differentiated, gradients.trainable(self.program)
        given = [*trees.tensors(example, "").values(), *self.find_state().values()]
        self.elements = sum(tensor.numel() for tensor in given)
        self.device = next((t.device for t in given if not t.is_cpu), torch.device("cpu"))
        # A scalar, such as a float that Dynamo wrapped, does not set the working precision.
        shaped = [tensor for tensor in given if tensor.ndim] or given
        self.working = frozenset(tensor.dtype for tensor in shaped if tensor.dtype in FLOATS)
        self._itemsize = min((dtype.itemsize for dtype in self.working), default=4)
        # Beside FP8 inputs, a cast to 16 bits only sets the precision of the arithmetic.
        narrowest = 1 if any(tensor.dtype in FP8 for tensor in shaped) else self._itemsize
        self.kept = frozenset(dtype for dtype in FLOATS if dtype.itemsize < narrowest)
        self.involved = set(self.working) | _allowed_dtypes(self.device)
        self.wide: torch.dtype | None = None  # None: eager stands in for the truth
        self.slicing: Slicing | None = None
        self.eager_fits = True
        self.restricts_inputs = False
        self.kinked = False
        self.notes: list[str] = []
        self._casts: set[torch.dtype] = set()
        self._settled = False

    @property
    def description(self) -> str:
        name = str(self.wide).removeprefix("torch.") if self.wide else "eager"
        return f"{name} in slices" if self.wide and self.slicing else name

    def slack(self, *dtypes: torch.dtype, scale: float = 1.0) -> float:
        usual = slack(*self.involved, *dtypes, scale=scale)
        return usual if self.wide else _WITHOUT_TRUTH * usual

    def find_state(self) -> dict[str, torch.Tensor]:
        return state.owned_tensors(self.program)

    def baseline(self, inputs: trees.Arguments, seed: int, snapshot: state.Snapshot) -> Baseline:
        eager = self._eager(inputs, seed, snapshot)
        return self._paired(inputs, seed, eager, self._truth(inputs, seed, snapshot, eager))

    def backward(self, cotangents: Tensors | None) -> Backward | None:
        if self.differentiated is None:
            return None
        return Backward((*self.differentiated, *self._trainable), cotangents)

    def run(
        self,
        seed: int,
        snapshot: state.Snapshot,
        inputs: trees.Arguments,
        cotangents: Tensors | None = None,
    ) -> Outcome:
        """Eager, in one piece."""
        backward = self.backward(cotangents)
        return observe(self.program, inputs, seed, snapshot, self.find_state, backward=backward)

    def nudged(self, baseline: Baseline, snapshot: state.Snapshot) -> Iterator[Tensors]:
        """The true gradients on either side of the kinks that rounding can cross."""
        for nudge in (1, -1):
            arguments = baseline.inputs, baseline.seed, snapshot, baseline.eager
            yield self._truth(*arguments, nudge).gradients

    def _paired(
        self, inputs: trees.Arguments, seed: int, eager: Outcome, truth: Outcome
    ) -> Baseline:
        floors = gradients.noise_floors(truth.gradients, eager.gradients, self.slack())
        floors |= gradients.state_floors(truth.written, eager.written, self.slack())
        return Baseline(inputs, seed, eager, truth, floors)

    def example_baseline(self, seed: int, snapshot: state.Snapshot) -> Baseline:
        if self._settled:
            return self.baseline(self.example, seed, snapshot)
        baseline = self._settle(seed, snapshot)
        self._settled = True
        return baseline

    def _settle(self, seed: int, snapshot: state.Snapshot) -> Baseline:
        """The example's baseline, by the first of float64, float32, slices and eager that works."""
        eager, peak = self._first_eager(seed, snapshot)
        if self.differentiated is not None and not eager.gradients:
            self.notes.append(NO_GRADIENT)
        failure = "it does not fit in memory"
        for wide in self._attempts(seed, snapshot, eager, peak):
            self.wide = wide
            try:
                truth = self._first_truth(seed, snapshot, eager)
                return self._paired(self.example, seed, eager, truth)
            except Exception as error:
                if not memory.is_out_of_memory(error):
                    failure = summary(error)
                    if wide == self._ways()[-1][0]:  # slices would fail in the same way
                        break
            memory.release()
        self.wide = None
        self.notes.append(f"judged against eager alone, as no wider run was possible: {failure}")
        return self._paired(self.example, seed, eager, eager)

    def _attempts(
        self, seed: int, snapshot: state.Snapshot, eager: Outcome, peak: int
    ) -> Iterator[torch.dtype]:
        """The ways that may fit, each with its slicing set."""
        room = self.memory_limit or 0.8 * memory.available_bytes(self.device)
        tried_whole = False
        for wide, pieces in self._ways():
            # A CPU does not refuse an allocation that is too large; the process is killed later.
            if peak * wide.itemsize / self._itemsize > room * pieces:
                continue
            if pieces > 1 and not self._slice(pieces, seed, snapshot, eager):
                break
            tried_whole |= pieces == 1
            yield wide
        # The estimate is high for a program that keeps its largest tensors in float32 already.
        if self.device.type == "cuda" and not (tried_whole or self.memory_limit):
            self.slicing = None
            yield wide

    def _ways(self) -> list[tuple[torch.dtype, int]]:
        """Dtypes for the truth, best first, each with the number of pieces to cut the run into."""
        least = torch.float32 if self._itemsize == 2 else torch.float64
        small = self.elements <= _FLOAT64_ELEMENTS
        whole = [(wide, 1) for wide in dict.fromkeys([torch.float64 if small else least, least])]
        # If eager does not fit either, the run is cut already.
        return whole + [(least, pieces) for pieces in (2, 4, 16, 64, 256) if self.eager_fits]

    def _first_eager(self, seed: int, snapshot: state.Snapshot) -> tuple[Outcome, int]:
        outcomes: list[Outcome] = []
        try:
            peak = memory.peak_bytes(
                lambda: outcomes.append(self._eager(self.example, seed, snapshot)), self.device
            )
            return outcomes[0], peak or 0
        except Exception as error:
            if not memory.is_out_of_memory(error):
                if self._spare_inputs(seed, snapshot):
                    return self._first_eager(seed, snapshot)
                raise InputError(f"the reference fails on its inputs: {summary(error)}") from error
        memory.release()
        # The finest cut comes first: nothing tells how far from fitting the program is.
        if not any(self._slice(pieces, seed, snapshot) for pieces in (256, 64, 16, 4)):
            raise torch.OutOfMemoryError("the reference runs out of memory and cannot be sliced")
        self.eager_fits = False
        return self._eager(self.example, seed, snapshot), 0

    def _spare_inputs(self, seed: int, snapshot: state.Snapshot) -> bool:
        """Leave out the inputs that eager will not differentiate by, if there are any such.

        Those are, for instance, class weights, running statistics, and what is written in place.
        """

        def works(paths: Sequence[str]) -> bool:
            self.differentiated = paths
            try:
                self.run(seed, snapshot, self.example)
            except Exception:
                return False
            return True

        wanted = self.differentiated
        if not wanted or not works(()):
            return False
        refused = [path for path in wanted if not works([path])]
        self.differentiated = [path for path in wanted if path not in refused]
        if refused:
            self.notes.append(f"eager refuses a gradient for {', '.join(refused)}")
        return bool(refused)

    def _slice(
        self, pieces: int, seed: int, snapshot: state.Snapshot, whole: Outcome | None = None
    ) -> bool:
        run = functools.partial(self.run, seed, snapshot)
        self.slicing = find_slicing(run, self.example, pieces, slack(*self.involved), whole)
        return self.slicing is not None

    def _first_truth(self, seed: int, snapshot: state.Snapshot, eager: Outcome) -> Outcome:
        truth = self._truth(self.example, seed, snapshot, eager)
        distance = _distance(truth, eager)
        halves = {dtype for dtype in self._casts if dtype.itemsize == 2} - self.kept
        if distance > GROSS and halves:
            # The result may be made of rounding, as in x - x.bfloat16().float().
            usual, self.kept = self.kept, self.kept | halves
            rounded = self._truth(self.example, seed, snapshot, eager)
            if (closer := _distance(rounded, eager)) < distance / 4:
                truth, distance = rounded, closer
            else:
                self.kept = usual
        # Other masks barely move a loss, but they show in its gradients.
        backward = gradients.distance(truth.gradients, eager.gradients)
        near = _WITHOUT_TRUTH * self.slack()
        if eager.random and (distance > near or backward > max(near, 1e-3)):
            raise Unsupported("it draws other random numbers in a wider dtype")
        if (distance := max(distance, backward)) > GROSS:
            self.notes.append(f"eager itself is off by {distance:.0%}, so the check is weak")
        return truth

    def _eager(self, inputs: trees.Arguments, seed: int, snapshot: state.Snapshot) -> Outcome:
        run = functools.partial(self.run, seed, snapshot)
        return run(inputs) if self.eager_fits or not self.slicing else self.slicing.run(run, inputs)

    def _truth(
        self,
        inputs: trees.Arguments,
        seed: int,
        snapshot: state.Snapshot,
        eager: Outcome,
        nudge: int = 0,
    ) -> Outcome:
        if (wide := self.wide) is None:
            return eager
        # Slices exist to let go of large operands, so there indices are compared as integers.
        integers = [t for t in eager.outputs.values() if not t.is_floating_point()]
        sizes = set() if self.slicing else {tensor.numel() for tensor in integers}

        def run(part: trees.Arguments, cotangents: Tensors | None) -> Outcome:
            mode = Widened(wide, self.working, self.kept, sizes, nudge)
            backward = self.backward(cotangents)
            outcome = observe(
                self.program, part, seed, snapshot, self.find_state, mode, eager.written, backward
            )
            self._casts |= mode.casts
            self.involved |= mode.casts
            self.kinked |= mode.kinked and backward is not None
            self.restricts_inputs |= mode.restricts_inputs
            return outcome

        given = eager.cotangents
        truth = self.slicing.run(run, inputs, given) if self.slicing else run(inputs, given)
        # A shape that depends on the data, as that of nonzero does, can differ by rounding.
        true = truth.values
        unmatched = {
            path: tensor
            for path, tensor in eager.values.items()
            if path not in true or mismatch(tensor, true[path], values_only=True)
        }
        if unmatched.keys() & given.keys() and eager.gradients:  # their cotangents do not fit
            truth.gradients = dict(eager.gradients)
        return dataclasses.replace(truth, written=truth.written | unmatched)


def summary(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0][:300]
    return first if isinstance(error, Unsupported) else f"{type(error).__name__}: {first}"


def _distance(truth: Outcome, eager: Outcome) -> float:
    """Eager's largest error in norm, gradients aside."""
    worst, true = 0.0, truth.values
    for path, tensor in (eager.outputs | eager.written).items():
        if path not in truth.choices:
            pool = Pool(path, 0.0)
            pool.add(true[path], tensor, tensor)
            worst = max(worst, pool.errors("eager")[0])
    return worst


def _allowed_dtypes(device: torch.device) -> set[torch.dtype]:
    """The narrower arithmetic that the caller's settings permit."""
    allowed = set()
    if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
        allowed.add(torch.get_autocast_dtype(device.type))
    if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        allowed.add(torch.float16)  # as many digits as TF32
    return allowed
