"""From the profiler's events, as old and new versions write them, to a `Trace`."""

import marshal
import re
from array import array
from typing import Any

import numpy as np

from warpsmith.analysis.trace.events import Kind, Trace
from warpsmith.analysis.trace.stream import NotATrace
from warpsmith.base.errors import InputError

MOST_EVENTS = 50_000_000
MOST_NAMES = 1_000_000
MOST_NAME_TEXT = 256 * 2**20  # characters in all distinct names
MOST_LANES = 100_000
MOST_SHAPED = 300_000  # operators whose recorded inputs are kept
_MOST_SHAPE_BYTES = 64 * 2**20
_INPUTS = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")

_CATEGORIES: dict[Any, int] = {
    "kernel": Kind.KERNEL,
    "gpu_memcpy": Kind.COPY,
    "gpu_memset": Kind.MEMSET,
    "cuda_runtime": Kind.CALL,  # HIP's too
    "cuda_driver": Kind.CALL,
    "cpu_op": Kind.OPERATOR,
    "user_annotation": Kind.ANNOTATION,
    "python_function": Kind.PYTHON,
    "overhead": Kind.OVERHEAD,
    # Older versions.
    "Kernel": Kind.KERNEL,
    "Memcpy": Kind.COPY,
    "Memset": Kind.MEMSET,
    "Runtime": Kind.CALL,
    "Operator": Kind.OPERATOR,
}
_LEGACY_PROCESS = "CPU functions"  # the autograd profiler's events have no category
_COLLECTIVE = re.compile(r"(void )?(\w+::)*([nr]ccl|msccl)", re.IGNORECASE)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # would make a name of each object
_LAST_TIME = 1e18
_NO_ARGS: dict[str, Any] = {}


