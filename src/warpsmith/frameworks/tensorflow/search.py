"""The search for a Keras model: eager, a graph and XLA, each verified and then timed."""

import functools
import math
import numbers
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from warpsmith.base.errors import InputError, Unsupported
from warpsmith.frameworks import plan_times
from warpsmith.frameworks.tensorflow import example as examples
from warpsmith.frameworks.tensorflow.attributes import Attributes
from warpsmith.frameworks.tensorflow.checks import Checks
from warpsmith.frameworks.tensorflow.example import Example, summary
from warpsmith.frameworks.tensorflow.optimized import EAGER, PLANS, XLA, Optimized, original
from warpsmith.measure.timing import time_once
from warpsmith.planner.search import NoPlanError
from warpsmith.report.optimize import OptimizeReport, PlanRecord

_HOST = torch.device("cpu")  # each step waits for TensorFlow's device itself


def optimize(
    model: Any,
    inputs: Any,
    budget: float,
    progress: Callable[[str], None],
    plans: Sequence[str] | None,
    training: bool,
) -> Optimized:
    names, example = _select(plans), Example(original(model), inputs, training)
    records = [PlanRecord(name) for name in names]
    device = examples.gpu() or "cpu"
    report = OptimizeReport(example.name, device, None, records, budget=budget, training=training)
    return _Search(example, report, progress).run()


def _select(names: Sequence[str] | None) -> list[str]:
    if names is None:
        return list(PLANS)
    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise InputError(f"plans must be a list of names from {', '.join(PLANS)}, got {names!r}")
    chosen = [str(name).lower() for name in names]
    for name in chosen:
        if name not in PLANS:
            raise InputError(f"unknown plan {name!r}: a Keras model has {', '.join(PLANS)}")
    return [name for name in PLANS if name in chosen]


class _Search:
    def __init__(self, example: Example, report: OptimizeReport, say: Callable[[str], None]):
        self.example, self.report, self.say = example, report, say
        self.start = time.monotonic()
        self.views: dict[str, Optimized] = {}  # of the plans that were verified
        self.variables: list[Any] = []  # that a step uses

    def run(self) -> Optimized:
        report = self.report
        self.say("running the example eagerly")
        self.example.require_to_run()
        for record in report.plans:
            if self.views and time.monotonic() - self.start > report.budget:
                record.reason = f"the budget of {report.budget:g} s was spent"
                continue
            view = Optimized(self.example.model, record.name, report)
            if record.name == EAGER or self._verify(view, record):
                record.status, record.verified, self.views[record.name] = "ok", True, view
            else:
                self.say(f"{record.name}: {record.reason}")
        if self.views:
            self._time()
        report.seconds = time.monotonic() - self.start
        if not self.views:
            raise NoPlanError(report)
        report.chosen = min(self.views, key=lambda name: report.plan(name).ms or 0.0)
        return self.views[report.chosen]

    @functools.cached_property
    def checks(self) -> Checks | str:
        """Or why no graph of this model can be verified."""
        self.say("checking the model against its trace")
        before = Attributes(self.example.model)
        with self.example.preserved():
            self.example.forward(self.example.model, self.example.tensors)
        for name, value in before.changes().items():
            if isinstance(value, numbers.Number):
                return f"each call changes {name} in Python, which a graph would do only once"
        try:
            checks = Checks(self.example)
            self.variables = checks.variables
            verdict = checks.check(self.example.model)
        except Exception as error:
            why = str(error) if isinstance(error, Unsupported) else summary(error)
            return f"it could not be checked: {why}"
        if verdict:
            return checks
        return (
            "the model does not compute what its trace does, as where Python or NumPy decides a "
            f"value: {verdict.reason}"
        )

    def _step(self, view: Optimized) -> Callable[[], object]:
        return examples.finishing(functools.partial(self.example.step, view, self.example.tensors))

    def _verify(self, view: Optimized, record: PlanRecord) -> bool:
        if isinstance(checks := self.checks, str):
            record.status, record.reason = "unverified", checks
            return False
        self.say(f"{record.name}: compiling")
        try:
            with self.example.preserved(self.variables):
                record.compile_seconds = time_once(self._step(view), _HOST)[1] / 1e3
        except Exception as error:
            record.status = "out of memory" if isinstance(error, MemoryError) else "failed"
            record.reason = summary(error)
            return False
        self.say(f"{record.name}: verifying")
        if record.name == XLA:  # which comes last
            checks.draw_as_xla()
        try:
            verdict = checks.check(view)
        except Exception as error:
            record.status, record.reason = (
                "unverified",
                f"it could not be checked: {summary(error)}",
            )
            return False
        if math.isfinite(verdict.error):
            record.error, record.eager_error = verdict.error, verdict.eager_error
        if not verdict:
            record.status, record.reason = "rejected", str(verdict)
            return False
        notes = [f"Verification: {note}." for note in verdict.notes]
        self.report.notes += [note for note in notes if note not in self.report.notes]
        return True

    def _time(self) -> None:
        self.say(f"timing {', '.join(self.views)}")
        vars(self).pop("checks", None)  # and with them the truths that they keep
        steps = {name: self._step(view) for name, view in self.views.items()}
        with self.example.preserved(self.variables):
            first = time_once(next(iter(steps.values())), _HOST)[1] / 1e3
            plan_times.fill_in(self.report, steps, _HOST, first)
            for name, step in steps.items():
                if (record := self.report.plan(name)).ms is None:
                    del self.views[name]
                else:
                    record.peak_bytes = examples.peak_bytes(step)
