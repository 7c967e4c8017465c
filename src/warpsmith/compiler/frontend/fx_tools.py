"""Small things about Dynamo's graphs."""

import contextlib
import logging
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint, noop_context_fn

from warpsmith.compiler.ir.nodes import Expr

SCALARS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)
_PACKAGE = PurePath(__file__).parents[2]
_SIZE_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "floordiv": operator.floordiv,
    "mod": operator.mod, "maximum": torch.sym_max, "minimum": torch.sym_min,
    "cast": torch.sym_float, "div": operator.truediv, "pow": operator.pow, "sqrt": math.sqrt,
}  # fmt: skip
_SUBTRACTIONS: dict[object, Any] = {
    "add": "sub",
    "add_": "sub_",
    torch.add: torch.sub,
    torch.ops.aten.add: torch.ops.aten.sub,
    torch.ops.aten.add.Tensor: torch.ops.aten.sub.Tensor,
    torch.ops.aten.add_.Tensor: torch.ops.aten.sub_.Tensor,
}


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def example_tensors(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(example(node)) if isinstance(leaf, torch.Tensor)]


def hint(size: int | torch.SymInt) -> int:
    """A size's value in the traced call. Unlike `int`, this adds no guard."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def traced_layout(fake: torch.Tensor) -> tuple[list[int], list[int]]:
    """Its shape and strides in the traced call."""
    return [*map(hint, fake.shape)], [*map(hint, fake.stride())]


def operation_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def source_line(node: fx.Node) -> str:
    """The innermost line that is the user's, as `file.py:12`. Empty if there is none."""
    frames = re.findall(r'File "([^"\n]*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [f"{PurePath(file).name}:{line}" for file, line in frames if _is_users(PurePath(file))]
    return own[-1] if own else ""


def _is_users(file: PurePath) -> bool:
    """Libraries of models and the built-in examples count as the user's."""
    if file.is_relative_to(_PACKAGE):
        return file.is_relative_to(_PACKAGE / "programs")
    return not file.is_relative_to(PurePath(torch.__file__).parent)


def replace_uses(node: fx.Node, value: Any) -> None:
    """`replace_all_uses_with` for a value that may be a plain number."""
    for user in list(node.users):
        arguments = user.args, user.kwargs
        user.args, user.kwargs = fx.map_arg(arguments, lambda n: value if n is node else n)


def checkpointed(module: fx.GraphModule) -> list[fx.GraphModule]:
    """The bodies of its activation checkpoints."""
    calls = module.graph.find_nodes(op="call_function", target=tag_activation_checkpoint)
    bodies = (module.get_submodule(call.args[0].target) for call in calls)
    return list(dict.fromkeys(bodies))  # type: ignore[arg-type]


def restore_checkpoints(module: fx.GraphModule) -> None:
    """Turn Dynamo's checkpoints back into eager's, for a graph that will run as it is.

    They count on a later compiler to replay random numbers, so backward would draw new ones.
    """
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
                node.target, node.kwargs = _checkpoint, {}
            part.recompile()


def _checkpoint(body: fx.GraphModule, *args: Any) -> Any:
    contexts = body.meta.get("_checkpoint_context_fn", noop_context_fn)
    return checkpoint(body, *args, use_reentrant=False, context_fn=contexts)


def subtract_scaled_terms(module: fx.GraphModule) -> None:
    """`add(a, b, alpha=s)` becomes `sub(a, b, alpha=-s)`, which has the same bits.

    Inductor folds an addition into the matrix product before it, and drops the factor.
    """
    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        for node in list(part.graph.nodes):
            alpha, result = node.kwargs.get("alpha"), example(node)
            if alpha is None or node.target not in _SUBTRACTIONS:
                continue
            if isinstance(result, torch.Tensor) and result.dtype.is_signed:
                with part.graph.inserting_before(node):
                    negated = part.graph.call_function(operator.neg, (alpha,))
                node.target = _SUBTRACTIONS[node.target]
                node.update_kwarg("alpha", negated)
        part.recompile()


def is_whole_program(module: fx.GraphModule) -> bool:
    """True if the graph runs to the end of the function that `compile_afresh` was given."""
    reason = getattr(module, "compile_subgraph_reason", None)
    frame = InstructionTranslator.current_tx().f_code
    return reason is not None and not reason.graph_break and frame.co_name == "whole_program"


@contextlib.contextmanager
def errors_not_logged() -> Iterator[None]:
    """Fake tensors log the traceback of each error that they also raise."""

    def is_plain(record: logging.LogRecord) -> bool:
        return not record.exc_info

    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addFilter(is_plain)
    try:
        yield
    finally:
        logger.removeFilter(is_plain)


def compile_afresh(
    function: Callable[..., Any], backend: Callable[..., Any], fullgraph: bool = False
) -> Callable[..., Any]:
    """`torch.compile` at fixed sizes, with a cache of its own."""

    def whole_program(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    whole_program.__code__ = whole_program.__code__.replace()
    return torch.compile(whole_program, backend=backend, dynamic=False, fullgraph=fullgraph)


def size_node(graph: fx.Graph, expr: Expr, suppliers: Mapping[str, fx.Node]) -> Any:
    """Nodes that compute a size from the graph's inputs, at the graph's insertion point."""
    if expr.op in ("const", "size"):
        return expr.value if expr.op == "const" else suppliers[expr.value]
    return graph.call_function(
        _SIZE_OPERATIONS[expr.op], tuple(size_node(graph, a, suppliers) for a in expr.args)
    )


def size_value(expr: Expr, sizes: Mapping[str, Any]) -> Any:
    """The same for numbers, which may be symbolic."""
    if expr.op in ("const", "size"):
        return expr.value if expr.op == "const" else sizes[expr.value]
    return _SIZE_OPERATIONS[expr.op](*(size_value(arg, sizes) for arg in expr.args))
