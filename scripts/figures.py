"""Rewrite the figures in docs/benchmarks.md, and draw its pictures, from saved results.

Those are the files of `warpsmith bench -o FILE` in docs/results/COMMIT. To try others, name them,
as FILE@COMMIT where they were measured at different commits. A row in a later file replaces the
same row in an earlier one. A table for which the files hold nothing is left as it is.
"""

import argparse
import dataclasses
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "src"))

from warpsmith.base.errors import InputError  # noqa: E402
from warpsmith.bench import plot, tables  # noqa: E402
from warpsmith.bench.contests import FRAMEWORKS  # noqa: E402
from warpsmith.bench.ladders import records as ladders  # noqa: E402
from warpsmith.bench.records import OURS, TITLES, TRAIN, BenchReport, Entry, Row  # noqa: E402
from warpsmith.bench.sections import Section, markdown  # noqa: E402
from warpsmith.bench.serving import records as serving  # noqa: E402
from warpsmith.bench.studies import STUDIES  # noqa: E402
from warpsmith.bench.suite import GROUPS  # noqa: E402

PICTURE, CURVE = "lengths.svg", "serving.svg"
RESULTS = ROOT / "docs" / "results"
LIBRARIES = {"torch": "PyTorch", "triton": "Triton", "cudnn": "cuDNN"}

Measured = list[tuple[Row, "Run"]]


@dataclass(frozen=True)
class Run:
    report: BenchReport
    commit: str

    @staticmethod
    def read(argument: str, commit: str | None) -> "Run":
        path, at, own = argument.rpartition("@")
        if not at or Path(argument).exists():
            path, own = argument, ""
        report = BenchReport.read(Path(path))
        if report.settings.small:
            raise InputError(f"the page quotes runs at full size, and {path} is not one")
        return Run(report, own or commit or head_commit())

    @property
    def on_cpu(self) -> bool:
        return self.report.settings.device == "cpu"


def saved_runs() -> list[Run]:
    return [Run.read(str(path), path.parent.name) for path in sorted(RESULTS.glob("*/*.json"))]


def latest(runs: Sequence[Run], rows_of: Callable[[BenchReport], Iterable[Row]]) -> Measured:
    return list({row.name: (row, run) for run in runs for row in rows_of(run.report)}.values())


def caption(measured: Measured) -> str:
    """The set-up, which the rows of one table must share, and the commit of each."""
    if len(setups := {setup(run.report) for _, run in measured}) > 1:
        raise InputError(
            f"the runs of one table differ in their set-up: {'; '.join(sorted(setups))}"
        )
    names: dict[str, list[str]] = {}
    for row, run in measured:
        names.setdefault(run.commit, []).append(f"`{row.name}`")
    usual, *others = sorted(names, key=lambda commit: -len(names[commit]))
    exceptions = "".join(f"; {', '.join(names[commit])} at `{commit}`" for commit in others)
    return f"{setups.pop()}, at commit `{usual}`{exceptions}."


def section_of(row: Row) -> str:
    groups = {**GROUPS, "frameworks": FRAMEWORKS}
    group = next((name for name in LAYOUTS if row.name in groups.get(name, ())), None)
    return group or ("training" if row.name.endswith(TRAIN) else "workloads")


def setup(report: BenchReport) -> str:
    known = [name for name in LIBRARIES if name in report.versions]
    versions = [f"{LIBRARIES[name]} {report.versions[name].partition('+')[0]}" for name in known]
    return ", ".join([report.device, *versions])


def table(headings: list[str], lines: Iterable[list[str]], rows: Sequence[Row]) -> str:
    """In Markdown, followed by the reasons for what is missing from it."""
    return markdown([Section(table=[headings, *lines], remarks=tables.remarks(rows))])


def ratio(row: Row, peer: str) -> str:
    entry = row.entry(peer)
    return f"{entry.speedup:.2f}" if row.passed and entry and entry.speedup else ""


def own_time(row: Row) -> str:
    return f"{row.ours.ms:.3g}" if row.passed and row.ours.ms else tables.status_of(row)


