"""Comparing two programs that draw different random numbers, as plans with dropout do.

No element can then be compared. Each run is reduced to a few scores for each output and gradient,
and the candidate is rejected if on some score all of its runs lie to one side of all of eager's.
Whatever their distribution, equal programs do that by chance once in C(2n, n) / 2 scores.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from warpsmith.measure import gradients, memory, state
from warpsmith.measure.compare import Verdict, as_real, rms
from warpsmith.measure.gradients import Tensors
from warpsmith.measure.outcome import Outcome, difference
from warpsmith.measure.reference import summary
from warpsmith.measure.verify import Verifier

RUNS = 14  # of each side: chance then separates them once in 20 million scores
_PILOTS = 4  # further runs of eager, whose mean the others are scored against
_SCORES = ("size along eager's mean", "distance from eager's mean", "chance of NaN or infinity")
_LEAST_GAP = 0.01  # a smaller one may be rounding


def check_distribution(verifier: Verifier, candidate: Callable[..., Any]) -> Verdict:
    """Judge the candidate on the verifier's example, over many seeds, under one cotangent."""
    reference, snapshot = verifier.reference, verifier.snapshot(candidate)
    example, seeds = reference.example, iter(range(verifier.seed, 2**63))
    with state.random_state_kept(), torch.no_grad():
        first = reference.run(next(seeds), snapshot, example)
        given = first.cotangents
        pilots = (reference.run(next(seeds), snapshot, example, given) for _ in range(_PILOTS))
        scorer = _Scorer(pilots, reference.slack())
        scores: tuple[list[torch.Tensor], ...] = [], []
        for _ in range(RUNS):
            eager = reference.run(next(seeds), snapshot, example, given)
            try:
                got = verifier.observe(candidate, example, next(seeds), snapshot, given)
            except Exception as error:
                full = memory.is_out_of_memory(error)
                return Verdict(False, f"the candidate raised {summary(error)}", out_of_memory=full)
            if reason := difference(eager, got):
                return Verdict(False, reason, random=True)
            for side, outcome in zip(scores, (eager, got)):
                side.append(scorer(outcome))
    theirs, ours = map(torch.stack, scores)
    ok, reason = _judge(list(scorer.means), theirs, ours, reference.slack())
    return Verdict(ok, reason, truth="eager", draws=RUNS, random=True)


@contextlib.contextmanager
def dropout_off(program: Any) -> Iterator[None]:
    """Eval mode, except for the layers that normalise by the batch's statistics."""
    modules = [node for node in state.owned(program).values() if isinstance(node, nn.Module)]
    switched = [m for m in modules if m.training and not hasattr(m, "running_mean")]
    for module in switched:
        module.training = False
    try:
        yield
    finally:
        for module in switched:
            module.training = True


class _Scorer:
    def __init__(self, pilots: Iterator[Outcome], slack: float) -> None:
        self.means: Tensors = {}
        for pilot in pilots:
            for path, tensor in pilot.values.items():
                part = _numbers(tensor).nan_to_num(0.0, 0.0, 0.0) / _PILOTS
                self.means[path] = self.means[path] + part if path in self.means else part
        found = {path: self.means[path] for path in pilot.gradients}
        floors = gradients.noise_floors(found, found, max(slack, 1e-4))
        written = {path: self.means[path] for path in pilot.written}
        floors |= gradients.state_floors(written, written, max(slack, 1e-4))
        self.units = {p: max(rms(t), floors.get(p, 0.0), 1e-30) for p, t in self.means.items()}

    def __call__(self, outcome: Outcome) -> torch.Tensor:
        """A row for each value, and a column for each score."""
        values, rows = outcome.values, []
        for path, mean in self.means.items():
            # A layer that was skipped whole has no gradient.
            given = _numbers(values[path]) if path in values else torch.zeros_like(mean)
            x, m = given.nan_to_num(0.0, 0.0, 0.0) / self.units[path], mean / self.units[path]
            row = (x * m).mean(), (x - m).square().mean().sqrt(), (~given.isfinite()).any().to(x)
            rows.append(torch.stack(row).double().cpu())
        return torch.stack(rows).nan_to_num(0.0)


def _judge(
    paths: list[str], eager: torch.Tensor, got: torch.Tensor, slack: float
) -> tuple[bool, str]:
    gaps = torch.maximum(got.amin(0) - eager.amax(0), eager.amin(0) - got.amax(0))
    row, column = divmod(int(gaps.argmax()), len(_SCORES))
    if gaps[row, column] <= max(_LEAST_GAP, 8 * slack):
        return True, f"with other random numbers, it agrees in distribution over {RUNS} seeds"
    ours, theirs = (side[:, row, column].median().item() for side in (got, eager))
    return False, (
        f"{paths[row]} differs in distribution: over {RUNS} seeds its {_SCORES[column]} is "
        f"{ours:.3g}, where eager's is {theirs:.3g}"
    )


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    tensor = as_real(tensor)
    return tensor if tensor.dtype == torch.float64 else tensor.float()
