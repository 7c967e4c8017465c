"""Rewrites the sums of a whole graph, each only if the count of its work falls by half."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Container, Iterable

from warpsmith.base.errors import Unsupported
from warpsmith.compiler.algebra.draft import Draft
from warpsmith.compiler.algebra.linearity import Exchange, is_product, is_sum
from warpsmith.compiler.algebra.selection import collapse
from warpsmith.compiler.algebra.work import work
from warpsmith.compiler.ir import build
from warpsmith.compiler.ir.nodes import Expr, Tensor
from warpsmith.compiler.ir.program import Builder, Definition, closure
from warpsmith.compiler.schedule.convolutions import is_convolution
from warpsmith.compiler.schedule.sizes import Sizes

GAIN = 2
Offer = tuple[Expr, list[Definition], str]  # a value, the definitions that it undoes, and how


class Simplifier:
    """Changes `builder` in place. A tensor keeps its value, and new ones come just before it.

    `required` are read from outside. `results` may be stored for other readers, so that a rewrite
    looks behind one only if it is the sole reader.
    """

    def __init__(
        self,
        builder: Builder,
        required: Collection[Tensor],
        results: Container[Tensor],
        sizes: Sizes,
    ) -> None:
        self.builder, self.results, self.sizes = builder, results, sizes
        self.definitions = builder.definitions
        self._why: dict[Tensor, str] = {}
        self._before: dict[Tensor, list[Tensor]] = {}
        self._readers = Counter(required)

    def run(self) -> dict[Tensor, str]:
        """The tensors that were rewritten, each with how."""
        original, live = list(self.definitions), closure(self.definitions, self._readers)
        self._count(live, 1)
        # Plain sums go first, so that a product after one does not stand in for it.
        for products in (False, True):
            pending = [t for d in live for t in self._with_new(d.tensor)]
            while pending:
                root = self.definitions[pending.pop()]
                wanted = is_sum(root.body) and is_product(root.body) == products
                if wanted and self._readers[root.tensor] and self._rewrite(root):
                    pending += self._with_new(root.tensor)
        # What was drafted and not adopted stays behind, at the front: nothing reads it.
        for tensor in [t for old in original for t in self._with_new(old)]:
            self.definitions[tensor] = self.definitions.pop(tensor)
        return self._why

    def _with_new(self, tensor: Tensor) -> list[Tensor]:
        return [*(t for new in self._before.get(tensor, ()) for t in self._with_new(new)), tensor]

    def _count(self, definitions: Iterable[Definition], step: int) -> None:
        for definition in definitions:
            for load in definition.loads:
                self._readers[load.value] += step

    def _private(self, tensor: Tensor) -> bool:
        return self._readers[tensor] == 1

    def _rewrite(self, root: Definition) -> bool:
        self.builder.source = root.source
        draft = Draft(self.builder, self.sizes, self.results)
        offers = []
        for rule in (
            self._exchange,
            functools.partial(self._exchange, binned=True),
            self._collapse,
        ):
            with contextlib.suppress(Unsupported):
                value, passed, why = rule(draft, root)
                new = draft.finish(root, value)
                read = {load.value for definition in new for load in definition.loads}
                before = work([root, *passed, *self._copies(passed, read)], self.sizes)
                after = work(new, self.sizes)
                if GAIN * after < before and read.isdisjoint(d.tensor for d in passed):
                    offers.append((after, new, why))
        if not offers:
            draft.discard()
            return False
        _, new, self._why[root.tensor] = min(offers, key=lambda offer: offer[0])
        self._adopt(root, new)
        return True

    def _copies(self, readers: Iterable[Definition], kept: Container[Tensor]) -> list[Definition]:
        """The packed copies that were made for convolutions among these alone."""
        loads = (x for d in readers if is_convolution(d.body) for x in d.loads)
        tensors = (x.value for x in loads if x.value not in kept and x.value not in self.results)
        found = (self.definitions[t] for t in tensors if t in self.definitions and self._private(t))
        return [dataclasses.replace(definition, role="stored") for definition in found]

    def _exchange(self, draft: Draft, root: Definition, binned: bool = False) -> Offer:
        exchange = Exchange(draft, self._private, binned)
        return exchange.rewrite(root), exchange.passed, "sums an operand before its product"

    def _collapse(self, draft: Draft, root: Definition) -> Offer:
        def opened(expr: Expr) -> Expr:
            while expr.op == "load" and (found := self.definitions.get(expr.value)):
                hidden = expr.value in self.results and not self._private(expr.value)
                if (
                    hidden
                    or found.role == "stored"
                    or found.body.op not in ("load", "where", "cast")
                ):
                    break
                expr = found.at(expr.args)
            return build.mul(*map(opened, expr.args)) if expr.op == "mul" else expr

        value = collapse(draft, root, opened(root.body.args[1]))
        return value, [], "takes the one term that an operand selects"

    def _adopt(self, root: Definition, new: list[Definition]) -> None:
        self.definitions[root.tensor] = new[-1]
        self._before.setdefault(root.tensor, []).extend(d.tensor for d in new[:-1])
        self._count(new, 1)
        dead = [root]
        while dead:
            for load in dead.pop().loads:
                self._readers[load.value] -= 1
                if not self._readers[load.value] and load.value in self.definitions:
                    dead.append(self.definitions[load.value])
