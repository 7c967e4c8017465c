"""Which float32 products are taken from the vendor's library. Nothing here is run."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.frontend.fx_tools import compile_afresh


class Claimed(Exception):
    pass


def claims(function, *shapes, dtype=torch.float32, **options):
    """How many products each region has, and why each operation was left."""
    backend = Backend(Options(**{"rest": "aten"} | options), for_gpu=True)

    def stop(*_):
        raise Claimed

    def claim(module, inputs):
        backend(module, inputs)
        return stop

    with torch.no_grad(), contextlib.suppress(Claimed):
        compile_afresh(function, claim)(*(torch.empty(shape, dtype=dtype) for shape in shapes))
    programs = [region.compiled.program for region in backend.regions]
    sums = [[d.body.args[1] for d in p.definitions if d.body.op == "reduce"] for p in programs]
    products = [sum(term.op == "mul" for term in terms) for terms in sums]
    return products, [left.reason for left in backend.left]


def product(a, b):
    return a @ b


def layer(x, weight, bias):
    return F.linear(x, weight, bias).relu()


def pooled(x, weight, bias):
    return F.linear(x, weight, bias).logsumexp(-1)


def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


LAYER = (2048, 2048), (2048, 2048), (2048,)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3001, 2047), (2047, 1999)),
        ((64, 512, 512), (64, 512, 512)),
        ((256, 2**17), (2**17, 256)),
        ((8192, 64), (64, 8192)),
    ],
)
def test_a_large_plain_product_is_claimed(shapes):
    assert claims(product, *shapes) == ([1], [])


@pytest.mark.parametrize(
    ("shapes", "why"),
    [
        (((256, 256), (256, 256)), "plain product"),
        (((8192, 8192), (8192, 1)), "plain product"),
        (((8, 8192), (8192, 8192)), "too thin"),
    ],
)
def test_a_small_or_thin_product_is_left(shapes, why):
    regions, (reason,) = claims(product, *shapes)
    assert not regions
    assert why in reason


@pytest.mark.parametrize(
    "how", [{"dtype": torch.bfloat16}, {"leave": ["products"]}, {"emitter": "torch"}]
)
def test_only_float32_products_for_a_gpu_are_claimed(how):
    assert claims(product, *LAYER[:2], **how)[0] == []


def test_a_product_that_may_use_tf32_is_left():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        regions, (reason,) = claims(product, *LAYER[:2])
    finally:
        matmul.fp32_precision = before
    assert not regions
    assert "TF32" in reason


def test_an_epilogue_is_fused_and_a_reduction_is_not():
    assert claims(layer, *LAYER) == ([1], [])
    assert claims(pooled, *LAYER) == ([1, 0], [])


@pytest.mark.parametrize("function", [layer, pooled])
def test_with_products_left_only_the_tail_is_compiled(function):
    reason = "a large float32 product: the vendor library's"
    assert claims(function, *LAYER, leave=["products"]) == ([0], [reason])


def test_matrices_that_dwarf_their_operands_stay_unstored():
    assert claims(attention, *[(8, 2048, 64)] * 3, leave=["products"]) == ([2], [])
    assert claims(pooled, (8192, 64), (8192, 64), (8192,), leave=["products"]) == ([1], [])
