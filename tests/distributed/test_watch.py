"""The guard on the backend's calls. NCCL's side runs here with a stand-in for the GPU's queue."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from no_threads import no_more_threads
from ranks import DIED, on_ranks, outcome

from warpsmith.distributed import watch as module
from warpsmith.distributed.team import Team
from warpsmith.distributed.watch import Watch


class Queue:
    def __init__(self, device, groups):
        self.stuck, self.aborted = False, threading.Event()
        self.attach = self.mark = lambda *_: None
        self.abort = lambda: self.aborted.set()

    def busy(self):
        return self.stuck and not self.aborted.is_set()


@pytest.fixture
def watches(monkeypatch):
    """Three that have all made the call of size 7."""
    monkeypatch.setattr(module, "queued_on", Queue)
    made = [Watch(team) for team in Team.local(3, 30)]
    assert together(made, lambda watch: call(watch, 7)) == ["queued"] * 3
    yield made
    for watch in made:
        watch.close()


def together(watches, work):
    with ThreadPoolExecutor(len(watches)) as pool:
        return list(pool.map(lambda watch: outcome(work, watch), watches))


def call(watch, size):
    with watch.call("all_reduce", size=size, dtype=torch.float16):
        return "queued"


def limit(watches, seconds):
    for watch in watches:
        watch.team.timeout = seconds


def test_known_calls_wait_for_nobody_and_the_record_of_them_is_dropped(watches):
    for watch in watches:  # one after the other
        assert [call(watch, 7) for _ in range(3000)] == ["queued"] * 3000
    for size in 8, 9, 10:
        together(watches, lambda watch, size=size: call(watch, size))
    assert together(watches, Watch.check) == [None] * 3
    assert all(len(w._ledger._calls) < 5 and not w._queued.aborted.is_set() for w in watches)


def test_new_calls_that_differ_are_refused_before_they_are_queued(watches):
    words = "all_reduce: size differs between ranks: 8 on ranks 0 and 1; 9 on rank 2"
    found = together(watches, lambda watch: call(watch, 8 + watch.team.rank // 2))
    assert found == [("InputError", words, None)] * 3
    assert (
        together(watches, lambda watch: (call(watch, 8), watch.check())) == [("queued", None)] * 3
    )


@pytest.fixture
def ending(watches):
    with no_more_threads():
        yield


def test_an_abort_that_does_not_return_holds_up_no_error(watches, ending):
    """NCCL's does not, while a graph with its calls lives."""
    watch, released, returned = watches[0], threading.Event(), []
    watch._queued.aborted.set = lambda: returned.append(released.wait(10))
    limit(watches, 0.3)
    assert outcome(call, watch, 8)[::2] == ("RankError", (1, 2))
    watch.close()
    assert not returned
    released.set()


def test_a_lost_rank_is_named_and_aborted_where_python_starts_no_more_threads(watches, ending):
    limit(watches, 0.3)
    watch = watches[0]
    assert outcome(call, watch, 8)[::2] == ("RankError", (1, 2))
    assert watch._queued.aborted.wait(20)


def test_the_abort_does_not_wait_behind_a_frozen_store(watches, ending, monkeypatch):
    watch, thawed = watches[0], threading.Event()
    monkeypatch.setattr(dist.PrefixStore, "multi_get", lambda *_: thawed.wait(60) and [])
    limit(watches, 0.1)
    try:
        assert "store was lost" in outcome(call, watch, 8)[1]
        assert watch._queued.aborted.wait(10)
    finally:
        thawed.set()


def test_a_failure_that_is_read_after_closing_is_still_aborted(watches, monkeypatch):
    watch, reading, thawed = watches[0], threading.Event(), threading.Event()

    def slow(*_):
        if threading.current_thread() is watch._ledger._thread:
            reading.set()
        thawed.wait(60)
        return [json.dumps({"failure": ["rank 1 has died", [1]]})]

    monkeypatch.setattr(dist.PrefixStore, "multi_get", slow)
    call(watch, 7)
    assert reading.wait(20)
    watch.close()
    thawed.set()
    assert watch._queued.aborted.wait(20)


