"""Putting back whatever running a program changed."""

import contextlib
import dis
import functools
import inspect
import itertools
import operator
import random
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from warpsmith.base.errors import InputError
from warpsmith.measure import trees
from warpsmith.measure.memory import is_out_of_memory

_DEEPEST = 6
_STATEFUL = torch.nn.Module, torch.Tensor
_SHARDING = "torch.distributed.fsdp", "torch.distributed._composable"


@contextlib.contextmanager
def preserved(program: Any, inputs: Any = ()) -> Iterator[None]:
    """On exit, the program's state, the inputs, their gradients and the random state are as before.

    `program` is a module, a function (what it closes over is found) or None. Tensors are restored
    in place, so compiled code and CUDA graphs that point to them stay valid.
    """
    snapshot = Snapshot([*owned(program).values(), *(node for _, node in trees.walk(inputs, ""))])
    with random_state_kept():
        try:
            yield
        finally:
            snapshot.restore()


def owned(program: Any) -> dict[str, Any]:
    """The modules and tensors that a callable reaches, and the containers of those, by name."""
    found: dict[str, Any] = {}
    seen: set[int] = set()

    def visit(node: Any, name: str, depth: int) -> None:
        if isinstance(node, torch.Tensor):
            found[name] = node
        elif id(node) not in seen and depth <= _DEEPEST:
            seen.add(id(node))
            parts = _parts(node)
            is_module = isinstance(node, torch.nn.Module)
            if is_module or any(isinstance(part, torch.Tensor) for _, part in parts):
                found[f"{name}<{len(found)}>"] = node
            for step, part in parts:
                visit(part, (name + step).lstrip("."), 0 if is_module else depth + 1)

    visit(program, "", 0)
    return found


def owned_tensors(program: Any) -> dict[str, torch.Tensor]:
    return {name: node for name, node in owned(program).items() if isinstance(node, torch.Tensor)}


def _parts(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, torch.nn.Module):
        plain = {k: v for k, v in vars(node).items() if k not in _MODULE_FIELDS and not callable(v)}
        if isinstance(node, torch.fx.GraphModule):  # its graph and notes hold fake tensors
            plain = {k: v for k, v in plain.items() if isinstance(v, torch.Tensor)}
        members = {**plain, **node._parameters, **node._buffers, **node._modules}
        return [("" if key == "_orig_mod" else f".{key}", part) for key, part in members.items()]
    if isinstance(node, types.MethodType):
        used = _globals(inspect.unwrap(node.__func__)).items()
        named = ((f".<{key}>", part) for key, part in used if isinstance(part, _STATEFUL))
        return [("", node.__self__), *named]  # the brackets keep them apart from its attributes
    if isinstance(node, functools.partial):
        return [("", node.func), (".args", node.args), (".keywords", node.keywords)]
    if isinstance(node, types.FunctionType):
        if hasattr(node, "__wrapped__"):
            return [("", node.__wrapped__)]
        if node.__globals__.get("__name__", "").partition(".")[0] == "torch":
            return []
        try:
            enclosed = inspect.getclosurevars(node).nonlocals
        except ValueError:  # a variable of the enclosing function is not yet bound
            return []
        names = {**_globals(node), **enclosed, "defaults": node.__defaults__}
        return [(f".{key}", part) for key, part in names.items()]
    if type(node).__module__.startswith(_SHARDING):  # its buffers are freed between uses
        return []
    return trees.children(node)


def _globals(function: Any) -> dict[str, Any]:
    """Those that it reads, in its own lambdas and generator expressions too."""
    if not isinstance(function, types.FunctionType):
        return {}
    codes, known = [function.__code__], function.__globals__
    for code in codes:
        codes += (inner for inner in code.co_consts if isinstance(inner, types.CodeType))
    steps = (step for code in codes for step in dis.get_instructions(code))
    names = (step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    return {name: known[name] for name in names if name in known}


_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


class Snapshot:
    """The contents of some tensors, modules and containers, to be restored any number of times."""

    def __init__(self, nodes: Iterable[Any]) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._storages: dict[Hashable, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = {}
        for node in nodes:
            if isinstance(node, torch.Tensor):
                self._add_tensor(node)
            else:
                self._containers += [(each, each.copy()) for each in _mutable_parts(node)]

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):  # its first call could not be undone
            raise InputError("a lazy module has no weights yet: call it once on the inputs first")
        if id(tensor) in self._tensors or not trees.is_plain(tensor):
            return
        gradient = tensor.grad if tensor.is_leaf else None
        self._tensors[id(tensor)] = tensor, tensor.detach(), gradient
        if trees.storage_key(tensor) not in self._storages:
            storage = tensor.untyped_storage()
            self._storages[trees.storage_key(tensor)] = storage, _spare(storage)
        if gradient is not None:
            self._add_tensor(gradient)

    def covers(self, tensor: torch.Tensor) -> bool:
        """Whether its memory is restored, through it or through a tensor that shares that."""
        return trees.is_plain(tensor) and trees.storage_key(tensor) in self._storages

    def original(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """What a tensor held when the snapshot was taken, if it was part of it."""
        if id(tensor) not in self._tensors:
            return None
        _, view, _ = self._tensors[id(tensor)]
        _, spare = self._storages[trees.storage_key(view)]
        return trees.view_like(view, spare).to(view.device)

    def restore(self) -> None:
        for container, contents in self._containers:
            _refill(container, contents)
        for storage, spare in self._storages.values():
            # Unchanged memory is not written: it may be a file that is mapped read-only.
            if not trees.same_bytes(storage, spare):
                trees.flat(storage, torch.uint8)[: spare.nbytes()] = trees.flat(spare, torch.uint8)
        for tensor, view, gradient in self._tensors.values():
            if _geometry(tensor) != _geometry(view):
                tensor.data = view
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient


def _geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _spare(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    try:
        return storage.clone()
    except RuntimeError as error:
        if storage.device.type == "cpu" or not is_out_of_memory(error):
            raise
        return storage.cpu()


def _mutable_parts(node: Any) -> list[Any]:
    if isinstance(node, torch.fx.GraphModule):  # it keeps its generated code in attributes
        return [node._parameters, node._buffers]
    if isinstance(node, torch.nn.Module):
        # Everything, hooks included, so that what a module sets up lazily is undone as a whole.
        return [
            vars(node),
            *(part for part in vars(node).values() if isinstance(part, dict | list)),
        ]
    if isinstance(node, dict | list):
        return [node]
    return [vars(node)] if trees.children(node) and hasattr(node, "__dict__") else []


def _refill(container: Any, contents: Any) -> None:
    """Touch a container only if it changed, since Dynamo watches dictionaries for writes."""
    now, then = (
        list(itertools.chain(*each.items())) if isinstance(each, dict) else each
        for each in (container, contents)
    )
    if len(now) == len(then) and all(map(operator.is_, now, then)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(contents)
    else:
        container.extend(contents)


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


def random_state() -> list[bytes]:
    """Equal before and after a call that drew no random numbers from PyTorch."""
    return [generator.get_state().numpy().tobytes() for generator in _generators()]


def seed_all(seed: int) -> None:
    """Unlike `torch.manual_seed`, this leaves nothing pending for a GPU that is not yet in use."""
    for generator in _generators():
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in _generators()]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)
