"""One row."""

import pytest
import torch

from warpsmith.bench import peers, rows, tables
from warpsmith.bench.contests import CONTESTS
from warpsmith.bench.records import Settings
from warpsmith.bench.suite import GROUPS
from warpsmith.compiler.backend import Backend
from warpsmith.programs.workloads import causal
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


def test_a_training_row_times_and_checks_the_gradients(monkeypatch):
    backward = []

    def wrong(q, k, v):
        out = causal(q, k.detach(), v)
        out.register_hook(lambda gradient: backward.append(1))
        return out

    build = peers.build
    monkeypatch.setattr(peers, "build", lambda p, *rest: wrong if p == "eager" else build(p, *rest))
    row, entries = run("causal_train")
    assert row.passed and entries["sdpa"].verified and len(backward) > 7
    monkeypatch.setattr(rows, "from_pytorch", lambda *_: (wrong, Backend()))
    row, entries = run("causal_train")
    assert entries["warpsmith"].verdict == "the gradient of input[1] is missing"
    assert not row.passed


def test_a_contender_that_was_crowded_out_gets_another_try(monkeypatch):
    room, build = [], peers.build

    def crowded(*arguments):
        if not room:
            raise torch.OutOfMemoryError
        return build(*arguments)

    monkeypatch.setattr(peers, "build", crowded)
    match = rows.Match("wide_softmax_train", SETTINGS, lambda line: None)
    match.prepare(rows.CHECK)
    assert match.entries["eager"].failure == "out of memory"
    room.append(True)
    assert match.measure(crowded=True).fastest_peer == "eager"


@pytest.mark.slow
@pytest.mark.parametrize("name", GROUPS["train_models"])
def test_a_model_in_training_is_one_graph_that_returns_its_loss(name):
    match = rows.Match(name, SETTINGS, lambda line: None)
    assert match.measure().passed and match.row.weight_bytes
    report = match.functions["warpsmith"].report
    assert report.training and report.plan("warpsmith").graphs == 1
    assert match.problem.bind(match.problem.model)()[0].any()


@pytest.mark.parametrize("name", ["prefetch", "loop_markov", "segments_max", "replay_tasks"])
def test_a_row_of_the_runtime_is_checked_and_timed_beside_its_peers(name):
    row = rows.Match(name, Settings("cpu", (), (), small=True, seconds=0.01), print).measure()
    assert [entry.name for entry in row.entries[1:]] == list(CONTESTS[name][1])
    assert all(entry.ms and (entry.verified or entry.name == "eager") for entry in row.entries)
