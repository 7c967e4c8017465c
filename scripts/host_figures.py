"""Rewrite the tables of docs/xgboost.md and docs/profile.md, from their saved measurements.

Those are the CSV files in docs/results/COMMIT. Measuring them anew needs Linux and 1 GB of disk.
"""

import argparse
import csv
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from figures import RESULTS, ROOT, head_commit, replaced

from warpsmith.base.errors import InputError
from warpsmith.bench import trees_memory
from warpsmith.report.terminal import markdown_table

Record = dict[str, Any]
Steps = Iterator[list[str]]  # the events of each, as JSON

# A child's `ru_maxrss` would start at this process's, which has PyTorch loaded.
_COSTED = """
import atexit, re, time
from warpsmith.cli import main
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(time.process_time(), peak()))
main()
"""


def training_steps(folder: Path) -> Steps:
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4)
    optimiser = torch.optim.AdamW(model.parameters())
    with torch.profiler.profile(record_shapes=True) as profile:
        model(torch.randn(2, 8, 32)).sum().backward()
        optimiser.step()
    profile.export_chrome_trace(str(path := folder / "step.json"))
    events = [e for e in json.loads(path.read_text())["traceEvents"] if e.get("cat") == "cpu_op"]
    period = max(e["ts"] + e["dur"] for e in events) - min(e["ts"] for e in events) + 10
    for n in itertools.count():
        yield [json.dumps(e | {"ts": round(e["ts"] + n * period, 3)}, indent=1) for e in events]


def bare_launches(_: Path) -> Steps:
    for n in itertools.count(1):
        launch = {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": 10 * n, "dur": 4}
        kernel = {"cat": "kernel", "name": "k", "ts": 10 * n + 5, "dur": 2}
        both = {"ph": "X", "pid": 1, "args": {"correlation": n}}
        events = (launch | both | {"tid": 1}, kernel | both | {"tid": 7})
        yield [json.dumps(event, separators=(",", ":")) for event in events]


TRACES = (
    ("a training step, repeated", training_steps, 250_000_000),
    ("a training step, repeated", training_steps, 1_000_000_000),
    ("launches and kernels with one argument and no white space", bare_launches, 1_000_000_000),
)


def read_trace(title: str, steps_in: Callable[[Path], Steps], size: int) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        path, events, steps = Path(folder, "trace.json"), 0, steps_in(Path(folder))
        with path.open("w") as file:
            written = file.write('{"traceEvents":[')
            while written < size:
                written += file.write("," * bool(events) + ",".join(step := next(steps)))
                events += len(step)
            file.write("]}")
        command = [sys.executable, "-c", _COSTED, "profile", str(path)]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds, kibibytes = output.split()[-2:]
    return {
        "trace": title,
        "bytes": written,
        "events": events,
        "seconds": seconds,
        "peak_kib": kibibytes,
    }


def measure_traces() -> list[Record]:
    return [read_trace(*trace) for trace in TRACES]


def traces_table(records: Sequence[Record]) -> str:
    lines = [["Plain JSON", "Events", "CPU time", "Peak memory"]]
    for each in records:
        lines.append(
            [
                f"{int(each['bytes']) / 1e9:.2f} GB of {each['trace']}",
                f"{int(each['events']) / 1e6:.1f} million",
                f"{float(each['seconds']):.2g} s",
                f"{int(each['peak_kib']) / 1024:.0f} MiB",
            ]
        )
    return markdown_table(lines)


def measure_trees() -> list[Record]:
    rows = (line for line in trees_memory.study().splitlines() if line.startswith("| "))
    headings, *lines = (row[2:-2].split(" | ") for row in rows)
    return [dict(zip(headings, line, strict=True)) for line in lines]


def trees_table(records: Sequence[Record]) -> str:
    return markdown_table([list(records[0]), *(list(each.values()) for each in records)])


# By the name of its markers and of its file: the page, the measurement and the layout.
TABLES = {
    "trees_memory": ("xgboost.md", measure_trees, trees_table),
    "trace_reading": ("profile.md", measure_traces, traces_table),
}


def save(name: str, records: Sequence[Record]) -> None:
    outdated, path = set(RESULTS.glob(f"*/{name}.csv")), RESULTS / head_commit() / f"{name}.csv"
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)
    for old in outdated - {path}:
        old.unlink()


def saved(name: str) -> list[Record]:
    if len(paths := list(RESULTS.glob(f"*/{name}.csv"))) != 1:
        raise InputError(f"expected one saved {name}.csv, found {len(paths)}")
    return list(csv.DictReader(paths[0].read_text("utf-8").splitlines()))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true", help="first replace the measurements")
    parser.add_argument("--page", type=Path, help="only this page")
    options = parser.parse_args(arguments)
    pages = [ROOT / "docs" / page for page, *_ in TABLES.values()]
    try:
        for name, (_, measure, _) in TABLES.items() if options.measure else ():
            save(name, measure())
        for path in [options.page] if options.page else pages:
            page = path.read_text("utf-8")
            if not (names := [name for name in TABLES if f"figures: {name} " in page]):
                raise InputError(f"{path} has no markers for {' or '.join(TABLES)}")
            for name in names:
                page = replaced(page, name, TABLES[name][2](saved(name)))
            path.write_text(page, "utf-8")
            print(f"Rewrote the figures in {path}")
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
