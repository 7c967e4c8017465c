"""The user's example call, and what one eager run of it shows."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.base.errors import InputError
from warpsmith.measure import gradients, memory, state, trees
from warpsmith.programs.request import one_line


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def name_of(program: Any) -> str:
    return getattr(program, "__name__", None) or type(program).__name__


@dataclass
class Example:
    program: Callable[..., Any]
    inputs: trees.Arguments
    device: torch.device
    training: bool = False  # then a call is a forward and a backward pass
    eager_seconds: float | None = None  # None if eager runs out of memory
    used_up: bool = True  # whether a call changes its inputs so that it cannot be repeated

    @classmethod
    def examine(cls, program: Callable[..., Any], inputs: Any, training: bool) -> "Example":
        inputs = trees.as_arguments(inputs)
        tensors = [*trees.tensors(inputs, "").values(), *state.owned_tensors(program).values()]
        if any(tensor.is_meta for tensor in tensors):
            raise InputError("a tensor is on the meta device: plans are verified on real values")
        if training and not any(tensor.requires_grad for tensor in tensors):
            inputs = gradients.marked(inputs, gradients.float_inputs(inputs))
        example = cls(program, inputs, device_of(tensors), training)
        example.used_up = any(_is_object(node) for _, node in trees.walk(inputs, ""))
        try:
            with state.preserved(program):
                example._run_eager()
        except InputError:
            raise
        except gradients.NoGradient:
            raise InputError(
                f"training=True, but no result of {name_of(program)} has a gradient"
            ) from None
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise InputError(
                    f"{name_of(program)} fails on the example inputs, in plain PyTorch "
                    f"{'with' if training else 'without'} autograd: {one_line(error)}"
                ) from error
            example.eager_seconds = None
        if example.eager_seconds is None:
            memory.release()
        return example

    def repeatable(self, function: Callable[..., Any]) -> Callable[[], Any]:
        """A call of `function` on a copy of the inputs; on a new copy if a call uses them up."""
        if self.used_up:
            return lambda: self._bound(function, trees.cloned(self.inputs))()
        return self._bound(function, trees.cloned(self.inputs))

    @functools.cached_property
    def _parameters(self) -> list[torch.Tensor]:
        return gradients.parameters(self.program)

    def _bound(self, function: Callable[..., Any], inputs: Any) -> Callable[[], Any]:
        if self.training:
            return gradients.step(function, inputs, self._parameters)
        if isinstance(inputs, tuple | list):
            return lambda: function(*inputs)
        return lambda: function(**inputs)

    def seconds(self, call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter() - start

    def host_share(self, function: Callable[..., Any]) -> float:
        """The time in which the host issues a call, over the time until the device has run it."""
        call, shares = self.repeatable(function), []
        self.seconds(call)
        for _ in range(3):
            start = time.perf_counter()
            call()
            issued = time.perf_counter() - start
            shares.append(issued / (issued + self.seconds(lambda: None)))
        return statistics.median(shares)

    def _run_eager(self) -> None:
        inputs = trees.cloned(self.inputs)
        self.eager_seconds = self.seconds(self._bound(self.program, inputs))
        self.used_up = not _interchangeable(self.inputs, inputs)
        # The first call also loads libraries, which on a GPU can take most of its time.
        if self.eager_seconds < (1.0 if self.device.type == "cpu" else math.inf):
            self.eager_seconds = self.seconds(self.repeatable(self.program))


def _is_object(node: Any) -> bool:
    return not isinstance(node, tuple | list | dict) and bool(trees.children(node))


def _interchangeable(before: Any, after: Any) -> bool:
    """Floats may be overwritten, but a cache that has grown or moved on is another call."""
    old, new = dict(trees.walk(before, "")), dict(trees.walk(after, ""))
    return old.keys() == new.keys() and all(_alike(old[path], new[path]) for path in old)


def _alike(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, torch.Tensor):
        return old.shape == new.shape if old.is_floating_point() else trees.same_bits(old, new)
    return old == new if isinstance(old, int | str) else True
