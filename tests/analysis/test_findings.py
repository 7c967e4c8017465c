"""What comes first, for built traces and for figures measured beside them."""

import json

import pytest
from built_traces import ADD, ALL_REDUCE, PRODUCT, Run, report_of, write

from warpsmith.analysis import findings
from warpsmith.analysis.causes import table
from warpsmith.analysis.diagnose import diagnose, diagnose_files
from warpsmith.analysis.trace import files
from warpsmith.report import html, record
from warpsmith.report.profile import Ceilings, CoresRecord, OperationRecord, ProfileReport

STEPS = {
    "memory": lambda run: (run.launch(300), run.launch(100, PRODUCT)),
    "compute": lambda run: (run.launch(100), run.launch(300, PRODUCT)),
    "kernels": lambda run: run.launch(100, "fbgemm_gpu::of_its_own_kind"),
    "launches": lambda run: run.launch(2),
    "synchronisation": lambda run: (run.launch(3), run.item()),
    "data": lambda run: (run.spend(2000, "tokenize"), run.launch(300), run.item()),
    "copies": lambda run: (run.upload(900), run.launch(300)),
    "communication": lambda run: (run.launch(100), run.launch(300, ALL_REDUCE)),
    "host": lambda run: (run.spend(2000, "augment"), run.launch(300)),
}


def repeated(cause, count=20):
    run = Run()
    for _ in range(count):
        STEPS[cause](run)
    return run


@pytest.mark.parametrize("cause", STEPS)
def test_the_largest_cause_comes_first(tmp_path, cause):
    found = report_of(tmp_path, repeated(cause)).findings
    assert found[0].cause == cause
    assert [it.stake_us for it in found] == sorted((it.stake_us for it in found), reverse=True)
    assert all(it.feature in it.remedy for it in found if it.feature)


@pytest.fixture
def toy():
    """A cause with idle and busy time of its own, added as the product's are."""

    def saving(trace):
        return trace.named(lambda name: "checkpoint" in name)

    def charge(ledger):
        ledger.charge_during(saving(ledger.trace), ledger.late)

    @table.finding(table.Cause("saving", idle=charge, busy=saving, late=("saving", "Take turns.")))
    def words(case):
        return table.Words(f"Saving takes {case.part}.", table.listed(case.stake.culprits), "Stop.")

    yield
    table.CAUSES.pop("saving", None)


def saving_run():
    run = Run()
    for _ in range(10):
        run.launch(5, PRODUCT)
        run.wait()
        run.spend(2000, "checkpoint")
        run.launch(300, "pack_checkpoint")
        run.wait()
    return run


def test_a_finding_is_added_in_one_place(tmp_path, toy):
    report = report_of(tmp_path, saving_run())
    data, page, (rank,) = json.loads(report.to_json()), html.of_profile(report), report.ranks
    first = data["findings"][0]
    assert (first["cause"], first["stake_us"]) == ("saving", pytest.approx(23000))
    assert sum(it.time_us for it in rank.stalls + rank.loads) == pytest.approx(rank.span_us)
    for shown in (str(report), page):
        assert "Saving takes 99% of the time (23.0 ms)." in shown
        assert "checkpoint (10 times, 20.0 ms in all)" in shown
    assert 'data-tip="idle: saving' in page and 'data-tip="busy: saving' in page
    assert "saving" in {bar.category for lane in rank.timeline.lanes for bar in lane.bars}


def test_a_new_cause_explains_a_late_rank(tmp_path, toy):
    first = report_of(tmp_path, *job([[10, 3010]] * 10, doing="checkpoint")).findings[0]
    assert (first.cause, first.remedy) == ("late rank", "Take turns.")
    assert "most in saving: checkpoint" in first.evidence


def test_a_stored_report_opens_where_its_cause_is_unknown(tmp_path, toy):
    data = json.loads(report_of(tmp_path, saving_run()).to_json())
    del table.CAUSES["saving"]
    report = record.from_data(ProfileReport, data)
    assert "Saving takes" in str(report) and "Saving takes" in html.of_profile(report)
    assert findings.rank(report)[0].cause == "synchronisation"


def test_one_step_after_a_slow_batch(tmp_path):
    first = report_of(tmp_path, repeated("data", 1)).findings[0]
    assert (first.cause, first.stake_us) == ("data", 2000)


def test_counted_work_overrules_names(tmp_path):
    report = report_of(tmp_path, repeated("compute"))
    report.steps, report.ceilings = 20, Ceilings("GPU", 3e12, {"bfloat16": 8e14}, 2.0)
    rates = {"bytes": 3e8, "bytes_per_second": 1e12, "bound_us": 100.0}
    report.operations = [
        OperationRecord(
            "mm", "weight gradient", "head", "net.py:7", time_us=300, bound="memory", **rates
        ),
        OperationRecord("add", time_us=100, bound="launch"),
    ]
    first, second = findings.rank(report)
    assert (first.cause, first.stake_us, second.cause) == ("memory", 300, "launches")
    assert first.evidence == (
        "mm (weight gradient, head, net.py:7) takes 300 us at 1,000 GB/s, of a measured 3,000. "
        "1 call must move 300.0 MB in all. They take 3.0 times what that needs."
    )


