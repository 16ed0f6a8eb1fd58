"""`samples_per_step` and fixed rotary lengths, on sizes alone."""

from dataclasses import replace

import numpy as np
import pytest

from vlmpack.planning import Planner, PlanSettings, Rows, Sizes, summarize
from vlmpack.planning.epoch.step_samples import Shards, choose_steps
from vlmpack.planning.stats.summary import row_widths


def random_sizes(count, seed=0):
    random = np.random.default_rng(seed)
    images = random.choice([0, 1, 1, 2, 3], count)
    text = np.minimum(random.lognormal(3.5, 0.9, count).astype(int) + 2, 400)
    return Sizes(tokens=text + 20 * images, images=images, image_tokens=18 * images)


def steps_of(plan):
    return [sorted(plan.step_samples(step).tolist()) for step in range(plan.steps)]


@pytest.mark.parametrize("seed", range(40))
def test_steps_are_exact_and_rows_keep_their_budgets(seed):
    random = np.random.default_rng(seed)
    count, size = int(random.integers(1, 400)), int(random.choice([1, 3, 8, 32, 128]))
    strategy = ("optimal", "pad", "by-length", "ffd")[seed % 4]
    settings = PlanSettings(
        max_tokens=512,
        max_images=(None, 4)[seed % 3 == 0],
        max_image_tokens=(None, 100)[seed % 5 == 0],
        dummy_tokens=20,
        reserved_tokens=(None, 30)[seed % 7 == 0],
        strategy=strategy,
        samples_per_step=size,
        world_size=int(random.choice([1, 2, 3, 8])),
        batch_size=1 if strategy == "by-length" else int(random.integers(1, 4)),
    )
    sizes = random_sizes(count, seed)
    plan = Planner(sizes, settings).plan(seed)
    steps = steps_of(plan)
    assert [len(step) for step in steps] == [min(size, count - at) for at in range(0, count, size)]
    assert sorted(sample for step in steps for sample in step) == list(range(count))

    images = plan.rows.totals(sizes.images)
    dummies = 20 * (images == 0) + (settings.reserved_tokens or 0)
    assert (plan.rows.totals(sizes.tokens) + dummies).max() <= 512
    assert images.max() <= (settings.max_images or count * 3)
    assert plan.rows.totals(sizes.image_tokens).max() <= (settings.max_image_tokens or count * 54)
    if strategy == "pad":
        assert plan.rows.counts().max() == 1
        assert np.diff(plan.starts).max() <= -(-size // settings.rows_per_step)
    if strategy == "by-length":
        assert row_widths(sizes, plan).max() <= 512
        assert all(len(set(sizes.images[row])) <= 1 for row in plan.rows)
    for sample in range(0, count, 17):
        place = plan.locate(sample)
        assert sample in np.concatenate(plan.batch(place.rank, place.batch))
        assert sample in steps[place.step]


def test_the_seed_and_epoch_alone_choose_a_steps_samples():
    sizes, settings = random_sizes(500), PlanSettings(max_tokens=512, samples_per_step=32)
    steps = steps_of(Planner(sizes, settings).plan(1))
    other = replace(settings, world_size=3, batch_size=2, max_tokens=999)
    assert steps_of(Planner(sizes, other).plan(1)) == steps
    assert steps_of(Planner(sizes, settings).plan(2)) != steps
    assert steps_of(Planner(sizes, replace(settings, seed=1)).plan(1)) != steps
    assert steps_of(Planner(sizes, replace(settings, shuffle=False)).plan(1))[1] == [*range(32, 64)]


def test_ranks_are_balanced_and_grad_accum_is_the_fewest_passes():
    sizes = Sizes(tokens=random_sizes(2560).tokens)
    settings = PlanSettings(max_tokens=512, samples_per_step=128, world_size=4, strategy="ffd")
    planner = Planner(sizes, settings)
    summary = summarize(planner, plan := planner.plan())
    assert summary.idle_tokens < 0.03
    assert (summary.steps, summary.samples_per_step, summary.filler_rows) == (20, 128, 0)
    needed = np.diff(plan.starts)
    assert needed.min() < needed.max()
    fixed = Planner(sizes, replace(settings, grad_accum=int(needed.max()))).plan()
    assert set(np.diff(fixed.starts)) == {needed.max()}


def test_samples_over_the_budget_are_in_no_step():
    sizes = Sizes(tokens=np.array([10, 99, 10, 10, 99, 10, 10]))
    settings = PlanSettings(max_tokens=50, samples_per_step=2, shuffle=False)
    assert steps_of(Planner(sizes, settings).plan()) == [[0, 2], [3, 5], [6]]


def test_groups_stay_whole_where_they_fit():
    counts = np.random.default_rng(0).integers(1, 5, 400)
    groups = Rows(np.arange(counts.sum()), np.cumsum([0, *counts]))
    settings = PlanSettings(max_tokens=50, samples_per_step=16)
    step = choose_steps(random_sizes(counts.sum()), settings, 0, groups, cap=4)
    assert set(np.bincount(step)[:-1]) == {16}
    divided = sum(len(set(step[group])) > 1 for group in groups)
    assert divided < step.max() / 10  # cutting a shuffle would divide one in most steps


def test_a_large_subject_is_divided_anew_in_each_epoch():
    subjects = Rows(np.arange(60), np.array([0, 30, 60]))
    settings = PlanSettings(max_tokens=50, samples_per_step=3)
    steps = [choose_steps(random_sizes(60), settings, epoch, subjects, cap=3) for epoch in (0, 1)]
    first, second = ({tuple(np.flatnonzero(each == at)) for at in range(20)} for each in steps)
    assert all(max(step) < 30 or min(step) >= 30 for step in first)
    assert len(first & second) < 3


@pytest.mark.parametrize("size", [2, 10])
def test_each_node_reads_its_own_shards_a_window_at_a_time(size):
    shard, settings = np.arange(1200) // 50, PlanSettings(max_tokens=50, samples_per_step=size)
    step, node = np.divmod(
        choose_steps(random_sizes(1200), settings, 0, None, Shards(shard, 2, 3)), 3
    )
    assert set(np.bincount(step)) == {size}
    assert len(set(zip(shard, node, strict=True))) <= 24 + 2
    for own in range(3):
        spans = [step[(node == own) & (shard == each)] for each in set(shard[node == own])]
        in_use = [sum(span.min() < at < span.max() for span in spans) for at in range(step.max())]
        assert max(in_use) == 2


@pytest.mark.parametrize("samples_per_step", [None, 16])
@pytest.mark.parametrize("strategy", ["optimal", "greedy", "by-length", "pad"])
def test_a_sample_over_the_fixed_rope_length_has_a_batch_of_its_own(strategy, samples_per_step):
    sizes = random_sizes(200)
    settings = PlanSettings(
        max_tokens=600,
        dummy_tokens=20,
        strategy=strategy,
        samples_per_step=samples_per_step,
        batch_size=1 if strategy == "by-length" else 2,
    )
    plan = Planner(sizes, settings.with_fixed_rope(150, 460)).plan()
    batches = [sizes.tokens[np.concatenate(plan.batch(0, at))] for at in range(plan.batches)]
    with_long = [len(batch) for batch in batches if (batch > 150).any()]
    assert with_long == [1] * np.count_nonzero(sizes.tokens > 150) != []
    assert (max(map(len, batches)) > 2) == (strategy != "pad")
