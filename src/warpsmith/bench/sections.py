"""A study's tables, written once for the terminal and for the docs."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType

from warpsmith.report import terminal

Table = list[list[str]]  # the headings first


class Section(NamedTuple):
    title: str = ""  # a heading, or whole sentences
    table: Sequence[list[str]] = ()
    numbers: Sequence[str] = ()  # the headings of the columns that hold them
    remarks: Sequence[str] = ()  # why figures are missing or in doubt


def render(sections: Iterable[Section]) -> RenderableType:
    parts: list[RenderableType] = []
    for title, table, numbers, remarks in sections:
        if title:
            parts.append(terminal.text(f"\n{title}", "" if title.endswith(".") else "bold"))
        if table[1:]:
            parts.append(terminal.table(table[0], table[1:], right=numbers))
        parts += [terminal.text(remark, "yellow") for remark in remarks]
    return Group(*parts)


def markdown(sections: Iterable[Section]) -> str:
    parts = []
    for title, table, _, remarks in sections:
        parts.append(title if title.endswith(".") else title and f"{title}:")
        parts.append(terminal.markdown_table(table) if table[1:] else "")
        parts.append("\n".join(f"- `{remark.replace('`', '')}`" for remark in remarks))
    return "\n\n".join(filter(None, parts))
