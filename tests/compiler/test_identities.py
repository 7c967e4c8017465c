"""Cheaper closed forms keep each element's relative accuracy, over the whole range."""

import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import EMITTERS, compiled, fallbacks

FORMS = {
    "mish": (F.mish, True),
    "spelt out": (lambda x: F.softplus(x).tanh(), True),
    "a far threshold": (lambda x: F.softplus(x, threshold=40).tanh(), True),
    "a threshold where tanh is not 1": (lambda x: F.softplus(x, threshold=2).tanh(), False),
    "a threshold past which squares overflow": (lambda x: F.softplus(x, 1, 60).tanh(), False),
    "another steepness": (lambda x: F.softplus(x, beta=2).tanh(), False),
}


@pytest.mark.parametrize("emitter", EMITTERS)
@pytest.mark.parametrize("name", FORMS)
def test_tanh_of_softplus(name, emitter, device):
    function, rewritten = FORMS[name]
    special = torch.tensor([20.0, 40.0, 89.0, 1e30, -1e30, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-40, 70, 2001), special]).to(device)
    fast, backend = compiled(function, emitter)
    torch.testing.assert_close(
        fast(x), function(x.double()).float(), rtol=8e-7, atol=0, equal_nan=True
    )
    (kernel,) = backend.regions[0].kernels()
    assert ("log1p" not in kernel.source) == rewritten and not fallbacks(backend)
