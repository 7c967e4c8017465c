"""Generated Hopper kernels give eager's results: in the simulator, and on an H100."""

import pytest
import torch
from compiler.pipelined import PROGRAMS, assert_right, piped


@pytest.fixture
def hopper(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")
    return device


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_right(name, hopper):
    function, make = PROGRAMS[name]
    inputs = make(hopper)
    run, _ = piped(function, inputs)
    assert_right(function, run, inputs, draws=2 * (hopper == "cuda"))
