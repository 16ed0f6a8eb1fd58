import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from support.data import dataset, image_bytes, llava_record, processor, records

import vlmpack
from vlmpack.planning.epoch.split import by_fraction, group_names


def questions(data):
    return {data.conversation(i).turns[0].text for i in data.ids}


def about(question, *pictures):
    images = [{"bytes": image_bytes(picture), "path": None} for picture in pictures]
    return {"images": images, "texts": [{"user": question, "assistant": "red"}]}


def side_of(source, **how):
    _, val = vlmpack.load(source, processor()).split(**how)
    return [i in val.ids for i in range(len(source))]


@pytest.mark.parametrize("how", [{"eval_fraction": 0.2}, {"eval_size": 20}])
def test_the_split_ignores_record_order_and_global_generators(how):
    source = records(100)
    train, val = vlmpack.load(source, processor()).split(**how)
    assert sorted([*train.ids, *val.ids]) == list(range(100))
    assert 10 <= len(val) <= 30
    before = random.getstate()
    shuffled = random.Random(1).sample(source, len(source))
    assert questions(vlmpack.load(shuffled, processor()).split(**how)[1]) == questions(val)
    assert random.getstate() == before
    assert vlmpack.load(source, processor()).split(**how, seed=1)[1].ids != val.ids


def test_the_split_is_the_same_in_every_release():
    source = [llava_record(f"Question {n}?") for n in range(40)]
    _, val = vlmpack.load(source, processor()).split(0.2, seed=7)
    assert val.ids == [1, 9, 11, 13, 19, 24, 29, 33, 39]


def test_eval_size_is_exact():
    assert len(dataset(60).split(eval_size=13)[1]) == 13


@pytest.mark.parametrize("seed", range(5))
def test_no_image_and_no_duplicate_is_on_both_sides(seed):
    source = []
    for n in range(0, 60, 3):
        chain = [about("a", n), about("b", n, n + 1), about("c", n + 2, n + 1), about("d", n + 2)]
        source += [*chain, about(f"text {n}"), about(f"text {n}")]
    sides = np.reshape(side_of(source, eval_fraction=0.5, seed=seed), (20, 6))
    assert (sides[:, :4] == sides[:, :1]).all()
    assert (sides[:, 4] == sides[:, 5]).all()
    assert 0 < sides[:, 0].sum() < 20


def test_adding_data_moves_no_sample():
    old = [about("first", n) for n in range(40)] + [about(f"text {n}") for n in range(20)]
    new = [about("second", n) for n in range(60)] + [about(f"more {n}") for n in range(20)]
    assert side_of(new + old, eval_fraction=0.3)[len(new) :] == side_of(old, eval_fraction=0.3)


def test_group_by_keeps_a_column_value_together_even_as_its_group_grows():
    source = [about(f"q{n}", n) | {"patient": n % 15} for n in range(90)]
    sides = side_of(source, eval_fraction=0.4, group_by="patient")
    assert sides == side_of(source[:15], eval_fraction=0.4, group_by="patient") * 6
    assert 0 < sum(sides) < 90


def test_group_by_names_a_record_that_lacks_the_column():
    data = vlmpack.load([about("a") | {"patient": 1}, about("b") | {"doctor": 2}], processor())
    with pytest.raises(vlmpack.DataError, match=r"group_by='patient'.*doctor"):
        data.split(0.5, group_by="patient")


def test_a_size_that_groups_make_impossible_is_reported():
    data = vlmpack.load([about(f"q{n}", n // 5) for n in range(30)], processor())
    with pytest.warns(vlmpack.VlmpackWarning, match="10 of 30 samples, not 12"):
        data.split(eval_size=12)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"eval_fraction": 0.1, "eval_size": 1},
        {"eval_fraction": 10},
        {"eval_size": 0.1},
        {"eval_size": 5},
        {"eval_fraction": 0.1, "seed": None},
    ],
)
def test_unusable_splits_are_refused(how):
    with pytest.raises(vlmpack.SettingsError):
        dataset(5).split(**how)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.lists(st.integers(0, 15), max_size=3), min_size=1, max_size=15))
def test_groups_are_exactly_the_connected_components(pictures):
    owners = np.array([i for i, held in enumerate(pictures) for _ in held], np.int64)
    hashes = np.array([picture for held in pictures for picture in held], np.uint64)
    names = group_names(np.arange(100, 100 + len(pictures), dtype=np.uint64), (owners, hashes))
    linked = np.array([[a is b or bool({*a} & {*b}) for a in pictures] for b in pictures])
    reachable = np.linalg.matrix_power(linked, len(pictures))
    assert np.array_equal(names[:, None] == names, reachable)


def test_a_fraction_is_met_on_large_data():
    assert by_fraction(np.arange(100_000, dtype=np.uint64), 0.1, 0).mean() == pytest.approx(
        0.1, 0.03
    )


def numbered(count, image=lambda number: []):
    return [
        {"images": image(n), "texts": [{"user": f"Is it {n}?", "assistant": "red"}]}
        for n in range(count)
    ]


@pytest.mark.parametrize("first", [{"eval_fraction": 0.1}, {"eval_size": 100}])
def test_a_split_of_a_split_has_the_share_asked_for(first):
    train, val = vlmpack.load(numbered(1000), processor(), text_only=True).split(**first)
    rest, test = train.split(0.1)
    for whole in (train, rest, vlmpack.mix([train]), train.select(train.ids)):
        assert len(whole.split(0.1)[1]) / len(whole) == pytest.approx(0.1, abs=0.035)
    assert len(val.split(0.5)[1]) / len(val) == pytest.approx(0.5, abs=0.15)
    assert sorted([*rest.ids, *test.ids, *val.ids]) == list(range(1000))


@pytest.mark.filterwarnings("ignore:The eval side")
def test_the_samples_that_a_placeholder_ties_together_are_never_lost_to_training():
    source = numbered(100, lambda n: [image_bytes(0 if n % 5 > 2 else n + 1)])
    data = vlmpack.load(source, processor())
    seed = next(s for s in range(99) if 3 in names_for_eval(data, s))
    assert 3 in data.split(0.1, seed=seed)[0].ids


def names_for_eval(data, seed):
    names = group_names(data.index.hash, data.index.media_hashes())
    return np.flatnonzero(by_fraction(names, 0.1, seed))


def test_select_takes_a_mask_over_the_samples_or_over_the_source():
    train, _ = vlmpack.load(numbered(20), processor(), text_only=True).split(eval_size=5)
    odd = [i for i in train.ids if i % 2]
    by_sample = [i % 2 == 1 for i in train.ids]
    for mask in (by_sample, iter(by_sample), torch.tensor(by_sample), np.arange(20) % 2 == 1):
        assert train.select(mask).ids == odd
    for wrong, message in [([True, False], "has 2 values"), ([0.5], "whole"), (["1"], "flat list")]:
        with pytest.raises(vlmpack.SettingsError, match=message):
            train.select(wrong)
    for numbers in (list(map(int, by_sample)), np.arange(20) % 2, torch.tensor(by_sample).float()):
        assert train.select(numbers).ids == odd
    for wrong, message in [(odd * 2, "Give each once"), ([0, 1, 1], "has 3 values")]:
        with pytest.raises(vlmpack.SettingsError, match=message):
            train.select(wrong)
