"""Generated Hopper kernels give eager's results: in the simulator, and on an H100."""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compiler import pipelined
from compiler import test_skipping as skipping
from compiler.pipelined import PROGRAMS, assert_right, heads, matrices, piped, with_pipeline

from warpsmith.compiler import hopper_steps
from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.emit.hopper.design import Design
from warpsmith.compiler.emit.simulator import hopper as simulated
from warpsmith.compiler.ir import build
from warpsmith.compiler.listing import list_model
from warpsmith.measure.devices import describe
from warpsmith.programs import workloads

# Each way of running a pipeline, on a program that it changes.
VARIANTS = [
    ("causal", {"alternate": False}),
    ("causal", {"overlap": False, "groups": 1}),
    ("softcap", {"alternate": True}),
    ("head_256", {"overlap": False, "fold": 128, "stages": 1}),
    ("long_pages", {"splits": 3}),
    ("latent", {"splits": 3}),
    ("gated", {"keep": True, "skip": False, "fold": 64, "stages": 2}),
    ("gated", {"keep": True, "skip": False, "joined": True, "overlap": False, "stages": 2}),
    ("computed_left", {"joined": True}),
    ("loss", {"keep": True, "stages": 2}),
    ("loss", {"alternate": True, "splits": 4}),
    ("rotated", {"overlap": False, "fold": 64}),
    ("turned_bias", {"residents": 2, "groups": 2, "fold": 64, "stages": 2, "overlap": False}),
    ("paged", {"gather": True}),
]


@pytest.fixture
def hopper(device):
    if device == "cuda":
        require_hopper()
    return device


def require_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")


def prepared(name, device, **changes):
    function, make = PROGRAMS[name]
    inputs = make(device)
    return function, piped(function, inputs, with_pipeline(**changes))[0], inputs


def in_a_process(code, *launcher, **environment):
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [*launcher, sys.executable, "-c", f"from compiler.test_hopper import *\n{code}"]
    environment = os.environ | environment | {"PYTHONPATH": paths}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_right(name, hopper):
    assert_right(*prepared(name, hopper), draws=2 * (hopper == "cuda"))


@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)
def test_another_pipeline_is_right(name, changes, hopper):
    assert_right(*prepared(name, hopper, **changes))


def test_one_kernel_serves_other_lengths(hopper):
    run, _ = piped(workloads.causal, heads(hopper, 200, 200), dynamic=True)
    for length in (128, 129, 70, 391):
        assert_right(workloads.causal, run, heads(hopper, length, length))


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("program", [skipping.causal, skipping.multiplied, skipping.added_data])
def test_what_a_mask_hides_still_counts_where_it_does_in_eager(program, watch, hopper):
    def whole(values):
        """Small whole numbers, whose products eager does not round."""
        return [*(x.round().bfloat16() for x in values[:3]), values[3].clamp(min=-3e38).bfloat16()]

    choose = with_pipeline(fold=32, groups=1, watch=watch)
    run, kernels = piped(program, whole(skipping.inputs(hopper)), choose)
    assert any("skipped" in kernel.why for kernel in kernels)
    for values in map(whole, (skipping.inputs(hopper), *skipping.troubles(hopper))):
        eager = program(*(x.float() for x in values))
        close = {"rtol": 0.02, "atol": 0.05, "equal_nan": True}
        torch.testing.assert_close(run(*values).float(), eager, **close)


def test_a_nan_that_no_row_sees_counts_as_in_eager(hopper):
    """With more keys than queries, no total shows it."""
    q, k, v = heads(hopper, 70, 300, count=1)
    v[..., -1, 3] = math.nan
    run, _ = piped(workloads.causal, (q, k, v), with_pipeline(fold=32))
    assert torch.equal(run(q, k, v).isnan(), workloads.causal(q, k, v).isnan())


@pytest.mark.parametrize(("name", "share"), [("window", 0.6), ("packed", 0.65)])
def test_masked_tiles_cost_no_products(name, share, monkeypatch):
    counts = []
    for skip in (True, False):
        _, run, inputs = prepared(name, "cpu", skip=skip, groups=1)
        with monkeypatch.context() as patch:
            operands, factor = [], simulated._factor
            patch.setattr(
                simulated, "_factor", lambda x, f=factor, seen=operands: seen.append(x) or f(x)
            )
            run(*inputs)
        counts.append(len(operands))
    assert 0 < counts[0] < share * counts[1]


