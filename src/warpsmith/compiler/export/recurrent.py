"""Keeps recurrent layers whole in a graph. Traced as they are, they unroll for minutes."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _stand_in(name: str) -> Callable[..., Any]:
    def shapes(sequence: torch.Tensor, *rest: Any) -> Any:
        """The results' shapes and layouts, from the first step alone."""
        time = int(rest[-1])  # the last argument is `batch_first`
        first, *states = getattr(torch, name)(sequence.narrow(time, 0, 1), *rest)
        steps = first.new_empty(sequence.shape[time], *first.select(time, 0).shape)
        return steps.transpose(0, time), *states

    shapes.__name__ = name
    return torch.compiler.allow_in_graph(shapes)  # type: ignore[no-any-return,no-untyped-call]


# What stands in a captured graph for each of PyTorch's functions. It computes nothing of use.
REAL = {_stand_in(name): getattr(torch, name) for name in _NAMES}


@contextlib.contextmanager
def kept_whole() -> Iterator[None]:
    cells = {f"{name}_cell": getattr(torch, f"{name}_cell") for name in _NAMES}
    functions = types.SimpleNamespace(**cells, **{f.__name__: f for f in REAL})
    with (
        mock.patch("torch.nn.modules.rnn._VF", functions),
        torch._dynamo.config.patch(allow_rnn=True),
    ):
        yield
