"""Which nodes of a graph share memory, as the fakes that Dynamo left on them tell it."""

from collections import defaultdict

import torch
from torch import fx

from warpsmith.compiler.frontend.fx_tools import example_tensors, operation_name
from warpsmith.compiler.frontend.tracing import is_plain, storage_of

_RESHAPE_IN_PLACE = {
    "as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_", "swapdims_", "t_",
    "transpose_", "unsqueeze_", "detach_", "requires_grad_",
}  # fmt: skip


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [tensor for tensor in example_tensors(node) if is_plain(tensor)]


class Memory:
    """Nodes are added in the graph's order. Those inserted later count as coming first."""

    def __init__(self, graph: fx.Graph) -> None:
        self._order = {node: n for n, node in enumerate(graph.nodes)}
        self._sharers: dict[int, list[fx.Node]] = defaultdict(list)
        self._united: dict[int, int] = {}
        self._last_write: dict[int, fx.Node] = {}
        self._last_reshape = {
            id(tensor): node
            for node in graph.nodes
            if operation_name(node).partition(".")[0] in _RESHAPE_IN_PLACE
            for tensor in _tensors(node)
        }

    def _storages(self, node: fx.Node) -> set[int]:
        return {self._united.get(key, key) for key in map(storage_of, _tensors(node))}

    def add(self, node: fx.Node) -> None:
        for storage in self._storages(node):
            self._sharers[storage].append(node)

    def unite(self, node: fx.Node, source: fx.Node) -> None:
        """Note that two tensors are one, whatever their fakes say."""
        (own,), (shared,) = self._storages(node), self._storages(source)
        self._united[own] = shared

    def forget(self, node: fx.Node) -> None:
        """Note that no node so far which shares this one's memory is read again."""
        for storage in self._storages(node):
            del self._sharers[storage]

    def note_write(self, target: fx.Node, write: fx.Node) -> None:
        self._last_write |= dict.fromkeys(self._storages(target), write)

    def is_written_after(self, node: fx.Node, other: fx.Node) -> bool:
        writes = (self._last_write.get(storage) for storage in self._storages(node))
        return any(write and self.follows(write, other) for write in writes)

    def follows(self, node: fx.Node, other: fx.Node) -> bool:
        return self._order.get(node, 0) > self._order[other]

    def is_current(self, node: fx.Node) -> bool:
        """False if a fake that the node reads or makes shows a shape that it only gets later."""
        tensors = (tensor for n in (node, *node.all_input_nodes) for tensor in _tensors(n))
        reshapes = (self._last_reshape.get(id(tensor)) for tensor in tensors)
        return all(reshape is None or self.follows(node, reshape) for reshape in reshapes)

    def base_of(self, node: fx.Node) -> fx.Node | None:
        """The input whose memory the node's result shares."""
        own = self._storages(node)
        return next((n for n in node.all_input_nodes if own & self._storages(n)), None)

    def sharers(self, node: fx.Node) -> list[fx.Node]:
        return [other for storage in self._storages(node) for other in self._sharers[storage]]

    def is_seen_after(self, target: fx.Node, write: fx.Node) -> bool:
        """True if a write to `target` shows outside the graph, or later under another name."""
        sharers = self.sharers(target)
        if any(node.op in ("placeholder", "get_attr") for node in sharers):
            return True
        others = (node for node in sharers if node is not target)
        return any(self.follows(user, write) for node in others for user in node.users)
