import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from support.containers import picture
from support.records import chat, outline_or_cause as read, read_record

from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.sample import ImageRef, Sample, Turn
from vlmpack.sources import ReadOptions
from vlmpack.sources.containers.json_shard import parse_json

A, B = picture(8), picture(9)
URI = "data:image/png;base64," + base64.b64encode(A).decode()


def llava(*texts, **more):
    roles = ("human", "gpt") * len(texts)
    turns = [{"from": r, "value": t} for r, t in zip(roles, texts, strict=False)]
    return {"conversations": turns, **more}


def text(words):
    return {"type": "text", "text": words}


PAIRS = [{"user": "Q1", "assistant": "A1"}, {"user": "Q2", "assistant": "A2"}]
REST = ("A1", "Q2", "A2")
SAME_CONVERSATION = {
    "cauldron": {"images": [{"bytes": A, "path": "dead.png"}], "texts": PAIRS},
    "cauldron, bare image": {"images": A, "texts": PAIRS},
    "cauldron, lists by key": {
        "images": [A],
        "texts": {"user": ["Q1", "Q2"], "assistant": ["A1", "A2"]},
    },
    "llava": llava("<image>\nQ1", *REST, image=A),
    "llava, no marker": llava("Q1", *REST, image=[A]),
    "llava as JSON text": {
        "image": A,
        "conversations": json.dumps(llava("Q1", *REST)["conversations"]),
    },
    "sharegpt": chat("<image>Q1", *REST, images=[A], system="", tools=""),
    "sharegpt, value parts": llava(
        [{"type": "image", "value": URI}, {"type": "text", "value": "Q1"}], *REST
    ),
    "swift": {"query": "Q2", "response": "A2", "history": [["<image>Q1", "A1"]], "images": [A]},
    "alpaca": {
        "instruction": "Q2",
        "input": "",
        "output": "A2",
        "history": [["Q1", "A1"]],
        "images": [A],
    },
    "openai": chat([{"type": "image_url", "image_url": {"url": URI}}, text("Q1")], *REST),
    "openai, bare url": chat([{"type": "image_url", "image_url": URI}, text("Q1")], *REST),
    "trl": chat(
        [{"type": "image", "text": None}, {**text("Q1"), "image": None}], *REST, images=[A]
    ),
    "trl, image named twice": chat([{"type": "image", "image": A}, text("Q1")], *REST, images=[A]),
    "vqa lists": {"image": A, "questions": ["Q1", "Q2"], "answers": ["A1", "A2"]},
    "webdataset": {"__key__": "0001", "png": A, "json": llava("Q1", *REST, image="gone/0001.png")},
    "pandas": {
        "images": np.array([A], dtype=object),
        "texts": np.array(PAIRS),
        "system": float("nan"),
    },
    "stray case and spaces": {
        " Image": A,
        "Conversations ": [
            {"From": role, "Value ": words}
            for role, words in zip(
                (" Human", "GPT", "USER ", "Assistant"), ("Q1", *REST), strict=True
            )
        ],
    },
}


@pytest.mark.parametrize("layout", SAME_CONVERSATION)
def test_the_same_conversation_gives_the_same_turns_in_every_layout(layout):
    assert read(SAME_CONVERSATION[layout]) == [
        ("user", 8, "Q1"),
        ("assistant", "A1"),
        ("user", "Q2"),
        ("assistant", "A2"),
    ]


@pytest.mark.parametrize(
    ("question", "parts"),
    [
        ("<image>\n<image>\nQ", (8, 9, "Q")),
        ("Q\n<image><image>", ("Q", 8, 9)),
        ("x <image> y\r\n<image>\r\nz", ("x ", 8, " y", 9, "z")),
        ("<image>\n\nQ<image>", (8, "\nQ", 9)),
        ("Q<image>", (9, "Q", 8)),
        ("<image1> Q", (8, 9, "<image1> Q")),
    ],
)
def test_markers_place_images_in_order_and_the_rest_go_first(question, parts):
    assert read(llava(question, "A", image=[A, B]))[0] == ("user", *parts)


def test_a_marker_in_the_system_turn_places_an_image():
    assert read(chat("Q", "A", system="See <image>", images=[A]))[0] == ("system", "See ", 8)


def test_a_marker_in_an_answer_is_text():
    assert read(llava("Q", "Use <image>\n.", image=A))[1] == ("assistant", "Use <image>\n.")


