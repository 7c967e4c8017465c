"""Prints the warp that chooses a block's items and copies their tiles in."""

from collections.abc import Sequence

from warpsmith.compiler.emit.hopper.boxes import Pages
from warpsmith.compiler.emit.hopper.operands import wave
from warpsmith.compiler.emit.hopper.partition import FIRST_ITEM, Partition
from warpsmith.compiler.emit.hopper.rings import Buffer, Ring
from warpsmith.compiler.emit.hopper.sweeps import Sweep, Unit
from warpsmith.compiler.ir.nodes import Expr
from warpsmith.compiler.schedule.tiling import power_of_two


class Producer(Partition):
    """Its block of rows is the item's, so the loops' bounds cover every group."""

    def layout(self, dims: Sequence[Expr]) -> str:
        return "WARP"

    def block(self, axis: Expr) -> str:
        return str(power_of_two(self.design.span(axis)))

    def _stride(self, axis: Expr) -> str:
        return str(self.design.span(axis))

    def place_rows(self, tile: str) -> None:
        self._open(self.rows, tile, True)
        name, span = self.rows.value, self.design.span(self.rows)
        if span != power_of_two(span):
            self.line(f"{name}_inside = {name}_inside & ({name} - {name}_start < {span})")

    def print(self) -> str:
        design = self.design
        for ring in self.memory.all_rings():
            self.line(f"{ring.name}_turn = 0")
            for n in range(len(self._place(ring)) * (ring.kept and not ring.pinned)):
                self.line(f"{ring.name}_place{n} = -1")
        self.open_whole_axes()
        if design.skipping:
            self._choose_items()
        else:
            with self.each_dealt_item():
                self.open_item()
                self._units(design.units, None)
        self.line("finish(control)")
        return self.text()

    def _choose_items(self) -> None:
        """Items differ in weight, so a block takes the next that is left, and tells its groups."""
        words = self.mail_names()
        self.line("mail_turn = 0")
        self.line("item = gl.program_id(0)")
        with self.under("while item < items:"):
            with self.under("if is_wanted(control, item, redo):"):
                self.locate_item()
                self.open_item()
                for sweep in self.design.skipping:
                    self._find_skipped(sweep)
                self.line(f"mail_turn = post(mail, mail_ring, mail_turn, ({', '.join(words)}))")
                self._units(self.design.units, None)
            self.line("item = next_item(control, redo)")
        self.line("post(mail, mail_ring, mail_turn, (item,))")

    def _find_skipped(self, sweep: Sweep) -> None:
        assert sweep.sorting is not None
        start, first, sure_first, sure_last, last, stop = map(self.integer, sweep.sorting[:6])  # type: ignore[arg-type]
        first = self.fresh(f"tl.where(redo == 0, {first}, {start})").text
        last = self.fresh(f"tl.where(redo == 0, {last}, {stop})").text
        ends = ", ".join([start, first, sure_first, sure_last, last, stop])
        self.line(f"{', '.join(self.order_names(sweep))} = rotation({ends})")
        self.settle_edges(sweep)

    def _units(self, units: Sequence[Unit], level: Expr | None, done: Sequence[Ring] = ()) -> None:
        """Fill this level's rings in the order of their first use."""
        filled = set(done)
        for unit in units:
            rings = [
                r for r in self.memory.rings_in([unit]) if r.level is level and r not in filled
            ]
            for ring in sorted(rings, key=lambda ring: ring.wave or 0):
                self._fill(ring)
            filled.update(rings)
            if isinstance(unit, Sweep) and self._below(unit):
                self._sweep(unit)

    def _below(self, sweep: Sweep) -> list[Ring]:
        inner = [
            ring for unit in sweep.body if isinstance(unit, Sweep) for ring in self._below(unit)
        ]
        return [*(r for r in self.memory.rings_in([sweep]) if r.level is sweep.axis), *inner]

    def _sweep(self, sweep: Sweep) -> None:
        name = sweep.axis.value
        own = [ring for ring in self.memory.rings_in(sweep.body) if ring.level is sweep.axis]
        waves = {wave(dot) for _, dot in self.design.late(sweep).values()}
        late = [ring for ring in own if ring.wave in waves]
        common = self.memory.rings_in(sweep.variants[-1])
        masks = [ring for ring in own if ring not in common and not ring.pinned]
        if not sweep.skips:
            self.find_order(sweep)
        pinned = [ring for ring in own if ring.pinned]
        if pinned:
            with self.under(FIRST_ITEM), self.under(f"for {name}_step in range({name}_count):"):
                self.open_step(sweep, f"{name}_step", False)
                for ring in pinned:
                    self._copy(ring)
        for ring in own:
            if ring.kept and not ring.pinned:
                self._compare_place(ring)
        with self.under(f"for {name}_step in range({name}_count):"):
            self.open_step(sweep, f"{name}_step", False)
            if masks:
                with self.under(f"if {name}_step < {name}_edges:"):
                    for ring in masks:
                        self._fill(ring)
            self._units(sweep.body, sweep.axis, [*late, *masks, *pinned])
            if late:
                with self.under(f"if {name}_step > 0:"):
                    self._fill_late(sweep, f"{name}_step - 1", late)
        if late:
            self._fill_late(sweep, f"{name}_count - 1", late)

    def _fill_late(self, sweep: Sweep, step: str, rings: Sequence[Ring]) -> None:
        self.open_step(sweep, step, False)
        for ring in rings:
            self._fill(ring)

    def _place(self, ring: Ring) -> list[str]:
        """Where a ring's tiles lie, along all but its own loop."""
        axes = [axis for buffer in ring.buffers.values() for axis in buffer.box.window.axes]
        tiles = self.kernel.tiles
        moving = (
            a for a in axes if a is not ring.level and a in tiles and tiles[a].place != "whole"
        )
        return [self.start_of(axis) for axis in moving]

    def _compare_place(self, ring: Ring) -> None:
        places = {f"{ring.name}_place{n}": at for n, at in enumerate(self._place(ring))}
        self.line(f"{ring.name}_stays = {' & '.join(f'({a} == {b})' for a, b in places.items())}")
        self.line(f"{', '.join(places)} = {', '.join(places.values())}")

    def _fill(self, ring: Ring) -> None:
        if not ring.kept:
            self._copy(ring)
            return
        with self.under(f"if {ring.name}_stays:"):
            self.line(f"{ring.name}_turn = offer_again({ring.name}, {ring.name}_turn)")
        with self.under("else:"):
            self._copy(ring)

    def _copy(self, ring: Ring) -> None:
        name, buffers = ring.name, ring.distinct
        whole = sum(buffer.bytes for buffer in buffers if buffer.box.pages is None)
        self.line(f"slot, full, {name}_turn = reserve({name}, {name}_turn, {whole})")
        for buffer in buffers:
            if buffer.box.pages is not None:
                self._copy_pages(buffer, buffer.box.pages)
                continue
            for group in range(buffer.each):
                below = f" + {group * self.design.blocks[self.rows]}" * bool(group)
                starts = [
                    self.start_of(a) + below * (a is self.rows) for a in buffer.box.window.axes
                ]
                slot = f"slot * {buffer.each} + {group}" if buffer.each > 1 else "slot"
                self.line(
                    f"tma.async_copy_global_to_shared({self.described(buffer.box)}, "
                    f"[{', '.join(starts)}], full, {buffer.name}.index({slot}))"
                )

    def _copy_pages(self, buffer: Buffer, pages: Pages) -> None:
        box = buffer.box
        height = box.shape[-2]
        with self.under(f"for part in range({box.parts}):"):
            self.line(f"position = {self.start_of(pages.axis)} + part * {height}")
            last = f"{self.length(pages.axis)} - 1"
            self.values[pages.number] = self.fresh(f"tl.minimum(position, {last}) // {pages.size}")
            page = self.value(pages.index).text
            self.line(
                f"page = page_at({page}, {self.scalar(pages.pool.extent)}, position <= {last})"
            )
            known = {pages.pool: "page", pages.line: f"position % {pages.size}"}
            starts = [known.get(axis) or self.start_of(axis) for axis in box.window.axes[:-1]]
            self.line(
                f"copy_page({self.described(box)}, ({', '.join(starts)},), page, "
                f"{self.start_of(box.window.axes[-1])}, full, {buffer.name}.index(slot), part)"
            )
