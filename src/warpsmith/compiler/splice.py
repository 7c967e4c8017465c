"""Replaces the nodes of each claim by one call, and keeps a copy of them as its reference."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.claims import Claim, Claims
from warpsmith.compiler.frontend.fx_tools import example, example_tensors, size_node, traced_layout
from warpsmith.compiler.frontend.graph import LoweredGraph
from warpsmith.compiler.frontend.tracing import is_plain
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, find
from warpsmith.compiler.ir.program import Program, transform
from warpsmith.compiler.options import Options
from warpsmith.compiler.region import Region
from warpsmith.compiler.schedule.sizes import order_of


@dataclasses.dataclass
class _Call:
    region: Region
    claim: Claim
    inputs: dict[fx.Node, Tensor]
    sizes: list[fx.Node]
    wanted: dict[int, tuple[int, ...]]  # the inputs that need gradients, with their orders
    stopped: list[int]  # those that require grad, and that no gradient reaches in eager
    planned: dict[str, int]
    replaced: list[fx.Node]


def splice(
    graph: LoweredGraph, claims: Claims, options: Options, as_operators: bool
) -> list[Region]:
    # Every reference is copied before any node is replaced. Nodes compare by their graph's order.
    calls = []
    for claim in claims.claims:
        try:
            calls.append(_prepare(graph, claims, claim, options))
        except Unsupported as why:
            claims.declined |= {definition.tensor: str(why) for definition in claim.definitions}
    results: dict[fx.Node, fx.Node] = {}
    turned: dict[Tensor, fx.Node] = {}

    def changes(node: fx.Node, after: fx.Node) -> bool:
        # A `_foreach_` operation on fake tensors leaves their versions as they were.
        return graph.memory.is_written_after(node, after) or (
            not as_operators and _was_written(node)
        )

    for call in calls:
        homes = [graph.homes[tensor] for tensor in call.claim.outputs]
        with graph.graph.inserting_before(max(homes)):
            for node, tensor in call.inputs.items():
                dim = None if tensor in turned else _badly_placed(tensor, node, call.claim, claims)
                if dim is not None:
                    turned[tensor] = _outermost(node, dim)
            tensors = [turned.get(tensor, node) for node, tensor in call.inputs.items()]
            # Backward may read an input or a result where eager's would not.
            if call.wanted:
                tensors = [_copied(t, changes(t, max(homes))) for t in tensors]
            for n in call.stopped:
                tensors[n] = graph.graph.call_method("detach", (tensors[n],))
            if as_operators:
                target = call.region.as_operator(call.wanted, call.planned)
                made = graph.graph.call_function(target, (tensors, call.sizes))
            else:
                made = graph.graph.call_function(call.region, (*tensors, *call.sizes))
            for n, home in enumerate(homes):
                result = graph.graph.call_function(operator.getitem, (made, n))
                # Without Inductor, forward is run again if a result was written to.
                exposed = bool(call.wanted) and as_operators and changes(home, max(homes))
                results[home] = _copied(result, exposed)
                results[home].meta.update(home.meta)
    for home, result in results.items():
        for user in [user for user in home.users if user > result]:
            user.replace_input_with(home, result)
    taken = {node for call in calls for node in call.replaced}
    _settle_dropouts(graph, taken)
    _settle_norms(graph, taken)
    remove_dead(graph)
    _drop_guards(graph)
    return [call.region for call in calls]


def _settle_dropouts(graph: LoweredGraph, taken: set[fx.Node]) -> None:
    """One that a region took keeps its seed, as nodes outside may need the same mask."""
    for seeded in graph.seeded:
        if seeded.node in taken:
            graph.pure.add(seeded.node)
        else:
            seeded.undo()


def _settle_norms(graph: LoweredGraph, taken: set[fx.Node]) -> None:
    """A batch norm that no region took is better off as PyTorch's one operation."""
    for norm in graph.deferred:
        if norm.node.users and norm.node not in taken:
            norm.undo()
            graph.pure.discard(norm.node)


