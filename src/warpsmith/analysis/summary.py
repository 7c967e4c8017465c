"""One rank's figures, from its trace."""

import numpy as np

from warpsmith.analysis import activities, causes, timeline
from warpsmith.analysis.idle import Ledger
from warpsmith.analysis.spans import Spans, shares
from warpsmith.analysis.stakes import BOUNDS
from warpsmith.analysis.trace.events import DEVICE, HOST, Kind, Trace
from warpsmith.report.profile import Load, RankRecord

_MOST_NAMES = 20


def summarise(trace: Trace, rank: int, with_timeline: bool = True) -> RankRecord:
    record = RankRecord(rank, trace.source, trace.device)
    if (host := trace.of(*HOST)).any():
        record.host_us = float(trace.end[host].max() - trace.start[host].min())
    counts = np.bincount(trace.name[activities.kernel_launches(trace)])
    record.launches = {trace.names[name]: int(counts[name]) for name in np.flatnonzero(counts)}
    ledger, on_device = Ledger(trace), trace.of(*DEVICE).any()
    if on_device:
        _add_device(record, trace)
    else:
        operators = np.flatnonzero(ledger.work)
        record.top = shares(trace, operators, most=_MOST_NAMES)
        record.loads = _by_usual_bound(trace, operators, Spans.of(trace, operators).total)
    for cause in causes.in_turn():
        if cause.idle and (on_device or not cause.needs_device):
            ledger.give_turn(cause.name, cause.idle)
    record.stalls = ledger.close()
    if with_timeline:
        record.timeline = timeline.picture(trace, ledger)
    return record


def _add_device(record: RankRecord, trace: Trace) -> None:
    kernels, collectives = trace.of(Kind.KERNEL, Kind.COLLECTIVE), trace.of(Kind.COLLECTIVE)
    record.kernels, record.collectives = int(kernels.sum()), int(collectives.sum())
    record.top = shares(trace, np.flatnonzero(kernels), most=_MOST_NAMES)
    busy = Spans.of(trace, trace.of(*DEVICE))
    record.span_us, record.idle_us = float(busy.end[-1] - busy.start[0]), busy.between().total
    compute, communication = Spans.of(trace, trace.of(Kind.KERNEL)), Spans.of(trace, collectives)
    record.compute_us, record.communication_us = compute.total, communication.total
    if record.communication_us:
        record.overlap_percent = 100 * compute.shared(communication) / record.communication_us
    record.copy_us = max(busy.total - Spans.of(trace, kernels).total, 0.0)
    record.loads = sorted(_device_loads(trace, busy.total), key=lambda load: -load.time_us)


def _device_loads(trace: Trace, total: float) -> list[Load]:
    """Time counts once: for a kernel if any ran, else for a collective, else for a copy."""
    rest, claims = trace.of(*DEVICE), {}
    for cause in causes.in_turn():
        if cause.busy and (events := cause.busy(trace) & rest).any():
            claims[cause.name], rest = events, rest & ~events
    counted, loads = rest & trace.of(Kind.KERNEL), []
    for name, events in sorted(claims.items(), key=lambda claim: trace.kind[claim[1]].min()):
        alone = Spans.of(trace, counted | events).total - Spans.of(trace, counted).total
        loads += _load(trace, name, np.flatnonzero(events), alone)
        counted, total = counted | events, total - alone
    return loads + _by_usual_bound(trace, np.flatnonzero(rest), total)


def _by_usual_bound(trace: Trace, rows: np.ndarray, total: float) -> list[Load]:
    """Shares of `total`, which is less than the sum of the durations where streams overlap."""
    bounds, order = np.zeros(len(trace.names), np.uint8), list(BOUNDS)
    for name in np.unique(trace.name[rows]):
        bounds[name] = order.index(activities.usual_bound(trace.names[name]))
    bounds, durations = bounds[trace.name[rows]], trace.end[rows] - trace.start[rows]
    bounds[trace.of(Kind.COPY, Kind.MEMSET)[rows]] = order.index("memory")
    on_host = trace.kind[rows] == Kind.OPERATOR
    short = np.where(on_host, activities.SHORT_OPERATOR_US, activities.SHORT_KERNEL_US)
    bounds[durations < short] = order.index("launch")
    times, loads = np.bincount(bounds, durations), []
    for at in np.flatnonzero(times):
        time = float(total * times[at] / times.sum())
        loads += _load(trace, BOUNDS[order[at]], rows[bounds == at], time)
    return loads


def _load(trace: Trace, cause: str, rows: np.ndarray, time: float) -> list[Load]:
    return [Load(cause, time, len(rows), shares(trace, rows))] if len(rows) and time > 0 else []
