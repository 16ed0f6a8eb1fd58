import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from vlmpack.planning import STRATEGIES, Planner, PlanSettings, Sizes
from vlmpack.planning.epoch.local_plan import LocalPlan


def table(count, seed=0):
    generator = np.random.default_rng(seed)
    images = generator.integers(0, 4, count)
    return Sizes(tokens=10 * images + generator.integers(1, 60, count), images=images)


def local(sizes, shard, nodes, *, window=4, epoch=0, **more):
    job = PlanSettings(**{"max_tokens": 300, "max_images": 8, "world_size": 2 * nodes} | more)
    return LocalPlan(sizes, shard, job, shard_window=window, ranks_per_node=2, epoch=epoch)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    count=st.integers(1, 60),
    shards=st.integers(1, 12),
    nodes=st.integers(1, 4),
    window=st.integers(1, 20),
    grad_accum=st.integers(1, 2),
    strategy=st.sampled_from(STRATEGIES),
    shuffle=st.booleans(),
)
def test_each_sample_has_one_place_within_the_budgets(count, shards, nodes, **choices):
    sizes = table(count, count)
    shard = np.random.default_rng(shards).integers(0, shards, count) ** 2
    plan = local(sizes, shard, nodes, dummy_tokens=10, **choices)
    rows = [
        row
        for rank in range(2 * nodes)
        for index in range(plan.batches)
        for row in plan.batch(rank, index)
    ]
    assert sorted(np.concatenate(rows)) == list(range(count))
    for row in rows:
        images = sizes.images[row].sum()
        assert images <= 8
        assert sizes.tokens[row].sum() + (0 if images else 10) <= 300


@pytest.mark.parametrize("nodes", [1, 4])
def test_rows_are_near_the_global_plan_s_and_few_shards_are_in_use_at_once(nodes):
    sizes = table(16_000)
    shard = np.repeat(np.arange(32), np.tile([200, 800], 16))
    plan = local(sizes, shard, nodes, strategy="ffd")
    assert plan.steps <= 1.01 * Planner(sizes, plan.settings).steps
    where = plan.assignments()
    visits = 0
    for node in range(nodes):
        own = where["rank"] // 2 == node
        shards, steps = shard[where["sample"][own]], where["step"][own]
        spans = np.array([steps[shards == s][[0, -1]] for s in np.unique(shards)])
        in_use = [((spans[:, 0] <= step) & (step <= spans[:, 1])).sum() for step in spans[:, 0]]
        assert max(in_use) <= 3 * 4
        visits += len(spans)
    assert visits <= 32 + nodes - 1


def test_each_window_holds_every_kind_of_shard_and_epochs_differ():
    shard = np.arange(6400) // 100
    sizes = Sizes(tokens=np.full(6400, 30), images=(shard >= 32).astype(int))
    plans = [local(sizes, shard, 1, window=8, epoch=epoch, strategy="ffd") for epoch in (0, 1)]
    orders = [plan.assignments()["sample"] for plan in plans]
    for order in orders:
        assert np.abs(sizes.images[order].reshape(8, -1).mean(axis=1) - 0.5).max() < 0.2
    assert set(shard[orders[0][:400]]) != set(shard[orders[1][:400]])


def test_the_hurried_search_of_very_large_sets_loses_no_sample_and_few_rows(monkeypatch):
    sizes, shard = table(40_000), np.arange(40_000) // 1000
    unhurried = local(sizes, shard, 1, window=1)
    monkeypatch.setattr("vlmpack.planning.epoch.local_plan._FULL_EFFORT_SAMPLES", 1000)
    plan = local(sizes, shard, 1, window=1)
    assert plan.fingerprint != unhurried.fingerprint
    assert np.array_equal(np.sort(plan.rows.members), np.arange(40_000))
    assert plan.rows.totals(sizes.tokens).max() <= 300
    assert plan.rows.totals(sizes.images).max() <= 8
    assert plan.packed_rows <= 1.005 * unhurried.packed_rows
