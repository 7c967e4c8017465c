"""An emitter is added to one table, and the option, the search and stand-alone files follow."""

import dataclasses
import json

import pytest
import torch

import warpsmith
from warpsmith.base.errors import InputError
from warpsmith.compiler.compiled import Compiled
from warpsmith.compiler.emit.loading import execute
from warpsmith.compiler.emit.source import Source
from warpsmith.compiler.emitters import EMITTERS
from warpsmith.compiler.generate import Emitter
from warpsmith.compiler.ir.nodes import find
from warpsmith.compiler.listing import list_program
from warpsmith.compiler.options import Options
from warpsmith.compiler.schedule.space import Candidates, Schedule
from warpsmith.compiler.schedule.tiling import Shape
from warpsmith.compiler.steps import Step
from warpsmith.measure.devices import named

SINE, COSINE = "y[i] = sin(x[i])", "y[i] = cos(x[i])"


@dataclasses.dataclass(frozen=True)
class Chunked(Schedule):
    chunks: int = 1


class ToyStep(Step):
    emitter = "toy"


class Toy(Emitter):
    """It takes the sine of a vector, some chunks at a time."""

    name, schedule, mark = "toy", Chunked, "chunks"

    def candidates(self, fused, may_split, others):
        if not find(fused.values, "sin"):
            return others()
        return Candidates([Chunked(chunks=3)], others().last_resort)

    def steps(self, fused, schedule, role):
        kernel, n = self.generator.lowered(fused, Shape()).kernel, schedule.chunks
        text = (
            "import torch\n"
            "def toy(x, y):\n"
            f"    for a, b in zip(x.chunk({n}), y.chunk({n})):\n"
            "        torch.sin(a, out=b)\n"
        )
        tensors = {"x": find(fused.values, "load")[0].value, "y": fused.written()[0]}
        return [ToyStep(kernel, Source("toy", text, tensors), {}, f"{n} chunks")]


@pytest.fixture
def toy():
    EMITTERS.insert(0, Toy)
    yield
    EMITTERS.remove(Toy)


def served(text, expected, **options):
    x = torch.randn(40)
    run = Compiled(warpsmith.kernel(text).program(x=x)[0], Options(**options))
    torch.testing.assert_close(run(x)[0], expected(x))
    (kernel,) = run.kernels()
    return kernel, run.choices()


def test_it_is_used_where_it_applies_unless_another_is_named(toy):
    assert served(SINE, torch.sin, emitter="toy")[0].emitter == "toy"
    assert served(COSINE, torch.cos, emitter="toy")[0].emitter == "triton"
    assert served(SINE, torch.sin, emitter="hopper")[0].emitter == "triton"
    with pytest.raises(InputError, match="use 'toy', 'cuda'"):
        Options(emitter="other")


def test_its_failure_falls_to_the_next_and_is_reported(toy, monkeypatch):
    monkeypatch.setattr(ToyStep, "compile", lambda *_, **__: 1 // 0)
    kernel, _ = served(SINE, torch.sin, emitter="toy")
    assert kernel.emitter == "triton" and kernel.fallback.startswith("toy: ")


def test_its_stored_schedule_is_replayed_only_while_it_is_on_offer(toy):
    stored = json.loads(json.dumps(served(SINE, torch.sin, emitter="toy")[1]))
    choices = {key: {**schedule, "chunks": 5} for key, schedule in stored.items()}
    assert served(SINE, torch.sin, emitter="toy", choices=choices)[0].why == "5 chunks"
    assert served(SINE, torch.sin, emitter="cuda", choices=choices)[0].emitter == "triton"


def test_it_is_on_offer_for_a_gpu_and_is_written_out(toy):
    x = torch.randn(40)
    listing = list_program(warpsmith.kernel(SINE).program(x=x)[0], [x], named("h100"))
    assert [kernel.emitter for kernel in listing.kernels] == ["toy"]
    torch.testing.assert_close(execute(listing.module).run(x), x.sin())
