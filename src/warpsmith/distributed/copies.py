"""Copies of a process group that have a stream priority and a block count of their own.

NCCL fixes both when a communicator is made. `new_group` would need every rank of the job, even
those outside the group, so a copy is put together here from its backend.
"""

import atexit
import contextlib
import ctypes
import datetime
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist

from warpsmith.base.errors import InputError
from warpsmith.distributed.aborting import abort_all
from warpsmith.distributed.capturing import is_capturing
from warpsmith.distributed.setting import Setting
from warpsmith.distributed.team import Team
from warpsmith.measure.timing import wait

Kind = tuple[bool, int | None]  # priority and blocks
_OWN: Kind = False, None
_in_use: dict["Copies", None] = {}  # in the order made, which all ranks share
_captured: set[Any] = set()  # NCCL would wait to destroy these until every graph of them is gone


def kind_of(setting: Setting) -> Kind:
    """Priority means nothing in sequence, so such a setting shares the overlapped ones' copy."""
    return setting.priority if setting.overlapped else bool(setting.blocks), setting.blocks


def is_alive(group: Any) -> bool:
    return group in dist.distributed_c10d._world.pg_map


def backend_of(group: Any, device: torch.device) -> tuple[str, Any]:
    """What serves the device, with its name, however the group's backends were spelled."""
    try:
        backend = group._get_backend(device)
    except RuntimeError:
        raise InputError(f"the process group has no backend for {device.type} tensors") from None
    backend = getattr(backend, "wrapped_pg", backend)  # PyTorch's debugging wraps it
    return type(backend).__name__.removeprefix("ProcessGroup"), backend


class Copies:
    """All ranks of the team's group ask for the same kinds in the same order.

    Users of one group share each kind. Ranks collect a dropped model at different times, so its
    copy cannot be destroyed then; it serves the next model.
    """

    def __init__(self, team: Team, device: torch.device) -> None:
        self.team, self.device = team, device
        self.name, self.backend = backend_of(team.group, device)
        self.made: dict[Kind, Any] = {}

    def get(self, kind: Kind) -> Any:
        if kind == _OWN:
            return self.team.group
        capturing = is_capturing(self.device)
        if kind not in self.made:
            if capturing:
                raise InputError("this setting needs a new communicator: use it before the capture")
            self.team.agree("making a communicator", priority=kind[0], blocks=kind[1])
            self.made[kind] = self._elsewhere(kind) or self._make(*kind)
            _in_use[self] = None
        group, limit = self.made[kind], self.backend.options._timeout
        if capturing:
            _captured.add(group)
        if group._get_backend(self.device).options._timeout != limit:  # the program changed it
            group.set_timeout(limit)
        return group

    def keep(self, kinds: Collection[Kind] = (), failed: bool = False) -> None:
        """Destroys the others. After a failure the ranks are out of step, so none is waited for."""
        world: Any = dist.distributed_c10d._world
        spare = [k for k, group in self.made.items() if k not in kinds and group not in _captured]
        dropped = {kind: self.made.pop(kind) for kind in spare}
        unused = [group for kind, group in dropped.items() if not self._elsewhere(kind)]
        if failed:
            abort_all(unused)
        for group in unused:
            if not failed:
                wait(self.device)
                group.shutdown()
            for table in (world.pg_map, world.pg_group_ranks, world.pg_backend_config):
                table.pop(group, None)
        if not self.made:
            _in_use.pop(self, None)

    def abort(self) -> None:
        """A watch's thread calls it, to end the kernels that wait for a missing rank."""
        abort_all(list(self.made.values()))

    @contextlib.contextmanager
    def limited(self, seconds: float) -> Iterator[None]:
        """gloo cannot be aborted, so its own limit has to end a wait for a missing rank."""
        if self.name != "Gloo":
            yield
            return
        usual = self.backend.options._timeout
        self._limit(min(usual, datetime.timedelta(seconds=max(seconds, 0.001))))
        try:
            yield
        finally:
            self._limit(usual)

    def _limit(self, limit: datetime.timedelta) -> None:
        self.backend.set_timeout(limit)
        for group in self.made.values():
            group.set_timeout(limit)

    def _elsewhere(self, kind: Kind) -> Any:
        place = self.team.group, self.device
        alike = (each for each in _in_use if (each.team.group, each.device) == place)
        return next((each.made[kind] for each in alike if kind in each.made), None)

    def _make(self, priority: bool, blocks: int | None) -> Any:
        team, store = self.team, self.team.own_store()
        label = f"{team.group.group_name}.warpsmith.{int(priority)}.{blocks}"
        backend: Any
        if self.name == "NCCL":
            options = nccl_options(self.backend.options, priority, blocks)
            options.global_ranks_in_group, options.group_name = list(team.ranks), label
            torch.cuda.empty_cache()  # NCCL's buffers do not come from PyTorch's allocator
            backend = type(self.backend)(store, team.rank, team.size, options)
        elif self.name == "Gloo":  # it has neither knob
            backend = type(self.backend)(store, team.rank, team.size, self.backend.options._timeout)
        else:
            raise InputError(f"priority and blocks need NCCL, and this group runs on {self.name}")
        group: Any = dist.ProcessGroup(store, team.rank, team.size)
        backend_type = getattr(dist.ProcessGroup.BackendType, self.name.upper())
        group._set_default_backend(backend_type)
        group._register_backend(torch.device(self.device.type), backend_type, backend)
        group._set_group_name(label)
        # What PyTorch looks up to describe a group. It gets no place among the names, since later
        # groups are named by their count.
        world: Any = dist.distributed_c10d._world
        for table in (world.pg_map, world.pg_group_ranks, world.pg_backend_config):
            table[group] = table[team.group]
        return group


def nccl_options(theirs: Any, priority: bool, blocks: int | None) -> Any:
    options = type(theirs)(is_high_priority_stream=priority)
    options.config, options._timeout = theirs.config, theirs._timeout  # the first is copied
    if blocks:
        options.config.min_ctas = options.config.max_ctas = blocks
    return options


@atexit.register
def _close() -> None:
    """A program that has destroyed its group has ended in good order, and its copies follow."""
    for group in _captured:  # or its destructor would wait for a graph that is freed after it
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    for copies in list(_in_use):
        if not is_alive(copies.team.group):
            copies.keep()
