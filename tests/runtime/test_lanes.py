"""Steps on several streams, against a simulation that works byte by byte."""

import itertools
import random

import pytest
import torch

from warpsmith.runtime.lanes import schedule
from warpsmith.runtime.steps import Part, Step

SIZE = 24


def random_view(rng, base):
    view = base.view(rng.choice([(24,), (4, 6), (2, 3, 4), (3, 8), (2, 2, 6)]))
    view = view.permute(rng.sample(range(view.ndim), view.ndim))
    starts = [rng.randrange(size) for size in view.shape]
    ends = [rng.randint(start + 1, size) for start, size in zip(starts, view.shape)]
    return view[tuple(slice(*pair, rng.choice([1, 1, 2])) for pair in zip(starts, ends))]


def test_parts_that_share_an_element_meet():
    rng, base, apart = random.Random(0), torch.arange(SIZE), 0
    for _ in range(5000):
        first, second = random_view(rng, base), random_view(rng, base)
        if not Part.of(first).meets(Part.of(second)):
            apart += 1
            assert set(first.flatten().tolist()).isdisjoint(second.flatten().tolist())
    assert apart > 1000


def test_the_pieces_of_a_channels_last_cat_are_apart():
    whole = torch.empty(2, 96, 5, 5).contiguous(memory_format=torch.channels_last)
    parts = [Part.of(piece) for piece in whole.split([16, 48, 32], 1)]
    assert not any(a.meets(b) for a, b in itertools.combinations(parts, 2))


def random_steps(rng):
    """With the elements that each step reads and writes."""
    steps, touched, count, base = [], [], 2, torch.arange(SIZE)
    for _ in range(rng.randint(5, 40)):
        recent = range(max(0, count - 5), count)
        reads = tuple(rng.sample(recent, rng.randint(0, 2)))
        writes, makes, written, kind = (), (), set(), rng.random()
        if kind < 0.5:
            makes, written = (count,), {(count, at) for at in range(SIZE)}
        elif kind < 0.9:  # to a storage that exists, or to one that was allocated just before
            storage, view = rng.choice([*recent, count]), random_view(rng, base)
            writes, written = ((storage, Part.of(view)),), set()
            written = {(storage, at) for at in view.flatten().tolist()}
        count += any(storage == count for storage, _ in written)
        steps.append(Step("", reads, writes, makes, barrier=rng.random() < 0.03))
        touched.append(({(storage, at) for storage in reads for at in range(SIZE)}, written))
    return steps, touched


def ancestors(plan):
    found, last = {}, {}
    for at, lane in plan.lanes.items():
        direct = [*plan.waits[at], *([last[lane]] if lane in last else [])]
        found[at], last[lane] = set(direct).union(*(found[each] for each in direct)), at
    return found


@pytest.mark.parametrize("most", [1, 2, 6])
def test_steps_that_conflict_stay_in_order(most):
    rng, unordered = random.Random(most), 0
    for _ in range(150):
        steps, touched = random_steps(rng)
        plan = schedule(steps, [rng.uniform(1e-6, 3e-5) for _ in steps], most)
        before = ancestors(plan)
        for first, second in itertools.combinations(plan.lanes, 2):
            if first not in before[second]:
                unordered += 1
                (read, written), (other_read, other_written) = touched[first], touched[second]
                assert not (written & (other_read | other_written) or read & other_written)
                assert not steps[first].barrier and not steps[second].barrier
        assert plan.width <= most
    assert (unordered > 1000) == (most > 1)


def test_memory_is_reused_only_after_all_its_users():
    """The allocator gives a freed block to the next request from the stream that it came from."""
    rng, reuses = random.Random(0), 0
    for _ in range(300):
        steps, _ = random_steps(rng)
        plan = schedule(steps, [rng.uniform(1e-6, 3e-5) for _ in steps])
        before, blocks, free = ancestors(plan), {}, {}
        for at, lane in plan.lanes.items():
            for storage in sorted(steps[at].storages):
                if storage not in blocks:
                    home = lane if storage in steps[at].makes else "between steps"
                    earlier = free[home].pop() if free.get(home) and storage > 1 else set()
                    reuses += bool(earlier)
                    blocks[storage] = home, earlier, set()
                assert blocks[storage][1] <= before[at]
                blocks[storage][2].add(at)
            for users in free.get(lane, ()):  # any of them may serve as a library's workspace
                assert users <= before[at]
            for storage in plan.releases.get(at, ()):
                home, _, users = blocks[storage]
                assert not any(storage in later.storages for later in steps[at + 1 :])
                free.setdefault(home, []).append(users)
    assert reuses > 500


def test_the_longest_branch_keeps_the_first_lane():
    steps = [Step("stem", makes=(0,))]
    steps += [Step("short", (0,), makes=(1,)), Step("long", (0,), makes=(2,)), Step("a view")]
    steps += [Step("longer", (2,), makes=(3,)), Step("other", (0,), makes=(4,))]
    steps += [Step("join", (1, 3, 4), makes=(5,))]
    plan = schedule(steps, [1e-5, 2e-5, 3e-5, 1.0, 3e-5, 5e-5, 1e-5])
    assert plan.lanes == {0: 0, 1: 1, 2: 0, 4: 0, 5: 2, 6: 0}
