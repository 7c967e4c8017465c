"""`warpsmith.profile` on programs that run here."""

import copy
import gzip
import inspect
import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from built_traces import Run, event, write
from torch import nn

import warpsmith
from warpsmith.analysis import ceilings, live, region_work, roofline
from warpsmith.analysis.diagnose import diagnose_files
from warpsmith.analysis.operations import Tree
from warpsmith.analysis.trace import files
from warpsmith.base.errors import InputError
from warpsmith.programs import loader
from warpsmith.programs.request import Request
from warpsmith.report.profile import Ceilings, OperationRecord


@pytest.fixture(autouse=True)
def _brief_ceilings(monkeypatch):
    monkeypatch.setattr(ceilings, "_SECONDS", 0.02)


class Net(nn.Module):
    """Every product is square, so that no shape tells one gradient from the other."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Conv1d(32, 32, 5, padding=2, groups=32, bias=False)
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32, bias=False))
        self.left = nn.Parameter(torch.randn(32, 32))

    def forward(self, x):
        x = self.mix(x)[0]
        x = self.layers(x)
        return self.left @ (x * x)


def line_of(text):
    lines, first = inspect.getsourcelines(Net.forward)
    return f"test_live.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


def flops(report, *names):
    rows = [row for row in report.operations if row.name.removeprefix("aten::") in names]
    return sorted((row.module, row.path, row.source, row.flops) for row in rows)


def test_paths_modules_and_lines(device):
    x = torch.randn(1, 32, 32, device=device, requires_grad=True)
    report = warpsmith.profile(Net().to(device), (x,), training=True, steps=2)
    paths = ("forward", "input gradient", "weight gradient")
    places = {"Net": "self.left", "layers.0": "self.layers", "layers.2": "self.layers"}
    assert flops(report, "mm", "addmm") == [
        (module, path, line_of(text), 2 * 32**3)
        for module, text in places.items()
        for path in paths
    ]
    assert flops(report, "convolution", "convolution_backward") == [
        ("mix", path, line_of("self.mix"), 2 * 32 * 32 * 5) for path in paths
    ]
    (square,) = (it for it in report.operations if (it.name, it.path) == ("aten::mul", "forward"))
    assert (square.calls, square.bytes, square.bound) == (1, 2 * 4 * 32 * 32, "launch")
    assert all(row.kernels for row in report.operations) == (device == "cuda")


@pytest.mark.parametrize("weight_first", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_which_product_is_the_weights(weight_first, frozen):
    weight = nn.Parameter(torch.randn(6, 6), requires_grad=not frozen)
    x = torch.randn((6, 50) if weight_first else (50, 6), requires_grad=True)
    function = (lambda x: weight @ x) if weight_first else (lambda x: x @ weight)
    report = warpsmith.profile(function, (x,), training=True, steps=1)
    found = [row.shapes for row in report.operations if row.path == "weight gradient" and row.flops]
    assert found == ["6x50, 50x6"] * (not frozen)


def test_a_recurrent_layer_makes_both_gradients_at_once():
    x = torch.randn(5, 2, 8, requires_grad=True)
    report = warpsmith.profile(nn.LSTM(8, 8), (x,), training=True, steps=1)
    paths = {row.path for row in report.operations if "rnn_layer_backward" in row.name}
    assert paths == ({"backward"} if torch.backends.mkldnn.is_available() else set())


@pytest.mark.parametrize(("untraced", "region"), [(None, 3000), (5000, 3000), (1500, 1000)])
def test_the_cost_of_recording_comes_off_a_region_of_many_operators(tmp_path, untraced, region):
    run = Run()
    run.spend(500, "aten::mm", "cpu_op")
    with run.range("warpsmith::region"):
        for _ in range(150):
            run.spend(20, "aten::add", "cpu_op")
    tree = Tree(files.read(write(tmp_path / "trace.json", run.events)))
    rows = roofline.tally(tree, 1, roofline.Insight(untraced_us=untraced))
    assert [it.record.time_us for it in rows] == [region, 500]


def test_everything_is_left_as_it_was(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.randn(8, 4, device=device)
    loader = torch.utils.data.DataLoader(torch.randn(16, 4), 8, shuffle=True)
    model(x).sum().backward()

    def epoch(x):
        for batch in loader:
            optimizer.zero_grad()
            model(x.add_(batch.to(device))).square().sum().backward()
            optimizer.step()

    def everything():
        random = torch.get_rng_state(), device == "cuda" and torch.cuda.get_rng_state()
        return copy.deepcopy([model.state_dict(), [p.grad for p in model.parameters()], x, random])

    before, tracer = everything(), sys.gettrace()
    report = warpsmith.profile(epoch, (x,), steps=1)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert not optimizer.state and sys.gettrace() is tracer
    assert {"forward", "weight gradient", "optimizer"} <= {row.path for row in report.operations}
    assert "aten::stack" not in {row.name for row in report.operations}  # the loader's


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_a_saved_trace_gives_the_same_report(tmp_path, device, name):
    x = torch.randn(1, 32, 32, device=device)
    report = warpsmith.profile(Net().to(device), (x,), steps=2, save=tmp_path / name)
    assert report.findings and report.operations
    assert diagnose_files([tmp_path / name]).to_json() == report.to_json()
    whole = json.load((gzip.open if name.endswith("gz") else open)(tmp_path / name))
    whole["warpsmith"]["format"] = 2
    (tmp_path / "newer.json").write_text(json.dumps(whole))
    with pytest.raises(warpsmith.InputError, match="in format 2"):
        diagnose_files([tmp_path / "newer.json"])


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [("ceilings", "bytes_per_second", 0), ("operations", "flops", -5), (None, "steps", -1)],
)
def test_impossible_counts_are_refused(tmp_path, part, key, value):
    path = tmp_path / "trace.json"
    warpsmith.profile(torch.sin, (torch.ones(9),), steps=1, save=path)
    whole = json.loads(path.read_text())
    stored = whole["warpsmith"]
    {None: stored, "operations": stored["operations"][0]}.get(part, stored["ceilings"])[key] = value
    path.write_text(json.dumps(whole))
    with pytest.raises(warpsmith.InputError, match="damaged"):
        diagnose_files([path])


def test_someone_elses_trace_is_counted_from_its_shapes(tmp_path):
    layer, x = nn.Linear(16, 24), torch.randn(8, 16, requires_grad=True)
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        layer(x).sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    report = diagnose_files([tmp_path / "trace.json"])
    rows = {(row.path, row.shapes): row.flops for row in report.operations if "mm" in row.name}
    assert rows == {
        ("forward", "24, 8x16, 16x24"): 6144,
        ("input gradient", "8x24, 24x16"): 6144,
        ("weight gradient", "24x8, 8x16"): 6144,
    }
    assert {row.bound for row in report.operations} == {"unknown"}


def test_kernels_go_to_the_operation_that_launched_them(tmp_path):
    events = []

    def host(name, start, length, dims=None, **args):
        args |= {"Input Dims": dims, "Input type": ["float"] * len(dims)} if dims else {}
        kind = "cuda_runtime" if "correlation" in args else "cpu_op"
        where = {"ts": start, "dur": length, "args": args}
        events.append({"ph": "X", "cat": kind, "name": name, "tid": 1, **where})

    def kernel(name, launched, length):
        host("cudaLaunchKernel", launched, 1, correlation=launched)
        where = {"ts": 1000 * launched, "dur": length, "args": {"correlation": launched}}
        events.append({"ph": "X", "cat": "kernel", "name": name, "tid": 7, **where})

    host("aten::linear", 0, 20)
    host("aten::addmm", 1, 18, [[4], [2, 3], [3, 4]])
    host("aten::copy_", 2, 4, [[2, 4], [2, 4]])
    kernel("copy", 3, 5), kernel("gemm", 10, 30)
    host("autograd::engine::evaluate_function: ConvolutionBackward0", 30, 20)
    host("aten::convolution_backward", 31, 18, [[2, 4, 8], [2, 4, 10], [4, 1, 3]])
    kernel("conv_depthwise2d_backward_kernel", 32, 100)
    kernel("conv_depthwise2d_grad_weight_kernel", 34, 300)
    host("triton_poi_fused_add_0", 60, 5, [[100], [100]])
    kernel("triton_poi_fused_add_0", 61, 7), kernel("handwritten", 70, 9)
    kernel("ncclDevKernel_AllReduce", 80, 1000)
    (tmp_path / "trace.json").write_text(json.dumps(events))
    tallied = roofline.tally(Tree(files.read(tmp_path / "trace.json")))
    rows = roofline.judge(tallied, None)
    assert [(row.name, row.path, row.time_us, row.flops, row.bytes) for row in rows] == [
        ("aten::convolution_backward", "weight gradient", 300, 384, 4 * (64 + 80 + 12)),
        ("aten::convolution_backward", "input gradient", 100, 384, 4 * (64 + 80 + 12)),
        ("aten::addmm", "forward", 35, 48, 4 * (4 + 6 + 12 + 8)),
        ("handwritten", "forward", 9, None, None),
        ("triton_poi_fused_add_0", "forward", 7, 100, 800),
    ]
    assert [counted.launches for counted in tallied] == [1.5, 0.5, 2, 1, 1]


@pytest.mark.parametrize(
    "operations, moved, bound, distance",
    [
        (50e6, 1e4, "compute", 2),
        (1e6, 25e3, "memory", 4),
        (10, 10, "launch", 50),
        (None, 80e3, "memory", 1.25),
        (None, 25e3, "unknown", None),
        (None, None, "unknown", None),
    ],
)
def test_bounds(operations, moved, bound, distance):
    row = OperationRecord("op", time_us=100, flops=operations, bytes=moved)
    device = Ceilings("a GPU", 1e9, {"float32": 1e12}, launch_us=5, kernel_us=2)
    (judged,) = roofline.judge([roofline.Counted(row, "float32")], device)
    assert (judged.bound, judged.distance) == (bound, distance and pytest.approx(distance))


@pytest.mark.parametrize(
    ("spans", "time_us", "bound"),
    [
        ([(0, 100)], 100, "memory"),
        ([(0, 15)], 15, "launch"),
        ([(20 * n, 10) for n in range(10)], 100, "launch"),
        ([(30, 100), (0, 80), (10, 20), (200, 5)], 135, "memory"),  # side by side
    ],
)
def test_an_operation_with_little_work_is_judged_by_its_kernels(tmp_path, spans, time_us, bound):
    shapes = {"Input Dims": [[100], [100]], "Input type": ["float"] * 2}
    events = [event("cpu_op", "aten::mul", 0, 50, **shapes)]
    for n, (start, length) in enumerate(spans, 1):
        events.append(event("cuda_runtime", "cudaLaunchKernel", 2 * n, 1, correlation=n))
        events.append(event("kernel", "multiply", 1000 + start, length, n, correlation=n))
    tallied = roofline.tally(Tree(files.read(write(tmp_path / "trace.json", events))))
    device = Ceilings("a GPU", 1e12, {"float32": 1e13}, launch_us=5, kernel_us=2)
    (row,) = roofline.judge(tallied, device)
    assert (row.time_us, row.bound) == (time_us, bound)


def test_ceilings_are_measured_once(monkeypatch, device):
    units = ["tf32", "bfloat16"] * (device == "cuda")
    first = ceilings.measure(torch.device(device), units)
    monkeypatch.setattr(ceilings, "best_ms", None)
    assert ceilings.measure(torch.device(device), units) == first
    assert set(first.flops_per_second) == {"float32", *units}
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    ("flops", "second", "kept"), [(3e3, 2e10, 1e9), (5e3, 2e10, 2e10), (5e3, 1e8, 1e9)]
)
def test_ceilings_that_an_operation_far_exceeds_are_measured_again(
    monkeypatch, tmp_path, flops, second, kept
):
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(ceilings._STREAM_BYTES, "cpu", 2**16)
    monkeypatch.setattr(ceilings, "_repeated", set())
    cpu, rates = torch.device("cpu"), iter([1e9, second, 1e12])
    monkeypatch.setattr(ceilings, "_arithmetic", lambda *_: next(rates))
    first = ceilings.measure(cpu)
    row = roofline.Counted(OperationRecord("mm", time_us=1.0, flops=flops), "float32")
    for found in (ceilings.under(cpu, [row]), ceilings.under(cpu, [row]), ceilings.measure(cpu)):
        assert found.flops_per_second == {"float32": kept}
        assert found.launch_us <= first.launch_us


def test_on_a_cpu_the_findings_are_shares_of_the_step_that_is_reported():
    report = warpsmith.profile(lambda x: (x @ x).sum().item(), (torch.randn(64, 64),))
    assert report.findings
    for found in report.findings:
        assert found.stake_us == pytest.approx(found.share * report.step_us)


def test_an_exported_program_is_not_traced_to_the_loader(tmp_path):
    exported = torch.export.export(nn.Linear(8, 8), (torch.randn(4, 8),))
    torch.export.save(exported, tmp_path / "net.pt2")
    loaded = loader.load(str(tmp_path / "net.pt2"), Request(torch.device("cpu")))
    operations = warpsmith.profile(loaded.model, loaded.inputs).operations
    assert operations and not any("files.py" in row.source for row in operations)


@pytest.mark.parametrize("name", ["hf:gpt2", "timm:resnet18", "net.py", Path("NET.PT2")])
def test_a_programs_name_is_not_taken_for_a_tree_model(name):
    for call in (warpsmith.profile, warpsmith.optimize, warpsmith.advise):
        with pytest.raises(InputError, match=r"pass the model itself, not .* on the command line"):
            call(name, (torch.ones(2),))


@pytest.mark.parametrize("setting", ["medium", "highest"])
def test_measuring_keeps_the_users_precision(monkeypatch, tmp_path, setting):
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(ceilings._STREAM_BYTES, "cpu", 2**16)
    monkeypatch.setitem(ceilings._LARGEST_SIDE, "cpu", 64)
    torch.set_float32_matmul_precision(setting)
    try:
        ceilings.measure(torch.device("cpu"), ["tf32"])
        assert torch.get_float32_matmul_precision() == setting
    finally:
        torch.set_float32_matmul_precision("highest")


def attention(q, k, v):
    return F.softmax(q @ k.mT, -1) @ v


@pytest.mark.parametrize("training", [False, True])
def test_fused_regions_are_counted(device, training):
    inputs = [torch.randn(2, 512, 16, device=device, requires_grad=training) for _ in range(3)]
    options = {"rest": "aten", "tune_seconds": 0}
    fast = torch.compile(attention, backend="warpsmith", options=options)
    report = warpsmith.profile(fast, inputs, training=training, steps=1)
    rows = {row.path: row for row in report.operations if row.name.startswith("warpsmith::")}
    assert list(rows).count("backward") == training
    assert rows["forward"].flops == pytest.approx(2 * 2 * 512 * 512 * 32, rel=0.15)
    assert rows["forward"].bytes == pytest.approx(4 * inputs[0].nbytes, rel=0.05)
    assert rows["forward"].source.startswith("test_live.py:")
    assert not training or rows["backward"].flops > 2 * rows["forward"].flops


@pytest.mark.slow
def test_inductors_kernels_are_counted_or_said_not_to_be(device):
    fast = torch.compile(lambda x, w: (x @ w).sin().cos() + 1)
    x = torch.randn(512, 512, device=device)
    report = warpsmith.profile(fast, (x, x.clone()), steps=2)
    rows = {row.name[:8]: row for row in report.operations}
    assert rows["aten::mm"].flops == 2 * 512**3 and "aten::si" not in rows
    if device == "cuda":
        assert x.nbytes <= rows["triton_p"].bytes <= 2 * x.nbytes
    else:
        assert rows["Inductor"].bound == "unknown"
        assert any("Inductor's loops" in note for note in report.notes)


@pytest.mark.gpu
def test_cuda_events_stand_in_for_tracing():
    a = torch.randn(4096, 4096, device="cuda")
    report = live.profile(lambda: (a @ a).relu(), tracing=False, steps=2)
    assert [(row.name, row.bound) for row in report.operations] == [
        ("aten::mm", "compute"),
        ("aten::relu", "memory"),
    ]
    assert any("CUDA events" in note for note in report.notes)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"model": nn.ReLU}, "instance or a function"),
        ({"inputs": torch.ones(2)}, "tuple of arguments"),
        ({"steps": 0}, "steps must be"),
        ({"save": "/no/such/folder/trace.json"}, "there is no folder"),
        ({"save": "net.py"}, "has to end in .json or .json.gz"),
        ({"model": nn.Linear(3, 3)}, "Linear fails: RuntimeError"),
        ({"model": torch.argmax, "training": True}, "no result of argmax has a gradient"),
        ({"model": nn.LazyLinear(3)}, "lazy module has no weights yet: call it once"),
        ({"model": lambda x: None}, "ran no operation"),
        ({"inputs": (torch.ones(2, device="meta"),)}, "is on meta"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(warpsmith.InputError, match=message):
        warpsmith.profile(**{"model": nn.ReLU(), "inputs": (torch.ones(2),), **arguments})
    assert not torch.autograd._profiler_enabled()


def causal(scores, keep):
    return scores.masked_fill(torch.ones_like(keep).triu(1), -torch.inf)


MASKS = {
    "causal": causal,
    "stored": lambda scores, keep: scores.masked_fill(~keep, -torch.inf),
    "padding": lambda scores, keep: scores.masked_fill(~keep[127], -torch.inf),
}


def masked_rows(mask, training=False, length=1100):
    def masked(q, k, v, keep):
        return F.softmax(MASKS[mask](q @ k.mT, keep), -1) @ v

    keep = torch.ones(length, length, dtype=torch.bool).tril().triu(-200)
    inputs = [torch.randn(2, length, 16, requires_grad=training) for _ in range(3)]
    torch.compiler.reset()
    fast = torch.compile(masked, backend="warpsmith", options={"rest": "aten", "tune_seconds": 0})
    report = warpsmith.profile(fast, (*inputs, keep), training=training, steps=1)
    rows = {row.path: row for row in report.operations if row.name.startswith("warpsmith::")}
    visible = 2 * MASKS[mask](torch.zeros(length, length), keep).isfinite().sum().item()
    return rows, visible, report.notes


@pytest.mark.parametrize("mask", MASKS)
def test_a_masked_region_counts_its_visible_entries(mask):
    rows, visible, notes = masked_rows(mask, training=mask == "causal")
    # Two products of 16 terms, a maximum and a sum.
    assert rows["forward"].flops == pytest.approx(visible * (2 * 2 * 16 + 2), rel=0.01)
    assert not rows["forward"].flops_at_most and "upper bound" not in "".join(notes)
    if mask == "causal":
        assert rows["backward"].flops == pytest.approx(visible * 5 * 2 * 16, rel=0.05)


def test_a_mask_from_data_is_read_from_the_device(device):
    def by_document(q, k, v, ids):
        return F.softmax((q @ k.mT).masked_fill(ids[:, None] != ids, -torch.inf), -1) @ v

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    inputs = [*torch.randn(3, 4, 1024, 64, dtype=dtype, device=device)]
    fast = torch.compile(
        by_document, backend="warpsmith", options={"rest": "aten", "tune_seconds": 0}
    )
    report = warpsmith.profile(fast, (*inputs, torch.arange(1024, device=device) // 256), steps=1)
    (row,) = (row for row in report.operations if row.name.startswith("warpsmith::"))
    assert row.flops == 4 * 4 * 256**2 * (2 * 2 * 64 + 2)


def test_a_mask_that_is_not_read_gives_an_upper_bound(monkeypatch):
    monkeypatch.setattr(region_work, "_LARGEST_MASK", 0)
    rows, _, notes = masked_rows("stored")
    assert (rows["forward"].flops, rows["forward"].flops_at_most) == (2 * 1100**2 * 66, True)
    assert "is an upper bound" in notes[0]
