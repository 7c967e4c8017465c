"""Tells whether any of many dictionaries has changed, or any of many objects has another type.

CPython up to 3.13 stamps a dictionary at each change. Gathering the stamps in one NumPy call takes
a tenth of the time of asking for each. Where that is seen not to work, they are asked for.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._C._dynamo.guards import dict_version

_WORD = 8
_TYPE, _STAMP = 1, 3  # in words from an object's start


def surveyor(objects: Sequence[Any], dicts: Sequence[dict[Any, Any]]) -> Callable[[], object]:
    """A function whose result stays equal for as long as nothing has changed."""
    if _has_stamps():
        return _Gather(objects, dicts)
    empty, filled = [each for each in dicts if not each], [each for each in dicts if each]
    return lambda: ([*map(type, objects)], [*map(dict_version, filled)], any(empty))


class _Gather:
    def __init__(self, objects: Sequence[Any], dicts: Sequence[dict[Any, Any]]) -> None:
        self._alive = [*objects, *dicts, *map(type, objects)]  # only their own memory is read
        words = [id(each) // _WORD + _TYPE for each in objects]
        words += [id(each) // _WORD + _STAMP for each in dicts]
        first, count = min(words), max(words) - min(words) + 1
        span: Any = (ctypes.c_uint64 * count).from_address(first * _WORD)
        self._memory = np.frombuffer(span, "u8")
        self._places = np.array(sorted(words)) - first

    def __call__(self) -> bytes:
        return self._memory.take(self._places).tobytes()


@functools.cache
def _has_stamps() -> bool:
    usual = sys.implementation.name == "cpython" and sys.maxsize > 2**32
    if not usual or sys.version_info >= (3, 14) or "t" in getattr(sys, "abiflags", ""):
        return False
    module = torch.nn.Identity()
    survey = _Gather([module], [vars(module), module._forward_hooks])
    seen = [survey(), survey()]
    for change in (
        module.eval,
        module.train,
        lambda: module.register_forward_hook(print),
        lambda: setattr(module, "__class__", torch.nn.Module),
    ):
        change()
        seen.append(survey())
    return seen[0] == seen[1] and len(set(seen)) == len(seen) - 1
