"""Messages between the referee and a solution's process: JSON and raw tensors, never pickles."""

import json
import socket
from collections.abc import Callable, Mapping
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
_PIECE = 2**26
_LONGEST_HEADER = 2**24
_PATIENCE = 0.1


class Channel:
    """`watch` is called while waiting, several times a second, and gives up by raising."""

    def __init__(self, link: socket.socket, watch: Callable[[], None] | None = None) -> None:
        self._link, self._watch = link, watch or (lambda: None)
        link.settimeout(_PATIENCE if watch else None)

    def send(self, message: Mapping[str, Any], tensors: Tensors | None = None) -> None:
        tensors = tensors or {}
        forms = {name: (str(t.dtype).split(".")[1], t.shape) for name, t in tensors.items()}
        header = json.dumps([message, forms]).encode()
        self._move(self._link.send, len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            for piece in as_bytes(tensor).split(_PIECE):
                self._move(self._link.send, piece.cpu().numpy())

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
        for tensor in tensors.values():
            for piece in as_bytes(tensor).split(_PIECE):
                host = piece if piece.is_cpu else torch.empty_like(piece, device="cpu")
                self._move(self._link.recv_into, host.numpy())
                piece.copy_(host)
        return message, tensors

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
