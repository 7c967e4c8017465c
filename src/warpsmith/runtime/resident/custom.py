"""Elementwise operators from the user's own CUDA expression."""

import math
import re
import threading
from collections.abc import Callable, Sequence

import torch

from warpsmith.base.errors import InputError
from warpsmith.compiler.ir.nodes import compute_dtype
from warpsmith.measure import trees
from warpsmith.runtime.resident import calls, emit, layout
from warpsmith.runtime.resident.ring import address_of, packed, storage_of
from warpsmith.runtime.resident.watch import recorder
from warpsmith.runtime.resident.worker import Worker, unseen

MOST_INPUTS = 8
MOST_ELEMENTS = 1 << 22  # one block does it all, and PyTorch cannot take over
# What could hold a loop, or reach beyond the expression.
_NOT_AN_EXPRESSION = re.compile(r"""[;{}#\\"']|<%|%>|%:|//|/\*""")


class Operator:
    """Call it with one tensor for each input. They broadcast, and may have any strides."""

    def __init__(
        self,
        worker: Worker,
        submitted: Callable[[], None],
        expression: str,
        inputs: Sequence[str],
        dtype: torch.dtype,
    ) -> None:
        names = inputs.replace(",", " ").split() if isinstance(inputs, str) else list(inputs)
        if not 1 <= len(set(names)) == len(names) <= MOST_INPUTS or not all(
            re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) for name in names
        ):
            raise InputError(f"inputs are 1 to {MOST_INPUTS} distinct names, and got {inputs!r}")
        if dtype not in trees.FLOATS:
            raise InputError(f"an operator's dtype is a float of 16 to 64 bits, and got {dtype}")
        self._worker, self._submitted, self._names, self._dtype = worker, submitted, names, dtype
        self._place = worker.put(self._body(expression))
        self._expression = expression
        self._previous: str | None = None
        self._lock = threading.Lock()

    @property
    def expression(self) -> str:
        """The one that serves now."""
        return self._expression

    def replace(self, expression: str) -> None:
        """Later calls, from any thread, run this expression. If it fails, the old one stays."""
        with self._lock:
            self._serve(expression)

    def rollback(self) -> None:
        """Change places with the expression that served before."""
        with self._lock:
            if self._previous is None:
                raise InputError("the operator was never replaced")
            self._serve(self._previous)

    def _serve(self, expression: str) -> None:
        self._worker.put(self._body(expression), self._place)
        self._expression, self._previous = expression, self._expression

    def _body(self, expression: str) -> str:
        if not isinstance(expression, str) or _NOT_AN_EXPRESSION.search(expression):
            raise InputError(
                "an operator is one expression, with no statement, braces, comment or quotes, "
                f"and got {expression!r}"
            )
        kind, count = emit.type_name(compute_dtype(self._dtype)), len(self._names)
        named = ", ".join(f"{name} = _x[{n}]" for n, name in enumerate(self._names))
        return (
            f"auto _function = [](const {kind}* _x) -> {kind} {{\n"
            f"    const {kind} {named};\n"
            f"    return ({expression});\n"
            "};\n"
            f"broadcast<{emit.type_name(self._dtype)}, {count}>(word, thread, _function);"
        )

    def __call__(self, *operands: torch.Tensor) -> torch.Tensor:
        worker = self._worker
        worker.check_current()
        self._check(operands)
        with unseen():
            try:
                spread = torch.broadcast_tensors(*operands)
            except RuntimeError as error:
                raise InputError(f"the operands do not broadcast: {error}") from None
            shape = spread[0].shape
            if math.prod(shape) > MOST_ELEMENTS or max(map(trees.span, spread)) > calls.MOST_SPAN:
                raise InputError(
                    f"an operator takes at most {MOST_ELEMENTS} elements, within 2**31 of each "
                    f"other, and got the shape {tuple(shape)}"
                )
            result = torch.empty(shape, dtype=self._dtype, device=worker.machine.device)
        moving = [dim for dim in reversed(range(len(shape))) if shape[dim] > 1]
        words = [result.numel(), len(moving), address_of(result), *map(address_of, spread)]
        for dim in moving:
            words += [shape[dim], *(x.stride(dim) for x in spread)]
        if result.numel():
            task = packed(layout.header(self._place, len(words)), *words)
            worker.submit(task, [*map(storage_of, (result, *spread))])
            self._submitted()
            if (recording := recorder()) is not None:
                worker.ring.settle()
                recording.add(self._place, words, spread, [result])
        return result

    def _check(self, operands: Sequence[torch.Tensor]) -> None:
        device = self._worker.machine.device
        if len(operands) != len(self._names):
            raise InputError(f"the operator takes {len(self._names)} tensors, got {len(operands)}")
        for name, x in zip(self._names, operands, strict=True):
            if not calls.is_plain(x, device) or x.dtype != self._dtype:
                got = f"{x.dtype} on {x.device}" if torch.is_tensor(x) else type(x).__name__
                raise InputError(
                    f"{name} must be an ordinary tensor of {self._dtype} on {device}, and got {got}"
                )
            if x.requires_grad and torch.is_grad_enabled():
                raise InputError(
                    f"{name} requires a gradient, and the operator has none: detach it"
                )
