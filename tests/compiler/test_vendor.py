"""A plain product goes to the vendor's library, in a plan and in a file of its own."""

import pytest
import torch

import warpsmith
from warpsmith.compiler import vendor
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.listing import list_program
from warpsmith.compiler.options import Options
from warpsmith.compiler.planning import make_plan
from warpsmith.measure.devices import named

LAYOUTS = {
    "dense": lambda x: x,
    "turned": lambda x: x.T.contiguous().T,
    "cropped": lambda x: torch.cat([x, x, x], 1)[:, x.shape[1] : 2 * x.shape[1]],
    "repeated": lambda x: x[:1].expand_as(x),
}


def operands(layout, rows, depth, columns):
    shapes = ((rows, depth), (columns, depth))
    return [LAYOUTS[layout](torch.randn(shape).bfloat16()) for shape in shapes]


def assert_product(result, a, b):
    torch.testing.assert_close(result, (a.double() @ b.double().T / 2).bfloat16())


@pytest.mark.parametrize("layout", ["dense", "turned", "cropped"])
def test_a_plan_is_right_wherever_its_guards_hold(layout, monkeypatch):
    monkeypatch.setattr(vendor, "LARGE", 1)
    a, b = operands(layout, 48, 32, 64)
    program, _ = warpsmith.kernel("C[i, j] = sum[k](A[i, k] * B[j, k]) * 0.5").program(A=a, B=b)
    compiled, gpu = Compiled(program), named("h100")
    plan = make_plan(compiled.program, *compiled.describe([a, b]), gpu, Options(tune_seconds=0))
    assert ["vendor" in step.source.name for step in plan.steps] == [True]
    exec(list_program(program, [a, b], gpu).module, module := {})

    served = 0
    for other in LAYOUTS:
        for sizes in ((48, 32, 64), (80, 64, 16), (51, 37, 99), (1, 32, 64), (48, 0, 64)):
            given = operands(other, *sizes)
            values, layouts = compiled.describe(given)
            if plan.serves(values, layouts, compiled.names):
                assert_product(plan.bind(values, a.device)(given)[0], *given)
                assert_product(module["run"](*given), *given)
                served += 1
    assert served > 1
