"""Preference pairs: every layout, one tree, and each side as it is alone."""

import pytest
import torch
from support import chats, data as files, kits, tiny
from support.records import read_record

import vlmpack
from vlmpack.sources import ReadOptions

PICTURE, OTHER = chats.image(70, 31).pil, chats.image(20, 45).pil


def said(*texts, first=0):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts, first)]


def pair(question="<image>What?", chosen="A red square.", rejected="No", **more):
    images = {"images": [PICTURE]} if "<image>" in question else {}
    return {"prompt": question, "chosen": chosen, "rejected": rejected} | images | more


def test_every_layout_gives_the_same_sample():
    asked, (good,), (bad,) = said("<image>Q"), said("A", first=1), said("B", first=1)
    gpt = [{"from": "gpt", "value": text} for text in "AB"]
    records = [
        {"prompt": asked, "chosen": [good], "rejected": [bad]},
        {"chosen": [*asked, good], "rejected": [*asked, bad]},
        {
            "prompt": "Q",
            "chosen": [*asked, good],
            "rejected": [*asked, bad],
            "messages": [*asked, good],
        },
        {"question": "Q", "chosen": "A", "rejected": "B"},
        {"conversations": [{"from": "human", "value": "Q"}], "chosen": gpt[0], "rejected": gpt[1]},
        {"messages": [*asked, good], "rejected_response": "B"},
        {"query": "Q", "response": "A", "rejected_response": "B"},
        {"messages": [*asked, good], "rejected_messages": [*asked, bad]},
    ]
    for record in records:
        sample = read_record(record | {"images": [PICTURE]}, ReadOptions())
        assert [turn.text for turn in (*sample.turns, *sample.rejected)] == list("QAQB"), record
        assert len(sample.media) == 1 and sample.rejected[0].media == sample.media
        assert not sample.notices, record


def test_only_what_follows_the_prompt_is_scored():
    record = {"messages": said("Q", "A", "R", "B"), "rejected_response": "C"}
    sample = read_record(record, ReadOptions())
    assert [turn.weight for turn in (*sample.turns[1::2], *sample.rejected[1::2])] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (pair(rejected="A red square."), "pair with equal sides"),
        (pair(weight=2), "unsupported weight"),
        (pair(rejected=" "), "unsupported field"),
        ({"chosen": "Q A", "rejected": "Q B"}, "unknown layout"),
    ],
)
def test_what_is_no_pair_is_named(record, cause):
    with pytest.raises(vlmpack.BadRecordError, match=cause):
        read_record(record, ReadOptions())


@pytest.mark.parametrize("name", tiny.VISION_FAMILIES)
@pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")
def test_each_side_has_the_log_probability_that_it_has_alone(name):
    by_image = {"messages": said("<image>What?", "A circle."), "images": [PICTURE]}
    records = [
        pair(),
        pair(rejected="A circle."),
        pair("Why?"),
        by_image | {"rejected_images": [OTHER]},
    ]
    data, model = vlmpack.load(records, kits.processor(name)), kits.model(name)
    assert data.index.images[0] == vlmpack.load([by_image], kits.processor(name)).index.images[0]

    def alone(turns):
        arguments = chats.processed(kits.processor(name), chats.chat(*turns))
        ids = arguments["input_ids"][0]
        start = chats.encode(data.family, chats.chat(*turns)).expanded().weights.argmax()
        logits = model(**arguments).logits[0, start - 1 : -1]
        return -torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum")

    samples = map(data.conversation, data.ids)
    expected = torch.tensor([[alone(each.turns), alone(each.rejected)] for each in samples])
    vlmpack.use_packed_attention(model)
    logits = "all" if tiny.ignores_loss_arguments(model) else "labels"
    for options in ({"batch_size": 2}, {"share_prefix": True, "logits": logits}):
        (batch,) = vlmpack.Loader(data, 1000, pixels="exact", **options)
        found = torch.stack(vlmpack.pair_logprobs(model(**batch), batch), 1)
        order = [i for row in batch.sample_ids for i in row]
        assert sorted(order) == [0, 1, 2, 3] and batch.num_samples == 4
        torch.testing.assert_close(found, expected[order], atol=2e-3, rtol=1e-4)
        # So that a loop for ordinary samples cannot teach the rejected answers.
        torch.testing.assert_close(model(**batch).loss, -found[:, 0].sum() / batch.num_label_tokens)
    result = vlmpack.verify(model, vlmpack.Loader(data, 1000, share_prefix=True))
    assert result, result


def test_the_commands_take_pairs(tmp_path, command_line):
    (tmp_path / "a.png").write_bytes(files.image_bytes(0))
    records = [pair(rejected=text) | {"images": ["a.png"]} for text in ("No", "blue")]
    path, model = files.write_jsonl(tmp_path / "pairs.jsonl", records), tmp_path / "model"
    files.processor().save_pretrained(model)
    common = (path, "--processor", model)
    assert command_line("check", *common, "--decode")[0] == 0
    status, shown, _ = command_line("show", *common, "--id", 1, "--out", tmp_path / "1.png")
    assert status == 0 and "{rejected}[[ blue" in shown
    assert (
        command_line("report", *common, "--max-tokens", 500, "--out", tmp_path / "r.html")[0] == 0
    )
    assert "rejected" in (tmp_path / "r.html").read_text()
