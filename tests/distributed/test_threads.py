"""Calls that may never return keep their limits, even where Python starts no more threads."""

import multiprocessing
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest
from no_threads import no_more_threads
from ranks import on_ranks, outcome

from warpsmith.distributed import threads
from warpsmith.distributed.aborting import abort_all
from warpsmith.distributed.team import Team
from warpsmith.distributed.threads import aside, keep_spares

AT_EXIT = """
import atexit, threading, types
from warpsmith.distributed import team

team.STORE_GRACE = 0.1
frozen = types.SimpleNamespace(compare_set=lambda *_: threading.Event().wait())
ours = team.Team(frozen, 0, [5], 0.1)

@atexit.register
def close():
    try:
        ours.share("close")
    except team.RankError as error:
        print(error)
"""


def test_a_frozen_store_is_named_in_a_real_atexit_handler():
    ended = subprocess.run([sys.executable, "-c", AT_EXIT], capture_output=True, timeout=120)
    assert ended.returncode == 0 and b"store was lost during close" in ended.stdout, ended.stderr


def test_one_thread_serves_any_number_of_calls_in_a_row(monkeypatch):
    monkeypatch.setattr(threads, "_idle", [])
    monkeypatch.setattr(threads, "SPARE", 0)
    first = aside(threading.get_ident).result(20)
    assert first != threading.get_ident()
    with no_more_threads():
        assert {aside(threading.get_ident).result(20) for _ in range(500)} == {first}


def test_no_job_waits_for_another():
    meeting = threading.Barrier(3 * threads.SPARE, timeout=20)
    answers = [aside(meeting.wait) for _ in range(meeting.parties)]
    assert sorted(answer.result(30) for answer in answers) == list(range(meeting.parties))


def counts(rank):
    before = threading.active_count()
    Team.of().share("it")
    abort_all([SimpleNamespace(abort=lambda: 1 / 0)])  # which is logged, with its thread's name
    return threading.active_count() - before


def test_they_are_not_among_the_threads_that_stop_resident_from_batching():
    assert on_ranks(1, counts) == [0]


def test_jobs_that_never_return_use_up_no_spares():
    thawed = threading.Event()
    try:
        for _ in range(len(threads._idle) + threads.SPARE):
            aside(thawed.wait)
        with no_more_threads():
            assert aside(lambda: 7).result(20) == 7
    finally:
        thawed.set()


def test_an_error_reaches_the_caller():
    assert isinstance(aside(lambda: 1 / 0).exception(20), ZeroDivisionError)
    assert isinstance(aside(sys.exit).exception(20), SystemExit)


def test_what_a_job_held_is_gone_when_its_caller_goes_on():
    held, go = threading.Event(), threading.Event()
    reference, seen, told = weakref.ref(held), [], threading.Event()
    answer = aside(lambda held=held: go.wait(20))
    answer.add_done_callback(lambda _: (seen.append(reference()), told.set()))
    del held
    go.set()
    assert told.wait(20) and seen == [None]


def forks(rank):
    keep_spares()
    child = multiprocessing.get_context("fork").Process(target=lambda: aside(int).result(20))
    child.start()
    child.join()
    return child.exitcode


def test_a_forked_child_gives_no_job_to_its_parents_threads():
    assert on_ranks(1, forks) == [0]


def test_with_no_thread_at_all_a_call_is_refused_and_an_abort_still_happens(monkeypatch):
    monkeypatch.setattr(threads, "_idle", [])
    aborted = []
    with no_more_threads():
        (team,) = Team.local(1)
        kind, words, ranks = outcome(team.share, "barrier")
        abort_all([SimpleNamespace(abort=lambda: aborted.append(True))] * 2)
    assert (kind, ranks) == ("RankError", (0,)) and len(aborted) == 2
    assert words == (
        "barrier needs a thread on rank 0 to keep its time limit, and Python starts no more: "
        "make the call before the main thread ends"
    )


def test_aborts_that_wait_for_each_other_end_where_python_starts_no_more_threads(monkeypatch):
    """Those of a model with two groups and a copy of each, while two questions are unanswered."""
    monkeypatch.setattr(threads, "_idle", [])
    Team.local(1)
    meeting, met = threading.Barrier(6, timeout=20), []
    group = SimpleNamespace(abort=lambda: met.append(meeting.wait()))
    copies = SimpleNamespace(abort=lambda: abort_all([group]))
    with no_more_threads():
        questions = [aside(meeting.wait), aside(meeting.wait)]
        abort_all([group, group, copies, copies])
    assert sorted(met + [each.result(20) for each in questions]) == list(range(6))


@pytest.mark.parametrize("idle", [0, threads.SPARE])
def test_an_abort_that_fails_is_logged_and_stops_no_other(idle, monkeypatch, capsys):
    monkeypatch.setattr(threads, "_idle", [])
    monkeypatch.setattr(threads, "SPARE", idle)
    keep_spares()
    aborted = []
    with no_more_threads():
        abort_all(
            SimpleNamespace(abort=each) for each in (lambda: 1 / 0, lambda: aborted.append(1))
        )
    assert aborted == [1] and "ZeroDivisionError" in capsys.readouterr().err
