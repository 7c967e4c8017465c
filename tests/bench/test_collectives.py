"""The suite for several GPUs, on ranks that are processes of this machine."""

import json
import os
import socket
import subprocess
import sys
import time

import peers_on_cpu
import pytest
import torch
from ranks import DIED, on_ranks
from typer.testing import CliRunner

from warpsmith.bench import tables
from warpsmith.bench.collectives import overlapped, plain, study
from warpsmith.bench.collectives.records import Case, Collectives, Timed, bus_gbps
from warpsmith.bench.collectives.trials import Rank
from warpsmith.bench.records import BenchReport, Settings
from warpsmith.cli import app
from warpsmith.distributed import Communicator
from warpsmith.distributed.projection import projected_us
from warpsmith.report.terminal import plain as shown

SETTINGS = Settings("cpu", (), (), small=True, seconds=0.02, tune_seconds=0.0)
CALLS = ["all_reduce"] * 2 + ["all_gather"] * 2 + ["reduce_scatter"] * 2 + ["all_reduce_rms_norm"]
CALLS += ["matmul_all_reduce", "matmul_all_to_all", "all_gather_matmul"]
CALLS += ["overlap on DDP", "overlap on FSDP2"]


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_under_torchrun(tmp_path, device):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    line += " -m warpsmith.cli bench collectives --small --seconds 0.02 --tune-seconds 0.05"
    line += f" --timeout 100 --device {device} --json -o {tmp_path / 'out.json'}"
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *line.split()], capture_output=True, text=True, env=loopback, timeout=300
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr
    assert json.loads(done.stdout) == json.loads((tmp_path / "out.json").read_text())
    assert done.stderr.count("overlap on DDP") == 1
    found = BenchReport.read(tmp_path / "out.json").studies["collectives"]
    assert (found.ranks, found.nodes, found.passed) == (2, 1, True)
    assert [case.call for case in found.cases] == CALLS
    assert all(each.verified and each.us for case in found.cases for each in case.contenders)
    assert any(each.graphed for each in found.cases[0].contenders) == (device == "cuda")
    text = command(f"bench --from {tmp_path / 'out.json'}").stdout
    assert "Every result was verified" in text and "Projections" in text
    assert ("times mean nothing" in text) == (device == "cuda" and torch.cuda.device_count() == 1)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("collectives", "Start it as: torchrun --nproc-per-node 8 -m warpsmith.cli bench coll"),
        ("overlap causal", "goes with no other name"),
        ("collectives --peers eager", "takes only --seconds"),
        ("local_all_reduce --device cpu", "needs an NVIDIA GPU"),
    ],
)
def test_bad_input(line, words, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    result = command(f"bench {line}")
    assert (result.exit_code, result.stdout) == (2, "") and words in result.stderr


def measured(name, output=None, timeout=60):
    return study.measure(name, SETTINGS, torch.device("cpu"), print, output, timeout)


def with_faults(rank, folder):
    """On rank 1 the gather does nothing, and the reduce-scatter goes wrong once it is timed."""
    gather, scatter, made = Communicator.all_gather, Communicator.reduce_scatter, []

    def all_gather(self, out, x):
        gather(self, out.clone() if rank else out, x)

    def reduce_scatter(self, out, x):
        scatter(self, out, x)
        made.append(1)
        if rank and len(made) > 2:
            out[-1] += 0.01
            time.sleep(0.01)

    Communicator.all_gather, Communicator.reduce_scatter = all_gather, reduce_scatter
    plain.SMALL_SIZES = (1024,)
    return measured("collectives_alone", folder / f"{rank}.json"), len(made)


def test_all_ranks_learn_of_one_that_is_wrong_or_slow(tmp_path):
    (first, calls), (second, other_calls) = on_ranks(2, with_faults, tmp_path)
    assert first.studies == second.studies and calls == other_calls
    assert [path.name for path in tmp_path.iterdir()] == ["0.json"]
    ours, theirs = zip(*(case.contenders[:2] for case in first.studies["collectives"].cases))
    assert [each.verified for each in ours] == [True, False, False, True]
    assert all(each.verified for each in theirs) and ours[2].us >= 10_000
    assert not first.passed
    text = shown(tables.of_report(first), 200)
    assert text.count("WRONG") == text.count("warpsmith DISAGREES: on rank 1") == 2


def dying(rank, path):
    if rank:
        Communicator.all_gather = lambda *_: os._exit(1)
    plain.SMALL_SIZES = (1024,)
    return measured("collectives_alone", path, timeout=2).passed


def test_a_dead_rank_is_named_and_the_earlier_cases_are_kept(tmp_path):
    assert on_ranks(2, dying, tmp_path / "out.json") == [False, DIED]
    found = BenchReport.read(tmp_path / "out.json").studies["collectives"]
    assert "rank 1 did not reach all_gather" in found.failure and len(found.cases) == 1


def as_on_gpus(rank, library):
    """The kernels' own source on shared memory, with a GPU's dtype and contenders."""
    peers_on_cpu.install(library)
    start = Rank.__init__

    def narrow(self, *arguments):
        start(self, *arguments)
        self.dtype, self._numbers = torch.bfloat16, self._numbers.bfloat16()
        self.on_gpu, plain._replayed = True, lambda run: run

    Rank.__init__, plain.SMALL_SIZES, overlapped.SMALL_MODEL = narrow, (4096,), (3, 64, 64)
    return measured("collectives").studies["collectives"]


@pytest.mark.slow
def test_the_kernels_in_bfloat16_on_three_ranks():
    found = on_ranks(3, as_on_gpus, peers_on_cpu.built())[0]
    assert (found.failure, found.reason, found.cases[0].route) == (None, None, "peers one-shot")
    assert [each.verdict for case in found.cases for each in case.contenders if each.verdict] == []
    ours, _, one, two = (each for each in found.cases[0].contenders if each.graphed)
    assert ours.projected_us == one.projected_us < two.projected_us
    assert two.projected_us == projected_us("all_reduce", "two-shot", 4080, 3)


def test_bus_bandwidth_is_that_of_nccl_tests():
    assert bus_gbps("all_reduce", 10**9, 8, 1e4) == pytest.approx(175)
    assert bus_gbps("all_gather", 10**9, 4, 1e4) == pytest.approx(75)


def test_the_tables_of_a_run_on_one_shared_gpu():
    def timed(name, us):
        return Timed(name, name.startswith("NCCL"), us, bus_gbps=100 / us, projected_us=us + 1)

    times = {"warpsmith": 20, "warpsmith+graph": 5, "NCCL": 25, "NCCL+graph": 10}
    case = Case(
        "all_reduce", "1.0 KiB", "peers one-shot", 1024, [*map(timed, times, times.values())]
    )
    found = Collectives(2, 1, 1, "NCCL", "bfloat16", "H100s", cases=[case])
    report = BenchReport("H100", {}, SETTINGS, studies={"collectives": found})
    text = " ".join(shown(tables.of_report(report), 110).split())
    eager, graphed = text.split("in a CUDA graph")
    assert "one-shot 20.0 25.0 1.25x 5.00 / 4.00 21.0 / 26.0" in eager
    assert "one-shot 5.00 10.0 2.00x 20.0 / 10.0 6.00 / 11.0" in graphed
    assert "times mean nothing" in text and "No result was verified" in text
    assert "it has not finished" in text and not report.passed
