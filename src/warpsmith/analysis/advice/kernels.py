"""The kernels that CUDA runs for one of PyTorch's operations, from its operands' shapes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from warpsmith.analysis import work
from warpsmith.analysis.advice.demand import Kind, Step
from warpsmith.analysis.operands import Operand, tensors
from warpsmith.base.errors import InputError


@dataclass
class Call:
    name: str  # as in "add_"
    args: Sequence[Any]  # in the schema's order
    made: Sequence[Operand]  # its new results
    tf32: tuple[bool, bool] = False, True  # for products, and for convolutions


@dataclass
class Kernels:
    steps: list[Step]
    copies: float = 0  # bytes that it holds only while it runs
    scratch: dict[str, float] = field(default_factory=dict)  # by style; a share of it is held too


_HALVES = ("float16", "bfloat16")
_RESIDENT_BLOCKS = 132 * 16
_NARROW = 8  # channels: fewer than this cannot fill a matrix unit's tile
_CHUNK, _CHUNKS_A_LAUNCH, _TENSORS_A_LAUNCH = 2**16, 320, (110, 64, 48, 36, 30)
_PRODUCTS = "mm bmm mv dot addmm baddbmm addmv _addmm_activation _int_mm _scaled_mm _grouped_mm"
# The first whose words occur in an operation's name is its style. Beside it, its launches.
_STYLES = (
    ("batch_norm_backward", "batch_norm_backward", 1),
    ("batch_norm", "batch_norm", 1),
    ("group_norm_backward", "norm_backward", 4),
    ("group_norm", "group_norm", 3),
    ("_norm_backward", "norm_backward", 2),
    ("layer_norm rms_norm weight_norm", "norm", 1),
    ("softmax", "softmax", 1),
    (
        "pool2d_backward pool3d_backward indices_backward 1d_backward 2d_backward",
        "pool_backward",
        2,
    ),
    ("pool upsample _pad1d _pad2d _pad3d grid_sampl im2col col2im", "pool", 1),
    ("embedding_dense_backward", "scatter", 4),
    ("nll_loss_backward select_backward slice_backward constant_pad", "padded", 2),
    ("scatter index_put index_add index_copy", "scatter", 1),
    ("embedding index gather take nll_loss masked_select", "gather", 1),
    ("sort topk unique nonzero cumsum cumprod multinomial", "sort", 1),
    ("dropout bernoulli rand normal uniform", "random", 1),
)
_REDUCTIONS = """
    sum nansum mean prod amax amin max min argmax argmin any all var std var_mean std_mean
    logsumexp linalg_vector_norm norm mse_loss count_nonzero
