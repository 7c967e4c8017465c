"""Runs a function through the compiler by every route, and compares the results with eager's."""

import contextlib
import dataclasses

import torch
from torch.utils import _pytree as pytree

from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.ir.evaluate import evaluate
from warpsmith.measure.compare import compare

EMITTERS = ("torch", "triton")
ROUTES = (*EMITTERS, "evaluator")


def compiled(function, emitter="torch", rest="aten", **how):
    """The compiled function, and the backend that knows what happened to it."""
    backend = Backend(Options(rest=rest, emitter=emitter, tune_seconds=0))
    return torch.compile(function, backend=backend, **how), backend


def from_source(parameters, lines, results, **known):
    """A function made from text, so that a failure can quote the expression."""
    body = "".join(f"    {line}\n" for line in lines)
    names = {"torch": torch, "F": torch.nn.functional, "inf": torch.inf, **known}
    exec(f"def program({', '.join(parameters)}):\n{body}    return [{', '.join(results)}]", names)
    return names["program"]


def copied(value, device=None, dtype=None):
    """A fresh tensor with the same values, strides and offset. `dtype` applies to floats only."""
    if not isinstance(value, torch.Tensor):
        return value
    count = value.untyped_storage().nbytes() // value.element_size()
    whole = value.detach().as_strided([count], [1], 0)
    whole = whole.to(device, dtype if value.is_floating_point() else None, copy=True)
    copy = whole.as_strided(value.shape, value.stride(), value.storage_offset())
    return copy.requires_grad_(value.requires_grad)


@contextlib.contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def kernels_of(backend):
    return [kernel for region in backend.regions for kernel in region.kernels()]


def fallbacks(backend):
    return [kernel.fallback for kernel in kernels_of(backend) if kernel.fallback]


def failed_emitters(backend):
    """The fallbacks, less float32 products, which are the `triton` emitter's by design."""
    return [why for why in fallbacks(backend) if why != "hopper: its products are in float32"]


def disagreement(got, eager, truth, narrowest=None):
    """Why a result is wrong, or None. Floats may err as eager does, and nothing else may."""
    if not isinstance(eager, torch.Tensor):
        return None if got == eager else f"is {got} where eager gives {eager}"
    if not eager.is_floating_point():
        truth = eager
    verdict = compare(truth.detach(), eager.detach(), got.detach(), narrowest=narrowest)
    return None if verdict else verdict.reason


def assert_agree(got, eager, truth, narrowest=None):
    assert pytree.tree_structure(got) == pytree.tree_structure(eager)
    results = zip(*map(pytree.tree_leaves, (got, eager, truth)), strict=True)
    faults = {n: why for n, three in enumerate(results) if (why := disagreement(*three, narrowest))}
    assert not faults


class Evaluated(Compiled):
    """Runs a region's program in the IR's evaluator."""

    def __call__(self, *args):
        program, count = self.program, len(self.program.inputs)
        sizes = dict(zip(self.extra_sizes, args[count:], strict=True))
        values = evaluate(program, args[:count], sizes)
        return tuple(
            torch.empty_permuted(value.shape, order, dtype=out.dtype, device=self.device).copy_(
                value
            )
            for value, out, order in zip(values, program.outputs, program.orders, strict=True)
        )


def reroute(backend, route):
    """Switch the regions that are already traced to another route: tracing is the slow part."""
    for region in backend.regions:
        old = region.compiled
        if route == "evaluator":
            region.compiled = Evaluated(old.program, old.options, old.device)
        elif isinstance(old, Evaluated) or old.options.emitter != route:
            options = dataclasses.replace(old.options, emitter=route)
            region.compiled = Compiled(old.program, options, old.device)


def faults_of(function, calls, names, routes=ROUTES, narrowest=None, dynamic=False):
    """What is wrong with each named result, over all routes and calls; and the backend."""
    fast, backend = compiled(function, routes[0], dynamic=dynamic, fullgraph=True)
    expected = [
        (function(*inputs), function(*(copied(x, dtype=torch.float64) for x in inputs)))
        for inputs in calls
    ]
    faults = []
    for route in routes:
        reroute(backend, route)
        for inputs, (eager, truth) in zip(calls, expected, strict=True):
            for name, *three in zip(names, fast(*inputs), eager, truth, strict=True):
                for leaves in zip(*map(pytree.tree_leaves, three), strict=True):
                    if why := disagreement(*leaves, narrowest):
                        faults.append(f"{route}: {name}: {why}")
        faults += [f"{route} fell back: {why}" for why in fallbacks(backend)]
    return faults, backend


def layout(tensors):
    """Strides, and which tensors are one object or share memory."""
    addresses = [t.untyped_storage().data_ptr() for t in tensors]
    identities = [id(t) for t in tensors]
    return [
        (
            [stride for stride, size in zip(t.stride(), t.shape) if size > 1],
            t.storage_offset(),
            addresses.index(address),
            identities.index(id(t)),
        )
        for t, address in zip(tensors, addresses)
    ]


def assert_like_eager(function, *inputs, fast=None, narrowest=None, **how):
    """Values, layouts and the inputs afterwards. Returns the backend."""
    backend = None
    if fast is None:
        fast, backend = compiled(function, **how)

    def outcome(run, dtype=None):
        own = [copied(x, dtype=dtype) for x in inputs]
        return [t for t in pytree.tree_leaves([run(*own), own]) if isinstance(t, torch.Tensor)]

    got, eager = outcome(fast), outcome(function)
    truth = outcome(function, torch.float64) if narrowest else eager
    assert_agree(got, eager, truth, narrowest)
    assert layout(got) == layout(eager)
    return backend


def pair(device="cpu"):
    return torch.randn(4, 6, device=device), torch.randn(4, 6, device=device)


def attend(q, k, v):
    return (q @ k.mT * 0.25).softmax(-1) @ v
