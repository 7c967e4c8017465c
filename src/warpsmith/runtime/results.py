"""Copies of a graph's results for the caller to keep, sharing memory as the originals do."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from warpsmith.base.errors import Unsupported
from warpsmith.measure import trees
from warpsmith.runtime.copies import Outward, copies_as_bytes


class Results:
    """`values` are what the captured call returned, given `args`."""

    def __init__(self, values: Sequence[Any], args: Sequence[Any], device: torch.device) -> None:
        self._constants = [None if isinstance(x, torch.Tensor) else x for x in values]
        self._repeats: dict[int, int] = {}  # for a result, the earlier one that it is
        self._arguments: list[tuple[int, int]] = []  # a result, and the argument that it is
        self._borrowed: list[tuple[int, int, torch.Tensor, int]] = []  # views of arguments
        self._shared: list[tuple[torch.UntypedStorage, list[tuple[int, torch.Tensor]]]] = []
        self.aliased: set[int] = set()  # the results that are not memory of their own
        self._detaches = torch.is_grad_enabled()  # a view with a gradient is never captured
        groups, alone = collections.defaultdict(list), {}
        for at, tensor in self._fresh(values, args, device):
            groups[trees.storage_key(tensor) if tensor.numel() else at].append((at, tensor.data))
        for (at, tensor), *others in groups.values():
            if others or not copies_as_bytes(tensor):
                self._shared.append((tensor.untyped_storage(), [(at, tensor), *others]))
                self.aliased.update([at, *dict(others)] if others else ())
            else:
                alone[at] = tensor
        self._alone, self._clones = list(alone), Outward(list(alone.values()), device)

    def _fresh(
        self, values: Sequence[Any], args: Sequence[Any], device: torch.device
    ) -> list[tuple[int, torch.Tensor]]:
        """Sorts out the repeats and the views of arguments, and returns the rest."""
        given = {n: x for n, x in enumerate(args) if isinstance(x, torch.Tensor)}
        slots = {id(x): n for n, x in given.items()}
        owners: dict[Hashable, int] = {trees.storage_key(x): n for n, x in given.items()}
        firsts: dict[int, int] = {}
        fresh = []
        for at, value in enumerate(values):
            if not isinstance(value, torch.Tensor):
                if trees.tensors(value, ""):
                    raise Unsupported("it returns tensors inside another object")
            elif (first := firsts.setdefault(id(value), at)) != at:
                self._repeats[at] = first
            elif id(value) in slots:
                self._arguments.append((at, slots[id(value)]))
                self.aliased.add(at)
            elif not trees.is_plain(value) or value.device != device:
                raise Unsupported(f"it returns a tensor that is not a plain one on {device}")
            elif value.numel() and (n := owners.get(trees.storage_key(value))) is not None:
                if value.dtype != given[n].dtype:
                    raise Unsupported("it returns an argument's memory as another dtype")
                offset = int(value.storage_offset() - given[n].storage_offset())
                self._borrowed.append((at, n, value.data, offset))
                self.aliased.add(at)
            else:
                fresh.append((at, value))
        return fresh

    def copies(self, args: Sequence[Any] = ()) -> list[Any]:
        """With None for each repeat: autograd would credit its gradient to only one place."""
        found = self._constants.copy()
        for at, tensor in zip(self._alone, self._clones(), strict=True):
            found[at] = tensor
        for storage, members in self._shared:
            copy = storage.clone()
            for at, tensor in members:
                found[at] = trees.view_like(tensor, copy)
        for at, n in self._arguments:
            found[at] = args[n]
        for at, n, like, offset in self._borrowed:
            start = args[n].storage_offset() + offset
            base = args[n].detach() if self._detaches else args[n]
            found[at] = base.as_strided(like.shape, like.stride(), start)
        return found

    def with_repeats(self, copies: Sequence[Any]) -> Sequence[Any]:
        if not self._repeats:
            return copies
        return [copies[self._repeats.get(at, at)] for at in range(len(copies))]
