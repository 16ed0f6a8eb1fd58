"""What a column means is decided once, from all of it, or else it is asked."""

import json

import pandas as pd
import pytest
from support.asking import answered, asked, settled, texts
from support.containers import outline, picture, write
from support.records import chat

A, B = picture(8), picture(9)
ELSEWHERE = "in another split"


def qa(answer="A", question="Q", **more):
    return {"question": question, "answer": answer, **more}


def in_splits(*names, key="split"):
    return [qa(name) | {key: name} for name in names]


@pytest.mark.parametrize(
    "key", ["split", "Split", "partition", "set_name", "fold", "Usage", "mode"]
)
def test_only_the_rows_of_one_split_are_read(key):
    rows = in_splits("test", "train", "val", "Train", key=key)
    assert texts(settled(rows)) == [ELSEWHERE, "train", ELSEWHERE, "Train"]
    assert texts(settled(rows, split="validation")) == [ELSEWHERE] * 2 + ["val", ELSEWHERE]
    assert ELSEWHERE not in texts(settled(rows, ignore_fields=[key]))


def test_a_split_may_be_the_one_item_of_a_list():
    rows = [qa(name, splits=[name]) for name in ("train", "test")]
    assert texts(settled(rows)) == ["train", ELSEWHERE]


def test_a_part_of_a_split_belongs_to_it():
    rows = in_splits("train_sft", "test_sft", "test-gen")
    assert texts(settled(rows)) == ["train_sft", ELSEWHERE, ELSEWHERE]
    assert texts(settled(rows, split="test")) == [ELSEWHERE, "test_sft", "test-gen"]
    assert texts(settled(rows, split="test_sft")) == [ELSEWHERE, "test_sft", ELSEWHERE]


def test_a_column_named_split_overrules_one_that_only_may_hold_it():
    rows = [qa(name, split="train", set_name=name) for name in ("train", "val")]
    assert texts(settled(rows)) == ["train", "val"]


def test_a_split_may_be_given_among_the_metadata():
    rows = [qa(name, metadata={"split": name}) for name in ("train", "test")]
    assert texts(settled(rows)) == ["train", ELSEWHERE]
    assert texts(settled(rows, split="all")) == ["train", "test"]


@pytest.mark.parametrize("names", [("val", "dev"), ("test",), ("human", "augmented")])
def test_a_source_of_one_split_or_of_none_is_read_whole(names):
    assert texts(settled(in_splits(*names))) == list(names)


def test_a_split_that_is_not_clear_or_selects_nothing_is_asked_about():
    assert texts(answered(in_splits("train", "spare"))) == ["train", ELSEWHERE]
    assert "names several splits" in str(asked(in_splits("val", "test")))
    assert "No row has the split 'test'" in str(asked(in_splits("train"), split="test"))


@pytest.mark.parametrize(
    "more",
    [
        *({name: ["x", "y"]} for name in ("answer_choices", "choice_list", "alternatives")),
        {"answerA": "x", "answerB": "y"},
        {"a0": "x", "a1": "y"},
    ],
)
def test_choices_under_other_names_are_asked_about(more):
    samples = answered([qa(0, **more), qa(1, **more)])
    assert texts(samples, 0) == ["Q\nA. x\nB. y"] * 2 and texts(samples) == ["A", "B"]


@pytest.mark.parametrize("key", ["correct", "label", "answer_idx"])
def test_answers_of_which_a_field_picks_one_are_no_votes(key):
    samples = answered([{"question": "Q", "answers": ["x", "y"], key: n} for n in (1, 0)])
    assert texts(samples, 0) == ["Q\nA. x\nB. y"] * 2 and texts(samples) == ["B", "A"]
    assert texts(settled([{"question": "Q", "answers": ["x", "y", "y"], key: 1}])) == ["y"]


def test_documents_beside_a_chat_are_asked_about_and_a_switch_for_formatting_is_not():
    assert "'documents'" in str(asked([chat("Q", "A", documents=[{"text": "It is red."}])]))
    assert texts(settled([chat("Q", "A", skip_prompt_formatting=False)])) == ["A"]


def test_a_decoded_image_is_offered_in_place_of_its_file():
    (sample,) = answered([qa(image="images/1.jpg", decoded_image={"bytes": A, "path": None})])
    assert [image.path for image in sample.images] == [None]


