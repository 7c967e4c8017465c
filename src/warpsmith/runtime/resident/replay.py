"""Records what a function asks of PyTorch as tasks, to submit them again all at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from warpsmith.base.errors import InputError, Unsupported
from warpsmith.runtime.resident import calls, emit, fuse, layout, lower
from warpsmith.runtime.resident.calls import Kind
from warpsmith.runtime.resident.fuse import Region, Task
from warpsmith.runtime.resident.mode import results_of
from warpsmith.runtime.resident.ring import address_of, packed, storage_of
from warpsmith.runtime.resident.watch import watch
from warpsmith.runtime.resident.work import Work
from warpsmith.runtime.resident.worker import Worker, unseen
from warpsmith.runtime.steps import ALLOCATING


class _Recorder(TorchDispatchMode):
    """PyTorch runs each call, and its result stays where it is for the replays to write."""

    records_tasks = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.tasks: list[Task] = []
        self.storages: dict[Region, torch.UntypedStorage] = {}
        self.made: set[Region] = set()
        self._plans: dict[tuple[Any, ...], lower.Plan] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        op, kwargs = calls.operation(func), kwargs or {}
        if op.name == "lift_fresh":  # a replay would not restore what a task wrote into it
            raise InputError("torch.tensor() cannot be recorded: make the tensor beforehand")
        if op.kind == Kind.VIEW or op.name in ALLOCATING:
            return func(*args, **kwargs)
        if op.kind == Kind.OTHER:
            with self:
                returned = func.decompose(*args, **kwargs)
            if returned is NotImplemented:
                raise InputError(f"{func} cannot be recorded: the worker has no operator for it")
            return returned
        returned = func(*args, **kwargs)
        try:
            self._add_call(op, op.values(args, kwargs), results_of(returned))
        except Unsupported as why:
            raise InputError(f"{func} cannot be recorded: {why}") from None
        return returned

    def _add_call(self, op: calls.Operation, values: Sequence[Any], results: Sequence[Any]) -> None:
        found = calls.describe(op, values, self.device)
        plan = self._plans.get(tuple(found.signature)) if found else None
        plan = plan or lower.plan(op, values, results, self.device)
        assert found is not None
        self._plans[tuple(found.signature)] = plan
        if not plan.fits(found.sizes):
            raise Unsupported("it is too large for the worker")
        fresh = results if plan.results else []
        words = [*found.words, *found.sizes, *map(address_of, fresh)]
        self.add(plan.work, words, found.tensors, fresh)

    def add(
        self, work: Work | int, words: list[int], operands: Sequence[Any], fresh: Sequence[Any]
    ) -> None:
        regions = [self._keep(x) for x in (*operands, *fresh)]
        self.made.update(regions[len(operands) :])
        self.tasks.append(Task(work, words, regions))

    def _keep(self, x: torch.Tensor) -> Region:
        storage = storage_of(x)
        self.storages.setdefault(_region(storage), storage)
        return _region(storage)

    def own(self) -> set[Region]:
        """Results that no tensor refers to any more."""
        return {r for r in self.made if torch._C._storage_Use_Count(self.storages[r]._cdata) == 1}


def _region(storage: torch.UntypedStorage) -> Region:
    return Region(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


class Recording:
    """Call it to run the tasks again, on the same memory. It returns the same `result`."""

    def __init__(
        self, worker: Worker, function: Callable[..., Any], args: Sequence[Any], fused: bool
    ) -> None:
        self._worker = worker
        worker.check_current()
        worker.ring.settle()
        recorder = _Recorder(worker.machine.device)
        with unseen():
            watch.open(worker)
            try:
                with recorder:
                    self.result = function(*args)
            finally:
                watch.close()
            own, tasks = recorder.own(), recorder.tasks
            visible = {r: storage for r, storage in recorder.storages.items() if r not in own}
            if fused:
                tasks = list(fuse.fused(tasks, list(visible)))
            try:
                works = dict.fromkeys(task.work for task in tasks)
                bodies = {work: emit.body(work) for work in works if isinstance(work, Work)}
            except Unsupported as why:
                raise InputError(f"the function cannot be recorded: {why}") from None
        self.tasks = len(tasks)
        self._visible = list(visible.items())
        self._memory = [recorder.storages[r] for r in {r for task in tasks for r in task.regions}]
        worker.share(list(bodies.values()))
        self._submissions = list(self._encode(tasks, bodies))

    def _encode(self, tasks: Sequence[Task], bodies: Mapping[Work, str]) -> Iterator[bytes]:
        """One run of words, unless they would fill half of the ring."""
        words: list[int] = []
        for task in tasks:
            work = task.work
            place = work if isinstance(work, int) else self._worker.place_of(bodies[work])
            if place is None:
                raise InputError("the function cannot be recorded: an operator did not compile")
            if len(words) + len(task.words) >= layout.RING // 2:
                yield packed(*words)
                words = []
            words += [layout.header(place, len(task.words)), *task.words]
        if words:
            yield packed(*words)

    def __call__(self) -> Any:
        worker = self._worker
        worker.check_current()
        if any(_region(storage) != region for region, storage in self._visible):
            raise InputError("a recorded tensor was resized or moved: record again")
        for tasks in self._submissions:
            worker.submit(tasks, self._memory)
        worker.ring.settle()
        return self.result
