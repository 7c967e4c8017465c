"""Reads one node of a graph by running it on fake tensors and applying a rule to each operation.

In inference mode, composite operations such as `matmul` reach a dispatch mode whole, before
their batch dimensions are merged.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from warpsmith.base.errors import Unsupported
from warpsmith.compiler import dry_run
from warpsmith.compiler.frontend import (  # noqa: F401 (importing them fills RULES)
    aten_convolutions,
    aten_elementwise,
    aten_images,
    aten_pooling,
    aten_products,
    aten_reductions,
    aten_scans,
    aten_views,
)
from warpsmith.compiler.frontend.fx_tools import traced_layout
from warpsmith.compiler.frontend.rules import RULES, Call
from warpsmith.compiler.frontend.symbols import Symbols
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import DTYPES, FP8, Tensor
from warpsmith.compiler.ir.program import Builder
from warpsmith.compiler.options import FAMILIES
from warpsmith.compiler.schedule.sizes import order_of

_QUERIES = ("sym_", "is_", "size.", "numel.", "dim.", "stride.")
# PyTorch's own decompositions of these end in operations that have rules.
_DECOMPOSED = {
    "addcdiv", "addcmul", "binary_cross_entropy_with_logits", "celu", "elu", "glu", "hardshrink",
    "huber_loss", "leaky_relu", "lerp", "log_sigmoid_forward",
    "logaddexp", "logit", "mish", "mse_loss", "nan_to_num", "smooth_l1_loss", "softplus",
    "softshrink", "special_entr", "stack", "threshold",
    "_prelu_kernel", "aminmax", "count_nonzero", "deg2rad", "dist", "hinge_embedding_loss",
    "nansum", "rad2deg", "rot90", "soft_margin_loss", "trace",
}  # fmt: skip


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_plain(value: object) -> bool:
    """True for a fake of an ordinary dense tensor."""
    return (
        type(value) is FakeTensor
        and value.layout == torch.strided
        and value.dtype in DTYPES
        and not (value.is_nested or value.is_neg())
        and (value.device.type != "meta" or dry_run.stand_in(value.device) is not None)
    )


def _arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By name and in schema order, with defaults filled in."""
    return {
        a.name: args[n] if n < len(args) else kwargs.get(a.name, a.default_value)
        for n, a in enumerate(func._schema.arguments)
    }


def _written(func: Any, arguments: Mapping[str, Any]) -> list[Any]:
    if "batch_norm" in func.__name__ and arguments.get("training"):
        # Its schema does not admit to updating the running statistics.
        return [v for name, v in arguments.items() if name.startswith("running") and v is not None]
    if func is torch.ops.aten.detach_.default and arguments["self"].constant is not None:
        return []  # the last step of `torch.tensor`
    parameters = func._schema.arguments
    return [arguments[a.name] for a in parameters if a.alias_info and a.alias_info.is_write]


def _widens(operand: Any, dtype: torch.dtype) -> bool:
    """True if arithmetic with it is done in a type other than `dtype`'s own or float32."""
    if not isinstance(operand, Tensor) or not operand.shape:
        return False
    return torch.promote_types(operand.dtype, dtype) not in (dtype, torch.float32)


def _check_fp8(rule: Callable[..., Any], call: Call, operands: Sequence[Any]) -> None:
    """FP8 is moved, widened and multiplied. PyTorch's rounding to it differs between releases."""
    given = [x.dtype for x in pytree.tree_leaves(operands) if isinstance(x, Tensor)]
    moves = rule.__module__ == aten_views.__name__ and call.name != "constant_pad_nd"
    converts = rule is aten_elementwise.convert
    if call.dtype in FP8:
        floats = {dtype for dtype in given if dtype.is_floating_point}
        if not (moves or converts) or floats != {call.dtype}:
            raise Unsupported("rounding to FP8 is left to PyTorch")
    elif not set(FP8).isdisjoint(given) and not (moves or converts or call.name == "_scaled_mm"):
        raise Unsupported("it computes on FP8 that was not widened first")


