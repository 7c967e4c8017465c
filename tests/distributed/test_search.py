"""The search on made-up times: what it finds, what it spends, and that ranks stay in step."""

import collections
import datetime
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import outcome

from warpsmith import InputError
from warpsmith.bench import transfers
from warpsmith.distributed import Footprint, Setting, vigil
from warpsmith.distributed import search as module
from warpsmith.distributed.copies import nccl_options
from warpsmith.distributed.setting import NCCL_BLOCKS, SEQUENTIAL, Space
from warpsmith.distributed.team import Team
from warpsmith.measure import timing

SPACE = Space(NCCL_BLOCKS, (4, 2, 8), generated=True)


@pytest.fixture
def searched(monkeypatch):
    """Each rank's report and calls, where a call takes `cost(setting, rank)` ms."""
    own = threading.local()

    def time_once(call, device):
        own.ms = 0
        return call(), own.ms

    def run(cost, seconds=100, space=SPACE, ranks=1):
        def on_rank(team):
            calls, own.ms = [], 0

            def work(setting):
                calls.append(setting)
                own.ms += cost(setting, team.rank)

            return module.search("work", work, space, team, torch.device("cpu"), seconds), calls

        with ThreadPoolExecutor(ranks) as pool:
            return list(pool.map(on_rank, Team.local(ranks, timeout=10)))

    monkeypatch.setattr(timing, "time_once", time_once)
    return run


def narrow_valley(setting, rank):
    """Each step towards the best setting, taken alone, loses."""
    parts = [setting.blocks == 2, setting.generated, setting.footprint.free_sms >= 2]
    if not setting.overlapped:
        return 18.0
    if all(parts):
        return 13.0 + (setting.footprint.free_sms != 4) + (setting.chunks != 8)
    return 17.0 + 2 * sum(parts)


def test_knobs_that_pay_only_together_are_found_and_then_refined(searched):
    ((found, _),) = searched(narrow_valley)
    assert found.chosen == Setting(True, True, 2, Footprint(free_sms=4), True, 8)
    assert found.complete and len(found.trials) < 45
    lines = str(found).splitlines()
    best = "overlapped, 8 chunks, high priority, 2 blocks, generated product, 4 SMs free"
    assert lines[0] == f"work: {best}" and lines[3].split()[-2:] == ["13.00", "1.38"]
    assert any("sequential" in line and "1.00" in line for line in lines)


@pytest.mark.parametrize("tight", [13.1, 15.0, 19.0])
def test_our_product_is_refined_even_while_the_vendors_is_ahead(searched, tight):
    """The shape of products and transfers on an H200. `tight` is for no SM to spare."""

    def cost(setting, rank):
        free, blocks = setting.footprint.free_sms, setting.blocks
        if not setting.overlapped or blocks == 1:
            return 18.7 + 0.5 * setting.overlapped
        if blocks != 2:
            return 17.5 + 2 * setting.generated
        return (13.1 if free == 4 else tight + 0.2) if setting.generated else 14.5

    ((found, _),) = searched(cost, 8, Space(transfers.BLOCKS, generated=True))
    assert found.chosen == Setting(True, True, 2, Footprint(free_sms=4), True) and found.complete


def test_a_models_kernels_are_offered_fewer_resident_blocks(searched):
    def cost(setting, rank):
        return 10 - setting.overlapped - 2 * (setting.footprint.resident == 2)

    ((found, _),) = searched(cost, space=Space(NCCL_BLOCKS, compiled=True))
    assert found.chosen.footprint == Footprint(resident=2)


def test_sequential_wins_where_overlap_loses_or_ties(searched):
    for overlapped in (11, 9.95):
        ((found, _),) = searched(lambda s, _, ms=overlapped: ms if s.overlapped else 10)
        assert found.chosen == SEQUENTIAL


def test_the_slowest_rank_counts_and_all_make_the_same_calls(searched):
    def cost(setting, rank):
        if setting.chunks == 2:
            return 30 if rank == 2 else 0.1
        return (1 + rank) * (2 if setting.chunks == 8 else 3)

    results = searched(cost, seconds=2, ranks=3)
    assert all(
        (each.trials, calls) == (results[0][0].trials, results[0][1]) for each, calls in results
    )
    assert {each.chosen for each, _ in results} == {Setting(chunks=8)}
    assert results[0][0].ms(Setting(chunks=2)) == 30


def test_one_lucky_batch_does_not_win(searched):
    seen = collections.Counter()

    def cost(setting, rank):
        seen[setting] += 1
        lucky = setting == Setting(chunks=2) and seen[setting] < 3
        return 50 if lucky else 100 + 10 * (setting.chunks != 8)

    assert searched(cost)[0][0].chosen.chunks == 8


