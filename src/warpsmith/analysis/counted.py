"""Counted work in trace files: what a live run stored there, or else what their shapes allow."""

import contextlib
import gzip
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from warpsmith.analysis import roofline
from warpsmith.analysis.operations import Tree
from warpsmith.analysis.trace.columns import MOST_SHAPED
from warpsmith.analysis.trace.events import Kind, Trace
from warpsmith.base import files
from warpsmith.base.errors import InputError
from warpsmith.report import record
from warpsmith.report.profile import ProfileReport

KEY, FORMAT = "warpsmith", 1
_STORED = ("program", "device", "operations", "ceilings", "cores", "steps", "step_us", "notes")
_NUMBERS, _LARGEST = (int, float), 1e100


def require(path: Path) -> None:
    """Raise now whatever would lose the trace after a long run."""
    if not path.name.endswith((".json", ".json.gz")):  # so that a slip overwrites no program
        raise InputError(f"cannot save to {path}: its name has to end in .json or .json.gz")
    files.require_writable(path)


def save(exported: Path, report: ProfileReport, path: Path) -> None:
    """The profiler's file with one more key, which other viewers pass over."""
    stored = {"format": FORMAT, **{key: record.to_data(getattr(report, key)) for key in _STORED}}
    with exported.open("rb") as source, files.replacing(path) as raw:
        zipped = path.suffix == ".gz"
        with (
            gzip.GzipFile("", "wb", 6, raw, 0) if zipped else contextlib.nullcontext(raw) as target
        ):
            rest = source.read(4096).partition(b"{")[2]
            target.write(f'{{"{KEY}": {json.dumps(stored)},'.encode() + rest)
            shutil.copyfileobj(source, target)


def attach(report: ProfileReport, traces: Iterable[Trace]) -> Iterator[Trace]:
    """Pass the traces on. The first that has counts or shapes gives the report its operations."""
    origin, number = None, 0
    for trace in traces:
        number += 1
        if origin is None and (_restore(report, trace) or _count(report, trace)):
            origin = trace.source
        yield trace
        del trace
    if origin and number > 1:
        report.notes.append(f"The operations are those of {origin}.")


def _restore(report: ProfileReport, trace: Trace) -> bool:
    if not isinstance(stored := trace.metadata.get(KEY), dict):
        return False
    if stored.get("format") != FORMAT:
        raise InputError(
            f"{trace.source} holds counts in format {stored.get('format')!r:.20}, "
            f"and this version reads {FORMAT}"
        )
    given = {key: stored[key] for key in _STORED if key in stored}
    found = record.from_data(ProfileReport, given, f"{trace.source}: {KEY}")
    if not _is_possible(found):
        raise InputError(f"{trace.source} is damaged: a stored count or ceiling is out of range")
    report.notes += found.notes
    for key in set(_STORED) - {"notes"}:
        setattr(report, key, getattr(found, key))
    return True


def _is_possible(found: ProfileReport) -> bool:
    positive = [found.steps, found.step_us]
    if ceilings := found.ceilings:
        positive += [ceilings.bytes_per_second, *ceilings.flops_per_second.values()]
    others = (it for row in found.operations for it in vars(row).values() if type(it) in _NUMBERS)
    return all(it is None or 0 < it < _LARGEST for it in positive) and all(
        0 <= it < _LARGEST for it in others
    )


def _count(report: ProfileReport, trace: Trace) -> bool:
    if not trace.signatures:
        return False
    if (operators := int(trace.of(Kind.OPERATOR).sum())) > MOST_SHAPED:
        if not any("too many to count" in note for note in report.notes):
            report.notes.append(
                f"{trace.source} has {operators:,} operators, too many to count their work: "
                f"the limit is {MOST_SHAPED:,}."
            )
        return False
    tallied = roofline.tally(Tree(trace))
    if not any(it.record.bytes for it in tallied):
        return False
    roofline.attach(report, tallied)
    report.notes.append(
        "Work was counted from the recorded shapes, over the whole trace. The device's ceilings "
        "are not in a trace, so operations have rates but no bounds."
    )
    return True
