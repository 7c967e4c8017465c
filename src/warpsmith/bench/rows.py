"""The work of one row: building its contenders, checking them, and timing them in turns."""

import contextlib
import functools
import re
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.bench import generating, lengths, peers
from warpsmith.bench.contests import CONTESTS, Contest
from warpsmith.bench.peers import Function
from warpsmith.bench.records import OURS, TRAIN, Entry, Point, Row, Settings
from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.kernel import Kernel
from warpsmith.compiler.steps import KernelInfo
from warpsmith.measure import chance, gradients, memory, state, trees, turns
from warpsmith.measure.timing import time_interleaved
from warpsmith.measure.verify import Verdict, Verifier
from warpsmith.planner import plans, search
from warpsmith.planner.split import split_time
from warpsmith.programs import examples, loader
from warpsmith.programs.models import MODELS
from warpsmith.programs.request import Request, one_line
from warpsmith.programs.workloads import WORKLOADS
from warpsmith.report.optimize import KernelRecord

Case = str | Point  # a built-in example, or a point of the study of lengths
Say = Callable[[str], None]
CHECK = "check"  # the last part of a row's preparation; the others are its contenders
_FROM_PYTORCH = "warpsmith from PyTorch"
# Workloads that have a gradient, under the names of their rows in training.
TRAINED = {name + TRAIN: name for name in WORKLOADS if name != "nearest_centroid"}
# They go through `optimize`, as whole models do, and their peers include CUDA graphs.
LAUNCH_BOUND = ("small_op_chain", "lstm_steps", "shallow_net_train", "bert_b1_s128", "resnet18_b1")
WHOLE_MODELS = (*MODELS, *generating.ROWS)
_NO_ROOM = re.compile("out of memory|does not fit in memory")
_MODEL_BUDGET = 3600.0  # so that no plan is skipped


@dataclass(frozen=True)
class Problem:
    model: Function
    inputs: Any
    kernel: Kernel | None
    device: torch.device
    training: bool = False
    contest: Contest | None = None
    generation: generating.Generation | None = None

    @staticmethod
    def load(case: Case, settings: Settings) -> "Problem":
        device = torch.device(settings.device)
        if device.index is not None:
            torch.cuda.set_device(device)
        if isinstance(case, Point):
            return Problem(WORKLOADS[case.workload][0], lengths.inputs(case, device), None, device)
        if case in CONTESTS:
            torch.manual_seed(0)
            contest = CONTESTS[case][0](Request(device, small=settings.small))
            return Problem(contest.model, contest.inputs, None, device, contest=contest)
        example = (TRAINED | generating.ROWS).get(case, case)
        loaded = loader.load(example, Request(device, small=settings.small))
        if case in generating.ROWS:
            assert isinstance(loaded.inputs, dict)
            steps = generating.Generation(loaded.model, loaded.inputs["input_ids"], settings.small)
            return Problem(loaded.model, loaded.inputs, None, device, generation=steps)
        if case == examples.MATH:  # held to the PyTorch spelling, not to its own reference
            assert isinstance(loaded.inputs, dict)
            inputs = tuple(loaded.inputs.values())
            return Problem(WORKLOADS["causal"][0], inputs, loaded.kernel, device)
        if case in TRAINED:
            marked = gradients.marked(loaded.inputs, gradients.float_inputs(loaded.inputs))
            return Problem(loaded.model, marked, None, device, training=True)
        return Problem(loaded.model, loaded.inputs, None, device, case.endswith(TRAIN))

    @property
    def is_model(self) -> bool:
        return isinstance(self.model, torch.nn.Module)

    def verifier(self, draws: int | None = None) -> Verifier:
        wanted = gradients.marked_inputs(self.inputs) if self.training else None
        return Verifier(self.model, self.inputs, differentiated=wanted, draws=draws)

    def bind(self, function: Function) -> Callable[[], object]:
        if self.training:
            return gradients.step(function, self.inputs, gradients.parameters(self.model))
        if isinstance(self.inputs, dict):
            return functools.partial(function, **self.inputs)
        return functools.partial(function, *self.inputs)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def seconds(self, function: Function) -> float:
        self.wait()
        start = time.perf_counter()
        self.bind(function)()
        self.wait()
        return time.perf_counter() - start