@pytest.mark.parametrize("seconds", [0, 4, 11])
def test_the_budget_is_kept_but_for_the_baselines(searched, seconds):
    ((found, calls),) = searched(lambda *_: 100, seconds)
    assert [trial.setting for trial in found.trials[:3]] == SPACE.baselines()
    assert 0.7 * seconds <= 0.1 * len(calls) <= max(1.05 * seconds, 1.5)
    assert found.complete == (seconds == 11) == ("untried" not in str(found))


def failing(fault, timeout=0.5):
    """Each rank's error, and whether its group was aborted. A wait ends only as NCCL's would."""

    def on_rank(team):
        aborted, calls = threading.Event(), []

        def work(setting):
            calls.append(setting)
            if len(calls) == 3:
                fault(team.rank, lambda: aborted.wait(20))

        groups, cpu = [types.SimpleNamespace(abort=aborted.set)], torch.device("cpu")
        found = outcome(module.search, "work", work, Space(), team, cpu, 0, groups)
        return found, aborted.wait(0.2)

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(on_rank, Team.local(3, timeout)))


def test_a_rank_whose_trial_fails_frees_the_others_and_is_quoted(monkeypatch):
    def fault(rank, wait):
        if rank == 1:
            raise InputError("no room")
        assert wait()

    monkeypatch.setattr(vigil, "GRACE", 0.3)
    other = "RankError", "rank 1 failed in the search for work: InputError: no room", (1,)
    own = "InputError", "no room", None
    assert failing(fault, timeout=60) == [(other, True), (own, True), (other, True)]


def test_a_failure_on_all_ranks_leaves_their_groups():
    def fault(rank, wait):
        raise InputError(f"no room on {rank}")

    wanted = [(("InputError", f"no room on {rank}", None), False) for rank in range(3)]
    assert failing(fault, timeout=60) == wanted


@pytest.mark.parametrize("kind", ["cuda", "cpu"])
def test_with_no_thread_to_limit_the_last_wait_only_a_gpus_groups_are_aborted(monkeypatch, kind):
    def fault(rank, wait):
        raise InputError("no room")

    class OnThatKind(vigil.Vigil):
        def __exit__(self, *how):
            self.device = torch.device(kind)  # the trials had to be timed on the CPU
            super().__exit__(*how)

    monkeypatch.setattr(module, "Vigil", OnThatKind)
    monkeypatch.setattr(threading.Timer, "start", mock.Mock(side_effect=RuntimeError))
    assert failing(fault, timeout=60) == [(("InputError", "no room", None), kind == "cuda")] * 3


@pytest.mark.parametrize("own", [False, True])
def test_a_store_that_freezes_ends_the_search(monkeypatch, own):
    thawed, frozen = threading.Event(), threading.Event()

    def fault(rank, wait):
        frozen.set()
        if own:
            raise InputError("no room")

    def freezing(method):
        def call(*arguments):
            assert not frozen.is_set() or thawed.wait(30), "it waited for the store"
            return method(*arguments)

        return call

    monkeypatch.setattr("warpsmith.distributed.team.STORE_GRACE", 0.1)
    for name in "set", "check", "compare_set", "multi_get":
        monkeypatch.setattr(dist.Store, name, freezing(getattr(dist.Store, name)))
    try:
        found = failing(fault, timeout=0.3)
    finally:
        thawed.set()
    assert all(aborted for _, aborted in found)
    assert {error[0] for error, _ in found} <= {"RankError", "InputError" if own else "RankError"}


def test_a_rank_that_is_stuck_in_a_trial_is_named():
    found = failing(lambda rank, wait: rank == 2 and wait())
    assert [(error[::2], aborted) for error, aborted in found] == [(("RankError", (2,)), True)] * 3


@pytest.mark.parametrize(
    "wrong", [{"blocks": 0}, {"blocks": 65}, {"chunks": 2.0}, {"priority": 1}, {"footprint": 4}]
)
def test_a_bad_setting_is_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        Setting(**wrong)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a build of PyTorch with NCCL")
def test_nccls_options_get_the_knobs_and_keep_the_rest():
    theirs = dist.ProcessGroupNCCL.Options()
    theirs._timeout, theirs.config.cga_cluster_size = datetime.timedelta(seconds=7), 2
    theirs.config.max_ctas = 24
    ours = nccl_options(theirs, True, 4)
    assert (ours.is_high_priority_stream, ours.config.min_ctas, ours.config.max_ctas) == (
        True,
        4,
        4,
    )
    ours.global_ranks_in_group, ours.group_name = [0, 1], "copy"
    assert (ours._timeout.seconds, ours.config.cga_cluster_size) == (7, 2)
    assert theirs.config.max_ctas == nccl_options(theirs, True, None).config.max_ctas == 24