class Tracer(TorchDispatchMode):
    """After a run, `failure` says why the node has no IR, and `written` what it changed."""

    def __init__(
        self,
        builder: Builder,
        symbols: Symbols,
        left: Collection[str] = FAMILIES,
        gpu: torch.device | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.builder, self.symbols, self.left, self.gpu = builder, symbols, left, gpu
        self.known: dict[int, tuple[torch.Tensor, Tensor]] = {}
        self.failure: Unsupported | None = None
        self.written: set[int] = set()
        self.operations: list[str] = []

    def stand_in(self, example: Any, tensor: Tensor) -> torch.Tensor:
        """A fresh fake like `example`, for `tensor`. Call it in fake mode."""
        fake = torch.empty_strided(
            example.shape, example.stride(), dtype=example.dtype, device=example.device
        )
        self.known[id(fake)] = fake, tensor
        return fake

    def describe(self, fake: torch.Tensor, name: str = "") -> Tensor:
        if fake.dtype not in DTYPES:
            raise Unsupported(f"tensors of {fake.dtype}")
        return Tensor(name, tuple(map(self.symbols.size, fake.shape)), fake.dtype)

    def lowered(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return self.symbols.convert(value)
        if id(value) in self.known:
            return self.known[id(value)][1]
        literal = value.constant if isinstance(value, FakeTensor) else value
        if literal is None or literal.numel() != 1:
            raise Unsupported("a tensor from outside the graph")
        with _disable_current_modes():
            element = build.const(literal.item(), literal.dtype)
        return self.builder.define(self.describe(value).shape, value.dtype, lambda *_: element)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func.__name__.startswith(_QUERIES):
            return func(*args, **kwargs)
        arguments = _arguments(func, args, kwargs)
        values, writes = list(arguments.values()), _written(func, arguments)
        name, _, overload = func.__name__.partition(".")
        name = name.removesuffix("_") if func._schema.is_mutable else name
        rule = None
        if func.namespace in ("aten", "prims", "warpsmith"):
            rule = RULES.get(f"{name}.{overload}") or RULES.get(name)
        if rule is None:
            result = self._decomposed(func, name, args, kwargs)
            if result is not NotImplemented:
                return result
        self.written.update(
            storage_of(t) for t in pytree.tree_leaves(writes) if isinstance(t, torch.Tensor)
        )
        result = func(*args, **kwargs)
        self.operations.append(name)
        if self.failure is None:
            try:
                if rule is None:
                    raise Unsupported("the compiler has no rule for it")
                if writes and not self._writes_alone(func, writes, values[0]):
                    raise Unsupported("it writes through a view, or to a later operand")
                with _disable_current_modes():
                    self._apply(rule, name, values, result, in_place=bool(writes))
            except Unsupported as why:
                self.failure = type(why)(f"{name}: {why}")
        return result

    def _writes_alone(self, func: Any, writes: Sequence[Any], first: Any) -> bool:
        if len(writes) > 1 or writes[0] is not first or torch.Tag.inplace_view in func.tags:
            return False
        return all(
            fake is first or storage_of(fake) != storage_of(first)
            for fake, _ in self.known.values()
        )

    def _decomposed(self, func: Any, name: str, args: Sequence[Any], kwargs: Any) -> Any:
        with self:
            if name in _DECOMPOSED and func in decomposition_table and not func._schema.is_mutable:
                first = len(self.builder.definitions)
                result = decomposition_table[func](*args, **kwargs)
                self.builder.merge_since(first)
                return result
            if name in _DECOMPOSED and func.__name__.startswith(f"{name}_."):  # in place
                pure = getattr(getattr(torch.ops.aten, name), func._overloadname)
                return args[0].copy_(pure(*args, **kwargs))
            return func.decompose(*args, **kwargs) if func.namespace == "aten" else NotImplemented

    def _apply(
        self, rule: Callable[..., Any], name: str, values: list[Any], result: Any, in_place: bool
    ) -> None:
        fakes = [result] if isinstance(result, torch.Tensor) else list(result)
        call = Call(
            self.builder, name, [*map(self.describe, fakes)], self.symbols.example, self.left
        )
        if values and isinstance(first := values[0], torch.Tensor):
            call.order = order_of(*traced_layout(first))
            call.gpu = first.device if first.device.type == "cuda" else self.gpu
        operands = [
            [*map(self.lowered, v)] if isinstance(v, list | tuple) else self.lowered(v)
            for v in values
        ]
        # In place, the arithmetic is done in the promoted type and only then narrowed.
        if in_place and name != "copy" and any(_widens(x, call.dtype) for x in operands[1:]):
            raise Unsupported("it mixes types in place")
        if call.results:
            _check_fp8(rule, call, operands)
        made = rule(call, *operands)
        tensors = [made] if isinstance(made, Tensor) else made
        for fake, wanted, tensor in zip(fakes, call.results, tensors, strict=True):
            if dataclasses.replace(tensor, name="") != wanted:
                raise Unsupported("its sizes are known to be equal only at run time")
            self.known[id(fake)] = fake, tensor
