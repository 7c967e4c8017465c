"""The ladder of depthwise convolution: its three paths, and a training step around the layer."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith.bench.ladders import sources
from warpsmith.bench.ladders.contest import Compile, Contender, Problem, Run, as_it_is
from warpsmith.bench.ladders.records import NAIVE, PATHS
from warpsmith.measure import devices

# Each rung's file, its threads in a block, and the channels that a block covers.
RUNGS = {
    NAIVE: ("depthwise_naive.cu", 256, 0),  # its threads are numbered by result instead
    "coalesced": ("depthwise_coalesced.cu", 256, 8),
    "shared-memory": ("depthwise_shared.cu", 256, 32),
    "warp-tiled": ("depthwise_warp_tiled.cu", 128, 128),
}
_SLICES_A_PROCESSOR = 6  # two waves of the warp-tiled rung's blocks
_MOST_ITEMS = 32  # in a slice: a longer sum in float32 would lose accuracy
_FEATURES = 4
_RATE = 1e-2


@dataclass(frozen=True)
class Shape:
    batch: int = 16384
    channels: int = 128
    length: int = 48
    width: int = 48

    @property
    def outputs(self) -> int:
        return self.length + 1 - self.width % 2

    def defines(self, rung: str) -> dict[str, int]:
        _, threads, group = RUNGS[rung]
        sizes = {"CHANNELS": self.channels, "LENGTH": self.length, "WIDTH": self.width}
        return {**sizes, "THREADS": threads, "GROUP": group}

    def __str__(self) -> str:
        return (
            f"batch {self.batch:,}, {self.channels} channels, length {self.length}, "
            f"width {self.width}, float32"
        )


def convolve(x: Tensor, w: Tensor) -> Tensor:
    return F.conv1d(x, w, padding=w.shape[-1] // 2, groups=x.shape[1])


class Layer:
    """One rung's kernels for one shape. Calling it is `convolve`, gradients included."""

    def __init__(self, rung: str, shape: Shape, device: torch.device) -> None:
        file, self.threads, self.group = RUNGS[rung]
        self.kernels, self.shape = sources.kernels(file, shape.defines(rung), device), shape
        filling = _SLICES_A_PROCESSOR * devices.describe(device).processors
        self.slices = min(max(filling, math.ceil(shape.batch / _MOST_ITEMS)), shape.batch)
        self.launched: set[str] = set()

    def __call__(self, x: Tensor, w: Tensor) -> Tensor:
        return _Convolution.apply(x, w, self)  # type: ignore[no-untyped-call]

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return self._launch("forward", x, w, self.shape.batch, self.shape.outputs)

    def input_gradient(self, dy: Tensor, w: Tensor) -> Tensor:
        return self._launch("input_gradient", dy, w, self.shape.batch, self.shape.length)

    def weight_gradient(self, x: Tensor, dy: Tensor) -> Tensor:
        return self._launch("weight_gradient", x, dy, self.slices, self.shape.width).sum(0)[:, None]

    def _launch(self, name: str, first: Tensor, second: Tensor, items: int, size: int) -> Tensor:
        out = first.new_empty(items, self.shape.channels, size)
        if name not in self.launched:  # this call is checked, and may get another rung's memory
            self.launched.add(name)
            out.fill_(torch.nan)
        if self.group:
            grid = math.ceil(self.shape.channels / self.group), self.slices
        elif name == "weight_gradient":
            grid = math.ceil(self.shape.channels * size / self.threads), self.slices
        else:
            grid = math.ceil(out.numel() / self.threads), 1
        operands = first.contiguous(), second.contiguous()
        self.kernels(name)(grid, self.threads, *operands, out, self.shape.batch)
        return out


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, layer: Layer) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, w)
        ctx.layer = layer
        return layer.forward(x, w)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, w), dy = ctx.saved_tensors, dy.contiguous()
        return ctx.layer.input_gradient(dy, w), ctx.layer.weight_gradient(x, dy), None


def _drawer(device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return lambda *sizes: torch.randn(sizes, generator=generator, device=device)


def path(name: str, shape: Shape, device: torch.device) -> Problem:
    """One of PATHS alone. PyTorch's gradients are timed without the forward pass."""
    draw, at = _drawer(device), PATHS.index(name)
    x = draw(shape.batch, shape.channels, shape.length)
    w = draw(shape.channels, 1, shape.width) / math.sqrt(shape.width)
    dy = draw(shape.batch, shape.channels, shape.outputs)
    result = ("y", "dx", "dw")[at]

    def rung(name: str) -> Run:
        layer = Layer(name, shape, device)
        kernel = (layer.forward, layer.input_gradient, layer.weight_gradient)[at]
        operands = ((x, w), (dy, w), (x, dy))[at]
        return lambda: {result: kernel(*operands)}

    def pytorch(compiled: Compile, dtype: torch.dtype = torch.float32) -> Run:
        function, leaves = compiled(convolve), [t.detach().to(dtype) for t in (x, w)]
        if name == "forward":
            return lambda: {result: function(*leaves)}
        leaf, seed = leaves[at - 1].requires_grad_(), dy.to(dtype)
        y = function(*leaves)
        return lambda: {result: torch.autograd.grad(y, leaf, seed, retain_graph=True)[0]}

    return Problem(
        f"Depthwise convolution, {name} ({shape})",
        [Contender(each, functools.partial(rung, each)) for each in RUNGS],
        pytorch,
        lambda: pytorch(as_it_is, torch.float64)(),
        bytes_moved=x.nbytes + w.nbytes + dy.nbytes,
    )


def step(shape: Shape, device: torch.device) -> Problem:
    """Forward, backward and SGD, with everything but the depthwise layer in eager PyTorch."""
    draw, channels = _drawer(device), shape.channels
    series, target = draw(shape.batch, _FEATURES, shape.length), draw(shape.batch, 1, shape.outputs)
    sizes = {
        "encoder": (channels, _FEATURES),
        "taps": (channels, 1, shape.width),
        "mixer": (channels, channels),
        "decoder": (1, channels),
    }
    start = [draw(*size) / math.sqrt(size[-1]) for size in sizes.values()]

    def train(layer: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype = torch.float32) -> Run:
        u, wanted = series.to(dtype), target.to(dtype)
        weights = [weight.detach().to(dtype).requires_grad_() for weight in start]

        def across_channels(weight: Tensor, x: Tensor) -> Tensor:
            return torch.bmm(weight.expand(len(x), -1, -1), x)

        def run() -> dict[str, Tensor]:
            encoder, taps, mixer, decoder = weights
            hidden = F.gelu(layer(across_channels(encoder, u), taps))
            hidden = F.gelu(across_channels(mixer, hidden))
            loss = F.mse_loss(across_channels(decoder, hidden), wanted)
            results = {}
            for name, weight, gradient in zip(sizes, weights, torch.autograd.grad(loss, weights)):
                results[f"the gradient of the {name}"] = gradient
                results[f"the updated {name}"] = weight.detach().add(gradient, alpha=-_RATE)
            return results

        return run

    def rung(name: str) -> Run:
        return train(Layer(name, shape, device))

    return Problem(
        f"A training step of a small model around that layer ({shape})",
        [Contender(name, functools.partial(rung, name)) for name in (NAIVE, "warp-tiled")],
        lambda compiled: train(compiled(convolve)),
        lambda: train(convolve, torch.float64)(),
        compiled=False,
    )
