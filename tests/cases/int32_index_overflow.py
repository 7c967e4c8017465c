"""Index arithmetic and addresses past 2**31 do not wrap. The large inputs take 2.2 GB."""

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        row = torch.arange(x.shape[0], device=x.device)
        peak = x.amax(-1)
        return peak, row * 700_000_001 + peak


def get_inputs():
    return [torch.randint(0, 256, (11, 5), dtype=torch.uint8)]


def get_init_inputs():
    return []


def get_large_inputs():
    x = torch.zeros(65600, 32768, dtype=torch.uint8)
    x[-64:, -1] = torch.arange(1, 65, dtype=torch.uint8)  # all beyond element 2**31
    return [x]
