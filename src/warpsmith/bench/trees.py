"""500 trained trees of depth 8 on a million rows, from a pageable NumPy array to a NumPy result."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpsmith import api
from warpsmith.base import affinity
from warpsmith.frameworks.xgboost.search import COMPILED, VECTORISED
from warpsmith.programs.request import Request, extra

ROWS, FEATURES, TREES, DEPTH = 1_000_000, 50, 500, 8
_TRAINED_ON = 10  # one row in so many
_BUDGET = 60.0


class Trees:
    """The row passes tensors, for the checks. Each side gets the array behind X and returns one."""

    def __init__(self, request: Request) -> None:
        xgboost, random = extra("xgboost", "xgboost"), np.random.default_rng(0)
        rows, self.trees = (3000, 10) if request.small else (ROWS, TREES)
        x = random.standard_normal((rows, FEATURES), np.float32)
        some = x[: rows // _TRAINED_ON]
        mixed = np.tanh(some @ random.standard_normal((FEATURES, 16)) / 3)
        y = mixed @ random.standard_normal(16) + random.standard_normal(len(some))
        self.cores = len(affinity.allowed())
        parameters = {"max_depth": DEPTH, "eta": 0.03, "nthread": self.cores}
        with self._all_cores():
            self.booster = xgboost.train(parameters, xgboost.QuantileDMatrix(some, y), self.trees)
        self.x, self.version = torch.from_numpy(x), xgboost.__version__
        self.wanted = COMPILED if request.is_gpu else VECTORISED

    @contextlib.contextmanager
    def _all_cores(self) -> Iterator[None]:
        """For both sides. XGBoost keeps within OpenMP's threads, which PyTorch may have set."""
        before = torch.get_num_threads()
        torch.set_num_threads(self.cores)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def theirs(self, x: Tensor) -> Tensor:
        with self._all_cores():
            return torch.from_numpy(self.booster.inplace_predict(x.numpy()))

    @functools.cached_property
    def fast(self) -> Any:
        model: Any = self.booster
        with self._all_cores():
            return api.optimize(model, (self.x.numpy(),), budget=_BUDGET, plans=[self.wanted])

    def ours(self) -> Callable[[Tensor], Tensor]:
        fast = self.fast

        def predict(x: Tensor) -> Tensor:
            with self._all_cores():
                return torch.from_numpy(fast.predict(x.numpy()))

        return predict

    def plan(self) -> str:
        regions = self.fast.report.plan(self.wanted).regions
        how = regions[0].kernels[0].schedule if regions else self.wanted
        leaves = sum(tree.count("leaf") for tree in self.booster.get_dump()) / self.trees
        return f"{how}; {leaves:.0f} leaves a tree; XGBoost {self.version} on {self.cores} threads"
