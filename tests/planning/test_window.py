import numpy as np
import pytest
from hypothesis import given, strategies as st
from support.size_tables import problems, row_fits, seeded, tiled_mix

from vlmpack.errors import SettingsError
from vlmpack.planning import STRATEGIES, LeftOut, Planner, PlanSettings, Sizes, WindowPacker


def stream(sizes: Sizes, settings: PlanSettings, window: int) -> list[list[list[int]]]:
    """The rows that each window emits."""
    packer, waiting, read, emitted = WindowPacker(settings), np.zeros(0, int), 0, []
    while read < len(sizes):
        fresh = np.arange(read, min(read + window - len(waiting), len(sizes)))
        waiting, read = np.concatenate([waiting, fresh]), read + len(fresh)
        packed = packer.pack(sizes.take(waiting), seed=read, final=read == len(sizes))
        emitted.append([waiting[row].tolist() for row in packed.rows])
        waiting = waiting[packed.carry]
    return emitted


@seeded
@given(problems(dummy=True), st.sampled_from(STRATEGIES), st.integers(1, 30))
def test_a_stream_emits_each_sample_once_and_every_window_makes_progress(problem, strategy, window):
    sizes, budgets = problem
    emitted = stream(sizes, PlanSettings(**budgets, strategy=strategy), window)
    rows = [row for rows in emitted for row in rows]
    assert all(emitted)
    assert sorted(position for row in rows for position in row) == list(range(len(sizes)))
    assert all(row and row_fits(row, sizes, budgets) for row in rows)


def test_a_sample_that_never_fills_a_row_is_not_carried_for_ever():
    tokens = np.full(2000, 50)
    tokens[40] = 60
    emitted = stream(Sizes(tokens=tokens), PlanSettings(max_tokens=100), 64)
    assert [[40] in rows for rows in emitted].index(True) == 1


def test_windows_need_within_one_percent_of_the_rows_of_an_indexed_plan():
    sizes, settings = tiled_mix(20_000), PlanSettings(max_tokens=8192, max_images=32)
    rows = sum(map(len, stream(sizes, settings, 2048)))
    assert rows <= 1.01 * Planner(sizes, settings).packed_rows


def test_a_window_depends_on_its_sizes_and_seed_only():
    sizes, packer = tiled_mix(500), WindowPacker(PlanSettings(max_tokens=4096))
    first, other, again = (packer.pack(sizes, seed=seed).rows for seed in (1, 2, 1))
    assert first == again != other


def test_a_sample_over_a_budget_is_listed_and_refused():
    packer = WindowPacker(PlanSettings(max_tokens=10, dummy_tokens=2))
    sizes = Sizes(tokens=np.array([3, 11]))
    assert LeftOut(sizes, packer.settings).positions.tolist() == [1]
    with pytest.raises(SettingsError, match="sample 1"):
        packer.pack(sizes, seed=0)
