"""The work that an operation cannot avoid, from its name and its arguments' shapes.

Bytes: each distinct input element that is needed is read once, and each result written once.
Operations: a multiply-add is two, and any elementwise function is one an element. Nothing here
needs PyTorch, so the table serves traces, live programs and fake tensors alike.
"""

from collections.abc import Sequence
from typing import Any

from warpsmith.analysis.work import elements  # noqa: F401  (it enters its rules)
from warpsmith.analysis.work.layers import convolution_gradients
from warpsmith.analysis.work.rule import RULES, Call, Rule, Work, read, unknown

__all__ = ["Work", "convolution_gradients", "count", "has_rule", "is_free", "read", "stem"]

_FREE_NAMES = """
    alias as_strided detach diagonal empty empty_like empty_permuted empty_strided expand expand_as
    lift_fresh movedim narrow new_empty new_empty_strided permute resize resolve_conj resolve_neg
    select set slice split split_with_sizes squeeze t transpose unbind unfold unsqueeze view view_as
    view_as_complex view_as_real chunk unsafe_split unsafe_chunk _unsafe_view _reshape_alias numpy_T
    mT record_stream is_pinned result_type is_same_size broadcast_tensors _local_scalar_dense item
    is_nonzero size stride _has_compatible_shallow_copy_type _fused_sdp_choice swapaxes
"""
# These may copy, in which case an inner operation does it.
_WRAPPER_NAMES = """
    to type_as contiguous reshape reshape_as flatten unflatten dropout feature_dropout linear matmul
    einsum
"""
_FREE, _WRAPPERS = (frozenset(names.split()) for names in (_FREE_NAMES, _WRAPPER_NAMES))


def stem(name: str) -> str:
    return name.removeprefix("aten::").removesuffix("_")


def has_rule(name: str) -> bool:
    return name.startswith("aten::") and _rule(stem(name)) is not None


def is_free(name: str) -> bool:
    """Whether it moves no data by itself, as a view or an allocation."""
    return name.startswith("aten::") and (stem(name) in _FREE or stem(name) in _WRAPPERS)


def count(name: str, args: Sequence[Any], made: float | None = None) -> Work | None:
    """The work of `aten::mm` or the like, or None if it cannot be told.

    With no rule for it, an operation whose results were seen is taken to read all of its inputs.
    """
    if is_free(name):
        return Work(0, 0)
    call = Call(stem(name), args, name.endswith("_"), made)
    rule = _rule(call.name) if name.startswith("aten::") else None
    try:
        return (rule or unknown)(call)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, ArithmeticError):
        return None  # an overload that the rule does not know, or arguments left unrecorded


def _rule(name: str) -> Rule | None:
    return _foreach if name.startswith("_foreach_") else RULES.get(name)


def _foreach(call: Call) -> Work | None:
    name = "aten::" + call.name.removeprefix("_foreach_") + "_" * call.in_place
    if name == "aten::norm":
        return Work(2 * sum(it.elements for it in call[0]), read(call[0]), call[0][0].dtype)
    parts = [
        count(name, [it[at] if isinstance(it, list) else it for it in call.args])
        for at in range(len(call[0]))
    ]
    if len(known := [part for part in parts if part]) < len(parts):
        return None
    flops = sum(part.flops or 0 for part in known)
    return Work(flops, sum(part.bytes for part in known), known[0].dtype)
