"""The ways of running a model that `optimize` chooses among."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch

from warpsmith.base.errors import InputError
from warpsmith.compiler.backend import Backend, Options, Region
from warpsmith.planner import dynamo
from warpsmith.report.optimize import KernelRecord, LeftRecord, RegionRecord

Call = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

EAGER = "eager"
_REST: dict[str, Literal["aten", "inductor"]] = {
    "warpsmith+inductor": "inductor",
    "warpsmith": "aten",
}
# Likeliest winner first, so that a short budget is spent where it counts.
NAMES = (EAGER, *_REST, "torch.compile")


def select(names: Sequence[str] | None, device: torch.device) -> list[str]:
    """The plans to try, in order."""
    if names is None:
        return [name for name in NAMES if device.type == "cuda" or _REST.get(name) != "inductor"]
    known = ", ".join(NAMES)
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
        self._backend: Backend | None = None
        self._callers: list[dynamo.Compiled] = []
        if name in _REST:
            options = Options(rest=_REST[name], tune_seconds=tune_seconds, choices=choices)
            self._backend = Backend(options)

    def caller(self, functions: Iterable[Callable[..., Any]]) -> Call:
        if self.name == EAGER:
            return _plain
        compiler = dynamo.inductor if self._backend is None else self._compile
        self._callers.append(dynamo.Compiled(compiler, functions))
        return self._callers[-1]

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        assert self._backend is not None
        with dynamo.eager_random_numbers(graph):
            return self._backend(graph, inputs)

    def close(self) -> None:
        for caller in self._callers:
            caller.close()

    @property
    def graphs(self) -> int:
        return sum(caller.graphs for caller in self._callers)

    @property
    def direct(self) -> bool:
        return bool(self._callers) and self._callers[0].direct

    def choices(self) -> dict[str, Any]:
        # Schedules that were loaded count even if no call has needed them yet.
        return {} if self._backend is None else self._given | self._backend.choices()

    def regions(self) -> list[RegionRecord]:
        alike: dict[str, list[Region]] = collections.defaultdict(list)
        for region in () if self._backend is None else self._backend.regions:
            alike[region.name].append(region)
        return [_describe(regions) for regions in alike.values()]

    def left(self) -> list[LeftRecord]:
        left = () if self._backend is None else self._backend.left
        counts = collections.Counter((item.operation, item.reason, item.source) for item in left)
        return [LeftRecord(*key, count) for key, count in counts.most_common()]


def _describe(regions: list[Region]) -> RegionRecord:
    kernels = dict.fromkeys(
        (kernel.name, kernel.emitter, kernel.why, kernel.schedule, kernel.fallback)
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
