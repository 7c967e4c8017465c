"""The ways of running a model that `optimize` chooses among."""

import collections
import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from warpsmith.base.errors import InputError
from warpsmith.compiler.backend import Backend, Options, Region
from warpsmith.planner import dynamo
from warpsmith.planner.capturing import Switch
from warpsmith.report.optimize import CaptureRecord, KernelRecord, LeftRecord, RegionRecord
from warpsmith.runtime.graphs import Graphs

Call = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Compiler(NamedTuple):
    """What a plan does with each graph that Dynamo captures."""

    build: Callable[[float, dict[str, Any] | None], dynamo.GraphCompiler]  # tuning time, schedules
    usual_on_cpu: bool = True


def _warpsmith(rest: Literal["aten", "inductor"]) -> Callable[..., Backend]:
    return lambda seconds, choices: Backend(
        Options(rest=rest, tune_seconds=seconds, choices=choices)
    )


EAGER = "eager"
# A plan is one row. Likeliest winner first, so that a short budget is spent where it counts.
COMPILERS = {
    EAGER: Compiler(lambda *_: dynamo.unchanged),  # traced only to be captured
    "warpsmith+inductor": Compiler(_warpsmith("inductor"), usual_on_cpu=False),
    "warpsmith": Compiler(_warpsmith("aten")),
    "torch.compile": Compiler(lambda *_: dynamo.inductor),
}
GRAPH, STREAMS = LAUNCHES = "+graph", "+streams"
NAMES = tuple(name + launch for name in COMPILERS for launch in ("", *LAUNCHES))


def compiler_of(name: str) -> str:
    return name.removesuffix(GRAPH).removesuffix(STREAMS)


def select(names: Sequence[str] | None, device: torch.device) -> list[str]:
    """The plans to try, in order."""
    if names is None:
        on_gpu = device.type == "cuda"
        return [name for name, each in COMPILERS.items() if on_gpu or each.usual_on_cpu]
    known = f"{', '.join(COMPILERS)}, each alone or followed by {' or '.join(LAUNCHES)}"
    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise InputError(f"plans must be a list of names from {known}, got {names!r}")
    for name in names:
        if name not in NAMES:
            raise InputError(f"unknown plan {name!r}: choose from {known}")
    return sorted(dict.fromkeys(names), key=lambda name: name != EAGER)


def _plain(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class Plan:
    """One way of compiling. A model and its encoder each get a `caller` from the same plan."""

    def __init__(
        self, name: str, tune_seconds: float = 0.0, choices: dict[str, Any] | None = None
    ) -> None:
        self.name, self._given = name, choices or {}
        self._compiler = COMPILERS[compiler_of(name)].build(tune_seconds, choices)
        self._backend = self._compiler if isinstance(self._compiler, Backend) else None
        self._callers: dict[object, dynamo.Compiled] = {}
        self._switch, self._family, self._users = Switch(), [self], 0
        self.captured = _graphs_for(name)

    def sibling(self, name: str) -> "Plan":
        """The same compiled code, launched in another way. Only one may run at a time."""
        plan = copy.copy(self)
        plan.name, plan.captured, plan._users = name, _graphs_for(name), 0
        self._family.append(plan)
        return plan

    def caller(self, owner: object, functions: Iterable[Callable[..., Any]]) -> Call:
        """The plan closes once all its callers are gone. Dynamo would keep it, and the model."""
        if self.name == EAGER:
            return _plain
        if owner not in self._callers:
            self._callers[owner] = dynamo.Compiled(self._switch.around(self._compile), functions)
        compiled, switch, captured = self._callers[owner], self._switch, self.captured

        def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
            switch.graphs = captured
            return compiled(function, args, kwargs)

        self._users += 1
        weakref.finalize(call, self._leave).atexit = False
        return call

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            self.close()

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if self._backend is None:
            return self._compiler(graph, inputs)
        with dynamo.eager_random_numbers(graph):
            return self._backend(graph, inputs)

    def close(self) -> None:
        """The compiled code goes with the last of its plans."""
        if self not in self._family:
            return
        self._family.remove(self)
        if self.captured:
            self.captured.clear()
        for caller in () if self._family else self._callers.values():
            caller.close()

    @property
    def graphs(self) -> int:
        return sum(caller.graphs for caller in self._callers.values())

    @property
    def direct(self) -> bool:
        return bool(self._callers) and next(iter(self._callers.values())).direct

    def choices(self) -> dict[str, Any]:
        # Schedules that were loaded count even if no call has needed them yet.
        return {} if self._backend is None else self._given | self._backend.choices()

    def regions(self) -> list[RegionRecord]:
        alike: dict[str, list[Region]] = collections.defaultdict(list)
        for region in () if self._backend is None else self._backend.regions:
            alike[region.name].append(region)
        return [_describe(regions) for regions in alike.values()]

    def captures(self) -> list[CaptureRecord]:
        return [
            CaptureRecord(each.steps, each.streams, each.bytes, each.one_stream_reason)
            for each in (self.captured.replays if self.captured else ())
        ]

    def left(self) -> list[LeftRecord]:
        return [] if self._backend is None else left_by(self._backend)


def left_by(backend: Backend) -> list[LeftRecord]:
    counts = collections.Counter((it.operation, it.reason, it.source) for it in backend.left)
    return [LeftRecord(*key, count) for key, count in counts.most_common()]


def _graphs_for(name: str) -> Graphs | None:
    return Graphs(branch=name.endswith(STREAMS)) if name.endswith(LAUNCHES) else None


def _describe(regions: list[Region]) -> RegionRecord:
    kernels = dict.fromkeys(
        (kernel.name, kernel.emitter, kernel.why, kernel.schedule, kernel.fallback, kernel.source)
        for region in regions
        for kernel in region.kernels()
    )
    return RegionRecord(
        regions[0].name,
        regions[0].why,
        list(dict.fromkeys(source for region in regions for source in region.sources)),
        len(regions),
        kernels=[KernelRecord(*kernel) for kernel in kernels],
    )
