"""Depthwise convolutions and other sliding windows: every path against PyTorch in float64."""

import dataclasses
import random
import shutil

import pytest
import torch
import torch.nn.functional as F
from compiler.agreement import (
    assert_agree,
    assert_like_eager,
    compiled,
    copied,
    faults_of,
    kernels_of,
)
from compiler.windowed import Layer, forced

import warpsmith
from warpsmith.base import nvrtc
from warpsmith.compiler import window_steps
from warpsmith.compiler.compiled import Compiled, Options
from warpsmith.compiler.emit.cuda import runtime
from warpsmith.compiler.emit.loading import execute
from warpsmith.compiler.kernel import Kernel
from warpsmith.compiler.listing import list_program
from warpsmith.compiler.planning import make_plan
from warpsmith.measure.devices import CATALOGUE
from warpsmith.programs.workloads import WORKLOADS

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _inference(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


@pytest.fixture
def device(device):
    if device == "cpu" and shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler")
    return device


def check(layer, backward, device, emitter="cuda", inputs=None):
    """Returns the kernels."""
    fast = Compiled(layer.program(backward), Options(emitter=emitter, tune_seconds=0))
    inputs = (inputs or layer.inputs(device))[: len(fast.program.inputs)]
    reference = layer.backward if backward else lambda *given: (layer.forward(*given),)
    truth = reference(*(copied(x, dtype=torch.float64) for x in inputs))
    assert_agree(fast(*inputs), reference(*inputs), truth, layer.dtype)
    assert not [kernel.fallback for kernel in fast.kernels() if kernel.fallback]
    return fast.kernels()


def spellings(x, w, b, y, v):
    return [
        F.conv1d(x, w, b, padding=2, groups=4),
        F.conv1d(x, w[..., :4], padding="same", dilation=3, groups=4),
        F.conv1d(x[0], w, padding="valid", groups=4),
        F.conv1d(x, w.repeat(3, 1, 1), stride=3, padding=7, groups=4),
        F.conv1d(x[:, :1], w[:1], stride=2),
        F.conv1d(x, w[..., :1], b, groups=4),
        F.conv1d(F.pad(x * b[:, None], (4, 0)), w, groups=4).relu(),
        F.conv2d(y, v, b, stride=(2, 1), padding=(0, 3), dilation=(1, 2), groups=4),
        F.conv2d(y[0], v[:, :, :1], padding="same", groups=4),
    ]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
def test_each_spelling_is_right(dynamic):
    def inputs(n):
        shapes = (2, 4, n), (4, 1, 5), (4,), (3, 4, 7, n), (4, 1, 3, 2)
        return [torch.randn(shape) for shape in shapes]

    calls = [inputs(13), *[inputs(19)] * dynamic]
    faults, backend = faults_of(spellings, calls, range(9), narrowest=F32, dynamic=dynamic)
    assert not faults and not backend.left


@slow
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_each_spelling_is_right_in_cuda(device):
    shapes = (2, 4, 40), (4, 1, 5), (4,), (3, 4, 7, 24), (4, 1, 3, 2)
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    backend = assert_like_eager(spellings, *inputs, emitter="cuda", narrowest=F32)
    assert [kernel.emitter for kernel in kernels_of(backend)].count("cuda") == 8


def test_other_convolutions_stay_with_pytorch():
    def function(x, w):
        return F.conv1d(x, w), F.conv1d(x, w[:, :2], groups=2), F.conv1d(x[:, :1], w[:, :1])

    backend = assert_like_eager(function, torch.randn(2, 4, 9), torch.randn(6, 4, 3))
    assert not backend.regions


@pytest.mark.parametrize("mode", ["reflect", "circular"])
def test_a_module_with_another_padding(mode):
    layer = torch.nn.Conv2d(3, 3, 3, padding=1, groups=3, padding_mode=mode)
    fast, backend = compiled(layer)
    x = torch.randn(2, 3, 6, 5)
    torch.testing.assert_close(fast(x), layer(x))
    assert backend.regions


def test_neighbours_are_fused_and_the_format_is_eagers(device):
    def function(x, gate, w, b):
        y = F.conv2d(x * gate, w, b, padding=1, groups=6)
        return F.gelu(y) + x

    x, gate = (torch.randn(2, 9, 10, 6, device=device).permute(0, 3, 1, 2) for _ in range(2))
    inputs = [t.to(BF16) for t in (x, gate, torch.randn(6, 1, 3, 3), torch.randn(6))]
    backend = assert_like_eager(
        function, *(t.to(device) for t in inputs), emitter="cuda", narrowest=BF16
    )
    assert [kernel.emitter for kernel in kernels_of(backend)] == ["cuda"]


def test_a_layer_that_widens_is_not_computed_again_for_each_tap():
    def block(x, m, w):
        return F.conv2d((x @ m).permute(0, 3, 1, 2), w, padding=1, groups=128)

    fast, backend = compiled(block)
    inputs = torch.randn(2, 12, 12, 16), torch.randn(16, 128), torch.randn(128, 1, 3, 3)
    torch.testing.assert_close(fast(*inputs), block(*inputs), rtol=1e-4, atol=1e-4)
    assert [it.operation for it in backend.left] == ["matmul"]


@slow
def test_a_window_is_apart_from_the_norm_and_the_product_around_it():
    def block(x, w, m):
        y = F.conv2d(F.layer_norm(x, (8,)).permute(0, 3, 1, 2), w, padding=1, groups=8)
        return F.layer_norm(y.permute(0, 2, 3, 1), (8,)) @ m

    fast, backend = compiled(block, rest="inductor")
    inputs = torch.randn(2, 5, 6, 8), torch.randn(8, 1, 3, 3), torch.randn(8, 8)
    torch.testing.assert_close(fast(*inputs), block(*inputs), rtol=1e-4, atol=1e-4)
    [region] = backend.regions
    assert [d.body.op for d in region.compiled.program.definitions].count("reduce") == 1


@slow
@pytest.mark.parametrize("name", [name for name in WORKLOADS if name.startswith("depthwise")])
def test_a_workload_is_right(name, device):
    function, make = WORKLOADS[name]
    fast, backend = compiled(function, "cuda")
    verdict = warpsmith.verify(function, fast, tuple(make(device, small=True)), draws=1)
    assert verdict, verdict.reason
    assert [kernel.emitter for kernel in kernels_of(backend)] == ["cuda"]


def test_math_text_gets_the_same_schedules_at_any_length(device):
    text = "Y[b,c,i] = sum[k](X[b,c,i+k] * W[c,k])"
    slide = Kernel(text, Options(emitter="cuda", tune_seconds=0))
    for length in (104, 136):
        x, w = torch.randn(2, 3, length, device=device), torch.randn(3, 5, device=device)
        torch.testing.assert_close(slide(X=x, W=w), F.conv1d(x, w[:, None], groups=3))
    assert [kernel.emitter for kernel in slide.kernels()] == ["cuda"]


# Each has a layer, the runs along its kept and walked axes, and its lanes.
SCHEDULED = {
    "vectors": (Layer((4, 3, 72), 4, 3, BF16, bias=True, causal=True), (), (2, 16), 1),
    "staged rows": (Layer((9, 64, 8), 8, 4), (), (9,), 32),
    "channels": (Layer((3, 70, 5, 7), 3, 1, F16, bias=True, channels_last=True), (2,), (2, 4), 32),
    "strided": (Layer((3, 5, 13, 12), 3, 2, stride=2, dilation=2), (), (2, 4), 2),
    "planes": (Layer((5, 32, 5, 5), 5, 2, BF16), (), (5, 5), 32),
    "wide": (Layer((2, 3, 90), 70, 41), (4,), (8,), 32),
}


@pytest.mark.parametrize(
    "name", [name if n < 2 else pytest.param(name, marks=slow) for n, name in enumerate(SCHEDULED)]
)
def test_a_schedule_is_right_in_both_directions(name, device):
    layer, *schedule = SCHEDULED[name]
    with forced(*schedule):
        kernels = [*check(layer, False, device), *check(layer, True, device)]
    assert all(k.emitter == "cuda" or k.name.startswith("ws_merge") for k in kernels)
    if name == "staged rows":
        assert "fetch_rows" in kernels[0].source and "flush_rows" in kernels[0].source
    if name == "vectors":  # all three gradients come from one kernel, and two merges
        assert [k.emitter for k in kernels] == ["cuda", "cuda", "triton", "triton"]
        assert "load<8>" in kernels[1].source


@pytest.mark.parametrize("emitter", ["torch", pytest.param("triton", marks=slow)])
@pytest.mark.parametrize("name", ["vectors", "strided"])
def test_the_other_emitters_are_right(name, emitter):
    for backward in (False, True):
        check(SCHEDULED[name][0], backward, "cpu", emitter)


@slow
@pytest.mark.parametrize("seed", range(12))
def test_a_random_layer_is_right(seed, device):
    pick = random.Random(seed).choice
    rank, width, dilation = pick([1, 2]), pick([2, 3, 4, 5]), pick([1, 1, 2])
    lengths = [pick([9, 12, 16, 17]) * (5 if rank == 1 else 1) for _ in range(rank)]
    layer = Layer(
        (pick([1, 3, 4]), pick([2, 5, 32]), *lengths),
        width,
        pick([0, 1, width - 1, width + 2]),
        pick([F32, BF16, F16]),
        pick([1, 1, 2, 3]),
        dilation,
        bias=pick([False, True]),
        channels_last=pick([False, True]),
    )
    runs = [pick([1, 2, 3, 4, 8]) for _ in range(4)]
    with forced(runs[:1], runs[3 - rank :], pick([1, 4, 32]), pick([1, 3])):
        kernels = [*check(layer, True, device), *check(layer, False, device)]
    for kernel in (kernel for kernel in kernels if kernel.emitter == "cuda"):
        assert kernel.name in runtime.build(kernel.source, CATALOGUE["h100"]).signatures


@slow
def test_infinities_reach_only_the_windows_that_hold_them(device):
    layer = Layer((3, 2, 43), 5, 0)
    x, w, dy = layer.inputs(device)
    # The last element is in the last tap's sum alone, however far a run hangs over the end.
    x[0, 0, -1], x[1, 1, 20] = torch.inf, torch.nan
    with forced((), (8,), 1):
        for backward in (False, True):
            check(layer, backward, device, inputs=[x, w, dy])


@slow
def test_an_unaligned_slice_is_read_element_by_element(device):
    layer = Layer((2, 3, 64), 4, 3, BF16, causal=True)
    x, w, dy = layer.inputs(device)
    x = F.pad(x, (1, 7))[..., 1:65]
    with forced((), (8,), 1):
        check(layer, True, device, inputs=[x, w, dy])


@pytest.mark.gpu
def test_gradients_repeat_bit_for_bit():
    layer = Layer((16, 96, 28, 28), 7, 3, BF16, bias=True, channels_last=True)
    fast, inputs = Compiled(layer.program(True)), layer.inputs("cuda")
    assert all(map(torch.equal, fast(*inputs), fast(*inputs)))


@slow
@pytest.mark.parametrize("target", ["a100", "h100"])
@pytest.mark.parametrize(
    ("layer", "counts"),
    [
        (Layer((16384, 128, 48), 48, 24), (1, 2)),
        (Layer((8, 4096, 4096), 4, 3, BF16, causal=True), (1, 1)),
        (Layer((128, 96, 56, 56), 7, 3, BF16), (1, 2)),
        (Layer((128, 192, 28, 28), 7, 3, BF16, bias=True, channels_last=True), (1, 2)),
    ],
)
def test_full_sizes_compile_without_spills_or_large_temporaries(layer, counts, target):
    for backward, count in enumerate(counts):
        fast = Compiled(layer.program(backward))
        values, layouts = fast.describe(layer.inputs("meta")[: len(fast.program.inputs)])
        plan = make_plan(fast.program, values, layouts, CATALOGUE[target], Options(tune_seconds=0))
        steps = [step for step in plan.steps if step.emitter == "cuda"]
        assert len(steps) == count
        assert not any(runtime.spilled_bytes(runtime.build(s.source.text, s.device)) for s in steps)
        scratch = {t for step in plan.steps for t in step.tensors()} - set(plan.program.outputs)
        stored = sum(plan.sizes.count(t.shape) for t in scratch - set(plan.program.inputs))
        assert stored * 8 < plan.sizes.count(plan.program.inputs[0].shape)


@slow
def test_a_listing_stands_alone(device):
    layer = Layer((4, 8, 256), 4, 3, BF16, bias=True, causal=True)
    program, inputs = layer.program(True), layer.inputs(device)
    hostile = [dataclasses.replace(d, source='""""\\') for d in program.definitions]
    program = dataclasses.replace(program, definitions=tuple(hostile))
    listing = list_program(program, inputs, CATALOGUE["h100"])
    module = execute(listing.module)
    name = listing.kernels[0].name
    assert name in nvrtc.build(getattr(module, name), "sm_90").signatures
    if device == "cuda":
        truth = layer.backward(*(x.double() for x in inputs))
        assert_agree(module.run(*inputs), layer.backward(*inputs), truth, BF16)


@slow
def test_what_the_cuda_emitter_cannot_print_does_not_cost_it_the_window(device):
    def function(x, w, levels):
        return F.conv1d(x, w, padding=1, groups=3) * levels

    x, w = torch.randn(2, 3, 24, device=device), torch.randn(3, 1, 3, device=device)
    levels = torch.randint(9, (2, 3, 24), dtype=torch.uint8, device=device)
    backend = assert_like_eager(function, x, w, levels, emitter="cuda", narrowest=F32)
    window, rest = kernels_of(backend)
    assert window.emitter == "cuda" and "torch.uint8" in rest.fallback


@slow
def test_a_gradient_that_is_one_number_spread_out(device):
    layer = Layer((3, 4, 40), 5, 2)
    x, w, dy = layer.inputs(device)
    kernels = check(layer, True, device, inputs=[x, w, dy[:1, :1, :1].expand_as(dy)])
    assert kernels[0].emitter == "cuda"


@slow
def test_positions_of_64_bits(device, monkeypatch):
    monkeypatch.setattr(window_steps, "fits_32_bits", lambda *_: False)
    layer, *schedule = SCHEDULED["vectors"]
    with forced(*schedule):
        assert "long long step" in check(layer, True, device)[0].source


@slow
@pytest.mark.parametrize(
    "text",
    [
        "Y[b,c,i,j] = sum[p](sum[q](X[b,c,i+p,j+q] * W[c,p,q]))",
        "Y[b,c,i,j] = where(j < N[b], 1, 0) * sum[p,q](tanh(X[b,c,i+p,j+q]) * W[c,p,q])",
        "Y[c,p,q] = sum[b,i,j](X[b,c,i+p,j+q] * G[b,c,i,j])",
    ],
)
def test_other_math_with_windows(text, device):
    slide = Kernel(text, Options(emitter="cuda", tune_seconds=0))
    for batch, width in ((3, 72), (4, 88), (4, 75)):
        shapes = {"X": (batch, 2, 9, width), "W": (2, 3, 2), "G": (batch, 2, 7, width - 1)}
        given = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
        given["N"] = torch.randint(width, (batch,), device=device)
        given = {name: given[name] for name in slide.inputs}
        torch.testing.assert_close(slide(**given), slide.reference(**given), rtol=1e-4, atol=1e-4)
    assert slide.kernels()[0].emitter == "cuda"
    assert not [kernel.fallback for kernel in slide.kernels() if kernel.fallback]


def trained(function, inputs, dtype=None):
    """The result, and the gradients under a seed that is the same for every caller."""
    with torch.enable_grad():
        leaves = [copied(x, dtype=dtype).requires_grad_() for x in inputs]
        result = function(*leaves)
        seed = torch.arange(result.numel(), device=result.device).sin().to(BF16).to(result.dtype)
        seed = torch.empty_like(result).copy_(seed.view(result.shape))
        return [result, *torch.autograd.grad(result, leaves, seed)]


def check_training(fast, function, inputs):
    truth = trained(function, inputs, torch.float64)
    assert_agree(trained(fast, inputs), trained(function, inputs), truth, inputs[0].dtype)


def test_derived_gradients_share_one_kernel_at_any_size(device):
    def mix(x, w, b):
        return F.silu(F.conv1d(x, w, b, padding=3, groups=3)[..., : x.shape[-1]])

    fast, backend = compiled(mix, "cuda", dynamic=True)
    for shape in ((2, 3, 144), (6, 3, 288)):
        with forced((), (8,), 1):
            check_training(fast, mix, Layer(shape, 4, 3, BF16, bias=True).inputs(device)[:-1])
    assert [kernel.emitter for kernel in kernels_of(backend)].count("cuda") == 2


SLICES = {
    "half of a projection": lambda x: x.mT.contiguous().chunk(2, -1)[0].mT,
    "every other position": lambda x: x[:, :4, ::2],
}


@pytest.mark.parametrize("emitter", ["torch", pytest.param("cuda", marks=slow)])
@pytest.mark.parametrize("name", SLICES)
def test_neighbours_that_lie_apart_in_a_larger_tensor(name, emitter):
    def mix(x, w):
        return F.silu(F.conv1d(x, w, padding=2, groups=4))

    fast, _ = compiled(mix, emitter, dynamic=True)
    for channels in (8, 16):  # another distance needs another kernel
        x = SLICES[name](torch.randn(3, channels, 26))[:, :4]
        check_training(fast, mix, [x, torch.randn(4, 1, 5)])


def test_a_length_that_might_be_zero_for_all_that_the_compiler_knows():
    def flattened(x, w):
        return F.conv1d(x * x, w, padding=1).flatten(1).sin()

    inputs = [torch.randn(3, 1, 57), torch.randn(1, 1, 12)]
    check_training(compiled(flattened, dynamic=True)[0], flattened, inputs)


def test_a_multiplier_that_is_known_only_at_run_time():
    def spread(x, w):
        return F.conv2d(x.cos(), w, padding=1, groups=x.shape[1])

    inputs = [torch.randn(2, 4, 9, 12), torch.randn(12, 1, 2, 2)]
    check_training(compiled(spread, dynamic=True)[0], spread, inputs)


@slow
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("width", "options"),
    [((7, 7), {"padding": 3}), ((3, 3), {"stride": 2, "padding": 1}), ((5, 1), {"dilation": 2})],
)
def test_derived_gradients_in_two_dimensions(width, options, channels_last, device):
    def block(x, w, b):
        return F.gelu(F.conv2d(x, w, b, groups=4, **options))

    x = torch.randn(4, 4, 18, 16, device=device)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    fast, backend = compiled(block, "cuda")
    weights = [torch.randn(shape, device=device) * 0.3 for shape in ((4, 1, *width), (4,))]
    check_training(fast, block, [x, *weights])
    kernels = kernels_of(backend)
    assert not [k for k in kernels if k.fallback or k.name.startswith("ws_reduce")]
