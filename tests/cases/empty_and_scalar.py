"""Zero-size and 0-dim tensors compile and give eager's shapes and reduction identities."""

import torch


class Model(torch.nn.Module):
    def forward(self, none, x):
        gain = x.new_full((), 3.0).cumsum(-1)
        joined = torch.cat([none, x]) * gain
        return joined, none.sum(0), none.mean(0), none.softmax(-1), none.mT @ none


def get_inputs():
    return [torch.empty(0, 7), torch.randn(3, 7)]


def get_init_inputs():
    return []
