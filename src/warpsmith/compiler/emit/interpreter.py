"""Runs generated Triton on CPU tensors, to check it where there is no GPU. It is very slow.

Triton's interpreter needs mending for that: it miscomputes bfloat16 and FP8, has no libdevice, and
runs only if it was chosen before Triton was imported. The patches last for one launch.
"""

import contextlib
import dataclasses
import functools
import importlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from warpsmith.compiler.emit.arguments import Box
from warpsmith.compiler.emit.loading import execute
from warpsmith.compiler.emit.source import Source

# A launch would import Gluon under the patches, and it would keep them for good.
with contextlib.suppress(ImportError):
    importlib.import_module("triton.experimental.gluon.language")

_HELD_AS_BITS = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

# These mean in PyTorch what they mean in libdevice.
_BY_TORCH = str.split(
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 "
    "expm1 floor fmod hypot lgamma log log10 log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc"
)


def interpret(source: Source, blocks: int, args: Sequence[object]) -> None:
    kernel = interpreter.InterpretedFunction(_module(source.text)[source.name].fn)
    with _mended(), np.errstate(all="ignore"):
        kernel[(blocks,)](*args)


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Kernels that are defined and launched inside it, by anyone, run in the mended interpreter."""
    from triton.language.extra import libdevice

    stand_ins = _Libdevice()
    known = {n: getattr(stand_ins, n) for n in vars(libdevice) if n == "rint" or n in _BY_TORCH}
    with _mended(), mock.patch.multiple(libdevice, **known), np.errstate(all="ignore"):
        yield


def describe(base: torch.Tensor, box: Box) -> TensorDescriptor:
    return TensorDescriptor(base, box.shape, box.strides, list(box.tile))


def _through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., tl.tensor]:
    def call(*args: Any) -> tl.tensor:
        like = max((arg for arg in args if isinstance(arg, tl.tensor)), key=lambda x: len(x.shape))
        values = (torch.tensor(x.handle.data if isinstance(x, tl.tensor) else x) for x in args)
        data = function(*values).numpy()
        return tl.tensor(interpreter.TensorHandle(data, like.dtype.scalar), like.type)

    return call


class _Libdevice(types.SimpleNamespace):
    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        return _through_torch(torch.round if name == "rint" else getattr(torch, name))


@functools.cache
def _module(text: str) -> dict[str, Any]:
    names = execute(text).__dict__
    names["libdevice"] = _Libdevice()
    if "coarse_tanh" in names:
        names["coarse_tanh"] = _through_torch(torch.tanh)
    return names


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _widen(handle: Any) -> Any:
    if (dtype := _HELD_AS_BITS.get(handle.dtype.scalar.name)) is None:
        return handle
    values = torch.tensor(handle.data).view(dtype).float()
    return interpreter.TensorHandle(values.numpy(), tl.float32)


def _convert(handle: Any, target: Any) -> Any:
    dtype = _HELD_AS_BITS[target.scalar.name]
    values = torch.tensor(_widen(handle).data.astype(np.float32)).to(dtype)
    bits = values.view(torch.uint16 if dtype.itemsize == 2 else torch.uint8)
    return interpreter.TensorHandle(bits.numpy(), target.scalar)


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    builder, reduce = interpreter.InterpreterBuilder, interpreter.ReduceOps
    cast, binary, apply, patch_tensor = (
        builder.cast_impl,
        builder.binary_op,
        reduce.apply_impl,
        interpreter._patch_lang_tensor,
    )

    def cast_impl(self: Any, source: Any, target: Any) -> Any:
        if target.scalar.name in _HELD_AS_BITS:
            return _convert(source, target)
        return cast(self, _widen(source), target)

    def create_dot(self: Any, a: Any, b: Any, total: Any, *_: Any) -> Any:
        # As on tensor cores, a product and its transpose must round alike.
        exact = _widen(a).data.astype(np.float64) @ _widen(b).data + total.data
        return interpreter.TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)

    def binary_op(self: Any, *args: Any) -> Any:
        result = binary(self, *args)  # a comparison would keep its operands' type
        return (
            interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        )

    def apply_impl(self: Any, tiles: Any) -> Any:
        ours = {"maximum": np.max, "minimum": np.min}.get(self.combine_fn.fn.__name__)
        return self.min_max(tiles[0], val_reduce_op=ours) if ours else apply(self, tiles)

    def patch_lang_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def call(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
        return _rewritten(function.fn)(*args, **kwargs)

    # Its checks for overflow take a third of the time, and only a debug build reads them.
    shared = interpreter.interpreter_builder
    options = dataclasses.replace(shared.options, sanitize_overflow=False)

    with (
        mock.patch.object(builder, "cast_impl", cast_impl),
        mock.patch.object(builder, "create_fp_to_fp", lambda *args: cast_impl(*args[:3])),
        mock.patch.object(builder, "create_dot", create_dot),
        mock.patch.object(builder, "binary_op", binary_op),
        mock.patch.object(reduce, "apply_impl", apply_impl),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_lang_tensor),
        mock.patch.object(JITFunction, "__call__", call),
        mock.patch.object(shared, "options", options),
        triton.knobs.runtime.scope(),
    ):
        triton.knobs.runtime.interpret = True
        # A launch patches the names that the kernel uses, but not those that Triton's library does.
        library = interpreter._patch_lang(tl.standard.cdiv.fn)
        try:
            yield
        finally:
            library.restore()
