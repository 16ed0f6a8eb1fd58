import numpy as np
import pytest
from hypothesis import given, settings
from support.size_tables import (
    all_rows,
    cut_from_full_rows,
    fewest_rows,
    problems,
    row_fits,
    seeded,
    tiled_mix,
)

from vlmpack.errors import DataError
from vlmpack.planning import Planner, PlanSettings, Sizes
from vlmpack.planning.packing import row_filling
from vlmpack.planning.packing.bounds import counting_bound, search_exactly
from vlmpack.planning.packing.cutting_stock import coarsen, lp_bound, relax
from vlmpack.planning.packing.heuristics import first_fit_decreasing
from vlmpack.planning.packing.kinds import classify
from vlmpack.planning.packing.packers import one_pass
from vlmpack.planning.packing.row_filling import fill_rows


def kinds_of(sizes, budgets):
    return classify(sizes, PlanSettings(**budgets), budgets.get("dummy_tokens", 0))


@seeded
@given(problems(most_samples=9, dummy=True))
def test_small_cases_reach_the_exact_optimum_and_prove_it(problem):
    sizes, budgets = problem
    planner = Planner(sizes, PlanSettings(**budgets))
    optimum = fewest_rows(sizes, budgets | {"dummy_tokens": planner.left_out.dummy_tokens})
    assert planner.packed_rows == planner.lower_bound() == optimum


@seeded
@given(problems(most_samples=9, dummy=True))
def test_no_bound_exceeds_the_exact_optimum_which_branching_finds_from_any_start(problem):
    (kinds, kind_of), optimum = kinds_of(*problem), fewest_rows(*problem)
    start = one_pass(kinds, kind_of, PlanSettings(max_tokens=1, strategy="pad"))
    assert counting_bound(kinds) <= optimum
    assert lp_bound(kinds) <= optimum
    assert relax(kinds, coarsen(kinds), start)[1] <= optimum
    packing, bound = search_exactly(kinds, start, 0)
    assert packing.solves(kinds)
    assert packing.rows == bound == optimum


@settings(seeded, max_examples=40)
@given(problems(most_samples=150, dummy=True))
def test_each_search_keeps_to_the_budgets_by_itself(problem):
    kinds, _ = kinds_of(*problem)
    assert fill_rows(kinds, 1, 1000).solves(kinds)
    packing, _ = relax(kinds, coarsen(kinds), first_fit_decreasing(kinds))
    placed = packing.placed(kinds)
    assert (placed <= kinds.count).all()
    assert packing.solves(kinds.with_counts(placed))


@settings(seeded, max_examples=40)
@given(problems(most_samples=200, dummy=True))
def test_optimal_is_never_worse_than_ffd_or_balanced(problem):
    sizes, budgets = problem
    best, *others = (
        Planner(sizes, PlanSettings(**budgets, strategy=strategy))
        for strategy in ("optimal", "ffd", "balanced")
    )
    assert best.lower_bound() <= best.packed_rows <= min(other.packed_rows for other in others)


@pytest.mark.parametrize(
    ("rows", "max_tokens", "pieces"), [(250, 512, 3), (3000, 131_072, 3), (500, 131_072, 40)]
)
def test_a_planted_optimum_is_nearly_reached_and_the_bound_stays_under_it(rows, max_tokens, pieces):
    sizes = Sizes(tokens=cut_from_full_rows(rows, max_tokens, pieces))
    planner = Planner(sizes, PlanSettings(max_tokens=max_tokens))
    assert planner.lower_bound() == rows
    assert planner.packed_rows <= rows + 1 + rows // 300


@pytest.mark.parametrize(("max_tokens", "max_images"), [(4096, 14), (8192, 24)])
def test_two_budgets_are_packed_within_half_a_percent_of_the_bound(max_tokens, max_images):
    sizes, budgets = tiled_mix(20_000, 0.05), {"max_tokens": max_tokens, "max_images": max_images}
    planner = Planner(sizes, PlanSettings(**budgets))
    ffd = Planner(sizes, PlanSettings(**budgets, strategy="ffd"))
    assert planner.packed_rows <= 1.005 * planner.lower_bound() < ffd.packed_rows


