"""The `hopper` emitter: where pipelines apply, how they rank beside Triton, and their launch."""

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch

from warpsmith.base import footprint
from warpsmith.base.errors import Unsupported
from warpsmith.compiler.emit.arguments import Argument, Box, arguments, fetcher
from warpsmith.compiler.emit.hopper.design import Design
from warpsmith.compiler.emit.hopper.kernel import emit_hopper
from warpsmith.compiler.emit.standalone import Launcher
from warpsmith.compiler.generate import Emitter, Generator, around
from warpsmith.compiler.ir.build import host_value
from warpsmith.compiler.ir.nodes import Expr, Tensor, find
from warpsmith.compiler.schedule.convolutions import convolutions_in
from warpsmith.compiler.schedule.fuse import Fused
from warpsmith.compiler.schedule.pipelines import GROUP_ROWS, pipeline_candidates
from warpsmith.compiler.schedule.space import Candidates, Pipeline, Schedule
from warpsmith.compiler.schedule.sweep_loop import Sweep
from warpsmith.compiler.schedule.tiles import block
from warpsmith.compiler.schedule.tiling import Shape
from warpsmith.compiler.steps import (
    UNNAMED,
    Buffers,
    Launch,
    Step,
    TritonStep,
    call_lines,
    kind_of,
    named,
    why_of,
)

PIPELINED_WORK = 2**30  # multiplications; below this, a pipeline hardly repays its start
_DESCRIBE = """from triton.experimental.gluon.nvidia import hopper as hopper_host
def describe(view, box):
    view = view.view(torch.uint8) if view.dtype == torch.bool else view
    element = {1: gl.uint8, 2: gl.float16, 4: gl.float32}[view.itemsize]
    layout = gl.NVMMASharedLayout.get_default_for(box, element)
    return hopper_host.TensorDescriptor.from_tensor(view, box, layout)"""


class Hopper(Emitter):
    name, mark, prints_sweeps = "hopper", "pipeline", False

    def __init__(self, generator: Generator, offered: bool) -> None:
        super().__init__(generator, offered)
        self.pipelines = functools.cache(self._pipelines)

    def candidates(
        self, fused: Fused, may_split: bool, others: Callable[[], Candidates]
    ) -> Candidates:
        triton = self.generator.triton.plain(fused, may_split)
        if not may_split or not (hopper := self.pipelines(fused)[0]):
            return others()
        kernel = self.generator.lowered(fused, Shape()).kernel
        rows = self.sizes(kernel.dims(frozenset(kernel.grid))[0])
        dots = find(kernel.exprs(), "dot")
        work = max(self.sizes.count({*kernel.grid, *dot.axes, dot.args[0]}) for dot in dots)
        if self.generator.name == self.name:
            return Candidates(hopper, triton.last_resort)
        # A long, thin product has too few tiles to fill the GPU, unless its sum is split.
        thin = kind_of(kernel) == "product" and triton.promising[0].shape.splits > 1
        if rows < GROUP_ROWS or work < PIPELINED_WORK or (thin and hopper[0].shape.splits == 1):
            return Candidates([*triton.promising, *hopper[:2]], triton.last_resort)
        rivals = [s for s in triton.promising if not s.shape.skip][:1]
        return Candidates([*hopper, *triton.promising[:2], *rivals], triton.last_resort)

    def _pipelines(self, fused: Fused) -> tuple[list[Schedule], str | None]:
        """Its schedules, or else why it leaves a kernel with products."""
        generator = self.generator
        dots = find(generator.lowered(fused, Shape()).kernel.exprs(), "dot")
        if not dots or isinstance(fused, Sweep) or convolutions_in(fused.values):
            return [], None
        if self.device.capability != 90 and generator.name != self.name:
            return [], None
        lowered, check = generator.lowerer(fused, True), functools.partial(self._design, fused)
        try:
            self._check_available()
            found = pipeline_candidates(
                lowered, bool(fused.columns), self.sizes, self.device, check
            )
        except Unsupported as why:
            return [], f"hopper: {why}"
        except Exception as error:  # a fault in one emitter must not take the other with it
            return [], f"hopper: {error!r}"
        return found, None

    def _check_available(self) -> None:
        if not self.offered:
            raise Unsupported("the hopper emitter is not on offer")
        if self.device.capability != 90:
            raise Unsupported("this GPU is no H100 or H200")
        try:
            if not self.generator.interpreted:
                importlib.import_module("warpsmith.compiler.emit.hopper.runtime")
        except (ImportError, AttributeError) as error:
            raise Unsupported(f"this Triton lacks the Gluon of version 3.6 ({error})") from error

    def _design(self, fused: Fused, schedule: Schedule) -> Design:
        kernel = self.generator.lowered(fused, schedule.shape).kernel
        return Design(kernel, schedule, self.sizes, self.device, self.scratch)

    def check(self, fused: Fused, schedule: Schedule) -> None:
        self._check_available()
        self._design(fused, schedule)

    def restored(self, fields: Mapping[str, Any]) -> Schedule:
        return super().restored({**fields, "pipeline": Pipeline(**fields["pipeline"])})

    def excuse(self, fused: Fused, steps: Sequence[Step], failure: str | None) -> None:
        products = [step for step in steps if find(step.kernel.exprs(), "dot")]
        super().excuse(fused, products, self.pipelines(fused)[1] or failure)

    def steps(self, fused: Fused, schedule: Schedule, role: str) -> list[Step]:
        generator = self.generator
        lowered, design = generator.lowered(fused, schedule.shape), self._design(fused, schedule)
        helper = generator.helper(schedule, generator.candidates)
        copies = [step for part in design.operands.before for step in helper(part, "operand")]
        return around(lowered, [*copies, self._step(design, schedule)], helper)

    def _step(self, design: Design, schedule: Schedule) -> Step:
        kernel, options = design.kernel, {"num_warps": 4, "maxnreg": design.registers.launch}
        source = named(emit_hopper(design, UNNAMED), kernel, "")
        step = HopperStep(
            kernel,
            source,
            design.blocks,
            why_of(kernel, "") + ", no running maximum" * design.pipeline.settled,
            options=options,
            workers=design.workers,
            together=design.together,
            processors=self.device.processors,
            redoes=design.redoes,
            schedule=schedule,
        )
        if not self.generator.interpreted:
            from warpsmith.compiler.emit.hopper.runtime import GluonBinaries, respelt

            source.text = respelt(source.text)
            step.binaries = GluonBinaries(
                source,
                step.blocks,
                self.sizes.unaligned,
                options,
                self.device,
                self.generator.index,
            )
        return step


