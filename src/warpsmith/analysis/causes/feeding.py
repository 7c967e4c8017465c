"""Getting data to the device: loading it, and copying it."""

from warpsmith.analysis import activities
from warpsmith.analysis.causes.table import Case, Cause, Words, finding, listed
from warpsmith.analysis.idle import Ledger

_SATURATED = 0.9  # of the cores available


def _charge_loading(ledger: Ledger) -> None:
    loading = activities.loading(ledger.trace, ledger.work)
    ledger.charge_during(loading, ledger.late)
    # The first batch is loaded before the span begins. In a trace of one step, that is all.
    ledger.charge_before(loading)


@finding(
    Cause(
        "data",
        turn=1,
        idle=_charge_loading,
        late=("loading data", "Look at its shard, its disk and its workers."),
    )
)
def _data(case: Case) -> Words:
    evidence = f"Meanwhile the host is in {listed(case.stake.culprits, 1)}."
    remedy = (
        "Load ahead in other processes (DataLoader's num_workers, with persistent_workers), and "
        "decode or tokenise once, before the run."
    )
    cores = case.report.cores
    if cores and (cores.used or 0.0) >= _SATURATED * cores.available:
        evidence += f" All of its {cores.available:g} cores are busy."
        remedy += " More workers will need more cores."
    if case.on_device:
        remedy += " warpsmith.prefetch then copies the next batch while this one is computed."
    summary = f"{case.who} waits for data to be loaded or tokenised for {case.part}."
    return Words(summary, evidence, remedy, "prefetch" if case.on_device else None)


def _charge_uploads(ledger: Ledger) -> None:
    ledger.charge_during(activities.pageable_copies(ledger.trace, activities.UPLOAD), ledger.late)


@finding(
    Cause(
        "copies",
        turn=3,
        idle=_charge_uploads,
        needs_device=True,
        busy=activities.crossing_copies,
        late=("copies", "Check its pinned memory, and which socket its GPU is on."),
    )
)
def _copies(case: Case) -> Words:
    top = case.stake.top or case.stake.culprits
    summary = f"Copies between host and device, with no kernel beside them, take {case.part}."
    evidence = f"The longest: {listed(top)}."
    if top and activities.DOWNLOAD(top[0].name):
        remedy = (
            "Bring back less, or copy into pinned memory with non_blocking=True on another stream."
        )
        return Words(summary, evidence, remedy)
    remedy = (
        "warpsmith.prefetch copies the next batch from pinned memory while this one is computed."
    )
    return Words(summary, evidence, remedy, "prefetch")