class Columns:
    """Give it events with `add`, then call `finish`."""

    def __init__(self) -> None:
        self._columns: dict[str, array] = {
            "kind": array("B"),
            "name": array("i"),
            "start": array("d"),
            "end": array("d"),  # the duration, until `finish`
            "lane": array("i"),
            "correlation": array("q"),
        }
        self._names: dict[str, int] = {}
        self._name_text = 0
        self._collectives: set[int] = set()  # names
        self._lanes: dict[tuple[Any, Any], int] = {}
        self._groups: dict[int, tuple[str | None, int | None]] = {}
        self._malformed = 0
        self._shaped: dict[int, int] = {}  # for an event, its signature
        self._signatures: dict[bytes, int] = {}
        self._shape_bytes = 0

    def __len__(self) -> int:
        return len(self._columns["kind"])

    def add(self, events: list[Any]) -> None:
        """This loop runs once for each event of a file, so it calls as little as it can."""
        kinds, names, starts, durations, lanes, correlations = (
            column.append for column in self._columns.values()
        )
        known_names, known_lanes, kernel, call = self._names, self._lanes, Kind.KERNEL, Kind.CALL
        for event in events:
            try:
                if event.get("ph") != "X":
                    continue
                kind = _CATEGORIES.get(event.get("cat"))
                if kind is None:
                    if event.get("pid") != _LEGACY_PROCESS:
                        continue
                    kind = Kind.OPERATOR
                start, duration = float(event["ts"]), float(event["dur"])
                if not (0 <= duration < _LAST_TIME and -_LAST_TIME < start < _LAST_TIME):
                    raise ValueError
                name = known_names.get(event["name"])
                if name is None:
                    name = self._new_name(event["name"])
                place = event.get("pid"), event.get("tid")
                lane = known_lanes.setdefault(place, len(known_lanes))
                correlation = -1
                if kind <= call:
                    args = event.get("args") or _NO_ARGS
                    correlation = int(args.get("correlation", -1))
                    if kind is kernel and (name in self._collectives or "Collective name" in args):
                        kind = Kind.COLLECTIVE
                        self._groups[len(self)] = _group(args)
                correlations(correlation)  # first, since it alone can refuse a value
            except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
                self._groups.pop(len(self), None)
                self._malformed += 1
                continue
            if kind is Kind.OPERATOR and len(self._shaped) < MOST_SHAPED:
                self._keep_inputs(event.get("args"))
            kinds(kind)
            names(name)
            starts(start)
            durations(duration)
            lanes(lane)
        self._check_limits()

    def _keep_inputs(self, args: Any) -> None:
        if isinstance(args, dict) and _INPUTS[0] in args and self._shape_bytes < _MOST_SHAPE_BYTES:
            key = marshal.dumps([args.get(name) for name in _INPUTS], 2)
            self._shape_bytes += len(key) * (key not in self._signatures)
            self._shaped[len(self)] = self._signatures.setdefault(key, len(self._signatures))

    def _new_name(self, name: str) -> int:
        name = _ADDRESS.sub("", name)
        if name not in self._names:
            if _COLLECTIVE.match(name):
                self._collectives.add(len(self._names))
            self._names[name] = len(self._names)
            self._name_text += len(name)
        return self._names[name]

    def _check_limits(self) -> None:
        for count, most, what in (
            (len(self), MOST_EVENTS, "events"),
            (len(self._names), MOST_NAMES, "distinct names"),
            (self._name_text, MOST_NAME_TEXT, "characters in distinct names"),
            (len(self._lanes), MOST_LANES, "threads and streams"),
        ):
            if count > most:
                raise InputError(f"it is past the limit of {most:,} {what}. Record fewer steps")

    def finish(self, source: str, metadata: dict[str, Any]) -> Trace:
        if not len(self):
            broken = f" ({self._malformed:,} entries are malformed)" * bool(self._malformed)
            raise NotATrace(f"it has no operator, kernel or other event of PyTorch's{broken}")
        # Names and lanes are numbered in sorted order, so that the file's order leaves no mark.
        names, name_numbers = _sorted(list(self._names))
        lanes, lane_numbers = _sorted([f"{pid}/{tid}" for pid, tid in self._lanes])
        columns = {key: np.asarray(self._columns.pop(key)) for key in list(self._columns)}
        columns["name"] = name_numbers[columns["name"]]
        columns["lane"] = lane_numbers[columns["lane"]]
        first = float(columns["start"].min())
        columns["start"] -= first
        columns["end"] += columns["start"]
        order = _order(columns)
        for key in columns:
            columns[key] = columns[key][order]
        trace = Trace(**columns, names=names, lanes=lanes)  # type: ignore[arg-type]
        trace.source, trace.metadata = source, metadata
        trace.origin_ns = round(first * 1000) + (whole(metadata, "baseTimeNanoseconds") or 0)
        rows = np.flatnonzero(trace.of(Kind.COLLECTIVE)).tolist()
        trace.groups = {row: self._groups[int(order[row])] for row in rows}
        if self._shaped:
            signature = np.full(len(order), -1, np.int32)
            signature[list(self._shaped)] = list(self._shaped.values())
            trace.signature, trace.signatures = signature[order], list(self._signatures)
        if self._malformed:
            trace.notes.append(f"{source}: left out {self._malformed:,} malformed events")
        return trace


def whole(holder: Any, key: str) -> int | None:
    """A whole number from a dict, which a tool that rewrote the file may spell 1.0 or "1"."""
    try:
        number = int(holder[key])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return number if abs(number) < 2**63 else None


def _group(args: dict[str, Any]) -> tuple[str | None, int | None]:
    if args.get("Collective name") in ("send", "recv"):
        return None, None
    return str(args.get("Process Group Name", "")), whole(args, "Seq")


def _sorted(texts: list[str]) -> tuple[list[str], np.ndarray]:
    """The distinct texts in order, and where each of the given ones went."""
    numbers = {text: number for number, text in enumerate(sorted(set(texts)))}
    return list(numbers), np.array([numbers[text] for text in texts], np.int32)


def _order(columns: dict[str, np.ndarray]) -> np.ndarray:
    """By start; among equals, the longest and then the outermost kind first."""
    order = np.argsort(columns["start"], kind="stable")
    tied = np.zeros(len(order), bool)
    tied[1:] = np.diff(columns["start"][order]) == 0
    tied[:-1] |= tied[1:]
    rows = order[tied]
    last_first = [columns[key][rows] for key in ("correlation", "lane", "name")]
    last_first += [~columns["kind"][rows], -columns["end"][rows], columns["start"][rows]]
    order[tied] = rows[np.lexsort(last_first)]
    return order
