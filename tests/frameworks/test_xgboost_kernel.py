"""The kernel in each shape, the stream of chunks that feeds it, and the search around it."""

import dataclasses
import json
import math
import re

import numpy as np
import pytest
from frameworks import trees_on_cpu
from frameworks.tree_models import by_hand, classes, data, optimized, same, train

import warpsmith
from warpsmith.base.errors import InputError, VerificationError
from warpsmith.bench import rows as bench_rows
from warpsmith.bench.records import Settings
from warpsmith.frameworks.xgboost import checks, gpu, kernel, links, models, packing, rows, search
from warpsmith.frameworks.xgboost.engines import Call

X, SCORE = data()


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def card(request):
    return trees_on_cpu.Card() if request.param == "cpu" else kernel.Card(None)


def random_trees(count, depth, features, categorical=False):
    random = np.random.default_rng(0)

    def grow(left):
        if not left or (left < depth and random.random() < 0.1):
            return random.normal()
        is_set = categorical and random.random() < 0.3
        test = set(random.integers(0, 40, 9).tolist()) if is_set else random.integers(0, 40)
        return (
            int(random.integers(features)),
            test,
            random.random() < 0.5,
            *map(grow, [left - 1] * 2),
        )

    x = random.integers(-1, 42, (1100, features)).astype(np.float32)
    x[random.random(x.shape) < 0.1] = np.nan
    return by_hand(
        [grow(random.integers(1, depth + 1) if n % 3 else depth) for n in range(count)], features
    ), x


def compiled(booster, x, card):
    forest = models.load(booster).forest
    return gpu.Compiled(forest, card), Call(
        rows.of(x, forest, math.nan), (0, len(forest.rounds) - 1)
    )


@pytest.mark.parametrize("categorical", [False, True])
def test_every_shape_gives_xgboosts_bits_over_several_stages_and_blocks(card, categorical):
    booster, x = random_trees(75, 9, 21, categorical)
    engine, call = compiled(booster, x, card)
    stages = kernel._bundles(packing.pack(engine.forest, call.span), 8)[:, 3]
    assert 3 <= (stages > 0).sum() < len(stages)
    assert engine.tables(call.span).shapes == list(kernel.SHAPES)
    for engine.shape in kernel.SHAPES:
        assert (engine.run(call)[:, 0].numpy() == booster.inplace_predict(x)).all(), engine.shape


@pytest.mark.parametrize(
    "depth, features, what", [(9, 3000, "shared_rows"), (17, 5, "shared_trees")]
)
def test_what_is_too_large_for_shared_memory_stays_out_of_it(card, depth, features, what):
    booster, x = random_trees(20 if depth < 10 else 1, depth, features)
    engine, call = compiled(booster, x[:300], card)
    shapes = engine.tables(call.span).shapes
    assert not any(getattr(shape, what) for shape in shapes)
    for engine.shape in kernel.SHAPES[0], *shapes:
        same(engine.run(call)[:, 0].numpy(), booster.inplace_predict(x[:300]))


@pytest.mark.parametrize("order", "CF")
def test_chunks_take_turns_in_the_lanes(card, order):
    booster = train(X, classes(SCORE, 3), objective="multi:softprob", num_class=3)
    engine, call = compiled(booster, np.array(X, float, order=order), card)
    start = np.random.default_rng(0).standard_normal((len(X), 3), np.float32)
    call = dataclasses.replace(
        call, start=rows.margins(start, call.rows, engine.forest), linked=True
    )
    engine.chunk_bytes = 37 * X[0].nbytes
    same(engine.run(call).numpy(), booster.inplace_predict(X, base_margin=start))
    if hasattr(card, "events"):  # a room is filled again only once its chunk has come back
        for lane in range(kernel.LANES):
            assert [kind for kind, at in card.events if at == lane] == ["launch", "wait"] * 3
        assert card.events[:3] == [("launch", lane) for lane in range(3)]


@pytest.mark.gpu
def test_the_search_on_a_gpu_with_many_chunks_under_way():
    booster = train(X, SCORE, 50)
    x = np.random.default_rng(0).standard_normal((2_000_003, 6), np.float32)
    fast = warpsmith.optimize(booster, x, budget=20, plans=["warpsmith"])
    assert "chunks of 4 MiB" in str(fast.report)
    fast._engine.chunk_bytes = 2**20
    assert (fast(x) == booster.inplace_predict(x)).all()


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_every_shape_compiles_without_spills(arch, needs_nvrtc):
    for shape in kernel.SHAPES:
        for categorical in (False, True):
            binary = kernel.binary(shape, categorical, arch)
            assert re.findall(r"(\d+) bytes spill stores", binary.log) == ["0"], shape
            on_host = trees_on_cpu.library().parameters(trees_on_cpu.name_of(shape, categorical))
            assert binary.signatures["walk"] == on_host