def test_thousands_of_image_sizes_are_packed_tightly():
    random = np.random.default_rng(0)
    image_tokens = random.integers(4, 3000, 8000)
    sizes = Sizes(tokens=image_tokens + random.integers(9, 600, 8000), image_tokens=image_tokens)
    budgets = {"max_tokens": 16_384, "max_image_tokens": 13_600}
    planner = Planner(sizes, PlanSettings(**budgets))
    assert planner.packed_rows <= 1.005 * planner.kinds.least_rows()
    assert all(row_fits(row, sizes, budgets) for row in all_rows(planner.plan(0)))


def test_rows_from_the_lp_keep_room_for_a_dummy_image_larger_than_the_real_ones():
    for seed in range(12):
        random = np.random.default_rng(seed)
        images = (random.random(120) < 0.2).astype(int)
        tokens = np.where(images, random.integers(1, 4, 120), random.integers(20, 60, 120))
        budgets = {"max_tokens": 100, "dummy_tokens": 15}
        kinds, _ = kinds_of(Sizes(tokens=tokens, images=images), budgets)
        packing, _ = relax(kinds, coarsen(kinds), first_fit_decreasing(kinds))
        assert not packing.overfull(kinds).any()


def test_very_many_kinds_are_filled_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(row_filling, "_KINDS_AT_ONCE", 300)
    kinds, _ = kinds_of(tiled_mix(5000), {"max_tokens": 16_384, "max_images": 64})
    packing = fill_rows(kinds, 0, 200_000)
    assert len(kinds) > 300
    assert packing.solves(kinds)
    assert packing.rows <= 1.02 * kinds.least_rows()


def test_a_billion_samples_are_a_few_patterns():
    kinds, _ = kinds_of(tiled_mix(2000), {"max_tokens": 8192, "max_images": 32})
    kinds = kinds.with_counts(kinds.count * 500_000)
    packing = fill_rows(kinds, 0, 200_000)
    assert packing.solves(kinds)
    assert len(packing.patterns) < 30_000
    assert packing.rows <= 1.01 * kinds.least_rows()


class Shelf(dict):
    solved = 0

    def __call__(self, key, solve):
        if key not in self:
            self.solved += 1
            self[key] = solve()
        return self[key]


SIZES = tiled_mix(300)


def planner_with(store, sizes=SIZES, **changes):
    return Planner(sizes, PlanSettings(**{"max_tokens": 4096, "max_images": 14} | changes), store)


def test_a_stored_solution_gives_the_same_plan_without_solving():
    shelf = Shelf()
    prints = {planner_with(store).plan(3).fingerprint for store in (shelf, shelf, None)}
    assert (len(prints), shelf.solved) == (1, 1)


def test_the_solution_is_shared_by_all_that_have_the_same_sizes_and_budgets():
    shelf = Shelf()
    planner_with(shelf)
    planner_with(shelf, SIZES.take(np.arange(300)[::-1]), seed=5, world_size=4)
    assert shelf.solved == 1
    planner_with(shelf, max_images=15)
    planner_with(shelf, SIZES.take(np.arange(299)))
    assert shelf.solved == 3


def test_the_store_is_asked_once_however_easy_the_problem():
    shelf = Shelf()
    planner_with(shelf, Sizes(tokens=np.array([1])))
    planner_with(shelf, strategy="ffd")
    assert shelf.solved == 1


def test_a_damaged_or_foreign_solution_is_refused():
    shelf = Shelf()
    planner_with(shelf)
    planner_with(shelf, max_images=20)
    good, foreign = shelf.values()
    for data in (b"", good[:-5], good.replace(b"layout 1", b"layout 0"), foreign):
        with pytest.raises(DataError, match="delete it from the cache"):
            planner_with(lambda key, solve, data=data: data)
