"""Where a command's output goes: the result to stdout, and all else to stderr."""

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import typer
from rich.console import Console, RenderableType

from warpsmith.base.errors import InputError, WarpsmithError
from warpsmith.report.terminal import text

_PIPED_WIDTH = 110


def show(renderable: RenderableType) -> None:
    Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH).print(renderable)


def result(report: Any, as_json: bool) -> None:
    if as_json:
        typer.echo(report.to_json())
    else:
        show(report)


class Progress:
    """Call it with a line of text. Each is shown with the seconds so far."""

    def __init__(self) -> None:
        self.start = time.monotonic()

    def __call__(self, line: str) -> None:
        stamped = text(f"[{time.monotonic() - self.start:5.1f} s] {line}", "dim")
        Console(stderr=True).print(stamped, soft_wrap=True)


@contextlib.contextmanager
def errors() -> Iterator[None]:
    """Show an error that warpsmith raised on purpose as its message and exit code."""
    try:
        yield
    except WarpsmithError as error:
        Console(stderr=True).print(text(f"error: {error}"), soft_wrap=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


@contextlib.contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Send to stderr whatever is printed, by Python, C or a child process."""
    _flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(saved, 1)
        os.close(saved)


def _flush() -> None:
    sys.stdout.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
