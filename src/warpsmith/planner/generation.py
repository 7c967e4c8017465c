"""Makes Hugging Face's `generate` go through the plan. Only this file knows its hooks.

`generate` calls an encoder by itself. With a static cache it gives the steps to a `torch.compile`
of its own, and allocates a new cache in each call, while a CUDA graph needs one that stays put.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from warpsmith.measure import trees
from warpsmith.planner.plans import EAGER, Plan
from warpsmith.runtime import capture

_CACHE_HOOKS = ("generate", "_prepare_static_cache", "_prefill")


class _Cache(NamedTuple):
    made_for: object
    cache: Any


_in_use: contextvars.ContextVar[list[_Cache]] = contextvars.ContextVar("caches")


def overrides(base: type[Any], plan: Plan) -> dict[str, Callable[..., Any]]:
    """Methods for the optimized subclass of `base`, each in the place of one that it has."""
    found: dict[str, Callable[..., Any]] = {"get_encoder": _get_encoder}
    if plan.name != EAGER:
        found["get_compiled_call"] = lambda self, *_, **__: self.__call__
    if plan.captured and all(hasattr(base, name) for name in _CACHE_HOOKS):
        found |= _keeping_the_cache(base)
    return {name: method for name, method in found.items() if hasattr(base, name)}


def _get_encoder(self: Any, *args: Any, **kwargs: Any) -> Any:
    runner = self._warpsmith
    encoder = runner.model.get_encoder(*args, **kwargs)
    if encoder is runner.model:
        return self
    return runner.view_of(encoder) if isinstance(encoder, nn.Module) else encoder


def _keeping_the_cache(base: type[Any]) -> dict[str, Callable[..., Any]]:
    """The last call's static cache serves the next one like it. No caller ever holds it."""
    spare: dict[object, Any] = {}

    @functools.wraps(base.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _in_use.set(used := list[_Cache]())
        try:
            result = base.generate(self, *args, **kwargs)
        finally:
            _in_use.reset(token)
        for made_for, cache in used:
            result = _apart_from(cache, result)
            spare[made_for] = cache
        return result

    def prepare(
        self: Any, cache_implementation: str, batch_size: int, *args: Any, **kw: Any
    ) -> Any:
        cache = base._prepare_static_cache(self, cache_implementation, batch_size, *args, **kw)
        if (used := _in_use.get(None)) is None or "offloaded" in cache_implementation:
            return cache
        layout = tuple(node for _, node in trees.walk(cache, "") if isinstance(node, int))
        made_for = layout, batch_size, self.dtype, self.device, capture.modes(self.device)
        if (kept := spare.pop(made_for, None)) is not None:
            (cache := kept).reset()
        spare.clear()
        used[:] = [_Cache(made_for, cache)]  # a long recording takes one for each segment
        return cache

    def prefill(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A new cache allocates itself in this pass, which is not worth a compilation."""
        caches = [each.cache for each in _in_use.get([])]
        is_new = caches and not any(x.ndim for x in trees.tensors(caches, "").values())
        return base._prefill(self._warpsmith.model if is_new else self, *args, **kwargs)

    return dict(zip(_CACHE_HOOKS, (generate, prepare, prefill), strict=True))


def _apart_from(cache: Any, result: Any) -> Any:
    """The result, with a copy of whatever it holds of the cache."""
    if isinstance(result, torch.Tensor):
        return result
    held = set(map(trees.storage_key, trees.tensors(cache, "").values()))
    return trees.replaced(result, lambda x: x.clone() if trees.storage_key(x) in held else x)
