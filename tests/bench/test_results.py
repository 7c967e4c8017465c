"""What is made of results: targets, tables, the picture and the page. The times are made up."""

import dataclasses
import importlib.util
import json
import math
import runpy
import shutil
from pathlib import Path

import pytest

from warpsmith.base.errors import InputError
from warpsmith.bench import plot, suite, tables, targets
from warpsmith.bench.advice.records import Advice
from warpsmith.bench.collectives.records import Collectives
from warpsmith.bench.counter_records import Counters
from warpsmith.bench.ladders.records import Ladder, Study
from warpsmith.bench.records import BenchReport, Entry, Lengths, Point, Row, Settings
from warpsmith.bench.serving.records import Plan, Serving
from warpsmith.report.optimize import KernelRecord
from warpsmith.report.terminal import plain

ROOT = Path(__file__).parents[2]
SETTINGS = Settings("cuda", (), ("warpsmith",))
DEVICE = "NVIDIA H100 $x$"


def row(case, verified=True, rivals=(), device=DEVICE, **times):
    """warpsmith takes 1 ms, so a peer's time is the speed-up over it."""
    point = case if isinstance(case, Point) else None
    entries = [Entry("warpsmith", False, ms=1.0, verified=verified)]
    entries += [Entry(name, ms=ms, speedup=ms) for name, ms in times.items()]
    for entry in entries if point else ():
        entry.tflops = point.flops / entry.ms / 1e9
    fastest = min(times, key=times.get)
    found = Row(point.name if point else case, point, entries, fastest, times[fastest])
    found.kernels = [KernelRecord("k", "hopper", "", "")]
    found.target = targets.judge(found, SETTINGS, device, list(rivals))
    return found


def point(length=8192, head_size=128):
    return Point("causal", 32768 // length, 2048 // head_size, length, head_size)


@pytest.mark.parametrize(
    ("case", "facts", "status"),
    [
        ("causal", {"cudnn": 0.94, "flex": 2}, "missed"),
        ("causal", {"cudnn": 0.95, "flex": 2}, "floor"),
        ("causal", {"cudnn": 1.1, "flex": 2}, "goal"),
        ("causal", {"cudnn": 1.1, "verified": False}, "missed"),
        ("causal", {"cudnn": 1.1, "verified": None}, "not judged"),
        ("causal", {"flex": 2}, "not judged"),
        ("gated_pair_bias", {"inductor": 2, "flex": 1.2}, "missed"),
        ("gated_pair_bias", {"inductor": 2, "rivals": ["flex"]}, "not judged"),
        ("causal", {"cudnn": 1.1, "device": "NVIDIA A100"}, None),
        (point(), {"cudnn": 0.99}, "missed"),
        (point(head_size=256), {"cudnn": 0.91, "flash3": 0.5}, "floor"),
        (point(4096), {"cudnn": 0.5}, None),
    ],
)
def test_targets(case, facts, status):
    target = row(case, **facts).target
    assert (target and target.status) == status


@pytest.fixture
def report():
    points = [row(point(), cudnn=0.8), row(point(512), cudnn=2), row(point(1024), False, cudnn=1)]
    for each in points:
        each.entries.append(Entry("flash3", skipped="not installed"))
    study = Lengths(32768, 2048, rows=points)
    return BenchReport(DEVICE, {"torch": "2.11"}, SETTINGS, [row("causal", cudnn=0.97)], study)


def test_a_report_is_read_back_and_other_files_are_refused(report, tmp_path):
    path = tmp_path / "results.json"
    path.write_text(report.to_json())
    assert BenchReport.read(path) == report
    data = json.loads(report.to_json())
    for content, words in (
        ("{", "is not JSON"),
        ("[]", "was not written by"),
        (json.dumps({**data, "format": 99}), "has format 99"),
        (json.dumps({**data, "rows": [{"name": 3}]}), r"rows\[0\].name cannot be 3"),
    ):
        path.write_text(content)
        with pytest.raises(InputError, match=words):
            BenchReport.read(path)


def test_the_tables_show_the_floors(report):
    lines = [" ".join(line.split()) for line in plain(tables.of_report(report), 110).splitlines()]
    assert "causal verified hopper 1.00 cudnn 0.97x 0.95/1.1 met" in lines
    assert "causal 128 8192 hopper 1100 1374 0.80x 1 MISSED" in lines
    assert lines.count("flash3: not installed") == 1


def test_the_picture_is_repeatable_and_leaves_out_a_wrong_result(report, tmp_path):
    (axes,) = plot.figure(report.lengths, DEVICE).axes
    ours, cudnn = axes.lines
    assert list(ours.get_xdata()) == [512, 1024, 8192]
    assert list(ours.get_ydata()) == pytest.approx([68.72, math.nan, 1099.5], 1e-3, nan_ok=True)
    assert list(cudnn.get_ydata()) == pytest.approx([34.36, 137.4, 1374.4], 1e-3)
    for name in ("a.svg", "b.svg", "c.png"):
        plot.draw(report, tmp_path / name)
    assert (tmp_path / "a.svg").read_text() == (tmp_path / "b.svg").read_text()
    assert f">{DEVICE}. Forward attention" in (tmp_path / "a.svg").read_text()
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_a_missing_matplotlib_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"warpsmith\[plot\]"):
        plot.require(tmp_path / "a.svg")


