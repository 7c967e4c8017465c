"""Binds a kernel's imports to the simulator, and runs its grid."""

import ast
import builtins
import functools
import inspect
import operator
import random
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from warpsmith.compiler.emit.simulator import barriers, dtypes, hopper, language, scheduler, shared
from warpsmith.compiler.emit.simulator.scheduler import SimulationError, current, require
from warpsmith.compiler.emit.simulator.tensors import Tensor, to_tensor


def simulate(text: str, name: str, programs: int, args: Sequence[object], seed: int = 0) -> None:
    """Runs the kernel `name` of the module `text` on CPU tensors, one program after another."""
    try:
        kernel = _execute(text).get(name)
    except Exception as error:
        raise SimulationError(f"the module of `{name}` does not load: {error!r}") from error
    if not inspect.isfunction(kernel):
        raise SimulationError(f"the text defines no function `{name}`")
    parameters = list(inspect.signature(kernel).parameters.values())
    require(len(args) <= len(parameters), f"`{name}` takes only {len(parameters)} arguments")
    values = [
        arg if "constexpr" in str(parameter.annotation) else _argument(arg)
        for parameter, arg in zip(parameters, args)
    ]

    def body() -> None:
        kernel(*values)
        _check_finished()

    rng = random.Random(seed)
    for index in range(programs):
        scheduler.Program(text, index, programs, rng).run(body, ())


def _argument(arg: object) -> object:
    if isinstance(arg, torch.Tensor):
        return language.pointer_to(arg)
    if isinstance(arg, hopper.Descriptor):
        return hopper.TensorMap(arg)
    if isinstance(arg, tuple):
        return _each(_argument, arg)
    if isinstance(arg, int | float):
        dtype = dtypes.of_number(arg)
        dtype = {dtypes.uint32: dtypes.int64, dtypes.float64: dtypes.float32}.get(dtype, dtype)
        return Tensor(dtype.convert(arg), dtype)
    return arg


def _check_finished() -> None:
    for access in shared.accesses():
        over = current().clock.knows(access.end)
        require(over, f"it ends with the {access.kind} of {access.place} in flight")
    for number, meeting in current().program.named_barriers.items():
        raise SimulationError(f"it ends with named barrier {number} half-arrived: {meeting.place}")


def inline_asm_elementwise(
    asm: str, constraints: str, args: Sequence[Any], dtype: Any, is_pure: bool, pack: int
) -> Any:
    several = isinstance(dtype, tuple | list)
    kinds, inputs = dtype if several else [dtype], [to_tensor(arg) for arg in args]
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    # An output that nothing computes is the input in the same place.
    results = [*inputs, *[to_tensor(0)] * len(kinds)][: len(kinds)]

    def operand(text: str) -> Tensor:
        return inputs[int(text[1:]) - len(kinds)] if text[0] == "$" else to_tensor(int(text))

    for statement in filter(None, map(str.strip, asm.split(";"))):
        if found := re.fullmatch(r"bar\.(sync|arrive)\s+(\$?\d+),\s*(\$?\d+)", statement):
            require(not is_pure, "a barrier marked is_pure may be moved or dropped")
            barriers.named_barrier(
                int(operand(found[2])), int(operand(found[3])), found[1] == "sync"
            )
        elif found := re.fullmatch(
            r"(mov\.\w+|tanh\.approx\.f32)\s+\$(\d+),\s*(\$?\d+)", statement
        ):
            if pack == 1:
                value, tanh = operand(found[3]), found[1].startswith("tanh")
                results[int(found[2])] = language.LIBDEVICE["tanh"](value) if tanh else value
            require(pack == 1 or found[1].startswith("mov"), "packed tanh is not simulated")
        elif found := re.fullmatch(r"setp\.(lt|le|eq|ne)\.s32 \$0, \$1, \$2", statement):
            require(all(x.dtype is dtypes.int32 for x in inputs), "setp.s32 compares int32")
            results[0] = getattr(operator, found[1])(*inputs)
        elif statement in ("shl.b32 $0, $2, 16", "and.b32 $1, $2, 0xffff0000"):
            require(pack == 2 and inputs[0].dtype is dtypes.bfloat16, "these widen bfloat16 pairs")
        elif statement.startswith("nanosleep"):
            scheduler.nap()
        elif statement == "trap":
            raise SimulationError("it traps")
        else:
            raise SimulationError(f"the simulator does not know the assembly `{statement}`")
    results = [
        x.to(kind, bitcast=x.dtype.itemsize == kind.itemsize).broadcast_to(shape)
        for x, kind in zip(results, kinds)
    ]
    return tuple(results) if several else results[0]


