"""CUDA C++ compiled by NVRTC, and launched on PyTorch's current device and stream.

    binary = nvrtc.build(source, nvrtc.architecture(), defines={"WIDTH": 48})
    binary.kernel("scale")(blocks, 256, x, 2.0, x.numel())

Building needs no GPU and no driver. Kernels are declared `extern "C"`.
"""

import base64
import ctypes
import functools
import importlib
import re
import struct
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from warpsmith.base import cache
from warpsmith.base.errors import InputError, Unsupported, WarpsmithError

Extent = int | Sequence[int]  # of a grid or a block, in up to three dimensions

_KIND = "cubins"
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?")
_PARAMETER = re.compile(r"\.([usfb])(8|16|32|64)\s[^,\[]*(?:\[(\d+)\])?")
_INTEGERS = {1: "b", 2: "h", 4: "i", 8: "q"}
_FLOATS = {4: "f", 8: "d"}


class CompileError(WarpsmithError):
    """NVRTC refused the source. The message holds its log."""


class DriverError(WarpsmithError):
    """The CUDA driver refused to load or launch a kernel."""


@dataclass(frozen=True)
class Binary:
    cubin: bytes = field(repr=False)
    log: str = field(repr=False)  # warnings, and each kernel's registers and spills
    # Each kernel's parameters: PTX's letter for the type, or "s" for a struct, and the bytes.
    signatures: Mapping[str, Sequence[tuple[str, int]]]
    _kernels: dict[str, "Kernel"] = field(default_factory=dict, repr=False, compare=False)

    def kernel(self, name: str) -> "Kernel":
        if name not in self._kernels:
            if name not in self.signatures:
                known = ", ".join(self.signatures) or "none"
                raise InputError(f'no extern "C" kernel is named {name!r}: the source has {known}')
            self._kernels[name] = Kernel(self, name)
        return self._kernels[name]


def architecture(device: torch.device | int | None = None) -> str:
    """The target for a GPU that is present, by default the current one."""
    if torch.version.hip or not torch.cuda.is_available():
        raise Unsupported("CUDA C++ kernels need an NVIDIA GPU")
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}{'a' * (major == 9)}"


def version() -> tuple[int, int]:
    """NVRTC's own. Raises Unsupported where there is none."""
    try:
        _, major, minor = _bindings("nvrtc").nvrtcVersion()
    except (RuntimeError, OSError) as error:
        raise Unsupported(
            f"the NVRTC library did not load ({error}): install a CUDA build of PyTorch"
        ) from None
    return major, minor


def build(
    source: str,
    arch: str,
    *,
    name: str = "source.cu",
    defines: Mapping[str, object] | None = None,
    headers: Mapping[str, str] | None = None,
    flags: Sequence[str] = (),
) -> Binary:
    """Compile for a target such as "sm_90a". `headers` has the text of what may be included.

    A header that NVRTC finds on disk, through a flag, is not part of the cache's key.
    """
    if not re.fullmatch(r"sm_\d+[af]?", arch):
        raise InputError(f"a target looks like 'sm_80' or 'sm_90a', not {arch!r}")
    release, headers = version(), dict(sorted((headers or {}).items()))
    options = [f"--gpu-architecture={arch}", "--std=c++17", "--ptxas-options=-v"]
    options += ["--no-cache"] * (release >= (12, 9))  # a hit in NVRTC's own cache has no log
    options += [f"-D{key}={value}" for key, value in sorted((defines or {}).items())]
    options += flags
    key = cache.digest(source, name, repr(headers), repr(options), repr(release))
    if (entry := cache.read(_KIND, key)) is None:
        entry = _compile(source, name, headers, options)
        cache.write(_KIND, key, entry)
    signatures = {k: [(kind, size) for kind, size in v] for k, v in entry["signatures"].items()}
    return Binary(base64.b64decode(entry["cubin"]), entry["log"], signatures)


