import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support.size_tables import problems, row_fits, seeded

from vlmpack.errors import DataError, SettingsError
from vlmpack.planning import STRATEGIES, Sizes, pack
from vlmpack.planning.shuffle import derive_seed, permutation


def packed(sizes: Sizes, budgets: dict, strategy: str):
    columns = {"images": sizes.images, "image_tokens": sizes.image_tokens}
    return pack(sizes.tokens, **columns, **budgets, strategy=strategy)


def lengths_in(strategy: str) -> list[list[int]]:
    rows = pack(range(1, 25), max_tokens=100, strategy=strategy)
    return [[position + 1 for position in row] for row in rows]


def test_greedy_fills_rows_in_order():
    assert lengths_in("greedy") == [[*range(1, 14)], [*range(14, 20)], [*range(20, 24)], [24]]


def test_ffd_puts_the_longest_first_into_the_first_row_with_room():
    assert lengths_in("ffd") == [
        [24, 23, 22, 21, 10],
        [20, 19, 18, 17, 16, 9, 1],
        [15, 14, 13, 12, 11, 8, 7, 6, 5, 4, 3, 2],
    ]


@seeded
@given(problems(), st.sampled_from(STRATEGIES))
def test_every_strategy_places_each_sample_once_within_the_budgets(problem, strategy):
    sizes, budgets = problem
    rows = packed(sizes, budgets, strategy)
    assert sorted(position for row in rows for position in row) == list(range(len(sizes)))
    assert all(row and row_fits(row, sizes, budgets) for row in rows)


def one_at_a_time(sizes: Sizes, budgets: dict, opened: int, choose) -> list[list[tuple]]:
    """The textbook algorithm. Samples are named by their budgeted sizes, as equals may swap."""
    rows: list[list[int]] = [[] for _ in range(opened)]
    for sample in sorted(range(len(sizes)), key=lambda at: name(sizes, budgets, at), reverse=True):
        able = [row for row in rows if row_fits([*row, sample], sizes, budgets)]
        if able:
            choose(able).append(sample)
        else:
            rows.append([sample])
    return named(sizes, budgets, filter(None, rows))


def name(sizes: Sizes, budgets: dict, at: int) -> tuple:
    images = sizes.images[at] if budgets["max_images"] else 0
    return sizes.tokens[at], images, sizes.image_tokens[at] if budgets["max_image_tokens"] else 0


def named(sizes: Sizes, budgets: dict, rows) -> list[list[tuple]]:
    return [[name(sizes, budgets, at) for at in row] for row in rows]


@seeded
@given(problems())
def test_ffd_equals_the_textbook_algorithm(problem):
    expected = one_at_a_time(*problem, 0, lambda able: able[0])
    assert named(*problem, packed(*problem, "ffd")) == expected


@seeded
@given(problems())
def test_balanced_equals_the_textbook_algorithm(problem):
    sizes, budgets = problem
    columns = (sizes.tokens, sizes.images, sizes.image_tokens)
    pairs = zip(columns, budgets.values(), strict=True)
    least = max(-(-int(column.sum()) // limit) for column, limit in pairs if limit)
    expected = one_at_a_time(
        *problem, least, lambda able: min(able, key=lambda row: sizes.tokens[row].sum())
    )
    assert sorted(named(*problem, packed(*problem, "balanced"))) == sorted(expected)


def test_the_seed_orders_the_rows_of_balanced():
    one, other = (pack(range(1, 99), max_tokens=200, strategy="balanced", seed=s) for s in (0, 1))
    assert one != other
    assert sorted(one) == sorted(other)


def test_rows_read_as_a_list_of_lists():
    rows = pack([60, 50, 40, 30], max_tokens=100)
    assert rows == [[0, 2], [1, 3]]
    assert rows != [[0, 2]]
    assert (rows[-1], rows[:1], type(rows[0][0])) == ([1, 3], [[0, 2]], int)
    with pytest.raises(IndexError):
        rows[2]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_samples_give_no_rows(strategy):
    assert pack([], max_tokens=8, strategy=strategy) == []


@pytest.mark.parametrize("dtype", ["u1", "i2", ">i4", "u4", "u8", "f4"])
def test_any_numeric_type_packs_alike_even_read_only(dtype):
    tokens = np.array([200, 100, 250, 255, 0], dtype)
    tokens.flags.writeable = False
    assert pack(tokens, tokens, max_tokens=455, max_images=455) == [[3, 0, 4], [2, 1]]


def test_the_largest_sizes_do_not_overflow():
    most = 2**31 - 1
    tokens = [most, most // 2, most // 2 + 1, most // 3] * 20
    rows = pack(tokens, tokens, max_tokens=most, max_images=most, strategy="optimal")
    assert len(rows) == 47
    assert all(sum(tokens[at] for at in row) <= most for row in rows)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tokens": [5, 11]}, SettingsError, "sample 1 .* raise max_tokens to 11"),
        ({"images": [0, 3], "max_images": 2}, SettingsError, "sample 1 .* max_images to 3"),
        ({"images": [1, 1], "max_image_tokens": 4}, SettingsError, "image_tokens are not known"),
        ({"max_tokens": 0}, SettingsError, "max_tokens must be 1 or more"),
        ({"max_tokens": 9.5}, SettingsError, "max_tokens must be a whole number"),
        ({"strategy": "best"}, SettingsError, "choose from pad, pad-max"),
        ({"tokens": [1, -2]}, DataError, "sample 1: tokens is -2"),
        ({"tokens": [1.5]}, DataError, "sample 0: tokens is 1.5"),
        ({"tokens": [float("nan")]}, DataError, "sample 0: tokens is nan"),
        ({"tokens": [[1, 2], [3]]}, DataError, "flat list"),
        ({"images": [1]}, DataError, "images has 1 entries but tokens has 2"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, error, message):
    with pytest.raises(error, match=message):
        pack(**{"tokens": [1, 2], "max_tokens": 10} | arguments)


def test_the_shuffle_is_the_same_in_every_version():
    assert derive_seed(1, 2) == 1277021547479123805
    assert permutation(8, 1, 2).tolist() == [0, 1, 4, 3, 7, 6, 2, 5]
    keys = [(0,), (0, 0), (-1,), (2**64,), (1, 2), (2, 1)]
    assert len({derive_seed(*key) for key in keys}) == 6


def test_every_order_is_about_equally_likely():
    _, counts = np.unique([permutation(3, key) for key in range(6000)], axis=0, return_counts=True)
    assert len(counts) == 6
    assert counts.min() > 900


def test_planning_imports_no_torch():
    code = "import sys; from vlmpack.planning import *; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
