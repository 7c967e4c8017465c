"""The search: build each plan, verify it, time those that pass, and keep the fastest."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.analysis import cores
from warpsmith.base.errors import InputError, VerificationError
from warpsmith.measure import devices, memory, state
from warpsmith.measure.timing import Timing, time_interleaved
from warpsmith.measure.verify import Verdict
from warpsmith.planner import capturing, module, plans
from warpsmith.planner.checks import Checks, RegionCall, recorded_regions
from warpsmith.planner.example import Example, name_of
from warpsmith.planner.plans import EAGER, Plan
from warpsmith.planner.split import split_time
from warpsmith.programs.request import one_line
from warpsmith.report.optimize import OptimizeReport, PlanRecord, Status

_MOST_TUNING_SECONDS = 10.0  # for one kernel
_KERNELS_TO_TUNE = 20  # what is left of the budget is shared as if among so many
_TIMING_SECONDS = 0.3  # for one plan, unless its calls are slow
_SETTLING_COMPILES = 3
_SETTLING_CALLS = 3  # one to warm up, one to capture, and one where a first call sets things up
# Below this share of a call, the host stays far ahead, and kernels are too long for gaps to count.
_LEAST_HOST_SHARE = 0.4
_CROWDED_SHARE = 0.25  # of the timing, spent waiting for a core


class NoPlanError(VerificationError):
    """No plan was both verified and timed. `report` says why."""

    def __init__(self, report: OptimizeReport) -> None:
        reasons = "; ".join(f"{plan.name}: {plan.reason}" for plan in report.plans)
        super().__init__(f"no plan for {report.program} was verified and timed ({reasons})")
        self.report = report


def optimize(
    program: Any,
    inputs: Any,
    budget: float,
    progress: Callable[[str], None],
    names: Sequence[str] | None,
    training: bool,
    add_graphs: bool,
) -> module.Optimized:
    """With `add_graphs`, a plan that leaves the GPU waiting is also tried as CUDA graphs."""
    if training and torch.is_inference_mode_enabled():
        raise InputError("training=True needs autograd, which torch.inference_mode() switches off")
    model = module.as_module(program)
    with state.random_state_kept(), torch.no_grad():
        return _Search(model, inputs, budget, progress, names, training).run(add_graphs)


@dataclass
class _Candidate:
    plan: Plan
    view: module.Optimized
    record: PlanRecord


class _Dropped(Exception):
    """Ends one plan, noting why in its record, and lets the others go on."""

    def __init__(self, record: PlanRecord, status: Status, reason: str) -> None:
        record.status, record.reason, record.verified = status, reason, False
        self.name = record.name


class _Search:
    def __init__(
        self,
        model: torch.nn.Module,
        inputs: Any,
        budget: float,
        say: Callable[[str], None],
        names: Sequence[str] | None,
        training: bool,
    ) -> None:
        self.start, self.model, self.budget, self.say = time.monotonic(), model, budget, say
        plans.select(names, torch.device("cpu"))  # a wrong name is refused before any work
        say("running the example in plain PyTorch")
        self.example = example = Example.examine(module.original(model), inputs, training)
        self.checks = Checks(example, budget)
        self.report = OptimizeReport(
            name_of(example.program),
            devices.describe(example.device).name,
            None,
            [PlanRecord(name) for name in plans.select(names, example.device)],
            budget=budget,
            notes=list(self.checks.notes),
            training=training,
        )
        self.candidates: dict[str, _Candidate] = {}
        if module.is_training(model) and not training:
            self._note(
                "The model is in train mode: the plan serves only calls under no_grad(). "
                "To train with it, pass training=True."
            )
        elif training and not model.training and not isinstance(model, module.Function):
            self._note("The model is in eval mode, and was verified and timed in that mode.")

    def run(self, add_graphs: bool) -> module.Optimized:
        report = self.report
        try:
            for record in report.plans:  # which grows on the way
                self._consider(record)
                if add_graphs and record.verified and record.name in plans.COMPILERS:
                    self._add_launch_plans(self.candidates[record.name])
            with cores.watch() as use:
                self._time()
            self._note_crowding(use.waiting_share or 0.0)
            if not self.candidates:
                raise NoPlanError(report)
            best = min(self.candidates.values(), key=lambda each: each.record.ms or 0.0)
            self._profile(best)
            report.chosen = best.plan.name
            if best.plan.captured:
                best.plan.captured.hurry = False
            return self.candidates.pop(report.chosen).view
        finally:
            for name in list(self.candidates):
                self._discard(name)
            report.seconds = time.monotonic() - self.start

    @property
    def remaining(self) -> float:
        """Seconds for building plans, once timing those already built is allowed for."""
        timing = (3 * (self.example.eager_seconds or 0.0) + _TIMING_SECONDS) * len(self.candidates)
        return self.budget - (time.monotonic() - self.start) - timing

    def _consider(self, record: PlanRecord) -> None:
        # Eager alone is what the caller had already, so one other plan is seen through.
        if self.candidates.keys() - {EAGER} and self.remaining <= 0:
            record.reason = f"the budget of {self.budget:g} s was spent"
            return
        plan, sibling = self._plan(record.name)
        candidate = _Candidate(plan, module.wrap(self.model, plan, self.report), record)
        self.candidates[record.name] = candidate
        try:
            if plan.captured:
                self._verify_captured(candidate, sibling)
            elif record.name != EAGER:
                self._verify(candidate, self._build(candidate))
            elif self.example.eager_seconds is None:
                raise _Dropped(record, "out of memory", "it ran out of memory")
            record.status, record.verified = "ok", True
        except _Dropped:
            self.say(f"{record.name}: {record.reason}")
        if not record.verified:
            self._discard(record.name)

    def _plan(self, name: str) -> tuple[Plan, PlanRecord | None]:
        """With the record of a verified plan whose compiled code it shares, if there is one."""
        for other in self.candidates.values():
            shared = plans.compiler_of(other.plan.name) == plans.compiler_of(name)
            if shared and EAGER not in (name, other.plan.name):
                return other.plan.sibling(name), other.record
        tuning = min(_MOST_TUNING_SECONDS, max(self.remaining, 0.0) / _KERNELS_TO_TUNE)
        return Plan(name, tuning), None

    def _add_launch_plans(self, candidate: _Candidate) -> None:
        """Where a plan leaves the GPU waiting for the host, its CUDA graphs are worth a try."""
        record, records = candidate.record, self.report.plans
        if self.example.device.type != capturing.DEVICE_TYPE:
            return
        if not self._waits(candidate):
            self._note("No CUDA graph is tried for a plan that keeps the GPU busy as it is.")
            return
        # Eager's kernels are the least likely to win, so their graphs come last.
        at = len(records) if record.name == EAGER else records.index(record) + 1
        records[at:at] = [PlanRecord(record.name + launch) for launch in plans.LAUNCHES]

    def _waits(self, candidate: _Candidate) -> bool:
        """Whether the GPU waits for the host. A call that fails here is reported when timed."""
        record = candidate.record
        if record.host_share is None:
            with contextlib.suppress(RuntimeError), state.preserved(self.example.program):
                record.host_share = self.example.host_share(candidate.view)
        return (record.host_share or 0.0) >= _LEAST_HOST_SHARE

    def _verify_captured(self, candidate: _Candidate, sibling: PlanRecord | None) -> None:
        """It is the replays that are verified, so each shape is captured as soon as it can be."""
        record, graphs = candidate.record, candidate.plan.captured
        assert graphs is not None
        if self.example.device.type != capturing.DEVICE_TYPE:
            raise _Dropped(record, "skipped", "CUDA graphs need a GPU")
        graphs.hurry = True
        calls = self._build(candidate)
        if sibling:  # its regions were verified as that plan's
            calls, record.regions = [], sibling.regions
            record.compile_seconds = sibling.compile_seconds
        record.compile_seconds = (record.compile_seconds or 0.0) + self._settle(candidate)
        if not record.captures:
            reasons = "; ".join(record.uncaptured) or "no call was like the one before"
            raise _Dropped(record, "skipped", f"nothing could be captured: {reasons}")
        if graphs.branch and all(each.streams == 1 for each in record.captures):
            single = plans.compiler_of(record.name) + plans.GRAPH
            if single in self.candidates:
                reason = record.captures[0].one_stream_reason
                raise _Dropped(record, "skipped", f"it would be {single} again: {reason}")
        replayed = graphs.replayed
        self._verify(candidate, calls)
        if graphs.replayed == replayed:
            raise _Dropped(record, "unverified", "no call of the check was replayed")
        self._settle(candidate)  # the check's inputs lay elsewhere

    def _settle(self, candidate: _Candidate) -> float:
        """Seconds of the calls after which the example is replayed."""
        plan, record = candidate.plan, candidate.record
        assert plan.captured is not None
        self.say(f"{record.name}: capturing")
        try:
            with state.preserved(self.example.program):
                call = self.example.repeatable(candidate.view)
                seconds = sum(self.example.seconds(call) for _ in range(_SETTLING_CALLS))
        except Exception as error:
            raise _failure(record, error) from None
        record.captures, record.uncaptured = plan.captures(), list(plan.captured.reasons)
        return seconds

    def _build(self, candidate: _Candidate) -> list[RegionCall]:
        """Compile by running the example once. Gives the calls of regions that were seen."""
        plan, record = candidate.plan, candidate.record
        self.say(f"{record.name}: compiling")
        try:
            with state.preserved(self.example.program), recorded_regions() as calls:
                call = self.example.repeatable(candidate.view)
                record.compile_seconds = self.example.seconds(call)
        except Exception as error:
            raise _failure(record, error) from None
        record.graphs, record.direct = plan.graphs, plan.direct
        record.regions, record.left = plan.regions(), plan.left()
        if not plan.graphs:
            raise _Dropped(record, "failed", "Dynamo captured no graph")
        return calls

    def _verify(self, candidate: _Candidate, calls: list[RegionCall]) -> None:
        record, total = candidate.record, len(calls)
        regions = {region.name: region for region in record.regions}
        if as_whole := self.checks.whole_suffices(record, calls):
            calls.clear()
        while calls:
            region, args = calls.pop(0)  # each copy is freed as soon as it has served
            if (entry := regions.get(region.name)) is None:
                continue  # the model's own use of warpsmith, and so part of the reference
            self.say(f"{record.name}: verifying region {total - len(calls)} of {total}")
            verdict = _attempt(record, self.checks.region, region, args)
            entry.verified = verdict.ok
            if verdict.notes or not verdict:
                entry.reason = str(verdict)
            _require(verdict, record, f"region {region.name}: ")
        self.say(f"{record.name}: verifying the whole")
        verdict = _attempt(record, self.checks.whole, candidate.view)
        if as_whole:
            (entry,) = record.regions
            entry.verified, entry.reason = verdict.ok, "checked as the whole program, which it is"
        if math.isfinite(verdict.error):
            record.error, record.eager_error = verdict.error, verdict.eager_error
        _require(verdict, record, "")
        for note in verdict.notes:
            self._note(f"Verification: {note}.")

    def _time(self) -> None:
        timings: dict[str, Timing] = {}
        while self.candidates and not timings:
            self.say(f"timing {', '.join(self.candidates)}")
            count = len(self.candidates)
            slow = min(7 * count * (self.example.eager_seconds or 0.0), self.budget / 10)
            try:
                with state.preserved(self.example.program):
                    timings = time_interleaved(
                        {name: self._timed(each) for name, each in self.candidates.items()},
                        self.example.device,
                        seconds=max(_TIMING_SECONDS * count, slow),
                    )
            except _Dropped as dropped:
                self._discard(dropped.name)
        for name, timing in timings.items():
            record = self.candidates[name].record
            if timing.out_of_memory:
                record.status, record.reason = "out of memory", "it ran out of memory when timed"
                self._discard(name)
            else:
                record.ms, record.peak_bytes = timing.ms, timing.peak_bytes
                if record.peak_bytes is not None:
                    record.peak_bytes += sum(each.bytes for each in record.captures)
                record.spread = timing.spread if len(timing.samples) > 1 else None

    def _note_crowding(self, waiting: float) -> None:
        """Threads that wait for each other suffer most in a plan of many small operations."""
        if waiting > _CROWDED_SHARE and len(self.candidates) > 1:
            self._note(
                f"Other work held the cores for {waiting:.0%} of the timing. On a quiet machine "
                "another plan may win."
            )

    def _timed(self, candidate: _Candidate) -> Callable[[], None]:
        call, plan = self.example.repeatable(candidate.view), candidate.plan
        graphs, compiles = plan.graphs, 0

        def timed() -> None:
            nonlocal graphs, compiles
            try:
                call()
            except Exception as error:
                if memory.is_out_of_memory(error):
                    raise
                raise _failure(candidate.record, error) from None
            if plan.graphs != graphs:
                graphs, compiles = plan.graphs, compiles + 1
                if compiles >= _SETTLING_COMPILES:
                    reason = "it compiles again on every call, as a Python value keeps changing"
                    raise _Dropped(candidate.record, "failed", reason)

        return timed

    def _profile(self, best: _Candidate) -> None:
        if self.example.device.type == "cuda" and (best.record.captures or self._waits(best)):
            self._note("The time is not split: the profiler would slow down every later launch.")
            return
        try:
            with state.preserved(self.example.program):
                call = self.example.repeatable(best.view)
                self.report.split = split_time(call, self.example.device)
        except RuntimeError as error:  # such as a driver that forbids tracing
            self._note(f"The time could not be split: {one_line(error)}")

    def _discard(self, name: str) -> None:
        candidate = self.candidates.pop(name)
        candidate.plan.close()
        if candidate.record.status in ("out of memory", "unverified"):
            memory.release()

    def _note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)


def _failure(record: PlanRecord, error: Exception) -> _Dropped:
    if memory.is_out_of_memory(error):
        return _Dropped(record, "out of memory", "it ran out of memory")
    return _Dropped(record, "failed", one_line(error))


def _attempt(record: PlanRecord, check: Callable[..., Verdict], *args: Any) -> Verdict:
    try:
        return check(*args)
    except Exception as error:
        fits = not memory.is_out_of_memory(error)
        reason = one_line(error) if fits else "the reference does not fit in memory"
        raise _Dropped(record, "unverified", f"it could not be checked: {reason}") from None


def _require(verdict: Verdict, record: PlanRecord, subject: str) -> None:
    if not verdict:
        status: Status = "unverified" if verdict.out_of_memory else "rejected"
        raise _Dropped(record, status, f"{subject}{verdict}")
