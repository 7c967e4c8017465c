"""The backend's gradients, judged by `verify(training=True)`."""

import copy
import importlib

import pytest
import torch
from compiler.agreement import compiled, copied, failed_emitters
from compiler.test_cases import NAMES
from training.networks import ConvNeXt, Transformer, backward_kernels, gradients_of

import warpsmith
from warpsmith.bench.rows import TRAINED
from warpsmith.programs.workloads import WORKLOADS

pytestmark = pytest.mark.slow


def check(program, inputs, **options):
    fast, backend = compiled(program, emitter=None)
    verdict = warpsmith.verify(program, fast, tuple(inputs), training=True, **options)
    assert verdict, verdict
    assert not failed_emitters(backend)
    return backend


@pytest.mark.parametrize("name", TRAINED.values())
def test_a_workload(name, device):
    function, make = WORKLOADS[name]
    assert backward_kernels(check(function, make(device, small=True), draws=1).regions)


@pytest.mark.parametrize("name", NAMES)
def test_a_case(name, device):
    case = importlib.import_module(f"cases.{name}")
    model = case.Model(*case.get_init_inputs()).to(device)
    inputs = [copied(x, device) for x in case.get_inputs()]
    if getattr(case, "RANDOM", False):
        case.check(compiled(model, emitter=None)[0], inputs)
    else:
        check(model, inputs, draws=1)


@pytest.mark.parametrize("kind", [Transformer, ConvNeXt])
def test_under_autocast(kind, device):
    with torch.autocast(device, torch.bfloat16):
        backend = check(kind().to(device), kind.batch(0, device), draws=1, scales=(1.0,))
    assert backward_kernels(backend.regions)


def test_gradients_accumulate_also_with_several_forward_passes_pending(device):
    model = Transformer(1).to(device)
    twin = copy.deepcopy(model)
    fast, backend = compiled(model, emitter=None)
    for run in (fast, twin):
        first, second = (run(*model.batch(seed, device)) for seed in (0, 1))
        (0.5 * first).backward()
        (second + 2 * run(*model.batch(2, device))).backward()
    torch.testing.assert_close(gradients_of(model), gradients_of(twin), rtol=1e-4, atol=1e-5)
    assert backward_kernels(backend.regions)