def test_gaps_that_the_profiler_made_are_discounted(tmp_path):
    run = Run()
    for _ in range(20):
        run.spend(90)
        run.launch(30)
    report = report_of(tmp_path, run)
    assert report.findings[0].cause == "launches"
    report.steps, report.step_us = 20, 40.0
    found = {it.cause: it.stake_us for it in findings.rank(report)}
    assert found == pytest.approx({"memory": 30, "launches": 10})
    live = ProfileReport("step", steps=20, step_us=40.0)
    (note,) = diagnose(live, [files.read(tmp_path / "0.json")]).notes
    assert "a step took 96.5 us, and without it 40.0 us" in note


@pytest.mark.parametrize(("kernel", "small"), [(2, True), (30, False)])
def test_only_small_kernels_are_called_small(tmp_path, kernel, small):
    run = Run()
    for _ in range(20):
        run.spend(90)
        run.launch(kernel)
    first = report_of(tmp_path, run).findings[0]
    assert (first.cause, "CUDA graphs" in first.remedy) == ("launches", True)
    assert ("small" in first.summary) == ("resident" in first.remedy) == small


def test_fusing_is_advised_only_where_there_is_something_to_fuse(tmp_path):
    report = report_of(tmp_path, repeated("memory"))
    report.steps, report.ceilings = 20, Ceilings("GPU", 3e12, {}, 2.0)
    copy = OperationRecord("copy_", time_us=400, bytes=1e9, bound="memory", bound_us=333.0)
    report.operations = [copy]
    assert findings.rank(report)[0].feature is None
    copy.calls = 2
    assert findings.rank(report)[0].feature == "optimize"
    copy.name = "warpsmith::region_0"
    assert "warpsmith's kernels already" in findings.rank(report)[0].remedy


@pytest.mark.parametrize(
    ("measured", "words"),
    [({"waiting_share": 0.6}, "had no core, 60%"), ({"throttled_share": 0.6}, "was stopped, 60%")],
)
def test_a_lack_of_cores_matters_only_if_the_device_waits(tmp_path, measured, words):
    starved, fed = (report_of(tmp_path, repeated(it)) for it in ("launches", "compute"))
    starved.cores = fed.cores = CoresRecord(2, 64, 2, wanted=5.0, **measured)
    first = findings.rank(starved)[0]
    assert (first.cause, first.share) == ("cores", pytest.approx(0.6))
    assert words in first.evidence and "2 of the machine's 64" in first.evidence
    assert "cores" not in [it.cause for it in findings.rank(fed)]


def job(delays, numbered=True, doing="load_batch"):
    """`delays[step][rank]` is time spent loading. A collective ends 100 us after the last joins."""
    runs = [Run() for _ in delays[0]]
    for step, own in enumerate(delays):
        for run, delay in zip(runs, own):
            run.spend(delay, doing)
            run.launch(500, ADD)
        joined = max(run.free for run in runs) + 1
        for run in runs:
            args = {"Process Group Name": "0", "Seq": step} if numbered else {}
            run.launch(100, ALL_REDUCE, until=joined, **args)
            run.wait()
    return runs


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_late_rank_needs_no_common_clock(tmp_path, numbered, ranks):
    runs = job([[10, 3010] + [10] * (ranks - 2)] * 10, numbered)
    for it in runs[1].events:
        it["ts"] -= 7300
    report = report_of(tmp_path, *runs)
    assert [it.wait_us for it in report.ranks] == [30000, 0] + [30000] * (ranks - 2)
    assert (report.ranks[1].late_us, report.ranks[1].late_count) == (30000, 10)
    first = report.findings[0]
    assert (first.cause, first.rank, first.stake_us) == ("late rank", 1, pytest.approx(30000))
    assert "most in loading data: load_batch" in first.evidence


@pytest.mark.parametrize("numbered", [True, False])
def test_recordings_that_start_apart_are_lined_up(tmp_path, numbered):
    delays = [[10, 10 + 1000 * step] for step in range(10)]
    first, second = job(delays, numbered)
    starts = [it["ts"] for it in second.events if it["name"] == "load_batch"]
    # Steps 2 to 8, and times that count from another base.
    kept = [
        it | {"ts": it["ts"] - 5000} for it in second.events if starts[2] <= it["ts"] < starts[9]
    ]
    write(tmp_path / "rank0.json", first.events, baseTimeNanoseconds=10**18)
    write(tmp_path / "rank1.json", kept, baseTimeNanoseconds=10**18 + 5_000_000)
    assert diagnose_files([tmp_path]).ranks[0].wait_us == 1000 * sum(range(2, 9))


def test_groups_are_matched_apart(tmp_path):
    runs = job([[10, 2010]] * 3) + job([[510, 10]] * 3)
    for it in runs[2].events + runs[3].events:
        if "Seq" in it["args"]:
            it["args"]["Process Group Name"] = "1"
    assert [it.wait_us for it in report_of(tmp_path, *runs).ranks] == [6000, 0, 0, 1500]


def test_ranks_that_take_turns_are_not_blamed(tmp_path):
    report = report_of(tmp_path, *job([[10, 3010], [3010, 10]] * 5))
    assert [it.late_count for it in report.ranks] == [5, 5]
    assert "late rank" not in [it.cause for it in report.findings]


def test_traces_of_different_jobs_are_not_compared(tmp_path):
    one, other = job([[10, 900]] * 10, False), job([[9000, 10]] * 10, False)
    report = report_of(tmp_path, one[1], other[0])
    assert [it.wait_us for it in report.ranks] == [None, None]
    assert "10 collectives do not line up" in report.notes[0]


def test_rows_without_ceilings_leave_the_findings_alone(tmp_path):
    report = report_of(tmp_path, repeated("kernels"))
    report.operations = [OperationRecord("aten::mm", time_us=5)]
    assert findings.rank(report) == report.findings
