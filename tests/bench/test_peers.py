"""A peer's time means something only if it computes what its workload does."""

import pytest
import torch

import warpsmith
from warpsmith.bench import peers
from warpsmith.programs.workloads import WORKLOADS


def pairs(*names):
    return [(peer, name) for peer in names for name in WORKLOADS if peers.applies(peer, name)]


@pytest.mark.parametrize(("peer", "name"), pairs("sdpa", "flash", "flex"))
def test_peer_computes_its_workload(peer, name):
    function, make = WORKLOADS[name]
    inputs = [4 * x.float() for x in make("cpu", small=True)]  # large enough to reach the soft cap
    whole = torch.compile(
        peers.plain(peer, name, function, inputs), backend="eager", fullgraph=True
    )
    with torch.no_grad():
        got = whole(*inputs)
    torch.testing.assert_close(got, function(*inputs), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("peer", "name"), pairs("cudnn", "flash", "flex"))
def test_peer_computes_its_workload_on_a_gpu(peer, name):
    function, make = WORKLOADS[name]
    inputs = make("cuda", small=True)
    if name == "softcap_gqa":  # FlexAttention has no kernel for 77 queries with shared heads
        inputs = [x.repeat(1, 1, 2, 1) for x in inputs]
    with torch.no_grad():
        got = peers.build(peer, name, function, inputs)(*inputs)
    expected = function(*(x.float() for x in inputs))
    torch.testing.assert_close(got.float(), expected, rtol=0.02, atol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("peer", "name"), [("cudnn", "causal"), ("flex", "softcap_gqa"), ("flex", "gated_pair_bias")]
)
def test_peer_gives_its_workloads_gradients_on_a_gpu(peer, name):
    function, make = WORKLOADS[name]
    inputs = make("cuda", small=True)
    if name == "softcap_gqa":
        inputs = [x.repeat(1, 1, 2, 1) for x in inputs]
    candidate = peers.build(peer, name, function, inputs)
    assert (verdict := warpsmith.verify(function, candidate, inputs, training=True, draws=0)), (
        verdict
    )
