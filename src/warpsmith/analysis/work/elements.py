"""Rules for elementwise functions, copies, reductions, indexing, losses and optimisers."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from warpsmith.analysis.operands import DTYPES, Operand, itemsize, tensors
from warpsmith.analysis.work.rule import Call, Work, read, rules, unknown

_SCALAR_TYPES = (  # by the numbers under which traces record them
    "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", None,
    "complex64", "complex128", "bool", None, None, None, "bfloat16",
)  # fmt: skip


def _dtype(argument: Any) -> str | None:
    if isinstance(argument, int):
        return _SCALAR_TYPES[argument]
    return None if argument is None else str(argument).removeprefix("torch.")


def _promoted(given: Sequence[Operand]) -> str:
    """A tensor with no axes decides only if it is of a higher kind, and then at default width."""
    order = list(DTYPES).index
    shaped = {it.dtype for it in given if it.shape} or {given[0].dtype}
    if {"float16", "bfloat16"} <= shaped:
        shaped.add("float32")
    dtype = max(shaped, key=order)
    floats = any("float" in it.dtype for it in given)
    return "float32" if floats and order(dtype) <= order("int64") else dtype


def _broadcast(given: Sequence[Operand]) -> int:
    axes = itertools.zip_longest(*(reversed(it.shape) for it in given), fillvalue=1)
    return math.prod(0 if 0 in sizes else max(sizes) for sizes in axes)


_TESTS = "eq ne lt le gt ge isnan logical_and logical_or logical_not logical_xor signbit"
_BINARY = """
    add sub rsub mul div pow remainder fmod floor_divide maximum minimum atan2 hypot xlogy copysign
    bitwise_and bitwise_or bitwise_xor logaddexp eq ne lt le gt ge logical_and logical_or
    logical_xor clamp_min clamp_max
"""
_TERNARY = "clamp where masked_fill lerp addcmul addcdiv"
_TO_FLOAT = "div exp log sqrt rsqrt reciprocal sin cos tanh sigmoid"


@rules(f"""
    {_TESTS} {_BINARY} {_TO_FLOAT} abs neg sign sgn exp2 expm1 log2 log10 log1p tan asin acos atan
    sinh cosh erf erfc erfinv floor ceil round trunc frac relu gelu silu mish elu softplus hardtanh
    hardswish hardsigmoid leaky_relu threshold {_TERNARY}
    bitwise_not nan_to_num logit threshold_backward gelu_backward silu_backward
    sigmoid_backward tanh_backward elu_backward softplus_backward hardtanh_backward mish_backward
    hardswish_backward hardsigmoid_backward leaky_relu_backward native_dropout_backward
