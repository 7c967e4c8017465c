"""A claimed part of a graph: its compiled program beside the operations that it replaces."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from warpsmith.base import cache
from warpsmith.compiler import operators
from warpsmith.compiler.compiled import Compiled, key_of, shared
from warpsmith.compiler.derivative.pair import Order
from warpsmith.compiler.ir.program import Program
from warpsmith.compiler.options import Options
from warpsmith.compiler.steps import KernelInfo
from warpsmith.compiler.training import Trainable, labelled, trainable

Watcher = Callable[["Region", tuple[Any, ...]], None]
_watchers: list[Watcher] = []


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
        self.compiled = shared(program, options, device)
        # Inductor's cache knows an operator by its name alone.
        key = key_of(program, options, device)
        self.name = self.__name__ = f"region_{cache.digest(key, reference.code)[:12]}"
        self.reference, self.why, self.device = reference, why, device
        self.examples: list[Any] = []  # meta tensors and integers like those that were traced
        self.origins: list[str] = []  # the names of the nodes that supply its tensors
        self.attached: tuple[int, ...] = ()  # the outputs that require grad in eager
        self.sources = list(dict.fromkeys(d.source for d in program.definitions if d.source))

    @property
    def compiled(self) -> Compiled:
        return self.trainable.compiled

    @compiled.setter
    def compiled(self, compiled: Compiled) -> None:
        self.trainable: Trainable = trainable(compiled)

    def announce(self, args: tuple[Any, ...]) -> None:
        for watcher in _watchers:
            watcher(self, args)

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        self.announce(args)
        with labelled(self.name):
            return self.trainable(args, self.reference, self.attached)

    def kernels(self) -> list[KernelInfo]:
        """Those of its gradients too."""
        return list(dict.fromkeys(k for part in self.trainable.programs() for k in part.kernels()))

    def choices(self) -> dict[str, Any]:
        return {k: v for part in self.trainable.programs() for k, v in part.choices().items()}

    def as_operator(self, wanted: Mapping[int, Order], sizes: Mapping[str, int]) -> Any:
        """The region as an operator, with gradients for the `wanted` inputs at sizes like these."""
        if not wanted:
            return operators.define(self.name, self.compiled, self)
        passes = self.trainable.derived(wanted, sizes, self.device)
        return operators.define_differentiable(self.name, passes, self.attached, self.announce)
