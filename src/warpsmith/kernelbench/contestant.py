"""The solution's process. It does what the referee asks, and decides nothing about values."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from warpsmith.base import cache, settings
from warpsmith.kernelbench import clock, compatible, guards, rehearsal, sharing, sources, windows
from warpsmith.kernelbench.player import Draw, Player, construct
from warpsmith.kernelbench.verdict import Failed
from warpsmith.kernelbench.wire import Channel, Tensors

Answer = tuple[dict[str, Any], Tensors]


class _Contestant:
    """Each public method is a request. Tensors that come with one are in `given`."""

    def __init__(
        self, code: str, device: torch.device, dtype: torch.dtype, channel: Channel
    ) -> None:
        self.code, self.device, self.dtype, self.channel = code, device, dtype, channel
        self.given: Tensors = {}
        self.patches = contextlib.ExitStack()  # they last as long as the process
        self.globals: guards.Globals | None = None

    def start(self, step: int) -> Answer:
        sharing.start(self.device, step)
        return {}, {}

    def window(self, ticket: str | None) -> Answer:
        window = windows.accept(ticket, self.device) if ticket else None
        if window is not None:
            self.channel.window = window
        elif self.channel.window is not None:
            windows.pin(self.channel.window)
        return {"accepted": window is not None}, {}

    def compile(self, problem: str, strict: bool, unshrunk: str | None) -> Answer:
        cpu = self.device.type == "cpu"
        if cpu and "triton" in self.code:
            self.patches.enter_context(_interpreting())
        full = _sizes(vars(sources.run(unshrunk, "problem"))) if unshrunk else {}
        self.problem = sources.run(problem, "problem")
        original = dict(vars(self.problem))
        if strict:
            self.globals = guards.Globals()
        else:
            self.upstream = compatible.Evaluation(self.problem, self.device, self.dtype)
        # KernelBench runs all but Triton among the problem's names, and solutions rely on that.
        shared = not strict and "triton" not in self.code
        names = vars(self.problem) if shared else dict(original)
        with _build_folder(self.code):
            as_cpu = cpu and not sources.has_cuda_source(self.code)
            module = sources.run(self.code, "solution", names, as_cpu)
        for name, value in _sizes(names).items():  # a solution often repeats the problem's sizes
            if value == full.get(name):
                names[name] = original[name]
        self.kind = getattr(module, "ModelNew", None)
        if not callable(self.kind):
            raise Failed("compile_error", "it does not define ModelNew")
        return {}, {}

    def evaluate(self, timed_calls: int) -> Answer:
        return self.upstream.run(self.kind, timed_calls), {}

    def construct(self) -> Answer:
        self.model = construct(self.problem, self.kind, self.device, self.dtype)
        return {}, {}

    def rehearse(self) -> Answer:
        rehearsal.rehearse(self.problem, self.model, self.device, self.dtype)
        return {}, {}

    def profile(self) -> Answer:
        from warpsmith.kernelbench import profiling

        self.globals = None  # nothing is judged here
        player = Player(self.problem, self.kind, self.device, self.dtype, self.model)
        player.prepare(Draw(0))
        return profiling.observe(player.model, player.inputs), {}

    def pair(self) -> Answer:
        self.player = Player(self.problem, self.kind, self.device, self.dtype, self.model)
        self.player.pair(self.given)
        return {"paired": list(self.player.pairing.names), "more": bool(self.player.untried)}, {}

    def pair_again(self) -> Answer:
        self.player.pair_again(self.given)
        return {"more": bool(self.player.untried)}, {}

    def load(self) -> Answer:
        player = self.player
        player.load(self.given)
        player.untried = player.pairings.swaps(player.pairing)
        return {"more": bool(player.untried)}, {}

    def prepare(self, **draw: Any) -> Answer:
        self.player.prepare(Draw(**draw))
        return {}, {}

    def check(self, poison: list[int]) -> Answer:
        results = self.player.check(lambda: guards.poison(self.device, poison))
        return {"faults": self.player.faults}, results

    def gradients(self, seed: int) -> Answer:
        return {}, self.player.gradients(seed)

    def mark(self) -> Answer:
        self.player.mark()
        return {}, {}

    def timed(self) -> Answer:
        return {"ms": self.player.timed()}, {}

    def sample(self, seed: int) -> Answer:
        player = self.player
        player.inspect()
        return {"faults": player.faults, "updated": player.updated()}, player.sample(seed)

    def share(self) -> Answer:
        share, player = None, self.player
        # A profiler that cannot start is not the solution's fault.
        with torch.no_grad(), contextlib.suppress(RuntimeError):
            share = clock.profiled_share(
                lambda: player.model(*player.inputs), self.device, self.code
            )
        return {"share": share}, {}

    def release(self) -> Answer:
        self.player.release()
        return {}, {}


def main(code: str, device: torch.device, dtype: torch.dtype, channel: Channel) -> None:
    built = _built(code)
    settings.replace_environment(
        {
            "TORCH_CUDA_ARCH_LIST": "9.0" if device.type == "cpu" else "",
            **settings.toolchain_environment(),
            "HOME": str(Path.cwd()),
            "TORCH_EXTENSIONS_DIR": str(built / "extensions"),
            "TRITON_CACHE_DIR": str(built / "triton"),
            "TRITON_INTERPRET": str(int(device.type == "cpu")),
            "TORCHINDUCTOR_CACHE_DIR": str(built / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its pool would count as the solution's threads
            "WARPSMITH_CACHE_DIR": str(settings.cache_dir()),
        }
    )
    contestant = _Contestant(code, device, dtype, channel)
    while True:
        request, contestant.given = channel.receive(device)
        name = request.pop("do")
        try:
            answer = getattr(contestant, name)(**request)
            if contestant.globals and name != "timed":  # the referee's own clock is running
                contestant.globals.check()
        except BaseException as error:
            usual: Any = "compile_error" if name == "compile" else "runtime_error"
            failure = sources.blame(error, usual, device)
            words = {"detail": failure.detail, "error": sources.error_name(error)}
            answer = {"failed": failure.reason, **words}, {}
        channel.send(*answer)
        del answer


def _sizes(names: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> bool:
        return all(map(plain, value)) if isinstance(value, tuple | list) else type(value) is int

    return {name: value for name, value in names.items() if plain(value)}


def _built(code: str) -> Path:
    """Each solution has its own folder, since many give their extensions one name."""
    return settings.cache_dir() / "solutions" / cache.digest(code, torch.__version__)


@contextlib.contextmanager
def _build_folder(code: str) -> Iterator[None]:
    with cache.lock("solutions", _built(code).name):
        # PyTorch waits for ever on the lock file of a build that was killed.
        for stale in _built(code).glob("extensions/*/lock"):
            stale.unlink()
        yield


def _interpreting() -> contextlib.AbstractContextManager[None]:
    """With libdevice and bfloat16 mended. It cannot time, so the first configuration is taken."""
    try:
        from triton.runtime.autotuner import Autotuner

        from warpsmith.compiler.emit.interpreter import interpreting
    except ImportError:
        return contextlib.nullcontext()
    Autotuner._bench = lambda *_, **__: [1.0, 1.0, 1.0]
    return interpreting()
