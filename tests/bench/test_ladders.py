"""The study of the ladders: what is checked, timed and reported."""

import dataclasses
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from warpsmith.bench import suite, tables
from warpsmith.bench.ladders import shallow, study
from warpsmith.bench.ladders.contest import Contender, Contest, Problem
from warpsmith.bench.ladders.records import PARTS, PATHS, SHALLOW, STEP, Ladder, Rung, Study
from warpsmith.bench.records import BenchReport, Settings
from warpsmith.cli import app
from warpsmith.report.terminal import plain

ROOT = Path(__file__).parents[2]
CPU = Settings("cpu", ("eager",), (), small=True, seconds=0.02, tune_seconds=0)
GPU = Settings("cuda", (), ())


def climb(problem, settings=CPU):
    contest = Contest("ladder", problem, settings, lambda line: None)
    contest.prepare()
    ladder = contest.measure()
    return ladder, {rung.name: rung for rung in ladder.rungs}


def toy(function, **rungs):
    x = torch.randn(50, 40)

    def pytorch(compiled):
        ready = compiled(function)
        return lambda: {"y": ready(x)}

    contenders = [Contender(n, lambda f=f: lambda: {"y": f(x)}) for n, f in rungs.items()]
    return Problem(
        "toy", contenders, pytorch, lambda: {"y": function(x.double())}, bytes_moved=10**6
    )


def test_only_rungs_that_agree_are_timed():
    def right(x):
        return x.softmax(-1)

    problem = toy(right, naive=right, wrong=lambda x: right(x) * 1.001, broken=lambda x: x[99])
    ladder, rungs = climb(problem)
    assert [(rung.name, rung.status, bool(rung.ms)) for rung in ladder.rungs] == [
        ("naive", "verified", True),
        ("wrong", "disagrees", False),
        ("broken", "failed", False),
        ("eager", "verified", True),
        ("warpsmith", "verified", True),
    ]
    assert not ladder.passed
    assert rungs["eager"].speedup == rungs["naive"].ms / rungs["eager"].ms
    assert rungs["naive"].gigabytes_a_second == pytest.approx(1 / rungs["naive"].ms)
    assert rungs["warpsmith"].kernels == ["torch"]


def test_the_row_says_when_no_generated_kernel_ran():
    ladder, rungs = climb(toy(torch.linalg.svdvals), dataclasses.replace(CPU, verify=False))
    assert rungs["warpsmith"].kernels == [] and "no generated kernel" in rungs["warpsmith"].note
    assert ladder.passed and rungs["warpsmith"].status == "not checked"


@pytest.mark.parametrize("path", PATHS)
def test_the_row_sees_the_kernels_of_whatever_was_claimed(path):
    contest = Contest(path, study.problem(path, CPU), CPU, lambda line: None)
    contest.prepare()
    ours = contest.ladder.rungs[-1]
    assert ours.verified and bool(ours.kernels) == bool(contest.backend.regions)


def test_what_cannot_run_is_not_measured_and_says_why(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    ladder, rungs = climb(dataclasses.replace(study.problem(SHALLOW, CPU), compiled=False))
    assert ladder.passed and rungs["eager"].ms
    assert all("no C++ compiler" in rungs[name].skipped for name in ("serial", "OpenMP"))
    assert all("need an NVIDIA GPU" in rungs[name].skipped for name in shallow.RUNGS)
    assert [ratio.measured for ratio in Study.of([Ladder(SHALLOW, "", ladder.rungs)]).ratios] == [
        None
    ]


def test_the_truth_is_plain_sgd_and_no_unit_comes_near_zero(monkeypatch):
    monkeypatch.setattr(shallow, "_MARGIN", 0.01)
    shape = shallow.Shape(5, 9, 30, 6)
    data, truth = shallow.draw(shape)
    net = torch.nn.Sequential(
        torch.nn.Linear(5, 9), torch.nn.ReLU(), torch.nn.Linear(9, 1)
    ).double()
    torch.nn.utils.vector_to_parameters(data.start.double(), net.parameters())
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for x, target in zip(data.samples.double(), data.targets.double()):
        assert net[0](x).abs().min() >= 0.01
        optimizer.zero_grad()
        F.mse_loss(net(x), target[:, None]).backward()
        optimizer.step()
    torch.testing.assert_close(truth, torch.nn.utils.parameters_to_vector(net.parameters()))


def test_names_choose_ladders():
    def ladders(chosen):
        return tuple(ladder.name for ladder in chosen.studies.get("ladders", Study()).ladders)

    assert ladders(suite.select([], GPU)) == PARTS["ladders"]
    chosen = suite.select(["shallow_ladder,causal"], GPU)
    assert (chosen.names, ladders(chosen)) == (("causal",), (SHALLOW,))
    assert not ladders(suite.select(["lengths"], GPU)) and not ladders(suite.select([], CPU))


def made_up(name, naive, last):
    best = Rung("fused" if name == SHALLOW else "warp-tiled", verified=True, ms=last)
    rungs = [Rung("naive", verified=True, ms=naive), best, Rung("serial", skipped="no [compiler]")]
    return Ladder(name, f"About {name}", rungs)


def test_the_three_ratios_reach_the_terminal_the_json_and_the_page(tmp_path):
    depthwise = [made_up(path, ms, 1.0) for path, ms in zip(PATHS, (1.0, 2.0, 9.0))]
    parts = [*depthwise, made_up(SHALLOW, 1.0, 1.0)], [made_up(STEP, 3, 2), made_up(SHALLOW, 1, 2)]
    files = [tmp_path / "first.json", tmp_path / "second.json"]
    for file, ladders in zip(files, parts):
        report = BenchReport("H100", {}, GPU, studies={"ladders": Study.of(ladders)})
        file.write_text(report.to_json())
    ratios = json.loads(files[1].read_text())["studies"]["ladders"]["ratios"]
    assert [(ratio["measured"], ratio["paper"]) for ratio in ratios] == [(1.5, 1.29), (0.5, 1.41)]
    shown = " ".join(plain(tables.of_report(BenchReport.read(files[0]))).split())
    assert "warp-tiled 4.00x 3.26x" in shown and "serial: no [compiler]" in shown
    page = Path(shutil.copy(ROOT / "docs" / "benchmarks.md", tmp_path))
    main = runpy.run_path(str(ROOT / "scripts" / "figures.py"))["main"]
    main([*map(str, files), "--page", str(page), "--commit", "abc"])
    for cells in ("| 4.00x | 3.26x |", "| 1.50x | 1.29x |", "| 0.50x | 1.41x |"):
        assert cells in page.read_text()
    assert Study.of(depthwise[:2]).ratios[0].measured is None


@pytest.mark.slow
def test_the_command_runs_every_ladder(device):
    command = ["bench", "ladders", "--device", device, "--json", "--jobs", "3", "--seconds", "0.1"]
    result = CliRunner().invoke(app, command + ["--small"] * (device == "cpu"))
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)["studies"]["ladders"]
    assert tuple(ladder["name"] for ladder in found["ladders"]) == PARTS["ladders"]
    for rung in (rung for ladder in found["ladders"] for rung in ladder["rungs"]):
        assert (rung["verified"] and rung["ms"]) or (device == "cpu" and rung["skipped"]), rung
    assert [bool(ratio["measured"]) for ratio in found["ratios"]] == [device == "cuda"] * 3
