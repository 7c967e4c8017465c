"""Rules for products, convolutions, pooling, recurrent layers and attention."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from warpsmith.analysis.operands import Operand, tensors
from warpsmith.analysis.work.rule import Call, Work, read, rules


@rules("mm bmm mv dot addmm baddbmm addmv _addmm_activation _int_mm _scaled_mm")
def _product(call: Call) -> Work:
    adds = "add" in call.name
    a, b = call[adds], call[adds + 1]
    results = math.prod(a.shape[:-1]) * (b.shape[-1] if len(b.shape) > 1 else 1)
    size = {"_int_mm": 4, "_scaled_mm": 2}.get(call.name, a.itemsize)
    moved = read(a, b) + results * size
    if adds and call[3] != 0:  # with beta=0 the addend is not read
        moved += call[0].bytes
    return Work(2 * results * a.shape[-1], moved, a.dtype, matrix=len(b.shape) > 1)


@rules("_grouped_mm")
def _grouped_product(call: Call) -> Work:
    """Each row meets one group's matrix. Every group is taken to have some rows."""
    a, b, offsets = call[0], call[1], call[2]
    rows = a.elements // a.shape[-1] if len(b.shape) == 3 else a.shape[-2]
    results = rows * b.shape[-1] * (offsets.elements if len(a.shape) == len(b.shape) == 2 else 1)
    moved = read(a, b, offsets) + results * a.itemsize
    return Work(2 * rows * a.shape[-1] * b.shape[-1], moved, a.dtype, matrix=True)


def _convolved(x: Operand, weight: Operand, result: Sequence[int], transposed: bool) -> Work:
    """Each of the three paths has these operations. The weight's second axis is one group's."""
    flops = 2 * math.prod(x.shape if transposed else result) * math.prod(weight.shape[1:])
    depthwise = weight.shape[1] == 1 and x.shape[1] > 1
    return Work(flops, 0, x.dtype, matrix=not depthwise)


