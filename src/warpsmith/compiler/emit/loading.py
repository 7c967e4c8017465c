"""Turns generated text into functions."""

import functools
import types

from warpsmith.base import cache


@functools.cache
def load_module(text: str) -> types.ModuleType:
    """The file in the cache is for Triton and for tracebacks; what runs is `text` itself."""
    return execute(text)


def execute(text: str) -> types.ModuleType:
    path = cache.source_file(text)
    module = types.ModuleType(f"warpsmith_{path.stem}")
    module.__file__ = str(path)
    exec(compile(text, path, "exec"), module.__dict__)
    return module