"""
_COPY_FIRST = ("layer_norm", "rms_norm", "softmax", "group_norm")
_FITTED_TO_ALL = ("pool_backward", "recurrent")  # their costs are by the bytes of every operand


def of(call: Call) -> Kernels:
    name = call.name.removesuffix("_")
    if work.is_free(f"aten::{call.name}") or not (call.made or name != call.name):
        return Kernels([Step(name, "other", "", 0, 0, launches=0, style="view")])
    return _rule(name)(call)


def _rule(name: str) -> Callable[[Call], Kernels]:
    if name in _PRODUCTS.split():
        return _product
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")):
        return _lists
    if name.startswith("_scaled_dot_product"):
        return _attention
    if name.startswith("_cudnn_rnn"):
        return _recurrent
    return {"convolution": _convolution, "convolution_backward": _gradients}.get(name, _simple)


def _counted(call: Call, kind: Kind, style: str, launches: int = 1) -> Step:
    made = sum(it.bytes for it in call.made)
    given = tensors(call.args)
    every = [*given, *call.made]
    found = work.count(f"aten::{call.name}", call.args, made)
    if found is None or style in _FITTED_TO_ALL:  # it reads all that it is given
        moved = work.read(given) + (made or given[0].bytes)
        found = replace(found, bytes=moved) if found else work.Work(None, moved, every[0].dtype)
    sized = (call.made or given) if kind != "other" or style == "gather" else every
    if style == "scatter" and not call.made:
        sized = given[1:] or given
    elements = max(it.elements for it in sized)
    name, dtype = call.name.removesuffix("_"), found.dtype or every[0].dtype
    operations = elements if found.flops is None else found.flops
    return Step(name, kind, dtype, operations, found.bytes, launches, 1, style, elements)


def _simple(call: Call) -> Kernels:
    name, given = call.name.removesuffix("_"), tensors(call.args)
    if not any(it.elements for it in (call.made or given[:1])):
        return Kernels([Step(name, "other", "", 0, 0, launches=0, style="view")])
    for words, style, launches in _STYLES:
        if any(word in name for word in words.split()):
            if style.startswith("batch_norm"):
                style, launches = _batch_norm(call, style)
            kernels = Kernels([_counted(call, "other", style, launches)])
            if any(word in name for word in _COPY_FIRST):
                _copy_first(kernels, [it for it in given[:2] if not _is_dense(it, "rows")])
            if name == "_softmax_backward_data":  # it stores the gradient times the result
                kernels.copies += given[0].full_bytes
            return kernels
    if name in _REDUCTIONS.split() and call.made and call.made[0].elements < given[0].elements:
        axes = call.args[1] if len(call.args) > 1 and isinstance(call.args[1], list) else []
        return Kernels([_counted(call, "other", "reduction")], _partial_sums(given[0], axes))
    # Only operands of one layout and dtype are read in wide pieces.
    every = [it for it in (*given, *call.made) if it.shape]
    if name.endswith("_like") or name.startswith("new_"):
        every = list(call.made)
    alike = len({_layout(it) for it in every}) <= 1 and all(map(_is_dense, every))
    floats = {it.dtype for it in every if it.dtype != "bool"}
    style = "strided" if not alike else "cast" if len(floats) > 1 else "elementwise"
    return Kernels([_counted(call, "other", "join" if name in ("cat", "stack") else style)])


def _partial_sums(x: Operand, axes: Sequence[int]) -> int:
    """The buffer of a reduction that keeps the contiguous axis, as a bias's gradient does.

    Blocks of up to 128 columns share the rows out until an H100 is full. For each column and
    share, PyTorch allocates a block's width of floats, which can be more than the operand.
    """
    reduced = {axis % len(x.shape) for axis in axes}
    inner = [n for n, step in enumerate(x.strides or ()) if step == 1 and x.shape[n] > 1]
    if not reduced or not inner or inner[0] in reduced:
        return 0
    rows = math.prod(x.shape[axis] for axis in reduced)
    columns = x.elements // rows
    width = min(128, 2 ** (columns.bit_length() - 1))
    terms = -(-rows * width // 512)  # of one thread
    if terms < 256 or (across := -(-columns // width)) > _RESIDENT_BLOCKS:
        return 0
    blocks = max(min(-(-_RESIDENT_BLOCKS // across), -(-terms // 16)), -(-terms // 256))
    return 4 * width * columns * blocks * (blocks > 1)


def _batch_norm(call: Call, style: str) -> tuple[str, int]:
    library = call.name.startswith("cudnn")
    if style == "batch_norm" and len(call.args) > 5 and call.args[5] is True:
        style = "batch_norm_training"
    last = style != "batch_norm" and _is_dense(call.args[0], "channels")
    launches = 1 if library else {"batch_norm": 2, "batch_norm_training": 3}.get(style, 1 + last)
    return style + ("_cudnn" if library else "_channels_last" if last else ""), launches


def _layout(x: Operand) -> tuple[tuple[int, int], ...]:
    return tuple((size, step) for size, step in zip(x.shape, x.strides or ()) if size != 1)


def _is_dense(x: Operand, inner: str = "") -> bool:
    """Without gaps: in any order of axes, in that of "rows", or with "channels" innermost."""
    axes = list(zip(x.shape, x.strides or ()))[::-1]
    if inner == "channels":
        if len(axes) < 4 or _is_dense(x, "rows"):
            return False
        axes.insert(0, axes.pop(-2))
    reach = 1
    for size, step in axes if inner else sorted(axes, key=lambda axis: axis[1]):
        if size != 1 and step != reach:
            return False
        reach *= size
    return True


def _pass(name: str, style: str, x: Operand, moved: float) -> Step:
    return Step(name, "other", x.dtype, 0, moved, style=style, elements=x.elements)


def _copy_first(kernels: Kernels, operands: Sequence[Operand]) -> None:
    for x in operands:
        kernels.steps.append(_pass("copy", "strided", x, x.bytes + x.full_bytes))
        kernels.copies += x.full_bytes


def _require_one_dtype(call: Call, a: Operand, b: Operand) -> None:
    """Meta kernels let a mixture pass, and CUDA's do not."""
    if a.dtype != b.dtype and call.name != "_scaled_mm":
        raise InputError(
            f"{call.name} is given {a.dtype} and {b.dtype}, so it would fail on a device: "
            "give the model and its inputs one dtype, or use autocast"
        )


def _product(call: Call) -> Kernels:
    adds = "add" in call.name
    a, b = call.args[adds : adds + 2]
    _require_one_dtype(call, a, b)
    result = call.made[0] if call.made else call.args[0]
    step = _counted(call, "product", "product")
    matrices = [it for it in (a, b) if len(it.shape) > 1 and it.strides]
    odd = [it for it in matrices if 1 not in (*it.strides[-2:], *it.shape[-2:])]
    odd += [it for it in matrices if 0 in it.strides[-2:] and it not in odd and min(it.shape) > 1]
    leading = [max(it.strides[-2:]) for it in matrices if it not in odd] + [*result.shape[-1:]]
    if step.dtype == "float32" and not call.tf32[0]:
        step = replace(step, style="product_float32")
    elif any(size * a.itemsize % 16 for size in leading):
        step = replace(step, style="product_unaligned")
    elif adds or len(a.shape) > 2:
        step = replace(step, style="product_batched" if len(a.shape) > 2 else "product_with_bias")
    kernels = Kernels([_in_tf32(step, call.tf32[0])])
    _copy_first(kernels, odd)
    # Only a bias along the rows is added as the result is stored.
    if adds and call.made and len(call.args[0].shape) != 1 and call.args[3] != 0:
        kernels.steps.append(_pass("copy", "strided", result, call.args[0].bytes + result.bytes))
    return kernels


