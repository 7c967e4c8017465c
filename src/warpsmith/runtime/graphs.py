"""A function that replays CUDA graphs of itself: when it captures, what it keeps, and why not.

The function takes tensors and numbers, returns a sequence, and has no effect but on its arguments.
"""

import collections
import itertools
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd import forward_ad

from warpsmith.base.errors import Unsupported
from warpsmith.measure import memory, trees
from warpsmith.measure.reference import summary
from warpsmith.runtime import capture
from warpsmith.runtime.graph_call import Replay

MOST_GRAPHS = 256
MOST_PENDING = 4  # calls of one shape that wait for their backward at once
_MOST_SHAPES = 4096
_LARGE_BYTES = 2**20  # copying this much takes longer than launching the copy
_WEIGHT_MOVES = 3  # a weight that has moved so often is copied in, like any argument
_RESTFUL_CALLS = 32  # after so many in one place, a large argument is read there again
_ticks = itertools.count()


@dataclass
class _Stay:
    """An argument's address, and for how many calls in a row it has had it."""

    place: int = 0
    calls: int = 0


@dataclass(eq=False)
class _Shape:
    """What is known for one set of sizes, modes and stream."""

    calls: int = 0  # that ran plainly, since the last capture
    warm: bool = False  # whether each pass has run, so that nothing is left to compile or tune
    used: int = 0
    replays: list[Replay] = field(default_factory=list)
    stays: dict[int, _Stay] = field(default_factory=dict)  # of large arguments that are copied in
    refusal: str | None = None


class Graphs:
    """The graphs of several functions, under one bound on their memory.

    With `hurry`, a shape is captured as soon as it can be.
    """

    def __init__(self, branch: bool) -> None:
        self.branch, self.hurry = branch, False
        self.replayed = self.plain = 0  # calls
        self.reasons: dict[str, None] = {}  # why some ran plainly
        self.functions: dict[object, Graphed] = {}
        self.shapes: list[_Shape] = []  # those that have graphs
        self.lock = threading.RLock()

    @property
    def replays(self) -> list[Replay]:
        return [replay for shape in self.shapes for replay in shape.replays]

    def clear(self) -> None:
        self.functions, self.shapes = {}, []

    def admit(self, shape: _Shape, replay: Replay) -> None:
        """Make room by dropping the shapes that were used longest ago."""
        most = capture.most_bytes(replay.device)
        if replay.bytes + sum(other.bytes for other in shape.replays) > most:
            raise Unsupported(f"its graph takes {replay.bytes:,} bytes, of {most:,.0f} allowed")
        shape.replays.append(replay)
        others = (each for each in self.shapes if each.replays and each is not shape)
        self.shapes = [*sorted(others, key=lambda each: each.used), shape]
        while len(self.shapes) > MOST_GRAPHS or sum(each.bytes for each in self.replays) > most:
            self.shapes.pop(0).replays = []


