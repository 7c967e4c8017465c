"""Paged, FP8 and packed operands reach the products as they are, and give eager's result."""

import dataclasses
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import assert_agree, compiled
from compiler.schedules import tiled
from hypothesis import given, settings
from hypothesis import strategies as st
from operand_programs import BF16, E4M3, E5M2, PROGRAMS, Case, fp8_matrices, gather, paged_inputs
from torch.utils.flop_counter import FlopCounterMode

import warpsmith
from warpsmith.compiler.backend import Backend, Options, watch_regions
from warpsmith.compiler.emit import triton_runtime
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.evaluate import evaluate_expr
from warpsmith.compiler.ir.nodes import Tensor, find
from warpsmith.compiler.listing import list_model
from warpsmith.compiler.schedule import runs
from warpsmith.compiler.schedule.spans import solve
from warpsmith.measure.devices import named

SMALL = Case(heads=2, kv_heads=1, length=40, width=16)
LARGE = Case("cuda", 3, 8, 2, length=1100, width=128, page=16, document=300)
ROW, KEY = build.axis("i", build.const(5)), build.axis("j", build.const(19))
# The type of the first product. The others multiply in bfloat16.
PRECISIONS = dict.fromkeys(PROGRAMS, BF16) | {"fp8_float": torch.float16}
PRECISIONS |= {f"fp8_{n}": E4M3 for n in ("attention", "tensor_scales", "row_scales", "linear")}
PRECISIONS["fp8_scaled_mm"] = E4M3


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch, request):
    if "large" not in request.node.name:
        monkeypatch.setattr(runs, "RUN", 4)


def main_dots(steps):
    (main,) = [
        step for step in steps if not step.source.name.startswith(("ws_summary", "ws_merge"))
    ]
    return find(main.kernel.exprs(), "dot")


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_kernel_multiplies_the_tensors_as_they_are(name):
    function, make = PROGRAMS[name]
    inputs = make(dataclasses.replace(SMALL, heads=8))
    fast, backend = compiled(function, dynamic=False)
    verdict = warpsmith.verify(function, fast, tuple(inputs), draws=0)
    assert verdict and verdict.truth == "float64", verdict
    (region,) = backend.regions
    plan = region.compiled.plans[0][1]
    dots = main_dots(plan.steps)
    assert not backend.left and dots[0].value[1] == PRECISIONS[name]
    loaded = {x.value for dot in dots for x in dot.args[1:] if x.op == "load"}
    assert len(loaded & set(plan.program.inputs)) == (2 if len(dots) == 1 else 3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_large_programs_are_verified_on_a_gpu(name):
    function, make = PROGRAMS[name]
    other = len(name) % 2 and name != "fp8_scaled_mm"
    case = dataclasses.replace(LARGE, fp8=E5M2, ids=torch.int64) if other else LARGE
    backend = Backend(Options(tune_seconds=0))
    fast = torch.compile(function, backend=backend, dynamic=False)
    verdict = warpsmith.verify(function, fast, tuple(make(case)))
    assert verdict, verdict
    (region,) = backend.regions
    assert "torch" not in {kernel.emitter for kernel in region.kernels()}


@pytest.mark.gpu
def test_large_scaled_mm_takes_a_scale_for_each_row():
    function, inputs = PROGRAMS["fp8_scaled_mm"][0], fp8_matrices(LARGE)
    verdict = warpsmith.verify(function, compiled(function, "triton")[0], tuple(inputs))
    assert verdict, verdict


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("paged_chunk", {"batch": 1, "ids": torch.int64, "page": 6}),
        ("paged_fp8_decode", {"heads": 1, "fp8": E5M2}),
        ("fp8_row_scales", {"batch": 1, "heads": 1}),
        ("packed_causal", {"batch": 1, "heads": 1, "length": 35}),
    ],
)
def test_triton_agrees_with_eager(name, changes, device):
    function, make = PROGRAMS[name]
    inputs = make(dataclasses.replace(SMALL, device=device, **changes))
    fast, kernels = tiled(function, inputs, "triton")
    assert "skipped" in kernels[-1].why
    verdict = warpsmith.verify(function, fast, tuple(inputs), draws=0)
    assert verdict, verdict


def test_only_the_pages_that_the_table_names_count(device):
    function, route = PROGRAMS["paged_decode"][0], "split" if device == "cuda" else "torch"
    case = dataclasses.replace(SMALL, device=device, heads=16, dtype=torch.float32, length=48)
    inputs = q, k, v, table, lengths = paged_inputs(case, queries=1, lengths=True)
    lengths[:] = 12
    table[0] = torch.tensor([1, 2, 3, 3, -1, -1])  # the sequence ends in page 2
    table[1] = torch.arange(4, 10)
    fast, _ = tiled(function, inputs, route)
    for page, spoils in ((3, True), (-1, True), (12, False)):
        spoiled = v.clone()
        spoiled[page, 5, 0, 1] = math.nan
        eager = function(q, k, spoiled, table, lengths)
        assert eager.isnan().any() == spoils
        torch.testing.assert_close(fast(q, k, spoiled, table, lengths), eager, equal_nan=True)