def _compile(source: str, name: str, headers: dict[str, str], options: list[str]) -> dict[str, Any]:
    nvrtc = _bindings("nvrtc")
    texts, names = [t.encode() for t in headers.values()], [n.encode() for n in headers]
    status, program = nvrtc.nvrtcCreateProgram(
        source.encode(), name.encode(), len(headers), texts, names
    )
    if status:
        raise CompileError(f"NVRTC could not read {name}: {status.name}")

    def fetch(what: str) -> bytes:
        status, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
        buffer = bytearray(size or 0)
        if status or (size and getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)[0]):
            raise CompileError(f"NVRTC gave no {what} for {name}")
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
        if status:
            raise CompileError(f"{name} did not compile ({status.name}):\n{log}")
        cubin, ptx = fetch("CUBIN"), fetch("PTX").decode(errors="replace")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return {"cubin": base64.b64encode(cubin).decode(), "log": log, "signatures": _signatures(ptx)}


def _signatures(ptx: str) -> dict[str, list[tuple[str, int]]]:
    return {
        name: [
            ("s", int(count) * int(bits) // 8)
            if count
            else (kind.replace("s", "u"), int(bits) // 8)
            for kind, bits, count in _PARAMETER.findall(parameters)
        ]
        for name, parameters in _ENTRY.findall(ptx)
    }


class Kernel:
    """Call it with a grid, a block and the kernel's arguments. It is loaded at its first call.

    A pointer takes a tensor on the current device or in pinned memory, an address or None; a
    struct takes bytes. A tensor's dtype and strides are the caller's concern.
    """

    def __init__(self, binary: Binary, name: str) -> None:
        self.binary, self.name = binary, name
        self._parameters = binary.signatures[name]
        # The driver copies the arguments during the launch, so one buffer serves every call.
        offsets = [0]
        for _, size in self._parameters:
            offsets.append(offsets[-1] + size + -size % 8)
        self._buffer = (ctypes.c_uint64 * (offsets.pop() // 8))()
        start = ctypes.addressof(self._buffer)
        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + at for at in offsets))
        self._address = ctypes.addressof(self._pointers) if offsets else 0
        self._lock = threading.Lock()
        self._layouts: dict[tuple[type, ...], tuple[struct.Struct, list[int]]] = {}
        self._functions: dict[int, Any] = {}  # by device
        self._shared: dict[int, int] = {}  # the dynamic shared memory allowed so far

    def __call__(self, grid: Extent, block: Extent, *arguments: Any, shared: int = 0) -> None:
        """`shared` is the bytes of dynamic shared memory. An empty grid launches nothing."""
        index, driver = torch.cuda.current_device(), _bindings("driver")
        types = tuple(map(type, arguments))
        layout, special = self._layouts.get(types) or self._layout(types)
        values = list(arguments)
        for at in special:
            values[at] = self._raw(at, values[at], index)
        if 0 in (blocks := _three(grid)):
            return
        # A thread that has not used CUDA yet, such as autograd's, has no context.
        _checked(driver.cuCtxSetCurrent(_context(index)), "selecting the device")
        function, stream = self.function(index), torch._C._cuda_getCurrentRawStream(index)
        with self._lock:
            if shared > self._shared.get(index, 0):
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                allowed = driver.cuFuncSetAttribute(function, limit, shared)
                _checked(allowed, f"giving {self.name} {shared} bytes of shared memory")
                self._shared[index] = shared
            try:
                layout.pack_into(self._buffer, 0, *values)
            except (struct.error, OverflowError) as error:
                raise InputError(f"an argument of {self.name} does not fit: {error}") from None
            result = driver.cuLaunchKernel(
                function, *blocks, *_three(block), shared, stream, self._address, 0
            )
        if result[0]:
            _checked(result, f"launching {self.name} as {grid} blocks of {block} threads")

    def function(self, index: int) -> Any:
        """The driver's handle on a device, for calls that this module does not wrap."""
        if index not in self._functions:
            module = _module(self.binary.cubin, index)
            found = _bindings("driver").cuModuleGetFunction(module, self.name.encode())
            self._functions[index] = _checked(found, f"finding {self.name}")
        return self._functions[index]

    def _layout(self, types: tuple[type, ...]) -> tuple[struct.Struct, list[int]]:
        """How to pack arguments of these types, and which of them are not plain numbers."""
        if len(types) != len(self._parameters):
            raise InputError(
                f"{self.name} takes {len(self._parameters)} arguments, and got {len(types)}"
            )
        codes = []
        for at, (given, (kind, size)) in enumerate(zip(types, self._parameters)):
            if not (code := _code(given, kind, size)):
                wanted = {"f": "a float", "s": "a struct"}.get(kind, "an integer or a pointer")
                raise InputError(
                    f"argument {at} of {self.name} is {wanted} of {size} bytes, "
                    f"and got {given.__name__}"
                )
            codes.append(f"{code}{-size % 8}x")
        special = [at for at, given in enumerate(types) if not issubclass(given, int | float)]
        self._layouts[types] = struct.Struct("<" + "".join(codes)), special
        return self._layouts[types]

    def _raw(self, at: int, value: torch.Tensor | bytes | None, index: int) -> int | bytes:
        if isinstance(value, torch.Tensor):
            if value.get_device() != index and not value.is_pinned():
                raise InputError(
                    f"argument {at} of {self.name} is on {value.device}, "
                    f"and the current device is cuda:{index}"
                )
            return value.data_ptr()
        if value is not None and len(value) != (size := self._parameters[at][1]):
            raise InputError(f"argument {at} of {self.name} has {size} bytes, and got {len(value)}")
        return value or 0


def _code(given: type, kind: str, size: int) -> str | None:
    """The `struct` code for passing this type to a parameter; None if it cannot be passed.

    PTX does not tell signed from unsigned: pass the upper half of an unsigned range as negative.
    """
    if kind == "s":
        return f"{size}s" if issubclass(given, bytes) else None
    if issubclass(given, torch.Tensor | None):
        return "Q" if size == 8 and kind != "f" else None
    if issubclass(given, int):
        return (_FLOATS if kind == "f" else _INTEGERS).get(size)
    return _FLOATS.get(size) if issubclass(given, float) and kind != "u" else None


def _three(extent: Extent) -> tuple[int, ...]:
    if isinstance(extent, int):
        return extent, 1, 1
    if not 1 <= len(extent) <= 3:
        raise InputError(f"a grid or a block has one to three dimensions, not {extent}")
    return (*extent, 1, 1)[:3]


@functools.cache
def _context(index: int) -> Any:
    """The device's primary context, which is the one that PyTorch uses."""
    driver = _bindings("driver")
    _checked(driver.cuInit(0), "starting the driver")
    device = _checked(driver.cuDeviceGet(index), f"finding device {index}")
    return _checked(driver.cuDevicePrimaryCtxRetain(device), f"opening device {index}")


@functools.cache
def _module(cubin: bytes, index: int) -> Any:
    """Never unloaded: a queued launch or a CUDA graph may still need it."""
    driver = _bindings("driver")
    _checked(driver.cuCtxPushCurrent(_context(index)), "selecting the device")
    try:
        return _checked(driver.cuModuleLoadData(cubin), f"loading a cubin on device {index}")
    finally:
        driver.cuCtxPopCurrent()


def _checked(result: tuple[Any, ...], action: str) -> Any:
    """The bindings return a status, and then the value if there is one."""
    if result[0]:
        raise DriverError(f"{action} failed with {result[0].name}")
    return result[-1]


@functools.cache
def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise Unsupported(
            f"CUDA C++ kernels need cuda-bindings, which a CUDA build of PyTorch installs ({error})"
        ) from None
