"""What every record shares: a format version, and the way to JSON and back."""

import dataclasses
import json
import math
import types
import typing
from typing import Any, TypeVar

from warpsmith.base.errors import InputError

FORMAT = 1
NOT_STORED = {"stored": False}  # the metadata of a field that JSON leaves out
Record = TypeVar("Record")


def to_data(value: Any) -> Any:
    """Dataclasses as dicts, and so on down. JSON has no infinity or NaN: they become None."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        stored = (field for field in dataclasses.fields(value) if field.metadata != NOT_STORED)
        value = {field.name: getattr(value, field.name) for field in stored}
    if isinstance(value, dict):
        return {key: to_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(record: Any) -> str:
    """Strict JSON of a dataclass or a dict, headed by the format version."""
    return json.dumps({"format": FORMAT, **to_data(record)}, indent=2, allow_nan=False)


def from_data(kind: type[Record], data: Any, where: str = "record") -> Record:
    """Undo `to_data`, checking each value against its annotation. Unknown keys are ignored."""
    return _convert(kind, data, where)


def _convert(kind: Any, data: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return data
    if origin in (types.UnionType, typing.Union):  # records use only `X | None`
        return None if data is None else _convert(arguments[0], data, where)
    if origin is typing.Literal and data in arguments:
        return data
    if origin in (list, tuple) and isinstance(data, list):  # and only `tuple[X, ...]`
        return origin(_convert(arguments[0], x, f"{where}[{at}]") for at, x in enumerate(data))
    if origin is dict and isinstance(data, dict):
        return {key: _convert(arguments[1], item, f"{where}.{key}") for key, item in data.items()}
    if dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _convert_fields(kind, data, where)
    if type(data) is kind or (kind is float and type(data) is int):
        return data
    raise InputError(f"{where} cannot be {data!r:.60}")


def _convert_fields(kind: Any, data: dict[str, Any], where: str) -> Any:
    hints, values = typing.get_type_hints(kind), {}
    for field in dataclasses.fields(kind):
        name = field.name
        if name in data:
            values[name] = _convert(hints[name], data[name], f"{where}.{name}")
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"{where} lacks {name!r}")
    return kind(**values)
