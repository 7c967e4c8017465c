"""Copies the next batch to the GPU while the current one is being worked on."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent import futures
from typing import Any

import torch

from warpsmith.base.errors import InputError
from warpsmith.measure import trees


def prefetch(batches: Iterable[Any], device: torch.device | str | None) -> Iterator[Any]:
    """Arguments are checked now, and not at the first batch."""
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise InputError(f"batches must be iterable, such as a DataLoader, not {batches!r:.60}")
    try:
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError):
        raise InputError(f"{device!r:.60} is not a device: write 'cuda' or 'cuda:1'") from None
    if device.type != "cuda":
        return (trees.replaced(batch, lambda tensor: tensor.to(device)) for batch in batches)
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no {device}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return _ahead(iter(batches), _Copier(device))


class _Copier:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)

    def send(self, batch: Any) -> Any:
        """On a thread of its own, since pinning takes the host as long as the copy takes the bus.

        It returns once the copy is complete, so no stream has to wait for it.
        """
        with torch.cuda.stream(self.stream):
            sent = trees.replaced(batch, self._copy)
        self.stream.synchronize()
        return sent

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._takes(tensor):
            return tensor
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


def _ahead(batches: Iterator[Any], copier: Any) -> Iterator[Any]:
    """The source is read on the caller's thread, and only once its last batch has been copied,
    since it may fill the same buffer again."""
    with futures.ThreadPoolExecutor(1, "warpsmith-prefetch") as thread:
        sending = [thread.submit(copier.send, batch) for batch in itertools.islice(batches, 1)]
        while sending:
            ready = sending.pop().result()
            try:
                sending = [thread.submit(copier.send, b) for b in itertools.islice(batches, 1)]
            except Exception:
                yield copier.hand_over(ready)  # it came before the error
                raise
            yield copier.hand_over(ready)
