"""One rank's events, as columns."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


class Kind(enum.IntEnum):
    KERNEL = 0  # one that computes
    COLLECTIVE = 1  # a kernel that communicates
    COPY = 2
    MEMSET = 3
    CALL = 4  # into CUDA's runtime or driver, or HIP
    OPERATOR = 5
    ANNOTATION = 6  # a `record_function` range
    PYTHON = 7  # a frame, recorded under `with_stack=True`
    OVERHEAD = 8  # the profiler's own work


DEVICE = (Kind.KERNEL, Kind.COLLECTIVE, Kind.COPY, Kind.MEMSET)
HOST = (Kind.CALL, Kind.OPERATOR, Kind.ANNOTATION, Kind.PYTHON)


@dataclass
class Trace:
    """Row i of every column is one event. Rows are in order of start, an enclosing event first."""

    kind: np.ndarray
    name: np.ndarray  # an index into `names`
    start: np.ndarray  # microseconds after `origin_ns`
    end: np.ndarray
    lane: np.ndarray  # an index into `lanes`
    correlation: np.ndarray  # what a device event shares with the call that launched it, or -1
    names: list[str]
    lanes: list[str]  # a host thread or a device stream
    source: str = ""
    rank: int | None = None
    world_size: int | None = None
    device: str | None = None
    origin_ns: int = 0  # on the recording machine's clock
    # For the row of a collective: its process group and sequence number, as far as recorded.
    # One that only sends or only receives has no group.
    groups: dict[int, tuple[str | None, int | None]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # the file's other top-level keys
    # For each row, an index into `signatures`, or -1: an operator's recorded inputs, marshalled.
    signature: np.ndarray | None = None
    signatures: list[bytes] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.kind)

    def of(self, *kinds: Kind) -> np.ndarray:
        """A mask of the rows of these kinds."""
        wanted = np.zeros(len(Kind), bool)
        wanted[list(kinds)] = True
        return wanted[self.kind]

    def named(self, test: Callable[[str], object]) -> np.ndarray:
        """A mask of the rows whose name passes the test, which sees each name once."""
        return np.array([bool(test(name)) for name in self.names], bool)[self.name]

    def mask(self, rows: np.ndarray) -> np.ndarray:
        """A mask of these rows; -1 is none."""
        mask = np.zeros(len(self), bool)
        mask[rows[rows >= 0]] = True
        return mask

    def launches(self, rows: np.ndarray) -> np.ndarray:
        """The row of the call that launched each of these device events, or -1."""
        calls = np.flatnonzero(self.of(Kind.CALL) & (self.correlation >= 0))
        if not len(calls):
            return np.full(len(rows), -1)
        calls = calls[np.argsort(self.correlation[calls], kind="stable")]
        wanted = self.correlation[rows]
        found = calls[np.searchsorted(self.correlation[calls], wanted).clip(max=len(calls) - 1)]
        return np.where(self.correlation[found] == wanted, found, -1)
