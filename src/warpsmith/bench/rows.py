"""The work of one row: building its contenders, timing them in turns, and checking them."""

import collections
import contextlib
import functools
import importlib
import os
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith import api
from warpsmith.bench import peers
from warpsmith.bench.peers import Function
from warpsmith.bench.records import OURS, Entry, Row, Settings
from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.kernel import Kernel
from warpsmith.measure import memory
from warpsmith.measure.timing import time_interleaved
from warpsmith.measure.verify import Verifier
from warpsmith.programs import examples, loader
from warpsmith.programs.models import MODELS
from warpsmith.programs.request import Request, one_line
from warpsmith.programs.workloads import WORKLOADS
from warpsmith.report.optimize import KernelRecord, LeftRecord

Say = Callable[[str], None]
_FROM_PYTORCH = "warpsmith from PyTorch"
_MODEL_BUDGET = 3600.0  # so that no plan is skipped


@dataclass(frozen=True)
class Problem:
    workload: str  # which says what peers there are
    model: Function
    inputs: Any
    kernel: Kernel | None
    device: torch.device

    @staticmethod
    def load(name: str, settings: Settings) -> "Problem":
        device = torch.device(settings.device)
        if device.index is not None:
            torch.cuda.set_device(device)
        loaded = loader.load(name, Request(device, small=settings.small))
        if name == examples.MATH:  # held to the PyTorch spelling, not to its own reference
            assert isinstance(loaded.inputs, dict)
            inputs = tuple(loaded.inputs.values())
            return Problem("causal", WORKLOADS["causal"][0], inputs, loaded.kernel, device)
        return Problem(workload_of(name), loaded.model, loaded.inputs, None, device)

    def bind(self, function: Function) -> Callable[[], object]:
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


def workload_of(name: str) -> str:
    return "causal" if name in (examples.MATH, "causal_f32") else name


def run(name: str, settings: Settings, say: Say) -> Row:
    start = time.perf_counter()
    with torch.no_grad():
        row = _Match(name, settings, say).run()
    torch.compiler.reset()
    memory.release()
    row.seconds = time.perf_counter() - start
    return row


