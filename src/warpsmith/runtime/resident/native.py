"""Builds `interceptor.cpp`, and gives it the Python that it calls for all that is not routine."""

import contextlib
import functools
import importlib.util
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.runtime.resident import calls, sources
from warpsmith.runtime.resident.worker import KEY, MOST_SIGNATURES, Worker

_NAME = "warpsmith_interceptor"
_loading = threading.Lock()
# Dtypes reach the dispatcher as these numbers.
_DTYPES = {
    0: torch.uint8, 1: torch.int8, 2: torch.int16, 3: torch.int32, 4: torch.int64,
    5: torch.float16, 6: torch.float32, 7: torch.float64, 11: torch.bool, 15: torch.bfloat16,
}  # fmt: skip
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def _import(path: str) -> Any:
    spec = importlib.util.spec_from_file_location(_NAME, path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise Unsupported(f"the interceptor did not load: {error}") from None
    return module


@functools.cache
def _module() -> Any:
    """The module, or why there is none: a failed build is not tried again."""
    if torch._C._dispatch_has_backend_fallback(KEY):
        return Unsupported("the interceptor's dispatch key is taken")
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return Unsupported("the interceptor relies on the GIL")
    root = Path(torch.__file__).parent
    flags = ["-std=c++20", "-O2", "-fvisibility=hidden", f"-DMOST_SIGNATURES={MOST_SIGNATURES}"]
    flags += [f"-DMAGNITUDES={','.join(repr(float(n)) for n in calls.MAGNITUDES)}"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    flags += [f"-I{root / 'include'}", f"-I{sysconfig.get_path('include')}", f"-L{root / 'lib'}"]
    flags += [f"-Wl,-rpath,{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    versions = f"{torch.__version__} {torch.version.git_version} {sys.version}"
    try:
        module = sources.library(sources.text("interceptor.cpp"), flags, _import, versions)
    except (Unsupported, sources.CompileError) as why:
        return why
    os.register_at_fork(after_in_child=module.forget)
    return module


def _operation(name: str, overload: str) -> calls.Operation:
    return calls.operation(getattr(getattr(torch.ops.aten, name), overload or "default"))


class _Callbacks:
    def __init__(self, worker: Worker) -> None:
        self.worker, ring = worker, worker.ring
        self.push, self.restart, self.settle = ring.push, ring.restart, ring.settle
        self.place_of = worker.place_of

    def classify(self, name: str, overload: str) -> tuple[int, list[int]]:
        try:
            op = _operation(name, overload)
        except AttributeError:  # Python has no name for it
            return calls.Kind.OTHER, []
        return op.kind, list(op.roles)

    def learn(self, name: str, overload: str, values: list[Any], results: Sequence[Any]) -> Any:
        op = _operation(name, overload)
        for n, argument in enumerate(op.func._schema.arguments):
            if "ScalarType" in str(argument.real_type):
                values[n] = _DTYPES.get(values[n])
        if (learned := self.worker.learn(op, values, results)) is None:
            return None
        plan, body = learned
        return body, [(_CODES[r.dtype], r.sizes, r.order) for r in plan.results], plan.bounds


@functools.cache
def interceptor(worker: Worker) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes contexts in which this thread's calls go through the C++."""
    with _loading:
        module = _module()
    if isinstance(module, Exception):
        raise module
    machine = worker.machine
    index = machine.device.index if machine.in_stream else -1
    made = module.Interceptor(_Callbacks(worker), worker.ring.address, index, machine.stream_id)

    @contextlib.contextmanager
    def intercepting() -> Iterator[None]:
        quiet = made.open()
        try:
            with torch._C._IncludeDispatchKeyGuard(KEY):
                yield
        finally:
            made.close(quiet)

    return intercepting