def _in_tf32(step: Step, allowed: bool) -> Step:
    return replace(step, dtype="tf32") if allowed and step.dtype == "float32" else step


def _convolved(
    call: Call, step: Step, operands: Sequence[Operand], groups: int, path: str
) -> Kernels:
    """One of a convolution's three paths. `operands` are its input, weight and result."""
    x, weight, _ = operands
    last = _is_dense(x, "channels") or _is_dense(weight, "channels")
    if groups > 1 and weight.shape[1] == 1:  # matrix units are of no use
        style = f"depthwise{path}{'_channels_last' * last}"
        step = replace(step, dtype="float32" if x.dtype in _HALVES else x.dtype)
    elif weight.shape[1] < _NARROW and groups == 1:
        style = f"convolution{'_gradient' * bool(path)}_narrow"
    elif groups > 1:
        style = f"convolution{'_gradient' * bool(path)}_grouped"
    else:
        pointwise = math.prod(weight.shape[2:]) == 1
        style = f"convolution{path}{'_channels_last' if last else '_pointwise' * pointwise}"
    if style.startswith("convolution"):
        # cuDNN's fast kernels have the channels last, so it turns operands and result around.
        turns = not last and not style.endswith("pointwise")
        step = replace(_in_tf32(step, call.tf32[1]), launches=4 if turns else 1)
    scratch = {style: float(sum(it.full_bytes for it in operands))}
    return Kernels([replace(step, style=style)], scratch=scratch)


def _misplaced(x: Operand, weight: Operand, given: Sequence[Operand]) -> list[Operand]:
    last = _is_dense(x, "channels") or _is_dense(weight, "channels")

    def either(it: Operand) -> bool:
        return _is_dense(it) and 1 in (it.shape[1], math.prod(it.shape[2:]))

    return [it for it in given if not (_is_dense(it, "channels" if last else "rows") or either(it))]


def _convolution(call: Call) -> Kernels:
    x, weight, bias = call.args[:3]
    _require_one_dtype(call, x, weight)
    step, result = _counted(call, "convolution", ""), call.made[0]
    kernels = _convolved(call, step, (x, weight, result), call.args[8], "")
    if bias and kernels.steps[0].style != "depthwise":
        kernels.steps.append(_pass("add", "strided", result, 2 * result.bytes))
    _copy_first(kernels, _misplaced(x, weight, (x, weight)))
    return kernels


def _gradients(call: Call) -> Kernels:
    seed, x, weight = call.args[:3]
    *_, groups, wanted = call.args[:11]
    kernels = Kernels([])
    parts = work.convolution_gradients([*call.args[:10], (*wanted[:2], False)])
    for part, path, result in zip(parts, ("_to_input", "_to_weight"), (x, weight)):
        if part:
            step = Step(call.name, "convolution", part.dtype, part.flops or 0, part.bytes)
            step = replace(step, elements=max(result.elements, seed.elements))
            one = _convolved(call, step, (x, weight, seed), groups, path)
            kernels.steps += one.steps
            kernels.scratch |= one.scratch
    if wanted[2]:
        kernels.steps.append(_pass("sum", "reduction", seed, seed.bytes))
    _copy_first(kernels, _misplaced(x, weight, (seed, x, weight)))
    return kernels


def _attention(call: Call) -> Kernels:
    back = call.name.endswith("backward")
    q, k = call.args[back : back + 2]
    keys = k.shape[-2]
    mask = call.args[(8 if "cudnn" in call.name else 4) if back else 3]
    masked = isinstance(mask, Operand) and mask.shape[-1:] == (keys,)
    kind = "_float32" if q.dtype == "float32" else "_masked" * masked
    style = f"attention{kind}{'_backward' * back}"
    step = _counted(call, "attention", style, 3 if back else 1)
    # The queries' gradient is summed in float32.
    return Kernels([step], scratch={style: 4.0 * q.elements} if back else {})


def _recurrent(call: Call) -> Kernels:
    back = call.name.endswith("backward")
    x, state = call.args[0], call.args[4]
    length = x.shape[bool(call.args[14 if back else 10])]
    step = _counted(call, "product", "recurrent", 2 * length * state.shape[0])
    return Kernels([_in_tf32(step, call.tf32[1])])


def _lists(call: Call) -> Kernels:
    """An optimiser's operation on many tensors, of which one launch takes only so many."""
    lists = [it for it in call.args if isinstance(it, list) and tensors(it)]
    first, depth = lists[0], min(len(lists) + bool(call.made), len(_TENSORS_A_LAUNCH))
    chunks = sum(-(-it.elements // _CHUNK) for it in first)
    launches = max(-(-len(first) // _TENSORS_A_LAUNCH[depth - 1]), -(-chunks // _CHUNKS_A_LAUNCH))
    step = _counted(call, "other", "foreach", launches)
    handled = sum(map(len, lists)) + 4 * len(call.made)  # allocating one costs more than reading
    return Kernels([replace(step, elements=sum(it.elements for it in first), tensors=handled)])
