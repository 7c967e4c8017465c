"""The row that generates, and the other architectures of its group."""

import functools

import pytest
import torch

from warpsmith.bench import generating, rows
from warpsmith.bench.records import Settings
from warpsmith.measure import trees
from warpsmith.programs import loader
from warpsmith.programs.models import ARCHITECTURES
from warpsmith.programs.request import Request

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
(ROW,) = generating.ROWS
SMALL = Settings("cpu", (), ("warpsmith",), small=True, seconds=0.05)


def test_the_check_rejects_steps_that_do_not_use_their_cache_rightly():
    generation = rows.Problem.load(ROW, SMALL).generation
    right = generation.peers["eager"]()
    assert generation.check(right) and generation.check(generation.static(generation.model))

    class Forgetful(hf.DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, values * (keys.shape[2] > 1), *args, **kwargs)

    assert not generation.check(lambda **given: right(past_key_values=Forgetful(), **given))
    assert not generation.check(functools.partial(right, max_new_tokens=5))
    assert not generation.check(
        lambda input_ids, **rest: right(input_ids=generation.prompt, **rest)
    )


def test_the_row_is_verified_and_timed_beside_its_peers(device):
    settings = Settings(device, (), ("warpsmith",), small=True, seconds=0.05)
    match = rows.Match(ROW, settings, lambda line: None)
    row = match.measure()
    assert [entry.name for entry in row.entries] == ["warpsmith", *generating.PEERS]
    assert all(entry.ms and entry.verified is not False for entry in row.entries), row
    assert row.ours.verified and row.kernels and "not captured" not in row.ours.verdict
    for generate in match.functions.values():
        assert match.problem.bind(generate)().shape == (2, 37 + 6)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_takes_a_batch_and_gives_finite_results(name):
    pytest.importorskip("timm")
    loaded = loader.load(name, Request(torch.device("cpu"), small=True, batch=3))
    with torch.no_grad():
        result = trees.call(loaded.model, loaded.inputs)
    first = next(iter(trees.tensors(result, "").values()))
    assert len(first) == 3 and first.isfinite().all() and first.std() > 0
