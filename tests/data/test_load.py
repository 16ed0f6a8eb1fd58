import json
import pickle
import warnings

import numpy as np
import pytest
from support.data import (
    dataset,
    ids_in,
    image_bytes,
    llava_record,
    processor,
    records,
    write_jsonl,
    write_llava,
)

import vlmpack
from vlmpack.data.check import Checker
from vlmpack.sources import ReadOptions


@pytest.fixture
def flawed(tmp_path):
    """Eight records and a blank line. Ids 2, 4 and 5 are bad."""
    path = write_llava(tmp_path, 8)
    lines = path.read_text().splitlines()
    lines[2] = '{"conversations": [broken'
    (tmp_path / "4.jpg").unlink()
    (tmp_path / "5.jpg").unlink()
    path.write_text("\n".join([lines[0], "", *lines[1:]]))
    return path


def test_bad_records_keep_their_ids_and_are_named_by_file_line_and_cause(flawed):
    with pytest.warns(vlmpack.VlmpackWarning, match=r"3 of 8 records \(missing image: 2") as caught:
        data = vlmpack.load(flawed, processor(), on_error="skip")
    assert len(caught) == 1
    assert data.ids == [0, 1, 3, 6, 7]
    assert [entry.id for entry in data.skipped] == [2, 4, 5]
    assert "train.jsonl, line 6: missing image" in data.skipped[1].reason
    assert "4.jpg" in data.skipped[1].reason
    assert "Question 7?" in data.conversation(7).turns[0].text


def test_on_error_raise_stops_at_the_first_whether_cached_or_not(flawed):
    for _ in range(2):
        with pytest.raises(vlmpack.BadRecordError, match=r"train.jsonl, line 4"):
            vlmpack.load(flawed, processor(), on_error="raise")
        with warnings.catch_warnings(action="ignore"):
            vlmpack.load(flawed, processor(), on_error="skip")


def test_a_wrong_image_root_stops_the_load(tmp_path):
    path = write_llava(tmp_path, 4)
    (tmp_path / "elsewhere").mkdir()
    with pytest.raises(vlmpack.DataError, match=r"4 of 4 records.*image_root"):
        vlmpack.load(path, processor(), image_root=tmp_path / "elsewhere")


@pytest.mark.parametrize("images", ["set", "set/notes/images", "work"])
def test_a_load_that_misses_its_images_names_the_root_that_has_them(tmp_path, monkeypatch, images):
    for folder in ("set/notes/images", "work"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    path = write_llava(root := tmp_path / images, 4).rename(tmp_path / "set/notes/a.jsonl")
    with pytest.raises(vlmpack.DataError, match=f"from {root}, give that as image_root") as error:
        vlmpack.load(path, processor())
    assert "max_bad_fraction" not in str(error.value)  # which would leave no sample
    assert len(vlmpack.load(path, processor(), image_root=root)) == 4


def test_the_share_of_bad_records_that_stops_a_load_can_be_set(flawed):
    with pytest.raises(vlmpack.DataError, match=r"max_bad_fraction=0.38 \(now 0.3\)"):
        vlmpack.load(flawed, processor(), max_bad_fraction=0.3)


@pytest.mark.filterwarnings("ignore::vlmpack.errors.VlmpackWarning")
def test_asking_for_an_unusable_sample_says_why(flawed):
    data = vlmpack.load(flawed, processor(), on_error="skip")
    with pytest.raises(vlmpack.BadRecordError, match="missing image"):
        data.sample(4)
    with pytest.raises(vlmpack.SettingsError, match="ids run from 0 to 7"):
        data.sample(-1)
    with pytest.raises(vlmpack.SettingsError, match="not in this split"):
        data.select([0, 1]).sample(3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_rot": "."}, "Did you mean 'image_root'"),
        ({"on_error": "ignore"}, "on_error"),
        ({"max_tokens": 100}, "belong to the Loader"),
        ({"overlong": "cut"}, "max_tokens"),
        ({"overlong": "shrink", "max_tokens": 100}, "shrink"),
    ],
)
def test_unusable_options_are_refused(options, message):
    with pytest.raises(vlmpack.SettingsError, match=message):
        vlmpack.load(records(1), processor(), **options)


