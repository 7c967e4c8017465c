"""Prints one thread's unrolled work inside its walk.

A block has `lanes` neighbouring values of the kept axes, and its other threads take neighbouring
steps of the walk. `pieces` such blocks share a walk.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.emit.cuda.accesses import WARP, Accesses, Pointer, Rows, Vector
from warpsmith.compiler.emit.cuda.ops import FLOATS, literal, template, type_name
from warpsmith.compiler.emit.index_width import magnitude
from warpsmith.compiler.emit.source import Source, comment
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import INDEX, Expr, Tensor, postorder
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.window_space import Sliding
from warpsmith.compiler.schedule.window_unroll import Rank, Unrolled

MOST_SHARED = 48 * 1024  # bytes that a block gets without asking
LINE = 128  # bytes that the cache fetches for a warp's request
AHEAD = 16  # registers' worth of loads that are issued before the work that precedes them


@dataclass
class Frame:
    """What a kernel is printed for, besides its work."""

    name: str
    sources: Sequence[str]
    narrow: bool  # positions fit 32 bits
    pieces: Expr
    partial: Tensor | None  # where each block leaves its sums


@dataclass
class _Section:
    """The lines before the walk, or inside it."""

    lines: list[str] = field(default_factory=list)
    shared: int = 0  # bytes for each warp
    rows: dict[Pointer, tuple[Rows, int]] = field(default_factory=dict)


def emit_cuda(work: Unrolled, schedule: Sliding, frame: Frame, sizes: Sizes) -> Source:
    return _Printer(work, schedule, frame, sizes).emit()


class _Printer:
    def __init__(self, work: Unrolled, schedule: Sliding, frame: Frame, sizes: Sizes) -> None:
        self.work, self.schedule, self.frame = work, schedule, frame
        self.source = Source(frame.name, "")
        self.accesses = Accesses(sizes)
        self.walked = frozenset(work.walked)
        self.before, self.inside = _Section(), _Section()
        self.names: dict[object, str] = {axis: axis.value for axis in (*work.kept, *work.walked)}
        self.names |= {var: f"sums[{var.value}]" for var in work.sums}
        self.nodes = postorder([*work.stores.values(), *work.sums.values()], _has_operands)
        self.loads = self.accesses.vectors((e for e in self.nodes if e.op == "load"), whole=False)
        self.stores = self.accesses.vectors(work.stores, whole=True)
        self.homes = {load: (v, place) for v in self.loads for place, load in v.members}
        self.index = "int" if frame.narrow else "long long"
        read = dict.fromkeys(vector.pointer.tensor for vector in self.loads)
        written = dict.fromkeys(vector.pointer.tensor for vector in self.stores)
        self.tensors = {t: f"x{n}" for n, t in enumerate(read)}
        self.tensors |= {t: f"y{n}" for n, t in enumerate(written)}
        self.tensors |= {frame.partial: "partial"} if frame.partial else {}
        if any(tensor.dtype not in FLOATS for tensor in written):
            raise Unsupported("the cuda emitter stores only floats of 16 and 32 bits")

    def _section(self, expr: Expr) -> _Section:
        fixed = self.walked.isdisjoint(expr.axes)
        return self.before if fixed else self.inside

    def _define(self, key: object, section: _Section, kind: str, text: str, letter: str) -> str:
        name = self.names[key] = f"{letter}{len(self.names)}"
        section.lines.append(f"{kind} {name} = {text};")
        return name

    def _type(self, expr: Expr) -> str:
        bounded = expr.dtype == INDEX and magnitude(expr) is not None
        return self.index if bounded else type_name(expr.dtype)

    def value(self, expr: Expr) -> str:
        if expr in self.names:
            return self.names[expr]
        if expr.op == "const":
            return literal(expr)
        if expr.on_host:
            name = self.names[expr] = f"s{len(self.source.scalars)}"
            self.source.scalars[name] = expr
            return name
        if expr.op == "load":
            vector, place = self.homes[expr]
            text = f"element<{type_name(expr.value.dtype)}>({self._loaded(vector)}, {place})"
        else:
            operands = [self._operand(arg, expr) for arg in expr.args]
            text = template(expr).format(*operands, type=self._type(expr))
        return self._define(expr, self._section(expr), self._type(expr), text, "t")

    def _operand(self, arg: Expr, user: Expr) -> str:
        if _is_term(arg, user) and self._section(arg) is self._section(user):
            return " * ".join(map(self.value, arg.args))
        widened = user.dtype == arg.dtype == INDEX and self._type(user) != self._type(arg)
        return f"({self._type(user)})" * widened + self.value(arg)

    def _address(self, pointer: Pointer) -> str:
        if pointer not in self.names:
            text = f"{self.tensors[pointer.tensor]} + {self.value(pointer.base)}"
            self._define(pointer, self._section(pointer.base), "auto", text, "p")
        return self.names[pointer]

    def _at(self, vector: Vector) -> tuple[str, bool]:
        """Its address, and whether that is in shared memory."""
        staged = (vector.pointer, "row") in self.names
        start = self.names[vector.pointer, "row"] if staged else self._address(vector.pointer)
        step = f" {'-' if vector.offset < 0 else '+'} {abs(vector.offset)}"
        return start + step * bool(vector.offset), staged

    def _loaded(self, vector: Vector) -> str:
        if vector not in self.names:
            at, staged = self._at(vector)
            test = "" if vector.inside is build.TRUE else f", {self.value(vector.inside)}"
            text = f"load{'_shared' * staged}<{vector.width}>({at}{test})"
            self._define(vector, self._section(vector.members[0][1]), "auto", text, "v")
        return self.names[vector]

    def _store(self, vector: Vector) -> None:
        values = ", ".join(self.value(self.work.stores[target]) for _, target in vector.members)
        at, staged = self._at(vector)
        call = f"store_shared({at}" if staged else f"store({at}, {self.value(vector.inside)}"
        self.inside.lines.append(f"{call}, {values});")

    def _stage(self, vectors: Sequence[Vector], stored: bool) -> None:
        """Give room in shared memory to the rows among these, and fetch those that are read."""
        if self.schedule.lanes < WARP or not self.work.kept:
            return
        groups = defaultdict(list)
        for vector in vectors:
            groups[vector.pointer].append(vector)
        for pointer, group in groups.items():
            rows = self.accesses.rows(group, self.work.kept[-1], stored)
            section = self._section(pointer.base)
            if rows is None or (stored and section is self.before):
                continue
            if (section.shared + rows.room) * self.schedule.threads > MOST_SHARED * WARP:
                continue
            section.rows[pointer] = rows, section.shared
            kind = f"{type_name(pointer.tensor.dtype)}*"
            row = f"({kind})(rows + {section.shared} + lane * {rows.pitch})"
            self._define((pointer, "row"), section, "auto", row, "row")
            section.shared += rows.room
            if not stored:
                section.lines.append(self._move("fetch_rows", pointer, section))

    def _move(self, function: str, pointer: Pointer, section: _Section) -> str:
        rows, start = section.rows[pointer]
        arguments = f"rows + {start}, {self._address(pointer)}, lane"
        return f"{function}<{rows.length}, {rows.pitch}>({arguments});"

    def _prefetch(self) -> None:
        """Ask for each line that the next step surely reads. Its neighbours ask for the rest."""
        lines: dict[Pointer, dict[int, int]] = defaultdict(dict)
        for vector in self.loads:
            pointer = vector.pointer
            if vector.inside is build.TRUE and self._section(pointer.base) is self.inside:
                line = vector.offset * pointer.tensor.dtype.itemsize // LINE
                lines[pointer].setdefault(line, vector.offset)
        if not lines:
            return
        later = {a: build.axis(f"next_{a.value}", a.extent) for a in self.work.walked}
        self.names |= {axis: axis.value for axis in later.values()}
        self.walked |= set(later.values())
        stride, steps = self._walk()
        self.inside.lines.append(
            f"{self.index} next = step + {stride} < {steps} ? step + {stride} : step;"
        )
        self.inside.lines += self._unflattened("next", [*later.values()])
        for pointer, offsets in lines.items():
            start = self._address(Pointer(pointer.tensor, build.substitute(pointer.base, later)))
            self.inside.lines += [f"prefetch({start} + {at});" for at in offsets.values()]

    def _walk(self) -> tuple[str, str]:
        """How far a thread goes from one step to its next, and the number of steps."""
        walkers = self.schedule.threads // self.schedule.lanes
        steps = build.product(axis.extent for axis in self.work.walked)
        return self.value(build.mul(self.frame.pieces, walkers)), self.value(steps)

    def _work(self) -> None:
        """Everything is done as soon as its loads allow, which run a little ahead."""
        self._stage(self.loads, stored=False)
        self._stage(self.stores, stored=True)
        staging = [section for section in (self.before, self.inside) if section.rows]
        if self.schedule.prefetch:
            self._prefetch()
        for section in staging:
            section.lines.append("await_copies();")
        ranks = self.work.ranks
        arrivals = {v: min(ranks(load) for _, load in v.members) for v in self.loads}
        loads = sorted(self.loads, key=arrivals.__getitem__, reverse=True)
        terms = {arg for e in self.nodes for arg in e.args if _is_term(arg, e)}
        tasks: list[tuple[Rank, Expr | Vector]] = [
            (ranks(e), e) for e in self.nodes if e.reads and e not in terms
        ]
        for vector in self.stores:
            tasks.append((max(ranks(self.work.stores[t]) for _, t in vector.members), vector))
        issued: list[Vector] = []
        for rank, task in sorted(tasks, key=lambda task: task[0]):
            issued = [vector for vector in issued if arrivals[vector] > rank]
            while loads and sum(map(_registers, issued)) < AHEAD:
                self._loaded(vector := loads.pop())
                issued += [vector] * (arrivals[vector] > rank)
            if isinstance(task, Vector):
                self._store(task)
            else:
                self.value(task)
        updates = [f"{self.names[var]} = {self.value(new)};" for var, new in self.work.sums.items()]
        self.inside.lines += updates
        for section in staging:
            section.lines.append("__syncwarp();")
        for pointer in dict.fromkeys(vector.pointer for vector in self.stores):
            if pointer in self.inside.rows:
                self.inside.lines.append(self._move("flush_rows", pointer, self.inside))

    def _unflattened(self, position: str, axes: Sequence[Expr]) -> list[str]:
        lines, unsigned = [], f"({'unsigned' if self.frame.narrow else 'unsigned long long'})"
        moving = [axis for axis in axes if axis.extent is not build.ONE]
        position = unsigned + position
        for axis in reversed(moving):
            extent = self.value(axis.extent)
            rest = "" if axis is moving[0] else f" % {extent}"
            lines.append(f"{self.index} {axis.value} = {position}{rest};")
            position = f"{position} / {extent}"
        return lines[::-1]

    def _body(self) -> list[str]:
        work, index, lanes = self.work, self.index, self.schedule.lanes
        threads, walkers = self.schedule.threads, self.schedule.threads // lanes
        kept = build.product(axis.extent for axis in work.kept)
        self.before.lines += self._unflattened("kept", work.kept)
        self.inside.lines += self._unflattened("step", work.walked)
        self._work()
        tiles, count = self.value(build.ceil_div(kept, lanes)), self.value(kept)
        stride, steps = self._walk()
        room = max(self.before.shared, self.inside.shared)
        table = 4 * lanes * (len(work.sums) | 1) * bool(work.sums)
        shared = max(room * threads // WARP, table)
        lines = [f"__shared__ __align__(16) char memory[{shared}];"] * bool(shared)
        lines += [
            f"int lane = threadIdx.x % {lanes}, walker = threadIdx.x / {lanes};",
            f"{index} piece = blockIdx.x / {tiles}, kept = blockIdx.x % {tiles} * {lanes} + lane;",
        ]
        lines += [f"char* rows = memory + walker * {room};"] * bool(room)
        lines += [f"float sums[{len(work.sums)}] = {{}};"] * bool(work.sums)
        start = f"{index} step = piece * {walkers} + walker"
        walk = f"for ({start}; step < {steps}; step += {stride}) {{"
        inner = [*self.before.lines, "#pragma unroll 1", walk, *_indented(self.inside.lines), "}"]
        lines += [f"if (kept < {count}) {{", *_indented(inner), "}"]
        if work.sums:
            to = f"partial + (piece * {count} + kept - lane) * {len(work.sums)}ll"
            valid = f"minimum<{index}>({count} - kept + lane, {lanes})"
            lines.append(f"store_sums<{threads}, {lanes}>(sums, memory, {to}, {valid});")
        return lines

    def emit(self) -> Source:
        body, source, schedule = self._body(), self.source, self.schedule
        source.tensors = {name: tensor for tensor, name in self.tensors.items()}
        parameters = [
            f"{'const ' * name.startswith('x')}{type_name(tensor.dtype)}* {name}"
            for tensor, name in self.tensors.items()
        ]
        parameters += [f"{self._scalar_type(e)} {name}" for name, e in source.scalars.items()]
        head = [f"//{comment(f'from {line}')[1:]}" for line in self.frame.sources]
        head += [
            '#include "library.cuh"',
            "",
            f"KERNEL({schedule.threads}, {schedule.residents})",
            f"{source.name}({', '.join(parameters)}) {{",
        ]
        source.text = "\n".join([*head, *_indented(body), "}", ""])
        return source

    def _scalar_type(self, expr: Expr) -> str:
        return "int" if expr.dtype == torch.bool else self._type(expr)


def _has_operands(expr: Expr) -> bool:
    return expr.reads and expr.op not in ("load", "var")


def _is_term(arg: Expr, user: Expr) -> bool:
    """A product is printed inside its sum, where it becomes one instruction."""
    return user.op == "add" and arg.op == "mul" and arg.dtype == torch.float32 and arg.reads


def _registers(vector: Vector) -> int:
    return -(-vector.width * vector.pointer.tensor.dtype.itemsize // 4)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
