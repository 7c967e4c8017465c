"""The `cuda` emitter: a kernel with windows is nested, unrolled and printed as CUDA C++."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from warpsmith.base import cache
from warpsmith.base.driver import Prepared
from warpsmith.base.errors import Unsupported
from warpsmith.compiler.emit.arguments import arguments
from warpsmith.compiler.emit.cuda import runtime
from warpsmith.compiler.emit.cuda.kernel import Frame, emit_cuda
from warpsmith.compiler.emit.index_width import LIMIT, fits_32_bits
from warpsmith.compiler.emit.standalone import Launcher
from warpsmith.compiler.generate import Emitter, Generator
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, find
from warpsmith.compiler.ir.printer import Printer
from warpsmith.compiler.ir.shapes import flat_position
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.pool_space import space_of
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.space import Candidates, Schedule
from warpsmith.compiler.schedule.tiles import PIECE, Kernel, Store
from warpsmith.compiler.schedule.window_nest import Nest, has_windows, join_windows, nest_of
from warpsmith.compiler.schedule.window_space import Sliding
from warpsmith.compiler.schedule.window_unroll import Unrolled, unroll
from warpsmith.compiler.steps import UNNAMED, Launch, Step
from warpsmith.measure.devices import Device


class Cuda(Emitter):
    name, mark = "cuda", "sliding"

    def __init__(self, generator: Generator, offered: bool) -> None:
        super().__init__(generator, offered)
        self.nests: dict[Fused, Windows | str | None] = {}

    def windows(self, fused: Fused) -> "Windows | str | None":
        """The kernel as it sees it, or why it leaves it. None without windows."""
        if fused not in self.nests:
            self.nests[fused] = None
            if self.offered and has_windows(fused, self.sizes):
                simulated = self.generator.interpreted
                try:
                    self.nests[fused] = Windows(fused, self.sizes, self.device, simulated)
                except Unsupported as why:
                    self.leave(fused, why)
        return self.nests[fused]

    def leave(self, fused: Fused, why: Unsupported) -> None:
        self.nests[fused] = f"cuda: {why}"

    def join(
        self, stages: list[Fused], outputs: Sequence[Tensor], kept: set[Tensor]
    ) -> list[Fused]:
        return join_windows(stages, self.sizes)

    def key(self, fused: Fused) -> str | None:
        return windows.key() if isinstance(windows := self.windows(fused), Windows) else None

    def candidates(
        self, fused: Fused, may_split: bool, others: Callable[[], Candidates]
    ) -> Candidates:
        if not isinstance(windows := self.windows(fused), Windows):
            return others()
        *promising, last = (Schedule(sliding=s) for s in windows.space.candidates())
        return Candidates(promising or [last], last)

    def restored(self, fields: Mapping[str, Any]) -> Schedule:
        sliding = Sliding(**{**fields["sliding"], "runs": tuple(fields["sliding"]["runs"])})
        return super().restored({**fields, "sliding": sliding})

    def steps(self, fused: Fused, schedule: Schedule, role: str) -> list[Step]:
        windows = self.windows(fused)
        assert isinstance(windows, Windows) and schedule.sliding
        main, finishing = windows.steps(schedule.sliding, self.scratch)
        helper = self.generator.helper(schedule, self.generator.triton.plain)
        return [main, *(step for part in finishing for step in helper(part, "merge"))]


@dataclass(eq=False, kw_only=True)
class CudaStep(Step):
    """With no `device` it runs on the CPU, slowly, to be checked."""

    emitter: ClassVar[str] = "cuda"

    schedule: Sliding
    count: Expr  # of blocks
    device: Device | None

    def settings(self) -> dict[str, Any]:
        runs = "x".join(map(str, self.schedule.runs))
        return dataclasses.asdict(self.schedule) | {"runs": runs}

    def compile(self, values: Mapping[str, int], load: bool = False) -> None:
        if self.device is None:
            runtime.simulator(self.source)
        else:
            runtime.build(self.source.text, self.device)

    def spills(self, values: Mapping[str, int]) -> bool:
        text = self.source.text
        return bool(self.device and runtime.spilled_bytes(runtime.build(text, self.device)))

    def bind(self, values: Mapping[str, int], slots: Mapping[Tensor, int]) -> Launch:
        tensors, scalars = arguments(self.source, {}, values, slots), self.scalars(values)
        count, threads = build.host_value(self.count, values), self.schedule.threads
        if self.device is None:
            run = runtime.simulator(self.source)
            return lambda given: run(count, threads, *(given[x.slot] for x in tensors), *scalars)
        kernel = runtime.build(self.source.text, self.device).kernel(self.source.name)
        return Prepared(kernel, torch.cuda.current_device(), count, threads, [*tensors, *scalars])

    def definitions(self) -> Iterator[str]:
        kernel = self.source.text.replace('#include "library.cuh"\n', "")
        yield runtime.header("launcher.py")
        yield f"LIBRARY = {_quoted(runtime.header('library.cuh'))}"
        yield f"{self.source.name} = LIBRARY + {_quoted(kernel)}"

    def call(self, launcher: Launcher) -> Iterator[str]:
        name, shape = self.source.name, f"{launcher.python(self.count)}, {self.schedule.threads}"
        yield f'launch_cuda({name}, "{name}", {shape}, {", ".join(self._arguments(launcher))})'


def _quoted(text: str) -> str:
    return '"""\n' + text.replace("\\", "\\\\").replace('"""', r"\"\"\"") + '"""'