def test_a_page_outside_the_pool_gives_nan_in_triton(device):
    function = PROGRAMS["paged_prefill"][0]
    inputs = paged_inputs(dataclasses.replace(SMALL, device=device, length=16), queries=1)
    fast, _ = tiled(function, inputs, "triton")
    expected = function(*inputs)
    inputs[3][0, 1] = 10**6
    got = fast(*inputs)
    assert got[0].isnan().all()
    torch.testing.assert_close(got[1], expected[1], atol=0.02, rtol=0.02)


@pytest.mark.parametrize("name", ["paged_decode", "packed", "packed_bounds"])
def test_hidden_tiles_cost_no_products(name):
    function, make = PROGRAMS[name]
    inputs = make(dataclasses.replace(SMALL, batch=1, heads=1, length=112, dtype=torch.float32))
    if name == "paged_decode":
        inputs[0], inputs[4][:] = inputs[0].repeat(1, 16, 1, 1), 30
        inputs[2][inputs[2].shape[0] - 1] = math.nan  # in a page that no table names
        inputs[3].clamp_(max=inputs[2].shape[0] - 2)
    if name == "packed":
        inputs[3] = torch.randperm(99)[inputs[3]]  # ids in no order
    fast, calls = tiled(function, inputs, "torch")[0], []
    with watch_regions(lambda *call: calls.append(call)):
        fast(*inputs)
    ((region, arguments),) = calls
    with FlopCounterMode(display=False) as ours:
        (got,) = region(*arguments)
    with FlopCounterMode(display=False) as theirs:
        torch.testing.assert_close(got, function(*inputs))
    assert 0 < ours.get_total_flops() < 0.6 * theirs.get_total_flops()


def test_the_vendors_attention_is_passed_over_for_pages(monkeypatch):
    def function(q, k, v, table):
        return F.scaled_dot_product_attention(q, gather(k, table), gather(v, table))

    monkeypatch.setattr("warpsmith.compiler.backend._inductor", lambda module, _: module.forward)
    inputs = paged_inputs(dataclasses.replace(SMALL, kv_heads=2), queries=3)
    fast, backend = compiled(function, rest="inductor")
    assert warpsmith.verify(function, fast, tuple(inputs), draws=0)
    assert len(backend.regions) == 1 and not backend.left


def test_math_reads_fp8_pages_of_a_size_that_the_plan_fixes():
    attend = warpsmith.kernel("""
        size(j) = size(T, 1) * size(K, 1)
        Keys[b,h,j,d] = K[T[b, j // size(K, 1)], j % size(K, 1), h // 2, d] * scale
        S[b,h,j] = where(j < N[b], sum[d](Q[b,h,d] * Keys[b,h,j,d]), -inf)
        E[b,h,j] = exp(S[b,h,j] - max[k](S[b,h,k]))
        Z[b,h] = sum[j](E[b,h,j])
        O[b,h,e] = sum[j](E[b,h,j] / Z[b,h] * V[T[b, j // size(K, 1)], j % size(K, 1), h // 2, e])
    """)
    for page in (8, 12):
        q, k, v, table, lengths = paged_inputs(Case(page=page), queries=1, lengths=True)
        k, v, scale = k.to(E4M3), v.to(E5M2), torch.tensor(Case.width**-0.5)
        arguments = {"Q": q[:, :, 0], "K": k, "V": v, "T": table, "N": lengths, "scale": scale}
        eager, truth = (
            PROGRAMS["paged_decode"][0](q.to(t), k.to(t), v.to(t), table, lengths)[:, :, 0]
            for t in (BF16, torch.float64)
        )
        assert_agree([attend(**arguments), attend.reference(**arguments)], [eager] * 2, [truth] * 2)
    (program,) = (trainable.compiled for trainable in attend._compiled.values())
    assert [len(plan.fused) for _, plan in program.plans] == [1, 1]
    assert [page in plan.fixed.values() for page, (_, plan) in zip((8, 12), program.plans)] == [
        1,
        1,
    ]


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("emitter", ["torch", "triton"])
def test_every_fp8_value_is_read_and_copied_exactly(dtype, emitter, device):
    def function(x):
        return x.repeat(2), x.float() * 2

    x = torch.arange(256, dtype=torch.uint8, device=device).view(dtype)
    fast, backend = compiled(function, emitter)
    for got, eager in zip(fast(x), function(x), strict=True):
        assert got.dtype == eager.dtype
        torch.testing.assert_close(got.float(), eager.float(), rtol=0, atol=0, equal_nan=True)
    assert len(backend.regions) == 2


