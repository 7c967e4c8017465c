"""Whether a CUDA graph is being captured, which rules out anything that waits for the GPU."""

import torch

from warpsmith.base.errors import InputError


def is_capturing(device: torch.device | None) -> bool:
    """On that device, or else on the current GPU."""
    if not torch.cuda.is_initialized() or (device and device.type != "cuda"):
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def refuse_capture(what: str, device: torch.device | None) -> None:
    if is_capturing(device):
        raise InputError(f"{what} waits for the GPU, so it cannot be captured in a graph")
