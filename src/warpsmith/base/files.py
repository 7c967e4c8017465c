"""Writing users' files so that a reader sees the whole of one, whenever the writer dies."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from warpsmith.base.errors import InputError


def require_plain(path: Path) -> None:
    """Replacing a device or a pipe, such as /dev/null, would remove it."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a plain file")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well. Missing folders are made."""
    aside = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        require_plain(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with aside.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            aside.replace(path)
        finally:
            aside.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
