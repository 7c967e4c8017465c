"""Saving a matplotlib figure that reads on a light page and on a dark one."""

import importlib.util
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from warpsmith.base import files
from warpsmith.base.errors import InputError

INK = "#7b838c"  # about as far from white as from a dark page
OURS = "#e8590c"
_INKED = ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color")
_SETTINGS = {
    **dict.fromkeys(_INKED, INK),
    "text.parse_math": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "warpsmith",
}


def require(path: Path) -> None:
    """Raise now whatever would stop the picture after a long run."""
    if path.suffix.lower() not in (".svg", ".png"):
        raise InputError(f"cannot draw {path}: its name has to end in .svg or .png")
    files.require_writable(path)
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("matplotlib is missing: pip install 'warpsmith[plot]'")


def save(figure: Callable[[], Any], path: Path, settings: Mapping[str, Any] | None = None) -> None:
    """`figure` is called under the common style, with `settings` on top of it."""
    require(path)
    import matplotlib.style

    with matplotlib.style.context(["default", {**_SETTINGS, **(settings or {})}]):
        metadata = {"Date": None, "Creator": None} if path.suffix.lower() == ".svg" else None
        with files.replacing(path) as file:
            kind = path.suffix[1:].lower()
            figure().savefig(file, format=kind, dpi=160, transparent=True, metadata=metadata)
