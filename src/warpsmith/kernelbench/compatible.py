"""KernelBench's own protocol, weaknesses included: both models share the solution's process."""

from typing import Any

import torch

from warpsmith.kernelbench import clock, sources
from warpsmith.kernelbench.verdict import Failed

TRIALS = 5


def tolerance(dtype: torch.dtype) -> float:
    return 1e-4 if dtype == torch.float32 else 1e-2


class Evaluation:
    """Make it before the solution is loaded, as KernelBench builds the reference first."""

    def __init__(self, problem: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._get_inputs = device, dtype, problem.get_inputs
        torch.manual_seed(sources.SEED)
        self._arguments = self._cast(getattr(problem, "get_init_inputs", list)())
        self.reference = self._build(problem.Model)

    def inputs(self, seed: int) -> list[Any]:
        torch.manual_seed(seed)
        return self._cast(self._get_inputs())

    def times(self, model: Any, count: int) -> list[float]:
        inputs = self.inputs(sources.SEED)
        return clock.between_events(lambda: model(*inputs), self.device, count)

    def run(self, kind: Any, timed_calls: int) -> dict[str, Any]:
        try:
            model = self._build(kind)
        except RuntimeError:
            raise
        except Exception as error:
            words = sources.describe(error)
            return {"reason": "compile_error", "detail": words, "metadata": {"other_error": words}}
        metadata: dict[str, Any] = {}
        answer: dict[str, Any] = {"reason": "correct", "detail": "", "metadata": metadata}
        try:
            self._check(model, metadata)
        except Failed as failure:
            return {**answer, "reason": failure.reason, "detail": failure.detail}
        if self.device.type == "cuda":
            try:
                answer["times"] = self.times(model, timed_calls)
            except Exception as error:  # KernelBench leaves it correct, and untimed
                metadata["error_during_performance"] = str(error)
        return answer

    def _cast(self, values: Any) -> list[Any]:
        """Integer tensors become floats too."""
        return [x.to(self.dtype).to(self.device) if torch.is_tensor(x) else x for x in values]

    @torch.no_grad()
    def _build(self, kind: Any) -> Any:
        torch.manual_seed(sources.SEED)
        return kind(*self._arguments).to(device=self.device, dtype=self.dtype)

    @torch.no_grad()
    def _check(self, model: Any, metadata: dict[str, Any]) -> None:
        torch.manual_seed(sources.SEED)
        seeds = [int(torch.randint(0, 2**32 - 1, (1,))) for _ in range(TRIALS)]
        limit, passed = tolerance(self.dtype), 0
        for seed in seeds:
            inputs = self.inputs(seed)
            torch.manual_seed(seed)
            try:
                expected = self.reference(*inputs)
                clock.wait(self.device)
            except Exception as error:
                metadata.update(
                    runtime_error=str(error), runtime_error_name=sources.error_name(error)
                )
                raise Failed("bad_problem", sources.describe(error)) from None
            got = model(*inputs)
            clock.wait(self.device)
            if expected.shape != got.shape:
                issue = f"Output shape mismatch: Expected {expected.shape}, got {got.shape}"
                metadata.update(correctness_issue=issue, correctness_issue_name="correctness_issue")
                raise Failed("wrong_shape", issue)
            if torch.allclose(expected, got, atol=limit, rtol=limit):
                passed += 1
                continue
            difference = (expected - got).abs()
            metadata.setdefault("max_difference", []).append(f"{difference.max().item():.6f}")
            metadata.setdefault("avg_difference", []).append(f"{difference.mean().item():.6f}")
            metadata["correctness_issue"] = "Output mismatch"
        metadata["correctness_trials"] = f"({passed} / {TRIALS})"
        if passed < TRIALS:
            worst = max(metadata["max_difference"], key=float)
            words = f"{TRIALS - passed} of {TRIALS} trials differ, by up to {worst}"
            raise Failed("wrong_values", f"{words}, where the tolerance is {limit:g}")
