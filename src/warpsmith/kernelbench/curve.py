"""`fast_p` against p, as a picture that reads on a light page and on a dark one."""

from pathlib import Path
from typing import Any

from warpsmith.base.errors import InputError
from warpsmith.kernelbench.score import PEERS, ScoreReport, fast_p
from warpsmith.report import pictures

_COLOURS = ("#339af0", "#2f9e44", "#9775fa", "#b08d00")
_WIDEST = 10.0  # past this, a few outliers would squeeze the part near 1


def draw(report: ScoreReport, path: Path) -> None:
    if not report.scores[0].speed:
        raise InputError(f"cannot draw {path}: no correct solution is timed beside a peer")
    pictures.save(lambda: figure(report), path)


def figure(report: ScoreReport) -> Any:
    """A panel for each peer, and a line for each score."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    peers = list(report.scores[0].speed)
    ratios = [x for it in report.scores for speed in it.speed.values() for x in speed.speedups]
    right = min(max(2.0, 1.05 * max(ratios, default=0)), _WIDEST)
    whole = Figure(figsize=(9, 4.2), layout="constrained")
    panels = whole.subplots(1, len(peers), sharey=True, squeeze=False)[0]
    for peer, axes in zip(peers, panels):
        _panel(axes, report, peer, right)
    panels[0].set(ylabel="fast_p: correct, and over p times faster", ylim=(0, 1.02))
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    lines, labels = panels[0].get_legend_handles_labels()
    whole.legend(lines, labels, loc="outside upper center", ncols=len(lines), frameon=False)
    caption = [f"Protocol: {report.protocol}", *report.devices]
    if any(it.without_defective for it in report.scores):
        caption.append("Dashed: without defective problems")
    whole.supxlabel(". ".join(caption) + ".", fontsize=9)
    return whole


def _panel(axes: Any, report: ScoreReport, peer: str, right: float) -> None:
    names = list(dict.fromkeys(it.name for it in report.scores))
    for it in report.scores:
        speedups, overall = it.speed[peer].speedups, it.name == names[-1]
        edges = [0.0, *(x for x in speedups if x < right), right]
        axes.step(
            edges,
            [fast_p(speedups, it.problems, p) for p in edges],
            where="post",
            label=None if it.without_defective else f"{it.name} ({it.problems})",
            color=pictures.OURS if overall else _COLOURS[names.index(it.name) % len(_COLOURS)],
            linestyle="--" if it.without_defective else "-",
            linewidth=2.2 if overall and not it.without_defective else 1.3,
        )
    axes.axvline(1, color=pictures.INK, linewidth=0.8, linestyle=":")
    axes.set(title=f"Against {PEERS[peer]}", xlabel="p", xlim=(0, right))
    axes.grid(axis="y", color=pictures.INK, alpha=0.25, linewidth=0.6)
