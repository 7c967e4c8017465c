"""A record of one step: its operations in order, and when each block of memory lives."""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from warpsmith.analysis import operands
from warpsmith.analysis.advice import as_cuda, costs, kernels
from warpsmith.analysis.advice.demand import Demand, Memory, Step, merged
from warpsmith.programs import hollow

_ROUNDING = 512  # of CUDA's caching allocator
_FACTORISATIONS = ("_linalg", "linalg_inv", "linalg_chol", "linalg_qr", "linalg_solve")
_NO_RULE = ("_fft", "_cdist", "_ctc", *_FACTORISATIONS)
_ADD = torch.ops.aten.add.Tensor
NEVER = 2**62


@dataclass(eq=False)
class Block:
    """A storage. It is held during the operations from `born` up to, but not at, `freed`."""

    bytes: int
    elements: int
    born: int
    freed: int = NEVER
    role: str = "activations"  # a field of `Memory`


@dataclass(eq=False)
class Operation:
    steps: Sequence[Step]
    phase: str  # "forward", "backward" or "update"
    reads: dict[Block, float] = field(default_factory=dict)  # with the bytes that it touches
    writes: dict[Block, float] = field(default_factory=dict)
    workspace: float = 0


@dataclass
class Tape:
    operations: list[Operation] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    host: list[Step] = field(default_factory=list)  # Python's work between the operations

    def demand(self) -> Demand:
        steps = merged(step for it in self.operations for step in it.steps)
        return Demand((*steps, *self.host), self._memory())

    def _memory(self) -> Memory:
        end = len(self.operations)
        changes = [0] * (end + 2)
        for block in self.blocks:
            changes[min(block.born, end)] += block.bytes
            changes[min(block.freed, end + 1)] -= block.bytes
        held = list(itertools.accumulate(changes))
        at = max(range(end + 1), key=held.__getitem__)
        roles = collections.Counter({"weights": 0})
        for block in self.blocks:
            roles[block.role] += block.bytes * (block.born <= at < block.freed)
        most = max((n + it.workspace for n, it in zip(held, self.operations)), default=0)
        # cuBLAS keeps a workspace for each thread that has used it, and backward has its own.
        threads = {it.phase for it in self.operations if any(s.kind == "product" for s in it.steps)}
        library = len(threads - {"update"}) * costs.constants()["library_bytes"]
        return Memory(**roles, workspace=int(max(most - held[at], 0) + library))


def scratch_bytes(found: kernels.Kernels, known: costs.Constants) -> float:
    shares = (size * known["styles"][style]["scratch"] for style, size in found.scratch.items())
    return found.copies + max(shares, default=0)


def describe(func: Any, args: Any, kwargs: Any, made: Sequence[torch.Tensor]) -> kernels.Call:
    listed = [
        args[at] if at < len(args) else kwargs.get(it.name, it.default_value)
        for at, it in enumerate(func._schema.arguments)
    ]
    name = func.overloadpacket.__name__
    if not made and "out" in kwargs:
        made = hollow.tensors_in(kwargs["out"])
    precisions = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    products, convolutions = (it.fp32_precision == "tf32" for it in precisions)
    given, results = operands.of_value([listed, made])
    return kernels.Call(name, given, results, (products, convolutions))


