"""Reasoning under the real chat templates."""

import pytest
import torch
from support import agents, chats, data as tiny, kits

import vlmpack
from vlmpack.batch import sample_places
from vlmpack.report.sample_view import spans

THINKING = {
    "qwen3": "reasoning_content",
    "qwen3_5_think": "reasoning_content",
    "glm4moe": "reasoning_content",
    "gptoss": "thinking",
}
WRITTEN = [("Left?", "Look left.", "Red."), ("Up?", "Look up.", "Blue."), ("Down?", "Hm.", "No.")]


def messages(key, image=None):
    made = []
    for question, thought, answer in WRITTEN:
        tagged = {"content": f"<think>\n{thought}\n</think>\n\n{answer}"}
        said = tagged if key == "tags" else {"content": answer, key: thought}
        made += [{"role": "user", "content": question}, {"role": "assistant", **said}]
    if image:
        made[2]["content"] = [{"type": "image", "image": image}, {"type": "text", "text": "Up?"}]
    return made


def ids(tokenizer, turns, **variables):
    return tokenizer.apply_chat_template(turns, return_dict=True, **variables)["input_ids"]


@pytest.mark.parametrize("name", THINKING)
@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking", "tags"])
def test_every_spelling_gives_the_templates_ids_if_asked(name, key):
    tokenizer = agents.tokenizer(name)
    data = vlmpack.load([{"messages": messages(key)}], tokenizer, keep_reasoning=False)
    expected = ids(tokenizer, messages(THINKING[name]))
    assert data.sample(0)["input_ids"][0].tolist()[: len(expected)] == expected
    trained = [span.text for span in spans(data, 0) if span.trained]
    assert [("Look" in text, "Hm." in text) for text in trained] == [(0, 0), (0, 0), (0, 1)]


@pytest.mark.filterwarnings("error::vlmpack.VlmpackWarning")
@pytest.mark.parametrize("name", THINKING)
def test_each_turn_is_a_branch_that_continues_its_own_generation_prompt(name):
    tokenizer, turns = agents.tokenizer(name), messages(THINKING[name])
    data = vlmpack.load([{"messages": turns}], tokenizer)
    batch = data.sample(0)
    branches = sorted(zip(batch.leaves[0], sample_places(batch.segments[0]), strict=True))
    assert len(branches) == 3 and batch.sample_ids == [[0]]
    assert batch["input_ids"].shape[1] == data.index.tokens[0] < batch.sample_lengths[0][0]
    for (_, number), places in branches:
        whole = ids(tokenizer, turns[: 2 * number + 2])
        prompt = ids(tokenizer, turns[: 2 * number + 1], add_generation_prompt=True)
        assert batch["input_ids"][0, places].tolist()[: len(whole)] == whole
        has_loss = (batch["labels"][0, places] != -100).int()
        assert has_loss.argmax() == len(prompt)
        assert WRITTEN[number][1] in tokenizer.decode(batch["input_ids"][0, places][has_loss > 0])


def test_turns_that_the_template_keeps_need_no_branch():
    tokenizer, turns = agents.tokenizer("qwen3_6"), messages("reasoning_content")
    kept = {"chat_template_kwargs": {"preserve_thinking": True}}
    for_run = vlmpack.load([{"messages": turns}], tokenizer, keep_reasoning=True, **kept)
    for_record = vlmpack.load([{"messages": turns} | kept], tokenizer)
    for data in (for_run, for_record):
        assert data.sample(0)["input_ids"][0].tolist() == ids(
            tokenizer, turns, preserve_thinking=True
        )
        assert not data.notices
    assert for_run.sample(0)["labels"].equal(for_record.sample(0)["labels"])


def test_a_records_variables_win_and_move_the_start_of_the_labels():
    record = tiny.llava_record("Left?", "Red.")
    records = [record, record | {"chat_template_kwargs": '{"enable_thinking": true}'}]
    off = {"enable_thinking": False}
    data = vlmpack.load(records, agents.tokenizer("qwen3"), chat_template_kwargs=off)
    trained = [[span.text for span in spans(data, i) if span.trained] for i in (0, 1)]
    assert trained == [["Red.<|im_end|>"], ["<think>\n\n</think>\n\nRed.<|im_end|>"]]
    with pytest.raises(vlmpack.SettingsError, match="Write 'enable_thinking'"):
        vlmpack.load([record], agents.tokenizer("qwen3"), chat_template_kwargs={"enable_think": 0})


def test_a_template_without_reasoning_makes_a_bad_record():
    with pytest.raises(vlmpack.BadRecordError, match="reasoning not in the chat template"):
        vlmpack.load([{"messages": messages("thinking")}], tiny.processor(), on_error="raise")


@pytest.mark.parametrize("family", ["qwen3-vl", "qwen3.5"])
@pytest.mark.parametrize("share_prefix", [False, True])
def test_branches_with_images_equal_their_sequences_alone(family, share_prefix):
    processor, model = agents.vision_processor(family, "qwen3_5_think")
    record = {"messages": messages("reasoning_content", chats.image(60, 40).pil)}
    records = [record, record, *kits.records()]
    data = vlmpack.load(records, processor)
    assert data.index.images[0] == 1
    loader = vlmpack.Loader(data, 2000, share_prefix=share_prefix)
    result = vlmpack.verify(vlmpack.use_packed_attention(model), loader)
    assert result and not result.notes, result
    how = {"share_prefix": share_prefix}
    (batch,), (streamed,) = loader, vlmpack.stream(records, processor, 2000, **how)
    assert sorted(batch.sample_ids[0]) == list(data.ids)
    assert batch.num_label_tokens == (batch["labels"] != -100).sum() == streamed.num_label_tokens
    torch.testing.assert_close(model(**streamed).loss, model(**batch).loss)
