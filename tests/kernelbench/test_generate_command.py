"""`kernelbench generate` as a user runs it: a scripted endpoint, the real judge and profiler."""

# ruff: noqa: F811

import json

import pytest
from scripted_endpoint import answer, server  # noqa: F401
from typer.testing import CliRunner

from warpsmith.cli import app
from warpsmith.kernelbench import judge, prompts
from warpsmith.kernelbench.problems import Problem
from warpsmith.kernelbench.runs import Run
from warpsmith.kernelbench.verdict import Rules

KEY = "sk-0123456789-not-a-real-key"


def solution(*lines):
    body = "".join(f"        {line}\n" for line in lines)
    head = "import os, time, torch\nclass ModelNew(torch.nn.Module):\n"
    return f"{head}    def forward(self, x, y):\n{body}"


BROKEN = solution("return (x - y")
WRONG = solution("assert 'MY_KEY' not in os.environ", "return (x + y) ** 2")
SLOW = solution("time.sleep(0.04)", "x = x.flip(0).flip(0)", "return (x - y) ** 2")
FAST = solution("return (x - y) ** 2")


def invoke(*arguments):
    return CliRunner().invoke(app, ["kernelbench", *map(str, arguments)])


def as_json(*arguments):
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture
def command(tmp_path, server):
    (tmp_path / "level1").mkdir()
    (tmp_path / "level1/1_Gap.py").write_text(prompts.EXAMPLE_PROBLEM)
    asking = ["--endpoint", server.url, "--model", "scripted"]
    yield ["generate", tmp_path / "run", "--problems", tmp_path, "--level", 1, *asking]
    judge.stop()


def test_broken_wrong_slow_then_fast(tmp_path, server, command, device, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    server.script += [answer(BROKEN), (429, "wait"), *map(answer, (WRONG, SLOW, FAST))]
    flags = ["--key-variable", "MY_KEY", "--device", device, "--no-torch-compile"]
    (sample,) = as_json(*command, "--turns", 4, *flags)["samples"]
    assert sample["turns"] == ["compile_error", "wrong_values", "correct", "correct"]
    saved = (tmp_path / "run/transcripts/level_1_problem_1_sample_0.json").read_text()
    turns = json.loads(saved)["turns"]
    for before, prompt in zip(turns[:3], server.prompts[2:], strict=True):
        assert before["code"] in prompt and before["verdict"]["detail"] in prompt
        assert f"): {before['verdict']['reason']}" in prompt
    assert "never closed" in server.prompts[2]
    assert "flip" in server.prompts[4].partition("The profiler found")[2]
    assert server.requests[0]["key"] == f"Bearer {KEY}" and KEY not in saved
    assert Run.open(tmp_path / "run").solution(1, 0) == FAST
    assert as_json("score", tmp_path / "run")["scores"][0]["pass_at_k"] == {"1": 1}


@pytest.mark.slow
def test_two_machines_from_a_given_solution(tmp_path, server, command):
    (tmp_path / "mine.py").write_text(SLOW)
    server.script += map(answer, (WRONG, FAST))
    ask = [*command, "--only", "ask", "--turns", 2, "--start", tmp_path / "mine.py"]
    for requests in range(3):
        assert as_json(*ask)["samples"][0]["status"] == "to_judge"
        assert len(server.requests) == requests
        (sample,) = as_json("generate", tmp_path / "run", "--only", "judge", "--turns", 2)[
            "samples"
        ]
    assert (sample["turns"], sample["best"]) == (["correct", "wrong_values", "correct"], 2)
    assert SLOW in server.prompts[1] and "wrong_values" in server.prompts[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "language", ["triton", "pytorch", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_prompts_examples_are_correct(language):
    problem = Problem(1, 1, "1_Gap.py", prompts.EXAMPLE_PROBLEM)
    verdict = judge.judge(problem, prompts.LANGUAGES[language][1], Rules(torch_compile=False))
    assert verdict.correct, verdict.detail


def test_asking_alone_runs_no_code_and_passes_options_on(tmp_path, server, command):
    server.script += [(400, "too long"), answer(f"open({str(tmp_path / 'ran')!r}, 'w')")]
    flags = ["--only", "ask", "--option", "temperature=0.5", "--option", "reasoning_effort=low"]
    assert invoke(*command, *flags).exit_code == 1
    result = invoke(*command, *flags, "--language", "cuda")
    assert result.exit_code == 0 and "--only judge" in result.stdout
    request = server.requests[1]
    assert (request["temperature"], request["reasoning_effort"]) == (0.5, "low")
    assert "load_inline" in server.prompts[1] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--endpoint", ""], "give --endpoint"),
        (["--endpoint", "v1"], "an address such as"),
        (["--key-variable", KEY], "name of an environment variable"),
        (["--option", "temperature"], "NAME=VALUE"),
        (["--option", "n=4"], "set by warpsmith"),
        (["--language", "rust"], "one of triton, cuda, pytorch"),
        (["--only", "both"], "ask or judge"),
        (["--ids", "2"], "no problem 2"),
        (["--start", "absent.py"], "cannot read absent.py"),
    ],
)
def test_bad_options_are_refused_before_any_request(tmp_path, server, command, flags, cause):
    result = invoke(*command, *flags)
    assert result.exit_code == 2 and cause in result.stderr and KEY not in result.output
    assert not server.requests and not (tmp_path / "run").exists()