def picking(*answers, choices=("x", "y", "z")):
    return [qa(answer, choices=list(choices)) for answer in answers]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (picking(1, 0, 2), "BAC"),
        (picking(1, 3, 2), "ACB"),
        (picking("1", "0"), "BA"),
        (picking(1.0, 0.0), "BA"),
        (picking("1.00", "0E+00"), "BA"),
        (picking("B", "z"), "Bz"),
        (picking(2, 7, choices=("2", "5", "7")), "27"),
        (picking([0, 2]), ["A, C"]),
        (picking(0, 9), ["A", "no such choice"]),
    ],
)
def test_the_whole_column_tells_what_a_number_means(records, expected):
    assert texts(settled(records)) == list(expected)


@pytest.mark.parametrize("answers", [(1, 2), (0, 3), (0, "B")])
def test_numbers_that_fit_two_countings_or_none_are_asked_about(answers):
    assert "answer_index=1  or  --answer-index 1" in str(asked(picking(*answers)))
    assert texts(settled(picking(*answers), answer_is_text=True)) == list(map(str, answers))
    assert texts(settled(picking(1, 2), answer_index=1)) == ["A", "B"]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        (qa("B", hint="H", A="x", B="y", C=""), "Q\nH\nA. x\nB. y"),
        (qa("B", options="['x', 'y']"), "Q\nA. x\nB. y"),
        (qa("B", option1="x", option2="y"), "Q\nA. x\nB. y"),
        (qa("B", choices={"text": ["x", "y"], "label": ["A", "B"]}), "Q\nA. x\nB. y"),
        (qa("B", "Q (A) x (B) y", choices=["x", "y"]), "Q (A) x (B) y"),
        (qa("y", "Is it x or y?", choices=["x", "y"]), "Is it x or y?"),
        (qa("B", "Is it x or y?", choices=["x", "y"]), "Is it x or y?\nA. x\nB. y"),
        (qa("y", "Why xylem?", choices=["x", "y"]), "Why xylem?\nA. x\nB. y"),
        (qa("7", a=3, b=4), "Q"),
        (qa("161", A="", B=None), "Q"),
        (qa(context="It rained."), "It rained.\n\nQ"),
        (qa(passage=["One.", "Two."]), "One.\n\nTwo.\n\nQ"),
        (qa("A", "It rained. Q", context="It rained."), "It rained. Q"),
        (qa(context="", history="None"), "Q"),
    ],
)
def test_a_question_gets_its_choices_and_its_context_once(record, prompt):
    (sample,) = settled([record])
    assert [turn.text for turn in sample.turns] == [prompt, record["answer"]]


def test_choices_and_context_can_be_left_out():
    records = [qa(1, choices=["x", "y"], context="C")]
    (sample,) = settled(records, join_choices=False, ignore_fields=["context"])
    assert outline(sample) == [("user", "Q"), ("assistant", "1")]


def test_a_column_of_lists_has_one_reading():
    votes, items, one = qa(["red", "blue", "red"]), qa(["dog", "cat"]), qa(["ox"])
    assert texts(settled([votes, one])) == ["red", "ox"]
    assert texts(settled([one, items])) == ['["ox"]', '["dog", "cat"]']
    assert texts(answered([votes, items])) == ["red", "dog"]


@pytest.mark.parametrize("spelt", [list, json.dumps, repr])
def test_each_caption_is_an_answer(spelt):
    (sample,) = settled([{"image": A, "caption": spelt(["one", "two", "three"])}])
    assert [sample.with_answer(n).turns[1].text for n in range(3)] == ["one", "two", "three"]


@pytest.mark.parametrize("how", ["to_csv", "to_parquet", "to_json"])
def test_whole_numbers_that_a_gap_made_floats_are_whole_again(tmp_path, how):
    def saved(*answers):
        path = tmp_path / f"{len(answers)}.{how[3:]}"
        settings = {"orient": "records"} if how == "to_json" else {"index": False}
        getattr(pd.DataFrame(map(qa, answers)), how)(path, **settings)
        return texts(settled(path))

    assert saved(3, None, 5) == ["3", "nothing to train on", "5"]
    assert saved(3.0, None, 2.5, 1) == ["3.0", "nothing to train on", "2.5", "1.0"]
    assert saved(3.0, 5.0) == ["3.0", "5.0"]


def test_objects_that_pandas_printed_are_asked_about_unless_they_are_among_texts(tmp_path):
    pd.DataFrame([qa({"ok": True}), qa({"ok": None})]).to_csv(tmp_path / "a.csv")
    assert "from_pandas=True" in str(asked(tmp_path / "a.csv"))
    assert texts(settled(tmp_path / "a.csv", from_pandas=True))[0] == '{"ok": true}'
    assert texts(settled([qa("{'ok': True}"), qa("No.")])) == ["{'ok': True}", "No."]


