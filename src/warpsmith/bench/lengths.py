"""The study of attention's throughput against length: its shapes, and the check of a result.

As in the FlashAttention papers, the number of tokens in a batch and the model's width stay the
same while the length and the head size vary.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.base.errors import InputError
from warpsmith.bench.records import Lengths, Point, Settings
from warpsmith.measure import memory
from warpsmith.measure.compare import Verdict, compare, mismatch
from warpsmith.report.terminal import size

NAME = "lengths"
HEAD_SIZES = (64, 128, 256)
_DTYPE = torch.bfloat16
_SAMPLED_ROWS = 256
_ROWS_AT_ONCE = 64


def plan(
    settings: Settings, head_sizes: Sequence[int] = (), lengths: Sequence[int] = ()
) -> tuple[Lengths, list[Point]]:
    """The empty record and its points. Choosing fewer points changes the shape of none."""
    if settings.small:
        study, shortest = Lengths(128, 256), 64
    elif settings.device == "cpu":
        study, shortest = Lengths(2048, 256), 512
    else:
        study, shortest = Lengths(32768, 2048), 512
    usual = [shortest << n for n in range((study.tokens // shortest).bit_length())]
    _require_divisors("head size", head_sizes, study.width, "the model's width")
    _require_divisors("length", lengths, study.tokens, "the number of tokens")
    return study, [
        Point(workload, study.tokens // length, study.width // head_size, length, head_size)
        for length in sorted(set(lengths or usual), reverse=True)
        for head_size in sorted(set(head_sizes or HEAD_SIZES))
        for workload in ("attention", "causal")
    ]


def _require_divisors(kind: str, values: Sequence[int], total: int, what: str) -> None:
    for value in values:
        if value < 1 or total % value:
            raise InputError(f"the {kind} {value} does not divide {what}, {total}")


def inputs(point: Point, device: torch.device, seed: int = 0) -> tuple[Tensor, ...]:
    generator = torch.Generator(device).manual_seed(seed)
    shape = point.batch, point.heads, point.length, point.head_size
    return tuple(
        torch.randn(shape, generator=generator, device=device, dtype=_DTYPE) for _ in "qkv"
    )


def room_for(peer: str, point: Point, device: torch.device) -> str | None:
    """Make sure that a peer that stores its scores can; or else say why it cannot."""
    # Inductor rewrites unmasked attention into a call of PyTorch's own, which stores none.
    if peer != "eager" and (peer, point.workload) != ("inductor", "causal"):
        return None
    scores = point.scores * _DTYPE.itemsize
    if 2.5 * scores > memory.available_bytes(device):
        return f"its scores take {size(scores)}, and the free memory does not hold them twice"
    if device.type == "cuda":
        # Inductor tunes on a copy, which it keeps on the host unless the peak so far covers it.
        torch.empty(int(2.1 * scores), dtype=torch.uint8, device=device)
    return None


class Sample:
    """A float64 truth for some queries of every head, since all the scores would not fit."""

    def __init__(self, point: Point, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.causal = tensors, point.workload == "causal"
        # One row from each of some equal spans, so that no tile of rows goes unseen.
        span = max(point.length // _SAMPLED_ROWS, 1)
        starts = torch.arange(0, point.length - span + 1, span)
        offsets = torch.randint(span, starts.shape, generator=torch.Generator().manual_seed(0))
        ends = torch.tensor([0, point.length - 1])
        self.rows = torch.cat([starts + offsets, ends]).unique().to(tensors[0].device)
        self.eager = self._attend(*tensors)
        self.truth = self._attend(*(tensor.double() for tensor in tensors))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts, keys = [], torch.arange(k.shape[-2], device=k.device)
        for rows in self.rows.split(_ROWS_AT_ONCE):  # type: ignore[no-untyped-call]
            scores = q[:, :, rows] @ k.mT / math.sqrt(q.shape[-1])
            if self.causal:
                scores.masked_fill_(keys > rows[:, None], -math.inf)
            parts.append(scores.softmax(-1) @ v)
        return torch.cat(parts, 2)

    def check(self, candidate: Callable[..., Any]) -> Verdict:
        result = candidate(*self.tensors)
        if reason := mismatch(self.tensors[0], result):
            return Verdict(False, f"the result {reason}")
        if not result.isfinite().all():
            return Verdict(False, "the result holds NaN or infinity")
        name = f"a sample of {len(self.rows)} rows a head"
        return compare(self.truth, self.eager, result[:, :, self.rows], name=name)

    def check_twice(self, point: Point, candidate: Callable[..., Any]) -> Verdict:
        """Also on fresh inputs with larger scores, on which a running maximum matters."""
        if not (verdict := self.check(candidate)):
            return verdict
        q, k, v = inputs(point, self.rows.device, seed=1)
        second = Sample(point, (4 * q, k, v)).check(candidate)
        return verdict if second else second
