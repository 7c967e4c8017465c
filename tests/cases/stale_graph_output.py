"""An output keeps its value after later calls and can be fed back as the next input."""

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return (x * 0.7).sin() + x.mean(-1, keepdim=True)


def get_inputs():
    return [torch.randn(5, 9)]


def get_init_inputs():
    return []


def check(fn, inputs):
    got, want = list(inputs), list(inputs)
    for _ in range(6):  # beyond warm-up and capture
        got.append(fn(got[-1]))
        want.append(Model()(want[-1]))
    torch.testing.assert_close(got, want)
