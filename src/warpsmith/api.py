"""The public functions."""

import importlib
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from warpsmith import frameworks
from warpsmith.base.errors import InputError
from warpsmith.measure.verify import verify

if TYPE_CHECKING:
    import torch

    from warpsmith.analysis.advice.rank import Devices, Paths
    from warpsmith.planner.module import Optimized
    from warpsmith.report.advice import AdviceReport
    from warpsmith.report.profile import ProfileReport
    from warpsmith.runtime.loops import Loop
    from warpsmith.runtime.resident.session import Resident

__all__ = [
    "advise",
    "kernel",
    "load",
    "loop_on_device",
    "loss_only",
    "optimize",
    "prefetch",
    "profile",
    "resident",
    "segment_reduce",
    "verify",
]

DEFAULT_BUDGET = 300.0


def optimize(
    model: Callable[..., Any],
    inputs: Sequence[Any] | Mapping[str, Any],
    *,
    budget: float = DEFAULT_BUDGET,
    progress: Callable[[str], None] | None = None,
    plans: Sequence[str] | None = None,
    training: bool = False,
) -> "Optimized":
    """Try several ways of running `model` and return the fastest that is verified.

    Args:
        model: a `torch.nn.Module` or a function. It is not altered. Or a Keras model, or an
            XGBoost model or its file: these have plans of their own.
        inputs: one example call, as a tuple of arguments or a dict of keyword arguments. For
            XGBoost, rows of features.
        budget: seconds for the search. A plan that is under way when they end is finished,
            and one other than eager is always tried.
        progress: receives a line of text at each step.
        plans: names among "eager", "warpsmith", "warpsmith+inductor" and "torch.compile", each
            alone or followed by "+graph" or "+streams". By default, what bounds the call decides.
        training: verify gradients too, time forward plus backward, and serve calls that need them.

    Returns:
        A module that shares the model's parameters and methods, with `report` and `save(path)`.
        Where the model has those names itself, use `warpsmith_report` and `warpsmith_save(path)`.

    Raises:
        InputError: an argument is wrong, or the model fails on the example.
        VerificationError: no plan was verified. The error's `report` says why.
    """
    from warpsmith.planner import module, search

    if not isinstance(training, bool):
        raise InputError(f"training must be True or False, got {training!r:.80}")
    if not isinstance(budget, numbers.Real) or not 0 < budget < math.inf:
        raise InputError(f"budget must be a positive, finite number of seconds, got {budget!r}")
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function that takes a string, got {progress!r}")
    budget, progress = float(budget), progress or (lambda _: None)
    if other := frameworks.of(model):
        return other.optimize(model, inputs, budget, progress, plans, training)
    fast = search.optimize(model, inputs, budget, progress, plans, training, plans is None)
    module.warn_of_taken_names(fast)
    return fast


def load(path: str | os.PathLike[str], model: Callable[..., Any]) -> "Optimized":
    """Apply a saved plan to `model`, with no search. Kernels are compiled by the first call."""
    from warpsmith.planner import module, saved

    if other := frameworks.of(model):
        return other.load(path, model)
    wrapped = module.as_module(model)
    fast = module.wrap(wrapped, *saved.read(path, module.original(wrapped)))
    module.warn_of_taken_names(fast)
    return fast


def profile(
    model: Callable[..., Any],
    inputs: Sequence[Any] | Mapping[str, Any] = (),
    *,
    training: bool = False,
    steps: int | None = None,
    save: str | os.PathLike[str] | None = None,
) -> "ProfileReport":
    """Run `model` several times and say why it is slow, without hardware counters.

    Args:
        model: a module, which runs without autograd unless `training`; or a function, which may
            hold a loop, a data loader, an optimizer or collectives. Its tensors, their gradients
            and the random state are left as they were.
        inputs: one call, as a tuple of arguments or a dict of keyword arguments.
        training: a step is a forward and a backward pass.
        steps: how many to record. By default a quarter of a second's worth, from 1 to 10, and 3
            in a process group.
        save: a .json or .json.gz file for the trace and what was counted, from which
            `warpsmith profile FILE` gives the same findings on any machine.

    Returns:
        A report to print, with `findings`, `operations`, `ceilings` and `to_json()`.

    Raises:
        InputError: an argument is wrong, or the model fails.
    """
    from warpsmith.analysis import live

    return (frameworks.of(model) or live).profile(model, inputs, training, steps, save)


