"""Calls, results and preference pairs, in each form that is read."""

import json

import pytest
from support.records import said

from vlmpack.errors import BadRecordError
from vlmpack.questions import Question, UnclearRecordError
from vlmpack.sources import ReadOptions
from vlmpack.sources.records.reader import RecordReader


def read(record, **options):
    text = json.dumps(record)
    sample = RecordReader(ReadOptions(**options), "/data").sample(json.loads(text), text)
    assert not sample.notices
    return sample


def outline(turns):
    return [(t.role[0], t.text, *(call.arguments for call in t.tool_calls)) for t in turns]


def calling(*ids, content=None):
    calls = [{"id": i, "function": {"name": "price", "arguments": {"of": i}}} for i in ids]
    return said("assistant", content, tool_calls=calls)


Q, A, B = said("user", "Q"), said("assistant", "A"), said("assistant", "B")
ARGUMENTS = {"of": "tea"}
CALL = json.dumps({"name": "price", "arguments": ARGUMENTS})
SCHEMA = {"name": "price", "parameters": {"properties": {"of": {"type": "string"}}}}
LOOK, RESULT = {"type": "text", "text": "Wait."}, said("tool", "3")
EXPECTED = [("u", "Q"), ("a", "Wait.", '{"of": "tea"}'), ("t", "3"), ("a", "A")]
USE = {"name": "price", "input": ARGUMENTS}
FORMS = {
    "anthropic": [
        said("assistant", [LOOK, {"type": "tool_use", "id": "x", **USE}]),
        said(
            "user", [{"type": "tool_result", "tool_use_id": "x", "content": [LOOK | {"text": "3"}]}]
        ),
    ],
    "bedrock": [
        said("assistant", [{"text": "Wait."}, {"toolUse": {"toolUseId": "x", **USE}}]),
        said("user", [{"toolResult": {"toolUseId": "x", "content": [{"json": 3}]}}]),
    ],
    "gemini": [
        {
            "role": "model",
            "parts": [{"text": "Wait."}, {"functionCall": {"name": "price", "args": ARGUMENTS}}],
        },
        {"role": "user", "parts": [{"functionResponse": {"name": "price", "response": 3}}]},
    ],
    "responses": [
        said("assistant", "Wait."),
        {"type": "function_call", "call_id": "x", "name": "price", "arguments": '{"of": "tea"}'},
        {"type": "function_call_output", "call_id": "x", "output": "3"},
    ],
    "llama-factory parts": [
        said("assistant", [LOOK, {"type": "tool_call", "value": CALL}]),
        RESULT,
    ],
    "tags": [said("function_call", f"Wait.\n<tool_call>\n{CALL}\n</tool_call>"), RESULT],
    "own line": [said("function_call", f"Wait.\n\n[{CALL}]"), RESULT],
    "encoded twice": [
        said(
            "assistant",
            "Wait.",
            function_call={"name": "price", "arguments": json.dumps(json.dumps(ARGUMENTS))},
        ),
        said("tool", "<tool_response>\n3\n</tool_response>"),
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_a_call_and_its_result(form):
    assert outline(read({"messages": [Q, *FORMS[form], A]}).turns) == EXPECTED


def test_text_beside_a_result_is_the_users_next_turn():
    call, result = FORMS["anthropic"]
    both = said("user", [*result["content"], {"type": "text", "text": "Hurry."}])
    assert outline(read({"messages": [Q, call, both, A]}).turns[2:4]) == [
        ("t", "3"),
        ("u", "Hurry."),
    ]


@pytest.mark.parametrize("nothing", [[], {}, "[]", [None]])
def test_empty_content_beside_a_call_is_no_text(nothing):
    assert read({"messages": [Q, calling("a", content=nothing)]}).turns[1].text == ""
    assert read({"messages": [Q, said("assistant", [])]}).turns[1].text == "[]"


def test_think_tags_before_a_call_stay_as_typed():
    turn = read({"messages": [Q, said("function_call", f"<think>{{'Hm'}}</think>\n{CALL}")]}).turns[
        1
    ]
    assert outline([turn]) == [("a", "<think>{'Hm'}</think>", '{"of": "tea"}')]


def test_results_follow_their_calls_with_their_images():
    results = [said("tool", f"<image>{i}", tool_call_id=i) for i in "cab"]
    record = {
        "messages": [Q, calling(*"abc"), *results, said("assistant", "<bbox>")],
        "images": ["c.png", "a.png", "b.png"],
        "objects": {"bbox": [[5, 5, 9, 9]], "image_id": [0]},
    }
    sample = read(record)
    assert [(t.text, t.media[0].name[-5]) for t in sample.turns[2:5]] == [(i, i) for i in "abc"]
    assert sample.media[sample.boxes[0].image].name.endswith("c.png")


def test_results_without_ids_follow_their_calls_by_name():
    calls = [said("tool_call", json.dumps({"name": name})) for name in ("wind", "rain", "wind")]
    results = [said("tool", str(n), name=name) for n, name in enumerate(("rain", "wind", "wind"))]
    assert [turn.text for turn in read({"messages": [Q, *calls, *results]}).turns[2:]] == [*"102"]


def test_a_result_is_never_taken_for_that_of_an_unanswered_call():
    with pytest.raises(BadRecordError, match="the call 'a' has no result"):
        read({"messages": [Q, calling(*"ab"), said("tool", "3", tool_call_id="b"), A]})


def test_the_first_of_calls_in_a_row_decides_their_loss():
    calls = [said("tool_call", CALL, loss=False), said("tool_call", CALL)]
    turns = read({"messages": [Q, B, *calls, RESULT, RESULT, A]}).turns
    assert [(len(turn.tool_calls), turn.weight) for turn in turns[1:3]] == [(0, 1), (2, 0)]


def test_tools_that_the_text_spells_out_are_written_once():
    system, typed = said("system", f"<tools>{[SCHEMA]}</tools>"), said("assistant", CALL)
    hermes = read({"tools": [SCHEMA], "messages": [system, Q, typed]})
    assert not hermes.tools and hermes.turns[2].text == CALL
    xlam = read(
        {"query": "Q", "answers": f"[{CALL}]", "tools": [{"functionDeclarations": [SCHEMA]}]}
    )
    assert xlam == read({"tools": [SCHEMA], "messages": [Q, said("tool_call", CALL)]})


@pytest.mark.parametrize(
    "record",
    [
        {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
        {"chosen_messages": [Q, A], "rejected_messages": [Q, B]},
        {"prompt": "Q", "chosen_response": "A", "rejected_response": "B"},
        {"prompt": "Q", "response": "A", "response_rejected": "B"},
        {"messages": [Q, A], "rejected_conversations": [Q, B]},
        {"messages": [Q, A], "rejected_response": ["B"], "rejected_tools": []},
    ],
)
def test_more_names_for_a_pairs_sides(record):
    assert read(record) == read({"prompt": "Q", "chosen": "A", "rejected": "B"})


@pytest.mark.parametrize("other", ["B", [B]])
def test_a_rejected_response_replaces_all_after_the_last_question(other):
    messages = [said("user", "<image>Q"), calling("a"), said("tool", "<image>3"), A]
    pair = read({"messages": messages, "images": ["q.png", "r.png"], "rejected_response": other})
    assert outline(pair.rejected) == [("u", "Q"), ("a", "B")]
    assert pair.rejected[0] == pair.turns[0] and pair.turns[1].trainable


def test_sides_may_differ_in_their_video_or_system_prompt():
    pair = read({"messages": [Q, A], "videos": ["a.mp4"], "rejected_videos": ["b.mp4"]})
    assert [side[0].media[0].name[-5] for side in (pair.turns, pair.rejected)] == ["a", "b"]
    pair = read({"messages": [Q, A], "system": "Kind.", "rejected_system": "Rude."})
    assert (pair.turns[0].text, pair.rejected[0].text) == ("Kind.", "Rude.")
    with pytest.raises(BadRecordError, match="'rejected_tools' differs"):
        read({"messages": [Q, A], "rejected_tools": [SCHEMA]})


def test_several_rejected_texts_are_asked_about():
    with pytest.raises(UnclearRecordError, match="list of texts"):
        read({"messages": [Q, A, Q, A], "rejected_response": ["B", "C"]})


@pytest.mark.parametrize("other", ["<image>", "Here: <image>"])
def test_a_pair_of_images_is_refused_for_those(other):
    with pytest.raises(BadRecordError, match="image in an answer"):
        read({"prompt": "Q", "chosen": "<image>", "rejected": other, "images": ["a.png", "b.png"]})


def boxed(*boxes):
    answer = said("assistant", "<bbox>" * len(boxes))
    return {"images": ["a.png"], "messages": [Q, answer], "objects": {"bbox": boxes}}


def test_boxes_within_one_pixel_are_shares():
    assert read(boxed([0, 0, 1, 1])).boxes[0].in_shares
    assert read(boxed([0.25, 0.5])).boxes[0].in_shares
    assert not read(boxed([0, 1], [4, 4, 8, 8])).boxes[0].in_shares
    with pytest.raises(BadRecordError, match="ends before it starts"):
        read(boxed([40, 40, 10, 20]))


def test_a_placeholder_with_nothing_to_fill_it_is_asked_about():
    record = boxed([1, 2, 3, 4]) | {"objects": None}
    (question,) = RecordReader(ReadOptions(), "/data").sample(record).notices
    assert isinstance(question, Question)
    assert read(record, ignore_fields=[question.name]).turns[1].text == "<bbox>"
