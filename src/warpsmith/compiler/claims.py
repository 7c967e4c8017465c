"""Chooses the regions of a graph that warpsmith compiles."""

import bisect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import fx

from warpsmith.compiler.algebra.simplify import Simplifier
from warpsmith.compiler.claim_layers import Layers
from warpsmith.compiler.claim_pairs import join_pairs
from warpsmith.compiler.claim_products import Products
from warpsmith.compiler.emit.cuda.runtime import FIRST_SUPPORTED
from warpsmith.compiler.frontend.fx_tools import example, hint
from warpsmith.compiler.frontend.graph import LoweredGraph
from warpsmith.compiler.ir.nodes import FP8, Expr, Tensor, find
from warpsmith.compiler.ir.program import Definition, closure
from warpsmith.compiler.schedule.partition import partition, reduced_as_made
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.stages import Stage
from warpsmith.compiler.schedule.traits import TILE, traits_of
from warpsmith.measure.devices import describe

PIPELINED_LENGTH = 4096
# A size that can change is planned for at least this, unless products sum over it.
LONG_ENOUGH = 1024


@dataclass
class Claim:
    outputs: list[Tensor]
    definitions: list[Definition]
    stages: list[Stage]
    why: str


class Claims:
    """`declined` says, for each definition that could have been compiled, why it was not."""

    def __init__(self, graph: LoweredGraph, everything: bool) -> None:
        self.graph, self.everything = graph, everything
        self.sizes = Sizes(self._planning_sizes())
        self.simplified = {} if "sums" in graph.left else self._simplify()
        required = self._required()
        definitions = graph.builder.definitions
        live = closure(definitions, required)
        ranks = {tensor: n for n, tensor in enumerate(definitions)}
        live_ranks = [ranks[d.tensor] for d in live]
        deadlines = {
            t: at if at == math.inf else bisect.bisect_left(live_ranks, at) - 1
            for t, at in required.items()
        }
        self.traits = traits_of(live, self.sizes)
        self.layers = Layers(graph, live, self.traits, self.sizes)
        deadlines |= {
            t: n for n, d in enumerate(live) for t in self.layers.kept_for(d) if t not in deadlines
        }
        stages = partition(live, deadlines, self.sizes, graph.homes)
        self.products = Products(graph, live, self.traits)
        self.apart = set(self.products.apart(stages) if everything else ())
        if self.apart:
            required |= {tensor: ranks[tensor] + 1 for tensor in self.apart}
            deadlines |= {d.tensor: n for n, d in enumerate(live) if d.tensor in self.apart}
            stages = partition(live, deadlines, self.sizes, graph.homes)
        self.stored = {
            tensor for stage in stages for tensor in stage.stores if tensor in graph.homes
        }
        self.hidden = self.layers.hidden(stages, required)
        self.stored -= self.hidden
        self.declined: dict[Tensor, str] = {}
        self.claims = join_pairs(list(self._claims(stages, ranks)), self.traits, ranks, required)

    def _simplify(self) -> dict[Tensor, str]:
        """The tensors that get a cheaper definition, each with how."""
        graph = self.graph
        before = list(graph.builder.definitions)
        why = Simplifier(graph.builder, list(self._required()), graph.homes, self.sizes).run()
        ranks = {tensor: n for n, tensor in enumerate(graph.builder.definitions)}
        graph.positions = {
            node: ranks[before[at - 1]] + 1 if at else 0 for node, at in graph.positions.items()
        }
        return why

    def _planning_sizes(self) -> dict[str, int]:
        """The traced call may be a short one; regions must be drawn for the long ones too."""
        examples = dict(self.graph.symbols.examples)
        inputs = [tensor.shape for tensor in self.graph.inputs if len(tensor.shape) > 1]
        widths = {shape[-1].value for shape in inputs if shape[-1].op == "size"}
        lengths = {shape[-2].value for shape in inputs if shape[-2].op == "size"}
        # A divisor that outgrew its dividend would leave an empty axis.
        extents = [a.extent for d in self.graph.builder.definitions.values() for a in d.scope]
        divisors = [quotient.args[1] for quotient in find(extents, "floordiv")]
        kept = (widths - lengths) | {size.value for size in find(divisors, "size")}
        return {n: v if n in kept else max(v, LONG_ENOUGH) for n, v in examples.items()}

    def _required(self) -> dict[Tensor, float]:
        """The definitions that nodes outside the IR read, each with the first such position."""
        graph = self.graph
        required: dict[Tensor, float] = {}
        for node, lowering in graph.lowerings.items():
            outside = [
                u
                for u in node.users
                if u not in graph.lowerings or graph.lowerings[u].epoch != lowering.epoch
            ]
            if not outside:
                continue
            first = min(
                math.inf if user.op == "output" else graph.positions.get(user, 0)
                for user in outside
            )
            holder: fx.Node | None = node
            while holder in graph.lowerings and (base := graph.lowerings[holder].base):
                # The view stays in the graph, so what it looks at must exist by then.
                first, holder = min(first, graph.positions[holder]), base
            value = graph.lowerings[holder].value if holder in graph.lowerings else None
            if isinstance(value, Tensor) and value in graph.homes:
                required[value] = min(required.get(value, math.inf), first)
        return required

    def _claims(self, stages: list[Stage], ranks: Mapping[Tensor, int]) -> Iterator[Claim]:
        graph = self.graph
        owners = {tensor: stage for stage in stages for tensor in stage.stores}
        for stage in stages:
            outputs = [tensor for tensor in stage.stores if tensor in graph.homes]
            if self.hidden.issuperset(outputs):
                continue
            # Stored definitions that are no node's result belong to whoever reads them.
            members = [stage]
            for member in members:
                inner = (
                    owners[t]
                    for t in member.reads
                    if t in owners and t not in self.stored and t not in member.inlined
                )
                members += [other for other in dict.fromkeys(inner) if other not in members]
            inlined = {tensor for member in members for tensor in member.inlined}
            # A stage that lends a statistic may compute much else, which stays its own.
            ordered = sorted(inlined, key=ranks.__getitem__)
            definitions = closure({t: graph.builder.definitions[t] for t in ordered}, outputs)
            claimed, why = self._judge(definitions, outputs)
            if claimed:
                yield Claim(outputs, definitions, members, why)
            else:
                self.declined |= {definition.tensor: why for definition in definitions}

    def _judge(self, definitions: list[Definition], outputs: list[Tensor]) -> tuple[bool, str]:
        traits = self.traits
        inside = {d.tensor for d in definitions}
        nodes = [self.graph.homes[tensor] for tensor in inside if tensor in self.graph.homes]
        if rewritten := [why for tensor, why in self.simplified.items() if tensor in inside]:
            return True, rewritten[0]
        if self.products.left and not self.apart.isdisjoint(outputs):
            return False, "a large float32 product: the vendor library's"
        if saved := max((traits[t].count for t in reduced_as_made(definitions, traits)), default=0):
            # The vendor's kernel would need gathered or widened copies.
            operands = [x.value for d in definitions if traits[d.tensor].product for x in d.loads]
            plain = not any(
                t in inside and (traits[t].gathered or traits[t].quantised) for t in operands
            )
            if not self.everything and plain and any(map(self._vendor_attention, nodes)):
                return False, "the vendor's own fused kernel is as fast"
            shape = (
                "an intermediate matrix"
                if self.graph.symbols.examples
                else f"a matrix of {saved:,} elements"
            )
            return True, f"reduces {shape} tile by tile without storing it"
        if any(self._widens_for(definition, inside) for definition in definitions):
            return True, "multiplies FP8 operands without storing them widened"
        if any(traits[tensor].window for tensor in inside):
            device = describe(example(nodes[0]).device)
            if not self.everything and device.is_gpu and device.capability < FIRST_SUPPORTED:
                return False, "windows have no schedule on this GPU that rivals the vendor's"
            return True, "keeps sliding windows in registers, with their neighbours fused"
        if not self.everything and self.layers.activation_pays(definitions, outputs):
            return True, "applies the bias and the activation before the product is stored"
        if not self.everything:
            return False, "no large intermediate to save: Inductor does as well"
        work = [d for d in definitions if not traits[d.tensor].view]
        products = [d for d in work if traits[d.tensor].product]
        if (
            len(products) == 1
            and sum(traits[d.tensor].product is None for d in work) <= 1
            and len(nodes) - sum(traits[t].view for t in inside if t in self.graph.homes) <= 1
        ):
            return self.products.judge(outputs) or (False, "a plain product: the vendor library's")
        return True, "fuses its operations into one pass over memory"

    def _widens_for(self, definition: Definition, inside: set[Tensor]) -> bool:
        """True for a product of widened FP8, unless converting it for each tile would cost more."""
        if (product := self.traits[definition.tensor].product) is None:
            return False

        def widened(operand: Expr) -> bool:
            if operand.op != "load" or operand.value not in inside:
                return False
            return self.traits[operand.value].quantised and operand.value.dtype not in FP8

        found = [widened(operand) for operand in product[:2]]
        few = [self.sizes.count(side) <= TILE for side in reversed(product.sides)]
        return all(found) or any(a and b for a, b in zip(found, few, strict=True))

    def _vendor_attention(self, node: fx.Node) -> bool:
        operations = self.graph.lowerings[node].operations
        drops = "seeded_attention" in operations  # its seed is one more input
        unmasked = len(node.all_input_nodes) <= 3 + drops
        half = example(node).dtype.itemsize == 2
        attends = drops or "scaled_dot_product_attention" in operations
        return attends and unmasked and half and not _pipelines_win(node)


def _pipelines_win(attention: fx.Node) -> bool:
    """Long sequences on Hopper, at the head sizes where the generated kernel rivals cuDNN's."""
    operands = [example(node) for node in attention.all_input_nodes]
    long = all(x.ndim > 2 and hint(x.shape[-2]) >= PIPELINED_LENGTH for x in operands)
    usual = long and all(hint(x.shape[-1]) in (64, 128, 256) for x in operands)
    forward = not example(attention).requires_grad
    return usual and forward and describe(example(attention).device).capability == 90
