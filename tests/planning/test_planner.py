import re
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support.size_tables import all_rows, problems, row_fits, seeded, tiled_mix

from vlmpack.errors import SettingsError
from vlmpack.planning import STRATEGIES, CostWeights, LeftOut, Planner, PlanSettings, Sizes

SIZES = tiled_mix(500, 0.2)
SETTINGS = PlanSettings(max_tokens=4096, max_images=14, strategy="ffd")
shapes = st.fixed_dictionaries(
    {
        "strategy": st.sampled_from(STRATEGIES),
        "world_size": st.integers(1, 5),
        "batch_size": st.integers(1, 3),
        "grad_accum": st.integers(1, 2),
        "balance": st.booleans(),
        "shuffle": st.booleans(),
    }
)


@seeded
@given(problems(dummy=True), shapes)
def test_every_epoch_has_each_sample_once_in_equal_steps_within_the_budgets(problem, shape):
    sizes, budgets = problem
    settings = PlanSettings(**budgets, **shape)
    planner = Planner(sizes, settings)
    mixed = 0 < np.count_nonzero(sizes.images) < len(sizes)
    budgets = budgets if mixed else budgets | {"dummy_tokens": 0}
    for epoch in (0, 1):
        rows = all_rows(planner.plan(epoch))
        assert len(rows) == planner.batches * settings.world_size * settings.batch_size
        assert len(rows) < planner.packed_rows + settings.rows_per_step
        assert sorted(position for row in rows for position in row) == list(range(len(sizes)))
        assert all(row_fits(row, sizes, budgets) for row in rows)
        assert rows.count([]) == max(len(rows) - len(sizes), 0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_steps_hold_the_same_rows_on_any_world_size(strategy):
    plans = [
        Planner(
            SIZES, replace(SETTINGS, strategy=strategy, world_size=w, batch_size=b, grad_accum=g)
        ).plan(2)
        for w, b, g in ((1, 4, 2), (2, 2, 2), (8, 1, 1))
    ]
    steps = [[sorted(plan.step_samples(step)) for step in range(plan.steps)] for plan in plans]
    assert steps[0] == steps[1] == steps[2]
    assert len({plan.fingerprint for plan in plans}) == 1


def test_the_plan_changes_with_the_seed_the_epoch_and_the_step_size():
    planner = Planner(SIZES, SETTINGS)
    plans = [planner.plan(0), planner.plan(1)]
    plans += [Planner(SIZES, replace(SETTINGS, **{n: 2})).plan(0) for n in ("seed", "batch_size")]
    assert len({plan.fingerprint for plan in plans}) == 4
    assert planner.plan(0).fingerprint == plans[0].fingerprint


@pytest.mark.parametrize("strategy", ["pad", "greedy"])
def test_without_shuffling_samples_keep_their_order_in_every_epoch(strategy):
    planner = Planner(SIZES, replace(SETTINGS, strategy=strategy, shuffle=False))
    assert planner.plan(7).assignments()["sample"].tolist() == list(range(len(SIZES)))


def test_padding_strategies_put_fillers_in_the_last_step_and_share_them_out():
    settings = PlanSettings(max_tokens=9, strategy="pad-max", world_size=2, batch_size=4)
    plan = Planner(Sizes(tokens=np.arange(10)), settings).plan(0)
    held = [[sum(map(len, plan.batch(rank, index))) for rank in (0, 1)] for index in (0, 1)]
    assert held == [[4, 4], [1, 1]]


def test_assignments_and_locate_agree_with_the_batches():
    plan = Planner(SIZES, replace(SETTINGS, world_size=3, batch_size=2, grad_accum=2)).plan(0)
    table = plan.assignments()
    assert len(np.unique(table["row"])) == plan.steps * 12
    for line in range(0, len(SIZES), 7):
        sample, place = table["sample"][line], plan.locate(table["sample"][line])
        assert asdict(place) == {name: table[name][line] for name in asdict(place)}
        mates = table["sample"][table["row"] == place.row].tolist()
        assert mates in [row.tolist() for row in plan.batch(place.rank, place.batch)]
        assert sample in plan.step_samples(place.step)
    for missing in (lambda: plan.locate(500), lambda: plan.batch(3, 0), lambda: plan.batch(0, -1)):
        with pytest.raises(SettingsError):
            missing()


def test_samples_over_a_limit_are_left_out_with_the_number_to_change():
    sizes = Sizes(tokens=np.array([5, 99, 30, 5, 19, 6]), images=np.array([1, 1, 1, 4, 0, 0]))
    settings = PlanSettings(max_tokens=20, max_images=3, max_sample_tokens=50, dummy_tokens=2)
    assert Planner(sizes, settings).left_out.positions.tolist() == [1, 2]
    planner = Planner(sizes, replace(settings, own_rows=False))
    left_out = planner.left_out
    assert left_out.positions.tolist() == [1, 2, 3, 4]
    assert list(left_out.counts.values()) == [1, 1, 1, 1]
    assert "max_sample_tokens to 99" in left_out.reason(1)
    assert "max_tokens to 30" in left_out.reason(2)
    assert "max_images to 4" in left_out.reason(3)
    assert "max_tokens to 21, or pass dummy_image=False" in left_out.reason(4)
    assert sorted(planner.plan(0).step_samples(0)) == [0, 5]


@pytest.mark.parametrize("reserved", [None, 4])
@pytest.mark.parametrize(("tokens", "images"), [(30, 0), (30, 1), (19, 0), (19, 3), (30, 3)])
def test_the_limits_that_a_reason_names_are_the_least_that_keep_the_sample(
    tokens, images, reserved
):
    sizes = Sizes(tokens=np.array([tokens]), images=np.array([images]))
    settings = PlanSettings(
        max_tokens=20, max_images=2, dummy_tokens=3, reserved_tokens=reserved, own_rows=False
    )
    named = dict(re.findall(r"raise (\w+) to (\d+)", LeftOut(sizes, settings).reason(0)))
    raised = replace(settings, **{name: int(value) for name, value in named.items()})
    assert not LeftOut(sizes, raised)
    assert all(LeftOut(sizes, replace(raised, **{n: int(v) - 1})) for n, v in named.items())


@pytest.mark.parametrize(("images", "steps"), [([0, 0], 2), ([0, 1], 1), ([1, 1], 1)])
def test_room_for_the_dummy_image_is_kept_only_in_rows_with_no_image(images, steps):
    sizes = Sizes(tokens=np.array([10, 10]), images=np.array(images))
    assert Planner(sizes, PlanSettings(max_tokens=20, dummy_tokens=5)).steps == steps


def test_settings_that_fit_no_sample_name_the_number_to_change():
    with pytest.raises(SettingsError, match=r"none of the 2 samples fits.*raise max_tokens to 30"):
        Planner(Sizes(tokens=np.array([40, 30])), PlanSettings(max_tokens=20))


@pytest.mark.parametrize(
    "wrong", [{"batch_size": 0}, {"world_size": True}, {"max_images": -1}, {"seed": "1"}]
)
def test_impossible_settings_are_refused_by_name(wrong):
    with pytest.raises(SettingsError, match=next(iter(wrong))):
        PlanSettings(max_tokens=8, **wrong)


def test_cost_weights_must_be_usable():
    with pytest.raises(SettingsError, match="attention"):
        CostWeights(attention=float("nan"))
    with pytest.raises(SettingsError, match="every cost weight is 0"):
        CostWeights(tokens=0, attention=0, images=0)
