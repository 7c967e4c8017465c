"""Scores against figures worked out from their definitions."""

import itertools
import json
import random
import runpy
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from warpsmith.cli import app
from warpsmith.kernelbench import curve, results, score
from warpsmith.kernelbench.problems import Problem
from warpsmith.kernelbench.runs import BASELINES, RESULTS, Run, write_json
from warpsmith.kernelbench.solve import Solved
from warpsmith.kernelbench.solver import Candidate
from warpsmith.kernelbench.verdict import Rules, Stats, Verdict
from warpsmith.report.record import to_data


def right(ms=None, eager=4.0, compiled=2.0, **more):
    stats = [ms and time and Stats.of([time]) for time in (ms, eager, compiled)]
    times = dict(zip(("runtime", "eager", "torch_compile"), stats))
    return {"reason": "correct", "correct": True, **times, **more}


WRONG = {"reason": "wrong_values"}
BROKEN = {"reason": "compile_error", "compiled": False}
# Over eager 4, 2 and 1; over torch.compile 2, 1 and 0.5. Problem 6 has no solution.
SIX = {1: [right(1.0)], 2: [right(2.0)], 3: [right(4.0)], 4: [WRONG], 5: [BROKEN], 6: []}


def made(path, samples, level=1, **rules):
    run, rules = Run.open(path, level), Rules(**rules)
    problems = [Problem(level, id, f"{id}_Name.py", f"# {id}") for id in samples]
    run.add_problems(problems)
    for problem in problems:
        for sample, fields in enumerate(samples[problem.id]):
            run.save_solution(problem.id, sample, "pass")
            if fields:
                verdict = Verdict(rules.protocol, **{"device": "A GPU", **fields})
                run.save_verdict(problem, sample, "pass", rules, verdict)
    return run


def invoke(*arguments):
    return CliRunner().invoke(app, ["kernelbench", "score", *map(str, arguments)])


