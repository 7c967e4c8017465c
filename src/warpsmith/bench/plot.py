"""A study, as a picture that reads on a light page and on a dark one."""

import functools
from pathlib import Path
from typing import Any

from warpsmith.base.errors import InputError
from warpsmith.bench.records import OURS, TITLES, BenchReport, Lengths
from warpsmith.bench.serving import tables as serving
from warpsmith.bench.serving.records import NAME as SERVING
from warpsmith.report import pictures
from warpsmith.report.pictures import require

_STYLES = {
    OURS: (pictures.OURS, "o"),
    "cudnn": ("#2f9e44", "s"),
    "sdpa": ("#2f9e44", "P"),
    "flash": ("#339af0", "^"),
    "flash3": ("#d6459b", "P"),
    "flash4": ("#b08d00", "X"),
    "flex": ("#9775fa", "D"),
    "inductor": ("#8d959d", "v"),
}
_SETTINGS = {
    "font.size": 10.5,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.spines.left": False,
    "ytick.left": False,
    "figure.constrained_layout.wspace": 0.05,
    "figure.constrained_layout.hspace": 0.05,
}


def draw(report: BenchReport, path: Path) -> None:
    """Throughput against length, or else the serving study."""
    require(path)
    if report.lengths and report.lengths.contenders:
        drawn = functools.partial(figure, report.lengths)
    elif (served := report.studies.get(SERVING)) and served.points:
        drawn = functools.partial(serving.figure, served)
    else:
        raise InputError("these results have nothing to draw: run `warpsmith bench lengths`")
    pictures.save(lambda: drawn(report.device), path, _SETTINGS)


def figure(study: Lengths, device: str) -> Any:
    """A row of panels for each mask, and a column for each head size."""
    from matplotlib.figure import Figure

    workloads = sorted({point.workload for point in study.points})
    sizes = sorted({point.head_size for point in study.points})
    inches = max(3.3 * len(sizes), 8.5), 2.1 * len(workloads) + 1
    whole = Figure(figsize=inches, layout="constrained")
    grid = whole.subplots(len(workloads), len(sizes), sharex=True, sharey=True, squeeze=False)
    for workload, line in zip(workloads, grid):
        line[0].set_ylabel("TFLOP/s")
        for head_size, axes in zip(sizes, line):
            _panel(axes, study, workload, head_size)
    grid[0, 0].set_ylim(bottom=0)
    lines, labels = grid[0, 0].get_legend_handles_labels()
    columns = len(lines) if len(lines) < 6 else 4
    whole.legend(lines, labels, loc="outside upper center", ncols=columns, frameon=False)
    for axes in grid[-1]:
        axes.set_xlabel("sequence length")
    whole.supxlabel(f"{device}. {study.convention}.", fontsize=9)
    return whole


def _panel(axes: Any, study: Lengths, workload: str, head_size: int) -> None:
    lengths = sorted({point.length for point in study.points})
    rows = {p.length: row for p, row in study.points.items() if p.panel == (workload, head_size)}
    for name in study.contenders:
        ours, rates = name == OURS, []
        for row in map(rows.get, lengths):
            # A wrong result of warpsmith's has no speed. A peer's still counts.
            entry = row.entry(name) if row and (row.passed or not ours) else None
            rates.append(entry.tflops if entry and entry.tflops else float("nan"))
        colour, marker = _STYLES.get(name, ("#0ca5b0", "x"))
        axes.plot(
            lengths,
            rates,
            label=TITLES.get(name, name),
            color=colour,
            marker=marker,
            markersize=5 if ours else 3.5,
            linewidth=2.4 if ours else 1.3,
            zorder=4 if ours else 3,
        )
    axes.set_title(f"{'Causal' if workload == 'causal' else 'No mask'}, head size {head_size}")
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{n // 1024}k" if n % 1024 == 0 else str(n) for n in lengths])
    axes.minorticks_off()
    axes.grid(axis="y", color=pictures.INK, alpha=0.25, linewidth=0.6)
