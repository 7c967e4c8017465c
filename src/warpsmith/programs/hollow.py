"""Runs PyTorch code on tensors that have shapes and no memory. The meta device plays the GPU.

Fake tensors would not do: libraries see them and take other paths than they do in eager, and
fake CUDA tensors cannot be differentiated where there is no GPU.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from warpsmith.programs import hollow_values as values

aten = torch.ops.aten
META = torch.device("meta")
_READS = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
# Their integer results steer no program, and guessing them would cost real arithmetic.
_NOT_GUESSED = ("pool", "dropout", "attention", "norm", "rnn")


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Whatever is made in this block is hollow."""
    with Hollow(), Redirect(), META:
        yield


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [found for item in value for found in tensors_in(item)]
    return tensors_in(list(value.values())) if type(value) is dict else []


def mapped(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([mapped(item, change) for item in value])
    return {k: mapped(v, change) for k, v in value.items()} if type(value) is dict else value


def signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple([signature(item) for item in value])
    return signature(list(value.items())) if type(value) is dict else (type(value), value)


def written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments whose values it changes."""
    places = _written_places(func)
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in places])


@functools.cache
def _written_places(func: Any) -> list[tuple[int, str]]:
    arguments = () if torch.Tag.inplace_view in func.tags else func._schema.arguments
    return [(at, it.name) for at, it in enumerate(arguments) if it.is_write]


@functools.cache
def _is_composite(func: Any) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    known = torch._C._dispatch_has_kernel(func.name())
    return bool(known and has("CompositeImplicitAutograd") and not has("CPU"))


class Hollow(TorchDispatchMode):
    """Small tensors keep their values, so `.item()`, `nonzero` and the like go on working."""

    def __init__(self) -> None:
        super().__init__()
        self.guessed = False  # whether the program read a value that had to be made up
        self.shapers: dict[Any, Callable[..., Any]] = {}  # in place of PyTorch's meta kernels
        self._made: dict[Hashable, Any] = {}

    def observe(self, func: Any, args: Any, kwargs: Any, result: Any, waits: bool) -> None:
        """Called after each operation of the device. With `waits` the host needed its result."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if func in self.shapers or not _is_composite(func):
                return self._dispatch(func, args, kwargs or {})
            with self:  # in inference mode, autograd has not taken it apart
                return func.decompose(*args, **kwargs or {})

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given, target = tensors_in((args, kwargs)), kwargs.get("device")
        if target != META and not any(tensor.is_meta for tensor in given):
            there = {**kwargs, "device": META}
            if given or not target or func(*args, **there).numel() <= values.MOST_ELEMENTS:
                return _on_host(func(*args, **kwargs))
            kwargs = there
        elif target and target != META and not given[0].numel() <= values.MOST_ELEMENTS:
            kwargs = {**kwargs, "device": META}
        result = self._read(func, args, kwargs, given)
        if waits := result is not NotImplemented:
            self.guessed |= not all(map(values.is_exact, given)) and func is not aten.index.Tensor
        else:
            result = self._shaped(func, args, kwargs, given)
            if not func.is_view:
                _follow(func, args, kwargs, given, result)
        self.observe(func, args, kwargs, result, waits)
        return result

    def _read(self, func: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        """The result of an operation that needs values, and else NotImplemented."""
        if func in _READS:
            if max(tensor.numel() for tensor in given) > values.MOST_ELEMENTS:
                return False
            return func(*mapped(args, values.read), **kwargs)
        leaves = kwargs.get("device") not in (None, META)
        if leaves or (func is aten.copy_.default and not args[0].is_meta):
            return _on_host(func(*mapped(args, values.read), **kwargs))
        if func is aten.masked_select.default:
            x, mask = torch.broadcast_tensors(*args)
            return x.new_empty(_count(mask))
        if func is aten.index.Tensor:
            if not (masks := [it for it in args[1] if it is not None and _is_mask(it)]):
                return NotImplemented
            self.guessed |= not all(map(values.is_exact, masks))
            indices = [index for it in args[1] for index in _positions(it)]
            result = func(_moved(args[0]), indices)
            _follow(func, args, kwargs, given, result)
            return result
        if torch.Tag.dynamic_output_shape not in func.tags or kwargs.get("output_size"):
            return NotImplemented
        if func is aten.nonzero.default and args[0].numel() > values.MOST_ELEMENTS:
            return args[0].new_empty((args[0].numel(), args[0].ndim), dtype=torch.int64)
        exact = all(map(values.is_exact, given))
        return mapped(func(*mapped(args, values.read), **kwargs), lambda it: _moved(it, not exact))

    def _shaped(self, func: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        """Most meta kernels are slow Python, and a model's layers repeat themselves."""
        if func.is_view or torch.Tag.inplace_view in func.tags or "out" in kwargs:
            return func(*args, **kwargs)
        try:
            key: Hashable = func, signature(args), signature(kwargs), torch.get_default_dtype()
            made = self._made.get(key)
        except TypeError:
            key = made = None
        if made:
            return made(args)
        if func is aten._pack_padded_sequence.default:  # its lengths belong on the host
            return _on_host(func(*args, **kwargs))
        there = mapped((args, kwargs), lambda it: _moved(it) if it.ndim else it)
        result = self.shapers.get(func, func)(*there[0], **there[1])
        held, results = {tensor.untyped_storage()._cdata for tensor in given}, tensors_in(result)
        if key and args and (result is args[0] or result is None):
            self._made[key] = (lambda args: None) if result is None else (lambda args: args[0])
        elif key and all(it.is_meta and it.untyped_storage()._cdata not in held for it in results):
            like = mapped(result, _fresh)
            self._made[key] = lambda args: mapped(like, _fresh)
        return result


def _follow(func: Any, args: Any, kwargs: Any, given: list[torch.Tensor], result: Any) -> None:
    """Work out the values of small results too.

    Choices among unknown floats are made on random ones, which spreads tokens evenly over experts
    and finds no NaN.
    """
    changed = written(func, args, kwargs)
    held = {tensor.untyped_storage()._cdata for tensor in given}
    made = tensors_in(result)
    new = [it for it in made if it.is_meta and it.untyped_storage()._cdata not in held]
    name = func.__name__
    if not given or name.startswith("new_") or "_like" in name:  # these read no values
        wanted, exact = all(map(values.is_small, new)), True
        args = mapped(args, lambda it: it.new_empty(it.shape if wanted else 0, device="cpu"))
    elif all(map(values.is_known, given)):
        wanted, exact = all(map(values.is_small, new)), all(map(values.is_exact, given))
    else:
        chooses = any(values.is_small(it) and not values.is_float(it) for it in new)
        fits = all(values.is_known(it) or values.is_float(it) for it in given)
        fits = fits and all(it.numel() <= values.MOST_ELEMENTS for it in given)
        wanted = chooses and fits and not changed and not any(it in name for it in _NOT_GUESSED)
        exact = False
    if wanted and (new or changed):
        here = {**kwargs, "device": torch.device("cpu")} if kwargs.get("device") else kwargs
        with contextlib.suppress(RuntimeError, IndexError):  # as when only a GPU has it
            found = tensors_in(func(*mapped(args, values.read), **mapped(here, values.read)))
            for tensor, value in zip(made, found):
                if any(tensor is it for it in new):
                    values.keep(tensor, value.zero_() if "empty" in name else value, not exact)
            for tensor in () if exact else changed:
                values.doubt(tensor)
            return
    for tensor in changed:
        values.forget(tensor)


def _fresh(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=META)


def _moved(tensor: torch.Tensor, guessed: bool = False) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    values.keep(there := _fresh(tensor), tensor, guessed)
    return there


def _on_host(result: Any) -> Any:
    for tensor in tensors_in(result):
        if tensor.layout == torch.strided:
            vars(tensor.untyped_storage())["scratch"] = True
    return result


def _is_mask(index: torch.Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _count(mask: torch.Tensor) -> int:
    large = mask.numel() > values.MOST_ELEMENTS
    return mask.numel() if large else int(values.read(mask).count_nonzero())


def _positions(index: torch.Tensor | None) -> list[torch.Tensor | None]:
    if index is None or not _is_mask(index):
        return [index]
    return [torch.empty(_count(index), dtype=torch.int64, device=META)] * index.ndim


class Redirect(TorchFunctionMode):
    """Sends to the meta device whatever is sent to CUDA.

    With `twin`, a real tensor from before is replaced by its twin, so nothing can change it.
    """

    def __init__(self, twin: Callable[[torch.Tensor], torch.Tensor] | None = None) -> None:
        super().__init__()
        self.twin, self.calls = twin, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if not torch._C._len_torch_dispatch_stack():  # the compiler is working out a constant
            return func(*args, **kwargs)
        self.calls += getattr(func, "__name__", "") != "__get__"
        if self.twin:
            args, kwargs = mapped((args, kwargs), self._replaced)
        if func is torch.Tensor.cuda:
            return args[0].to(META)
        if func is torch.Tensor.to:
            args = [META if _is_gpu(it) else it for it in args]
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = META
        if func is torch.Tensor.new_tensor:
            func, kwargs = torch.tensor, {"dtype": args[0].dtype, "device": args[0].device} | kwargs
            args = args[1:]
        if func in _FROM_DATA and str(kwargs.get("device")) == "meta" and not tensors_in(args):
            # PyTorch would drop the data.
            wanted = kwargs.pop("requires_grad", False)
            return func(*args, **kwargs | {"device": "cpu"}).to(META).requires_grad_(wanted)
        return func(*args, **kwargs)

    def _replaced(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self.twin
        own = tensor.layout == torch.strided and "scratch" in vars(tensor.untyped_storage())
        return tensor if tensor.is_meta or own else self.twin(tensor)


def _is_gpu(device: Any) -> bool:
    return type(device) is int or (
        isinstance(device, str | torch.device) and str(device).startswith("cuda")
    )
