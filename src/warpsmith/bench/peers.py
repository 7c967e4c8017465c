"""The peers, each called as an expert would. All take the arguments of their workload."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils._pytree import tree_leaves, tree_map

from warpsmith.base.errors import WarpsmithError
from warpsmith.measure import trees

Function = Callable[..., Any]

GRAPHS = ("reduce-overhead", "graph")  # Inductor's kernels and eager's, as a CUDA graph
NAMES = ("eager", "inductor", *GRAPHS, "cudnn", "sdpa", "flash", "flash3", "flash4", "flex")
COMPILED = ("inductor", "reduce-overhead", "flex")
# Their first call builds a kernel on the host, and launches it once.
BUILT_ON_FIRST_CALL = ("cudnn", "flash4")
_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
_PACKAGES = {"flash3": "flash_attn_interface", "flash4": "flash_attn.cute.interface"}
_SDPA: dict[str, dict[str, Any]] = {
    "attention": {},
    "causal": {"is_causal": True},
    "decode_gqa": {"enable_gqa": True},
}


class NotInstalled(WarpsmithError):
    """The peer's package is missing."""


def defaults(device: torch.device, study: bool = False) -> tuple[str, ...]:
    """The usual peers of a workload, or of a point in the study of lengths."""
    if device.type != "cuda":
        return ("eager", "inductor", "sdpa")
    if study:
        return ("cudnn", "flash", "flash3", "flash4", "flex", "inductor")
    return ("eager", "inductor", "cudnn", "flex")


def applies(peer: str, workload: str) -> bool:
    if peer in ("eager", "inductor", *GRAPHS):
        return True
    return workload in (_FLEX if peer == "flex" else _SDPA)


def plain(peer: str, workload: str, model: Function, inputs: Any) -> Function:
    """The peer before `torch.compile`, which those in COMPILED still need."""
    if peer == "flex":
        return _FLEX[workload](inputs)
    if peer in ("eager", "inductor", "reduce-overhead"):
        return model
    if peer == "graph":
        rooms = trees.cloned(inputs)
        return replayed(captured(lambda: trees.call(model, rooms)), rooms)
    if peer in _PACKAGES:
        return _flash_attention(_PACKAGES[peer], causal=workload == "causal")
    options = _SDPA[workload]

    def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, **options)

    def held(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(_BACKENDS[peer]):
            return F.scaled_dot_product_attention(q, k, v, **options)

    return held if peer in _BACKENDS else sdpa


def captured(work: Callable[[], Any]) -> Callable[[], Any]:
    """By PyTorch's own recipe. Each call returns the same tensors; on a CPU it just calls."""
    if not any(tensor.is_cuda for tensor in trees.tensors(work(), "").values()):
        return work
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def replayed(replay: Callable[[], Any], rooms: Any) -> Function:
    """Takes new arguments, and returns results that the caller may keep."""
    places = tree_leaves(rooms)

    def call(*args: Any, **kwargs: Any) -> Any:
        for room, value in zip(places, (*args, *kwargs.values()), strict=True):
            room.copy_(value)
        result = replay()
        return result.clone() if isinstance(result, Tensor) else tree_map(torch.clone, result)

    return call


def _flash_attention(module: str, causal: bool) -> Function:
    try:
        function = importlib.import_module(module).flash_attn_func
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # it is there, but broken
            raise
        raise NotInstalled("not installed") from None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # It wants positions before heads, at any strides. Some versions add the log-sum-exp.
        found = function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=causal)
        return (found[0] if isinstance(found, tuple) else found).transpose(1, 2)

    return attend


def build(peer: str, workload: str, model: Function, inputs: Any) -> Function:
    function = plain(peer, workload, model, inputs)
    if peer not in COMPILED:
        return function
    # FlexAttention outside a graph would quietly store its scores.
    mode = peer if peer in GRAPHS else None
    return torch.compile(function, dynamic=False, fullgraph=peer == "flex", mode=mode)


def _block_mask(inputs: Sequence[Tensor], window: int | None = None) -> Any:
    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return j <= i if window is None else (j <= i) & (i - j < window)

    q, k = inputs[:2]
    return create_block_mask(visible, None, None, q.shape[-2], k.shape[-2], device=q.device)


def _attention(inputs: Sequence[Tensor]) -> Function:
    grouped = inputs[0].shape[1] != inputs[1].shape[1]
    return lambda q, k, v: flex_attention(q, k, v, enable_gqa=grouped)


def _causal(inputs: Sequence[Tensor]) -> Function:
    mask = _block_mask(inputs)
    return lambda q, k, v: flex_attention(q, k, v, block_mask=mask)


def _softcap_gqa(inputs: Sequence[Tensor]) -> Function:
    mask = _block_mask(inputs)

    def cap(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return 50.0 * torch.tanh(score * (1 / 50.0))

    return lambda q, k, v: flex_attention(q, k, v, cap, mask, enable_gqa=True)


def _alibi(inputs: Sequence[Tensor]) -> Function:
    mask, heads = _block_mask(inputs), inputs[0].shape[1]
    slopes = torch.exp2(-8.0 * torch.arange(1, heads + 1, device=inputs[0].device) / heads)

    def penalise(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score - slopes[h] * (i - j)

    return lambda q, k, v: flex_attention(q, k, v, penalise, mask)


def _window_sinks(inputs: Sequence[Tensor]) -> Function:
    mask = _block_mask(inputs, window=inputs[0].shape[-2] // 4)

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        found: Any = flex_attention(q, k, v, block_mask=mask, return_aux=AuxRequest(lse=True))
        out, aux = found
        # A sink takes its share of the softmax and adds no value.
        share = torch.sigmoid(aux.lse - sinks[None, :, None])
        return (out * share[..., None]).to(out.dtype)

    return attend


def _gated_pair_bias(inputs: Sequence[Tensor]) -> Function:
    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, gate: Tensor) -> Tensor:
        def biased(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score + pairs[h, i, j]

        pairs = bias[0]
        out: Any = flex_attention(q, k, v, biased)
        return torch.sigmoid(gate) * out

    return attend


_FLEX: dict[str, Callable[[Sequence[Tensor]], Function]] = {
    "attention": _attention,
    "causal": _causal,
    "softcap_gqa": _softcap_gqa,
    "alibi": _alibi,
    "window_sinks": _window_sinks,
    "decode_gqa": _attention,
    "gated_pair_bias": _gated_pair_bias,
}
