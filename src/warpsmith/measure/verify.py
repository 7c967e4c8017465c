"""Does a candidate compute what a reference computes?"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from warpsmith.base.errors import InputError
from warpsmith.measure import gradients, memory, state, trees
from warpsmith.measure.compare import MOST_DRAWS, Pool, Verdict
from warpsmith.measure.draws import Draws
from warpsmith.measure.outcome import Outcome, difference, observe
from warpsmith.measure.reference import GROSS, Baseline, Reference, summary

__all__ = ["SCALES", "Verdict", "Verifier", "verify"]

# Small values expose a bias or an epsilon; large ones a soft cap or a missing maximum.
SCALES = (0.25, 1.0, 8.0)
_LARGE = 2**20  # elements, past which a program gets one draw a scale
_KEPT_BYTES = 2**31  # of baselines, for the next candidate

Scale = float | None  # None stands for each input's own magnitude


def verify(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    inputs: trees.Arguments,
    *,
    training: bool = False,
    draws: int | None = None,
    scales: Sequence[float] = SCALES,
    seed: int = 0,
    memory_limit: int | None = None,
) -> Verdict:
    """Judge the candidate on the example and on fresh inputs like it.

    With `training`, the gradient of every float input and trainable parameter is judged too, under
    random cotangents that all sides share. Otherwise both sides run without autograd.

    `inputs` is a tuple, or a dict of keyword arguments. Floats are redrawn `draws` times at their
    own magnitude and at each standard deviation in `scales`: by default twice, or once for a large
    program, and more often where the result is close. `draws=0` checks the example alone.
    `memory_limit` is the most bytes that the truth may use; by default, most of what is free.

    A candidate that raises gets a false verdict. Inputs, state and random state are left alone.
    """
    verifier = Verifier(
        reference,
        inputs,
        differentiated=gradients.float_inputs(inputs) if training else None,
        draws=draws,
        scales=scales,
        seed=seed,
        memory_limit=memory_limit,
    )
    return verifier.check(candidate, last=True)


class Verifier:
    """Judges several candidates against one reference, which must not change in between.

    The reference's results are computed once, as far as they fit in 2 GiB. `differentiated` holds
    paths such as "input[0]": if it is given, gradients are judged, of those and of the parameters.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        inputs: trees.Arguments,
        *,
        differentiated: Sequence[str] | None = None,
        draws: int | None = None,
        scales: Sequence[float] = SCALES,
        seed: int = 0,
        memory_limit: int | None = None,
    ) -> None:
        _require_callable("reference", reference)
        if draws is not None and draws < 0:
            raise InputError(f"draws must not be negative, got {draws}")
        if not all(0 < scale < math.inf for scale in scales):
            raise InputError(f"scales must be positive and finite, got {tuple(scales)}")
        training = differentiated is not None
        if training and torch.is_inference_mode_enabled():
            raise InputError("gradients cannot be verified under torch.inference_mode()")
        inputs = trees.as_arguments(inputs)
        self.reference = Reference(reference, inputs, memory_limit, differentiated)
        self.seed = seed
        with torch.no_grad():
            self._source = Draws(inputs)
        sizes = self._source.magnitudes
        usual = 1 if self.reference.elements > _LARGE else 2
        # In training, even a draw of the same integers has fresh cotangents.
        self.draws = (usual if draws is None else draws) if sizes or training else 0
        # A scale that every input already has would only repeat the first.
        others = [s for s in scales if not all(s / 1.5 < size < s * 1.5 for size in sizes)]
        self.scales: list[Scale] = [None, *others] if self.draws else [None]
        self._baselines: dict[tuple[Scale, int], Baseline] = {}
        self._shuffle = False

    def check(self, candidate: Callable[..., Any], *, last: bool = False) -> Verdict:
        """`last` says that no other candidate follows, so that nothing is kept for one."""
        _require_callable("candidate", candidate)
        snapshot = self.snapshot(candidate)
        with state.random_state_kept(), torch.no_grad():
            trial = _Trial(self, candidate, snapshot, keep=not last)
            try:
                verdict = trial.run()
            except _Rejected as rejection:
                verdict = rejection.verdict
        notes = list(self.reference.notes)
        if trial.nudging and verdict:
            notes.append("gradients agree only if values within rounding of a kink may cross it")
        if self._shuffle:
            notes.append("the reference accepts only some values, so the example's were shuffled")
        if trial.random and not verdict:
            notes.append(
                "the reference draws random numbers, and only a candidate that draws the same ones "
                "from the same seed can be verified: switch dropout off with eval()"
            )
        if verdict.out_of_memory:
            memory.release()
        return dataclasses.replace(
            verdict,
            truth=self.reference.description,
            draws=trial.count,
            notes=tuple(notes),
            random=trial.random,
        )

    def snapshot(self, candidate: Callable[..., Any]) -> state.Snapshot:
        # A candidate's other attributes may be compiled code and buffers that it needs to keep.
        theirs = _module_state(candidate)
        return state.Snapshot([*state.owned(self.reference.program).values(), *theirs])

    def observe(
        self,
        candidate: Callable[..., Any],
        inputs: trees.Arguments,
        seed: int,
        snapshot: state.Snapshot,
        cotangents: gradients.Tensors,
    ) -> Outcome:
        find_state = functools.partial(_state_like, self.reference, candidate)
        backward = self.reference.backward(cotangents)
        return observe(candidate, inputs, seed, snapshot, find_state, backward=backward)

    def baseline(self, scale: Scale, index: int, snapshot: state.Snapshot, keep: bool) -> Baseline:
        """Draw number `index` at a scale. The example is the first at its own magnitude."""
        if (scale, index) in self._baselines:
            return self._baselines[scale, index]
        seed = (self.seed * 1_000_003 + self.scales.index(scale) * 1009 + index + 1) % 2**63
        if scale is None and (index == 0 or not self.draws):
            baseline = self.reference.example_baseline(seed, snapshot)
            self._shuffle |= self.reference.restricts_inputs and self.draws > 0
        else:
            baseline = self._redrawn(scale, seed, snapshot)
        if keep and sum(b.nbytes for b in (baseline, *self._baselines.values())) < _KEPT_BYTES:
            self._baselines[scale, index] = baseline
        return baseline

    def _redrawn(self, scale: Scale, seed: int, snapshot: state.Snapshot) -> Baseline:
        # Inputs must not repeat the random numbers that the program draws from the same seed.
        data_seed = seed ^ 0x5DEECE66D
        if not self._shuffle:
            try:
                return self.reference.baseline(self._source.draw(scale, data_seed), seed, snapshot)
            except Exception as error:
                if memory.is_out_of_memory(error):
                    raise
                self._shuffle = True
        try:
            inputs = self._source.draw(scale, data_seed, shuffle=True)
            return self.reference.baseline(inputs, seed, snapshot)
        except Exception as error:
            if memory.is_out_of_memory(error):
                raise
        self._shuffle, self.draws = False, 0
        self.reference.notes.append("the reference accepts no inputs but the example")
        return self.reference.example_baseline(seed, snapshot)


