"""The study of throughput against length: its shapes, its count of work, and its check."""

import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from warpsmith.bench import lengths, peers, rows, suite
from warpsmith.bench.records import Point, Settings
from warpsmith.measure import memory
from warpsmith.programs import workloads

CPU = torch.device("cpu")
GPU = Settings("cuda", (), ())


def test_tokens_and_width_are_constant():
    study, points = lengths.plan(GPU)
    assert {(p.batch * p.length, p.heads * p.head_size) for p in points} == {(32768, 2048)}
    assert (study.tokens, study.width, len(set(points))) == (32768, 2048, 42)
    assert sorted({p.length for p in points}) == [512, 1024, 2048, 4096, 8192, 16384, 32768]
    few = lengths.plan(GPU, [128], [8192])[1]
    assert few == [Point("attention", 4, 16, 8192, 128), Point("causal", 4, 16, 8192, 128)]


def test_names_choose_groups_and_the_study():
    forward, everything = suite.select(["forward"], GPU), suite.select([], GPU)
    assert (forward.names, forward.study) == (suite.GROUPS["forward"], None)
    assert (len(everything.names), len(everything.points)) == (69, 42)
    narrowed = suite.select([], GPU, [64])
    assert (narrowed.names, len(narrowed.points)) == ((), 14)


def test_work_is_counted_as_pytorch_counts_it():
    point = Point("attention", 2, 3, 16, 8)
    with FlopCounterMode(display=False) as counter:
        workloads.attention(*lengths.inputs(point, CPU))
    assert point.flops == counter.get_total_flops() == 2 * Point("causal", 2, 3, 16, 8).flops


def right(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def spoiled(rows, value):
    def attend(q, k, v):
        out = right(q, k, v)
        out[-1, -1, rows] = value
        return out

    return attend


def without_a_maximum(q, k, v):
    weights = (q.float() @ k.float().mT / 4).clamp(max=8).exp().tril()
    return (weights / weights.sum(-1, keepdim=True) @ v.float()).to(v.dtype)


def test_the_sample_passes_what_is_right_and_nothing_else():
    point = Point("causal", 2, 2, 1024, 16)
    sample = lengths.Sample(point, lengths.inputs(point, CPU))
    whole = workloads.causal(*(tensor.double() for tensor in sample.tensors))
    torch.testing.assert_close(sample.truth, whole[:, :, sample.rows])
    assert sample.check_twice(point, right)
    unseen = next(row for row in range(1024) if row not in sample.rows)
    for wrong in (
        F.scaled_dot_product_attention,
        lambda q, k, v: right(q, k, v).float(),
        lambda q, k, v: right(q * 1.1, k, v),
        spoiled(slice(640, 656), 0.0),
        spoiled(unseen, float("nan")),
    ):
        assert not sample.check(wrong)
    assert sample.check(without_a_maximum)
    assert not sample.check_twice(point, without_a_maximum)


def test_a_point_records_rates_and_why_a_peer_is_missing(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 2**15)
    monkeypatch.setitem(peers._PACKAGES, "flash3", "no_such_package.interface")
    settings = Settings("cpu", ("sdpa", "inductor", "flash3", "cudnn"), (), seconds=0.05)
    point = Point("causal", 2, 2, 64, 16)
    row = rows.Match(point, settings, print).measure()
    ours, sdpa, inductor, flash3, cudnn = row.entries
    assert (row.passed, ours.verified, sdpa.verified, row.emitters) == (True, True, True, ["torch"])
    assert ours.tflops * 1e12 * ours.ms / 1e3 == pytest.approx(2 * 2 * 2 * 64 * 64 * 16)
    assert "its scores take 32.0 KiB" in inductor.skipped
    assert (flash3.skipped, cudnn.ms, bool(cudnn.failure)) == ("not installed", None, True)


@pytest.mark.parametrize("with_sums", [False, True])
def test_flash_attention_gets_positions_before_heads(monkeypatch, with_sums):
    def flash_attn_func(q, k, v, causal=False):
        turned = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out = F.scaled_dot_product_attention(*turned, is_causal=causal).transpose(1, 2)
        return (out, None) if with_sums else out

    package = types.SimpleNamespace(flash_attn_func=flash_attn_func)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", package)
    inputs = torch.randn(3, 2, 3, 9, 8).unbind()
    got = peers.build("flash3", "causal", None, inputs)(*inputs)
    torch.testing.assert_close(got, workloads.causal(*inputs))


@pytest.mark.gpu
def test_a_point_on_a_gpu():
    settings = Settings("cuda", ("cudnn", "flash"), (), seconds=0.05, tune_seconds=0)
    row = rows.Match(Point("causal", 2, 4, 1024, 64), settings, print).measure()
    assert [entry.verified for entry in row.entries] == [True, True, True]
