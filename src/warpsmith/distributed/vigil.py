"""Keeps a search's ranks from waiting for one whose trial has failed.

The others are by then inside a collective or a wait for the GPU, and cannot ask. So a ledger's
thread listens for as long as the search lasts, and aborts their communicators.
"""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any, Self

import torch

from warpsmith.base.errors import WarpsmithError
from warpsmith.distributed.aborting import abort_all
from warpsmith.distributed.ledger import Ledger
from warpsmith.distributed.team import RankError, Team
from warpsmith.distributed.threads import Answer
from warpsmith.measure.timing import wait

GRACE = 5.0  # seconds for the others to fail in the same call, which leaves the groups usable


class Vigil:
    """A rank raises its own error, and the others a RankError that quotes it.

    All ranks enter it together. `groups` are what the trials communicate through.
    """

    def __init__(self, what: str, team: Team, device: torch.device, groups: Sequence[Any]) -> None:
        self.what, self.team, self.device, self.groups = what, team, device, groups
        self._notes, self._passed = team.own_store(), json.dumps([f"the end of {what}", {}])
        self._ledger = Ledger(team, self)

    def __enter__(self) -> Self:
        self._ledger.stir()
        return self

    def passed(self) -> None:
        """After each call of the work, so that a rank that is stuck in one is named."""
        self._ledger.enter(self._passed, hold=False)

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        with contextlib.closing(self._ledger):
            if not isinstance(error, Exception):
                return
            own = not (isinstance(error, RankError) or self._ledger.failure)
            if own:
                note = f"{type(error).__name__}: {error!s:.300}"
                self._ask(lambda: self._notes.set(str(self.team.rank), note))
            if self._all_give_up():
                return
            named = error if isinstance(error, RankError) else self.team.failure
            self.team.failure = cause = self._ask(self._blame) or named
            if cause and not own and cause is not error:
                raise cause from error

    def attach(self) -> None:
        pass

    def busy(self) -> bool:
        """Always, since the host too may be what waits for another rank."""
        return True

    def abort(self) -> None:
        cause = self._ledger.failure or f"the ranks fell out of step in {self.what}"
        self.team.failure = self.team.failure or RankError(str(cause), getattr(cause, "ranks", ()))
        abort_all(self.groups)

    def _all_give_up(self) -> bool:
        """If not, the ledger fails, and so has the groups aborted on every rank."""
        try:
            with self._briefly():
                self._ledger.enter(json.dumps([f"an error in {self.what}", {}]), hold=True)
        except WarpsmithError:
            return False
        # If some got further than others, their collectives would never end.
        timer = threading.Timer(self.team.timeout, self.abort)
        try:
            timer.start()
        except RuntimeError:  # the program is ending, and nothing would limit the wait
            if self.device.type != "cpu":  # there the ranks go on together, having nothing to await
                self.abort()
            return True
        try:
            with contextlib.suppress(RuntimeError):
                wait(self.device)
        finally:
            timer.cancel()
        return True

    def _blame(self) -> RankError | None:
        if not (failed := [at for at in range(self.team.size) if self._notes.check([str(at)])]):
            return None
        ranks, note = [self.team.ranks[at] for at in failed], self._notes.get(str(failed[0]))
        return RankError(f"rank {ranks[0]} failed in {self.what}: {note.decode()}", ranks)

    def _ask(self, question: Callable[[], Answer]) -> Answer | None:
        """None if the store is lost, where a plain call of it might never end."""
        with contextlib.suppress(RankError), self._briefly():
            if not self.team.store_lost:
                return self.team.ask(self.what, lambda _: question())
        return None

    @contextlib.contextmanager
    def _briefly(self) -> Iterator[None]:
        timeout = self.team.timeout
        self.team.timeout = min(timeout, GRACE)
        try:
            yield
        finally:
            self.team.timeout = timeout