def masked(*masks):
    record = chat("Q", "one", "Q", "two")
    for message, mask in zip(record["messages"], masks, strict=True):
        message |= {} if mask is None else {"mask": mask}
    return record


@pytest.mark.parametrize("masks", [(0, 0, 0, 1), (1, 1, 1, 0), (False, False, None, True)])
def test_the_users_turns_tell_what_a_mask_means(masks):
    bare = masked(None, masks[1], None, masks[3])
    for sample in settled([bare, masked(*masks)]):
        assert [turn.weight for turn in sample.turns[1::2]] == [0, 1]
    assert "columns={'masked': 'mask'}" in str(asked([bare]))


@pytest.mark.parametrize(
    "record", [qa(weight=650), qa(weight="3 kg"), qa("Light", "Is it heavy?", weight=0.2)]
)
def test_a_weight_that_may_be_a_things_is_asked_about(record):
    assert [sample.weight for sample in answered([record, qa(weight=2)])] == [1, 1]


def test_a_loss_weight_is_followed_within_its_bounds():
    assert [sample.weight for sample in settled([qa(weight=2), qa(weight=0.5)])] == [2, 0.5]
    assert settled([qa(weight=650)], columns={"loss_weight": "weight"})[0].weight == 650
    assert "below 1,000,000,000" in settled([qa(weight=1e30)])[0].detail


@pytest.mark.parametrize(
    "marker",
    [
        *("<ImageHere>", "<Img><ImageHere></Img>", "<IMG_CONTEXT>", "<image/>", "< image >"),
        *("<<IMG>>", "<图片>", "&lt;image&gt;", "<image: 1>", "{image_1}", "[IMG]"),
        *("<|vision_start|><|image_pad|><|vision_end|>", "<im_start><im_patch><im_end>"),
        *("<|img|><|imgpad|><|endofimg|>", "<|begin_of_image|><|image|><|end_of_image|>"),
        "<|vision_bos|><|IMAGE|><|vision_eos|>",
        "<|media_start|>image<|media_content|><|media_pad|><|media_end|>",
    ],
)
def test_another_trainers_marker_places_the_image(marker):
    listed, inline = settled(
        [chat(f"Q{marker}", "A", image=A), chat([{"type": "image", "image": A}, f"Q{marker}"], "A")]
    )
    assert outline(listed)[0] == outline(inline)[0] == ("user", "Q", 8)


@pytest.mark.parametrize(
    "prompt",
    [
        "What is <img> for?",
        "Is <|image_pad|> a token?",
        "Fill in <image_caption>",
        "Is a.png a <div> if x[0] < {1}?",
        'Why does <img src="logo.png"> fail?',
        "Is `![](a.png)` right?",
    ],
)
def test_a_tag_that_is_spoken_of_stays_text(prompt):
    assert texts(settled([chat(prompt, "A", image=A), chat(prompt, "A")]), 0) == [prompt] * 2


@pytest.mark.parametrize("prompt", ["<ImageHere> Q", "<image 1> Q", "<video>\nQ", "![](a.png) Q"])
def test_a_marker_with_nothing_to_stand_for_is_asked_about(prompt):
    assert len(asked([chat(prompt, "A")]).questions) == 1


@pytest.mark.parametrize(
    "link", ["<img>{}</img>", "![a cat]({})", '<img alt="" src="{}">', "<image>{}</image>"]
)
def test_a_path_in_the_text_is_read(tmp_path, link):
    write(tmp_path / "a.png", A)
    path = write(tmp_path / "a.json", json.dumps([chat(link.format("a.png") + "\nQ", "A")]))
    assert outline(settled(path)[0])[0] == ("user", 8, "Q")
    assert "names an image file" in str(asked([chat(f"Describe {tmp_path}/a.png", "A")]))


def test_numbered_markers_place_images_unless_they_are_labels_in_one_picture():
    two = chat("<image 2> or <image 1>?", "A", images=[A, B])
    one, labels = chat("Q<image1>", "A", image=A), chat("<image1> or <image2>?", "A", image=A)
    assert [outline(s)[0] for s in settled([two, one])] == [
        ("user", 9, " or ", 8, "?"),
        ("user", "Q", 8),
    ]
    assert texts(settled([one, labels]), 0) == ["Q<image1>", "<image1> or <image2>?"]
    assert "numbered_markers=False" in str(asked([two, labels]))


def test_a_videos_marker_may_be_another_trainers():
    parts = [{"type": "video", "video": "a.mp4"}, {"type": "text", "text": "Q<VIDEO_CONTEXT>"}]
    for sample in settled([chat(parts, "A"), chat("Q<VIDEO_CONTEXT>", "A", video="a.mp4")]):
        assert [getattr(part, "name", part) for part in sample.turns[0].parts] == ["Q", "a.mp4"]


