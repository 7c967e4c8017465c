"""Dropout masks are independent across elements, sites and calls; backward reuses forward's."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


class Model(torch.nn.Module):
    def forward(self, x):
        def drop(t):
            return F.dropout(t.mT.contiguous(), 0.25, training=True)

        return checkpoint(drop, x, use_reentrant=False), drop(x)


def get_inputs():
    return [(torch.rand(4, 32, 64) + 1).requires_grad_()]


def get_init_inputs():
    return []


RANDOM = True  # use check(); values need not equal eager's


def check(fn, inputs):
    (x,) = inputs
    a, b = fn(x)
    (g,) = torch.autograd.grad(a.sum(), x)
    m = a != 0
    assert torch.equal(g.mT != 0, m), "backward used another mask"
    assert abs(m.float().mean() - 0.75) < 0.04, "keep rate"
    for other in (b != 0, fn(x)[0] != 0, m.roll(1, -1), m.roll(1, -2)):
        assert abs((m == other).float().mean() - 0.625) < 0.04, "masks are correlated"
