"""The cores that this process really has, and whether it had to wait for them.

`os.cpu_count` describes the machine. A container or a batch job gets less: an affinity mask, or a
cgroup's quota of CPU time a period. Everything here is read from /proc and the cgroup folders, and
what a system does not offer is left as None.
"""

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from warpsmith.base.affinity import allowed
from warpsmith.base.errors import InputError
from warpsmith.report.profile import CoresRecord

_ROOT = Path("/")
_BUSY_SHARE = 0.1


def available(root: Path = _ROOT) -> CoresRecord:
    """The limits alone. `root` holds the folders proc and sys."""
    cpus = allowed()
    quota = min((group.quota for group in _limiting_groups(root)), default=None)
    siblings = [_siblings(cpu, root) for cpu in cpus]
    return CoresRecord(
        available=min(len(cpus), quota or len(cpus)),
        machine=max(os.cpu_count() or 1, len(cpus)),
        affinity=len(cpus),
        quota=quota,
        physical=len(set(siblings)) if all(siblings) else None,
    )


@contextlib.contextmanager
def watch(root: Path = _ROOT) -> Iterator[CoresRecord]:
    """The record is completed when the block ends. The calling thread counts as the launcher.

    Nothing runs meanwhile, so the program is not disturbed. The price: the waiting of a thread
    that ends inside the block is not seen, though its CPU time is.
    """
    record, groups = available(root), list(_limiting_groups(root))
    launcher = root / f"proc/{os.getpid()}/task/{threading.get_native_id()}"
    # Scanning /proc takes long on a starved machine. The launcher's counters are read inside the
    # scans, and all others in the same order both times, so each covers what its clock does.
    before = _sample(root, groups)
    own, start = _schedstat(launcher), time.perf_counter()
    yield record
    own, inside = _since(own, _schedstat(launcher)), time.perf_counter() - start
    after = _sample(root, groups)
    seconds = after.clock - before.clock
    record.used = max(after.cpu - before.cpu, 0.0) / seconds
    if own:
        spent = [_since(before.threads.get(tid), now) for tid, now in after.threads.items()]
        record.waiting_share = min(own[1] / inside, 1.0)
        record.wanted = record.used + sum(waiting for _, waiting in spent) / seconds
        record.busy_threads = sum(sum(each) >= _BUSY_SHARE * seconds for each in spent)
    if groups:
        stopped, throttled_periods, periods = max(map(_since, before.throttling, after.throttling))
        # The kernel sums the time over the cores on which the group had something to run.
        stopped /= max(min(record.affinity, record.busy_threads or record.affinity), 1)
        record.throttled_share = min(stopped / seconds, throttled_periods / max(periods, 1))


def most(root: Path = _ROOT) -> int:
    """The largest budget of whole cores that would not be throttled, and at least one."""
    return max(int(available(root).available), 1)


def pick(count: int, root: Path = _ROOT) -> list[int]:
    """So many of the allowed cores, on separate physical cores as far as there are any."""
    if not hasattr(os, "sched_setaffinity"):
        raise InputError("a budget of cores needs CPU affinity, which this system does not have")
    if not 1 <= count <= most(root):
        raise InputError(f"cannot run on {count} cores: this process may use 1 to {most(root)}")
    cpus = allowed()
    physical = [_siblings(cpu, root) or cpu for cpu in cpus]
    turn = {cpu: physical[:at].count(physical[at]) for at, cpu in enumerate(cpus)}
    return sorted(cpus, key=turn.__getitem__)[:count]


def confine(pid: int, cpus: Iterable[int]) -> None:
    """Move every thread of a process, since affinity belongs to threads."""
    cpus = set(cpus)
    for task in _tasks(pid, _ROOT):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(task.name), cpus)


