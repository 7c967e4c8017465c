"""Training with overlap follows training without, and tuning leaves no trace."""

import contextlib
import copy
import os
import random
import time
from unittest import mock

import doc_samples
import pytest
import torch
import torch.distributed as dist
from ranks import DIED, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from warpsmith import InputError
from warpsmith.base import footprint
from warpsmith.distributed import Footprint, RankError, Setting, copies, overlap, training
from warpsmith.distributed.setting import Space
from warpsmith.distributed.team import Team

ROOM = Footprint(shared_bytes=4096, resident=2, free_sms=2)
SETTINGS = [
    Setting(overlapped=False),
    Setting(),
    Setting(priority=True),
    Setting(priority=True, blocks=2, footprint=ROOM),
    Setting(overlapped=False, blocks=2),
]


class Net(nn.Module):
    def __init__(self, spare=False):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7), nn.Dropout(0.2)) for _ in "abc")
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(7, 3)
        self.spare, self.calls = nn.Linear(7, 7) if spare else None, 0

    def forward(self, x):
        self.calls += 1
        if self.spare and self.calls % 3 == 0 and dist.get_rank() == 0:
            x = self.spare(x)
        return {"loss": self.head(self.blocks(x).tanh()).square().mean()}


def replicated(device, **how):
    net = Net(spare=how.get("find_unused_parameters")).to(device)
    return DDP(net, **{"bucket_cap_mb": 1e-4} | how)


def sharded(device, mesh, **how):
    net = Net().to(device)
    if "mp_policy" in how:  # a batch norm's buffers would keep their dtype
        for block in net.blocks:
            del block[1]
    for module in (*net.blocks, net):
        fully_shard(module, mesh=mesh, **how)
    return net


def kinds(device):
    size = dist.get_world_size()
    mesh, half = (
        init_device_mesh(device, (size,)),
        MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    )
    if size == 4:
        grid = init_device_mesh(device, (2, 2), mesh_dim_names=("replicate", "shard"))
        return {
            "ddp": lambda: replicated(device),
            "subgroup": lambda: replicated(device, process_group=grid.get_group(0)),
            "partly resharded": lambda: sharded(device, mesh, reshard_after_forward=2),
            "hsdp": lambda: sharded(device, grid),
        }
    return {
        "autocast": lambda: replicated(device),
        "unused": lambda: replicated(device, find_unused_parameters=True),
        "views": lambda: replicated(device, gradient_as_bucket_view=True),
        "static": lambda: replicated(device, static_graph=True),
        "fsdp": lambda: sharded(device, mesh),
        "mixed": lambda: sharded(device, mesh, mp_policy=half),
    }


@contextlib.contextmanager
def unsynced(model):
    if isinstance(model, DDP):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def contents(model):
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    return [t if t is None else getattr(t, "_local_tensor", t).clone() for t in tensors]


def train(name, make, device, changes):
    """Each change comes before a step, while the gradients of the one before are still there."""
    torch.manual_seed(0)
    model, history = make(), []
    torch.manual_seed(dist.get_rank())
    random.seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def passes():
        with torch.autocast(device, torch.bfloat16, enabled=name == "autocast"):
            loss = model(torch.randn(6, 7, device=device) + random.random())["loss"]
        loss.backward()

    def step():
        if name != "static":  # PyTorch's static graph cannot start unsynchronised
            with unsynced(model):
                passes()
        passes()

    for change in changes:
        change(model, step)
        history.append(contents(model))
        optimizer.zero_grad(set_to_none=name != "views")
        step()
        optimizer.step()
        assert footprint.current is None
    history.append(contents(model))
    return model, history


def follows(rank, device):
    reports = []

    def tune(model, step):
        """With NCCL's knobs, which on gloo make communicators too."""
        before = {*dist.distributed_c10d._world.pg_map}
        with mock.patch.object(training, "Space", lambda *_, **__: Space((2,), compiled=True)):
            found = overlap(model, step, seconds=0.1 if reports else 0.5)
        reports.append((found.chosen, found.trials))
        new = {*dist.distributed_c10d._world.pg_map} - before
        assert len(new) <= 2 * (found.chosen.priority or bool(found.chosen.blocks))

    given = [lambda model, _, each=each: overlap(model, setting=each) for each in SETTINGS]
    for n, (name, make) in enumerate(kinds(device).items()):
        if device == "cuda" and name not in ("unused", "mixed", "ddp", "hsdp"):
            continue  # communicators are slow to make
        changes = [*given[:2], tune, *given[2:]] if n % 3 == 2 else [tune, *given]
        model, ours = train(name, make, device, changes)
        theirs = train(name, make, device, [lambda *_: None] * len(changes))[1]
        assert_close(ours, theirs, atol=1e-5, rtol=1e-5, msg=lambda text, n=name: f"{n}: {text}")
        assert not torch.equal(ours[0][0], ours[-1][0])
        overlap(model, setting=Setting())
        assert not copies._in_use
    return reports


