"""The loop against a scripted endpoint, with a judge that reads its verdict off the code."""

# ruff: noqa: F811

import shutil
import threading

import pytest
from scripted_endpoint import answer, completion, server  # noqa: F401

from warpsmith.base.errors import InputError
from warpsmith.kernelbench import generate, prompts, transcript
from warpsmith.kernelbench.endpoint import Endpoint
from warpsmith.kernelbench.problems import Problem
from warpsmith.kernelbench.runs import Run
from warpsmith.kernelbench.transcript import Profile
from warpsmith.kernelbench.verdict import Rules, Stats, Verdict

PROBLEMS = [Problem(1, id, f"{id}_Name.py", f"class Model: number = {id}\n") for id in (1, 2)]
KEY = "sk-0123456789-not-a-real-key"


class Judge:
    """`ms = 3` is correct and takes 3 ms. Any other code is its own reason."""

    def __init__(self, on_gpu=True):
        self.seen, self.device = [], "A GPU" if on_gpu else "cpu"
        self.judging = generate.Judging(on_gpu, self, self.profile)

    def __call__(self, problem, code, rules):
        self.seen.append(code := code.strip())
        if code.startswith("ms = "):
            times = Stats.of([float(code[5:])]), Stats.of([4.0])
            times = times if self.judging.on_gpu else ()
            return Verdict(rules.protocol, "correct", "", True, True, self.device, *times)
        reason = code or "compile_error"
        compiled = reason != "compile_error"
        return Verdict(rules.protocol, reason, f"all about {reason}", compiled, device=self.device)

    def profile(self, problem, code, rules):
        return Profile((f"a finding on {code.strip()}",), float(code[5:]))


def go(path, server, judge=None, problems=1, start=None, endpoint=None, **plan):
    """`judge=False` only asks, and `server=None` only judges."""
    run = Run.open(path, 1)
    model = server and Endpoint(server.url, "scripted", **{"retries": 0, **(endpoint or {})})
    judging = None if judge is False else (judge or Judge()).judging
    plan = generate.Plan(**plan)
    return run, generate.generate(run, PROBLEMS[:problems], plan, model, judging, start)


def script(server, *codes):
    server.script += map(answer, codes)


def statuses(report):
    return [it.status for it in report.samples]


def test_a_turn_that_timed_out_is_judged_again_under_another_limit(tmp_path, server):
    script(server, "timeout", "wrong_values")
    go(tmp_path, server, turns=2)
    go(tmp_path, None, same := Judge(), turns=2)
    go(tmp_path, None, longer := Judge(), turns=2, rules=Rules(timeout=9999))
    assert (same.seen, longer.seen) == ([], ["timeout"])


def test_what_eval_has_since_found_correct_is_not_replaced_by_a_wrong_turn(tmp_path, server):
    script(server, "crash", "wrong_values")
    run, _ = go(tmp_path, server, turns=1)
    code, right = run.solution(1, 0), Judge()(None, "ms = 1", Rules())
    run.save_verdict(PROBLEMS[0], 0, code, Rules(), right)
    judge = Judge()
    judge.judging = generate.Judging(True, judge, None)
    go(tmp_path, server, judge, turns=2)
    assert (run.solution(1, 0), run.verdicts("strict")) == (code, {(1, 0): right})


def test_each_prompt_carries_the_last_verdict_and_the_best_is_kept(tmp_path, server):
    script(server, "compile_error", "wrong_values", "ms = 8", "ms = 1", "ms = 2", "crash")
    run, report = go(tmp_path, server, turns=6)
    first, *later = server.prompts
    assert "number = 1" in first and "verdict" not in first
    carried = [
        ["all about compile_error", "Fix it."],
        ["all about wrong_values", "1. compile_error"],
        ["8.00 ms, 0.50x the speed of eager", "a finding on ms = 8", "make it faster"],
        ["1.00 ms, 4.00x the speed of eager", "a finding on ms = 1"],
        ["so far:\n```python\nms = 1\n", "last attempt:\n```python\nms = 2\n", "finding on ms = 2"],
    ]
    for prompt, parts in zip(later, carried, strict=True):
        assert all(part in prompt for part in ["number = 1", *parts]), prompt
    assert "all about" not in later[-1]
    assert run.solution(1, 0) == "ms = 1\n" and run.verdicts("strict")[1, 0].speedup == 4
    assert (report.samples[0].best, report.tokens, statuses(report)) == (3, 6600, ["done"])
    saved = transcript.read(transcript.path(run, 1, 0)).turns
    assert [turn.prompt for turn in saved] == [it["messages"] for it in server.requests]


