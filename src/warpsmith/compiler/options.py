"""The compiler's options."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from warpsmith.base.errors import InputError
from warpsmith.compiler.emitters import EMITTERS

# Work that PyTorch has good kernels for. It is compiled only in inference, for a GPU emitter, and
# under `rest="aten"`.
FAMILIES = ("convolutions", "products", "pooling", "scans", "statistics", "sums")


@dataclass(frozen=True)
class Options:
    """None picks by device: on a GPU `rest="inductor"`, and the faster of the GPU emitters.

    On CPU tensors `emitter="triton"` runs Triton's interpreter, and `"hopper"` and `"cuda"` run
    simulators, which are for checking only.
    """

    rest: str | None = None
    emitter: str | None = None
    tune_seconds: float = 10.0  # for each kernel; 0 takes the cost model's first choice
    choices: Mapping[str, Any] | None = None  # schedules found earlier, used with no search
    leave: Collection[str] = ()  # the `FAMILIES` that stay with PyTorch even so

    def __post_init__(self) -> None:
        emitters = [emitter.name for emitter in EMITTERS]
        for name, allowed in (("rest", ["inductor", "aten"]), ("emitter", emitters)):
            if (value := getattr(self, name)) not in (None, *allowed):
                *others, last = map(repr, allowed)
                raise InputError(
                    f"option {name}={value!r} is unknown: use {', '.join(others)} or {last}"
                )
        if not isinstance(self.tune_seconds, int | float) or not 0 <= self.tune_seconds <= math.inf:
            raise InputError(
                f"option tune_seconds={self.tune_seconds!r} must be a number, 0 or more"
            )
        if not isinstance(self.choices, Mapping | None):
            raise InputError(f"option choices={self.choices!r} must be a dict of schedules")
        listed = isinstance(self.leave, list | tuple | set | frozenset)
        if not listed or not all(name in FAMILIES for name in self.leave):
            raise InputError(
                f"option leave={self.leave!r} must be a list with some of: {', '.join(FAMILIES)}"
            )

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise InputError(
                f"warpsmith has no option {unknown[0]!r}: its options are {', '.join(names)}"
            )
        return cls(**given)
