"""Compiling a solution's kernels into their caches, with no launch and no GPU memory.

Triton compiles at a kernel's first call. Here that call is on fake tensors, so any number of
solutions can compile while another is timed.
"""

import contextlib
import copy
import sys
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from warpsmith.kernelbench import player, sources


def is_possible(code: str) -> bool:
    """An extension in C++ has been built by then, and nothing could keep it from launching."""
    return "cuLaunchKernel" in code if sources.has_cuda_source(code) else "triton" in code


def rehearse(
    problem: Any, model: torch.nn.Module, device: torch.device, dtype: torch.dtype
) -> None:
    """`model` is on the CPU. One that reads a value raises, and compiles the rest later."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    def fake(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        kind = dtype if value.is_floating_point() else value.dtype
        return torch.empty_strided(value.shape, value.stride(), dtype=kind, device=device)

    def stand_in(module: Any) -> Any:
        twin = copy.copy(module)
        for table in ("_parameters", "_buffers"):
            vars(twin)[table] = {name: fake(t) for name, t in vars(module)[table].items()}
        vars(twin)["_modules"] = {
            name: child if child is None else stand_in(child)
            for name, child in module._modules.items()
        }
        return twin

    with torch.device("meta"):
        inputs = player.listed(problem.get_inputs())
    with _no_launches(), FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        stand_in(model)(*map(fake, inputs))


@contextlib.contextmanager
def _no_launches() -> Iterator[None]:
    from triton.runtime import driver
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    run = JITFunction.run

    def compile_only(self: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = run(self, *args, **{**kwargs, "warmup": True})
        driver.active.launcher_cls(kernel.src, kernel.metadata)  # which may need a C compiler
        return kernel

    def compile_choices(self: Any, *args: Any, **kwargs: Any) -> None:
        """No choice is made, so that none is remembered as if it were measured."""
        self.nargs = dict(zip(self.arg_names, args))
        for config in self.prune_configs(kwargs):
            with contextlib.suppress(Exception):  # the autotuner passes over such a choice too
                self.fn.run(*args, **kwargs, **config.all_kwargs())

    with contextlib.ExitStack() as patches, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        patches.enter_context(mock.patch.object(JITFunction, "run", compile_only))
        patches.enter_context(mock.patch.object(Autotuner, "run", compile_choices))
        if cuda := sys.modules.get("cuda.bindings.driver"):
            patches.enter_context(mock.patch.object(cuda, "cuLaunchKernel", lambda *_: (0,)))
        yield
