"""Plain programs whose operands are paged, FP8 or packed, and makers of their inputs.

`PROGRAMS` maps a name to (function, maker). A maker takes a `Case` and gives the arguments.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch

BF16, E4M3, E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2


@dataclass(frozen=True)
class Case:
    """The defaults are small and fill no tile. Decoding takes one query, whatever `length` is."""

    device: str = "cpu"
    batch: int = 2
    heads: int = 4
    kv_heads: int = 2
    length: int = 56  # paged programs round it up to whole pages
    width: int = 32
    page: int = 8
    document: int = 20  # the mean length of a packed document
    dtype: torch.dtype = BF16
    fp8: torch.dtype = E4M3
    ids: torch.dtype = torch.int32

    def randn(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype)


def attend(q, k, v, visible=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    return scores.softmax(-1) @ v


def positions(x):
    return torch.arange(x.shape[-2], device=x.device)


def causal(q, k):
    """The queries are the last of the keys."""
    return positions(k) <= positions(q)[:, None] + (k.shape[-2] - q.shape[-2])


def gather(pages, table):
    """From [pages, page, heads, width] to [batch, heads, length, width]."""
    return pages[table].flatten(1, 2).transpose(1, 2)


def paged(q, k_pages, v_pages, table):
    return attend(q, gather(k_pages, table), gather(v_pages, table))


def paged_causal(q, k_pages, v_pages, table):
    k, v = gather(k_pages, table), gather(v_pages, table)
    return attend(q, k, v, causal(q, k))


def paged_lengths(q, k_pages, v_pages, table, lengths):
    k, v = gather(k_pages, table), gather(v_pages, table)
    return attend(q, k, v, positions(k) < lengths[:, None, None, None])


def paged_heads_first(q, k_pages, v_pages, table, lengths):
    """Pages of [heads, page, width]; the queries are the last of each sequence's own length."""
    k, v = (x[table].transpose(1, 2).contiguous().flatten(2, 3) for x in (k_pages, v_pages))
    last = lengths[:, None, None, None] - q.shape[-2] + positions(q)[:, None]
    return attend(q, k, v, positions(k) <= last)


def paged_fp8(q, k_pages, v_pages, table, lengths, k_scale, v_scale):
    k = gather(k_pages, table).to(q.dtype) * k_scale
    v = gather(v_pages, table).to(q.dtype) * v_scale
    return attend(q, k, v, positions(k) < lengths[:, None, None, None])


def fp8_attention(q, k, v):
    return attend(q.to(BF16), k.to(BF16), v.to(BF16))


def fp8_float(q, k, v):
    return attend(q.float(), k.float(), v.float())


def fp8_scaled(q, k, v, q_scale, k_scale, v_scale):
    q, k, v = ((x.float() * s).to(BF16) for x, s in ((q, q_scale), (k, k_scale), (v, v_scale)))
    return attend(q, k, v, causal(q, k))


def fp8_cache(q, k, v, k_scale, v_scale):
    return attend(q, k.to(q.dtype) * k_scale.to(q.dtype), v.to(q.dtype) * v_scale.to(q.dtype))


def fp8_linear(x, w, x_scale, w_scale):
    return torch.relu((x.float() * x_scale).to(BF16) @ (w.float() * w_scale).to(BF16).T)


def fp8_scaled_mm(x, w, x_scale, w_scale):
    return torch._scaled_mm(x, w.T, x_scale, w_scale.t(), out_dtype=BF16).float().logsumexp(-1)


def packed(q, k, v, doc):
    return attend(q, k, v, (doc[:, :, None] == doc[:, None, :])[:, None])


def packed_causal(q, k, v, doc):
    return attend(q, k, v, (doc[:, :, None] == doc[:, None, :])[:, None] & causal(q, k))


def packed_bounds(q, k, v, start, end):
    j = positions(k)
    return attend(q, k, v, (j >= start[:, None, :, None]) & (j < end[:, None, :, None]))


def quantise(x, dtype, per_row):
    """FP8 values that span their type, and the float32 scale that restores them."""
    top = x.abs().amax(-1, keepdim=True) if per_row else x.abs().amax()
    scale = top.float() / 448
    return (x / scale).clamp(-448, 448).to(dtype), scale