def _outermost(node: fx.Node, dim: int) -> fx.Node:
    """A copy with the same shape, and that dimension outermost in memory."""
    moved = node.graph.call_method("movedim", (node, dim, 0))
    return node.graph.call_method(
        "movedim", (node.graph.call_method("contiguous", (moved,)), 0, dim)
    )


def _was_written(node: fx.Node) -> bool:
    value = example(node)
    return value is not None and not value.is_inference() and bool(value._version)


def _copied(node: fx.Node, needed: bool) -> fx.Node:
    return node.graph.call_method("clone", (node,)) if needed else node


def _drop_guards(graph: LoweredGraph) -> None:
    """A write that no region took over needs no copy of a tensor that nothing else reads."""
    for copy in graph.guards:
        if copy.users and len((original := copy.all_input_nodes[0]).users) == 1:
            copy.replace_all_uses_with(original)
            graph.graph.erase_node(copy)


def remove_dead(graph: LoweredGraph) -> None:
    for node in reversed(graph.graph.nodes):
        if node in graph.pure and not node.users:
            graph.graph.erase_node(node)
            graph.lowerings.pop(node, None)


def _badly_placed(tensor: Tensor, node: fx.Node, claim: Claim, claims: Claims) -> int | None:
    """The innermost dimension of a matrix that a loop reads, if tiles would stride over it.

    A bias looked up for each pair of positions has its heads innermost. One copy with the heads
    outermost serves every layer.
    """
    uses = [
        use
        for stage in claim.stages
        for use in stage.reads.get(tensor, ())
        if use.scope and not use.as_operand
    ]
    strides = traced_layout(example(node))[1] if uses else []
    units = [
        dim
        for dim, stride in enumerate(strides)
        if stride == 1 and tensor.shape[dim] is not build.ONE
    ]
    if not units or not any(claims.traits[d.tensor].product for d in claim.definitions):
        return None
    use, dim = uses[0], units[0]
    rows = [
        claims.sizes(n)
        for at, n in zip(use.indices, tensor.shape, strict=True)
        if at.axes.isdisjoint(use.loops)
    ]
    strided = use.indices[dim].axes.isdisjoint(use.loops)
    return dim if strided and max(rows) > 4 * claims.sizes(tensor.shape[dim]) else None


def _prepare(graph: LoweredGraph, claims: Claims, claim: Claim, options: Options) -> _Call:
    homes = [graph.homes[tensor] for tensor in claim.outputs]
    epoch = graph.lowerings[homes[0]].epoch
    definitions = claim.definitions
    inside = {definition.tensor for definition in definitions}
    nodes, boundary = _replaced(graph, claims, homes, inside)
    inputs = {node: graph.tensor_of(node, epoch) for node in boundary if is_plain(example(node))}
    numbers = {
        node: graph.symbols.convert(example(node)) for node in boundary if node not in inputs
    }
    orders = tuple(graph.lowerings[home].order for home in homes)
    program = Program(tuple(inputs.values()), tuple(definitions), tuple(claim.outputs), orders)
    names = program.sizes()
    shaped = {
        n.value: (t, dim) for t in program.inputs for dim, n in enumerate(t.shape) if n.op == "size"
    }
    extra = [name for name in names if name not in shaped]
    reference = _reference(graph, nodes, inputs, numbers, shaped, extra, homes)
    # Standard names make the same layer of a model the same program.
    tensors = [*program.inputs, *(definition.tensor for definition in program.definitions)]
    program = transform(
        program,
        {build.size(name): build.size(f"n{n}") for n, name in enumerate(names)},
        {tensor: f"t{n}" for n, tensor in enumerate(tensors)},
    )
    region = Region(program, reference, claim.why, example(homes[0]).device, options)
    region.origins = [node.name for node in inputs]
    region.examples = [
        *(_like(example(node)) for node in inputs),
        *map(graph.symbols.examples.get, extra),
    ]
    region.attached = tuple(n for n, home in enumerate(homes) if example(home).requires_grad)
    reached = _reached_by_gradients(homes, nodes)
    wanted, stopped = {}, []
    for n, (node, like) in enumerate(zip(inputs, region.examples, strict=False)):
        if node in reached:
            wanted[n] = order_of(like.shape, like.stride())
        elif region.attached and example(node).requires_grad:
            stopped.append(n)
    planned = {f"n{n}": claims.sizes.values[name] for n, name in enumerate(names)}
    suppliers = [graph.suppliers[name] for name in extra]
    return _Call(region, claim, inputs, suppliers, wanted, stopped, planned, nodes)


