"""The fast path of `MultiheadAttention` and `TransformerEncoder` in inference, as CUDA takes it.

PyTorch's own conditions choose it. Its two large operations are spelt out here in smaller ones.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F
from torch.utils import backend_registration

aten = torch.ops.aten
Tensor = torch.Tensor
_MOST_MASKED = 1024  # the longest row that CUDA's masked softmax takes, in 32 bits or fewer


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Lift two conditions that only counting breaks: no function mode, and a real device."""
    overridden = torch.overrides.has_torch_function

    def bars(values: Sequence[Any]) -> bool:
        hollow = all(it is None or getattr(it, "is_meta", False) for it in values)
        # Autocast bars it too, and the CPU's switch stands for CUDA's.
        return bool(overridden(values)) and (not hollow or torch.is_autocast_enabled("cpu"))

    with (
        mock.patch.object(torch.overrides, "has_torch_function", bars),
        mock.patch.object(backend_registration, "_privateuse1_backend_name", "meta"),
    ):
        yield


def attention(
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    weighs: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    def split(packed: Tensor) -> Tensor:
        return packed.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)

    def joined(seen: Tensor) -> Tensor:
        return F.linear(seen.transpose(1, 2).flatten(2), out_weight, out_bias)

    if mask is None and not weighs and width // heads % 8 == 0 and x.dtype != torch.float64:
        q, k, v = split(F.linear(x, weight, bias))
        return joined(F.scaled_dot_product_attention(q, k, v)), None
    q, k, v = split(F.linear(x, weight)).contiguous().flatten(1, 2)  # the bias is added on the way
    scores = _softmax(torch.bmm(q, k.mT).unflatten(0, (-1, heads)), mask)
    torch.bmm(scores.flatten(0, 1), v, out=q)
    weights = scores if weighs else None
    del scores
    result = joined(q.unflatten(0, (-1, heads)))
    return result, weights.mean(1) if weights is not None and averages else weights


def _softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return aten._softmax.out(scores, -1, False, out=scores)  # type: ignore[no-any-return]
    mask = (mask if mask.ndim == 4 else mask[:, None, None]).bool()
    if scores.shape[-1] * max(scores.itemsize, 4) <= 4 * _MOST_MASKED:
        return aten._masked_softmax(scores, mask)  # type: ignore[no-any-return]
    _unused = torch.empty_like(scores)  # it is allocated before that kernel is ruled out
    return scores.masked_fill(mask, -math.inf).softmax(-1)


def layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    attending, (gelu, norm_first, eps), norms = rest[:4], rest[4:7], rest[7:11]
    (up, up_bias, down, down_bias), mask = rest[11:15], rest[15:16]

    def attend(x: Tensor) -> Tensor:
        return attention(x, x, x, width, heads, *attending, *mask, weighs=False)[0]  # type: ignore[misc]

    def feed(x: Tensor) -> Tensor:
        hidden = torch._addmm_activation(up_bias, x.flatten(0, 1), up.T, use_gelu=gelu)
        return F.linear(hidden, down, down_bias).view(x.shape)

    for block, (scale, shift) in ((attend, norms[:2]), (feed, norms[2:])):
        if norm_first:
            x = block(F.layer_norm(x, (width,), scale, shift, eps)).add_(x)
        else:
            x = F.layer_norm(block(x).add_(x), (width,), scale, shift, eps)
    return x
