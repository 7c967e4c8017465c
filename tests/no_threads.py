"""What Python 3.12 does once the main thread has ended, for any version and at any time."""

import threading
from unittest import mock


def no_more_threads():
    refusal = RuntimeError("can't create new thread at interpreter shutdown")
    return mock.patch.object(threading.Thread, "start", side_effect=refusal)
