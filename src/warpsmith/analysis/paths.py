"""Which path of a training step an operation is on: forward, input gradient or weight gradient."""

import collections
import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from warpsmith.analysis import operands
from warpsmith.analysis.operations import NODE, REGION, Operation, Tree
from warpsmith.report.profile import Pass

INPUT: Pass = "input gradient"
WEIGHT: Pass = "weight gradient"


class Edge(NamedTuple):
    """One gradient that an autograd node makes."""

    to_weight: bool
    elements: int


Edges = Sequence[Edge | None]

# The operation that makes each of a node's gradients, and the order in which autograd makes them.
_PRODUCTS = {
    "AddmmBackward0": ("aten::mm", (1, 2)),
    "MmBackward0": ("aten::mm", (1, 0)),
    "BmmBackward0": ("aten::bmm", (1, 0)),
    "BaddbmmBackward0": ("aten::bmm", (1, 2)),
    "MulBackward0": ("aten::mul", (1, 0)),
}
# Without the graph, a matrix product's second operand is taken for the weight, as in `Linear`.
_USUAL: dict[str, Edges] = {
    "AddmmBackward0": (Edge(True, -1), Edge(False, -1), Edge(True, -1)),
    "MmBackward0": (Edge(False, -1), Edge(True, -1)),
}
_FUSED = ("CompiledFunctionBackward", "_DifferentiatedBackward")
_OF_WEIGHTS = ("torch::autograd::AccumulateGrad", "EmbeddingBackward", "EmbeddingBagBackward")
_TO_INPUT = re.compile(r"dgrad|bwd_?data|backward_?data|depthwise\dd\w*_backward_(?!w)", re.I)
_TO_WEIGHT = re.compile(
    r"wgrad|wrw|grad_weight|(bwd|backward)_?(weight|filter)|reduce_kernel", re.I
)


def assign(
    tree: Tree, operations: Sequence[Operation], edges_of: Callable[[int], Edges | None]
) -> list[Pass]:
    """`edges_of` knows the graph of a live program, by the row of a node."""
    paths: list[Pass] = ["optimizer" if it.in_optimizer else "forward" for it in operations]
    members = collections.defaultdict(list)
    for at, operation in enumerate(operations):
        if operation.node >= 0:
            members[operation.node].append(at)
    for node, places in members.items():
        inside = [operations[at] for at in places]
        name = tree.names[node].removeprefix(NODE)
        for at, path in zip(places, _of_node(tree, name, inside, edges_of(node))):
            paths[at] = path
    return paths


@functools.lru_cache(4096)
def of_kernel(name: str) -> Pass | None:
    return WEIGHT if _TO_WEIGHT.search(name) else INPUT if _TO_INPUT.search(name) else None


def input_share(kernels: Sequence[tuple[str, float]]) -> tuple[float | None, float]:
    """Of a convolution's backward kernels, by their names: the input gradient's share of the time
    of those that tell, and the share of all time that they have."""
    weight = sum(time for name, time in kernels if of_kernel(name) == WEIGHT)
    named = sum(time for name, time in kernels if of_kernel(name))
    if not 0 < weight < named:
        return None, 0.0
    return 1 - weight / named, named / sum(time for _, time in kernels)


def _of_node(tree: Tree, name: str, inside: list[Operation], edges: Edges | None) -> list[Pass]:
    if name.startswith(_FUSED) or any(it.name.startswith(REGION) for it in inside):
        return ["backward"] * len(inside)
    if edges is None and name.startswith(_OF_WEIGHTS):
        return [WEIGHT] * len(inside)
    known, edges = edges is not None, edges or _USUAL.get(name, ())
    kinds = {edge.to_weight for edge in edges if edge}
    if len(kinds) < 2:
        return [WEIGHT if True in kinds else INPUT] * len(inside)
    if "Rnn" in name:  # a library's whole layer, in one operation
        return ["backward"] * len(inside)
    product, order = _PRODUCTS.get(name, ("", ()))
    turns = [edge for at in order if at < len(edges) and (edge := edges[at])]
    if sum(it.name == product for it in inside) != len(turns):
        turns = []
    sizes = {edge.elements for edge in edges if edge and not edge.to_weight}
    paths: list[Pass] = []
    for operation in inside:
        if operation.name == product and turns:
            paths.append(WEIGHT if turns.pop(0).to_weight else INPUT)
        elif operation.name == product and not known:
            paths.append("backward")
        elif operation.name == "aten::sum":  # undoes the broadcast of a bias or a scale
            paths.append(WEIGHT)
        else:
            given = [it.elements for it in operands.tensors(tree.arguments(operation.row))]
            if operation.name == "aten::mm" and len(pair := tree.arguments(operation.row)) > 1:
                given = [pair[0].shape[0] * pair[1].shape[1]] if known else given
            of_weight = any(
                edge and edge.to_weight and edge.elements in given[:1] for edge in edges
            )
            paths.append(WEIGHT if of_weight and given[0] not in sizes else INPUT)
    return paths
