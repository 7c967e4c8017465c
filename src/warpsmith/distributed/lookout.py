"""Names the rank that an ordinary training step waits for in vain.

Ranks post nothing while all is well, so they need not keep in step. The first whose collective
fails, or on NCCL is about to time out, raises an alarm in the store and calls the roll. A thread
answers for each rank that is itself waiting in a collective, and the rest are named.
"""

import contextlib
import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from warpsmith.base.errors import WarpsmithError, first_line
from warpsmith.distributed import watch
from warpsmith.distributed.capturing import refuse_capture
from warpsmith.distributed.copies import Copies
from warpsmith.distributed.team import RankError, Team

ROLL = 5.0  # seconds for the threads to answer, or a tenth of the group's timeout if that is less
_serving: dict["Lookout", Any] = {}  # with the group that `overlap` was given
log = logging.getLogger(__name__)


class Lookout:
    """It does nothing until `serve`. `name` is the kind of model, and `copies` are its groups."""

    def __init__(self, name: str, device: torch.device, copies: Sequence[Copies]) -> None:
        self.what, self.device, self.copies = f"{name}'s collectives", device, copies
        self.failure: WarpsmithError | None = None
        self.queued: watch.Queued | None = None  # on NCCL alone
        self._groups = [*(each.team.group for each in copies), *copies]
        self._team: Team | None = None
        self._timeout = self._asked = 0.0
        self._waits: dict[Callable[[], bool], float] = {}  # whether each goes on, and since when
        self._asking, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="warpsmith-lookout", daemon=True)

    @property
    def serving(self) -> bool:
        return self._team is not None

    def serve(self, team: Team) -> None:
        """All ranks of the team call it. Those with a model of their own are not on this roll."""
        firsts = team.share("overlap", [min(each.team.ranks) for each in self.copies])
        crew, store = _connected(firsts, team.rank), team.own_store()
        if len(crew) < 2 or any(each.name not in ("Gloo", "NCCL") for each in self.copies):
            return
        part: Any = dist.PrefixStore(str(crew[0]), store)
        store = team.ask("overlap", lambda _: part.clone())  # no other wait holds this one up
        ranks, self._timeout = [team.ranks[at] for at in crew], team.timeout
        if self not in _serving:
            self.queued = watch.queued_on(self.device, self._groups)
            team.start("overlap", self._thread)
        self._team = Team(store, crew.index(team.rank), ranks, team.timeout)
        _serving[self] = team.group

    @contextlib.contextmanager
    def relieved(self) -> Iterator[None]:
        """During a search, which has a vigil and a shorter limit."""
        team, self._team = self._team, None
        try:
            yield
        finally:
            self._team = team

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around code that starts collectives or waits for them."""
        if not (team := self._team):
            yield
            return
        self._raise()
        self._waits[inside := lambda: True] = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            if self.failure or isinstance(error, dist.DistError) or watch.is_broken(error):
                raise self._call_the_roll(team, "a collective failed", error) from error
            raise
        finally:
            del self._waits[inside]
        self._raise()

    def follow(self, work: Any) -> None:
        """A collective of gloo's, which goes on in the background."""
        self._waits[lambda: not work.is_completed()] = time.monotonic()

    def mark(self, *streams: Any) -> None:
        """The collectives that NCCL has queued on these streams, by default the current one."""
        if self._team and self.queued and (queued := watch.queued_on(self.device, self._groups)):
            queued.mark(*streams)
            self._waits[queued.busy] = time.monotonic()

    def wrap(self, owner: Any, name: str, streams: Callable[[Any], Sequence[Any]]) -> None:
        """Covers a method. `streams(owner)` is asked first, for where it will queue collectives."""
        setattr(owner, name, _Covered(self, owner, name, streams))

    def check(self) -> None:
        refuse_capture("check()", self.device)
        self.mark()  # behind any replays of a graph
        while self.queued and self._team and not self.failure and self._waited():
            time.sleep(0.001)
        self._raise()

    def close(self) -> None:
        _serving.pop(self, None)
        self._closed.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1.0)

    def _raise(self) -> None:
        if self.failure:
            raise self.failure

    def _waited(self) -> float:
        """Seconds that the oldest wait has lasted, or 0 if there is none."""
        for goes_on, since in self._waits.copy().items():
            if goes_on():
                return max(time.monotonic() - since, 1e-9)
            self._waits.pop(goes_on, None)
        return 0.0

    def _limits(self) -> tuple[float, float]:
        """The groups' timeout, which a program may change as it runs, and the roll's."""
        limit = max(each.backend.options._timeout.total_seconds() for each in self.copies)
        roll = min(ROLL, limit / 10) if self.queued else min(self._timeout, limit)
        return limit, max(roll, 0.01)

    def _run(self) -> None:
        try:
            if self.queued:
                self.queued.attach()
            tick = 0.0
            while not self.failure and not self._closed.wait(tick):
                limit, roll = self._limits()
                tick = min(ROLL, roll) / 10
                if not (team := self._team) or (waited := self._waited()) < tick:
                    continue
                if self.queued and waited > limit - 2 * roll:  # gloo times out by itself
                    self._call_the_roll(team, f"a collective waited {waited:.3g} s")
                elif self._is_alarmed(team, waited):
                    self._call_the_roll(team, "a collective failed")
        except Exception as error:  # a CUDA error, say: nobody may be left waiting for this thread
            self.failure = WarpsmithError(f"{self.what} could not be watched: {error}")
            return
        if self.failure and self.queued:
            # The program may next meet the aborted group in a call of its own, or simply end.
            log.error("%s. The group is aborted.", self.failure)
            self.queued.abort()

    def _is_alarmed(self, team: Team, waited: float) -> bool:
        """Training needs no store, so its loss counts only if the wait that found it is in vain."""
        with self._asking, contextlib.suppress(RankError):
            if team.failure and (team.unanswered or self._asked > time.monotonic() - waited):
                return False
            team.failure, team.timeout, self._asked = None, self._limits()[1], time.monotonic()
            return bool(team.ask(self.what, lambda _: team.store.check(["alarm"])))
        return False

    def _call_the_roll(
        self, team: Team, event: str, error: Exception | None = None
    ) -> WarpsmithError:
        with self._asking:
            if self.failure:
                return self.failure
            team.timeout = self._limits()[1]
            try:
                if error or not team.failure:
                    team.failure = None
                    team.ask(self.what, lambda _: team.store.set("alarm", ""))
                team.share(self.what)
            except RankError as absence:
                self.failure = RankError(f"{event}, and then {absence}", absence.ranks)
            else:
                cause = first_line(error) if error else "all of them wait"
                self.failure = RankError(f"{event}, though every rank is alive: {cause:.200}")
            return self.failure


