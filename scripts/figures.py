"""Rewrite the figures in docs/benchmarks.md, and draw docs/lengths.svg, from saved results.

Give it files from `warpsmith bench -o FILE`. A row in a later file replaces the same row in an
earlier one. A part of the page for which the files hold nothing is left as it is.
"""

import argparse
import dataclasses
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "src"))

from warpsmith.base.errors import InputError  # noqa: E402
from warpsmith.bench import plot, tables  # noqa: E402
from warpsmith.bench.records import OURS, TITLES, BenchReport, Entry, Row  # noqa: E402

PICTURE = "lengths.svg"
LIBRARIES = {"torch": "PyTorch", "triton": "Triton", "cudnn": "cuDNN"}


def merged(reports: Sequence[BenchReport]) -> BenchReport:
    """One report of runs that may be quoted under one heading."""
    if any(report.settings.small or report.settings.device == "cpu" for report in reports):
        raise InputError("the page quotes runs on a GPU at full size, and one of these is not")
    if len(setups := {setup(report) for report in reports}) > 1:
        raise InputError(f"these runs differ in their set-up: {'; '.join(sorted(setups))}")
    studies = [report.lengths for report in reports if report.lengths and report.lengths.rows]
    times = [report.compile_time for report in reports if report.compile_time]
    points = latest(row for study in studies for row in study.rows)
    return dataclasses.replace(
        reports[-1],
        rows=latest(row for report in reports for row in report.rows),
        lengths=dataclasses.replace(studies[-1], rows=points) if studies else None,
        compile_time=times[-1] if times else None,
    )


def latest(rows: Iterable[Row]) -> list[Row]:
    return list({row.name: row for row in rows}.values())


def setup(report: BenchReport) -> str:
    known = [name for name in LIBRARIES if name in report.versions]
    versions = [f"{LIBRARIES[name]} {report.versions[name].partition('+')[0]}" for name in known]
    return ", ".join([report.device, *versions])


def table(headings: Sequence[str], lines: Iterable[Sequence[str]], rows: Sequence[Row]) -> str:
    """In Markdown, followed by the reasons for what is missing from it."""
    text = [f"| {' | '.join(cells)} |" for cells in (headings, *lines)]
    text.insert(1, "|---" * len(headings) + "|")
    notes = [f"- `{remark.replace('`', '')}`" for remark in tables.remarks(rows)]
    return "\n".join([*text, *[""] * bool(notes), *notes])


def ratio(row: Row, peer: str) -> str:
    entry = row.entry(peer)
    return f"{entry.speedup:.2f}" if row.passed and entry and entry.speedup else ""


def mebibytes(entry: Entry | None) -> str:
    return "" if not entry or entry.peak_bytes is None else f"{entry.peak_bytes / 2**20:.0f}"


def workloads(rows: Sequence[Row]) -> str:
    timed = {entry.name for row in rows for entry in row.entries if entry.is_peer and entry.ms}
    peers = [name for name in ("eager", *TITLES) if name in timed]
    headings = ["Workload", "Emitter", "warpsmith ms", *(TITLES.get(name, name) for name in peers)]
    headings += ["Floor", "Goal", "Reached", "warpsmith MiB", "Inductor MiB"]
    lines = []
    for row in rows:
        target = row.target
        lines.append(
            [
                f"`{row.name}`",
                ", ".join(row.emitters),
                f"{row.ours.ms:.3g}" if row.passed and row.ours.ms else tables.status_of(row),
                *(ratio(row, peer) for peer in peers),
                f"{target.floor:g}" if target else "",
                f"{target.goal:g}" if target else "",
                target.status.replace("missed", "neither") if target else "",
                mebibytes(row.ours),
                mebibytes(row.entry("inductor")),
            ]
        )
    return table(headings, lines, rows)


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


def sections(report: BenchReport, commit: str) -> dict[str, str]:
    caption, found = f"{setup(report)}, at commit `{commit}`.", {}
    if report.rows:
        found["workloads"] = f"{caption}\n\n{workloads(report.rows)}"
    if report.lengths:
        found["lengths"] = f"{caption}\n\n{lengths(report)}"
    if (first := report.compile_time) and not first.failure:
        found["first call"] = (
            f"The first call of `{first.name}` in a fresh process, tracing, compiling and tuning "
            f"included, took\n{first.cold_seconds:.1f} s with empty caches and "
            f"{first.cached_seconds:.1f} s from the cache."
        )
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
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--commit", help="the one that was measured; by default HEAD")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "benchmarks.md")
    options = parser.parse_args(arguments)
    try:
        report = merged([BenchReport.read(path) for path in options.results])
        found = sections(report, options.commit or head_commit())
        page = options.page.read_text("utf-8")
        for name, body in found.items():
            page = replaced(page, name, body)
        if report.lengths:
            plot.draw(report, options.page.with_name(PICTURE))
        options.page.write_text(page, "utf-8")
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Rewrote in {options.page}: {', '.join(found) or 'nothing'}")


if __name__ == "__main__":
    main()
