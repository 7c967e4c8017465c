"""Math as people save and paste it, turned into clean statements that remember their places."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

from warpsmith.base.errors import InputError

MAX_CHARACTERS = 65_536
MAX_STATEMENTS = 256
MAX_BRACKETS = 32

_SPELLINGS = {
    **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014", "-"),
    **dict.fromkeys("\u00d7\u00b7\u22c5\u2217", "*"),
    **dict.fromkeys("\ufeff\u200b\u200c\u200d\u2060\u00ad\x1a", ""),  # all invisible
    "÷": "/", "≤": "<=", "≥": ">=", "≠": "!=", "∞": "inf", "²": "**2", "³": "**3",
}  # fmt: skip
_CLOSERS = {"(": ")", "[": "]"}
_OPERATORS = tuple("+-*/%&|<>=")
_SHOWN = 100  # characters of a long line that an error shows


@dataclass(frozen=True)
class Place:
    file: str
    number: int
    line: str
    column: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}" if self.file else f"line {self.number}"

    def error(self, cause: str, fix: str) -> InputError:
        start = max(len(self.line) - len(self.line.lstrip()), self.column - _SHOWN + 20)
        start = min(start, self.column)
        shown = "".join(c if c.isprintable() else " " for c in self.line[start : start + _SHOWN])
        caret = " " * (self.column - start) + "^"
        return InputError(f"{self}: {cause}\n    {shown.rstrip()}\n    {caret}\nfix: {fix}")


@dataclass(frozen=True)
class Statement:
    """One logical line of clean text, and where each of its characters was written."""

    text: str
    places: tuple[Place, ...]

    def place(self, offset: int) -> Place:
        return self.places[max(0, min(offset, len(self.places) - 1))]

    def part(self, start: int, stop: int | None = None) -> "Statement":
        text, places = self.text[start:stop], self.places[start:stop]
        first, last = len(text) - len(text.lstrip()), len(text.rstrip())
        return Statement(text[first:last], places[first:last])


def decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32", "replace")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if b"\0" in data[:2]:  # UTF-16 without its mark
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def statements(text: str, file: str = "") -> list[Statement]:
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"{file or 'the math'} is longer than the limit of {MAX_CHARACTERS:,} characters: "
            "split it into several kernels"
        )
    found: list[Statement] = []
    for piece, inside in _pieces(text, file):
        before = found[-1].text if found else ""
        joined = inside or before.endswith((*_OPERATORS, "\\")) or piece.text.startswith(_OPERATORS)
        if found and joined:
            last = found.pop().part(0, -1 if before.endswith("\\") else None)
            piece = Statement(
                f"{last.text} {piece.text}", last.places + piece.places[:1] + piece.places
            )
        found.append(piece)
        if len(found) > MAX_STATEMENTS:
            raise piece.place(0).error(
                f"the math has more than the limit of {MAX_STATEMENTS} lines",
                "split it into several kernels",
            )
    if not found:
        raise InputError(f"{file or 'the math'} is empty: write a line such as Y[i] = 2 * X[i]")
    return found


def _pieces(text: str, file: str) -> Iterator[tuple[Statement, bool]]:
    """What stands between line ends and semicolons, and whether it starts inside brackets."""
    brackets: list[tuple[str, Place]] = []
    lines = text.replace("\r\n", "\n").replace("\r", "\n").replace("\u2028", "\n").split("\n")
    for number, line in enumerate(lines, 1):
        clean: list[str] = []
        places: list[Place] = []
        inside = bool(brackets)
        for column, written in enumerate(line.partition("#")[0] + "\n"):
            if written == "\n" or (written == ";" and not brackets):
                piece = Statement("".join(clean), tuple(places)).part(0)
                if piece.text:
                    yield piece, inside
                clean, places, inside = [], [], False
                continue
            place = Place(file, number, line, column)
            spelled = " " if written.isspace() else _SPELLINGS.get(written, written)
            if not spelled.isprintable():
                raise place.error(f"the character U+{ord(written):04X} is not math", "remove it")
            _track(brackets, written, place)
            clean += spelled
            places += [place] * len(spelled)
    if brackets:
        opener, place = brackets[-1]
        raise place.error(
            f"this '{opener}' is never closed", f"add the missing '{_CLOSERS[opener]}'"
        )


def _track(brackets: list[tuple[str, Place]], character: str, place: Place) -> None:
    if character in _CLOSERS:
        brackets.append((character, place))
        if len(brackets) > MAX_BRACKETS:
            raise place.error(
                f"brackets nest deeper than the limit of {MAX_BRACKETS}",
                "give an inner part a name on a line of its own",
            )
    elif character in _CLOSERS.values():
        if not brackets:
            raise place.error(f"this '{character}' closes nothing", "remove it, or open it earlier")
        opener, _ = brackets.pop()
        if _CLOSERS[opener] != character:
            raise place.error(
                f"this '{character}' closes a '{opener}'", f"close that with '{_CLOSERS[opener]}'"
            )
