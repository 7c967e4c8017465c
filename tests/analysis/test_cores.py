"""Quotas are read from made-up cgroup folders, and waiting from real processes."""

import os
import subprocess
import sys
import threading
import time
import types

import pytest

from warpsmith.analysis import cores
from warpsmith.base.errors import InputError

V2 = "30 25 0:26 {top} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "31 25 0:27 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 25 0:28 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 25 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
)
needs_schedstat = pytest.mark.skipif(
    not cores._schedstat(cores._ROOT / "proc/self"), reason="this kernel does not count waiting"
)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def system(root, mounts, groups, files):
    write(root, {"proc/self/mountinfo": mounts, "proc/self/cgroup": groups})
    write(root / "sys/fs/cgroup", files)


def v1(folder, quota):
    folder = f"cpu,cpuacct/{folder}"
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture
def eight(monkeypatch):
    monkeypatch.setattr(cores, "allowed", lambda: list(range(8)))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)


@pytest.mark.parametrize(
    ("mounts", "groups", "files", "quota"),
    [
        (V2.format(top="/"), "0::/", {"cpu.max": "150000 100000"}, 1.5),
        (V2.format(top="/"), "0::/", {"cpu.max": "max 100000"}, None),
        (V2.format(top="/"), "0::/a/b", {"a/cpu.max": "100 50", "a/b/cpu.max": "300 50"}, 2),
        (V2.format(top="/"), "0::/a:b", {"a:b/cpu.max": "1 4", "c/cpu.max": "1 8"}, 0.25),
        (V2.format(top="/"), "0::/../other", {"cpu.max": "3 1", "../other/cpu.max": "1 1"}, 3),
        (V2.format(top="/"), "0::/", {"cpu.max": "12 1"}, 12),
        (V2.format(top="/"), "0::/", {"cpu.max": "nonsense"}, None),
        (V1.format(top="/"), "3:cpuset:/x\n2:cpu,cpuacct:/j\n0::/", v1("j", 250000), 2.5),
        (V1.format(top="/"), "2:cpu,cpuacct:/j\n3:cpuset:/x", v1("j", -1) | v1("x", 1000), None),
        (V1.format(top=r"/my\040box"), "2:cpu,cpuacct:/my box/j", v1("j", 50000), 0.5),
        (V1.format(top="/docker/1"), "2:cpu,cpuacct:/docker/1", v1("", 400000), 4),
        ("", "", {}, None),
    ],
)
def test_the_tightest_quota_above_the_process_binds(tmp_path, eight, mounts, groups, files, quota):
    system(tmp_path, mounts, groups, files)
    found = cores.available(tmp_path)
    assert (found.machine, found.affinity, found.quota) == (64, 8, quota)
    assert found.available == min(8, quota or 8)


@pytest.mark.parametrize(
    ("mounts", "groups", "files", "stat", "key", "scale"),
    [
        (V2, "0::/", {"cpu.max": "1 1"}, "cpu.stat", "throttled_usec", 10**6),
        (V1, "1:cpu,cpuacct:/", v1("", 1000), "cpu,cpuacct/cpu.stat", "throttled_time", 10**9),
    ],
)
def test_throttling_is_that_of_the_interval(
    tmp_path, eight, monkeypatch, mounts, groups, files, stat, key, scale
):
    counts = "nr_periods {}\nnr_throttled {}\n" + key + " {}"
    system(tmp_path, mounts.format(top="/"), groups, files | {stat: counts.format(50, 7, scale)})
    clock = types.SimpleNamespace(perf_counter=lambda: 5.0, process_time=float)
    monkeypatch.setattr(cores, "time", clock)
    with cores.watch(tmp_path) as use:
        write(tmp_path / "sys/fs/cgroup", {stat: counts.format(70, 22, 9 * scale)})
        clock.perf_counter = lambda: 7.0
    assert use.throttled_share == 0.5  # each of 8 cores was stopped for 1 s of 2
    assert use.waiting_share is None  # this system has no scheduler statistics


def test_waiting_during_the_scans_is_not_the_blocks(tmp_path, monkeypatch):
    task, now = f"proc/{os.getpid()}/task/{threading.get_native_id()}/schedstat", [1.0, 1.0]

    def spend(running, waiting):
        now[:] = now[0] + running, now[1] + waiting
        write(tmp_path, {task: f"{now[0] * 1e9:.0f} {now[1] * 1e9:.0f} 1"})

    clock = types.SimpleNamespace(perf_counter=lambda: sum(now), process_time=lambda: now[0])
    monkeypatch.setattr(cores, "time", clock)
    monkeypatch.setattr(cores, "_family", lambda root: spend(0, 3) or {os.getpid(): []})
    with cores.watch(tmp_path) as use:
        spend(1, 4)
    assert (use.waiting_share, use.wanted) == pytest.approx((0.8, 1))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_hyperthreads_are_picked_last(tmp_path, eight):
    for cpu in range(8):
        pair = f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}"
        write(tmp_path, {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": pair})
    assert cores.pick(5, tmp_path) == [0, 2, 4, 6, 1]
    assert cores.available(tmp_path).physical == 4
    with pytest.raises(InputError, match="cannot run on 9 cores: this process may use 1 to 8"):
        cores.pick(9, tmp_path)


@needs_schedstat
def test_three_busy_processes_on_one_core_each_wait_for_the_other_two():
    before = cores.allowed()
    os.sched_setaffinity(0, before[:1])
    spin = [sys.executable, "-S", "-c", "while True: pass"]
    rivals = [subprocess.Popen(spin) for _ in range(2)]
    began = time.perf_counter()
    try:
        with cores.watch() as use:
            start = time.thread_time()
            while time.thread_time() - start < 0.15:
                pass
    finally:
        os.sched_setaffinity(0, before)
        for rival in rivals:
            rival.kill()
            rival.wait()
    # Other load on the machine only adds to the waiting.
    assert use.affinity == 1 and use.busy_threads >= 3
    assert use.waiting_share > 0.5 and use.wanted > 2.2
    assert use.used > 2.2 * 0.15 / (time.perf_counter() - began)


@needs_schedstat
def test_sleeping_is_not_waiting():
    with cores.watch() as use:
        time.sleep(0.5)
    assert use.waiting_share < 0.4
