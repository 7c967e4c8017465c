"""`warpsmith profile` as a user runs it."""

import json
import subprocess
import sys
import time

import pytest
import torch
from built_traces import ALL_REDUCE, Run, write
from typer.testing import CliRunner

from warpsmith.cli import app


def call(*arguments):
    return CliRunner().invoke(app, ["profile", *map(str, arguments)], catch_exceptions=False)


def test_a_trace_needs_no_pytorch(tmp_path):
    run = Run()
    run.launch(30)
    run.launch(10, ALL_REDUCE)
    command = [sys.executable, "-X", "importtime", "-m", "warpsmith.cli", "profile", "--json"]
    path = write(tmp_path / "no_suffix", run.events)
    result = subprocess.run([*command, path], capture_output=True, text=True, check=True)
    assert " torch\n" not in result.stderr
    data = json.loads(result.stdout)
    expected = {"kernels": 2, "collectives": 1, "span_us": 41, "idle_us": 1, "compute_us": 30}
    expected |= {"communication_us": 10, "overlap_percent": 0}
    assert {key: data["ranks"][0][key] for key in expected} == expected
    assert (data["format"], data["findings"][0]["cause"]) == (1, "memory")


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, at):
        time.sleep(0.1)
        return torch.ones(8)


def test_this_pytorchs_own_trace_of_a_cpu(tmp_path):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, with_stack=True) as profiler:
        for batch in torch.utils.data.DataLoader(Slow()):
            batch.softmax(-1)
    profiler.export_chrome_trace(str(tmp_path / "t.json.gz"))
    result = call(tmp_path)
    assert result.exit_code == 0
    assert "1. The program waits for data" in result.stdout
    assert "There are no device events" in result.stdout


def test_names_stay_text(tmp_path):
    name, run = "[/b][red]\x1b[2J\u202e\ud800:smile:\n1. x", Run()
    run.launch(5000, name)
    run.spend(9000, name)
    run.launch(5000, name)
    path = write(tmp_path / "[b]t.json", run.events, deviceProperties=[{"id": 0, "name": name}])
    shown = call(path).stdout
    assert shown.count(r"[/b][red]\x1b[2J\u202e\ud800:smile: 1. x") >= 3
    assert "\x1b" not in shown and "[b]t.json" in shown
    assert json.loads(call(path, "--json").stdout)["ranks"][0]["top"][0]["name"] == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.json.gz --json", "there is no file or folder missing.json.gz"),
        ("cut.json --json", "cannot read cut.json: it is truncated"),
        ("notes.txt", "notes.txt is not a PyTorch profiler trace: it is not JSON"),
        ("cut.json net.py", "net.py is no trace: give traces, or one program"),
        ("cut.json --batch 2", "need a PROGRAM"),
        ("causl", "did you mean causal?"),
    ],
)
def test_bad_input_exits_with_2(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cut.json").write_text('{"traceEvents": [{"ph"')
    (tmp_path / "notes.txt").write_text("slow today")
    result = call(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_program_is_run_and_what_it_prints_stays_out_of_the_json(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        print('running')\n"
        "        return x @ x\n"
        "def get_inputs():\n"
        "    return [torch.randn(64, 64)]\n"
    )
    data = json.loads(call(tmp_path / "net.py", "--json", "--device", "cpu").stdout)
    assert data["findings"] and len(data["ranks"]) == 1
    assert [row["flops"] for row in data["operations"] if "mm" in row["name"]] == [2 * 64**3]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there the profiler's log is left alone")
def test_the_profiler_does_not_complain_of_a_missing_gpu(monkeypatch):
    monkeypatch.delenv("KINETO_LOG_LEVEL", raising=False)
    code = "import torch, warpsmith; warpsmith.profile(torch.sin, (torch.ones(9),), steps=1)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert b".cpp:" not in result.stderr
