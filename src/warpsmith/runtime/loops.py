"""`loop_on_device`: when a loop is captured, which captures are kept, and the loop on the host.

A step has to run before it can be captured: it may compile, tune or set things up. The loop's own
first steps serve for that, so the step never runs on a state that a plain loop would not give it,
and nothing has to be undone.
"""

import contextlib
import functools
import operator
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from warpsmith.base.errors import InputError, Unsupported
from warpsmith.measure.state import random_state
from warpsmith.runtime import capture, loop_state, surroundings, while_graph
from warpsmith.runtime.loop_state import Form

MOST_CAPTURES = 8
_TRIAL_STEPS = 2  # the first may set things up, and the second shows what every step does
_GRADIENTS = "autograd records the steps; for inference, call the loop under torch.no_grad()"
_ON_TRIAL = f"it ended within the {_TRIAL_STEPS} steps that run before a step is captured"


class LoopResult(NamedTuple):
    state: Any
    steps: torch.Tensor  # int64, on the state's device
    done: torch.Tensor  # whether the condition holds; if not, the limit ended the loop
    host_reason: str | None  # why the host ran the loop, if it did


@dataclass(eq=False)
class _Entry:
    """What is known of the step for one form of state, stream and set of modes."""

    key: tuple[Any, ...]
    survey: surroundings.Survey
    trials: int = 0
    written: set[int] = field(default_factory=set)  # the tensors that it changes in place
    graph: while_graph.WhileGraph | None = None
    refusal: str | None = None


@dataclass
class _Run:
    """One call, as far as the host has taken it. Nobody else holds its tensors."""

    form: Form
    tensors: list[torch.Tensor]
    given: list[torch.Tensor]  # what the tensors are copies of
    limit: int
    steps: int = 0
    done: bool = False

    @property
    def over(self) -> bool:
        return self.done or self.steps >= self.limit