class Windows:
    """One kernel's nest. Raises Unsupported, with the reason, if the `cuda` emitter leaves it."""

    def __init__(self, fused: Fused, sizes: Sizes, device: Device, simulated: bool) -> None:
        runtime.check_available(device, simulated)
        self.fused, self.sizes, self.device, self.simulated = fused, sizes, device, simulated
        self.nest = nest_of(fused, sizes)
        if any(not sizes.count(load.value.shape) for load in find(self.nest.exprs(), "load")):
            raise Unsupported("it reads an empty tensor")
        self.space = space_of(self.nest, sizes, device)
        self.unrolled = functools.cache(lambda runs: unroll(self.nest, runs, sizes))

    def key(self) -> str:
        """Names the kernel and its size class, whatever program it came from."""
        sizes, exprs = self.sizes, self.nest.exprs()
        tensors = dict.fromkeys(load.value for load in find(exprs, "load"))
        plain = {t: Tensor(f"x{n}", t.shape, t.dtype) for n, t in enumerate(tensors)}
        exprs = build.rewrite(
            exprs, lambda e: build.load(plain[e.value], e.args) if e.op == "load" else None
        )
        show = Printer(exprs)
        texts = [*map(show, exprs), *show.take()]
        layouts = [
            (t.dtype, t in sizes.unaligned, *map(show, sizes.strides_of(t))) for t in tensors
        ]
        classes = [((sizes(a) - 1).bit_length(), show(a.extent)) for a in self.nest.axes]
        return cache.digest(*texts, str(layouts), str(classes), self.device.name)

    def steps(self, schedule: Sliding, scratch: Callable[[str], str]) -> tuple[Step, list[Fused]]:
        """The kernel, and the work that finishes its totals."""
        nest, sizes = self.nest, self.sizes
        work = self.unrolled(schedule.runs)
        pieces = build.const(self.space.pieces(schedule))
        kept = build.product(axis.extent for axis in work.kept)
        count = build.mul(build.ceil_div(kept, schedule.lanes), pieces)
        stores = [Store(target, value) for target, value in nest.stores]
        partial, finishing = None, []
        if nest.totals:
            shape = (pieces, kept, build.const(len(work.sums)))
            partial = Tensor(scratch("sums"), shape, torch.float32)
            finishing = list(_finishing(nest, schedule, work, partial))
            stores += [Store(build.load(partial, [build.ZERO] * 3), t.term) for t in nest.totals]
        sources = tuple(dict.fromkeys(line for part in self.fused.parts() for line in part.sources))
        kernel = Kernel({}, [], [*stores], sources)
        if not sizes.holds(build.apply("lt", count, LIMIT)):
            raise Unsupported("it would need too many blocks")
        # A thread counts one stride past the end of its walk.
        points = build.mul(build.product(axis.extent for axis in nest.axes), 2)
        narrow = fits_32_bits(kernel, sizes) and sizes.holds(build.apply("lt", points, LIMIT))
        frame = Frame(UNNAMED, sources, narrow, build.opaque(pieces), partial)
        source = emit_cuda(work, schedule, frame, sizes)
        code = source.text[source.text.index("KERNEL") :]
        source.name = f"ws_window_{cache.digest(code)[:6]}"
        source.text = source.text.replace(f"\n{UNNAMED}(", f"\n{source.name}(")
        why = "windows held in registers" + ", sums shared among blocks" * bool(nest.totals)
        device = None if self.simulated else self.device
        step = CudaStep(kernel, source, {}, why, schedule=schedule, count=count, device=device)
        return step, finishing


def _finishing(nest: Nest, schedule: Sliding, work: Unrolled, partial: Tensor) -> Iterator[Fused]:
    """Each total becomes a sum over the blocks' results, which lie as `unroll` numbered them."""
    runs = [build.const(run) for run in schedule.runs[: len(nest.kept)]]
    piece = build.axis(PIECE, partial.shape[0])
    counts = [build.product([*runs, *(tap.extent for tap in t.taps)]) for t in nest.totals]
    table = {}
    for total, start in zip(nest.totals, itertools.accumulate([build.ZERO, *counts], build.add)):
        outer, inner = (
            [build.apply(op, axis, run) for axis, run in zip(total.kept, runs, strict=True)]
            for op in ("floordiv", "mod")
        )
        place = flat_position([*inner, *total.taps], [*runs, *(tap.extent for tap in total.taps)])
        row = flat_position(outer, [axis.extent for axis in work.kept])
        term = build.load(partial, [piece, row, build.add(start, place)])
        table[total.reduction] = build.reduce("sum", piece, term)
    for fused in nest.finishing:
        yield dataclasses.replace(fused, values=tuple(build.replace(fused.values, table)))
