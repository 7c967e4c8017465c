"""Joins the partitions into one kernel, with the shared memory that they pass tiles through."""

import re
from collections.abc import Iterator

import torch

from warpsmith.compiler.emit.hopper.consumer import Consumer
from warpsmith.compiler.emit.hopper.design import Design
from warpsmith.compiler.emit.hopper.producer import Producer
from warpsmith.compiler.emit.libraries import parts_of
from warpsmith.compiler.emit.source import Source, comment
from warpsmith.compiler.emit.triton_emitter import IMPORTS
from warpsmith.compiler.emit.triton_ops import helpers_for, type_name
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Tensor

GLUON_IMPORTS = """from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
"""
MAIL_SLOTS = 2
CONTROL_WORDS = 4  # before those for each block and item


def emit_hopper(design: Design, name: str) -> Source:
    """The kernel's last tensor is its `control` array, and its last scalar is `redo`."""
    source, kernel = Source(name, ""), design.kernel
    laid_out = [target.value for fused in design.operands.before for target in fused.targets]
    read = [*(t for t in kernel.tensors() if t not in kernel.written()), *laid_out]
    names = {t: f"x{n}" for n, t in enumerate(read)}
    names |= {t: f"y{n}" for n, t in enumerate(kernel.written())}
    producer, consumer = Producer(design, source, names), Consumer(design, source, names)
    bodies = {"produce": producer.print(), "consume": consumer.print()}
    shared = dict(_shared_memory(design, producer))
    words = build.add(design.items if design.redoes else 0, build.const(design.most_blocks))
    source.tensors["control"] = Tensor("control", (build.add(words, CONTROL_WORDS),), torch.int32)
    source.scalars |= {"items": design.items, "patience": design.patience(), "redo": build.ZERO}
    wide = producer.vectorised | consumer.vectorised
    source.general = [n for n in source.scalars if not re.fullmatch(r"s\d+", n) and n not in wide]
    known = [*source.tensors, *source.scalars, *shared]
    uses = {
        part: [n for n in known if re.search(rf"\b{n}\b", body)] for part, body in bodies.items()
    }
    functions = [
        f"@gluon.jit\ndef {name}_{part}({', '.join(uses[part])}"
        f"{', GROUP: gl.constexpr' * (part == 'consume')}):\n{body}\n"
        for part, body in bodies.items()
    ]
    main = [
        *(comment(f"from {line}") for line in kernel.sources),
        f"@gluon.jit(do_not_specialize={source.general})",
        f"def {name}({', '.join([*source.tensors, *source.scalars])}):",
        *(f"    {line}" for line in _start(design, name, shared, uses)),
    ]
    functions.append("\n".join([*main, ""]))
    code = "\n".join(functions)
    parts = [*parts_of(f"{__package__}.library", code), *helpers_for(code)]
    source.text = "\n\n".join([IMPORTS + GLUON_IMPORTS, *parts, *functions])
    return source


def _shared_memory(design: Design, printer: Producer) -> Iterator[tuple[str, str]]:
    memory = design.memory
    buffers = [(b, ring.slots) for ring in memory.all_rings() for b in ring.distinct]
    for buffer, slots in (*buffers, *((buffer, 1) for buffer in memory.staged.values())):
        source, tile = printer.described(buffer.box), ", ".join(map(str, buffer.box.tile))
        new = "new_tiles" if len(buffer.box.tile) == 2 else "new_vectors"
        yield buffer.name, f"{new}({source}.dtype, {slots * buffer.each}, {tile})"
    for held, name in memory.parked.items():
        height, width = memory.tile_of(held)
        yield name, f"new_tiles({type_name(held.value[0])}, {design.groups}, {height}, {width})"
    if design.summed:
        yield "ones", f"new_ones({memory.summed_depth})"
    for ring in memory.all_rings():
        writers = 1 + sum(b.box.parts for b in ring.distinct if b.box.pages)
        yield ring.name, f"new_ring({ring.slots}, {writers}, {design.groups})"
    if design.skipping:
        yield "mail", f"new_mail({MAIL_SLOTS})"
        yield "mail_ring", f"new_ring({MAIL_SLOTS}, 1, {design.groups})"


def _start(
    design: Design, name: str, shared: dict[str, str], uses: dict[str, list[str]]
) -> Iterator[str]:
    if design.redoes:
        yield "if redo != 0 and gl.load(control + REDO_SOME) == 0:"
        yield "    return"
    yield "gl.store(control + FINISHED + gl.program_id(0), 0)"
    yield from (f"{variable} = {text}" for variable, text in shared.items())
    yield "hopper.fence_async_shared()"
    _, many, few = design.registers
    calls = [
        (f"{name}_consume", [*uses["consume"], f"gl.constexpr({group})"], 4, many)
        for group in range(design.groups)
    ]
    calls.append((f"{name}_produce", uses["produce"], 1, few))
    calls.append(("watchdog", ["control", "patience", f"gl.constexpr({len(calls)})"], 1, few))
    yield "gl.warp_specialize("
    yield "    ["
    yield from (f"        ({function}, ({', '.join(args)}))," for function, args, *_ in calls)
    yield "    ],"
    yield f"    {[call[2] for call in calls[1:]]},"
    yield f"    {[call[3] for call in calls[1:]]},"
    yield ")"
