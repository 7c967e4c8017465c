"""Gradients of made-up programs in float64, against finite differences and against eager."""

import random
from unittest import mock

import pytest
import torch
from compiler.agreement import compiled, copied, disagreement, fallbacks, from_source
from compiler.random_programs import RandomProgram
from compiler.random_programs import _choices as choices
from spellings import SPELLINGS

import warpsmith
from warpsmith.compiler import generate
from warpsmith.compiler.region import Region

TINY = (1, 2, 3, 5)
SMALL = (1, 3, 5, 12, 19, 37)
LARGE = (3, 5, 16, 70, 150, 275)  # products of these are computed again, not saved


def gradients(function, inputs, wanted, used, expanded=False):
    """Of the `used` results, for the `wanted` inputs. `expanded` gives seeds of stride zero."""
    inputs = [x.requires_grad_(n in wanted) for n, x in enumerate(inputs)]
    results = function(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    outputs = [y for n, y in enumerate(results) if n in used and y.requires_grad]
    seeds = [torch.arange(1 if expanded else y.numel()).mul(1.7).cos().bfloat16() for y in outputs]
    seeds = [
        s.to(y)[0].expand(y.shape) if expanded else s.to(y).view(y.shape)
        for s, y in zip(seeds, outputs)
    ]
    leaves = [inputs[n] for n in wanted]
    found = (
        torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
        if outputs
        else [None] * len(leaves)
    )
    return [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, found)]


def assert_like_eager(function, inputs, wanted, used=range(9), expanded=False, note="", **how):
    torch.compiler.reset()
    fast, backend = compiled(function, **{"dynamic": False} | how)
    dtype = inputs[0].dtype
    runs = ((fast, None), (function, None), (function, torch.float64))
    found = [
        gradients(f, [copied(x, dtype=wide) for x in inputs], wanted, used, expanded)
        for f, wide in runs
    ]
    for n, got, eager, truth in zip(wanted, *found, strict=True):
        # Where eager multiplies a zero by an infinity, a gradient of zero is right too.
        kept = eager.isfinite() & truth.isfinite()
        got, eager, truth = got[kept], eager[kept], truth[kept]
        if dtype == torch.float64:
            why = (
                not torch.allclose(got, truth, 1e-8, 1e-9)
                and f"errs by {(got - truth).abs().max()}"
            )
        else:
            why = disagreement(got, eager, truth, dtype)
        assert not why, f"the gradient of input {n}, of {wanted}: {why}\n{note}"
    assert not fallbacks(backend), note
    return backend


def made_up(seed, lengths, dtype=torch.float64):
    rng = random.Random(seed)
    # Casts are left out: they have no finite differences, and eager rounds their gradients too.
    with mock.patch.object(RandomProgram, "cast", RandomProgram.unary):
        program = RandomProgram(rng, dtype, lengths).write(rng.randint(2, 6))
    inputs = list(program.inputs.values())
    floats = [n for n, x in enumerate(inputs) if x.is_floating_point()]
    wanted = sorted(rng.sample(floats, rng.choice([len(floats), rng.randint(1, len(floats))])))
    return program, from_source(program.inputs, program.lines, program.results), inputs, wanted


def assert_program(seed, lengths, dtype=torch.float64, device="cpu", **how):
    program, function, inputs, wanted = made_up(seed, lengths, dtype)
    used, expanded = program.rng.choice([(0, 1), (0, 1), (0,), (1,)]), program.rng.random() < 0.2
    tile = max(256, max(x.numel() for x in program.values.values()) // 16)
    with mock.patch.multiple(generate, CPU_TILE=tile, SMALL_SCORES=0):
        assert_like_eager(
            function,
            [copied(x, device) for x in inputs],
            wanted,
            used,
            expanded,
            str(program),
            **how,
        )


def assert_gradcheck(seed):
    _, function, inputs, wanted = made_up(seed, TINY)
    torch.compiler.reset()
    inputs = [copied(x).requires_grad_(n in wanted) for n, x in enumerate(inputs)]
    fast = compiled(function, dynamic=False)[0]

    def check(run, strict):
        return torch.autograd.gradcheck(
            lambda *xs: tuple(run(*xs)), inputs, fast_mode=True, raise_exception=strict
        )

    # Eager fails too where a program has a kink at its inputs, as at a tie of two copies.
    return check(function, False) and check(fast, True)


def test_gradcheck():
    assert sum(assert_gradcheck(seed) for seed in range(4)) >= 3


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("lengths", [SMALL, LARGE], ids=["small", "large"])
def test_against_eager(seed, lengths):
    assert_program(seed, lengths)


def test_dynamic_sizes():
    assert_program(100, SMALL, dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 40))
def test_more_programs(seed):
    assert_program(seed, LARGE, dynamic=seed % 3 == 0)
    assert_gradcheck(seed)


