"""The commands as a user runs them."""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import warpsmith
from warpsmith.cli import app
from warpsmith.programs.workloads import WORKLOADS

NOISY = """\
import ctypes, os, torch
print("from Python")
os.system("echo from a child")
ctypes.CDLL(None).puts(b"from C")

class Model(torch.nn.Module):
    def forward(self, x):
        return x.softmax(-1)

def get_inputs():
    return [torch.randn(5, 33)]
"""


def call(line, *more):
    return CliRunner().invoke(app, [*line.split(), *map(str, more)], catch_exceptions=False)


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_help_does_not_import_torch():
    result = python("-X", "importtime", "-m", "warpsmith.cli", "optimize", "--help")
    imported = [line.rpartition("|")[2].strip() for line in result.stderr.splitlines()]
    assert "typer" in imported
    assert "torch" not in imported
    assert "budget" in result.stdout


def test_json_is_alone_on_stdout(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    flags = ["--json", "--plans", "eager", "--device", "cpu"]
    result = python("-m", "warpsmith.cli", "optimize", tmp_path / "noisy.py", *flags)
    assert json.loads(result.stdout)["chosen"] == "eager"
    assert all(f"from {source}" in result.stderr for source in ("Python", "a child", "C"))


def test_optimize_saves_a_plan_that_loads(tmp_path):
    result = call("optimize --small --json --device cpu --plans warpsmith --save", tmp_path / "p")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["device"], report["chosen"]) == (0, "cpu", "warpsmith")
    assert report["plans"][0].keys() >= {"name", "verified", "ms", "peak_bytes"}
    assert "warpsmith: compiling" in result.stderr
    function, make = WORKLOADS["causal_f32"]
    inputs = make("cpu", small=True)
    torch.testing.assert_close(warpsmith.load(tmp_path / "p", function)(*inputs), function(*inputs))


def test_optimize_takes_math():
    result = call("optimize causal_math --small --device cpu --plans warpsmith")
    assert result.exit_code == 0
    assert "Chosen: warpsmith" in result.stdout


def test_no_verified_plan_is_exit_code_1(tmp_path):
    unrepeatable = NOISY.replace("x.softmax(-1)", "x.exp() + os.urandom(1)[0]")
    (tmp_path / "a.py").write_text(unrepeatable)
    result = call("optimize --json --device cpu --plans warpsmith", tmp_path / "a.py")
    assert (result.exit_code, json.loads(result.stdout)["chosen"]) == (1, None)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("optimize missing.py --json", "missing.py: no such file"),
        ("optimize --small --budget 0", "budget must be a positive"),
        ("optimize --small --plans fastest", "unknown plan 'fastest'"),
        ("optimize --small --dtype int8", "unknown dtype 'int8'"),
        ("optimize --small --save no/such/plan", "there is no folder"),
        pytest.param(f"optimize --small --save {'x' * 300}", "name too long", id="a long name"),
        ("compile causal --target h1000", "unknown target 'h1000'"),
        ("compile causal --show ptx", "unknown stage 'ptx'"),
        ("bench casual", "unknown workload 'casual'"),
        ("bench --peers eager,xla", "unknown peer 'xla'"),
        ("bench --output .", "cannot write"),
        ("bench --lengths 1000", "the length 1000 does not divide the number of tokens"),
        ("bench --heads 6x4", "--heads takes whole numbers"),
        ("bench causal --heads 64", "need 'lengths' among the names"),
        ("bench --plot a.pdf", "has to end in .svg or .png"),
        ("bench --from no.json", "cannot read no.json"),
        ("bench causal --from no.json", "--from measures nothing"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(line, words):
    result = call(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("optimize absent.py --save", "plan.json"),
        ("optimize absent.py --html", "page.html"),
        ("profile absent.py --html", "page.html"),
        ("profile causal --small --save", "trace.json"),
        ("bench --plot", "lengths.svg"),
    ],
)
def test_a_read_only_folder_is_refused_before_any_work(line, name, tmp_path, monkeypatch):
    access = os.access  # root may write anywhere, so the folder's mode would not do
    monkeypatch.setattr(os, "access", lambda at, *how: at != tmp_path and access(at, *how))
    result = call(line, tmp_path / name)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "its folder is read-only" in result.stderr and not any(tmp_path.iterdir())


