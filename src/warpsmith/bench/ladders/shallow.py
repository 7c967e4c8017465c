"""The ladder of a shallow network: one epoch of training, always from the same start."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith.bench.ladders import sources
from warpsmith.bench.ladders.contest import Compile, Contender, Problem, Run
from warpsmith.bench.ladders.records import NAIVE

RUNGS = (NAIVE, "padded tiles", "pre-transposed", "fused")
_RESULT = "the trained network"
_RATE = 0.01
_ROWS, _WARP = 8, 32  # a block of threads
_MOST_THREADS = 16  # on the CPU: a step is too short to repay more
_MARGIN = 2e-5  # about a hundred roundings of a hidden unit's sum


@dataclass(frozen=True)
class Shape:
    inputs: int = 32
    hidden: int = 256
    batch: int = 256
    steps: int = 100

    @property
    def defines(self) -> dict[str, int]:
        return {"INPUTS": self.inputs, "HIDDEN": self.hidden, "BATCH": self.batch, "ROWS": _ROWS}

    def parts(self, parameters: Tensor) -> list[Tensor]:
        """Views of w1, b1, w2 and b2, laid out as in shallow.cuh."""
        sizes = [self.hidden * self.inputs, self.hidden, self.hidden, 1]
        w1, b1, w2, b2 = torch.split(parameters, sizes)
        return [w1.view(self.hidden, self.inputs), b1, w2.view(1, self.hidden), b2]

    def __str__(self) -> str:
        samples = self.batch * self.steps
        return f"{self.inputs}-{self.hidden}-1, batch {self.batch}, {samples:,} samples, float32"


def loss(weights: Sequence[Tensor], x: Tensor, target: Tensor) -> Tensor:
    w1, b1, w2, b2 = weights
    return F.mse_loss(F.linear(F.relu(F.linear(x, w1, b1)), w2, b2)[:, 0], target)


def _step(
    function: Callable[..., Tensor], weights: list[Tensor], x: Tensor, target: Tensor
) -> None:
    gradients = torch.autograd.grad(function(weights, x, target), weights)
    with torch.no_grad():
        torch._foreach_add_(weights, gradients, alpha=-_RATE)


def _whole_step(weights: list[Tensor], x: Tensor, target: Tensor) -> None:
    """The same as one graph, in which Inductor can fuse the update too."""
    for weight, gradient in zip(weights, torch.func.grad(loss)(weights, x, target)):
        # Not `add_(alpha=)`: Inductor folds that into a matrix product and drops the factor.
        weight -= _RATE * gradient


@dataclass(frozen=True)
class Data:
    shape: Shape
    start: Tensor  # the parameters before the epoch
    samples: Tensor  # by step
    targets: Tensor

    def to(self, device: torch.device) -> "Data":
        return Data(self.shape, *(t.to(device) for t in (self.start, self.samples, self.targets)))


def draw(shape: Shape) -> tuple[Data, Tensor]:
    """The data, and the parameters that training on it in float64 gives.

    ReLU's gradient jumps at zero, so there one rounding sends two right programs different ways.
    A sample that would bring a hidden unit that near to zero is drawn again.
    """
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    start = normal(shape.hidden * (shape.inputs + 2) + 1)
    for part, fan_in in zip(shape.parts(start), [shape.inputs] * 2 + [shape.hidden] * 2):
        part /= math.sqrt(fan_in)
    samples = normal(shape.steps, shape.batch, shape.inputs)
    targets, teacher = torch.empty(shape.steps, shape.batch), normal(shape.inputs)
    weights = [part.double().requires_grad_() for part in shape.parts(start)]
    for x, target in zip(samples, targets):
        while (near := F.linear(x.double(), *weights[:2]).abs().amin(1) < _MARGIN).any():
            x[near] = normal(int(near.sum()), shape.inputs)
        target.copy_(torch.sin(x @ teacher / math.sqrt(shape.inputs)))
        _step(loss, weights, x.double(), target.double())
    return Data(shape, start, samples, targets), _joined(weights)


def _joined(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat([weight.detach().flatten() for weight in weights])


def on_cpu(data: Data, threads: int | None) -> Run:
    """Serial code, or OpenMP with this many threads."""
    flag = "-fopenmp" if threads else "-fopenmp-simd"
    epoch = sources.library(sources.FOLDER / "shallow.cpp", data.shape.defines, flag).epoch
    epoch.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int, ctypes.c_float, ctypes.c_int]
    epoch.restype = None

    def run() -> dict[str, Tensor]:
        parameters = data.start.clone()
        pointers = (tensor.data_ptr() for tensor in (parameters, data.samples, data.targets))
        epoch(*pointers, data.shape.steps, _RATE, threads or 1)
        return {_RESULT: parameters}

    return run


class Network:
    """One CUDA rung's kernels and buffers. Calling it trains for an epoch."""

    def __init__(self, rung: str, data: Data) -> None:
        self.rung, self.data, shape = rung, data, data.shape
        self.kernels = sources.kernels("shallow.cu", shape.defines, data.start.device)

        def blank(*sizes: int) -> Tensor:
            return data.start.new_full(sizes, torch.nan)

        self.parameters, self.gradients = blank(len(data.start)), blank(len(data.start))
        self.h, self.dz = blank(shape.batch, shape.hidden), blank(shape.batch, shape.hidden)
        self.e = blank(shape.batch)
        self.transposed = blank(shape.inputs, shape.hidden) if rung in RUNGS[2:] else None

    def __call__(self) -> dict[str, Tensor]:
        self.parameters.copy_(self.data.start)
        if self.transposed is not None:
            self.transposed.copy_(self.data.shape.parts(self.parameters)[0].T)
        for x, target in zip(self.data.samples, self.data.targets):
            self._forward(x, target)
            self._backward(x)
        return {_RESULT: self.parameters}

    def _forward(self, x: Tensor, target: Tensor) -> None:
        shape, p, h = self.data.shape, self.parameters, self.h
        units = shape.batch, shape.hidden
        if self.rung == "fused":
            self._launch("forward_fused", units, x, self.transposed, p, h)
        else:
            if self.transposed is not None:
                self._launch("forward_transposed", units, x, self.transposed, h)
            else:
                product = "forward_naive" if self.rung == NAIVE else "forward_padded"
                self._launch(product, units, x, p, h)
            self._launch("bias_relu", units, p, h)
        self._launch("output_error", (shape.batch, 1), h, p, target, self.e)

    def _backward(self, x: Tensor) -> None:
        shape, p, gradients = self.data.shape, self.parameters, self.gradients
        known, weights = (self.h, self.e, p), (shape.hidden, shape.inputs)
        if self.rung == "fused":
            self._launch("backward_fused", weights, *known, x, gradients)
        else:
            self._launch("hidden_gradient", (shape.batch, shape.hidden), *known, self.dz)
            product = "backward_naive" if self.rung == NAIVE else "backward_padded"
            self._launch(product, weights, self.dz, x, gradients)
        self._launch("vector_gradients", (1, shape.hidden), *known, gradients)
        self._launch("update", (1, math.ceil(len(p) / _ROWS)), p, gradients, _RATE, self.transposed)

    def _launch(self, name: str, extent: tuple[int, int], *arguments: object) -> None:
        """With enough blocks to cover this many rows and columns."""
        grid = math.ceil(extent[1] / _WARP), math.ceil(extent[0] / _ROWS)
        self.kernels(name)(grid, (_WARP, _ROWS), *arguments)


