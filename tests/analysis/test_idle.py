"""A rank's figures against a count of microseconds, and idle time against gaps made to measure."""

import random

import numpy as np
import pytest
from built_traces import ADD, ALL_REDUCE, PRODUCT, Run, event, report_of, write

from warpsmith.analysis import activities, timeline
from warpsmith.analysis.diagnose import diagnose_files
from warpsmith.analysis.spans import Nest
from warpsmith.analysis.trace.files import read

DEVICE = [("kernel", ADD), ("kernel", ALL_REDUCE), ("gpu_memset", "Memset (Device)")]
DEVICE += [("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)"), ("kernel", PRODUCT)]
HOST = [("cuda_runtime", "cudaLaunchKernel"), ("cuda_runtime", "cudaStreamSynchronize")]
HOST += [("cpu_op", "aten::item"), ("cpu_op", "aten::mm"), ("user_annotation", "gloo:all_reduce")]
HOST += [("user_annotation", "tokenize"), ("python_function", "train.py(3): step")]


def random_events(seed, kinds):
    draw = random.Random(seed)
    return [
        event(
            *draw.choice(kinds),
            draw.randrange(60) * draw.choice([1, 400]),
            draw.choice([0, 3, 20, 400, 2000]),
            draw.randrange(3),
            correlation=draw.randrange(20),
        )
        for _ in range(draw.choice([1, 2, 5, 40, 80]))
    ]


def ticks(events):
    return {tick for it in events for tick in range(it["ts"], it["ts"] + it["dur"])}


def stalls(tmp_path, run):
    return {it.cause: it for it in report_of(tmp_path, run).ranks[0].stalls}


def times(tmp_path, run):
    return {cause: stall.time_us for cause, stall in stalls(tmp_path, run).items()}


@pytest.mark.parametrize("seed", range(60))
def test_figures_agree_with_counting_microseconds(tmp_path, seed):
    device, host = random_events(seed, DEVICE), random_events(seed + 100, HOST) * (seed % 4 > 0)
    report = diagnose_files([write(tmp_path / "t.json", device + host)])
    rank = report.ranks[0]
    collectives = [it for it in device if it["name"] == ALL_REDUCE]
    others = [it for it in device if it["name"] in (ADD, PRODUCT)]
    span = max(it["ts"] + it["dur"] for it in device) - min(it["ts"] for it in device)
    compute, communication = ticks(others), ticks(collectives)
    overlap = 100 * len(compute & communication) / len(communication) if communication else None
    assert (rank.kernels, rank.collectives) == (len(others + collectives), len(collectives))
    assert (rank.span_us, rank.idle_us) == (span, span - len(ticks(device)))
    assert (rank.compute_us, rank.communication_us) == (len(compute), len(communication))
    assert rank.overlap_percent == pytest.approx(overlap)
    assert sum(it.time_us for it in rank.stalls) == pytest.approx(rank.idle_us)
    assert sum(it.time_us for it in rank.loads) == pytest.approx(span - rank.idle_us)
    assert sum(it.share for it in report.findings) <= 1 + 1e-9


@pytest.mark.parametrize("seed", range(20))
def test_without_a_device_the_causes_make_up_the_hosts_time(tmp_path, seed):
    events = random_events(seed, HOST)
    rank = diagnose_files([write(tmp_path / "t.json", events)]).ranks[0]
    extent = max(it["ts"] + it["dur"] for it in events) - min(it["ts"] for it in events)
    assert sum(it.time_us for it in rank.stalls + rank.loads) == pytest.approx(extent)


@pytest.mark.parametrize("seed", range(10))
def test_the_enclosing_event_agrees_with_a_search(tmp_path, seed):
    trace = read(write(tmp_path / "t.json", random_events(seed, HOST)))
    draw = np.random.default_rng(seed)
    lanes, starts = draw.choice(trace.lane, 200), draw.choice(trace.start, 200)
    ends = np.minimum(starts + draw.choice([0, 3, 500], 200), trace.end.max())
    inside = [
        np.flatnonzero((trace.lane == lane) & (trace.start <= start) & (trace.end >= end))
        for lane, start, end in zip(lanes, starts, ends)
    ]
    found = Nest(trace, np.ones(len(trace), bool)).around(lanes, starts, ends)
    assert found.tolist() == [max(rows, default=-1) for rows in inside]


