"""A field that is not read is asked about if it may bear on training, and the answer works."""

import base64

import pytest
from support.asking import answered, asked, settled
from support.containers import outline, picture
from support.records import chat

from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.questions import Question
from vlmpack.sources import ReadOptions
from vlmpack.sources.records.reader import RecordReader

A, B = picture(8), picture(9)
BASE64 = base64.b64encode(A).decode()
ASKED = {"image": A, "question": "Q", "answer": "A"}
TEXT = {"question": "Q", "answer": "A"}
CLIP = TEXT | {"video": "a.mp4"}
PLAIN = [("user", 8, "Q"), ("assistant", "A")]


def read(record, **settings):
    return RecordReader(ReadOptions(**settings), "/data").sample(record)


def complaint(record, **settings):
    try:
        return " ".join(map(str, read(record, **settings).notices))
    except BadRecordError as error:
        return error.detail


def advised(record):
    return outline(answered([record])[0])


PAIR = {"user": "Q", "assistant": "A"}
LLAVA = [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "A"}]
VOTES = [{"answer": a, "answer_confidence": "yes", "answer_id": i} for i, a in enumerate("AAB")]
CLEAN = {
    "cauldron": {"images": [{"bytes": A, "path": None}], "texts": [PAIR | {"source": "TQA"}]},
    "finevision": {
        "images": [A],
        "texts": [PAIR],
        "source": "x",
        "relevance_ratings": [4],
        "relevance_min": 4,
    },
    "llava": {"id": "7", "image": A, "conversations": LLAVA, "model": "", "data_source": "x"},
    "vqav2": {
        "question_type": "what",
        "answer_type": "other",
        "image_id": 1,
        "question_id": 2,
        "image": A,
        "question": "Q",
        "multiple_choice_answer": "A",
        "answers": VOTES,
    },
    "coco": {
        "image": A,
        "file_name": "1.jpg",
        "filepath": "val2014",
        "caption": "A",
        "license": 3,
        "coco_url": "http://h/1.jpg",
        "date_captured": "2013",
        "height": 6,
        "cocoid": 1,
    },
    "img2dataset": {
        "__key__": "1",
        "png": A,
        "txt": "A\n",
        "json": {
            "caption": "A",
            "url": "http://h/a.jpg?w=1",
            "key": "1",
            "status": "success",
            "error_message": None,
            "original_width": 8,
            "exif": "{}",
            "sha256": "ab",
        },
    },
    "openai": chat(
        [
            {
                "type": "image_url",
                "image_url": {"url": f"data:image/png;base64,{BASE64}", "detail": "auto"},
            },
            "Q",
        ],
        "A",
    ),
    "anthropic": chat(
        [
            {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": BASE64},
            },
            {"type": "text", "text": "Q", "cache_control": {"type": "ephemeral"}},
        ],
        [{"type": "text", "text": "A"}],
    ),
    "gemini": {
        "contents": [
            {"parts": [{"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": "Q"}]},
            {"role": "model", "parts": [{"text": "A"}]},
        ]
    },
    "bedrock": chat(
        [{"image": {"format": "png", "source": {"bytes": BASE64}}}, {"text": "Q"}],
        [{"text": "A"}],
        schemaVersion="bedrock-conversation-2024",
    ),
    "a part's own key": chat([{"type": "image", "image_base64": BASE64}, "Q"], "A"),
    "a bare list": chat([{"type": "image", "content": A}, "Q"], "A")["messages"],
}


@pytest.mark.parametrize("layout", CLEAN)
def test_a_clean_record_gives_no_notice(layout):
    sample = read(CLEAN[layout], caption_prompt="Q")
    assert (outline(sample), sample.notices) == (PLAIN, ())


@pytest.mark.parametrize(
    "system",
    [{"system_instruction": {"parts": [{"text": "S"}]}}, {"system": [{"text": "S"}]}],
)
def test_a_system_prompt_may_be_blocks(system):
    assert outline(read(CLEAN["gemini"] | system)) == [("system", "S"), *PLAIN]


