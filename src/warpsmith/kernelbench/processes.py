"""Forking, watching and ending processes. Linux only: it reads /proc."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from warpsmith.kernelbench import windows
from warpsmith.kernelbench.verdict import Failed, Rules
from warpsmith.kernelbench.wire import Channel, Tensors

_PR_SET_PDEATHSIG = 1
_PAGE = resource.getpagesize()
_LONGEST_LOG = 2**24
_LOOK_EVERY = 0.1


def half_of_memory() -> float:
    return os.sysconf("SC_PHYS_PAGES") * _PAGE / 2


class Process:
    """A fork that runs `main` in a session of its own, and dies with its parent.

    It may use `seconds` in all while it is waited for, and `memory` bytes with its descendants.
    """

    def __init__(
        self, main: Callable[[Channel], None], log: Path, seconds: float, memory: float
    ) -> None:
        self._log, self._seconds, self._memory = log, seconds, memory
        self._used, self._since, self._looked = 0.0, time.monotonic(), time.monotonic()
        self._ended = False
        self.excused = False  # while set, its time does not count
        self.also: Callable[[], None] = lambda: None  # run at each look
        (ours, theirs), window = socket.socketpair(), windows.on_host()
        self.pid = os.fork()
        if not self.pid:
            _become(lambda: main(Channel(theirs, window=window)), theirs, log)
        theirs.close()
        self._link, self.channel = ours, Channel(ours, self._watch, window)

    @classmethod
    def under(cls, rules: Rules, main: Callable[[Channel], None], log: Path) -> "Process":
        memory = rules.memory_gb * 2**30 if rules.memory_gb else half_of_memory()
        return cls(main, log, rules.timeout, memory)

    def ask(
        self,
        message: dict[str, Any] | None,
        tensors: Tensors | None = None,
        device: torch.device | str = "cpu",
    ) -> tuple[dict[str, Any], Tensors]:
        """Send the message, if any, and wait for an answer. Raises Failed if none comes."""
        self._since = time.monotonic()
        try:
            if message is not None:
                self.channel.send(message, tensors)
            return self.channel.receive(device)
        except EOFError:
            raise self._death() from None
        except ValueError as error:
            raise Failed("tampering", f"it wrote to the judge's channel: {error}") from None
        finally:
            self._used += 0.0 if self.excused else time.monotonic() - self._since

    def tell(self, message: dict[str, Any]) -> None:
        """Send a short message, whose answer a later `ask(None)` waits for."""
        self._since = time.monotonic()
        with contextlib.suppress(EOFError):  # which that will report
            self.channel.send(message)

    def end(self) -> int:
        """Kill it and all that it started. Its exit code, which is negative for a signal."""
        if self._ended:
            return 0
        self._ended = True
        self._link.close()
        end_session(self.pid)
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)  # it may not have its session yet
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def _watch(self) -> None:
        now = time.monotonic()
        if now - self._looked < _LOOK_EVERY:
            return
        self._looked = now
        self.also()
        if not self.excused and self._used + now - self._since > self._seconds:
            raise Failed("timeout", f"it was still running after {self._seconds:g} s")
        if sum(_session(self.pid).values()) > self._memory:
            raise Failed("out_of_memory", f"it took more than {self._memory / 2**30:.3g} GiB")
        if self._exited():  # a process that it started may be holding the channel open
            try:
                self._link.recv(1, socket.MSG_PEEK)
            except OSError:
                raise EOFError from None
        with contextlib.suppress(OSError):
            if self._log.stat().st_size > _LONGEST_LOG:
                os.truncate(self._log, 0)

    def _exited(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def _death(self) -> Failed:
        deadline = time.monotonic() + 2
        while not self._exited() and time.monotonic() < deadline:
            time.sleep(0.005)
        code, last = self.end(), ""
        with contextlib.suppress(OSError):
            last = self._log.read_bytes()[-1500:].decode(errors="replace").strip()
        how = f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
        detail = f"its process {how}" + (f"\n{last}" if last else "")
        return Failed(
            "illegal_access" if -code in (signal.SIGSEGV, signal.SIGBUS) else "crash", detail
        )


def end_session(leader: int) -> None:
    """Build tools put their compilers in groups of their own, so one group is not enough."""
    for _ in range(3):
        if not (members := _session(leader)):
            return
        for pid in members:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)


def _session(leader: int) -> dict[int, int]:
    """The resident bytes of each live process in a session."""
    members = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            if os.getsid(int(name)) == leader:
                fields = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
                if fields[0] != b"Z":
                    members[int(name)] = int(fields[21]) * _PAGE
    return members


def _become(main: Callable[[], None], link: socket.socket, log: Path) -> None:
    code = 1
    try:
        os.setsid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # The parent's channels are replaced, not closed: objects here still hold their numbers.
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                kind = os.readlink(f"/proc/self/fd/{number}")
                if number != link.fileno() and kind.startswith(("socket:", "pipe:")):
                    os.dup2(nothing, number)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for source, number in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(source, number)
        main()
        code = 0
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(code)