def _in_pytorch(data: Data, step: Callable[..., None], requires_grad: bool) -> Run:
    start = data.shape.parts(data.start)

    def run() -> dict[str, Tensor]:
        weights = [part.clone().requires_grad_(requires_grad) for part in start]
        for x, target in zip(data.samples, data.targets):
            step(weights, x, target)
        return {_RESULT: _joined(weights)}

    return run


def epoch(shape: Shape, device: torch.device) -> Problem:
    host, truth = draw(shape)
    data, threads = host.to(device), min(torch.get_num_threads(), _MOST_THREADS)

    def pytorch(compiled: Compile) -> Run:
        return _in_pytorch(data, functools.partial(_step, compiled(loss)), requires_grad=True)

    return Problem(
        f"A shallow network, one epoch of training ({shape})",
        [
            Contender("serial", lambda: on_cpu(host, None), True, "on the CPU"),
            Contender("OpenMP", lambda: on_cpu(host, threads), True, f"CPU threads: {threads}"),
            *(Contender(rung, functools.partial(Network, rung, data)) for rung in RUNGS),
        ],
        pytorch,
        lambda: {_RESULT: truth.to(device)},
        for_inductor=lambda compiled: _in_pytorch(data, compiled(_whole_step), requires_grad=False),
        replayed=True,
    )
