"""Sees each launch of a call as a step: PyTorch's operators, and Inductor's, Triton's and ours.

It raises Unsupported, before the step runs, for one that a CUDA graph could not repeat.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor.runtime import triton_heuristics
from torch.utils._python_dispatch import TorchDispatchMode

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.compiled import Compiled
from warpsmith.measure import trees
from warpsmith.runtime import capture, unwinding
from warpsmith.runtime.steps import ALLOCATING, Part, Step

_KNOWN = ("aten", "prims", "prim", "inductor", "warpsmith")  # their schemas tell all
_RESIZING = ("resize_", "resize_as_", "set_", "resize_storage_bytes_")
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_one_at_a_time = threading.Lock()


class Launch(NamedTuple):
    """A step that is about to run."""

    name: str
    read: list[torch.Tensor]
    written: list[torch.Tensor]  # anywhere in their storages
    filled: Sequence[torch.Tensor] = ()  # in their own elements only
    barrier: bool = False


class Tracer(TorchDispatchMode):
    """`trace` runs the work, and leaves its `steps`. A subclass decides how each one runs."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.steps: list[Step] = []
        self.numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.places: list[tuple[int, int]] = []  # the address and bytes of each storage
        self._inside = False
        self._thread, self._stream = threading.get_ident(), 0

    def trace(self, work: Callable[[], Any]) -> Any:
        self._stream = capture.current_stream(self.device)
        # Backward has to run on this thread, for its steps to be seen and in one order.
        here = torch.autograd.set_multithreading_enabled
        with _one_at_a_time, self._hooks(), here(False), self, unwinding.blocks_closed():
            return work()

    def around(self, launch: Launch) -> contextlib.AbstractContextManager[object]:
        """Step number `len(self.steps)` runs within this."""
        return contextlib.nullcontext()

    def after(self, tensors: list[torch.Tensor]) -> None:
        """The last of `steps` has run, and these are its arguments and results."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(op, *args, **kwargs or {})
        if self._inside or (op.namespace == "aten" and op._opname in ALLOCATING):
            return run()
        return self._step(_of_operator(op, args, kwargs or {}), run)

    def _step(self, launch: Launch, run: Callable[[], Any]) -> Any:
        if capture.current_stream(self.device) != self._stream:
            raise Unsupported(f"{launch.name} runs on a stream of its own")
        given = self._here([*launch.read, *launch.written, *launch.filled])
        reads = tuple(map(self._number, self._here(launch.read)))
        writes: list[tuple[int, Part | None]] = [
            *((self._number(tensor), None) for tensor in self._here(launch.written)),
            *((self._number(tensor), Part.of(tensor)) for tensor in self._here(launch.filled)),
        ]
        self._inside = True
        try:
            with self.around(launch):
                result = run()
            results, known = self._here(_tensors(result)), len(self.places)
            makes = tuple(n for n in dict.fromkeys(map(self._number, results)) if n >= known)
            views = results and not (writes or makes or launch.barrier)
            step = Step(launch.name, reads, tuple(writes), makes, launch.barrier)
            self.steps.append(Step(launch.name) if views else step)
            self.after([*given, *results])
        finally:
            self._inside = False
        return result

    def _here(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        found = [tensor for tensor in tensors if tensor.device == self.device and tensor.numel()]
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in found):
            raise Unsupported("it works on a sparse or nested tensor")
        return found

    def _number(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage not in self.numbers:
            self.numbers[storage] = len(self.places)
            self.places.append((storage.data_ptr(), storage.nbytes()))
        return self.numbers[storage]

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        """Kernels that are launched without the dispatcher."""
        with contextlib.ExitStack() as stack:
            for owner, name, describe in _LAUNCHERS:
                stack.callback(setattr, owner, name, method := getattr(owner, name))
                setattr(owner, name, self._hooked(method, describe))
            yield

    def _hooked(self, method: Callable[..., Any], describe: Callable[..., Launch]) -> Any:
        def hooked(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._inside or threading.get_ident() != self._thread:
                return method(kernel, *args, **kwargs)

            def run() -> Any:
                if "stream" in kwargs:  # Inductor looks it up once for the whole call
                    kwargs["stream"] = capture.current_stream(self.device)
                return method(kernel, *args, **kwargs)

            return self._step(describe(kernel, args, kwargs), run)

        return hooked


def _tensors(tree: Any) -> list[torch.Tensor]:
    return list(trees.tensors(tree, "").values())


def _of_operator(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Launch:
    name, schema = str(op.overloadpacket), op._schema
    given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
    tensors = _tensors(list(given.values()))
    if reason := _obstacle(op, given, tensors):
        raise Unsupported(f"{name} {reason}")
    # This also knows that a batch norm writes to its statistics, which its schema does not say.
    effects = torch._C._SchemaInfo(schema)  # type: ignore[attr-defined]
    for flag, value in given.items():
        if isinstance(value, bool):
            effects.add_argument_value(flag, value)
    changed = _tensors([value for key, value in given.items() if effects.is_mutable(key)])
    reads = [tensor for tensor in tensors if not any(tensor is other for other in changed)]
    if op.namespace not in _KNOWN or op._opname in _RESIZING:
        return Launch(name, reads, changed, barrier=True)
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return Launch(name, reads, changed)
    return Launch(name, reads, [], changed)


def _obstacle(op: Any, given: dict[str, Any], tensors: list[torch.Tensor]) -> str | None:
    if "c10d" in op.namespace:
        return "is a collective"
    if torch.Tag.cudagraph_unsafe in op.tags or op._opname == "_print":
        return "has effects that a graph would not repeat"
    if any(isinstance(value, torch.Generator) for value in given.values()):
        return "draws from a generator of its own"
    if op._opname == "index":  # by integers, the result's shape is known
        waits = any(at.dtype in (torch.bool, torch.uint8) for at in _tensors(given["indices"]))
    else:
        waits = bool(_WAITING.intersection(op.tags)) and given.get("output_size") is None
    if waits and op._opname != "one_hot" and not all(map(trees.is_wrapped_float, tensors)):
        return "makes the host wait for a value"
    return None


def _of_ours(_: Compiled, args: Sequence[Any], __: Any) -> Launch:
    return Launch("a fused region", _tensors(args), [])


def _of_inductor(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Launch:
    """Inductor names its arguments by their use. A changed tensor may be indexed past its view."""
    if kernel.custom_kernel or not all(isinstance(x, torch.Tensor | int | float) for x in args):
        return _of_triton(kernel, args, kwargs)
    read: list[torch.Tensor] = []
    written: list[torch.Tensor] = []
    filled: list[torch.Tensor] = []
    for name, value in itertools.zip_longest(kernel.triton_meta["signature"], args, fillvalue=""):
        if isinstance(value, torch.Tensor):
            kind = "" if name in kernel.mutated_arg_names else name.rstrip("0123456789")
            {"in_ptr": read, "out_ptr": filled}.get(kind, written).append(value)
    return Launch(kernel.inductor_meta.get("kernel_name", "a kernel"), read, written, filled)


def _of_triton(_: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Launch:
    return Launch("a Triton kernel", [], _tensors((args, kwargs)), barrier=True)


_LAUNCHERS: list[tuple[type, str, Callable[..., Launch]]] = [
    (Compiled, "__call__", _of_ours),
    (triton_heuristics.CachingAutotuner, "run", _of_inductor),
]
with contextlib.suppress(ImportError):
    from triton.runtime.jit import JITFunction

    _LAUNCHERS.append((JITFunction, "run", _of_triton))
