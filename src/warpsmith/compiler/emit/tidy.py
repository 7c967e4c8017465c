"""Makes emitted code read as if written by hand: no unused names, and none that is used once.

In PyTorch this also frees each temporary as soon as it has been used.
"""

import ast
import re
from collections import Counter
from collections.abc import Sequence

WIDTH = 96
_TEMPORARY = re.compile(r"\bt\d+(?:_raw)?\b")
_DEFINITION = re.compile(r"( *)(t\d+(?:_raw)?) = (.*)")


def tidy(lines: Sequence[str]) -> list[str]:
    uses: Counter[str] = Counter()
    kept = []
    for line in reversed(lines):
        defined = _DEFINITION.fullmatch(line)
        if not defined or uses[defined[2]]:
            uses.update(_TEMPORARY.findall(defined[3] if defined else line))
            kept.append(line)
    return _renumbered(_merged(kept[::-1], uses))


def _merged(lines: Sequence[str], uses: Counter[str]) -> list[str]:
    merged: dict[int, str] = {}
    waiting: dict[str, tuple[int, str]] = {}
    indent = ""
    for number, line in enumerate(lines):
        text = line.lstrip()
        margin = line[: len(line) - len(text)]
        simple = not text.startswith(("for ", "if ", "while ", "#"))
        if margin != indent:  # nothing moves into or out of a loop
            waiting, indent = {}, margin
        for name in _TEMPORARY.findall(text) if simple else ():
            if name in waiting:
                longer = re.sub(rf"\b{name}\b", f"({waiting[name][1]})", text)
                if len(longer := ast.unparse(ast.parse(longer))) <= WIDTH:
                    text = longer
                    del merged[waiting.pop(name)[0]]
        merged[number] = margin + text
        defined = _DEFINITION.fullmatch(text)
        if not defined or "load(" in text:
            # A variable may have changed; and work moved past a load holds more registers.
            waiting = {}
        elif uses[defined[2]] == 1:
            waiting[defined[2]] = number, defined[3]
    return list(merged.values())


def _renumbered(lines: Sequence[str]) -> list[str]:
    names: dict[str, str] = {}
    return [
        _TEMPORARY.sub(lambda m: names.setdefault(m[0], f"t{len(names)}"), line) for line in lines
    ]
