"""Samples that show the same image come into one pass, whatever text they begin with."""

from functools import cache as once
from random import Random

import numpy as np
import pytest
from support import kits, sharing, towers

import vlmpack
from vlmpack.data.preview import preview_of


@once
def dataset():
    """Six runs of an agent, of eight steps with three screens each, shuffled."""
    made = [r for run in range(6) for r in towers.history_records(8, first=100 * run, window=3)]
    Random(0).shuffle(made)
    return vlmpack.load(made, kits.processor("llava"))


def loader_for(data=None, **options):
    return vlmpack.Loader(data or dataset(), 1024, num_workers=0, **options)


def tower_runs(loaders):
    data, runs, ids = loaders[0].data, 0, []
    for batch in (batch for loader in loaders for batch in loader):
        own = [each for row in batch.sample_ids for each in row]
        runs, ids = runs + len(set(data.index.media_hashes(np.array(own, int))[1])), ids + own
        assert batch["input_ids"].shape[1] <= loaders[0].settings.max_tokens
    assert sorted(ids) == sorted(loaders[0].schedule.epoch_ids(0))
    return runs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"share_prefix": True},
        {"share_prefix": 4, "max_images": 12},
        {"samples_per_step": 16, "max_group_share": 0.5, "share_prefix": True},
        {"samples_per_step": 16, "max_group_share": 0.5},
        {"shard_window": 1},
    ],
)
def test_a_sliding_history_runs_each_screen_about_once(options):
    def ranks(**more):
        return [loader_for(rank=rank, world_size=2, **options, **more) for rank in range(2)]

    options = {"max_images": 24} | options
    together, apart = tower_runs(ranks(share_media=True)), tower_runs(ranks())
    assert (
        48
        <= together
        <= (66 if options["max_images"] == 12 or "samples_per_step" in options else 48)
    )
    assert together < 0.75 * apart


def test_a_dry_run_counts_the_groups_of_steps_of_a_set_size():
    loader = loader_for(share_media=True, samples_per_step=8)
    lengths = [sum(row) for batch in loader for row in batch.sample_lengths]
    summary = preview_of(loader.schedule, 0).summary()
    assert summary.padding == pytest.approx(1 - np.mean(lengths) / 1024)


def test_a_mixtures_repeats_of_a_sample_stay_apart():
    loader = loader_for(vlmpack.mix({"agent": dataset()}, repeats={"agent": 2}), share_media=True)
    groups = loader.schedule.plan(0).groups
    ids = loader.schedule.epoch_ids(0)
    assert all(len(set(ids[group])) == len(group) for group in groups)
    assert len(groups) == 12


def test_it_is_on_with_a_model_and_gives_the_samples_gradients():
    model = kits.model("llava").train()
    loader = loader_for(model=model, samples_per_step=48)
    assert loader.settings.share_media
    towers.assert_equal(
        towers.gradients_of(model, loader), towers.gradients_alone(model, dataset())
    )
    assert not loader_for(model=model, share_prefix=False).settings.share_media
    unshared = loader_for(share_media=True)
    assert not any(batch.shares_prefix for batch in unshared)


def test_data_that_a_common_prefix_serves_is_planned_as_before():
    data, model = vlmpack.load(sharing.questions(9), kits.processor("llava")), kits.model("llava")
    state = loader_for(data, model=model).state_dict()
    assert state == loader_for(data, model=model, share_media=False).state_dict()


@pytest.mark.parametrize("was_on", [False, None])
def test_a_restored_state_decides(was_on):
    model = kits.model("llava")
    first = loader_for(model=model, share_media=was_on, max_images=12)
    batches = iter(first)
    next(batches)
    state, rest = first.state_dict(), [batch.sample_ids for batch in batches]
    assert ("share_media" in state["identity"]) == (was_on is None)
    for how in ({"model": model}, {"share_prefix": 16}):
        resumed = loader_for(max_images=12, **how)
        resumed.load_state_dict(state)
        assert [batch.sample_ids for batch in resumed] == rest