@pytest.mark.parametrize("size", [2, 4])
def test_training_with_overlap_follows_training_without(size):
    reports = on_ranks(size, follows, "cpu")
    assert reports == reports[:1] * size and all(len(trials) >= 3 for _, trials in reports[0])


def in_effect(rank, device):
    """Which communicator each collective uses, and when the footprint holds."""
    mesh, found = init_device_mesh(device, (2,)), {}
    for name, model in (("ddp", replicated(device)), ("fsdp", sharded(device, mesh))):
        blocks, seen = getattr(model, "module", model).blocks, []
        x = torch.randn(6, 7, device=device, requires_grad=True)
        overlap(model, setting=SETTINGS[3])
        (group,) = [*copies._in_use][-1].made.values()
        blocks[1].register_forward_hook(lambda *_, seen=seen: seen.append(footprint.current))
        x.register_hook(lambda _, seen=seen: seen.append(footprint.current))
        for _ in range(3):  # DDP has several buckets from its second step on
            seen.clear()
            before = group._get_sequence_number_for_group()
            loss = model(x)["loss"]
            seen.append(footprint.current)
            loss.backward()
        found[name] = [*seen, footprint.current], group._get_sequence_number_for_group() > before
        x.register_hook(lambda _: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            model(x)["loss"].backward()
        time.sleep(0.2 * (device == "cuda"))  # autograd's thread lets go of the failed pass
        assert footprint.current is None
    assert found == {
        "ddp": ([None, None, ROOM, None], True),
        "fsdp": ([ROOM, None, ROOM, None], True),
    }


def test_a_setting_is_in_effect_only_while_there_are_collectives():
    assert on_ranks(2, in_effect, "cpu") == [None, None]


def buckets_done(rank):
    """Whether the first bucket is reduced when the backward pass goes on, with rank 1 late."""
    found = []
    for overlapped in False, True:
        model = DDP(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), bucket_cap_mb=1e-5)
        overlap(model, setting=Setting(overlapped=overlapped))
        for _ in range(2):  # DDP has several buckets from its second step on
            model(torch.ones(4)).sum().backward()
        ((_, parallel),), team = model._comm_hooks, Team.of()

        def went_on(_, parallel=parallel, team=team, overlapped=overlapped):
            found.append(parallel.reducing[0].is_completed())
            if overlapped:
                team.share("rank 0 has gone on")

        def watch(module, inputs, output, went_on=went_on):
            output.register_hook(went_on)

        if rank == 0:
            model.module[0].register_forward_hook(watch)
        loss = model(torch.ones(4)).sum()
        if rank == 1:
            team.share("rank 0 has gone on") if overlapped else time.sleep(0.3)
        loss.backward()
    return found


def test_only_in_sequence_does_the_backward_pass_wait_for_a_bucket():
    assert on_ranks(2, buckets_done) == [[True, False], []]


