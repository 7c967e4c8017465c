"""Collectives: the GPU's own where ranks can map each other's memory, or else the backend's."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from warpsmith.base.errors import InputError, WarpsmithError
from warpsmith.distributed import calls, mapping, routes
from warpsmith.distributed.backend import Backend
from warpsmith.distributed.calls import Call
from warpsmith.distributed.capturing import is_capturing, refuse_capture
from warpsmith.distributed.peers import Peers
from warpsmith.distributed.team import TIMEOUT, Team, seconds
from warpsmith.distributed.watch import usual_device
from warpsmith.measure import devices

BUFFER_BYTES = 32 * 2**20
_LEAST_BUFFER = 2**16
Device = torch.device | str | int | None


class Communicator:
    """All ranks of the group make it together, and then make the same calls in the same order.

    `path` is "peers", "backend", or None for the best that there is. A rank that stays away for
    `timeout` seconds is named in a RankError. Each rank shares `buffer_bytes` of its GPU.
    """

    @torch._disable_dynamo
    def __init__(
        self,
        group: Any = None,
        *,
        device: Device = None,
        timeout: float = TIMEOUT,
        path: str | None = None,
        buffer_bytes: int = BUFFER_BYTES,
    ) -> None:
        if path not in (None, "peers", "backend"):
            raise InputError(f'path is "peers", "backend" or None, not {path!r:.40}')
        _check_buffer(buffer_bytes)
        chosen = None if device is None else _device(device)
        refuse_capture("making a communicator, as the first call of a function does,", chosen)
        team = Team.of(group, timeout)
        usual = usual_device(team.group)
        chosen = chosen or usual
        team.agree("Communicator", device=chosen.type, path=path, buffer_bytes=buffer_bytes)
        found = "the backend was asked for"
        peers = found if path == "backend" else mapping.join(team, chosen, buffer_bytes)
        if path == "peers" and isinstance(peers, str):
            raise InputError(f"peers cannot be used: {peers}")
        # Where the kernels are at hand, only NCCL is ever the better way.
        needed = isinstance(peers, str) or (path is None and usual.type == chosen.type)
        if needed and f"{chosen.type}:" not in dist.get_backend_config(team.group):
            raise InputError(f"the process group has no backend for tensors on {chosen}")
        self._start(team, chosen, peers, Backend(team, chosen) if needed else None)

    @classmethod
    def local(
        cls,
        size: int,
        device: Device = "cuda",
        *,
        timeout: float = TIMEOUT,
        buffer_bytes: int = BUFFER_BYTES,
    ) -> list["Communicator"]:
        """Ranks that share one GPU and this process. Use each on a stream of its own.

        A rank's kernel waits for the others', so until all have been called, do nothing that waits
        for the GPU. That includes new memory from the driver, and the first use of any kernel.
        """
        if type(size) is not int or not 1 <= size <= mapping.MOST_LOCAL:
            raise InputError(f"size is from 1 to {mapping.MOST_LOCAL}, not {size!r:.40}")
        _check_buffer(buffer_bytes)
        chosen, ranks = _device(device), [cls.__new__(cls) for _ in range(size)]
        refuse_capture("making a communicator", chosen)
        for rank, peers in zip(
            ranks, mapping.local(Team.local(size, timeout), chosen, buffer_bytes)
        ):
            rank._start(peers.team, chosen, peers, None)
        return ranks

    def _start(
        self, team: Team, device: torch.device, peers: Peers | str, backend: Backend | None
    ) -> None:
        self.rank, self.size, self.device = team.rank, team.size, device
        self._team, self._backend = team, backend
        self._peers = None if isinstance(peers, str) else peers
        self.reason = peers if isinstance(peers, str) else None
        self.path = "peers" if self._peers else "backend"
        # What a kernel of the user's may use: blocks, and bytes to each rank in a round.
        self.channels = self._peers.channels if self._peers else 0
        self.slot_bytes = self._peers.slot_bytes if self._peers else 0
        self._failure: WarpsmithError | None = None  # once it has been raised
        self.closed = False

    @property
    def timeout(self) -> float:
        """It can be changed between calls. A graph keeps the one that it was captured with."""
        return self._team.timeout

    @timeout.setter
    def timeout(self, value: float) -> None:
        self._team.timeout = seconds(value)

    @torch._disable_dynamo
    def all_reduce(
        self, tensor: torch.Tensor, op: Any = "sum", *, algorithm: str | None = None
    ) -> None:
        """In place. `algorithm` is "one-shot" or "two-shot", and means nothing to the backend."""
        name = "all_reduce"
        calls.check_tensor(name, "tensor", tensor, self.device, written=True)
        calls.check_algorithm(name, algorithm)
        op = calls.op_name(name, op, tensor.dtype)
        call, x = Call(name, tensor.dtype, tensor.numel(), op, algorithm), calls.dense(tensor)
        self._run(call, x.nbytes, x)
        _write_back(tensor, x)

    @torch._disable_dynamo
    def all_gather(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        """`out` gets every rank's `tensor`, one after the other."""
        name = "all_gather"
        calls.check_tensor(name, "out", out, self.device, written=True)
        calls.check_tensor(name, "tensor", tensor, self.device)
        calls.check_parts(name, out, tensor, self.size)
        whole = calls.dense(out)
        part = calls.apart(calls.dense(tensor), whole, self.rank * tensor.nbytes)
        self._run(Call(name, part.dtype, part.numel()), whole.nbytes, whole, part)
        _write_back(out, whole)

    @torch._disable_dynamo
    def reduce_scatter(self, out: torch.Tensor, tensor: torch.Tensor, op: Any = "sum") -> None:
        """`out` gets this rank's part of the reduction of `tensor`."""
        name = "reduce_scatter"
        calls.check_tensor(name, "out", out, self.device, written=True)
        calls.check_tensor(name, "tensor", tensor, self.device)
        calls.check_parts(name, tensor, out, self.size)
        op, part = calls.op_name(name, op, tensor.dtype), calls.dense(out)
        whole = calls.apart(calls.dense(tensor), part, -self.rank * out.nbytes)
        self._run(Call(name, whole.dtype, whole.numel(), op), whole.nbytes, part, whole)
        _write_back(out, part)

    @torch._disable_dynamo
    def all_reduce_rms_norm(
        self,
        x: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        *,
        algorithm: str | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """With `total = all_reduce(x) + residual`, new tensors `(rms_norm(total), total)`."""
        name, tensors = "all_reduce_rms_norm", {"x": x, "residual": residual, "weight": weight}
        for role, tensor in tensors.items():
            calls.check_tensor(name, role, tensor, self.device)
        calls.check_norm(x, residual, weight, eps)
        calls.check_algorithm(name, algorithm)
        call = Call(name, x.dtype, x.numel(), "sum", algorithm, x.shape[-1])
        return self._run(call, x.nbytes, *map(calls.dense, tensors.values()), float(eps))

    @torch._disable_dynamo
    def barrier(self) -> None:
        """Waits for all ranks. In a capture, and among local ranks, only the stream waits."""
        self._run(Call("barrier"), 0)
        if self._team.group is not None and not is_capturing(self.device):
            self.check()

    @torch._disable_dynamo
    def check(self) -> None:
        """Waits for the calls so far and for the current stream, and raises what went wrong."""
        refuse_capture("check()", self.device)
        if self._backend:  # first, because it ends the waits of NCCL's kernels
            self._guarded(self._backend.watch.check)
        if self._peers:
            self._guarded(self._peers.check)
        elif self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    @torch._disable_dynamo
    def peers(self) -> bytes:
        """The `Peers` argument of a kernel of your own, which is next on the current stream."""
        if not self._peers:
            raise InputError(f"peers are not mapped: {self.reason}")
        return self._guarded(self._peers.argument)

    def close(self) -> None:
        """All ranks call it. It checks, and then frees the buffers: replay no graph afterwards."""
        if self.closed:
            return
        refuse_capture("close()", self.device)
        try:
            if not self._failure:
                self.check()
        finally:
            self.closed = True
            with contextlib.ExitStack() as last:
                if self._backend:  # the peers wait for the GPU, which only its abort may free
                    last.callback(self._backend.watch.close)
                if self._peers:
                    self._peers.close(sound=not self._failure)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:  # or else the others may never come, and the first error would be hidden
            self.close()

    def _run(self, call: Call, nbytes: int, *arguments: Any) -> Any:
        peers, way = self._peers, self._backend
        if peers:
            route = routes.route(call.name, nbytes, self.size, True, self.device.type)
            if not way or call.algorithm or route in (routes.ONE_SHOT, routes.TWO_SHOT):
                return self._guarded(getattr(peers, call.name), call, *arguments)
            # A rank with a smaller tensor is in a kernel, and must learn of the difference there.
            self._guarded(peers.barrier, call)
        return self._guarded(getattr(way, call.name), call, *arguments)

    def _guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.closed:
            raise InputError("this communicator is closed")
        if failure := self._failed():
            raise failure
        try:
            return function(*arguments)
        except WarpsmithError as error:
            if (failure := self._failed()) and failure is not error:
                raise failure from None
            raise

    def _failed(self) -> WarpsmithError | None:
        """What has put the ranks out of step for good. The GPU's account is the more exact."""
        self._failure = (
            self._failure
            or (self._peers.failure() if self._peers else None)
            or (self._backend.watch.failure() if self._backend else None)
        )
        if self._failure and self._backend:
            self._backend.watch.give_up(self._failure)
        return self._failure


def _write_back(tensor: torch.Tensor, dense: torch.Tensor) -> None:
    """Autograd learns of the write, and so refuses a backward pass that needs the old values."""
    if dense is not tensor:
        tensor.detach().copy_(dense)
    torch.autograd.graph.increment_version(tensor)


def _check_buffer(nbytes: int) -> None:
    if type(nbytes) is not int or not _LEAST_BUFFER <= nbytes <= 2**30:
        raise InputError(f"buffer_bytes is from {_LEAST_BUFFER} to {2**30}, not {nbytes!r:.40}")


def _device(given: Device) -> torch.device:
    device = devices.parse(given)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"collectives run on the CPU or a GPU that is present, not on {device}")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