def test_two_user_turns_in_a_row_stay_two_turns():
    record = chat("Q", "A")
    record["messages"].insert(0, {"role": "user", "content": "Hello"})
    assert read(record) == [("user", "Hello"), ("user", "Q"), ("assistant", "A")]


@pytest.mark.parametrize("switch", [{"loss": False}, {"weight": 0}, {"loss_scale": 0.0}])
def test_a_turn_can_switch_its_loss_off(switch):
    record = chat("Q1", *REST)
    record["messages"][1] |= switch
    record["messages"][3] |= {"weight": 1, "loss": None}
    assert [turn[0] for turn in read(record)[1::2]] == ["assistant (no loss)", "assistant"]


def test_an_infinite_weight_in_json_is_refused_and_nan_is_a_missing_one():
    def weighted(weight):
        return parse_json(json.dumps(chat("Q", "A", weight=weight)))

    assert read(weighted(float("inf"))) == "unsupported field"
    assert read_record(weighted(float("nan")), ReadOptions()).weight == 1


def test_only_the_completion_is_trained_on():
    record = {
        "prompt": chat("Q1", "A1", "Q2")["messages"],
        "completion": chat("", "A2")["messages"][1:],
    }
    assert read(record)[1::2] == [("assistant (no loss)", "A1"), ("assistant", "A2")]


@pytest.mark.parametrize(
    "extra",
    [
        {"tools": "a hammer"},
        {"objects": {"ref": ["cat"]}},
        {"resized_height": 100},
        {"loss_scale": "react"},
        {"weight": -0.5},
    ],
    ids=str,
)
def test_a_field_that_changes_training_is_refused_until_it_is_ignored_by_name(extra):
    in_turn = chat("Q", "A")
    in_turn["messages"][1] |= extra
    for record in (chat("Q", "A", **extra), in_turn):
        with pytest.raises(BadRecordError, match=f"ignore_fields=.'{next(iter(extra))}'"):
            read_record(record, ReadOptions())
        assert read(record, ignore_fields=list(extra)) == [("user", "Q"), ("assistant", "A")]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (llava("<image><image>", "A", image=A), "marker mismatch"),
        (llava("<image>", "A"), "marker mismatch"),
        (chat([{"type": "image"}], "A", images=None), "marker mismatch"),
        (llava("Q", " "), "nothing to train on"),
        (llava("Q"), "nothing to train on"),
        (llava(), "nothing to train on"),
        (chat("Q", "A", weight=0), "nothing to train on"),
        (
            {"question": "Q", "answer": None, "caption": "not the answer", "image": A},
            "nothing to train on",
        ),
        (llava("Q", "", "Q", "A"), "empty answer"),
        (chat("Q", [{"type": "image", "image": A}, text("A")]), "image in an answer"),
        (chat([{"type": "input_audio", "input_audio": {}}], "A"), "marker mismatch"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "unreadable field"),
        ({"messages": [{"role": "tool", "content": "7"}]}, "nothing to train on"),
        ({"prompt": "Q", "completion": "A", "label": False}, "unsupported field"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "unknown role"),
        ({"messages": [{"role": "user", "body": "Q"}]}, "missing text"),
        ({"messages": "hello"}, "wrong type"),
        ({"question": "Q", "answer": {"x": b"bytes"}}, "wrong type"),
        ({"question": "Q", "answer": "\ud83d"}, "broken text"),
        ({"q": "Q", "a": "A"}, "unknown layout"),
        ({"image": A, "text": "Q?", "answer": "A"}, "unknown layout"),
        ({"image": A, "question": " ", "answer": "A"}, "empty question"),
        ({"images": [None], "texts": PAIRS}, "missing image"),
        ({"images": [{"bytes": None, "path": None}], "texts": PAIRS}, "missing image"),
        ({"caption": "no image"}, "missing image"),
        ({"text": "no image", "image": None}, "missing image"),
        (llava("Q", "A", image="https://example.invalid/a.jpg"), "image URL not allowed"),
        ("words", "not a record"),
    ],
)
def test_a_bad_record_is_refused_with_its_cause(record, cause):
    assert read(record) == cause