def test_each_field_has_a_use():
    sample = read(CLEAN["llava"] | {"hint": "H", "note": "N"}, ignore_fields=["note"])
    assert dict(sample.uses) == {
        "conversations": "turns",
        "image": "image",
        "hint": "passed over",
        "note": "ignored",
        "conversations[].from": "role",
        "conversations[].value": "text of a turn",
        "id": "metadata",
        "model": "empty",
        "data_source": "metadata",
    }


@pytest.mark.parametrize(
    ("record", "path"),
    [
        (TEXT | {"contents": "It rained all day."}, "contents"),
        (ASKED | {"instruction": "Be brief"}, "instruction"),
        (ASKED | {"rejected_audio_caption": "B"}, "rejected_audio_caption"),
        (ASKED | {"sample_weight": 3}, "sample_weight"),
        (CLIP | {"start_frame_idx": 20}, "start_frame_idx"),
        (CLIP | {"stopTimestamp": "00:04"}, "stopTimestamp"),
        (CLIP | {"meta": {"keyframes": [1, 9]}}, "meta"),
        (TEXT | {"photo": "https://example.invalid/7"}, "photo"),
        (ASKED | {"image_after": "0007"}, "image_after"),
        (CLIP | {"video_2": "b.mp4"}, "video_2"),
        (TEXT | {"voice": "a.wav"}, "voice"),
        (TEXT | {"is_test": True}, "is_test"),
        (TEXT | {"options": {"temperature": 1}}, "options"),
        (TEXT | {"video_id": "v_1"}, "video_id"),
        (TEXT | {"youtube_id": "x7"}, "youtube_id"),
        (TEXT | {"question": "Translate into French.", "source": "good morning"}, "source"),
        (chat("Pick one.", "A", options=["x", "y"]), "options"),
        (ASKED | {"task": "Open the camera app."}, "task"),
        (ASKED | {"task": "open the camera app"}, "task"),
        (TEXT | {"source": ["It rained all day long."]}, "source"),
        (TEXT | {"source": "下了一整天的雨。"}, "source"),
        (ASKED | {"metadata": {"options": ["x", "y"]}}, "metadata"),
        ({"messages": [PAIR | {"metadata": {"train": False}}]}, "messages[].metadata"),
        ({"messages": [PAIR | {"type": "thinking"}]}, "messages[].type"),
        (ASKED | {"extra": {"id": 1, "passage": "a|b"}}, "extra"),
        (ASKED | {"meta": {"depth": B}}, "meta"),
        (ASKED | {"image": {"bytes": A, "crop": [0, 0, 2, 2]}}, "image.crop"),
        (ASKED | {"image": "a.png", "img": "b.png"}, "img"),
        ({"image_id": 4, "question": "Q", "answer": "A"}, "image_id"),
        ({"texts": [PAIR | {"context": "C"}]}, "texts[].context"),
        (chat("Q", "A", history="Smokes."), "history"),
        ({"__key__": "1", "a.png": A, "b.png": B, "json": ASKED | {"image": "a.png"}}, "b.png"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_may_bear_on_training_is_asked_about_until_it_is_ignored(record, path):
    (question,) = asked([record]).questions
    assert repr(path) in question.message
    assert question.example
    assert dict(read(record).uses)[path] == "passed over"
    assert not settled([record], ignore_fields=[question.name])[0].notices


@pytest.mark.parametrize(
    "record",
    [
        *(TEXT | {key: "It is so, as I see it."} for key in ("solution", "rationale", "notes")),
        TEXT | {"source": "Open Orca", "difficulty": 3, "body_weight": 70, "preferred_unit": "kg"},
        chat("Name it.", "x") | TEXT | {"choices": ["y", "z"]},
        TEXT | {"text": "Below is a task. Q Answer: A"},
        ASKED
        | {"caption": "A dog runs on the sand.", "ocr_tokens": ["STOP"], "bbox": [1, 2, 3, 4]},
        CLIP
        | {"duration": 2.0, "clip_id": "7", "timestamp": "2024-01-05T10:00", "total_frames": 9},
        chat(
            "Is it x or y?", "x", prompt="Is it x or y?", options=["x", "y"], review="It is good."
        ),
        {"prompt": "Q", "chosen": "A", "rejected": "B", "score_chosen": 8, "rejected_model": "m"},
    ],
)
def test_what_the_sample_does_not_depend_on_is_at_most_a_notice(record):
    assert not any(isinstance(notice, Question) for notice in read(record).notices)


def test_data_that_is_meant_to_be_text_may_refer_to_media():
    assert settled([TEXT | {"image_id": 4}], text_only=True)


def test_an_image_may_be_the_whole_question_on_request():
    assert "nothing asked" in complaint(ASKED | {"question": None})
    assert not complaint(ASKED | {"question": " "}, ignore_fields=["empty_question"])
    assert not complaint(ASKED | {"question": "", "input": "I"})


def test_ignoring_a_column_leaves_the_parts_of_the_same_name():
    sample = read(CLEAN["anthropic"] | {"text": "T"}, ignore_fields=["text", "source"])
    assert outline(sample) == PLAIN


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        (ASKED | {"depth": B}, (8, 9, "Q")),
        (TEXT | {"image_index": 0, "scene": B}, (9, "Q")),
        (ASKED | {"image_2": B}, (8, 9, "Q")),
        ({"left": A, "right": B, "question": "Q", "answer": "A"}, (8, 9, "Q")),
        ({"png_text": BASE64, "question": "Q", "answer": "A"}, (8, "Q")),
        (ASKED | {"input": "I", "background": [["x", 2.5]]}, (8, 'Q\nI\n[["x", 2.5]]')),
        (ASKED | {"candidates": ["x", "y"]}, (8, "Q\nA. x\nB. y")),
        (ASKED | {"query": "Q, in a word"}, (8, "Q, in a word")),
    ],
)
def test_the_first_answer_puts_the_field_in_the_question(record, prompt):
    assert advised(record) == [("user", *prompt), ("assistant", "A")]


def test_an_image_that_only_an_answer_marks_spoils_its_record():
    for record in (
        chat("Draw.", "So: <image>", image=A),
        chat("<image>", "a <image> b", images=[A, B]),
    ):
        assert "only in an answer" in complaint(record)
    assert not complaint(chat("<image>", "The tag <image>", images=[A]))


def test_an_image_shown_in_an_answer_is_asked_about_and_markup_is_not():
    assert "An answer has" in complaint(chat("Draw.", "<img>out/b.png</img>", image=A))
    page = '<picture><img src="b.png"></picture><video></video>![](b.png) <title>b.png</title>'
    assert not complaint(chat("Write the page.", page, image=A))


def test_history_comes_before_the_messages_and_takes_its_own_images():
    record = chat("<image>Q2", "A2", history=[["<image>Q", "A"]], images=[A, B], system="S")
    assert outline(read(record)) == [
        ("system", "S"),
        *PLAIN,
        ("user", 9, "Q2"),
        ("assistant", "A2"),
    ]
    assert len(read(chat("Q", "A", "Q2", "A2", history=[["Q", "A"]])).turns) == 4


@pytest.mark.parametrize(
    "switch",
    [
        {"masked": True},
        {"training": False},
        {"loss_mask": 0},
        {"train_detail": [{"begin_offset": 0, "end_offset": 0, "train": False}]},
    ],
    ids=str,
)
def test_a_mask_switches_a_turn_off(switch):
    record = chat("Q", "B", "Q", "A")
    record["messages"][1] |= switch
    assert [turn.weight for turn in read(record).turns[1::2]] == [0, 1]


def test_a_mask_of_another_name_is_named_and_part_of_a_turn_is_refused():
    record = chat("Q", "Bad", "Q", "A")
    record["messages"][1]["learn"] = False
    assert advised(record)[1] == ("assistant (no loss)", "Bad")
    record["messages"][1]["train_detail"] = [{"begin_offset": 0, "end_offset": 1, "train": True}]
    assert "whole turn" in complaint(record)


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "A", "reasoning": "R"},
        {
            "content": [
                {"type": "thinking", "thinking": "R", "signature": "s"},
                {"type": "text", "text": "A"},
            ]
        },
        {"parts": [{"text": "R", "thought": True}, {"text": "A"}]},
    ],
)
def test_reasoning_is_read_and_never_becomes_the_answer(answer):
    record = chat("Q", image=A)
    record["messages"].append({"role": "assistant", **answer})
    assert outline(read(record)) == PLAIN
    assert read(record).turns[-1].reasoning == "R"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([5, 40, 40, 7.5], "[5, 40, 40, 7.5]"),
        (["fig", "mûre"], '["fig", "mûre"]'),
        ({"text": "STOP", "box": [1, 2]}, '{"text": "STOP", "box": [1, 2]}'),
        ({"answer": "B", "sure": True}, '{"answer": "B", "sure": true}'),
        ([{"type": "click", "at": None}], '[{"type": "click", "at": null}]'),
        ([{"type": "text", "bbox": [1, 2]}], '[{"type": "text", "bbox": [1, 2]}]'),
        ({"from": "a", "to": "b"}, '{"from": "a", "to": "b"}'),
    ],
)
def test_a_structured_answer_is_trained_on_as_its_json(value, text):
    for record in (
        chat("Q", value),
        ASKED | {"answer": value},
        {"texts": [PAIR | {"assistant": value}]},
    ):
        assert read(record).turns[1].text == text


