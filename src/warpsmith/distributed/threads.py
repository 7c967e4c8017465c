"""Threads for calls that may never return, so that the caller can stop waiting.

Some are started beforehand and all are kept, since Python may start none while the program ends:
3.12 refuses in an `atexit` handler, which is where a program may well close its communicator.
"""

import _thread
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

SPARE = 8  # two questions to the store, and the six aborts of a model with two groups
Answer = TypeVar("Answer")
Inbox = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]
_idle: list[Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)  # a child has none of the threads


def keep_spares() -> None:
    with contextlib.suppress(RuntimeError):
        while len(_idle) < SPARE:
            _idle.append(_start())


def aside(job: Callable[[], Answer]) -> Future[Answer] | None:
    """Starts the job at once in another thread. None if all are busy and Python starts no more."""
    try:
        inbox = _idle.pop()
    except IndexError:
        try:
            inbox = _start()
        except RuntimeError:
            return None
    answer: Future[Answer] = Future()
    inbox.put((job, answer))
    keep_spares()  # this one may never be back
    return answer


def _start() -> Inbox:
    """Unknown to `threading`: `resident` stops batching if that counts a second thread."""
    inbox: Inbox = SimpleQueue()
    _thread.start_new_thread(_serve, (inbox,))
    return inbox


def _serve(inbox: Inbox) -> None:
    while True:
        _do_one(inbox)  # whose frame ends, so that an idle thread keeps no group or store alive


def _do_one(inbox: Inbox) -> None:
    job, answer = inbox.get()
    outcome: Any
    tell: Callable[[Any], None]
    try:
        outcome, tell = job(), answer.set_result
    except BaseException as error:
        outcome, tell = error, answer.set_exception
    del job  # a destructor that comes back while Python ends aborts the process
    vars(threading)["_active"].pop(_thread.get_ident(), None)  # a job that logs is entered there
    _idle.append(inbox)  # before the caller goes on, whose next job may need this thread
    tell(outcome)
