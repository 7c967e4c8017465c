"""One rank's figures, from its trace."""

import numpy as np

from warpsmith.analysis import activities, idle, timeline
from warpsmith.analysis.spans import Spans, shares
from warpsmith.analysis.trace.events import DEVICE, HOST, Kind, Trace
from warpsmith.report.profile import Cause, Load, RankRecord

SHORT_KERNEL_US = 5.0  # about what it costs to start and end one
SHORT_OPERATOR_US = 20.0  # on a CPU, where the dispatcher and the profiler take most of that
_MOST_NAMES = 20


def summarise(trace: Trace, rank: int, with_timeline: bool = True) -> RankRecord:
    record = RankRecord(rank, trace.source, trace.device)
    if (host := trace.of(*HOST)).any():
        record.host_us = float(trace.end[host].max() - trace.start[host].min())
    counts = np.bincount(trace.name[activities.kernel_launches(trace)])
    record.launches = {trace.names[name]: int(counts[name]) for name in np.flatnonzero(counts)}
    if trace.of(*DEVICE).any():
        _add_device(record, trace)
        gaps = idle.of_device(trace)
    else:
        operators = np.flatnonzero(idle.working_operators(trace))
        record.top = shares(trace, operators, most=_MOST_NAMES)
        record.loads = _by_usual_bound(trace, operators, Spans.of(trace, operators).total)
        gaps = idle.of_host(trace)
    record.stalls = gaps.stalls
    if with_timeline:
        record.timeline = timeline.picture(trace, gaps)
    return record


def _add_device(record: RankRecord, trace: Trace) -> None:
    kernels, collectives = trace.of(Kind.KERNEL, Kind.COLLECTIVE), trace.of(Kind.COLLECTIVE)
    record.kernels, record.collectives = int(kernels.sum()), int(collectives.sum())
    record.top = shares(trace, np.flatnonzero(kernels), most=_MOST_NAMES)
    busy = Spans.of(trace, trace.of(*DEVICE))
    record.span_us, record.idle_us = float(busy.end[-1] - busy.start[0]), busy.between().total
    compute, communication = Spans.of(trace, trace.of(Kind.KERNEL)), Spans.of(trace, collectives)
    record.compute_us, record.communication_us = compute.total, communication.total
    hidden = compute.shared(communication)
    if record.communication_us:
        record.overlap_percent = 100 * hidden / record.communication_us
    in_kernels = Spans.of(trace, kernels).total
    record.copy_us = max(busy.total - in_kernels, 0.0)

    # Time counts once: as compute if any ran, else as communication, else as a copy.
    crossing = trace.of(Kind.COPY)
    crossing &= trace.named(activities.UPLOAD) | trace.named(activities.DOWNLOAD)
    crossing_us = Spans.of(trace, kernels | crossing).total - in_kernels
    loads = _load(trace, "copies", np.flatnonzero(crossing), crossing_us)
    exposed = record.communication_us - hidden
    loads += _load(trace, "communication", np.flatnonzero(collectives), exposed)
    rest = np.flatnonzero(trace.of(*DEVICE) & ~collectives & ~crossing)
    loads += _by_usual_bound(trace, rest, record.compute_us + record.copy_us - crossing_us)
    record.loads = sorted(loads, key=lambda load: -load.time_us)


def _by_usual_bound(trace: Trace, rows: np.ndarray, total: float) -> list[Load]:
    """Shares of `total`, which is less than the sum of the durations where streams overlap."""
    causes = np.zeros(len(trace.names), np.uint8)
    for name in np.unique(trace.name[rows]):
        causes[name] = idle.CAUSES.index(activities.usual_bound(trace.names[name]))
    causes, durations = causes[trace.name[rows]], trace.end[rows] - trace.start[rows]
    causes[trace.of(Kind.COPY, Kind.MEMSET)[rows]] = idle.CAUSES.index("memory")
    short = np.where(trace.kind[rows] == Kind.OPERATOR, SHORT_OPERATOR_US, SHORT_KERNEL_US)
    causes[durations < short] = idle.CAUSES.index("launches")
    times = np.bincount(causes, durations)
    return [
        load
        for at in np.flatnonzero(times)
        for load in _load(
            trace, idle.CAUSES[at], rows[causes == at], float(total * times[at] / times.sum())
        )
    ]


def _load(trace: Trace, cause: Cause, rows: np.ndarray, time: float) -> list[Load]:
    return [Load(cause, time, len(rows), shares(trace, rows))] if len(rows) and time > 0 else []
