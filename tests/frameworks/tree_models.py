"""Small trained models, and saved ones written by hand."""

import functools
import json

import numpy as np
import pytest

import warpsmith
from warpsmith.frameworks.xgboost import checks

xgboost = pytest.importorskip("xgboost")
VERSION = tuple(map(int, xgboost.__version__.split(".")[:2]))


@functools.cache
def data(rows=300, features=6):
    """X with missing values, and a score that depends on all of it."""
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, features), np.float32)
    x[:, -1] = random.integers(0, 3, rows)
    score = np.sin(2 * x) @ random.standard_normal(features) + random.standard_normal(rows) / 4
    x[random.random(x.shape) < 0.1] = np.nan
    return x, score


def classes(score, count):
    return score.argsort().argsort() * count // len(score)


def train(x, y, rounds=5, **parameters):
    matrix = xgboost.DMatrix(x, y, enable_categorical=True, nthread=1)
    return xgboost.train({"nthread": 1, "max_depth": 4, **parameters}, matrix, rounds)


def optimized(model, x, plan):
    """With few probes and little timing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checks, "_ROWS", 128)
        patch.setattr("warpsmith.frameworks.plan_times._SECONDS", 1e-4)
        return warpsmith.optimize(model, x, plans=[plan] if isinstance(plan, str) else plan)


def same(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-6)


def tree(nested):
    """From a leaf's value, or (feature, threshold or set, default_left, left, right)."""
    keys = "left_children right_children split_indices split_conditions default_left split_type"
    saved = {key: [] for key in (*keys.split(), "categories", "categories_nodes")}
    saved |= {"categories_segments": [], "categories_sizes": [], "parents": [2**31 - 1]}
    queue = [nested]
    for number, node in enumerate(queue):
        entries = -1, -1, 0, node, 0, 0
        if isinstance(node, tuple):
            feature, test, default_left, *children = node
            if is_set := isinstance(test, set):
                saved["categories_nodes"].append(number)
                saved["categories_segments"].append(len(saved["categories"]))
                saved["categories_sizes"].append(len(test))
                saved["categories"] += sorted(test)
            test = 0.0 if is_set else float(test)
            entries = len(queue), len(queue) + 1, feature, test, int(default_left), int(is_set)
            queue += children
            saved["parents"] += [number, number]
        for key, entry in zip(keys.split(), entries):
            saved[key].append(entry)
    saved |= dict.fromkeys(("base_weights", "loss_changes", "sum_hessian"), [0.0] * len(queue))
    return saved


def document(trees, features):
    """A regression with a base score of 0.5."""
    saved = [tree(each) for each in trees]
    for number, each in enumerate(saved):
        sizes = {"num_nodes": str(len(each["parents"])), "num_feature": str(features)}
        each |= {"id": number, "tree_param": {**sizes, "size_leaf_vector": "1"}}
    model = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(len(trees) + 1)),
        "tree_info": [0] * len(trees),
        "trees": saved,
    }
    sizes = {"base_score": "5E-1", "num_class": "0", "num_feature": str(features)}
    learner = {
        "attributes": {},
        "gradient_booster": {"name": "gbtree", "model": model},
        "learner_model_param": {**sizes, "num_target": "1"},
        "objective": {"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}},
    }
    return {"learner": learner, "version": [2, 0, 0]}


def by_hand(trees, features):
    booster = xgboost.Booster(model_file=bytearray(json.dumps(document(trees, features)).encode()))
    booster.set_param("nthread", 1)
    return booster
