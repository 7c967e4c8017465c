"""The tile IR: loops and assignments whose expressions stand for whole tiles.

It adds six kinds of node to the expression IR, and has no `reduce` left:

| op     | args           | meaning                                             |
|--------|----------------|-----------------------------------------------------|
| var    | its axes       | a variable that a loop carries                      |
| across | axis, term     | a reduction over the current tile of the axis       |
| along  | axis, term     | a scan of that tile; `across` can take its `last`   |
| dot    | axis, a, b     | a matrix product over the current tile of the axis  |
| inside | axis           | false in the padding of a tile that overhangs       |
| fetch  | load           | the load's tile as stored, asked for ahead of use   |

and `param` for an axis's length and block size. Block sizes are no part of a kernel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from warpsmith.compiler.ir.nodes import INDEX, Expr, Tensor, find, node
from warpsmith.compiler.ir.printer import Printer

PIECE = "piece"  # the axis over the blocks that share a split fold
Knob = Literal["one", "rows", "cols", "fold", "depth", "lanes", "whole"]


class Tile(NamedTuple):
    """How an axis is run, and which of a schedule's numbers is its block size."""

    place: Literal["grid", "loop", "whole"]
    knob: Knob
    padded: bool = True  # a block may reach past the end


def length(axis: Expr) -> Expr:
    return node("param", (), INDEX, f"n_{axis.value}")


def block(axis: Expr) -> Expr:
    return node("param", (), INDEX, f"BLOCK_{axis.value.upper()}")


def fetched(load: Expr) -> Expr:
    return node("fetch", (load,), load.dtype)


@dataclass(frozen=True)
class Let:
    """Evaluate these now, because a loop that follows does not change them."""

    exprs: tuple[Expr, ...]


@dataclass(frozen=True)
class Assign:
    """All values are computed before any variable changes."""

    values: dict[Expr, Expr]


@dataclass(frozen=True)
class Store:
    target: Expr
    value: Expr


class Sorting(NamedTuple):
    """How consecutive loops share the tiles of one fold, in rising tile numbers.

    The first loop takes `sure_first .. sure_last`, which need neither mask nor padding. The
    second, right for any tile, takes the rest of `first .. last`. A third takes the rest of
    `start .. stop`, unless the `proof` holds in every row; without a proof there is no rest.
    """

    start: Expr
    first: Expr
    sure_first: Expr
    sure_last: Expr
    last: Expr
    stop: Expr
    proof: Expr | None = None


@dataclass(frozen=True)
class Loop:
    """Runs over the tiles in `spans`, half-open ranges of tile numbers; None means all tiles."""

    axis: Expr
    spans: tuple[tuple[Expr, Expr], ...] | None
    body: tuple["Statement", ...]
    padded: bool = True
    note: str = ""
    rare: bool = False
    sorting: "Sorting | None" = None
    # Hints, which an emitter may ignore:
    backward: bool = False
    stages: int = 1  # how many tiles are on their way from memory at once


Statement = Let | Assign | Store | Loop


class Bands(NamedTuple):
    """Each block takes exactly `height` of the `rows`, and `axis` is that tile's number."""

    rows: Expr
    axis: Expr  # it has a tile, but is no part of the grid
    height: int


@dataclass
class Kernel:
    tiles: dict[Expr, Tile]  # in the order of a tile's dimensions
    grid: list[Expr]  # slowest first
    body: list[Statement]
    sources: tuple[str, ...] = ()
    derivations: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    grouped: bool = True  # a product's blocks run in groups, for the cache
    skips: bool = False  # it leaves out masked tiles
    rows_lighten: bool = False  # and more of them in later rows; under most masks it is fewer
    masks: list[Expr] = field(default_factory=list)  # what is visible, in each loop that skips
    summarises: bool = False  # it needs a summary of a mask for that
    watched: list[Expr] = field(default_factory=list)  # its proofs take these states to be finite
    convolution: str = ""  # the mark of the CONVOLUTION that is its product, if one is
    bands: Bands | None = None  # it stores partial results for each block of rows
    # When the cache should give up what a load or a store's target has touched.
    evictions: dict[Expr, Literal["first", "last"]] = field(default_factory=dict)

    @property
    def surely_skips(self) -> bool:
        """Data that only looks like a mask may hide nothing."""
        return self.skips and not self.summarises

    def mention(self, feature: str) -> None:
        if feature not in self.features:
            self.features.append(feature)

    def exprs(self) -> list[Expr]:
        return exprs_in(self.body)

    def written(self) -> list[Tensor]:
        return list(dict.fromkeys(s.target.value for s in walk(self.body) if isinstance(s, Store)))

    def tensors(self) -> list[Tensor]:
        written = self.written()
        read = dict.fromkeys(load.value for load in find(self.exprs(), "load"))
        return [*(tensor for tensor in read if tensor not in written), *written]

    def dims(self, axes: frozenset[Expr]) -> tuple[Expr, ...]:
        """Those of `axes` that are dimensions of a tile, in order."""
        return tuple(
            axis for axis, tile in self.tiles.items() if axis in axes and tile.knob != "one"
        )

    def __str__(self) -> str:
        show = Printer(self.exprs())
        head = [
            f"{tile.place} {axis.value} < {show(axis.extent)}, block: {tile.knob}"
            for axis, tile in self.tiles.items()
        ]
        if bands := self.bands:
            head.append(f"{bands.axis.value} = {bands.rows.value} // {bands.height}")
        return "\n".join([*head, *_lines(self.body, show, "")])


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from walk(statement.body)


def exprs_of(statement: Statement) -> list[Expr]:
    match statement:
        case Let(exprs):
            return list(exprs)
        case Assign(values):
            return list(values.values())
        case Store(target, value):
            return [value, target]
        case Loop():
            return [end for span in statement.spans or () for end in span]


def exprs_in(body: Sequence[Statement]) -> list[Expr]:
    return [expr for statement in walk(body) for expr in exprs_of(statement)]


def assigned(body: Sequence[Statement]) -> set[Expr]:
    return {var for s in walk(body) if isinstance(s, Assign) for var in s.values}


def _lines(body: Sequence[Statement], show: Printer, indent: str) -> Iterator[str]:
    for statement in body:
        texts = [show(expr) for expr in exprs_of(statement)]
        yield from (indent + line for line in show.take())
        if isinstance(statement, Assign):
            yield f"{indent}{', '.join(var.value for var in statement.values)} = {', '.join(texts)}"
        elif isinstance(statement, Store):
            yield f"{indent}{texts[1]} = {texts[0]}"
        elif isinstance(statement, Loop):
            spans = " and ".join(
                f"{a} .. {b}" for a, b in zip(texts[::2], texts[1::2], strict=True)
            )
            note = f"  # {statement.note}" if statement.note else ""
            where = f" in {spans}" if spans else ", backward" * statement.backward
            yield f"{indent}for tiles of {statement.axis.value}{where}:{note}"
            yield from _lines(statement.body, show, indent + "    ")