class Loop:
    """Call it with a state. It keeps its captures for as long as it lives."""

    def __init__(
        self, step: Callable[[Any], Any], until: Callable[[Any], torch.Tensor], max_steps: int
    ) -> None:
        for name, function in (("step", step), ("until", until)):
            if not callable(function):
                raise InputError(f"{name} must be a function of the state, not {function!r:.60}")
        self._step, self._until, self._limit = step, until, _checked_limit(max_steps)
        self._entries: list[_Entry] = []  # the most recently used is last
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    @torch.compiler.disable
    def __call__(self, state: Any, *, max_steps: int | None = None) -> LoopResult:
        """`max_steps` replaces the loop's limit for this call, and needs no new capture."""
        limit = self._limit if max_steps is None else _checked_limit(max_steps)
        form, given = loop_state.read(state)
        device = given[0].device
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise InputError("a loop_on_device cannot be part of another CUDA graph")
        if reason := _obstacle(given):
            return self._finish_on_host(self._start(form, given, limit), reason)
        with self._lock, _casts_uncached(device):
            entry = self._entry(form, device)
            if entry.graph:
                form.refuse_shared(given, entry.written)
                for room, tensor in zip(entry.graph.tensors, given, strict=True):
                    room.copy_(tensor)
                return self._finish_on_device(entry.graph, form, 0, limit)
            run = self._start(form, given, limit)
            while not (run.over or entry.refusal or entry.graph):
                self._try_step(entry, run)
            if entry.graph:
                return self._finish_on_device(entry.graph, form, run.steps, limit)
            return self._finish_on_host(run, entry.refusal or _ON_TRIAL)

    def _condition(self, form: Form, tensors: list[torch.Tensor]) -> torch.Tensor:
        verdict, device = self._until(form.state(tensors)), tensors[0].device
        if not isinstance(verdict, torch.Tensor):
            raise InputError(
                f"until must return a tensor, not a {type(verdict).__name__}: "
                "leave out .item() and bool(), and write & and | for `and` and `or`"
            )
        devices = {tensor.device for tensor in tensors}
        if verdict.dtype != torch.bool or verdict.numel() != 1 or verdict.device not in devices:
            raise InputError(
                f"until must return one bool on {device}, such as (...).all(), not "
                f"{verdict.dtype} of shape {tuple(verdict.shape)} on {verdict.device}"
            )
        return verdict.reshape(())

    def _start(self, form: Form, given: list[torch.Tensor], limit: int) -> _Run:
        tensors = form.copies(given)
        return _Run(form, tensors, given, limit, done=bool(self._condition(form, tensors)))

    def _host_step(self, run: _Run) -> set[int]:
        """Returns which of the tensors the step wrote to."""
        form, old = run.form, run.tensors
        versions = [tensor._version for tensor in old]
        new = form.tensors(self._step(form.state(old)))
        written = {at for at, tensor in enumerate(old) if tensor._version != versions[at]}
        form.refuse_shared(run.given, written)
        form.refuse_shared(new, written)
        run.tensors, run.given, run.steps = form.owned(new, old), new, run.steps + 1
        run.done = bool(self._condition(form, run.tensors))
        return written

    def _finish_on_host(self, run: _Run, reason: str) -> LoopResult:
        device = run.tensors[0].device
        if device.type == "cuda" and reason != _ON_TRIAL and reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"loop_on_device runs this loop from the host: {reason}", stacklevel=4)
        while not run.over:
            self._host_step(run)
        steps, done = (torch.tensor(value, device=device) for value in (run.steps, run.done))
        return LoopResult(run.form.state(run.tensors), steps, done, reason)

    def _finish_on_device(
        self, graph: while_graph.WhileGraph, form: Form, taken: int, limit: int
    ) -> LoopResult:
        steps, done = graph.run(self._condition(form, _aliases(graph.tensors)), limit - taken)
        return LoopResult(form.state(form.copies(graph.tensors)), steps + taken, done.clone(), None)

    def _try_step(self, entry: _Entry, run: _Run) -> None:
        """Take a step from the host. After enough of them, capture the step or say why not."""
        device, drawn = run.tensors[0].device, _random_states()
        entry.written |= self._host_step(run)
        before, entry.survey = entry.survey, self._survey(device)
        entry.trials += 1
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in run.tensors):
            entry.refusal = _GRADIENTS
        elif entry.trials < _TRIAL_STEPS:
            return
        elif drawn != _random_states():
            entry.refusal = "the step draws random numbers, which a graph would repeat at each step"
        elif name := surroundings.difference(before, entry.survey):
            entry.refusal = f"the step changes `{name}` on the host, which a graph would not do"
        else:
            body = functools.partial(self._body, run.form)
            try:
                entry.graph = while_graph.WhileGraph(body, run.form.copies(run.tensors))
            except Unsupported as error:
                entry.refusal = str(error)
            self._evict(capture.most_bytes(device))

    def _body(self, form: Form, old: list[torch.Tensor]) -> tuple[list[torch.Tensor], torch.Tensor]:
        new = form.movable(form.tensors(self._step(form.state(_aliases(old)))), old)
        return new, self._condition(form, new)

    def _survey(self, device: torch.device) -> surroundings.Survey:
        return surroundings.survey({"step": self._step, "until": self._until}, device)

    def _entry(self, form: Form, device: torch.device) -> _Entry:
        key = (form, capture.current_stream(device), capture.modes(device))
        survey = self._survey(device)
        entry = next((known for known in self._entries if known.key == key), None)
        if entry:
            self._entries.remove(entry)
        if not entry or entry.survey != survey:
            entry = _Entry(key, survey)
        self._entries = [*self._entries, entry][-MOST_CAPTURES:]
        return entry

    def _evict(self, most_bytes: float) -> None:
        """The entry in use stays, whatever its size."""
        entries = self._entries
        while len(entries) > 1 and sum(e.graph.bytes for e in entries if e.graph) > most_bytes:
            del entries[0]


def _checked_limit(max_steps: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(max_steps, bool) and 0 <= (limit := operator.index(max_steps)) < 2**63:
            return limit
    raise InputError(f"max_steps must be a whole number from 0 to 2**63 - 1, not {max_steps!r:.40}")


def _obstacle(tensors: list[torch.Tensor]) -> str | None:
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        return f"the state is on several devices: {', '.join(sorted(map(str, devices)))}"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _GRADIENTS
    return while_graph.obstacle(tensors[0].device)


def _aliases(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A step may call `requires_grad_` or `t_` on what it gets."""
    return [tensor.detach() for tensor in tensors]


def _random_states() -> tuple[Any, ...]:
    _, words, *rest = np.random.get_state()
    return random_state(), random.getstate(), np.asarray(words).tobytes(), rest


@contextlib.contextmanager
def _casts_uncached(device: torch.device) -> Iterator[None]:
    """Autocast frees its copies of the weights when it ends, and a graph would still read them."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(enabled and not torch.is_autocast_enabled(device.type))
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
