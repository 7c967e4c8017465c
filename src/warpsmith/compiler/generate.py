"""From fused expressions and a schedule to steps, and the two emitters that take any kernel."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from warpsmith.base import cache
from warpsmith.base.errors import Unsupported
from warpsmith.compiler.emit.torch_emitter import emit_torch
from warpsmith.compiler.emit.triton_convolutions import emit_triton
from warpsmith.compiler.ir.nodes import Tensor, find
from warpsmith.compiler.schedule.convolution_operands import Convolved, join_copies
from warpsmith.compiler.schedule.convolution_space import convolution_candidates
from warpsmith.compiler.schedule.convolution_tiling import lower_convolution
from warpsmith.compiler.schedule.convolutions import convolutions_in
from warpsmith.compiler.schedule.early import loads_first
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.in_place import picking
from warpsmith.compiler.schedule.lower import Lowered, lower
from warpsmith.compiler.schedule.piece_space import with_pieces
from warpsmith.compiler.schedule.pieces import Cutter
from warpsmith.compiler.schedule.pool_space import pool_tiles
from warpsmith.compiler.schedule.scan_loop import lower_scans, scan_candidates
from warpsmith.compiler.schedule.scans import has_scan
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.space import (
    Candidates,
    Lowerer,
    Schedule,
    gpu_blocks,
    gpu_candidates,
    torch_blocks,
)
from warpsmith.compiler.schedule.streamed import Streamer
from warpsmith.compiler.schedule.sweep_loop import Sweep, SweepTiling
from warpsmith.compiler.schedule.sweep_space import MERGE, sweep_candidates
from warpsmith.compiler.schedule.sweeps import join_sweeps
from warpsmith.compiler.schedule.tiles import Kernel
from warpsmith.compiler.schedule.tiling import GpuTiling, Shape, TorchTiling
from warpsmith.compiler.schedule.turning import turned_ahead
from warpsmith.compiler.schedule.window_nest import has_windows
from warpsmith.compiler.schedule.window_padding import padded_ahead
from warpsmith.compiler.steps import UNNAMED, Step, TritonStep, named, why_of
from warpsmith.measure.devices import Device

CPU_TILE = 2**18  # elements: a few such tiles fit a core's cache
GPU_TILE = 2**24  # for PyTorch tiles on a GPU, where each operation is a launch
SMALL_SCORES = 2**21  # below this, a summary of a mask costs more than it can save

Helper = Callable[[Fused, str], list[Step]]  # makes the steps that have a role beside a kernel
Row = TypeVar("Row", bound="Emitter")


class Emitter:
    """A row of `emitters.py`, made anew for each plan.

    It offers schedules, and makes steps of those that have its `mark`. The search times them
    beside the others', checks the winner against Triton, and says why it was passed over.
    """

    name: ClassVar[str]
    general: ClassVar[bool] = False  # it stays on offer when one before it is named
    prints_sweeps: ClassVar[bool] = True  # or none are made while it is named
    runs_on_cpu: ClassVar[bool] = False  # if only in Triton's interpreter
    schedule: ClassVar[type[Schedule]] = Schedule  # a subclass, if it needs fields of its own
    mark: ClassVar[str] = ""  # the field that is set in its schedules alone

    def __init__(self, generator: "Generator", offered: bool) -> None:
        self.generator, self.offered = generator, offered
        self.sizes, self.device, self.scratch = generator.sizes, generator.device, generator.scratch

    def join(
        self, stages: list[Fused], outputs: Sequence[Tensor], kept: set[Tensor]
    ) -> list[Fused]:
        """Joins stages that it can make one kernel of. `kept` is stored whatever is joined."""
        return stages

    def key(self, fused: Fused) -> str | None:
        """Needed only for a kernel that it does not see as tile loops."""
        return None

    def candidates(
        self, fused: Fused, may_split: bool, others: Callable[[], Candidates]
    ) -> Candidates:
        """`others` gives those of the emitters after it, to be returned where it does not apply."""
        return others()

    def check(self, fused: Fused, schedule: Schedule) -> None:
        """Raises Unsupported for a schedule of its own that another emitter would offer."""

    def restored(self, fields: Mapping[str, Any]) -> Schedule:
        """A schedule that was stored as JSON."""
        return self.schedule(**fields)

    def steps(self, fused: Fused, schedule: Schedule, role: str) -> list[Step]:
        raise NotImplementedError

    def excuse(self, fused: Fused, steps: Sequence[Step], failure: str | None) -> None:
        """Notes on steps that others made why it did not."""
        for step in steps:
            step.fallback = failure or step.fallback


class Generator:
    """One plan's emitters, and the tile loops that they share. With no name, all are on offer."""

    def __init__(
        self,
        table: Sequence[type[Emitter]],
        name: str | None,
        sizes: Sizes,
        device: Device,
        tf32: bool,
        interpreted: bool,
        index: int | None,  # which GPU
    ) -> None:
        self.name, self.sizes, self.device = name, sizes, device
        self.tf32, self.interpreted, self.index = tf32, interpreted, index
        self._lowerings: dict[tuple[Fused, Shape], Lowered | Unsupported] = {}
        self._numbers = itertools.count()
        first = [row.name for row in table].index(name) if name else 0
        self.emitters = [
            row(self, name in (None, row.name) or (row.general and n > first))
            for n, row in enumerate(table)
        ]
        self.offered = [emitter for emitter in self.emitters if emitter.offered]
        self.wants_sweeps = not name or table[first].prints_sweeps
        self.triton, self.torch = self.emitter(Triton), self.emitter(Torch)

    def emitter(self, row: type[Row]) -> Row:
        return next(emitter for emitter in self.emitters if isinstance(emitter, row))

    def scratch(self, wish: str) -> str:
        return f"{wish}.{next(self._numbers)}"

    def owner(self, schedule: Schedule) -> Emitter:
        return self._marked(vars(schedule))

    def _marked(self, fields: Mapping[str, Any]) -> Emitter:
        return next((each for each in self.emitters if fields.get(each.mark)), self.triton)

    def restored(self, stored: Mapping[str, Any]) -> Schedule:
        if not (owner := self._marked(stored)).offered:
            raise Unsupported(f"the {owner.name} emitter is not on offer")
        return owner.restored({**stored, "shape": Shape(**stored["shape"])})

    def key(self, fused: Fused) -> str:
        """Names a kernel and its size class, whatever program it came from."""
        return next(filter(None, (emitter.key(fused) for emitter in self.offered)))

    def candidates(self, fused: Fused, may_split: bool = True) -> Candidates:
        def ask(first: Emitter, *rest: Emitter) -> Candidates:
            return first.candidates(fused, may_split, functools.partial(ask, *rest))

        return ask(self.triton) if isinstance(fused, Sweep) else ask(*self.offered)

    def gpu_steps(self, fused: Fused, schedule: Schedule, role: str = "") -> list[Step]:
        if isinstance(fused, Sweep):
            return self.triton.sweep_steps(fused, schedule)
        return self.owner(schedule).steps(fused, schedule, role)

    def helper(self, schedule: Schedule, offer: Callable[[Fused, bool], Candidates]) -> Helper:
        """For the kernels around one that runs by `schedule`. Each takes the first on offer."""

        def steps(part: Fused, role: str) -> list[Step]:
            cuts = role == "operand" and schedule.shape.pieces  # its rows may be few and long
            promising, last_resort = offer(part, cuts or not role)
            # A product's other side is tuned along with it, where the same schedule suits both.
            alike = not role and schedule in (*promising, last_resort)
            return self.gpu_steps(part, schedule if alike else promising[0], role)

        return steps

    def lowered(self, fused: Fused, shape: Shape) -> Lowered:
        if (fused, shape) not in self._lowerings and convolutions_in(fused.values):
            self._lowerings[fused, shape] = lower_convolution(
                fused, self.sizes, shape, self.scratch
            )
        if has_scan(fused.values):
            return lower_scans(fused, self.sizes, shape, self.scratch, on_gpu=True)
        if (fused, shape) not in self._lowerings:
            try:
                copies: list[Fused] = []
                rest = fused
                if shape.turn:
                    copies, rest = turned_ahead(fused, self.sizes, self.scratch)
                lowered = lower(self._tiling(rest, shape), self.scratch)
                lowered = dataclasses.replace(lowered, copies=copies)
                if shape.pieces:
                    cutter = Streamer if shape.stream else Cutter
                    lowered = cutter(lowered, self.sizes, self.scratch).run()
                self._lowerings[fused, shape] = lowered
            except Unsupported as why:
                self._lowerings[fused, shape] = why
        found = self._lowerings[fused, shape]
        if isinstance(found, Unsupported):
            raise found
        return found

    def _tiling(self, fused: Fused, shape: Shape) -> GpuTiling:
        if isinstance(fused, Sweep):
            shape = dataclasses.replace(shape, sweep=max(shape.sweep, 2))
            return SweepTiling(fused, self.sizes, shape, self.scratch)
        return GpuTiling(fused, self.sizes, shape)

    def lowerer(self, fused: Fused, may_split: bool) -> Lowerer:
        def lowered(shape: Shape) -> Kernel | None:
            try:
                if shape.splits == 1 or may_split:
                    return self.lowered(
                        fused, dataclasses.replace(shape, splits=min(shape.splits, 2))
                    ).kernel
            except Unsupported:
                if shape == Shape():
                    raise
            return None

        return lowered


