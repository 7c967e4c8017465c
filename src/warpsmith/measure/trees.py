"""Finding and copying the tensors in nested arguments and results.

PyTorch's pytrees stop at unregistered objects, such as a Hugging Face cache; this walk enters them.
"""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from warpsmith.base.errors import InputError

Arguments = tuple[Any, ...] | list[Any] | Mapping[str, Any]
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # that have arithmetic


def as_arguments(inputs: Any) -> Arguments:
    if isinstance(inputs, tuple | list | Mapping):
        return inputs
    raise InputError(
        "inputs must be a tuple of arguments or a dict of keyword arguments, "
        f"not a {type(inputs).__name__}: write (x,) for a single one"
    )


def call(function: Callable[..., Any], inputs: Arguments) -> Any:
    return function(**inputs) if isinstance(inputs, Mapping) else function(*inputs)


def walk(tree: Any, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every node, containers included, with a path such as `output['cache'].layers[0].keys`."""
    if id(tree) in above:
        return
    yield path, tree
    for step, child in children(tree):
        yield from walk(child, path + step, (*above, id(tree)))


def children(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, Mapping):
        return [(f"[{key!r}]", value) for key, value in node.items()]
    if isinstance(node, tuple | list):
        return [(f"[{index}]", value) for index, value in enumerate(node)]
    if isinstance(node, torch.Tensor | types.ModuleType | enum.Enum) or callable(node):
        return []
    if dataclasses.is_dataclass(node):
        return [(f".{f.name}", getattr(node, f.name, None)) for f in dataclasses.fields(node)]
    return [(f".{name}", value) for name, value in getattr(node, "__dict__", {}).items()]


def tensors(tree: Any, path: str) -> dict[str, torch.Tensor]:
    return {name: node for name, node in walk(tree, path) if isinstance(node, torch.Tensor)}


def replaced(tree: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of the containers, with each distinct tensor replaced once."""
    memo: dict[int, Any] = {}
    for _, node in walk(tree, ""):
        if isinstance(node, torch.Tensor):
            if id(node) not in memo:
                memo[id(node)] = replace(node)
        elif callable(node) or isinstance(node, types.ModuleType):
            memo[id(node)] = node
    try:
        return copy.deepcopy(tree, memo)
    except TypeError as error:
        raise InputError(f"the inputs have to be copied, and one cannot be: {error}") from error


def cloned(tree: Any) -> Any:
    """A copy that a compiled function cannot tell from the original: the same strides, offsets,
    sharing of memory, types and marks."""
    storages: dict[Hashable, torch.UntypedStorage] = {}

    def clone(tensor: torch.Tensor) -> torch.Tensor:
        if not is_plain(tensor):
            return tensor.detach().clone()
        if storage_key(tensor) not in storages:
            storages[storage_key(tensor)] = tensor.untyped_storage().clone()
        with torch.inference_mode(tensor.is_inference()):
            twin = view_like(tensor, storages[storage_key(tensor)])
            if isinstance(tensor, torch.nn.Parameter):
                twin = torch.nn.Parameter(twin, requires_grad=False)
            twin.requires_grad_(tensor.requires_grad)
        vars(twin).update(vars(tensor))
        return twin

    return replaced(tree, clone)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a strided view of memory, and no more."""
    special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj()
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return ordinary and tensor.layout == torch.strided and not special and not tensor.is_neg()


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it stands for other tensors, as a DTensor does, and may have no memory of its own."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_wrapped_float(tensor: torch.Tensor) -> bool:
    """Dynamo passes Python floats in this form, and specialises on them."""
    return tensor.ndim == 0 and tensor.dtype == torch.float64 and tensor.is_cpu


def span(tensor: torch.Tensor) -> int:
    """How many elements lie from its first to its last, gaps included. It must not be empty."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * step for size, step in steps)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """No gaps and no overlaps, so that the strides follow from their order."""
    step = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def bounds(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses at which its span starts and ends."""
    start = tensor.data_ptr()
    return start, start + span(tensor) * tensor.itemsize


def storage_key(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.untyped_storage().data_ptr()


def view_like(
    tensor: torch.Tensor, storage: torch.UntypedStorage, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """The tensor's geometry over other memory."""
    empty = torch.empty(0, dtype=dtype or tensor.dtype, device=storage.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def flat(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    """All of a storage as a vector. Writing to it leaves other tensors' versions alone."""
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))


def same_bytes(first: torch.UntypedStorage, second: torch.UntypedStorage) -> bool:
    if first.nbytes() != second.nbytes():
        return False
    aligned = not (first.nbytes() % 8 or first.data_ptr() % 8 or second.data_ptr() % 8)
    word = torch.int64 if aligned else torch.uint8
    return torch.equal(flat(first, word), flat(second, word).to(first.device))


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Equality under which NaN equals itself."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if not (is_plain(first) and is_plain(second)):
        return torch.equal(first.to_dense(), second.to_dense())
    if first.is_complex():
        first, second = torch.view_as_real(first), torch.view_as_real(second)
    word = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return torch.equal(first.detach().view(word), second.detach().view(word))
