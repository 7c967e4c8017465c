"""Asking a model for its loss alone.

Logits that are returned have to be stored. Once they stay inside the compiled call, the last
layer can be fused with the loss.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from warpsmith.base.errors import InputError


class LossOnly(nn.Module):
    """Calls `model`, whose parameters it shares, and returns only the loss."""

    def __init__(self, model: nn.Module, loss: Callable[[Any], torch.Tensor] | None = None) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise InputError(f"loss_only takes a torch.nn.Module instance, got {model!r:.80}")
        if loss is not None and not callable(loss):
            raise InputError(f"loss must be a function of the model's result, got {loss!r:.80}")
        self.model, self.loss, self.training = model, loss, model.training
        # A cache would be filled and thrown away.
        takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        self.defaults = {"use_cache": False} if takes_cache else {}
        for part in model.modules():
            # This is what transformers falls back to, after a warning that breaks the graph.
            if vars(part).get("loss_type", "") is None and hasattr(type(part), "loss_function"):
                part.loss_type = "ForCausalLM"  # type: ignore[assignment]

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = self.model(*args, **{**self.defaults, **kwargs})
        if self.loss is not None:
            return self.loss(result)
        loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
        if not isinstance(loss, torch.Tensor):
            raise InputError(
                f"{type(self.model).__name__} returned no `loss`: pass labels=..., or give "
                "loss_only a function that computes the loss from the model's result"
            )
        return loss
