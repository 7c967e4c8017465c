"""Compiling a solution's Triton kernels into their cache, with no launch and no GPU memory.

Triton compiles at a kernel's first call. Here that call is on fake tensors, so any number of
solutions can compile while another is timed. It spoils its process for anything else.
"""

import contextlib
from typing import Any

import torch

from warpsmith.kernelbench import player


def rehearse(
    problem: Any, model: torch.nn.Module, device: torch.device, dtype: torch.dtype
) -> None:
    """`model` is on the CPU. One that reads a value raises, and compiles the rest when judged."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        kind = dtype if tensor.is_floating_point() else tensor.dtype
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=kind, device=device)

    _never_launch()
    with torch.device("meta"):
        inputs = player.listed(problem.get_inputs())
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for module in model.modules():
            held: Any
            for held in (module._parameters, module._buffers):
                held.update({name: fake(t) for name, t in held.items() if t is not None})
        model(*(fake(value) if torch.is_tensor(value) else value for value in inputs))


def _never_launch() -> None:
    from triton.runtime import driver
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    run = JITFunction.run

    def compile_only(self: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = run(self, *args, **{**kwargs, "warmup": True})
        driver.active.launcher_cls(kernel.src, kernel.metadata)  # which may need a C compiler
        return kernel

    def compile_choice(self: Any, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        with contextlib.suppress(Exception):  # the autotuner passes over such a choice too
            self.fn.run(*args, **kwargs, **config.all_kwargs())
        return [1.0, 1.0, 1.0]

    JITFunction.run, Autotuner._bench = compile_only, compile_choice
    # These ties must not be kept on disk as if they were measured.
    Autotuner.check_disk_cache = lambda self, key, configs, tune: tune()
