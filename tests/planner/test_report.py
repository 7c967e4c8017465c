"""One record, as text and as JSON."""

import json

import pytest

from warpsmith import InputError
from warpsmith.report import record
from warpsmith.report.optimize import LeftRecord, OptimizeReport, PlanRecord, RegionRecord


def report():
    ours = PlanRecord("warpsmith", "ok", verified=True, ms=2.0, peak_bytes=3 * 2**20)
    ours.regions = [RegionRecord("r0", "S[b,i] [red]stays[/red]", ["a.py:3"], verified=True)]
    ours.left = [LeftRecord("[/sort]", "no rule\x1b[2J")]
    plans = [PlanRecord("eager", "ok", verified=True, ms=5.0), ours]
    plans.append(PlanRecord("torch.compile", "failed", "[bold]broken :smile:"))
    return OptimizeReport("Model", "cpu", "warpsmith", plans)


def test_text_has_the_figures_and_shows_users_strings_as_they_are():
    shown = str(report())
    for words in ("2.50x", "3.0 MiB", "S[b,i] [red]stays[/red]", "[/sort]", "[bold]broken :smile:"):
        assert words in shown
    assert "\x1b" not in shown


def test_json_reads_back_and_is_strict():
    original = report()
    assert record.from_data(OptimizeReport, json.loads(original.to_json())) == original
    original.plans[0].error = float("inf")
    assert json.loads(original.to_json())["plans"][0]["error"] is None


def test_a_record_of_the_wrong_shape_is_named():
    data = record.to_data(report())
    data["plans"][1]["ms"] = "fast"
    with pytest.raises(InputError, match=r"plans\[1\].ms cannot be 'fast'"):
        record.from_data(OptimizeReport, data)
    with pytest.raises(InputError, match="lacks 'program'"):
        record.from_data(OptimizeReport, {})
