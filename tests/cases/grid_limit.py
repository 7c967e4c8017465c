"""A batch above 65535 launches and every batch entry is computed."""

import torch


class Model(torch.nn.Module):
    def forward(self, q, k):
        return (q @ k.mT).softmax(-1) @ k


def get_inputs():
    return [torch.randn(65541, 2, 2), torch.randn(65541, 2, 2)]


def get_init_inputs():
    return []
