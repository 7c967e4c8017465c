"""Made-up programs through both emitters and the evaluator, against eager and float64."""

import random
from unittest import mock

import pytest
import torch
from compiler.agreement import copied, faults_of, from_source
from compiler.random_programs import RandomProgram
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from warpsmith.compiler import generate

SMALL = (3, 5, 12, 19, 37)
LARGE = (5, 16, 37, 150, 275)  # Triton's tiles are up to 128 long
NARROW = (3, 5, 19, 19, 275)  # for the interpreter, which takes milliseconds a tile
seeds = st.integers(0, 2**31)
dtypes = st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16])


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def assert_right(seed, dtype, lengths, routes, device="cpu", dynamic=False):
    torch.compiler.reset()
    rng = random.Random(seed)
    program = RandomProgram(rng, dtype, lengths).write(rng.randint(2, 6))
    function = from_source(program.inputs, program.lines, program.results)
    inputs = [copied(x, device) for x in program.inputs.values()]
    # Tiles of about 16 by 16, or more where that would take too many.
    tile = max(256, max(x.numel() for x in program.values.values()) // 32)
    with mock.patch.multiple(generate, CPU_TILE=tile, GPU_TILE=tile, SMALL_SCORES=0):
        faults, backend = faults_of(function, [inputs], program.results, routes, dtype, dynamic)
    assert not faults, "\n".join([*faults, str(program)])
    assert backend.regions


@seeded(25)
@given(seeds, dtypes)
def test_the_torch_emitter_and_the_evaluator(seed, dtype):
    assert_right(seed, dtype, SMALL, ["torch", "evaluator"])


@seeded(5)
@given(seeds, dtypes)
def test_dynamic_sizes(seed, dtype):
    assert_right(seed, dtype, SMALL, ["torch"], dynamic=True)


@seeded(8)
@given(seeds, dtypes)
def test_triton_in_its_interpreter(seed, dtype):
    assert_right(seed, dtype, NARROW, ["triton"])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(15))
def test_both_emitters_on_a_gpu(seed):
    dtype = [torch.float32, torch.bfloat16, torch.float16][seed % 3]
    assert_right(seed, dtype, LARGE, ["triton", "torch"], "cuda")
