"""The processes that rows run in, and how the work is shared among them."""

import contextlib
import importlib
import threading
import time

import pytest

from warpsmith.bench import crew, jobs, lengths
from warpsmith.bench.records import Settings
from warpsmith.bench.worker import Turn, Worker, WorkerError

JOBS = """\
import os, time
def crash(link): link.say('crashing'); os._exit(3)
def hang(link): link.switch(True); link.say('holding'); time.sleep(60)
def double(x, link): link.switch(True); return 2 * x
"""


@pytest.fixture
def toys(tmp_path, monkeypatch):
    (tmp_path / "bench_jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module("bench_jobs")


def test_a_worker_outlives_a_crash(toys):
    with contextlib.closing(Worker(timeout=60)) as worker:
        with pytest.raises(WorkerError, match=r"ended with code 3 \(last step: crashing\)"):
            worker.call(toys.crash, say=print)
        assert worker.call(toys.double, 21, say=print) == 42


def test_a_hang_frees_the_turn_and_spares_one_who_waited_as_long(toys):
    turn, results = Turn(), []
    hanging, waiting = Worker(60, turn, 0), Worker(60, turn, 1)
    other = threading.Thread(target=lambda: results.append(waiting.call(toys.double, 2, say=print)))
    with contextlib.closing(hanging), contextlib.closing(waiting):
        for worker in (hanging, waiting):
            worker.call(toys.double, 0, say=print)
        hanging.timeout, waiting.timeout = 1.5, 1.0
        with pytest.raises(WorkerError, match=r"stopped after 1\.5 s \(last step: holding\)"):
            hanging.call(toys.hang, say=lambda line: other.start())
        other.join()
    assert results == [4]


def test_the_turn_goes_to_one_at_a_time_and_to_the_lowest_rank_first():
    turn, order = Turn(), []

    def use(rank):
        turn.take(rank)
        order.append(rank)
        turn.release(rank)

    turn.take(9)
    threads = [threading.Thread(target=use, args=(rank,)) for rank in (3, 1, 2)]
    for thread in threads:
        thread.start()
    while len(turn.waiting) + len(order) < 3:
        time.sleep(0.01)
    turn.release(1)  # it does not hold it
    assert (order, turn.holder) == ([], 9)
    turn.release(9)
    for thread in threads:
        thread.join()
    assert order == [1, 2, 3]


def test_a_peer_that_takes_its_process_down_costs_only_itself(monkeypatch):
    def call(worker, job, order, *part, say):
        if (order.case, *part) in (("wide_softmax", "inductor"), ("swiglu", "warpsmith")):
            jobs._matches.clear()
            raise WorkerError("its process ended")
        return job(order, *part, type("Link", (), {"say": staticmethod(say)}))

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(jobs, "_start_up", lambda device: None)
    settings = Settings("cpu", ("inductor", "eager"), (), small=True, seconds=0.02)
    with contextlib.closing(crew.Crew(1, settings, 60, print)) as team:
        lost, kept = team.measure(["swiglu", "wide_softmax"])
    assert (lost.failure, lost.passed) == ("its process ended", False)
    assert (kept.passed, kept.ours.verified, kept.fastest_peer) == (True, True, "eager")
    assert kept.entry("inductor").failure == "its process ended"


def test_slow_cases_are_spread_over_the_first_workers():
    shares = crew.deal(["alibi", "swiglu", "causal", "t5_enc_b8_s2048"], 3)
    assert shares == [["t5_enc_b8_s2048"], ["alibi"], ["swiglu", "causal"]]
    points = lengths.plan(Settings("cuda", (), ()))[1]
    shares = crew.deal(points, 15)
    assert sorted(p.name for share in shares for p in share) == sorted(p.name for p in points)
    assert max(map(len, shares)) == 3
    assert len({(share[0].panel, share[0].batch == 1) for share in shares[:12]}) == 12
