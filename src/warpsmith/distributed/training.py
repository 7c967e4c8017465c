"""`overlap`: one call that finds and keeps the setting for a DDP or an FSDP2 model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from warpsmith.base.errors import InputError
from warpsmith.distributed.leftovers import Reached
from warpsmith.distributed.parallel import Parallel, parallel_of
from warpsmith.distributed.search import Tuning, check_budget, search
from warpsmith.distributed.setting import NCCL_BLOCKS, Setting, Space, check_setting
from warpsmith.distributed.team import TIMEOUT, Team
from warpsmith.distributed.vigil import GRACE
from warpsmith.distributed.watch import Watch


def overlap(
    model: nn.Module,
    step: Callable[[], object] | None = None,
    *,
    setting: Setting | None = None,
    seconds: float = 20.0,
    group: Any = None,
    timeout: float = TIMEOUT,
) -> Tuning:
    """Times `step()` under several settings, and leaves the model with the fastest.

    `step` runs the forward and backward passes on one batch, with no optimizer. Parameters,
    gradients, buffers and random state are put back. With a `setting` nothing is run. All ranks
    of `group`, by default all of the job, make the call.
    """
    team = Team.of(group, timeout)
    with _refusing_together(team):
        _check(step, setting, seconds)
        make = parallel_of(model)
    parallel = make()
    team.agree("overlap", model=parallel.name, setting=str(setting))
    parallel.lookout.serve(team)
    before = parallel.setting
    for copies in parallel.copies.values():
        copies.team.timeout = team.timeout
    try:
        if setting is not None:
            found = Tuning(parallel.name, setting)
        else:
            assert step is not None
            found = _tune(model, step, parallel, team, seconds)
        parallel.use(found.chosen)
    except BaseException:
        parallel.use(before, failed=True)
        raise
    parallel.drop_others()
    return found


def _check(step: object, setting: Setting | None, seconds: float) -> None:
    check_setting(setting)
    check_budget(seconds)
    if setting is None and not callable(step):
        raise InputError(
            "overlap needs a setting, or a step: a function of no arguments that runs the forward "
            f"and backward passes, not {type(step).__name__}"
        )
    if setting and (setting.generated or setting.chunks > 1):
        raise InputError("generated and chunks are for the pipelined products, not for a model")


@contextlib.contextmanager
def _refusing_together(team: Team) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        team.share("overlap", str(error))
        raise
    for rank, words in zip(team.ranks, team.share("overlap"), strict=True):
        if words:
            raise InputError(f"on rank {rank}: {words}")


def _tune(
    model: nn.Module, step: Callable[[], object], parallel: Parallel, team: Team, seconds: float
) -> Tuning:
    parameters, copies = list(model.parameters()), parallel.copies
    others = [*copies.values(), *(group for group in copies if group != team.group)]

    def work(setting: Setting) -> None:
        parallel.use(setting)
        for parameter in parameters:
            parameter.grad = None
        with watch.call("the step that overlap times"), torch.enable_grad():
            step()
        reached.refuse_strangers()
        if not parallel.end_step():
            raise InputError("the step must end with a backward pass that reduces the gradients")

    on_nccl = all(each.name == "NCCL" for each in copies.values()) and bool(copies)
    space = Space(NCCL_BLOCKS, compiled=True) if on_nccl else Space()
    with contextlib.ExitStack() as stack:
        stack.enter_context(parallel.tuning())
        stack.enter_context(parallel.lookout.relieved())
        watch = stack.enter_context(contextlib.closing(Watch(team, parallel.device, others)))
        stack.enter_context(register_optimizer_step_pre_hook(_refuse_optimizer))
        with _refusing_together(team):
            reached = Reached(model, step)
            stack.enter_context(reached.unchanged())
        for each in copies.values():
            stack.enter_context(each.limited(team.timeout))
        groups = [team.group, *others]
        try:
            return search(parallel.name, work, space, team, parallel.device, seconds, groups)
        except BaseException as error:
            parallel.recover()
            if isinstance(error, Exception) and not team.failure:
                reached.await_reductions(team.ranks, min(team.timeout, GRACE))
            raise


def _refuse_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Its moments, its scheduler and its loss scale could not all be found and put back."""
    raise InputError(
        f"the step calls {type(optimizer).__name__}.step(): "
        "give overlap only the forward and backward passes"
    )