class _Rejected(Exception):
    def __init__(self, reason: str, out_of_memory: bool = False) -> None:
        self.verdict = Verdict(False, reason, out_of_memory=out_of_memory)


class _Trial:
    """One candidate's passage through the draws."""

    def __init__(
        self,
        verifier: Verifier,
        candidate: Callable[..., Any],
        snapshot: state.Snapshot,
        keep: bool,
    ) -> None:
        self.verifier, self.candidate, self.snapshot = verifier, candidate, snapshot
        self.keep = keep
        self.count = 0
        self.random = False
        self.nudging = False  # it takes two more truths a draw, so only a failure switches it on
        # The last results stay alive, so that fresh ones cannot have their addresses.
        self._previous: list[tuple[gradients.Tensors, set[Hashable]]] = []

    def run(self) -> Verdict:
        verifier = self.verifier
        judged: list[Pool] = []
        for scale in verifier.scales:
            if scale is not None and not verifier.draws:
                break
            pools = self._pools(scale)
            if verifier.reference.kinked and not self.nudging and _fails_backward(pools):
                self.nudging = True
                pools = self._pools(scale)
            judged += pools
            if any(pool.assess()[0] > 1 for pool in judged):
                break
        if not judged:
            raise InputError("the reference returns no tensor and changes none: nothing to verify")
        return max(judged, key=lambda pool: pool.assess()[0]).verdict()

    def _pools(self, scale: Scale) -> list[Pool]:
        pools: dict[str, Pool] = {}
        index, least = 0, self.verifier.draws + (scale is None)
        while index < least or self._wants_more(pools, scale, index):
            self._draw(scale, index, pools)
            index += 1
            if any(pool.assess()[0] > 1000 for pool in _telling(pools, scale)):
                break
        return _telling(pools, scale)

    def _wants_more(self, pools: dict[str, Pool], scale: Scale, done: int) -> bool:
        """Whether every failure so far could be chance."""
        failing = [pool for pool in _telling(pools, scale) if pool.assess()[0] > 1]
        if not failing or not self.verifier.draws:
            return False
        # The more draws there have been, the smaller the excess that chance can explain.
        return all(
            done < MOST_DRAWS and pool.assess()[0] < 1000 / done**1.5
            if pool.noisy
            else done < 6 and pool.assess()[0] < 2
            for pool in failing
        )

    def _draw(self, scale: Scale, index: int, pools: dict[str, Pool]) -> None:
        baseline = self.verifier.baseline(scale, index, self.snapshot, self.keep)
        self.count += 1
        self.random |= baseline.eager.random
        is_example = baseline.inputs is self.verifier.reference.example
        where = "" if scale is None else f" at scale {scale:g}"
        # A second call may replay what the first recorded, so one set of inputs gets two.
        for _ in range(1 if self.verifier.draws else 2):
            got = self._call(baseline)
            if reason := difference(baseline.eager, got) or self._reused(baseline.eager, got):
                raise _Rejected(reason + (f", on inputs{where}" if where else ""))
            for path, tensor in baseline.eager.values.items():
                truth, eager, candidate = _comparable(path, baseline, got)
                if path not in pools:
                    slack = self.verifier.reference.slack(tensor.dtype, scale=scale or 1.0)
                    label = (
                        f"the value chosen by {path}" if path in baseline.truth.choices else path
                    )
                    pools[path] = Pool(label + where, slack)
                least = baseline.floors.get(path, 0.0)
                pools[path].add(truth, eager, candidate, is_example, least)
            if self.nudging:
                self._allow_for_kinks(baseline, pools)

    def _allow_for_kinks(self, baseline: Baseline, pools: dict[str, Pool]) -> None:
        truth = baseline.truth.gradients
        for other in self.verifier.reference.nudged(baseline, self.snapshot):
            for path in other.keys() & truth.keys() & baseline.eager.gradients.keys():
                pools[path].allow(truth[path], other[path], baseline.floors.get(path, 0.0))

    def _call(self, baseline: Baseline) -> Outcome:
        try:
            return self.verifier.observe(
                self.candidate,
                baseline.inputs,
                baseline.seed,
                self.snapshot,
                baseline.eager.cotangents,
            )
        except Exception as error:
            if memory.is_out_of_memory(error):
                raise _Rejected("the candidate ran out of memory", out_of_memory=True) from None
            raise _Rejected(f"the candidate raised {summary(error)}") from None

    def _reused(self, eager: Outcome, got: Outcome) -> str:
        current = [(outcome.outputs, outcome.addresses()) for outcome in (eager, got)]
        repeats = [now & then for (_, now), (_, then) in zip(current, self._previous)]
        constant = repeats and repeats[0] and self._previous[0][0] is not eager.outputs
        self._previous = current
        if repeats and repeats[1] and not constant:
            return "a call of the candidate overwrites the results of the call before"
        return ""


