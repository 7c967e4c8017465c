"""Decides which definitions are stored. All the others are recomputed where they are used.

Every choice here is legal; it changes only time and memory. Definitions are visited from the
outputs back, so each is judged knowing all its uses and the loops around them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor, find
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.ir.shapes import indices_of
from warpsmith.compiler.schedule.axes import cut_axis, whole_axes
from warpsmith.compiler.schedule.convolutions import Tails
from warpsmith.compiler.schedule.scans import ScanStorage
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.stages import Stage, Use
from warpsmith.compiler.schedule.traits import TILE, Traits, linked_operands, traits_of
from warpsmith.compiler.schedule.windows import WindowStorage

CHEAP = 12  # operations an element that cost less than reading it back
SHORT_CONTRACTION = 400  # below this, repeating a product beats storing it
ROWS_TO_FILL = 64  # fewer long rows than this leave a GPU idle
MOST_USES = 16
MOST_DEPTH = 400


def partition(
    definitions: Sequence[Definition],
    required: Mapping[Tensor, float],
    sizes: Sizes,
    copies: Container[Tensor] = (),
) -> list[Stage]:
    """Stages in running order.

    `required` maps a tensor to the position before which it must exist. Views are never stored
    unless required, except that `copies` may be, to lay an operand out for its product.
    """
    tails = Tails(definitions, required, sizes, copies)
    return _Partition(tails.marked(), required, sizes).run(copies, tails)


class _Partition:
    def __init__(
        self, definitions: Sequence[Definition], required: Mapping[Tensor, float], sizes: Sizes
    ):
        self.definitions = definitions
        self.defined = {definition.tensor: definition for definition in definitions}
        stored = {d.tensor: n for n, d in enumerate(definitions) if d.role == "stored"}
        self.required = {**required, **stored}
        self.recomputed = {d.tensor for d in definitions if d.role == "recomputed"}
        self.sizes = sizes
        self.traits = traits_of(definitions, sizes)
        self.linked = linked_operands(definitions, self.traits, sizes)
        self.windows = WindowStorage(definitions, self.traits, sizes)
        self.scans = ScanStorage(definitions, sizes)
        self.uses: dict[Tensor, dict[Use, None]] = defaultdict(dict)
        self.depths: dict[Tensor, int] = defaultdict(int)
        self.stages: dict[Tensor, Stage] = {}

    def run(self, copies: Container[Tensor], tails: Tails) -> list[Stage]:
        for position in reversed(range(len(self.definitions))):
            definition = self.definitions[position]
            tensor = definition.tensor
            uses = list(self.uses.pop(tensor, ()))
            traits = self.traits[tensor]
            free = traits.view or (not traits.sources and traits.cost <= CHEAP)
            if tensor in copies and any(use.as_operand and _merges_dimensions(use) for use in uses):
                free = free and traits.gathered  # pages are fetched one by one anyway
            free = free or self._read_in_place(definition, uses)
            if (stored := tails.must_store(tensor, uses)) is not None:
                uses = [self._new_stage(definition, position)] if stored else uses
            elif not free and (tensor in self.required or self._must_store(tensor, uses)):
                uses = self._attach(tensor, uses, copies) or [
                    self._join(definition, uses)
                    or self._join_statistics(definition, uses)
                    or self._new_stage(definition, position)
                ]
            elif tensor in self.required:
                uses.append(self._join(definition, uses) or self._new_stage(definition, position))
            for use in uses:
                self._inline(definition, use)
        return list(reversed(self.stages.values()))

    def _read_in_place(self, definition: Definition, uses: Sequence[Use]) -> bool:
        """True for pages that a fold walks through, and for FP8 operands under their scales."""
        traits = self.traits[definition.tensor]
        if traits.view or not uses or definition.tensor in self.required:
            return False

        def along(use: Use, exprs: Iterable[Expr], loop: Expr) -> bool:
            table = dict(zip(definition.axes, use.indices, strict=True))
            return any(loop in build.substitute(expr, table).axes for expr in exprs)

        if traits.gathered:
            picks = [at for at in definition.body.args if at.reads]
            return all(use.in_fold and along(use, picks, use.loops[0]) for use in uses)
        scales = [load for load in definition.loads if not self.traits[load.value].quantised]
        # A scale that varies along the sum stays in the loop, which a large plain product feels.
        return traits.quantised and all(
            use.as_operand
            and (
                use.in_fold
                or self.sizes.count(use.missing) <= TILE
                or not along(use, scales, use.loops[-1])
            )
            for use in uses
        )

    def _new_stage(self, definition: Definition, position: int) -> Use:
        use = _stored_by(definition.tensor, definition)
        self.stages[use.root] = Stage(use.around, position, {use.root: use.indices})
        self.depths[use.root] = 0
        return use

    def _open_to(self, tensor: Tensor) -> list[tuple[Tensor, Stage]]:
        """The stages that it may join. A scan shares its kernel with no other reduction."""
        stages = self.stages.items() if tensor not in self.scans.dims else ()
        return [(root, stage) for root, stage in stages if root not in self.scans.walks]

    def _join(self, definition: Definition, uses: list[Use]) -> Use | None:
        """Results that reduce the same matrix, as a minimum and its place do, share a kernel."""
        tensor = definition.tensor
        # A gradient's sums may walk their matrix either way, so `siblings.py` joins those.
        if uses or self.traits[tensor].reduced & self.recomputed:
            return None
        inner, indices = self._sum_behind(definition)
        operands = (self.traits[load.value].base or load.value for load in inner.loads)
        made = (self.traits[operand].feeders for operand in operands if operand in self.linked)
        matrices = self.traits[tensor].reduced.union(*made) - self.recomputed
        own = _stored_by(tensor, inner).around
        for root, stage in self._open_to(tensor):
            names = dict(zip(own, stage.axes))
            longer = (*stage.axes, *own[len(names) :])
            if (
                matrices & self.traits[root].reduced
                and self.sizes.count(longer)
                and all(axis.extent is name.extent for axis, name in names.items())
                and len(set(longer)) == len(longer)
                and stage.position < self.required[tensor]
            ):
                stage.axes, stage.stores[tensor] = longer, tuple(names.get(i, i) for i in indices)
                return Use(root, stage.stores[tensor], longer)
        return None

    def _sum_behind(self, definition: Definition) -> tuple[Definition, tuple[Expr, ...]]:
        """The sum that it is elementwise work on, perhaps transposed, and its indices along that
        sum's axes. Failing that, itself."""
        inner, own = definition, _stored_by(definition.tensor, definition)
        at: Sequence[Expr] = own.indices
        count = self.traits[definition.tensor].count
        while inner.body.op != "reduce":
            peers = (x for x in inner.loads if self.traits[x.value].count == count)
            if (load := next((x for x in peers if self.traits[x.value].reduces), None)) is None:
                return definition, own.indices
            at = build.substitute_all(load.args, dict(zip(inner.axes, at, strict=True)))
            inner = self.defined[load.value]
        axes = whole_axes(at, inner.tensor.shape)
        if axes is None or set(axes) != set(own.around):
            return definition, own.indices
        table = dict(zip(axes, _stored_by(inner.tensor, inner).around, strict=True))
        return inner, tuple(build.substitute_all(own.indices, table))

    def _join_statistics(self, definition: Definition, uses: list[Use]) -> Use | None:
        """A mean and a variance that are both stored share their sum, and so a kernel."""
        tensor = definition.tensor
        if self.traits[tensor].reduced & self.recomputed or not (sums := self._sums(tensor)):
            return None
        readers = (self.stages[use.root].position for use in uses)
        deadline = min([self.required.get(tensor, math.inf), *readers])
        for root, stage in self._open_to(tensor):
            use = _stored_by(root, definition)
            if stage.axes == use.around and stage.position < deadline and sums & self._sums(root):
                stage.stores[tensor] = use.indices
                return use
        return None

    def _sums(self, tensor: Tensor) -> set[Tensor]:
        """The reductions, other than products, from which it is computed element by element."""
        found, pending = {tensor}, [tensor]
        while pending and self.traits[tensor].reduces:
            loads = self.defined[pending.pop()].loads
            peers = {x.value for x in loads if x.value in self.defined} - found
            peers = {t for t in peers if self.traits[t].count == self.traits[tensor].count}
            if any(self.traits[t].product or self.traits[t].window for t in (tensor, *peers)):
                return set()
            pending += peers
            found |= peers
        return {t for t in found if self.defined[t].body.op == "reduce"}

    def _attach(self, tensor: Tensor, uses: list[Use], results: Container[Tensor]) -> list[Use]:
        """Let the first kernel that needs a stored tensor compute it and write it out."""
        if not uses:
            return []
        root = min((use.root for use in uses), key=lambda root: self.stages[root].position)
        stage, own = self.stages[root], [use for use in uses if use.root == root]
        if tensor in self.required and tensor in results and root not in results:
            return []  # that kernel belongs to its reader's region, which would repeat the work
        too_late = self.required.get(tensor, math.inf) <= stage.position
        if too_late or not self.sizes.count(stage.axes) or self._must_store(tensor, own):
            return []
        for use in own:
            axes = whole_axes(use.indices, tensor.shape)
            plain = not any(at.reads for at in use.indices)
            if plain and axes is not None and use.axes == set(axes) <= set(stage.axes):
                stage.stores[tensor] = use.indices
                return own
        return []

    def _inline(self, definition: Definition, use: Use) -> None:
        traits, stage = self.traits[definition.tensor], self.stages[use.root]
        stage.inlined.add(definition.tensor)
        table = dict(zip(definition.axes, use.indices, strict=True))
        computed = traits.feeders or (traits.wide and not traits.view)
        loops, in_fold = use.loops, use.in_fold and not computed
        if definition.tensor in self.scans.dims:  # it reads each element once, in passing
            table[definition.body.args[0]] = self.scans.enter(definition.tensor, use)
        elif definition.body.op == "reduce":
            bound = definition.body.args[0]
            table[bound] = build.axis(f"k{len(use.scope)}", bound.extent)
            loops = (*use.scope, table[bound])
            bases = (self.traits[load.value].base or load.value for load in definition.loads)
            links = any(base in self.linked and self.traits[base].feeders for base in bases)
            in_fold = traits.product is not None and (links or bool(use.scope))
            if not use.scope and (missing := use.missing):
                stage.inner = stage.inner or missing
        for load in definition.loads:
            indices = tuple(build.substitute_all(load.args, table))
            if definition.body.op == "reduce":
                operand = traits.product is not None and definition.body.args[0] in load.axes
            else:
                kept = traits.quantised and self.traits[load.value].quantised
                operand = use.as_operand and (traits.view or kept)
            read = self._split(Use(use.root, indices, use.around, loops, operand, in_fold))
            self.uses[load.value][read] = None
            stage.reads[load.value].append(read)
            self.depths[load.value] = max(
                self.depths[load.value], self.depths[definition.tensor] + 1
            )

    def _split(self, use: Use) -> Use:
        """Count the two parts of a reshaped axis apart, as the kernel will."""
        for expr in find(use.indices, "floordiv", "mod"):
            axis, divisor = expr.args
            if axis in use.around and divisor.on_host:
                parts, whole = cut_axis(axis, divisor)
                indices = build.substitute_all(use.indices, {axis: whole})
                around = (*(a for a in use.around if a is not axis), *parts)
                return use._replace(indices=tuple(indices), around=around)
        return use

    def _must_store(self, tensor: Tensor, uses: Sequence[Use]) -> bool:
        traits = self.traits[tensor]
        if not uses:
            return False
        busiest = max(Counter(use.root for use in uses).values())
        if busiest > MOST_USES or self.depths[tensor] > MOST_DEPTH:
            return True
        if (verdict := self.scans.must_store(tensor, uses, self.stages)) is not None:
            return verdict
        if (verdict := self.windows.must_store(tensor, uses, self.stages)) is not None:
            return verdict
        folds = traits.product and not traits.wide and traits.reduced & self.recomputed
        if folds and not all(self._is_alone(traits, use) for use in uses):
            return True
        if tensor not in self.linked and any(use.as_operand for use in uses):
            return traits.reduces or traits.cost > CHEAP or not all(map(self._loaded_once, uses))
        if tensor in self.recomputed and not traits.reduces:
            return False
        bulk = (use for use in uses if self.sizes.count(use.axes) * 16 > traits.count)
        if traits.contraction and any(map(_merges_dimensions, bulk)):
            return True
        if traits.reduces and not (traits.wide or traits.contraction):
            return not self._fits_as_statistic(uses)
        if traits.contraction > CHEAP and any(self._repeats_in_vain(traits, use) for use in uses):
            return True
        return self._too_dear_to_repeat(traits, uses)

    def _too_dear_to_repeat(self, traits: Traits, uses: Sequence[Use]) -> bool:
        distinct = {(use.root, use.indices): use for use in uses}.values()
        repeats = sum(self._evaluations(use, traits) for use in distinct) / max(traits.count, 1)
        if repeats <= 1.25:
            return False
        if (
            0 < traits.contraction <= SHORT_CONTRACTION
            and all(use.scope for use in uses)
            and repeats < 3
        ):
            return False
        if traits.wide and traits.reduces:
            saves_memory = all(self.traits[use.root].count * 2 < traits.count for use in uses)
            dear = repeats > 8 and max(traits.contraction, traits.cost) > 4 * CHEAP
            return dear or not (saves_memory or traits.contraction <= SHORT_CONTRACTION)
        if traits.reduces or traits.cost > CHEAP * (2 if repeats < 3 else 1):
            return not (traits.wide and repeats < 5)
        shared = len({use.root for use in uses}) > 1
        return shared and not traits.wide and traits.reads > 1

    def _is_alone(self, fold: Traits, use: Use) -> bool:
        """A fold skips tiles, and runs each once, only as the whole work of its kernel."""
        stage = self.stages[use.root]
        others = (self.traits[tensor] for tensor in stage.inlined)
        same = self.sizes.count(use.around) == self.sizes.count(use.axes) == fold.count
        return same and not use.scope and not any(other.product for other in others)

    def _repeats_in_vain(self, product: Traits, use: Use) -> bool:
        """True for a bias that a batch shares: small to store, and redone by each block."""
        small = product.count <= self.traits[use.root].count
        return product.wide and small and bool(use.scope) and len(use.missing) > 1

    def _loaded_once(self, use: Use) -> bool:
        """True for the operand of an inner product that stays put while the outer loop runs."""
        return (
            len(use.loops) == 2
            and use.loops[0] not in use.axes
            and self.sizes(use.loops[1]) <= TILE
        )

    def _evaluations(self, use: Use, traits: Traits) -> float:
        own, missing = min(self.sizes.count(use.axes), traits.count), self.sizes.count(use.missing)
        if traits.contraction and not use.scope:
            return own * missing
        if traits.wide and not traits.reduces:
            # Tiles are spent on its own axes, so only a product's short side is shared.
            shared = self.sizes.count(use.missing.intersection(use.around[-1:]))
            return own * missing / max(min(shared, TILE), 1)
        return own * math.ceil(missing / TILE)

    def _fits_as_statistic(self, uses: Sequence[Use]) -> bool:
        """A reduction can run inside its consumer if each block needs its own rows of it."""
        places = {(use.root, use.indices) for use in uses}
        use = uses[0]
        missing = use.missing
        if len(places) > 1 or use.scope:
            return False
        if not missing:
            return True
        if self.stages[use.root].inner not in (None, missing):
            return False
        return self.sizes.count(use.axes) >= ROWS_TO_FILL or self.sizes.count(missing) <= 2**14


