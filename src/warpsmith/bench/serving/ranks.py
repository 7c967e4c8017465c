"""The model split over two ranks, which meet in an all-reduce after every feed-forward layer.

The collectives are Gloo's, on the host. Two NCCL ranks on one GPU would spin in each other's time
slices, and their times would measure that.
"""

import datetime
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from warpsmith.analysis import cores
from warpsmith.base.errors import Unsupported
from warpsmith.bench.serving import engine
from warpsmith.bench.serving.records import Plan
from warpsmith.bench.worker import Link

_PATIENCE = datetime.timedelta(seconds=60)
_collectives: list[tuple[float, float]] = []


@dataclass
class Log:
    """What one rank saw."""

    steps: list[float] = field(default_factory=list)  # the seconds of each
    collectives: list[tuple[float, float]] = field(default_factory=list)  # entered, and left
    waiting_share: float | None = None


class _Half(nn.Module):
    """A linear layer with half of its outputs, or half of its inputs and then a sum over ranks."""

    def __init__(self, layer: Any, rank: int, total: Callable[..., torch.Tensor] | None) -> None:
        super().__init__()
        self.weight = _weight(layer).chunk(2, dim=1 if total else 0)[rank].contiguous()
        self.bias, self.total = layer.bias, total
        if layer.bias is not None:
            bias = layer.bias.detach()
            self.bias = nn.Parameter(bias / 2 if total else bias.chunk(2)[rank], False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = nn.functional.linear(x, self.weight, self.bias)
        return self.total(y) if self.total else y


def split(model: nn.Module, rank: int, total: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Keep this rank's half of each feed-forward layer's hidden units. Attention stays whole."""
    blocks = [block for name, block in model.named_modules() if name.endswith(".mlp")]
    if not blocks:
        raise Unsupported("the model has no layers named mlp to split")
    for block in blocks:
        layers = {name: it for name, it in block.named_children() if list(it.parameters())}
        shapes = [tuple(_weight(layer).shape) for layer in layers.values()]
        if len(shapes) < 2 or set(shapes[:-1]) != {shapes[-1][::-1]}:
            raise Unsupported(f"cannot split a feed-forward layer with weights of shapes {shapes}")
        for at, (name, layer) in enumerate(layers.items(), 1):
            setattr(block, name, _Half(layer, rank, total if at == len(layers) else None))


def _weight(layer: Any) -> torch.Tensor:
    """As outputs by inputs. GPT-2's Conv1D stores the transpose."""
    if isinstance(layer, nn.Linear):
        return layer.weight.detach()
    if type(layer).__name__ == "Conv1D":
        return layer.weight.detach().T
    raise Unsupported(f"cannot split a feed-forward layer that holds a {type(layer).__name__}")


def join(rank: int, store: str, plan: Plan, link: Link) -> str | None:
    """Returns why not, if the model cannot be split."""
    try:
        split(engine.model, rank, _total)
    except Unsupported as why:
        return str(why)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = dist.FileStore(store, 2)
    dist.init_process_group("gloo", store=meeting, rank=rank, world_size=2, timeout=_PATIENCE)
    for _ in range(2):
        engine.first_tokens(torch.zeros(1, plan.pair_window, dtype=torch.int64))
    return None


def run(plan: Plan, begin: float, link: Link) -> Log:
    """Prefill prompts back to back. Rank 0 broadcasts each, and a negative one ends the run."""
    log = Log()
    time.sleep(max(begin - time.monotonic(), 0))
    _collectives.clear()
    with cores.watch() as use:
        while True:
            began = time.monotonic()
            prompt = torch.randint(engine.model.config.vocab_size, (1, plan.pair_window))
            if log.steps and began > begin + plan.pair_seconds:
                prompt.fill_(-1)
            _timed(dist.broadcast, prompt, 0)
            if prompt[0, 0] < 0:
                break
            engine.first_tokens(prompt)
            log.steps.append(time.monotonic() - began)
    log.collectives, log.waiting_share = _collectives[:-1], use.waiting_share
    return log


def _total(part: torch.Tensor) -> torch.Tensor:
    on_host = part.float().cpu()
    _timed(dist.all_reduce, on_host)
    return on_host.to(part.device).to(part.dtype)


def _timed(collective: Callable[..., object], *args: object) -> None:
    entered = time.monotonic()
    collective(*args)
    _collectives.append((entered, time.monotonic()))