@pytest.mark.slow
def test_the_search_times_shapes_chunks_and_plans(monkeypatch):
    monkeypatch.setattr(kernel, "Card", trees_on_cpu.Card)
    monkeypatch.setattr(gpu, "CHUNKS", (2**13, 2**12))
    monkeypatch.setattr(gpu.Compiled, "is_resident", lambda *_: False)
    booster = train(X, SCORE)
    fast = optimized(booster, X, None)
    report = json.loads(fast.report.to_json())
    assert [(plan["name"], plan["verified"]) for plan in report["plans"]] == [
        (name, True) for name in ("xgboost", "warpsmith", "vectorised")
    ]
    assert report["chosen"] == min(report["plans"], key=lambda plan: plan["ms"])["name"]
    assert str(fast.report).count(" ms: ") == len(kernel.SHAPES) + 2
    same(fast(X), booster.inplace_predict(X))


def nudged(packed, towards):
    splits = packed.step > 0
    test = np.where(splits, np.nextafter(packed.test, np.float32(towards)), packed.test)
    return dataclasses.replace(packed, test=test)


@pytest.mark.parametrize("towards", [-np.inf, np.inf])
def test_thresholds_that_are_off_by_one_float_are_rejected(towards, monkeypatch):
    """No row of the example is near a threshold, so only the probes can tell."""
    pack = packing.pack
    monkeypatch.setattr(packing, "pack", lambda *given: nudged(pack(*given), towards))
    fast = optimized(train(X, SCORE), np.full((3, 6), 9.0), ["xgboost", "vectorised"])
    assert (fast.report.chosen, fast.report.plan("vectorised").status) == ("xgboost", "rejected")


def test_one_wrong_row_of_x_is_rejected(monkeypatch):
    def run(self, call, run=search.Vectorised.run):
        found = run(self, call)
        found[1] += 1e-3 * (call.rows.count == len(X))  # the float64 walk leaves this row out
        return found

    monkeypatch.setattr(search.Vectorised, "run", run)
    with pytest.raises(VerificationError, match="against XGBoost, the margin on X"):
        optimized(train(X, SCORE), X, "vectorised")


@pytest.mark.parametrize("part", ["forward", "inverse"])
def test_where_xgboost_means_something_else_only_its_own_plan_is_left(part, monkeypatch):
    wrong = links._LINKS["count:poisson"]._replace(**{part: lambda values: values})
    monkeypatch.setitem(links._LINKS, "count:poisson", wrong)
    booster = train(X, SCORE**2, objective="count:poisson")
    fast = optimized(booster, X, ["xgboost", "vectorised"])
    assert "XGBoost reads this model otherwise" in fast.report.plan("vectorised").reason
    same(fast(X), booster.inplace_predict(X))


def test_a_hopeless_plan_and_a_spent_budget_are_reported(monkeypatch):
    monkeypatch.setattr(checks, "_ROWS", 16)
    monkeypatch.setattr("warpsmith.frameworks.plan_times._SECONDS", 1e-4)
    booster, plans = train(X, SCORE), ["xgboost", "vectorised"]
    report = warpsmith.optimize(booster, X, budget=1e-9, plans=plans).report
    assert report.plan("vectorised").reason == "the budget of 1e-09 s was spent"
    for name, value in (("_HOPELESS_MS", 0), ("_HOPELESS_RATIO", 0), ("_TRIAL_ROWS", 1)):
        monkeypatch.setattr(search, name, value)
    assert "it is projected" in optimized(booster, X, plans).report.plan("vectorised").reason


def test_wrong_requests_are_refused():
    booster = train(X, SCORE)
    for x, options, message in [
        (X, {"training": True}, "only XGBoost's predictions are optimized"),
        (X, {"plans": ["eager"]}, "among xgboost, warpsmith, vectorised"),
        (X, {"budget": 0}, "budget must be a positive"),
        (X[:0], {}, "X has no rows"),
    ]:
        with pytest.raises(InputError, match=message):
            warpsmith.optimize(booster, x, **options)
    with pytest.raises(InputError, match="an XGBoost model has none"):
        warpsmith.profile(booster, X)


@pytest.mark.slow
def test_the_benchmarks_row_is_checked_and_timed_beside_xgboost(device):
    settings = Settings(device, (), (), small=True, seconds=0.01)
    row = bench_rows.Match("xgboost_trees", settings, print).measure()
    assert [entry.name for entry in row.entries] == ["warpsmith", "xgboost"]
    assert row.passed and all(entry.ms and entry.verified for entry in row.entries)
