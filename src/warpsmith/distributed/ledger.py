"""Compares the calls that ranks have queued, in a thread, while their GPUs get on with them.

Each rank keeps one page in the store, with the calls that some rank has not yet compared. It is
rewritten, and the others are read, only while this rank has calls open.
"""

import json
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import torch.distributed as dist

from warpsmith.base.errors import InputError, WarpsmithError
from warpsmith.distributed.team import RankError, Team

_PAUSE, _FIRST_PAUSE = 0.1, 0.0005  # seconds between readings: unattended, and for one who waits
_BLANK = {"first": 0, "texts": [], "calls": [], "compared": 0, "beat": 0, "busy": False}


class Queue(Protocol):
    """The calls that this rank's GPU has been given."""

    def attach(self) -> None: ...  # readies the thread that calls it to ask
    def busy(self) -> bool: ...
    def abort(self) -> None: ...


class Ledger:
    def __init__(self, team: Team, queue: Queue) -> None:
        self.team, self._queue = team, queue
        self.failure: WarpsmithError | None = None
        self._store = team.own_store()
        self._keys = [str(rank) for rank in range(team.size)]
        # A call is its text, whether it waits to be compared before it is queued, and its time.
        self._calls: deque[tuple[str, bool, float]] = deque()
        self._first = self._compared = self._beat = 0
        self._refusal: InputError | None = None
        self._heard = [(0, 0.0)] * team.size  # each rank's latest beat, and when that was new
        self._checking = self._open = self._closed = False
        self._pause = _PAUSE
        self._changed, self._hurry = threading.Condition(), threading.Event()
        self._ended = threading.Event()  # by a failure, or with the last reading
        # Both now: by the time of a failure, Python may start no more threads.
        self._thread = threading.Thread(target=self._run, name="warpsmith-ledger", daemon=True)
        self._aborting = threading.Thread(target=self._abort, name="warpsmith-abort", daemon=True)
        for thread in self._thread, self._aborting:
            team.start("watching the collectives", thread)

    def enter(self, text: str, hold: bool) -> None:
        """With `hold`, returns only once all ranks have entered the same."""
        with self._changed:
            self._raise()
            self._calls.append((text, hold, time.monotonic()))
            self.stir()
            if hold:
                self._await(self._all_compared)
                refusal, self._refusal = self._refusal, None
                if refusal:
                    raise refusal

    def stir(self) -> None:
        """To be called when the GPU has been given more."""
        with self._changed:
            if not self._open:
                self._open = True
                self._changed.notify_all()

    def check(self) -> None:
        """Returns once every call has been compared and has finished."""
        with self._changed:
            self._raise()
            self._checking = True
            self.stir()
            try:
                self._await(lambda: self._all_compared() and not self._queue.busy())
            finally:
                self._checking = False

    def close(self) -> None:
        """Leaves a last page, so that no rank takes this one for dead."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._hurry.set()
        for thread in self._thread, self._aborting:  # the group may be destroyed next
            if thread is not threading.current_thread():
                thread.join(1.0)

    def _all_compared(self) -> bool:
        return self._compared == self._first + len(self._calls)

    def _raise(self) -> None:
        if self.failure:
            raise self.failure
        if self._closed:
            raise InputError("these collectives were closed")

    def _await(self, ready: Callable[[], bool]) -> None:
        self._pause, start = _FIRST_PAUSE, time.monotonic()
        self._hurry.set()
        while not self.failure and not ready():
            self._changed.wait(0.001)
            # The thread gives its verdict well before this, unless the store has stopped answering.
            if time.monotonic() - start > 2 * self.team.timeout + 1:
                self.fail(self.team.lost_store("a collective"))
        self._raise()

    def _run(self) -> None:
        try:
            self._queue.attach()
            store, since = self._store.clone(), None  # a connection that no other wait holds up
            for key in self._keys:
                store.compare_set(key, "", json.dumps(_BLANK))
            while not self._closed and not self.failure:
                with self._changed:
                    self._changed.wait_for(lambda: self._open or self._closed)
                    if self._closed:
                        break
                    self._open = False
                    busy = self._queue.busy()
                    page = self._page(busy)
                store.set(self._keys[self.team.rank], page)
                pages = [json.loads(text) for text in store.multi_get(self._keys)]
                with self._changed:
                    since = (since or time.monotonic()) if self._checking and busy else None
                    self._read(pages, busy, since)
                    self._open |= busy or not self._all_compared()
                    self._changed.notify_all()
                    pause, self._pause = self._pause, min(2 * self._pause, _PAUSE)
                self._hurry.wait(pause)
                self._hurry.clear()
            with self._changed:
                page = self._page(False)
            store.set(self._keys[self.team.rank], page)
        except dist.DistError as error:
            if not self._closed:
                self.fail(self.team.lost_store("a collective", error))
        except Exception as error:  # a CUDA error, say: nobody may be left waiting for this thread
            self.fail(WarpsmithError(f"the collectives could not be watched: {error}"))
        self._ended.set()

    def _abort(self) -> None:
        """NCCL's kernels leave at once, but its abort may not return while a graph lives."""
        self._ended.wait()
        if self.failure:
            self._queue.abort()

    def _page(self, busy: bool) -> str:
        self._beat += 1
        texts: dict[str, int] = {}
        calls = [[texts.setdefault(text, len(texts)), held] for text, held, _ in self._calls]
        page = {"first": self._first, "texts": list(texts), "calls": calls, "beat": self._beat}
        page |= {"compared": self._compared, "busy": busy, "checking": self._checking}
        if self.failure:
            page["failure"] = str(self.failure), getattr(self.failure, "ranks", None)
        return json.dumps(page)

    def _read(self, pages: list[dict[str, Any]], busy: bool, checking_since: float | None) -> None:
        for page in pages:
            if "failure" in page:
                words, ranks = page["failure"]
                return self.fail(InputError(words) if ranks is None else RankError(words, ranks))
        ends = [page["first"] + len(page["calls"]) for page in pages]
        while self._compared < min(ends) and not self.failure:
            entries = [page["calls"][self._compared - page["first"]] for page in pages]
            texts = [page["texts"][entry[0]] for page, entry in zip(pages, entries)]
            self._compared += 1
            if len(set(texts)) > 1 and (error := self.team.difference([*map(json.loads, texts)])):
                if all(held for _, held in entries):  # nothing was queued, so nothing is spoilt
                    self._refusal = error
                else:
                    self.fail(error)
        while self._first < min(page["compared"] for page in pages):
            self._calls.popleft()
            self._first += 1
        if not self.failure:
            self._find_absent(pages, ends, busy, checking_since)

    def _find_absent(
        self, pages: list[dict[str, Any]], ends: list[int], busy: bool, since: float | None
    ) -> None:
        now, limit = time.monotonic(), self.team.timeout
        for at, page in enumerate(pages):
            if page["beat"] != self._heard[at][0] or not page["busy"]:
                self._heard[at] = page["beat"], now
        silent = [at for at, (_, when) in enumerate(self._heard) if now - when > limit]
        if busy and silent:
            return self.fail(self.team.lost(silent, "the end of a collective"))
        if self._compared < ends[self.team.rank]:
            text, _, entered = self._calls[self._compared - self._first]
            if now - entered > limit:
                absent = [at for at, end in enumerate(ends) if end <= self._compared]
                return self.fail(self.team.lost(absent, json.loads(text)[0]))
        if since and now - since > 1.5 * limit:  # a graph's calls are on no page
            quiet = [at for at, page in enumerate(pages) if not page.get("checking")]
            self.fail(self.team.lost(quiet or range(len(pages)), "the end of the queued work"))

    def fail(self, error: WarpsmithError) -> None:
        with self._changed:
            if not self.failure:
                self.failure = error
                self._hurry.set()  # to put it on the page
                self._ended.set()
            self._changed.notify_all()