@rules("convolution _convolution")
def _convolution(call: Call) -> Work:
    x, weight, bias, strides, paddings, dilations, transposed, extras, groups = call.args[:9]
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for axis, (length, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        stride, pad, dilation, extra = (
            it[axis % len(it)] for it in (strides, paddings, dilations, extras or [0])
        )
        reach = dilation * (taps - 1) + 1 - 2 * pad
        shape.append(
            (length - 1) * stride + reach + extra if transposed else (length - reach) // stride + 1
        )
    moved = read(x, weight, bias) + math.prod(shape) * x.itemsize
    return replace(_convolved(x, weight, shape, transposed), bytes=moved)


def convolution_gradients(args: Sequence[Any]) -> tuple[Work | None, Work | None]:
    """`convolution_backward` as its input gradient and its weights' gradients, where wanted."""
    seed, x, weight = args[:3]
    transposed, mask = (args[at] if at < len(args) else None for at in (7, 10))
    to_input, to_weight, to_bias = mask or (True, True, False)
    one = _convolved(x, weight, seed.shape, bool(transposed))
    of_input = replace(one, bytes=read(seed, weight) + x.full_bytes)
    flops = to_weight * (one.flops or 0) + to_bias * seed.elements
    moved = to_weight * (x.bytes + weight.full_bytes) + to_bias * seed.shape[1] * seed.itemsize
    of_weights = replace(one, flops=flops, bytes=seed.bytes + moved)
    return of_input if to_input else None, of_weights if to_weight or to_bias else None


@rules("convolution_backward")
def _convolution_backward(call: Call) -> Work:
    parts = [part for part in convolution_gradients(call.args) if part]
    moved = sum(part.bytes for part in parts) - call[0].bytes * (len(parts) - 1)
    return replace(parts[0], flops=sum(part.flops or 0 for part in parts), bytes=moved)


def _windows(call: Call, axes: int) -> tuple[int, int]:
    """How many windows a pooling has, and the taps of each. As in a convolution, padding counts."""
    x, kernel, stride, padding = call.args[:4]
    dilation, ceil = call.args[4:6] if "max" in call.name else ([1], call[4])
    windows, taps = math.prod(x.shape[:-axes]), 1
    for axis, length in enumerate(x.shape[-axes:]):
        size, step, pad, spacing = (
            it[axis % len(it)] for it in (kernel, stride or kernel, padding, dilation)
        )
        last = (length + 2 * pad - spacing * (size - 1) - 1 + ceil * (step - 1)) // step
        windows *= last + (last * step < length + pad)  # none starts in the padding at the end
        taps *= size
    return windows, taps


def _adaptive_taps(shape: Sequence[int], result: Sequence[int]) -> int:
    """Of all windows. Neighbours share an element wherever their border falls inside one."""
    return math.prod(n + m - math.gcd(n, m) for n, m in zip(shape, result, strict=True))


@rules("""
    max_pool1d max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    fractional_max_pool2d fractional_max_pool3d
""")
def _pool(call: Call) -> Work:
    x, axes = call[0], int(call.name.partition("pool")[2][0])
    if "adaptive" in call.name:
        shape = *x.shape[:-axes], *call[1]
        results, flops = math.prod(shape), _adaptive_taps(x.shape, shape)
    elif "fractional" in call.name:
        results = math.prod((*x.shape[:-axes], *call[2]))
        flops = results * math.prod(call[1])
    else:
        results, taps = _windows(call, axes)
        flops = results * taps
    index = 8 * ("max" in call.name and axes > 1)
    return Work(flops, read(call.args) + results * (x.itemsize + index), x.dtype)


@rules("""
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward
    avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward fractional_max_pool2d_backward
    fractional_max_pool3d_backward
""")
def _pool_backward(call: Call) -> Work:
    """A maximum's gradient goes to one tap, and a mean's to all. The input gives only its shape."""
    seed, x, axes = call[0], call[1], int(call.name.partition("pool")[2][0])
    if "max" in call.name:
        flops = seed.elements
    elif "adaptive" in call.name:
        flops = _adaptive_taps(x.shape, seed.shape)
    else:
        flops = seed.elements * math.prod(call[2]) ** (axes // len(call[2]))
    return Work(flops, read(seed, call.args[2:]) + x.full_bytes, x.dtype)


_GATES = (1, 1, 4, 3)  # by the libraries' number for the cell: ReLU, tanh, LSTM and GRU
# Where each has its states, that number with the hidden size after it, and its count of layers.
_RECURRENT = {
    "_cudnn_rnn": (4, 6, 9),
    "_cudnn_rnn_backward": (4, 10, 13),
    "miopen_rnn": (3, 5, 7),
    "miopen_rnn_backward": (4, 10, 12),
    "mkldnn_rnn_layer": (5, 9, None),  # one layer, one way
    "mkldnn_rnn_layer_backward": (5, 14, None),
}


@rules(" ".join(_RECURRENT))
def _recurrent(call: Call) -> Work:
    """Its products. The matrices are worked out from the sizes, since a trace omits such lists."""
    state, cell, stack = _RECURRENT[call.name]
    x, h, gates, hidden = call[0], call[state], _GATES[call[cell]], call[cell + 1]
    layers, ways = (call[stack], h.shape[0] // call[stack]) if stack else (1, 1)
    tokens, emitted = math.prod(x.shape[:-1]), h.shape[-1]  # less than `hidden` if it is projected
    taken = x.shape[-1] + (layers - 1) * ways * emitted + layers * emitted
    weights = ways * hidden * (gates * taken + layers * emitted * (emitted != hidden))
    states = sum(it.full_bytes for it in tensors(call.args[state : state + 2]))
    flops = 2 * tokens * weights
    moved = x.bytes + (weights + tokens * ways * emitted) * x.itemsize + 2 * states
    if call.name.endswith("backward"):
        frozen = bool(stack and call[-1] and not call[-1][3])
        flops *= 1 if frozen else 2
        seeds = call.args[7:10] if stack else call.args[10:13]
        moved += read(seeds) + x.full_bytes + (0 if frozen else weights * x.itemsize)
    return Work(flops, moved, x.dtype, matrix=True)


# Where each has `is_causal`.
_ATTENTION = {
    "_scaled_dot_product_flash_attention": 4,
    "_scaled_dot_product_flash_attention_for_cpu": 4,
    "_scaled_dot_product_efficient_attention": 6,
    "_scaled_dot_product_cudnn_attention": 6,
    "_scaled_dot_product_flash_attention_backward": 11,
    "_scaled_dot_product_flash_attention_for_cpu_backward": 7,
    "_scaled_dot_product_efficient_attention_backward": 11,
    "_scaled_dot_product_cudnn_attention_backward": 14,
}


@rules(" ".join(_ATTENTION))
def _attention(call: Call) -> Work:
    back = call.name.endswith("backward")
    q, k, v = call.args[back : back + 3]
    queries, keys, heads = q.shape[-2], k.shape[-2], math.prod(q.shape[:-2])
    pairs, causal = queries * keys, call[_ATTENTION[call.name]]
    if causal:
        side = min(queries, keys)
        pairs = side * (side + 1) // 2 + (queries - side) * keys
    # Backward has five products, since the scores are not stored.
    depth = 3 * q.shape[-1] + 2 * v.shape[-1] if back else q.shape[-1] + v.shape[-1]
    made = heads * queries * v.shape[-1] * q.itemsize
    if back:
        made = q.full_bytes + k.full_bytes + v.full_bytes
    flops = None if causal is None else 2 * heads * pairs * depth
    return Work(flops, read(call.args) + made, q.dtype, matrix=True)
