"""Maps every rank's buffer into every rank. Either all of them use peers, or none does."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch

from warpsmith.base.errors import InputError, Unsupported, WarpsmithError, first_line
from warpsmith.distributed.calls import Call
from warpsmith.distributed.gpu import Gpu
from warpsmith.distributed.peers import CONTROL_BYTES, MOST_CHANNELS, Peers
from warpsmith.distributed.routes import MOST_RANKS, Place, why_not_mapped
from warpsmith.distributed.team import RankError, Team, named

MOST_LOCAL = 8  # a GPU has that many queues, and ranks that shared one would wait for each other
_TRIAL_SECONDS, _TRIAL_WORDS = 10.0, 1024


class _Refused(Exception):
    """On all ranks alike."""


def join(team: Team, device: torch.device, room: int) -> Peers | str:
    """Or why peers cannot be used, in the same words on every rank."""
    if team.size > MOST_RANKS:
        return f"the group has more than {MOST_RANKS} ranks"
    mapping = _Mapping(team, device, room)
    try:
        return mapping.make()
    except _Refused as refusal:
        mapping.release(True)
        return str(refusal)


class _Mapping:
    gpu: Gpu
    peers: Peers

    def __init__(self, team: Team, device: torch.device, room: int) -> None:
        self.team, self.device, self.room = team, device, room
        self.own, self.offered = 0, False
        self.mapped: list[int] = []

    def make(self) -> Peers:
        described, sms = zip(*self._everywhere("finding peers", self._describe), strict=True)
        places = zip(self.team.ranks, (Place(*fields) for fields in described), strict=True)
        for (one, here), (other, there) in itertools.combinations(places, 2):
            if why := why_not_mapped(here, there):
                raise _Refused(f"{named([one, other])} cannot map each other's memory: {why}")
        self.offered = True
        tickets = self._everywhere("sharing buffers", self._offer)
        self._everywhere("mapping buffers", lambda: self._accept(tickets, min(MOST_CHANNELS, *sms)))
        self._everywhere("trying the buffers", self._try)
        return self.peers

    def release(self, sound: bool) -> None:
        """A buffer is freed only once no other rank has it mapped. After a failure it never is."""
        if self.own:
            self.gpu.drain()
        while self.mapped:
            self.gpu.unmap(self.mapped.pop())
        if self.offered and sound:
            with contextlib.suppress(RankError):  # every result is complete without that rank
                self.team.share("close")
                if self.own:
                    self.gpu.free(self.own)

    def _everywhere(self, what: str, step: Callable[[], Any]) -> list[Any]:
        """Every rank's result, unless the step failed on one."""
        outcome: tuple[str | None, Any]
        try:
            outcome = None, step()
        except (WarpsmithError, RuntimeError) as error:
            outcome = first_line(error), None
        failures, results = zip(*self.team.share(what, outcome), strict=True)
        if first := next(filter(None, failures), None):
            ranks = [rank for rank, failure in zip(self.team.ranks, failures) if failure == first]
            raise _Refused(f"{named(ranks)}: {first}")
        return list(results)

    def _describe(self) -> tuple[Any, int]:
        self.gpu = Gpu(self.device)
        return dataclasses.astuple(self.gpu.place()), self.gpu.sms

    def _offer(self) -> str:
        self.own = self.gpu.allocate(CONTROL_BYTES + self.room)
        return self.gpu.offer(self.own)

    def _accept(self, tickets: list[str], channels: int) -> None:
        rank = self.team.rank
        for ticket in tickets[:rank] + tickets[rank + 1 :]:
            self.mapped.append(self.gpu.accept(ticket))
        buffers = [*self.mapped[:rank], self.own, *self.mapped[rank:]]
        self.peers = Peers(self.team, self.gpu, buffers, self.room, channels, self.release)

    def _try(self) -> None:
        """Some machines grant peer access and then lose the writes, so a real exchange decides."""
        team, limit = self.team, self.team.timeout
        pattern = torch.arange(1, 1 + team.size * _TRIAL_WORDS, device="cpu").view(team.size, -1)
        mine, seen = pattern[team.rank].to(self.device), (-pattern).to(self.device)
        team.timeout = min(limit / 2, _TRIAL_SECONDS)  # to be back before any rank gives up
        try:
            self.peers.all_gather(Call("all_gather", mine.dtype, _TRIAL_WORDS), seen, mine)
            self.gpu.synchronize()
        finally:
            team.timeout = limit
        if not seen.cpu().equal(pattern):
            raise Unsupported("a test pattern from the other ranks did not arrive")


def local(teams: list[Team], device: torch.device, room: int) -> list[Peers]:
    """All ranks' blocks must be on the GPU together, so each gets a share of its SMs."""
    try:
        gpus = [Gpu(device) for _ in teams]
    except Unsupported as why:
        raise InputError(f"local ranks need an NVIDIA GPU, and {device} is none: {why}") from None
    buffers, closed = [gpu.allocate(CONTROL_BYTES + room) for gpu in gpus], itertools.count(1)

    def release(_: bool) -> None:
        if next(closed) == len(teams):
            gpus[0].drain()
            for buffer in buffers:
                gpus[0].free(buffer)

    channels = max(min(MOST_CHANNELS, gpus[0].sms // len(teams)), 1)
    return [Peers(team, gpu, buffers, room, channels, release) for team, gpu in zip(teams, gpus)]
