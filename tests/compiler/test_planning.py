"""Planning at the edges of its options and arguments, and from one process to the next."""

import math
import os
import subprocess
import sys
import time

import pytest
import torch

import warpsmith
from warpsmith.base.errors import InputError
from warpsmith.compiler import search
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.options import Options
from warpsmith.compiler.planning import make_plan
from warpsmith.measure.devices import named

SQUARES = "y[i] = sum[j](x[i,j] * x[i,j])"


def test_with_no_limit_on_time_every_rival_is_compiled(monkeypatch):
    x, built = torch.empty(2048, 3200, device="meta"), set()
    run = Compiled(warpsmith.kernel(SQUARES).program(x=x)[0])

    def compile_slowly(_, steps):
        time.sleep(0.01)
        built.update(step.info() for step in steps)

    monkeypatch.setattr(search.Search, "_compile", compile_slowly)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    options = Options(tune_seconds=math.inf)
    plan = make_plan(run.program, *run.describe([x]), named("h100"), options, ahead=True)
    generator = plan.untimed.generator
    offered = generator.candidates(*plan.fused).promising
    rivals = {step.info() for each in offered for step in generator.gpu_steps(*plan.fused, each)}
    assert len(rivals) > 2 and built == rivals


def test_choices_must_be_a_mapping():
    with pytest.raises(InputError, match="choices=3 must be a dict"):
        Options(choices=3)


def test_a_kernel_tells_the_two_zeros_apart():
    divide, x = warpsmith.kernel("y[i] = x[i] / s"), torch.ones(4)
    assert [divide(x=x, s=s)[0].item() for s in (0.0, -0.0)] == [math.inf, -math.inf]


@pytest.mark.slow
def test_two_processes_write_the_same_files():
    script = (
        "import sys, torch\n"
        "from warpsmith.compiler.ir import build\n"
        "earlier = [build.size(f'other{n}') for n in range(int(sys.argv[1]))]\n"
        "from warpsmith.compiler import listing, search\n"
        "from warpsmith.measure.devices import named\n"
        "from warpsmith.programs.workloads import contrastive\n"
        "search.Search._compile = lambda *_: None\n"
        "pair = [torch.empty(32768, 512, dtype=torch.bfloat16) for _ in range(2)]\n"
        "print(*(each.module for each in listing.list_model(contrastive, pair, named('h100'))))"
    )
    # Expressions made earlier change the hashes of later ones, and so the order of any set.
    first, second = (
        subprocess.check_output([sys.executable, "-c", script, n]) for n in ("0", "53")
    )
    assert first.count(b"    assert ") > 5 and first == second
