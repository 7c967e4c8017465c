"""Dependent whole-tensor reductions finish, and are right, with more rows than resident blocks."""

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        for _ in range(3):
            x = x - x.mean(0)
            x = x / x.abs().amax()
            x = x.softmax(-1)
        return x


def get_inputs():
    return [torch.randn(20011, 8)]


def get_init_inputs():
    return []