def empty_row(case: Case) -> Row:
    return Row(case.name, case) if isinstance(case, Point) else Row(case)


def workload_of(case: Case) -> str:
    """The name that says what peers there are."""
    if isinstance(case, Point):
        return case.workload
    case = TRAINED.get(case, case)
    return "causal" if case in (examples.MATH, "causal_f32") else case


def peers_of(case: Case, settings: Settings) -> list[str]:
    if case in CONTESTS:
        return list(CONTESTS[case][1])
    if case in generating.ROWS:
        return list(generating.PEERS)
    device = torch.device(settings.device)
    usual = peers.defaults(device, isinstance(case, Point))
    if case in LAUNCH_BOUND and device.type == "cuda":
        usual += peers.GRAPHS[: 1 if case in TRAINED else 2]
    return [peer for peer in settings.peers or usual if peers.applies(peer, workload_of(case))]


class Match:
    """`prepare` may run beside other processes' work; `measure` needs a quiet machine.

    `dropped` gives the reason for each peer that must not be tried.
    """

    def __init__(
        self, case: Case, settings: Settings, say: Say, dropped: Mapping[str, str] | None = None
    ) -> None:
        self.case, self.settings, self.say = case, settings, say
        self.problem = Problem.load(case, settings)
        self.row = empty_row(case)
        weights = state.owned_tensors(self.problem.model).values() if self.problem.is_model else ()
        self.row.weight_bytes = sum({id(tensor): tensor.nbytes for tensor in weights}.values())
        ours = [OURS, _FROM_PYTORCH] if self.problem.kernel else [OURS]
        self.entries = {name: Entry(name, is_peer=False) for name in ours}
        for peer in peers_of(case, settings):
            self.entries[peer] = Entry(peer, failure=(dropped or {}).get(peer))
        others = [entry.name for entry in self.entries.values() if entry.is_peer]
        self.pending = [OURS, *(peer for peer in others if not self.entries[peer].failure), CHECK]
        self.functions: dict[str, Function] = {}
        self.graph_bytes = 0  # that our plan holds between calls

    @torch.no_grad()
    def prepare(self, part: str) -> None:
        """Make a contender's first call, or check them all. No part is done twice."""
        if part not in self.pending:
            return
        for earlier in self.pending[:-1] if part == CHECK else ():
            self.prepare(earlier)
        self.pending.remove(part)
        start = time.perf_counter()
        with turns.held():
            if part == OURS:
                self._ours()
            elif part != CHECK:
                self._peer(part)
            elif self.settings.verify:
                self._check()
        self.row.seconds += time.perf_counter() - start

    @torch.no_grad()
    def measure(self, crowded: bool = False) -> Row:
        """`crowded` says that other processes were in mid-step while this row was prepared."""
        self.prepare(CHECK)
        if crowded and self.problem.training:
            self._prepare_again()
        row, start = self.row, time.perf_counter()
        with turns.held():
            self._time()
        row.entries = list(self.entries.values())
        ours = self.entries[OURS].ms
        for entry in row.entries[1:]:
            entry.speedup = entry.ms / ours if entry.ms and ours else None
        # A peer that disagrees still counts: leaving it out would flatter warpsmith.
        if timed := [entry for entry in row.entries if entry.is_peer and entry.ms]:
            fastest = min(timed, key=lambda entry: entry.ms or 0.0)
            row.fastest_peer, row.speedup = fastest.name, fastest.speedup
        row.seconds += time.perf_counter() - start
        return row

    def _prepare_again(self) -> None:
        """Whatever found too little memory gets another try, now that the others hold none."""
        failed = [e for e in self.entries.values() if e.failure and _NO_ROOM.search(e.failure)]
        for entry in failed:
            entry.failure = None
        self.row.failure = None
        self.pending = [*(entry.name for entry in failed), CHECK]
        self.prepare(CHECK)

    @contextlib.contextmanager
    def _attempt(self, name: str) -> Iterator[Entry]:
        """A contender that fails is noted and dropped."""
        entry = self.entries[name]
        try:
            yield entry
        except peers.NotInstalled as error:
            entry.skipped = str(error)
        except Exception as error:
            entry.failure = "out of memory" if memory.is_out_of_memory(error) else one_line(error)
            self.functions.pop(name, None)
            if not entry.is_peer:
                traceback.print_exc()
        if entry.failure:
            self.problem.wait()  # raises if the failure has broken the device's context
            memory.release()

    def _enter(self, name: str, build: Callable[[], Function]) -> None:
        self.say(f"first call of {name}")
        with self._attempt(name) as entry:
            self.functions[name] = build()
            with turns.held(name not in peers.BUILT_ON_FIRST_CALL):
                entry.first_call_seconds = self.problem.seconds(self.functions[name])
                # A kept cache is compiled for in the second call, and captured in the third.
                for _ in range(2 if self.problem.generation else 0):
                    self.problem.seconds(self.functions[name])

    def _peer(self, peer: str) -> None:
        problem = self.problem
        if self.row.point:
            with self._attempt(peer) as entry:
                entry.skipped = lengths.room_for(peer, self.row.point, problem.device)
            if entry.skipped or entry.failure:
                return
        if (own := problem.contest or problem.generation) and peer in own.peers:
            return self._enter(peer, own.peers[peer])
        arguments = peer, workload_of(self.case), problem.model, problem.inputs
        self._enter(peer, functools.partial(peers.build, *arguments))

    def _ours(self) -> None:
        if contest := self.problem.contest:
            self._enter(OURS, contest.ours)
            self.row.plan = contest.plan() if contest.plan and OURS in self.functions else None
            return
        if self.problem.is_model or self.case in LAUNCH_BOUND:
            return self._optimize()
        function, backend = from_pytorch(self.problem, self.settings)
        if self.problem.kernel:
            math, kernel = from_math(self.problem, self.settings)
            self._enter(OURS, lambda: math)
            self._enter(_FROM_PYTORCH, lambda: function)
            self.row.kernels = list(map(_record, kernel.kernels()))
            return
        self._enter(OURS, lambda: function)
        self.row.kernels = [_record(k) for region in backend.regions for k in region.kernels()]
        self.row.left = plans.left_by(backend)

    def _optimize(self) -> None:
        with self._attempt(OURS) as entry:
            # A single workload counts only with kernels that warpsmith generated.
            problem, names = self.problem, self.settings.plans
            self.functions[OURS] = fast = search.optimize(
                problem.model,
                problem.inputs,
                _MODEL_BUDGET,
                self.say,
                names if problem.is_model else ["warpsmith"],
                problem.training,
                add_graphs=True,
            )
            report = fast.warpsmith_report
            plan = report.plan(report.chosen or "")
            entry.first_call_seconds, entry.verified = plan.compile_seconds, plan.verified
            notes = [
                f"{each.name}: {each.reason or f'verified, {each.ms:.3g} ms'}"
                for each in report.plans
            ]
            running = fast._warpsmith.plan
            if generation := problem.generation:  # `optimize` has seen the prompt alone
                entry.verified = None
                self._enter(OURS, lambda: generation.static(fast))
                if running.captured:
                    notes += [f"not captured: {why}" for why in running.captured.reasons]
            entry.verdict = "; ".join([*notes, *report.notes])
            self.row.plan, self.row.left = plan.name, plan.left
            self.graph_bytes = sum(each.bytes for each in running.captures())
            self.row.kernels = [kernel for region in plan.regions for kernel in region.kernels]

    def _time(self) -> None:
        self.say("timing")
        # A second call that fails must cost one contender, not the row.
        costs = []
        for name in list(self.functions):
            with self._attempt(name):
                costs.append(self.problem.seconds(self.functions[name]))
        names = [name for name in self.entries if name in self.functions]
        if not names:
            return
        # The timer gives a slow call fewer rounds, unless the budget covers seven. In the study,
        # the one peer that is many times slower than the rest makes do with three or more.
        point, least = self.row.point, self.settings.seconds
        cost, least = (statistics.median_high(costs), least / 2) if point else (max(costs), least)
        timings = time_interleaved(
            {name: self.problem.bind(self.functions[name]) for name in names},
            self.problem.device,
            seconds=max(least, min(8 * cost * len(names), 10.0)),
            memory=point is None,
        )
        for name, timing in timings.items():
            entry = self.entries[name]
            if timing.out_of_memory:
                entry.failure = "out of memory"
            else:
                entry.ms, entry.peak_bytes = timing.ms, timing.peak_bytes
                entry.spread = timing.spread if len(timing.samples) > 1 else None
                entry.tflops = point.flops / timing.ms / 1e9 if point else None
        if (ours := self.entries[OURS]).peak_bytes is not None:
            ours.peak_bytes += self.graph_bytes
        if self.case in CONTESTS and self.problem.device.type == "cuda":
            self._note_busy(names)

    def _note_busy(self, names: list[str]) -> None:
        """The resident kernel counts as working only while it has a task."""
        contest, device = self.problem.contest, self.problem.device
        if not contest or not contest.working:
            return
        for name in names:
            entry = self.entries[name]
            if entry.ms and (split := split_time(self.problem.bind(self.functions[name]), device)):
                share = (split.warpsmith_ms + split.inductor_ms + split.vendor_ms) / entry.ms
                entry.busy = min(share, 1.0) * (contest.working() if name == OURS else 1.0)

    def _check(self) -> None:
        """warpsmith's kernels on fresh draws at several scales; all else on the example."""
        problem, point = self.problem, self.row.point

        @functools.cache
        def example() -> Any:
            if point:
                return lengths.Sample(point, problem.inputs)
            return problem.verifier(draws=0)

        def judge(name: str, function: Function) -> Verdict:
            if problem.generation:
                return problem.generation.check(function)
            if name == "reduce-overhead":  # its next call overwrites a result
                function = _copying(function)
            if name != OURS or problem.contest:
                verdict = example().check(function)
                if verdict.random and not verdict and not verdict.out_of_memory:
                    return chance.check_distribution(example(), function)
                return verdict
            if point:
                return example().check_twice(point, function)
            return problem.verifier().check(function, last=True)

        for name, entry in self.entries.items():
            if name == "eager" or entry.verified is not None or name not in self.functions:
                continue
            self.say(f"verifying {name}")
            try:
                verdict = judge(name, self.functions[name])
                entry.verified = None if verdict.out_of_memory else verdict.ok
                entry.verdict = "; ".join(filter(None, [str(verdict), entry.verdict]))
            except Exception as error:
                entry.verdict = f"it could not be checked: {one_line(error)}"
            if name == OURS and entry.verified is None:
                self.row.failure = "warpsmith's result is unverified"
            if not point or entry.verified is None:
                memory.release()
        example.cache_clear()


def _copying(function: Function) -> Function:
    return lambda *args, **named: trees.replaced(function(*args, **named), torch.clone)


def _record(kernel: KernelInfo) -> KernelRecord:
    return KernelRecord(kernel.name, kernel.emitter, kernel.why, kernel.schedule, kernel.fallback)


def from_pytorch(problem: Problem, settings: Settings) -> tuple[Function, Backend]:
    backend = Backend(Options(rest="aten", tune_seconds=settings.tune_seconds))
    return torch.compile(problem.model, backend=backend, dynamic=False), backend


def from_math(problem: Problem, settings: Settings) -> tuple[Function, Kernel]:
    assert problem.kernel
    kernel = Kernel(problem.kernel.formula.text, Options(tune_seconds=settings.tune_seconds))
    return lambda q, k, v: kernel(Q=q, K=k, V=v), kernel