def _state_like(reference: Reference, candidate: Callable[..., Any]) -> dict[str, torch.Tensor]:
    """The reference's state, or under each name the candidate's own copy if it has one."""
    ours, theirs = reference.find_state(), state.owned_tensors(candidate)
    shared = {id(tensor) for tensor in theirs.values()}
    for name, tensor in ours.items():
        if id(tensor) not in shared:
            alike = (t for key, t in theirs.items() if f".{key}".endswith(f".{name}"))
            ours[name] = theirs.get(name, next(alike, tensor))
    return ours


def _comparable(path: str, baseline: Baseline, got: Outcome) -> list[torch.Tensor]:
    """Truth, eager and candidate; for an arg-reduction, the true values at their indices."""
    tensors = [outcome.values[path] for outcome in (baseline.truth, baseline.eager)]
    tensors.append(got.values.get(path, tensors[1]))  # absent only where eager's is all zeros
    if choice := baseline.truth.choices.get(path):
        truth, eager, candidate = map(choice.values_at, tensors)
        if truth is not None and eager is not None:
            if candidate is None:
                raise _Rejected(f"{path} holds an index that is repeated or out of range")
            return [truth, eager, candidate]
    return tensors


def _fails_backward(pools: list[Pool]) -> bool:
    """Whether some gradients fail, and nothing else does."""
    failing = [pool.name for pool in pools if pool.assess()[0] > 1]
    return bool(failing) and all(name.startswith(gradients.label("")) for name in failing)


def _telling(pools: dict[str, Pool], scale: Scale) -> list[Pool]:
    """At a scale where eager itself returns noise, errors tell nothing; misplaced NaN still do."""
    return [
        pool
        for pool in pools.values()
        if scale is None or pool.errors("eager")[0] < GROSS or pool.assess()[0] == math.inf
    ]


def _module_state(program: Any) -> list[Any]:
    modules = [node for node in state.owned(program).values() if isinstance(node, torch.nn.Module)]
    holders = [each for module in modules for each in (module._parameters, module._buffers)]
    return [*holders, *(tensor for holder in holders for tensor in holder.values())]


def _require_callable(role: str, program: object) -> None:
    if not callable(program):
        raise InputError(f"the {role} must be a module or function, not a {type(program).__name__}")
