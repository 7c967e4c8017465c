"""Pieces of terminal output. Every string is shown as it is, never read as markup."""

import io
import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

# Also what reverses the direction of text, and the half pairs that JSON allows and UTF-8 does not.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CPP_NOISE = re.compile(
    r"^void |\(anonymous namespace\)::|\b(at|native|std|c10|detail)::|\([^()]*\)$"
)


def text(value: object, style: str = "") -> Text:
    """Text in which brackets are brackets and control characters cannot reach the terminal."""
    return Text(_CONTROL.sub(lambda found: repr(found[0])[1:-1], str(value)), style=style)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, right: Sequence[str] = ()
) -> Table:
    """A table whose columns named in `right` are aligned as numbers."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        result.add_column(
            text(heading), justify="right" if heading in right else "left", overflow="fold"
        )
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return result


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """For the docs. The headings come first."""
    lines = [f"| {' | '.join(cells)} |" for cells in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def plain(renderable: RenderableType, width: int = 100) -> str:
    """The same output as a string without colour."""
    file = io.StringIO()
    Console(file=file, width=width, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def milliseconds(ms: float | None) -> str:
    return "-" if ms is None else f"{ms:,.0f}" if ms >= 100 else f"{ms:#.3g}".rstrip(".")


def size(count: int | None) -> str:
    if count is None:
        return "-"
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def duration(us: float | None) -> str:
    if us is None:
        return "-"
    value, unit = (us / 1e6, "s") if us >= 1e6 else (us / 1e3, "ms") if us >= 1e3 else (us, "us")
    return f"{milliseconds(value) if value else 0} {unit}"


def short(name: str, most: int = 90) -> str:
    """A name on one line. A long C++ one first loses its namespaces and its parameters."""
    name = " ".join(name[: 20 * most].split())
    if name.startswith("void ") or len(name) > most:
        name = _CPP_NOISE.sub("", name)
    return name if len(name) <= most else f"{name[: most - 3]}..."
