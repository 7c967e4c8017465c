"""Compares a function's results and gradients with eager's and float64's, and lists its kernels."""

import torch
from compiler.agreement import assert_agree, compiled, copied
from torch.utils import _pytree as pytree

from warpsmith.compiler.generate import Generator
from warpsmith.compiler.schedule.space import Candidates
from warpsmith.compiler.schedule.sweep_loop import Sweep


def drawn(*shapes, dtype=torch.bfloat16, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def step(function, inputs, dtype=None):
    """The results, and then the gradient of each float input."""
    inputs = [copied(x, dtype=dtype).requires_grad_(x.is_floating_point()) for x in inputs]
    results = pytree.tree_leaves(function(*inputs))
    seeds = [torch.arange(y.numel()).mul(1.7).cos().bfloat16().to(y).view(y.shape) for y in results]
    return [*results, *torch.autograd.grad(results, [x for x in inputs if x.requires_grad], seeds)]


def assert_trains(function, *calls, **how):
    """Returns why each kernel that ran exists."""
    fast, backend = compiled(function, "triton", fullgraph=True, **how)
    for inputs in calls:
        runs = (step(fast, inputs), step(function, inputs), step(function, inputs, torch.float64))
        assert_agree(*runs, narrowest=inputs[0].dtype)
    return [kernel.why for region in backend.regions for kernel in region.kernels()]


def sweeps(whys):
    return sum("rows and their totals in one pass" in why for why in whys)


def force_sweep(monkeypatch, choose):
    """Each sweep runs by `choose(its promising schedules)`."""
    offered = Generator.candidates

    def candidates(self, fused, may_split=True):
        found = offered(self, fused, may_split)
        if not isinstance(fused, Sweep):
            return found
        return Candidates([choose(found.promising)], choose(found.promising))

    monkeypatch.setattr(Generator, "candidates", candidates)
