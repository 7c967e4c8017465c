"""Runs one step of a PyTorch program on hollow tensors, and gives its tape."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn, optim

from warpsmith.analysis.advice import as_cuda, bystanders, regions
from warpsmith.analysis.advice.autocast import Autocast
from warpsmith.analysis.advice.demand import Step
from warpsmith.analysis.advice.shells import Shells
from warpsmith.analysis.advice.tape import Recorder, Tape
from warpsmith.base.errors import InputError
from warpsmith.measure import state, timing, trees
from warpsmith.programs import hollow
from warpsmith.programs.request import one_line

MakeOptimizer = Callable[[list[Any]], optim.Optimizer]
OPTIMIZERS: dict[str, MakeOptimizer | None] = {
    "none": None,
    "sgd": optim.SGD,
    "momentum": functools.partial(optim.SGD, momentum=0.9),
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "fused_adamw": functools.partial(optim.AdamW, fused=True),
    "rmsprop": optim.RMSprop,
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
}


@dataclass(frozen=True)
class Mode:
    training: bool = False
    optimizer: MakeOptimizer | None = None
    autocast: torch.dtype | None = None
    like: optim.Optimizer | None = None  # the user's own, whose groups `optimizer` is given


@dataclass
class Traced:
    tape: Tape
    guessed: bool
    autocast: bool
    uncounted: set[str]


def trace(model: Callable[..., Any], inputs: Any, shells: Shells, mode: Mode) -> Traced:
    """`model` and `inputs` come from `shells`, and are spent afterwards.

    A training step is forward, backward and the optimiser's update, with its state there already.
    """
    recorder, autocast = Recorder(), Autocast()
    redirect, modules = hollow.Redirect(shells.twin), []
    given = list(trees.tensors(inputs, "").values())
    recorder.mark(shells.twins, "weights")
    recorder.mark(given, "inputs")
    with _undisturbed(shells), as_cuda.choices(), autocast.installed(), regions.counted(recorder):
        counter = nn.modules.module.register_module_forward_pre_hook(
            lambda *_: modules.append(threading.get_ident())
        )
        with recorder, counter, torch.set_grad_enabled(mode.training):
            casts = torch.autocast("cpu", mode.autocast) if mode.autocast else None
            with redirect, casts or contextlib.nullcontext():
                result = trees.call(model, inputs)
            torch.clear_autocast_cache()  # the caller's own block would keep it
            calls = redirect.calls
            if mode.training:
                result = list(trees.tensors(loss_of(result), "").values())
                _backward(result, recorder, redirect)
                weights = [it for it in shells.twins if not any(it is x for x in given)]
                recorder.mark((it.grad for it in shells.twins if it.grad is not None), "gradients")
                trained = [it for it in weights if it.grad is not None]
                result += [_update(trained, mode, shells, recorder)]
        tape = recorder.finish()  # while the results and the optimiser's state are still held
    for style, count in (("module", modules.count(threading.get_ident())), ("call", calls)):
        tape.host.append(Step(style, "other", "", 0, 0, 0, count, style))
    return Traced(tape, recorder.guessed, autocast.used, recorder.uncounted)


def loss_of(result: Any) -> Any:
    """Where backward starts: at the result's `loss` if it has one, and else at all its tensors."""
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    return result if loss is None else loss


@contextlib.contextmanager
def _undisturbed(shells: Shells) -> Iterator[None]:
    """The same draws each time, and the user's own objects, generators and modes as they were."""
    casting = torch.is_autocast_enabled("cpu")
    with (
        bystanders.restored(bystanders.reached(shells.shared)),
        state.random_state_kept(),
        torch.inference_mode(False),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(action="ignore"),
        timing.no_collection(),
    ):
        state.seed_all(0)
        torch.set_autocast_enabled("cpu", False)
        try:
            yield
        finally:
            torch.set_autocast_enabled("cpu", casting)


def _backward(found: Sequence[torch.Tensor], recorder: Recorder, redirect: hollow.Redirect) -> None:
    if not (wanted := tuple(it for it in found if it.requires_grad)):
        raise InputError("there is nothing to train: no result of the program requires grad")
    recorder.phase = "backward"
    seeds = tuple(map(torch.ones_like, wanted))
    # `backward()` would switch `redirect` off, and a checkpoint runs the model's code again.
    with redirect:
        torch.autograd.graph._engine_run_backward(
            wanted, seeds, False, False, (), allow_unreachable=True, accumulate_grad=True
        )


def _update(
    weights: list[torch.Tensor], mode: Mode, shells: Shells, recorder: Recorder
) -> optim.Optimizer | None:
    if mode.optimizer is None or not weights:
        return None
    recorder.phase = None
    try:
        optimizer = mode.optimizer(_groups(mode.like, shells) if mode.like else weights)
        if not isinstance(optimizer, optim.Optimizer):
            raise InputError(f"optimizer(parameters) gave {optimizer!r:.60}, not an optimizer")
        for group in optimizer.param_groups:
            if group.get("capturable"):  # PyTorch refuses it for meta tensors
                group["capturable"] = False
        optimizer.step()  # the first makes the state
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the optimizer's step cannot be counted: {one_line(error)}") from error
    recorder.mark(trees.tensors(list(optimizer.state.values()), "").values(), "optimizer")
    recorder.phase = "update"
    optimizer.step()
    updated = sum(it.grad is not None for group in optimizer.param_groups for it in group["params"])
    recorder.tape.host.append(Step("weight", "other", "", 0, 0, 0, updated, "weight"))
    return optimizer


def _groups(given: optim.Optimizer, shells: Shells) -> list[dict[str, Any]]:
    """The same groups with the same settings, over the twins of its parameters."""
    groups = []
    for group in given.param_groups:
        if twins := [it for it in map(shells.known, group["params"]) if it is not None]:
            settings = {name: it for name, it in group.items() if name != "param_names"}
            groups.append(settings | {"params": twins})
    if not groups:
        raise InputError(
            "the optimizer holds none of this model's parameters: give its class or its name"
        )
    return groups
