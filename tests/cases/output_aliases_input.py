"""The result of an arithmetic no-op is fresh storage, so editing it leaves the input alone."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 1.0

    def forward(self, x):
        return x * self.gain


def get_inputs():
    return [torch.randn(4, 6)]


def get_init_inputs():
    return []


def check(fn, inputs):
    before = inputs[0].clone()
    fn(inputs[0]).zero_()
    assert torch.equal(inputs[0], before), "output shares storage with input"
