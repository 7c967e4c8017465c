"""How ranks exchange small things, and what they say when one is missing or differs."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from no_threads import no_more_threads
from ranks import DIED, on_ranks, outcome

from warpsmith import InputError
from warpsmith.distributed import team as module
from warpsmith.distributed.team import Team


def in_threads(teams, work):
    with ThreadPoolExecutor(len(teams)) as pool:
        return list(pool.map(work, teams))


def test_every_round_gives_every_value_and_leaves_only_the_last_keys():
    teams = Team.local(3)
    found = in_threads(teams, lambda team: [team.share("it", [n, team.rank]) for n in range(50)])
    assert found == [[[[n, rank] for rank in range(3)] for n in range(50)]] * 3
    assert teams[0].store.num_keys() == 3


def test_a_difference_is_told_to_all_and_the_team_goes_on():
    def work(team):
        sizes = outcome(team.agree, "all_reduce", size=7 + (team.rank == 1))
        return sizes, outcome(team.share, "ab"[team.rank // 2]), team.share("it", team.rank)

    for sizes, calls, after in in_threads(Team.local(3), work):
        assert sizes[1] == "all_reduce: size differs between ranks: 7 on ranks 0 and 2; 8 on rank 1"
        assert calls[1] == "the ranks make different calls: a on ranks 0 and 1; b on rank 2"
        assert after == [0, 1, 2]


def test_a_rank_that_comes_too_late_reaches_the_same_verdict():
    early, late = Team.local(2, timeout=0.05)
    said = [outcome(team.share, "barrier") for team in (early, late, early)]
    assert said[0] == said[1] == said[2] and said[0][2] == (1,)
    assert "rank 1 did not reach barrier within 0.05 s" in said[0][1]


def one_dies(rank):
    group = dist.new_group([1, 2, 3])
    if rank == 0:
        return outcome(Team.of, group)[0]
    team = Team.of(group, timeout=30)
    assert team.share("start", rank) == [1, 2, 3]
    if rank == 2:
        time.sleep(0.2)
        os._exit(1)
    team.timeout = 1
    return outcome(team.share, "the step")[2]


def test_a_dead_rank_is_named_by_its_global_number():
    assert on_ranks(4, one_dies) == ["InputError", (2,), DIED, (2,)]


def after_a_new_start(rank):
    """As under torchrun, the second group has the first one's store and name."""
    store, found = dist.PrefixStore("again", dist.group.WORLD.get_group_store()), []
    for start in range(2):
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        found += Team.of().share("it", start)
    return found


def test_a_new_group_reads_nothing_that_a_destroyed_one_left_in_the_store():
    assert on_ranks(1, after_a_new_start) == [[0, 1]]


def serve(link):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    link.send(store.port)
    time.sleep(600)


def loses_the_store(rank, fate, ending):
    module.STORE_GRACE = 0.5
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,))
    server.start()
    try:
        team = Team(dist.TCPStore("127.0.0.1", ours.recv()), 0, [5], 0.1)
        os.kill(server.pid, fate)
        os.waitpid(server.pid, os.WUNTRACED)
        with no_more_threads() if ending else contextlib.nullcontext():
            return outcome(team.share, "it")[2]
    finally:
        server.kill()


@pytest.mark.parametrize("ending", [False, True])
@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_a_store_that_freezes_or_dies_is_named(fate, ending):
    assert on_ranks(1, loses_the_store, fate, ending) == [(0,)]


def interrupted(rank):
    team = Team.of(timeout=600)
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            team.share("it")


def test_ctrl_c_ends_a_wait():
    assert on_ranks(2, interrupted, seconds=60) == [None] * 2


@pytest.mark.parametrize("timeout", [0, -1, float("inf"), float("nan"), "3", None, True])
def test_a_wait_needs_a_limit(timeout):
    with pytest.raises(InputError, match="timeout is a"):
        Team.local(2, timeout)


def test_with_no_group_it_says_how_to_start():
    with pytest.raises(InputError, match="torchrun"):
        Team.of()
