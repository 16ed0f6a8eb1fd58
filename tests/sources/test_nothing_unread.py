"""What a record or an option says is honoured or reported, never passed over."""

import json

import pytest
from support.containers import answers, outlines, picture, tar_bytes, write
from support.records import outline_or_cause as read

from vlmpack.errors import DataError
from vlmpack.sources import FILTERED, ReadOptions, read_internvl_meta

A, B = picture(8), picture(9)
ANSWER = {"role": "assistant", "content": "A"}
CHAT = [{"role": "user", "content": "Q"}, ANSWER]


def asked(content, **more):
    return {"messages": [{"role": "user", "content": content, **more}, ANSWER]}


def test_an_image_named_inside_the_text_must_be_there():
    assert read(asked("Picture 1: <img>coco/1.jpg</img>\nQ")) == "missing image"
    assert read(asked("Is <img>x</img> HTML?"))[0] == ("user", "Is <img>x</img> HTML?")


def test_an_image_in_a_message_is_read_under_any_of_its_names():
    assert read(asked("Q", img=A))[0] == ("user", 8, "Q")
    assert read(asked("Q", img=A), ignore_fields=["img"])[0] == ("user", "Q")


def test_an_exchange_keeps_its_image_and_its_system_text():
    pair = {"system": "S", "user": "Q", "assistant": "A"}
    expected = [("system", "S"), ("user", 8, "Q"), ("assistant", "A")]
    assert read({"texts": [pair | {"image": A}]}) == expected
    assert read({"texts": [pair, pair], "images": [A]})[:4] == [*expected, ("user", "Q")]


def test_a_conversation_labelled_as_bad_is_not_trained_on():
    assert read({"messages": CHAT, "label": False}) == "unsupported field"
    for label in (True, 0, "cat"):
        assert read({"messages": CHAT, "label": label}) == [("user", "Q"), ("assistant", "A")]


def test_the_named_columns_settle_which_layout_is_read():
    record = {"image": A, "messages": CHAT, "q": "q?", "a": "a!", "about": "C"}
    assert read(record, columns={"question": "q", "answer": "a"})[1] == ("assistant", "a!")
    assert read(record, columns={"caption": "about"})[1] == ("assistant", "C")
    assert read(record, columns={"image": "image"})[1] == ("assistant", "A")


def test_a_misspelt_rating_stops_and_a_record_with_no_ratings_is_kept():
    texts = [{"user": "Q", "assistant": "A"}]
    with pytest.raises(DataError, match="relevanse_ratings"):
        read({"texts": texts, "relevance_ratings": [1]}, min_rating={"relevanse": 3})
    assert len(read({"texts": texts, "relevance_ratings": None}, min_rating=3)) == 2


def test_records_that_the_user_filters_out_are_told_from_bad_ones():
    rated = {"texts": [{"user": "Q", "assistant": "A"}], "relevance_ratings": [1]}
    assert {read(rated, min_rating=3), read(rated, layout=lambda _: None)} < FILTERED


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["old/b.png", "old/a.png"], [("user", 9, 8, "Q"), ("assistant", "A")]),
        (["old/y.png", "old/x.png"], [("user", 8, 9, "Q"), ("assistant", "A")]),
        (["old/x.png", "old/y.png", "old/z.png"], "missing image"),
    ],
)
def test_a_tar_samples_images_follow_the_paths_that_it_lists(tmp_path, paths, expected):
    record = json.dumps({"messages": CHAT, "images": paths}).encode()
    members = [("1.a.png", A), ("1.b.png", B), ("1.json", record)]
    assert outlines(write(tmp_path / "a.tar", tar_bytes(members))) == [expected]


def test_stray_quotes_in_an_unquoted_table_do_not_swallow_rows(tmp_path):
    table = 'question\tanswer\tid\n"Why\ta0\t0\nQ\ta1\t1\nHow long?\t5"\t2\n'
    assert answers(write(tmp_path / "a.tsv", table)) == ["a0", "a1", '5"']
    table = 'question\tanswer\tid\nQ\t"a0\t0\nQ\ta1"\t1\nQ\t"two\nlines"\t2\n'
    assert answers(write(tmp_path / "b.tsv", table)) == ['"a0', 'a1"', "two\nlines"]


def test_a_meta_file_with_a_stray_comma_is_not_taken_for_records(tmp_path):
    meta = '{"a": {"root": ".", "annotation": "a.jsonl", "repeat_time": 1},}'
    with pytest.raises(DataError, match=r"InternVL meta file.*line 1"):
        read_internvl_meta(write(tmp_path / "meta.json", meta), ReadOptions())
