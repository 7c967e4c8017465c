"""Prints a graph as the body of a Python function that calls PyTorch by its usual names."""

import builtins
import functools
import math
import operator
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.export.capture import Captured, Place
from warpsmith.compiler.frontend.fx_tools import operation_name
from warpsmith.compiler.region import Region

_NAMESPACES = "torch.nn.functional torch.linalg torch.special torch.fft torch._C._nn torch._C"
_FORBIDDEN = ("warpsmith", "torch._inductor", "torch._dynamo")
_LITERALS = (bool, int, str, type(None), type(...), torch.dtype, torch.layout, torch.memory_format)


@functools.cache
def _names() -> dict[int, str]:
    spaces: dict[str, Any] = {"": builtins, "operator.": operator, "math.": math, "torch.": torch}
    spaces |= {f"{name}.": operator.attrgetter(name[6:])(torch) for name in _NAMESPACES.split()}
    names: dict[int, str] = {}
    for prefix, space in spaces.items():
        for name, value in sorted(vars(space).items(), key=lambda item: item[0].startswith("_")):
            if callable(value):
                names.setdefault(id(value), prefix + name)
    return names


class Printer:
    """The function has `self`, `inputs` and `device`. `regions` names what runs each region."""

    def __init__(self, regions: Mapping[fx.Node, str]) -> None:
        self.regions = regions
        self.imports: dict[str, None] = {}
        self.names: dict[fx.Node, str] = {}
        self.outputs: list[Any] = []

    def lines(self, graph: fx.Graph, captured: Captured) -> Iterator[str]:
        last = {source: node for node in graph.nodes for source in node.all_input_nodes}
        placeholders = graph.find_nodes(op="placeholder")
        self.names = dict(zip(placeholders, captured.sources, strict=True))
        made = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        for count, node in enumerate(made):
            label = "fused" if isinstance(node.target, Region) else operation_name(node)
            self.names[node] = f"{re.sub('[^a-z0-9]', '', label.lower()) or 'value'}_{count}"
            yield f"{self.names[node]} = {self._call(node)}" if node.users else self._call(node)
            spent = [n for n in node.all_input_nodes if last[n] is node and n.op != "placeholder"]
            if spent:
                yield f"del {', '.join(self.names[n] for n in spent)}"
        self.outputs = list(graph.output_node().args[0])  # type: ignore[arg-type]
        if not captured.assigned:
            yield f"return {self.value(captured.result)}"
            return
        if odd := [path for path in captured.assigned if path.endswith(")")]:
            raise Unsupported(f"a call replaces {odd[0]}")
        # In one statement, so that each value is read before any attribute is replaced.
        values = map(self.value, [captured.result, *captured.assigned.values()])
        yield f"result, {', '.join(captured.assigned)} = {', '.join(values)}"
        yield "return result"

    def _call(self, node: fx.Node) -> str:
        # The model was traced on the CPU, which stands for whatever device it is called on.
        args = [
            "device" if node.target == "to" and x == "cpu" else self.value(x) for x in node.args
        ]
        for name, value in node.kwargs.items():
            args.append(f"{name}={'device' if name == 'device' and value else self.value(value)}")
        if node.target == "cpu":
            return f"{args[0]}.to(device)"
        if node.op == "call_method":
            return f"{args[0]}.{node.target}({', '.join(args[1:])})"
        if node.op != "call_function":
            raise Unsupported(f"{node.target} has no spelling outside its graph")
        if node.target is operator.getitem:
            return f"{args[0]}[{args[1]}]"
        if node in self.regions:
            return f"{self.regions[node]}({', '.join(['device', *args])})"
        return f"{self._function(node.target)}({', '.join(args)})"

    def _function(self, function: Any) -> str:
        if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            name = f"torch.ops.{function}"
            module = "torch" if name.startswith(("torch.ops.aten.", "torch.ops.prims.")) else ""
        elif name := _names().get(id(function), ""):
            module = name.partition(".")[0] if "." in name else "torch"
        else:
            module, own = getattr(function, "__module__", ""), getattr(function, "__name__", "")
            name = f"{module}.{own}"
            if getattr(sys.modules.get(module), own, None) is not function:
                module = ""
        if not module or module.startswith(_FORBIDDEN):
            raise Unsupported(f"it calls {name}, which a stand-alone file cannot import")
        self.imports[f"import {module}"] = None
        return name

    def value(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self.names[value]
        if isinstance(value, Place):
            return value.at if isinstance(value.at, str) else self.value(self.outputs[value.at])
        if isinstance(value, torch.device):
            return "device"
        if isinstance(value, float):
            return repr(value) if math.isfinite(value) else f'float("{value}")'
        if isinstance(value, _LITERALS):
            return repr(value)
        if isinstance(value, slice):
            return f"slice{self.value((value.start, value.stop, value.step))}"
        if isinstance(value, list):
            return f"[{', '.join(map(self.value, value))}]"
        if type(value) in (tuple, torch.Size):
            return f"({', '.join(map(self.value, value))}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            pairs = (f"{self.value(key)}: {self.value(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        raise Unsupported(f"a {type(value).__name__} cannot be written as Python")
