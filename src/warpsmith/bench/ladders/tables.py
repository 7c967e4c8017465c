"""The study of the ladders as terminal text, and as Markdown."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from warpsmith.bench.ladders.records import Ladder, Study
from warpsmith.report import terminal
from warpsmith.report.terminal import milliseconds, text

Table = list[list[str]]  # the headings first
_NUMBERS = ("ms", "spread", "GB/s", "over naive", "measured", "paper")
_RATIOS = "Speed-up of the last rung over the naive one"


def of_study(study: Study) -> RenderableType:
    parts: list[RenderableType] = []
    for title, table, remarks in _sections(study):
        parts.append(text(f"\n{title}", "bold"))
        if table[1:]:
            parts.append(terminal.table(table[0], table[1:], right=_NUMBERS))
        parts += [text(remark, "yellow") for remark in remarks]
    return Group(*parts)


def markdown(study: Study) -> str:
    parts = []
    for title, table, remarks in _sections(study):
        parts += [f"{title}:", terminal.markdown_table(table) if table[1:] else ""]
        parts.append("\n".join(f"- `{remark.replace('`', '')}`" for remark in remarks))
    return "\n\n".join(filter(None, parts))


def _sections(study: Study) -> Iterator[tuple[str, Table, Sequence[str]]]:
    for ladder in study.ladders:
        yield ladder.title or ladder.name, _rungs(ladder), _remarks(ladder)
    ratios = [
        [r.what, r.rung, _times(r.measured, "not measured"), _times(r.paper), r.source]
        for r in study.ratios
    ]
    yield _RATIOS, [["", "rung", "measured", "paper", "source"], *ratios], ()


def _times(ratio: float | None, otherwise: str = "-") -> str:
    return otherwise if ratio is None else f"{ratio:.2f}x"


def _rungs(ladder: Ladder) -> Table:
    table = [["", "status", "ms", "spread", "GB/s", "over naive", "note"]]
    for rung in ladder.rungs:
        spread = "-" if rung.spread is None else f"{rung.spread:.0%}"
        rate = milliseconds(rung.gigabytes_a_second)  # the same three figures suit a rate
        cells = [milliseconds(rung.ms), spread, rate, _times(rung.speedup), rung.note or ""]
        table.append([rung.name, rung.status, *cells])
    used = [n for n in range(len(table[0])) if any(line[n] not in ("", "-") for line in table[1:])]
    return [[line[n] for n in used] for line in table]


def _remarks(ladder: Ladder) -> list[str]:
    """Why figures are missing or in doubt. A reason that several rungs share is given once."""
    names: dict[str, list[str]] = {}
    for rung in ladder.rungs:
        if why := rung.failure or rung.skipped or (None if rung.verified else rung.verdict):
            names.setdefault(why, []).append(rung.name)
    remarks = [f"{', '.join(each)}: {why}" for why, each in names.items()]
    return [*remarks, ladder.failure] if ladder.failure else remarks
