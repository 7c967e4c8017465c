"""Traces a model into one graph, and says in Python where its inputs and outputs belong.

Nothing is computed, so the inputs may be uninitialised memory of any size.
"""

import contextlib
import keyword
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.exc import TorchDynamoException

from warpsmith.base.errors import Unsupported, first_line
from warpsmith.compiler.export import recurrent
from warpsmith.compiler.frontend.fx_tools import compile_afresh, errors_not_logged, example
from warpsmith.measure import trees

_PLAIN = (torch.Tensor, list, tuple, dict, int, float, str, type(None))


@dataclass(frozen=True)
class Place:
    """Stands for a tensor: one of the graph's outputs, or else the Python that reads it."""

    at: int | str


@dataclass
class Captured:
    module: fx.GraphModule
    sources: list[str]  # for each input of the graph, as in `inputs[0]` or `self.fc.weight`
    result: Any = None  # what the model returns, with a `Place` for each tensor
    assigned: dict[str, Place] = field(default_factory=dict)  # attributes that a call replaces
    replayable: bool = False  # it could run on copies of its inputs, with no Python


def capture(model: nn.Module, inputs: Sequence[Any]) -> Captured:
    """Raises Unsupported if one graph cannot stand for every call."""
    given = trees.tensors(list(inputs), "").values()
    if len({*map(id, given)}) < len(given):
        raise Unsupported("one tensor is given as two inputs")
    if odd := [x for _, x in trees.walk(list(inputs), "") if not isinstance(x, _PLAIN)]:
        raise Unsupported(f"one of its inputs is a {type(odd[0]).__name__}")
    known = {id(tensor): path for path, tensor in reversed(list(_tensors(model, inputs)))}
    graphs: list[Captured] = []
    outputs: list[Any] = []

    def keep(module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        if strange := [x for x in arguments if id(x) not in known]:
            kind = type(strange[0]).__name__
            raise Unsupported(f"it reads a {kind} that is in neither the model nor its inputs")
        graphs.append(Captured(module, [known[id(x)] for x in arguments]))
        outputs[:] = [_unwritten(example(node)) for node in module.graph.output_node().args[0]]  # type: ignore[union-attr,arg-type]
        return lambda *_: tuple(outputs)

    def placed(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            at = next((n for n, made in enumerate(outputs) if made is value), known.get(id(value)))
            if at is None:
                raise Unsupported("it returns a tensor from outside the model")
            return Place(at)
        if type(value) in (tuple, list):
            return type(value)(map(placed, value))
        return {k: placed(v) for k, v in value.items()} if type(value) is dict else value

    with _attributes_kept(model) as before, _tracing():
        traced = compile_afresh(model, keep, fullgraph=True)
        result = traced(*inputs)
        if not graphs:
            raise Unsupported("it computes nothing")
        found = graphs[0]
        found.result = placed(result)
        for path, value in _attributes(model).items():
            if path not in before or value is not before[path]:
                if not isinstance(value, torch.Tensor):
                    raise Unsupported(f"a call changes {path}, which is no tensor")
                found.assigned[path] = placed(value)
        traced(*inputs)
    if len(graphs) > 1:
        raise Unsupported("its second call differs from its first")
    nodes = zip(found.module.graph.find_nodes(op="placeholder"), found.sources, strict=True)
    registered = {known[id(tensor)] for tensor in (*model.parameters(), *model.buffers())}
    found.replayable = not found.assigned and all(
        not example(node)._version if at.startswith("inputs") else at in registered
        for node, at in nodes
    )
    return found


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    warn_last = torch._dynamo.config.patch(reorderable_logging_functions={warnings.warn})
    try:
        with torch.no_grad(), warn_last, errors_not_logged(), recurrent.kept_whole():
            yield
    except TorchDynamoException as error:
        if isinstance(inner := getattr(error, "inner_exception", None), Unsupported):
            raise inner from None
        cause = first_line(error)
        raise Unsupported(f"it cannot be traced as one graph ({cause:.200})") from error


def _unwritten(fake: Any) -> torch.Tensor:
    if not isinstance(fake, torch.Tensor) or not all(type(n) is int for n in fake.shape):
        raise Unsupported("the size or the type of a result depends on data")
    return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)


def _member(path: str, name: str) -> str:
    plain = name.isidentifier() and not keyword.iskeyword(name)
    return f"{path}.{name}" if plain else f"getattr({path}, {name!r})"


def _modules(module: nn.Module, path: str = "self") -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    listed = isinstance(module, nn.Sequential | nn.ModuleList)
    for n, (name, child) in enumerate(module._modules.items()):
        if child is not None:
            yield from _modules(child, f"{path}[{n}]" if listed else _member(path, name))


def _attributes(model: nn.Module) -> dict[str, Any]:
    return {
        _member(path, name): value
        for path, module in _modules(model)
        for name, value in (module._parameters | module._buffers | vars(module)).items()
        if name not in ("_parameters", "_buffers", "_modules")
    }


def _tensors(model: nn.Module, inputs: Sequence[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for path, value in {"inputs": list(inputs), **_attributes(model)}.items():
        yield from trees.tensors(value, path).items()


@contextlib.contextmanager
def _attributes_kept(model: nn.Module) -> Iterator[dict[str, Any]]:
    tables = [t for m in model.modules() for t in (m._parameters, m._buffers, vars(m))]
    copies = [dict(table) for table in tables]
    try:
        yield _attributes(model)
    finally:
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            table.update(copy)  # type: ignore[arg-type]
