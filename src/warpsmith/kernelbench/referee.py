"""The referee's process: it holds the reference, starts the solution's process, and decides."""

import contextlib
import dataclasses
import functools
import gc
import os
from pathlib import Path
from typing import Any, get_args

import torch

from warpsmith.base import cache, settings
from warpsmith.kernelbench import clock, compatible, contestant, sizes, sources, strict
from warpsmith.kernelbench.oracle import Oracle, fresh_seed
from warpsmith.kernelbench.player import Draw, Player
from warpsmith.kernelbench.processes import Process
from warpsmith.kernelbench.verdict import PRECISIONS, Failed, Reason, Rules, Stats, Verdict
from warpsmith.kernelbench.wire import Channel, Tensors
from warpsmith.report.record import from_data, to_data

NO_GPU = "judged on a CPU, with Triton in its interpreter: there is no GPU timing"


def main(job: dict[str, Any], scratch: Path, channel: Channel) -> None:
    rules, device = from_data(Rules, job["rules"]), torch.device(job["device"])
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    kept = Path(job["environment"]["WARPSMITH_CACHE_DIR"], "inductor")
    inductor = {"TORCHINDUCTOR_CACHE_DIR": str(kept)}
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
    referee = _Referee(job["problem"], job["solution"], rules, device, dtype, process)
    channel.send(to_data(getattr(referee, job["task"])()))


@dataclasses.dataclass
class _Referee:
    code: str
    solution: str
    rules: Rules
    device: torch.device
    dtype: torch.dtype
    process: Process
    loaded: bool = False
    found: dict[str, Any] = dataclasses.field(default_factory=dict)  # fields of the verdict
    notes: list[str] = dataclasses.field(default_factory=list)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)

    def build(self) -> dict[str, Any]:
        with contextlib.suppress(Exception):
            self._shrink()
            self._compile()
            if self.device.type == "cuda":  # Triton compiles at the first call
                self._ask("warm")
        return {}

    def profile(self) -> dict[str, Any]:
        try:
            self._shrink()
            self._compile()
            return self._ask("profile")[0]
        except Failed as failure:
            return {"failure": failure.detail}

    def judge(self) -> Verdict:
        reason: Reason = "correct"
        detail, gpu = "", self.device.type == "cuda"
        self.found["compiled"] = False
        try:
            if gpu:
                torch.cuda.set_device(self.device)
                self.found["device"] = torch.cuda.get_device_name(self.device)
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
        self.process.end()
        if not gpu:
            self.notes.append(NO_GPU)
            ran = self.loaded and reason not in ("correct", "bad_problem", "compile_error")
            if ran and sources.has_cuda_source(self.solution):
                reason, detail = "needs_gpu", "it compiles, but its CUDA kernels need a GPU to run"
        elif reason != "bad_problem":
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

    def _shrink(self) -> None:
        if self.rules.budget_gb:
            budget = self.rules.budget_gb * 2**30
            self.code, self.found["sizes"] = sizes.shrink(self.code, budget, self.dtype)

    def _compile(self) -> None:
        how = {"strict": self.rules.protocol == "strict", "shrunk": bool(self.found.get("sizes"))}
        self._ask("compile", None, problem=self.code, **how)
        self.found["compiled"] = self.loaded = True

    def _strict(self) -> None:
        oracle = Oracle(self.problem, self.device, self.dtype)
        self.found["defects"] = tuple(oracle.defects)
        if self.device.type == "cuda":
            need = sizes.COPIES * (oracle.input_bytes + oracle.output_bytes)
            if need > torch.cuda.mem_get_info(self.device)[1]:
                self.notes.append("the judge's own copies may fill this GPU: give it a budget")
        trial = strict.Trial(oracle, self._ask, self.rules)
        try:
            self._compile()
            trial.run()
            self.found["runtime"] = trial.runtime
        finally:
            self.found.update(eager=trial.eager, own_share=trial.own_share)
            self.notes += oracle.notes + trial.notes

    def _compatible(self) -> None:
        compatible.Evaluation(
            self.problem, self.device, self.dtype
        )  # or the fault is the problem's
        torch.cuda.empty_cache()
        self._compile()
        try:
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
                self.notes.append(f"{peer} could not be timed: {sources.describe(error)[-200:]}")

    def _times(self, compiled: bool) -> list[float]:
        gc.collect()
        torch.cuda.empty_cache()
        wrap: Any = torch.compile if compiled else lambda model: model
        if self.rules.protocol == "compatible":
            upstream = compatible.Evaluation(self.problem, self.device, self.dtype)
            with torch.no_grad():
                return upstream.times(wrap(upstream.reference), self.rules.timed_calls)
        player, times = Player(self.problem, self.problem.Model, self.device, self.dtype), []
        player.model = wrap(player.model)
        for _ in range(clock.WARM_UPS + self.rules.timed_calls):
            player.prepare(Draw(fresh_seed()))
            times.append(player.timed())
        return times[clock.WARM_UPS :]


def _reason(claimed: Any) -> Any:
    """The solution's process may report a failure, never a success."""
    return claimed if claimed in get_args(Reason) and claimed != "correct" else "tampering"
