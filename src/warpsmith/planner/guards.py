"""A quicker way to the verdict of Dynamo's guards, for a model with many modules.

Most guards walk the model's tree, and at batch 1 that walk takes longer than the GPU's work. They
can only fail if a module's dictionaries, a module's type or a tensor's metadata have changed, which
is quick to rule out. The other guards then run alone. After any change, all of them decide.
"""

import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo import guards as native

from warpsmith.planner.changes import surveyor

_MODEL = r"L\['args'\]\[0\]"
_KEY = r"\['[^'\\]*'\]"
_MODULE = rf"{_MODEL}(\._modules{_KEY})*"
_DICTS = (
    "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks",
    "_backward_hooks", "_backward_pre_hooks", "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
)  # fmt: skip
# Where a guarded value lies, and the guards on it that nothing else can affect.
_TENSOR = re.compile(rf"{_MODULE}\.(_parameters|_buffers){_KEY}")
_CONTAINER = re.compile(rf"{_MODULE}(\.(__dict__|{'|'.join(_DICTS)}))?")
_ATTRIBUTE = re.compile(rf"{_MODULE}\.\w+(\[\d+\])?")
_ARGUMENT = re.compile(rf"L\['args'\]\[\d+\]|L\['kwargs'\]{_KEY}")
_ON_CONTAINERS = {"TYPE_MATCH", "DICT_CONTAINS", "DICT_LENGTH"}
_ON_CONSTANTS = {
    "TYPE_MATCH",
    "LENGTH_CHECK",
    "EQUALS_MATCH",
    "NONE_MATCH",
    "TRUE_MATCH",
    "FALSE_MATCH",
}
# The last two only ask how the user has marked its sizes.
_ON_TENSORS = {"TENSOR_MATCH", "NONE_MATCH", "NO_HASATTR", "DIMENSION_DYNAMIC_MARKING_GUARD"}
_ALIASING = "NO_TENSOR_ALIASING"
_CONSTANTS = (bool, int, float, str, tuple, type(None))
_LOOKUPS = ("DictGetItemGuardAccessor", "TupleGetItemGuardAccessor", "GetGenericDictGuardAccessor")
_FEWEST_MODULES = 8


class _Snapshot:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self._modules = model, list(model.modules())
        self._own = own = [vars(module) for module in self._modules]
        dicts = [each[name] for each in own for name in _DICTS if name in each]
        self._survey = surveyor(self._modules, [*own, *dicts])
        held = (each[name].values() for each in own for name in ("_parameters", "_buffers"))
        self._tensors = [*{id(x): x for values in held for x in values if x is not None}.values()]
        self._ids = frozenset(map(id, self._tensors))
        self._same_tensors = native.TensorGuards(  # type: ignore[call-arg]
            *self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        self._marks = self._survey()

    def holds(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return (
            bool(args)
            and args[0] is self.model
            and self._survey() == self._marks
            and all(map(operator.is_, map(vars, self._modules), self._own))
            and self._same_tensors(*self._tensors)
            and self._ids.isdisjoint(map(id, (*args, *kwargs.values())))
        )


class QuickGuards:
    """`root` guards a frame with the locals `function`, `args` and `kwargs`."""

    def __init__(self, root: Any) -> None:
        self._root, self._rest = root, _without_the_model(root)
        self._snapshot: _Snapshot | None = None
        self._misses = 0

    def check(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> bool:
        frame = {"function": function, "args": args, "kwargs": kwargs}
        if self._snapshot is not None and self._snapshot.holds(args, kwargs):
            self._misses = 0
            return bool(self._rest.check(frame))
        if not self._root.check(frame):
            return False
        # Ever more rarely for a model that changes itself in each call.
        self._misses += 1
        if self._rest is not None and self._misses.bit_count() == 1:
            self._snapshot = _Snapshot(args[0])
        return True


def _without_the_model(root: Any) -> Any:
    """A copy that lacks the guards which a snapshot stands for; None if those are few."""
    nodes = list(_nodes(root))
    rivals = [node.get_source() for node in nodes if _ALIASING in _guards(node)]
    # A snapshot can tell the model's tensors from the call's own arguments, but not from others.
    apart = all(_TENSOR.fullmatch(source) or _ARGUMENT.fullmatch(source) for source in rivals)
    covered: set[str] = set()
    kept: set[str] = set()
    for node in reversed(nodes):
        if not _is_walked(node):  # an attribute that is read in another way may be a property
            steps = zip(node.get_accessors(), node.get_child_managers(), strict=True)
            kept |= {to.get_source() for step, to in steps if not step.repr().startswith(_LOOKUPS)}
        if node.get_type_of_guarded_value() is not tuple and _is_attribute(node.get_source()):
            kept |= {child.get_source() for child in _children(node)}  # its items may change
        below = all(child.get_source() not in kept for child in _children(node))
        (covered if below and _is_covered(node, apart) else kept).add(node.get_source())
    covered -= kept
    if sum(source.endswith(".__dict__") for source in covered) < _FEWEST_MODULES:
        return None
    # A dictionary that is walked in order keeps all its entries.
    entries = {
        child.get_source() for node in nodes if _is_walked(node) for child in _children(node)
    }
    covered -= entries
    return root.clone_manager(lambda node: node.get_source() not in covered)


def _is_covered(node: Any, apart: bool) -> bool:
    source, guards = node.get_source(), _guards(node)
    if _is_walked(node):
        return False
    if _TENSOR.fullmatch(source):
        return not _children(node) and guards - ({_ALIASING} if apart else set()) <= _ON_TENSORS
    if _CONTAINER.fullmatch(source):
        return guards <= _ON_CONTAINERS
    constant = node.get_type_of_guarded_value() in _CONSTANTS
    return _is_attribute(source) and constant and guards <= _ON_CONSTANTS


def _is_attribute(source: str) -> bool:
    return bool(_ATTRIBUTE.fullmatch(source)) and not _CONTAINER.fullmatch(source)


def _guards(node: Any) -> set[str]:
    return {type(guard).__name__ for guard in node.get_leaf_guards()}


def _is_walked(node: Any) -> bool:
    return isinstance(node, native.DictGuardManager)


def _children(node: Any) -> list[Any]:
    if not _is_walked(node):
        return list(node.get_child_managers())
    pairs = node.get_key_value_managers().values()
    return [each for pair in pairs for each in pair if each is not None]


def _nodes(node: Any) -> Iterator[Any]:
    """Parents come before their children."""
    yield node
    for child in _children(node):
        yield from _nodes(child)
