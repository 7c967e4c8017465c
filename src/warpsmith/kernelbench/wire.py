"""Messages between the referee and a solution's process: JSON and raw tensors, never pickles."""

import json
import socket
from collections.abc import Callable, Mapping
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
_LARGE = 2**18  # bytes from which a tensor goes through the window
_LONGEST_HEADER = 2**24
_PATIENCE = 0.1


class Channel:
    """`watch` is called while waiting, several times a second, and gives up by raising.

    Both ends have the same `window`, of `windows`, or neither has one.
    """

    def __init__(
        self,
        link: socket.socket,
        watch: Callable[[], None] | None = None,
        window: torch.Tensor | None = None,
    ) -> None:
        self._link, self._watch, self.window = link, watch or (lambda: None), window
        link.settimeout(_PATIENCE if watch else None)

    def send(self, message: Mapping[str, Any], tensors: Tensors | None = None) -> None:
        tensors = tensors or {}
        forms = {name: (str(t.dtype).split(".")[1], t.shape) for name, t in tensors.items()}
        header = json.dumps([message, forms]).encode()
        self._move(self._link.send, len(header).to_bytes(8, "little") + header)
        for data in map(as_bytes, tensors.values()):
            if self.window is None or len(data) < _LARGE:
                self._move(self._link.send, data.cpu().numpy())
                continue
            for piece in data.split(len(self.window)):
                self._copy(self.window[: len(piece)], piece)
                self._read(1)

    def receive(self, device: torch.device | str = "cpu") -> tuple[dict[str, Any], Tensors]:
        """Raises EOFError if the other side is gone, and ValueError if it sends nonsense."""
        length = int.from_bytes(self._read(8), "little")
        if length > _LONGEST_HEADER:
            raise ValueError("the message is too long")
        try:
            message, forms = json.loads(self._read(length))
            tensors = {
                name: torch.empty(shape, dtype=getattr(torch, dtype), device=device)
                for name, (dtype, shape) in forms.items()
            }
            message = dict(message)
        except (TypeError, AttributeError) as error:
            raise ValueError(str(error)) from None
        for data in map(as_bytes, tensors.values()):
            if self.window is None or len(data) < _LARGE:
                host = data if data.is_cpu else torch.empty_like(data, device="cpu")
                self._move(self._link.recv_into, host.numpy())
                data.copy_(host)
                continue
            for piece in data.split(len(self.window)):
                self._read(1)
                self._copy(piece, self.window[: len(piece)])
        return message, tensors

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Into or out of the window, which is then the other end's to use."""
        target.copy_(source)
        if target.is_cuda:
            torch.cuda.synchronize(target.device)
        self._move(self._link.send, b".")

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        self._move(self._link.recv_into, data)
        return data

    def _move(self, step: Callable[[Any], int], data: Any) -> None:
        rest = memoryview(data)
        while len(rest):
            self._watch()
            try:
                moved = step(rest)
            except TimeoutError:
                continue
            except ConnectionError:
                moved = 0
            if not moved:
                raise EOFError
            rest = rest[moved:]


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements in order: a view, if the tensor is contiguous."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