class _Match:
    def __init__(self, name: str, settings: Settings, say: Say) -> None:
        self.settings, self.say = settings, say
        self.problem = Problem.load(name, settings)
        self.row = Row(name)
        self.entries: dict[str, Entry] = {}
        self.functions: dict[str, Function] = {}

    def run(self) -> Row:
        problem, row = self.problem, self.row
        if row.name in MODELS:
            self.optimize()
        elif problem.kernel:
            self.enter(OURS, lambda: _from_math(problem, self.settings), is_peer=False)
            self.compile(_FROM_PYTORCH)
        else:
            self.compile(OURS)
        for peer in self.settings.peers:
            if peers.applies(peer, problem.workload):
                arguments = peer, problem.workload, problem.model, problem.inputs
                self.enter(peer, functools.partial(peers.build, *arguments))
        self.time()
        if self.settings.verify:
            self.check()
        row.entries = list(self.entries.values())
        ours = self.entries[OURS].ms
        for entry in row.entries[1:]:
            entry.speedup = entry.ms / ours if entry.ms and ours else None
        # A peer that disagrees still counts: leaving it out would flatter warpsmith.
        if timed := [entry for entry in row.entries if entry.is_peer and entry.ms]:
            fastest = min(timed, key=lambda entry: entry.ms or 0.0)
            row.fastest_peer, row.speedup = fastest.name, fastest.speedup
        return row

    @contextlib.contextmanager
    def attempt(self, name: str, is_peer: bool = True) -> Iterator[Entry]:
        """A contender that fails is noted and dropped."""
        entry = self.entries.setdefault(name, Entry(name, is_peer))
        try:
            yield entry
        except Exception as error:
            inner = getattr(error, "inner_exception", error)
            entry.failure = "out of memory" if memory.is_out_of_memory(error) else one_line(inner)
            self.functions.pop(name, None)
            if not entry.is_peer:
                traceback.print_exc()
        if entry.failure:
            self.problem.wait()  # raises if the failure has broken the device's context
            memory.release()

    def enter(self, name: str, build: Callable[[], Function], is_peer: bool = True) -> None:
        self.say(f"first call of {name}")
        with self.attempt(name, is_peer) as entry:
            self.functions[name] = build()
            entry.first_call_seconds = self.problem.seconds(self.functions[name])

    def compile(self, name: str) -> None:
        function, backend = _from_pytorch(self.problem, self.settings)
        self.enter(name, lambda: function, is_peer=False)
        if name != OURS or name not in self.functions:
            return
        self.row.kernels = [
            KernelRecord(k.name, k.emitter, k.why, k.schedule, k.fallback)
            for region in backend.regions
            for k in region.kernels()
        ]
        left = collections.Counter((it.operation, it.reason, it.source) for it in backend.left)
        self.row.left = [LeftRecord(*key, count) for key, count in left.items()]

    def optimize(self) -> None:
        with self.attempt(OURS, is_peer=False) as entry:
            self.functions[OURS] = fast = api.optimize(
                self.problem.model,
                self.problem.inputs,
                budget=_MODEL_BUDGET,
                progress=self.say,
                plans=self.settings.plans,
            )
            report = fast.warpsmith_report
            plan = report.plan(report.chosen or "")
            entry.first_call_seconds, entry.verified = plan.compile_seconds, plan.verified
            entry.verdict = "; ".join(
                f"{each.name}: {each.reason or f'verified, {each.ms:.3g} ms'}"
                for each in report.plans
            )
            self.row.plan, self.row.left = plan.name, plan.left
            self.row.kernels = [kernel for region in plan.regions for kernel in region.kernels]

    def time(self) -> None:
        self.say("timing")
        # A second call that fails must cost one contender, not the row.
        slowest = 0.0
        for name in list(self.functions):
            with self.attempt(name):
                slowest = max(slowest, self.problem.seconds(self.functions[name]))
        calls = {name: self.problem.bind(function) for name, function in self.functions.items()}
        # The timer gives a slow call fewer rounds, unless the budget covers seven.
        seconds = max(self.settings.seconds, min(8 * slowest * len(calls), 10.0))
        for name, timing in time_interleaved(calls, self.problem.device, seconds=seconds).items():
            entry = self.entries[name]
            if timing.out_of_memory:
                entry.failure = "out of memory"
                del self.functions[name]
            else:
                entry.ms, entry.peak_bytes = timing.ms, timing.peak_bytes
                entry.spread = timing.spread if len(timing.samples) > 1 else None

    def check(self) -> None:
        """warpsmith on fresh draws at several scales; the others on the example."""
        problem = self.problem
        example = Verifier(problem.model, problem.inputs, draws=0)
        for name, function in self.functions.items():
            entry = self.entries[name]
            if name == "eager" or entry.verified:
                continue
            self.say(f"verifying {name}")
            try:
                if name == OURS:
                    verdict = api.verify(problem.model, function, problem.inputs)
                else:
                    verdict = example.check(function)
                entry.verified = None if verdict.out_of_memory else verdict.ok
                entry.verdict = str(verdict)
            except Exception as error:
                entry.verdict = f"it could not be checked: {one_line(error)}"
            if name == OURS and entry.verified is None:
                self.row.failure = "warpsmith's result is unverified"
            memory.release()


def _from_pytorch(problem: Problem, settings: Settings) -> tuple[Function, Backend]:
    backend = Backend(Options(rest="aten", tune_seconds=settings.tune_seconds))
    return torch.compile(problem.model, backend=backend, dynamic=False), backend


def _from_math(problem: Problem, settings: Settings) -> Function:
    assert problem.kernel
    kernel = Kernel(problem.kernel.formula.text, Options(tune_seconds=settings.tune_seconds))
    return lambda q, k, v: kernel(Q=q, K=k, V=v)


def first_call(name: str, settings: Settings, caches: str, say: Say) -> float:
    """For a fresh process: the seconds of warpsmith's first call, with its caches in a folder."""
    for variable in ("WARPSMITH_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[variable] = os.path.join(caches, variable.lower())
    problem = Problem.load(name, settings)
    if problem.device.type == "cuda":
        importlib.import_module("triton")
    with torch.no_grad():
        if problem.kernel:
            return problem.seconds(_from_math(problem, settings))
        return problem.seconds(_from_pytorch(problem, settings)[0])


class _Compiled(Exception):
    """Stops a peer before it runs."""


def precompile(name: str, peer: str, settings: Settings) -> None:
    """Fill Inductor's disk cache. No kernel runs: Inductor would tune it on a busy GPU."""
    inductor = importlib.import_module("torch._inductor")
    config: Any = importlib.import_module("torch._inductor.config")
    config.compile_threads = 1  # the other cores have workers of their own
    torch.compiler.reset()
    memory.release()  # what this worker's last peer held

    def stop(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        inductor.compile(graph, inputs)
        raise _Compiled

    # Whatever else goes wrong here happens again when the row runs, and is reported there.
    with contextlib.suppress(Exception), torch.no_grad():
        problem = Problem.load(name, settings)
        function = peers.plain(peer, problem.workload, problem.model, problem.inputs)
        problem.bind(torch.compile(function, backend=stop, dynamic=False))()
