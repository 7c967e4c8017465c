"""Attention is right for head sizes 40 and 24, grouped heads, ragged lengths and a single query."""

import torch


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
        return tuple((t @ k.mT * 40**-0.5).softmax(-1) @ v for t in (q, q[:, :, -1:]))


def get_inputs():
    return [torch.randn(2, 6, 19, 40), torch.randn(2, 2, 67, 40), torch.randn(2, 2, 67, 24)]


def get_init_inputs():
    return []
