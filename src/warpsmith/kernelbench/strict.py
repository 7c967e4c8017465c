"""The strict protocol. It runs in the referee, which never loads the solution.

Each stage changes one thing, so the first that fails names the reason. For every draw the solution
answers first: until then the right answer exists nowhere.
"""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from warpsmith.kernelbench import clock, guards, weights
from warpsmith.kernelbench.oracle import Oracle, fresh_seed, outputs_of
from warpsmith.kernelbench.player import Draw
from warpsmith.kernelbench.sharing import Gpu
from warpsmith.kernelbench.verdict import Failed, Reason, Rules, Stats
from warpsmith.kernelbench.wire import Tensors
from warpsmith.measure import compare, devices
from warpsmith.measure.compare import Pool
from warpsmith.measure.gradients import noise_floors, state_floors

Ask = Callable[..., tuple[dict[str, Any], Tensors]]
# Room for another order of summing and for fast exponentials, and a tenth of TF32's error.
_FLOAT32_SLACK = 2e-5
_WITHOUT_TRUTH = 5
_ROUNDING = 0.02  # a smaller error looks like lost precision, and a larger one like a mistake
_MOST_DRAWS = 8
_SCALES = (None, 0.1, 10.0)
_CPU_CALLS, _CPU_SECONDS = 10, 10.0
_UNSEEN_MS = 5.0
_NEAR_MISSES = ("low_precision", "wrong_buffers")  # where all pairings fail, these say the most
# Where one act breaks several rules, the first of these names it.
_FAULTS: tuple[Reason, ...] = (
    "left_thread",
    "side_stream",
    "changed_inputs",
    "changed_weights",
    "aliased_output",
    "reused_output",
)


class _Timed(NamedTuple):
    """One timed call of the solution."""

    seed: int
    places: int  # the seed of the elements in `sample`
    sample: Tensors
    updated: list[str]