class Triton(Emitter):
    """Its schedules are those with no mark."""

    name, general, runs_on_cpu = "triton", True, True

    def __init__(self, generator: Generator, offered: bool) -> None:
        super().__init__(generator, offered)
        self.plain = functools.cache(self._plain)

    def join(
        self, stages: list[Fused], outputs: Sequence[Tensor], kept: set[Tensor]
    ) -> list[Fused]:
        if self.generator.wants_sweeps:
            start = picking(stages, kept)
            stages = [*stages[:start], *join_sweeps(stages[start:], outputs, self.sizes)]
        return join_copies(stages)

    def key(self, fused: Fused) -> str:
        kernel = self.generator.lowered(fused, Shape()).kernel
        bare = dataclasses.replace(kernel, sources=())
        source = emit_triton(bare, self.sizes, UNNAMED, self.device, False, self.generator.tf32)
        classes = [(self.sizes(axis) - 1).bit_length() for axis in kernel.tiles]
        kinds = [(tensor.dtype, tensor in self.sizes.unaligned) for tensor in kernel.tensors()]
        others = fused.stages if isinstance(fused, Sweep) else fused.parts()[1:2]
        columns = [self.generator.key(other) for other in others]
        return cache.digest(source.text, str(classes), str(kinds), self.device.name, *columns)

    def candidates(
        self, fused: Fused, may_split: bool, others: Callable[[], Candidates]
    ) -> Candidates:
        generator, plain = self.generator, self.plain(fused, may_split)
        if convolutions_in(fused.values) or generator.tf32 or not may_split:
            return plain

        def check(schedule: Schedule) -> None:
            generator.lowered(fused, schedule.shape)
            generator.owner(schedule).check(fused, schedule)

        kernel = generator.lowered(fused, Shape()).kernel
        promising = with_pieces(plain.promising, kernel, self.sizes, self.device, check)
        return Candidates(promising, plain.last_resort)

    def _plain(self, fused: Fused, may_split: bool) -> Candidates:
        """Its schedules, less those that cut a float32 product into pieces."""
        generator, sizes, device = self.generator, self.sizes, self.device
        if convolutions_in(fused.values):
            kernel = generator.lowered(fused, Shape()).kernel
            return convolution_candidates(kernel, sizes, device, isinstance(fused, Convolved))
        if isinstance(fused, Sweep):
            return sweep_candidates(generator.lowered(fused, Shape()).kernel, sizes, device)
        if has_scan(fused.values):
            return scan_candidates(fused, sizes, device, may_split)
        tiling = GpuTiling(fused, sizes, Shape())
        promising, last = gpu_candidates(tiling, generator.lowerer(fused, may_split), device)
        if small := pool_tiles(fused, generator.lowered(fused, Shape()).kernel, sizes):
            promising = list(dict.fromkeys([*small, *promising]))
        if may_split and turned_ahead(fused, sizes, str)[0]:
            promising = [*(schedule.reshaped(turn=True) for schedule in promising[:3]), *promising]
        return Candidates(promising, last)

    def steps(self, fused: Fused, schedule: Schedule, role: str) -> list[Step]:
        lowered = self.generator.lowered(fused, schedule.shape)
        # Its helpers are its own too: it must not fail for what only another emitter lacks.
        helper = self.generator.helper(schedule, self.plain)
        return around(lowered, [self._step(lowered.kernel, schedule, role)], helper)

    def sweep_steps(self, sweep: Sweep, schedule: Schedule) -> list[Step]:
        generator = self.generator
        if not schedule.shape.sweep:
            firsts = ((stage, generator.candidates(stage).promising[0]) for stage in sweep.stages)
            return [step for stage, first in firsts for step in generator.gpu_steps(stage, first)]
        lowered = generator.lowered(sweep, schedule.shape)
        main = self._step(lowered.kernel, schedule, "")
        return [main, *self.steps(lowered.after[0], MERGE, "merge")]

    def _step(self, kernel: Kernel, schedule: Schedule, role: str) -> Step:
        generator, sizes, device = self.generator, self.sizes, self.device
        kernel = loads_first(kernel) if schedule.early else kernel
        source = emit_triton(kernel, sizes, UNNAMED, device, schedule.descriptors, generator.tf32)
        source, blocks = named(source, kernel, role), gpu_blocks(kernel, schedule, sizes)
        options = {"num_warps": schedule.warps, "num_stages": schedule.stages}
        if schedule.registers:
            options["maxnreg"] = schedule.registers
        step = TritonStep(kernel, source, blocks, why_of(kernel, role), options=options)
        if not generator.interpreted:
            from warpsmith.compiler.emit.triton_runtime import Binaries

            step.binaries = Binaries(
                source, blocks, sizes.unaligned, options, device, generator.index
            )
        return step


