"""The serving study as tables, and as a curve."""

from collections.abc import Iterator
from typing import Any

from warpsmith.bench.sections import Section
from warpsmith.bench.serving.records import Point, Serving
from warpsmith.report.terminal import milliseconds

_CURVES = ((False, "all cores shared", "#339af0", "o"), (True, "one core reserved", "#e8590c", "s"))


def figure(study: Serving, device: str) -> Any:
    """A percentile that falls among the time-outs is drawn hollow, at the limit."""
    from matplotlib.figure import Figure

    whole, limit = Figure(figsize=(8.5, 3.4), layout="constrained"), 1e3 * study.plan.timeout
    panels = whole.subplots(1, 2, sharey=True)
    for axes, title, key in zip(panels, ("Median", "99th percentile"), ("median_ms", "p99_ms")):
        for reserved, label, colour, marker in _CURVES:
            points = [p for p in study.points if p.loaded and p.reserved == reserved]
            times = [getattr(point, key) or limit for point in points]
            axes.plot([p.cores for p in points], times, color=colour, label=label)
            fills = [colour if getattr(point, key) else "none" for point in points]
            cores = [point.cores for point in points]
            axes.scatter(cores, times, marker=marker, facecolors=fills, edgecolors=colour)
        for point in study.points:
            if not point.loaded and (idle := getattr(point, key)):
                axes.axhline(idle, color="#2f9e44", linestyle="--", lw=1, label="unloaded")
        axes.axhline(limit, color="#8d959d", linestyle=":", lw=1, label="time-out")
        axes.set(title=title, xlabel="cores", yscale="log")
        axes.set_xscale("log", base=2)
        axes.set_xticks(study.plan.budgets, map(str, study.plan.budgets))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.25, linewidth=0.6)
    panels[0].set_ylabel("time to first token, ms")
    lines, labels = panels[0].get_legend_handles_labels()
    whole.legend(lines, labels, loc="outside upper center", ncols=len(lines), frameon=False)
    whole.supxlabel(f"{device}. {study.plan.requests} requests a point.", fontsize=9)
    return whole


def sections(study: Serving) -> Iterator[Section]:
    plan = study.plan
    if study.points:
        cut = f", cut to {plan.layers} of its layers" if plan.layers else ""
        title = (
            f"Time to first token of {plan.model} (random weights, {study.dtype}{cut}), in ms. "
            f"Each row is {plan.requests} requests of {plan.window:,} tokens, {plan.rate:g} a "
            f"second, which time out after {plan.timeout:g} s. The background offers "
            f"{plan.clients / plan.interval:g} prompts a second of about {study.long_tokens:,} "
            f"tokens: {study.load:.1f} cores' worth of tokenising."
        )
        headings = ["cores", "set-up", "median", "99th", "time-outs"]
        headings += ["vs most cores", "tokenising", "launcher waits", "background /s"]
        yield Section(title, [headings, *(_point(study, it) for it in study.points)], headings)
    if study.pairs:
        title = (
            f"Two ranks prefill {plan.pair_window} tokens, in ms. Rank 0 has a core to itself, "
            "and rank 1 shares one with tokenisers."
        )
        headings = ["tokenisers", "steps", "median step", "rank 0 in collectives"]
        headings += ["before rank 1 came", "one collective: median", "99th"]
        rows = [
            [
                *map(str, (pair.rivals, pair.steps)),
                *map(milliseconds, (pair.step_ms, pair.inside_ms[0], pair.early_ms[0])),
                *map(milliseconds, (pair.collective_ms, pair.collective_p99_ms)),
                *map(_percent, pair.waiting_share),
            ]
            for pair in study.pairs
        ]
        headings += ["rank 0 waits", "rank 1 waits"]
        yield Section(title, [headings, *rows], headings)
    yield Section(remarks=[*study.notes, *filter(None, [study.failure])])


def _point(study: Serving, point: Point) -> list[str]:
    limit, ample = 1e3 * study.plan.timeout, study.ample and study.ample.median_ms

    def ms(value: float | None) -> str:
        return f"> {milliseconds(limit)}" if value is None else milliseconds(value)

    over = "> " * (point.median_ms is None) + f"{(point.median_ms or limit) / (ample or 1):.2f}x"
    return [
        str(point.cores),
        "unloaded" if not point.loaded else "reserved" if point.reserved else "shared",
        ms(point.median_ms),
        ms(point.p99_ms),
        str(point.timeouts),
        over if ample else "-",
        ms(point.tokenising_ms),
        _percent(point.waiting_share),
        f"{point.background:.1f}",
    ]


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