def test_a_huge_mask_does_not_overflow_the_fused_exponent(hopper):
    function = PROGRAMS["odd_bias"][0]
    q, k, v = heads(hopper, 70, 140)
    tops = torch.logspace(0, 38.5, 70, device=hopper)[:, None]
    bias = (tops * torch.where(torch.arange(70, device=hopper)[:, None] % 2 == 0, -1, 1)).repeat(
        1, 140
    )
    inputs = [q * 0, k, v, bias.bfloat16()]
    run, _ = piped(function, inputs, with_pipeline(skip=False))
    mean = v.float().mean(-2, keepdim=True).expand_as(q)
    torch.testing.assert_close(run(*inputs).float(), mean, rtol=0.02, atol=0.005)


@pytest.mark.parametrize("kind", ["argmin", "argmax"])
def test_ties_infinities_and_nan_choose_as_eager_does(kind, hopper):
    def function(x, y, offsets):
        return getattr((x @ y.T).float() + offsets, kind)(-1)

    x, y = (m.round() for m in matrices(hopper, (70, 32), (256, 32)))
    offsets = torch.zeros(70, 256, device=hopper)
    offsets[0], offsets[1], x[2], offsets[2] = math.inf, -math.inf, 0, -0.0
    offsets[3, 5], offsets[3, 7], offsets[3, 9] = -math.inf, math.inf, math.nan
    offsets[4, [200, 130]] = math.nan
    run, _ = piped(function, (x, y, offsets))
    assert torch.equal(run(x, y, offsets), function(x, y, offsets))


def test_a_page_that_does_not_exist_reads_nan(hopper):
    function, run, (q, k, v, table) = prepared("paged", hopper)
    wrong = table.clone()
    wrong[0, 3] = len(k) + 4
    got = run(q, k, v, wrong)
    assert got[..., 3 * 16 :, :].isnan().all()
    assert_right(function, run, (q, k, v, table - len(k)))  # negative indices count from the end


def test_what_it_cannot_serve_goes_to_triton_with_the_reason(hopper):
    backend = Backend(Options(rest="aten", emitter="hopper", tune_seconds=0))
    inputs = heads(hopper, 40, 40, 16, torch.float32, count=1)
    with torch.no_grad():
        got = torch.compile(workloads.attention, backend=backend)(*inputs)
    (kernel,) = backend.regions[0].kernels()
    assert (kernel.emitter, kernel.fallback) == ("triton", "hopper: its products are in float32")
    torch.testing.assert_close(got, workloads.attention(*inputs), rtol=1e-4, atol=1e-4)


def run_without_patience(device):
    Design.patience = lambda self: build.ZERO
    prepared("window", device)
    if device == "cuda":
        torch.cuda.synchronize()


