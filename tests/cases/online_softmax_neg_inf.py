"""Rows whose leading tiles are all -inf but that have a visible key later stay finite."""

import torch


class Model(torch.nn.Module):
    def forward(self, q, k, v, wide):
        pos = torch.arange(q.shape[-2], device=q.device)
        lag = pos[:, None] - pos
        s = (q @ k.mT * 0.25).masked_fill((lag < 0) | (lag > 6), -torch.inf)
        return s.softmax(-1) @ v, wide.softmax(-1), wide.logsumexp(-1)


def get_inputs():
    wide = torch.randn(2, 20011)
    wide[:, :-5] = -torch.inf
    return [torch.randn(1, 2, 300, 16) for _ in range(3)] + [wide]


def get_init_inputs():
    return []
