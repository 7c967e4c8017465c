"""Busy time, by what bounds it: from counted work, or else from `activities.usual_bound`."""

from warpsmith.analysis.causes.table import Case, Cause, Words, finding, listed, many, timed
from warpsmith.analysis.operations import REGION
from warpsmith.report.profile import OperationRecord

_NEAR_THE_BOUND = 1.5  # times the time that the bound allows
_FUSED_ALREADY = "These are warpsmith's kernels already: what is left is less work, or fewer bits."
_COMPUTING = "computing", "Even out the batches; if they are even, check its device's clocks."


@finding(Cause("memory", late=_COMPUTING))
def _memory(case: Case) -> Words:
    remedy = (
        "Move fewer bytes: warpsmith.optimize fuses neighbouring operations, so that what lies "
        "between them is never stored. A narrower dtype helps too."
    )
    if not (rows := case.rows):
        summary = f"{case.unit.title()}s that memory bandwidth usually bounds take {case.part}."
        return Words(summary, _by_names(case), remedy, "optimize")
    first, ceilings = rows[0], case.report.ceilings
    summary, evidence = f"Operations bound by memory take {case.part}.", timed(first)
    if first.bytes_per_second:
        rate = first.bytes_per_second / 1e9
        evidence += f" at {rate:{',.0f' if rate >= 10 else '.2g'}} GB/s"
        evidence += f", of a measured {ceilings.bytes_per_second / 1e9:,.0f}" if ceilings else ""
    moved = sum(row.bytes or 0.0 for row in rows)
    evidence += f". {many(case.stake.events, 'call')} must move {moved / 1e6:,.1f} MB in all."
    if (distance := _distance(rows)) and distance > _NEAR_THE_BOUND:
        evidence += f" They take {distance:.1f} times what that needs."
        remedy += " So far from the bound, look also for strided access or too little parallelism."
    elif sum(row.calls for row in case.report.operations if row.bytes) == 1:
        alone = "It is near the ceiling with nothing to fuse: move less, or use a narrower dtype."
        return Words(summary, evidence, alone)
    return _fusing(rows, summary, evidence, remedy)


@finding(Cause("compute", late=_COMPUTING))
def _compute(case: Case) -> Words:
    less = "do less arithmetic, or do it in a narrower dtype"
    if not (rows := case.rows):
        summary = f"Products and the like, which arithmetic usually bounds, take {case.part}."
        remedy = f"If they are large, {less}. `warpsmith profile PROGRAM` measures their bounds."
        return Words(summary, _by_names(case), remedy)
    first, ceilings = rows[0], case.report.ceilings
    summary, evidence = f"Operations bound by arithmetic take {case.part}.", timed(first)
    if first.flops_per_second:
        evidence += f" at {first.flops_per_second / 1e12:.3g} TFLOP/s"
        if ceilings and (peak := ceilings.flops_per_second.get(first.dtype)):
            evidence += f", of a measured {peak / 1e12:.3g} for {first.dtype}"
    evidence += "."
    wide = case.on_device and first.dtype in ("float32", "float64")
    hint = f" The largest is in {first.dtype}: tensor cores are fastest in 16 bits." * wide
    if distance := _distance(rows):
        evidence += f" Together they take {distance:.1f} times what their arithmetic needs."
    if distance and distance > _NEAR_THE_BOUND:
        remedy = (
            "Sizes that are multiples of 64 suit the tiles. warpsmith.optimize writes kernels for "
            "attention and the like, and leaves plain products to the libraries."
        )
        return _fusing(rows, summary, evidence, remedy + hint)
    return Words(summary, evidence, f"They are near the device's ceiling, so {less}.{hint}")


@finding(Cause("kernels", late=_COMPUTING))
def _kernels(case: Case) -> Words:
    evidence = f"{timed(case.rows[0])}." if case.rows else f"The longest: {listed(case.stake.top)}."
    if case.report.operations and case.report.ceilings:
        summary = f"Operations whose work could not be counted take {case.part}."
        return Words(summary, evidence, "Compare their times with what their shapes need.")
    what = f"{case.unit.title()}s of no known kind"
    remedy = "`warpsmith profile PROGRAM` counts each operation's work and tells what bounds it."
    return Words(f"{what} take {case.part}.", evidence, remedy)


def _fusing(rows: list[OperationRecord], summary: str, evidence: str, remedy: str) -> Words:
    fused = sum(row.time_us for row in rows if row.name.startswith(REGION))
    if 2 * fused > sum(row.time_us for row in rows):
        return Words(summary, evidence, _FUSED_ALREADY)
    return Words(summary, evidence, remedy, "optimize")


def _by_names(case: Case) -> str:
    return f"The longest: {listed(case.stake.top)}. This is judged by their names."


def _distance(rows: list[OperationRecord]) -> float | None:
    allowed = sum(row.bound_us or row.time_us for row in rows)
    return sum(row.time_us for row in rows) / allowed if allowed else None