def against_target(row: Row) -> list[str]:
    """The floor, the goal, and which was reached."""
    if not (target := row.target):
        return [""] * 3
    goal = f"{target.goal:g}" if target.goal else ""
    return [f"{target.floor:g}", goal, target.status.replace("missed", "neither")]


def mebibytes(entry: Entry | None) -> str:
    return "" if not entry or entry.peak_bytes is None else f"{entry.peak_bytes / 2**20:.0f}"


def memory(row: Row) -> str:
    share = row.memory_ratio("inductor")
    limit = f" (limit {row.memory.limit:.0%}: {row.memory.status})" if row.memory else ""
    return ("" if share is None else f"{share:.0%}") + limit


def workloads(rows: Sequence[Row]) -> str:
    timed = {entry.name for row in rows for entry in row.entries if entry.is_peer and entry.ms}
    peers = [name for name in ("eager", *TITLES) if name in timed]
    headings = ["Workload", "Emitter", "warpsmith ms", *(TITLES.get(name, name) for name in peers)]
    headings += ["Floor", "Goal", "Reached", "warpsmith MiB", "Inductor MiB"]
    limited = any(row.memory for row in rows)
    headings += ["Of Inductor's memory"] * limited
    lines = [
        [
            f"`{row.name}`",
            ", ".join(row.emitters),
            own_time(row),
            *(ratio(row, peer) for peer in peers),
            *against_target(row),
            mebibytes(row.ours),
            mebibytes(row.entry("inductor")),
            *[memory(row)] * limited,
        ]
        for row in rows
    ]
    return table(headings, lines, rows)


def launches(rows: Sequence[Row]) -> str:
    """Each row has peers of its own."""
    headings = ["Row", "Plan", "warpsmith ms", "Speed-ups", "Floor", "Goal", "Reached", "GPU busy"]
    lines = []
    for row in rows:
        peers = [entry.name for entry in row.entries if entry.is_peer and entry.ms]
        speedups = ", ".join(f"{TITLES.get(peer, peer)} {ratio(row, peer)}" for peer in peers)
        line = [f"`{row.name}`", row.plan or "", own_time(row), speedups]
        lines.append([*line, *against_target(row), tables.busy_shares(row)])
    used = [at for at in range(len(headings)) if any(line[at] for line in lines)]
    return table([headings[at] for at in used], ([line[at] for at in used] for line in lines), rows)


def communication(rows: Sequence[Row]) -> str:
    """A line for each peer. The floor holds against one of them."""
    headings = ["Row", "warpsmith ms", "Peer", "Its ms", "Speed-up", "Time saved"]
    headings += ["Floor", "Reached"]
    lines = []
    for row in rows:
        for peer in [entry for entry in row.entries if entry.is_peer] or [Entry("")]:
            saved = f"{1 - 1 / peer.speedup:.1%}" if row.passed and peer.speedup else ""
            line = [f"`{row.name}`", own_time(row), peer.name, f"{peer.ms:.3g}" if peer.ms else ""]
            line += [ratio(row, peer.name), saved, "", ""]
            if row.target and row.target.peer == peer.name:
                line[-2:] = f"{row.target.floor:g}", tables.REACHED[row.target.status].lower()
            lines.append(line)
    chosen = [f"In `{row.name}` the search chose: {row.plan}." for row in rows if row.plan]
    return "\n\n".join([table(headings, lines, rows), *chosen])


# The page's tables of rows. Each but the first is named after the group that it shows.
LAYOUTS = {
    **dict.fromkeys(("workloads", "training", "depthwise", "train_models"), workloads),
    **dict.fromkeys(("launches", "runtime", "held_out", "architectures", "frameworks"), launches),
    "communication": communication,
}


def lengths(report: BenchReport) -> str:
    study = report.lengths
    assert study
    names, lines = study.contenders, []
    for point, row in study.points.items():
        entries = {name: row.entry(name) for name in names}
        rates = {
            name: tables.rate(e.tflops) if e and e.tflops else "" for name, e in entries.items()
        }
        if OURS in rates and not row.passed:
            rates[OURS] = tables.status_of(row)
        shape = [f"`{point.workload}`", str(point.head_size), f"{point.length:,}"]
        floor = f"{row.target.floor:g}: {tables.REACHED[row.target.status]}" if row.target else ""
        cells = [", ".join(row.emitters), *rates.values(), ratio(row, "cudnn"), floor.lower()]
        lines.append([*shape, *cells])
    headings = ["Program", "Head size", "Length", "Emitter", *(TITLES.get(n, n) for n in names)]
    body = table([*headings, "Of cuDNN", "Floor"], lines, study.rows)
    return f"![Throughput against length]({PICTURE})\n\n{study.convention}. In TFLOP/s:\n\n{body}"


