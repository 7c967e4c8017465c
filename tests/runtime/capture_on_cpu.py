"""Stands in for PyTorch's capture and streams, so that graph plans run on a CPU.

A capture keeps the operators that ran and undoes their effects. A replay runs those alone, on the
same memory, with none of the Python, and in a random order among those that the streams allow.
"""

import contextlib
import random
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from warpsmith.base.errors import Unsupported
from warpsmith.measure import state, trees
from warpsmith.planner import capturing
from warpsmith.runtime import capture, lanes, streams


class Stream:
    """`tail` holds the calls that its next one must follow. An event is such a set."""

    def __init__(self):
        self.tail = frozenset()

    def record_event(self):
        return self.tail

    def wait_event(self, event):
        self.tail |= event

    def wait_stream(self, other):
        self.tail |= other.tail


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.after, self.found, self.made = [], [], {}, set()
        self.stream, self.order = Stream(), random.Random(0)

    def record(self, work):
        try:
            with state.random_state_kept(), self:
                return work()
        finally:
            for storage, before in self.found.items():
                storage.copy_(before)

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            if not trees.is_wrapped_float(args[0]):
                raise Unsupported("it cannot be captured (it reads a value on the host)")
            return operator(*args)
        if torch.Tag.inplace_view in operator.tags or "set_" in str(operator):
            return operator(*args, **kwargs or {})
        given = storages((args, kwargs))
        self.found |= {each: each.clone() for each in given - self.made - self.found.keys()}
        result = operator(*args, **kwargs or {})
        self.made |= (fresh := storages(result) - given)
        if (fresh and "empty" not in str(operator)) or operator._schema.is_mutable:
            self.after.append(self.stream.tail)
            self.stream.tail = frozenset([len(self.calls)])
            call = tree_map_only(torch.Tensor, alias, (args, kwargs or {}, result))
            self.calls.append((operator, *call))
        return result

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        done = set()
        while len(done) < len(self.calls):
            ready = [n for n, after in enumerate(self.after) if n not in done and after <= done]
            done.add(at := self.order.choice(ready))
            operator, args, kwargs, result = self.calls[at]
            for room, value in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs))):
                if torch.is_tensor(room) and not room.is_set_to(value):
                    room.copy_(value)


def storages(tree):
    return {x.untyped_storage() for x in tree_leaves(tree) if torch.is_tensor(x)}


def alias(tensor):
    """As a graph does, it keeps the address and the layout, and counts no writes."""
    return tensor if tensor.ndim == 0 and not tensor.requires_grad else tensor.data


class Stopwatch:
    def __init__(self):
        self.count = 0

    def timing(self):
        self.count += 1
        return contextlib.nullcontext()

    def seconds(self):
        return [1e-5] * self.count


class Machine:
    def __init__(self):
        self.tapes, self.active, self.pool_bytes, self.most_bytes = [], None, 1000, 2**30
        self.lanes = [Stream() for _ in range(lanes.MOST_LANES)]

    def capture(self, work, device, beside=None):
        self.active = tape = Tape()
        self.tapes.append(tape)
        for stream in self.lanes:
            stream.tail = frozenset()
        try:
            result = tape.record(work)
        finally:
            self.active = None
        graph = types.SimpleNamespace(instantiate=lambda: None, replay=tape.replay)
        return capture.Capture(graph, result, self.pool_bytes)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.active.stream = self.active.stream, stream
        try:
            yield
        finally:
            self.active.stream = before


def install(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(capturing, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(capture, "capture", machine.capture)
    monkeypatch.setattr(capture, "current_stream", lambda device: 7)
    monkeypatch.setattr(capture, "is_capturing", lambda: machine.active is not None)
    monkeypatch.setattr(capture, "most_bytes", lambda device: machine.most_bytes)
    monkeypatch.setattr(streams, "Stopwatch", Stopwatch)
    monkeypatch.setattr(streams, "launches_on", lambda stream: bool(stream.tail))
    monkeypatch.setattr(streams, "new_streams", lambda device: machine.lanes)
    monkeypatch.setattr(torch.cuda, "stream", machine.stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: machine.active.stream)
    return machine
