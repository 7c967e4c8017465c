"""Record the programs of `planted.py`, for tests/analysis/test_planted.py.

    python scripts/record_planted.py tests/analysis/recorded [CAUSE...]

Each gets a folder under the device's type, with a plain trace for each rank and, for those of one
process, the report of `warpsmith.profile`. Paths, the host's name and unread arguments are removed.
"""

import gzip
import json
import multiprocessing
import os
import re
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import planted
import torch
import torch.distributed as dist

import warpsmith
from warpsmith.analysis.diagnose import diagnose_files

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Reading a value waits for nothing on a CPU.
ALONE = [
    "memory",
    "compute",
    "launches",
    *["synchronisation"] * (DEVICE == "cuda"),
    "data",
    "cores",
]
STEPS = 8
KEPT_ARGS = ("correlation", "Collective name", "Process Group Name", "Seq")
KEPT_KEYS = ("ph", "cat", "name", "pid", "tid", "ts", "dur")
FOLDERS = re.compile(r"(?<![\w.])/(?:[\w.+-]+/)+")


def save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = FOLDERS.sub("", json.dumps(value, separators=(",", ":")))
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def trimmed(data):
    trace = json.loads(data)
    events = [
        {key: event[key] for key in KEPT_KEYS if key in event}
        | {"args": {key: it for key, it in event.get("args", {}).items() if key in KEPT_ARGS}}
        for event in trace["traceEvents"]
        if event.get("ph") == "X"
    ]
    devices = [{"id": it["id"], "name": it["name"]} for it in trace.get("deviceProperties", [])]
    kept = {key: trace[key] for key in ("distributedInfo", "baseTimeNanoseconds") if key in trace}
    return {**kept, "deviceProperties": devices, "traceEvents": events}


def record_trace(step, inputs):
    """As a user would: warm up, then record a few steps. Returns the file's bytes."""
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=STEPS, repeat=1)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trace.json")
        with torch.profiler.profile(
            schedule=schedule, on_trace_ready=lambda it: it.export_chrome_trace(str(file))
        ) as profiler:
            for at in range(2 + STEPS):
                step(*inputs)
                if DEVICE == "cuda" and at in (1, 1 + STEPS):
                    torch.cuda.synchronize()
                profiler.step()
        return file.read_bytes()


def show(cause, form, report):
    first = report.findings[0]
    print(f"{cause}, {form}: {'ok' if first.cause == cause else 'WRONG'}. {first.summary}")


def record_alone(cause, folder):
    if (DEVICE, cause) != ("cpu", "cores"):  # which a trace alone cannot show
        with getattr(planted, cause)(DEVICE) as (step, inputs):
            trace = record_trace(step, inputs)
        save(folder / "trace.json.gz", trimmed(trace))
        show(cause, "trace", diagnose_files([folder / "trace.json.gz"]))
    with getattr(planted, cause)(DEVICE) as (step, inputs):
        report = warpsmith.profile(step, inputs)
    save(folder / "report.json.gz", json.loads(report.to_json()))
    show(cause, "program", report)


def run_rank(rank, folder, meeting, go):
    # NCCL lets two ranks share a GPU if each seems to be on a machine of its own.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    go.wait()
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{meeting}", timedelta(seconds=60), 2, rank)
    with planted.late_rank(DEVICE) as (step, inputs):
        save(folder / f"trace-rank{rank}.json.gz", trimmed(record_trace(step, inputs)))
    dist.destroy_process_group()


def start_ranks(folder, scratch):
    """They import PyTorch now, and run when the function that this returns is called."""
    context = multiprocessing.get_context("spawn")
    go, meeting = context.Event(), Path(scratch, "meeting")
    ranks = [
        context.Process(target=run_rank, args=(rank, folder, meeting, go), daemon=True)
        for rank in range(2)
    ]
    for rank in ranks:
        rank.start()

    def finish(seconds=90):
        go.set()
        for rank in ranks:
            rank.join(seconds / 2)
            rank.kill()
        show("late rank", "traces", diagnose_files([folder]))

    return finish


def main(top, *causes):
    top, causes = Path(top, DEVICE), causes or [*ALONE, "late_rank"]
    with tempfile.TemporaryDirectory() as scratch:
        for cause in causes:
            if cause == "late_rank":
                start_ranks(top / cause, scratch)()
            else:
                record_alone(cause, top / cause)


if __name__ == "__main__":
    main(*sys.argv[1:])
