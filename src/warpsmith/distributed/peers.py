"""Launches the kernels of collectives.cu, and reads what they report. Tensors are dense."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from warpsmith.base.errors import InputError, WarpsmithError
from warpsmith.distributed import calls, routes
from warpsmith.distributed.calls import Call
from warpsmith.distributed.gpu import Gpu
from warpsmith.distributed.routes import MOST_RANKS
from warpsmith.distributed.team import Team

# These follow peers.cuh.
MOST_CHANNELS, CONTROL_BYTES, VECTOR = 32, 2**15, 16
_TABLE = struct.Struct(f"<{MOST_RANKS}QQQiiii")
_ABSENT, _DIFFERENT = 1, 2
_LINE = 128


class _Report(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_uint64),
        ("ranks", ctypes.c_uint64),
        ("signatures", ctypes.c_uint64 * MOST_RANKS),
    )


class Peers:
    """`buffers` has each rank's, as this one addresses it: CONTROL_BYTES and then `room` bytes.

    `release` unmaps and frees them, and is told whether the ranks are still in step.
    """

    def __init__(
        self,
        team: Team,
        gpu: Gpu,
        buffers: Sequence[int],
        room: int,
        channels: int,
        release: Callable[[bool], None],
    ) -> None:
        self.team, self.gpu, self.buffers, self._release = team, gpu, buffers, release
        self.channels = min(channels, room // (2 * team.size * _LINE))
        self.slot_bytes = room // (self.channels * 2 * team.size) // _LINE * _LINE
        # Never freed: it is small, and a graph may outlive everything else.
        self._report = _Report.from_address(gpu.pin(ctypes.sizeof(_Report)))
        self._table, self._table_timeout = b"", 0.0

    def all_reduce(self, call: Call, x: torch.Tensor) -> None:
        call, two = self._decided(call, x.nbytes)
        x, op = calls.as_numbers(x, call.op)
        arguments = x.data_ptr(), x.numel(), calls.OPS.index(op), two
        self._launch(call.name, x.dtype, call, _vectors(x), arguments)

    def all_gather(self, call: Call, out: torch.Tensor, x: torch.Tensor) -> None:
        self._launch(call.name, None, call, _vectors(x), (out.data_ptr(), x.data_ptr(), x.nbytes))

    def reduce_scatter(self, call: Call, out: torch.Tensor, x: torch.Tensor) -> None:
        out, op = calls.as_numbers(out, call.op)
        arguments = out.data_ptr(), x.data_ptr(), out.numel(), calls.OPS.index(op)
        self._launch(call.name, out.dtype, call, _vectors(out), arguments)

    def all_reduce_rms_norm(
        self, call: Call, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        call, two = self._decided(call, x.nbytes)
        normed, total = x.new_empty(x.shape), x.new_empty(x.shape)
        rows = x.numel() // max(call.width, 1)
        addresses = [tensor.data_ptr() for tensor in (normed, total, x, residual, weight)]
        arguments = *addresses, rows, call.width, eps, two
        self._launch(call.name, x.dtype, call, rows * _vectors(weight), arguments, rows)
        return normed, total

    def barrier(self, call: Call) -> None:
        """It compares the ranks' calls, whatever they are."""
        self._launch("barrier", None, call, 0, ())

    def argument(self) -> bytes:
        self.gpu.follow()
        team = self.team
        if team.timeout != self._table_timeout:
            buffers = [*self.buffers, *[0] * (MOST_RANKS - team.size)]
            report, patience = ctypes.addressof(self._report), int(team.timeout * 1e9)
            layout = team.rank, team.size, self.channels, self.slot_bytes
            self._table = _TABLE.pack(*buffers, report, patience, *layout)
            self._table_timeout = team.timeout
        return self._table

    def check(self) -> None:
        self.gpu.synchronize()
        if failure := self.failure():
            raise failure

    def failure(self) -> WarpsmithError | None:
        """What a kernel has reported so far."""
        report, team = self._report, self.team
        if not (kind := report.kind):
            return None
        signatures = report.signatures[: team.size]
        marked = [at for at in range(team.size) if report.ranks >> at & 1]
        if kind == _ABSENT:
            return team.lost(marked, calls.read(signatures[marked[0]])[0])
        if kind == _DIFFERENT:
            heard = [None if at in marked else calls.read(s) for at, s in enumerate(signatures)]
            return team.difference(heard)
        return InputError(
            f"on rank {team.ranks[marked[0]]}, two kernels used one communicator at the same time, "
            f"or one asked for more than its {self.channels} channels of {self.slot_bytes} bytes"
        )

    def close(self, sound: bool) -> None:
        self._release(sound)

    def _decided(self, call: Call, nbytes: int) -> tuple[Call, int]:
        """The call with its algorithm, and whether that is two shots."""
        if call.algorithm is None:
            two = routes.on_peers(call.name, nbytes, self.team.size) == routes.TWO_SHOT
            call = call._replace(algorithm="two-shot" if two else "one-shot")
        return call, int(call.algorithm == "two-shot")

    def _launch(
        self,
        kernel: str,
        dtype: torch.dtype | None,
        call: Call,
        vectors: int,
        arguments: Sequence[Any],
        pieces: int = MOST_CHANNELS,
    ) -> None:
        """A small call is spread thin, a vector to a thread. Even an empty one meets the others."""
        half = self.gpu.most_threads // 2
        blocks = max(min(-(-vectors // half), self.channels, pieces), 1)
        threads = half if vectors <= blocks * half else 2 * half
        self.gpu.launch(
            kernel, dtype, blocks, threads, self.argument(), call.signature(), *arguments
        )


def _vectors(x: torch.Tensor) -> int:
    return -(-x.nbytes // VECTOR)
