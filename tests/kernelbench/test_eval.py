"""`warpsmith judge` and `kernelbench eval`: files in KernelBench's form, and runs that resume."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import types

import pytest
from judged_programs import RELU, TANH, problem, solution
from typer.testing import CliRunner

from warpsmith.base import settings
from warpsmith.base.errors import InputError
from warpsmith.cli import app
from warpsmith.kernelbench import problems
from warpsmith.kernelbench.evaluate import evaluate
from warpsmith.kernelbench.judge import build, judge
from warpsmith.kernelbench.runs import Run
from warpsmith.kernelbench.verdict import Rules, Stats, Verdict

CPU = Rules(device="cpu")
RIGHT, WRONG = solution("return x.tanh()"), solution("return x.sin()")


def call(*words):
    return CliRunner().invoke(app, [str(word) for word in words])


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "checkout" / "KernelBench" / "level1"
    folder.mkdir(parents=True)
    for number in (1, 2, 10):
        (folder / f"{number}_Small.py").write_text(TANH.code)
    return tmp_path / "checkout"


@pytest.fixture
def run(tmp_path, source):
    run = Run.open(tmp_path / "run", 1)
    run.add_problems(problems.load(source, 1))
    return run


def logged(path, forward="return x.tanh()"):
    """A solution that leaves a mark each time that it is loaded."""
    return solution(forward, top=f"open({str(path)!r}, 'a').write('x')")


def test_judge_command(tmp_path):
    files = {"p.py": TANH.code, "right.py": RIGHT, "wrong.py": WRONG, "broken.py": "1 / 0"}
    for name, code in files.items():
        (tmp_path / name).write_text(code)

    def judged(problem, solution, *flags):
        return call("judge", tmp_path / problem, tmp_path / solution, "--device", "cpu", *flags)

    right = judged("p.py", "right.py")
    assert right.exit_code == 0
    assert "correct (strict protocol" in right.stdout and "no GPU timing" in right.stdout
    wrong = judged("p.py", "wrong.py", "--json")
    record = json.loads(wrong.stdout)
    assert (wrong.exit_code, record["correct"], record["reason"]) == (1, False, "wrong_values")
    for result, words in (
        (judged("p.py", "absent.py"), "cannot read"),
        (judged("broken.py", "right.py"), "ZeroDivisionError"),
        (judged("right.py", "p.py"), "does not define Model"),
    ):
        assert result.exit_code == 2 and words in result.output


def test_eval_writes_kernelbenchs_results_for_a_folder_of_its_own(tmp_path, source):
    folder = tmp_path / "theirs"
    folder.mkdir()
    for (number, sample), code in {(10, 0): RIGHT, (2, 0): "def (", (2, 1): WRONG}.items():
        (folder / f"level_1_problem_{number}_sample_{sample}_kernel.py").write_text(code)
    flags = "kernelbench", "eval", folder, "--device", "cpu", "--jobs", 1
    assert "--problems" in call(*flags).output
    result = call(*flags, "--problems", source, "--protocol", "compatible")
    assert result.exit_code == 0 and "compatible protocol" in result.stdout
    results = json.loads((folder / "eval_results.json").read_text())
    assert {
        number: [(e["sample_id"], e["compiled"], e["correctness"]) for e in entries]
        for number, entries in results.items()
    } == {"2": [(0, False, False), (1, True, False)], "10": [(0, True, True)]}
    entry = results["10"][0]
    assert (entry["runtime"], entry["runtime_stats"]) == (-1, {})
    assert entry["metadata"]["protocol"] == "compatible"
    assert entry["metadata"]["correctness_trials"] == "(5 / 5)"
    assert "SyntaxError" in results["2"][0]["metadata"]["compilation_error"]


def test_only_what_changed_is_judged_again(run, tmp_path):
    marks = tmp_path / "marks"
    run.save_solution(1, 0, logged(marks))
    for rules, count in ((CPU, 1), (Rules(device="cpu", timeout=99), 1), (CPU, 1)):
        assert evaluate(run, rules, jobs=1)[1, 0].correct
        assert len(marks.read_text()) == count
    evaluate(run, Rules(device="cpu", gradients=True), jobs=1)
    assert len(marks.read_text()) == 2
    run.save_solution(1, 0, WRONG)
    assert run.verdicts("strict") == {}
    assert not evaluate(run, CPU, jobs=1)[1, 0].correct


@pytest.mark.slow
def test_a_time_limit_ends_the_run_cleanly_and_a_later_one_resumes(run, tmp_path):
    run.save_solution(1, 0, RIGHT)
    evaluate(run, CPU)
    slow = tmp_path / "slow"
    slow.touch()
    top = f"import os, time\ntime.sleep(300 * os.path.exists({str(slow)!r}))"
    run.save_solution(2, 0, solution("return x.tanh()", top=top))
    flags = "kernelbench", "eval", run.path, "--device", "cpu", "--time-limit"
    result = call(*flags, 0.5)
    assert result.exit_code == 0 and "no verdict yet: 1." in result.stdout
    assert list(json.loads((run.path / "eval_results.json").read_text())) == ["1"]
    assert call(*flags, 0).exit_code == 2
    slow.unlink()
    assert [found.correct for found in evaluate(run, CPU, seconds=200).values()] == [True, True]


def test_again_discards_at_once_so_that_a_cut_run_resumes(run):
    stale, said = Verdict("strict", "wrong_values"), []
    for task in run.problems():
        run.save_solution(task.id, 0, RIGHT)
        run.save_verdict(task, 0, RIGHT, CPU, stale)
    assert evaluate(run, CPU, [1, 2], again=True, progress=said.append, seconds=0.001) == {}
    assert "without --again" in said[-1]
    assert [found.correct for found in evaluate(run, CPU).values()] == [True, True, False]


def test_a_gpus_times_are_exported_and_outlive_a_run_on_a_cpu(run):
    run.save_solution(2, 0, RIGHT)
    times = {"runtime": Stats.of([1.0, 1.46912]), "eager": Stats.of([3.0, 5.0])}
    timed = Verdict("strict", "correct", correct=True, device="GPU", **times)
    run.save_verdict(run.problems()[1], 0, RIGHT, Rules(), timed)
    assert evaluate(run, CPU) == evaluate(run, CPU, again=True) == {(2, 0): timed}
    run.save_verdict(run.problems()[1], 0, RIGHT, CPU, Verdict("strict", "correct", correct=True))
    assert run.verdicts("strict") == {(2, 0): timed}
    assert json.loads((run.path / "eval_results.json").read_text())["2"][0]["runtime"] == 1.23
    stats = {"mean": 4, "std": 1, "min": 3, "max": 5, "num_trials": 2, "hardware": "GPU"}
    baseline = json.loads((run.path / "baseline_time_torch.json").read_text())
    assert baseline == {"level1": {"2_Small.py": stats}}
    later = Verdict("strict", "bad_problem", device="GPU")
    run.save_verdict(run.problems()[1], 0, RIGHT, Rules(), later)
    assert run.verdicts("strict") == {(2, 0): later}


def test_shards_merge_by_copying(run, tmp_path):
    run.save_solution(1, 0, RIGHT)
    run.save_solution(2, 0, WRONG)
    other = Run.open(shutil.copytree(run.path, tmp_path / "other"))
    assert list(evaluate(run, CPU, ids=[1])) == [(1, 0)]
    evaluate(other, CPU, ids=[2])
    shutil.copytree(other.path, run.path, dirs_exist_ok=True)
    assert [verdict.correct for verdict in run.verdicts("strict").values()] == [True, False]


def test_bad_folders_and_choices_are_refused(run, source, tmp_path):
    for attempt, words in (
        (lambda: Run.open(tmp_path / "absent"), "not a run folder"),
        (lambda: Run.open(run.path, 2), "holds level 1"),
        (lambda: run.add_problems([problem("return x")]), "differs"),
        (lambda: problems.load(source, 3), "no problems of level 3"),
        (lambda: problems.load(source, 1, [7]), "no problem 7"),
        (lambda: problems.parse_ids("3-1"), "1,4-6"),
        (lambda: evaluate(run, CPU), "no solutions"),
    ):
        with pytest.raises(InputError, match=words):
            attempt()
    (run.path / "run.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="format 99"):
        Run.open(run.path)


def test_problems_from_a_data_set(monkeypatch):
    rows = {"level_2": [{"problem_id": n, "name": f"{n}_A", "code": f"# {n}"} for n in (10, 9)]}
    fake = types.SimpleNamespace(load_dataset=lambda name, split: rows[split])
    monkeypatch.setitem(sys.modules, "datasets", fake)
    assert problems.load("hf:some/set", 2) == [
        problems.Problem(2, 9, "9_A.py", "# 9"),
        problems.Problem(2, 10, "10_A.py", "# 10"),
    ]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes_and_leaves_no_process(run, tmp_path, how):
    marks, pid = tmp_path / "marks", tmp_path / "pid"
    hang_once = f"""
    import os, time
    if not os.path.exists({str(pid)!r}):
        open({str(pid)!r}, "w").write(str(os.getpid()))
        time.sleep(300)
    return x.tanh()
    """
    run.save_solution(1, 0, logged(marks))
    run.save_solution(2, 0, solution(hang_once))
    words = "-m", "warpsmith.cli", "kernelbench", "eval", run.path, "--device=cpu", "--jobs=1"
    with subprocess.Popen(
        [sys.executable, *words], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as first:
        try:
            until(lambda: pid.exists() and pid.read_text() and run.verdicts("strict"))
            first.send_signal(how)
            first.wait(30)
        finally:
            first.kill()

    def gone():
        try:
            with open(f"/proc/{pid.read_text()}/stat") as stat:
                return ") Z " in stat.read()
        except OSError:
            return True

    until(gone, 20)
    assert list(run.verdicts("strict")) == [(1, 0)]
    assert [verdict.correct for verdict in evaluate(run, CPU, jobs=2).values()] == [True, True]
    assert marks.read_text() == "x"


@pytest.fixture
def ray_address(tmp_path, monkeypatch):
    """Two nodes that keep to loopback. Without this file, Ray asks which cloud it is in."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "")  # or it reports that reporting is off
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    assert ray.util.get_node_ip_address() == "127.0.0.1"
    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
        yield cluster.address
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.mark.slow
def test_a_local_ray_cluster(run, ray_address):
    for number, code in ((1, RIGHT), (2, WRONG), (10, solution("import os\nos.abort()"))):
        run.save_solution(number, 0, code)
    verdicts = evaluate(run, CPU, ray=ray_address)
    assert [found.reason for found in verdicts.values()] == ["correct", "wrong_values", "crash"]
    with pytest.raises(InputError, match="has no GPU"):
        evaluate(run, Rules(device="cuda"), ray=ray_address)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ninja") or not shutil.which("c++"), reason="needs a compiler")
def test_an_extension_is_built_once_and_a_killed_build_does_not_block_it():
    top = '''
    from torch.utils.cpp_extension import load_inline
    import ctypes
    source = """extern "C" void relu(const float* x, float* y, long n) {
        for (long at = 0; at < n; ++at) y[at] = x[at] > 0 ? x[at] : 0;
    }"""
    path = load_inline("relu", source, is_python_module=False, no_implicit_headers=True)
    relu = ctypes.CDLL(path).relu
    '''
    forward = """
    y = torch.empty_like(x)
    relu(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), ctypes.c_long(x.numel()))
    return y
    """
    code = solution(forward, top=top)
    build(RELU, code, CPU)
    (library,) = settings.cache_dir().glob("solutions/*/extensions/relu/relu.so")
    built = os.stat(library).st_mtime_ns
    (library.parent / "lock").touch()
    found = judge(RELU, code, Rules(device="cpu", timeout=60))
    assert found.correct, found.detail
    assert os.stat(library).st_mtime_ns == built
    broken = judge(RELU, code.replace("long at", "lung at"), CPU)
    assert broken.reason == "compile_error" and "lung" in broken.detail
    assert "-isystem" not in broken.detail and "\nmain.cpp:" in broken.detail
