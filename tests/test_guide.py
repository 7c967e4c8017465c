"""The practice guide quotes what `profile` says, and its examples run."""

import gzip
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import doc_samples
import pytest
import torch
from built_traces import ALL_REDUCE, Run, report_of

from warpsmith.analysis import causes, findings
from warpsmith.analysis.diagnose import diagnose_files
from warpsmith.report.profile import ProfileReport
from warpsmith.report.record import from_data

ROOT = Path(__file__).parents[1]
GUIDE, EXAMPLES = ROOT / "docs" / "guide", ROOT / "examples"
RECORDED = ROOT / "tests" / "analysis" / "recorded" / "cuda"
NAMES = [cause.name.replace(" ", "_") for cause in causes.in_turn() if cause.words]
# For the causes that no planted program has.
BUILT = {
    "kernels": lambda run: run.launch(100, "of_its_own_kind"),
    "copies": lambda run: (run.upload(900), run.launch(300)),
    "communication": lambda run: (run.launch(100), run.launch(300, ALL_REDUCE)),
    "host": lambda run: (run.spend(2000, "augment"), run.launch(300)),
    "held": lambda run: (setattr(run, "free", max(run.free, run.now) + 900), run.launch(100)),
}
WITH_PROCESSES = ("data", "held", "late_rank", "communication")


def first_finding(name, scratch):
    if name in BUILT:
        run = Run()
        for _ in range(20):
            BUILT[name](run)
        return report_of(scratch, run).findings[0]
    if not (path := RECORDED / name / "report.json.gz").exists():
        return diagnose_files([RECORDED / name]).findings[0]
    return findings.rank(from_data(ProfileReport, json.loads(gzip.decompress(path.read_bytes()))))[
        0
    ]


@pytest.mark.parametrize("name", NAMES)
def test_the_symptom_is_what_profile_says(name, tmp_path):
    page, found = (GUIDE / f"{name}.md").read_text("utf-8"), first_finding(name, tmp_path)
    assert found.cause == name.replace("_", " ")
    quote = " ".join(re.findall(r"^> (.*)", page, re.MULTILINE))
    assert len(quote) > 50
    said = f"{found.summary} {found.evidence}"
    assert re.match(".+".join(map(re.escape, quote.split("…"))), said)


@pytest.mark.parametrize("name", NAMES)
def test_the_page_shows_the_examples_own_code(name):
    page = (GUIDE / f"{name}.md").read_text("utf-8")
    assert re.findall(r"^## (.*)", page, re.MULTILINE) == ["Symptom", "Cause", "Remedy", "Example"]
    (code,) = doc_samples.read(f"docs/guide/{name}.md", "python")
    assert "after" in code
    assert code in (EXAMPLES / f"{name}.py").read_text("utf-8")
    assert f"({name}.md)" in (GUIDE / "README.md").read_text("utf-8")


def test_no_other_page_of_the_guide_has_python():
    pages = {page.stem for page in GUIDE.glob("*.md") if "```python" in page.read_text("utf-8")}
    assert pages == set(NAMES)


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    threads = torch.get_num_threads()
    yield
    sys.modules.pop("common", None)
    torch.set_num_threads(threads)


def test_an_example_fails_if_its_remedy_changes_the_values(examples):
    compare = runpy.run_path(EXAMPLES / "common.py")["compare"]
    with pytest.raises(AssertionError, match="not close"):
        compare(torch.sin, torch.tan, torch.ones(3) / 10)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_example_gives_the_same_values_before_and_after(name, examples, capsys):
    script = EXAMPLES / f"{name}.py"
    if name in WITH_PROCESSES:
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(
            [sys.executable, script], capture_output=True, text=True, env=environment, timeout=300
        )
        assert done.returncode == 0, done.stderr
        printed = done.stdout
    else:
        runpy.run_path(str(script), run_name="__main__")
        printed = capsys.readouterr().out
    assert re.match(r"Both give the same values.\nbefore: .*\n(  .*\n)+after: ", printed)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["synchronisation", "copies"])
def test_on_a_gpu_the_example_has_its_pages_finding(name, examples, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    before, _ = capsys.readouterr().out.split("after:")
    assert f"  {name}: " in before
