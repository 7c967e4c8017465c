"""`overlap` on models of awkward kinds, with steps that fail, and over a long-lived process."""

import datetime
import gc
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, outcome
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from warpsmith import InputError
from warpsmith.base import footprint
from warpsmith.distributed import Footprint, Setting, copies, overlap, vigil

SETTING = Setting(priority=True, blocks=2, footprint=Footprint(resident=1))
FAILURES = "forward", "loss", "backward"


class Tied(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.1)) for _ in range(3)
        )
        self.head.weight, self.kind, self.failing = self.table.weight, kind, None
        if kind == "frozen":
            for module in (self.table, self.blocks[1]):
                module.requires_grad_(False)
        self.blocks[1][0].register_forward_hook(self.trip)

    def trip(self, module, inputs, output):
        if self.failing == "backward":
            output.register_hook(lambda _: fail(True))
        fail(self.failing == "forward")

    def forward(self, tokens):
        x = self.table(tokens)
        for block in self.blocks:
            again = self.kind in ("recomputed", "reentrant")
            x = checkpoint(block, x, use_reentrant=self.kind == "reentrant") if again else block(x)
        return self.head(x)


def fail(now):
    if now:
        raise InputError("tripped")


def built(kind, mesh, device):
    torch.manual_seed(0)
    net = Tied(kind).to(device)
    if mesh is None:
        model = DDP(net, bucket_cap_mb=1e-4)
    else:
        *_, model = (fully_shard(module, mesh=mesh) for module in (*net.blocks, net))
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(11, (5 + dist.get_rank(),), device=device)

    def step():
        loss = nn.functional.cross_entropy(model(tokens), tokens)
        fail(net.failing == "loss")
        loss.backward()

    return net, model, step


def trained(kind, mesh, device, tuned):
    net, model, step = built(kind, mesh, device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for turn in range(3):
        if tuned and turn < 2 and kind in FAILURES:
            net.failing = kind
            with pytest.raises(InputError, match="tripped"):
                overlap(model, step, seconds=0)
            net.failing = None
        elif tuned and turn < 2:
            overlap(model, step, seconds=0) if turn == 0 else overlap(model, setting=SETTING)
        optimizer.zero_grad()
        step()
        optimizer.step()
        assert footprint.current is None
    return [getattr(tensor, "_local_tensor", tensor) for tensor in model.state_dict().values()]


def follow(rank, device, kinds):
    for kind, mesh in itertools.product(kinds, (None, init_device_mesh(device, (2,)))):
        ours, theirs = (trained(kind, mesh, device, tuned) for tuned in (True, False))
        assert_close(ours, theirs, msg=lambda text, case=(kind, mesh): f"{case}: {text}")
    gc.collect()
    return len({group for each in copies._in_use for group in each.made.values()})


def test_tied_frozen_and_recomputed_models_follow_and_dropped_ones_share_a_communicator():
    assert on_ranks(2, follow, "cpu", ("frozen", "recomputed", "reentrant")) == [1, 1]


def test_training_goes_on_after_a_step_that_failed_on_all_ranks():
    assert on_ranks(2, follow, "cpu", FAILURES) == [0, 0]


def fails_in_a_static_graph(rank, device):
    def gradients(warm, failing):
        torch.manual_seed(0)
        net, tokens = Tied("plain").to(device).eval(), torch.arange(5, device=device) + rank
        model = DDP(net, static_graph=True, gradient_as_bucket_view=True)

        def step():
            loss = model(tokens).square().mean()
            fail(net.failing == "loss")
            loss.backward()

        for turn in range(warm + 3):
            if failing and turn == warm:
                net.failing = failing
                assert outcome(overlap, model, step, seconds=0)[1] == "tripped"
                net.failing = None
            model.zero_grad()
            step()
        return [parameter.grad for parameter in net.parameters()]

    expected = gradients(0, None)
    for case in itertools.product(range(3), FAILURES):
        assert_close(gradients(*case), expected, msg=lambda text, at=case: f"{at}: {text}")


def test_a_static_graph_reduces_after_a_failure_in_any_of_its_first_steps(device):
    assert on_ranks(2, fails_in_a_static_graph, device, device=device, seconds=200) == [None, None]


def fails_while_accumulating(rank, sharded):
    mesh = init_device_mesh("cpu", (2,)) if sharded else None

    def gradients(failing):
        _, model, step = built("plain", mesh, "cpu")

        def accumulate():
            if sharded:
                model.set_requires_gradient_sync(False)
                model.set_is_last_backward(False)
            else:
                model.require_backward_grad_sync = False
            step()
            fail(True)

        if failing:
            assert outcome(overlap, model, accumulate, seconds=0)[1] == "tripped"
        step()
        return [getattr(p.grad, "_local_tensor", p.grad) for p in model.parameters()]

    assert_close(gradients(True), gradients(False))


@pytest.mark.parametrize("sharded", [False, True])
def test_reductions_that_a_failed_step_switched_off_are_on_again(sharded):
    assert on_ranks(2, fails_while_accumulating, sharded) == [None, None]


def in_company(rank, device, sharded):
    """The step also runs a head and a frozen teacher, which are parallel models of their own."""
    mesh = init_device_mesh(device, (2,))

    def parallel(frozen=False):
        net = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)).to(device)
        if sharded or frozen:
            return [fully_shard(part, mesh=mesh) for part in (net[0], net)][-1]
        return DDP(net)

    def run(tuned, warm, failing):
        torch.manual_seed(0)
        model, head, teacher = parallel(), parallel(), parallel(True).requires_grad_(False)
        x, failures = torch.randn(4, 6, device=device) + rank, []

        def step():
            with torch.no_grad():
                target = teacher(x)
            hidden = model(x)
            loss = (head(hidden) - target).square().mean()
            fail(failures)
            loss.backward()

        if warm:
            step()
        if tuned and failing:
            failures.append("once")
            assert outcome(overlap, model, step, seconds=0)[1] == "tripped"
            failures.clear()
        elif tuned:
            overlap(model, step, seconds=0)
        step()
        found = [p.grad for each in (model, head) for p in each.parameters()]
        found += teacher.state_dict().values()  # in shards, though its root is gathered now
        return [getattr(tensor, "_local_tensor", tensor) for tensor in found]

    for case in itertools.product((False, True), repeat=2):
        assert_close(run(True, *case), run(False, *case), msg=lambda text, at=case: f"{at}: {text}")


