"""Running an unmodified program in a wider dtype, to get the truth."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from warpsmith.base.errors import Unsupported
from warpsmith.measure import kinks, trees
from warpsmith.measure.trees import FLOATS
from warpsmith.measure.wide_forms import WIDE_FORMS

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)  # exact inputs: they are not widened until used
_HALF_MIN = torch.finfo(torch.float16).min
_NAMED_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS = {"to", "type", "_to_copy", "convert_element_type"}
_ONE_CHOICE = {"argmax", "argmin", "max", "min"}
# For each operation that chooses indices: the position of its `dim`, and the default.
_CHOICES: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(_ONE_CHOICE, (1, None)),
    "topk": (2, -1),
    "sort": (1, -1),
    "argsort": (1, -1),
}
# On a GPU these check their arguments with an assertion that the process does not survive.
_NEED_PROBABILITIES = {"binary_cross_entropy", "multinomial", "bernoulli", "bernoulli_", "poisson"}


@dataclass(frozen=True)
class Choice:
    """An arg-reduction: the values that it chose among, and the indices that it chose."""

    values: torch.Tensor
    dim: int
    indices: torch.Tensor  # with `dim` kept

    def values_at(self, indices: torch.Tensor) -> torch.Tensor | None:
        """None unless the indices are in range and distinct."""
        indices = indices.reshape(self.indices.shape).long()
        if ((indices < 0) | (indices >= self.values.shape[self.dim])).any():
            return None
        several = indices.shape[self.dim] > 1
        if several and (indices.sort(self.dim).values.diff(dim=self.dim) == 0).any():
            return None
        return self.values.gather(self.dim, indices)


def _bernoulli_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """On a GPU the narrower types all draw the same numbers, and float64 draws others."""
    return tensor.copy_(torch.empty_like(tensor, dtype=torch.float32).bernoulli_(*args, **kwargs))


class Widened(TorchFunctionMode):
    """Replaces every narrower float tensor and dtype that reaches a PyTorch function.

    Tensors get a wide twin on first use, so parameters, closures and arguments are treated alike
    and none is written to. A cast to a dtype in `kept` still rounds: it is part of the meaning.
    Arg-reductions that give one of `choice_sizes` many indices are recorded, with their operands.
    A `nudge` of 1 or -1 moves the operands of kinked operations by a rounding (`kinks`).
    """

    def __init__(
        self,
        wide: torch.dtype,
        working: frozenset[torch.dtype],
        kept: frozenset[torch.dtype],
        choice_sizes: Collection[int] = (),
        nudge: int = 0,
    ) -> None:
        super().__init__()
        self.wide, self.working, self.kept = wide, working, kept
        self.casts: set[torch.dtype] = set()  # the narrow dtypes that the program cast to
        self.choices: list[Choice] = []
        self._choice_sizes, self._nudge = choice_sizes, nudge
        self.kinked = False  # whether a gradient passed through a kink
        # Whether other float inputs could be fatal: as probabilities, or turned into indices.
        self.restricts_inputs = False
        self._from_inputs = WeakIdKeyDictionary()
        self._dtypes = {dtype: wide for dtype in FLOATS if dtype.itemsize < wide.itemsize}
        if wide == torch.float64:
            self._dtypes[torch.complex64] = torch.complex128
        self._storages: dict[Hashable, torch.UntypedStorage] = {}
        # The original is held too, so that neither its id nor its address is used again.
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @contextlib.contextmanager
    def active(self, inputs: trees.Arguments) -> Iterator[None]:
        floats = (t for t in trees.tensors(inputs, "").values() if t.is_floating_point())
        self._from_inputs.update((tensor, True) for tensor in floats)
        default = torch.get_default_dtype()
        torch.set_default_dtype(self._dtypes.get(default, default))
        try:
            with self:
                yield
        finally:
            torch.set_default_dtype(default)

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """The wide tensor that stands for this one, with its strides and its sharing of memory."""
        if tensor.dtype not in self._dtypes:
            return tensor
        if id(tensor) not in self._twins:
            twin = self._make_twin(tensor.detach()).requires_grad_(tensor.requires_grad)
            self._twins[id(tensor)] = tensor, twin
        return self._twins[id(tensor)][1]

    def _make_twin(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self._dtypes[tensor.dtype]
        if not trees.is_plain(tensor) or not tensor.numel():
            return tensor.to(dtype)
        key = trees.storage_key(tensor), tensor.dtype
        if key not in self._storages:
            narrow = trees.flat(tensor.untyped_storage(), tensor.dtype)
            wide = narrow.to(dtype)
            if tensor.dtype == torch.float16:
                # Adding -65504 wipes out a score in float16; only the wide minimum does so here.
                wide.masked_fill_(narrow == _HALF_MIN, torch.finfo(dtype).min)
            self._storages[key] = wide.untyped_storage()
        return trees.view_like(tensor, self._storages[key], dtype)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.twin(value)
        if isinstance(value, torch.dtype):
            return self._dtypes.get(value, value)
        if isinstance(value, float) and value == _HALF_MIN and torch.float16 in self.working:
            return torch.finfo(self.wide).min
        if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
            return (list if isinstance(value, list) else tuple)(map(self._widen, value))
        return value

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in ("_enter_autocast", "_exit_autocast"):  # the guard below would undo an exit
            return func(*args, **kwargs)
        named = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)]
        if name == "view" and named and {args[0].dtype, named[0]} & {self.wide, *self._dtypes}:
            raise Unsupported("it reinterprets the bits of floats")
        target = _NAMED_CASTS.get(name, named[0] if name in _CASTS and named else None)
        if name in _NAMED_CASTS:
            func = functools.partial(torch.Tensor.to, dtype=self._widen(target))

        if name in WIDE_FORMS:
            func = WIDE_FORMS[name]
            self.casts.update(dtype for dtype in named if dtype in self._dtypes)
        if name == "bernoulli_" and args[0].is_cuda and torch.float64 not in self.working:
            func = _bernoulli_
        if name in ("_softmax", "_log_softmax") and len(args) == 3:
            args = (*args[:2], False)  # its own widening of float16 refuses any other type

        wide_args = self._widen(args)
        wide_kwargs = {key: self._widen(value) for key, value in kwargs.items()}
        if kinks.is_kinked(name, wide_args):
            self.kinked = True
            if self._nudge:
                in_place = bool(kwargs.get("inplace")) or name[-1] == "_" != name[0]
                wide_args = (kinks.nudged(wide_args[0], self._nudge, in_place), *wide_args[1:])
        with torch._C._DisableAutocast():
            result = func(*wide_args, **wide_kwargs)
        if target in self._dtypes and isinstance(args[0], torch.Tensor):
            result = self._finish_cast(args[0], wide_args[0], result, target)
        self._follow(name, (*args, *kwargs.values()), result)
        if name in _CHOICES and self._choice_sizes and wide_args:
            choice = _choice(name, wide_args, wide_kwargs, result)
            if choice and choice.indices.numel() in self._choice_sizes:
                self.choices.append(choice)
        return result

    def _follow(self, name: str, operands: tuple[Any, ...], result: Any) -> None:
        if not any(tensor in self._from_inputs for tensor in _tensors_in(operands)):
            return
        # What an in-place draw overwrites is no probability.
        read = _tensors_in(operands[name == "bernoulli_" :])
        self.restricts_inputs |= name in _NEED_PROBABILITIES and any(
            tensor in self._from_inputs for tensor in read
        )
        for tensor in _tensors_in(result):
            if tensor.is_floating_point():
                self._from_inputs[tensor] = True
            elif tensor.dtype in (torch.int32, torch.int64) and name in (*_CASTS, "long", "int"):
                self.restricts_inputs = True

    def _finish_cast(
        self, given: torch.Tensor, source: torch.Tensor, result: torch.Tensor, target: torch.dtype
    ) -> torch.Tensor:
        self.casts.add(target)
        if target in self.kept:
            # It rounds the value. That eager also rounds the gradient is eager's own error.
            rounded = result.clone()
            rounded.detach().copy_(result.detach().to(target))
            return rounded
        # Where eager's cast made a copy, the program may go on to write to it.
        copied = given.dtype != target if given is not source else self.working != {target}
        return result.clone() if copied and result is source else result


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors_in(item)


def _choice(name: str, args: Any, kwargs: Mapping[str, Any], result: Any) -> Choice | None:
    values = args[0]
    indices = result[1] if isinstance(result, tuple) else result
    if not values.is_floating_point() or indices.dtype != torch.int64 or not values.ndim:
        return None
    position, default = _CHOICES[name]
    dim = kwargs.get("dim", kwargs.get("axis", args[position] if len(args) > position else default))
    if dim is None:
        values, dim = values.flatten(), 0
    shape = list(values.shape)
    shape[dim] = 1 if name in _ONE_CHOICE else indices.shape[dim]
    return Choice(values, dim, indices.reshape(shape))
