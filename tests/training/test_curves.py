"""Networks trained through the backend follow eager's loss curve."""

import copy

import pytest
import torch
from compiler.agreement import compiled, failed_emitters
from training.networks import ConvNeXt, Transformer, backward_kernels

from warpsmith.compiler.backend import watch_regions

STEPS = 200


def curve(model, run, device):
    optimiser, losses = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-6), []
    for step in range(STEPS):
        loss = run(*model.batch(step, device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Transformer, ConvNeXt])
def test_the_loss_curve_is_eagers(kind, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = kind().to(device)
    twin, calls = copy.deepcopy(model), []
    fast, backend = compiled(model, emitter=None)
    with watch_regions(lambda region, args: calls.append(region)):
        ours = curve(model, fast, device)
    eager = curve(twin, twin, device)
    assert eager[-20:].mean() < eager[:20].mean() / 3
    torch.testing.assert_close(ours, eager, rtol=0.01, atol=0.002)
    assert len(calls) >= STEPS and backward_kernels(calls) and not failed_emitters(backend)