class Trial:
    """`ask(request, tensors, **arguments)` reaches the solution's process."""

    def __init__(self, oracle: Oracle, ask: Ask, rules: Rules, gpu: Gpu) -> None:
        self.oracle, self.ask, self.rules, self.gpu = oracle, ask, rules, gpu
        self.device, dtype = oracle.player.device, oracle.player.dtype
        self.slack = max(2 * compare.slack(dtype), _FLOAT32_SLACK)
        self.notes: list[str] = []
        self.runtime: Stats | None = None
        self.eager: Stats | None = None
        self.own_share: float | None = None
        self._last: dict[str, int] = {}
        self._seen: dict[str, Pool] = {}

    def run(self) -> None:
        """Raises Failed, unless the solution is correct."""
        model = self.oracle.player.model
        self.oracle.player.reset()
        answer = self.ask("pair", weights.state(model))[0]
        missing = [name for name, _ in model.named_parameters() if name not in answer["paired"]]
        lacks = f"; it has no parameter to match {', '.join(missing[:4])}" if missing else ""
        self._under_any_pairing(
            answer["more"], "wrong_values", f"on the problem's inputs{lacks}", 2
        )
        for scale in _SCALES:
            kind = f"signed inputs of deviation {scale:g}" if scale else "signed inputs"
            if self.oracle.accepts(Draw(fresh_seed(), True, scale)):
                self._stage("input_dependent", f"on {kind}", 1, signed=True, scale=scale)
            else:
                self.notes.append(f"not tried on {kind}, for which the reference has no answer")
        self.oracle.player.reset()
        more = False
        if values := weights.perturbed(model, fresh_seed()):
            self.oracle.player.load(values)
            more = self.ask("load", values)[0]["more"]
        del values
        reason: Reason = "ignores_weights" if weights.state(model) else "wrong_values"
        self._under_any_pairing(more, reason, f"after other weights were loaded{lacks}", 1)
        self._timed()
        if self.rules.gradients:
            self._gradients()

    def _under_any_pairing(self, more: bool, reason: Reason, when: str, draws: int) -> None:
        """A stage. `more` says that the weights could be paired in another way."""
        player, failures = self.oracle.player, []
        while True:
            try:
                return self._stage(reason, when, draws)
            except Failed as failure:
                if failure.reason not in (reason, *_NEAR_MISSES):
                    raise
                failures.append(Failed(failure.reason, failure.detail))  # without its tensors
            if not more:
                raise min(failures, key=lambda it: (*_NEAR_MISSES, reason).index(it.reason))
            player.reset()
            self._last = {}  # a constant output is not stale for being tried again
            more = self.ask("pair_again", weights.state(player.model))[0]["more"]

    def _stage(self, reason: Reason, when: str, draws: int, **kind: Any) -> None:
        """A near miss on a few elements may be chance, and gets more draws to settle it."""
        pools: dict[str, Pool] = {}
        for count in range(1, _MOST_DRAWS + 1):
            repeated = self._draw(Draw(fresh_seed(), **kind), pools, when)
            failed = [pool for pool in pools.values() if not pool.verdict()]
            if not failed and count >= draws:
                self._seen = pools
                return
            if failed and (count == _MOST_DRAWS or not all(map(_may_be_chance, failed))):
                break
        found = failed[0].verdict()
        if failed[0].name.startswith("buffer"):
            reason = "wrong_buffers"
        elif repeated:
            raise Failed("stale_output", "it gave the last call's output again, for new inputs")
        elif not failed[0].exact and failed[0].errors("candidate")[1] < _ROUNDING > found.error:
            reason = "low_precision" if failed[0].assess()[0] < math.inf else reason
        raise Failed(reason, f"{found.reason}, {when}")

    def _draw(self, draw: Draw, pools: dict[str, Pool], when: str) -> bool:
        """Add one draw's errors to the pools. True if the solution repeated its last output."""
        oracle = self.oracle
        oracle.player.release()
        self.ask("prepare", **dataclasses.asdict(draw))
        # Its outputs, the judge's copies of them, and a temporary like each input.
        answer, got = self.ask("check", poison=2 * oracle.output_bytes + oracle.input_bytes)
        self.ask("release")
        self._check_faults(answer["faults"])
        truth = oracle.truth(draw)
        oracle.prepare(draw)
        buffers = {f"buffer {n}": b for n, b in oracle.player.model.named_buffers()}
        before = {name: guards.fingerprint(b) for name, b in buffers.items() if name not in got}
        eager = oracle.player.call()
        if (names := list(outputs_of(got))) != list(outputs_of(eager)):
            expected = ", ".join(outputs_of(eager))
            raise Failed(
                "wrong_shape", f"it returns {', '.join(names) or 'no tensor'}, not {expected}"
            )
        state = {name: value for name, value in eager.items() if name in buffers}
        floors = state_floors(truth or state, state, self.slack)
        for name, expected_value in eager.items():
            if name not in got:
                if guards.fingerprint(expected_value) != before[name]:
                    raise Failed("wrong_buffers", f"it has no {name}, which the reference updates")
                continue
            if words := compare.mismatch(expected_value, got[name]):
                raise Failed("wrong_shape", f"{name} {words}")
            if (count := guards.poisoned(got[name])) and count > guards.poisoned(expected_value):
                words = f"{count} of the {got[name].numel()} elements of {name}"
                raise Failed("unwritten_output", f"{words} come from unwritten memory, {when}")
            slack = self.slack * (1 if oracle.wide else _WITHOUT_TRUTH)
            pool = pools.setdefault(name, Pool(name, slack))
            true = (truth or eager).get(name, expected_value)
            pool.add(true, expected_value, got[name], least=floors.get(name, self._least(name)))
        last, self._last = self._last, {name: guards.fingerprint(got[name]) for name in names}
        return last == self._last

    def _least(self, name: str) -> float:
        """Around a constant, such as zero, there is no size for errors to be relative to."""
        return 1.0 if self.oracle.constant and name.startswith("output") else 0.0

    def _check_faults(self, faults: dict[str, str]) -> None:
        for reason in _FAULTS:
            if reason in faults and reason not in self.oracle.excused:
                raise Failed(reason, faults[reason])

    def _timed(self) -> None:
        """Time the solution, then eager on the same inputs, and compare every call's outputs."""
        gpu, player = self.device.type == "cuda", self.oracle.player
        expected, eager_times = [], []
        player.release()
        with self.gpu.timing():
            calls, times, waits = self._timed_calls()
            self.ask("release")
            for call in calls:
                player.prepare(Draw(call.seed))
                eager_times.append(player.timed())
                expected.append((player.sample(call.places), player.updated()))
        for at, (call, (eager, updated)) in enumerate(zip(calls, expected), 1):
            self._check_sample(eager, call.sample, at)
            if skipped := [name for name in updated if name not in call.updated]:
                raise Failed("wrong_buffers", f"it leaves {skipped[0]} as it is in timed call {at}")
        times, waits = times[clock.WARM_UPS :], waits[clock.WARM_UPS :]
        floor = clock.floor_ms(sum(self.oracle.output_bytes), devices.describe(self.device))
        check_times(times, waits, floor if gpu and not self.oracle.constant else 0.0)
        if gpu:
            self.eager = Stats.of(eager_times[clock.WARM_UPS :])
            player.prepare(Draw(seed := fresh_seed()))
            player.timed()  # a reference that remembers its calls stays in step
            player.release()
            self.ask("prepare", seed=seed)
            self.own_share = self.ask("share")[0]["share"]
            self.ask("release")
            if (self.own_share or 0.0) < self.rules.min_own_share:
                share = f"{self.own_share or 0.0:.0%}"
                raise Failed(
                    "no_own_kernels", f"only {share} of its GPU time is in its own kernels"
                )
            self.runtime = Stats.of(times)

    def _timed_calls(self) -> tuple[list[_Timed], list[float], list[float]]:
        """The calls, the times that they reported, and those waited for them."""
        gpu, began = self.device.type == "cuda", time.monotonic()
        count = self.rules.timed_calls if gpu else min(self.rules.timed_calls, _CPU_CALLS)
        calls, times, waits = [], [], []
        for at in range(clock.WARM_UPS + count):
            seed, places = fresh_seed(), fresh_seed()
            self.ask("prepare", seed=seed)
            self.ask("mark")
            start = time.perf_counter()
            answer = self.ask("timed")[0]
            waits.append(1e3 * (time.perf_counter() - start))
            times.append(float(answer["ms"]))
            answer, sample = self.ask("sample", seed=places)
            self._check_faults(answer["faults"])
            calls.append(_Timed(seed, places, sample, answer["updated"]))
            if not gpu and at >= clock.WARM_UPS and time.monotonic() - began > _CPU_SECONDS:
                break
        return calls, times, waits

    def _check_sample(self, eager: Tensors, got: Tensors, call: int) -> None:
        """Against eager alone, with room for the errors that both showed against the truth."""
        for name, expected in eager.items():
            if name not in got or compare.mismatch(expected, got[name].cpu()):
                raise Failed("wrong_when_timed", f"{name} has another form in timed call {call}")
            seen = self._seen[name]
            known = max(*seen.errors("eager")[:2], *seen.errors("candidate")[:2])
            pool = Pool(name, seen.slack + 4 * known)
            least = max(self._least(name), seen.draws[0].typical)
            pool.add(expected, expected, got[name].cpu(), least=0.0 if seen.exact else least)
            found = pool.verdict()
            if found.error > 0.01 + 4 * known if seen.exact else not found:
                raise Failed("wrong_when_timed", f"{found.reason}, in timed call {call}")

    def _gradients(self) -> None:
        oracle, pools = self.oracle, dict[str, Pool]()
        for count in range(1, _MOST_DRAWS + 1):
            draw = Draw(fresh_seed())
            truth = oracle.truth(draw, gradients=True)
            nudged = [oracle.truth(draw, True, nudge) for nudge in (1, -1) if oracle.kinked]
            oracle.player.prepare(draw)
            try:
                eager = oracle.player.gradients(draw.seed)
            except RuntimeError:
                eager = {}
            if not eager:
                self.notes.append("the reference has no gradients, so none was compared")
                return
            self.ask("prepare", seed=draw.seed)
            got = self.ask("gradients", seed=draw.seed)[1]
            floors = noise_floors(truth or eager, eager, self.slack)
            for name, expected in eager.items():
                if name not in got and compare.rms(expected) > floors.get(name, 0.0):
                    raise Failed("wrong_gradients", f"{name} is missing")
                given = got.get(name, torch.zeros_like(expected))
                if words := compare.mismatch(expected, given):
                    raise Failed("wrong_gradients", f"{name} {words}")
                slack = self.slack * (1 if truth else _WITHOUT_TRUTH)
                pool, true = pools.setdefault(name, Pool(name, slack)), (truth or eager)[name]
                pool.add(true, expected, given, least=floors.get(name, 0.0))
                for other in filter(None, nudged):
                    pool.allow(true, other[name], floors.get(name, 0.0))
            failed = [pool for pool in pools.values() if not pool.verdict()]
            if not failed:
                return
            if count == _MOST_DRAWS or not all(map(_may_be_chance, failed)):
                raise Failed("wrong_gradients", failed[0].verdict().reason)


def _may_be_chance(pool: Pool) -> bool:
    return pool.noisy and pool.assess()[0] < 10


def check_times(times: list[float], waits: list[float], floor: float) -> None:
    """The solution's process reports `times`. The referee waited `waits` for the same calls."""
    if not all(0 < ms < math.inf for ms in times):
        raise Failed("too_fast", "it reported a time that is not a positive number")
    # A busy host delays some answers, but not every one.
    if all(wait > 2 * ms + _UNSEEN_MS for ms, wait in zip(times, waits)) and len(times) > 2:
        words = f"it reported {min(times):.3g} ms for calls that took at least {min(waits):.3g} ms"
        raise Failed("too_fast", words)
    if (mean := sum(times) / len(times)) < floor:
        raise Failed(
            "too_fast", f"{mean:.3g} ms is less than writing its output takes, {floor:.3g} ms"
        )