@pytest.mark.parametrize(
    ("indexes", "widths"), [((1, 0), (9, 8)), ((2, 1), (9, 8)), ((0, 0), (8, 9))]
)
def test_an_image_part_gets_the_image_of_its_index(indexes, widths):
    parts = [{"type": "image", "index": index} for index in indexes]
    assert outline(settled([chat(parts, "A", images=[A, B])])[0])[0] == ("user", *widths)


@pytest.mark.parametrize("spelt", [json.dumps, repr])
def test_parts_stored_as_text_are_parts(spelt):
    question = spelt([{"type": "text", "text": "Q"}, {"type": "image", "text": None}])
    record = chat(question, spelt([{"type": "text", "text": "A"}]), image=A)
    assert outline(settled([record])[0]) == [("user", "Q", 8), ("assistant", "A")]
    assert texts(settled([record], ignore_fields=["parts_as_text"]), 0) == [question]


def test_a_misspelt_column_is_mended_in_one_round_with_the_others_kept():
    records = [{"q": "Q", "answer": "short", "long": "Long"}]
    assert texts(answered(records, columns={"question": "q", "answer": "lnog"})) == ["Long"]
    assert "'picture'" in str(asked([qa()], columns={"image": "picture"}))
    assert len(settled([qa(), qa(picture=A)], columns={"image": "picture"})) == 2
    assert "lack the field 'long'" in str(asked([qa(long="L"), qa()], columns={"answer": "long"}))


@pytest.mark.parametrize("spelt", [dict, json.dumps])
def test_columns_can_name_a_field_within_a_field(spelt):
    record = {"prompt": chat("Q")["messages"], "reward": spelt({"style": "rule", "truth": "2"})}
    assert texts(settled([record], columns={"answer": "reward.truth"})) == ["2"]


@pytest.mark.parametrize("value", [False, "False", 0.0])
def test_a_column_may_set_a_variable_of_the_template(value):
    own, usual = settled(
        [
            chat("Q", "A", enable_thinking=value),
            chat("Q", "A", chat_template_kwargs={"enable_thinking": False}),
        ]
    )
    assert own == usual


def test_the_older_layouts_of_swift_and_xtuner_are_read(tmp_path):
    assert texts(settled(write(tmp_path / "a.csv", "response\nOne\nTwo\n"))) == ["One", "Two"]
    lone = {"messages": [{"role": "assistant", "content": "T"}]}
    assert list(map(outline, settled([lone, {"response": "T"}]))) == [[("document", "T")]] * 2
    (sample,) = settled([{"conversation": [{"system": "S", "input": "Q", "output": "A"}]}])
    assert outline(sample) == [("system", "S"), ("user", "Q"), ("assistant", "A")]


def test_a_stretch_under_other_names_is_followed_after_one_round():
    (sample,) = answered([qa(video="a.mp4", start_timestamp="00:00:02.00", stopTime=4)])
    assert (sample.videos[0].start, sample.videos[0].end) == (2, 4)


@pytest.mark.parametrize("rule", ["all", "each"])
def test_a_question_is_not_repeated_without_bound(rule):
    long = {"question": "Why? " * 200_000, "answers": list("abcd")}
    many = {"question": "Q", "answers": list(map(str, range(20_000)))}
    assert texts(settled([long, many], answers=rule)) == ["too many answers"] * 2


def test_json_within_a_text_has_the_limits_of_a_record(tmp_path):
    deep = '{"a": ' * 9 + "1" + "}" * 9
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": deep}]}
    as_text = {"messages": json.dumps(chat("Q", json.loads(deep))["messages"])}
    records = [as_text, {"messages": [*chat("Q")["messages"], call]}, chat("Q", "A", tools=deep)]
    pd.DataFrame([as_text | {"id": 1}]).to_csv(tmp_path / "a.csv", index=False)
    for source in (records, tmp_path / "a.csv"):
        assert set(texts(settled(source, max_depth=8))) == {"nested too deeply"}
    assert texts(settled([as_text])) == [deep]
    assert texts(settled([{"messages": "[" + "[]," * 1_100_000 + "[]]"}])) == ["record too large"]


def test_the_parts_of_an_answer_may_switch_the_loss():
    parts = [{"type": "text", "text": "Hm.", "train": False}, {"type": "text", "text": " Four."}]
    assert outline(settled([chat("Q", parts)])[0])[1:] == [
        ("assistant (no loss)", "Hm."),
        ("assistant", " Four."),
    ]