def _reached_by_gradients(homes: Sequence[fx.Node], nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """A gradient of zeros is not none: optimisers act on it, and autograd follows it further."""

    def moving(candidates: Sequence[fx.Node]) -> set[fx.Node]:
        return {n for n in candidates if any(t.requires_grad for t in example_tensors(n))}

    reached = moving(homes)
    for node in reversed(nodes):
        if node in reached:
            reached |= moving(node.all_input_nodes)
    return reached


def _like(fake: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(*traced_layout(fake), dtype=fake.dtype, device="meta")


def _replaced(
    graph: LoweredGraph, claims: Claims, homes: Sequence[fx.Node], inside: set[Tensor]
) -> tuple[list[fx.Node], list[fx.Node]]:
    """The nodes that compute `homes`, in order, and the nodes outside that they read."""
    epoch = graph.lowerings[homes[0]].epoch
    nodes: set[fx.Node] = set()
    boundary: dict[fx.Node, None] = {}
    pending = list(homes)
    while pending:
        node = pending.pop()
        if node in nodes:
            continue
        lowering = graph.lowerings.get(node)
        value = lowering.value if lowering and lowering.epoch == epoch else None
        held = (
            isinstance(value, Tensor)
            and value in claims.stored
            and value not in inside
            and graph.homes[value] is node
        )
        if value is None or held:
            boundary[node] = None
        else:
            nodes.add(node)
            pending += reversed(node.all_input_nodes)
    return sorted(nodes), list(boundary)


def _reference(
    graph: LoweredGraph,
    nodes: Sequence[fx.Node],
    inputs: dict[fx.Node, Tensor],
    numbers: dict[fx.Node, Any],
    shaped: dict[str, tuple[Tensor, int]],
    extra: Sequence[str],
    homes: Sequence[fx.Node],
) -> fx.GraphModule:
    copy = fx.Graph()
    values: dict[fx.Node, Any] = {node: copy.placeholder(f"x{n}") for n, node in enumerate(inputs)}
    sizes = {name: copy.placeholder(f"n{n}") for n, name in enumerate(extra)}
    holders = {tensor: values[node] for node, tensor in inputs.items()}
    sizes |= {
        name: copy.call_method("size", (holders[tensor], dim))
        for name, (tensor, dim) in shaped.items()
    }

    def number(value: Any) -> Any:
        if isinstance(value, torch.Size):
            return tuple(number(graph.symbols.convert(size)) for size in value)
        if not isinstance(value, Expr):
            return value
        if not all(size.value in sizes for size in find([value], "size")):
            raise Unsupported("it depends on a size that it does not read")
        return size_node(copy, value, sizes)

    values |= {node: number(value) for node, value in numbers.items()}
    modes = [
        copy.call_function(_enter_autocast, (d, dtype, True, False))
        for d, dtype in graph.lowerings[homes[0]].autocast
    ]
    for n, node in enumerate(nodes):
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = copy.create_node(node.op, node.target, args, kwargs, name=f"v{n}")
    for mode in reversed(modes):
        copy.call_function(_exit_autocast, (mode,))
    copy.output(tuple(values[home] for home in homes))
    return fx.GraphModule(torch.nn.Module(), copy)
