"""Each program of scripts/planted.py gets its own cause as the first finding.

`python scripts/record_planted.py tests/analysis/recorded` makes the recordings.
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from warpsmith.analysis import findings
from warpsmith.analysis.diagnose import diagnose_files
from warpsmith.report.profile import ProfileReport
from warpsmith.report.record import from_data

RECORDED = Path(__file__).parent / "recorded"
ALONE = ["memory", "compute", "launches", "synchronisation", "data", "cores"]
CASES = [("cuda", cause) for cause in ALONE]
CASES += [("cpu", cause) for cause in ALONE if cause != "synchronisation"]


def folder_of(device, cause):
    if not (RECORDED / device).is_dir():
        pytest.skip(f"nothing has been recorded on {device}")
    return RECORDED / device / cause


def from_traces(folder, tmp_path):
    """Under other names, so that only the events can tell."""
    for at, path in enumerate(sorted(folder.glob("trace*"), reverse=True)):
        shutil.copy(path, tmp_path / f"{at}.json.gz")
    return diagnose_files([tmp_path])


@pytest.mark.parametrize(("device", "cause"), CASES)
def test_from_what_was_measured_of_the_program(device, cause):
    data = json.loads(gzip.decompress((folder_of(device, cause) / "report.json.gz").read_bytes()))
    report = from_data(ProfileReport, data | {"findings": []})
    assert findings.rank(report)[0].cause == cause


# On a CPU, a trace cannot tell an operator that lost its core from one that had more to do.
@pytest.mark.parametrize(("device", "cause"), [it for it in CASES if it != ("cpu", "cores")])
def test_from_the_trace_alone(tmp_path, device, cause):
    assert from_traces(folder_of(device, cause), tmp_path).findings[0].cause == cause


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_late_rank_is_named_with_its_reason(tmp_path, device):
    report = from_traces(folder_of(device, "late_rank"), tmp_path)
    first = report.findings[0]
    assert (first.cause, first.rank) == ("late rank", 1)
    assert "write_log" in first.evidence
