"""Records as public data sets shape them, and as tables change them on the way to a file."""

import json

import pytest

from vlmpack.sources import ReadOptions
from vlmpack.sources.records.reader import RecordReader


def said(role, content, **more):
    return {"role": role, "content": content, **more}


Q, A, B = said("user", "Q"), said("assistant", "A"), said("assistant", "B")
CHAT = {"messages": [Q, A]}
SCHEMA = {"name": "rain", "parameters": {"properties": {"city": {"type": "string"}}}}


def read(record, **options):
    """As from a table or a list."""
    return RecordReader(ReadOptions(**options), "/data").sample(record)


def read_json(record, **options):
    text = json.dumps(record)
    return RecordReader(ReadOptions(**options), "/data").sample(json.loads(text), text)


def named(record, **options):
    return [notice.name for notice in read_json(record, **options).notices]


@pytest.mark.parametrize("write", [json.dumps, repr])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [Q], "completion": [A], "images": ["a.jpg", "b.jpg"]},
        {"prompt": [Q], "chosen": [A], "rejected": [B], "images": []},
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"conversations": [Q], "chosen": {"from": "gpt", "value": "A"}, "rejected": B},
        CHAT | {"images": ["a.jpg"], "rejected_images": ["b.jpg"]},
        CHAT | {"videos": ["a.mp4", "b.mp4"], "tools": [SCHEMA]},
        CHAT | {"chat_template_kwargs": {"enable_thinking": False}},
        {"image": "a.jpg", "question": "Q", "answers": ["cat", "cat"]},
        {"texts": ["T", None], "images": [None, "a.jpg"]},
        {"texts": [{"user": "Q", "assistant": 1.5}]},
        {"systemInstruction": {"parts": [{"text": "S"}]}, "contents": [Q, A]},
    ],
)
def test_lists_and_objects_saved_as_text_read_the_same(record, write):
    cells = {key: item if isinstance(item, str) else write(item) for key, item in record.items()}
    assert read(cells) == read_json(record)
    assert not read(cells).notices


def test_text_that_only_looks_like_a_list_stays():
    for answer in ("[1,2]", '[{"name":"x"}]', "[a]"):
        assert read({"question": "Q", "answers": answer}).turns[1].text == answer
    assert read({"question": "Q", "answers": '["a","b"]'}, answers="json").turns[1].text[5] == '"'
    assert read({"image": "[1].jpg", "caption": "C"}).images[0].name == "[1].jpg"


def test_messages_under_input_are_the_prompt():
    assert read({"input": [Q], "output": "A"}) == read(CHAT)


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"prompt": json.dumps([Q, A]), "answer": "safe"}, "messages_as_text"),
        ({"prompt": "Q", "completion": json.dumps([A])}, "messages_as_text"),
        ({"messages": [said("user", '[{"type": "text", "text": "Q"}]'), A]}, "parts_as_text"),
        ({"input": "Q", "output": [{"type": "function_call", "name": "rain"}]}, "parts_as_text"),
        ({"image": "a.jpg", "text": '{"chosen": "A", "rejected": "B"}'}, "pairs_as_text"),
    ],
)
def test_a_piece_of_a_record_in_a_turns_text_is_named(record, name):
    assert named(record) == [name]
    assert named(record, ignore_fields=[name]) == []


def test_other_json_in_an_answer_is_not_named():
    for answer in ('[{"type": "text", "bbox": [1, 2, 3, 4]}]', '{"from": "Oslo", "value": 3}'):
        assert named({"question": "Q", "answer": answer}) == []
