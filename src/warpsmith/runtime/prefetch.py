"""Copies the next batch to the GPU while the current one is being worked on."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any

import torch

from warpsmith.base.errors import InputError
from warpsmith.measure import devices, trees


def prefetch(batches: Iterable[Any], device: torch.device | str | None) -> Iterator[Any]:
    """Arguments are checked now, and not at the first batch."""
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise InputError(f"batches must be iterable, such as a DataLoader, not {batches!r:.60}")
    device = devices.parse(device)
    if device.type != "cuda":
        return (trees.replaced(batch, lambda tensor: tensor.to(device)) for batch in batches)
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no {device}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return _ahead(
        iter(batches),
        _copier(torch.cuda.current_device() if device.index is None else device.index),
    )


class _Copier:
    def __init__(self, index: int) -> None:
        # PyTorch hands out the same few streams of each priority in turn. One that a capture got
        # too would record our thread's copy in place of running it.
        self.stream = torch.cuda.Stream(index, priority=-2)

    def start(self, batch: Any, thread: futures.Executor) -> Callable[[], Any]:
        """Begin to copy. The result waits until the copy is complete, and returns the batch."""
        tensors = filter(self._takes, trees.tensors(batch, "").values())
        if not all(tensor.is_pinned() for tensor in tensors):
            # Pinning takes the host as long as the copy takes the bus.
            return thread.submit(lambda: self._send(batch)()).result
        return self._send(batch)

    def _send(self, batch: Any) -> Callable[[], Any]:
        with torch.cuda.stream(self.stream):
            sent = trees.replaced(batch, self._copy)
        done = self.stream.record_event()

        def wait() -> Any:
            done.synchronize()
            return sent

        return wait

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._takes(tensor):
            return tensor
        if 0 in tensor.stride():  # pinning keeps the strides, and cannot write to an `expand`
            tensor = tensor.contiguous()
        return tensor.pin_memory().to(self.stream.device, non_blocking=True)

    def _takes(self, tensor: torch.Tensor) -> bool:
        """Others may depend on work that the caller has queued, or be part of its autograd."""
        return tensor.is_cpu and trees.is_plain(tensor) and not tensor.requires_grad

    def hand_over(self, batch: Any) -> Any:
        """The copies' memory must not be reused until the caller's stream is done with it."""
        device = self.stream.device

        def arrive(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device == device and trees.is_plain(tensor):
                tensor.record_stream(torch.cuda.current_stream(device))
            return tensor.to(device)

        return trees.replaced(batch, arrive)


# One stream for each GPU, since PyTorch caches memory by stream.
_copier = functools.cache(_Copier)


def _ahead(batches: Iterator[Any], copier: Any) -> Iterator[Any]:
    """The source is read on the caller's thread, and only once its last batch has been copied,
    since it may fill the same buffer again."""
    with futures.ThreadPoolExecutor(1, "warpsmith-prefetch") as thread:
        sending = [copier.start(batch, thread) for batch in itertools.islice(batches, 1)]
        while sending:
            ready = sending.pop()()
            try:
                sending = [copier.start(batch, thread) for batch in itertools.islice(batches, 1)]
            except Exception:
                yield copier.hand_over(ready)  # it came before the error
                raise
            yield copier.hand_over(ready)
