"""Prints a warpgroup's work: the tile IR's arithmetic, around products that run by themselves."""

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence

import torch

from warpsmith.compiler.emit.hopper.operands import wave
from warpsmith.compiler.emit.hopper.partition import FIRST_ITEM, Partition
from warpsmith.compiler.emit.hopper.rings import AFTER_ALL, Ring
from warpsmith.compiler.emit.hopper.sweeps import (
    Check,
    Sweep,
    Unit,
    accumulation,
    assigned_in,
    exprs_in,
    trailing,
)
from warpsmith.compiler.emit.source import Value
from warpsmith.compiler.emit.triton_ops import narrowed, type_name
from warpsmith.compiler.ir.nodes import Expr, find, postorder
from warpsmith.compiler.schedule.tiles import Assign


class Consumer(Partition):
    leaves = (*Partition.leaves, "shared")
    step = ""  # the innermost loop's counter
    launch: int | None = None  # which of the two is being printed, where they are printed apart

    def layout(self, dims: Sequence[Expr]) -> str:
        if len(dims) == 2:
            return "TILE"
        if dims[0] is self.rows:
            return "ROW"
        return "COLUMN" if dims[0] in self.design.columns else "APART"

    def place_rows(self, tile: str) -> None:
        groups = self.design.groups
        self._open(self.rows, f"({tile} * {groups} + GROUP)" if groups > 1 else tile, True)
        if bands := self.kernel.bands:  # the last item may have groups past the end
            self.line(
                f"{bands.axis.value}_inside = {self.rows.value}_start < {self.length(self.rows)}"
            )
            self.padded.add(bands.axis)

    def print(self) -> str:
        design = self.design
        for ring in self.memory.all_rings():
            self.line(f"{ring.name}_turn = 0")
        self.open_whole_axes()
        self._compute_once()
        if design.alternates:
            with self.under(f"if GROUP == {design.groups - 1}:"):
                self.line("give_turn(0)")
        self._items()
        if design.alternates:
            with self.under("if GROUP == 0:"):
                self.line("take_turn(0)")
        if self.memory.staged:
            self.line("tma.store_wait(0)")
        self.line("finish(control)")
        return self.text()

    def _items(self) -> None:
        """A short item feels each test of `redo`, so there each launch has a loop of its own."""
        units = self.design.units
        start, short = self.design.ending or (len(units), ())
        launches = {"if redo == 0:": (*units[:start], *short), "else:": units} if short else {}
        if launches and self.design.pipeline.joined and not self.design.pipeline.overlap:
            for launch, (header, own) in enumerate(launches.items()):
                self.launch = launch
                with self.under(header), self._each_item():
                    self.open_item()
                    self._units(own, None)
            return
        with self._each_item():
            self.open_item()
            self._units(units, None, slice(start))
            for header, own in launches.items():
                with self.under(header):
                    self._units(own, None, slice(start, None))

    def _compute_once(self) -> None:
        """Scalars that are the same for all items."""
        exprs = exprs_in(self.design.units)
        for expr in postorder(exprs, lambda e: e.op != "shared"):
            if expr.axes or not expr.reads or find([expr], "var", "dot"):
                continue
            if all(self.kernel.tiles[axis].place == "whole" for axis in find([expr], "axis")):
                self.value(expr)

    @contextlib.contextmanager
    def _each_item(self) -> Iterator[None]:
        if not self.design.skipping:
            with self.each_dealt_item():
                yield
            return

        def collect() -> None:
            self.line("letter, mail_turn = collect(mail, mail_ring, mail_turn)")
            for n, name in enumerate(self.mail_names()):
                self.line(f"{name} = word(letter, {n})")

        self.line("mail_turn = 0")
        collect()
        with self.under("while item < items:"):
            yield
            collect()

    # Rings

    def _operand_rings(self, units: Sequence[Unit], level: Expr | None) -> list[Ring]:
        return [r for r in self.memory.rings_in(units) if r.level is level and r.wave is not None]

    def _acquire(self, rings: Sequence[Ring]) -> None:
        for name in (ring.name for ring in rings):
            self.line(f"{name}_slot, {name}_turn = acquire({name}, {name}_turn)")

    def _release(self, rings: Sequence[Ring]) -> None:
        for ring in rings:
            if ring.has_loads:  # or the next copy can overtake the reading
                self.line("hopper.fence_async_shared()")
            self.line(f"release({ring.name}, {ring.name}_slot)")

    def _tile(self, feed: Expr, dims: Sequence[Expr]) -> str:
        """A feed's tile in shared memory, with its axes in this order."""
        ring = self.memory.rings[feed]
        buffer = ring.buffers[feed]
        slot = (self.step or "0") if ring.pinned else f"{ring.name}_slot"
        slot += f" * {buffer.each} + GROUP" * (buffer.each > 1)
        if (
            self.step
            and ring.level is None
            and ring.wave is not None
            and max(buffer.box.tile) > 128
        ):
            slot = f"unhoisted({slot}, {self.step}, redo)"
        return f"{buffer.name}.index({slot})" + ".permute((1, 0))" * (buffer.box.dims != (*dims,))

    # Values

    def _compute(self, expr: Expr) -> Value:
        if expr.op != "held":
            return super()._compute(expr)
        if name := self.memory.parked.get(expr):
            self.line(f"park({name}.index(GROUP), {self._narrow(expr)})")
            return Value(f"{name}.index(GROUP)", expr.args[1:])
        return self.fresh(f"as_operand({self._narrow(expr)}, {expr.value[1]})", expr.args[1:])

    def _narrow(self, held: Expr) -> str:
        """A left operand in the product's type."""
        tile, dims, dtype = held.args[0], held.args[1:], held.value[0]
        value = self.value(tile)
        as_loaded = tile.op == "load" and tile.value.dtype == dtype and value.dims == dims
        if as_loaded and not find([tile], "checked"):
            return f"{value.text}_raw"
        return narrowed(self._spread(value, dims, tile.dtype), dtype)

    def load(self, expr: Expr) -> Value:
        ring = self.memory.rings.get(expr)
        if ring is None:
            return super().load(expr)
        dims, name = self.kernel.dims(expr.axes), f"t{self.temporaries + 1}_raw"
        if len(dims) == 1:
            part = ".slice(GROUP * 64, 64)" * (dims[0] is self.rows)
            return self.fresh(f"{self._tile(expr, dims)}{part}.load({self.layout(dims)})", dims)
        own = [ring] if ring.wave is None and not ring.pinned else []
        self._acquire(own)
        self.line(f"{name} = {self._tile(expr, dims)}.load(TILE)")
        self._release(own)
        if expr.dtype == torch.bool:
            return self.fresh(f"{name} != 0", dims)
        if expr.value.dtype == torch.bfloat16:
            return self.fresh(f"widened({name})", dims)
        return self.fresh(f"{name}.to({type_name(expr.dtype)})", dims)

    def across(self, expr: Expr, term: Value) -> Value:
        """Along a row, first over runs of 16 columns: eight chains of work a thread, not two."""
        axis, dims = expr.args[0], (self.rows, expr.args[0])
        if term.dims != dims or self.design.blocks[axis] < 64 or expr.dtype.itemsize != 4:
            return super().across(expr, term)
        runs = self._reduced(
            expr, f"{term.text}.reshape([64, {self.design.blocks[axis] // 16}, 16])", 1
        )
        return self.fresh(f"as_row({self._reduced(expr, self.fresh(runs).text, 1)})", (self.rows,))

    def store(self, target: Expr, value: Value) -> None:
        buffer = self.memory.staged.get(target)
        if buffer is None:
            return super().store(target, value)
        dims, dtype = self.kernel.dims(target.axes), target.value.dtype
        tile = narrowed(self._spread(value, dims, target.dtype), dtype)
        tiles = [self.fresh(tile + ".to(tl.uint8)" * (dtype == torch.bool)).text]
        box, memory = buffer.box, f"{buffer.name}.index(GROUP)"
        if box.tile[1] < self.design.blocks[box.dims[1]]:
            self.line(f"{buffer.name}_left, {buffer.name}_right = halves({tiles[0]})")
            tiles = [f"{buffer.name}_left", f"{buffer.name}_right"]
        for n, part in enumerate(tiles):
            turned = memory + ".permute((1, 0))" * (box.dims != dims)
            if others := self.design.copies_between():
                self.line(f"tma.store_wait({others})")
            self.line(f"{'park' if others else 'stage'}({turned}, {part})")
            starts = ", ".join(map(self.start_of, box.window.axes)) + f" + {box.tile[1]}" * n
            self.line(
                f"tma.async_copy_shared_to_global({self.described(box)}, [{starts}], {memory})"
            )

    # Products

    def _operands(self, dot: Expr, held: str | None = None) -> str:
        axis, left, right = dot.args
        cols = self.kernel.dims(dot.axes)[1]
        if held is None:
            shared = left.op == "shared"
            held = self._tile(left, (self.rows, axis)) if shared else self.value(left).text
        return f"{held}, {self._tile(right, (axis, cols))}"

    def _product_name(self) -> str:
        self.temporaries += 1
        return f"product{self.temporaries}"

    def _wait(self, pending: int, names: Sequence[str]) -> None:
        """Nothing that `names` hold may be touched before the wait, or computed after it."""
        listed = ", ".join(dict.fromkeys(names))
        self.line(f"{listed} = hopper.warpgroup_mma_wait({pending}, deps=[{listed}])")

    @contextlib.contextmanager
    def _turn(self, wanted: bool = True) -> Iterator[None]:
        if wanted and self.design.alternates:
            self.line("take_turn(GROUP)")
        yield
        if wanted and self.design.alternates:
            self.line(f"give_turn((GROUP + 1) % {self.design.groups})")

    def _pending(self, exprs: Sequence[Expr]) -> list[Expr]:
        needed = postorder(exprs, lambda e: e not in self.values and e.op != "shared")
        return [expr for expr in needed if expr not in self.values]

    def _read_ahead(self, exprs: Sequence[Expr]) -> None:
        """Vectors are asked for while a product runs, which hides their latency."""
        for expr in self._pending(exprs):
            vector = expr.op == "load" and len(self.kernel.dims(expr.axes)) < 2
            if vector and expr not in self.memory.rings and not find([expr], "dot", "var"):
                self.value(expr)

    def _read_held(self, exprs: Sequence[Expr], closing: Sequence[Ring]) -> None:
        """Read what is in rings about to be freed, and tiles that have no barrier to wait for."""
        for expr in self._pending(exprs):
            if expr.op == "load" and (ring := self.memory.rings.get(expr)):
                at_hand = ring.pinned or (ring.level is not None and ring.wave == 0)
                if ring in closing or (at_hand and self._reads_early(expr)):
                    self.value(expr)

    def _reads_early(self, load: Expr) -> bool:
        return self.design.pipeline.joined and self.rows in load.axes

    def _prepare(self, dots: Sequence[Expr]) -> None:
        """Compute the operands that are in registers."""
        for dot in dots:
            if dot.args[1].op == "held":
                self.value(dot.args[1])

    def _products(
        self, unit: Unit, opening: Sequence[Ring], closing: Sequence[Ring], looped: bool
    ) -> None:
        """Run a statement's products, a wave at a time."""
        exprs = exprs_in([unit])
        pending = self._pending(exprs)
        sums = {
            parts[1]: (value, parts[0])
            for value in (exprs if isinstance(unit, Assign) else ())
            if (parts := accumulation(value)) and sum(parts[1] in e.args for e in pending) == 1
        }
        dots = [expr for expr in pending if expr.op == "dot"]
        waves = {*map(wave, dots), *(r.wave for r in opening), *(r.last_wave for r in closing)}
        for number in sorted(waves):  # type: ignore[type-var]
            names = {dot: self._product_name() for dot in dots if wave(dot) == number}
            self._acquire([ring for ring in opening if ring.wave == number and ring.has_loads])
            self._prepare([*names])
            weights = {dot.args[1].args[0] for dot in names} & self.design.summed
            adding = {e: self._product_name() for e in pending if _sums_one_of(weights, e)}
            totals = {dot: self.value(sums[dot][1]).text for dot in names if dot in sums}
            self._acquire([ring for ring in opening if ring.wave == number and not ring.has_loads])
            with self._turn(looped and bool(names)):
                for dot, name in names.items():
                    operands = self._operands(dot)
                    if dot in totals:
                        self.line(f"{name} = start_adding({operands}, {totals[dot]})")
                    else:
                        self.line(f"{name} = start_product({operands})")
                for total, name in adding.items():
                    tile = narrowed(self.value(total.args[1]).text, torch.bfloat16)
                    self.line(f"{name} = start_summing({tile}, ones)")
            ending = [ring for ring in closing if ring.last_wave == number]
            self._read_held(exprs, ending)
            if names:
                self._read_ahead(exprs)
                self._wait(0, [*names.values(), *adding.values()])
            self._release(ending)
            for total, name in adding.items():
                self.values[total] = self.fresh(f"any_column({name})", (self.rows,))
            for dot, name in names.items():
                result = sums[dot][0] if dot in sums else dot
                self.values[result] = self.fresh(f"as_tile({name})", self.kernel.dims(dot.axes))

    # Statements

    def _units(self, units: Sequence[Unit], level: Expr | None, only: slice = slice(None)) -> None:
        for n, unit in list(enumerate(units))[only]:
            own, earlier, later = (
                self._operand_rings(part, level) for part in ([unit], units[:n], units[n + 1 :])
            )
            opening = [ring for ring in own if ring not in earlier]
            closing = [ring for ring in own if ring not in later]
            if isinstance(unit, Sweep):
                self._sweep(unit, opening, closing)
                continue
            lasting = [ring for ring in closing if ring.last_wave == AFTER_ALL]
            closing = [ring for ring in closing if ring not in lasting]
            self._products(unit, opening, closing, level is not None)
            if isinstance(unit, Check):
                self._check(unit)
            else:
                self.statements([unit])
            self._release(lasting)

    def _check(self, check: Check) -> None:
        dims, matters = (self.rows,), "(redo == 0)"
        proof = self._spread(self.value(check.proof), dims, torch.bool)
        if (sweep := check.skipping) and sweep.sorting:
            every = f"{self.integer(sweep.sorting.stop)} - {self.integer(sweep.sorting.start)}"
            matters = f"({sweep.axis.value}_count < {every})"
        at = "REDO_ALL" if check.for_all else "FINISHED + gl.num_programs(0) + item"
        failed = self.fresh(f"~{proof} & {self.rows.value}_inside & {matters}", dims)
        self.line(f"ask_redo(control, {at}, {failed.text})")

    def _sweep(self, sweep: Sweep, opening: Sequence[Ring], closing: Sequence[Ring]) -> None:
        if not sweep.skips:
            self.find_order(sweep)
        if sweep.settled and self.design.pipeline.blind:
            peak = sweep.settled.peak.value
            self.line(f"{peak} = tl.where(redo == 0, {sweep.settled.guess!r}, {peak})")
        self._forget(assigned_in([sweep]))
        self._acquire(opening)
        for ring in self.memory.rings_in(sweep.body):
            if ring.pinned:
                with self.under(FIRST_ITEM), self.under(f"for _ in range({ring.slots}):"):
                    self.line(f"{ring.name}_turn = acquire({ring.name}, {ring.name}_turn)[1]")
        late = self.design.late(sweep)
        if late:
            self._overlap(sweep)
        else:
            for body in self._loops(sweep, "0"):
                self._units(body, sweep.axis)
        self._release(closing)
        if late:
            self._drain(late)

    def _loops(self, sweep: Sweep, start: str) -> Iterator[Sequence[Unit]]:
        """Open a loop for each variant in turn."""
        name = sweep.axis.value
        ranges = [(start, f"{name}_count", sweep.body, sweep.padded)]
        if sweep.plain is not None:
            ranges = [
                (start, f"{name}_edges", sweep.body, sweep.padded),
                (f"{name}_edges", f"{name}_count", sweep.plain, False),
            ]
            if start == "1" and not sweep.skips and not sweep.settled:
                del ranges[0]  # only the last tile overhangs, and it came first
            # Triton can crash on a load in a loop that it knows to be empty.
            elif sweep.settled and self.launch == 0 and self.design.pipeline.blind:
                del ranges[0]
            elif sweep.settled and self.launch == 1:
                del ranges[1]
        for first, stop, body, padded in ranges:
            if sweep.plain is not None:
                need = "need no" if body is sweep.plain else "may need a"
                self.line(f"# tiles that {need} mask" + " or maximum" * bool(sweep.settled))
            with self.under(f"for {name}_step in range({first}, {stop}):"):
                self.open_step(sweep, f"{name}_step", padded)
                outer, self.step = self.step, f"{name}_step"
                yield body
                self.step = outer

    def _overlap(self, sweep: Sweep) -> None:
        outer = dict(self.values)
        self.line("# the first tile, whose second product waits for the next")
        self.open_step(sweep, "0", sweep.padded)
        self._overlapped_step(sweep, sweep.body, first=True)
        self.values = outer
        for body in self._loops(sweep, "1"):
            self._overlapped_step(sweep, body, first=False)

    def _late_rings(self, late: Mapping[Expr, tuple[Expr, Expr]]) -> list[Ring]:
        return list(dict.fromkeys(self.memory.rings[dot.args[2]] for _, dot in late.values()))

    def _start_late(self, late: Mapping[Expr, tuple[Expr, Expr]]) -> dict[Expr, str]:
        self._acquire(self._late_rings(late))
        names = {var: self._product_name() for var in late}
        for var, (_, dot) in late.items():
            dtype, width = dot.args[1].value
            weights = f"unpaired({var.value}_weights, {type_name(dtype)})"
            operands = self._operands(dot, f"as_operand({weights}, {width})")
            self.line(f"{names[var]} = start_adding({operands}, {var.value})")
        return names

    def _finish_late(
        self, late: Mapping[Expr, tuple[Expr, Expr]], names: Mapping[Expr, str]
    ) -> None:
        self._wait(0, [*names.values()])
        self._release(self._late_rings(late))
        for var, name in names.items():
            self.line(f"{var.value} = as_tile({name})")

    def _overlapped_step(self, sweep: Sweep, body: Sequence[Unit], first: bool) -> None:
        """This tile's first product, then the last tile's second, beside this tile's arithmetic."""
        (assign,) = body
        assert isinstance(assign, Assign)
        late = trailing(sweep.axis, body)
        rings = self._late_rings(late)
        early = [ring for ring in self._operand_rings(body, sweep.axis) if ring not in rings]
        beside = [value for var, value in assign.values.items() if var not in late]
        beside += [dot.args[1].args[0] for _, dot in late.values()]
        dots = {e: self._product_name() for e in self._pending(beside) if e.op == "dot"}
        self._prepare([*dots])
        self._acquire(early)
        with self._turn(not first):
            for dot, name in dots.items():
                self.line(f"{name} = start_product({self._operands(dot)})")
            running = {} if first else self._start_late(late)
        self._read_ahead(beside)
        self._wait(len(running), [*dots.values()])
        self._release(early)
        for dot, name in dots.items():
            self.values[dot] = self.fresh(f"as_tile({name})", self.kernel.dims(dot.axes))
        done = [(self.value(expr), expr) for expr in beside]
        if not first:
            pinned = [value.text for value, e in done if value.dims and e.dtype == torch.float32]
            self._wait(len(running), pinned)
            self.line("keep_order(redo)")
            self._finish_late(late, running)
        for var, (_, dot) in late.items():
            self.line(f"{var.value}_weights = paired({self._narrow(dot.args[1])})")
        self.statements([Assign({**assign.values, **{var: c for var, (c, _) in late.items()}})])

    def _drain(self, late: Mapping[Expr, tuple[Expr, Expr]]) -> None:
        self.line("# the last tile's second product")
        self._finish_late(late, self._start_late(late))


def _sums_one_of(tiles: Container[Expr], expr: Expr) -> bool:
    return expr.op == "across" and expr.value == ("sum",) and expr.args[1] in tiles
