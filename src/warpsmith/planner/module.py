"""The module that `optimize` returns.

It is a second view of the user's model: an instance of a subclass that shares the model's
`__dict__`. Parameters, buffers, hooks, mode and attributes are therefore one and the same, every
method is inherited, and only `forward` and the hooks of `generate` differ. The model is untouched.
"""

import copy
import functools
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from warpsmith.base.errors import InputError
from warpsmith.measure import trees
from warpsmith.planner import generation, saved
from warpsmith.planner.plans import EAGER, Plan
from warpsmith.report.optimize import OptimizeReport


class Function(nn.Module):
    """A plain callable as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.training = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _Runner:
    """Runs one model by one plan; by plain PyTorch where a plan for inference lacks gradients."""

    def __init__(self, model: nn.Module, plan: Plan, report: OptimizeReport) -> None:
        self.model, self.plan, self.report = model, plan, report
        parts = (original(part) for part in model.modules())
        self.call = plan.caller(id(model), (getattr(part, "forward", part) for part in parts))
        self.parts: dict[nn.Module, nn.Module] = {}
        self.warn = plan.name != EAGER

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return function(*args, **kwargs)  # whoever traces this module sees the model
        if self.report.training or not torch.is_grad_enabled():
            return self.call(function, args, kwargs)
        if reason := self._needs_gradients(args, kwargs):
            if self.warn:
                self.warn = False
                warnings.warn(
                    f"{reason}, so this call runs in plain PyTorch: this plan is for inference. "
                    "Call it under torch.no_grad(), or optimize with training=True.",
                    stacklevel=5,
                )
            return function(*args, **kwargs)
        with torch.no_grad():
            return self.call(function, args, kwargs)

    def view_of(self, part: nn.Module) -> nn.Module:
        """A submodule that runs by the same plan when it is called alone."""
        if part not in self.parts:
            self.parts[part] = wrap(part, self.plan, self.report)
        return self.parts[part]

    def _needs_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if is_training(self.model):
            return "the model is in train mode"
        for value in (*args, *kwargs.values()):
            if value is not self.model and _requires_grad(value):
                return "an input requires grad"
        return None


def _requires_grad(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.requires_grad
    return any(tensor.requires_grad for tensor in trees.tensors(value, "").values())


def is_training(model: nn.Module) -> bool:
    """Whether a call in grad mode is taken to want the gradients of the parameters."""
    if isinstance(model, Function):
        owner = getattr(model.function, "__self__", None)
        return model.training or (isinstance(owner, nn.Module) and is_training(owner))
    return model.training and any(parameter.requires_grad for parameter in model.parameters())


_SHORT_NAMES = ("report", "save")


class _ShortName:
    """`NAME` for `warpsmith_NAME`, unless the model has a `NAME`, even one that it sets later.

    With no `__set__`, this yields to whatever is in the instance's `__dict__`.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, view: nn.Module | None, owner: type | None = None) -> Any:
        if view is None:
            return self
        try:
            return view.__getattr__(self.name)  # a parameter, a buffer or a submodule
        except AttributeError:
            return getattr(view, f"warpsmith_{self.name}")


class Optimized(nn.Module):
    """What the returned module adds to the model's own class."""

    _warpsmith: _Runner  # a slot, since `__dict__` is the model's
    report = _ShortName()
    save = _ShortName()

    @property
    def warpsmith_report(self) -> OptimizeReport:
        """The plans tried, their times and errors, and why each kernel exists."""
        return self._warpsmith.report

    def warpsmith_save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan, without weights, for `warpsmith.load`."""
        runner = self._warpsmith
        saved.write(path, original(self), runner.plan, runner.report)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        runner = self._warpsmith
        plan = Plan(runner.plan.name, choices=runner.plan.choices())
        return wrap(copy.deepcopy(runner.model, memo), plan, runner.report)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Compiled code cannot be pickled, so what is stored is the model.
        return copy.copy, (original(self),)


def original(program: Any) -> Any:
    """The model or function that the user passed."""
    if isinstance(program, Optimized):
        program = program._warpsmith.model
    return program.function if isinstance(program, Function) else program


def as_module(program: Any) -> nn.Module:
    program = original(program)
    if isinstance(program, type) or not callable(program):
        raise InputError(f"expected a torch.nn.Module instance or a function, got {program!r:.80}")
    if isinstance(program, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise InputError("TorchScript cannot be traced: pass the original model")
    if hasattr(program, "get_compiler_config"):
        raise InputError("this is the result of torch.compile: pass the original model")
    return program if isinstance(program, nn.Module) else Function(program)


def wrap(model: nn.Module, plan: Plan, report: OptimizeReport) -> Optimized:
    base = type(model)
    members: dict[str, Any] = {
        "__slots__": ("_warpsmith",),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "forward": _forward(model),
        **generation.overrides(base, plan),
    }
    members |= {
        name: inspect.getattr_static(base, name) for name in _SHORT_NAMES if name in dir(base)
    }
    # Libraries look models up by the name of their class, so it is kept.
    bases = (Optimized,) if base is nn.Module else (Optimized, base)
    view: Any = object.__new__(cast(Any, type(base))(base.__name__, bases, members))
    object.__setattr__(view, "__dict__", model.__dict__)
    object.__setattr__(view, "_warpsmith", _Runner(model, plan, report))
    return view


def warn_of_taken_names(view: Optimized) -> None:
    """Tell the caller of `optimize` or `load` where to find what the model's own names hide."""
    model = view._warpsmith.model
    if taken := [name for name in _SHORT_NAMES if name in dir(model) or hasattr(model, name)]:
        own = " and ".join(f"`{name}`" for name in taken)
        ours = " and ".join(f"`warpsmith_{name}`" for name in taken)
        warnings.warn(
            f"{type(model).__name__} has its own {own}, which the optimized module keeps. "
            f"For the plan, use {ours}.",
            stacklevel=3,
        )


def _forward(model: nn.Module) -> Any:
    """The subclass's `forward`, with the model's signature, which `generate` inspects."""
    base = type(model)
    if "forward" not in vars(model) and inspect.isfunction(inspect.getattr_static(base, "forward")):

        @functools.wraps(base.forward)
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            runner = getattr(self, "_warpsmith", None)
            if runner is None:  # a replica, which has weights of its own
                return base.forward(self, *args, **kwargs)
            return runner.run(base.forward, (runner.model, *args), kwargs)

        return method

    # Only a property takes precedence over a `forward` that was set on the instance.
    def bound(self: Any) -> Callable[..., Any]:
        runner = self._warpsmith

        def call(*args: Any, **kwargs: Any) -> Any:
            return runner.run(runner.model.forward, args, kwargs)

        return functools.wraps(runner.model.forward)(call)

    return property(bound)
