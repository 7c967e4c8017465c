"""The process that compiles one problem into plans, and on a GPU races them.

A problem is traced on the CPU wherever it is to run, so its inputs take no memory. Only the tuning
of a region and the race hold tensors on the GPU.
"""

import contextlib
import functools
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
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
from warpsmith.compiler.planning import Plan, make_plan
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.kernelbench import room, sizes, sources
from warpsmith.kernelbench.player import Draw, Player
from warpsmith.kernelbench.verdict import PRECISIONS, Rules
from warpsmith.kernelbench.wire import Channel
from warpsmith.measure import devices, memory, trees, turns
from warpsmith.measure.timing import time_interleaved
from warpsmith.report.record import from_data, to_data

TASKS = ("solve", "race")
PYTORCH = "pytorch"
_RIVALS = ("convolutions", "products")  # the vendor's kernels for these may well be faster
_REPLAYED_BYTES = 2**28  # with larger inputs, copying them costs more than launches do
_COPIES = 4  # of a region's tensors while it is tuned: temporaries, and results to compare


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
    try:
        if rules.budget_gb:
            code = sizes.shrink(code, rules.budget_gb * 2**30, dtype)[0]
        with _turns(device):
            if job["task"] == "solve":
                found = candidates(code, dtype, device, from_data(How, given))
            else:
                found = race(code, dtype, device, from_data(list[Candidate], given))
        channel.send({"candidates": to_data(found)})
    except Exception as error:
        channel.send({"detail": sources.describe(error)})


@contextlib.contextmanager
def _turns(device: torch.device) -> Iterator[None]:
    """Other problems are solved on this GPU at the same time. Only one may time anything."""
    if device.type == "cpu":
        yield
        return
    torch.cuda.set_device(device)
    with contextlib.ExitStack() as held:

        def switch(wanted: bool) -> None:
            held.enter_context(cache.lock("timing", str(device))) if wanted else held.close()

        with turns.sharing(switch, device):
            yield


def _load(code: str, cpu: bool) -> Any:
    """Dynamo remembers a module by its name."""
    return sources.run(code, f"problem_{cache.digest(code)[:12]}", cpu=cpu)


def candidates(code: str, dtype: torch.dtype, device: torch.device, how: How) -> list[Candidate]:
    """The most promising first, and plain PyTorch last."""
    original = _original(code, dtype)
    plain = Candidate(PYTORCH, f"{original.source.rstrip()}\n\n\nModelNew = Model\n")
    try:
        captured = capture(original.model, original.inputs)
    except Unsupported as why:
        plain.left = {"the whole model": str(why)}
        return [plain]
    target = devices.describe(device) if device.type == "cuda" else devices.named(how.target)
    options = Options(emitter=how.emitter, tune_seconds=how.tune_seconds)
    planner, found, texts = _Planner(device, target, options), [], set()
    small = _bytes(original.inputs) <= _REPLAYED_BYTES
    replays = (False, True) if captured.replayable and small and device.type == "cuda" else (False,)

    def add(name: str, leave: Sequence[str]) -> set[object]:
        try:
            forward = writer.compile_forward(captured, leave, planner)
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
    elif found and found[0].failure:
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

    def __init__(self, device: torch.device, target: devices.Device, options: Options) -> None:
        self.device, self.target, self.options = device, target, options
        self.plans: dict[object, Plan] = {}

    def __call__(self, compiled: Compiled, examples: Sequence[Any]) -> Plan:
        values, layouts = compiled.describe(examples)
        key = compiled, repr(values), layouts
        if key not in self.plans:
            plan = functools.partial(
                make_plan, compiled.program, values, layouts, self.target, self.options
            )
            tensors = examples[: len(compiled.program.inputs)]
            if self.device.type == "cpu" or not self.options.tune_seconds:
                self.plans[key] = plan()
            else:
                with room.reserved(_COPIES * _touched(compiled, values), self.device):
                    self.plans[key] = plan([_filled(t, self.device) for t in tensors])
        return self.plans[key]


def _touched(compiled: Compiled, values: dict[str, int]) -> int:
    program, counts = compiled.program, Sizes(values)
    return sum(
        counts.count(t.shape) * t.dtype.itemsize for t in (*program.inputs, *program.outputs)
    )


def _filled(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Zero is a valid index, and a mask of ones hides nothing."""
    flat = torch.empty(trees.span(like), dtype=like.dtype, device=device)
    flat.normal_() if like.is_floating_point() else flat.fill_(like.dtype == torch.bool)
    return flat.as_strided(like.shape, like.stride())


@torch.no_grad()
def race(
    code: str, dtype: torch.dtype, device: torch.device, entries: list[Candidate]
) -> list[Candidate]:
    """Time the candidates in turn on one model's weights. The judge says which are right."""
    problem = _load(code, cpu=False)
    with room.reserved(_COPIES * sizes._measure(code, dtype)[0], device):
        player = Player(problem, problem.Model, device, dtype)
        player.prepare(Draw(0))
        calls = {}
        for entry in (entry for entry in entries if not entry.failure):
            try:
                calls[entry.name] = call = _call(entry, player)
                for _ in range(2):  # compiling, then capturing
                    call()
            except Exception as error:
                calls.pop(entry.name, None)
                entry.failure = sources.describe(error)
                memory.release()
        times = time_interleaved(calls, device, seconds=0.1 * len(calls), rounds=5, memory=False)
    for entry in entries:
        if (timing := times.get(entry.name)) and not timing.out_of_memory:
            entry.ms = timing.ms
    return entries


def _call(entry: Candidate, player: Player) -> Any:
    model, inputs = player.model, player.inputs
    if entry.name == PYTORCH:
        return lambda: model(*inputs)
    module = _load(entry.source, cpu=False)
    # It takes the reference's weights, so that they are held once.
    fused = module.ModelNew.__new__(module.ModelNew)
    vars(fused).update(vars(model))
    return lambda: fused(*inputs)
