"""The window loop on sizes alone, where many shapes of data and job can be tried."""

import numpy as np
from hypothesis import given, settings, strategies as st

from vlmpack.loading.stream.readers import ShardedReader
from vlmpack.loading.stream.row_groups import cut
from vlmpack.loading.stream.sharding import Sharding, slices_of
from vlmpack.loading.stream.step_sync import StepSync
from vlmpack.loading.stream.window_packer import MeasuredRecords, MeasuredSample, WindowOptions
from vlmpack.planning import STRATEGIES, Planner, PlanSettings, Sizes

quick = settings(derandomize=True, deadline=None, max_examples=40)


def measure(raws):
    return MeasuredRecords(
        entries=[
            MeasuredSample(
                id=raw.id, tokens=raw.value[0], images=raw.value[1], label_tokens=raw.id % 7
            )
            for raw in raws
        ]
    )


def step_sync(shards, plan, window, rank=0, skipped=None):
    return StepSync(
        reader=ShardedReader([shard.copy for shard in shards], counts=list(map(len, shards))),
        window=WindowOptions(settings=plan, size=window, measure=measure, group=64),
        epoch=0,
        rank=rank,
        report=lambda measured: skipped is None or skipped.extend(measured.skipped),
    )


def random_sizes(count, seed, longest=110):
    generator = np.random.default_rng(seed)
    return np.stack([generator.integers(2, longest, count), generator.integers(0, 4, count)], 1)


@quick
@given(
    counts=st.lists(st.integers(0, 40), min_size=1, max_size=7),
    window=st.integers(1, 20),
    plan=st.builds(
        PlanSettings,
        max_tokens=st.just(100),
        max_images=st.just(5),
        dummy_tokens=st.just(2),
        world_size=st.integers(1, 4),
        batch_size=st.integers(1, 2),
        grad_accum=st.integers(1, 2),
        strategy=st.sampled_from(STRATEGIES),
        shuffle=st.booleans(),
        seed=st.integers(0, 9),
    ),
)
def test_ranks_agree_lose_nothing_and_can_make_any_step_group_again(counts, window, plan):
    shards = [random_sizes(count, at).tolist() for at, count in enumerate(counts)]
    skipped = []
    ranks = [
        list(step_sync(shards, plan, window, rank, skipped).step_groups())
        for rank in range(plan.world_size)
    ]
    rows = [row for step_groups in ranks for found in step_groups for row in found.rows]
    seen = [entry.id for row in rows for entry in row] + [note.id for note in skipped]
    assert sorted(seen) == list(range(sum(counts)))
    for row in rows:
        images = sum(entry.images for entry in row)
        tokens = sum(entry.tokens for entry in row)
        assert tokens <= 100 and (len(row) == 1 or (images <= 5 and (images or tokens <= 98)))
    for together in zip(*ranks, strict=True):
        labels = [[sum(e.label_tokens for e in row) for row in each.rows] for each in together]
        steps = np.reshape(labels, (plan.world_size, len(together[0].totals), plan.rows_per_rank))
        for each in together:
            assert [step.label_tokens for step in each.totals] == steps.sum(axis=(0, 2)).tolist()
    for found in ranks[0][::-5]:
        assert (
            next(step_sync(shards, plan, window).step_groups(found.first_step, found.resume_points))
            == found
        )


@quick
@given(st.lists(st.integers(1, 400), min_size=1, max_size=12), st.integers(1, 6), st.integers(0, 9))
def test_partitions_get_nearly_equal_parts_of_any_shards(counts, partitions, key):
    sharding, parts = Sharding(partitions=partitions, key=key), []
    for number in range(partitions):
        slices = slices_of(counts, sharding, number)
        owned = [(shard_slice.owned(sharding), counts[shard_slice.shard]) for shard_slice in slices]
        parts.append(sum(next(flags) for flags, count in owned for _ in range(count)))
    assert sum(parts) == sum(counts)
    assert max(parts) <= 1.1 * sum(counts) / partitions + 4


@quick
@given(st.lists(st.lists(st.integers(0, 150), max_size=9), max_size=4))
def test_spans_cover_each_file_in_order_and_end_where_row_groups_do(files):
    for number, groups in enumerate(files):
        own = [span for span in cut(files) if span.file == number]
        assert [group for span in own for group in span.groups] == list(range(len(groups)))
        assert [row for span in own for row in span.rows] == list(range(sum(groups)))
        assert all(len(each.rows) == sum(groups[g] for g in each.groups) for each in own)


def test_shards_stay_whole_where_there_are_enough_and_change_hands_between_epochs():
    def shards_of(key):
        sharding = Sharding(partitions=4, key=key)
        return [[s.shard for s in slices_of(range(95, 107), sharding, r)] for r in range(4)]

    assert sorted(shard for own in shards_of(0) for shard in own) == list(range(12))
    assert shards_of(0) != shards_of(1)


def test_each_partition_gets_a_shard_from_every_run_of_neighbours():
    for number in range(4):
        slices = slices_of([100] * 20, Sharding(partitions=4, key=1), number)
        assert sorted(shard_slice.shard // 4 for shard_slice in slices) == [0, 1, 2, 3, 4]


def test_rows_are_within_one_per_cent_of_the_indexed_plans():
    sizes = random_sizes(20_000, 0, longest=1500)
    plan = PlanSettings(max_tokens=4096, max_images=9)
    indexed = Planner(Sizes(tokens=sizes[:, 0], images=sizes[:, 1]), plan).steps
    rows = sum(len(found.rows) for found in step_sync([sizes.tolist()], plan, 2048).step_groups())
    assert rows <= 1.01 * indexed


def test_spans_bring_a_sorted_file_within_one_per_cent_where_reading_in_order_does_not():
    sizes = random_sizes(20_000, 0, longest=1500)
    sizes = sizes[np.argsort(sizes[:, 0], kind="stable")]
    plan = PlanSettings(max_tokens=4096)
    indexed = Planner(Sizes(tokens=sizes[:, 0]), plan).steps

    def rows(groups):
        shards = [sizes[span.rows].tolist() for span in cut([groups])]
        return sum(len(found.rows) for found in step_sync(shards, plan, 2048).step_groups())

    assert rows([100] * 200) <= 1.01 * indexed < rows([20_000])


def test_balancing_gives_ranks_like_rows_at_the_same_step():
    def imbalance(balance):
        plan = PlanSettings(max_tokens=200, world_size=2, balance=balance)
        shards = [random_sizes(2000, 0).tolist()]
        loads = [
            [sum(e.images for e in row) for found in step_groups for row in found.rows]
            for step_groups in (
                step_sync(shards, plan, 512, rank).step_groups() for rank in range(2)
            )
        ]
        return np.abs(np.diff(loads, axis=0)).sum()

    assert imbalance(True) < imbalance(False) / 2
