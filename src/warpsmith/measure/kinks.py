"""Operations whose derivative jumps, such as ReLU and max.

Where an operand lies within rounding of the jump, either side's gradient is right, and the two
differ by far more than rounding. Among a million activations, one does. Two more runs of the
truth, with such operands nudged one way and then the other, show how much is in doubt.
"""

from typing import Any

import torch

_KINKED = frozenset({
    "relu", "relu6", "leaky_relu", "prelu", "hardtanh", "hardswish", "hardsigmoid", "threshold",
    "clamp", "clip", "clamp_min", "clamp_max", "abs", "l1_loss", "gt", "ge", "lt", "le",
    "max", "min", "amax", "amin", "maximum", "minimum", "topk", "sort",
})  # fmt: skip
NUDGE = 2e-6  # of the operand's typical size: a few roundings of a sum in float32
_SAMPLE = 4096
_MASK = 9e3


def is_kinked(name: str, args: Any) -> bool:
    known = name.strip("_") in _KINKED or "max_pool" in name
    return known and bool(args) and isinstance(args[0], torch.Tensor) and args[0].requires_grad


def nudged(x: torch.Tensor, direction: int, in_place: bool) -> torch.Tensor:
    """The sign is a function of the value, so that exact ties and zeros stay as they are."""
    values = x.detach()
    sample = values.flatten()[:: max(values.numel() // _SAMPLE, 1) | 1]
    sample = sample[sample.abs() < _MASK]
    step = NUDGE * sample.square().mean().sqrt().item() if sample.numel() else 0.0
    if not step or x.is_complex():
        return x
    shift = (values * (1000 / step)).sin_().sign_().nan_to_num_(0.0).mul_(direction * step)
    return x.add_(shift) if in_place else x + shift
