"""Lowers a whole Dynamo graph to definitions, node by node, leaving the graph runnable.

A definition is a promise to compute later, so it must not be read across a *barrier*: a node that
changes what it reads or a mode, or whose effects are unknown. After one, earlier values are inputs.
"""

import contextlib
import dataclasses
import logging
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import RestartAnalysis
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.utils import _pytree as pytree

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.derivative.inverse import scatters, with_known_places
from warpsmith.compiler.derivative.reverse import active_tensors
from warpsmith.compiler.frontend.aten_memory import Memory
from warpsmith.compiler.frontend.batch_statistics import defer_updates
from warpsmith.compiler.frontend.fx_tools import (
    SCALARS,
    example,
    example_tensors,
    hint,
    operation_name,
    replace_uses,
    size_node,
    source_line,
    traced_layout,
)
from warpsmith.compiler.frontend.rules import WrongShape
from warpsmith.compiler.frontend.seeding import Seeded, give_seed, rate_of
from warpsmith.compiler.frontend.symbols import Symbols
from warpsmith.compiler.frontend.tracing import Tracer, is_plain, storage_of
from warpsmith.compiler.ir.nodes import Tensor
from warpsmith.compiler.ir.program import Builder
from warpsmith.compiler.options import FAMILIES
from warpsmith.compiler.schedule.sizes import Sizes, order_of

log = logging.getLogger(__name__)
Autocast = tuple[tuple[str, torch.dtype], ...]
_QUERIES = {"size", "numel", "dim", "item", "getattr", "len", "stride", "sym_size", "is_contiguous"}


@dataclass
class Lowering:
    """What one node became."""

    value: Tensor | list[Tensor]
    epoch: int
    autocast: Autocast
    operations: list[str]
    base: fx.Node | None = None  # the node that it is a view of
    order: tuple[int, ...] = ()


def _autocast_state() -> Autocast:
    return tuple(
        (d, torch.get_autocast_dtype(d)) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)
    )


def _is_ordinary(node: fx.Node) -> bool:
    return is_plain(example(node)) or isinstance(example(node), SCALARS)


def _dense_order(fake: torch.Tensor) -> tuple[int, ...] | None:
    """The dimensions from outermost to innermost, or None if the tensor has gaps or overlaps."""
    shape, strides = traced_layout(fake)
    order, step = order_of(shape, strides), 1
    for dim in reversed(order):
        if shape[dim] > 1 and strides[dim] != step and 0 not in shape:
            return None
        step *= shape[dim]
    return order