def test_samples_are_separate_and_asked_for_together(tmp_path, server):
    both = threading.Barrier(2, timeout=20)
    server.script += [lambda n=n: (both.wait(), answer(f"ms = {n}"))[1] for n in range(1, 5)]
    run, report = go(tmp_path, server, problems=2, samples=2, turns=1, parallel=2)
    assert run.solutions() == [(1, 0), (1, 1), (2, 0), (2, 1)] and report.stopped is None
    assert sorted(it.runtime.mean for it in run.verdicts("strict").values()) == [1, 2, 3, 4]
    assert not any("verdict" in prompt for prompt in server.prompts)


def test_an_interrupted_run_pays_for_no_reply_twice(tmp_path, server):
    class Dying(Judge):
        def __call__(self, problem, code, rules):
            if "ms" in code:
                raise KeyboardInterrupt
            return super().__call__(problem, code, rules)

    script(server, "wrong_values", "ms = 2", "ms = 1")
    with pytest.raises(KeyboardInterrupt):
        go(tmp_path, server, Dying())
    for expected in (["ms = 2", "ms = 1"], []):
        run, report = go(tmp_path, server, judge := Judge())
        assert (judge.seen, len(server.requests), report.tokens) == (expected, 3, 3300)
    run.solution_path(1, 0).unlink()  # as after a kill between the transcript and this file
    go(tmp_path, server)
    assert run.verdicts("strict")[1, 0].runtime.mean == 1


def test_asking_and_judging_take_turns_on_two_machines(tmp_path, server):
    here, there, rules = tmp_path / "here", tmp_path / "there", Rules(precision="bf16")
    script(server, "wrong_values", "ms = 1", "ms = 2")
    for turn, after in enumerate(("to_ask", "to_ask", "done"), 1):
        assert statuses(go(here, server, False)[1]) == ["to_judge"]
        assert len(server.requests) == turn
        shutil.copytree(here, there, dirs_exist_ok=True)
        run, report = go(there, None, rules=rules)
        assert statuses(report) == [after]
        shutil.copytree(there, here, dirs_exist_ok=True)
    assert "all about wrong_values" in server.prompts[1] and "bfloat16" in server.prompts[1]
    assert "a finding on ms = 1" in server.prompts[2] and run.solution(1, 0) == "ms = 1\n"


def test_a_verdict_from_eval_is_taken_up_and_never_overwritten(tmp_path, server):
    script(server, "wrong_values", "ms = 1")
    run, _ = go(tmp_path, server, False, turns=2)

    def evaluate(like):
        verdict = Judge()(PROBLEMS[0], like, Rules())
        run.save_verdict(PROBLEMS[0], 0, run.solution(1, 0), Rules(), verdict)

    evaluate("wrong_values")
    go(tmp_path, server, False, turns=2)
    assert "all about wrong_values" in server.prompts[1] and run.solution(1, 0) == "ms = 1\n"
    assert (tmp_path / "eval_results.json").read_text() == "{}\n"  # that verdict is out of date
    for timed in (1, 1.5):
        evaluate(f"ms = {timed}")
        _, report = go(tmp_path, server, judge := Judge(), turns=2)
        assert (statuses(report), judge.seen) == (["done"], [])
        assert run.verdicts("strict")[1, 0].runtime.mean == timed