@pytest.mark.parametrize(
    "image",
    [
        A,
        bytearray(A),
        {"bytes": A},
        URI,
        URI.partition(",")[2],
        Image.open(io.BytesIO(A)),
        np.zeros((6, 8, 3), np.uint8),
    ],
    ids=lambda image: type(image).__name__,
)
def test_an_image_can_be_given_in_any_form(image):
    assert read({"image": image, "caption": "C"}) == [("user", 8), ("assistant", "C")]


def test_a_caption_can_be_given_a_prompt():
    assert read({"image": A, "text": "C"}, caption_prompt="Describe.")[0] == (
        "user",
        8,
        "Describe.",
    )


def test_alpaca_input_follows_the_instruction():
    assert read({"instruction": "Add", "input": "1 2", "output": 3}) == [
        ("user", "Add\n1 2"),
        ("assistant", "3"),
    ]


def test_a_list_of_answers_gives_the_most_frequent():
    record = {"image": A, "question": "Q", "answers": [{"answer": a} for a in ("x", "y", "y")]}
    assert read(record)[1:] == [("assistant", "y")]
    assert read(record, answers="first")[1:] == [("assistant", "x")]
    assert read(record, answers="all")[1:] == [
        ("assistant", "x"),
        ("user", "Q"),
        ("assistant", "y"),
    ]


def test_ratings_filter_turns_and_keep_their_images():
    texts = [{"user": f"<image>Q{i}", "assistant": f"A{i}"} for i in range(2)]
    record = {
        "images": [A, B],
        "texts": texts,
        "relevance_ratings": [1, None],
        "formatting_ratings": [5, 2],
    }
    assert len(read(record)) == 4
    assert read(record, min_rating=2) == [("user", 8, 9, "Q1"), ("assistant", "A1")]
    assert read(record, min_rating={"formatting": 3}) == [("user", 8, "Q0"), ("assistant", "A0")]
    assert read(record, min_rating=3) == "rated too low"


def test_every_key_and_role_can_be_renamed():
    record = {"pic": A, "log": [{"who": "Buyer", "said": "Q"}, {"who": "shop", "said": "A"}]}
    columns = {"image": "pic", "messages": "log", "role": "who", "content": "said"}
    roles = {"buyer": "user", "shop": "assistant"}
    for pairs in (columns, {theirs: ours for ours, theirs in columns.items()}):
        assert read(record, columns=pairs, roles=roles) == [("user", 8, "Q"), ("assistant", "A")]


def test_a_layout_name_settles_a_record_that_fits_two():
    record = {"image": A, "question": "Q", "answer": "A", "caption": "C"}
    assert read(record)[1] == ("assistant", "A")
    assert read(record, layout="caption")[1] == ("assistant", "C")


def test_a_layout_function_returns_a_record_or_a_sample():
    def as_sample(record):
        question = Turn(role="user", parts=(ImageRef(name="a", data=A), record["q"]))
        return Sample(turns=(question, Turn(role="assistant", parts=("A",))))

    expected = [("user", 8, "Q"), ("assistant", "A")]
    assert read({"q": "Q"}, layout=as_sample) == expected
    assert read({"q": "Q"}, layout=lambda r: llava(r["q"], "A", image=A)) == expected
    assert read({}, layout=as_sample) == "layout function failed"
    assert read({}, layout=lambda r: None) == "left out by the layout function"


def test_the_key_follows_a_layout_function_and_what_it_refers_to():
    def keyed(prompt):
        return ReadOptions(layout=lambda r: {"question": prompt, "answer": r["a"]}).key()

    assert keyed("x") == keyed("x") != keyed("y")


@pytest.mark.parametrize(
    "settings",
    [
        {"layout": "lava"},
        {"layout": 3},
        {"columns": {"q": "a"}},
        {"columns": ["q"]},
        {"roles": {"a": "b"}},
        {"encoding": "zlib"},
        {"delimiter": ";;"},
        {"answers": "best"},
        {"min_rating": "3"},
        {"max_depth": 0},
        {"shard_cache_gb": -1},
        *({name: 2017} for name in ("image_root", "ignore_fields", "encoding", "delimiter")),
        {"storage_options": "anon"},
        {"allow_urls": "false"},
    ],
    ids=str,
)
def test_an_option_that_cannot_work_is_refused_by_name(settings):
    with pytest.raises(SettingsError, match=next(iter(settings))):
        ReadOptions(**settings)