def test_the_page_is_rewritten_between_its_markers(report, tmp_path, capsys):
    main = runpy.run_path(str(ROOT / "scripts" / "figures.py"))["main"]
    page = Path(shutil.copy(ROOT / "docs" / "benchmarks.md", tmp_path))
    before = page.read_text()

    def rewrite(*reports):
        paths = [tmp_path / f"{n}.json" for n in range(len(reports))]
        for path, each in zip(paths, reports):
            path.write_text(each.to_json())
        main([*map(str, paths), "--page", str(page), "--commit", "abc"])
        return page.read_text()

    again = dataclasses.replace(report, rows=[row("causal", cudnn=1.25)], lengths=None)
    after = rewrite(report, again)
    assert "| `causal` | hopper | 1 | 1.25 | 0.95 | 1.1 | goal |" in after
    assert "| `causal` | 128 | 8,192 | hopper | 1100 | 1374 | 0.80 | 1: missed |" in after
    assert "| `causal` | 128 | 1,024 | hopper | disagrees | 137 |  |  |" in after
    assert (tmp_path / "lengths.svg").exists()
    assert after.startswith(before.partition("<!--")[0])
    assert after.endswith(before.rpartition("-->")[2])
    assert rewrite(report, again) == after
    other = dataclasses.replace(again, rows=[row("alibi", flex=2)], device="NVIDIA H200")
    with pytest.raises(SystemExit):
        rewrite(report, other)
    assert "differ in their set-up" in capsys.readouterr().err


def with_memory(name, ours, inductor, weights=0):
    found = row(name, inductor=1.2)
    found.ours.peak_bytes, found.entry("inductor").peak_bytes = ours, inductor
    found.weight_bytes = weights
    found.memory = targets.judge_memory(found, SETTINGS, DEVICE)
    return found


def test_memory_is_held_to_a_share_of_inductors():
    assert with_memory("contrastive_train", 25, 100).memory.status == "met"
    assert with_memory("contrastive_train", 26, 100).memory.status == "missed"
    assert with_memory("contrastive_train", 1, None).memory.status == "not judged"
    assert with_memory("gemma2_4l_b2_s4096_train", 55, 100, 20).memory.status == "missed"
    assert with_memory("causal_train", 200, 100).memory is None


def test_every_row_has_a_target_unless_its_group_is_judged_as_a_whole():
    without = {"causal_math", *suite.GROUPS["held_out"], *suite.GROUPS["architectures"]}
    for name in {name for group in suite.GROUPS.values() for name in group} - without:
        assert row(name, inductor=1).target, name


