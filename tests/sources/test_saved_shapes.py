"""Records as public data sets shape them, and as tables change them on the way to a file."""

import json

import numpy as np
import pytest
from support.records import said

from vlmpack.errors import BadRecordError
from vlmpack.sources import ReadOptions
from vlmpack.sources.records.reader import RecordReader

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


def call(arguments):
    return said("assistant", None, tool_calls=[{"name": "rain", "arguments": arguments}])


def test_nulls_that_a_table_left_in_json_are_not_trained_on():
    filled = {"name": "rain", "parameters": {"properties": {"city": {"type": "string"}, "n": None}}}
    sample = read_json(
        {
            "tools": [filled],
            "messages": [Q | {"tool_calls": None}, call({"city": "Oslo", "n": None})],
            "chat_template_kwargs": {"enable_thinking": None, "effort": "low"},
        }
    )
    clean = {"tools": [SCHEMA], "messages": [Q, call({"city": "Oslo"})]}
    assert sample == read_json(clean | {"chat_template_kwargs": {"effort": "low"}})
    assert not sample.notices


def test_real_nulls_in_json_stay():
    schema = {"name": "rain", "parameters": {"properties": {"city": {"default": None}}}}
    sample = read_json({"tools": [schema], "messages": [Q, call({"city": None})]})
    assert "null" in sample.tools[0]
    assert sample.turns[1].tool_calls[0].arguments == '{"city": null}'


def test_arguments_may_hold_the_arrays_of_a_data_frame():
    sample = read({"messages": [Q, call({"days": np.array([1, 2])})]})
    assert sample.turns[1].tool_calls[0].arguments == '{"days": [1, 2]}'


def test_anthropics_schema_gets_the_name_that_templates_read():
    theirs = {"name": "rain", "input_schema": SCHEMA["parameters"]}
    assert read(CHAT | {"tools": [theirs]}) == read(CHAT | {"tools": [SCHEMA]})


def test_null_fields_of_an_answer_from_a_table_are_named():
    answer = {"total": "3", "tax": None}
    for record in ({"question": "Q", "answer": answer}, {"messages": [Q, said("gpt", answer)]}):
        assert [notice.name for notice in read(record).notices] == ["null_in_answer"]
        assert named(record) == []


def test_captions_with_no_known_text_are_named():
    record = {"video": "a.mp4", "captions": [{"idx": "1", "content": "C"}]}
    assert named(record) == [""]
    assert named(record, answers="json") == []


def test_an_index_that_became_a_float_is_still_an_index():
    def trained(answer, choices):
        record = {"question": "Q", "choices": choices, "answer": answer}
        return read(record, join_choices=True, answer_index=0).turns[1].text

    assert trained(1.0, ["x", "y"]) == trained("1.0", ["x", "y"]) == "B"
    assert trained("1.0", ["1.0", "2.5"]) == "1.0"


def test_a_prompt_that_the_sides_do_not_repeat_is_named():
    sides = {"chosen": [Q, A], "rejected": [Q, B]}
    assert named(sides | {"prompt": "Q", "messages": [Q, A]}) == []
    assert named(sides | {"prompt": [{"from": "human", "value": "Q"}]}) == []
    assert named(sides | {"prompt": [said("system", "Be brief")]}) == ["prompt"]
    assert named(sides | {"prompt": "Be brief"}, columns={"system": "prompt"}) == []


def test_a_pair_that_cannot_be_read_names_its_cause():
    record = CHAT | {"chosen": A, "rejected": B}
    with pytest.raises(BadRecordError, match=r"ends in an answer.*ignore_fields=\['chosen'\]"):
        read(record)
    assert read(record, ignore_fields=["chosen"]).rejected[1].text == "B"
    with pytest.raises(BadRecordError, match="chosen answer is empty"):
        read({"prompt": "Q", "chosen": "", "rejected": "B"})


