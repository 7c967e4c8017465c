"""State advances exactly once per call, including the call that tunes, warms up or captures."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.calls.add_(1)
        self.total.add_(x.sum(0))
        return self.total / self.calls, self.calls.clone()


def get_inputs():
    return [torch.randn(5, 8)]


def get_init_inputs():
    return []


def check(fn, inputs):
    first = fn(*inputs)[1].item()
    assert [fn(*inputs)[1].item() - first for _ in range(4)] == [1, 2, 3, 4]