def test_graph_driver_and_hip_launches_are_counted(tmp_path):
    calls = [("cuda_runtime", "cudaGraphLaunch"), ("cuda_driver", "cuLaunchKernelEx")]
    calls += [("cuda_runtime", "hipExtModuleLaunchKernel"), ("cuda_runtime", "cudaLaunchHostFunc")]
    events = [event(*call, 10 * at, 5, correlation=at) for at, call in enumerate(calls)]
    events += [
        event("kernel", ADD, 100 + 3 * at, 2, correlation=owner)
        for at, owner in enumerate([0] * 9 + [1, 2])
    ]
    report = diagnose_files([write(tmp_path / "t.json", events)])
    assert report.ranks[0].launches == {name: 1 for _, name in calls[:3]}
    assert report.ranks[0].kernels == 11
    assert "already come from graphs" in report.findings[0].remedy


def test_gaps_between_short_kernels_are_launches(tmp_path):
    run = Run()
    for _ in range(50):
        run.launch(2)
    run.wait()
    assert times(tmp_path, run) == {"launches": 49 * 8}


def test_reading_a_value_in_a_loop(tmp_path):
    run = Run()
    with run.range("solver.py(12): converge", "python_function"):
        for _ in range(20):
            run.launch(2)
            run.launch(2)
            with run.range("torch/_tensor.py(40): wrapped", "python_function"):
                run.item()
    found = stalls(tmp_path, run)
    assert found["launches"].time_us == 8  # before the first wait
    assert found["synchronisation"].time_us == 20 * 3 + 19 * (14 + 8)
    assert found["synchronisation"].culprits[0].name == "aten::item in solver.py(12): converge"


def test_a_wait_costs_no_more_than_the_host_could_have_run_ahead(tmp_path):
    run = Run()
    run.launch(1000)
    run.wait()
    run.spend(5000, "write_log")
    run.launch(10)
    found = stalls(tmp_path, run)
    assert found["synchronisation"].time_us == 1000 + 4
    assert (found["host"].time_us, found["launches"].time_us) == (5000 - 1000, 10)
    assert found["host"].culprits[0].name == "write_log"


def test_a_wait_before_any_work_costs_nothing(tmp_path):
    run = Run()
    run.wait()
    for _ in range(3):
        run.spend(100)
        run.launch(2)
    assert stalls(tmp_path, run).keys() == {"launches"}


@pytest.mark.parametrize(("name", "host"), [(None, 0), ("write_log", 600)])
def test_a_slow_way_into_backward_is_launching(tmp_path, name, host):
    run = Run()
    run.launch(2)
    run.spend(600, name)
    forward = len(run.events)
    with run.range("autograd::engine::evaluate_function: ConvolutionBackward0", "cpu_op"):
        run.spend(700)
        run.launch(2)
    for it in run.events[forward:]:
        it["tid"] += it["cat"] != "kernel"
    found = {"launches": 0, "host": 0} | times(tmp_path, run)
    assert found == pytest.approx({"launches": 1308 - host, "host": host}, abs=2)


def test_loading_counts_only_while_the_device_is_idle(tmp_path):
    run = Run()
    for _ in range(3):
        run.spend(3000, "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__")
        run.launch(1000)
    found = stalls(tmp_path, run)
    assert (found["data"].time_us, found["data"].before_us) == (2 * 2000, 3000)


