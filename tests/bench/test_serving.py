"""The serving study: its arithmetic on known times, and one real run on a toy model."""

import collections
import copy
import dataclasses
import json
import math
import os
import runpy
import shutil
import threading
import types
from array import array
from concurrent import futures
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from warpsmith.analysis import cores
from warpsmith.base.errors import Unsupported
from warpsmith.bench.records import BenchReport, Settings
from warpsmith.bench.serving import engine, ranks, study
from warpsmith.bench.serving.clients import Request
from warpsmith.bench.serving.records import Pair, Plan, Point, Serving, percentile
from warpsmith.bench.studies import STUDIES, Asked, Running
from warpsmith.cli import app

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
SIZES = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import tokenizers

    path = tmp_path_factory.mktemp("model")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([topics["for"]], vocab_size=300, show_progress=False)
    tokenizer.save(str(path / "tokenizer.json"))
    hf.GPT2Config(**SIZES, n_positions=24, bos_token_id=0, eos_token_id=0).save_pretrained(path)
    return path


@pytest.mark.parametrize("count", [1, 2, 99, 100, 400, 401])
def test_percentiles_are_by_nearest_rank(count):
    values = np.random.default_rng(count).random(count).tolist()
    for percent in (50, 99):
        assert percentile(values, percent) == np.percentile(values, percent, method="inverted_cdf")


def test_time_outs_stay_in_the_percentiles():
    served = engine.Served([0.01] * 98 + [math.inf] * 2, [0.001] * 100)
    point = study._point(study._Condition(2), [(served, 3.0), (served, 5.0)])
    assert (point.requests, point.timeouts, point.median_ms, point.p99_ms) == (200, 4, 10, None)
    starved = Point(1, False, True, 200, 150, None, None, None, 0.9, 1.0)
    page = STUDIES["serving"].markdown(Serving(Plan(), points=[starved, point]))
    assert "| 1 | shared | > 1,000 | > 1,000 | 150 | > 100.00x | > 1,000 | 90% | 1.0 |" in page
    assert "| 2 | shared | 10.0 | > 1,000 | 4 | 1.00x | 1.00 | - | 4.0 |" in page


def test_saved_results_reach_the_docs(tmp_path):
    root, saved = Path(__file__).parents[2], tmp_path / "serving.json"
    points = [
        Point(n, False, True, 400, 0, ms, None, 1.0, None, 9.0) for n, ms in ((2, 60), (4, 20))
    ]
    pairs = [Pair(1, 50, 40.0, 650, 0.5, 9.0, [30.0, 8.0], [22.0, 0.1], [0.0, 0.5])]
    found = Serving(Plan(budgets=(2, 4)), points=points, pairs=pairs)
    report = BenchReport("H100", {}, Settings("cuda", (), ()), studies={"serving": found})
    saved.write_text(report.to_json())
    page = Path(shutil.copy(root / "docs" / "benchmarks.md", tmp_path))
    runpy.run_path(str(root / "scripts" / "figures.py"))["main"]([f"{saved}@a", f"--page={page}"])
    assert "| 2 | shared | 60.0 | > 1,000 | 0 | 3.00x |" in page.read_text()
    assert "| 1 | 50 | 40.0 | 30.0 | 22.0 | 0.500 | 9.00 | 0% | 50% |" in page.read_text()
    assert "99th percentile" in (tmp_path / "serving.svg").read_text()


def test_a_step_takes_the_oldest_requests_that_are_still_wanted(monkeypatch):
    batches, served = [], engine.Served()
    monkeypatch.setattr(engine, "first_tokens", lambda prompts: batches.append(prompts.tolist()))
    monkeypatch.setattr(engine, "time", types.SimpleNamespace(monotonic=iter([10, 10.5]).__next__))
    arrivals = [(8, True), (8, False), (9.25, True), (9.75, True), (9.9, True)]
    queue = collections.deque(
        Request(at, at + 0.125, timed, array("q", [n, n]).tobytes())
        for n, (at, timed) in enumerate(arrivals)
    )
    engine._step(queue, Plan(batch=3), served)
    assert batches == [[[1, 1], [2, 2], [3, 3]]] and len(queue) == 1
    assert served.first_token == [math.inf, math.inf, 0.75]  # the second ran out during the step
    assert served.long_answers == [10.5]


