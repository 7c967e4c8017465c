"""Each operation's time beside its counted work, and beside what the device could do."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from warpsmith.analysis import operands, paths, work
from warpsmith.analysis.operations import INDUCTOR_KERNEL, OVERHEAD, REGION, Operation, Tree
from warpsmith.analysis.work import Work
from warpsmith.report.profile import Bound, Ceilings, OperationRecord, Pass, ProfileReport
from warpsmith.report.terminal import short

MOST_ROWS = 5000
_MOST_KERNELS = 8  # that a row names
_LONG_KERNEL = 4  # times what the host takes to launch one
_SURE_SHARE = 0.5  # of the bandwidth: with unknown arithmetic, less says nothing of the bound
_NAMED_SHARE = 0.9  # of a convolution's backward time, in kernels whose names tell their path
_MANY_EVENTS, _MOST_DISCOUNT = 100, 0.9
_NO_PRODUCTS = ("triton_poi", "triton_red", "triton_per")


@dataclass
class Note:
    """What a live program tells of an event, and a trace does not."""

    module: str = ""
    source: str = ""
    made: float | None = None  # bytes that it allocated and left alive
    inputs: Sequence[Any] = ()  # its tensors, lists of any length among them, with identities
    work: Work | None = None  # of a fused region
    edges: paths.Edges | None = None  # of an autograd node
    tf32: bool = False


@dataclass
class Insight:
    """A live program's notes by row, and ways to measure what its trace leaves open."""

    notes: Mapping[int, Note] = field(default_factory=dict)
    input_share: Callable[[list[Any]], float | None] = lambda arguments: None
    elapsed: Callable[[int], float] | None = None
    untraced_us: float | None = None  # on a CPU, what all the steps take without the profiler


@dataclass
class Counted:
    """A row before it is judged. `unit` names the ceiling that its arithmetic is held against."""

    record: OperationRecord
    unit: str
    launches: float = 0.0  # of kernels, in a step


def tally(tree: Tree, steps: int = 1, insight: Insight | None = None) -> list[Counted]:
    """Alike calls together, for one step, the longest first."""
    insight, blank = insight or Insight(), Note()
    operations = tree.operations(insight.elapsed)
    if insight.untraced_us:
        _discount(operations, insight.untraced_us)
    on_paths = paths.assign(tree, operations, lambda row: insight.notes.get(row, blank).edges)
    groups: dict[tuple[Any, ...], Counted] = {}
    for operation, path in zip(operations, on_paths):
        note = insight.notes.get(operation.row, blank)
        args = _merged(tree.arguments(operation.row), note.inputs) if operation.whole else []
        shapes = _shapes(args)
        place = ("", "") if operation.name == OVERHEAD else (note.module, note.source)
        for part, share, done in _parts(operation, path, args, note, insight):
            dtype = done.dtype if done else ""
            unit = unit_of(dtype, done.matrix, note.tf32) if done else ""
            key = (operation.name, part, *place, shapes, dtype, unit, done and done.flops is None)
            if key not in groups:
                groups[key] = Counted(OperationRecord(*key[:6], calls=0), unit)
            _add(groups[key].record, operation, part, share, done)
            groups[key].launches += share * len(operation.kernels) / steps
    for row in (counted.record for counted in groups.values()):
        row.calls, row.time_us = max(round(row.calls / steps), 1), row.time_us / steps
        if row.bytes is not None:
            row.bytes /= steps
        if row.flops is not None:
            row.flops /= steps
    return sorted(groups.values(), key=lambda counted: -counted.record.time_us)


def attach(report: ProfileReport, tallied: Sequence[Counted]) -> None:
    """Give the report its operations, judged by its ceilings, and the notes on them."""
    report.operations = judge(tallied, report.ceilings)
    report.notes += _remarks(report.operations)


def judge(tallied: Sequence[Counted], ceilings: Ceilings | None) -> list[OperationRecord]:
    """Without ceilings the bounds stay unknown. The shortest rows past the limit are merged."""
    for row in (it.record for it in tallied if it.record.time_us):
        row.bytes_per_second = None if row.bytes is None else 1e6 * row.bytes / row.time_us
        row.flops_per_second = None if row.flops is None else 1e6 * row.flops / row.time_us
    rows = [_judged(it, ceilings) if ceilings else it.record for it in tallied]
    rest: dict[tuple[Bound, Pass], OperationRecord] = {}
    for row in rows[MOST_ROWS:]:
        blank = OperationRecord("other operations", row.path, calls=0, bound=row.bound)
        merged = rest.setdefault((row.bound, row.path), blank)
        merged.calls += row.calls
        merged.time_us += row.time_us
    return [*rows[:MOST_ROWS], *rest.values()]


def _remarks(rows: Sequence[OperationRecord]) -> list[str]:
    """Where the counts are missing or rough."""
    total, notes = sum(row.time_us for row in rows), []
    if (missing := [row for row in rows if row.flops is None]) and total:
        share = sum(row.time_us for row in missing) / total
        if share >= 0.02:
            notes.append(
                f"For {share:.0%} of the operations' time, the arithmetic could not be counted "
                f"({_some_names(missing)}). Such rows have a bound only where their bytes explain "
                "their time."
            )
    if bounded := [row for row in rows if row.flops_at_most]:
        notes.append(
            f"The arithmetic of {_some_names(bounded)} is an upper bound: masked tiles are "
            "skipped, and how many is not known."
        )
    if any(row.name.startswith(INDUCTOR_KERNEL) and row.bytes for row in rows):
        notes.append("The bytes of Inductor's kernels are estimates: each buffer once, whole.")
    return notes