def test_annotators_are_told_from_a_list_and_the_option_overrules_that():
    for record in (ASKED | {"answer": ["A", "a", "A"]}, {"question": "Q", "answers": ["A", "B"]}):
        assert read(record).turns[1].text == "A"
        assert read(record, answers="json").turns[1].text.startswith('["A", ')
    assert read(ASKED | {"answer": [4, 4, 9]}, answers="majority").turns[1].text == "[4, 4, 9]"
    assert read({"problem": "Q", "solution": ["A", "A"]}).turns[1].text == '["A", "A"]'
    assert "joined with nothing" in complaint(chat("Q", [{"text": "STOP"}, {"text": "GO"}]))


def test_no_advice_trains_on_a_placeholder_or_a_bad_answer():
    boxed = chat("Find <ref-object>", "<bbox>", objects={"ref": ["cat"], "bbox": [[1, 2, 3, 4]]})
    for settings in ({}, {"ignore_fields": ["objects"]}):
        with pytest.raises(BadRecordError, match="'objects' cannot be used") as caught:
            read(boxed, **settings)
        assert "ignore_fields" not in str(caught.value)
    for key in ("label", "rationale", "gt_answer"):  # never put in the question
        assert "columns" not in complaint(TEXT | {key: "It is so, as I see it."})
    pictures = ASKED | {"choices": ["x.png", "y.png"]}
    assert "seems to be an image" in complaint(pictures, join_choices=True)
    assert "bad one" in complaint(chat("Q", "A", kto_tag=False))
    assert not complaint(chat("Q", "A", kto_tag=True))
    pair = {"image": A, "prompt": "Q", "chosen": "A", "rejected": "B"}
    assert "columns={'answer': 'chosen'}" in complaint(pair, ignore_fields=["rejected"])
    assert outline(read(pair, columns={"answer": "chosen"}, ignore_fields=["rejected"])) == PLAIN


@pytest.mark.parametrize(
    "settings",
    [
        {"markers": [""]},
        {"markers": ["{path}"]},
        {"columns": {"answer": ["a", "b"]}},
        {"answer_index": 1, "join_choices": False},
    ],
    ids=str,
)
def test_an_option_that_cannot_work_is_refused_by_name(settings):
    with pytest.raises(SettingsError, match=next(iter(settings))):
        ReadOptions(**settings)