def test_verdicts_on_different_terms_are_never_compared(tmp_path, server):
    script(server, "ms = 2", "ms = 1", "ms = 3")
    run, report = go(tmp_path, server, Judge(on_gpu=False))
    assert report.samples[0].best == 1 and "no GPU timing" in report.samples[0].summary
    go(tmp_path, None, judge := Judge())
    assert len(judge.seen) == 3 and run.verdicts("strict")[1, 0].speedup == 4
    with pytest.raises(InputError, match="judged on a GPU"):
        go(tmp_path, server, Judge(on_gpu=False))
    with pytest.raises(InputError, match="judged as 'strict', not 'compatible'"):
        go(tmp_path, server, rules=Rules("compatible"))


@pytest.mark.parametrize(("why", "status"), [("needs_gpu", "to_judge"), ("bad_problem",) * 2])
def test_no_tokens_go_to_what_is_not_the_solutions_fault(tmp_path, server, why, status):
    script(server, why)
    _, report = go(tmp_path, server)
    assert (statuses(report), len(server.requests)) == ([status], 1)
    assert report.samples[0].error == f"all about {why}"


def test_a_given_solution_is_judged_first_and_kept_unless_beaten(tmp_path, server):
    given = Run.open(tmp_path / "given", 1)
    given.save_solution(1, 3, "ms = 2")
    start = generate.starts(given.path, 1, PROBLEMS, 1)
    assert start == {(1, 0): "ms = 2"}
    Run.open(tmp_path / "run", 1).save_solution(2, 0, "ms = 5")
    script(server, "ms = 3", "ms = 3")
    for _ in range(2):
        run, report = go(tmp_path / "run", server, problems=2, start=start, turns=1)
    assert (
        "start from:\n```python\nms = 2\n" in server.prompts[0] and "5.00 ms" in server.prompts[1]
    )
    assert [run.solution(id, 0).strip() for id in (1, 2)] == ["ms = 2", "ms = 3"]
    assert [len(it.turns) for it in report.samples] == [2, 2]
    assert transcript.read(transcript.path(run, 2, 0)).turns[0].code == "ms = 5"
    with pytest.raises(InputError, match="needs one problem"):
        generate.starts(given.solution_path(1, 3), 1, PROBLEMS, 1)


def test_empty_cut_off_and_repeated_replies(tmp_path, server):
    server.script += [answer("ms = 2"), completion(None, finish="length"), answer("ms = 2")]
    run, _ = go(tmp_path, server, judge := Judge())
    assert "held no code" in server.prompts[2] and "cut off" in server.prompts[2]
    assert judge.seen == ["ms = 2", ""] and run.solution(1, 0) == "ms = 2\n"


def test_the_budget_is_spread_over_problems_and_counts_earlier_runs(tmp_path, server):
    server.script += [answer("crash", usage=(500, 4500))] * 4
    for _ in range(2):
        _, report = go(tmp_path, server, problems=2, turns=2, token_budget=10_500)
        assert [len(it.turns) for it in report.samples] == [1, 1]
        assert statuses(report) == ["out_of_tokens"] * 2
    assert server.requests[0]["max_tokens"] == 8192 and server.requests[1]["max_tokens"] <= 5000
    assert (
        statuses(go(tmp_path, server, problems=2, turns=2, token_budget=21_000)[1]) == ["done"] * 2
    )


def test_requests_in_flight_share_the_budget(tmp_path, server):
    server.script += [answer("crash", usage=(400, 1000))] * 8
    limits = {"token_budget": 5000, "endpoint": {"max_tokens": 1000}}
    _, report = go(tmp_path, server, samples=8, turns=1, parallel=8, **limits)
    assert [it["max_tokens"] for it in server.requests[:3]] == [1000] * 3
    assert 4200 <= report.tokens <= 5000 and statuses(report).count("out_of_tokens") >= 4


