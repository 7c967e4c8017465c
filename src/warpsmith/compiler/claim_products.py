"""Which float32 products are worth taking from the vendor, who uses no tensor cores for them."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from warpsmith.compiler.derivative.sheet import readers_of
from warpsmith.compiler.frontend.fx_tools import example
from warpsmith.compiler.frontend.graph import LoweredGraph
from warpsmith.compiler.ir.nodes import Tensor
from warpsmith.compiler.ir.program import Definition
from warpsmith.compiler.schedule import product_costs as costs
from warpsmith.compiler.schedule.products import as_product
from warpsmith.compiler.schedule.sizes import Sizes
from warpsmith.compiler.schedule.stages import Stage
from warpsmith.compiler.schedule.traits import Traits, linked_operands
from warpsmith.measure.devices import CATALOGUE, Device, describe

LARGE = 2**28  # multiplications; below this, a launch that is saved counts for more
MARGIN = 0.85  # of the vendor's projected time
LEAST_GAIN = 30e-6  # seconds: about what a region costs the host


class Products:
    """It knows the large ones in inference, by the results of their nodes, a bias included."""

    def __init__(
        self,
        graph: LoweredGraph,
        definitions: Sequence[Definition],
        traits: Mapping[Tensor, Traits],
    ) -> None:
        self.graph, self.traits, self.left = graph, traits, "products" in graph.left
        sizes = Sizes(graph.symbols.examples)
        self.readers = readers_of(definitions)
        self.linked = linked_operands(definitions, traits, sizes)
        self.homes: dict[Tensor, Tensor] = {}
        self.work: dict[Tensor, costs.Work] = {}
        for definition in definitions:
            product, tensor = as_product(definition.body), definition.tensor
            if product is None or definition.body.value[1] or tensor.dtype != torch.float32:
                continue
            work = costs.work_of(product.left, product.right, definition.body.args[0], sizes)
            home = self._home(tensor)
            if work.multiplications >= LARGE and home and not self._value(home).requires_grad:
                self.homes[tensor], self.work[home] = home, work

    def _home(self, tensor: Tensor) -> Tensor | None:
        while tensor not in self.graph.homes:
            readers = self.readers[tensor]
            if len(readers) != 1 or readers[0].body.op == "reduce":
                return None
            tensor = readers[0].tensor
        return tensor

    def _value(self, home: Tensor) -> torch.Tensor:
        return example(self.graph.homes[home])  # type: ignore[no-any-return]

    def _device(self, home: Tensor) -> Device:
        device = describe(self._value(home).device)
        return device if device.is_gpu else CATALOGUE["h100"]

    def apart(self, stages: Sequence[Stage]) -> Iterator[Tensor]:
        """The results to store though a kernel could use them as they are made."""
        for stage in stages:
            for product in stage.inlined & self.homes.keys():
                # In a reduction's loop it could be cut into neither pieces nor enough blocks.
                looped = any(use.loops for use in stage.reads.get(product, ()))
                must_fuse = self._is_chained(product) or (looped and self.traits[product].wide)
                if (self.left or looped) and not must_fuse:
                    yield self.homes[product]

    def _is_chained(self, product: Tensor) -> bool:
        """It is one of two products that share a loop, as attention's do."""
        loads = self.graph.builder.definitions[product].loads
        fed = any((self.traits[x.value].base or x.value) in self.linked for x in loads)
        return fed or any(product in self.traits[operand].feeders for operand in self.linked)

    def judge(self, outputs: Sequence[Tensor]) -> tuple[bool, str] | None:
        """For a region that is one product and nothing else. None unless it is among these."""
        if self.left or len(outputs) != 1 or outputs[0] not in self.work:
            return None
        work, device = self.work[outputs[0]], self._device(outputs[0])
        if device.capability < costs.FIRST_WITH_TF32:
            return False, "a plain product, and this GPU's tensor cores cannot take float32"
        if torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32":
            return False, "a plain product that may use TF32: the vendor library's"
        ours, theirs = costs.our_seconds(work, device), costs.vendor_seconds(work, device)
        if ours > min(MARGIN * theirs, theirs - LEAST_GAIN):
            return False, "a plain product, too small or too thin to gain by tensor cores"
        return True, "multiplies float32 on tensor cores, at float32's accuracy"
