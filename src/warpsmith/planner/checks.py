"""Verifying a plan: as a whole, and each fused region alone.

A whole model can hide a wrong region. Random weights keep attention scores so small that a soft
cap changes nothing, and a 16-bit residual stream rounds a missing bias away.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from warpsmith.base.errors import InputError
from warpsmith.compiler.backend import Region, watch_regions
from warpsmith.measure import chance, gradients, trees
from warpsmith.measure.draws import Draws
from warpsmith.measure.reference import NO_GRADIENT
from warpsmith.measure.verify import SCALES, Verdict, Verifier
from warpsmith.planner.example import Example
from warpsmith.report.optimize import PlanRecord

RegionCall = tuple[Region, tuple[Any, ...]]

# In eager calls: four draws, each run by eager, in wider floats, and by the candidate.
_FULL_CHECK = 16


@contextlib.contextmanager
def recorded_regions() -> Iterator[list[RegionCall]]:
    """Collect one call of each distinct region at each of its shapes."""
    calls: list[RegionCall] = []
    seen: set[Hashable] = set()

    def record(region: Region, args: tuple[Any, ...]) -> None:
        key = (region.name, *map(_signature, args))
        if key not in seen:
            seen.add(key)
            calls.append((region, trees.cloned(tuple(args))))  # their memory may be reused

    with watch_regions(record):
        yield calls


def _signature(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return value


class Checks:
    """A short budget makes fewer draws, first for the whole and then for regions; never none."""

    def __init__(self, example: Example, budget: float) -> None:
        seconds = example.eager_seconds
        if seconds is None:
            seconds = math.inf if example.device.type == "cpu" else 0.0
        self._full_regions = _FULL_CHECK * seconds <= budget / 2
        full_whole = _FULL_CHECK * seconds <= budget / 4
        self._example, self._draws = example, None if full_whole else 0
        self._verifier = self._whole_verifier()
        self.notes: list[str] = []
        if not full_whole:
            regions = "" if self._full_regions else ", and regions on one set of values"
            self.notes.append(
                f"To fit the budget, whole plans were verified on the example alone{regions}."
            )

    def whole(self, candidate: Callable[..., Any]) -> Verdict:
        verdict = self._verifier.check(candidate)
        if verdict or verdict.out_of_memory or not verdict.random:
            return verdict
        return self._with_other_masks(candidate)

    def _whole_verifier(self) -> Verifier:
        """Only the gradients that the example asks for: any others would make another graph."""
        example = self._example
        wanted = gradients.marked_inputs(example.inputs) if example.training else None
        return Verifier(example.program, example.inputs, differentiated=wanted, draws=self._draws)

    def _with_other_masks(self, candidate: Callable[..., Any]) -> Verdict:
        """The graph that will run is judged in distribution, and its likeness without dropout
        by the usual rule. Each region has been judged under its own masks."""
        if not (spread := chance.check_distribution(self._verifier, candidate)):
            return spread
        note = (
            "a plan that draws other random numbers than eager was compared with it in "
            f"distribution, over {chance.RUNS} seeds"
        )
        with chance.dropout_off(self._example.program):
            exact = self._whole_verifier().check(candidate, last=True)
        if exact.random and not exact:
            return dataclasses.replace(spread, notes=(f"{note}, as eval mode leaves it random",))
        if not exact:
            return dataclasses.replace(exact, reason=f"with dropout off, {exact.reason}")
        notes = (*exact.notes, f"{note}, and value by value with dropout off")
        return dataclasses.replace(exact, notes=notes)

    def whole_suffices(self, plan: PlanRecord, calls: list[RegionCall]) -> bool:
        """Whether a short budget may skip the check of a region that is the whole program.

        Nothing around it can hide a fault, but 16-bit rounding still could.
        """
        alone = plan.graphs == 1 and not plan.left and [it.count for it in plan.regions] == [1]
        given = trees.tensors([args for _, args in calls], "").values()
        narrow = any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in given)
        return alone and len(calls) == 1 and not narrow and not self._full_regions

    def region(self, region: Region, args: tuple[Any, ...]) -> Verdict:
        """In training, once for each set of inputs whose gradients it has been asked for."""
        plain = trees.replaced(args, torch.Tensor.detach)
        for wanted in _derived(region) if self._example.training else [None]:
            if not (verdict := self._region(region, plain, wanted)):
                break
        notes = tuple(note for note in verdict.notes if note != NO_GRADIENT)
        return dataclasses.replace(verdict, notes=notes)

    def _region(self, region: Region, args: trees.Arguments, wanted: list[str] | None) -> Verdict:
        def check(inputs: trees.Arguments, draws: int | None) -> Verdict:
            verifier = Verifier(region.reference, inputs, differentiated=wanted, draws=draws)
            return verifier.check(region, last=True)

        if self._full_regions:
            return check(args, None)
        # The check of the whole covers the real values; a cap only shows on large ones.
        with contextlib.suppress(InputError):  # the operations accept only some values
            return check(Draws(args).draw(max(SCALES), 0), 0)
        return check(args, 0)


def _derived(region: Region) -> list[list[str] | None]:
    """Each choice of gradients has kernels of its own. None stands for the forward pass alone.

    The arguments do not tell: under Inductor a region is called below autograd.
    """
    derived = region.trainable.passes.values()
    choices = dict.fromkeys(tuple(passes.pair.gradients) for passes in derived)
    found: list[list[str] | None] = [[f"input[{n}]" for n in choice] for choice in choices]
    return [*found, None] if not found or region.compiled.kernels() else found
