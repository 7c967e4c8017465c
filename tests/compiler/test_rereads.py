"""Rows too long for the registers: the schedules that find them in the cache again stay right."""

import re

import pytest
import torch
from compiler.agreement import assert_agree, compiled
from compiler.schedules import tiled
from compiler.test_folds import rows

from warpsmith.compiler import generate
from warpsmith.compiler.listing import list_model
from warpsmith.compiler.schedule.space import Candidates
from warpsmith.measure.devices import named

CACHED = "rows read again from the cache"


def normalised(x, y):
    return torch.nn.functional.layer_norm(x.clamp(min=-99) + y, x.shape[-1:], y[0])


def three_passes(x, y):
    centred = x - x.mean(-1, keepdim=True)
    return centred / centred.abs().sum(-1, keepdim=True)


PROGRAMS = {
    "softmax": lambda x, y: x.softmax(-1),
    "from the best": lambda x, y: y - x.argmax(-1, keepdim=True),
    "normalised": normalised,
    "three passes": three_passes,
}


@pytest.mark.parametrize(
    ("name", "route"), [*((n, "runs") for n in PROGRAMS), ("softmax", "ahead")]
)
def test_hard_rows_come_out_as_in_eager(name, route, device):
    function, inputs = PROGRAMS[name], (rows(device)[:, 1:], torch.randn(9, 52, device=device))
    fast, (kernel,) = tiled(function, inputs, route)
    assert_agree(fast(*inputs), function(*inputs), function(*(x.double() for x in inputs)))
    assert CACHED in kernel.why and ("_run" in kernel.source) == (route == "runs")


def test_a_weight_stored_in_16_bits_still_ties_with_its_rows_largest(device):
    def function(x):
        p = (x - x.mean(-1, keepdim=True)).exp()
        return (p + 64 * (p == p.amax(-1, keepdim=True))).bfloat16()

    x = torch.randn(40, 52, device=device)
    fast, _ = tiled(function, (x,), "runs")
    torch.testing.assert_close(fast(x), function(x))


def test_a_label_beyond_32_bits_or_the_row_marks_no_column(device):
    def function(x, labels):
        marked = labels[:, None] == torch.arange(x.shape[1], device=x.device)
        return x.softmax(-1) + marked - 3 * (marked & (labels[:, None] != 7))

    labels = torch.tensor([0, 7, 51, 52, -1, -100, 2**32 + 5, 5 - 2**32, 5], device=device)
    x = torch.randn(9, 52, device=device)
    fast, (kernel,) = tiled(function, (x, labels), "runs")
    torch.testing.assert_close(fast(x, labels), function(x, labels))
    assert "tl.int32" in kernel.source


def test_a_length_that_is_no_multiple_of_a_run_is_not_cut_into_runs(device):
    x = rows(device)
    fast, (kernel,) = tiled(lambda x: x.softmax(-1), (x,), "runs")
    torch.testing.assert_close(fast(x), x.softmax(-1), equal_nan=True)
    assert "_run" not in kernel.source


def test_only_a_blocks_own_row_is_marked_for_the_cache():
    x, weight = torch.empty(256, 2**17, dtype=torch.bfloat16), torch.empty(2**17)
    (listing,) = list_model(lambda x, w: x.softmax(-1) * w, (x, weight), named("h100"))
    accesses = re.findall(r"tl\.(?:load|store)\((\w+) (.*)", listing.module)
    assert [(name, re.findall(r"evict_(\w+)", rest)) for name, rest in accesses] == [
        ("x0", ["last"]),
        ("x0", ["first"]),
        ("x1", []),
        ("y0", ["first"]),
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("number", [0, 4, 5, 7, 8])
def test_the_candidates_are_right_at_full_width(number, monkeypatch):
    offered = generate.Generator.candidates

    def only(self, fused, may_split=True):
        schedule = offered(self, fused, may_split).promising[number]
        return Candidates([schedule], schedule)

    monkeypatch.setattr(generate.Generator, "candidates", only)
    x = (torch.randn(200 + number, 100_016, device="cuda") * 3).bfloat16()
    fast, backend = compiled(lambda x: x.softmax(-1), "triton", dynamic=False)
    assert_agree(fast(x), x.softmax(-1), x.float().softmax(-1))
    assert CACHED in backend.regions[0].kernels()[0].why
