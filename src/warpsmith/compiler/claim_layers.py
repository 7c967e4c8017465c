"""Which dense layers are worth taking from the vendor's library."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

from warpsmith.compiler.frontend.fx_tools import example
from warpsmith.compiler.frontend.graph import LoweredGraph
from warpsmith.compiler.ir.nodes import HALVES, Tensor, find
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.schedule.partition import SHORT_CONTRACTION
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.stages import Stage
from warpsmith.compiler.schedule.sweeps import FEWEST_ROWS
from warpsmith.compiler.schedule.traits import TILE, Traits
from warpsmith.measure.devices import describe

LARGE_RESULT = 2**24  # elements: one more pass over them takes longer than calling a region
FEW_TIMES = 8  # a hidden layer is at most this many times as large as what it is made from
_ACTIVATIONS = ("maximum", "minimum", "where", "exp", "exp2", "expm1", "tanh", "erf")


class Layers:
    def __init__(
        self,
        graph: LoweredGraph,
        definitions: Sequence[Definition],
        traits: Mapping[Tensor, Traits],
        sizes: Sizes,
    ) -> None:
        self.graph, self.traits, self.sizes = graph, traits, sizes
        self.readers: dict[Tensor, list[Tensor]] = defaultdict(list)
        for definition in (d for d in definitions if not traits[d.tensor].view):
            for load in definition.loads:
                self.readers[traits[load.value].base or load.value].append(definition.tensor)

    def kept_for(self, definition: Definition) -> Iterator[Tensor]:
        """A layer between two others is stored in training: three gradients would each redo it."""
        product = self.traits[definition.tensor].product
        if product is None or product.left.axes & product.right.axes != {definition.scope[-1]}:
            return
        for tensor in self._operands(definition):
            own, home = self.traits[tensor], self.graph.homes.get(tensor)
            narrow = own.count < FEW_TIMES * sum(self.traits[t].count for t in own.sources)
            fixed = definition.scope[-1].extent.op == "const" and not own.normalised
            trained = home and example(home).requires_grad and own.feeders and narrow and fixed
            if trained and not self._is_fold(tensor):
                yield tensor

    def _operands(self, definition: Definition) -> list[Tensor]:
        return [self.traits[load.value].base or load.value for load in definition.loads]

    def _is_fold(self, tensor: Tensor) -> bool:
        """Its kernel stores it anyway, and in the layout that its reader wants."""
        operands = self._operands(self.graph.builder.definitions[tensor])
        return bool(self.traits[tensor].product) and any(
            self.traits[t].normalised and self.traits[t].wide for t in operands
        )

    def hidden(self, stages: Sequence[Stage], required: Container[Tensor]) -> set[Tensor]:
        """The narrow layers that only a narrow loss reads. In its region they share its sweep."""
        found = set()
        for stage in stages:
            (tensor, *others), products = stage.stores, self._products(stage)
            if others or tensor in required or len(products) != 1 or not self._is_narrow(tensor):
                continue
            readers = [other for other in stages if other is not stage and tensor in other.reads]
            regions = [other for other in readers if self.graph.homes.keys() & other.stores.keys()]
            if len(regions) == 1 and self._is_head(regions[0]):
                found.add(tensor)
        return found

    def _products(self, stage: Stage) -> list[Tensor]:
        return [tensor for tensor in stage.inlined if self.traits[tensor].product]

    def _is_narrow(self, tensor: Tensor) -> bool:
        width = self.sizes(tensor.shape[-1]) if tensor.shape else 0
        return 0 < width <= TILE and self.traits[tensor].count >= FEWEST_ROWS * width

    def _is_head(self, stage: Stage) -> bool:
        """It makes one number of one narrow product."""
        products = self._products(stage)
        return not stage.axes and len(products) == 1 and self._is_narrow(products[0])

    def activation_pays(self, definitions: Sequence[Definition], outputs: Sequence[Tensor]) -> bool:
        """True where Inductor would pass over a short product's result for the activation alone."""
        products = [d for d in definitions if self.traits[d.tensor].product]
        if len(products) != 1 or len(outputs) != 1:
            return False
        product, result = self.traits[products[0].tensor], self.traits[outputs[0]]
        later = [d for d in definitions if self.traits[d.tensor].feeders and d is not products[0]]
        value = example(self.graph.homes[outputs[0]])
        device = describe(value.device)
        return (
            product.contraction <= SHORT_CONTRACTION
            and result.count == product.count >= LARGE_RESULT
            and products[0].body.value[1] in HALVES
            and (device.capability == 90 or not device.is_gpu)
            and bool(find([d.body for d in later], *_ACTIVATIONS))
            and not any(d.body.op == "reduce" for d in later)
            and all(self.traits[reader].product for reader in self.readers[outputs[0]])
            # In training, a result much larger than its operands is not known to gain.
            and not (value.requires_grad and product.wide)
        )
