"""Saving a plan, loading it, and refusing one that does not fit."""

import json

import pytest
import torch
from planner.models import Attention, example, optimized, region_calls

import warpsmith
from warpsmith.planner import checks, saved, search


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("plans") / "new folder" / "plan"
    optimized(Attention().eval(), example()).save(path)
    assert [entry.name for entry in path.parent.iterdir()] == ["plan"]
    return path.read_text()


@pytest.fixture
def path(tmp_path, text):
    (tmp_path / "plan").write_text(text)
    return tmp_path / "plan"


def test_a_plan_loads_onto_other_weights_without_a_search(path, text, monkeypatch):
    monkeypatch.delattr(search, "time_interleaved")
    monkeypatch.delattr(checks, "Verifier")
    model, x = Attention().eval(), example()
    fast = warpsmith.load(path, model)
    result, count = region_calls(lambda: fast(x))
    assert count > 0
    torch.testing.assert_close(result, model(x))
    body = json.loads(text)["body"]
    assert json.loads(fast.report.to_json()) == {"format": 1, **body["report"]}
    fast.save(path)
    assert json.loads(path.read_text())["body"]["choices"] == body["choices"]


def test_a_plan_holds_no_code(text):
    (plan,) = (it for it in json.loads(text)["body"]["report"]["plans"] if it["regions"])
    assert plan["regions"][0]["kernels"] and "def " not in text


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "not a plan"),
        (lambda text: text.replace('"plan": "warpsmith"', '"plan": "eager"'), "checksum"),
        (lambda text: text.replace('"format": 1', '"format": 99', 1), "format 99"),
    ],
)
def test_a_damaged_plan_is_refused(path, text, damage, words):
    path.write_text(damage(text))
    with pytest.raises(warpsmith.InputError, match=words):
        warpsmith.load(path, Attention())


def test_a_plan_for_another_model_is_refused(path):
    rewritten = type("Attention", (Attention,), {"forward": lambda self, x: x})
    for model, words in (
        (torch.nn.Linear(2, 2), "Attention, not Linear"),
        (Attention(8), r"project.weight was torch.float32\[16, 16\]"),
        (Attention().half(), "is torch.float16"),
        (rewritten(), "code of Attention differs"),
    ):
        with pytest.raises(warpsmith.InputError, match=f"another model.*{words}"):
            warpsmith.load(path, model)


@pytest.mark.parametrize(("part", "key"), [("report", "device"), ("model", "weights_on")])
def test_a_plan_for_another_device_is_refused(path, text, part, key):
    data = json.loads(text)
    data["body"][part][key] = "Imaginary GPU"
    path.write_text(json.dumps({**data, "checksum": saved._checksum(data["body"])}))
    with pytest.raises(warpsmith.InputError, match=r"another device \(Imaginary GPU"):
        warpsmith.load(path, Attention())


def test_a_failed_write_keeps_the_old_plan(path, text, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    fast = warpsmith.load(path, Attention())
    monkeypatch.setattr(saved.os, "fsync", full)
    with pytest.raises(warpsmith.InputError, match="No space left"):
        fast.save(path)
    assert path.read_text() == text and list(path.parent.iterdir()) == [path]


def test_a_missing_plan_is_named(tmp_path):
    with pytest.raises(warpsmith.InputError, match=r"cannot read the plan .*absent"):
        warpsmith.load(tmp_path / "absent", Attention())
