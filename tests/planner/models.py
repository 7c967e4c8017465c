"""Small programs that the planner's tests share."""

import torch
from torch import nn

import warpsmith
from warpsmith.compiler.backend import watch_regions


class Attention(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.project = nn.Linear(width, width)
        self.register_buffer("offset", torch.zeros(width))
        self.scale = 0.25

    def forward(self, x, flip=False):
        weights = (self.project(x) @ x.mT * self.scale).softmax(-1)
        out = weights @ x + self.offset
        return -out if flip else out

    def twice(self, x):
        return self(self(x))


def example():
    return torch.randn(2, 24, 16)


def optimized(model, *inputs):
    """The model under warpsmith's plan, whether or not that would be the fastest."""
    return warpsmith.optimize(model, inputs, plans=["warpsmith"], budget=20)


def region_calls(call):
    """The result of `call`, and how many fused regions it ran."""
    seen = []
    with watch_regions(lambda region, args: seen.append(region)):
        return call(), len(seen)