class Graphed:
    """`weights` are the arguments that are expected to stay where they are. The caller sees to it
    that their shapes and strides never change, nor any tensor's dtype or kind, as Dynamo's guards
    do."""

    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device,
        weights: Collection[int],
        graphs: Graphs,
    ) -> None:
        self._function, self._device, self._graphs = function, device, graphs
        self._weights = frozenset(weights)
        self._others: list[int] | None = None
        self._shapes: dict[object, _Shape] = {}
        self._moves: collections.Counter[int] = collections.Counter()
        self._pardons: collections.Counter[int] = collections.Counter()
        self._captures = 0

    def __call__(self, *args: Any) -> Sequence[Any]:
        graphs = self._graphs
        if _watched():
            return self._function(*args)  # type: ignore[no-any-return]
        key = self._key(args)
        if (shape := self._shapes.get(key)) is None:
            if len(self._shapes) >= _MOST_SHAPES:
                self._shapes = {k: each for k, each in self._shapes.items() if each.replays}
            shape = self._shapes[key] = _Shape()
        shape.used = next(_ticks)
        if shape.stays and not shape.refusal:  # or no graph would replace the one it has
            self._count_stays(shape, args)
        for replay in shape.replays:
            with replay.lock:
                if not replay.busy and replay.fits(args):
                    graphs.replayed += 1
                    return replay(args)
        with graphs.lock:
            if made := self._capture(shape, args):
                with made.lock:
                    if not made.busy:  # another thread may have been quicker
                        graphs.replayed += 1
                        return made(args)
        return self._plainly(shape, args)

    def _key(self, args: Sequence[Any]) -> object:
        if self._others is None:
            here = {n for n in self._weights if getattr(args[n], "device", None) == self._device}
            self._others = [n for n in range(len(args)) if n not in here]
        key: list[Any] = [capture.current_stream(self._device), capture.modes(self._device)]
        for value in map(args.__getitem__, self._others):
            if not isinstance(value, torch.Tensor):
                key.append(repr(value))  # or 1 would equal True, and 0.0 equal -0.0
            elif value.ndim or value.device == self._device:
                key += value.shape, value.stride()
            else:
                key.append(repr(value.item()))  # kernels get it as a number
        return tuple(key)

    def _plainly(self, shape: _Shape, args: Sequence[Any]) -> Sequence[Any]:
        self._graphs.plain += 1
        results: Sequence[Any] = self._function(*args)
        shape.calls += 1
        if not shape.warm:
            given = set(map(id, args))
            made = (x for x in results if id(x) not in given)
            nodes = [node for x in made if (node := getattr(x, "grad_fn", None))]
            shape.warm = not nodes
            if nodes and not torch.is_grad_enabled():
                shape.refusal = "it switches gradients on"
                self._graphs.reasons[shape.refusal] = None
            for node in nodes:
                node.register_hook(lambda *_: setattr(shape, "warm", True))
        return results

    def _capture(self, shape: _Shape, args: Sequence[Any]) -> Replay | None:
        """A capture costs as much as many calls. The more there have been, the more often a shape
        must have come, so that shapes which keep changing cost few."""
        self._drop_moved(shape, args)
        due = self._graphs.hurry or shape.calls > self._captures
        in_backward = torch._C._current_graph_task_id() >= 0
        if shape.refusal or in_backward or not (due and shape.warm):
            return None
        if len(shape.replays) >= MOST_PENDING:
            return None
        shape.calls, self._captures = 0, self._captures + 1
        try:
            replay = self._new_replay(args)
            self._graphs.admit(shape, replay)
            shape.stays = {n: _Stay() for n in replay.copied if args[n].nbytes >= _LARGE_BYTES}
            return replay
        except Exception as error:
            shape.refusal = _reason(error)
        self._graphs.reasons[shape.refusal] = None
        memory.release()
        return None

    def _new_replay(self, args: Sequence[Any]) -> Replay:
        tensors = {n: x for n, x in enumerate(args) if isinstance(x, torch.Tensor)}
        for tensor in tensors.values():
            if not trees.is_plain(tensor):
                raise Unsupported("an argument is a tensor subclass, or is not a plain tensor")
            if tensor.device != self._device and (tensor.ndim or tensor.requires_grad):
                raise Unsupported(f"an argument is on {tensor.device}")
        resting = [
            n
            for n, x in tensors.items()
            if self._moves[n] < (_WEIGHT_MOVES if n in self._weights else x.nbytes >= _LARGE_BYTES)
        ]
        with capture.on(self._device):
            replay = Replay(self._function, args, self._device, resting, self._graphs.branch)
        if any(self._moves[n] >= _WEIGHT_MOVES for n in replay.resting):
            raise Unsupported("it writes to an argument that is another tensor in each call")
        return replay

    def _count_stays(self, shape: _Shape, args: Sequence[Any]) -> None:
        """Each pardon takes eight times the calls of the last, since it may cost two captures."""
        for n, stay in list(shape.stays.items()):
            now = args[n].data_ptr()
            stay.place, stay.calls = now, 1 + stay.calls * (now == stay.place)
            if stay.calls >= _RESTFUL_CALLS * 8 ** self._pardons[n]:
                self._pardon(shape, n)

    def _pardon(self, shape: _Shape, n: int) -> None:
        with self._graphs.lock:
            if shape.stays.pop(n, None):  # another thread may have been quicker
                self._pardons[n] += 1
                self._moves[n] = _WEIGHT_MOVES - 1 if n in self._weights else 0
                shape.replays = [replay for replay in shape.replays if n not in replay.copied]
                shape.calls = self._captures + 1  # it has come often enough

    def _drop_moved(self, shape: _Shape, args: Sequence[Any]) -> None:
        stale = [replay for replay in shape.replays if not replay.fits(args)]
        self._moves.update({n for replay in stale for n in replay.moved(args)})
        shape.replays = [replay for replay in shape.replays if replay not in stale]


def _watched() -> bool:
    """Whether something around the call has to see its operations, or is capturing them itself."""
    return (
        capture.is_capturing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined]
    )


def _reason(error: Exception) -> str:
    if memory.is_out_of_memory(error):
        return "there was no memory to capture it"
    return summary(error)
