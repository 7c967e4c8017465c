"""The sweep: which budget it recommends, and that a program really runs under each."""

import json
import os

import pytest
import torch
from typer.testing import CliRunner

from warpsmith.analysis import core_sweep, cores
from warpsmith.base.errors import InputError
from warpsmith.cli import app
from warpsmith.programs.request import Request
from warpsmith.report.profile import ProfileReport, Sweep, SweepPoint

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
# It sleeps for as long as work would take on the cores that it saw at import, so that other load
# on the machine does not change the answer.
SCALES = """
import os, time, torch
CORES = len(os.sched_getaffinity(0))
class Model(torch.nn.Module):
    def forward(self, x):
        assert torch.get_num_threads() <= CORES
        time.sleep(0.2 / CORES)
        return x * 2
def get_inputs():
    return [torch.ones(4)]
"""


@pytest.mark.parametrize(
    ("points", "recommended"),
    [
        ([(2, 40), (4, 20), (8, 10.4), (16, 10)], 8),
        ([(2, 40), (4, 20), (8, 10.6), (16, 10)], 16),
        ([(2, 10), (4, 10), (8, 30)], 2),
        ([(2, 11.5), (4, 10, 0.2)], 2),  # within the noise
        ([(2, 15, 0.9), (4, 10)], 4),  # being erratic is no excuse
        ([(2, None), (4, 10)], 4),
        ([(2, None)], None),
    ],
)
def test_the_fewest_cores_that_keep_up_are_recommended(points, recommended):
    assert core_sweep.recommend([SweepPoint(*point) for point in points]) == recommended


def test_a_curve_that_has_not_levelled_off_is_pointed_out():
    report, points = ProfileReport("p"), [SweepPoint(1, 8), SweepPoint(2, 4), SweepPoint(4)]
    core_sweep.attach(Sweep(points, 2), report)
    assert report.notes == ["The step still got faster at 2 cores: more may help."]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["causal", "--cores", "0,1"], "cannot run on 0 cores"),
        (["causal", "--cores", "9998,9999"], "cannot run on 9998 cores"),
        (["causal", "--cores", "1,"], "--cores takes whole numbers"),
        (["trace.json", "--cores", "1"], "need a PROGRAM"),
    ],
)
def test_bad_budgets_are_refused_at_once(arguments, message):
    result = CliRunner().invoke(app, ["profile", *arguments])
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(cores.most() < 2, reason="needs two cores")
@pytest.mark.parametrize("mode", [[], ["--training"]])
def test_the_program_starts_anew_under_each_budget(tmp_path, mode):
    (program := tmp_path / "scales.py").write_text(SCALES)
    before = cores.allowed()
    arguments = ["profile", str(program), "--cores", "2,9999,1", "--json", "--device", "cpu"]
    result = CliRunner().invoke(app, arguments + mode)
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)["sweep"]
    assert [point["cores"] for point in found["points"]] == [1, 2, 9999]
    assert found["points"][0]["ms"] >= 200 and found["recommended"] == 2
    assert found["points"][2]["reason"].startswith("not measured")
    assert cores.allowed() == before


@pytest.mark.slow
def test_a_crash_costs_one_point_and_a_wrong_program_is_bad_input(tmp_path):
    program, request = tmp_path / "program.py", Request(torch.device("cpu"))
    program.write_text("import os\nos._exit(7)")
    assert core_sweep.sweep(str(program), request, [1], print) == Sweep(
        [SweepPoint(1, reason="its process ended with code 7")]
    )
    program.write_text("")
    with pytest.raises(InputError, match="does not define Model"):
        core_sweep.sweep(str(program), request, [1], print)
