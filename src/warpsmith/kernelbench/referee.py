"""The referee's process: it holds the reference, starts the solution's process, and decides."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import torch

from warpsmith.base import cache, settings
from warpsmith.kernelbench import (
    clock,
    compatible,
    contestant,
    rehearsal,
    sharing,
    sizes,
    sources,
    strict,
    windows,
)
from warpsmith.kernelbench.oracle import Oracle, fresh_seed
from warpsmith.kernelbench.player import Draw, Player, construct
from warpsmith.kernelbench.processes import Process
from warpsmith.kernelbench.verdict import PRECISIONS, Failed, Reason, Rules, Stats, Verdict
from warpsmith.kernelbench.wire import Channel, Tensors
from warpsmith.measure.reference import summary
from warpsmith.report.record import from_data, to_data

TASKS = ("judge", "build", "profile")
NO_GPU = "judged on a CPU, with Triton in its interpreter: there is no GPU timing"
_PARKED = 2**30  # bytes that may stay on the GPU during others' turns, however full it is


def main(job: dict[str, Any], scratch: Path, channel: Channel) -> None:
    rules, device = from_data(Rules, job["rules"]), torch.device(job["device"])
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    kept = Path(job["environment"]["WARPSMITH_CACHE_DIR"], "inductor")
    inductor = {"TORCHINDUCTOR_CACHE_DIR": str(kept), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    settings.replace_environment({**job["environment"], **hidden, **inductor, "HOME": str(scratch)})
    dtype = getattr(torch, PRECISIONS[rules.precision])
    for name in ("solution", "referee"):
        (scratch / name).mkdir()
    os.chdir(scratch / "solution")
    # Forked before the problem is run, a seed is chosen or the GPU is touched.
    serve = functools.partial(contestant.main, job["solution"], device, dtype)
    process = Process.under(rules, serve, scratch / "solution.log")
    os.chdir(scratch / "referee")
    channel.send({"solution": process.pid})
    gpu = sharing.Gpu(device, lambda waiting: channel.send({"waiting": waiting}))
    referee = _Referee(job["problem"], job["solution"], rules, device, dtype, process, gpu)
    answer = to_data(getattr(referee, job["task"])())
    with gpu.starting():  # the lock goes with the process
        process.end()
        channel.send(answer)
        os._exit(0)


@dataclasses.dataclass
class _Referee:
    code: str
    solution: str
    rules: Rules
    device: torch.device
    dtype: torch.dtype
    process: Process
    gpu: sharing.Gpu
    loaded: bool = False
    unshrunk: str | None = None  # the code, where a budget may have changed it
    large: bool = False  # whether the inputs are too large to hold out of turn
    problem: Any = None  # the module
    reference: Any = None  # the model, once the strict protocol has built it
    found: dict[str, Any] = dataclasses.field(default_factory=dict)  # fields of the verdict
    notes: list[str] = dataclasses.field(default_factory=list)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)

    def build(self) -> dict[str, Any]:
        with contextlib.suppress(Exception):
            self._shrink()
            with self.gpu.starting():
                self._ask("start", step=0)
            self._compile()
            if self.device.type == "cuda" and rehearsal.is_possible(self.solution):
                self._ask("construct")
                self._ask("rehearse")
        return {}

    def profile(self) -> dict[str, Any]:
        try:
            self._shrink()
            with self.gpu.starting():
                self._ask("start", step=0)
            self._compile()
            self._ask("construct")
            with self._turn(), self.gpu.timing():
                return self._ask("profile")[0]
        except Failed as failure:
            return {"failure": failure.detail}

    def judge(self) -> Verdict:
        reason: Reason = "correct"
        detail, gpu = "", self.device.type == "cuda"
        self.found["compiled"] = False
        try:
            if gpu:
                self.found["device"] = torch.cuda.get_device_name(self.device)
                self._start()
            self._shrink()
            self.problem = sources.run(self.code, "problem")
            for name in ("Model", "get_inputs"):
                if not callable(getattr(self.problem, name, None)):
                    raise Failed("bad_problem", f"the problem does not define {name}")
            self._strict() if self.rules.protocol == "strict" else self._compatible()
        except Failed as failure:
            reason, detail = failure.reason, failure.detail
        except Exception as error:
            failure_here = sources.blame(error, "bad_problem", self.device)
            reason = "needs_gpu" if failure_here.reason == "needs_gpu" else "bad_problem"
            detail = f"the reference fails: {failure_here.detail}"
            if failure_here.reason == "out_of_memory":
                detail += "\nA memory budget would shrink it."
        with self.gpu.starting():
            self.process.end()
        if not gpu:
            self.notes.append(NO_GPU)
            ran = self.loaded and reason not in ("correct", "bad_problem", "compile_error")
            if ran and sources.has_cuda_source(self.solution):
                reason, detail = "needs_gpu", "it compiles, but its CUDA kernels need a GPU to run"
        elif reason != "bad_problem" and self.problem:
            self._time_peers(reason == "correct")
        fields = {**self.found, "notes": tuple(self.notes), "metadata": self.metadata}
        return Verdict(self.rules.protocol, reason, detail, correct=reason == "correct", **fields)

    def _ask(self, do: str, tensors: Tensors | None = None, **given: Any) -> Any:
        where = "cpu" if do == "sample" else self.device
        answer, results = self.process.ask({"do": do, **given}, tensors, where)
        if "failed" not in answer:
            return answer, results
        reason, detail = _reason(answer["failed"]), str(answer.get("detail"))
        if answer.get("error") != sources.error_name(Failed(reason, "")) or do == "compile":
            kind = "compilation_error" if do == "compile" else "runtime_error"
            self.metadata.update({kind: detail, f"{kind}_name": str(answer.get("error"))})
        if self.rules.protocol == "strict" and reason in ("compile_error", "tampering"):
            self.found["compiled"] = reason == "tampering"
        raise Failed(reason, detail)

    def _start(self) -> None:
        """Start CUDA in both processes, and give them a fast way for tensors."""
        for step in range(len(sharing.STARTS)):
            with self.gpu.starting():
                self.process.tell({"do": "start", "step": step})
                sharing.start(self.device, step)
                if "failed" in (answer := self.process.ask(None)[0]):
                    raise RuntimeError(f"the GPU could not be started: {answer.get('detail')}")
        channel = self.process.channel
        with self.gpu.starting():
            window, ticket = windows.offer(self.device) or (None, None)
            if self._ask("window", ticket=ticket)[0]["accepted"]:
                channel.window = window
            elif channel.window is not None:
                windows.pin(channel.window)
                self.notes.append("the GPU shares no memory here, so results crossed the host")

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """A solution that fails may still be running kernels, or hold all the memory."""
        with self.gpu.turn():
            try:
                yield
            except BaseException:
                self.process.end()
                raise

    def _shrink(self) -> None:
        if self.rules.budget_gb:
            budget = self.rules.budget_gb * 2**30
            self.unshrunk = self.code
            self.code, self.found["sizes"] = sizes.shrink(self.code, budget, self.dtype)

    def _compile(self) -> None:
        how = {"strict": self.rules.protocol == "strict", "unshrunk": self.unshrunk}
        self._ask("compile", None, problem=self.code, **how)
        self.found["compiled"] = self.loaded = True

    def _strict(self) -> None:
        """A solution that does not load is told so after the problem's defects are known."""
        model = construct(self.problem, self.problem.Model, self.device, self.dtype)
        failure = None
        try:
            self._compile()
            self._ask("construct")
        except Failed as error:
            failure = error
        with self._turn():
            try:
                self._try(Oracle(self.problem, self.device, self.dtype, model), failure)
                return
            except Failed as error:
                failure = Failed(error.reason, error.detail)  # without the frames' tensors
            raise failure

    def _try(self, oracle: Oracle, failure: Failed | None) -> None:
        self.found["defects"], self.reference = tuple(oracle.defects), oracle.player.model
        self.large = sum(oracle.input_bytes) >= _PARKED
        trial = strict.Trial(oracle, self._ask, self.rules, self.gpu)
        try:
            if failure:
                raise Failed(failure.reason, failure.detail)
            trial.run()
            self.found["runtime"] = trial.runtime
        finally:
            self.found.update(eager=trial.eager, own_share=trial.own_share)
            self.notes += oracle.notes + trial.notes

    def _compatible(self) -> None:
        # If this raises, the fault is the problem's.
        compatible.Evaluation(self.problem, self.device, self.dtype)
        torch.cuda.empty_cache()
        self._compile()
        try:
            with self._turn(), self.gpu.timing():
                answer = self._ask("evaluate", timed_calls=self.rules.timed_calls)[0]
        except Failed as failure:
            # KernelBench counts what ends or breaks its process as not compiled.
            self.found["compiled"] = failure.reason not in ("timeout", "crash", "illegal_access")
            raise
        self.found["compiled"] = answer["reason"] != "compile_error"
        self.metadata.update(answer["metadata"])
        if answer["reason"] != "correct":
            raise Failed(_reason(answer["reason"]), str(answer["detail"]))
        if answer.get("times"):
            self.found["runtime"] = Stats.of(answer["times"])

    def _time_peers(self, correct: bool) -> None:
        """KernelBench's analysis drops a problem that has no baseline, so failures get one too.

        For them an earlier measurement will do.
        """
        rules = self.rules
        how = self.found["device"], torch.__version__, rules.protocol, rules.precision
        for peer in ("eager", "torch_compile")[: 1 + rules.torch_compile]:
            key = cache.digest(self.code, peer, *how)
            if not correct and not self.found.get(peer) and (kept := cache.read("peers", key)):
                self.found[peer] = from_data(Stats, kept)
            try:
                self.found[peer] = self.found.get(peer) or Stats.of(self._times(peer != "eager"))
                cache.write("peers", key, to_data(self.found[peer]))
            except Exception as error:
                self.notes.append(f"{peer} could not be timed: {summary(error)}")

    def _times(self, compiled: bool) -> list[float]:
        """While torch.compile works, others have the GPU, unless that would tie up much of it."""
        if self.reference is None and self.rules.protocol == "strict":
            self.reference = construct(self.problem, self.problem.Model, self.device, self.dtype)
        if compiled and self.large:  # its first use costs seconds, whatever it compiles
            with self.gpu.turn(parked=math.inf):
                torch.compile(lambda x: x + 1)(torch.zeros(8, device=self.device))
        with self.gpu.turn(parked=_PARKED):
            return self._timed_peer(torch.compile if compiled else lambda model: model)

    def _timed_peer(self, wrap: Any) -> list[float]:
        count = self.rules.timed_calls
        if self.rules.protocol == "compatible":
            upstream = compatible.Evaluation(self.problem, self.device, self.dtype)
            model, inputs = wrap(upstream.reference), upstream.inputs(sources.SEED)
            with torch.no_grad():
                model(*inputs)
                with self.gpu.timing():
                    return clock.between_events(lambda: model(*inputs), self.device, count)
        player = Player(self.problem, self.problem.Model, self.device, self.dtype, self.reference)
        player.model = wrap(player.model)

        def timed() -> float:
            player.prepare(Draw(fresh_seed()))
            return player.timed()

        for _ in range(clock.WARM_UPS):
            timed()
        with self.gpu.timing():
            return [timed() for _ in range(count)]


def _reason(claimed: Any) -> Any:
    """The solution's process may report a failure, never a success."""
    return claimed if claimed in get_args(Reason) and claimed != "correct" else "tampering"
