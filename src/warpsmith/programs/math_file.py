"""Math files, with example inputs made from `--shape` and `--set`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from warpsmith.base.errors import InputError
from warpsmith.compiler.frontend.math_text import MAX_CHARACTERS
from warpsmith.compiler.frontend.math_tree import Formula, Term
from warpsmith.compiler.kernel import Kernel
from warpsmith.programs.request import Loaded, Request, dtype_named, one_line

_NEXT_NAME = re.compile(r"[,;\s]+(?=[^\W\d]\w*\s*=)")
_LOGICAL = ("and", "or", "not", "bitand", "bitor", "invert")


def load_math(path: Path, request: Request) -> Loaded:
    request.allow("a math file", "dtype", "shape", "set")
    with path.open("rb") as file:
        # Enough to be over the limit in any encoding, without reading a huge file.
        kernel = Kernel(file.read(4 * MAX_CHARACTERS + 8), file=str(path))
    formula = kernel.formula
    numbers = {name: _number(name, text) for name, text in _pairs("--set", request.set)}
    shapes, dtypes = _shapes(formula, request.shape)
    inputs: dict[str, Any] = {}
    for name, read in formula.inputs.items():
        if name in numbers:
            inputs[name] = numbers.pop(name)
        elif not read.args:
            raise read.place.error(f"{name} is not defined", f"give it a value: --set {name}=0.5")
        else:
            inputs[name] = _example(formula, name, shapes, dtypes.get(name), request)
    inputs |= numbers
    kernel.program(**inputs)  # its mistakes are shown here, with their lines
    return Loaded(path.name, kernel.reference, inputs, kernel)


def _pairs(flag: str, values: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    seen = set()
    for item in (item for value in values for item in _NEXT_NAME.split(value.strip())):
        name, _, text = (part.strip() for part in item.partition("="))
        if not name or not text:
            example = "X=8,128 or i=8" if flag == "--shape" else "scale=0.5"
            raise InputError(f"{flag} {item!r} is not a name and a value, such as {example}")
        if name in seen:
            raise InputError(f"{flag} gives {name} twice")
        seen.add(name)
        yield name, text


def _number(name: str, text: str) -> float:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    except ValueError:
        raise InputError(f"--set {name}={text}: the value is not a number") from None


def _shapes(
    formula: Formula, flags: tuple[str, ...]
) -> tuple[dict[str, tuple[int, ...]], dict[str, torch.dtype]]:
    shapes, dtypes = {}, {}
    lengths: dict[int, int] = {}
    for name, text in _pairs("--shape", flags):
        written, _, dtype = text.partition(":")
        parts = re.split(r"[,x×\s]+", written.strip("()[], ")) if written else []
        if not all(part.isdecimal() and 0 < int(part) < 2**63 for part in parts):
            raise InputError(f"--shape {name}={text}: sizes are positive integers, as in 8,128")
        sizes = tuple(map(int, parts))
        ranges = [formula.range_of[n] for n, i in enumerate(formula.indices) if i.name == name]
        if name in formula.inputs:
            if dtype:
                dtypes[name] = dtype_named(dtype)
            if sizes:
                shapes[name] = sizes
            ranges = list(formula.shapes[name])
        elif not ranges:
            raise InputError(
                f"--shape {name}: there is no such index or input; "
                f"the inputs are {', '.join(formula.inputs)}"
            )
        elif len(sizes) != 1 or dtype:
            raise InputError(f"--shape {name}={text}: an index takes one size")
        elif not any(formula.ranges[n].dims for n in ranges):
            raise InputError(f"--shape {name}: the math derives this size from its inputs")
        else:
            sizes *= len(ranges)
        for n, size in zip(ranges, sizes):
            if lengths.setdefault(n, size) != size:
                index = formula.indices[formula.ranges[n].indices[0]].name
                raise InputError(f"--shape gives index {index} two sizes: {lengths[n]} and {size}")
    for name, read in formula.inputs.items():
        if name not in shapes and read.args:
            if any(n not in lengths for n in formula.shapes[name]):
                raise read.place.error(
                    f"the shape of {name} is not known",
                    f"pass --shape {name}={','.join(['128'] * len(read.args))}, "
                    "or the size of each index, as in --shape i=128",
                )
            shapes[name] = tuple(lengths[n] for n in formula.shapes[name])
    return shapes, dtypes


def _example(
    formula: Formula,
    name: str,
    shapes: dict[str, tuple[int, ...]],
    dtype: torch.dtype | None,
    request: Request,
) -> torch.Tensor:
    """Random values: valid positions for a subscript, booleans for a condition, else floats."""
    limits = [
        shapes[user][position]
        for read in formula.reads
        for dim, subscript in enumerate(read.args)
        if name in _operands(subscript, ("add", "sub", "mul", "floordiv", "mod"))
        for user, position in formula.ranges[formula.shapes[read.value][dim]].dims
        if position < len(shapes[user])
    ]
    if dtype is None:
        conditions = [found for line in formula.lines for found in _conditions(line.term)]
        dtype = torch.int64 if limits else torch.bool if name in conditions else request.floats
    try:
        if request.shapes_only:
            return torch.empty(shapes[name], dtype=dtype, device="meta")
        if dtype.is_floating_point:
            return torch.randn(shapes[name], dtype=dtype, device=request.device)
        most = 2 if dtype == torch.bool else min([*(limits or [8]), torch.iinfo(dtype).max])
        return torch.randint(most, shapes[name], dtype=dtype, device=request.device)
    except RuntimeError as error:
        raise InputError(
            f"{name} of shape {shapes[name]} does not fit: {one_line(error)}"
        ) from None


def _operands(term: Term, through: tuple[str, ...]) -> list[str]:
    if term.op in through:
        return [name for arg in term.args for name in _operands(arg, through)]
    return [term.value] if term.op == "read" else []


def _conditions(term: Term) -> list[str]:
    own = _operands(term.args[0], _LOGICAL) if term.op == "where" else []
    own += _operands(term, _LOGICAL) if term.op in _LOGICAL else []
    return own + [name for arg in term.args for name in _conditions(arg)]