@pytest.mark.slow
@pytest.mark.parametrize("length", [5, 150])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, length):
    assert_like_eager(SPELLINGS[name], [*torch.randn(3, 1, 2, length + 4, 16)], [0, 1, 2])


def test_a_place_in_a_scaled_product():
    def function(q, k):
        scores = q @ k.mT * 0.3
        return scores.gather(-1, scores.argmax(-1, keepdim=True)) * scores.argmin(-1, keepdim=True)

    assert_like_eager(function, [*torch.randn(2, 150, 8, dtype=torch.float64)], [0, 1])


def assert_with_dropout(seed, lengths, **how):
    """Against the same graph with each region's reference in its place, from the same state."""
    program, _, inputs, wanted = made_up(seed, lengths)
    lines = [*program.lines]
    for n in program.rng.choices(range(len(lines)), k=2):
        lines[n] = lines[n].replace(" = ", " = F.dropout(", 1) + ", 0.3)"
    torch.compiler.reset()
    fast, backend = compiled(from_source(program.inputs, lines, program.results), **how)

    def run():
        torch.manual_seed(seed)
        return gradients(fast, [*map(copied, inputs)], wanted, (0, 1))

    found = run()
    with mock.patch.object(Region, "__call__", lambda region, *args: region.reference(*args)):
        for got, truth in zip(found, run(), strict=True):
            kept = truth.isfinite()
            assert torch.allclose(got[kept], truth[kept], 1e-8, 1e-9), "\n".join(lines)
    assert not fallbacks(backend)


@pytest.mark.parametrize("seed", range(3))
def test_dropout_anywhere(seed):
    assert_with_dropout(seed, LARGE)


FORMULAS = """
    tanh({x}); {x} * {y}; {x} - B[j]; max({x}, {y}); softplus({x}) / (1 + abs({y})); {x} * C[i]
    where(j <= i, {x}, 0.5); where({y} > 0, {x}, -{y}); {x} - mean[k]({X}[i,k]); {x} * B[j % 2]
    {x} - max[k]({X}[k,j]); exp({x} - max[k]({X}[i,k])); {x} / sqrt(1 + sum[k]({Y}[i,k] ** 2))
    exp(tanh({x})) / sum[k](exp(tanh({X}[i,k]))); {x} - log(sum[k](exp({X}[i,k])))
    {x} + {Y}[i, size(j) - 1 - j]; {x} * {Y}[i // 2, (j + 1) % size(j)]; {x} + {Y}[i, T[j]]
    {x} + where(j > 0, {Y}[i, j - 1], 0); {x} + mean[k](where(k <= j, {Y}[i,k], 0))
    {x} + mean[k,l]({Y}[k,l]); {x} * min[k]({Y}[i,k] + B[k]); {x} + {Y}[0, j]
"""
ENDINGS = """
    Y[i,j] = {x}; Y[i,d] = sum[j]({x} * K[j,d]); Y[j,d] = sum[i]({x} * Q[i,d]); Y = mean[i,j]({x})
    Y[i] = {X}[i, T[i % size(T, 0)]]; Y[j] = max[i]({x})
"""


def assert_formula(seed, lengths):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows, columns, width = (rng.choice(lengths) + 1 for _ in range(3))
    lines = ["S0[i,j] = sum[d](Q[i,d] * K[j,d]) / size(d)"]
    count = rng.randint(1, 4)
    for n in range(count):
        X, Y = f"S{n}", f"S{rng.randint(0, n)}"
        body = rng.choice(choices(FORMULAS)).format(X=X, Y=Y, x=f"{X}[i,j]", y=f"{Y}[i,j]")
        lines.append(f"S{n + 1}[i,j] = {body}")
    lines.append(rng.choice(choices(ENDINGS)).format(X=f"S{count}", x=f"S{count}[i,j]"))
    made = warpsmith.kernel("\n".join(lines))
    shapes = {"Q": (rows, width), "K": (columns, width), "B": (columns,), "C": (rows,)}
    given = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    names = [name for name in made.inputs if name in given]
    fixed = {"T": torch.randint(columns, (columns,))} if "T" in made.inputs else {}

    def run(function):
        return lambda *tensors: function(**dict(zip(names, tensors, strict=True)), **fixed)

    inputs, every = [given[name] for name in names], range(len(names))
    found = [gradients(run(f), inputs, every, [0]) for f in (made, made.reference)]
    torch.testing.assert_close(*found, msg=lambda why: "\n".join([why, *lines]))
    if lengths is TINY and torch.autograd.gradcheck(
        run(made.reference), inputs, raise_exception=False
    ):
        torch.autograd.gradcheck(run(made), inputs, fast_mode=True)


@pytest.mark.parametrize("seed", range(6))
def test_math_text(seed):
    assert_formula(seed, LARGE if seed % 2 else TINY)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
def test_on_a_gpu(seed):
    assert_program(seed, LARGE, torch.float32, "cuda", emitter="triton")
