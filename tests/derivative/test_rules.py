"""The gradient of every operation against eager's, at zeros, ties and overflows too."""

import re

import pytest
import torch
from compiler import operations
from compiler.agreement import compiled, copied, disagreement, fallbacks, from_source
from compiler.operations import FLOAT32, FLOATS, VIEWS
from torch.utils import _pytree as pytree

GROUPS = FLOATS | FLOAT32 | VIEWS
KINKS = torch.tensor([0.0, 100.0, -100.0, 1.0, 0.5])


def drawn(dtype, *shape):
    tensors = operations.inputs(dtype, *shape)
    tensors["x"][:5, :5], tensors["y"][:5, :5] = KINKS, KINKS[:, None]
    tensors["x"][5], tensors["cube"][:2, 0, :3] = 0.0, 9.0
    tensors["x"][:3, 5] = tensors["a"][:3, 5] = torch.tensor([3.0, -3.0, 6.0])
    tensors["cube"][2, 0, 4] = 9.0
    return tensors


def gradients(function, inputs):
    """For each result that has any, one gradient for each float input."""
    inputs = [x.requires_grad_() if x.is_floating_point() else x for x in inputs]
    floats, found = [x for x in inputs if x.requires_grad], []
    for result in function(*inputs):
        outputs = [y for y in pytree.tree_leaves(result) if y.requires_grad]
        seeds = [
            torch.arange(y.numel()).mul(1.7).cos().bfloat16().to(y).view(y.shape) for y in outputs
        ]
        own = (
            torch.autograd.grad(outputs, floats, seeds, retain_graph=True, allow_unused=True)
            if outputs
            else ()
        )
        own = own or [None] * len(floats)
        found.append([torch.zeros_like(x) if g is None else g for x, g in zip(floats, own)])
    return found


def has_gradient(expression, tensors):
    try:
        gradients(from_source(tensors, [], [expression]), [*map(copied, tensors.values())])
    except RuntimeError:
        return False
    return True


def assert_gradients(group, dtype, device="cpu", emitter="torch", shapes=((6, 10),)):
    draws = [drawn(dtype, *shape) for shape in shapes]
    expressions = [e for e in GROUPS[group] if has_gradient(e, draws[0])]
    names = [name for name in draws[0] if re.search(rf"\b{name}\b", " ".join(expressions))]
    function = from_source(names, [], expressions)
    fast, backend = compiled(function, emitter, dynamic=len(shapes) > 1, fullgraph=True)
    faults = []
    for tensors in draws:
        runs = ((fast, None), (function, None), (function, torch.float64))
        found = [
            gradients(f, [copied(tensors[n], device, wide) for n in names]) for f, wide in runs
        ]
        floats = [name for name in names if tensors[name].is_floating_point()]
        for expression, *three in zip(expressions, *found, strict=True):
            for name, got, eager, truth in zip(floats, *three, strict=True):
                # Where eager multiplies a zero by an infinity, a gradient of zero is right too.
                kept = eager.isfinite() & truth.isfinite()
                if why := disagreement(got[kept], eager[kept], truth[kept], dtype):
                    faults.append(f"{expression}, along {name}: {why}")
    assert not faults + fallbacks(backend), "\n".join(faults)
    assert {left.reason for left in backend.left} <= {"its gradient is a scatter"}
    assert group == "constants" or any(region.trainable.passes for region in backend.regions)


@pytest.mark.parametrize("group", GROUPS)
def test_float32(group, device):
    assert_gradients(group, torch.float32, device, "torch" if device == "cpu" else "triton")


@pytest.mark.parametrize("group", ["activations", "extremes", "normalisers", "products"])
def test_bfloat16(group):
    assert_gradients(group, torch.bfloat16)


@pytest.mark.parametrize("group", [*VIEWS, "normalisers"])
def test_dynamic_sizes(group):
    assert_gradients(group, torch.float32, shapes=[(9, 11), (13, 12)])