def _discount(operations: Sequence[Operation], untraced_us: float) -> None:
    """On a CPU, recording each operator slows an operation made of many, such as a fused region.

    Whatever the operations take beyond the whole untraced run is taken off those, by their events.
    """
    excess = sum(it.time_us for it in operations) - untraced_us
    slowed = [it for it in operations if it.events >= _MANY_EVENTS] * (excess > 0)
    events = sum(it.events for it in slowed)
    for operation in slowed:
        share = excess * operation.events / events
        operation.time_us -= min(share, _MOST_DISCOUNT * operation.time_us)


def _some_names(rows: Sequence[OperationRecord]) -> str:
    return ", ".join(list(dict.fromkeys(short(row.name, 60) for row in rows))[:3])


def _judged(counted: Counted, ceilings: Ceilings) -> OperationRecord:
    row, unit = counted.record, counted.unit
    if row.bytes is None or not row.time_us:
        return row
    rate = ceilings.flops_per_second.get(unit)
    times: dict[Bound, float] = {
        "launch": row.calls * ceilings.launch_us,
        "memory": 1e6 * row.bytes / ceilings.bytes_per_second,
        "compute": 1e6 * (row.flops or 0.0) / rate if rate else 0.0,
    }
    if row.bytes and 0 < counted.launches * ceilings.launch_us * _LONG_KERNEL < row.time_us:
        times["launch"] = 0.0  # its kernels are slow, and a quicker launch would not help
    bound = max(times, key=times.__getitem__)
    if (row.flops is None or (row.flops and not rate)) and times[bound] < _SURE_SHARE * row.time_us:
        return row
    if ceilings.kernel_us is not None:  # a row's time is the device's, so its floor must be too
        times["launch"] = row.calls * ceilings.kernel_us
    floor = max(times.values())
    dtype = unit if bound == "compute" else row.dtype
    return replace(row, dtype=dtype, bound=bound, bound_us=floor, distance=row.time_us / floor)


def unit_of(dtype: str, matrix: bool, tf32: bool) -> str:
    """The ceiling that such arithmetic is held against."""
    if not matrix:
        return "float64" if dtype in ("float64", "complex128") else "float32"
    return "tf32" if tf32 and dtype == "float32" else dtype


def _merged(recorded: list[Any], seen: Sequence[Any]) -> list[Any]:
    """A trace has the numbers. A live program adds lists of tensors, and which are the same."""
    if len(seen) != len(recorded):
        return recorded
    return [new if operands.tensors(new) else old for old, new in zip(recorded, seen)]


def _shapes(args: Sequence[Any]) -> str:
    given = [str(it) for it in operands.tensors(args) if it.shape]
    return ", ".join(given[:4]) + f" and {len(given) - 4} more" * (len(given) > 4)


def _work(operation: Operation, args: list[Any], note: Note) -> Work | None:
    if operation.name == OVERHEAD:
        return Work(0, 0)
    if not operation.whole:
        return None
    if operation.name.startswith(REGION):
        return note.work
    if operation.name.startswith(INDUCTOR_KERNEL) and (given := operands.tensors(args)):
        flops = (
            max(it.elements for it in given) if operation.name.startswith(_NO_PRODUCTS) else None
        )
        return Work(flops, work.read(given), given[0].dtype)
    found = work.count(operation.name, args, note.made)
    sane = found and 0 <= found.bytes < 1e30 and 0 <= (found.flops or 0) < 1e30
    return found if sane else None


def _parts(
    operation: Operation, path: Pass, args: list[Any], note: Note, insight: Insight
) -> Iterator[tuple[Pass, float, Work | None]]:
    """One operation makes both of a convolution's gradients, so its time has to be divided."""
    done = _work(operation, args, note)
    if operation.name != "aten::convolution_backward":
        yield path, 1.0, done
        return
    of_input, of_weights = work.convolution_gradients(args) if done else (None, None)
    if done and not (of_input and of_weights):
        yield paths.INPUT if of_input else paths.WEIGHT, 1.0, done
        return
    share, named = paths.input_share(operation.kernels)
    if done and named < _NAMED_SHARE:
        share = insight.input_share(args) or share
    if share is None:
        yield "backward", 1.0, done
    else:
        yield paths.INPUT, share, of_input
        yield paths.WEIGHT, 1 - share, of_weights


def _add(
    row: OperationRecord, operation: Operation, path: Pass, share: float, done: Work | None
) -> None:
    row.calls += 1
    row.time_us += share * operation.time_us
    if done:
        row.bytes = (row.bytes or 0.0) + done.bytes
        row.flops = None if done.flops is None else (row.flops or 0.0) + done.flops
        row.flops_at_most |= done.at_most
    for name, _ in operation.kernels:
        belongs = share == 1 or paths.of_kernel(name) in (path, None)
        if belongs and name not in row.kernels and len(row.kernels) < _MOST_KERNELS:
            row.kernels.append(name)