def test_compile_writes_triton_for_a_gpu_that_is_not_here(tmp_path):
    result = call("compile causal --small --target h100 --json --show derivation -o", tmp_path)
    found = json.loads(result.stdout)
    assert {kernel["emitter"] for kernel in found["kernels"]} == {"triton"}
    for kernel in found["kernels"]:
        assert f"def {kernel['name']}(" in Path(kernel["file"]).read_text()
    assert [list(stages) for stages in found["stages"].values()] == [["derivation"]]


def test_compile_says_why_it_wrote_no_triton(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: find(n, *a) if n != "triton" else None
    )
    result = call("compile wide_softmax --small --target h100")
    assert "Fell back" in result.stdout and "Triton is not installed" in result.stdout


def test_a_compiled_file_runs_alone(tmp_path):
    (tmp_path / "a.ws").write_text("Y[i] = sum[j](exp(X[i,j]))")
    result = call("compile --target cpu --shape X=5,33 --json -o", tmp_path, tmp_path / "a.ws")
    run = runpy.run_path(json.loads(result.stdout)["kernels"][0]["file"])["run"]
    x = torch.randn(5, 33)
    torch.testing.assert_close(run(x), x.exp().sum(1))


def test_compile_of_a_broken_forward_is_one_line_and_exit_code_2(tmp_path):
    quiet = "import torch\n" + NOISY[NOISY.index("class") :]
    (tmp_path / "a.py").write_text(quiet.replace("x.softmax(-1)", "x @ x"))
    with pytest.raises(subprocess.CalledProcessError) as caught:  # PyTorch logs to the real stderr
        python("-m", "warpsmith.cli", "compile", tmp_path / "a.py", "--target", "cpu")
    assert (caught.value.returncode, caught.value.stdout) == (2, "")
    progress, error = caught.value.stderr.splitlines()
    assert "compiling a.py" in progress
    assert error.startswith("error: a.py fails") and "cannot be multiplied" in error


def test_compile_shows_a_python_error_in_forward(tmp_path):
    (tmp_path / "a.py").write_text(NOISY.replace("x.softmax(-1)", "x + missing"))
    result = call("compile --target cpu", tmp_path / "a.py")
    assert result.exit_code == 2
    assert "NameError: name 'missing'" in result.stderr.splitlines()[-1]


def test_compile_takes_math_too_large_for_any_memory(tmp_path):
    (tmp_path / "a.ws").write_text("Y[i] = sum[j](exp(X[i,j]))")
    result = call("compile --target h100 --shape X=16000000,16000000 --json", tmp_path / "a.ws")
    assert result.exit_code == 0
    assert {kernel["emitter"] for kernel in json.loads(result.stdout)["kernels"]} == {"triton"}


def test_compile_shows_a_stage():
    assert "max[" in call("compile causal_math --small --target a100 --show ir").stdout


def test_bench_writes_what_it_prints(tmp_path):
    line = "bench wide_softmax lengths --heads 64 --lengths 64 --small --device cpu --peers eager"
    result = call(f"{line} --seconds 0.05 --jobs 2 --json -o", tmp_path / "out.json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert report == json.loads((tmp_path / "out.json").read_text())
    (row,) = report["rows"]
    assert (row["fastest_peer"], row["entries"][0]["verified"], row["left"]) == ("eager", True, [])
    assert report["compile_time"]["cached_seconds"] is not None
    points = [(it["name"], it["entries"][0]["verified"]) for it in report["lengths"]["rows"]]
    assert points == [("attention_d64_n64", True), ("causal_d64_n64", True)]
    assert json.loads(call("bench --json --from", tmp_path / "out.json").stdout) == report


def test_doctor(monkeypatch):
    def statuses():
        result = call("doctor --json")
        checks = json.loads(result.stdout)["checks"]
        return result.exit_code, {check["name"]: check["status"] for check in checks}

    code, found = statuses()
    assert (code, found["kernel on cpu"], found["cache"]) == (0, "ok", "ok")
    monkeypatch.setattr("warpsmith.compiler.kernel.Kernel.__call__", lambda self, X: X.exp())
    code, found = statuses()
    assert (code, found["kernel on cpu"]) == (1, "failed")
