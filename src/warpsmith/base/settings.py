"""Every setting that comes from the environment. Each is read when it is asked for."""

import os
import tempfile
from pathlib import Path


def cache_dir() -> Path:
    """Where kernels and tuning results are kept. The folder need not exist yet."""
    if chosen := os.environ.get("WARPSMITH_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    # The XDG specification says to ignore a relative path. "~" stays relative without a home.
    for parent in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(parent):
            return Path(parent, "warpsmith")
    return Path(tempfile.gettempdir(), f"warpsmith-{os.getuid()}")


def quieten_profiler() -> None:
    """PyTorch's profiler reads the level of its log once, when it first starts."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # above all of its messages
