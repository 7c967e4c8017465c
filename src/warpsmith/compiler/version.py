"""A hash of the compiler's own source, so that nothing cached outlives a change to it."""

import functools
from pathlib import Path

from warpsmith.base import cache, modes


@functools.cache
def compiler_version() -> str:
    files = sorted(f for f in Path(__file__).parent.rglob("*") if f.suffix in (".py", ".cuh"))
    files.append(Path(modes.__file__))  # written models get a copy
    return cache.digest(*(file.read_text(encoding="utf-8") for file in files))
