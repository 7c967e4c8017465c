"""Trace files and folders of them."""

import gzip
import io
import json
import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from warpsmith.analysis.trace.columns import Columns, whole
from warpsmith.analysis.trace.events import DEVICE, Trace
from warpsmith.analysis.trace.stream import NotATrace, Stream
from warpsmith.base.errors import InputError

Progress = Callable[[str], None]

_SUFFIXES = (".json", ".gz")
_PROGRESS_SECONDS = 2.0
_RANK_IN_NAME = re.compile(r"rank[-_]?(\d{1,9})", re.IGNORECASE)
_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive: unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it first",
    b"\xfd7zXZ": "compressed with xz: unpack it first",
    b"BZh": "compressed with bzip2: unpack it first",
    b"SQLite format": "an SQLite database, as Nsight Systems and rocprof export",
    b"NVIDIA Tegra": "a report of Nsight Systems",
    b"\x80\x04": "a pickle, as memory snapshots are",
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull`",
}
_WANTED = "A trace is what torch.profiler's export_chrome_trace writes, plain or gzipped"


def read(path: Path | str, progress: Progress | None = None) -> Trace:
    path = Path(path)
    try:
        with path.open("rb") as raw:
            trace = _read(path, raw, progress)
    except NotATrace as error:
        raise NotATrace(f"{path} is not a PyTorch profiler trace: {error}. {_WANTED}.") from None
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except EOFError:
        raise InputError(f"cannot read {path}: it is truncated: its gzip data break off") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: its gzip data are damaged ({error})") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    trace.rank, trace.device = _rank(trace.metadata, path), _device(trace)
    trace.world_size = whole(trace.metadata.get("distributedInfo"), "world_size")
    return trace


def read_all(
    paths: Sequence[Path], notes: list[str], progress: Progress | None = None
) -> Iterator[Trace]:
    """One trace at a time. Other files in a folder are passed over, and `notes` says so."""
    files: dict[Path, tuple[Path, bool]] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"there is no file or folder {path}")
        for file in candidates(path) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), (file, file == path))
    found = False
    for file, was_named in files.values():
        try:
            yield read(file, progress)
            found = True
        except NotATrace as error:
            if was_named:
                raise
            notes.append(str(error).replace(f" {_WANTED}.", ""))
    if not found:
        where = ", ".join(map(str, paths))
        raise InputError(" ".join([f"there is no trace in {where}.", *notes[:3], f"{_WANTED}."]))


def candidates(folder: Path) -> list[Path]:
    """The files of a folder that are named as traces are; if it has none, those one level down."""
    for pattern in ("*", "*/*"):
        files = [
            file
            for file in sorted(folder.glob(pattern))
            if is_named_as_trace(file) and file.is_file() and not file.name.startswith(".")
        ]
        if files:
            break
    return files


def is_named_as_trace(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _read(path: Path, raw: io.BufferedReader, progress: Progress | None) -> Trace:
    data = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
    head = data.peek(512)
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise NotATrace(f"it is {what}")
    if head[257:262] == b"ustar":
        raise NotATrace("it is a tar archive: unpack it first")
    columns, size, shown = Columns(), path.stat().st_size, time.monotonic()
    with io.TextIOWrapper(data, json.detect_encoding(head), errors="replace", newline="") as text:
        stream = Stream(text)
        for batch in stream.batches():
            columns.add(batch)
            if progress and time.monotonic() - shown >= _PROGRESS_SECONDS:
                shown = time.monotonic()
                part = f"{raw.tell() / size:.0%}, " if size and raw.seekable() else ""
                progress(f"reading {path.name}: {part}{len(columns):,} events")
    return columns.finish(str(path), stream.metadata)


def _rank(metadata: dict[str, Any], path: Path) -> int | None:
    if (rank := whole(metadata.get("distributedInfo"), "rank")) is not None:
        return rank
    named = _RANK_IN_NAME.search(path.name)
    return int(named[1]) if named else None


def _device(trace: Trace) -> str | None:
    """The name of the device that ran the first device event, whose process id is its number."""
    devices, on_device = trace.metadata.get("deviceProperties"), trace.of(*DEVICE)
    if not isinstance(devices, list) or not on_device.any():
        return None
    number = trace.lanes[trace.lane[on_device.argmax()]].partition("/")[0]
    names = {str(whole(it, "id")): it.get("name") for it in devices if isinstance(it, dict)}
    name = names.get(number, next(iter(names.values()), None))
    return name if isinstance(name, str) else None
