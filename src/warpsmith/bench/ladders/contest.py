"""One ladder's contenders: built, checked against float64, and then timed in turns."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warpsmith.base.errors import Unsupported
from warpsmith.bench.ladders.records import NAIVE, Kind, Ladder, Rung
from warpsmith.bench.records import OURS, Settings
from warpsmith.compiler.backend import Backend, Options
from warpsmith.measure import memory, turns
from warpsmith.measure.compare import compare
from warpsmith.measure.timing import time_interleaved
from warpsmith.programs.request import one_line

Results = Mapping[str, Tensor]
Run = Callable[[], Results]  # gives the same results at every call
Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
_WARM_UPS = 2


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[], Run]  # raises Unsupported if this machine cannot run it
    on_host: bool = False  # it leaves the GPU alone
    note: str | None = None


@dataclass(frozen=True)
class Problem:
    title: str
    rungs: Sequence[Contender]
    pytorch: Callable[[Compile], Run]  # the same in PyTorch, given a way to compile its function
    truth: Callable[[], Results]  # in float64
    compiled: bool = True  # whether Inductor and warpsmith take part
    for_inductor: Callable[[Compile], Run] | None = None  # a spelling that suits it better
    replayed: bool = False  # from a CUDA graph, where launching would take longer than running
    bytes_moved: int | None = None


def as_it_is(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


class Contest:
    """`prepare` may run beside other processes' work; `measure` needs a quiet machine."""

    def __init__(
        self, name: str, problem: Problem, settings: Settings, say: Callable[[str], None]
    ) -> None:
        self.problem, self.settings, self.say = problem, settings, say
        self.device = torch.device(settings.device)
        self.ladder = Ladder(name, problem.title)
        self.runs: dict[str, Run] = {}
        self.backend = Backend(Options(rest="aten", tune_seconds=settings.tune_seconds))

    def prepare(self) -> None:
        problem, references = self.problem, None
        if self.settings.verify:
            with turns.held():
                references = problem.truth(), problem.pytorch(as_it_is)()
        for kind, contender in self._contenders():
            self.say(f"first call of {contender.name}")
            rung = Rung(contender.name, kind, note=contender.note)
            self.ladder.rungs.append(rung)
            with self._attempt(rung):
                with turns.held(kind != "rung"):  # building a rung is work for the host
                    run = contender.build()
                with turns.held():
                    self._enter(rung, run, contender.on_host, references)

    def measure(self) -> Ladder:
        self.say("timing")
        seconds = self.settings.seconds
        timings = time_interleaved(self.runs, self.device, seconds=seconds, memory=False)
        for rung in self.ladder.rungs:
            if (timing := timings.get(rung.name)) and timing.out_of_memory:
                rung.failure = "out of memory"
            elif timing:
                rung.ms, rung.spread = timing.ms, timing.spread if timing.samples[1:] else None
                if moved := self.problem.bytes_moved:
                    rung.gigabytes_a_second = moved / timing.ms / 1e6
        naive = self.ladder.ms(NAIVE)
        for rung in self.ladder.rungs:
            rung.speedup = naive / rung.ms if naive and rung.ms else None
        return self.ladder

    def _contenders(self) -> Iterator[tuple[Kind, Contender]]:
        problem, peers = self.problem, self.settings.peers or ("eager", "inductor")

        def through(backend: Any) -> Compile:
            return lambda function: torch.compile(function, backend=backend, dynamic=False)

        yield from (("rung", rung) for rung in problem.rungs)
        if "eager" in peers:
            yield "peer", Contender("eager", lambda: problem.pytorch(as_it_is))
        if problem.compiled and "inductor" in peers:
            spelling = problem.for_inductor or problem.pytorch
            yield "peer", Contender("inductor", lambda: spelling(through("inductor")))
        if problem.compiled:
            yield "generated", Contender(OURS, lambda: problem.pytorch(through(self.backend)))

    def _enter(
        self, rung: Rung, run: Run, on_host: bool, references: tuple[Results, Results] | None
    ) -> None:
        """What is checked is what will be timed. Only a peer is timed though it disagrees."""
        if self.problem.replayed and self.device.type == "cuda" and not on_host:
            run = _captured(run)
        results = run()
        if references:
            truth, eager = references
            verdicts = [
                compare(truth[name], eager[name], results[name].to(self.device), name=name)
                for name in truth
            ]
            worst = max(verdicts, key=lambda verdict: (not verdict.ok, verdict.error))
            rung.verified, rung.verdict = worst.ok, str(worst)
        if rung.kind == "generated":
            self._note_kernels(rung)
        if rung.verified is not False or rung.kind == "peer":
            self.runs[rung.name] = run

    def _note_kernels(self, rung: Rung) -> None:
        """The backend leaves to PyTorch what it cannot compile, so say what it generated."""
        regions = self.backend.regions
        rung.kernels = [kernel.emitter for region in regions for kernel in region.kernels()]
        emitters = ", ".join(sorted(set(rung.kernels)))
        rung.note = f"generated kernels ({emitters})"
        if not rung.kernels:
            rung.note = "no generated kernel ran: the time is PyTorch's"
        elif left := dict.fromkeys(item.operation for item in self.backend.left):
            rung.note += f"; left to PyTorch: {', '.join(left)}"

    @contextlib.contextmanager
    def _attempt(self, rung: Rung) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, Unsupported) and rung.kind == "rung":
                rung.skipped = str(error)
                return
            rung.failure = "out of memory" if memory.is_out_of_memory(error) else one_line(error)
            if rung.kind != "peer":
                traceback.print_exc()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)  # raises if the device's context is broken


def _captured(run: Run) -> Run:
    """Replay `run` from a CUDA graph. It is warmed up on the stream that then captures it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UPS):
            run()
        with torch.cuda.graph(graph, stream=stream):
            results = run()
    for result in results.values():  # or the warm-up's would pass for those of an empty graph
        result.fill_(torch.nan)

    def replay(keep_alive: Run = run) -> Results:  # the graph uses the tensors that `run` holds
        graph.replay()
        return results

    return replay
