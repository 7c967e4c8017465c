"""`warpsmith.kernel`: math text in, a callable out."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.base.errors import InputError
from warpsmith.compiler.compiled import Compiled, Options
from warpsmith.compiler.frontend.math_eager import Reference
from warpsmith.compiler.frontend.math_lower import FLOATS, Lowered, kind, lower
from warpsmith.compiler.frontend.math_ranges import measure, parse
from warpsmith.compiler.frontend.math_text import decode
from warpsmith.compiler.ir.program import Program
from warpsmith.compiler.steps import KernelInfo
from warpsmith.compiler.training import Trainable

_MOST_SIGNATURES = 1024


@dataclass(frozen=True, slots=True)
class _Call:
    """All that follows from the shapes, dtypes and numbers of one call."""

    run: Trainable | None  # None if some index is empty: there is nothing to fuse
    names: tuple[str, ...]
    numbers: dict[str, torch.Tensor]  # floats that the program reads at run time
    sizes: tuple[int, ...]
    reference: Callable[..., Any]  # it takes what `run` does


class Kernel:
    """Call it with one keyword argument for each input. It returns what no later line reads.

    `reference` is the same math in plain PyTorch. It serves second derivatives and `torch.func`,
    and runs instead inside `torch.compile`, whose back end then sees the operations.
    """

    def __init__(self, text: str | bytes, options: Options | None = None, file: str = "") -> None:
        if not isinstance(text, str | bytes):
            raise InputError(f"a kernel is made from text, not from {type(text).__name__}")
        self.formula = parse(decode(text) if isinstance(text, bytes) else text, file)
        self.options = options or Options()
        self.inputs = tuple(self.formula.inputs)
        self.outputs = self.formula.outputs
        self.reference = Reference(self.formula)
        self._calls: dict[tuple[Any, ...], _Call] = {}
        self._compiled: dict[str, Trainable] = {}
        self._floats: dict[str, str | None] = {}  # each one's only value so far, or None

    def __repr__(self) -> str:
        return f"Kernel({', '.join(self.inputs)} -> {', '.join(self.outputs)})"

    def __call__(self, /, *positional: Any, **arguments: Any) -> Any:
        if positional:
            example = ", ".join(f"{name}=..." for name in self.inputs)
            raise InputError(f"pass a kernel's arguments by name: ({example})")
        if torch.compiler.is_compiling():
            return self.reference(**arguments)
        parts: list[Any] = []
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                parts += (name, value.shape, value.dtype, value.device)
            else:
                # A number goes by its text, since -0.0 equals 0.0.
                parts += (name, type(value), isinstance(value, int | float) and repr(value))
        key = tuple(parts)
        call = self._calls.get(key)
        if call is None:
            if len(self._calls) == _MOST_SIGNATURES:
                self._calls.clear()
            call = self._calls[key] = self._prepare(arguments)
        if call.run is None:
            return self.reference(**arguments)
        given = arguments | call.numbers if call.numbers else arguments
        results = call.run([*(given[name] for name in call.names), *call.sizes], call.reference)
        return results[0] if len(results) == 1 else tuple(results)

    def _by_position(
        self, names: tuple[str, ...], numbers: dict[str, Any], *args: Any
    ) -> tuple[torch.Tensor, ...]:
        results = self.reference(**dict(zip(names, args, strict=False)) | numbers)
        return results if isinstance(results, tuple) else (results,)

    def program(self, /, **arguments: Any) -> tuple[Program, list[Any]]:
        """The IR for arguments like these, and what to call it with: tensors, then integers."""
        lengths = measure(self.formula, arguments)
        lowered = lower(self.formula, [kind(arguments[name]) for name in self.inputs])
        sizes = _remaining(lowered, lowered.sizes(lengths, arguments))
        return lowered.program, [*(arguments[t.name] for t in lowered.program.inputs), *sizes]

    def kernels(self) -> list[KernelInfo]:
        """The kernels generated so far."""
        parts = (part for trainable in self._compiled.values() for part in trainable.programs())
        return [info for part in parts for info in part.kernels()]

    def _prepare(self, arguments: dict[str, Any]) -> _Call:
        lengths = measure(self.formula, arguments)
        device = _device(arguments)
        kinds, numbers = [], {}
        # One float64 input would take a kernel off the GPU's fast path.
        wide = any(getattr(x, "dtype", None) == torch.float64 for x in arguments.values())
        width = "double" if wide or device is None or device.type == "cpu" else "float"
        for name in self.inputs:
            value = arguments[name]
            # A float is a constant of the program until it is seen to change.
            if isinstance(value, float) and self._floats.setdefault(name, repr(value)) != repr(
                value
            ):
                self._floats[name] = None
                numbers[name] = torch.tensor(value, dtype=FLOATS[width], device=device)
            kinds.append(width if name in numbers else kind(value))
        lowered = lower(self.formula, kinds)
        sizes = lowered.sizes(lengths, arguments)
        names = tuple(tensor.name for tensor in lowered.program.inputs)
        given = {name: x for name, x in arguments.items() if not isinstance(x, torch.Tensor)}
        reference = functools.partial(self._by_position, names, given)
        if 0 in lowered.lengths(sizes) or not names:
            return _Call(None, (), {}, (), reference)
        if repr(kinds) not in self._compiled:
            self._compiled[repr(kinds)] = Trainable(Compiled(lowered.program, self.options))
        run = self._compiled[repr(kinds)]
        return _Call(run, names, numbers, _remaining(lowered, sizes), reference)


def _remaining(lowered: Lowered, sizes: dict[str, int]) -> tuple[int, ...]:
    """The sizes that no input's shape shows."""
    shown = {extent.value for tensor in lowered.program.inputs for extent in tensor.shape}
    return tuple(sizes[name] for name in lowered.program.sizes() if name not in shown)


def _device(arguments: dict[str, Any]) -> torch.device | None:
    devices = {v.device: name for name, v in arguments.items() if isinstance(v, torch.Tensor)}
    if len(devices) > 1:
        places = " but ".join(f"{name} is on {device}" for device, name in devices.items())
        raise InputError(f"{places}: move them to one device")
    return next(iter(devices), None)


def kernel(text: str | bytes, options: Options | None = None) -> Kernel:
    """Compile math, such as `C[i,j] = sum[k](A[i,k] * B[k,j])`, on its first call."""
    return Kernel(text, options)
