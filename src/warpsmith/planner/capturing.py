"""Puts each graph that Dynamo compiles behind a switch: launched as it is, or as a CUDA graph."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from warpsmith.compiler.frontend.fx_tools import example_tensors, operation_name, source_line
from warpsmith.planner.dynamo import GraphCompiler
from warpsmith.runtime.graphs import Graphed, Graphs

DEVICE_TYPE = "cuda"


class Switch:
    """Plans that differ only in how they launch share one compilation, and set `graphs` in turn."""

    def __init__(self) -> None:
        self.graphs: Graphs | None = None

    def around(self, compiler: GraphCompiler) -> GraphCompiler:
        def compile_graph(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            devices = {t.device for node in module.graph.nodes for t in example_tensors(node)}
            gpus = sorted((each for each in devices if each.type == DEVICE_TYPE), key=str)
            if not gpus:
                return compiler(module, inputs)
            slots = module.graph.find_nodes(op="placeholder")
            weights = [n for n, node in enumerate(slots) if _stays_in_place(node, inputs[n])]
            obstacle = _obstacle(module, gpus[0])  # before the compiler rewrites the graph
            return self._switched(compiler(module, inputs), gpus[0], weights, obstacle)

        return compile_graph

    def _switched(
        self, plain: Callable[..., Any], device: torch.device, weights: list[int], why: str | None
    ) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if (graphs := self.graphs) is None:
                return plain(*args)
            if why:
                graphs.reasons[why] = None
                return plain(*args)
            if (graphed := graphs.functions.get(plain)) is None:
                graphed = graphs.functions[plain] = Graphed(plain, device, weights, graphs)
            return graphed(*args)

        return call


def _stays_in_place(node: fx.Node, value: Any) -> bool:
    """Dynamo marks parameters, buffers, and what was given to `mark_static_address`."""
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(marked) or isinstance(value, torch.nn.Parameter)


def _plain_tensors(nodes: Iterable[fx.Node]) -> list[torch.Tensor]:
    return [x for node in nodes for x in example_tensors(node) if x.layout == torch.strided]


def _obstacle(module: fx.GraphModule, device: torch.device) -> str | None:
    """What the runtime's own trace would miss: Inductor runs CPU work without the dispatcher, and
    a tensor that is no argument may be written, moved or given a gradient unseen."""
    for name, _ in (*module.named_parameters(), *module.named_buffers()):
        return f"Dynamo holds {name} as a constant, as after mark_static_address(guard=True)"
    if importlib.import_module("torch._inductor.config").cpp_wrapper:
        return "Inductor's C++ wrapper hides what its kernels write"
    slots = module.graph.find_nodes(op="placeholder")
    given = {tensor.untyped_storage() for tensor in _plain_tensors(slots)}
    for node in module.graph.nodes:
        strided = operation_name(node).startswith("as_strided")
        if strided and any(
            x.untyped_storage() in given for x in _plain_tensors(node.all_input_nodes)
        ):
            return "as_strided may read beyond an argument, where a copy of it has nothing"
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            for tensor in example_tensors(node):
                if tensor.device != device and not (tensor.is_cpu and tensor.ndim == 0):
                    what = "an argument" if node.op == "placeholder" else operation_name(node)
                    where = f" ({line})" if (line := source_line(node)) else ""
                    return f"{what} is on {tensor.device}{where}"
    return None
