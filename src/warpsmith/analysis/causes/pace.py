"""The host sets the pace: it waits for the device, or takes longer to launch than that to work."""

import numpy as np

from warpsmith.analysis import activities
from warpsmith.analysis.causes.table import Case, Cause, Words, finding, listed, many, timed
from warpsmith.analysis.idle import LONGEST_LAUNCH_US, TIME_SLICE_US, Ledger
from warpsmith.analysis.spans import Nest, Spans, outermost, shares, with_enclosing
from warpsmith.analysis.trace.events import DEVICE, Kind, Trace
from warpsmith.report.profile import ProfileReport, Share
from warpsmith.report.terminal import duration

_FEWEST_FOR_A_QUEUE = 8  # gaps between two waits, below which the waits set the pace


def _charge_waits(ledger: Ledger) -> None:
    """Waiting for the device empties its queue. That costs the short gaps around the wait, and as
    much of the following ones as the host could have run ahead had it not waited."""
    trace, gaps, launches = ledger.trace, ledger.gaps, ledger.work
    blocking = trace.of(Kind.CALL) & trace.named(activities.BLOCKING)
    blocking |= activities.pageable_copies(trace, activities.DOWNLOAD)
    blocking &= trace.end >= trace.start[trace.of(*DEVICE)].min(initial=np.inf)  # or no queue
    if launches.any():  # a watchdog's waits hold nothing up
        blocking &= np.isin(trace.lane, np.unique(trace.lane[launches]))
    calls = np.flatnonzero(blocking)
    if not len(calls):
        return
    reading = trace.of(Kind.OPERATOR) & trace.named(activities.READ_BACK)
    reads = Nest(trace, reading).enclosing(calls)
    rows = np.unique(np.where(reads >= 0, reads, calls))
    waits = Spans.of(trace, rows)
    last = np.searchsorted(waits.start, gaps.end) - 1  # the wait that began last before each gap
    open_time = ledger.left * (ledger.late & (last >= 0))
    last = last.clip(min=0)

    gaps_after = np.bincount(last[open_time > 0], minlength=len(waits))
    paced = np.append(gaps_after[:-1] < _FEWEST_FOR_A_QUEUE, False)
    beside = (waits.end[last] >= gaps.start) | paced[last]
    during = np.minimum(waits.within(gaps.start, gaps.end), open_time)
    times = np.where(beside & (open_time - during <= LONGEST_LAUNCH_US), open_time, during)

    lead = (waits.end - waits.start - gaps.within(waits.start, waits.end)).clip(min=0)
    open_time -= times
    earlier = np.cumsum(open_time) - open_time
    earlier -= earlier[np.searchsorted(last, last)]
    times += (lead[last] - earlier).clip(0, open_time)

    first_rows = rows[np.searchsorted(trace.start[rows], waits.start)]
    each = np.bincount(last, times, len(waits))
    ledger.charge(times, _waiters(trace, first_rows, each))


def _waiters(trace: Trace, rows: np.ndarray, times: np.ndarray) -> list[Share]:
    """Waits, named by the operator that the user called and, if recorded, the user's function."""
    aten = outermost(trace, trace.of(Kind.OPERATOR) & trace.named(activities.ATEN))
    callers = Nest(trace, aten).enclosing(rows)
    callers = np.where(callers >= 0, callers, rows)
    users = trace.of(Kind.PYTHON) & trace.named(activities.is_users_frame)
    frames = Nest(trace, users).enclosing(rows)
    result = shares(trace, callers, times)
    for share in result:
        own = trace.name[callers] == trace.names.index(share.name)
        places = shares(trace, frames[own], times[own])
        if places:
            share.name += f" in {places[0].name}" + " and elsewhere" * (len(places) > 1)
    return result


@finding(
    Cause(
        "synchronisation",
        turn=7,
        idle=_charge_waits,
        needs_device=True,
        paced_by_host=True,
        late=("waiting for its GPU", "Look for values that only it reads back."),
    )
)
def _synchronisation(case: Case) -> Words:
    culprits = case.stake.culprits
    summary = f"The GPU runs dry after the host waits for it, for {case.part}."
    evidence = f"The idle time follows {listed(culprits)}."
    if culprits and "Synchronize" in culprits[0].name:
        remedy = (
            "Drop the explicit synchronisation: streams and events order work without the host."
        )
        return Words(summary, evidence, remedy)
    if culprits and culprits[0].name.split()[0] in ("aten::to", "aten::_to_copy", "aten::copy_"):
        remedy = (
            "Make constants on the device, keep results there, and copy the rest through pinned "
            "memory with non_blocking=True. warpsmith.prefetch does so for batches."
        )
        return Words(summary, evidence, remedy, "prefetch")
    remedy = (
        "Keep values on the device and read them once, after the loop. If a value decides "
        "whether to go on, warpsmith.loop_on_device lets the GPU decide."
    )
    return Words(summary, evidence, remedy, "loop_on_device")


