"""Long chains of operations, and short ones that double in size when they are written out."""

import pytest
import torch
from compiler.agreement import assert_agree, compiled
from derivative.gradients import drawn, step

pytestmark = pytest.mark.slow


def repeated(change, times, x):
    for _ in range(times):
        x = change(x)
    return x


def in_softmax(x, w):
    scores = repeated(lambda s: (s * 0.999).tanh() + 0.01, 300, x @ w @ x.t())
    return scores.softmax(-1) @ x


def in_place(x, w):
    return repeated(lambda y: y.mul_(0.999).add_(0.01), 300, x * 2) @ w


def shuffled(x, w):
    flat = repeated(lambda y: y.view(15, 7).t().reshape(-1).roll(1), 40, x[:15, :7].reshape(-1))
    return flat * w.sum()


def hashed_places(x, w):
    places = repeated(lambda i: (i + i // 3) % 8, 40, torch.arange(len(x)))
    return x.gather(1, places[:, None]) * w.sum()


def hashed_labels(x, w):
    labels = repeated(lambda i: (i + i // 3) % 8, 40, (x[:, 0] > 0).long() + 4)
    return x.gather(1, labels[:, None]) * w.sum()


def peak_of_pairs(x, w):
    return repeated(lambda s: s + s.sin() / 64, 40, x[:, None, 0] - w.view(-1)).amax(-1)


def assert_trains_in_regions(function):
    inputs = drawn((40, 8), (8, 8), dtype=torch.float64)
    fast, backend = compiled(function, fullgraph=True)
    torch.testing.assert_close(step(fast, inputs), step(function, inputs))
    assert backend.regions


@pytest.mark.parametrize("function", [shuffled, hashed_places, hashed_labels, peak_of_pairs])
def test_steps_that_each_use_a_value_twice(function):
    assert_trains_in_regions(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: repeated(lambda y: (y * 1.001).sin(), 300, x) @ w,
        lambda x, w: repeated(lambda y: y.t().flip(0), 300, x) * w.sum(),
        in_softmax,
        in_place,
    ],
    ids=["elementwise", "views", "in a softmax", "in place"],
)
def test_a_long_chain_trains(function):
    assert_trains_in_regions(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: repeated(lambda y: y * 0.999 + 0.01, 300, x @ w).sum(-1),
        lambda x, w: (repeated(torch.t, 600, x) @ w).sum(0),
    ],
    ids=["after the product", "before it"],
)
def test_a_long_chain_in_a_sum_that_could_be_rewritten(function):
    inputs = drawn((40, 8), (8, 8), dtype=torch.float32)
    fast, backend = compiled(function, "triton", fullgraph=True)
    assert_agree(fast(*inputs), function(*inputs), function(*(x.double() for x in inputs)))
    assert backend.regions