class _Covered:
    """Stands in for a method of one object, and does not keep that alive."""

    def __init__(
        self, lookout: Lookout, owner: Any, name: str, streams: Callable[[Any], Sequence[Any]]
    ) -> None:
        self.lookout, self.owner, self.streams = lookout, weakref.ref(owner), streams
        self.name, self.earlier = name, vars(owner).get(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._method(),)  # a copy of the model is not covered

    @torch._disable_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        streams = self.streams(self.owner())
        with self.lookout.waiting():
            result = self._method()(*args, **kwargs)
        if streams:
            self.lookout.mark(*streams)
        return result

    def _method(self) -> Any:
        owner = self.owner()
        return self.earlier or functools.partial(getattr(type(owner), self.name), owner)


def _connected(firsts: Sequence[Sequence[int]], rank: int) -> list[int]:
    """Those who share a group with this rank, or with one that does, given each group's first."""
    crew: list[int] = []
    reached = set(firsts[rank])
    while crew != (crew := [at for at, own in enumerate(firsts) if reached.intersection(own)]):
        reached.update(first for at in crew for first in firsts[at])
    return crew


def lookouts_of(counts: Callable[[Any], bool]) -> list[Lookout]:
    return [lookout for lookout, its in list(_serving.items()) if counts(its)]
