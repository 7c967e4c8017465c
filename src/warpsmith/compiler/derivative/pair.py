"""From a program to the pair that trains it: a forward that saves a little, and a backward."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.derivative import prepare
from warpsmith.compiler.derivative.chunks import Chunks, cut, is_large
from warpsmith.compiler.derivative.inverse import with_known_places
from warpsmith.compiler.derivative.matrices import find_matrices
from warpsmith.compiler.derivative.reshaping import straighten
from warpsmith.compiler.derivative.responses import changes_nothing
from warpsmith.compiler.derivative.reverse import Reverse, active_tensors
from warpsmith.compiler.derivative.sheet import (
    Sheet,
    is_view,
    own_load,
    read_from_outside,
    readers_of,
)
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Tensor, compute_dtype
from warpsmith.compiler.ir.program import Definition, Program
from warpsmith.compiler.ir.shapes import indices_of
from warpsmith.compiler.schedule.partition import partition
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.traits import SLOW, traits_of

Order = tuple[int, ...]
SHORT_SUM = 8  # terms: such a sum is computed again, which costs less than reading it


@dataclass(frozen=True)
class Pair:
    """`forward` returns the program's outputs, and then what is saved.

    `backward` takes the inputs that it `reads`, the results of `forward` that it `keeps`, and the
    gradients of the `differentiable` outputs. Of its own results, each wanted input has the one
    that `gradients` names. If it only `scales`, its results are what it keeps times the gradient.
    """

    forward: Program | Chunks
    backward: Program | Chunks
    reads: tuple[int, ...]
    keeps: tuple[int, ...]
    differentiable: tuple[int, ...]
    gradients: Mapping[int, int]
    scales: bool = False


def differentiate(program: Program, wanted: Mapping[int, Order], sizes: Sizes) -> Pair:
    """`wanted` has the inputs that need gradients, by number, each with its order in memory."""
    found = _Derivation(program, wanted, sizes)
    with contextlib.suppress(Unsupported):
        return found.ahead()
    return found.apart()


class _Derivation:
    def __init__(self, program: Program, wanted: Mapping[int, Order], sizes: Sizes) -> None:
        self.program, self.wanted, self.sizes = program, wanted, sizes
        self.outputs = outputs = program.outputs
        given = {definition.tensor: definition for definition in program.definitions}
        self.plain = Sheet(with_known_places(d, given) for d in program.definitions)
        straighten(self.plain, outputs, sizes)
        self.sheet = sheet = self.plain.copy()
        self.stored = self._worth_saving()
        known = sheet.needed(outputs)
        matrices = find_matrices(known, outputs, sizes).every
        statistics = prepare.statistics_of(known, matrices)
        self.rows = prepare.name_row_values(sheet, known, matrices, statistics, sizes, SLOW)
        prepare.name_operands(sheet, sheet.needed(outputs))
        self.definitions = definitions = sheet.needed(outputs)
        found = find_matrices(definitions, outputs, sizes)
        self.matrices, self.deep = found.every | matrices, found.deep

        inputs = [program.inputs[n] for n in wanted]
        peaks = [
            d.tensor for d in definitions if d.body.op == "reduce" and d.body.value[0] != "sum"
        ]
        idle = {t for t in peaks if changes_nothing(t, definitions, outputs)}
        active = active_tensors([d for d in definitions if d.tensor not in idle], inputs)
        self.seeds = {
            t: Tensor(f"seed{n}", t.shape, t.dtype) for n, t in enumerate(outputs) if t in active
        }
        reverse = Reverse(sheet, definitions, active, self.matrices, sizes)
        self.gradients = reverse.run(self.seeds, inputs)
        self.places = reverse.places
        self.peaks = [t for t in peaks if not reverse.arriving[t] or t in idle]

    def _worth_saving(self) -> set[Tensor]:
        """What forward stores anyway, if it stands for more than one tensor of its size."""
        definitions = self.plain.needed(self.outputs)
        stages = partition(definitions, dict.fromkeys(self.outputs, math.inf), self.sizes)
        traits = traits_of(definitions, self.sizes)
        stored = (tensor for stage in stages for tensor in stage.stores)
        return {t for t in stored if traits[t].reduces or traits[t].reads > 1}

    def _is_saved(self, definition: Definition) -> bool:
        tensor, body = definition.tensor, definition.body
        if tensor in self.matrices or is_view(definition):
            return False
        if body.op != "reduce":
            return tensor in self.rows or tensor in self.stored
        follows = any(load.value in self.matrices for load in definition.loads)
        return follows or self.sizes(body.args[0]) > SHORT_SUM or self._shrinks(definition)

    def _shrinks(self, definition: Definition) -> bool:
        count = self.sizes.count
        return any(count(x.value.shape) > 2 * count(definition.axes) for x in definition.loads)

    def _results(self, sheet: Sheet) -> tuple[list[Tensor], tuple[Order, ...], dict[int, int]]:
        """The distinct gradients with their orders, and which one each input gets."""

        def origin(tensor: Tensor) -> Tensor:
            while is_view(copy := sheet[tensor]) and (base := copy.body.value) in sheet:
                alike = (base.shape, base.dtype) == (tensor.shape, tensor.dtype)
                if not alike or list(copy.body.args) != indices_of(copy.axes):
                    break
                tensor = base
            return tensor

        chosen: dict[tuple[Tensor, Order], Tensor] = {}
        numbers = {}
        for (n, order), gradient in zip(self.wanted.items(), self.gradients, strict=True):
            result = chosen.setdefault((origin(gradient), order), gradient)
            numbers[n] = list(chosen.values()).index(result)
        return list(chosen.values()), tuple(order for _, order in chosen), numbers

    def _advise(self, sheet: Sheet, definitions: Sequence[Definition], keep_rows: bool) -> None:
        """Matrices are redone where they are used, from vectors that are stored."""
        forward = {d.tensor for d in self.definitions}
        readers = readers_of(definitions)
        for definition in definitions:
            tensor = definition.tensor
            if tensor in self.matrices:
                sheet.change(tensor, role="" if is_view(definition) else "recomputed")
            elif keep_rows and tensor not in forward and not is_view(definition):
                is_row = any(self._spans_more(reader, tensor) for reader in readers[tensor])
                sheet.change(tensor, role="stored" if is_row else definition.role)

    def _spans_more(self, reader: Definition, tensor: Tensor) -> bool:
        # A single number is not worth a kernel of its own.
        few = 16 < self.sizes.count(tensor.shape) * 16 <= self.sizes.count(reader.axes)
        return few and reader.tensor in self.matrices and reader.body.op != "reduce"

    def _program(
        self, sheet: Sheet, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Program:
        return Program(tuple(inputs), tuple(sheet.needed(outputs, inputs)), tuple(outputs))

    def apart(self) -> Pair:
        """Forward saves its sums, and backward computes the matrices again."""
        sheet, plain, sizes = self.sheet.copy(), self.plain.copy(), self.sizes
        of_matrices = [
            t for t in self.peaks if any(x.value in self.matrices for x in sheet[t].loads)
        ]
        prepare.unscale_peaks(sheet, of_matrices, self.matrices, sizes)
        known = [*sheet.needed(self.outputs), *(sheet[place] for place in self.places)]
        stop = [d.tensor for d in known if self._is_saved(d)]
        stop = prepare.read_outputs_instead(sheet, stop, self.outputs, sizes)
        results, orders, numbers = self._results(sheet)
        prepare.merge_permutations(sheet, results, [*stop, *self.deep])
        self._advise(sheet, sheet.needed(results, stop), keep_rows=True)
        prepare.subtract_first(sheet, sheet.needed(results, stop), sizes)
        behind = sheet.needed(results, stop)
        statistics = prepare.statistics_of(known, self.matrices).intersection(stop)
        stop += prepare.name_row_values(sheet, behind, self.matrices, statistics, sizes)

        read = read_from_outside(sheet.needed(results, stop))
        saved = [tensor for tensor in read if tensor in sheet]
        for definition in sheet.needed(saved, plain.definitions):
            plain.definitions[definition.tensor] = dataclasses.replace(definition, role="")
        outputs = list(dict.fromkeys([*self.outputs, *saved]))
        wider = prepare.round_alike([plain, sheet], plain.needed(outputs), outputs)
        plain.rename(wider)
        sheet.rename(wider)

        inputs = self.program.inputs
        reads = [n for n, tensor in enumerate(inputs) if tensor in read]
        given = [*(inputs[n] for n in reads), *saved, *self.seeds.values()]
        exact = any(d.role == "recomputed" for d in sheet.needed(results, given))
        forward = dataclasses.replace(
            self._program(plain, inputs, outputs), orders=self._orders(outputs), exact=exact
        )
        backward = dataclasses.replace(
            self._program(sheet, given, results), orders=orders, exact=exact
        )
        deep = [wider.get(tensor, tensor) for tensor in self.deep]
        return Pair(
            forward,
            cut(backward, deep, sizes, once=False) if deep else backward,
            tuple(reads),
            tuple(map(outputs.index, saved)),
            tuple(map(outputs.index, self.seeds)),
            numbers,
        )

    def _orders(self, outputs: Sequence[Tensor]) -> tuple[Order, ...]:
        given = dict(zip(self.outputs, self.program.orders, strict=False))
        # What is saved beside an output of its shape is written by the same kernel.
        alike = {tensor.shape: order for tensor, order in given.items()}
        return tuple(given.get(tensor, alike.get(tensor.shape, ())) for tensor in outputs)

    def ahead(self) -> Pair:
        """A scalar's gradients are formed in the forward pass, and backward only scales them.

        That takes three products where computing a deep one again would take four.
        """
        seeds = list(self.seeds.values())
        if len(seeds) != 1 or seeds[0].shape or not any(is_large(t, self.sizes) for t in self.deep):
            raise Unsupported("there is no scalar, or no large product that is dear to redo")
        gradients = self.sheet.needed(self.gradients, (d.tensor for d in self.definitions))
        if any(definition.tensor.dtype == torch.float16 for definition in gradients):
            raise Unsupported("in float16 the gradients need the loss scale, which comes later")
        sheet, (seed,) = self.sheet.copy(), seeds
        sheet.definitions[seed] = Definition(seed, (), build.const(1, seed.dtype))
        results, orders, numbers = self._results(sheet)
        outputs = [*self.outputs, *results]
        prepare.merge_permutations(sheet, outputs, self.deep)
        self._advise(sheet, sheet.needed(outputs), keep_rows=False)
        joint = self._program(sheet, self.program.inputs, outputs)
        joint = dataclasses.replace(joint, orders=(*self._orders(self.outputs), *orders))
        forward = cut(joint, self.deep, self.sizes, once=True, wide=results)

        last, scaled = Sheet((), sheet.names), []
        units = (forward.whole if isinstance(forward, Chunks) else forward).outputs[-len(results) :]
        for result, unit in zip(results, units, strict=True):
            definition = dataclasses.replace(sheet[result], tensor=unit)
            weight = build.cast(build.load(seed, ()), compute_dtype(result.dtype))
            value = build.mul(own_load(definition), weight)
            scaled.append(
                last.define(definition.axes, value, definition.source, result.dtype).value
            )
        backward = dataclasses.replace(self._program(last, [*units, seed], scaled), orders=orders)
        keeps = tuple(range(len(self.outputs), len(outputs)))
        differentiable = tuple(map(outputs.index, self.seeds))
        return Pair(forward, backward, (), keeps, differentiable, numbers, scales=True)
