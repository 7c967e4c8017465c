"""Turns a load round: which elements of a definition read a given element of the tensor?

    x[2 * i + k]          ->  i = (p - k) // 2, summed over k, where that divides and is in range
    x[h // 4]             ->  h = 4 * p + g, summed over g
    x[r // n, r % n]      ->  r = p * n + q
    x[i, labels[i]]       ->  i = p, where labels[p] == q

What cannot be solved stays summed, under the equation as its mask. That is always right, but
it can waste work.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import INDEX, Expr, Tensor, find
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.ir.shapes import flat_position
from warpsmith.compiler.schedule.sizes import Sizes

MOST_WASTE = 8
Equation = tuple[Expr, Expr]  # an index in terms of the unknowns, and what it has to equal


@dataclass
class Inverse:
    """`table` gives each axis of the scope in terms of the target's indices and `summed`."""

    table: dict[Expr, Expr]
    summed: list[Expr]
    masks: list[Expr] = field(default_factory=list)
    equations: list[Equation] = field(default_factory=list)

    def put(self, unknown: Expr, value: Expr, instead: Sequence[Expr] = ()) -> None:
        def changed(expr: Expr) -> Expr:
            return build.substitute(expr, {unknown: value})

        at = self.summed.index(unknown)
        self.summed[at : at + 1] = instead
        self.table = {axis: changed(old) for axis, old in self.table.items()}
        self.masks = [*map(changed, self.masks)]
        self.equations = [(changed(a), changed(b)) for a, b in self.equations]


def invert(load: Expr, scope: Sequence[Expr], target: Sequence[Expr], sizes: Sizes) -> Inverse:
    """`scope` holds the axes that the load is run for; `target` the indices of one element."""
    moving = [axis for axis in scope if axis.extent is not build.ONE]
    table = {axis: build.axis(f"u{n}", axis.extent) for n, axis in enumerate(moving)}
    indices = [at.args[0] if at.op == "checked" else at for at in load.args]
    equations = _merged(build.substitute_all(indices, table), target, load.value.shape)
    found = Inverse(table, list(table.values()), equations=equations)
    while _split(found):
        pass
    while found.equations:
        found.equations.sort(key=lambda eq: (eq[0].reads, len(eq[0].axes & set(found.summed))))
        _solve(found, *found.equations.pop(0), sizes)
    return found


def with_known_places(
    definition: Definition, definitions: Mapping[Tensor, Definition]
) -> Definition:
    """`z[rows, labels]` becomes `z[i, labels]`, where `rows` holds nothing but positions."""

    def opened(load: Expr) -> Expr | None:
        source = definitions.get(load.value) if load.op == "load" and load.dtype == INDEX else None
        return source.at(load.args) if source and source.body.op != "reduce" else None

    def counted(load: Expr) -> Expr | None:
        value = build.expand([load], opened)[0] if load.op == "load" else load
        return None if value.reads else value

    def placed(at: Expr) -> Expr:
        (known,) = build.rewrite([at], counted)
        return known.args[0] if known.op == "checked" and index.within(*known.args) else known

    def rule(e: Expr) -> Expr | None:
        return build.load(e.value, [*map(placed, e.args)]) if e.op == "load" else None

    return replace(definition, body=build.rewrite([definition.body], rule)[0])


def scatters(definition: Definition, load: Expr, sizes: Sizes) -> bool:
    """True if a load's gradient would search many terms for each one that counts."""
    if not any(at.reads for at in load.args):
        return False
    shape, scope = load.value.shape, definition.scope
    target = [build.axis(f"p{n}", extent) for n, extent in enumerate(shape)]
    terms = sizes.count(shape) * sizes.count(invert(load, scope, target, sizes).summed)
    return terms > MOST_WASTE * max(sizes.count(scope), sizes.count(shape))


def _divisions(exprs: Sequence[Expr]) -> list[Expr]:
    return [e for e in find(exprs, "floordiv", "mod") if e.axes and not e.reads]


