"""What a written model needs around its kernels. The module is copied into it, never imported."""

import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton


def laid_out(tensor: Any, device: Any, dtype: Any, shape: Any, strides: Any) -> Any:
    """The tensor as the kernels expect it, which is a copy if it lies otherwise."""
    if tensor.dtype != dtype or tensor.shape != shape:
        found = f"{tensor.dtype} {tuple(tensor.shape)}"
        raise ValueError(f"a kernel was compiled for {dtype} {shape}, and is given {found}")
    if tensor.device == device and not tensor.data_ptr() % 16:
        steps = tensor.stride()
        if steps == strides or all(n < 2 or a == b for n, a, b in zip(shape, steps, strides)):
            return tensor
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    once = tuple(slice(None if step else 1) for step in strides)
    if not all(n < 2 or a or not b for n, a, b in zip(shape, strides, tensor.stride())):
        raise ValueError("a kernel was compiled for an expanded tensor, and is given a full one")
    copy[once] = tensor[once]
    return copy


def form_of(value: Any) -> Any:
    """All of an input that the compiled code rests on."""
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape)
    if isinstance(value, dict):
        return {key: form_of(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [form_of(item) for item in value]
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return value
    return re.sub(" at 0x[0-9a-f]+", "", repr(value))


def modules_of(model: torch.nn.Module) -> list[Any]:
    """Several times faster than `model.modules()`."""
    found: list[Any] = [model]
    for module in found:
        found += filter(lambda child: child is not None, module._modules.values())
    return found


def modes_of(modules: Sequence[Any]) -> list[bool]:
    return [module.training for module in modules]


def arguments_digest(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    return hashlib.sha256(repr(form_of([args, kwargs])).encode()).hexdigest()[:16]


@functools.cache
def check_device(device: torch.device, capability: int, interpretable: bool) -> None:
    if device.type == "cpu":
        if not (interpretable and triton.knobs.runtime.interpret):
            raise RuntimeError("its kernels run on a GPU: each input must be a CUDA tensor")
    elif capability and torch.cuda.get_device_capability(device) != divmod(capability, 10):
        raise RuntimeError(f"its kernels were made for sm_{capability}: compile it for this GPU")


def check_call(model: Any, inputs: Any, forms: Any, modes: Any, tf32: bool) -> list[Any]:
    """Refuses a call that the kernels would answer wrongly. Returns the model's modules."""
    if form_of(inputs) != forms:
        raise ValueError(f"it was compiled for the inputs {forms}, not {form_of(inputs)}")
    modules = modules_of(model)
    if modes_of(modules) != modes:
        raise RuntimeError("its modules, or their training modes, are not those that were compiled")
    if torch.is_autocast_enabled("cuda"):
        raise RuntimeError("it was compiled without autocast")
    if tf32 and torch.backends.cudnn.conv.fp32_precision != "tf32":  # type: ignore[attr-defined]
        raise RuntimeError("it was compiled with TF32 allowed in convolutions, as by default")
    return modules


class Replay:
    """A model's CUDA graph, with the settings and the addresses that it was captured under."""

    def __init__(self, terms: Sequence[Any] = ()) -> None:
        self.terms = terms
        self.graph: Any = None
        self.inputs: Any = None
        self.result: Any = None

    def __reduce__(self) -> Any:
        return Replay, ()


def replayed(forward: Any, model: Any, inputs: Any, device: Any, modules: Any, modes: Any) -> Any:
    """Runs a forward pass as a CUDA graph from its second call on, while no weight moves.

    `modes` are those by which PyTorch's own operations in the graph choose their kernels.
    """
    tables = [table for module in modules for table in (module._parameters, module._buffers)]
    terms = [device, modes, *[t.data_ptr() for d in tables for t in d.values() if t is not None]]
    replay = vars(model).get("_replay")
    if replay is None or replay.terms != terms:
        # This call compiles the kernels, which no capture may do.
        result = forward(model, inputs, device)
        model._replay = Replay(terms)
        return result
    if replay.graph is None:
        replay.inputs, graph = _each(torch.empty_like, inputs), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replay.result = forward(model, replay.inputs, device)
        replay.graph = graph
    _each(torch.Tensor.copy_, replay.inputs, inputs)
    replay.graph.replay()
    return _each(torch.clone, replay.result)


def _each(function: Callable[..., Any], first: Any, *rest: Any) -> Any:
    if isinstance(first, dict):
        return {key: _each(function, first[key], *(x[key] for x in rest)) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(_each(function, *items) for items in zip(first, *rest))
    return function(first, *rest) if isinstance(first, torch.Tensor) else first
