"""Inlining definitions, against the same arithmetic in PyTorch."""

import sys

import torch

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.evaluate import evaluate_expr
from warpsmith.compiler.ir.nodes import Tensor
from warpsmith.compiler.ir.program import Builder
from warpsmith.compiler.schedule.fuse import inline
from warpsmith.compiler.schedule.sizes import Sizes


def test_a_chain_may_be_as_long_as_the_recursion_limit():
    shape = (build.const(5),)
    first = last = Tensor("x", shape, torch.float64)
    builder = Builder()
    x = expected = torch.linspace(-1, 1, 5, dtype=torch.float64)
    for _ in range(sys.getrecursionlimit()):

        def step(i, last=last):  # read twice, so that only sharing keeps it linear
            mirrored = build.load(last, [build.sub(4, i)])
            return build.add(build.load(last, [i]), build.div(build.apply("sin", mirrored), 4096.0))

        last = builder.define(shape, torch.float64, step)
        expected = expected + expected.flip(0).sin() / 4096
    i = build.axis("i", shape[0])
    (whole,) = inline([build.load(last, [i])], builder.definitions, Sizes({}))
    torch.testing.assert_close(evaluate_expr(whole, [i], {first: x}, {}), expected)


def test_a_bad_index_gives_nan_though_no_load_is_left_to_notice_it():
    shape = (build.const(4),)
    labels, builder = Tensor("labels", shape, torch.int64), Builder()
    twos = builder.define(shape, torch.float64, lambda i: build.const(2.0))
    copy = builder.define(shape, torch.float64, lambda i: build.load(twos, [build.ZERO]))
    i = build.axis("i", shape[0])
    picked = build.load(copy, [build.checked(build.load(labels, [i]), shape[0])])
    (value,) = inline([picked], builder.definitions, Sizes({}))
    got = evaluate_expr(value, [i], {labels: torch.tensor([0, 4, -1, 3])}, {})
    expected = torch.tensor([2, torch.nan, torch.nan, 2], dtype=torch.float64)
    torch.testing.assert_close(got, expected, equal_nan=True)