class LoweredGraph:
    """`left` names the `FAMILIES` that are not to be read. CPU tensors stand for `gpu`'s."""

    def __init__(
        self, graph: fx.Graph, left: Collection[str] = FAMILIES, gpu: torch.device | None = None
    ) -> None:
        results = (t for n in graph.nodes if n.op.startswith("call_") for t in example_tensors(n))
        # A view of a parameter requires grad even where none is taken.
        trains = any(t.requires_grad and (t._base is None or t.grad_fn) for t in results)
        self.graph, self.left, self.gpu = graph, FAMILIES if trains else left, gpu
        self.builder, self.symbols = Builder(), Symbols()
        self.suppliers: dict[str, fx.Node] = {}  # the node that holds each size
        self.lowerings: dict[fx.Node, Lowering] = {}
        self.inputs: dict[Tensor, fx.Node] = {}
        self.homes: dict[Tensor, fx.Node] = {}  # definitions that are some node's fresh result
        self.positions: dict[fx.Node, int] = {}  # how many definitions come before each node
        self.failures: dict[fx.Node, str] = {}
        self.pure: set[fx.Node] = set()
        self.guards: list[fx.Node] = []  # copies that shield a tensor from an in-place operation
        self.seeded: list[Seeded] = []  # dropouts that a region may take
        self.deferred = [] if "statistics" in self.left else defer_updates(graph)
        self.epoch = 0
        self._as_input: dict[tuple[fx.Node, int], Tensor] = {}
        self.memory = Memory(graph)
        self._misled = False
        self._grad_enabled = torch.is_grad_enabled()
        self._fake_mode = detect_fake_mode(
            [t for node in graph.nodes for t in example_tensors(node)]
        )
        self._lower()

    def _lower(self) -> None:
        for node in self.graph.find_nodes(op="placeholder"):
            if name := self.symbols.supply(example(node)):
                self.suppliers[name] = node
        entered: dict[fx.Node, Any] = {}
        try:
            for node in list(self.graph.nodes):
                self.positions[node] = len(self.builder.definitions)
                if node.target in (_enter_autocast, _exit_autocast):
                    self._switch_autocast(node, entered)
                elif node.target is torch._C._set_grad_enabled:
                    self.epoch += self._grad_enabled != node.args[0]
                    self._grad_enabled = bool(node.args[0])
                elif node.op.startswith("call_"):
                    self._lower_call(node)
                self.memory.add(node)
        finally:
            for mode in reversed(entered.values()):
                _exit_autocast(mode)

    def _switch_autocast(self, node: fx.Node, entered: dict[fx.Node, Any]) -> None:
        before = _autocast_state()
        if node.target is _enter_autocast:
            entered[node] = _enter_autocast(*node.args)
        elif node.args[0] in entered:
            _exit_autocast(entered.pop(node.args[0]))  # type: ignore[arg-type]
        self.epoch += before != _autocast_state()

    def _lower_call(self, node: fx.Node) -> None:
        sources, name = node.all_input_nodes, operation_name(node)
        takes_tensors = any(map(example_tensors, sources))
        only_checks = example(node) is None and name.startswith(("_check", "_assert", "_log"))
        if self._misled:
            self._end_epoch(node, "PyTorch traced it after an operation whose shape it got wrong")
        elif not self.memory.is_current(node):
            self._end_epoch(node, "one of its tensors is reshaped in place later")
        elif isinstance(example(node), SCALARS) and (not takes_tensors or name in _QUERIES):
            self._lower_scalar(node)
        elif node.target is operator.getitem and isinstance(example(sources[0]), list | tuple):
            self._lower_item(node, sources[0])
        elif self._can_trace(node):
            (self._trace_dropout if self._drops(node) else self._trace)(node)
        elif node.target is operator.setitem and all(map(_is_ordinary, sources)):
            self._leave_write(node, sources[:1], "it assigns to part of a tensor")
        elif takes_tensors or not only_checks:
            self._end_epoch(node, "its effects are not known")

    def _end_epoch(self, node: fx.Node, why: str) -> None:
        self.failures[node] = why
        self.epoch += 1

    def _lower_scalar(self, node: fx.Node) -> None:
        """Compute sizes from the graph's inputs, so that asking for one keeps no tensor alive."""
        if operation_name(node) != "item":
            self.pure.add(node)
        value = example(node)
        if not isinstance(value, torch.SymInt | torch.Size):
            return
        with contextlib.suppress(Unsupported), self.graph.inserting_before(node):
            before = node.prev
            values = list(value) if isinstance(value, torch.Size) else [value]
            sizes = [size_node(self.graph, self.symbols.size(n), self.suppliers) for n in values]
            while (before := before.next) is not node:
                self.pure.add(before)
            for size, known in zip(sizes, values, strict=True):
                if isinstance(size, fx.Node):
                    size.meta.setdefault("example_value", known)
            if not isinstance(value, torch.Size):
                replace_uses(node, sizes[0])
                return
            shape = self.graph.call_function(torch.Size, (sizes,))
            shape.meta["example_value"] = value
            self.pure.add(shape)
            replace_uses(node, shape)

    def _lower_item(self, node: fx.Node, whole: fx.Node) -> None:
        self.pure.add(node)
        found, position = self.lowerings.get(whole), node.args[1]
        if found is None or found.epoch != self.epoch:
            return
        if isinstance(found.value, list) and isinstance(position, int):
            base = whole if found.base else None
            self._record(
                node, Lowering(found.value[position], self.epoch, found.autocast, [], base)
            )

    def _can_trace(self, node: fx.Node) -> bool:
        if node.op == "call_module" or isinstance(node.target, HigherOrderOperator):
            return False
        results = pytree.tree_leaves(example(node))
        operands = [example(source) for source in node.all_input_nodes]
        tensors = [*results, *(x for x in operands if not isinstance(x, SCALARS))]
        if not results or not all(map(is_plain, tensors)):
            return False
        try:
            for tensor in tensors:
                for size in tensor.shape:
                    self.symbols.size(size)
        except Unsupported:
            return False
        return True

    def tensor_of(self, node: fx.Node, epoch: int) -> Tensor:
        """The node's value as a node of that epoch sees it."""
        found = self.lowerings.get(node)
        if found and found.epoch == epoch and isinstance(found.value, Tensor):
            return found.value
        if (node, epoch) not in self._as_input:
            shape = tuple(map(self.symbols.size, example(node).shape))
            self._as_input[node, epoch] = Tensor(f"x{len(self.inputs)}", shape, example(node).dtype)
            self.inputs[self._as_input[node, epoch]] = node
        return self._as_input[node, epoch]

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        assert self._fake_mode is not None
        with torch.inference_mode(), self._fake_mode, enable_python_dispatcher():
            yield

    def _run(self, node: fx.Node, tracer: Tracer) -> tuple[Any, dict[fx.Node, torch.Tensor]]:
        """The node's result on fresh fakes, and those fakes."""
        with self._faking():
            fakes = {
                source: tracer.stand_in(example(source), self.tensor_of(source, self.epoch))
                for source in node.all_input_nodes
                if is_plain(example(source))
            }
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: fakes.get(n, example(n)))
            with tracer:
                if isinstance(node.target, str):
                    return getattr(args[0], node.target)(*args[1:], **kwargs), fakes
                return node.target(*args, **kwargs), fakes

    def _drops(self, node: fx.Node) -> bool:
        with contextlib.suppress(Unsupported):
            rate = self.symbols.convert(rate_of(node))
            return isinstance(rate, int | float) and rate > 0 and example(node).is_floating_point()
        return False

    def _trace_dropout(self, node: fx.Node) -> None:
        seeded = give_seed(node, _dense_order(example(node)) or range(example(node).dim()))
        self._trace(node)
        if node in self.lowerings:
            self.seeded.append(seeded)
            self.pure.remove(node)  # unless a region takes it, it draws even if nothing reads it
        else:
            seeded.undo()

    def _trace(self, node: fx.Node) -> None:
        tracer = Tracer(self.builder, self.symbols, self.left, self.gpu)
        self.builder.source = source_line(node)
        try:
            result, fakes = self._run(node, tracer)
        except RestartAnalysis:
            raise
        except Exception as error:  # the node still runs as it is; it only ends a region
            log.debug("cannot read %s", node.format_node(), exc_info=True)
            self._end_epoch(node, f"it could not be traced ({type(error).__name__})")
            return
        self._misled = isinstance(tracer.failure, WrongShape)
        if "dropout" in operation_name(node) and tracer.operations in ([], ["clone"]):
            self._bypass(node, next(iter(fakes)))
            return
        changed = [source for source, fake in fakes.items() if storage_of(fake) in tracer.written]
        try:
            value = self._value(node, tracer, result)
            self._note_gradients(node, tracer)
            if changed:
                self._shield(node, changed, result is fakes[changed[0]])
        except Unsupported as why:
            self._leave_write(node, changed, str(why))
            return
        base = None if changed else self.memory.base_of(node)
        self._record(node, Lowering(value, self.epoch, _autocast_state(), tracer.operations, base))

    def _bypass(self, node: fx.Node, source: fx.Node) -> None:
        """Dropout that is switched off returns its very input, though its fake is a copy."""
        self.memory.unite(node, source)
        node.replace_all_uses_with(source)
        self.pure.add(node)

    def _value(self, node: fx.Node, tracer: Tracer, result: Any) -> Tensor | list[Tensor]:
        if tracer.failure:
            raise tracer.failure
        expected = example_tensors(node)
        if len({t.device for n in (node, *node.all_input_nodes) for t in example_tensors(n)}) > 1:
            raise Unsupported("it involves two devices")
        tensors = [tracer.lowered(fake) for fake in pytree.tree_leaves(result)]
        wanted = [tracer.describe(fake) for fake in expected]
        if [(t.shape, t.dtype) for t in tensors] != [(t.shape, t.dtype) for t in wanted]:
            raise Unsupported("it reads differently alone than in its graph")
        return tensors[0] if isinstance(result, torch.Tensor) else tensors

    def _note_gradients(self, node: fx.Node, tracer: Tracer) -> None:
        """Mark what stops a gradient, and leave to PyTorch what scatters one."""
        if not any(t.requires_grad for n in node.all_input_nodes for t in example_tensors(n)):
            return
        definitions = self.builder.definitions
        own = self.builder.since(self.positions[node])
        # A fake also requires grad if a later write makes it, so that alone does not tell.
        stops = not self._grad_enabled or tracer.operations == ["detach"]
        if stops or not any(tensor.requires_grad for tensor in example_tensors(node)):
            definitions |= {d.tensor: dataclasses.replace(d, role="detached") for d in own}
            return
        if not any(at.reads for d in own for load in d.loads for at in load.args):
            return
        sizes = Sizes(self.symbols.examples)
        sources = (n for n in node.all_input_nodes if is_plain(example(n)))
        active = active_tensors(
            own, [self.tensor_of(n, self.epoch) for n in sources if example(n).requires_grad]
        )
        own = [with_known_places(definition, definitions) for definition in own]
        loads = ((d, load) for d in own for load in d.loads if load.value in active)
        if "embedding" in tracer.operations or any(scatters(*pair, sizes) for pair in loads):
            raise Unsupported("its gradient is a scatter")

    def _shield(self, node: fx.Node, changed: list[fx.Node], returns_it: bool) -> None:
        """Make a write to an unshared temporary work on a copy, so that it is pure."""
        target = changed[0]
        simple = len(changed) == 1 and returns_it and _dense_order(example(target)) is not None
        if not simple or self.memory.is_seen_after(target, node):
            raise Unsupported("it changes a tensor that others see")
        if example(target).requires_grad and not self._grad_enabled:
            raise Unsupported("it changes a tensor without autograd's knowledge")
        with self.graph.inserting_before(node):
            copy = self.graph.call_method("clone", (target,))
        copy.meta["example_value"] = example(target)
        self.lowerings[copy] = Lowering(self.tensor_of(target, self.epoch), self.epoch, (), [])
        self.pure.add(copy)
        # A region may come to read a view's base after the write, so a view keeps its copy.
        base = self.memory.base_of(target)
        if base is None or base in self.guards:
            self.guards.append(copy)
        self.memory.note_write(target, node)
        node.replace_input_with(target, copy)
        target.replace_all_uses_with(node, lambda user: self.memory.follows(user, node))
        self.memory.forget(target)

    def _leave_write(self, node: fx.Node, changed: list[fx.Node], why: str) -> None:
        """A node that stays in the graph is a barrier only if it changes what a definition reads.

        mask[:4] = 1; s + mask  ->  mask[:4] = 1; written = mask.to(mask.dtype); s + written
        """
        self.failures[node] = why
        for each in changed:
            self.memory.note_write(each, node)
        if len(changed) != 1 or self._is_exposed(target := changed[0], node):
            self.epoch += bool(changed)
            return
        # The very same tensor, under a name that has no definition.
        with self.graph.inserting_after(node):
            written = self.graph.call_method("to", (target, example(target).dtype))
        written.meta["example_value"] = example(target)
        self.positions[written] = len(self.builder.definitions)
        self.pure.add(written)
        target.replace_all_uses_with(written, lambda user: self.memory.follows(user, node))
        self.memory.forget(target)
        self.memory.add(written)

    def _is_exposed(self, target: fx.Node, write: fx.Node) -> bool:
        if not is_plain(example(target)) or self.memory.is_seen_after(target, write):
            return True
        users = (user for sharer in self.memory.sharers(target) for user in sharer.users)
        return any(u in self.lowerings and self.lowerings[u].epoch == self.epoch for u in users)

    def _record(self, node: fx.Node, lowering: Lowering) -> None:
        self.lowerings[node] = lowering
        self.pure.add(node)
        tensor = lowering.value
        if lowering.base or not isinstance(tensor, Tensor):
            return
        if tensor in self.homes or tensor not in self.builder.definitions:
            return
        order = _dense_order(example(node))
        if order is not None and hint(example(node).storage_offset()) == 0:
            lowering.value, lowering.order = self._without_inner_views(tensor, node), order
            self.homes[lowering.value] = node

    def _without_inner_views(self, tensor: Tensor, node: fx.Node) -> Tensor:
        """Only a node's result can be stored, so that is where its computation has to show."""
        definitions = self.builder.definitions
        is_item = node.target is operator.getitem and not self.lowerings[node].operations
        first = self.positions[node.all_input_nodes[0] if is_item else node]
        outer = definitions[tensor]
        body = outer.body
        if body.op != "load" or body.value not in definitions:
            return tensor
        if int(body.value.name[1:]) < first or any(at.reads for at in body.args):
            return tensor
        inner = definitions[body.value]
        merged = self.builder.define(
            tensor.shape, tensor.dtype, lambda *at: inner.at(outer.at(at).args)
        )
        definitions[merged] = dataclasses.replace(
            definitions[merged], role=outer.role or inner.role
        )
        return self._without_inner_views(merged, node)
