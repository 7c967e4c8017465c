"""Makes meta tensors take the paths that CUDA tensors take, in any build of PyTorch."""

import contextlib
import functools
import importlib
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.library import _scoped_library

from warpsmith.analysis.advice import multihead

aten = torch.ops.aten
Tensor = torch.Tensor
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_HEAD = 256
_RNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}
# What is registered below holds for every thread.
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def choices() -> Iterator[None]:
    """Fused attention, dropout, norms and recurrent layers, and optimisers that batch tensors."""
    optimizers = importlib.import_module("torch.optim.optimizer")
    with _one_at_a_time, contextlib.ExitStack() as stack:
        library = stack.enter_context(_scoped_library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
            for op, kernel in COMPOSITES.items():
                library.impl(op, kernel, "AutogradMeta")
        stack.enter_context(multihead.allowed())
        for kind in ("foreach", "fused"):
            name = f"_get_{kind}_kernels_supported_devices"
            supported = [*getattr(optimizers, name)(), "meta"]
            stack.enter_context(mock.patch.object(optimizers, name, supported.copy))
        yield


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    learned = mask is not None and mask.requires_grad
    trains = torch.is_grad_enabled() and any(it.requires_grad for it in (q, k, v))
    usual = all(it.ndim == 4 and it.stride(-1) == 1 and it.numel() for it in (q, k, v))
    usual = usual and q.dtype == k.dtype == v.dtype and len(q) == len(k) == len(v)
    grouped = usual and q.shape[1] != k.shape[1]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), -math.inf)
    fast = q.dtype in _HALVES and q.shape[-1] <= _WIDEST_HEAD and not learned
    if usual and fast and (enable_gqa or not grouped) and (mask is None or q.shape[-1] % 8 == 0):
        fused = aten._scaled_dot_product_cudnn_attention
    elif usual and not grouped and q.dtype != torch.float64 and q.shape[-1] * q.itemsize % 16 == 0:
        fused = aten._scaled_dot_product_efficient_attention
        if mask is not None:
            if spare := -mask.shape[-1] % 8:
                mask = torch.nn.functional.pad(mask, (0, spare))[..., :-spare]
            mask = mask.expand(*q.shape[:3], k.shape[2])
    else:
        return aten._scaled_dot_product_attention_math(  # type: ignore[no-any-return]
            q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    return fused(q, k, v, mask, trains or learned, dropout, causal, scale=scale)[0]  # type: ignore[no-any-return]


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if train and 0 < p < 1 and x.numel():
        return torch.native_dropout(x, p, train)[0]
    return aten.dropout.default.decompose(x, p, train)  # type: ignore[no-any-return]


def _batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
    mean, variance, training, momentum, eps, allowed = rest
    affine = weight is not None and bias is not None and weight.dtype == torch.float32
    if allowed and affine and x.ndim > 2 and x.dtype in (torch.float32, torch.float16):
        x = x.contiguous(memory_format=_format(x))
        return aten.cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)[0]  # type: ignore[no-any-return]
    return aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)[0]  # type: ignore[no-any-return]


