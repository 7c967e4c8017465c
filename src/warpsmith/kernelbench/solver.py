"""The process that compiles one problem into plans, and on a GPU races them.

A problem is traced on the CPU wherever it is to run, so its inputs take no memory. Kernels are
compiled without the GPU too. It takes a judge's turn only to time schedules, and to race.
"""

import contextlib
import functools
import itertools
import json
import os
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from warpsmith.base import cache, settings
from warpsmith.base.errors import InputError, Unsupported
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.export import writer
from warpsmith.compiler.export.capture import capture
from warpsmith.compiler.options import FAMILIES, Options
from warpsmith.compiler.planning import Plan, make_plan, time_schedules
from warpsmith.kernelbench import clock, rehearsal, sharing, sizes, sources
from warpsmith.kernelbench.player import Draw, Player, construct
from warpsmith.kernelbench.sharing import Gpu
from warpsmith.kernelbench.verdict import PRECISIONS, Rules
from warpsmith.kernelbench.wire import Channel
from warpsmith.measure import devices, trees
from warpsmith.report.record import from_data, to_data

TASKS = ("solve", "race")
PYTORCH = "pytorch"
UNTRACED = "the whole model"  # what is left to PyTorch where tracing fails
_RIVALS = ("convolutions", "products")  # the vendor's kernels for these may well be faster
_REPLAYED_BYTES = 2**28  # with larger inputs, copying them costs more than launches do
_LAPS = 7


@dataclass(frozen=True)
class How:
    """How to compile. `target` is a name from the catalogue, where there is no GPU."""

    target: str = "h100"
    emitter: str | None = None
    tune_seconds: float = 60.0

    def __post_init__(self) -> None:
        Options(emitter=self.emitter, tune_seconds=self.tune_seconds)
        if not devices.named(self.target).is_gpu or self.emitter == "torch":
            raise InputError("solutions are GPU kernels: name a GPU, and an emitter for it")


@dataclass
class Candidate:
    name: str
    source: str
    kernels: dict[str, int] = field(default_factory=dict)  # how many each emitter made
    left: dict[str, str] = field(default_factory=dict)  # PyTorch's operations, with a reason
    ms: float | None = None  # in the race
    failure: str = ""


def main(job: dict[str, Any], scratch: Path, channel: Channel) -> None:
    rules, device = from_data(Rules, job["rules"]), torch.device(job["device"])
    kept = Path(job["environment"]["WARPSMITH_CACHE_DIR"], "triton")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    places = {"TRITON_CACHE_DIR": str(kept), "HOME": str(scratch)}
    settings.replace_environment({**job["environment"], **hidden, **places})
    os.chdir(scratch)
    channel.send({"solution": None})
    code, dtype = job["problem"], getattr(torch, PRECISIONS[rules.precision])
    given = json.loads(job["solution"])
    gpu = Gpu(device, lambda waiting: channel.send({"waiting": waiting}))
    try:
        if rules.budget_gb:
            code = sizes.shrink(code, rules.budget_gb * 2**30, dtype)[0]
        for step in range(len(sharing.STARTS) if job["task"] == "race" else 1):
            with gpu.starting():
                sharing.start(device, step)
        if job["task"] == "solve":
            found = candidates(code, dtype, device, from_data(How, given), gpu)
        else:
            found = race(code, dtype, device, from_data(list[Candidate], given), gpu)
        channel.send({"candidates": to_data(found)})
    except Exception as error:
        channel.send({"detail": sources.describe(error)})


def _load(code: str, cpu: bool) -> Any:
    """Dynamo remembers a module by its name."""
    return sources.run(code, f"problem_{cache.digest(code)[:12]}", cpu=cpu)


def candidates(
    code: str, dtype: torch.dtype, device: torch.device, how: How, gpu: Gpu
) -> list[Candidate]:
    """The most promising first, and plain PyTorch last."""
    original = _original(code, dtype)
    plain = Candidate(PYTORCH, f"{original.source.rstrip()}\n\n\nModelNew = Model\n")
    try:
        captured = capture(original.model, original.inputs)
    except Unsupported as why:
        plain.left = {UNTRACED: str(why)}
        return [plain]
    target = devices.describe(device) if device.type == "cuda" else devices.named(how.target)
    options = Options(emitter=how.emitter, tune_seconds=how.tune_seconds)
    planner, found, texts = _Planner(device, target, options, gpu), [], set()
    at_hand = device if device.type == "cuda" else None
    small = _bytes(original.inputs) <= _REPLAYED_BYTES
    replays = (False, True) if captured.replayable and small and device.type == "cuda" else (False,)

    def add(name: str, leave: Sequence[str]) -> set[object]:
        try:
            with gpu.on_request():
                forward = writer.compile_forward(captured, leave, planner, at_hand)
        except Exception as error:  # a fault in one plan must not cost the others
            found.append(Candidate(name, "", failure=sources.describe(error)))
            return set(_RIVALS)
        if (text := str(forward.parts)) not in texts:
            texts.add(text)
            kernels = dict(Counter(kernel.emitter for kernel in forward.kernels))
            left = forward.left
            for replay in replays if kernels else replays[1:]:
                source = writer.subclass(original, forward, target, "ModelNew", "Model", replay)
                found.append(Candidate(name + ", as a graph" * replay, source, kernels, left))
            plain.left = plain.left if kernels else left
        return forward.met

    met = add("fused", ())
    if device.type == "cuda":
        rivals = [family for family in _RIVALS if family in met]
        for count in range(1, len(rivals) + 1):
            for leave in itertools.combinations(rivals, count):
                add(f"fused without {' or '.join(leave)}", leave)
        if rivals:  # summed weights round otherwise, which the judge may not accept
            add("fused without sums", ["sums"])
    if found and found[0].failure:
        add("fused, plainly", FAMILIES)
    return [*found, plain]


