"""Something else has the host or the device: other work, other programs, or the profiler."""

import numpy as np

from warpsmith.analysis import activities, stakes
from warpsmith.analysis.causes.table import (
    CAUSES,
    LEAST_SHARE,
    Case,
    Cause,
    Words,
    finding,
    listed,
    many,
)
from warpsmith.analysis.idle import TIME_SLICE_US, Ledger
from warpsmith.analysis.spans import Nest, with_enclosing
from warpsmith.analysis.trace.events import HOST, Kind, Trace
from warpsmith.report.profile import ProfileReport
from warpsmith.report.terminal import duration

_FEWEST_PAUSES = 5
_PAUSE_FACTOR = 10  # times an operation's usual duration


def _charge_profiler(ledger: Ledger) -> None:
    trace = ledger.trace
    ledger.charge_during(trace.of(Kind.OVERHEAD) & trace.named(activities.PROFILER), ledger.late)


CAUSES["profiler"] = Cause("profiler", turn=2, idle=_charge_profiler, needs_device=True)


def _charge_held(ledger: Ledger) -> None:
    held = ledger.held()
    ledger.charge_whole(held, ledger.after[held])


@finding(
    Cause(
        "held",
        turn=5,
        idle=_charge_held,
        needs_device=True,
        late=("launched work that does not start", "Check whether its GPU is shared."),
    )
)
def _held(case: Case) -> Words:
    return Words(
        f"The GPU is idle although work has been launched, for {case.part}.",
        f"The gaps come before {listed(case.stake.culprits)}.",
        "Check whether another process shares the GPU, whether a stream waits for something "
        "elsewhere, and whether the trace leaves events out.",
    )


def _charge_pauses(ledger: Ledger) -> None:
    """A thread that loses its core stops anywhere, even in launches that take microseconds.

    A first launch loads code and one operation may be slow for its own reasons, so it takes several
    pauses, in different places, before kernels that have run before.
    """
    trace, kernels = ledger.trace, np.flatnonzero(ledger.trace.of(Kind.KERNEL))
    long = ledger.late & (ledger.left >= TIME_SLICE_US)
    long &= ~np.isin(ledger.after, kernels[np.unique(trace.name[kernels], return_index=True)[1]])
    if np.count_nonzero(long) < _FEWEST_PAUSES or not ledger.work.any():
        return
    aten = trace.of(Kind.OPERATOR) & trace.named(activities.ATEN)
    quick = with_enclosing(trace, ledger.work, aten)
    others = trace.of(Kind.CALL, Kind.OVERHEAD)
    rows = ledger.occupying(Nest(trace, quick | others), long)
    lengths = ledger.left[long]
    paused = (rows >= 0) & quick[rows]
    paused &= lengths >= _PAUSE_FACTOR * _medians(trace, quick)[trace.name[rows]]
    if paused.sum() >= _FEWEST_PAUSES and len(np.unique(trace.name[rows[paused]])) > 1:
        # Then stops of the same length between operations are taken for the same thing.
        paused |= (rows < 0) & (lengths <= lengths[paused].max())
        long[long] = paused
        ledger.charge_whole(long, rows[paused])