def test_rounding_to_fp8_is_left_to_pytorch():
    def function(x):
        return (x * 300).to(E4M3).float() + 1

    x = torch.randn(500)
    fast, backend = compiled(function)
    torch.testing.assert_close(fast(x), function(x), rtol=0, atol=0, equal_nan=True)
    assert ["left to PyTorch" in left.reason for left in backend.left] == [True]


def test_verify_redraws_fp8_inputs():
    x = (torch.randn(40, 40) * 100).clamp(-448, 448).to(E4M3)
    remembered = x.float().tanh()
    assert warpsmith.verify(lambda x: x.float().tanh(), lambda x: remembered.clone(), (x,), draws=0)
    assert not warpsmith.verify(lambda x: x.float().tanh(), lambda x: remembered.clone(), (x,))


def test_fp8_runs_on_tensor_cores_or_falls_back_and_says_why(monkeypatch):
    function, make = PROGRAMS["fp8_linear"]
    inputs = make(dataclasses.replace(SMALL, length=64, width=128))
    monkeypatch.setattr(triton_runtime, "_binaries", binaries := {})
    list_model(function, inputs, named("h100"))
    assert [".f32.e4m3.e4m3" in binary.asm["ptx"] for binary in binaries.values()] == [True]
    (listing,) = list_model(function, inputs, named("a100"))
    assert [(k.emitter, "sm_89" in k.fallback) for k in listing.kernels] == [("torch", True)]


def data(name, axis, dtype=torch.int64):
    return build.load(Tensor(name, (axis.extent,), dtype), [axis])


@st.composite
def masks(draw, sides, depth=1):
    if depth and draw(st.booleans()):
        parts = [draw(masks(sides, depth - 1)) for _ in range(2)]
        mask = build.apply(draw(st.sampled_from(["and", "or"])), *parts)
        return build.apply("not", mask) if draw(st.booleans()) else mask
    test = draw(st.sampled_from(["lt", "le", "gt", "ge", "eq", "ne"]))
    return build.apply(test, *draw(st.sampled_from(sides)))


def drawn(draw, load, values):
    count = load.value.shape[0].value
    return torch.tensor(draw(st.lists(values, min_size=count, max_size=count)), dtype=load.dtype)


BOUND, SHORT, IDS = data("bound", ROW), data("short", ROW, torch.int32), data("ids", KEY)
BY_ROWS = [
    (KEY, BOUND),
    (build.cast(KEY, torch.int32), SHORT),
    (build.sub(BOUND, KEY), build.const(3)),
    (build.apply("floordiv", build.add(KEY, BOUND), 4), build.cast(SHORT, torch.int64)),
    (build.apply("abs", build.sub(KEY, BOUND)), ROW),
]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(masks(BY_ROWS), st.data())
def test_a_span_solved_from_data_agrees_with_the_mask(mask, source):
    extreme = st.sampled_from([-(2**63), 2**63 - 1, 2**63 - 9, 2**31])
    tensors = {
        BOUND.value: drawn(source.draw, BOUND, st.integers(-3, 22) | extreme),
        SHORT.value: drawn(source.draw, SHORT, st.integers(-3, 22) | st.just(2**31 - 1)),
    }
    if (span := solve(mask, KEY)) is None:
        assert find([mask], "abs")  # two ranges, on either side of a bound
        return
    truth, at = evaluate_expr(mask, [ROW, KEY], tensors, {}), torch.arange(19)
    low, high, sure_low, sure_high = (evaluate_expr(e, [ROW], tensors, {})[:, None] for e in span)
    assert not (truth & ((at < low) | (at >= high))).any()
    assert truth[(at >= sure_low) & (at < sure_high)].all()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(masks([(IDS, BOUND), (BOUND, IDS), (IDS, build.ONE), (KEY, BOUND)]), st.data())
def test_the_verdict_on_a_run_of_keys_holds_for_ids_in_any_order(mask, source):
    ids = st.integers(0, source.draw(st.integers(1, 7)))
    tensors = {load.value: drawn(source.draw, load, ids) for load in (IDS, BOUND)}
    with mock.patch.object(runs, "RUN", source.draw(st.sampled_from([2, 7]))):
        judge = runs.Runs(KEY, lambda expr: ROW not in expr.axes)
    maybe, surely = (evaluate_expr(e, [ROW, judge.axis], tensors, {}) for e in judge.judge(mask))
    truth, run = evaluate_expr(mask, [ROW, KEY], tensors, {}), torch.arange(19) // judge.size
    assert maybe[:, run][truth].all() and truth[surely[:, run]].all()
