"""The reference workloads: plain PyTorch, written as a user would write it.

Each entry of WORKLOADS maps a name to (function, input maker). An input maker takes
`device` and `small`; `small=True` gives odd little sizes for checks without a GPU.
The sizes at `small=False` are the ones that `warpsmith bench` measures.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

BF16 = torch.bfloat16
NEG = float("-inf")


def _distance(q: Tensor, k: Tensor) -> Tensor:
    """Query position minus key position."""
    rows = torch.arange(q.shape[-2], device=q.device)
    cols = torch.arange(k.shape[-2], device=q.device)
    return rows[:, None] - cols[None, :]


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])


def _share_heads(q: Tensor, kv: Tensor) -> Tensor:
    return kv.repeat_interleave(q.shape[1] // kv.shape[1], dim=1)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _scores(q, k).softmax(-1) @ v


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _scores(q, k).masked_fill(_distance(q, k) < 0, NEG).softmax(-1) @ v


def softcap_gqa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    s = 50.0 * torch.tanh(_scores(q, _share_heads(q, k)) / 50.0)
    return s.masked_fill(_distance(q, k) < 0, NEG).softmax(-1) @ _share_heads(q, v)


def alibi(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads = q.shape[1]
    slopes = torch.exp2(-8.0 * torch.arange(1, heads + 1, device=q.device) / heads)
    d = _distance(q, k)
    s = _scores(q, k) - slopes[:, None, None] * d
    return s.masked_fill(d < 0, NEG).softmax(-1).to(v.dtype) @ v


def window_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
    d = _distance(q, k)
    s = _scores(q, k).masked_fill((d < 0) | (d >= q.shape[-2] // 4), NEG)
    column = sinks[None, :, None, None].expand(*s.shape[:-1], 1)
    return torch.cat([s, column], -1).softmax(-1)[..., :-1] @ v


def decode_gqa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _scores(q, _share_heads(q, k)).softmax(-1) @ _share_heads(q, v)


def gated_pair_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, gate: Tensor) -> Tensor:
    return torch.sigmoid(gate) * ((_scores(q, k) + bias).softmax(-1) @ v)


def linear_cross_entropy(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy((x @ w.T).float(), target)


def contrastive(a: Tensor, b: Tensor) -> Tensor:
    logits = (a @ b.T).float() * 0.05
    target = torch.arange(len(a), device=a.device)
    return (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2


def nearest_centroid(x: Tensor, c: Tensor) -> Tensor:
    return (c.float().square().sum(-1) - 2 * (x @ c.T).float()).argmin(-1)


def gaussian_matvec(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    return torch.exp(-(x[:, None] - y[None]).square().sum(-1)) @ b


def residual_rmsnorm(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    f = h.float()
    return (f * torch.rsqrt(f.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w, h


def wide_softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(x @ gate.T) * (x @ up.T)


def shallow_net(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, target: Tensor
) -> Tensor:
    return F.cross_entropy(F.linear(F.relu(F.linear(x, w1, b1)), w2, b2).float(), target)


def depthwise_long(x: Tensor, w: Tensor) -> Tensor:
    return F.conv1d(x, w, padding=w.shape[-1] // 2, groups=x.shape[1])


def depthwise_causal(x: Tensor, w: Tensor) -> Tensor:
    return F.silu(F.conv1d(x, w, padding=w.shape[-1] - 1, groups=x.shape[1])[..., : x.shape[-1]])


def depthwise_2d(x: Tensor, w: Tensor) -> Tensor:
    return F.conv2d(x, w, padding=w.shape[-1] // 2, groups=x.shape[1])


def small_op_chain(x: Tensor, y: Tensor) -> Tensor:
    for _ in range(50):
        x = torch.tanh(x * y + 0.1) - y
    return x


def lstm_steps(xs: Tensor, h: Tensor, c: Tensor, w: Tensor) -> Tensor:
    for x in xs:
        i, f, g, o = (x + h @ w).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    return h


class Maker(Protocol):
    def __call__(self, device: torch.device | str, small: bool = False) -> list[Tensor]: ...


def _maker(*specs: tuple[Any, ...], dtype: torch.dtype = BF16) -> Maker:
    """Each spec is (full shape, small shape), then a scale, or (full, small) label counts."""

    def make(device: torch.device | str, small: bool = False) -> list[Tensor]:
        tensors = []
        for full, little, *extra in specs:
            shape = little if small else full
            if extra and isinstance(extra[0], tuple):
                tensors.append(torch.randint(extra[0][small], shape, device=device))
            else:
                scale = extra[0] if extra else 1.0
                tensors.append((torch.randn(shape, device=device) * scale).to(dtype))
        return tensors

    return make


_Q = ((4, 16, 4096, 128), (1, 4, 77, 24))
_HEADS = ((1, 8, 4096, 64), (1, 2, 77, 24))
_KV = ((4, 4, 4096, 128), (1, 2, 77, 24))
_CACHE = ((4, 8, 32768, 128), (1, 2, 301, 24))
_MSA = ((256, 8, 384, 32), (3, 2, 37, 16))
_ROWS = ((16384, 4096), (9, 100))
_FFN = ((8192, 2048), (45, 33), 0.02)
_STATE = ((16, 256), (3, 8))
F32 = torch.float32

WORKLOADS: dict[str, tuple[Callable[..., Any], Maker]] = {
    "attention": (attention, _maker(_Q, _Q, _Q)),
    "causal": (causal, _maker(_Q, _Q, _Q)),
    "causal_f32": (causal, _maker(_HEADS, _HEADS, _HEADS, dtype=F32)),
    "softcap_gqa": (softcap_gqa, _maker(_Q, _KV, _KV)),
    "alibi": (alibi, _maker(_Q, _Q, _Q)),
    "window_sinks": (window_sinks, _maker(_Q, _Q, _Q, ((16,), (4,)))),
    "decode_gqa": (decode_gqa, _maker(((4, 32, 1, 128), (1, 4, 1, 24)), _CACHE, _CACHE)),
    "gated_pair_bias": (
        gated_pair_bias,
        _maker(_MSA, _MSA, _MSA, ((1, 8, 384, 384), (1, 2, 37, 37)), _MSA),
    ),
    "linear_cross_entropy": (
        linear_cross_entropy,
        _maker(
            ((8192, 2048), (35, 40)),
            ((128256, 2048), (301, 40), 0.02),
            ((8192,), (35,), (128256, 301)),
        ),
    ),
    "contrastive": (contrastive, _maker(*[((32768, 512), (70, 24))] * 2)),
    "nearest_centroid": (
        nearest_centroid,
        _maker(((524288, 128), (90, 24)), ((4096, 128), (37, 24))),
    ),
    "gaussian_matvec": (
        gaussian_matvec,
        _maker(((32768, 3), (70, 3)), ((32768, 3), (51, 3)), ((32768, 1), (51, 1)), dtype=F32),
    ),
    "residual_rmsnorm": (residual_rmsnorm, _maker(_ROWS, _ROWS, ((4096,), (100,)))),
    "wide_softmax": (wide_softmax, _maker(((4096, 131072), (3, 5001)))),
    "swiglu": (swiglu, _maker(((8192, 2048), (19, 33)), _FFN, _FFN)),
    "shallow_net": (
        shallow_net,
        _maker(
            ((65536, 784), (50, 30)),
            ((256, 784), (20, 30), 0.04),
            ((256,), (20,)),
            ((10, 256), (10, 20), 0.06),
            ((10,), (10,)),
            ((65536,), (50,), (10, 10)),
        ),
    ),
    "depthwise_long": (
        depthwise_long,
        _maker(((16384, 128, 48), (3, 5, 12)), ((128, 1, 48), (5, 1, 12), 0.1), dtype=F32),
    ),
    "depthwise_causal": (
        depthwise_causal,
        _maker(((8, 4096, 4096), (2, 5, 33)), ((4096, 1, 4), (5, 1, 4), 0.5)),
    ),
    "depthwise_2d": (
        depthwise_2d,
        _maker(((128, 96, 56, 56), (2, 3, 11, 9)), ((96, 1, 7, 7), (3, 1, 7, 7), 0.1)),
    ),
    "small_op_chain": (small_op_chain, _maker(*[((4096,), (33,), 0.5)] * 2, dtype=F32)),
    "lstm_steps": (
        lstm_steps,
        _maker(((32, 16, 1024), (3, 3, 32)), _STATE, _STATE, ((256, 1024), (8, 32), 0.05)),
    ),
}
