"""An explicit round trip through bfloat16 or float16 really rounds and really overflows."""

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        residue = x - x.bfloat16().float()
        return residue * 256, (x * 1e5).half().isinf()


def get_inputs():
    return [torch.randn(6, 33)]


def get_init_inputs():
    return []
