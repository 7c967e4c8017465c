"""`kernelbench solve` as a user runs it, with the real judge."""

# ruff: noqa: F811

import json

import pytest
import torch
from judged_programs import LAYER, NORM, problem
from scripted_endpoint import answer, server  # noqa: F401
from typer.testing import CliRunner

from warpsmith.cli import app
from warpsmith.kernelbench import judge, sharing, solver

SMOOTH = problem("return torch.tanh(x).softmax(1)")
BLOCK = problem("return self.norm(self.fc(x)).relu() + x", f"{LAYER}\n{NORM}")


def call(*words):
    return CliRunner().invoke(app, ["kernelbench", *map(str, words)])


def solved(result, code=0):
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)["problems"]


@pytest.fixture
def solve(tmp_path):
    def run(problems, *flags):
        (tmp_path / "level1").mkdir(exist_ok=True)
        for number, code in enumerate(problems, 1):
            (tmp_path / f"level1/{number}_Small.py").write_text(code)
        return call("solve", tmp_path / "run", "--problems", tmp_path, "--level", 1, *flags)

    yield run
    judge.stop()


def test_solutions_are_judged_scored_and_improved_on(solve, tmp_path, device, server):
    flags = ["--device", device, "--no-torch-compile", "--timed-calls", 2]
    first = solve([SMOOTH.code, BLOCK.code], "--judge", "--json", "--jobs", 2, *flags)
    for row in solved(first):
        assert row["verdict"] == "correct" and not any(plan["failure"] for plan in row["plans"])
        assert all((plan["ms"] is None) == (device == "cpu") for plan in row["plans"])
        assert row["chosen"] == row["plans"][0]["name"]
        assert row["chosen"] == "fused" or device == "cuda"
    assert "0 of 2 solutions" in first.stderr, "each is judged as soon as it is compiled"
    second = call("solve", tmp_path / "run", "--judge", *flags)
    assert "0 of 2 problems to compile" in second.stderr and "0 of 2 solutions" in second.stderr
    assert second.exit_code == 0 and "2_Small.py" in second.stdout
    results = json.loads((tmp_path / "run/eval_results.json").read_text())
    assert [results[number][0]["correctness"] for number in "12"] == [True, True]
    server.script.append(answer("class ModelNew(Model): ..."))
    asking = ["--endpoint", server.url, "--model", "scripted", "--turns", 1, "--no-profile"]
    where = ["--problems", tmp_path, "--level", 1, "--ids", 1, "--start", tmp_path / "run"]
    assert call("generate", tmp_path / "next", *where, *asking, *flags).exit_code == 0
    ours = (tmp_path / "run/level_1_problem_1_sample_0_kernel.py").read_text()
    assert ours.strip() in server.prompts[0]


def test_a_rejected_plan_gives_way_and_is_reported(solve, tmp_path):
    flags = ["--device", "cpu", "--emitter", "triton"]
    assert solve([SMOOTH.code], *flags).exit_code == 0
    (record,), (solution,) = ((tmp_path / "run").glob(x) for x in ("solved/*", "*_kernel.py"))
    for path in (record, solution):
        assert "libdevice.tanh" in path.read_text()
        path.write_text(path.read_text().replace("libdevice.tanh", "libdevice.sin"))
    (row,) = solved(call("solve", tmp_path / "run", "--judge", "--json", *flags))
    assert (row["chosen"], row["verdict"]) == ("pytorch", "correct")
    assert "rejected as wrong_values" in row["plans"][0]["failure"]
    assert "triton" not in solution.read_text()


def test_a_plan_that_ran_out_of_time_is_tried_again_with_more(solve, tmp_path):
    flags = ["--device", "cpu", "--judge", "--json"]
    (row,) = json.loads(solve([SMOOTH.code], "--timeout", 0.001, *flags).stdout)["problems"]
    assert row["chosen"] == "pytorch" and "rejected as timeout" in row["plans"][0]["failure"]
    second = call("solve", tmp_path / "run", *flags)
    assert [(row["chosen"], row["verdict"]) for row in solved(second)] == [("fused", "correct")]
    assert "0 of 1 problems to compile" in second.stderr


def test_a_solution_outlives_a_failed_compile_and_a_gpus_plans_a_cpu(solve, tmp_path):
    assert solve([SMOOTH.code], "--device", "cpu").exit_code == 0
    files = [*(tmp_path / "run").glob("solved/*"), *(tmp_path / "run").glob("*_kernel.py")]
    before, again = [path.read_text() for path in files], ("solve", tmp_path / "run", "--device")
    failed = call(*again, "cpu", "--budget", 1e-9)
    assert failed.exit_code == 1 and "keeps its old solution" in failed.stderr
    assert [path.read_text() for path in files] == before
    assert "without --again" in call(*again, "cpu", "--again", "--time-limit", 0.001).stderr
    assert "1 of 1 problems to compile" in call(*again, "cpu").stderr
    files[0].write_text(before[0].replace('"device": "cpu"', '"device": "cuda:0"'))
    assert "0 of 1 problems to compile" in call(*again, "cpu", "--again").stderr
    assert call(*again, "cpu", "--judge", "--timeout", 0.001).exit_code == 1
    assert files[1].read_text() == before[1]


