"""The search: build each plan, verify it, time those that pass, and keep the fastest."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from warpsmith.base.errors import InputError, Unsupported
from warpsmith.frameworks import plan_times
from warpsmith.frameworks.xgboost import kernel, models
from warpsmith.frameworks.xgboost import rows as inputs
from warpsmith.frameworks.xgboost.checks import Checks
from warpsmith.frameworks.xgboost.engines import Call, Engine, Native, Vectorised
from warpsmith.frameworks.xgboost.gpu import Compiled
from warpsmith.frameworks.xgboost.predictor import Classifier, Predictor, span_of
from warpsmith.measure import devices, memory
from warpsmith.measure.timing import time_once
from warpsmith.planner.search import NoPlanError
from warpsmith.programs.request import one_line
from warpsmith.report.optimize import KernelRecord, OptimizeReport, PlanRecord, RegionRecord
from warpsmith.report.terminal import milliseconds

NATIVE, COMPILED, VECTORISED = PLANS = "xgboost", "warpsmith", "vectorised"
_TRIAL_ROWS = 1024  # for each thread
# The vectorised plan is not run on all of X if it would take over a second, and lose by so much.
_HOPELESS_MS, _HOPELESS_RATIO = 1e3, 3


def optimize(
    model: Any,
    X: Any,
    budget: float,
    progress: Callable[[str], None],
    plans: Sequence[str] | None,
    training: bool,
) -> Predictor:
    """`warpsmith.optimize` for a Booster, a scikit-learn wrapper or a saved model."""
    if training:
        raise InputError("only XGBoost's predictions are optimized: for training, see advise")
    names = PLANS if plans is None else [plans] if isinstance(plans, str) else plans
    if not isinstance(names, Collection) or not names or any(it not in PLANS for it in names):
        raise InputError(f"plans for XGBoost are among {', '.join(PLANS)}, not {plans!r:.80}")
    if isinstance(X, tuple | list) and len(X) == 1 and len(getattr(X[0], "shape", ())) == 2:
        X = X[0]  # as the arguments of a PyTorch model are given
    return _Search(model, X, budget, progress, names).run()


class _Search:
    def __init__(
        self, given: Any, X: Any, budget: float, say: Callable[[str], None], names: Collection[str]
    ) -> None:
        self.start, self.X, self.say = time.monotonic(), X, say
        self.deadline = self.start + budget
        say("reading the model")
        self.model = model = models.load(given)
        self.call = Call(inputs.of(X, model.forest, model.missing), span_of(model))
        if not self.call.rows.count:
            raise InputError("X has no rows to verify and time with")
        self.device = torch.device("cpu")
        records = [PlanRecord(name) for name in PLANS if name in names]
        self.report = OptimizeReport(model.name, "cpu", None, records, budget=budget)
        self.native = None if model.booster is None else Native(model.forest, model.booster)
        say("walking the trees in float64")
        self.checks = Checks(model.forest, self.call, self.native)
        self.candidates: dict[str, Predictor] = {}

    def run(self) -> Predictor:
        report = self.report
        for record in report.plans:
            try:
                self._consider(record)
            except Unsupported as why:
                record.reason = str(why)
            except Exception as error:
                full = memory.is_out_of_memory(error)
                record.status = "out of memory" if full else "failed"
                record.reason = "it ran out of memory" if full else one_line(error)
            if record.reason:
                self.say(f"{record.name}: {record.reason}")
        self._time()
        report.seconds = time.monotonic() - self.start
        if not (times := {plan.name: plan.ms for plan in report.plans if plan.ms}):
            raise NoPlanError(report)
        report.chosen = min(times, key=times.__getitem__)
        if self.native is None:
            report.notes.append("Plans were verified against the float64 walk alone.")
        return self.candidates[report.chosen]

    def _consider(self, record: PlanRecord) -> None:
        # With nothing to return yet, going on is better than failing on time.
        if self.candidates and time.monotonic() > self.deadline:
            raise Unsupported(f"the budget of {self.report.budget:g} s was spent")
        engine: Engine
        if record.name == NATIVE:
            if self.native is None:
                raise Unsupported(self.model.absence)
            engine, verdict, right = self.native, self.checks.their_verdict, True
        else:
            self.say(f"{record.name}: compiling")
            began = time.monotonic()
            engine = self._compiled(record) if record.name == COMPILED else self._vectorised()
            record.compile_seconds = time.monotonic() - began
            self.say(f"{record.name}: verifying")
            verdict = self.checks.verdict(engine)
            right = verdict.ok
        if math.isfinite(verdict.error):
            record.error, record.eager_error = verdict.error, verdict.eager_error
        for region in record.regions:
            region.verified = right
        if not right:
            record.status, record.reason = "rejected", str(verdict)
            return
        record.status, record.verified = "ok", True
        kind = Classifier if self.model.classes else Predictor
        self.candidates[record.name] = kind(self.model, engine, self.report)

    def _compiled(self, record: PlanRecord) -> Engine:
        tensor, forest = self.call.rows.tensor, self.model.forest
        card = kernel.Card(tensor.device if tensor is not None and tensor.is_cuda else None)
        engine = Compiled(forest, card)
        tried = engine.tune(self.call, self.deadline)
        self.device, self.report.device = card.device, devices.describe(card.device).name
        trees, schedule = forest.within(self.call.span), str(engine.shape)
        if not engine.is_resident(self.call):
            schedule += f", X sent in chunks of {engine.chunk_bytes / 2**20:g} MiB"
        times = "\n  ".join(f"{milliseconds(ms)} ms: {name}" for name, ms in tried.items())
        why = (
            f"{len(trees):,} trees of depth up to {max([0, *(tree.depth for tree in trees)])}, "
            f"on {len(forest.used):,} of {forest.features:,} features"
        )
        kernels = [KernelRecord("walk", "cuda", times, schedule, source=kernel.source())]
        record.regions = [RegionRecord("forest", why, kernels=kernels)]
        return engine

    def _vectorised(self) -> Engine:
        engine, rows = Vectorised(self.model.forest), self.call.rows
        engine.tables(self.call.span)
        count = _TRIAL_ROWS * torch.get_num_threads()
        if not self.candidates or rows.count <= 2 * count:
            return engine
        trial = Call(dataclasses.replace(rows, count=count), self.call.span)
        ms = time_once(lambda: engine.run(trial), self.device)[1] * rows.count / count
        if ms > _HOPELESS_MS:
            rival = functools.partial(list(self.candidates.values())[-1], self.X)
            if ms > _HOPELESS_RATIO * time_once(rival, self.device)[1]:
                raise Unsupported(f"it is projected, from {count:,} rows, to take {ms / 1e3:.1f} s")
        return engine

    def _time(self) -> None:
        if not (calls := {n: functools.partial(it, self.X) for n, it in self.candidates.items()}):
            return
        self.say(f"timing {', '.join(calls)}")
        theirs = self.checks.their_ms / 1e3 if NATIVE in calls else 0.0
        plan_times.fill_in(self.report, calls, self.device, theirs)
