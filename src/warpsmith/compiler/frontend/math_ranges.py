"""Which indices and dimensions the text forces to be equally long, and checking that they are."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from warpsmith.base.errors import InputError
from warpsmith.compiler.frontend.math_parse import Parser, unbound
from warpsmith.compiler.frontend.math_text import statements
from warpsmith.compiler.frontend.math_tree import Formula, Index, Range
from warpsmith.compiler.ir.nodes import DTYPES


class _Groups:
    """Disjoint sets of indices (numbers) and dimensions (pairs of a name and a number)."""

    def __init__(self) -> None:
        self.parent: dict[Hashable, Hashable] = {}

    def root(self, member: Hashable) -> Hashable:
        while (parent := self.parent.get(member, member)) != member:
            self.parent[member] = member = self.parent.get(parent, parent)
        return member

    def join(self, a: Hashable, b: Hashable) -> None:
        self.parent[self.root(a)] = self.root(b)


@functools.lru_cache(maxsize=256)
def parse(text: str, file: str = "") -> Formula:
    parser = Parser()
    for statement in statements(text, file):
        parser.statement(statement)
    ranks = {name: len(read.args) for name, read in parser.inputs.items()}
    ranks |= {name: len(line.indices) for name, line in parser.lines.items()}
    _check_names(parser, ranks)
    groups = _group(parser, ranks)

    numbers: dict[Hashable, int] = {}

    def number(member: Hashable) -> int:
        return numbers.setdefault(groups.root(member), len(numbers))

    shapes = {name: tuple(number((name, d)) for d in range(rank)) for name, rank in ranks.items()}
    range_of = tuple(number(index) for index in range(len(parser.indices)))
    ranges = []
    for n in range(len(numbers)):
        indices = tuple(index for index, found in enumerate(range_of) if found == n)
        dims = [(name, d) for name in parser.inputs for d, r in enumerate(shapes[name]) if r == n]
        names = dict.fromkeys(parser.indices[index].name for index in indices)
        declared = tuple(parser.declared[name] for name in names if name in parser.declared)
        ranges.append(Range(indices, tuple(dims), declared))
    formula = Formula(
        text,
        file,
        tuple(parser.lines.values()),
        parser.inputs,
        tuple(name for name in parser.lines if name not in parser.used),
        tuple(parser.reads),
        tuple(parser.indices),
        tuple(ranges),
        range_of,
        shapes,
    )
    subscripted = {index for read in formula.reads if not read.guards for index in read.free}
    for found in ranges:
        if not found.dims and not found.declared and subscripted.isdisjoint(found.indices):
            raise unknown_range(formula.indices[found.indices[0]])
    return formula


def unknown_range(index: Index) -> InputError:
    return index.place.error(
        f"nothing says how far index {index.name} runs",
        f"add a line such as size({index.name}) = 8 or size({index.name}) = size(X, 0)",
    )


def _check_names(parser: Parser, ranks: dict[str, int]) -> None:
    bound = {index.name for n, index in enumerate(parser.indices) if n not in parser.borrowed}
    for name, read in parser.inputs.items():
        if name in bound and not read.args:
            raise unbound(name, read.place)
    for index in (parser.indices[n] for n in parser.borrowed):
        if index.name not in bound:
            fix = (
                f"size({index.name}, 0) is"
                if index.name in ranks
                else "name an index, or size(X, 0) for"
            )
            raise index.place.error(
                f"there is no index {index.name}", f"{fix} a tensor's first size"
            )
    for name, term in parser.declared.items():
        if name not in bound:
            raise term.place.error(f"no line uses an index {name}", "remove this line")
    for n, (name, dim) in parser.measured.items():
        place = parser.indices[n].place
        if name not in ranks:
            raise place.error(f"no line reads or defines {name}", "name a tensor of this kernel")
        if not -ranks[name] <= dim < ranks[name]:
            raise place.error(f"{name} has no dimension {dim}", f"count its {ranks[name]} from 0")
    if parser.used >= set(parser.lines):
        raise InputError("the math has no result: write a line such as Y[i] = 2 * X[i]")


def _group(parser: Parser, ranks: dict[str, int]) -> _Groups:
    groups = _Groups()
    for line in parser.lines.values():
        for dim, index in enumerate(line.indices):
            groups.join(index, (line.name, dim))
    for read in parser.reads:
        for dim, subscript in enumerate(read.args):
            if (
                subscript.op == "index"
                and parser.indices[subscript.value].name not in parser.declared
            ):
                groups.join(subscript.value, (read.value, dim))
    for index, (name, dim) in parser.measured.items():
        groups.join(index, (name, dim % ranks[name]))

    # An index that has no length of its own takes that of its namesakes.
    namesakes = defaultdict(list)
    for index, found in enumerate(parser.indices):
        namesakes[found.name].append(index)
    given: list[Hashable] = [(name, dim) for name in parser.inputs for dim in range(ranks[name])]
    given += [index for name in parser.declared for index in namesakes[name]]
    for name, indices in namesakes.items():
        known = {groups.root(member) for member in given}
        if name in parser.declared or any(groups.root(index) not in known for index in indices):
            for index in indices:
                groups.join(index, indices[0])
    return groups


def measure(formula: Formula, arguments: Mapping[str, Any]) -> list[int]:
    """Check the arguments. Gives the length of each range, or -1 where no input has it."""
    takes = f"this kernel takes {', '.join(formula.inputs) or 'nothing'}"
    for name in arguments:
        if name not in formula.inputs:
            raise InputError(f"unexpected argument {name}: {takes}")
    for name, read in formula.inputs.items():
        if name not in arguments:
            raise read.place.error(
                f"{name} is not defined, and was not passed", f"pass {name}=...; {takes}"
            )
        value, rank = arguments[name], len(read.args)
        if not isinstance(value, torch.Tensor):
            if rank or not isinstance(value, (int, float)):
                wanted = "a tensor" if rank else "a number or a tensor"
                raise read.place.error(
                    f"{name} is of type {type(value).__name__}", f"pass {wanted}"
                )
        elif value.dim() != rank:
            raise read.place.error(
                f"{name} has shape {tuple(value.shape)}, but is read as {rank}-dimensional",
                "give it one subscript for each dimension",
            )
        elif value.dtype not in DTYPES or value.layout != torch.strided:
            raise read.place.error(
                f"{name} is {value.dtype} with layout {value.layout}",
                "pass a dense tensor of booleans, integers, or floats; of FP8, e4m3fn or e5m2",
            )
    lengths = []
    for found in formula.ranges:
        sizes = [arguments[name].shape[dim] for name, dim in found.dims]
        for n in range(1, len(sizes)):
            if sizes[n] != sizes[0]:
                raise _mismatch(formula, found.dims[0], sizes[0], found.dims[n], sizes[n])
        lengths.append(sizes[0] if sizes else -1)
    return lengths


def _mismatch(
    formula: Formula, first: tuple[str, int], size: int, second: tuple[str, int], other: int
) -> InputError:
    name, dim = second
    place = formula.inputs[name].place
    index = formula.ranges[formula.shapes[name][dim]].indices[0]
    for read in formula.reads:
        if read.value == name and formula.is_whole(read, dim):
            place, index = read.args[dim].place, read.args[dim].value
            break
    return place.error(
        f"index {formula.indices[index].name} has size {size} in {first[0]} (dimension {first[1]}) "
        f"but {other} in {name} (dimension {dim})",
        "pass tensors that agree there, or use two indices; a size of 1 is not broadcast",
    )