def studies(runs: Sequence[Run], curve: Path) -> dict[str, str]:
    """The latest of each, except that the ladders of several runs are joined."""
    found: dict[str, str] = {}
    climbed: dict[str, tuple[ladders.Ladder, Run]] = {}
    for run in runs:
        for name, study in run.report.studies.items():
            origins, shown = [(Row(name), run)], []
            if name == ladders.NAME:
                climbed |= {ladder.name: (ladder, run) for ladder in study.ladders}
                origins = [(Row(ladder.name), origin) for ladder, origin in climbed.values()]
                study = ladders.Study.of(ladder for ladder, _ in climbed.values())
            elif name == serving.NAME and not run.on_cpu:
                if not study.points:
                    continue
                plot.draw(dataclasses.replace(run.report, lengths=None), curve)
                shown = [f"![Time to first token against cores]({CURVE})"]
            if tabulate := STUDIES[name].markdown:
                parts = caption(origins), *shown, tabulate(study)
                found[name + " on a CPU" * run.on_cpu] = "\n\n".join(parts)
    return found


def sections(runs: Sequence[Run], picture: Path) -> dict[str, str]:
    found = studies(runs, picture.with_name(CURVE))
    if measured := latest([run for run in runs if run.on_cpu], lambda report: report.rows):
        shown = workloads([row for row, _ in measured])
        found["workloads on a CPU"] = f"{caption(measured)}\n\n{shown}"
    runs = [run for run in runs if not run.on_cpu]
    rows = latest(runs, lambda report: report.rows)
    order = [name for group in GROUPS.values() for name in group]
    rows.sort(key=lambda pair: order.index(pair[0].name) if pair[0].name in order else len(order))
    for name, layout in LAYOUTS.items():
        if measured := [(row, run) for row, run in rows if section_of(row) == name]:
            found[name] = f"{caption(measured)}\n\n{layout([row for row, _ in measured])}"
    times = [run.report.compile_time for run in runs if run.report.compile_time]
    if times and not (first := times[-1]).failure:
        found["first call"] = (
            f"The first call of `{first.name}` in a fresh process, tracing, compiling and tuning "
            f"included, took\n{first.cold_seconds:.1f} s with empty caches and "
            f"{first.cached_seconds:.1f} s from the cache."
        )
    if points := latest(runs, lambda report: report.lengths.rows if report.lengths else ()):
        report = points[-1][1].report
        study = dataclasses.replace(report.lengths, rows=[row for row, _ in points])
        report = dataclasses.replace(report, lengths=study)
        found["lengths"] = f"{caption(points)}\n\n{lengths(report)}"
        plot.draw(report, picture)
    return found


def replaced(page: str, name: str, body: str) -> str:
    found = re.search(rf"<!-- figures: {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
    if not found:
        raise InputError(f"the page has no markers for {name!r}")
    return f"{page[: found.start(1)]}{body}\n{page[found.end(1) :]}"


def head_commit() -> str:
    command = ["git", "-C", str(ROOT), "rev-parse", "--short", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        raise InputError("git cannot name the commit: give --commit") from None


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", metavar="FILE[@COMMIT]")
    parser.add_argument("--commit", help="for the files that name none; by default HEAD")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "benchmarks.md")
    options = parser.parse_args(arguments)
    try:
        runs = [Run.read(argument, options.commit) for argument in options.results] or saved_runs()
        found = sections(runs, options.page.with_name(PICTURE))
        page = options.page.read_text("utf-8")
        for name, body in found.items():
            page = replaced(page, name, body)
        options.page.write_text(page, "utf-8")
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Rewrote in {options.page}: {', '.join(found) or 'nothing'}")


if __name__ == "__main__":
    main()
