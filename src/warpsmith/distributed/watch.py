"""Guards the collectives that go to NCCL or gloo, so that a failure is an error with a rank in it.

    with watch.call("all_reduce", elements=x.numel(), dtype=x.dtype):
        watch.wait(dist.all_reduce(x, group=team.group, async_op=True))

gloo ends the process if sizes differ, so there the ranks agree before each call. On NCCL they do
so only the first time a rank meets a call with these facts. Later ones are queued at once and
compared by a thread, which aborts the group if they differ or a rank stays away.
"""

import contextlib
import datetime
import json
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from warpsmith.base.driver import bindings
from warpsmith.base.errors import InputError, Unsupported, WarpsmithError, first_line
from warpsmith.distributed.aborting import abort_all
from warpsmith.distributed.ledger import Ledger
from warpsmith.distributed.team import RankError, Team

_MOST_KNOWN = 2**16
_BROKEN = re.compile(
    r"gloo/|timed out|pair closure|Connection (closed|reset)|Socket (\w+ )?closed", re.IGNORECASE
)


def is_broken(error: RuntimeError) -> bool:
    """gloo's errors have no class of their own."""
    return bool(_BROKEN.search(str(error)))


def usual_device(group: Any) -> torch.device:
    """The current GPU if the group has NCCL, or else the CPU."""
    if group is not None and "nccl" in dist.get_backend_config(group) and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class Queued:
    """How far a GPU has come with the calls: an event behind the latest one on each stream."""

    def __init__(self, device: torch.device, groups: Sequence[Any]) -> None:
        self.device, self.groups = device, groups
        self._events: dict[int, torch.cuda.Event] = {}

    def mark(self, *streams: Any) -> None:
        """None, as by default, is the current stream."""
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                return
            for given in streams or [None]:
                stream = torch.cuda.current_stream() if given is None else given
                event = self._events.get(stream.cuda_stream) or torch.cuda.Event()
                event.record(stream)
                self._events[stream.cuda_stream] = event

    def attach(self) -> None:
        """For another thread, whose questions would otherwise spoil a capture that is under way."""
        torch.cuda.set_device(self.device)
        with contextlib.suppress(Unsupported):
            driver = bindings("driver")
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            driver.cuThreadExchangeStreamCaptureMode(relaxed)

    def busy(self) -> bool:
        return not all(event.query() for event in list(self._events.values()))

    def abort(self) -> None:
        abort_all(self.groups)


def queued_on(device: torch.device, groups: Sequence[Any]) -> Queued | None:
    """None where the backend's calls do not run ahead of the host."""
    on_nccl = device.type == "cuda" and usual_device(groups[0]).type == "cuda"
    return Queued(device, groups) if on_nccl else None


class Watch:
    """All ranks make it, and its calls, in the same order and from one thread at a time.

    `device` is that of the tensors. `groups` are any besides the team's that the calls use.
    """

    def __init__(
        self, team: Team, device: torch.device | None = None, groups: Sequence[Any] = ()
    ) -> None:
        self.team = team
        self._known: dict[str, str] = {}
        self._queued = queued_on(device or usual_device(team.group), [team.group, *groups])
        self._ledger = self._queued and Ledger(team, self._queued)
        if self._ledger:
            weakref.finalize(self, self._ledger.close)  # which also runs when the program ends

    @contextlib.contextmanager
    def call(self, what: str, **facts: Any) -> Iterator[None]:
        """By the end of the block, the current stream must wait for all that the block queued."""
        key = f"{what}{facts}"
        text = self._known.get(key) or json.dumps([what, facts], default=str)
        if not (self._queued and self._ledger):
            self.team.agree(what, **json.loads(text)[1])
            try:
                yield
            except RuntimeError as error:
                if not is_broken(error):
                    raise
                raise self._call_the_roll(what, error) from error
            return
        self._ledger.enter(text, hold=key not in self._known)
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        self._known[key] = text
        try:
            yield
        except dist.DistError as error:
            try:  # NCCL may be the first to miss a rank, and does not say which
                self._ledger.check()
            except WarpsmithError as verdict:
                raise verdict from error
            raise
        self._queued.mark()
        self._ledger.stir()

    def wait(self, work: Any) -> None:
        """Use it for `work.wait()` inside a call: on gloo, that alone has the group's limit."""
        if self._ledger:
            work.wait()
        else:
            work.wait(datetime.timedelta(seconds=max(self.team.timeout, 0.001)))

    def check(self) -> None:
        """Waits for the calls so far and for the current stream, and raises what went wrong."""
        if self._queued and self._ledger and self._known:
            self._queued.mark()
            self._ledger.check()
        if failure := self.failure():
            raise failure

    def failure(self) -> WarpsmithError | None:
        """What every later call will raise, as far as is known without waiting."""
        return (self._ledger.failure if self._ledger else None) or self.team.failure

    def give_up(self, error: WarpsmithError) -> None:
        """For a failure that was found elsewhere. Kernels of these calls may wait behind it."""
        if self._ledger and self._known:
            self._ledger.fail(error)

    def close(self) -> None:
        if self._ledger:
            self._ledger.close()

    def _call_the_roll(self, what: str, error: RuntimeError) -> RankError:
        """The living may first have to wait out their own limit, so they get twice as long."""
        team = self.team
        team.timeout *= 2
        try:
            team.share(f"the end of {what}")
        except RankError as absence:
            return absence
        except InputError:  # some rank finished, and is in its next call
            pass
        finally:
            team.timeout /= 2
        cause = first_line(error)
        team.failure = RankError(f"{what} failed, though every rank is alive: {cause:.200}")
        return team.failure