@pytest.mark.parametrize("sharded", [False, True])
def test_the_other_models_of_a_step_are_put_back_too(sharded):
    assert on_ranks(2, in_company, "cpu", sharded) == [None, None]


def other_replicas(rank):
    def norm(**how):
        return DDP(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)), **how)

    model, teacher, x = norm(), norm(find_unused_parameters=True), torch.randn(4, 6) + rank

    def step():
        with torch.no_grad():
            target = teacher(x)
        (model(x) - target).square().mean().backward()

    with teacher.no_sync():
        teacher(x).sum().backward()
    assert "not yet reduced" in outcome(overlap, model, step, seconds=0)[1]
    teacher(x).sum().backward()
    teacher.eval()
    bystanders = [nn.Linear(6, 6), nn.LazyLinear(2), torch.jit.script(nn.BatchNorm1d(2))]
    bystanders[0].weight = model.module[0].weight
    bystanders.append(twin := nn.BatchNorm1d(6))
    twin.load_state_dict(model.module[1].state_dict(), assign=True)
    overlap(model, step, seconds=0)
    step()  # which must still broadcast the statistics of that last pass

    class Loss:
        def __call__(self, y):
            return self.head(y).sum()

    loss = Loss()
    loss.head = norm()
    refusal = outcome(overlap, model, lambda: loss(model(x)).backward(), seconds=0)[1]
    assert "that overlap could not find" in refusal
    return teacher.module[1].running_mean.tolist()


def test_another_replica_keeps_what_it_has_pending_and_a_hidden_one_is_refused():
    first, second = on_ranks(2, other_replicas)
    assert first == second


def late_reductions(rank):
    model = DDP(nn.Linear(6, 6))
    head = DDP(
        nn.Sequential(nn.Linear(6, 3000), nn.Linear(3000, 3000)), gradient_as_bucket_view=True
    )
    failing = []

    def step():
        hidden = model(torch.ones(4, 6))
        hidden.register_hook(lambda _: fail(failing))
        head(hidden).square().mean().backward()

    for _ in range(2):
        step()
    head.zero_grad(set_to_none=False)
    failing.append(True)
    assert outcome(overlap, model, step, seconds=0)[1] == "tripped"
    dist.barrier()
    return [int(parameter.grad.count_nonzero()) for parameter in head.parameters()]


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo"])
def test_no_reduction_of_a_failed_step_lands_in_restored_gradients(backend):
    assert on_ranks(2, late_reductions, backend=backend) == [[0] * 4] * 2


