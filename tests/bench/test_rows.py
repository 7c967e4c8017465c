"""One row."""

import pytest

from warpsmith.bench import peers, rows, tables
from warpsmith.bench.records import Settings
from warpsmith.report.terminal import plain

SETTINGS = Settings("cpu", ("eager", "sdpa"), ("warpsmith",), small=True, seconds=0.05)


def run(name):
    row = rows.Match(name, SETTINGS, lambda line: None).measure()
    return row, {entry.name: entry for entry in row.entries}


def test_the_math_runs_beside_its_pytorch_spelling_and_the_peers():
    row, entries = run("causal_math")
    assert list(entries) == ["warpsmith", "warpsmith from PyTorch", "eager", "sdpa"]
    assert [entry.verified for entry in row.entries] == [True, True, None, True]
    fastest = min(entries["eager"].ms, entries["sdpa"].ms)
    assert row.speedup == pytest.approx(fastest / entries["warpsmith"].ms)
    assert entries[row.fastest_peer].ms == fastest
    assert row.emitters == ["torch"]
    assert all(kernel.schedule for kernel in row.kernels)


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
    assert "eager: ZeroDivisionError" in plain(tables.of_row(row))


def test_a_wrong_result_fails_the_row(monkeypatch):
    wrong = lambda q, k, v: v.clone()  # noqa: E731
    monkeypatch.setattr(rows, "from_math", lambda problem, _: (wrong, problem.kernel))
    row, entries = run("causal_math")
    assert entries["warpsmith"].verified is False
    assert not row.passed
