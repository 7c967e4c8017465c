"""Generated kernels compile for GPUs that are not here, and their files run on their own."""

import math
import re
import subprocess
import sys
from pathlib import Path

import operand_programs as operands
import pytest
import torch
import triton

import warpsmith
from warpsmith.compiler.emit import triton_runtime
from warpsmith.compiler.generate import Generator
from warpsmith.compiler.listing import STAGES, list_model, list_program
from warpsmith.measure.devices import describe, named
from warpsmith.programs.workloads import WORKLOADS

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


@pytest.fixture
def binaries(monkeypatch):
    """What Triton compiles during the test."""
    monkeypatch.setattr(triton_runtime, "_binaries", found := {})
    return found.values()


def listed(name, target):
    """The emitter of each of a program's kernels, at full size."""
    if name in WORKLOADS:
        function, inputs = WORKLOADS[name][0], WORKLOADS[name][1]("meta")
    elif name.startswith("head_"):
        function = WORKLOADS["causal"][0]
        inputs = [torch.empty(1, 8, 8192, int(name[5:]), dtype=torch.bfloat16, device="meta")] * 3
    else:
        function, make = operands.PROGRAMS[name]
        inputs = make(operands.Case("meta", length=4096, width=128, page=64))
    inputs = [torch.empty(x.shape, dtype=x.dtype) for x in inputs]
    kernels = [
        k for listing in list_model(function, inputs, named(target)) for k in listing.kernels
    ]
    assert not any(kernel.fallback for kernel in kernels)
    return {kernel.name: kernel.emitter for kernel in kernels}


