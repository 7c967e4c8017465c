"""Ending the kernels of several process groups, of which any may be the one that is stuck."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

from warpsmith.distributed.threads import aside

log = logging.getLogger(__name__)


def abort_all(groups: Iterable[Any]) -> None:
    """All at once: NCCL's abort frees memory, and so may wait for another group's kernel."""
    started = []
    for group in groups:
        if answer := aside(partial(_abort, group)):
            started.append(answer)
        else:
            _abort(group)
    for answer in started:
        answer.result()


def _abort(group: Any) -> None:
    """Its own error must not stop the other aborts, or hide the failure that led here."""
    try:
        group.abort()
    except Exception:
        log.exception("A process group could not be aborted.")