@dataclass(eq=False, kw_only=True)
class HopperStep(TritonStep):
    """As many blocks as `workers` share the items, or fewer under a footprint.

    A kernel that skips tiles or settles a maximum is launched twice. The second launch does in
    full the items for which that might have mattered, and ends at once if there are none.
    """

    emitter: ClassVar[str] = "hopper"
    shareable: ClassVar[bool] = False  # its control words have no slot to be compared by

    workers: Expr
    together: Expr  # blocks that keep a tile each are right only in whole sets
    processors: int
    redoes: bool
    schedule: Schedule

    @property
    def launches(self) -> int:
        return 1 + self.redoes

    @property
    def _control(self) -> Tensor:
        control = self.source.tensors["control"]
        assert isinstance(control, Tensor)
        return control

    def tensors(self) -> list[Tensor]:
        given = (t if isinstance(t, Tensor) else t.tensor for t in self.source.tensors.values())
        return [*self.kernel.tensors(), *(t for t in given if t != self._control)]

    def settings(self) -> dict[str, int]:
        assert self.schedule.pipeline is not None
        blocks = {block(axis).value: size for axis, size in self.blocks.items()}
        return blocks | {"stages": self.schedule.stages} | asdict(self.schedule.pipeline)

    def spills(self, values: Mapping[str, int]) -> bool:
        return self.binaries is not None and self.binaries.spills(self.scalars(values))

    def bind(self, values: Mapping[str, int], slots: Mapping[Tensor, int]) -> Launch:
        control = self._control
        tensors = arguments(self.source, self.blocks, values, {**slots, control: len(slots)})
        *scalars, _ = self.scalars(values)
        count, words = host_value(self.workers, values), host_value(control.shape[0], values)
        bind = self._simulated if self.binaries is None else self.binaries.bind
        together, pipeline = host_value(self.together, values), self.schedule.pipeline
        assert pipeline is not None
        room = count, self.processors, pipeline.residents, together

        @functools.cache
        def on(blocks: int) -> list[Launch]:
            return [bind(blocks, tensors, [*scalars, redo]) for redo in range(self.launches)]

        launches = on(count)
        allocate = torch.zeros if len(launches) > 1 else torch.empty
        result = slots[self.kernel.written()[0]]

        def launch(buffers: Buffers) -> None:
            buffers = [*buffers, allocate(words, dtype=torch.int32, device=buffers[result].device)]
            wanted = footprint.current
            for each in launches if wanted is None else on(wanted.workers(*room)):
                each(buffers)

        return launch

    def _simulated(
        self, count: int, tensors: Sequence[Argument], scalars: Sequence[float]
    ) -> Launch:
        from warpsmith.compiler.emit.simulator import Descriptor, simulate

        def describe(base: torch.Tensor, box: Box) -> Descriptor:
            base = base.view(torch.uint8) if base.dtype == torch.bool else base
            return Descriptor(base, box.shape, box.strides, box.tile)

        fetchers = [fetcher(tensor, describe) for tensor in tensors]

        def launch(buffers: Buffers) -> None:
            given = [*(fetch(buffers) for fetch in fetchers), *scalars]
            simulate(self.source.text, self.source.name, count, given)

        return launch

    def definitions(self) -> Iterator[str]:
        yield from (self.source.text, _DESCRIBE)

    def call(self, launcher: Launcher) -> Iterator[str]:
        words = launcher.listed(self._control.shape)
        kernel = f"{self.source.name}[({launcher.python(self.workers)},)]"
        given = [*self._arguments(launcher)[:-1], "redo"]
        yield f"control = torch.zeros({words}, dtype=torch.int32, device=device)"
        yield f"for redo in range({self.launches}):"
        yield from (f"    {line}" for line in call_lines(kernel, given, self.options))

    def _argument(self, name: str, launcher: Launcher) -> str:
        if name == "control":
            return name
        text, box = launcher.tensor(self.source.tensors[name]), self.source.boxes.get(name)
        return f"describe({text}, {list(box)})" if box else text