def test_neither_a_background_loader_nor_the_whole_loop_is_loading(tmp_path):
    run = Run()
    with run.range("main.py(1): train_with_dataloader", "python_function"):
        for _ in range(10):
            run.launch(2)
    run.events.append(event("user_annotation", "load_batch", 0, 5000, thread=2))
    assert times(tmp_path, run) == {"launches": 9 * 8}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("## data_load ##", True),
        ("transformers/tokenization_utils_base.py(9): __call__", True),
        ("torch\\utils\\data\\_utils\\fetch.py(9): fetch", True),
        ("train.py(9): get_batch", True),
        ("bench_dataloader.py(9): main", False),
        ("DistributedDataParallel.forward", False),
        ("model.py(9): get_batchnorm", False),
    ],
)
def test_names_of_loading(name, expected):
    assert activities.is_data(name) is expected


def test_a_collective_on_the_host_explains_long_gaps_alone(tmp_path):
    run = Run()
    for pause in (0, 0, 4000, 0):
        run.spend(pause)
        run.launch(2)
    run.events.append(event("user_annotation", "gloo:all_reduce", 1000, 5000, thread=2))
    assert times(tmp_path, run) == {"communication": 4008, "launches": 2 * 8}


def test_a_launched_kernel_that_does_not_start_is_not_the_hosts_doing(tmp_path):
    events = [event("cuda_runtime", "cudaLaunchKernel", at, 1, correlation=at) for at in range(3)]
    events += [
        event("kernel", name, 100 + 1000 * at, 100 + at, correlation=at)
        for at, name in enumerate([ADD, ADD, ALL_REDUCE])
    ]
    events.append(event("user_annotation", "load_batch", 10, 3000))
    found = diagnose_files([write(tmp_path / "t.json", events)]).ranks[0].stalls
    assert {it.cause: it.time_us for it in found if it.gaps} == {"held": 900, "communication": 899}


def test_pauses_inside_launches_mean_a_lost_core(tmp_path):
    def run_with(kernel_name, call_names):
        run = Run()
        for at in range(300):
            run.launch(2, kernel_name(at), pause=3000 * (at % 30 == 29))
            run.events[-3]["name"] = call_names[at // 30 % len(call_names)]
        return times(tmp_path, run)

    two = ["cudaLaunchKernel", "cuLaunchKernel"]
    assert run_with(lambda at: ADD, two)["cores"] == 10 * 3008
    assert "cores" not in run_with(lambda at: f"kernel_{at}", two)  # first launches load code
    assert "cores" not in run_with(lambda at: ADD, two[:1])


def test_the_profilers_own_pause_is_no_finding(tmp_path):
    run = Run()
    run.launch(100)
    run.spend(100)
    run.spend(5000, "Activity Buffer Request", "overhead")
    run.launch(100)
    assert times(tmp_path, run)["profiler"] == 5000
    assert [it.cause for it in report_of(tmp_path, run).findings] == ["memory", "launches"]


def test_the_timeline_is_bounded_and_keeps_the_busy_time(tmp_path):
    run = Run()
    for at in range(3000):
        run.launch(5000 if at == 2999 else 2)
    run.spend(50_000)
    run.wait()
    picture = report_of(tmp_path, run).ranks[0].timeline
    stream, idle, thread = picture.lanes
    assert [lane.name for lane in picture.lanes] == ["stream 7", "idle", "thread 1"]
    assert max(len(lane.bars) for lane in picture.lanes) <= timeline.SLOTS
    assert sum(bar.count for bar in stream.bars) == sum(bar.count for bar in thread.bars) == 3000
    assert sum(bar.duration_us for bar in stream.bars) == 2999 * 2 + 5000
    assert {bar.category for bar in idle.bars} == {"launches"}
    assert max(bar.start_us + bar.duration_us for bar in stream.bars) == picture.duration_us


def test_custom_and_compiled_operators_are_work_on_a_cpu(tmp_path):
    run = Run()
    with run.range("autograd::engine::evaluate_function: MmBackward0", "cpu_op"):
        for name in ("aten::mm", "mine::solve", "Torch-Compiled Region: 0/0"):
            run.spend(1000, name, "cpu_op")
        run.spend(400)
    rank = report_of(tmp_path, run).ranks[0]
    found = {it.cause: it.time_us for it in rank.loads + rank.stalls}
    assert found == {"compute": 1000, "kernels": 2000, "host": 400}
