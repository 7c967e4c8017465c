"""The table of emitters. A new one is a subclass of `Emitter` in it.

Each is asked before those after it, and falls back on them. The values of the `emitter` option come
from here, and a stand-alone file is written by the steps that an emitter makes.
"""

from warpsmith.compiler.generate import Emitter, Torch, Triton
from warpsmith.compiler.hopper_steps import Hopper
from warpsmith.compiler.window_steps import Cuda

EMITTERS: list[type[Emitter]] = [Cuda, Hopper, Triton, Torch]
