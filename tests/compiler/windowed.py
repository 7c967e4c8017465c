"""Depthwise convolutions and their gradients written in the IR, beside PyTorch's own."""

import contextlib
import dataclasses
from unittest import mock

import torch
import torch.nn.functional as F

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Tensor
from warpsmith.compiler.ir.program import Builder
from warpsmith.compiler.ir.shapes import unflatten
from warpsmith.compiler.schedule.window_space import Sliding, WindowSpace


@dataclasses.dataclass(frozen=True)
class Layer:
    """With `causal`, the result is cut to the input's length and goes through SiLU."""

    shape: tuple
    width: int
    padding: int
    dtype: torch.dtype = torch.float32
    stride: int = 1
    dilation: int = 1
    bias: bool = False
    causal: bool = False
    channels_last: bool = False

    @property
    def rank(self):
        return len(self.shape) - 2

    @property
    def result(self):
        reach = self.dilation * (self.width - 1) + 1
        lengths = [(n + 2 * self.padding - reach) // self.stride + 1 for n in self.shape[2:]]
        return self.shape if self.causal else (*self.shape[:2], *lengths)

    @property
    def shapes(self):
        """Of the input, the weight, the bias if any, and the result's gradient."""
        weight = (self.shape[1], 1, *[self.width] * self.rank)
        return [self.shape, weight, *[self.shape[1:2]] * self.bias, self.result]

    def inputs(self, device="cpu"):
        tensors = [torch.randn(shape, device=device, dtype=self.dtype) for shape in self.shapes]
        for n in (0, -1) if self.channels_last else ():
            tensors[n] = tensors[n].movedim(1, -1).contiguous().movedim(-1, 1)
        return tensors

    def forward(self, x, w, b=None):
        convolve = F.conv1d if self.rank == 1 else F.conv2d
        y = convolve(x, w, b, self.stride, self.padding, self.dilation, x.shape[1])
        return F.silu(y[..., : x.shape[-1]]) if self.causal else y

    def backward(self, *tensors):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in tensors[:-1]]
            return torch.autograd.grad(self.forward(*leaves), leaves, tensors[-1])

    def program(self, backward):
        shapes = [tuple(map(build.const, shape)) for shape in self.shapes]
        x, w, *bias, dy = (Tensor(f"x{n}", shape, self.dtype) for n, shape in enumerate(shapes))
        builder, tap = Builder(), build.axis("tap", build.const(self.width**self.rank))
        taps = unflatten(tap, w.shape[2:])

        def signal(b, c, at, taps):
            places = [self._shifted(build.mul(i, self.stride), k, 1) for i, k in zip(at, taps)]
            inside = build.every(map(build.in_range, places, x.shape[2:]))
            return build.where(inside, build.load(x, [b, c, *places]), 0)

        def convolved(b, c, *at):
            term = build.mul(signal(b, c, at, taps), build.load(w, [c, build.ZERO, *taps]))
            return build.total(
                [build.reduce("sum", tap, term), *(build.load(t, [c]) for t in bias)], torch.float32
            )

        def sigmoid(at):
            coarse = self.dtype == torch.bfloat16
            power = build.apply("exp", build.apply("neg", build.load(y, at)), coarse=coarse)
            return build.div(1.0, build.add(power, 1), coarse=coarse)

        def through_silu(*at):
            slope = build.add(build.mul(build.load(y, at), build.sub(1.0, sigmoid(at))), 1)
            return build.product([build.load(dy, at), sigmoid(at), slope], torch.float32)

        def of_input(b, c, *at):
            places = [self._shifted(q, k, -1) for q, k in zip(at, taps)]
            tests = [build.apply("eq", build.apply("mod", p, self.stride), 0) for p in places]
            places = [build.apply("floordiv", p, self.stride) for p in places]
            tests += map(build.in_range, places, g.shape[2:])
            term = build.mul(build.load(g, [b, c, *places]), build.load(w, [c, build.ZERO, *taps]))
            return build.reduce("sum", tap, build.where(build.every(tests), term, 0))

        def summed(c, factor):
            extents = [g.shape[0], *g.shape[2:]]
            every = build.axis("every", build.product(extents))
            b, *at = unflatten(every, extents)
            return build.reduce("sum", every, build.mul(build.load(g, [b, c, *at]), factor(b, at)))

        y = builder.define(dy.shape, self.dtype, convolved)
        if not backward:
            inputs, outputs = [x, w, *bias], [y]
            if self.causal:
                silu = lambda *at: build.mul(build.load(y, at), sigmoid(at))  # noqa: E731
                outputs = [builder.define(dy.shape, self.dtype, silu)]
        else:
            g = builder.define(dy.shape, self.dtype, through_silu) if self.causal else dy
            bodies = [
                of_input,
                lambda c, _, *ks: summed(c, lambda b, at: signal(b, c, at, ks)),
                lambda c: summed(c, lambda *_: build.const(1.0)),
            ]
            inputs = [x, w, *bias, dy]
            outputs = [builder.define(t.shape, t.dtype, f) for t, f in zip(inputs[:-1], bodies)]
        order = (0, *range(2, len(self.shape)), 1) if self.channels_last else ()
        orders = (order, *[()] * (len(outputs) - 1))
        return dataclasses.replace(builder.program(inputs, outputs), orders=orders)

    def _shifted(self, at, tap, sign):
        return build.add(
            at, build.mul(build.sub(build.mul(tap, self.dilation), self.padding), sign)
        )


@contextlib.contextmanager
def forced(kept, walked, lanes, pieces=2):
    """One schedule for every nest, with these runs along its last kept and walked axes."""

    def fitted(runs, axes):
        return tuple([*runs[::-1], *[1] * len(axes)][: len(axes)][::-1])

    def candidates(space):
        runs = fitted(kept, space.nest.kept) + fitted(walked, space.nest.walked)
        return [Sliding(runs, lanes, threads=64, prefetch=True)]

    with (
        mock.patch.object(WindowSpace, "candidates", candidates),
        mock.patch.object(WindowSpace, "pieces", lambda *_: pieces),
    ):
        yield