def _charge_slow_launches(ledger: Ledger) -> None:
    """On a slow host, PyTorch itself can take most of a millisecond to get to the next kernel: in
    an operator that launches, or in handing over to autograd's thread and back."""
    trace, gaps, launches, slow = ledger.trace, ledger.gaps, ledger.work, ledger.long()
    if not slow.any() or not launches.any():
        return
    operators = trace.of(Kind.OPERATOR) & trace.named(activities.DISPATCH)
    launching = with_enclosing(trace, launches, outermost(trace, operators))
    inside = np.zeros(len(gaps))
    inside[slow] = Spans.of(trace, launching).within(gaps.start[slow], gaps.end[slow])
    ledger.charge(inside * (inside < TIME_SLICE_US), [])

    handed = slow & (ledger.left < TIME_SLICE_US)
    starts, start, end = trace.start[launches], gaps.start[handed], gaps.end[handed]
    earlier = trace.lane[launches][(np.searchsorted(starts, start) - 1).clip(min=0)]
    # A range with no launch inside it is the user's own work.
    ranges = np.flatnonzero(trace.of(Kind.ANNOTATION))
    first, last = (np.searchsorted(starts, at[ranges]) for at in (trace.start, trace.end))
    own = Spans.of(trace, ranges[first == last]).within(start, end)
    handed[handed] = (ledger.threads[handed] != earlier) & (own <= LONGEST_LAUNCH_US)
    ledger.charge(ledger.left * handed, [])


@finding(
    Cause(
        "launches",
        turn=8,
        idle=_charge_slow_launches,
        needs_device=True,
        paced_by_host=True,
        late=("launching", "Its host is slower: check its cores and what shares them."),
    )
)
def _launches(case: Case) -> Words:
    stake, parts = case.stake, []
    if stake.idle_us:
        parts.append(f"{duration(stake.idle_us)} in {many(stake.gaps, 'short gap')}")
    if stake.busy_us:
        limit = activities.SHORT_KERNEL_US if case.on_device else activities.SHORT_OPERATOR_US
        what = f"{many(stake.events, case.unit)} under {limit:.0f} us"
        if case.rows:
            what = f"{many(stake.events, 'call')} with too little work to reach a ceiling"
        parts.append(f"{duration(stake.busy_us)} in {what}")
    evidence = f"There is {', and '.join(parts)}."
    evidence += f" {timed(case.rows[0])}." if case.rows else ""
    if not case.on_device:
        remedy = "Do more in each call: batch the work, or fuse it with warpsmith.optimize."
        return Words(
            f"The overhead of small operations takes {case.part}.", evidence, remedy, "optimize"
        )
    if case.report.step_us and stake.idle_us:
        evidence += f" This is of the {duration(case.report.step_us)} that a step takes untraced."
    summary = f"Launching many small kernels takes {case.part}."
    if _mostly_graphs(case.report):
        remedy = (
            "Most kernels already come from graphs, so make fewer or overlap them: "
            "warpsmith.optimize fuses them, and tries independent branches on several streams."
        )
    elif 2 * stake.events < stake.gaps:
        summary = f"The GPU waits for the host to launch its next kernel for {case.part}."
        remedy = (
            "The host is slower than these kernels: use a larger batch, or warpsmith.optimize, "
            "which tries replaying them as CUDA graphs, in training too."
        )
    else:
        remedy = (
            "warpsmith.optimize fuses small operations, and tries the rest as CUDA graphs, one for "
            "each shape. Where shapes keep changing or Python picks each operation, "
            "warpsmith.resident runs those on tiny tensors without a launch each."
        )
    return Words(summary, evidence, remedy, "optimize")


def _mostly_graphs(report: ProfileReport) -> bool:
    launches = [item for rank in report.ranks for item in rank.launches.items()]
    graphs = sum(count for name, count in launches if activities.GRAPH_LAUNCH(name))
    singly = sum(count for _, count in launches) - graphs
    return bool(graphs) and 2 * singly < sum(rank.kernels for rank in report.ranks)