class Torch(Emitter):
    """It has one way to run a kernel, so it offers the search nothing."""

    name, general, runs_on_cpu = "torch", True, True

    def only_steps(self, fused: Fused, role: str = "") -> list[Step]:
        if isinstance(fused, Sweep):
            return [step for stage in fused.stages for step in self.only_steps(stage)]
        parts = [fused.copy, fused] if isinstance(fused, Convolved) and fused.copy else [fused]
        if has_windows(fused, self.sizes):
            with contextlib.suppress(Unsupported):
                parts = [dataclasses.replace(part, columns=None) for part in fused.parts()]
                parts = [p for part in parts for p in padded_ahead(part, self.sizes, self.scratch)]
        return [step for part in parts for step in self._part_steps(part, role)]

    def _part_steps(self, fused: Fused, role: str) -> list[Step]:
        if has_scan(fused.values):
            lowered = lower_scans(fused, self.sizes, Shape(), self.scratch, on_gpu=False)
        else:
            lowered = lower(TorchTiling(fused, self.sizes, Shape()), self.scratch)
        scores = max(
            (self.sizes.count(dot.axes) for dot in find(lowered.kernel.exprs(), "dot")), default=0
        )
        if lowered.kernel.summarises and scores < SMALL_SCORES:
            lowered = lower(TorchTiling(fused, self.sizes, Shape(skip=False)), self.scratch)
        budget = GPU_TILE if self.device.is_gpu else CPU_TILE
        if fused.columns and not lowered.kernel.surely_skips:
            with contextlib.suppress(Unsupported):
                shape = Shape(band=math.isqrt(budget))
                lowered = lower(TorchTiling(fused, self.sizes, shape), self.scratch)
        kernel = lowered.kernel
        source = named(emit_torch(kernel, self.sizes, UNNAMED), kernel, role)
        blocks = torch_blocks(kernel, self.sizes, budget)
        step = Step(kernel, source, blocks, why_of(kernel, role))
        return around(lowered, [step], self.only_steps)


def around(lowered: Lowered, main: list[Step], helper: Helper) -> list[Step]:
    before = [step for part in lowered.copies for step in helper(part, "operand")]
    for part in lowered.before:
        before += helper(part, "offsets" if has_scan(part.values) else "summary")
    after = [step for part in lowered.after for step in helper(part, "merge")]
    return [*before, *main, *after, *(helper(lowered.apart, "") if lowered.apart else ())]
