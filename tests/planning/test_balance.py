import runpy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.processes import ROOT
from support.size_tables import tiled_mix

from vlmpack.planning import CostWeights, Planner, PlanSettings, Sizes, summarize
from vlmpack.planning.epoch import steps

_MEASURES = runpy.run_path(str(ROOT / "benchmarks/randomness.py"))
length_trend, mates_meeting_again = _MEASURES["length_trend"], _MEASURES["mates_meeting_again"]

SIZES = tiled_mix(50_000, 0.08)
SETTINGS = PlanSettings(max_tokens=8192, max_images=26)
SOLVED = {}


def solve_once(key, solve):
    if key not in SOLVED:
        SOLVED[key] = solve()
    return SOLVED[key]


@cache
def planned(**changes):
    planner = Planner(SIZES, replace(SETTINGS, **changes), solve_once)
    return planner, planner.plan(0)


def idle(plan, column):
    table = plan.assignments()
    load = np.zeros((plan.steps, plan.settings.world_size))
    np.add.at(load, (table["step"], table["rank"]), column[table["sample"]])
    return 1 - load.mean(axis=1).sum() / load.max(axis=1).sum()


@pytest.mark.parametrize("ranks", [8, 64])
def test_ranks_idle_under_one_percent_where_a_plain_shuffle_idles_more(ranks):
    _, plan = planned(world_size=ranks)
    _, shuffled = planned(world_size=ranks, balance=False)
    assert max(idle(plan, SIZES.tokens), idle(plan, SIZES.images)) <= 0.01
    assert max(idle(shuffled, SIZES.tokens), idle(shuffled, SIZES.images)) > 0.02


@pytest.mark.parametrize("ranks", [8, 64])
def test_neither_length_nor_source_drifts_along_the_epoch(ranks):
    _, plan = planned(world_size=ranks)
    table = plan.assignments()
    assert abs(length_trend(SIZES, plan)) < 0.02
    for source in range(4):
        chosen = SIZES.source[table["sample"]] == source
        share = np.bincount(table["step"], chosen) / np.bincount(table["step"])
        assert abs(np.corrcoef(share, np.arange(plan.steps))[0, 1]) < 0.05


def test_the_checks_notice_a_curriculum_and_repeated_rows():
    settings = PlanSettings(max_tokens=99, strategy="pad", shuffle=False)
    sizes = Sizes(tokens=np.arange(1, 50))
    assert length_trend(sizes, Planner(sizes, settings).plan(0)) == pytest.approx(1)
    planner = Planner(sizes, replace(settings, strategy="ffd"))
    assert mates_meeting_again(planner.plan(0), planner.plan(1)) == 1


def test_few_row_mates_meet_again():
    planner, plan = planned(world_size=8)
    assert mates_meeting_again(plan, planner.plan(1)) < 0.01


@pytest.mark.parametrize(
    ("samples", "shortest", "longest", "max_tokens"),
    [(760, 90, 300, 512), (3000, 1000, 30_000, 131_072), (4000, 100, 4000, 131_072)],
)
def test_few_row_mates_meet_again_where_lengths_are_distinct(
    samples, shortest, longest, max_tokens
):
    sizes = Sizes(tokens=np.random.default_rng(0).integers(shortest, longest, samples))
    planner = Planner(sizes, PlanSettings(max_tokens=max_tokens))
    assert mates_meeting_again(planner.plan(0), planner.plan(1)) < 0.05


def test_swapping_rows_brings_the_source_mix_nearer(monkeypatch):
    planner, plan = planned(world_size=8)
    monkeypatch.setattr(planner, "lower_bound", lambda: planner.packed_rows)
    monkeypatch.setattr(steps, "mix_sources", lambda *arguments: None)
    unmixed = summarize(planner, planner.plan(0))
    assert summarize(planner, plan).mix_distance < 0.9 * unmixed.mix_distance


def test_the_weights_decide_what_dealing_evens_out():
    random = np.random.default_rng(0)
    sizes = Sizes(tokens=random.integers(1, 100, 4000), images=random.integers(0, 9, 4000))
    loads = {"tokens": sizes.tokens, "attention": sizes.tokens**2, "images": sizes.images}
    idles = {}
    for part in loads:
        weights = CostWeights(**dict.fromkeys(loads, 0) | {part: 1})
        settings = PlanSettings(
            max_tokens=99, strategy="pad-max", world_size=4, batch_size=4, cost_weights=weights
        )
        plan = Planner(sizes, settings).plan(0)
        idles[part] = {name: idle(plan, load) for name, load in loads.items()}
    for part in loads:
        assert min(idles, key=lambda weighted: idles[weighted][part]) == part


def test_the_tail_is_spread_evenly_over_a_step_or_two():
    settings = PlanSettings(max_tokens=100, world_size=16)
    plan = Planner(Sizes(tokens=np.full(1610, 10)), settings).plan(0)
    assert plan.steps == 11
    assert plan.rows.counts().min() >= 5
    assert idle(plan, np.full(1610, 10)) < 0.02