def _each(function: Callable[[Any], Any], items: Any) -> Any:
    return getattr(items, "_make", type(items))(map(function, items))


def _assigned(value: Any) -> Any:
    """Triton makes a tensor of any number that is assigned without `: constexpr`."""
    if isinstance(value, tuple | list):
        return _each(_assigned, value)
    return to_tensor(value) if isinstance(value, int | float) else value


class _Integer(int):
    @property
    def value(self) -> int:
        return int(self)


def constexpr(value: object) -> object:
    return _Integer(value) if type(value) is int else value


class _Module(types.SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the simulator does not know `{name}`")


def _module(*functions: Any, **names: Any) -> _Module:
    return _Module(**{f.__name__: f for f in functions}, **names)


def _decorator(fn: Any = None, **options: Any) -> Any:
    return fn or _decorator


def _layout(*args: Any, **fields: Any) -> object:
    return types.SimpleNamespace(args=args, **fields)


_LAYOUTS = (
    "Auto Blocked Coalesced DistributedLinear DotOperand NVMMADistributed Slice SwizzledShared"
)
_HOPPER = _module(
    hopper.warpgroup_mma, hopper.warpgroup_mma_wait,
    shared.fence_async_shared,
    mbarrier=_module(
        barriers.init, barriers.invalidate, barriers.expect, barriers.arrive, barriers.wait,
        MBarrierLayout=_layout,
    ),
    tma=_module(
        hopper.async_copy_global_to_shared, hopper.async_copy_shared_to_global, hopper.store_wait,
        tensor_descriptor=hopper.TensorMap,
        # Their names in later versions of Triton.
        async_load=hopper.async_copy_global_to_shared,
        async_store=hopper.async_copy_shared_to_global,
    ),
)  # fmt: skip
_LANGUAGE = _module(
    constexpr, inline_asm_elementwise, scheduler.warp_specialize,
    shared.allocate_shared_memory, shared.NVMMASharedLayout,
    shared_memory_descriptor=shared.Shared, tuple=tuple,
    nvidia=_module(hopper=_HOPPER), extra=_module(libdevice=_module(**language.LIBDEVICE)),
    **{f"{name}Layout": _layout for name in _LAYOUTS.split()}, **language.NAMES,
)  # fmt: skip
_COMMON = {"jit": _decorator, "language": _LANGUAGE}
_HOST = _module(hopper=_module(TensorDescriptor=hopper.Descriptor))
_TRITON = _module(experimental=_module(gluon=_module(nvidia=_HOST, **_COMMON)), **_COMMON)


def _import(name: str, scope: Any, inner: Any, fromlist: Any = (), level: int = 0) -> Any:
    package, *path = name.split(".")
    if package != "triton":
        return __import__(name, scope, inner, fromlist, level)
    return functools.reduce(getattr, path, _TRITON) if fromlist else _TRITON


def _run_time_values(function: ast.FunctionDef) -> None:
    """Rewrites a jitted function so that its variables and loop counters are tensors."""
    for node in ast.walk(function):
        if isinstance(node, ast.Assign):
            node.value = ast.Call(ast.Name("__assigned__", ast.Load()), [node.value], [])
        elif isinstance(node, ast.Name) and node.id == "range":
            node.id = "__range__"


@functools.lru_cache(maxsize=32)
def _execute(text: str) -> dict[str, Any]:
    tree = ast.parse(text, scheduler.FILENAME)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and any(
            re.match(r"[\w.]*\bjit\b", ast.unparse(d)) for d in node.decorator_list
        ):
            _run_time_values(node)
    ours = {"__import__": _import, "__assigned__": _assigned, "__range__": language.loop}
    names = {"__name__": "kernel", "__builtins__": vars(builtins) | ours}
    exec(compile(ast.fix_missing_locations(tree), scheduler.FILENAME, "exec"), names)
    return names