def test_a_late_rank_is_the_one_that_does_not_wait():
    punctual = ranks.Log([0.012], [(1.000, 1.005), (1.006, 1.010)])
    late = ranks.Log([0.012], [(1.004, 1.005), (1.009, 1.011)])
    pair = study.pair(1, [punctual, late])
    assert pair.early_ms == pytest.approx([7, 0]) and pair.inside_ms == pytest.approx([9, 3])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_two_halves_compute_the_whole_model(kind):
    config = hf.AutoConfig.for_model(kind, **SIZES, intermediate_size=24, mlp_bias=True)
    whole = hf.AutoModelForCausalLM.from_config(config).double().eval().requires_grad_(False)
    for parameter in whole.parameters():
        parameter.normal_(std=0.3)  # biases start at zero, which would hide one that counts twice
    prompt, parts, meeting = torch.randint(300, (2, 7)), {}, threading.Barrier(2, timeout=30)

    def half(rank):
        def total(part):
            parts[rank] = part
            meeting.wait()
            result = parts[0] + parts[1]
            meeting.wait()
            return result

        ranks.split(model := copy.deepcopy(whole), rank, total)
        return model(prompt).logits

    with futures.ThreadPoolExecutor(2) as pool:
        for logits in pool.map(half, range(2)):
            torch.testing.assert_close(logits, whole(prompt).logits)
    assert not torch.equal(parts[0], parts[1])


def test_a_fused_gate_is_not_split():
    model = torch.nn.ModuleDict({"layer": torch.nn.ModuleDict()})
    model.layer.mlp = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(8, 4))
    with pytest.raises(Unsupported, match=r"shapes \[\(16, 4\), \(4, 8\)\]"):
        ranks.split(model, 0, torch.clone)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serving", "--cores", "1,99999"], "cannot run on 99999 cores"),
        (["serving", "--cores", "0"], "cannot run on 0 cores"),
        (["serving", "--cores", "two"], "--cores takes whole numbers"),
        (["serving", "--model", "./nowhere"], "./nowhere is not a folder with a tokenizer.json"),
        (["causal", "--cores", "1"], "need 'serving' among the names"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(arguments, message):
    result = CliRunner().invoke(app, ["bench", *arguments, "--device", "cpu"])
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.slow
def test_the_whole_study(folder, device, tmp_path):
    if cores.most() < 2:
        pytest.skip("needs two cores")
    saved, picture = tmp_path / "serving.json", tmp_path / "serving.svg"
    arguments = ["bench", "serving", "--small", "--model", folder, "--cores", "2,1", "-o", saved]
    arguments += ["--device", device, "--plot", picture, "--json"]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    found = BenchReport.read(saved).studies["serving"]
    assert json.loads(result.stdout)["studies"]["serving"]["plan"]["window"] == 24  # its positions
    assert [(p.cores, p.reserved, p.loaded, p.requests) for p in found.points] == [
        (1, False, True, 10), (2, False, True, 10), (2, True, True, 10), (2, False, False, 10),
    ]  # fmt: skip
    assert found.points[-1].background == 0 and found.long_tokens > 5000
    assert [pair.rivals for pair in found.pairs] == [0, 2]
    assert all(pair.collectives == 2 * pair.steps > 0 for pair in found.pairs)
    assert "one core reserved" in picture.read_text()


@pytest.mark.slow
def test_an_engine_that_cannot_start_ends_the_study(folder):
    settings = Settings("cpu", (), (), small=True)
    plan = study.plan(settings, Asked(model=str(folder), budgets=[1])).plan
    found = Serving(dataclasses.replace(plan, window=25))
    study.run(found, settings, Running(print, lambda: None, timeout=300))
    assert "IndexError" in found.failure and not found.points
    assert not BenchReport("cpu", {}, settings, studies={"serving": found}).passed