def _merged(
    indices: Sequence[Expr], target: Sequence[Expr], shape: Sequence[Expr]
) -> list[Equation]:
    """One equation for each run of dimensions that a reshape took apart."""
    equations, start = [], 0
    while start < len(indices):
        best, gain = start + 1, 0
        for stop in range(start + 2, len(indices) + 1):
            if not _divisions(indices[start : start + 1]):
                break
            if not index.within(indices[stop - 1], shape[stop - 1]):
                break
            flat = flat_position(indices[start:stop], shape[start:stop])
            saved = len(_divisions(indices[start:stop])) - len(_divisions([flat]))
            if saved > gain:
                best, gain = stop, saved
        run = slice(start, best)
        equations.append(tuple(flat_position(at[run], shape[run]) for at in (indices, target)))
        start = best
    return equations  # type: ignore[return-value]


def _split(found: Inverse) -> bool:
    """Replace an unknown that is divided by its quotient and its remainder."""
    for expr in _divisions([left for left, _ in found.equations]):
        axis, divisor = expr.args
        if axis in found.summed and divisor.on_host and index.less(build.ZERO, divisor):
            quotient, rest = index.divide(index.poly(axis.extent), divisor)
            count = build.ceil_div(axis.extent, divisor) if rest else index.from_poly(quotient)
            outer, inner = (
                build.axis(f"{axis.value}a", count),
                build.axis(f"{axis.value}b", divisor),
            )
            whole = build.add(build.mul(outer, divisor), inner)
            found.put(axis, whole, [outer, inner])
            found.masks.append(build.apply("lt", whole, axis.extent))
            return True
    return False


def _steps(left: Expr, unknowns: Sequence[Expr]) -> dict[Expr, Expr]:
    """The unknowns in which an index is linear, with steps whose signs are known."""
    if not index.is_index(left):
        return {}
    parts = index.linear(left)
    tangled = {a for part in parts if part is not None and part.op != "axis" for a in part.axes}
    steps = {axis: parts[axis] for axis in unknowns if axis in parts and axis not in tangled}
    zero = build.ZERO
    return {a: s for a, s in steps.items() if index.less(zero, s) or index.less(s, zero)}


def _solve(found: Inverse, left: Expr, right: Expr, sizes: Sizes) -> None:
    steps = _steps(left, found.summed)
    if not steps:
        if not _solve_rotation(found, left, right):
            found.masks.append(build.apply("eq", left, right))
        return
    # Digits of a position are solved one by one. Windows overlap, so all but one stay summed.
    axis = max(steps, key=lambda a: sizes(steps[a]))
    lower = build.total(build.mul(a, step) for a, step in steps.items() if a is not axis)
    if not index.within(lower, steps[axis]):
        axis, lower = max(steps, key=sizes), build.ZERO
    step = steps[axis]
    distance = build.sub(right, build.sub(left, build.add(build.mul(axis, step), lower)))
    if index.less(step, build.ZERO):
        step, distance = build.apply("neg", step), build.apply("neg", distance)
    value = build.apply("floordiv", distance, step)
    found.masks.append(build.in_range(value, axis.extent))
    found.equations.append((lower, build.apply("mod", distance, step)))
    found.put(axis, value)


def _solve_rotation(found: Inverse, left: Expr, right: Expr) -> bool:
    """`(position - shift) % n`, for a position that goes round once."""
    if left.op != "mod" or not index.is_index(left) or not left.args[1].on_host:
        return False
    inner, length = left.args
    steps = _steps(inner, found.summed)
    position = build.total(build.mul(axis, step) for axis, step in steps.items())
    if not steps or not index.within(position, length):
        return False
    found.masks.append(build.in_range(right, length))
    shifted = build.sub(right, build.sub(inner, position))
    found.equations.append((position, build.apply("mod", shifted, length)))
    return True