def dense_inputs(case, queries=None):
    kv = (case.batch, case.kv_heads, case.length, case.width)
    q = case.randn(case.batch, case.heads, queries or case.length, case.width)
    return [q, case.randn(*kv), case.randn(*kv)]


def paged_inputs(case, queries=None, lengths=False, heads_first=False):
    """The pool has spare pages. Past a sequence's length its table names page 0."""
    each = -(-case.length // case.page)
    total, count = each * case.page, case.batch * each + 5
    inner = (case.kv_heads, case.page) if heads_first else (case.page, case.kv_heads)
    pools = [case.randn(count, *inner, case.width) for _ in "kv"]
    table = torch.randperm(count, device=case.device)[: case.batch * each].view(case.batch, each)
    q = case.randn(case.batch, case.heads, queries or total, case.width)
    if not lengths:
        return [q, *pools, table.to(case.ids)]
    ends = torch.linspace(total / 4, total - 1, case.batch, device=case.device).to(case.ids)
    unused = torch.arange(each, device=case.device) * case.page >= ends[:, None]
    return [q, *pools, table.masked_fill(unused, 0).to(case.ids), ends]


def paged_chunk_inputs(case):
    return paged_inputs(case, max(case.length // 5, 2), lengths=True, heads_first=True)


def paged_fp8_inputs(case):
    q, k, v, *rest = paged_inputs(case, 1, lengths=True)
    (k, k_scale), (v, v_scale) = (quantise(x, case.fp8, per_row=False) for x in (k, v))
    return [q, k, v, *rest, k_scale, v_scale]


def fp8_inputs(case):
    return [x.to(case.fp8) for x in dense_inputs(case)]


def fp8_scaled_inputs(case, per_row):
    values, scales = zip(*(quantise(x, case.fp8, per_row) for x in dense_inputs(case)))
    return [*values, *scales]


def fp8_cache_inputs(case, queries=None, per_row=False):
    q, *cache = dense_inputs(case, queries)
    values, scales = zip(*(quantise(x, case.fp8, per_row) for x in cache))
    return [q, *values, *scales]


def fp8_matrices(case, per_row=True):
    """[length, width * heads] each. `_scaled_mm` wants multiples of 16, and on a CPU one scale."""
    shape = (-(-case.length // 16) * 16, case.width * case.heads)
    pair = case.randn(*shape), case.randn(*shape) / math.sqrt(shape[1])
    values, scales = zip(*(quantise(x, case.fp8, per_row) for x in pair))
    return [*values, *scales]


def documents(case):
    """Rising ids, [batch, length]."""
    starts = torch.rand(case.batch, case.length, device=case.device) < 1 / case.document
    return starts.cumsum(-1).to(case.ids)


def packed_inputs(case):
    return [*dense_inputs(case), documents(case)]


def packed_bounds_inputs(case):
    doc = documents(case)
    ends = [torch.searchsorted(doc, doc, right=right).to(case.ids) for right in (False, True)]
    return [*dense_inputs(case), *ends]


PROGRAMS = {
    "paged_prefill": (paged, paged_inputs),
    "paged_causal": (paged_causal, paged_inputs),
    "paged_decode": (paged_lengths, partial(paged_inputs, queries=1, lengths=True)),
    "paged_chunk": (paged_heads_first, paged_chunk_inputs),
    "paged_fp8_decode": (paged_fp8, paged_fp8_inputs),
    "fp8_attention": (fp8_attention, fp8_inputs),
    "fp8_float": (fp8_float, fp8_inputs),
    "fp8_tensor_scales": (fp8_scaled, partial(fp8_scaled_inputs, per_row=False)),
    "fp8_row_scales": (fp8_scaled, partial(fp8_scaled_inputs, per_row=True)),
    "fp8_cache_prefill": (fp8_cache, fp8_cache_inputs),
    "fp8_cache_decode": (fp8_cache, partial(fp8_cache_inputs, queries=1, per_row=True)),
    "fp8_linear": (fp8_linear, fp8_matrices),
    "fp8_scaled_mm": (fp8_scaled_mm, partial(fp8_matrices, per_row=False)),
    "packed": (packed, packed_inputs),
    "packed_causal": (packed_causal, packed_inputs),
    "packed_bounds": (packed_bounds, packed_bounds_inputs),
}
