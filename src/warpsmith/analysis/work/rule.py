"""What a rule is given and what it answers, and the table that rules are entered in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from warpsmith.analysis.operands import tensors


@dataclass(frozen=True)
class Work:
    flops: float | None  # None where only the bytes are known
    bytes: float
    dtype: str = ""
    matrix: bool = False  # whether matrix units can do its arithmetic
    at_most: bool = False  # `flops` includes work that a mask may spare


@dataclass(frozen=True)
class Call:
    name: str  # with no namespace, and no underscore at its end
    args: Sequence[Any]  # in the schema's order
    in_place: bool
    made: float | None  # the bytes of its new results, if they were seen

    def __getitem__(self, at: int) -> Any:
        return self.args[at] if at < len(self.args) else None


Rule = Callable[[Call], Work | None]
RULES: dict[str, Rule] = {}


def rules(names: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return add


def read(*args: Any) -> int:
    """The bytes of these tensors, each counted once. A number that was made a tensor has none."""
    distinct = {it.identity or -at: it for at, it in enumerate(tensors(args), 1)}
    wrapped = ((), "float64"), ((), "int64")
    return sum(it.bytes for it in distinct.values() if (it.shape, it.dtype) not in wrapped)


def unknown(call: Call) -> Work | None:
    if call.made is None or not (given := tensors(call.args)):
        return None
    return Work(None, read(given) + call.made + call.in_place * given[0].bytes, given[0].dtype)
