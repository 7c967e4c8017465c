"""A claimed part of a graph: its compiled program beside the operations that it replaces."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from warpsmith.base import cache
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.frontend.fx_tools import size_value
from warpsmith.compiler.ir.printer import fingerprint
from warpsmith.compiler.ir.program import Program
from warpsmith.compiler.options import Options
from warpsmith.compiler.schedule.sizes import dense_strides
from warpsmith.compiler.steps import KernelInfo
from warpsmith.compiler.version import compiler_version

Watcher = Callable[["Region", tuple[Any, ...]], None]
_watchers: list[Watcher] = []
_library = torch.library.Library("warpsmith", "FRAGMENT")  # type: ignore[no-untyped-call]
_operators: dict[str, "Region"] = {}
_programs: weakref.WeakValueDictionary[str, Compiled] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def watch_regions(watcher: Watcher) -> Iterator[None]:
    """Call `watcher(region, arguments)` before each region runs."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


class Region:
    """It and its `reference` take tensors and then integers, and return a tuple of tensors."""

    def __init__(
        self,
        program: Program,
        reference: fx.GraphModule,
        why: str,
        device: torch.device,
        options: Options,
    ):
        settings = options.emitter, bool(options.tune_seconds), options.choices, device
        key = cache.digest(fingerprint(program), compiler_version(), str(settings))
        # Equal regions, as in a model's layers, share their plans.
        self.compiled = _programs.setdefault(key, Compiled(program, options, device))
        # Inductor's cache knows an operator by its name alone.
        self.name = self.__name__ = f"region_{cache.digest(key, reference.code)[:12]}"
        self.reference, self.why = reference, why
        self.examples: list[Any] = []  # meta tensors and integers like those that were traced
        self.origins: list[str] = []  # the names of the nodes that supply its tensors
        self.sources = list(dict.fromkeys(d.source for d in program.definitions if d.source))

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        for watcher in _watchers:
            watcher(self, args)
        if torch.autograd.profiler._is_profiler_enabled:
            with torch.profiler.record_function(f"warpsmith::{self.name}"):
                return self.compiled(*args)
        return self.compiled(*args)

    def kernels(self) -> list[KernelInfo]:
        return self.compiled.kernels()

    def as_operator(self) -> Any:
        """The region as an operator `(tensors, sizes) -> tensors`, which Inductor can call."""
        if self.name not in _operators:
            _operators[self.name] = self
            _library.define(f"{self.name}(Tensor[] tensors, SymInt[] sizes) -> Tensor[]")  # type: ignore[no-untyped-call]
            _library.impl(
                self.name,
                lambda tensors, sizes: list(self(*tensors, *sizes)),
                "CompositeExplicitAutograd",
            )  # type: ignore[no-untyped-call]
            torch.library.register_fake(f"warpsmith::{self.name}", self._fake, lib=_library)
        return getattr(torch.ops.warpsmith, self.name).default

    def _fake(self, tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> list[torch.Tensor]:
        compiled = self.compiled
        sizes = dict(zip(compiled.extra_sizes, numbers, strict=True))
        sizes |= {name: tensors[n].shape[dim] for name, (n, dim) in compiled.shaped.items()}
        return [
            torch.empty_strided(
                [size_value(extent, sizes) for extent in output.shape],
                [size_value(stride, sizes) for stride in dense_strides(output.shape, order)],
                dtype=output.dtype,
                device=compiled.device,
            )
            for output, order in zip(compiled.program.outputs, compiled.program.orders, strict=True)
        ]
