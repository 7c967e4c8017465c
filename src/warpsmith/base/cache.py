"""The disk cache of kernels and tuning results.

Files are written aside and then renamed, so a reader sees a whole entry or none, whatever other
processes do and whenever they die. The cache only saves time: a damaged entry counts as missing,
and a folder that cannot be written costs a warning.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import re
import shutil
import tempfile
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from warpsmith.base import settings

FORMAT = 1
_PLAIN_NAME = re.compile(r"[a-z0-9_-]{1,100}")
_ABANDONED_SECONDS = 3600


def digest(*parts: str) -> str:
    """A key that depends on every part and on where each one ends."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def read(kind: str, key: str) -> Any | None:
    """The stored value, or None if it is missing or damaged."""
    try:
        checksum, _, body = _entry(kind, key, ".json").read_text("ascii").partition("\n")
    except (OSError, UnicodeError):
        return None
    return json.loads(body) if checksum == digest(kind, key, body) else None


def write(kind: str, key: str, value: Any) -> None:
    """Store a JSON value."""
    body = json.dumps(value)
    try:
        _replace(_entry(kind, key, ".json"), f"{digest(kind, key, body)}\n{body}".encode())
    except OSError as error:
        _warn(error)


def source_file(text: str) -> Path:
    """A Python file that holds exactly this text, since Triton reads its kernels from files."""
    name, content = f"k{digest(text)}", text.encode()
    try:
        return _ensure(_entry("kernels", name, ".py"), content)
    except OSError as error:
        _warn(error)
        return _ensure(_scratch() / f"{name}.py", content)


@contextlib.contextmanager
def lock(kind: str, key: str) -> Iterator[None]:
    """Let one process at a time build an entry; read it again once inside. Not re-entrant.

    The operating system releases the lock of a process that dies.
    """
    path = _entry(kind, key, ".lock")
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path))
        except (OSError, NotImplementedError) as error:
            _warn(error)  # without the lock, work may be done twice but entries stay whole
        yield


def _root() -> Path:
    return settings.cache_dir() / f"v{FORMAT}"


def _entry(kind: str, key: str, suffix: str) -> Path:
    folder, name = (part if _PLAIN_NAME.fullmatch(part) else digest(part) for part in (kind, key))
    return _root() / folder / (name + suffix)


def _ensure(path: Path, content: bytes) -> Path:
    with contextlib.suppress(OSError):
        if path.read_bytes() == content:
            return path
    _replace(path, content)
    return path


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    _sweep(path.parent)
    aside = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        aside.write_bytes(content)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


@functools.cache
def _sweep(folder: Path) -> None:
    """Remove what killed writers left behind, once a process."""
    for path in folder.glob("*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


@functools.cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="warpsmith-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _warn(error: Exception) -> None:
    # The text names no entry, so that Python shows it once.
    cause = getattr(error, "strerror", None) or error
    warnings.warn(
        f"cannot write to the cache in {settings.cache_dir()} ({cause}): results will not be kept; "
        "set WARPSMITH_CACHE_DIR to a writable folder",
        stacklevel=1,
    )