def reduced_as_made(
    definitions: Sequence[Definition], traits: Mapping[Tensor, Traits]
) -> Iterator[Tensor]:
    """The matrices that need not be stored, though Inductor would store them."""
    inside = {definition.tensor for definition in definitions}
    for definition in (d for d in definitions if d.body.op == "reduce"):
        own = traits[definition.tensor]
        for tensor in (traits[load.value].base or load.value for load in definition.loads):
            operand = traits[tensor]
            cheap = operand.wide or operand.contraction <= SHORT_CONTRACTION
            vanishes = operand.normalised or own.count * 1024 <= operand.count
            if not inside.isdisjoint(operand.feeders) and (cheap or vanishes):
                yield tensor
            elif tensor in inside and operand.wide and operand.sources:
                yield from [tensor] * bool(operand.reduces or own.product)


def _stored_by(root: Tensor, definition: Definition) -> Use:
    indices = tuple(indices_of(definition.axes))
    return Use(root, indices, tuple(at for at in indices if at is not build.ZERO))


def _merges_dimensions(use: Use) -> bool:
    """True if one loop runs over several dimensions at once, which no matrix tile can."""
    return any(
        sum(loop in at.axes and at is not loop and not at.reads for at in use.indices) > 1
        for loop in use.loops
    )