def test_kernels_are_not_given_up_for_pytorch_when_they_fail_to_compile(
    solve, tmp_path, monkeypatch
):
    def failing(*arguments, real=judge.compile_plans):
        answer = real(*arguments)
        answer["candidates"][0].update(source="", failure="no room")
        return answer

    assert solve([SMOOTH.code], "--device", "cpu").exit_code == 0
    with monkeypatch.context() as patch:
        patch.setattr(judge, "compile_plans", failing)
        (row,) = solved(solve([], "--device", "cpu", "--again", "--json"), 1)
    assert row["failure"] == "no room"
    assert "triton" in (tmp_path / "run/level_1_problem_1_sample_0_kernel.py").read_text()


def test_kernels_are_not_given_up_for_pytorch_when_the_model_no_longer_traces(solve, tmp_path):
    flag = tmp_path / "upgraded"
    body = "if BREAKS:\n    torch._dynamo.graph_break()\nreturn torch.tanh(x).softmax(1)"
    code = f"import os\nBREAKS = os.path.exists({str(flag)!r})\n{problem(body).code}"
    assert solve([code], "--device", "cpu").exit_code == 0
    flag.touch()
    failed = solve([], "--device", "cpu", "--again")
    assert failed.exit_code == 1 and "keeps its old solution" in failed.stderr
    assert "triton" in (tmp_path / "run/level_1_problem_1_sample_0_kernel.py").read_text()


def test_a_broken_problem_stops_no_other_and_no_edit_is_lost(solve, tmp_path):
    broken, crashing = "class Model(:", "import os\nos._exit(7)"
    rows = solved(solve([broken, crashing, SMOOTH.code], "--device", "cpu", "--json"), 1)
    assert "SyntaxError" in rows[0]["failure"] and "code 7" in rows[1]["failure"]
    assert (rows[2]["chosen"], rows[2]["verdict"]) == ("fused", None)
    (solution,) = (tmp_path / "run").glob("*_kernel.py")
    solution.write_bytes(b"\xef\xbb\xbf" + solution.read_bytes().replace(b"\n", b"\r\n"))
    again = "solve", tmp_path / "run", "--ids", 3, "--device", "cpu"
    assert call(*again).exit_code == 0
    solution.write_text(mine := solution.read_text() + "# mine\n")
    refused = call(*again, "--again")
    assert refused.exit_code == 2 and "another --sample" in refused.stderr
    assert solution.read_text() == mine


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--target", "h1000"], "unknown target"),
        (["--target", "cpu"], "name a GPU"),
        (["--emitter", "gluon"], "emitter='gluon' is unknown"),
        (["--tune-seconds", -1], "0 or more"),
        (["--time-limit", 0], "above 0"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(solve, tmp_path, flags, words):
    result = solve([SMOOTH.code], *flags)
    assert result.exit_code == 2 and words in result.stderr and not (tmp_path / "run").exists()


def test_a_plan_that_fails_leaves_the_race_to_the_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    head = f"{SMOOTH.code}\nclass ModelNew(Model):\n    def forward(self, x):\n        return "
    texts = {"fails": f"{head}1 / 0", "runs": f"{head}x.exp()", "unloadable": "1 / 0"}
    entries = [solver.Candidate(name, text) for name, text in texts.items()]
    cpu = torch.device("cpu")
    gpu = sharing.Gpu(cpu, lambda waiting: None)
    fails, runs, unloadable = solver.race(SMOOTH.code, torch.float32, cpu, entries, gpu)
    assert all(it.ms is None and "ZeroDivisionError" in it.failure for it in (fails, unloadable))
    assert runs.ms and not runs.failure


def test_a_time_limit_leaves_the_rest_for_the_next_command(solve, tmp_path):
    flag = tmp_path / "go"
    waiting = f"import os, time\nwhile not os.path.exists({str(flag)!r}):\n    time.sleep(0.1)\n"
    flags = ["--device", "cpu", "--json"]
    first = solve([waiting + SMOOTH.code], "--time-limit", 0.5, *flags)
    assert solved(first, 1) == [] and "time limit" in first.stderr
    flag.touch()
    assert [row["chosen"] for row in solved(call("solve", tmp_path / "run", *flags))] == ["fused"]
