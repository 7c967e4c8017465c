"""Gives each dropout of a graph a seed, and takes it back from those that no region took.

    y = F.dropout(x, p)   ->   seed = torch.randint(...);  y = seeded_dropout(seed, order, x, p)

The draw is an ordinary node, so whatever seeds, replays or captures random numbers covers it.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from warpsmith.compiler.frontend.dropout import SEED_WORDS
from warpsmith.compiler.frontend.fx_tools import example

# After a seed and the result's order in memory, each of these takes what the original does.


def seeded_dropout(
    seed: torch.Tensor,
    order: Sequence[int],
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Any:
    result = torch.ops.warpsmith.seeded_dropout(seed, input, p, order)
    return input.copy_(result) if inplace else result


def seeded_dropout_(
    seed: torch.Tensor, order: Sequence[int], input: torch.Tensor, p: float, training: bool
) -> Any:
    return seeded_dropout(seed, order, input, p, inplace=True)


def seeded_attention(
    seed: torch.Tensor,
    order: Sequence[int],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    device, tensors = query.device.type, [query, key, value, attn_mask]
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        narrow = torch.get_autocast_dtype(device)
        tensors = [
            x.to(narrow) if x is not None and x.dtype not in (torch.bool, torch.float64) else x
            for x in tensors
        ]
    with torch._C._DisableAutocast():
        return torch.ops.warpsmith.seeded_attention(
            seed, *tensors, dropout_p, is_causal, scale, enable_gqa, order
        )


_SEEDED: dict[object, Callable[..., Any]] = {
    F.dropout: seeded_dropout,
    torch.dropout: seeded_dropout,
    torch.dropout_: seeded_dropout_,
    F.scaled_dot_product_attention: seeded_attention,
}


def rate_of(node: fx.Node) -> Any:
    """The chance that the node drops an element, perhaps symbolic. Zero for any other node."""
    if node.op != "call_function" or node.target not in _SEEDED:
        return 0
    args, kwargs = fx.map_arg((node.args, node.kwargs), example)
    try:
        bound = inspect.signature(_SEEDED[node.target]).bind(None, (), *args, **kwargs)
    except TypeError:  # a keyword that the seeded form lacks
        return 0
    bound.apply_defaults()
    given = bound.arguments
    return given.get("p", given.get("dropout_p")) if given.get("training", True) is True else 0


@dataclass
class Seeded:
    node: fx.Node
    original: Any

    def undo(self) -> None:
        node = self.node
        seed = node.all_input_nodes[0]
        node.target, node.args = self.original, node.args[2:]
        node.graph.erase_node(seed)


def give_seed(node: fx.Node, order: Sequence[int]) -> Seeded:
    result = example(node)
    options = {"dtype": torch.int32, "device": result.device}
    with node.graph.inserting_before(node):
        seed = node.graph.call_function(torch.randint, (-(2**31), 2**31 - 1, [SEED_WORDS]), options)
    # Its notes say, among other things, whether a checkpoint computes it again.
    seed.meta.update(node.meta)
    with result.fake_mode:
        seed.meta["example_value"] = torch.empty(SEED_WORDS, **options)
    seeded = Seeded(node, node.target)
    node.target, node.args = _SEEDED[node.target], (seed, tuple(order), *node.args)
    return seeded
