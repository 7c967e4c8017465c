"""Index simplification, bounds and substitution, against plain Python integers."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpsmith.compiler.ir import build, index
from warpsmith.compiler.ir.nodes import INDEX, Tensor

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)

N, M = build.size("n"), build.size("m")
AXES = {
    "i": build.axis("i", N),
    "j": build.axis("j", M),
    "k": build.axis("k", build.const(4)),
    "r": build.axis("r", build.mul(N, M)),
}
PYTHON = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "floordiv": operator.floordiv, "mod": operator.mod, "truncdiv": lambda a, b: int(a / b),
    "minimum": min, "maximum": max, "abs": abs,
    "lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne,
}  # fmt: skip
REDUCERS = {"sum": sum, "max": max, "min": min}
TABLE = Tensor("table", (build.const(1000),), INDEX)

# A formula is a number, a name, or a tuple of an operation and its operands.
strides = st.sampled_from(
    [2, 3, 4, 8, "n", "m", ("mul", "n", "m"), ("mul", "m", 4), ("add", "n", 1)]
)
divisors = strides | st.sampled_from([1, -3, ("sub", 0, "m"), ("add", "j", 1), ("add", "n", "m")])
leaves = st.sampled_from([*AXES, *AXES, "n", "m"]) | st.integers(-5, 9)


def _grown(inner):
    scaled = st.tuples(st.just("mul"), inner, strides)
    return st.one_of(
        st.tuples(st.sampled_from(["add", "sub", "mul", "minimum", "maximum"]), inner, inner),
        st.tuples(st.just("add"), scaled, inner),
        st.tuples(st.sampled_from(["floordiv", "mod", "truncdiv"]), inner, divisors),
        st.tuples(st.sampled_from(["neg", "abs"]), inner),
        st.builds(
            lambda x, d: ("add", ("mul", ("floordiv", x, d), d), ("mod", x, d)), inner, divisors
        ),
    )


formulas = st.recursive(leaves, _grown, max_leaves=6)


def plain(formula, values):
    if not isinstance(formula, tuple):
        return values.get(formula, formula)
    op, *operands = formula
    if op == "load":
        return plain(operands[0], values) ** 3 % 101
    if op in REDUCERS:
        name, term = operands
        count = {"i": values["n"], "j": values["m"], "k": 4}[name]
        return REDUCERS[op](plain(term, values | {name: at}) for at in range(count))
    return PYTHON[op](*(plain(operand, values) for operand in operands))


def built(formula, axes=AXES):
    if isinstance(formula, int):
        return build.const(formula)
    if isinstance(formula, str):
        return axes.get(formula) or build.size(formula)
    op, *operands = formula
    if op == "load":
        return build.load(TABLE, [built(operands[0], axes)])
    if op in REDUCERS:
        return build.reduce(op, axes[operands[0]], built(operands[1], axes))
    return build.apply(op, *(built(operand, axes) for operand in operands))


def value_of(expr, values):
    """`values` has sizes by name and axes by node: a bound axis shadows only its own node."""
    if expr.op == "const":
        return expr.value
    if expr.op in ("size", "axis"):
        return values[expr.value if expr.op == "size" else expr]
    if expr.op == "reduce":
        axis, term = expr.args
        steps = range(value_of(axis.extent, values))
        return REDUCERS[expr.value[0]](value_of(term, values | {axis: at}) for at in steps)
    operands = [value_of(arg, values) for arg in expr.args]
    return operands[0] ** 3 % 101 if expr.op == "load" else PYTHON[expr.op](*operands)


def points():
    """Every corner of the axes' ranges and one point inside, at several sizes."""
    for n, m in ((1, 1), (1, 3), (2, 1), (3, 5), (8, 4)):
        extents = n, m, 4, n * m
        corners = itertools.product(*({0, extent - 1} for extent in extents))
        for at in (*corners, [extent // 2 for extent in extents]):
            yield {"n": n, "m": m, **dict(zip(AXES, at)), **dict(zip(AXES.values(), at))}


POINTS = list(points())


@seeded
@given(formulas)
def test_simplifying_keeps_the_value(formula):
    expr = built(formula)
    assert [value_of(expr, at) for at in POINTS] == [plain(formula, at) for at in POINTS]


@seeded
@given(st.sampled_from(["lt", "le", "eq", "ne"]), formulas, formulas)
def test_comparisons_are_decided_rightly(op, a, b):
    expr = built((op, a, b))
    assert [value_of(expr, at) for at in POINTS] == [plain((op, a, b), at) for at in POINTS]


@seeded
@given(formulas, strides)
def test_bounds_hold(formula, extent):
    expr = built(formula)
    low, high = (
        end if end is None else index.from_poly(end) for end in index.bounds(index.poly(expr))
    )
    within = index.within(expr, built(extent))
    for at in POINTS:
        value = plain(formula, at)
        assert low is None or value_of(low, at) <= value
        assert high is None or value <= value_of(high, at)
        assert not within or 0 <= value < plain(extent, at)


@seeded
@given(formulas)
def test_linear_parts_add_up(formula):
    parts = index.linear(built(formula))
    assert all(step.on_host for step in parts.values())
    for at in POINTS[::5]:
        terms = (
            value_of(step, at) * value_of(part or build.ONE, at) for part, step in parts.items()
        )
        assert sum(terms) == plain(formula, at)


@pytest.mark.parametrize(
    ("formula", "simple"),
    [
        (("floordiv", ("add", ("mul", "i", "m"), "j"), "m"), "i"),
        (("mod", ("add", ("mul", "i", "m"), "j"), "m"), "j"),
        (("add", ("mul", ("floordiv", "r", "m"), "m"), ("mod", "r", "m")), "r"),
        (("floordiv", ("add", ("mul", "r", 4), "k"), ("mul", "m", 4)), ("floordiv", "r", "m")),
        (("mod", ("mod", "r", 8), 4), ("mod", "r", 4)),
        (("minimum", "j", "m"), "j"),
    ],
)
def test_views_cancel(formula, simple):
    assert built(formula) is built(simple)


def test_bounds_are_tight_for_a_flat_position():
    position = built(("add", ("mul", "i", "m"), "j"))
    assert index.within(position, build.mul(N, M))
    assert not index.within(build.add(position, 1), build.mul(N, M))
    assert build.apply("lt", AXES["j"], M) is build.TRUE


def _reduced(inner):
    return st.tuples(st.sampled_from(list(REDUCERS)), st.sampled_from("ijk"), inner) | st.tuples(
        st.sampled_from(["add", "mul"]), inner, inner
    )


# Loads with weighted indices, so that any two axes that are mixed up change the value.
loads = st.permutations("ijk").map(
    lambda a: ("load", ("add", ("mul", a[0], 7), ("add", ("mul", a[1], 3), a[2])))
)
nests = st.tuples(
    st.sampled_from(list(REDUCERS)),
    st.sampled_from("ijk"),
    st.recursive(loads, _reduced, max_leaves=3),
)


@seeded
@given(nests, st.fixed_dictionaries(dict.fromkeys("ijk", formulas)))
def test_substitution_captures_no_bound_axis(nest, replacements):
    # The replacements' free axes are the very ones that reductions bind.
    hostile = {name: build.binder(axis.extent) for name, axis in AXES.items()}
    extents = {name: AXES[name].extent for name in replacements}
    table = {
        AXES[name]: build.apply("mod", built(formula, hostile), extents[name])
        for name, formula in replacements.items()
    }
    expr = build.substitute(built(nest), table)
    for at in POINTS[-22:-17]:
        moved = {
            name: plain(f, at) % value_of(extents[name], at) for name, f in replacements.items()
        }
        free = {axis: at[name] for name, axis in hostile.items()}
        assert value_of(expr, at | free) == plain(nest, at | moved)
