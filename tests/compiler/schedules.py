"""Runs a program under schedules of the test's choosing, so that small inputs span many tiles."""

import contextlib
from unittest import mock

import torch

from warpsmith.compiler import generate
from warpsmith.compiler.backend import Backend, Options
from warpsmith.compiler.schedule import summaries
from warpsmith.compiler.schedule.space import Candidates, Schedule
from warpsmith.compiler.schedule.tiling import Shape, TorchTiling

ROLLED = Schedule(16, 16, 16, 16, descriptors=True, shape=Shape(whole=16))
SPLIT = Schedule(16, 16, 16, 16, shape=Shape(whole=16, splits=3))
ROUTES = {"torch": ("torch", ROLLED), "triton": ("triton", ROLLED), "split": ("triton", SPLIT)}
TWO_WAY = {
    "torch": ROUTES["torch"],
    "two-way": ("triton", ROLLED.reshaped(band=16)),
    "two-way split": ("triton", SPLIT.reshaped(band=16)),
}
REREAD = {
    "runs": ("triton", ROLLED.reshaped(run=4, reread=True, pin=True)),
    "ahead": ("triton", ROLLED.reshaped(reread=True, stages=3)),
}
EARLY = {"early": ("triton", Schedule(16, 16, 16, 16, shape=Shape(whole=16), early=True))}


@contextlib.contextmanager
def small_tiles(schedule):
    """Tiles of 16 in both emitters. A kernel with no loop to split is rolled."""

    def candidates(self, fused, may_split=True):
        return Candidates([schedule if may_split else ROLLED], ROLLED)

    with (
        mock.patch.object(generate.Generator, "candidates", candidates),
        mock.patch.object(generate, "CPU_TILE", 256),
        mock.patch.object(generate, "GPU_TILE", 256),
        mock.patch.object(generate, "SMALL_SCORES", 0),
        mock.patch.object(summaries, "PARTS", 4),
        mock.patch.object(TorchTiling, "LONGEST", 16),
    ):
        yield


def tiled(function, inputs, route):
    """The function compiled with small tiles for these inputs, and its kernels."""
    emitter, schedule = (ROUTES | TWO_WAY | REREAD | EARLY)[route]
    # Regions with equal options share their plans; the label keeps the routes apart.
    backend = Backend(Options(rest="aten", emitter=emitter, choices={"label": route}))
    fast = torch.compile(function, backend=backend, dynamic=False)
    with small_tiles(schedule), torch.no_grad():
        fast(*inputs)
    kernels = [kernel for region in backend.regions for kernel in region.kernels()]
    assert not backend.left
    assert not [kernel.fallback for kernel in kernels if kernel.fallback]
    return torch.no_grad()(fast), kernels