def advise(
    model: Any,
    inputs: Any,
    *,
    training: bool = False,
    optimizer: "str | torch.optim.Optimizer | Callable[..., Any] | None" = "adamw",
    autocast: "torch.dtype | str | None" = None,
    by: str = "time",
    devices: "Devices" = (),
    catalogue: "Paths" = (),
    fused: bool = False,
    fusion: str = "auto",
) -> "AdviceReport":
    """Project whether one step of `model` fits each device, and its time, energy and cost.

    Nothing is computed and no GPU is needed.

    Args:
        model: a module or a function, on any device, "meta" too. It is neither copied nor changed.
            Or a Keras model. Or XGBoost's parameters or model, for advice on training it.
        inputs: one call, as a tuple of arguments or a dict of keyword arguments. For XGBoost, the
            data or its shape.
        training: a step is a forward pass, a backward pass and the optimiser's update.
        optimizer: a name such as "adamw", "sgd" or "none", an optimiser whose settings to use, or
            a function from parameters to one.
        autocast: bfloat16 or float16. By default that of the `torch.autocast` around this call.
        by: rank by "time", "energy" or "cost".
        devices: names from the catalogue. By default all of it.
        catalogue: CSV files of further devices, or of prices.
        fused: judge the devices by the fused program.
        fusion: "compiler" asks warpsmith's compiler for the fused figures, "estimate" applies its
            main rules, and "auto" asks the compiler unless the program is long.

    Returns:
        A report to print, with `plain`, `fused`, `devices` and `to_json()`.

    Raises:
        InputError: an argument is wrong, or the model fails on its inputs' shapes.
    """
    from warpsmith.analysis.advice import pytorch, rank
    from warpsmith.planner.module import original

    if isinstance(model, Mapping):
        other: Any = importlib.import_module("warpsmith.frameworks.xgboost")
    else:
        other = frameworks.of(model)
    if other and (autocast is not None or fusion != "auto"):
        raise InputError("autocast and fusion apply to PyTorch's models only")
    if other and not hasattr(other, "workload"):
        if by != "time" or fused:
            raise InputError("advice for XGBoost is about memory: it takes neither by nor fused")
        names = [devices] if isinstance(devices, str) else devices
        return other.advise(model, inputs, devices=names, catalogue=rank.paths(catalogue))  # type: ignore[no-any-return]
    chosen = rank.choose(by, devices, catalogue)
    if other:
        workload = other.workload(model, inputs, training, optimizer)
    else:
        workload = pytorch.workload(original(model), inputs, training, optimizer, autocast, fusion)
    return rank.advise(workload, by=by, devices=chosen, fused=fused)


def loss_only(
    model: "torch.nn.Module", loss: "Callable[[Any], torch.Tensor] | None" = None
) -> "torch.nn.Module":
    """A module that shares the model's parameters, takes its arguments and returns only its loss.

    The logits then need not be stored. By default the loss is the result's `loss`, as a Hugging
    Face model gives when it is passed labels; `loss` computes it from the result instead.
    """
    from warpsmith.programs.loss import LossOnly

    return LossOnly(model, loss)


def kernel(text: str) -> Any:
    """Compile index notation into a function of named tensors, PyTorch's or TensorFlow's."""
    from warpsmith.frameworks.kernels import Kernel

    return Kernel(text)


def loop_on_device(
    step: Callable[[Any], Any], *, until: "Callable[[Any], torch.Tensor]", max_steps: int
) -> "Loop":
    """A function of a state that runs `while not until(state): state = step(state)` on the GPU.

    Args:
        step: from a tree of tensors to the next one, with the same shapes and dtypes.
        until: from a state to one bool in a tensor.
        max_steps: the loop ends after this many steps, whatever `until` says.

    Returns:
        The loop. A call leaves its argument unchanged, and returns the last `state`, `steps` and
        `done` as tensors, and `host_reason`, which is None if the loop stayed on the GPU.
    """
    from warpsmith.runtime.loops import Loop

    return Loop(step, until, max_steps)


def prefetch(batches: Iterable[Any], device: "torch.device | str | None" = None) -> Iterator[Any]:
    """The batches with their tensors on `device`, each copied while the one before is in use.

    A batch is any nest of containers. `device` is by default the current GPU, or else the CPU.
    """
    from warpsmith.runtime.prefetch import prefetch

    return prefetch(batches, device)


def segment_reduce(
    data: "torch.Tensor",
    reduce: str,
    *,
    lengths: "torch.Tensor | None" = None,
    indices: None = None,
    offsets: "torch.Tensor | None" = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> "torch.Tensor":
    """`torch.segment_reduce` for lengths that vary widely, with no wait for the GPU.

    `reduce` is "sum", "mean", "max", "min" or "prod". On a GPU the values of `lengths` or `offsets`
    are checked there, so wrong ones fail a device-side assertion, as a wrong index does.
    """
    from warpsmith.runtime.segments import segment_reduce

    return segment_reduce(data, reduce, lengths, indices, offsets, axis, unsafe, initial)


def resident(
    device: "torch.device | str | None" = None, *, interceptor: str = "auto"
) -> "Resident":
    """A block in which small operations run in one kernel that stays on the GPU.

    Args:
        device: by default the current GPU, with its current stream. On "cpu" a host thread stands
            in for the GPU, to check a program and not to speed it up.
        interceptor: "native" is C++, built on first use; "python" needs no compiler and is slower
            than eager; "auto" is the first of those that works.

    Returns:
        A context manager that also has `operator`, `record`, `flush` and `stats`.
    """
    from warpsmith.runtime.resident.session import Resident

    return Resident(device, interceptor)
