"""Writing users' files so that a reader sees the whole of one, whenever the writer dies."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from warpsmith.base.errors import InputError


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def _require_plain(path: Path) -> None:
    """Replacing a device or a pipe, such as /dev/null, would remove it."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a plain file")


def _target(path: Path) -> Path:
    """A link is written through. Replacing it would leave its target stale."""
    return Path(os.path.realpath(path)) if os.path.islink(path) else path


def require_writable(path: Path) -> None:
    """Raise now whatever would lose a result after a long run."""
    folder = _target(path).parent
    if not os.path.isdir(folder):
        raise InputError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: its folder is read-only")
    with _explained(path):  # its name may be too long
        _require_plain(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well. Missing folders are made."""
    target = _target(path)
    aside = target.parent / f".{uuid.uuid4().hex}.partial"
    with _explained(path):
        _require_plain(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with aside.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            aside.replace(target)
        finally:
            aside.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