def test_records_that_a_rating_filters_out_are_listed_but_are_no_fault():
    rated = [
        record | {"relevance_ratings": [5 if n == 3 else 1]} for n, record in enumerate(records(6))
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Left out")
        data = vlmpack.load(rated, processor(), min_rating=3)
    assert (data.ids, len(data.skipped)) == ([3], 5)
    checked = Checker(options=ReadOptions(min_rating=3)).check(rated)
    assert (checked.records, checked.faults) == (6, [])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Left out")
        assert ids_in(vlmpack.stream(rated, processor(), 400, min_rating=3, on_error="raise")) == [
            3
        ]


def test_a_source_with_no_records_is_refused():
    with pytest.raises(vlmpack.DataError):
        vlmpack.load([], processor())


def test_ids_behave_as_a_list_of_ints():
    ids = dataset(4).select([3, 0, 2]).ids
    assert json.dumps(list(ids)) == "[0, 2, 3]"
    assert (ids[-1], ids[:2], 2 in ids, 1 in ids, 9 in ids) == (3, [0, 2], True, False, False)


def test_a_dataset_can_be_sent_to_another_process(tmp_path):
    data = vlmpack.load(write_llava(tmp_path, 3), processor())
    copied = pickle.loads(pickle.dumps(data))
    assert copied.sample(2)["pixel_values"].equal(data.sample(2)["pixel_values"])


def long_conversation(answers):
    turns = [{"user": f"Turn {n}?", "assistant": answer} for n, answer in enumerate(answers)]
    return {"images": [{"bytes": image_bytes(1), "path": None}], "texts": turns}


def trained_text(data, sample_id):
    labels = data.sample(sample_id)["labels"][0]
    return data.family.tokenizer.decode(labels[labels != -100], skip_special_tokens=True).split()


ANSWERS = [" ".join([word] * 30) for word in ("red", "green", "blue", "bar", "chart")]


@pytest.mark.parametrize("cached", [False, True])
def test_dividing_keeps_every_answer_once_with_its_image(tmp_path, cached):
    source = [long_conversation(ANSWERS), *records(2, images=(0,))]
    if cached:
        (tmp_path / "a.png").write_bytes(source[0]["images"][0]["bytes"])
        source[0]["images"] = ["a.png"]
        source = write_jsonl(tmp_path / "long.jsonl", source)
    with pytest.warns(vlmpack.VlmpackWarning, match="1 conversations were divided"):
        data = vlmpack.load(source, processor(), overlong="divide", max_tokens=220)
    pieces = [0, *data.ids[3:]]
    assert len(pieces) == 3
    assert [word for i in pieces for word in trained_text(data, i)] == " ".join(ANSWERS).split()
    assert all(data.sample(i)["pixel_values"].equal(data.sample(0)["pixel_values"]) for i in pieces)
    assert {data.place(i) for i in pieces} == {data.place(0)}
    assert sorted(ids_in(vlmpack.Loader(data, 220))) == [0, 1, 2, 3, 4]


def test_cutting_keeps_the_first_whole_exchanges_and_says_so():
    with pytest.warns(vlmpack.VlmpackWarning, match="cut"):
        data = vlmpack.load(
            [long_conversation(ANSWERS)], processor(), overlong="cut", max_tokens=250
        )
    assert data.ids == [0]
    assert trained_text(data, 0) == " ".join(ANSWERS[:2]).split()
    assert "kept the first 4 of 10 turns" in data.shortened[0].reason


def test_an_answer_is_never_cut():
    source = [llava_record("Hi", " ".join(ANSWERS)), llava_record("Hi")]
    data = vlmpack.load(source, processor(), overlong="cut", max_tokens=50)
    assert trained_text(data, 0) == " ".join(ANSWERS).split()
    with pytest.warns(vlmpack.VlmpackWarning, match="over budget"):
        assert [entry.id for entry in vlmpack.Loader(data, 50, overlong="skip").skipped] == [0]


def test_the_limits_for_overlong_are_whole_numbers(tmp_path):
    path, limits = write_llava(tmp_path, 1), np.array([900, 30])
    vlmpack.load(path, processor(), overlong="cut", max_tokens=limits[0], max_images=limits[1])
    for wrong in ("3", -1):
        with pytest.raises(vlmpack.SettingsError, match="max_images"):
            vlmpack.load(path, processor(), overlong="cut", max_tokens=900, max_images=wrong)


def test_check_takes_no_sound_record_for_a_duplicate_of_a_bad_one():
    (record,) = records(1, images=[1])
    checker = Checker(options=ReadOptions(), family=dataset(1).family)
    faults = checker.check([record | {"max_pixels": 900}, record, record]).faults
    assert [note.id for note in faults] == [0, 2]
    assert "sample 1" in faults[1].detail