def test_no_advice_replaces_a_side_or_adds_one_to_the_question():
    (notice,) = read({"prompt": "Q", "chosen": "A", "rejected": "B", "answer": "gold"}).notices
    assert "columns" not in notice.message


@pytest.mark.parametrize("field", [{"video_id": "v_1"}, {"path": "clips/1.mp4"}])
def test_a_video_that_is_only_referred_to_is_named(field):
    assert named(CHAT | field) == list(field)
    assert named(CHAT | field | {"video": "clips/1.mp4"}) == []


def test_a_placeholder_with_no_objects_is_named():
    def boxed(answer):
        return {"images": ["a.jpg"], "messages": [Q, said("assistant", answer)]}

    assert named(boxed("<bbox>") | {"objects": None}) == ["<bbox>"]
    assert named(boxed("<bbox>") | {"objects": {"bbox": [[1, 2, 3, 4]]}}) == []
    assert named(boxed("<bbox>1 2 3 4</bbox>")) == []


def test_fineweb_is_read_as_it_is_published():
    record = {"text": "T", "id": "1", "dump": "CC-MAIN-2013-20", "url": "http://a.org/"}
    record |= {"file_path": "s3://crawl/1.warc.gz", "language_score": 0.9, "token_count": 1}
    assert read(record).is_document
    assert named(record) == []
    assert read({"text": "T", "file_path": "1.jpg"}).images


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_caption_or_label_that_is_a_list_as_text_is_a_list(write):
    for key, more in (("caption", {}), ("label", {"query": "Q"})):
        record = {"image": "a.jpg", key: write(["one", "one"]), **more}
        columns = {"answer": key} if more else {}
        assert read(record, columns=columns).turns[1].text == "one"
        assert read(record, columns=columns, answers="json").turns[1].text == record[key]


def test_squads_answers_as_text_are_read():
    answers = json.dumps({"text": ["A"], "answer_start": [3]})
    assert read({"question": "Q", "answers": answers}) == read(CHAT)


def test_data_under_input_is_not_taken_for_messages():
    assert read({"input": {"parts": ["bolt"]}, "output": "A"}).turns[0].text[0] == "{"


def test_messages_as_text_are_named_with_a_marker_inside():
    prompt = json.dumps([said("user", "<image>Q")])
    assert named({"prompt": prompt, "image": "a.jpg", "answer": "A"}) == ["messages_as_text"]


@pytest.mark.parametrize("label", [0, "0", "0.0"])
def test_a_bad_completion_is_refused_however_its_label_is_saved(label):
    with pytest.raises(BadRecordError, match="bad one"):
        read({"prompt": "Q", "completion": "A", "label": label})


@pytest.mark.parametrize("flag", [False, "True", 0])
def test_a_flag_named_rejected_makes_no_pair(flag):
    with pytest.raises(BadRecordError, match="If it flags a bad record"):
        read(CHAT | {"rejected": flag})
    assert read({"prompt": "Q", "chosen": "False?", "rejected": flag}).rejected


@pytest.mark.parametrize("field", [{"timestamp": [1, 3]}, {"start_time": 1}])
def test_a_stretch_under_another_name_is_named(field):
    (notice,) = read(CHAT | {"video": "a.mp4"} | field).notices
    assert "video_start" in str(notice)


def test_a_tars_json_keeps_its_nulls_and_names_its_rejected_image():
    nulls = {"messages": [Q, call({"city": None}), said("assistant", {"tax": None})]}
    sample = read({"__key__": "0", "json": nulls})
    assert sample == read_json(nulls)
    assert not sample.notices
    pair = CHAT | {"images": ["0.a.jpg"], "rejected_images": ["0.b.jpg"]}
    sample = read({"__key__": "0", "json": pair, "a.jpg": b"a", "b.jpg": b"b"})
    assert [image.data for image in sample.images] == [b"a", b"b"]
    assert not sample.notices
