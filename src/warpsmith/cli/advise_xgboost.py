"""`warpsmith advise xgboost`."""

import re
from collections.abc import Sequence
from pathlib import Path

from warpsmith.base.errors import InputError
from warpsmith.cli import output

_SHAPE = re.compile(r"(?:X=)?([^,:=]+),([^,:=]+)(?::(\w+))?", re.IGNORECASE)


def run(
    shape: Sequence[str] | None,
    numbers: Sequence[str] | None,
    devices: Sequence[str] | None = None,
    catalogue: Sequence[Path] | None = None,
    as_json: bool = False,
) -> None:
    """`shape` and `numbers` are the values of --shape and --set."""
    with output.errors():
        if len(shape or ()) != 1 or not (found := _SHAPE.fullmatch("".join(shape or ()).strip())):
            raise InputError(
                "give the data's size once, as --shape X=ROWS,COLUMNS without separators of "
                "thousands, and perhaps :float64 or :sparse after it"
            )
        parameters = {"dtype": found[3]}
        for setting in numbers or ():
            name, _, value = (part.strip() for part in setting.partition("="))
            if not name or not value:
                raise InputError(f"--set takes NAME=VALUE, as in max_depth=8, not {setting!r}")
            parameters[name] = value
        from warpsmith.frameworks import xgboost

        sizes = found[1], found[2]
        advice = xgboost.advise(parameters, sizes, devices=devices, catalogue=catalogue or ())
        output.result(advice, as_json)
