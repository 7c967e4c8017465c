"""Two processes under DDP and FSDP2 get the gradients that eager gives for both their batches."""

import copy
import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from compiler.agreement import compiled
from torch.nn.parallel import DistributedDataParallel
from training.networks import Transformer, backward_kernels, gradients_of

import warpsmith
from warpsmith.compiler.backend import watch_regions

RANKS = 2


def compiled_inside(model):
    return DistributedDataParallel(compiled(model, emitter=None)[0])


def compiled_outside(model):
    """Dynamo cuts the graph into one for each bucket."""
    return compiled(DistributedDataParallel(model, bucket_cap_mb=1), emitter=None)[0]


def optimized(model):
    fast = warpsmith.optimize(model, model.batch(0), training=True, plans=["warpsmith"])
    return DistributedDataParallel(fast)


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (RANKS,))
    for n, layer in enumerate(model.layers):
        model.layers[n] = fully_shard(compiled(layer, emitter=None)[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {each.__name__: each for each in (compiled_inside, compiled_outside, optimized, sharded)}


def train(wrapper, rank):
    torch.manual_seed(0)
    model = Transformer(width=256 if wrapper is compiled_outside else 32)
    twin, calls = copy.deepcopy(model), []
    wrapped = wrapper(model)
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    for step in range(3):
        with watch_regions(lambda region, args: calls.append(region)):
            wrapped(*model.batch(RANKS * step + rank)).backward()
        for other in range(RANKS):
            (twin(*model.batch(RANKS * step + other)) / RANKS).backward()
        ours = [getattr(g, "full_tensor", g.clone)() for g in gradients_of(model).values()]
        torch.testing.assert_close(ours, list(gradients_of(twin).values()), rtol=1e-4, atol=1e-5)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    assert calls and backward_kernels(calls)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPERS)
def test_two_ranks_get_eagers_gradients(name, tmp_path):
    roots = Path(__file__).parents[1], Path(warpsmith.__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, roots))}
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "training.test_distributed", name, str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(RANKS)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    name, store, rank = sys.argv[1], dist.FileStore(sys.argv[2], RANKS), int(sys.argv[3])
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=patience)
    train(WRAPPERS[name], rank)
    dist.destroy_process_group()
