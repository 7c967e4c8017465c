"""Takes the writes out of batch normalisation in training mode, so that it is no barrier.

    y = F.batch_norm(x, running_mean, running_var, w, b, True, m, eps)

becomes

    var, mean = torch.var_mean(x, dims)
    y = F.batch_norm(x, mean, var * ((n - 1) / n), w, b, False, m, eps)
    ...
    torch._foreach_mul_([running_mean.data, running_var.data, ...], 1 - m)
    torch._foreach_add_([running_mean.data, running_var.data, ...], [mean, var, ...], alpha=m)

The writes wait, with the counters' increments, for the first node that could see them. A whole
network's then take a few launches. Like PyTorch's own, they are hidden from autograd, which would
refuse the backward pass of an earlier call that saved these buffers.
"""

import inspect
import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._ops import HigherOrderOperator

from warpsmith.compiler.frontend.fx_tools import example, example_tensors, hint
from warpsmith.compiler.frontend.tracing import is_plain, storage_of


@dataclass
class Deferred:
    """A batch norm whose `statistics` go into their buffers by the nodes `writes`."""

    node: fx.Node
    original: tuple[Any, Any]
    statistics: dict[fx.Node, fx.Node]  # by buffer
    writes: list[fx.Node] = field(default_factory=list)

    def undo(self) -> None:
        self.node.args, self.node.kwargs = self.original
        for write in self.writes:
            aliases: Any = write.args[0]
            kept = [n for n, alias in enumerate(aliases) if alias.args[0] not in self.statistics]
            write.args = tuple(
                [arg[n] for n in kept] if isinstance(arg, list) else arg for arg in write.args
            )
            if not kept:
                write.graph.erase_node(write)
            for alias in (alias for alias in aliases if not alias.users):
                write.graph.erase_node(alias)


def defer_updates(graph: fx.Graph) -> list[Deferred]:
    """Only for a graph through which no gradient is taken. Returns those that may be undone."""
    waiting, found = _Waiting(graph), []
    read: set[int] = set()
    for node in list(graph.nodes):
        sources = [*map(_storages, node.all_input_nodes)]
        if waiting.is_seen_by(node):
            waiting.write_before(node)
        if _counts(node):
            waiting.add_counter(node)
        elif given := _updating_norm(node):
            norm = _purify(node, given)
            waiting.add_norm(norm, given["momentum"])
            # A region may put an earlier reading off until the writes, so they cannot move back.
            if all(read.isdisjoint(_storages(buffer)) for buffer in norm.statistics):
                found.append(norm)
        read.update(*sources)
    return found


class _Waiting:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.norms: dict[Any, list[Deferred]] = defaultdict(list)  # by momentum
        self.counters: list[fx.Node] = []
        self.storages: set[int] = set()

    def add_counter(self, node: fx.Node) -> None:
        self.counters += node.all_input_nodes
        self.storages |= _storages(node)
        self.graph.erase_node(node)

    def add_norm(self, norm: Deferred, momentum: Any) -> None:
        self.norms[momentum].append(norm)
        self.storages.update(*map(_storages, norm.statistics))

    def is_seen_by(self, node: fx.Node) -> bool:
        if node.op in ("placeholder", "get_attr") or not self.storages:
            return False
        # What gives no value is there for its effect, such as a change of stream.
        opaque = node.op == "call_module" or isinstance(node.target, HigherOrderOperator)
        if opaque or node.op == "output" or example(node) is None:
            return True
        return any(self.storages & _storages(source) for source in node.all_input_nodes)

    def write_before(self, node: fx.Node) -> None:
        call = self.graph.call_function
        with self.graph.inserting_before(node):
            for momentum, norms in self.norms.items():
                pairs = {
                    call(getattr, (old, "data")): new
                    for norm in norms
                    for old, new in norm.statistics.items()
                }
                # Not `lerp`, which turns an infinite running variance into NaN.
                decay = call(torch._foreach_mul_, ([*pairs], _add(node, operator.sub, 1, momentum)))
                step = call(torch._foreach_add_, ([*pairs], [*pairs.values()]), {"alpha": momentum})
                for norm in norms:
                    norm.writes = [decay, step]
            if self.counters:
                call(torch._foreach_add_, (self.counters, 1))
        self.norms, self.counters, self.storages = defaultdict(list), [], set()


def _storages(node: fx.Node) -> set[int]:
    return {storage_of(tensor) for tensor in example_tensors(node) if is_plain(tensor)}


def _is_buffer(node: Any) -> bool:
    if not isinstance(node, fx.Node) or node.op not in ("placeholder", "get_attr"):
        return False
    return is_plain(example(node)) and not example(node).requires_grad


def _counts(node: fx.Node) -> bool:
    """True for `counter.add_(1)`."""
    if (node.op, node.target) != ("call_method", "add_") or node.users or node.kwargs:
        return False
    counter, *steps = node.args
    if not _is_buffer(counter) or [type(step) for step in steps] != [int] or steps != [1]:
        return False
    return bool(example(node).dtype == torch.int64 and example(node).dim() == 0)


def _updating_norm(node: fx.Node) -> dict[str, Any] | None:
    """Its arguments by name, if it is a batch norm whose writes can wait."""
    if node.op != "call_function" or node.target is not F.batch_norm:
        return None
    bound = inspect.signature(F.batch_norm).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    buffers = given["running_mean"], given["running_var"]
    if given["training"] is not True or not all(map(_is_buffer, buffers)):
        return None
    x, momentum = example(given["input"]), fx.map_arg(given["momentum"], example)
    if not is_plain(x) or 0 in map(hint, x.shape) or isinstance(momentum, torch.Tensor):
        return None
    # Statistics that are stored in 16 bits would be too coarse to normalise with.
    wide = torch.promote_types(x.dtype, torch.float32)
    fits = all(example(b).dtype == wide and example(b).dim() == 1 for b in buffers)
    return given if fits and _storages(buffers[0]) != _storages(buffers[1]) else None


def _add(beside: fx.Node, target: Callable[..., Any] | str, *args: Any) -> Any:
    """A new node with its fake, or just the result if that is a fixed number."""
    fakes = fx.map_arg(args, example)
    function = getattr(torch.Tensor, target) if isinstance(target, str) else target
    value = function(*fakes)
    if isinstance(value, int | float):
        return value
    kind = "call_method" if isinstance(target, str) else "call_function"
    node = beside.graph.create_node(kind, target, args)
    node.meta.update(stack_trace=beside.meta.get("stack_trace"), example_value=value)
    return node


def _purify(node: fx.Node, given: dict[str, Any]) -> Deferred:
    x, fake = given["input"], example(given["input"])
    with node.graph.inserting_before(node), fake.fake_mode, torch.no_grad():
        count = _add(node, operator.floordiv, _add(node, "numel", x), _add(node, "size", x, 1))
        wide = _add(node, "float", x) if fake.dtype.itemsize < 4 else x
        both = _add(node, torch.var_mean, wide, (0, *range(2, fake.dim())))
        variance, mean = (_add(node, operator.getitem, both, n) for n in range(2))
        share = _add(node, operator.truediv, _add(node, operator.sub, count, 1), count)
        biased = _add(node, operator.mul, variance, share)
    statistics = {given["running_mean"]: mean, given["running_var"]: variance}
    deferred = Deferred(node, (node.args, node.kwargs), statistics)
    node.args = (x, mean, biased, given["weight"], given["bias"], False, 0.0, given["eps"])
    node.kwargs = {}
    return deferred
