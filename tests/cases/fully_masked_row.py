"""A query with no visible key gives zeros (SDPA), an average (finfo.min) or NaN (-inf)."""

import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def forward(self, q, k, v, keep):
        s = q @ k.mT * 0.25
        fused = F.scaled_dot_product_attention(q, k, v, attn_mask=keep)
        finite = (s + torch.where(keep, 0.0, torch.finfo(s.dtype).min)).softmax(-1) @ v
        infinite = s.masked_fill(~keep, -torch.inf).softmax(-1) @ v
        return fused, finite, infinite


def get_inputs():
    keep = torch.ones(9, 9, dtype=torch.bool).tril()
    keep[:, :3] = False  # left padding: queries 0..2 see nothing
    return [torch.randn(2, 2, 9, 16) for _ in range(3)] + [keep]


def get_init_inputs():
    return []
