"""Rewrite the KernelBench score in docs/benchmarks.md, from run folders of `kernelbench solve`.

Their verdicts replace the same problems' rows in docs/kernelbench.csv, and the table is made from
that file, so shards can be added at any time. The folders stay out of the project, since they hold
KernelBench's own code.
"""

import argparse
import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from figures import ROOT, head_commit, replaced

from warpsmith.base.errors import InputError
from warpsmith.kernelbench import runs, score
from warpsmith.kernelbench.results import Outcome, Results
from warpsmith.kernelbench.solve import Solved
from warpsmith.report.record import from_data
from warpsmith.report.terminal import markdown_table

Row = dict[str, str]
TITLE = "# warpsmith kernelbench: format 1"


def saved_rows(path: Path) -> list[Row]:
    title, *lines = path.read_text("utf-8").splitlines() or [""]
    if title != TITLE:
        raise InputError(f"{path} does not start with {TITLE!r}")
    return list(csv.DictReader(lines))


def rows_of(folder: Path, commit: str) -> Iterator[Row]:
    run = runs.Run.open(folder)
    for (problem, sample), (rules, verdict) in run.judged("strict").items():
        if verdict.device == "cpu" or verdict.sizes or rules.precision != "fp32":
            raise InputError(
                f"problem {problem} of {folder} is not in float32 at full size on a GPU"
            )
        record = folder / "solved" / run.solution_path(problem, sample).with_suffix(".json").name
        solved = from_data(Solved, runs.read_json(record), str(record))
        times = {"ms": verdict.runtime, **{p: getattr(verdict, p) for p in score.PEERS}}
        yield {
            "level": str(run.level),
            "problem": str(problem),
            "plan": solved.chosen.name if solved.chosen else "",
            "verdict": verdict.reason,
            **{name: f"{stats.mean:.6g}" if stats else "" for name, stats in times.items()},
            "own_share": "" if verdict.own_share is None else f"{verdict.own_share:.3f}",
            "defects": "; ".join(verdict.defects),
            "device": verdict.device,
            "commit": commit,
        }


def results_of(rows: Sequence[Row]) -> Results:
    results = Results("strict")
    for row in rows:
        entry = results.entry(int(row["level"]), int(row["problem"]))
        entry.defects.update(filter(None, row["defects"].split("; ")))
        ms, share = (float(row[name]) if row[name] else None for name in ("ms", "own_share"))
        peers = {peer: float(row[peer]) for peer in score.PEERS if row[peer]}
        correct = row["verdict"] == "correct"
        entry.samples[0] = Outcome(
            correct, correct, row["verdict"], ms, row["device"], peers, share
        )
    return results


def section(rows: Sequence[Row]) -> str:
    report = score.score(results_of(rows))
    lines = [["", "Judged", "Correct", "In own kernels"]]
    for peer in report.scores[0].speed:
        lines[0] += [f"Over {score.PEERS[peer]}", "`fast_1`"]
    for it in report.scores:
        line = [score.title(it), str(it.problems), str(it.correct), f"{it.own_share or 0:.0%}"]
        for speed in it.speed.values():
            line += [f"{speed.geometric_mean or 0:.2f}", f"{speed.fast_p['1']:.0%}"]
        lines.append(line)
    # A problem's peers ran beside it, so ratios from several GPUs can be pooled.
    shards = Counter((row["device"], row["commit"]) for row in rows).most_common()
    where = ", ".join(f"{n} problems on {gpu} at commit `{commit}`" for (gpu, commit), n in shards)
    return f"Strict protocol: {where}.\n\n{markdown_table(lines)}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="RUN")
    parser.add_argument("--commit", help="that they were solved at; by default HEAD")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "benchmarks.md")
    options = parser.parse_args(arguments)
    saved = options.page.with_name("kernelbench.csv")
    try:
        rows = saved_rows(saved) if saved.exists() else []
        for folder in options.folders:
            rows += rows_of(folder, options.commit or head_commit())
        latest = {(int(row["level"]), int(row["problem"])): row for row in rows}
        if not (rows := [latest[key] for key in sorted(latest)]):
            raise InputError("the folders hold no strict verdict")
        page = replaced(options.page.read_text("utf-8"), "kernelbench", section(rows))
        with saved.open("w", encoding="utf-8", newline="") as file:
            print(TITLE, file=file)
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        options.page.write_text(page, "utf-8")
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Rewrote {saved} and the score in {options.page}, with {len(rows)} problems")


if __name__ == "__main__":
    main()
