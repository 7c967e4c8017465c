"""Each lowering rule against eager, through both emitters and the evaluator."""

import re

import pytest
import torch
from compiler import operations
from compiler.agreement import EMITTERS, ROUTES, compiled, copied, faults_of, from_source
from compiler.operations import BOOLEANS, FLOAT32, FLOATS, INTEGERS, VIEWS

GROUPS = FLOATS | FLOAT32 | VIEWS | INTEGERS | BOOLEANS
# Sizes mean the same to all elementwise rules, so a few groups stand for these.
ELEMENTWISE = {"unary", "binary", "jumps", "activations", "conversions", "quotients", "distances"}
SHAPED = [group for group in FLOATS | FLOAT32 | VIEWS if group not in ELEMENTWISE]


def runs_in_eager(expression, tensors):
    try:
        from_source(tensors, [], [expression])(**tensors)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        return False
    return True


def assert_compiled(expressions, dtype, device="cpu", shapes=((6, 10),), routes=ROUTES):
    draws = [operations.inputs(dtype, *shape) for shape in shapes]
    names = [name for name in draws[0] if re.search(rf"\b{name}\b", " ".join(expressions))]
    calls = [[copied(tensors[name], device) for name in names] for tensors in draws]
    function = from_source(names, [], expressions)
    narrowest = dtype if dtype.is_floating_point else None
    dynamic = len(shapes) > 1
    faults, backend = faults_of(function, calls, expressions, routes, narrowest, dynamic)
    faults += [f"left {left.operation}: {left.reason}" for left in backend.left]
    assert not faults, "\n".join(faults)
    assert backend.regions


@pytest.mark.parametrize("group", FLOATS | FLOAT32 | VIEWS)
def test_float32(group, device):
    assert_compiled(GROUPS[group], torch.float32, device)


@pytest.mark.parametrize("group", FLOATS)
def test_bfloat16(group):
    # Triton's code differs from float32's where it rounds, multiplies tiles or takes coarse forms.
    differs = group in ("binary", "activations", "conversions", "products", "attention")
    has_trace = runs_in_eager("a.trace()", {"a": torch.eye(2).bfloat16()})  # not in PyTorch 2.11
    expressions = [it for it in GROUPS[group] if has_trace or it != "a.trace()"]
    assert_compiled(expressions, torch.bfloat16, routes=EMITTERS if differs else ["torch"])


@pytest.mark.parametrize("group", ["binary", "jumps", "selections", "normalisers"])
def test_float16(group):
    assert_compiled(GROUPS[group], torch.float16, routes=EMITTERS)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("group", ["activations", "conversions", "products", "attention"])
def test_16_bit_floats_on_a_gpu(group, dtype):
    assert_compiled(GROUPS[group], dtype, "cuda", routes=["triton"])


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8], ids=str)
@pytest.mark.parametrize("group", INTEGERS)
def test_integers(group, dtype, device):
    assert_compiled(GROUPS[group], dtype, device)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8], ids=str)
def test_narrow_integers_wrap(dtype):
    assert_compiled([*GROUPS["arithmetic"], "x * x * x * x * x // 3"], dtype, routes=EMITTERS)


def test_literal_tensors():
    assert_compiled(["a * torch.tensor(2.5)", "i8 + torch.tensor([3])"], torch.bfloat16)


def test_booleans(device):
    assert_compiled(GROUPS["booleans"], torch.bool, device)


@pytest.mark.parametrize("group", SHAPED)
def test_dynamic_sizes(group):
    assert_compiled(GROUPS[group], torch.float32, shapes=[(9, 11), (13, 12)], routes=["torch"])


@pytest.mark.parametrize("shape", [(1, 1), (0, 3), (3, 0)], ids=str)
@pytest.mark.parametrize("group", SHAPED)
def test_sizes_of_one_and_zero(group, shape):
    tensors = operations.inputs(torch.float32, *shape)
    expressions = [e for e in GROUPS[group] if runs_in_eager(e, tensors)]
    assert_compiled(expressions, torch.float32, shapes=[shape], routes=["torch"])


@pytest.mark.parametrize("beta", [0, 2])
@pytest.mark.parametrize("operation", [torch.addmm, torch.baddbmm])
def test_a_product_scaled_by_zero_hides_what_eagers_hides(operation, beta, device):
    def function(c, a):
        return operation(c, a, c, beta=beta, alpha=0).tanh() + 1

    ones = torch.ones((2, 8, 8)[operation is torch.addmm :], device=device)
    inputs = ones, ones * torch.nan
    fast, backend = compiled(function)
    torch.testing.assert_close(fast(*inputs), function(*inputs), equal_nan=True)
    assert any("scaled by zero" in left.reason for left in backend.left)