class Recorder(hollow.Hollow):
    """Fills `tape`, but for operations while `phase` is None: what those make is kept for good."""

    def __init__(self) -> None:
        super().__init__()
        self.shapers = as_cuda.SHAPERS
        self.tape = Tape()
        self.phase: str | None = "forward"
        self.uncounted: set[str] = set()  # operations whose arithmetic is not known
        self._kernels: dict[Hashable, kernels.Kernels] = {}
        self._blocks: dict[int, Block] = {}
        self._sums: list[tuple[int, Block]] = []  # additions in backward, with what they add to

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in as_cuda.COMPOSITES:
            return super().__torch_dispatch__(func, types, args, kwargs)
        with torch._C.DisableTorchFunction(), self:  # in inference mode it arrives whole
            return as_cuda.COMPOSITES[func](*args, **kwargs or {})

    def block(self, tensor: torch.Tensor, born: int = 0, role: str = "weights") -> Block:
        """A tensor that no operation was seen to make has been there from the start."""
        storage = tensor.untyped_storage()
        if (block := self._blocks.get(storage._cdata)) is None:
            size = -(-storage.nbytes() // _ROUNDING) * _ROUNDING
            block = Block(size, storage.nbytes() // tensor.element_size(), born, role=role)
            self._blocks[storage._cdata] = block
            self.tape.blocks.append(block)
            weakref.finalize(storage, _free, weakref.ref(self), storage._cdata).atexit = False
        return block

    def mark(self, tensors: Iterable[torch.Tensor], role: str) -> None:
        with hollow.unwatched():
            for tensor in tensors:
                if tensor.is_meta:
                    self.block(tensor).role = role

    def observe(self, func: Any, args: Any, kwargs: Any, result: Any, waits: bool) -> None:
        given = [it for it in hollow.tensors_in((args, kwargs)) if it.is_meta]
        held = {it.untyped_storage()._cdata for it in given}
        made = [it for it in hollow.tensors_in(result) if it.is_meta]
        made = [it for it in made if it.untyped_storage()._cdata not in held]
        changed = hollow.written(func, args, kwargs)
        if func.namespace != "aten" or func.__name__.startswith(_NO_RULE):
            self.uncounted.add(func.name())
        if not made and not changed:
            steps, workspace = [Step("view", "other", "", 0, 0, 0, style="view")], 0.0
            given = given if waits else []
        else:
            found = self._found(func, args, kwargs, made)
            steps, workspace = found.steps, scratch_bytes(found, costs.constants())
        if self.phase == "backward" and func is _ADD and made and _is_whole(args[0], made[0]):
            self._sums.append((len(self.tape.operations), self.block(args[0])))
        if waits:
            steps = [*steps, Step("wait", "other", "", 0, 0, 0, style="wait")]
        self.add(steps, given, made, [it for it in changed if it.is_meta], workspace)

    def add(
        self,
        steps: Sequence[Step],
        given: Sequence[torch.Tensor],
        made: Sequence[torch.Tensor],
        changed: Sequence[torch.Tensor] = (),
        workspace: float = 0,
    ) -> None:
        role = "optimizer" if self.phase == "update" else "activations"
        for tensor in made:
            self.block(tensor, len(self.tape.operations) if self.phase else 0, role)
        if self.phase is None:
            return
        recorded = torch.is_grad_enabled() and any(it.requires_grad for it in given)
        if autograd := "backward" if self.phase == "backward" else "forward" * recorded:
            steps = [
                dataclasses.replace(it, autograd=autograd) if it.launches else it for it in steps
            ]
        reads, writes = (
            {self.block(it): operands.of_value(it).bytes for it in side if it.numel()}
            for side in (given, (*made, *changed))
        )
        self.tape.operations.append(Operation(steps, self.phase, reads, writes, workspace))

    def finish(self) -> Tape:
        """Autograd adds to a gradient in place if nothing else holds it, but not under a mode."""
        self._blocks.clear()
        for at, total in self._sums:
            total.freed -= total.freed == at + 1
        return self.tape

    def _found(self, func: Any, args: Any, kwargs: Any, made: Any) -> kernels.Kernels:
        try:
            key: Hashable = func, hollow.signature((args, kwargs, made)), len({*map(id, args)})
            found = self._kernels.get(key)
        except TypeError:
            key = found = None
        if found is None:
            found = self._kernels[key] = kernels.of(describe(func, args, kwargs, made))
        return found


def _is_whole(total: torch.Tensor, result: torch.Tensor) -> bool:
    return total.is_meta and not total._is_view() and total.nbytes == result.nbytes


def _free(reference: "weakref.ref[Recorder]", storage: int) -> None:
    if (recorder := reference()) and (block := recorder._blocks.pop(storage, None)):
        early = recorder.phase is None and not block.born and block.role == "activations"
        block.freed = 0 if early else len(recorder.tape.operations)