@dataclass(frozen=True)
class _Group:
    folder: Path
    quota: float

    def throttling(self) -> tuple[float, ...]:
        """Seconds throttled, periods throttled and periods, so far."""
        found = dict(re.findall(r"^(\w+) (\d+)$", _read(self.folder / "cpu.stat"), re.MULTILINE))
        seconds = int(found.get("throttled_usec", 0)) / 1e6
        seconds += int(found.get("throttled_time", 0)) / 1e9  # version 1
        return seconds, int(found.get("nr_throttled", 0)), int(found.get("nr_periods", 0))


class _Sample(NamedTuple):
    threads: dict[int, tuple[float, ...]]
    cpu: float
    throttling: list[tuple[float, ...]]
    clock: float


def _sample(root: Path, groups: list[_Group]) -> _Sample:
    family = _family(root)
    threads, cpu = _threads(family, root), _cpu_seconds(family)
    return _Sample(threads, cpu, [group.throttling() for group in groups], time.perf_counter())


def _limiting_groups(root: Path) -> Iterator[_Group]:
    """A quota on any ancestor binds too."""
    for mount, inside in _cgroups(root):
        for folder in (mount / part for part in (inside, *inside.parents)):
            words = _read(folder / "cpu.max").split() or [
                _read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")
            ]
            # No limit is "max" in version 2, and -1 in version 1.
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                yield _Group(folder, int(words[0]) / int(words[1]))


def _cgroups(root: Path) -> Iterator[tuple[Path, PurePosixPath]]:
    """Each mount that may hold the CPU controller, and this process's folder inside it."""
    paths = {}
    for controllers, path in re.findall(
        r"^\d+:(.*?):(.*)$", _read(root / "proc/self/cgroup"), re.M
    ):
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = r"^\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) \S+ (\S+)$"
    for top, mount, kind, options in re.findall(mounts, _read(root / "proc/self/mountinfo"), re.M):
        if kind in paths and (kind == "cgroup2" or "cpu" in options.split(",")):
            # A container may be told a path on its host, and have only its own folder mounted.
            path, top = paths[kind], _unescaped(top)
            visible = path.is_relative_to(top) and ".." not in path.parts
            yield root / _unescaped(mount), path.relative_to(top) if visible else PurePosixPath()


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _siblings(cpu: int, root: Path) -> str:
    return _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")


def _threads(pids: Iterable[int], root: Path) -> dict[int, tuple[float, ...]]:
    tasks = (task for pid in pids for task in _tasks(pid, root))
    return {int(task.name): times for task in tasks if (times := _schedstat(task))}


def _schedstat(task: Path) -> tuple[float, ...]:
    """Seconds running and waiting. A kernel that keeps no count has no file, or shows zeros."""
    words = _read(task / "schedstat").split()
    return tuple(int(word) / 1e9 for word in words[:2]) if words and words[-1] != "0" else ()


def _cpu_seconds(family: dict[int, list[str]]) -> float:
    """Of this process, its ended children, and its living descendants with theirs."""
    ticks = sum(int(word) for stat in list(family.values())[1:] for word in stat[11:15])
    times = os.times()
    living = ticks / os.sysconf("SC_CLK_TCK") if ticks else 0.0
    return time.process_time() + times.children_user + times.children_system + living


def _family(root: Path) -> dict[int, list[str]]:
    """This process and then its descendants, each with the fields of `stat` after its name."""
    children: dict[int, dict[int, list[str]]] = {}
    for folder in (root / "proc").glob("[0-9]*"):
        if stat := _read(folder / "stat").rpartition(")")[2].split():
            children.setdefault(int(stat[1]), {})[int(folder.name)] = stat
    family: dict[int, list[str]] = {os.getpid(): []}
    for parent in (queue := [os.getpid()]):
        family |= (found := children.pop(parent, {}))
        queue.extend(found)
    return family


def _tasks(pid: int, root: Path) -> list[Path]:
    try:
        return list((root / f"proc/{pid}/task").iterdir())
    except OSError:  # it has ended
        return []


def _since(before: tuple[float, ...] | None, now: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(max(new - old, 0) for old, new in zip(before, now)) if before else now


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
