"""A trace's time, shared out among the operations that did the work, with none counted twice.

The profiler nests events: `linear` holds `addmm`, which holds a `copy_`. The outermost one that
has a rule in `work` takes everything inside it. On a device, its time is that of its kernels.
"""

import functools
import marshal
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from warpsmith.analysis import activities, operands, work
from warpsmith.analysis.spans import Nest
from warpsmith.analysis.trace.events import DEVICE, Kind, Trace

NODE = "autograd::engine::evaluate_function: "
REGION = "warpsmith::"
INDUCTOR_GRAPH = "## Call CompiledFxGraph"
INDUCTOR_KERNEL = "triton_"
OVERHEAD = "views, allocations and wrappers"
INDUCTOR_LOOPS = "Inductor's loops"
_OWN_WORK_US = 50.0  # more than a mere wrapper spends


@dataclass
class Operation:
    row: int  # of the trace; -1 for a kernel that no operator launched
    name: str
    time_us: float = 0.0
    node: int = -1  # the row of the autograd node around it
    in_optimizer: bool = False
    whole: bool = True  # False for time that is in the row's event but in no operation
    events: int = 0  # on a CPU, the operators that it is made of
    kernels: list[tuple[str, float]] = field(default_factory=list)
    busy_until: float = -math.inf

    def add_kernel(self, name: str, start: float, end: float) -> None:
        """In the order of their starts. A library may run several at once, on its own streams."""
        self.time_us += max(end - max(start, self.busy_until), 0.0)
        self.busy_until = max(self.busy_until, end)
        self.kernels.append((name, end - start))


class Tree:
    """The operators of a trace, each with its parent. Indices are rows of the trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        labels = trace.named(lambda it: it.startswith((REGION, INDUCTOR_GRAPH, "Optimizer.")))
        self.mask = trace.of(Kind.OPERATOR) | (trace.of(Kind.ANNOTATION) & labels)
        rows = np.flatnonzero(self.mask)
        self.names = {r: trace.names[n] for r, n in zip(rows.tolist(), trace.name[rows].tolist())}
        self.durations = dict(zip(self.names, (trace.end - trace.start)[rows].tolist()))
        self.parents: dict[int, int] = {}
        stacks: dict[int, list[tuple[int, float]]] = {}
        for row, lane, end in zip(self.names, trace.lane[rows].tolist(), trace.end[rows].tolist()):
            stack = stacks.setdefault(lane, [])
            while stack and (stack[-1][1] <= trace.start[row] or stack[-1][1] + 0.01 < end):
                stack.pop()
            self.parents[row] = stack[-1][0] if stack else -1
            stack.append((row, end))
        self._parsed = functools.cache(
            lambda at: operands.of_recorded(*marshal.loads(trace.signatures[at]))
        )

    def arguments(self, row: int) -> list[Any]:
        """Empty unless shapes were recorded."""
        if row < 0 or self.trace.signature is None or self.trace.signature[row] < 0:
            return []
        return self._parsed(int(self.trace.signature[row]))

    def operations(self, elapsed: Callable[[int], float] | None = None) -> list[Operation]:
        """`elapsed` gives a row's time on the device, where the trace has no kernels."""
        if self.trace.of(*DEVICE).any():
            return self._on_device()
        own = dict(self.durations)
        for row, parent in self.parents.items():
            if parent >= 0:
                own[parent] -= self.durations[row]
        busy = {r for r, time in own.items() if time > max(self.durations[r] / 2, _OWN_WORK_US)}
        found, working = [], activities.working_operators(self.trace)
        for row, operation in self._owners(busy):
            name, parent = self.names[row], self.parents[row]
            working[row] |= parent >= 0 and working[parent]
            operation.events += 1
            if operation.whole and operation.row == row:
                operation.time_us = elapsed(row) if elapsed else self.durations[row]
                if working[row] or not name.startswith("aten::"):
                    found.append(operation)
            elif not operation.whole and name.startswith(INDUCTOR_GRAPH) and not elapsed:
                operation.name, operation.time_us = INDUCTOR_LOOPS, max(own[row], 0.0)
                found.append(operation)
            elif not operation.whole and working[row] and not elapsed:
                operation.name, operation.time_us = OVERHEAD, max(own[row], 0.0)
                found.append(operation)
        return found

    def _on_device(self) -> list[Operation]:
        """Collectives and copies to or from the host have causes of their own, and are left out."""
        trace, over_bus = self.trace, activities.crossing_copies(self.trace)
        rows = np.flatnonzero(trace.of(Kind.KERNEL, Kind.COPY, Kind.MEMSET) & ~over_bus)
        calls = trace.launches(rows)
        inner = Nest(trace, self.mask).around(
            trace.lane[calls], trace.start[calls], trace.start[calls]
        )
        launchers = np.where(calls >= 0, inner, -1).tolist()
        owners = dict(self._owners(set(launchers)))
        found: list[Operation] = []
        for row, launcher in zip(rows.tolist(), launchers):
            kernel = trace.names[trace.name[row]]
            operation = owners.get(launcher) or Operation(-1, "", whole=False)
            if not operation.whole:
                operation = Operation(
                    launcher, kernel, 0.0, operation.node, operation.in_optimizer, whole=False
                )
            if not operation.kernels:
                found.append(operation)
            operation.add_kernel(kernel, float(trace.start[row]), float(trace.end[row]))
        return sorted(found, key=lambda operation: operation.row)

    def _owners(self, busy: set[int]) -> Iterator[tuple[int, Operation]]:
        """For each row, the operation that it is or is part of. `busy` rows work by themselves."""
        holders: set[int] = set()  # of something that works
        for row in reversed(self.parents):
            if row in holders or not work.is_free(self.names[row]):
                holders.add(self.parents[row])
        owners = {-1: Operation(-1, "", whole=False)}
        for row, parent in self.parents.items():
            name, above = self.names[row], owners[parent]
            if above.whole:
                owners[row] = above
            else:
                whole = _is_known(name) or (_may_work(name) and (row in busy or row not in holders))
                node = row if name.startswith(NODE) else above.node
                optimizing = above.in_optimizer or name.startswith("Optimizer.")
                owners[row] = Operation(row, name, 0.0, node, optimizing, whole)
            yield row, owners[row]


@functools.lru_cache(4096)
def _is_known(name: str) -> bool:
    return work.has_rule(name) or name.startswith((REGION, INDUCTOR_KERNEL))


@functools.lru_cache(4096)
def _may_work(name: str) -> bool:
    others = ("autograd::", "torch::", "c10d", "_c10d", "profiler::")
    return "::" in name and not name.startswith(others) and not work.is_free(name)