""")
def _elementwise(call: Call) -> Work:
    binary = call.name in _BINARY.split() or call.name.endswith("_backward")
    arity = 3 if call.name in _TERNARY.split() else 2 if binary else 1
    given = tensors(call.args[:arity])  # a later tensor is `out=`
    elements, dtype = _broadcast(given), _promoted(given)
    if call.in_place:
        return Work(elements, read(given) + given[0].bytes, given[0].dtype)
    if call.name in _TO_FLOAT.split() and ("int" in dtype or dtype == "bool"):
        dtype = "float32"
    size = 1 if call.name in _TESTS.split() else itemsize(dtype)
    return Work(elements, read(given) + elements * size, dtype)


@rules("copy")
def _copy(call: Call) -> Work:
    return Work(0, call[0].bytes + read(call[1]), call[0].dtype)


@rules("clone flip roll _to_copy")
def _duplicate(call: Call) -> Work:
    dtype = (_dtype(call[1]) if call.name == "_to_copy" else None) or call[0].dtype
    return Work(0, call[0].bytes + call[0].elements * itemsize(dtype), dtype)


@rules("fill zero normal uniform bernoulli random exponential")
def _overwrite(call: Call) -> Work | None:
    return Work(0, call[0].bytes, call[0].dtype) if call.in_place else unknown(call)


@rules("zeros_like ones_like full_like rand_like randn_like randint_like")
def _shaped_like(call: Call) -> Work:
    dtype = _dtype(call[-5]) or call[0].dtype
    return Work(0, call[0].elements * itemsize(dtype), dtype)


@rules("zeros ones full arange rand randn randint eye linspace new_zeros new_ones new_full")
def _create(call: Call) -> Work | None:
    return None if call.made is None else Work(0, call.made)


@rules("cat stack")
def _join(call: Call) -> Work:
    parts = tensors(call[0])
    dtype = _promoted(parts)
    return Work(0, read(parts) + sum(part.elements for part in parts) * itemsize(dtype), dtype)


@rules("tril triu")
def _triangle(call: Call) -> Work:
    x, offset = call[0], call[1] or 0
    rows, columns = x.shape[-2:] if call.name == "tril" else x.shape[:-3:-1]
    offset = offset if call.name == "tril" else -offset

    def ramp(n: int) -> int:
        return max(n, 0) * (max(n, 0) + 1) // 2

    kept = ramp(rows + offset) - ramp(offset) - ramp(rows + offset - columns)
    share = (kept + ramp(offset - columns)) / max(rows * columns, 1)
    moved = (1 - share) * x.bytes if call.in_place else share * x.bytes + x.full_bytes
    return Work(0, moved, x.dtype)


@rules("native_dropout")
def _dropout(call: Call) -> Work:
    x = call[0]
    return Work(x.elements, x.bytes + x.full_bytes + x.elements, x.dtype)


@rules("sum nansum mean prod amax amin max min argmax argmin any all var std logsumexp")
def _reduce(call: Call) -> Work | None:
    x, axes = call[0], call[1]
    if isinstance(axes, Operand):
        return _elementwise(call)
    # A lone number is a dtype where the axes come as a list.
    listed = axes if isinstance(axes, list) else [axes] if len(call.args) > 2 else []
    gone = {axis % max(len(x.shape), 1) for axis in listed if axis is not None}
    left = math.prod(n for axis, n in enumerate(x.shape) if axis not in gone) if gone else 1
    size = {"argmax": 8, "argmin": 8, "any": 1, "all": 1}.get(call.name, x.itemsize)
    if call.name in ("max", "min") and gone:
        size += 8
    elif call.name in ("sum", "prod") and ("int" in x.dtype or x.dtype == "bool"):
        size = 8
    each = 4 if call.name in ("var", "std", "logsumexp") else 1
    return Work(each * x.elements, x.bytes + left * size, x.dtype)


@rules("linalg_vector_norm")
def _norm(call: Call) -> Work | None:
    found = _reduce(replace(call, args=[call[0], *call.args[2:]]))
    return found and replace(found, flops=2 * call[0].elements)


# Operations an element. Statistics kept for each row are left out of the bytes.
_ROW_WISE = {
    "cumsum": 1, "cumprod": 1, "_softmax": 5, "_log_softmax": 5, "_safe_softmax": 5,
    "_softmax_backward_data": 4, "_log_softmax_backward_data": 4,
    "native_layer_norm": 7, "native_group_norm": 7, "native_batch_norm": 7, "cudnn_batch_norm": 7,
    "_native_batch_norm_legit": 7, "_native_batch_norm_legit_no_training": 2,
    "native_layer_norm_backward": 12, "native_group_norm_backward": 12,
    "native_batch_norm_backward": 12, "cudnn_batch_norm_backward": 12,
    "_fused_rms_norm": 4, "_fused_rms_norm_backward": 9,
}  # fmt: skip


@rules(" ".join(_ROW_WISE))
def _row_wise(call: Call) -> Work:
    x = call[0]
    size = 4 if call.name in ("_softmax", "_log_softmax") and call[2] else x.itemsize
    return Work(_ROW_WISE[call.name] * x.elements, read(call.args) + x.elements * size, x.dtype)


def _picked(table: Operand, result_bytes: float, index: Any) -> Work:
    """Indices are taken to differ, as far as the table is large enough for that."""
    return Work(0, min(table.bytes, result_bytes) + read(index) + result_bytes, table.dtype)


@rules("embedding")
def _embedding(call: Call) -> Work:
    table, index = call[0], call[1]
    return _picked(table, index.elements * table.shape[1] * table.itemsize, index)


@rules("index_select")
def _index_select(call: Call) -> Work:
    table, index = call[0], call[2]
    return _picked(table, index.elements * table.full_bytes // table.shape[call[1]], index)


@rules("gather")
def _gather(call: Call) -> Work:
    return _picked(call[0], call[2].elements * call[0].itemsize, call[2])


@rules("index _unsafe_index take masked_select")
def _index(call: Call) -> Work | None:
    return None if call.made is None else _picked(call[0], call.made, call[1])


@rules("scatter scatter_add scatter_reduce index_add index_copy index_put _index_put_impl")
def _scatter(call: Call) -> Work:
    x, puts = call[0], "index_put" in call.name
    index, values = (call[1], call[2]) if puts else (call[2], call[3])
    by_index = call.name.startswith("scatter")
    elements = index.elements if by_index else values.elements
    adds = bool(call[3]) if puts else call.name.endswith(("add", "reduce"))
    touched = min(elements * x.itemsize, x.bytes)
    taken = min(read(values), elements * x.itemsize)
    own = touched * (1 + adds) if call.in_place else x.bytes - touched * (not adds) + x.full_bytes
    return Work(adds * elements, own + taken + read(index), x.dtype)


@rules("embedding_dense_backward")
def _embedding_backward(call: Call) -> Work:
    seed = call[0]
    made = call[2] * seed.shape[-1] * seed.itemsize
    return Work(seed.elements, read(seed, call[1]) + made, seed.dtype)


@rules("nll_loss_forward nll_loss2d_forward")
def _picked_loss(call: Call) -> Work:
    x, target = call[0], call[1]
    return Work(target.elements, target.bytes + target.elements * x.itemsize, x.dtype)


@rules("nll_loss_backward nll_loss2d_backward")
def _picked_loss_backward(call: Call) -> Work:
    return Work(call[2].elements, read(call[0], call[2]) + call[1].full_bytes, call[1].dtype)


@rules("mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits")
def _loss(call: Call) -> Work:
    x, reduction = call[0], call[4 if "binary" in call.name else 2]
    made = x.full_bytes if reduction == 0 else x.itemsize
    return Work(3 * x.elements, read(call.args) + made, x.dtype)


@rules("mse_loss_backward smooth_l1_loss_backward huber_loss_backward")
def _loss_backward(call: Call) -> Work:
    return Work(3 * call[1].elements, read(call.args[:3]) + call[1].full_bytes, call[1].dtype)


@rules("_fused_adam _fused_adamw")
def _adam(call: Call) -> Work:
    weights, gradients, *moments = call.args[:5]
    flops = 12 * sum(it.elements for it in weights)
    return Work(flops, 2 * read(weights, moments) + read(gradients), weights[0].dtype)
