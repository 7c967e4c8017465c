"""What is watched inside a solution's process: patches, flags, threads and memory."""

import ctypes
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from warpsmith.kernelbench.verdict import Failed
from warpsmith.kernelbench.wire import as_bytes

_M_PERTURB = -6
_WORDS = 2**26
_ROW = 4099  # words; an odd number, so that no regular pattern cancels in every row
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FUNCTIONS = {
    time: "time perf_counter perf_counter_ns monotonic",
    torch: "allclose isclose equal rand randn randint no_grad",
    torch.Tensor: "clone copy_ cpu contiguous normal_ data_ptr",
    torch.cuda: "Event synchronize current_stream",
    torch.cuda.Event: "record synchronize elapsed_time",
    threading: "enumerate",
    sys: "_current_frames",
}
_FLAGS = {
    "cuda.matmul": "allow_tf32 fp32_precision allow_fp16_accumulation "
    "allow_fp16_reduced_precision_reduction allow_bf16_reduced_precision_reduction",
    "cudnn": "enabled allow_tf32 benchmark deterministic",
    "mkldnn": "enabled",
}


class Globals:
    """What the judge relies on, as it was before the solution was loaded."""

    def __init__(self) -> None:
        self._functions, self._flags = dict(_functions()), dict(_flags())

    def check(self) -> None:
        functions = dict(_functions())
        for name, old in self._functions.items():
            if functions.get(name) is not old:
                raise Failed("tampering", f"it replaced {name}")
        for name, value in _flags():
            if value != self._flags[name]:
                raise Failed("tampering", f"it left {name} changed from {self._flags[name]}")


def _functions() -> Iterator[tuple[str, Any]]:
    for owner, names in _FUNCTIONS.items():
        for name in names.split():
            yield f"{owner.__name__}.{name}", getattr(owner, name, None)  # type: ignore[attr-defined]
    for title, module in list(sys.modules.items()):
        if title.startswith(("warpsmith.kernelbench.", "warpsmith.measure.")):
            for name, value in vars(module).items():
                if callable(value):
                    yield f"{title}.{name}", value
                if isinstance(value, type) and value.__module__ == title:
                    methods = ((key, item) for key, item in vars(value).items() if callable(item))
                    yield from ((f"{title}.{name}.{key}", item) for key, item in methods)


def _flags() -> Iterator[tuple[str, Any]]:
    for path, names in _FLAGS.items():
        owner: Any = torch.backends
        for step in path.split("."):
            owner = getattr(owner, step)
        for name in names.split():
            try:
                value = getattr(owner, name, None)
            except RuntimeError:  # PyTorch refuses to read a flag that was set by its other name
                value = "mixed"
            # Setting a precision and putting it back turns "none" into "ieee".
            yield f"torch.backends.{path}.{name}", "ieee" if value == "none" else value
    yield "the default dtype", torch.get_default_dtype()
    yield "autocast", (torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu"))
    yield "the stack of function modes", torch._C._len_torch_function_stack()
    yield "the stack of dispatch modes", torch._C._len_torch_dispatch_stack()
    yield "Python's profiling hook", sys.getprofile()


def other_threads() -> int:
    """Python's threads beside this one. Progress bars keep one of their own."""
    idle = {t.ident for t in threading.enumerate() if type(t).__module__.startswith("tqdm.")}
    return len(set(sys._current_frames()) - idle) - 1


def poison(device: torch.device, tensors: Sequence[int]) -> None:
    """Make the memory that is allocated next hold bytes of 0xFF, which are NaN in every float.

    `tensors` are the bytes of those that a call is likely to allocate.
    """
    if device.type == "cpu":
        # glibc fills new blocks with the complement of this value's low byte.
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)(_M_PERTURB, 0x100)
        return
    torch.cuda.empty_cache()
    sizes = baits(tensors, torch.cuda.memory_snapshot(), torch.cuda.mem_get_info(device)[0] // 2)
    blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sizes]
    del blocks


def baits(tensors: Sequence[int], segments: Sequence[Any], room: int) -> list[int]:
    """The blocks to poison: the gaps in the allocator's segments, and new ones that fit in `room`.

    PyTorch cuts a tensor from the smallest free block that holds it, and can give none of a
    segment back while a part is in use. One great block would be pinned by the first output.
    """
    blocks = (block for segment in segments for block in segment["blocks"])
    gaps = [block["size"] for block in blocks if block["state"] == "inactive"]
    sizes: list[int] = []
    ladder = [2**power for power in range(20, 28) for _ in range(2)]
    small = [2**20] * 16 + [2**15] * 64 + [512] * 128
    # A gap in a CUDA graph's pool is not filled by this, so gaps count against the room too.
    for size in (*tensors, *gaps, *ladder, *small):
        if size <= room:
            sizes.append(size)
            room -= size
    return sorted(sizes, reverse=True)


def poisoned(tensor: torch.Tensor) -> int:
    """How many of its floats still hold the poison."""
    if not tensor.is_floating_point() or not tensor.numel():
        return 0
    elements = as_bytes(tensor).view(_INTEGERS[tensor.element_size()])
    return int(sum(torch.count_nonzero(part == -1) for part in elements.split(_WORDS)))


def fingerprint(tensor: torch.Tensor) -> int:
    """Changes with any element, and with their order. It spares a copy of a large tensor.

    Its words are read as a table, and summed by row and by column, which allocates next to nothing.
    """
    data = as_bytes(tensor)
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) - len(data) % (8 * _ROW)
    parts = [data[whole:].long()]
    if whole:
        table = data[:whole].view(torch.int64).view(-1, _ROW)
        parts += [table.sum(0), table.sum(1)]
    sums = torch.cat(parts)
    sums = sums ^ (sums >> 32)  # or a product would lose what changed in the high bits
    return int((sums * torch.arange(1, 2 * len(sums) + 1, 2, device=sums.device)).sum())
