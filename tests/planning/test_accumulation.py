"""The warnings of `samples_per_step`, on sizes alone."""

import re
from dataclasses import replace

import numpy as np
import pytest

from vlmpack.errors import VlmpackWarning
from vlmpack.planning import Planner, PlanSettings, Sizes
from vlmpack.planning.epoch.accumulation import with_accumulation
from vlmpack.planning.epoch.local_plan import LocalPlan

pytestmark = pytest.mark.filterwarnings("error::vlmpack.errors.VlmpackWarning")
SIZES = Sizes(tokens=np.full(600, 10))
SETTINGS = PlanSettings(max_tokens=50, strategy="ffd")


def chosen_for(wanted, settings=SETTINGS, local_steps=None):
    return with_accumulation(wanted, settings, SIZES, lambda _: SIZES, None, local_steps)


def steps_with(shard_window):
    how = {"shard_window": shard_window, "ranks_per_node": 1, "epoch": 0}
    return lambda settings: LocalPlan(SIZES, np.arange(600) // 6, settings, **how).steps


def test_a_local_plan_that_misses_the_target_says_what_would_meet_it():
    with pytest.warns(VlmpackWarning, match=r"local plan.* 17.6 samples.*grad_accum=10 "):
        assert chosen_for(30, local_steps=steps_with(1)).grad_accum == 6
    assert 600 / steps_with(1)(replace(SETTINGS, grad_accum=10)) == 30
    assert chosen_for(30, local_steps=steps_with(5)).grad_accum == 6


def test_a_local_plan_is_not_blamed_for_what_whole_rows_miss():
    with pytest.warns(VlmpackWarning, match="Whole rows") as warned:
        chosen_for(7, local_steps=steps_with(5))
    assert len(warned) == 1


def test_batches_by_length_get_a_max_tokens_that_comes_near():
    settings = replace(SETTINGS, strategy="by-length")
    with pytest.warns(VlmpackWarning, match=r"With max_tokens=\d+,") as warned:
        chosen_for(8, settings)
    suggested = int(re.search(r"max_tokens=(\d+)", str(warned[0].message))[1])
    better = chosen_for(8, replace(settings, max_tokens=suggested))
    assert 600 / Planner(SIZES, better).steps == 8
