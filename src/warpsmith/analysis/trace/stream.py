"""The events of a trace's JSON, a batch at a time, in memory that does not grow with the file.

All parsing is the standard library's. It takes what the profiler writes although JSON forbids it
(raw control characters, NaN), and given many events at once it outruns the streaming parsers.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from warpsmith.base.errors import InputError

MOST_VALUE = 32 * 2**20  # characters in one event, or in all else that the file holds
_CHUNK = 2**17
_SLACK = 16  # a token that is cut short is reported at its start, at most this far from the cut
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)
# Some versions of the profiler print numbers as C does, and Windows paths as they are.
_C_NUMBER = re.compile(r"-?(inf|nan)\b")
_MOST_REPAIRS = 64  # in one value


class NotATrace(InputError):
    """The file is something else, as opposed to a trace that is damaged."""


class Stream:
    """Iterate over `batches()`; afterwards `metadata` holds the other top-level keys."""

    def __init__(self, file: TextIO) -> None:
        self.metadata: dict[str, Any] = {}
        self._file = file
        self._text = ""
        self._at = 0
        self._lines = 0  # before `_text`
        self._dropped = 0  # characters before `_text`

    def batches(self) -> Iterator[list[Any]]:
        first = self._peek()
        if first == "[":
            yield from self._events()
        elif first == "{":
            yield from self._members()
        elif first:
            start = self._text[self._at : self._at + 20]
            raise NotATrace(f"it is not JSON: it starts with {start!r}")
        else:
            raise InputError("it is empty")
        if self._peek():
            raise NotATrace(f"more follows the end of its JSON, on line {self._line(self._at)}")

    def _members(self) -> Iterator[list[Any]]:
        self._take("{")
        found, size = False, 0
        while self._peek() != "}":
            before = self._dropped + self._at
            key = self._value()
            self._take(":")
            if key == "traceEvents" and self._peek() == "[":
                found = True
                yield from self._events()
            else:
                self.metadata[str(key)] = self._value()
                size += self._dropped + self._at - before
                if size > MOST_VALUE:
                    raise _too_large("what it holds beside its events")
            if self._peek() != "}":
                self._take(",")
        self._take("}")
        if not found:
            keys = ", ".join(list(self.metadata)[:5]) or "none"
            raise NotATrace(f"it has no list named traceEvents (its keys: {keys:.100})")

    def _events(self) -> Iterator[list[Any]]:
        self._take("[")
        singly_until = 0
        while self._peek() != "]":
            batch = None
            if self._dropped + self._at >= singly_until:
                batch = self._many()
                singly_until = 0 if batch else self._dropped + len(self._text)
            yield batch or [self._value()]
            if self._peek() != "]":
                self._take(",")
        self._take("]")

    def _many(self) -> list[Any] | None:
        """Guess where the last whole event ends. A wrong guess cannot parse, and gives None."""
        if len(self._text) - self._at < _CHUNK:
            self._fill()
        cut = len(self._text)
        while (cut := self._text.rfind("},", self._at, cut)) > 0:
            if self._text[cut + 2 : cut + 40].lstrip().startswith("{"):
                try:
                    batch, end = _DECODER.raw_decode(f"[{self._text[self._at : cut + 1]}]")
                except (ValueError, RecursionError):
                    return None
                self._at += end - 2  # before the closing bracket, be it the file's or ours
                return batch
        return None

    def _value(self) -> Any:
        self._peek()
        repairs = 0
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                at_the_end = error.pos >= len(self._text) - _SLACK
                cut_short = at_the_end or error.msg.startswith("Unterminated string")
                if cut_short and self._fill():
                    continue
                repairs += 1
                if repairs <= _MOST_REPAIRS and self._repair(error):
                    continue
                raise self._truncated() if cut_short else self._invalid(error) from None
            except RecursionError:
                raise InputError(f"line {self._line(self._at)} is nested too deeply") from None
            except ValueError:
                raise InputError(f"line {self._line(self._at)} has an overlong number") from None
            # A number may go on in what has not been read yet.
            if end < len(self._text) - _SLACK or not self._fill():
                self._at = end
                return value

    def _repair(self, error: json.JSONDecodeError) -> bool:
        text = self._text
        if number := _C_NUMBER.match(text, error.pos):
            self._text = f"{text[: error.pos]}NaN{text[number.end() :]}"
        elif "escape" in error.msg:
            at = text.rfind("\\", 0, error.pos + 1)
            self._text = f"{text[:at]}\\{text[at:]}"
        return self._text is not text

    def _fill(self) -> bool:
        """Read on, doubling what is held, so that a long value is parsed only a few times."""
        held = len(self._text) - self._at
        if held > MOST_VALUE:
            raise _too_large(f"the value on line {self._line(self._at)}")
        more = self._file.read(max(_CHUNK, min(held, MOST_VALUE + 1 - held)))
        if more:
            self._lines += self._text.count("\n", 0, self._at)
            self._dropped += self._at
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        """The next character that is not white space; none at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def _take(self, sign: str) -> None:
        found = self._peek()
        if not found:
            raise self._truncated()
        if found != sign:
            raise self._invalid(json.JSONDecodeError(f"Expecting {sign!r}", self._text, self._at))
        self._at += 1

    def _line(self, at: int) -> int:
        return self._lines + self._text.count("\n", 0, at) + 1

    def _truncated(self) -> InputError:
        return InputError(
            f"it is truncated: the JSON breaks off on line {self._line(len(self._text))}. "
            "Was the profiler, or a copy of the file, stopped early?"
        )

    def _invalid(self, error: json.JSONDecodeError) -> InputError:
        near = self._text[max(0, error.pos - 20) : error.pos + 20]
        line = self._line(error.pos)
        return InputError(f"line {line} is not valid JSON ({error.msg}) near {near!r}")


def _too_large(what: str) -> InputError:
    return InputError(f"{what} is past the limit of {MOST_VALUE:,} characters")