def test_a_new_watch_says_why_it_cannot_start(ending):
    kind, words, _ = outcome(Watch, Team.local(1)[0])
    assert kind == "RankError" and words.startswith("watching the collectives needs a thread")


def test_closing_in_good_order_aborts_nothing_and_ends_both_threads(watches):
    for watch in watches:
        watch.close()
        for thread in watch._ledger._thread, watch._ledger._aborting:
            thread.join(20)
            assert not thread.is_alive()
        assert not watch._queued.aborted.is_set()


def test_a_difference_from_a_call_that_is_already_queued_aborts_all(watches):
    words = "all_reduce: size differs between ranks: 7 on ranks 0 and 1; 8 on rank 2"
    assert [call(watch, 7) for watch in watches[:2]] == ["queued"] * 2
    assert outcome(call, watches[2], 8) == ("InputError", words, None)
    for watch in watches:
        assert watch._queued.aborted.wait(20)
        assert outcome(call, watch, 7) == outcome(watch.check) == ("InputError", words, None)


def test_a_rank_that_stays_away_is_named_while_the_host_is_elsewhere(watches):
    limit(watches, 0.5)
    for watch in watches[::2]:
        call(watch, 7)
    assert all(watch._queued.aborted.wait(20) for watch in watches[::2])
    watches[1]._queued.stuck = True  # it comes after all, and its kernel finds nobody
    said = {outcome(lambda w=watch: (call(w, 7), w.check())) for watch in watches}
    words = "rank 1 did not reach all_reduce within 0.5 s: dead, stuck, or in another call"
    assert said == {("RankError", words, (1,))}


def test_an_error_of_nccls_gives_way_to_the_name_of_the_missing_rank(watches):
    def refused(watch):
        with watch.call("all_reduce", size=7, dtype=torch.float16):
            raise dist.DistBackendError("NCCL error: remote process exited")

    with pytest.raises(dist.DistBackendError):  # all are there, so it is NCCL's own
        together(watches, refused)
    limit(watches, 0.3)
    assert [failure[2] for failure in together(watches[:2], refused)] == [(2,)] * 2


def test_a_replay_that_hangs_names_the_rank_that_is_not_checking(watches):
    limit(watches, 0.4)
    for watch in watches[:2]:
        watch._queued.stuck = True
    assert [failure[2] for failure in together(watches[:2], Watch.check)] == [(2,)] * 2


def test_a_long_queue_and_a_rank_that_has_left_in_good_order_are_no_failure(watches):
    limit(watches, 0.4)
    for watch in watches:
        watch._queued.stuck = True
        call(watch, 7)
    watches[2].close()
    time.sleep(1)
    for watch in watches:
        watch._queued.stuck = False
    assert together(watches[:2], Watch.check) == [None] * 2


def dies_after_queueing(rank):
    module.queued_on = Queue
    watch = Watch(Team.of())
    watch._queued.stuck = True
    call(watch, 7)
    if rank == 1:
        os._exit(1)
    watch.team.timeout = 1
    assert watch._queued.aborted.wait(20)
    return outcome(watch.check)[2]


def test_a_rank_that_dies_with_its_call_queued_is_named():
    assert on_ranks(3, dies_after_queueing) == [(1,), DIED, (1,)]


def lost_in_gloo(rank, dies):
    watch = Watch(Team.of())
    watch.team.share("start")
    watch.team.timeout = 0.6

    def all_reduce():
        with watch.call("all_reduce"):
            if rank == 2:
                time.sleep(0.1 if dies else 2.5)
                os._exit(1)
            watch.wait(dist.all_reduce(torch.ones(9999), async_op=True))

    return outcome(all_reduce)[2], outcome(watch.check)[2]


@pytest.mark.parametrize("dies", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_rank_that_is_lost_inside_gloo_is_named(dies):
    named = (2,), (2,)
    assert on_ranks(4, lost_in_gloo, dies) == [named, named, DIED, named]


def test_an_error_of_the_callers_passes_through():
    watch = Watch(Team.local(1)[0])
    with pytest.raises(RuntimeError, match="size"), watch.call("product"):
        torch.ones(2) @ torch.ones(3)
    watch.check()