def test_a_kernel_that_outlasts_its_patience_gives_up(hopper, monkeypatch):
    if hopper == "cuda":  # the error ends the process's use of the GPU
        assert "CUDA" in in_a_process("run_without_patience('cuda')").stderr
        return
    monkeypatch.setattr(Design, "patience", Design.patience)
    with pytest.raises(Exception, match="it traps"):
        run_without_patience(hopper)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["attention", "causal", "window_sinks", "gated_pair_bias", "contrastive", "swiglu"]
)
def test_a_thousand_repeats_give_the_same_bits(name):
    require_hopper()
    function, make = workloads.WORKLOADS[name]
    inputs = [
        x[..., : x.shape[-2] // 4 + 8, :] if name == "contrastive" else x for x in make("cuda")
    ]
    assert_repeats(piped(function, inputs)[0], inputs)


def assert_repeats(run, inputs):
    first, differences = run(*inputs), torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        differences += (run(*inputs) != first).sum()
    assert differences.item() == 0


SANITIZED = [
    ("causal", "head_20", "gated", "swiglu"),
    ("head_256", "paged", "loss", "distances"),
    ("packed", "fp8", "contrastive", "dense"),
]
TOOLS = ["memcheck", "racecheck", "synccheck"]


@pytest.mark.gpu
@pytest.mark.parametrize("names", SANITIZED, ids="-".join)
@pytest.mark.parametrize("tool", TOOLS)
def test_the_sanitizer_finds_nothing(tool, names):
    assert_sanitized(tool, f"for name in {names}:\n    prepared(name, 'cuda')")


def assert_sanitized(tool, code):
    require_hopper()
    program = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    options = ["--tool", tool, "--kernel-name", "kns=ws_", "--print-limit", "0"]
    options += ["--launch-timeout", "300"]  # importing PyTorch can outlast its usual ten seconds
    options += ["--target-processes", "application-only", "--report-api-errors", "no"]
    code += "\ntorch.cuda.synchronize()"
    # Without the caching allocator, every tensor has its true bounds.
    done = in_a_process(code, program, *options, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert done.returncode == 0 and "SUMMARY" in done.stdout, done.stderr[-2000:]
    if tool != "racecheck":
        assert "SUMMARY: 0 errors" in done.stdout, done.stdout[:3000]
        return
    assert "ws_window" not in done.stdout, done.stdout[:3000]  # CUDA C++, which has no lines there
    # It flags the byte by which Triton tells each warp its part, though a barrier guards it.
    files = {path.name: path for path in Path(os.environ["WARPSMITH_CACHE_DIR"]).rglob("*.py")}
    places = set(re.findall(r"access at \S+ in (\S+):(\d+)", done.stdout))
    lines = {files[name].read_text().splitlines()[int(n) - 1].strip() for name, n in places}
    assert [line for line in lines if not line.startswith(("def ws_", "gl.warp_specialize("))] == []


@pytest.mark.gpu
def test_a_listing_runs_without_warpsmith(tmp_path):
    require_hopper()
    inputs = heads("cuda", 4100, 4100, 128)
    (listing,) = list_model(workloads.causal, inputs, describe(torch.device("cuda")))
    assert "hopper" in [kernel.emitter for kernel in listing.kernels]
    (tmp_path / "kernels.py").write_text(listing.module)
    torch.save((inputs, workloads.causal(*(x.float() for x in inputs))), tmp_path / "data.pt")
    script = (
        "import torch, kernels\n"
        "inputs, expected = torch.load('data.pt')\n"
        "torch.testing.assert_close(kernels.run(*inputs).float(), expected, rtol=0.02, atol=0.02)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.gpu
def test_the_search_refuses_a_pipeline_that_disagrees(monkeypatch):
    require_hopper()
    emit = hopper_steps.emit_hopper

    def miscompiled(design, name):
        source = emit(design, name)
        source.text = source.text.replace("tl.exp2(", "tl.abs(")
        return source

    monkeypatch.setattr(hopper_steps, "emit_hopper", miscompiled)
    inputs, backend = heads("cuda", 4096, 4096, 128, count=16), Backend(Options(rest="aten"))
    with torch.no_grad():
        run = torch.compile(workloads.attention, backend=backend)
        assert_right(workloads.attention, run, inputs)
    assert "differed" in backend.regions[0].kernels()[0].fallback


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["biased", "rotated"])
@pytest.mark.parametrize("width", [32, 64, 128, 256])
@pytest.mark.parametrize("third", range(3))
def test_every_schedule_is_right_with_the_gpu_full(name, width, third):
    """Races show only where blocks compete, and the assembler's faults only in some tiles."""
    require_hopper()
    function = getattr(pipelined, name)
    extra = (1024, 1024) if name == "biased" else (1024, width)
    inputs = [*heads("cuda", 1024, 1024, width, count=96), *matrices("cuda", extra)]
    offered = []
    piped(function, inputs, lambda found: offered.extend(found) or found[0])
    for schedule in offered[third::3]:
        run, _ = piped(function, inputs, lambda found, chosen=schedule: chosen)
        assert_right(function, run, inputs)
        first = run(*inputs)
        assert all(torch.equal(run(*inputs), first) for _ in range(20))
        torch.compiler.reset()


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "emitters"), [(512, []), (4096, ["hopper"])])
def test_the_vendors_attention_is_replaced_only_at_length(length, emitters):
    require_hopper()

    def function(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    inputs, backend = heads("cuda", length, length, 128, count=16), Backend(Options(tune_seconds=0))
    with torch.no_grad():
        assert_right(function, torch.compile(function, backend=backend), inputs)
    assert [k.emitter for region in backend.regions for k in region.kernels()] == emitters
