"""What the loader is asked for, and what it gives."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.base.errors import InputError
from warpsmith.compiler.kernel import Kernel

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32", "float"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), torch.float16),
    **dict.fromkeys(("float64", "fp64", "f64", "double"), torch.float64),
    **{name: getattr(torch, name) for name in ("bool", "uint8", "int8", "int16", "int32", "int64")},
}


@dataclass(frozen=True)
class Request:
    """Each field is the command-line flag of that name."""

    device: torch.device
    dtype: torch.dtype | None = None
    batch: int | None = None
    length: int | None = None
    shape: tuple[str, ...] = ()
    set: tuple[str, ...] = ()
    small: bool = False
    for_gpu: bool = False  # choose a GPU's defaults, whatever the device
    shapes_only: bool = False  # nothing will run, so the inputs of math need no memory
    training: bool = False
    attention: str | None = None

    @property
    def is_gpu(self) -> bool:
        return self.for_gpu or self.device.type == "cuda"

    @property
    def is_hollow(self) -> bool:
        return self.device.type == "meta"

    @property
    def floats(self) -> torch.dtype:
        """The dtype for a program that brings none."""
        return self.dtype or (torch.bfloat16 if self.is_gpu else torch.float32)

    def allow(self, form: str, *flags: str) -> None:
        """Refuse the flags that this form of program would otherwise ignore."""
        for flag in ("dtype", "batch", "length", "shape", "set", "small", "attention"):
            if getattr(self, flag) and flag not in flags:
                offered = flags if self.is_hollow else ("device", *flags)
                taken = ", ".join(f"--{name}" for name in offered) or "no such flag"
                raise InputError(f"--{flag} does not apply to {form}, which takes {taken}")


@dataclass(frozen=True)
class Loaded:
    name: str
    model: Callable[..., Any]
    inputs: tuple[Any, ...] | dict[str, Any]
    kernel: Kernel | None = None  # if the program is math; `model` is then its reference


def dtype_named(name: str, floats_only: bool = False) -> torch.dtype:
    known = {n: d for n, d in _DTYPES.items() if d.is_floating_point or not floats_only}
    if (dtype := known.get(name.strip().lower().removeprefix("torch."))) is None:
        names = dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in known.values())
        raise InputError(f"unknown dtype {name!r}: choose from {', '.join(names)}")
    return dtype


def device_named(name: str | None) -> torch.device:
    """By default the GPU, if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, number = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or (number and not number.isdecimal()):
        raise InputError(f"unknown device {name!r}: choose cpu, cuda or cuda:N")
    if kind == "cpu":
        return torch.device("cpu")
    if int(number or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"there is no {name}: PyTorch sees {count} GPUs; try --device cpu")
    return torch.device("cuda", int(number)) if number else torch.device("cuda")


def moved(value: Any, request: Request) -> Any:
    """Tensors on the requested device, and floats in the requested dtype."""
    if isinstance(value, torch.Tensor):
        return value.to(request.device, request.dtype if value.is_floating_point() else None)
    if type(value) in (list, tuple):
        return type(value)(moved(item, request) for item in value)
    if type(value) is dict:
        return {key: moved(item, request) for key, item in value.items()}
    return value


def extra(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is missing: pip install 'warpsmith[{name}]'") from None


def one_line(error: BaseException) -> str:
    """The cause, without the wrappers that Dynamo and Inductor put around it."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    first = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first}" if first else type(error).__name__
