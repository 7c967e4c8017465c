"""Floor division and remainder follow the divisor's sign, and float floors are not off by one."""

import torch


class Model(torch.nn.Module):
    def forward(self, n, d, t, step):
        return n // d, n % d, n.fmod(d), n.div(d, rounding_mode="trunc"), t // step


def get_inputs():
    return [
        torch.arange(-11, 12)[:, None],
        torch.tensor([-4, -3, 3, 4]),
        torch.arange(1.0, 20.0),
        torch.full((19,), 0.05),
    ]


def get_init_inputs():
    return []
