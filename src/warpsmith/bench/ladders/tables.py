"""The study of the ladders as tables."""

from collections.abc import Iterator

from warpsmith.bench.ladders.records import Ladder, Study
from warpsmith.bench.sections import Section, Table
from warpsmith.report.terminal import milliseconds

_NUMBERS = ("ms", "spread", "GB/s", "over naive", "measured", "paper")
_RATIOS = "Speed-up of the last rung over the naive one"


def sections(study: Study) -> Iterator[Section]:
    for ladder in study.ladders:
        yield Section(ladder.title or ladder.name, _rungs(ladder), _NUMBERS, _remarks(ladder))
    ratios = [
        [r.what, r.rung, _times(r.measured, "not measured"), _times(r.paper), r.source]
        for r in study.ratios
    ]
    yield Section(_RATIOS, [["", "rung", "measured", "paper", "source"], *ratios], _NUMBERS)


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
