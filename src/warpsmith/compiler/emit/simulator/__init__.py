"""Runs warp-specialised Hopper Gluon kernels on the CPU, and is strict about their asynchrony.

It checks values and synchronisation. Register layouts and resources are left to the compiler.
"""

from warpsmith.compiler.emit.simulator.hopper import Descriptor
from warpsmith.compiler.emit.simulator.launch import simulate
from warpsmith.compiler.emit.simulator.scheduler import SimulationError

__all__ = ["Descriptor", "SimulationError", "simulate"]
