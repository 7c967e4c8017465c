"""What Python 3.12 does once the main thread has ended, for any version and at any time."""

import _thread
import contextlib
import threading
from unittest import mock


@contextlib.contextmanager
def no_more_threads():
    refusal = RuntimeError("can't create new thread at interpreter shutdown")
    with (
        mock.patch.object(threading.Thread, "start", side_effect=refusal),
        mock.patch.object(_thread, "start_new_thread", side_effect=refusal),
    ):
        yield