def refusals(rank):
    x, mesh = torch.randn(6, 7), init_device_mesh("cpu", (2,))

    def refused(words, model, step=None, **how):
        before = contents(model) if isinstance(model, nn.Module) else None
        with pytest.raises(InputError, match=words):
            overlap(model, step or (lambda: model(x)["loss"].backward()), **{"seconds": 0} | how)
        assert_close(before and contents(model), before, atol=0, rtol=0)

    refused("no collectives to overlap", Net())
    refused("not function", lambda: None)
    refused("several DDP", nn.Sequential(replicated("cpu"), replicated("cpu")))
    model = replicated("cpu")
    model.register_comm_hook(None, allreduce_hook)
    refused("one communication hook, and this model has allreduce_hook", model)
    model = replicated("cpu")
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    refused("FP16_COMPRESS", model)
    net = Net()
    late = {"delay_all_reduce_named_params": [*net.named_parameters()][:1]}
    refused("delay_all_reduce", DDP(net, **late, param_to_hook_all_reduce=net.head.weight))
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        refused("Python reducer", replicated("cpu"))
    model = replicated("cpu")
    model.mixed_precision = MixedPrecisionPolicy()  # making a real one needs a GPU
    refused("mixed_precision", model)
    overlap(model := replicated("cpu"), setting=Setting())
    with pytest.raises(InputError, match="divide_by_initial"), model.join(False):
        model(x)["loss"].backward()
    model = replicated("cpu", find_unused_parameters=True)
    refused("needs a setting, or a step", model, 3 if rank else None)
    refused("seconds differs", model, seconds=rank)
    refused("setting differs", model, setting=SETTINGS[rank])
    refused("for the pipelined products", model, setting=Setting(chunks=2))
    with model.no_sync():
        refused("inside no_sync", model)
        model(x)["loss"].backward()
    refused("not yet reduced", model)
    model(x)["loss"].backward()
    for each in (model, sharded("cpu", mesh)):
        adam = torch.optim.Adam(each.parameters())

        def whole(each=each, adam=adam):
            each(x)["loss"].backward()
            adam.step()

        def halfway(each=each):
            with unsynced(each):
                each(x)["loss"].backward()

        refused(r"calls Adam.step\(\)", each, whole)
        refused("must end with a backward pass", each, halfway)
        assert not adam.state
        overlap(each, lambda each=each: each(x)["loss"].backward(), seconds=0)
        whole()
    halfway()
    refused("not yet reduced", each)
    refused("another part of this model", each.blocks[0])
    each.set_allocate_memory_from_process_group_for_comm(True)
    refused("custom collectives", each)
    overlap(twin := copy.deepcopy(model), setting=SETTINGS[0])
    twin(x)["loss"].backward()

    def fatal():
        if rank == 1 and twin.module.calls > start + 1:
            os._exit(1)
        twin(x)["loss"].backward()

    start = twin.module.calls
    with pytest.raises(RankError, match="rank 1 did not reach"):
        overlap(twin, fatal, timeout=0.5)
    assert twin.module.calls == start


def test_what_cannot_be_done_is_refused_by_name_on_every_rank():
    assert on_ranks(2, refusals) == [None, DIED]


def sparse_and_compiled(rank):
    gradients = []
    for setting in (None, *SETTINGS[:2]):
        torch.manual_seed(0)
        model = DDP(nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2)))
        if setting:
            overlap(model, setting=setting)
        model(torch.tensor([rank, 5])).square().sum().backward()
        uneven = DDP(nn.Linear(4, 2))
        if setting:
            overlap(uneven, setting=setting)
        with uneven.join():
            for _ in range(1 + rank):
                uneven(torch.ones(4)).square().sum().backward()
        gradients.append([p.grad.to_dense() for m in (model, uneven) for p in m.parameters()])
    assert_close(gradients[1:], gradients[:1] * 2)
    mesh, x = init_device_mesh("cpu", (2,)), torch.randn(6, 7)
    for model in (replicated("cpu", bucket_cap_mb=25).eval(), sharded("cpu", mesh).eval()):
        model(x)["loss"].backward()
        wanted, fast = contents(model), torch.compile(model, backend="eager")
        model.zero_grad()
        overlap(fast, lambda fast=fast: fast(x)["loss"].backward(), seconds=0)
        overlap(fast, setting=SETTINGS[3])
        fast(x)["loss"].backward()
        assert_close(contents(model), wanted)


def test_sparse_gradients_uneven_inputs_and_compiled_models():
    assert on_ranks(2, sparse_and_compiled) == [None, None]


def on_a_gpu(rank):
    reports = follows(rank, "cuda")
    model, x = sharded("cuda", init_device_mesh("cuda", (2,))), torch.randn(6, 7, device="cuda")
    found = overlap(model, lambda: model(x)["loss"].backward(), seconds=1)
    context = model._get_fsdp_state()._comm_ctx
    overlap(model, setting=Setting(priority=True))
    assert context.all_gather_stream.priority < 0 and context.all_reduce_stream.priority < 0
    overlap(model, setting=SETTINGS[0])
    assert context.all_gather_stream == torch.cuda.current_stream()
    in_effect(rank, "cuda")
    return reports, found.chosen


@pytest.mark.gpu
def test_the_same_on_nccl():
    first, second = on_ranks(2, on_a_gpu, device="cuda", seconds=300)
    assert first == second != DIED


@pytest.mark.gpu
def test_training_follows_on_four_nccl_ranks():
    reports = on_ranks(4, follows, "cuda", device="cuda", seconds=300)
    assert reports == reports[:1] * 4 and reports[0] != DIED and len(reports[0]) == 2


def samples(rank):
    names = doc_samples.run("docs/overlap.md", device="cpu")
    assert_close(names["z"], names["y"], atol=1e-3, rtol=1e-4)
    assert names["up"].grad.any() and len(names["tunings"]()) == 2
    return names["report"].chosen


def test_the_pages_samples_run():
    first, second = on_ranks(2, samples)
    assert first == second != DIED