def fails_in_a_subgroup(rank):
    group = [dist.new_group([each]) for each in range(2)][rank]
    teacher, model = DDP(nn.Linear(6, 6)), DDP(nn.Linear(6, 6), process_group=group)

    def step():
        with torch.no_grad():
            target = teacher.module(torch.ones(6))
        fail(rank == 0)
        model(target).sum().backward()

    if rank == 0:
        assert outcome(overlap, model, step, seconds=0, group=group)[1] == "tripped"
    dist.all_reduce(x := torch.full((1000,), rank + 1.0))
    return x.unique().item()


def test_a_step_that_fails_in_a_subgroup_leaves_the_wider_group_usable():
    assert on_ranks(2, fails_in_a_subgroup) == [3, 3]


def zeroes_in_place(rank, sharded):
    model, x = DDP(nn.Linear(6, 6)), torch.randn(4, 6, requires_grad=True)
    stem = nn.Linear(6, 6)
    if sharded:
        fully_shard(stem, mesh=init_device_mesh("cpu", (2,)))
    leaves = [x, *stem.parameters()]
    model(stem(x)).square().sum().backward()
    before = [leaf.grad.clone() for leaf in leaves]

    def step():
        for leaf in leaves:
            leaf.grad.zero_()
        model(stem(x)).sum().backward()

    overlap(model, step, seconds=0)
    return all(torch.equal(leaf.grad, old) for leaf, old in zip(leaves, before))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_step_finds_the_gradients_outside_the_model_and_they_are_put_back(sharded):
    assert on_ranks(2, zeroes_in_place, sharded) == [True, True]


def one_fails(rank, device, sharded, timeout):
    net, model, step = built("plain", init_device_mesh(device, (2,)) if sharded else None, device)
    calls, vigil.GRACE = itertools.count(), 0.2

    def fragile():
        net.failing = "loss" if rank and next(calls) == 3 else None
        step()

    return outcome(overlap, model, fragile, timeout=timeout)


ONE_FAILED = [
    ("RankError", "rank 1 failed in the search for DDP: InputError: tripped", (1,)),
    ("InputError", "tripped", None),
]


@pytest.mark.parametrize("name", ["DDP", "FSDP2"])
def test_a_step_that_fails_on_one_rank_is_an_error_on_the_other(name):
    (kind, words, ranks), own = on_ranks(2, one_fails, "cpu", name == "FSDP2", 1.5, seconds=30)
    assert [(kind, words.replace(name, "DDP"), ranks), own] == ONE_FAILED


def lifetimes(rank):
    (_, first, step), (_, second, other_step) = (built("plain", None, "cpu") for _ in range(2))

    def alive():
        return {group for each in copies._in_use for group in each.made.values()}

    for model in (first, second):
        overlap(model, setting=SETTING)
    (group,) = alive()
    overlap(first, step, seconds=0, timeout=7)
    assert alive() == {group}
    for each in (group, dist.group.WORLD):
        limit = each._get_backend(torch.device("cpu")).options._timeout
        assert limit == datetime.timedelta(seconds=100)
    with mock.patch.object(copies, "is_capturing", lambda device: True):
        other_step()
    overlap(second, setting=Setting())
    assert alive() == {group} and copies.is_alive(group)


def test_a_communicator_lasts_while_another_model_or_a_graph_may_use_it():
    assert on_ranks(2, lifetimes) == [None, None]


def with_another_timeout(rank, device):
    net, model, step = built("plain", None, device)
    overlap(model, setting=SETTING)
    step()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=77))
    step()
    (group,) = (group for each in copies._in_use for group in each.made.values())
    limit = group._get_backend(torch.device(device)).options._timeout
    return limit.total_seconds(), net.table.weight.grad.tolist()


def test_a_communicator_follows_the_groups_timeout(device):
    first, second = on_ranks(2, with_another_timeout, device, device=device)
    assert first == second and first[0] == 77


def on_a_gpu(rank):
    follow(rank, "cuda", ("reentrant", "forward", "backward"))
    in_company(rank, "cuda", True)
    return one_fails(rank, "cuda", False, 20)


@pytest.mark.gpu
def test_the_same_on_nccl():
    assert on_ranks(2, on_a_gpu, device="cuda", seconds=200) == ONE_FAILED
