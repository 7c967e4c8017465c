"""One row, and the process that it runs in."""

import contextlib
import importlib

import pytest

from warpsmith.bench import peers, rows
from warpsmith.bench.records import Settings
from warpsmith.bench.worker import Worker, WorkerError
from warpsmith.report.terminal import plain

SETTINGS = Settings("cpu", ("eager", "sdpa"), ("warpsmith",), small=True, seconds=0.05)


def run(name):
    row = rows.run(name, SETTINGS, lambda line: None)
    return row, {entry.name: entry for entry in row.entries}


def test_the_math_runs_beside_its_pytorch_spelling_and_the_peers():
    row, entries = run("causal_math")
    assert list(entries) == ["warpsmith", "warpsmith from PyTorch", "eager", "sdpa"]
    assert [entry.verified for entry in row.entries] == [True, True, None, True]
    fastest = min(entries["eager"].ms, entries["sdpa"].ms)
    assert row.speedup == pytest.approx(fastest / entries["warpsmith"].ms)
    assert entries[row.fastest_peer].ms == fastest


def test_a_model_goes_through_optimize():
    row, entries = run("t5_enc_b8_s2048")
    assert (row.plan, row.passed, entries["warpsmith"].verified) == ("warpsmith", True, True)
    assert row.kernels


def test_a_failing_peer_and_a_wrong_one_are_reported(monkeypatch):
    broken = {"eager": lambda q, k, v: 1 / 0, "sdpa": lambda q, k, v: v.clone()}
    monkeypatch.setattr(peers, "build", lambda peer, *_: broken[peer])
    row, entries = run("causal_f32")
    assert row.passed
    assert entries["sdpa"].verified is False
    assert "eager: ZeroDivisionError" in plain(row)


def test_a_wrong_result_fails_the_row(monkeypatch):
    monkeypatch.setattr(rows, "_from_math", lambda *_: lambda q, k, v: v.clone())
    row, entries = run("causal_math")
    assert entries["warpsmith"].verified is False
    assert not row.passed


def test_a_worker_outlives_a_crash_and_a_hang(tmp_path, monkeypatch):
    (tmp_path / "bench_jobs.py").write_text(
        "import os, time\n"
        "def crash(say): say('crashing'); os._exit(3)\n"
        "def hang(say): time.sleep(60)\n"
        "def double(x, say): return 2 * x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    jobs = importlib.import_module("bench_jobs")
    with contextlib.closing(Worker(timeout=60)) as worker:
        with pytest.raises(WorkerError, match=r"ended with code 3 \(last step: crashing\)"):
            worker.call(jobs.crash, say=print)
        assert worker.call(jobs.double, 21, say=print) == 42
        worker.timeout = 0.2
        with pytest.raises(WorkerError, match=r"stopped after 0\.2 s"):
            worker.call(jobs.hang, say=print)
