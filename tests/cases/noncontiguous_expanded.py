"""Transposed, stepped and stride-0 tensors are read through their strides, in backward too."""

import torch


class Model(torch.nn.Module):
    def forward(self, a, b, c):
        h = a * b + c
        return h * h.square().mean(-1, keepdim=True).add(1e-6).rsqrt()


def get_inputs():
    return [
        torch.randn(13, 6).t(),
        torch.randn(1, 13).expand(6, 13),
        torch.randn(12, 40)[::2, 1::3],
    ]


def get_init_inputs():
    return []


def check(fn, inputs):
    grads = []
    for f in (Model(), fn):
        a = inputs[0].detach().requires_grad_()
        f(a, *inputs[1:]).sum().backward()  # sum() hands back a stride-0 gradient
        grads.append(a.grad)
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)