def test_each_table_names_the_commits_of_its_own_rows(report, tmp_path):
    main = runpy.run_path(str(ROOT / "scripts" / "figures.py"))["main"]
    page = Path(shutil.copy(ROOT / "docs" / "benchmarks.md", tmp_path))
    runs = {
        "a": [row("causal_train", cudnn=0.9), row("attention_train", cudnn=0.9)],
        "b": [with_memory("contrastive_train", 2**20, 2**23), row("shallow_net", inductor=2)],
    }
    for name, rows in runs.items():
        (tmp_path / name).write_text(dataclasses.replace(report, rows=rows, lengths=None).to_json())
    before = page.read_text()
    main([f"{tmp_path / 'a'}@111", str(tmp_path / "b"), "--commit", "222", "--page", str(page)])
    after = page.read_text()
    assert "at commit `111`; `contrastive_train` at `222`." in after
    assert "| 1 | 8 | 12% (limit 25%: met) |" in after
    assert "at commit `222`." in after.partition("figures: depthwise")[2].partition("<!--")[0]
    assert after.startswith(before.partition("<!-- figures: training")[0])


def test_results_of_format_1_still_load(report, tmp_path):
    """Four studies lay at the top, and the earliest rows knew nothing of memory."""
    moved = {
        "ladders": Study([Ladder("forward")]),
        "counters": Counters(True, unread="no ncu"),
        "serving": Serving(Plan(), failure="it hung"),
        "collectives": Collectives(2, 1, 2, "nccl", "bfloat16", "H100"),
    }
    for names in ([], *([name] for name in moved)):
        report.studies = {"advice": Advice("H200", False), **{name: moved[name] for name in names}}
        data = json.loads(report.to_json())
        assert data["format"] == 2
        data |= {"format": 1, **{name: data["studies"].pop(name, None) for name in moved}}
        for each in (*data["rows"], *data["lengths"]["rows"]):
            del each["memory"], each["weight_bytes"]
        (tmp_path / "old.json").write_text(json.dumps(data))
        assert BenchReport.read(tmp_path / "old.json") == report


def test_the_architectures_have_their_own_table(report, tmp_path):
    names = suite.GROUPS["architectures"]
    rows = [row(names[0], **{"kept cache": 0.5}), row(names[1], inductor=2)]
    (tmp_path / "a").write_text(dataclasses.replace(report, rows=rows, lengths=None).to_json())
    page = Path(shutil.copy(ROOT / "docs" / "benchmarks.md", tmp_path))
    main = runpy.run_path(str(ROOT / "scripts" / "figures.py"))["main"]
    main([f"{tmp_path / 'a'}@1", "--page", str(page)])
    table = page.read_text().partition("figures: architectures")[2].partition("<!--")[0]
    assert f"| `{names[0]}` | 1 | kept cache 0.50 |" in table and "Inductor 2.00" in table


def test_communication_is_held_to_its_named_peer_and_not_the_fastest(report, tmp_path):
    met = row("products_transfers", **{"sequential": 1.35, "priority alone": 1.2})
    missed = row("local_all_reduce", **{"host-driven": 2.9, "one graph": 4})
    assert (met.target.status, missed.target.status) == ("floor", "missed")
    met.plan = "overlapped, 2 blocks"
    assert 1 - 1 / met.target.floor >= 0.255
    report = dataclasses.replace(report, rows=[met, missed], lengths=None)
    shown = " ".join(plain(tables.of_report(report), 130).split())
    assert "priority alone 1.20x 1.343 met: 1.35x over sequential" in shown
    (tmp_path / "a.json").write_text(report.to_json())
    page = Path(shutil.copy(ROOT / "docs" / "benchmarks.md", tmp_path))
    main = runpy.run_path(str(ROOT / "scripts" / "figures.py"))["main"]
    main([str(tmp_path / "a.json"), "--commit", "abc", "--page", str(page)])
    for line in (
        "| `local_all_reduce` | 1 | host-driven | 2.9 | 2.90 | 65.5% | 3 | missed |",
        "| `products_transfers` | 1 | sequential | 1.35 | 1.35 | 25.9% | 1.343 | met |",
        "| `products_transfers` | 1 | priority alone | 1.2 | 1.20 | 16.7% |  |  |",
        "In `products_transfers` the search chose: overlapped, 2 blocks.",
    ):
        assert line in page.read_text()
