"""Several judgements on one GPU: one runs kernels, while the others load, build and compile."""

import contextlib
import fcntl
from collections.abc import Callable, Iterator

import torch

from warpsmith.base import cache, settings
from warpsmith.measure import memory, turns

_ROOM = 0.7  # of the GPU's memory, which the next in turn can count on


def _context(device: torch.device) -> None:
    torch.ones(1, device=device)


def _cublas(device: torch.device) -> None:
    torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)


def _cudnn(device: torch.device) -> None:
    torch.conv2d(torch.ones(1, 8, 8, 8, device=device), torch.ones(8, 8, 3, 3, device=device))


# What a process pays for once, and need not pay for in its turn.
STARTS = (_context, _cublas, _cudnn)


def start(device: torch.device, step: int) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        STARTS[step](device)
        torch.cuda.synchronize(device)


def name_of(device: torch.device) -> str:
    """The same in every process, whichever GPUs it sees. Empty for a CPU."""
    if device.type != "cuda":
        return ""
    visible = settings.toolchain_environment().get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[device.index or 0].strip() if visible else str(device.index or 0)


class Gpu:
    """Locks among the judges that share a cache folder. On a CPU nobody ever waits.

    `waiting` is told when a wait starts and ends, since it counts against no time limit.
    """

    def __init__(self, device: torch.device, waiting: Callable[[bool], None]) -> None:
        self._device, self._name, self._waiting = device, name_of(device), waiting
        self._turn, self._holding, self._timing = contextlib.ExitStack(), False, False

    @contextlib.contextmanager
    def turn(self, parked: float = 0) -> Iterator[None]:
        """The turn to run kernels and to fill the memory.

        With `parked`, it is passed on while Dynamo compiles, if fewer bytes than that are in use
        or most of the memory is free all the same.
        """

        def switch(wanted: bool) -> None:
            if wanted or (parked and not self._timing and self._leaves_room(parked)):
                self._hold(wanted)

        self._hold(True)
        try:
            with contextlib.ExitStack() as stack:
                if parked:
                    stack.enter_context(turns.sharing(switch, self._device))
                    stack.enter_context(turns.held())
                try:
                    yield
                finally:
                    parked = 0  # leaving those must not pass the turn on before memory is free
        finally:
            memory.release()
            self._hold(False)

    def on_request(self) -> contextlib.AbstractContextManager[None]:
        """`turns.held()` then takes a turn, unless it is within one. `briefly()` needs none."""
        taken = False

        def switch(wanted: bool) -> None:
            nonlocal taken
            if wanted and not self._holding:
                with self.starting():
                    start(self._device, STARTS.index(_cudnn))
                self._hold(taken := True)
            elif taken and not wanted:
                self._hold(taken := False)

        return turns.sharing(switch, self._device, self.starting)

    def _leaves_room(self, parked: float) -> bool:
        if torch.cuda.memory_allocated() < parked:
            return True
        free, total = torch.cuda.mem_get_info(self._device)
        return free >= _ROOM * total

    def _hold(self, wanted: bool) -> None:
        if not wanted:
            self._turn.close()
        elif self._name and not self._holding:
            self._waiting(True)
            self._turn.enter_context(cache.lock("gpus", self._name))
            self._waiting(False)
        self._holding = wanted

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """For starting or ending CUDA, which needs no turn but would show in another's times."""
        with contextlib.ExitStack() as held:
            with self._lock("gate", fcntl.LOCK_EX):
                held.enter_context(self._lock("quiet", fcntl.LOCK_SH))
            yield

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Within a turn: lets the starts under way finish, and keeps others at the gate."""
        with self._lock("gate", fcntl.LOCK_EX), self._lock("quiet", fcntl.LOCK_EX):
            self._timing = True
            try:
                yield
            finally:
                self._timing = False

    @contextlib.contextmanager
    def _lock(self, kind: str, how: int) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            if self._name:
                path = settings.cache_dir() / "gpus" / cache.digest(self._name, kind)
                self._waiting(True)
                with contextlib.suppress(OSError):  # the turn's own lock warns of such a folder
                    path.parent.mkdir(parents=True, exist_ok=True)
                    fcntl.flock(held.enter_context(path.open("a")), how)
                self._waiting(False)
            yield