def scored(*arguments):
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refused(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 2, result.output
    return result.stderr


def test_fast_p_is_strict_and_a_share_of_all_problems(tmp_path):
    made(tmp_path, SIX)
    report = scored(tmp_path)
    (it,) = report["scores"]
    assert (it["protocol"], it["problems"], it["compiled"], it["correct"]) == ("strict", 6, 4, 3)
    eager, compiled = it["speed"]["eager"], it["speed"]["torch_compile"]
    assert list(eager["fast_p"]) == ["0", "0.5", "0.8", "1", "1.5", "2"]
    assert list(eager["fast_p"].values()) == [n / 6 for n in (3, 3, 3, 2, 2, 1)]
    assert list(compiled["fast_p"].values()) == [n / 6 for n in (3, 2, 2, 1, 1, 0)]
    assert (eager["geometric_mean"], compiled["geometric_mean"]) == pytest.approx((2, 1))
    assert it["reasons"] == {"correct": 3, "wrong_values": 1, "compile_error": 1, "missing": 1}
    shown = invoke(tmp_path, "--p", "1,3").stdout
    assert "Protocol: strict" in shown and "fast_3" in shown and "2.00x of 3" in shown


def test_figures_at_k_equal_a_count_of_every_draw(tmp_path):
    rng, kinds = random.Random(0), {"fast": right(1.0), "slow": right(8.0), "wrong": WRONG}
    drawn = {id: rng.choices(list(kinds), k=5 if id % 2 else 3) for id in range(1, 8)}
    made(tmp_path, {id: [kinds[name] for name in names] for id, names in drawn.items()})
    (it,) = scored(tmp_path, "--k", "1,2,3,4,5")["scores"]
    padded = [names + ["absent"] * (5 - len(names)) for names in drawn.values()]
    figures = (it["pass_at_k"], {"fast", "slow"}), (it["speed"]["eager"]["fast_1_at_k"], {"fast"})
    for k, (figure, good) in itertools.product(range(1, 6), figures):
        hits = [bool(good & set(draw)) for row in padded for draw in itertools.combinations(row, k)]
        assert figure[str(k)] == pytest.approx(sum(hits) / len(hits))
    assert it["correct"] == sum(names[0] != "wrong" for names in drawn.values())
    assert "number of samples, 5, not 6" in refused(tmp_path, "--k", "6")


def test_levels_and_shards_merge_and_defective_problems_are_shown_apart(tmp_path):
    made(tmp_path / "a", {1: [right(1.0, own_share=1.0)], 2: []})
    made(tmp_path / "b", {2: [right(0.25, defects=("always zero",), own_share=0.5)]})
    made(tmp_path / "c", {1: [right(4.0)], 2: [WRONG]}, level=2)
    report = scored(*(tmp_path / name for name in "abca"))
    rows = [
        (
            it["name"],
            it["without_defective"],
            it["problems"],
            it["speed"]["eager"]["geometric_mean"],
        )
        for it in report["scores"]
    ]
    assert rows == [
        ("level 1", False, 2, pytest.approx(8)),
        ("level 1", True, 1, pytest.approx(4)),
        ("level 2", False, 2, pytest.approx(1)),
        ("all", False, 4, pytest.approx(4)),
        ("all", True, 3, pytest.approx(2)),
    ]
    assert report["defective"] == {"1/2": ["always zero"]}
    assert report["scores"][0]["own_share"] == 0.75
    made(tmp_path / "other", {1: [WRONG]})
    assert "another result for sample 0" in refused(tmp_path / "a", tmp_path / "other")


def test_one_score_holds_one_protocol(tmp_path):
    made(tmp_path / "a", {1: [WRONG]})
    made(tmp_path / "a", {1: [right(1.0)]}, protocol="compatible")
    for flags, expected in (((), ("strict", 0)), (("--protocol", "compatible"), ("compatible", 1))):
        (it,) = scored(tmp_path / "a", *flags)["scores"]
        assert (it["protocol"], it["correct"]) == expected
    made(tmp_path / "b", {2: [WRONG]}, precision="bf16", gradients=True)
    assert "'strict, bf16, gradients'" in refused(tmp_path / "a", tmp_path / "b")
    assert "no compatible verdict" in refused(tmp_path / "b", "--protocol", "compatible")
    made(tmp_path / "b", {3: [WRONG]})
    assert "judged partly" in refused(tmp_path / "b")


def test_what_was_not_timed_or_judged_is_said(tmp_path):
    run = made(tmp_path, {1: [right()], 2: [None], 3: [{"reason": "needs_gpu"}], 4: [right()]})
    run.save_solution(4, 0, "edited since its verdict")
    report = scored(tmp_path)
    assert (report["scores"][0]["speed"], report["scores"][0]["pass_at_k"]) == ({}, {"1": 0.25})
    assert "count as failures: 3." in report["notes"][0] and "no GPU timing" in report["notes"][1]
    assert "no correct solution is timed" in refused(tmp_path, "--plot", tmp_path / "curve.svg")


def test_a_missing_peer_time_fails_that_peer_alone(tmp_path):
    made(tmp_path, {1: [right(1.0)], 2: [right(1.0, compiled=None)]})
    report = scored(tmp_path)
    assert [it["fast_p"]["1"] for it in report["scores"][0]["speed"].values()] == [1, 0.5]
    assert "no time beside torch.compile" in report["notes"][0]


def test_exported_files_give_the_same_score(tmp_path):
    made(tmp_path, SIX, protocol="compatible").export("compatible")
    expected = scored(tmp_path)["scores"]
    assert scored(tmp_path / RESULTS)["scores"] == expected
    shutil.rmtree(tmp_path / "verdicts")
    assert scored(tmp_path)["scores"] == expected


def row(correct=True, runtime=1.0, **more):
    fields = {"sample_id": 0, "compiled": True, "correctness": correct, "runtime": runtime}
    return {**fields, "metadata": {"hardware": "A GPU"}, "runtime_stats": {}, **more}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_upstream_files(tmp_path, encoding):
    found = {"1": [row()], "2": row(runtime=0.25), "3": [row(runtime=-1.0)], "4": [row(False)]}
    times = {f"{id}_Name.py": {"mean": 2, "hardware": "Another"} for id in range(1, 8)}
    failed = {"7_Name.py": {"mean": float("nan")}, "8_Name.py": None}
    baseline = tmp_path / "baseline.json"
    baseline.write_text(json.dumps({"level2": {**times, **failed}}), encoding)
    (tmp_path / RESULTS).write_text(json.dumps(found), encoding)
    assert "give --level" in refused(tmp_path)
    assert "has no 'level1'" in refused(tmp_path, "--level", 1, "--eager", baseline)
    report = scored(tmp_path, "--level", 2, "--eager", baseline)
    (it,) = report["scores"]
    assert (it["protocol"], it["problems"], it["correct"]) == ("upstream", 8, 3)
    assert it["speed"]["eager"]["speedups"] == [2, 8]
    assert it["speed"]["eager"]["fast_p"]["2"] == 1 / 8
    assert "another GPU (Another)" in report["notes"][0]
    assert "not 'strict'" in refused(tmp_path, "--level", 2, "--protocol", "strict")


def test_upstream_results_outlive_a_new_judgement(tmp_path):
    (tmp_path / RESULTS).write_text(json.dumps({"1": [row()]}))
    (tmp_path / BASELINES["eager"]).write_text('{"level1": {"1_Name.py": {"mean": 3}}}')
    for _ in range(2):
        made(tmp_path, {1: [WRONG]}).export("strict")
    (it,) = scored(tmp_path / "earlier", "--level", 1)["scores"]
    assert (it["protocol"], it["speed"]["eager"]["speedups"]) == ("upstream", [3])


def test_a_suite_widens_what_a_score_is_a_share_of(tmp_path):
    made(tmp_path / "all", SIX)
    made(tmp_path / "part", {1: [right(1.0)]})
    (it,) = scored(tmp_path / "part", "--problems", tmp_path / "all/problems")["scores"]
    assert it["speed"]["eager"]["fast_p"]["1"] == 1 / 6
    assert "not in the suite" in refused(tmp_path / "all", "--problems", tmp_path / "part/problems")


def test_the_exported_file_names_the_rules_and_the_sizes_too(tmp_path):
    made(tmp_path, {1: [right(1.0, sizes={"n": 8})]}, precision="bf16").export("strict")
    found = scored(tmp_path / "eval_results.json", "--protocol", "strict")
    assert found["protocol"] == "strict, bf16" and "shrunken" in found["notes"][0]


def test_a_baseline_file_does_not_fit_shrunken_problems(tmp_path):
    made(tmp_path, {1: [right(1.0, sizes={"n": 8})]}).export("strict")
    assert "shrunken" in scored(tmp_path)["notes"][0]
    assert "was shrunk" in refused(tmp_path, "--eager", tmp_path / BASELINES["eager"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "as JSON"),
        ("[]", "no JSON object"),
        ("{}", "no results"),
        ('{"level1": {}}', "no problem's id"),
        ('{"1": [], "1": [{}]}', "two values"),
        ('{"1": [{"sample_id": 0}]}', "lacks 'compiled'"),
        (json.dumps({"1": [row("false")]}), "correctness cannot be 'false'"),
        (json.dumps({"1": [row(runtime="1,5")]}), "runtime cannot be '1,5'"),
        (json.dumps({"1": [row(), row()]}), "sample 0 twice"),
        (json.dumps({"1": [row()], "2": [row(metadata={"protocol": "strict"})]}), "mixes"),
    ],
)
def test_bad_results_are_refused(tmp_path, text, cause):
    (tmp_path / RESULTS).write_text(text)
    assert cause in refused(tmp_path, "--level", 1)


