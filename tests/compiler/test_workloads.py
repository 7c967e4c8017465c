"""The reference workloads, and programs in other spellings: right, and with no matrix stored."""

import pytest
import torch
from compiler.agreement import EMITTERS, compiled, fallbacks
from spellings import SPELLINGS

import warpsmith
from warpsmith.bench.suite import GROUPS
from warpsmith.compiler import generate
from warpsmith.measure.memory import peak_bytes
from warpsmith.programs.workloads import WORKLOADS

FORWARD = [name for name in GROUPS["forward"] if name in WORKLOADS]
LENGTH = 2500


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def check(function, inputs, emitter):
    fast, backend = compiled(function, emitter)
    verdict = warpsmith.verify(function, fast, tuple(inputs), draws=1)
    assert verdict, verdict.reason
    assert backend.regions and not backend.left and not fallbacks(backend)


@pytest.mark.parametrize("emitter", EMITTERS)
@pytest.mark.parametrize("name", FORWARD)
def test_a_workload_is_right(name, emitter, device):
    function, make = WORKLOADS[name]
    check(function, make(device, small=True), emitter)


@pytest.mark.parametrize("name", SPELLINGS)
def test_another_spelling_is_right(name, device):
    dtype = (torch.float32, torch.bfloat16, torch.float16)[list(SPELLINGS).index(name) % 3]
    inputs = [torch.randn(1, 2, 141, 16, device=device).to(dtype) for _ in range(3)]
    check(SPELLINGS[name], inputs, "triton")


def large(name, device):
    """Inputs whose matrix has LENGTH squared elements or more, and little else."""

    def draw(*shape):
        return torch.randn(shape, device=device)

    heads = [draw(1, 1, LENGTH, 16) for _ in range(3)]
    points = [draw(LENGTH, 16), draw(LENGTH, 16)]
    return {
        "window_sinks": lambda: [*heads, draw(1)],
        "decode_gqa": lambda: [draw(1, LENGTH, 1, 16), *heads[1:]],
        "gated_pair_bias": lambda: [*heads, draw(1, 1, LENGTH, LENGTH), draw(1, 1, LENGTH, 16)],
        "linear_cross_entropy": lambda: [*points, torch.randint(LENGTH, (LENGTH,), device=device)],
        "contrastive": lambda: points,
        "nearest_centroid": lambda: points,
        "gaussian_matvec": lambda: [draw(LENGTH, 3), draw(LENGTH, 3), draw(LENGTH, 1)],
    }.get(name, lambda: heads)()


MATRICES = {
    n: WORKLOADS[n][0] for n in FORWARD if n not in ("residual_rmsnorm", "wide_softmax", "swiglu")
}


@pytest.mark.parametrize("name", [*MATRICES, *SPELLINGS])
def test_no_matrix_is_stored(name, device, monkeypatch):
    function, inputs = (MATRICES | SPELLINGS)[name], large(name, device)
    fast, _ = compiled(function, emitter=None, dynamic=name.startswith(("c", "p", "w")))
    monkeypatch.setattr(generate, "CPU_TILE", 2**16)  # so that a modest matrix dwarfs the tiles
    torch.testing.assert_close(fast(*inputs), function(*inputs), rtol=2e-3, atol=2e-3)
    # Less than a byte for each element of the matrix: not even its mask exists.
    assert peak_bytes(lambda: fast(*inputs), torch.device(device)) < LENGTH**2
