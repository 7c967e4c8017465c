"""The kernel that fills and empties a graph's memory copies its spans, and nothing beside them."""

import itertools
import struct

import pytest
import torch
from runtime.launch_on_cpu import library

from warpsmith.runtime import copies

SHARE = copies.DEFINES["SHARE"]
SIZES = 0, 1, 15, 16, 17, 4099, SHARE - 1, SHARE, SHARE + 1, 2 * SHARE + 18


def launch(spans, device):
    for blocks, arguments in copies.launches_of(spans):
        threads = copies.DEFINES["THREADS"]
        if device == "cuda":
            copies._kernel(0)(blocks, threads, *arguments)
        else:
            words = (x.data_ptr() if torch.is_tensor(x) else x or 0 for x in arguments)
            built = library(copies.SOURCE, tuple(copies.DEFINES.items()))
            built.run("copy_spans", blocks, threads, [struct.pack("q", word) for word in words])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_spans_of_any_length_and_alignment(device):
    cases = list(itertools.product(SIZES, [(0, 0), (4, 8), (2, 0), (16, 3)]))
    given = torch.randint(1, 256, [len(cases), 3 * SHARE], dtype=torch.uint8, device=device)
    got, expected, spans = torch.zeros_like(given), torch.zeros_like(given), []
    for n, (size, (source, target)) in enumerate(cases):
        expected[n, target : target + size] = given[n, source : source + size]
        spans.append((given[n, source:], got[n, target:], size))
    launch(spans, device)
    assert torch.equal(got, expected)


@pytest.mark.gpu
def test_a_span_beyond_four_gibibytes():
    given = torch.arange(2**29 + 5, device="cuda")
    (got,) = copies.Outward([given], given.device)()
    assert torch.equal(got, given)


@pytest.mark.gpu
def test_dense_tensors_of_all_kinds_take_one_launch_each_way():
    x = torch.randn(6, 10, device="cuda")
    args = [x.T, x[0].expand(3, 10), (x > 0)[1:], x.half().flatten()[1:], x.sum(), x.cfloat()]
    rooms = [torch.empty_strided(a.shape, a.stride(), dtype=a.dtype, device="cuda") for a in args]
    inward = copies.Inward(dict(enumerate(rooms)), x.device)
    outward = copies.Outward(rooms[:1] + rooms[2:], x.device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        inward(args)
        got = outward()
        torch.cuda.synchronize()
    on_gpu = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert on_gpu == ["copy_spans"] * 2
    wanted = args + args[:1] + args[2:]
    torch.testing.assert_close(rooms + got, wanted, rtol=0, atol=0, check_stride=True)