def test_tokens_are_estimated_where_the_endpoint_does_not_count(tmp_path, server):
    server.script.append(answer("crash", usage=None))
    run, report = go(tmp_path, server, turns=1)
    assert transcript.read(transcript.path(run, 1, 0)).replies[0].estimated
    assert len(server.prompts[0]) / 4 < report.tokens < len(server.prompts[0])


def test_rate_limits_are_retried_and_then_stop_the_run(tmp_path, server):
    server.script += [(429, "slow down"), (503, "busy"), answer("ms = 1"), *[(429, "quota")] * 3]
    run, report = go(tmp_path, server, problems=2, endpoint={"retries": 2})
    assert "429: quota" in str(report.stopped) and len(server.requests) == 6
    assert run.verdicts("strict")[1, 0].correct and statuses(report) == ["to_ask"] * 2


def test_a_refused_request_stops_its_sample_alone(tmp_path, server):
    server.script += [(400, "too long"), (400, "use max_completion_tokens"), answer("ms = 1")]
    _, report = go(tmp_path, server, problems=2, turns=1, endpoint={"options": {"top_k": 5}})
    assert statuses(report) == ["refused", "done"] and "too long" in report.samples[0].error
    last = server.requests[-1]
    assert (last["max_completion_tokens"], last["top_k"]) == (8192, 5) and "max_tokens" not in last


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (None, "no answer from"),
        ((200, "<html>"), "not answer with a chat completion"),
        ((200, {"choices": []}), "not answer with a chat completion"),
        ((404, "unknown model"), "check --model"),
        ((401, "who?"), "no key is set"),
    ],
)
def test_a_broken_endpoint_is_named_once(tmp_path, server, step, cause):
    server.script.append(step)
    _, report = go(tmp_path, server, problems=2)
    assert cause in str(report.stopped) and len(server.requests) == 1


def test_the_key_is_sent_and_never_kept(tmp_path, server):
    server.script += [completion(f"{KEY}\n```\nms = 1\n```"), (401, f"{KEY} is wrong")]
    task = prompts.Task(hint=f"pasted by mistake: {KEY}")
    _, report = go(tmp_path, server, endpoint={"key": KEY}, task=task)
    assert server.requests[0]["key"] == f"Bearer {KEY}" and "[key] is wrong" in str(report.stopped)
    kept = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert "mistake: [key]" in kept and KEY not in kept + report.to_json()
    for url in (server.url.replace("//", f"//me:{KEY}@"), f"{server.url}?key={KEY}", KEY):
        with pytest.raises(InputError) as error:
            Endpoint(url, "scripted")
        assert KEY not in str(error.value)


def test_two_runs_cannot_share_a_folder(tmp_path, server):
    class Nested(Judge):
        def __call__(self, *_):
            go(tmp_path, server)

    script(server, "ms = 1")
    with pytest.raises(InputError, match="is at work in"):
        go(tmp_path, server, Nested())


CODE = "import torch\n\nclass ModelNew:\n    pass\n"


@pytest.mark.parametrize(
    "reply",
    [
        CODE,
        f"```\n{CODE}```",
        f"Look: ```python\n{CODE}```\nUse it:\n```python\nm = ModelNew()\n```",
        f"```Python \n{CODE}```".replace("\n", "\r\n"),
        f"```python\nclass ModelNew: draft\n```\nBetter:\n```py\n{CODE}```\n```sh\nls\n```",
        f"<think>\n```python\nclass ModelNew: draft\n</think>\n```python\n{CODE}",
        f"```python\n{CODE.rstrip()}```",
        f"````python\n{CODE}````",
        f'```python title="new.py"\n{CODE}```\nDone.',
        "1. Do this:\n" + "".join(f"   {line}\n" for line in f"```python\n{CODE}```".splitlines()),
    ],
)
def test_code_is_found_in_a_reply(reply):
    assert prompts.extract(reply) == CODE


def test_backticks_in_code_stay_and_prose_is_no_code():
    code = f'{CODE}NOTE = "```"\n'
    assert prompts.extract(f"```python\n{code}```") == code
    assert prompts.extract("I would write a class ModelNew.") == ""
