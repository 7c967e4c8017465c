"""Batches arrive whole and in order."""

import collections
import types

import pytest
import torch

import warpsmith
from warpsmith.measure import trees
from warpsmith.runtime import prefetch

Pair = collections.namedtuple("Pair", "x name")


@pytest.fixture
def ahead(device):
    """On a CPU, the same thread and order with a plain copy."""
    if device == "cuda":
        return warpsmith.prefetch
    copier = types.SimpleNamespace(
        start=lambda batch, thread: thread.submit(trees.cloned, batch).result,
        hand_over=lambda batch: batch,
    )
    return lambda batches: prefetch._ahead(iter(batches), copier)


def test_batches_keep_their_form(device):
    batches = [{"pair": Pair(torch.randn(3, n).t(), "a"), "ids": [torch.arange(n)]} for n in (1, 4)]
    batches[1]["positions"] = torch.arange(4).expand(2, 4)
    found = list(warpsmith.prefetch(batches, device))
    assert [type(batch["pair"]) for batch in found] == [Pair] * 2 and found[0]["pair"].name == "a"
    got, want = (trees.tensors(each, "") for each in (found, batches))
    assert {tensor.device.type for tensor in got.values()} == {device}
    torch.testing.assert_close(got, want, check_device=False)
    assert list(warpsmith.prefetch([], device)) == []


@pytest.mark.parametrize("pinned", [False, True])
def test_a_source_may_refill_its_buffer_while_the_consumer_lags(ahead, device, pinned):
    buffer, sums = torch.empty(2**20, pin_memory=pinned and device == "cuda"), []
    for batch in ahead(buffer.fill_(n) for n in range(30)):
        if device == "cuda":
            torch.cuda._sleep(3_000_000)
        sums.append(batch.sum())
    assert torch.stack(sums).tolist() == [n * 2**20 for n in range(30)]


def test_an_error_of_the_source_comes_after_its_batches(ahead):
    def source():
        yield from torch.arange(3)
        raise OSError("a damaged file")

    seen = []
    with pytest.raises(OSError, match="a damaged file"):
        for batch in ahead(source()):
            seen.append(batch.item())
    assert seen == [0, 1, 2]


def test_it_reads_one_batch_ahead(ahead):
    source = iter(torch.arange(9))
    next(batches := ahead(source))
    batches.close()
    assert next(source) == 2


@pytest.mark.parametrize(
    ("batches", "device", "words"),
    [(5, "cpu", "iterable"), ([], "gpu", "not a device"), ([], "cuda:99", "no cuda:99")],
)
def test_bad_arguments(batches, device, words):
    with pytest.raises(warpsmith.InputError, match=words):
        warpsmith.prefetch(batches, device)


def test_zero_is_the_first_gpu_and_not_the_default_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(warpsmith.InputError, match="no cuda:0"):
        warpsmith.prefetch([], 0)
