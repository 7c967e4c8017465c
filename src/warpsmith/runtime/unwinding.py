"""Closes the blocks that a graph of Dynamo's was in when it was stopped.

Such a graph spells `with torch.autocast(...)` as one call that enters and one that leaves, so an
exception between them leaves the setting changed for the rest of the program.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import attention


@contextlib.contextmanager
def blocks_closed() -> Iterator[None]:
    """For work that starts outside `torch.func` and forward-mode differentiation."""
    restores = _restores()
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # inference mode ends with its object
        for restore in restores:
            restore()
        raise


def _restores() -> list[Callable[[], object]]:
    flags: Any = torch._C
    found: list[Callable[[], object]] = [
        _leave_transforms,
        partial(flags._set_grad_enabled, torch.is_grad_enabled()),
        partial(flags._set_fwd_grad_enabled, flags._is_fwd_grad_enabled()),
        partial(attention._sdpa_kernel, attention._cur_sdpa_kernel_backends()),
        partial(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled()),
        partial(_unnest_autocast, _autocast_depth()),
        _leave_dual_level,
    ]
    for kind in ("cpu", "cuda"):
        found.append(partial(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind)))
        found.append(partial(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind)))
    if flags._autograd._saved_tensors_hooks_is_enabled():
        found.append(flags._autograd._saved_tensors_hooks_enable)
    return found


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _unnest_autocast(depth: int) -> None:
    """Its cache of cast weights is emptied only at depth 0: any deeper, they would go stale."""
    while _autocast_depth() > depth:
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()


def _leave_transforms() -> None:
    functorch: Any = torch._C._functorch
    while (top := functorch.peek_interpreter_stack()) is not None:
        getattr(functorch, f"_{top.key().name.lower()}_decrement_nesting")()


def _leave_dual_level() -> None:
    with contextlib.suppress(RuntimeError):  # there is none
        torch._C._exit_dual_level(level=0)  # type: ignore[attr-defined]