def _medians(trace: Trace, mask: np.ndarray) -> np.ndarray:
    """The median duration of these events, by name."""
    names, durations = trace.name[mask], trace.end[mask] - trace.start[mask]
    counts = np.bincount(names, minlength=len(trace.names))
    middles = (np.cumsum(counts) - counts // 2 - 1).clip(min=0)
    return durations[np.lexsort((durations, names))[middles]]


def _lost_to_scheduling(report: ProfileReport) -> float:
    """The share of wall time in which the launching thread was ready and not running."""
    cores = report.cores
    return max(cores.waiting_share or 0.0, cores.throttled_share or 0.0) if cores else 0.0


def _blame_cores(at_stake: stakes.Stakes, report: ProfileReport) -> None:
    """That time costs only as far as the device, or on a CPU the program, stood still for it."""
    lost = _lost_to_scheduling(report) * stakes.whole(at_stake) - at_stake["cores"].idle_us
    # A pause is a long gap, so it was first taken for work on the host.
    for group in (["host"], ["launches", "synchronisation", "data", "held"]):
        taken = stakes.take(at_stake, group, lost)
        at_stake["cores"].idle_us += taken
        lost -= taken
    if not report.has_device:
        at_stake["cores"].idle_us += stakes.take(at_stake, stakes.BOUNDS.values(), lost, busy=True)


@finding(
    Cause(
        "cores",
        turn=6,
        idle=_charge_pauses,
        needs_device=True,
        reassign=_blame_cores,
        paced_by_host=True,
        late=("waiting for a core", "Give it as many cores as the others, with one kept free."),
    )
)
def _cores(case: Case) -> Words:
    remedy = (
        "Give the job more cores, or fewer threads and workers, and keep one core for the "
        "launching thread. `warpsmith profile PROGRAM --cores 2,4,8,16` finds how many it needs."
    )
    cores, lost = case.report.cores, _lost_to_scheduling(case.report)
    if not cores or lost < LEAST_SHARE:
        summary = (
            f"The launching thread seems to lose its core, which idles the GPU for {case.part}."
        )
        evidence = (
            "It stops for a millisecond or more in calls that usually take microseconds: "
            f"{listed(case.stake.culprits)}. A trace does not record scheduling itself."
        )
        return Words(summary, evidence, remedy, "profile --cores")
    if lost == cores.throttled_share:
        evidence = f"The cgroup had used its quota, and was stopped, {lost:.0%} of the time."
    else:
        evidence = (
            f"The launching thread was ready to run, and had no core, {lost:.0%} of the time."
        )
    evidence += f" The process may use {cores.available:g} of the machine's {cores.machine} cores"
    evidence += f", and its threads wanted {cores.wanted:.1f}." if cores.wanted else "."
    if cores.wanted and cores.wanted < cores.available:
        remedy = "Other programs are using the same cores: pin them apart, or move one elsewhere."
    elif (sweep := case.report.sweep) and sweep.recommended:
        remedy = f"The sweep recommends {many(sweep.recommended, 'core')}. Keep one for launching."
    return Words(
        f"{case.who} waits for a CPU core for {case.part}.", evidence, remedy, "profile --cores"
    )


def _charge_long_gaps(ledger: Ledger) -> None:
    trace, long = ledger.trace, ledger.long()
    if long.any():
        nest = Nest(trace, trace.of(*HOST, Kind.OVERHEAD) & ~trace.named(activities.STEP))
        ledger.charge_whole(long, ledger.occupying(nest, long))


@finding(
    Cause(
        "host",
        turn=9,
        idle=_charge_long_gaps,
        paced_by_host=True,
        late=("other work on the host", "Move what only it does, such as logging, to a thread."),
    )
)
def _host(case: Case) -> Words:
    culprits = case.stake.culprits
    named = sum(it.time_us for it in culprits) / (case.report.steps or 1) / len(case.report.ranks)
    evidence = (
        f"There is {duration(case.stake.idle_us)} of it in {many(case.stake.gaps, 'long gap')}."
    )
    if culprits:
        evidence += f" The host is in {listed(culprits)}."
    remedy = "Move that work to the device or to another process, or do it less often."
    if 2 * named < case.stake.idle_us:
        naming = "record_function" + ", or with_stack=True" * (not case.report.steps)
        remedy += f" Most of it has no name here: use {naming}."
        remedy += " Freeing large tensors shows here too." * (not case.on_device)
    elif culprits and activities.ALLOCATION(culprits[0].name):
        remedy = (
            "Keep shapes steady and drop empty_cache, or set the allocator's expandable_segments."
        )
    elif culprits and activities.LAUNCH(culprits[0].name):
        remedy = "A kernel's first launch loads its code, so record after warming up."
    elif culprits and activities.COMPILATION(culprits[0].name):
        remedy = (
            "This is compiling or loading code. Record after warming up; look for recompilation."
        )
    if case.on_device:
        return Words(f"The GPU waits for other work on the host for {case.part}.", evidence, remedy)
    return Words(f"The host works outside PyTorch's operators for {case.part}.", evidence, remedy)
