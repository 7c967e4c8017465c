"""NaN in either operand survives maximum, minimum, clamp, relu and max/min reductions."""

import torch


class Model(torch.nn.Module):
    def forward(self, a, b):
        return (
            torch.maximum(a, b),
            torch.minimum(a, b),
            a.clamp(-1, 1),
            a.relu(),
            a.amax(-1),
            b.amin(-1),
        )


def get_inputs():
    a, b = torch.randn(4, 37), torch.randn(4, 37)
    a[0, 0] = a[1, 36] = b[2, 18] = torch.nan
    a[1, 3] = torch.inf
    return [a, b]


def get_init_inputs():
    return []