class _RmsNorm(torch.autograd.Function):
    """PyTorch has this pair of kernels for CUDA alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: list[int], weight: Tensor | None, eps: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result, scales = aten._fused_rms_norm(x, shape, weight, eps)
        ctx.shape = shape
        ctx.save_for_backward(x, scales, weight)
        return result

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> Any:
        x, scales, weight = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], weight is not None and ctx.needs_input_grad[2]]
        found = aten._fused_rms_norm_backward(seed, x, ctx.shape, scales, weight, wanted)
        return found[0], None, found[1], None


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: Any = None) -> Any:
    if weight is not None and weight.dtype != x.dtype:
        return aten._fused_rms_norm.default.decompose(x, shape, weight, eps)[0]
    return _RmsNorm.apply(x, shape, weight, eps)  # type: ignore[no-untyped-call]


def _recurrent(mode: int, x: Tensor, state: Any, weights: list[Tensor], *rest: Any) -> Any:
    _, layers, dropout, train, both_ways, batch_first = rest
    h, c = state if mode == _RNN_MODES["lstm"] else (state, None)
    width = (h if c is None else c).shape[-1]
    projected = h.shape[-1] if h.shape[-1] != width else 0
    found = aten._cudnn_rnn(
        *(x, weights, len(weights) // len(h), None, h, c, mode, width, projected, layers),
        *(batch_first, dropout, train, both_ways, [], None),
    )
    return found[: 2 if c is None else 3]


def _cumprod_backward(seed: Tensor, x: Tensor, dim: int, result: Tensor) -> Tensor:
    """The path for an input without zeros. Under a mode, PyTorch loops over the whole axis."""
    return (result * seed).flip(dim).cumsum(dim).flip(dim) / x


# Operations that are spelt out in those that CUDA runs for them.
COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.dropout.default: _dropout,
    aten.batch_norm.default: _batch_norm,
    aten.rms_norm.default: _rms_norm,
    aten.cumprod_backward.default: _cumprod_backward,
    **{getattr(aten, it).input: functools.partial(_recurrent, n) for it, n in _RNN_MODES.items()},
    aten._native_multi_head_attention.default: multihead.attention,
    aten._transformer_encoder_layer_fwd.default: multihead.layer,
    # An encoder drops the padding at its sequences' ends. Here each keeps its full length.
    aten._nested_tensor_from_mask_left_aligned.default: lambda x, kept: bool(
        (kept[:, 1:] <= kept[:, :-1]).all()  # which holds too for a mask that is not known
    ),
    aten._nested_tensor_from_mask.default: lambda x, *_: x.clone(),
    aten.to_padded_tensor.default: lambda x, *_: x.clone(),
}


def _format(*tensors: Tensor) -> torch.memory_format:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensors[0].ndim)
    suggested = map(torch._prims_common.suggest_memory_format, tensors)
    return last if last and last in suggested else torch.contiguous_format


def _like(x: Tensor, form: torch.memory_format = torch.contiguous_format) -> Tensor:
    return torch.empty_like(x, memory_format=form)


def _convolution(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _like(aten.convolution(x, weight, *rest), _format(x, weight))


def _convolution_backward(seed: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    form = _format(x, weight)
    found = _like(x, form), _like(weight, form), seed.new_empty(seed.shape[1])
    return tuple(it if wanted else None for it, wanted in zip(found, rest[-1]))


def _normalised(x: Tensor, *_: Any, extra: int = 0) -> Any:
    statistics = (x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(2))
    return _like(x, _format(x)), *statistics, *[x.new_empty(0, dtype=torch.uint8)] * extra


def _norm_gradients(x: Tensor, weight: Tensor | None, wanted: Any = (True,) * 3) -> Any:
    sums = (None if weight is None else _like(weight) for _ in range(2))
    return tuple(it if on else None for it, on in zip((_like(x, _format(x)), *sums), wanted))


def _attended(q: Tensor, k: Tensor, v: Tensor, mask: Any, keeps: bool, *_: Any, **__: Any) -> Any:
    order = sorted(range(4), key=lambda dim: (dim == 3, -q.stride()[dim]))
    result = torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)
    sums = q.new_empty((*q.shape[:3], 1) if keeps else 0, dtype=torch.float32)
    seeds = (q.new_empty((), dtype=torch.int64) for _ in range(2))
    return result, sums, None, None, q.shape[2], k.shape[2], *seeds, None


def _recurred(x: Tensor, weights: list[Tensor], *rest: Any) -> Any:
    h, c, mode, width = rest[2:6]
    train, both_ways = rest[10:12]
    result = x.new_empty((*x.shape[:2], h.shape[-1] * (1 + both_ways)))
    # Training keeps each step's gates and state.
    kept = train * len(h) * math.prod(x.shape[:2]) * width * (1 + (1, 1, 4, 4)[mode])
    reserve = x.new_empty(kept * x.itemsize, dtype=torch.uint8)
    return result, _like(h), x.new_empty(0) if c is None else _like(c), reserve, x.new_empty(0)


def _recurred_backward(x: Tensor, weights: list[Tensor], *rest: Any) -> Any:
    h, c = rest[2:4]
    return _like(x), _like(h), None if c is None else _like(c), [_like(it) for it in weights]


# Where the meta kernel is missing, or lays its results out otherwise than CUDA's.
SHAPERS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.native_batch_norm.default: _normalised,
    aten.cudnn_batch_norm.default: functools.partial(_normalised, extra=1),
    aten.native_batch_norm_backward.default: lambda *a: _norm_gradients(a[1], a[2], a[-1]),
    aten.cudnn_batch_norm_backward.default: lambda *a: _norm_gradients(a[0], a[2]),
    aten._scaled_dot_product_cudnn_attention.default: _attended,
    aten._scaled_dot_product_cudnn_attention_backward.default: lambda *a, **_: tuple(
        torch.empty_like(it) for it in a[1:4]
    ),
    aten._fused_rms_norm.default: lambda x, shape, *_: (
        _like(x),
        x.new_empty(x.shape[: -len(shape)], dtype=torch.float32),
    ),
    aten._fused_rms_norm_backward.default: lambda *a: _norm_gradients(a[1], a[4], a[5]),
    aten._masked_softmax.default: lambda x, *_: _like(x),
    aten._ctc_loss_backward.default: lambda seed, x, *_: _like(x),
    aten._ctc_loss_backward.Tensor: lambda seed, x, *_: _like(x),
    aten._cudnn_rnn.default: _recurred,
    aten._cudnn_rnn_backward.default: _recurred_backward,
}
