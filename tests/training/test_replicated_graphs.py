"""A plan that is a CUDA graph, under DDP: two ranks get eager's gradients for both batches."""

import copy

import pytest
import torch
from ranks import on_ranks
from runtime import capture_on_cpu
from torch.nn.parallel import DistributedDataParallel
from training.networks import Transformer, gradients_of

import warpsmith

RANKS, STEPS = 2, 4


def train(rank, device):
    """How many calls were replayed, with gradients of their own and as views of the buckets."""
    if device == "cpu":
        capture_on_cpu.install(pytest.MonkeyPatch())
    return [replays(rank, device, views) for views in (False, True)]


def replays(rank, device, views):
    torch.manual_seed(0)
    model = Transformer(layers=1).to(device)
    twin = copy.deepcopy(model)
    fast = warpsmith.optimize(model, model.batch(0, device), training=True, plans=["eager+graph"])
    wrapped = DistributedDataParallel(fast, bucket_cap_mb=0.01, gradient_as_bucket_view=views)
    graphs = fast._warpsmith.plan.captured
    before, optimisers = (
        graphs.replayed,
        [torch.optim.SGD(m.parameters(), 0.1) for m in (model, twin)],
    )
    for step in range(STEPS):
        batches = [model.batch(2 * RANKS * step + n, device) for n in range(2 * RANKS)]
        with wrapped.no_sync():
            wrapped(*batches[rank]).backward()
        wrapped(*batches[RANKS + rank]).backward()
        for batch in batches:
            (twin(*batch) / RANKS).backward()
        torch.testing.assert_close(gradients_of(model), gradients_of(twin), rtol=1e-4, atol=1e-5)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad(set_to_none=not views)
    return graphs.replayed - before


@pytest.mark.slow
def test_accumulated_gradients_are_eagers(device):
    assert on_ranks(RANKS, train, device, device=device, seconds=300) == [[2 * STEPS] * 2] * RANKS
