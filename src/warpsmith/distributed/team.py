"""The ranks of a process group, and how they tell each other small things.

It goes through the group's store and never through its collectives. So it works while those are
stuck, every wait has a limit, and it is known which rank did not come.
"""

import contextlib
import itertools
import json
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import torch.distributed as dist

from warpsmith.base.errors import InputError, WarpsmithError, first_line
from warpsmith.distributed.threads import Answer, aside, keep_spares

TIMEOUT = 60.0  # seconds, for every wait that is given none
LONGEST = 1e8  # three years: the clocks of gloo, of threads and of kernels overflow not far beyond
STORE_GRACE = 5.0  # seconds more, for the store itself to answer
_ABSENT = b"absent"  # no JSON text


class RankError(WarpsmithError):
    """A rank died, or did not come in time. `ranks` has the global numbers of all such."""

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


def named(ranks: Sequence[int]) -> str:
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def _sides(ranks: Sequence[int], values: Sequence[str]) -> str:
    sides = defaultdict(list)
    for rank, value in zip(ranks, values, strict=True):
        sides[value].append(rank)
    return "; ".join(f"{value} on {named(side)}" for value, side in sides.items())


def seconds(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise InputError(f"timeout is a number of seconds, not {timeout!r:.40}")
    if not 0 < timeout < math.inf:
        raise InputError(f"timeout is a finite number of seconds above 0, not {timeout}")
    return min(timeout, LONGEST)


class Team:
    """All ranks make their teams, and call each one's methods, in the same order."""

    def __init__(
        self, store: Any, rank: int, ranks: Sequence[int], timeout: float, group: Any = None
    ) -> None:
        self.store, self.group, self.timeout = store, group, seconds(timeout)
        self.rank, self.size = rank, len(ranks)
        self.ranks = tuple(ranks)  # the global number of each, which messages use
        self.failure: RankError | None = None  # after one, the ranks are out of step for good
        self.store_lost = False
        self._overdue: futures.Future[Any] | None = None  # the latest answer that was given up
        self._round, self._stores = 0, itertools.count()
        keep_spares()

    @classmethod
    def of(cls, group: Any = None, timeout: float = TIMEOUT) -> "Team":
        """A new one. It waits for no rank."""
        if not (dist.is_available() and dist.is_initialized()):
            raise InputError(
                "there is no process group: start the program with torchrun, and call "
                "torch.distributed.init_process_group() first"
            )
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise InputError(f"rank {dist.get_rank()} is not in a process group {group!r:.40}")
        store = group.get_group_store()
        team = cls(store, group.rank(), dist.get_process_group_ranks(group), timeout, group)
        # Counted in the store: torchrun's outlives a group, and the next has the same name.
        number = team.ask("a first call", lambda _: store.add(f"warpsmith/teams/{team.rank}", 1))
        team.store = dist.PrefixStore(f"warpsmith/{number}", store)
        return team

    @classmethod
    def local(cls, size: int, timeout: float = TIMEOUT) -> list["Team"]:
        """Ranks within this process, with no group. Each needs a thread to call `share`."""
        store = dist.HashStore()
        return [cls(store, rank, range(size), timeout) for rank in range(size)]

    def share(self, what: str, value: Any = None) -> list[Any]:
        """Every rank's JSON value. `what` is the call in the user's words, such as "all_reduce"."""
        if self.failure:
            raise self.failure
        own = json.dumps([what, value])
        texts = self.ask(what, lambda left: self._exchange(own, left))
        if absent := [at for at, text in enumerate(texts) if text == _ABSENT]:
            raise self.lost(absent, what)
        calls, values = zip(*map(json.loads, texts), strict=True)
        if error := self.difference([(call, {}) for call in calls]):
            raise error
        return list(values)

    def agree(self, what: str, **facts: Any) -> None:
        """Raises InputError on every rank, unless all give the same."""
        if error := self.difference([(what, given) for given in self.share(what, facts)]):
            raise error

    def difference(self, calls: Sequence[Any]) -> InputError | None:
        """The error to raise unless all are the same. Each is a call and its facts, or None.

        The fact `fault` is a rank's own refusal of its input.
        """
        ranks = [rank for rank, call in zip(self.ranks, calls, strict=True) if call]
        whats, everyone = zip(*filter(None, calls), strict=True)
        if len(set(whats)) > 1:
            return InputError(f"the ranks make different calls: {_sides(ranks, whats)}")
        faults = [given.get("fault") for given in everyone]
        if len(set(faults)) > 1:
            rank, words = next(pair for pair in zip(ranks, faults, strict=True) if pair[1])
            return InputError(f"on rank {rank}: {words}")
        for name in dict.fromkeys(name for given in everyone for name in given):
            if len(set(values := [json.dumps(given.get(name)) for given in everyone])) > 1:
                sides = _sides(ranks, values)
                return InputError(f"{whats[0]}: {name} differs between ranks: {sides}")
        return None

    def own_store(self) -> Any:
        """A part of the store that all ranks share, and nothing else uses."""
        return dist.PrefixStore(f"own/{next(self._stores)}", self.store)

    def lost(self, absent: Sequence[int], what: str) -> RankError:
        """The error to raise for these ranks of the team. Every later call raises it too."""
        ranks = [self.ranks[at] for at in absent]
        words = f"{named(ranks)} did not reach {what} within {self.timeout:g} s"
        self.failure = RankError(f"{words}: dead, stuck, or in another call", ranks)
        return self.failure

    def lost_store(self, what: str, error: Exception | None = None) -> RankError:
        self.store_lost, cause = True, first_line(error) if error else "it does not answer"
        words = f"the ranks' store was lost during {what}: rank 0 or its node has died"
        self.failure = RankError(f"{words} ({cause:.200})", [0])
        return self.failure

    def start(self, what: str, thread: threading.Thread) -> None:
        try:
            thread.start()
        except RuntimeError:
            raise self._no_thread(what) from None

    def _no_thread(self, what: str) -> RankError:
        """This rank stays away from the call, and so is out of step like any that does."""
        own = self.ranks[self.rank]
        self.failure = RankError(
            f"{what} needs a thread on rank {own} to keep its time limit, and Python starts no "
            "more: make the call before the main thread ends",
            [own],
        )
        return self.failure

    def _exchange(self, text: str, left: threading.Event) -> list[bytes]:
        """A key is written once: by its rank, or by one that has given up waiting for it. So a rank
        that comes too late learns so, and all reach the same verdict."""
        store, start, self._round = self.store, time.monotonic(), self._round + 1
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        store.compare_set(keys[self.rank], "", text)
        while not store.check(keys):  # the store's own wait cannot be left, and holds up others
            if (waited := time.monotonic() - start) > self.timeout:
                for key in keys:
                    store.compare_set(key, "", _ABSENT)
            elif left.wait(min(waited / 64, 0.01)):  # ranks go on together, which timings rely on
                return []
        texts: list[bytes] = store.multi_get(keys)
        if self._round > 1 and _ABSENT not in texts:  # all are here, so all have read it
            store.delete_key(f"{self._round - 1}/{self.rank}")
        return texts

    @property
    def unanswered(self) -> bool:
        """Whether a question that was given up still holds its thread."""
        return bool(self._overdue and not self._overdue.done())

    def ask(self, what: str, question: Callable[[threading.Event], Answer]) -> Answer:
        """In a thread, since a call to a store whose node has frozen ends neither by itself nor at
        Ctrl-C. The event is set when nobody waits for the answer any more."""
        left = threading.Event()
        if not (answer := aside(lambda: question(left))):
            raise self._no_thread(what)
        try:
            with contextlib.suppress(TimeoutError):
                return answer.result(self.timeout)
            return answer.result(STORE_GRACE)
        except TimeoutError:
            self._overdue = answer
            raise self.lost_store(what) from None
        except dist.DistError as error:
            raise self.lost_store(what, error) from None
        finally:
            left.set()
            futures.wait([answer], 0.1)  # one that comes back while Python ends aborts the process
