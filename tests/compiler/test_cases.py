"""The programs in `tests/cases`: each stands for a kind of fault that other compilers have had."""

import importlib
from pathlib import Path

import pytest
import torch
from compiler.agreement import (
    EMITTERS,
    assert_agree,
    compiled,
    copied,
    fallbacks,
    float64_by_default,
)
from torch.utils import _pytree as pytree

import warpsmith

NAMES = sorted(path.stem for path in (Path(__file__).parents[1] / "cases").glob("*.py"))
# Triton's interpreter takes milliseconds a block, so it gets the first rows of these.
INTERPRETED_ROWS = {"grid_limit": 37, "grid_barrier_hang": 1031}


@pytest.fixture(params=NAMES)
def case(request):
    return importlib.import_module(f"cases.{request.param}")


def fresh_model(case, device):
    return case.Model(*case.get_init_inputs()).to(device)


def observed(run, model, inputs, dtype=None):
    """The results, then the inputs and state afterwards, then the gradients."""
    inputs = [copied(x, dtype=dtype) for x in inputs]
    results = pytree.tree_leaves(run(*inputs))
    leaves = [x for x in inputs if x.requires_grad]
    total = sum(result.sum() for result in results if result.requires_grad)
    gradients = torch.autograd.grad(total, leaves) if leaves else ()
    return [*results, *inputs, *model.state_dict().values(), *gradients]


def assert_holds(case, fast, model, inputs):
    if not getattr(case, "RANDOM", False):
        eager, wide = (fresh_model(case, inputs[0].device) for _ in range(2))
        with float64_by_default():
            truth = observed(wide.double(), wide, inputs, torch.float64)
        assert_agree(observed(fast, model, inputs), observed(eager, eager, inputs), truth)
    if hasattr(case, "check"):
        case.check(fast, [copied(x) for x in inputs])


@pytest.mark.parametrize("emitter", EMITTERS)
def test_through_the_backend(case, emitter, device):
    inputs = [copied(x, device) for x in case.get_inputs()]
    rows = INTERPRETED_ROWS.get(case.__name__.removeprefix("cases."))
    if rows and (emitter, device) == ("triton", "cpu"):
        inputs = [x[:rows] for x in inputs]
    model = fresh_model(case, device)
    fast, backend = compiled(model, emitter)
    assert_holds(case, fast, model, inputs)
    assert backend.regions or any(x.requires_grad for x in inputs)
    assert not fallbacks(backend)


def test_through_optimize(case, device):
    inputs = [copied(x, device) for x in case.get_inputs()]
    model = fresh_model(case, device)
    fast = warpsmith.optimize(model, inputs, budget=30, plans=["eager", "warpsmith"])
    plan = fast.report.plan("warpsmith")
    assert plan.verified, plan.reason
    assert_holds(case, fast, model, inputs)


def test_through_a_graph_on_streams(case, graph_device):
    """The CPU's kernels read values on the host, so the stand-in replays eager's."""
    name = "warpsmith+streams" if graph_device.type == "cuda" else "eager+streams"
    inputs = [copied(x, graph_device) for x in case.get_inputs()]
    model = fresh_model(case, graph_device)
    fast = warpsmith.optimize(model, inputs, budget=30, plans=[name])
    assert_holds(case, fast, model, inputs)


@pytest.mark.gpu
def test_addresses_past_32_bits():
    case = importlib.import_module("cases.int32_index_overflow")
    inputs = [x.cuda() for x in case.get_large_inputs()]
    fast, backend = compiled(case.Model(), "triton")
    torch.testing.assert_close(fast(*inputs), case.Model()(*inputs), rtol=0, atol=0)
    assert backend.regions and not fallbacks(backend)