def spilled_bytes(binary, folder):
    (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    usage = subprocess.run(
        [CUOBJDUMP, "-res-usage", folder / "kernel.cubin"],
        capture_output=True,
        text=True,
        check=True,
    )
    return int(re.search(r"STACK:(\d+)", usage.stdout)[1])


@pytest.mark.parametrize(
    ("name", "target", "instructions"),
    [
        ("decode_gqa", "h100", ["mma.sync"]),
        ("residual_rmsnorm", "h100", ["ld.global.v4"]),
        ("causal", "a100", ["mma.sync", "cp.async"]),
        ("nearest_centroid", "a100", ["mma.sync", "cp.async"]),
    ],
)
@pytest.mark.slow
def test_kernels_use_the_hardware_and_do_not_spill(name, target, instructions, binaries, tmp_path):
    assert set(listed(name, target).values()) == {"triton"}
    code = "".join(binary.asm["ptx"] for binary in binaries)
    assert [instruction for instruction in instructions if instruction not in code] == []
    # A few words on the stack are loop bounds; a spilled tile takes hundreds of bytes.
    assert max(spilled_bytes(binary, tmp_path) for binary in binaries) <= 32
    assert max(binary.metadata.shared for binary in binaries) <= named(target).shared_bytes


@pytest.mark.parametrize(
    "name",
    [
        "softcap_gqa", "head_64", "head_256", "linear_cross_entropy", "nearest_centroid",
        "swiglu", "paged_prefill", "fp8_attention",
        pytest.param("attention", marks=pytest.mark.gpu),  # slow, and part of several others
    ],
)  # fmt: skip
@pytest.mark.slow
def test_hopper_kernels_compile_without_spills_and_stay_asynchronous(name, binaries, tmp_path):
    emitters = listed(name, "h100")
    (binary,) = (binary for binary in binaries if emitters.get(binary.name) == "hopper")
    assert spilled_bytes(binary, tmp_path) == 0
    code = subprocess.check_output([CUOBJDUMP, "-sass", tmp_path / "kernel.cubin"], text=True)
    assert "UTMALDG" in code
    # Where ptxas gives up on a pipeline, it waits after each instruction of a product.
    assert 0 < code.count("WARPGROUP.DEPBAR") < len(re.findall("[HQ]GMMA", code)) / 2


@pytest.fixture
def _settled(monkeypatch):
    candidates = Generator.candidates

    def settled(self, fused, may_split=True):
        found = candidates(self, fused, may_split)
        chosen = [s for s in found.promising if s.pipeline and s.pipeline.settled][-1:]
        return found._replace(promising=chosen or found.promising)

    monkeypatch.setattr(Generator, "candidates", settled)


@pytest.mark.parametrize("name", ["causal", "gated_pair_bias"])
@pytest.mark.slow
@pytest.mark.usefixtures("_settled")
def test_so_do_those_with_no_running_maximum(name, binaries, tmp_path):
    test_hopper_kernels_compile_without_spills_and_stay_asynchronous(name, binaries, tmp_path)
    sums_on_tensor_cores = any("m64n8k16" in binary.asm["ptx"] for binary in binaries)
    assert sums_on_tensor_cores == (name == "gated_pair_bias")


@pytest.mark.slow
@pytest.mark.usefixtures("_settled")
def test_short_items_compile_with_a_bias_for_each_key():
    def padded(q, k, v, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    q, k, v = (torch.empty(256, 4, 384, 32, dtype=torch.bfloat16) for _ in range(3))
    (listing,) = list_model(padded, (q, k, v, q.new_empty(256, 1, 1, 384)), named("h100"))
    (kernel,) = [kernel for kernel in listing.kernels if kernel.emitter == "hopper"]
    assert "joined=True" in kernel.schedule and "blind=True" in kernel.schedule


@pytest.mark.parametrize("target", ["t4", "b200", "rtx5090", "mi250"])
@pytest.mark.slow
def test_other_gpus_are_compiled_for(target, binaries):
    q = torch.empty(2, 2, 200, 32, dtype=torch.float16)
    (listing,) = list_model(WORKLOADS["softcap_gqa"][0], (q, q + 1, q + 2), named(target))
    assert {kernel.emitter for kernel in listing.kernels} == {"triton"}
    assert {str(binary.metadata.target.arch) for binary in binaries} == {named(target).arch}


def test_float32_products_take_three_passes_on_tensor_cores():
    a = torch.empty(32, 32)
    (listing,) = list_model(lambda a, b: (a @ b.T).amax(-1), (a, a + 1), named("h100"))
    assert "tf32x3" in listing.module


def test_float64_falls_to_the_torch_emitter_and_says_so():
    x = torch.empty(8, 9, dtype=torch.float64)
    (listing,) = list_model(lambda x: x.softmax(-1), (x,), named("h100"))
    assert [(k.emitter, "float64" in k.fallback) for k in listing.kernels] == [("torch", True)]


@pytest.mark.parametrize("name", ["window_sinks", "linear_cross_entropy"])
def test_a_listing_runs_without_warpsmith(name, device, tmp_path):
    function, make = WORKLOADS[name]
    inputs = [x.float() if x.is_floating_point() else x for x in make(device, small=True)]
    target = named("cpu") if device == "cpu" else describe(torch.device(device))
    (listing,) = list_model(function, inputs, target)
    assert tuple(listing.stages) == STAGES and "running maximum" in listing.stages["derivation"]
    (tmp_path / "kernels.py").write_text(listing.module)
    torch.save((inputs, function(*inputs)), tmp_path / "data.pt")
    script = (
        "import sys, torch, kernels\n"
        "inputs, expected = torch.load('data.pt')\n"
        "torch.testing.assert_close(kernels.run(*inputs), expected, rtol=1e-4, atol=1e-5)\n"
        "assert 'warpsmith' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_listing_computes_sizes_as_python_does():
    x, names = torch.zeros(90), {}
    program, _ = warpsmith.kernel("Y[i] = X[i] + floor(size(i) * 0.7)").program(X=x)
    exec(list_program(program, [x], named("cpu")).module, names)
    assert names["run"](x).tolist() == [math.floor(90 * 0.7)] * 90


def test_a_file_name_stays_a_comment():
    names = {}
    exec(
        compile("def f(x): return x.softmax(-1)", "a\rraise SystemExit # coding: rot13.py", "exec"),
        names,
    )
    (listing,) = list_model(names["f"], (torch.randn(3, 5),), named("cpu"))
    exec(listing.module, names)
    x = torch.randn(3, 5)
    torch.testing.assert_close(names["run"](x), x.softmax(-1))


def test_interpreting_a_kernel_leaves_gluon_as_it_was():
    script = (
        "import torch, warpsmith, triton.language as tl\n"
        "options = {'emitter': 'triton'}\n"
        "f = torch.compile(lambda x: x.softmax(1), backend='warpsmith', options=options)\n"
        "f(torch.ones(3, 5))\n"
        "from triton.experimental.gluon import language as gl\n"
        "assert gl.static_range is tl.static_range"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