def _original(code: str, dtype: torch.dtype) -> writer.Original:
    problem, cpu = _load(code, cpu=True), torch.device("cpu")
    model = Player(problem, problem.Model, cpu, dtype).model
    sources.seed_all(sources.SEED)
    arguments = trees.replaced(getattr(problem, "get_init_inputs", list)() or [], _like(dtype))
    try:
        with torch.device("meta"):
            inputs = problem.get_inputs()
    except Exception:  # it needs its values
        inputs = problem.get_inputs()
    inputs = trees.replaced([inputs] if torch.is_tensor(inputs) else list(inputs), _like(dtype))
    return writer.Original(code, model, arguments, inputs)


def _like(dtype: torch.dtype) -> Any:
    """Memory that is never touched is never really allocated."""
    return lambda t: torch.empty_like(
        t, dtype=dtype if t.is_floating_point() else None, device="cpu"
    )


def _bytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in trees.tensors(tree, "").values())


class _Planner:
    """Plans each region once, however many candidates have it."""

    def __init__(
        self, device: torch.device, target: devices.Device, options: Options, gpu: Gpu
    ) -> None:
        self.device, self.target, self.options, self.gpu = device, target, options, gpu
        self.plans: dict[object, Plan] = {}

    def __call__(self, compiled: Compiled, examples: Sequence[Any]) -> Plan:
        values, layouts = compiled.describe(examples)
        key = compiled, repr(values), layouts
        if key not in self.plans:
            ahead = self.device.type == "cuda"
            plan = make_plan(
                compiled.program, values, layouts, self.target, self.options, ahead=ahead
            )
            if plan.untimed:
                tensors = examples[: len(compiled.program.inputs)]
                with self.gpu.turn(), self.gpu.timing():
                    time_schedules(plan, [_filled(t, self.device) for t in tensors])
            self.plans[key] = plan
        return self.plans[key]


def _filled(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Zero is a valid index, and a mask of ones hides nothing."""
    flat = torch.empty(trees.span(like), dtype=like.dtype, device=device)
    flat.normal_() if like.is_floating_point() else flat.fill_(like.dtype == torch.bool)
    return flat.as_strided(like.shape, like.stride())


@torch.no_grad()
def race(
    code: str, dtype: torch.dtype, device: torch.device, entries: list[Candidate], gpu: Gpu
) -> list[Candidate]:
    """Time the candidates as the judge would, on one model's weights. It says which are right."""
    problem = _load(code, cpu=False)
    model = construct(problem, problem.Model, device, dtype)
    kinds = {}
    for entry in entries:
        with _failure_kept(entry):
            if not entry.failure:
                kinds[entry.name] = _load(entry.source, cpu=False).ModelNew
        if not entry.failure and device.type == "cuda" and entry.kernels:
            with contextlib.suppress(Exception):  # it will fail again, or compile in its turn
                rehearsal.rehearse(problem, _as(kinds[entry.name], model), device, dtype)
    with gpu.turn():
        times = _times(Player(problem, problem.Model, device, dtype, model), kinds, entries, gpu)
    for entry in entries:
        entry.ms = None if entry.failure else statistics.median(times[entry.name][clock.WARM_UPS :])
    return entries


def _times(
    player: Player, kinds: Mapping[str, Any], entries: Sequence[Candidate], gpu: Gpu
) -> dict[str, list[float]]:
    player.prepare(Draw(0))
    calls = {
        name: functools.partial(_as(kind, player.model), *player.inputs)
        for name, kind in kinds.items()
    }
    times: dict[str, list[float]] = {name: [] for name in calls}

    def lap() -> None:
        for entry in entries:
            with _failure_kept(entry):
                if not entry.failure:
                    times[entry.name].append(
                        clock.idle_to_idle(calls[entry.name], player.device)[1]
                    )

    for _ in range(clock.WARM_UPS):
        lap()
    with gpu.timing():
        for _ in range(_LAPS):
            lap()
    return times


def _as(kind: Any, model: torch.nn.Module) -> Any:
    """A model of another class with the same weights, which are then held only once."""
    other = kind.__new__(kind)
    vars(other).update(vars(model))
    return other


@contextlib.contextmanager
def _failure_kept(entry: Candidate) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        entry.failure = sources.describe(error)