def test_the_curve_steps_down_at_each_speedup(tmp_path):
    made(tmp_path, SIX)
    panels = curve.figure(score.score(results.read([tmp_path]))).axes
    for panel, speedups in zip(panels, ([1, 2, 4], [0.5, 1, 2]), strict=True):
        xs, ys = panel.lines[0].get_data()
        assert list(xs[:4]) == [0, *speedups] and list(ys) == [3 / 6, 2 / 6, 1 / 6, 0, 0]
    assert invoke(tmp_path, "--plot", tmp_path / "curve.svg").exit_code == 0
    assert "Protocol: strict. A GPU." in (tmp_path / "curve.svg").read_text()


def test_the_published_score_keeps_earlier_shards_and_takes_later_verdicts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(scripts := Path(__file__).parents[2] / "scripts")
    main = runpy.run_path(str(scripts / "kernelbench_figures.py"))["main"]
    page = tmp_path / "page.md"
    page.write_text("<!-- figures: kernelbench -->\n<!-- end -->")

    def publish(name, samples):
        run = made(tmp_path / name, samples)
        for id in samples:
            record = to_data(Solved(id, "Name", "", "cuda:0", [Candidate("fused", "pass")]))
            path = run.path / "solved" / run.solution_path(id, 0).with_suffix(".json").name
            write_json(path, {"format": 1, **record})
        main([str(run.path), "--commit", name, "--page", str(page)])
        return page.read_text()

    publish("old", {1: [right(1.0, defects=("zero, always",))], 2: [WRONG]})
    text = publish("new", {2: [right(4.0)], 3: [right(0.25)]})
    assert "2 problems on A GPU at commit `new`, 1 problems on A GPU at commit `old`" in text
    assert "| level 1 | 3 | 3 | 0% | 4.00 | 67% | 2.00 | 67% |" in text
    assert "| level 1, without defective | 2 | 2 | 0% | 4.00 | 50% | 2.00 | 50% |" in text
    with pytest.raises(SystemExit):
        publish("shrunk", {1: [right(0.1, sizes={"n": 1})]})
    assert page.read_text() == text
